#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/registry.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

std::string DescribeRange(const StagesPerRank& range) {
  if (range.min == range.max) return absl::StrCat(range.min);
  if (range.max != StagesPerRank::kUnlimited) {
    return absl::StrCat(range.min, "-", range.max);
  }
  return range.min == 1 ? "any" : absl::StrCat(range.min, "+");
}

std::string ListAsText(const Registry& registry) {
  std::vector<std::vector<std::string>> rows = {
      {"name", "v", "bubble", "memory", "what it does"}};
  for (const Generator* generator : registry.List()) {
    rows.push_back({generator->name, DescribeRange(generator->stages_per_rank),
                    Printable(generator->bubble), Printable(generator->memory),
                    Printable(generator->summary)});
  }
  return Table(rows, "lllll") + R"(
Write NAME:p=RANKS,m=MICROBATCHES[,v=STAGES_PER_RANK]. PyTorch's names work too.
F, I and W are a rank's time for one microbatch: forward, input gradient, weight
gradient. The bubble is a rank's idle time in its span, with a full pipeline and
free messages; for the V schedules, also with F = I = W. Memory counts the
microbatches that a rank holds in all its stages at once.
)";
}

std::string ListAsJson(const Registry& registry) {
  nlohmann::json list;
  for (const Generator* generator : registry.List()) {
    const StagesPerRank& range = generator->stages_per_rank;
    nlohmann::json stages = {
        {"min", range.min}, {"max", range.max}, {"default", range.usual}};
    if (range.max == StagesPerRank::kUnlimited) stages["max"] = nullptr;
    list.push_back({{"name", generator->name},
                    {"aliases", generator->aliases},
                    {"summary", generator->summary},
                    {"bubble", generator->bubble},
                    {"memory", generator->memory},
                    {"forward_only", generator->forward_only},
                    {"stages_per_rank", stages}});
  }
  return DumpJson({{"schedules", list}});
}

absl::StatusOr<Exit> List(const Output& output) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, output.Format());
  const Registry& registry = Registry::Global();
  PIPELOOM_RETURN_IF_ERROR(output.Write(
      format == "json" ? ListAsJson(registry) : ListAsText(registry)));
  return Exit::kSuccess;
}

}  // namespace

Command AddList(CLI::App& parent) {
  const auto output = std::make_shared<Output>();
  CLI::App& app = *parent.add_subcommand(
      "list", "Name the schedules, with their bubbles and memory");
  output->AddFormatTo(app, {"text", "json"});
  return {&app, [output] { return List(*output); }};
}

}  // namespace pipeloom::cli
