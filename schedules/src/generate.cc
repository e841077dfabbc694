#include "pipeloom/schedules/generate.h"

#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/pattern.h"
#include "pipeloom/schedules/registry.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr int kMaxPatternBytes = 1 << 20;

bool IsPattern(std::string_view name) {
  return absl::EndsWithIgnoreCase({name.data(), name.size()}, ".loom");
}

bool IsFile(std::string_view path) {
  std::error_code ignored;
  const auto status = std::filesystem::status(path, ignored);
  return exists(status) && !is_directory(status);
}

bool IsScheduleFile(std::string_view source, const Registry& registry) {
  if (IsPattern(source)) return false;
  if (source == "-" || IsFile(source)) return true;
  const size_t colon = source.rfind(':');
  if (colon == std::string_view::npos) return !registry.Find(source).ok();
  // "runs/12:30.csv" is a missing file, but "1f1b:p=4.5" is a bad size.
  const std::string_view name = source.substr(0, colon);
  if (IsPattern(name)) return false;
  return name.find('/') != std::string_view::npos ||
         source.find('/', colon) != std::string_view::npos ||
         ScheduleFormatOfPath(source).has_value();
}

// A source that is no schedule file.
struct SizedName {
  std::string_view name;
  ScheduleSize size;
};

absl::StatusOr<SizedName> SplitSource(std::string_view source) {
  const std::string_view name =
      IsPattern(source) ? source : source.substr(0, source.rfind(':'));
  const std::string_view fields =
      name == source ? "" : source.substr(name.size() + 1);
  PIPELOOM_ASSIGN_OR_RETURN(const ScheduleSize size, ParseScheduleSize(fields));
  if (size.ranks == 0 || size.microbatches == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(source), " needs both p and m, as in ",
                     Printable(name), ":p=4,m=8"));
  }
  return SizedName{name, size};
}

}  // namespace

absl::StatusOr<ScheduleSize> ParseScheduleSize(std::string_view text) {
  ScheduleSize size;
  for (absl::string_view field :
       absl::StrSplit(absl::string_view(text.data(), text.size()), ',',
                      absl::SkipWhitespace())) {
    const auto error = [&](const char* cause) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted({field.data(), field.size()}), ": ", cause));
    };
    const std::pair<absl::string_view, absl::string_view> sides =
        absl::StrSplit(field, absl::MaxSplits('=', 1));
    const absl::string_view key = absl::StripAsciiWhitespace(sides.first);
    int* count = nullptr;
    if (key == "p") count = &size.ranks;
    if (key == "m") count = &size.microbatches;
    if (key == "v") count = &size.stages_per_rank;
    if (key == "g") count = &size.group;
    if (count == nullptr) {
      return error(
          "expected p=RANKS, m=MICROBATCHES, v=STAGES_PER_RANK or g=GROUP");
    }
    if (*count != 0) return error("that key is given twice");
    if (!absl::SimpleAtoi(sides.second, count)) {
      return error("the value is not a whole number, or is too large");
    }
    if (*count < 1) return error("the value must be at least 1");
  }
  return size;
}

bool IsScheduleFile(std::string_view source) {
  return IsScheduleFile(source, Registry::Global());
}

std::string FileOfSource(std::string_view source) {
  if (IsScheduleFile(source) || IsPattern(source)) return std::string(source);
  const std::string_view name = source.substr(0, source.rfind(':'));
  return std::string(IsPattern(name) ? name : "");
}

absl::StatusOr<Schedule> LoadSchedule(std::string_view source,
                                      std::vector<std::string>* warnings) {
  return LoadSchedule(source, Registry::Global(), warnings);
}

absl::StatusOr<Schedule> LoadSchedule(std::string_view source,
                                      const Registry& registry,
                                      std::vector<std::string>* warnings) {
  if (IsScheduleFile(source, registry)) return ReadSchedule(source, warnings);
  PIPELOOM_ASSIGN_OR_RETURN(const SizedName parts, SplitSource(source));
  if (!IsPattern(parts.name)) return registry.Generate(parts.name, parts.size);
  PIPELOOM_ASSIGN_OR_RETURN(std::string bytes,
                            ReadFile(parts.name, kMaxPatternBytes));
  return GenerateFromPattern(source, std::move(bytes));
}

absl::StatusOr<Schedule> GenerateFromPattern(std::string_view source,
                                             std::string bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const SizedName parts, SplitSource(source));
  const absl::StatusOr<std::string> text = DecodeText(std::move(bytes));
  if (!text.ok()) return WithPlace(parts.name, text.status());
  PIPELOOM_ASSIGN_OR_RETURN(const Generator pattern,
                            ParsePattern(*text, Printable(parts.name)));
  return Generate(pattern, parts.size);
}

}  // namespace pipeloom
