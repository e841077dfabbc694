#include "pipeloom/pipeline/choice.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/viz/print_figures.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr char kChoiceFormat[] = "pipeloom.choice";
constexpr int kChoiceVersion = 1;

// Each part is a file of its own kind.
template <typename Parse>
auto ParsePart(const nlohmann::json& file, const char* key, Parse parse)
    -> decltype(parse(std::string())) {
  if (!file.contains(key) || !file[key].is_object())
    return absl::InvalidArgumentError(absl::StrCat(key, " must be an object"));
  auto part = parse(file[key].dump());
  if (!part.ok()) return WithPlace(key, part.status());
  return part;
}

absl::Status ParseTexts(const nlohmann::json& file, Choice& choice) {
  const auto names = file.value("names", nlohmann::json::array());
  const auto reason = file.value("reason", nlohmann::json(""));
  if (!names.is_array() || !reason.is_string() ||
      !std::ranges::all_of(names, &nlohmann::json::is_string) ||
      (!names.empty() && names.size() != choice.split.num_layers())) {
    return absl::InvalidArgumentError(
        "names must have a text for each layer, and reason must be a text");
  }
  names.get_to(choice.names);
  reason.get_to(choice.reason);
  return absl::OkStatus();
}

std::string StageTable(const Choice& choice) {
  const auto span = [](const std::string& first, const std::string& last,
                       const char* between) {
    return Printable(first == last ? first : first + between + last);
  };
  std::vector<std::vector<std::string>> rows = {
      {"stage", "rank", "layers", "", ""}};
  for (int stage = 0; stage < choice.split.num_stages(); ++stage) {
    const auto [begin, end, recompute] = choice.split.stages[stage];
    const bool has_names = begin < end && !choice.names.empty();
    rows.push_back(
        {absl::StrCat(stage), absl::StrCat(choice.schedule.placement[stage]),
         begin < end ? span(absl::StrCat(begin), absl::StrCat(end - 1), "-")
                     : "none",
         has_names ? span(choice.names[begin], choice.names[end - 1], " to ")
                   : "",
         recompute ? "recomputes" : ""});
  }
  return Table(rows, "rrlll");
}

}  // namespace

absl::StatusOr<Costs> CostsOf(const Choice& choice) {
  if (choice.split.num_stages() != choice.schedule.num_stages()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the split has %d stages, and the schedule has %d",
        choice.split.num_stages(), choice.schedule.num_stages()));
  }
  if (!choice.layers) return Costs();
  return StageCosts({*choice.layers, choice.split}, choice.schedule);
}

std::string Describe(const Choice& choice) {
  const absl::StatusOr<Costs> costs = CostsOf(choice);
  if (!costs.ok()) return std::string(costs.status().message());
  const Schedule& schedule = choice.schedule;
  std::string text = absl::StrCat(
      "The schedule is ", Printable(schedule.name), ", with ",
      Count(schedule.num_microbatches, "microbatch", "microbatches"), " on ",
      Count(schedule.num_ranks(), "rank", "ranks"), ".\n\n",
      StageTable(choice));
  if (const absl::StatusOr<Figures> figures = PredictFigures(schedule, *costs);
      choice.layers && figures.ok()) {
    absl::StrAppend(&text, "\n", PrintMemoryParts(*figures),
                    "\nThe predicted step is ",
                    TimeText(*figures, figures->step), ", and the peak memory ",
                    MemoryText(figures->most_memory(), figures->has_units),
                    ".\n", DescribeHostMemory(*figures));
  }
  return text + Printable(choice.reason);
}

absl::StatusOr<std::string> SerializeChoice(const Choice& choice) {
  using nlohmann::json;
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::string schedule,
      SerializeSchedule(choice.schedule, ScheduleFormat::kJson));
  json file = {{"format", kChoiceFormat},
               {"version", kChoiceVersion},
               {"schedule", json::parse(schedule)},
               {"split", json::parse(SerializeLayerSplit(choice.split))},
               {"names", choice.names},
               {"reason", choice.reason}};
  if (choice.layers)
    file["layers"] = json::parse(SerializeLayerCosts(*choice.layers));
  return DumpJson(file);
}

absl::StatusOr<Choice> ParseChoice(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const nlohmann::json file, ParseJson(bytes));
  if (!file.contains("format") || file["format"] != kChoiceFormat) {
    return absl::InvalidArgumentError(absl::StrCat(
        "this is not a pipeline's choice, which has \"format\": \"",
        kChoiceFormat, "\""));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(file, kChoiceVersion));
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(
      file,
      {"format", "version", "schedule", "split", "layers", "names", "reason"}));
  Choice choice;
  PIPELOOM_ASSIGN_OR_RETURN(
      choice.schedule, ParsePart(file, "schedule", [](const std::string& part) {
        return ParseSchedule(part);
      }));
  PIPELOOM_ASSIGN_OR_RETURN(choice.split,
                            ParsePart(file, "split", ParseLayerSplit));
  if (file.contains("layers")) {
    PIPELOOM_ASSIGN_OR_RETURN(choice.layers,
                              ParsePart(file, "layers", ParseLayerCosts));
  }
  PIPELOOM_RETURN_IF_ERROR(ParseTexts(file, choice));
  PIPELOOM_RETURN_IF_ERROR(CostsOf(choice).status());
  return choice;
}

absl::StatusOr<Choice> ReadChoice(std::string_view path) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  absl::StatusOr<Choice> choice = ParseChoice(bytes);
  if (!choice.ok()) return WithPlace(DisplayName(path), choice.status());
  return choice;
}

absl::Status WriteChoice(std::string_view path, const Choice& choice) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes, SerializeChoice(choice));
  return WriteFile(path, bytes);
}

}  // namespace pipeloom
