#include "pipeloom/ir/plan_io.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/action_text.h"
#include "ir/src/formats/parse_file.h"
#include "ir/src/formats/proto.h"
#include "ir/src/formats/stored.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr formats::StoredFormat kPlanFormat = {"pipeloom.plan", 2};

// The stored enums are ours plus one, since 0 stands for "not given". A new
// value goes at the end of both.
template <typename Stored, typename Enum>
constexpr Stored ToStored(Enum value) {
  return static_cast<Stored>(static_cast<int>(value) + 1);
}
static_assert(ToStored<int>(StepKind::kEvict) == stored::Step::EVICT);
static_assert(ToStored<int>(StreamId::kCopy) == stored::Step::COPY_STREAM);
static_assert(ToStored<int>(CollectiveKind::kReplicaLoss) ==
              stored::Collective::REPLICA_LOSS);

template <typename Enum>
absl::Status FromStored(int value, int last, const char* what, Enum& out) {
  if (value < 1 || value > last) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the %s is missing or unknown (%d)", what, value));
  }
  out = static_cast<Enum>(value - 1);
  return absl::OkStatus();
}

bool NeedsVersion2(const PlanStep& step) {
  return step.queue != 0 || step.stream == StreamId::kCopy;
}

absl::Status LoadStep(const stored::Step& stored, PlanStep& step) {
  PIPELOOM_RETURN_IF_ERROR(
      FromStored(stored.kind(), stored::Step::Kind_MAX, "kind", step.kind));
  PIPELOOM_RETURN_IF_ERROR(FromStored(stored.stream(), stored::Step::Stream_MAX,
                                      "stream", step.stream));
  step.group_continues = stored.group_continues();
  step.queue = stored.queue();
  if (stored.has_index()) step.index = stored.index();
  if (stored.action().empty()) return absl::OkStatus();
  PIPELOOM_ASSIGN_OR_RETURN(step.action, ParseAction(stored.action()));
  return absl::OkStatus();
}

absl::Status StoreStep(const PlanStep& step, stored::Step& stored) {
  stored.set_kind(ToStored<stored::Step::Kind>(step.kind));
  stored.set_stream(ToStored<stored::Step::Stream>(step.stream));
  stored.set_group_continues(step.group_continues);
  stored.set_queue(step.queue);
  if (step.index != kNone) stored.set_index(step.index);
  if (step.action == Action{}) return absl::OkStatus();
  stored.set_action(ToString(step.action));
  if (IsWritable(step.action)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(stored.action(), " is malformed, and would not read back"));
}

// In the layout of protobuf's own writer, which is far slower.
void AppendJson(const stored::Step& step, std::string& out) {
  constexpr char kNext[] = ",\n     \"";
  absl::StrAppend(&out, "\n    {\n     \"kind\": \"",
                  stored::Step::Kind_Name(step.kind()), "\"", kNext,
                  "stream\": \"", stored::Step::Stream_Name(step.stream()),
                  "\"");
  if (step.group_continues())
    absl::StrAppend(&out, kNext, "group_continues\": true");
  if (step.has_index()) absl::StrAppend(&out, kNext, "index\": ", step.index());
  if (!step.action().empty())
    absl::StrAppend(&out, kNext, "action\": \"", step.action(), "\"");
  if (step.queue() != 0)
    absl::StrAppend(&out, kNext, "queue\": ", step.queue());
  out += "\n    }";
}

absl::Status StreamJson(const stored::Plan& head, const Plan& plan,
                        const ByteSink& sink) {
  constexpr size_t kPieceBytes = 1 << 20;
  PIPELOOM_ASSIGN_OR_RETURN(std::string out, formats::EncodeJson(head));
  out.resize(out.rfind("\n}"));
  out += ",\n \"ranks\": [";
  stored::Step stored;
  for (const RankPlan& rank : plan.ranks) {
    absl::StrAppend(&out, &rank == plan.ranks.data() ? "" : ",", "\n  {");
    if (rank.num_events != 0 || rank.num_slots != 0 || !rank.steps.empty()) {
      absl::StrAppend(&out, "\n   \"num_events\": ", rank.num_events,
                      ",\n   \"num_slots\": ", rank.num_slots,
                      ",\n   \"steps\": [");
      for (const PlanStep& step : rank.steps) {
        stored.Clear();
        PIPELOOM_RETURN_IF_ERROR(StoreStep(step, stored));
        if (&step != rank.steps.data()) out += ',';
        AppendJson(stored, out);
        if (out.size() < kPieceBytes) continue;
        PIPELOOM_RETURN_IF_ERROR(sink(out));
        out.clear();
      }
      out += "\n   ]\n  ";
    }
    out += '}';
  }
  return sink(out + "\n ]\n}\n");
}

// Messages that follow each other read as one.
absl::Status StreamBinary(stored::Plan part, const Plan& plan,
                          const ByteSink& sink) {
  for (int rank = 0;; ++rank) {
    PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes,
                              formats::EncodeBinary(part));
    PIPELOOM_RETURN_IF_ERROR(sink(bytes));
    if (rank == plan.num_ranks()) return absl::OkStatus();
    part.Clear();
    stored::RankPlan& to = *part.add_ranks();
    to.set_num_events(plan.ranks[rank].num_events);
    to.set_num_slots(plan.ranks[rank].num_slots);
    for (const PlanStep& step : plan.ranks[rank].steps)
      PIPELOOM_RETURN_IF_ERROR(StoreStep(step, *to.add_steps()));
  }
}

absl::Status Decode(std::string_view bytes, stored::Plan& stored) {
  std::optional<Diagnostic> fault;
  std::string place;
  if (formats::IsStoredBinary(bytes)) {
    fault = formats::DecodeBinary(bytes, kPlanFormat, stored);
  } else {
    PIPELOOM_ASSIGN_OR_RETURN(const std::string text,
                              DecodeText(std::string(bytes)));
    fault = formats::DecodeJson(text, kPlanFormat, stored);
    if (fault && fault->span) {
      const TextPosition at = PositionOf(text, fault->span->offset);
      place = absl::StrFormat("line %d, column %d: ", at.line, at.column);
    }
  }
  if (!fault) return absl::OkStatus();
  return absl::InvalidArgumentError(place + ToString(*fault));
}

}  // namespace

bool IsStoredPlan(std::string_view bytes) {
  stored::Header header;
  if (formats::IsStoredBinary(bytes)) {
    // A file that is cut off still has its start.
    static_cast<void>(
        header.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())));
  } else if (bytes.find('{') == std::string_view::npos) {
    return false;
  } else if (const absl::StatusOr<std::string> text =
                 DecodeText(std::string(bytes));
             text.ok() && text->find(kPlanFormat.name) != std::string::npos &&
             !FindJsonFault(*text)) {
    formats::DecodeJsonHeader(*text, header);
  }
  return header.format() == kPlanFormat.name;
}

absl::StatusOr<Plan> ParsePlan(std::string_view bytes) {
  stored::Plan stored;
  PIPELOOM_RETURN_IF_ERROR(Decode(bytes, stored));
  Plan plan;
  formats::LoadLayout(stored, plan);
  plan.sends_shapes = stored.sends_shapes();
  for (const stored::Collective& from : stored.collectives()) {
    Collective& collective = plan.collectives.emplace_back();
    PIPELOOM_RETURN_IF_ERROR(FromStored(from.kind(),
                                        stored::Collective::Kind_MAX,
                                        "collective's kind", collective.kind));
    if (from.has_subject()) collective.subject = from.subject();
    collective.ranks.assign(from.ranks().begin(), from.ranks().end());
  }
  for (const stored::RankPlan& from : stored.ranks()) {
    RankPlan& rank = plan.ranks.emplace_back();
    rank.num_events = from.num_events();
    rank.num_slots = from.num_slots();
    rank.steps.resize(from.steps_size());
    for (int i = 0; i < from.steps_size(); ++i) {
      absl::Status status = LoadStep(from.steps(i), rank.steps[i]);
      if (NeedsVersion2(rank.steps[i]) && stored.version() < 2)
        status = absl::InvalidArgumentError("a queue needs format version 2");
      if (status.ok()) continue;
      return absl::InvalidArgumentError(absl::StrFormat(
          "rank %d, step %d: %s", plan.num_ranks() - 1, i, status.message()));
    }
  }
  return plan;
}

absl::StatusOr<Plan> ReadPlan(std::string_view path) {
  return ParseFile(path, ParsePlan);
}

absl::StatusOr<std::string> SerializePlan(const Plan& plan, PlanFormat format) {
  std::string bytes;
  PIPELOOM_RETURN_IF_ERROR(
      StreamPlan(plan, format, [&](std::string_view piece) {
        bytes += piece;
        return absl::OkStatus();
      }));
  return bytes;
}

absl::Status StreamPlan(const Plan& plan, PlanFormat format,
                        const ByteSink& sink) {
  stored::Plan stored;
  formats::StoreLayout(plan, kPlanFormat, stored);
  stored.set_sends_shapes(plan.sends_shapes);
  for (const Collective& collective : plan.collectives) {
    stored::Collective& to = *stored.add_collectives();
    to.set_kind(ToStored<stored::Collective::Kind>(collective.kind));
    if (collective.subject != kNone) to.set_subject(collective.subject);
    for (int rank : collective.ranks) to.add_ranks(rank);
  }
  // Without queues and copies, earlier releases can read the file too.
  for (const RankPlan& rank : plan.ranks) {
    if (std::ranges::any_of(rank.steps, NeedsVersion2)) stored.set_version(2);
  }
  return format == PlanFormat::kJson ? StreamJson(stored, plan, sink)
                                     : StreamBinary(stored, plan, sink);
}

}  // namespace pipeloom
