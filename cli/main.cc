#include <CLI/CLI.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "cli/common.h"

namespace pipeloom::cli {
namespace {

Exit Run(int argc, char** argv) {
  CLI::App app(
      "Generates, checks, draws and lowers pipeline-parallel schedules.",
      "pipeloom");
  app.set_version_flag("--version", "pipeloom " PIPELOOM_VERSION);
  app.require_subcommand(1);
  std::vector<Command> commands;
  commands.push_back(AddList(app));
  commands.push_back(AddPrint(app));
  commands.push_back(AddDiff(app));
  commands.push_back(AddValidate(app));
  commands.push_back(AddLower(app));
  commands.push_back(AddSimulate(app));
  commands.push_back(AddDiagnose(app));
  commands.push_back(AddCompletion(app));
  commands.push_back(AddTune(app));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? Exit::kSuccess : Exit::kBadInput;
  }
  for (const Command& command : commands) {
    if (!command.app->parsed()) continue;
    const absl::StatusOr<Exit> result = command.run();
    if (result.ok()) return *result;
    ReportError(result.status());
  }
  return Exit::kBadInput;
}

}  // namespace
}  // namespace pipeloom::cli

int main(int argc, char** argv) {
  return static_cast<int>(pipeloom::cli::Run(argc, argv));
}
