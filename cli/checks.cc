#include "cli/checks.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "cli/baseline.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/registry.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kChecksVersion = 1;

// An empty value is an error: an unset shell variable must not lift a budget.
absl::StatusOr<double> ParseShare(const std::string& text) {
  const bool percent = text.ends_with('%');
  double value = 0;
  if (!absl::SimpleAtod(text.substr(0, text.size() - percent), &value))
    return absl::InvalidArgumentError(Quoted(text) + " is not a number");
  return percent ? value / 100 : value;
}

absl::Status ApplyOne(const std::string& key, const std::string& text,
                      ValidateOptions& options) {
  if (key == "max_memory") {
    PIPELOOM_ASSIGN_OR_RETURN(const MemoryLimit limit, ParseMemoryLimit(text));
    options.max_memory = limit.value;
  } else if (key == "queues") {
    PIPELOOM_ASSIGN_OR_RETURN(options.queues, ParseQueues(text));
  } else if (key == "runtime") {
    if (text != "pytorch" && text != "pipeloom")
      return absl::InvalidArgumentError(Quoted(text) +
                                        " is neither pipeloom nor pytorch");
    options.runtime =
        text == "pytorch" ? Runtime::kPyTorch : Runtime::kPipeloom;
  } else if (key == "expect") {
    PIPELOOM_ASSIGN_OR_RETURN(const ScheduleSize size, ParseScheduleSize(text));
    if (size == ScheduleSize{} || size.group != 0)
      return absl::InvalidArgumentError("it needs p, m or v, as in p=4");
    options.expect = {size.ranks, size.microbatches, size.stages_per_rank};
  } else {
    PIPELOOM_ASSIGN_OR_RETURN(const double value, ParseShare(text));
    if (key == "max_bubble") options.max_bubble = value;
    if (key == "max_slowdown") options.max_slowdown = value;
    if (key == "max_memory_growth") options.max_memory_growth = value;
  }
  return CheckOptions(options);
}

bool HasWildcard(const std::string& text) {
  return text.find_first_of("*?[") != std::string::npos;
}

// Adds the files below `folder` that the parts from `part` on match. "**"
// stands for any folders that are not hidden.
void Expand(const fs::path& folder, fs::path::iterator part,
            fs::path::iterator end, std::set<std::string>& files) {
  std::error_code error;
  if (part == end) {
    if (fs::exists(fs::symlink_status(folder, error)) &&
        !fs::is_directory(folder, error))
      files.insert(folder.lexically_normal().string());
    return;
  }
  const auto next = std::next(part);
  if (!HasWildcard(*part)) return Expand(folder / *part, next, end, files);
  const bool deep = *part == "**";
  if (deep) Expand(folder, next, end, files);
  for (fs::directory_iterator entry(folder, error), last; entry != last;
       entry.increment(error)) {
    if (fnmatch(part->c_str(), entry->path().filename().c_str(), FNM_PERIOD) !=
        0)
      continue;
    const bool descends =
        deep && entry->is_directory(error) && !entry->is_symlink(error);
    if (descends || !deep || next == end)
      Expand(entry->path(), descends ? part : next, end, files);
  }
}

// The same for every spelling of one source.
std::string Identity(const std::string& source) {
  std::string identity = FileOfSource(source);
  if (!identity.empty() && identity != "-") {
    std::error_code error;
    const fs::path path = fs::absolute(identity, error);
    identity =
        fs::weakly_canonical(path.parent_path(), error) / path.filename();
  }
  const size_t colon = source.rfind(':');
  if (FileOfSource(source) == source || colon == std::string::npos)
    return identity.empty() ? source : identity;
  const ScheduleSize size =
      ParseScheduleSize(source.substr(colon + 1)).value_or(ScheduleSize());
  return absl::StrCat(identity.empty() ? source.substr(0, colon) : identity,
                      ":", size.ranks, ",", size.microbatches, ",",
                      size.stages_per_rank, ",", size.group);
}

std::string FolderOf(const std::string& path) {
  const fs::path folder = fs::path(path).parent_path();
  return folder.empty() ? "." : folder.string();
}

absl::StatusOr<std::string> TextOf(const std::string& key,
                                   const nlohmann::json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number() || (key == "recompute" && value.is_boolean()))
    return value.dump();
  return absl::InvalidArgumentError(Quoted(key) +
                                    " must be a string or a number");
}

}  // namespace

absl::Status Apply(const Settings& settings, bool are_flags,
                   ValidateOptions& options) {
  for (const auto& [key, text] : settings) {
    if (std::ranges::count(kModelKeys, key) > 0) continue;
    const absl::Status status = ApplyOne(key, text, options);
    if (!status.ok()) return WithPlace(NameOfSetting(key, are_flags), status);
  }
  return absl::OkStatus();
}

absl::Status CheckUnitOfBudget(const Settings& settings,
                               const ValidateOptions& options) {
  if (!settings.contains("max_memory")) return absl::OkStatus();
  PIPELOOM_ASSIGN_OR_RETURN(const MemoryLimit limit,
                            ParseMemoryLimit(settings.at("max_memory")));
  return CheckUnits(
      limit, options.model ? options.model->layers.costs : options.costs);
}

Settings Overridden(Settings checks, const Settings& flags) {
  const bool has_split = flags.contains("split") || flags.contains("layout");
  if (flags.contains("costs") || flags.contains("layers")) {
    checks.erase("costs");
    checks.erase("layers");
  }
  if (flags.contains("costs")) checks.erase("recompute");
  if (flags.contains("costs") || has_split) {
    checks.erase("split");
    checks.erase("layout");
  }
  for (const auto& [key, text] : flags) checks[key] = text;
  return checks;
}

absl::StatusOr<Checks::Entry> Checks::ParseEntry(const nlohmann::json& json,
                                                 const std::string& folder) {
  PIPELOOM_RETURN_IF_ERROR(CheckIsObject(json));
  PIPELOOM_RETURN_IF_ERROR(
      CheckKeys(json, {"files", "costs", "layers", "split", "layout",
                       "recompute", "expect", "queues", "runtime", "max_memory",
                       "max_bubble", "max_slowdown", "max_memory_growth"}));
  Entry entry;
  for (const auto& [key, value] : json.items()) {
    if (key == "files") continue;
    PIPELOOM_ASSIGN_OR_RETURN(entry.settings[key], TextOf(key, value));
  }
  for (const char* key : kModelFiles) {
    if (const auto file = entry.settings.find(key);
        file != entry.settings.end())
      file->second = (fs::path(folder) / file->second).string();
  }
  ValidateOptions trial;
  PIPELOOM_RETURN_IF_ERROR(Apply(entry.settings, /*are_flags=*/false, trial));
  nlohmann::json files = json.value("files", nlohmann::json::array());
  if (!files.is_array()) files = nlohmann::json::array({files});
  if (files.empty())
    return absl::InvalidArgumentError("\"files\" is missing or empty");
  for (const nlohmann::json& value : files) {
    PIPELOOM_ASSIGN_OR_RETURN(const std::string text, TextOf("files", value));
    std::set<std::string> found;
    if (HasWildcard(text)) {
      // A pattern's size follows its file.
      const std::string file =
          FileOfSource(text).empty() ? text : FileOfSource(text);
      const fs::path parts(file);
      std::set<std::string> matches;
      Expand(folder, parts.begin(), parts.end(), matches);
      for (const std::string& match : matches)
        found.insert(match + text.substr(file.size()));
    } else {
      const std::string path =
          (fs::path(folder) / text).lexically_normal().string();
      std::error_code error;
      const bool is_name =
          FileOfSource(text).empty() && !fs::exists(path, error);
      found.insert(is_name ? text : path == "-" ? "./-" : path);
    }
    if (found.empty()) entry.unmatched = text;
    entry.sources.insert(entry.sources.end(), found.begin(), found.end());
  }
  for (const std::string& source : entry.sources)
    entry.identities.insert(Identity(source));
  return entry;
}

absl::StatusOr<Checks> Checks::Parse(const std::string& bytes,
                                     const std::string& folder) {
  PIPELOOM_ASSIGN_OR_RETURN(const nlohmann::json json, ParseJson(bytes));
  PIPELOOM_RETURN_IF_ERROR(CheckIsObject(json));
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(json, kChecksVersion));
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(json, {"version", "checks"}));
  if (!json.contains("checks") || !json["checks"].is_array() ||
      json["checks"].empty())
    return absl::InvalidArgumentError(
        "\"checks\" must be a list of one entry or more");
  Checks checks;
  for (const nlohmann::json& each : json["checks"]) {
    absl::StatusOr<Entry> entry = ParseEntry(each, folder);
    if (!entry.ok())
      return WithPlace(absl::StrCat("entry ", checks.entries_.size() + 1),
                       entry.status());
    checks.entries_.push_back(*std::move(entry));
  }
  return checks;
}

absl::StatusOr<Checks> Checks::Read(const std::string& path) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  absl::StatusOr<Checks> checks = Parse(bytes, FolderOf(path));
  if (!checks.ok()) return WithPlace(DisplayName(path), checks.status());
  checks->path_ = path;
  for (int index = 0; index < checks->entries_.size(); ++index) {
    const Settings& settings = checks->entries_[index].settings;
    // An entry may leave its layers to an earlier one.
    if (!settings.contains("costs") && !settings.contains("layers")) continue;
    const absl::Status model =
        Model::Load(settings, /*are_flags=*/false).status();
    if (!model.ok())
      return WithPlace(absl::StrCat(DisplayName(path), ": entry ", index + 1),
                       model);
  }
  return checks;
}

Checks Checks::In(const std::string& baseline) const {
  if (path_.empty()) return *this;
  const absl::StatusOr<std::string> bytes = ReadOld(baseline, path_);
  return bytes.ok() ? Parse(*bytes, FolderOf(path_)).value_or(*this) : *this;
}

absl::StatusOr<std::vector<std::string>> Checks::Sources() const {
  std::vector<std::string> sources;
  std::set<std::string> seen;
  for (const std::string& input : Inputs()) seen.insert(Identity(input));
  for (const Entry& entry : entries_) {
    if (!entry.unmatched.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(DisplayName(path_), ": ",
                                                     Quoted(entry.unmatched),
                                                     " matches no file"));
    }
    for (const std::string& source : entry.sources) {
      if (seen.insert(Identity(source)).second) sources.push_back(source);
    }
  }
  return sources;
}

Settings Checks::SettingsOf(const std::string& source) const {
  Settings settings;
  const std::string identity = Identity(source),
                    file = Identity(FileOfSource(source));
  for (const Entry& entry : entries_) {
    if (!entry.identities.contains(identity) &&
        !entry.identities.contains(file))
      continue;
    settings = Overridden(std::move(settings), entry.settings);
  }
  return settings;
}

std::vector<std::string> Checks::Inputs() const {
  std::vector<std::string> inputs = {path_};
  for (const Entry& entry : entries_) {
    for (const std::string& file : FilesOf(entry.settings))
      inputs.push_back(file);
  }
  return inputs;
}

}  // namespace pipeloom::cli
