#include "pipeloom/ir/trace.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

constexpr char kTraceFormat[] = "pipeloom.trace";
constexpr int kTraceVersion = 1;
// Keeps sums and ratios of what is read finite.
constexpr double kLatestTime = 1e150;

// Perfetto sorts processes by how much they hold, but threads by their ids, so
// all ranks share one process. It would put a thread with this id first.
constexpr int kProcess = 1;

// Rounding both ends first keeps spans that touch from overlapping.
double ToNanosecond(double time) {
  return std::isfinite(time * 1000) ? std::round(time * 1000) / 1000 : 0;
}

std::pair<double, double> Rounded(const TraceSpan& span) {
  return {ToNanosecond(span.start),
          ToNanosecond(std::max(span.start, span.end))};
}

bool IsMessageSpan(const TraceSpan& span) {
  return span.action && IsMessage(span.action->kind);
}

std::string Time(double time) { return absl::StrFormat("%.3f", time); }

// Viewers drop spans that overlap on one thread, so a track gets as many
// threads, here called lanes, as it has spans at once.
class Lanes {
 public:
  int Place(double start, double end) {
    while (!busy_.empty() && busy_.begin()->first <= start) {
      free_.insert(busy_.begin()->second);
      busy_.erase(busy_.begin());
    }
    const int lane =
        free_.empty() ? size_++ : free_.extract(free_.begin()).value();
    busy_.emplace(end, lane);
    return lane;
  }

 private:
  std::set<std::pair<double, int>> busy_;
  std::set<int> free_;
  int size_ = 0;
};

// A rank, one of its tracks, and a lane of that.
using Thread = std::tuple<int, StreamId, int>;

// The thread of each of `spans`, which are in order of their start.
std::vector<Thread> PlaceSpans(const std::vector<const TraceSpan*>& spans) {
  std::map<std::pair<int, StreamId>, Lanes> lanes;
  std::vector<Thread> threads;
  threads.reserve(spans.size());
  for (const TraceSpan* span : spans) {
    auto [start, end] = Rounded(*span);
    // An arrow binds by thread and time, so even an instant message has its
    // lane to itself.
    if (IsMessageSpan(*span)) end = std::max(end, start + 0.0005);
    threads.emplace_back(span->rank, span->track,
                         lanes[{span->rank, span->track}].Place(start, end));
  }
  return threads;
}

std::string Arguments(const TraceSpan& span) {
  std::string out =
      absl::StrCat(R"("rank":)", span.rank, R"(,"step":)", span.step);
  if (span.action) {
    const Action& action = *span.action;
    absl::StrAppend(&out, R"(,"kind":")", std::string(ToString(action.kind)),
                    R"(","stage":)", action.stage);
    if (action.kind == ActionKind::kOverlap) {
      absl::StrAppend(&out, R"(,"other_kind":")",
                      std::string(ToString(action.other_kind)), "\"");
    }
  }
  const auto add = [&](const char* key, int value) {
    if (value != kNone) absl::StrAppend(&out, ",\"", key, "\":", value);
  };
  if (span.action) {
    add("microbatch", span.action->microbatch);
    add("other_stage", span.action->other_stage);
    add("other_microbatch", span.action->other_microbatch);
  }
  add("peer", span.peer);
  if (!span.detail.empty())
    absl::StrAppend(&out, R"(,"detail":)", JsonString(span.detail));
  return out;
}

using MessageKey = std::tuple<int64_t, int, int, int>;

MessageKey KeyOf(const TraceSpan& span) {
  const Message message = span.action->message();
  return {span.step, message.source, message.destination, message.microbatch};
}

// The indices of the two spans of a message.
struct Ends {
  int send = kNone;
  int receive = kNone;
};

double ReadNumber(const Json& object, const char* key, double least,
                  double most) {
  const absl::StatusOr<double> value = JsonNumber(object.at(key), key);
  if (!value.ok())
    throw std::invalid_argument(std::string(value.status().message()));
  if (*value < least || *value > most)
    throw std::invalid_argument(absl::StrCat(key, " is out of range"));
  return *value;
}

template <typename Integer>
Integer ReadInteger(const Json& object, const char* key, Integer least) {
  // Past 2^53, a double may have rounded it.
  const double most =
      std::min<double>(std::numeric_limits<Integer>::max(), 0x1p53);
  const double value =
      ReadNumber(object, key, std::max<double>(least, -most), most);
  if (value != std::floor(value))
    throw std::invalid_argument(absl::StrCat(key, " is not a whole number"));
  return static_cast<Integer>(value);
}

double ReadTime(const Json& event, const char* key) {
  return ReadNumber(event, key, -kLatestTime, kLatestTime);
}

int ReadIndex(const Json& object, const char* key) {
  return object.contains(key) ? ReadInteger(object, key, 0) : kNone;
}

ActionKind ReadKind(const Json& value) {
  const auto& name = value.get_ref<const std::string&>();
  for (int i = 0; IsKnown(static_cast<ActionKind>(i)); ++i) {
    const auto kind = static_cast<ActionKind>(i);
    if (ToString(kind) == name) return kind;
  }
  throw std::invalid_argument("unknown kind of action " + Quoted(name));
}

TraceSpan ReadSpan(const Json& event) {
  const Json& args = event.at("args");
  TraceSpan span;
  span.rank = ReadInteger(args, "rank", 0);
  for (const StreamId track : {StreamId::kComm, StreamId::kCopy}) {
    if (event.at("cat") == ToString(track)) span.track = track;
  }
  span.step = ReadInteger(args, "step", std::numeric_limits<int64_t>::min());
  span.peer = ReadIndex(args, "peer");
  span.start = ReadTime(event, "ts");
  span.end = ToNanosecond(span.start + ReadTime(event, "dur"));
  if (span.end < ToNanosecond(span.start))
    throw std::invalid_argument("it ends before it starts");
  span.detail = args.value("detail", "");
  if (!args.contains("kind")) {
    span.label = event.at("name").get<std::string>();
    return span;
  }
  Action& action = span.action.emplace();
  action.kind = ReadKind(args.at("kind"));
  if (action.kind == ActionKind::kOverlap)
    action.other_kind = ReadKind(args.at("other_kind"));
  action.stage = ReadInteger(args, "stage", 0);
  action.microbatch = ReadIndex(args, "microbatch");
  action.other_stage = ReadIndex(args, "other_stage");
  action.other_microbatch = ReadIndex(args, "other_microbatch");
  return span;
}

}  // namespace

std::string TraceToJson(const Trace& trace) {
  std::vector<const TraceSpan*> spans;
  spans.reserve(trace.spans.size());
  for (const TraceSpan& span : trace.spans) spans.push_back(&span);
  std::ranges::stable_sort(spans, std::less(), [](const TraceSpan* span) {
    return ToNanosecond(span->start);
  });
  absl::flat_hash_map<MessageKey, Ends> messages;
  for (int i = 0; i < spans.size(); ++i) {
    if (!IsMessageSpan(*spans[i])) continue;
    Ends& ends = messages[KeyOf(*spans[i])];
    (IsSend(spans[i]->action->kind) ? ends.send : ends.receive) = i;
  }
  const std::vector<Thread> threads = PlaceSpans(spans);
  std::map<Thread, int> ids;
  for (const Thread& thread : threads) ids.try_emplace(thread);
  int last_id = kProcess;
  for (auto& [thread, id] : ids) id = ++last_id;

  std::string out = absl::StrCat(
      R"({"otherData":{"format":")", kTraceFormat, R"(","version":)",
      kTraceVersion, R"(,"name":)", JsonString(trace.name), R"(,"simulated":)",
      trace.simulated ? "true" : "false", R"(,"origin":)", trace.origin,
      "},\n\"traceEvents\":[");
  const char* separator = "\n";
  const auto event = [&](const char* phase, const auto&... rest) {
    absl::StrAppend(&out, std::exchange(separator, ",\n"), R"({"ph":")", phase,
                    R"(","pid":)", kProcess, rest..., "}");
  };

  for (int i = 0; i < spans.size(); ++i) {
    const TraceSpan& span = *spans[i];
    const auto [start, end] = Rounded(span);
    event("X", R"(,"tid":)", ids[threads[i]], R"(,"cat":")",
          ToString(span.track), R"(","name":)",
          JsonString(span.action ? ToString(*span.action) : span.label),
          R"(,"ts":)", Time(start), R"(,"dur":)", Time(end - start),
          R"(,"args":{)", Arguments(span), "}");
  }
  // Perfetto drops an arrow whose head it reads before its tail.
  for (int i = 0; i < spans.size(); ++i) {
    if (!IsMessageSpan(*spans[i])) continue;
    const Ends ends = messages[KeyOf(*spans[i])];
    if (i != ends.send || ends.receive == kNone) continue;
    const double sent = Rounded(*spans[i]).first;
    auto [time, end] = Rounded(*spans[ends.receive]);
    const int receiver = ids[threads[ends.receive]];
    // Perfetto starts an arrow at whichever span began first. So the arrow to a
    // receive that was waiting goes to a mark just inside its end.
    if (time < sent) {
      time = std::max(time, end - 0.001);
      event("i", R"(,"tid":)", receiver,
            R"(,"cat":"message","name":"arrived","ts":)", Time(time),
            R"(,"s":"t")");
    }
    const std::string arrow = absl::StrCat(
        R"(,"cat":"message","name":"message","id":)", i + 1, R"(,"ts":)");
    event("s", R"(,"tid":)", ids[threads[i]], arrow, Time(sent));
    event("f", R"(,"tid":)", receiver, arrow, Time(time), R"(,"bp":"e")");
  }
  // Counters are sorted by name.
  size_t digits = 0;
  for (const MemorySample& sample : trace.memory)
    digits = std::max(digits, absl::StrCat(sample.rank).size());
  for (const MemorySample& sample : trace.memory) {
    event("C", R"(,"rank":)", sample.rank,
          absl::StrFormat(R"(,"name":"rank %*d memory")", digits, sample.rank),
          R"(,"ts":)", Time(ToNanosecond(sample.time)), R"(,"args":{"held":)",
          ExactNumber(std::isfinite(sample.value) ? sample.value : 0), "}");
  }
  event("M", R"(,"name":"process_name","args":{"name":)",
        JsonString(Printable(trace.name)), "}");
  for (const auto& [thread, id] : ids) {
    const auto [rank, track, lane] = thread;
    event("M", R"(,"tid":)", id,
          R"(,"name":"thread_name","args":{"name":"rank )", rank, " ",
          ToString(track), "\"}");
    event("M", R"(,"tid":)", id,
          R"(,"name":"thread_sort_index","args":{"sort_index":)", id, "}");
  }
  return out + "\n]}\n";
}

absl::StatusOr<Trace> ParseTrace(std::string_view json) {
  std::string place = "not a pipeloom trace";
  const absl::StatusOr<Json> parsed = ParseJson(json);
  if (!parsed.ok()) return WithPlace(place, parsed.status());
  const Json& root = *parsed;
  try {
    if (!root.contains("otherData") ||
        root.at("otherData").value("format", "") != kTraceFormat) {
      throw std::invalid_argument(
          absl::StrCat(R"("otherData" does not say ")", kTraceFormat, "\""));
    }
    place = "the trace's header";
    const Json& header = root.at("otherData");
    if (const int version = ReadInteger(header, "version", 1);
        version > kTraceVersion) {
      throw std::invalid_argument(absl::StrCat(
          "version ", version, " is newer than this release, which reads ",
          kTraceVersion, "; upgrade pipeloom"));
    }
    Trace trace;
    trace.name = header.at("name").get<std::string>();
    trace.simulated = header.at("simulated").get<bool>();
    trace.origin = ReadInteger<int64_t>(header, "origin", 0);
    int index = 0;
    for (const Json& event :
         root.at("traceEvents").get_ref<const Json::array_t&>()) {
      place = absl::StrCat("trace event ", index++);
      const Json& phase = event.at("ph");
      if (phase == "X") trace.spans.push_back(ReadSpan(event));
      if (phase == "C") {
        trace.memory.push_back(
            {ReadInteger(event, "rank", 0), ReadTime(event, "ts"),
             ReadNumber(event.at("args"), "held", -kLatestTime, kLatestTime)});
      }
    }
    std::ranges::stable_sort(trace.spans, std::less(), &TraceSpan::start);
    return trace;
  } catch (const std::exception& error) {
    // nlohmann's start with a tag, such as "[json.exception.out_of_range.403]
    // ".
    std::string_view why = error.what();
    if (why.starts_with('[')) why.remove_prefix(why.find(' ') + 1);
    return WithPlace(place, absl::InvalidArgumentError(Printable(why)));
  }
}

Trace MergeTraces(std::vector<Trace> traces) {
  Trace merged;
  if (traces.empty()) return merged;
  merged.name = traces.front().name;
  merged.simulated = std::ranges::all_of(traces, &Trace::simulated);
  merged.origin =
      std::ranges::min_element(traces, std::less(), &Trace::origin)->origin;
  for (Trace& trace : traces) {
    const auto shift = static_cast<double>(trace.origin - merged.origin);
    for (TraceSpan& span : trace.spans) {
      span.start += shift;
      span.end += shift;
      merged.spans.push_back(std::move(span));
    }
    for (MemorySample sample : trace.memory) {
      sample.time += shift;
      merged.memory.push_back(sample);
    }
  }
  return merged;
}

}  // namespace pipeloom
