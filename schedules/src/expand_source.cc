// ExpandSource() of generate.h.

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/registry.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr int64_t kMostSources = 20'000;

// The text of a size with each range at its start, or at its end.
std::string AtEndOfRanges(const std::string& fields, bool last) {
  std::string text;
  for (const absl::string_view field : absl::StrSplit(fields, ',')) {
    const size_t dots = field.find(".."), value = field.find('=') + 1;
    absl::StrAppend(
        &text,
        last && dots != absl::string_view::npos
            ? absl::StrCat(field.substr(0, value), field.substr(dots + 2))
            : std::string(field.substr(0, dots)),
        ",");
  }
  return text;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandSource(std::string_view source) {
  const size_t colon = source.rfind(':');
  const std::string name(source.substr(0, colon));
  const std::string fields(
      colon == std::string_view::npos ? "" : source.substr(colon + 1));
  const bool all = absl::AsciiStrToLower(name) == "all" &&
                   !Registry::Global().Find(name).ok();
  if (IsScheduleFile(source) ||
      (!all && fields.find("..") == std::string::npos))
    return std::vector{std::string(source)};
  PIPELOOM_ASSIGN_OR_RETURN(const ScheduleSize low,
                            ParseScheduleSize(AtEndOfRanges(fields, false)));
  PIPELOOM_ASSIGN_OR_RETURN(const ScheduleSize high,
                            ParseScheduleSize(AtEndOfRanges(fields, true)));
  const auto refuse = [&](const std::string& cause) {
    return absl::InvalidArgumentError(Quoted(source) + cause);
  };
  if (low.ranks == 0 || low.microbatches == 0)
    return refuse(" needs both p and m, as in " + Printable(name) +
                  ":p=4,m=8..16");
  std::vector<std::string> names = {name};
  if (all) {
    names.clear();
    for (const Generator* generator : Registry::Global().List())
      names.push_back(generator->name);
  }
  int64_t count = std::ssize(names);
  for (const auto key :
       {&ScheduleSize::ranks, &ScheduleSize::microbatches,
        &ScheduleSize::stages_per_rank, &ScheduleSize::group}) {
    if (high.*key < low.*key) return refuse(" has a range that falls");
    count *= int64_t{high.*key} - low.*key + 1;
    if (count > kMostSources)
      return refuse(
          absl::StrCat(" stands for over ", kMostSources, " schedules"));
  }
  std::vector<std::string> sources;
  for (const std::string& each : names) {
    for (int64_t p = low.ranks; p <= high.ranks; ++p) {
      for (int64_t m = low.microbatches; m <= high.microbatches; ++m) {
        for (int64_t v = low.stages_per_rank; v <= high.stages_per_rank; ++v) {
          for (int64_t g = low.group; g <= high.group; ++g) {
            sources.push_back(absl::StrCat(
                each, ":p=", p, ",m=", m, v == 0 ? "" : absl::StrCat(",v=", v),
                g == 0 ? "" : absl::StrCat(",g=", g)));
          }
        }
      }
    }
  }
  return sources;
}

}  // namespace pipeloom
