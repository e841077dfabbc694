#include "schedules/src/list.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

std::string Describe(const StagesPerRank& range) {
  if (range.min == range.max) return absl::StrCat(range.min);
  if (range.max != StagesPerRank::kUnlimited) {
    return absl::StrCat(range.min, "-", range.max);
  }
  return range.min == 1 ? "any" : absl::StrCat(range.min, "+");
}

}  // namespace

std::string ListAsText(const Registry& registry) {
  std::vector<std::vector<std::string>> rows = {
      {"name", "v", "bubble", "memory", "what it does"}};
  for (const Generator* generator : registry.List()) {
    rows.push_back({generator->name, Describe(generator->stages_per_rank),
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
  const auto quote = [](std::string* out, const std::string& text) {
    out->append(JsonString(text));
  };
  const auto entry = [&](std::string* out, const Generator* generator) {
    const StagesPerRank& range = generator->stages_per_rank;
    absl::StrAppendFormat(
        out,
        R"(  {"name": %s, "aliases": [%s], "summary": %s, "bubble": %s, )"
        R"("memory": %s, "forward_only": %s, )"
        R"("stages_per_rank": {"min": %d, "max": %s, "default": %d}})",
        JsonString(generator->name),
        absl::StrJoin(generator->aliases, ", ", quote),
        JsonString(generator->summary), JsonString(generator->bubble),
        JsonString(generator->memory),
        generator->forward_only ? "true" : "false", range.min,
        range.max == StagesPerRank::kUnlimited ? "null"
                                               : absl::StrCat(range.max),
        range.usual);
  };
  return absl::StrCat("{\"schedules\": [\n",
                      absl::StrJoin(registry.List(), ",\n", entry), "\n]}\n");
}

}  // namespace pipeloom
