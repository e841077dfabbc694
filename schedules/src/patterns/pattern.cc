#include "pipeloom/schedules/pattern.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "pipeloom/ir/status_macros.h"
#include "schedules/src/patterns/building_block.h"
#include "schedules/src/patterns/expression.h"

namespace pipeloom {
namespace {

// Every line is read again for each stage.
constexpr int kMaxLines = 100;
constexpr int kMaxLineLength = 1000;

constexpr std::pair<const char*, ActionKind> kActionKeys[] = {
    {"F", ActionKind::kForward},
    {"I", ActionKind::kBackwardInput},
    {"W", ActionKind::kBackwardWeight},
    {"B", ActionKind::kBackward}};

// "key = value". Later lines can use the key as a variable.
struct Line {
  std::string key;
  Expression value;
};

struct Pattern {
  std::vector<Line> lines;
  // Where each key is set, whether or not its value is an expression.
  std::map<std::string, std::string, std::less<>> places;
  StagesPerRank stages_per_rank;
  bool place_weights = false;
  bool fill = false;

  bool Has(std::string_view key) const { return places.contains(key); }
  absl::Status Error(std::string_view key, const std::string& message) const {
    return absl::InvalidArgumentError(
        absl::StrCat(places.find(key)->second, ": ", message));
  }
};

bool IsKeyword(const std::string& key) {
  constexpr std::string_view kKeywords[] = {
      "v", "rank", "period", "F", "I", "W", "B", "fill", "require"};
  return std::ranges::find(kKeywords, key) != std::end(kKeywords);
}

bool IsFreeName(const std::string& name, const Variables& variables) {
  const auto is_letter = [](char c) {
    return absl::ascii_isalnum(c) || c == '_';
  };
  return !name.empty() && !absl::ascii_isdigit(name.front()) &&
         std::ranges::all_of(name, is_letter) && !IsKeyword(name) &&
         !variables.contains(name) && name != "min" && name != "max";
}

// `text` is one line, without its comment. `place` is "FILE:LINE".
absl::Status ParseLine(absl::string_view text, const std::string& place,
                       Pattern& pattern, Variables& variables) {
  const auto column = [&](absl::string_view part) {
    return static_cast<int>(part.data() - text.data()) + 1;
  };
  const auto error = [&](absl::string_view at, const std::string& message) {
    return absl::InvalidArgumentError(
        absl::StrCat(place, ":", column(at), ": ", message));
  };
  if (text.size() > kMaxLineLength) return error(text, "the line is too long");
  const size_t equals = text.find('=');
  absl::string_view left = absl::StripAsciiWhitespace(text.substr(0, equals));
  if (equals == absl::string_view::npos) {
    return error(left, "expected KEY = VALUE, such as \"period = 3\"");
  }
  const absl::string_view value =
      absl::StripAsciiWhitespace(text.substr(equals + 1));
  const bool is_let =
      absl::ConsumePrefix(&left, "let ") || absl::ConsumePrefix(&left, "let\t");
  const std::string key(absl::StripLeadingAsciiWhitespace(left));
  if (is_let && !IsFreeName(key, variables)) {
    return error(left, "let needs a name that is not in use");
  }
  if (!is_let && !IsKeyword(key)) {
    return error(left,
                 "unknown key; the keys are v, rank, period, F, I, W, B, fill "
                 "and require, and \"let NAME = ...\" defines a name");
  }
  if (!pattern.places.emplace(key, absl::StrCat(place, ":", column(value)))
           .second) {
    return error(left, absl::StrCat(key, " is set twice"));
  }

  if (key == "v") {
    int count = 0;
    if (value != "any" && !(absl::SimpleAtoi(value, &count) && count >= 1)) {
      return error(value, "v must be a positive number, or any");
    }
    pattern.stages_per_rank =
        count == 0 ? StagesPerRank::Any(1) : StagesPerRank::Exactly(count);
  } else if (key == "fill") {
    if (value != "true" && value != "false") {
      return error(value, "fill must be true or false");
    }
    pattern.fill = value == "true";
  } else if (key == "W" && value == "auto") {
    pattern.place_weights = true;
  } else {
    Line line = {key, {std::string(value), place, column(value)}};
    PIPELOOM_RETURN_IF_ERROR(line.value.Check(variables));
    variables[key] = 0;
    pattern.lines.push_back(std::move(line));
  }
  return absl::OkStatus();
}

absl::Status CheckKeys(const Pattern& pattern, const std::string& name) {
  for (const char* key : {"period", "F"}) {
    if (pattern.Has(key)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        name, ":1:1: the pattern has no line \"", key, " = ...\""));
  }
  if (pattern.Has("B") && (pattern.Has("I") || pattern.Has("W"))) {
    return pattern.Error("B", "B stands for I and W; give it or them");
  }
  if (pattern.Has("I") != pattern.Has("W")) {
    return pattern.Has("I")
               ? pattern.Error("I", "I needs a W, such as \"W = auto\"")
               : pattern.Error("W", "W needs an I");
  }
  if (pattern.fill && pattern.Has("B")) {
    return pattern.Error("fill", "fill needs the backward split into I and W");
  }
  return absl::OkStatus();
}

// Turns a pattern into the building block for one size, and checks it.
class Expansion {
 public:
  Expansion(const Pattern& pattern, const ScheduleSize& size)
      : pattern_(pattern), size_(size), block_{.ranks = size.ranks} {}

  absl::StatusOr<Schedule> Run() && {
    for (int stage = 0; stage < size_.ranks * size_.stages_per_rank; ++stage) {
      PIPELOOM_RETURN_IF_ERROR(AddStage(stage));
    }
    PIPELOOM_RETURN_IF_ERROR(CheckPlacement());
    PIPELOOM_RETURN_IF_ERROR(CheckOrder());
    PIPELOOM_RETURN_IF_ERROR(CheckCollisions());
    if (pattern_.place_weights) {
      if (block_.period < 3 * size_.stages_per_rank) {
        return Error("W", "a period has no slot free for W");
      }
      PlaceWeights(block_);
    }
    Schedule schedule = Repeat(block_, size_.microbatches);
    return pattern_.fill ? FillGaps(std::move(schedule)) : std::move(schedule);
  }

 private:
  using Entry = BuildingBlock::Entry;

  static int Length(const Entry& entry) {
    return entry.action.kind == ActionKind::kBackward ? 2 : 1;
  }

  std::string SizeNote() const {
    return absl::StrFormat(" (with p=%d, v=%d)", size_.ranks,
                           size_.stages_per_rank);
  }
  absl::Status Error(std::string_view key, const std::string& message) const {
    return pattern_.Error(key, message + SizeNote());
  }

  absl::Status AddStage(int stage) {
    Variables variables = {
        {"s", stage}, {"p", size_.ranks}, {"v", size_.stages_per_rank}};
    for (const auto& [key, expression] : pattern_.lines) {
      const absl::StatusOr<int64_t> value = expression.Evaluate(variables);
      if (!value.ok()) {
        return absl::InvalidArgumentError(absl::StrCat(
            value.status().message(), " for stage ", stage, SizeNote()));
      }
      if (key == "require" && *value == 0) {
        return Error(key, "the pattern requires " + expression.text);
      }
      variables[key] = *value;
    }
    const int64_t rank =
        pattern_.Has("rank") ? variables["rank"] : stage % size_.ranks;
    if (rank < 0 || rank >= size_.ranks) {
      return Error("rank", absl::StrFormat(
                               "stage %d is on rank %d, which does not exist",
                               stage, rank));
    }
    block_.placement.push_back(static_cast<int>(rank));
    const int64_t period = variables["period"];
    if (period < 1 || (stage > 0 && period != block_.period)) {
      return Error("period",
                   absl::StrFormat("the period is %d for stage %d; it must be "
                                   "positive, and the same for every stage",
                                   period, stage));
    }
    block_.period = period;
    for (const auto& [key, kind] : kActionKeys) {
      const auto found = variables.find(key);
      if (found == variables.end()) continue;
      if (found->second < 0) {
        return Error(key, absl::StrFormat(
                              "%s of stage %d starts at the negative time %d",
                              key, stage, found->second));
      }
      block_.entries.push_back(
          {Action::Compute(kind, stage, 0), found->second});
    }
    return absl::OkStatus();
  }

  absl::Status CheckPlacement() const {
    std::vector<int> counts(size_.ranks);
    for (int rank : block_.placement) ++counts[rank];
    for (int rank = 0; rank < size_.ranks; ++rank) {
      if (counts[rank] == size_.stages_per_rank) continue;
      return Error("rank", absl::StrFormat("rank %d gets %d stages, not v",
                                           rank, counts[rank]));
    }
    return absl::OkStatus();
  }

  // Every stage has the same entries, in the order of kActionKeys.
  absl::Status CheckOrder() const {
    const std::vector<Entry>& entries = block_.entries;
    const size_t stride = entries.size() / block_.placement.size();
    for (size_t i = 1; i < entries.size(); ++i) {
      const Action& action = entries[i].action;
      size_t needed = i - 1;
      if (action.kind == ActionKind::kForward) {
        needed = i - stride;
      } else if (action.kind != ActionKind::kBackwardWeight &&
                 i + stride < entries.size()) {
        needed = i + stride;
      }
      const int64_t ready = entries[needed].slot + Length(entries[needed]);
      if (entries[i].slot >= ready) continue;
      return Error(ToString(action.kind),
                   absl::StrFormat("%s starts at %d, but needs %s, which ends "
                                   "at %d",
                                   ToString(action), entries[i].slot,
                                   ToString(entries[needed].action), ready));
    }
    return absl::OkStatus();
  }

  absl::Status CheckCollisions() const {
    // For each rank and each slot of the period, who takes it and when.
    std::map<std::pair<int, int64_t>, Entry> taken;
    for (const Entry& entry : block_.entries) {
      const int rank = block_.placement[entry.action.stage];
      for (int i = 0; i < Length(entry); ++i) {
        Entry mine = {entry.action, entry.slot + i};
        const auto [found, is_new] =
            taken.emplace(std::pair(rank, mine.slot % block_.period), mine);
        if (is_new) continue;
        Entry other = found->second;
        const int64_t slot = std::max(mine.slot, other.slot);
        for (Entry* repeat : {&mine, &other}) {
          repeat->action.microbatch =
              static_cast<int>((slot - repeat->slot) / block_.period);
        }
        return Error(
            ToString(entry.action.kind),
            absl::StrFormat("%s collides with %s on rank %d at time %d",
                            ToString(mine.action), ToString(other.action), rank,
                            slot));
      }
    }
    return absl::OkStatus();
  }

  const Pattern& pattern_;
  const ScheduleSize& size_;
  BuildingBlock block_;
};

}  // namespace

absl::StatusOr<Generator> ParsePattern(std::string_view text,
                                       std::string name) {
  const std::string lines = absl::StrReplaceAll({text.data(), text.size()},
                                                {{"\r\n", "\n"}, {"\r", "\n"}});
  Pattern pattern;
  Variables variables = {{"s", 0}, {"p", 0}, {"v", 0}};
  int number = 0;
  for (absl::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    line = line.substr(0, line.find('#'));
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    const std::string place = absl::StrCat(name, ":", number);
    if (pattern.places.size() == kMaxLines) {
      return absl::InvalidArgumentError(absl::StrCat(
          place, ":1: a pattern may set at most ", kMaxLines, " names"));
    }
    PIPELOOM_RETURN_IF_ERROR(ParseLine(line, place, pattern, variables));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(pattern, name));
  Generator generator = {
      .name = std::move(name),
      .summary = "a pattern",
      .stages_per_rank = pattern.stages_per_rank,
      .forward_only = !pattern.Has("B") && !pattern.Has("I")};
  generator.generate = [pattern =
                            std::move(pattern)](const ScheduleSize& size) {
    return Expansion(pattern, size).Run();
  };
  return generator;
}

}  // namespace pipeloom
