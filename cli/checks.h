// What `validate` holds each file to: its flags, and a file of checks.

#ifndef PIPELOOM_CLI_CHECKS_H_
#define PIPELOOM_CLI_CHECKS_H_

#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/model.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom::cli {

inline constexpr char kChecksFile[] = ".pipeloom.json";

// Errors call each setting by its flag if `are_flags`.
absl::Status Apply(const Settings& settings, bool are_flags,
                   ValidateOptions& options);

// Whether the memory budget among `settings`, which have been applied, has a
// unit exactly if the costs have.
absl::Status CheckUnitOfBudget(const Settings& settings,
                               const ValidateOptions& options);

// `flags` over `checks`. Costs or layers among the flags take the place of the
// checks' model, and a split that of their split.
Settings Overridden(Settings checks, const Settings& flags);

class Checks {
 public:
  // Paths in the file are from its folder. Errors name the file and the entry.
  static absl::StatusOr<Checks> Read(const std::string& path);

  // These checks as they were in a baseline, or else as they are.
  Checks In(const std::string& baseline) const;

  // All that the entries name. It is an error if one matches nothing.
  absl::StatusOr<std::vector<std::string>> Sources() const;
  // Of each entry that names `source`, the later overriding the earlier.
  Settings SettingsOf(const std::string& source) const;
  // This file, and those that it names for costs.
  std::vector<std::string> Inputs() const;

 private:
  struct Entry {
    std::vector<std::string> sources;
    std::set<std::string> identities;
    // A pattern of its own that matches no file, if any.
    std::string unmatched;
    Settings settings;
  };

  static absl::StatusOr<Checks> Parse(const std::string& bytes,
                                      const std::string& folder);
  static absl::StatusOr<Entry> ParseEntry(const nlohmann::json& json,
                                          const std::string& folder);

  std::string path_;
  std::vector<Entry> entries_;
};

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_CHECKS_H_
