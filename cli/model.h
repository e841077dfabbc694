// The flags that give a schedule its costs: those of its stages, or a model's
// layers and their split.

#ifndef PIPELOOM_CLI_MODEL_H_
#define PIPELOOM_CLI_MODEL_H_

#include <CLI/CLI.hpp>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/layers.h"

namespace pipeloom::cli {

// Values as text, by their keys in a file of checks, such as "max_memory".
using Settings = std::map<std::string, std::string>;

// The settings that name files.
inline constexpr const char* kModelFiles[] = {"costs", "layers", "split"};
// Those and the rest of a model's.
inline constexpr const char* kModelKeys[] = {"costs", "layers", "split",
                                             "layout", "recompute"};

// Adds the flags of kModelKeys, which fill in `settings`.
void AddModelFlags(CLI::App& app, Settings& settings);

std::vector<std::string> FilesOf(const Settings& settings);

struct Model {
  // Errors call each setting by its flag if `are_flags`.
  static absl::StatusOr<Model> Load(const Settings& settings,
                                    bool are_flags = true);

  // `schedule` is from `source`. It warns if that has a split of its own.
  absl::StatusOr<Costs> CostsOf(const Schedule& schedule,
                                const std::string& source) const;

  Costs costs;
  std::optional<LayeredModel> layered;
};

// If `tune` has left layer ranges beside `source`, and `model` takes none.
void WarnOfUnusedSplit(const LayeredModel& model, const std::string& source);

// "--max-memory", or else the key in quotes.
std::string NameOfSetting(const std::string& key, bool is_flag);

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_MODEL_H_
