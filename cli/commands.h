// The subcommands. Each is a file that declares its flags and calls a library.

#ifndef PIPELOOM_CLI_COMMANDS_H_
#define PIPELOOM_CLI_COMMANDS_H_

#include <CLI/CLI.hpp>
#include <functional>

#include "absl/status/statusor.h"

namespace pipeloom::cli {

enum class Exit {
  kSuccess = 0,   // done, valid or equal
  kNegative = 1,  // invalid, different, or no schedule fits
  kBadInput = 2,  // bad usage, or input that cannot be read or parsed
};

struct Command {
  CLI::App* app = nullptr;
  // Runs after parsing. An error is printed and exits with kBadInput.
  std::function<absl::StatusOr<Exit>()> run;
};

// Each adds its subcommand to `parent`.
Command AddPrint(CLI::App& parent);
Command AddExplain(CLI::App& parent);
Command AddDiff(CLI::App& parent);
Command AddValidate(CLI::App& parent);
Command AddLower(CLI::App& parent);
Command AddSimulate(CLI::App& parent);
Command AddDiagnose(CLI::App& parent);
Command AddCompletion(CLI::App& parent);
Command AddList(CLI::App& parent);
Command AddEstimate(CLI::App& parent);
Command AddTune(CLI::App& parent);

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_COMMANDS_H_
