#include <CLI/CLI.hpp>
#include <csignal>
#include <new>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

absl::Status CheckSubcommand(std::string_view word,
                             const std::vector<Command>& commands) {
  std::vector<std::string_view> names;
  for (const Command& command : commands) {
    if (word.starts_with('-') || command.app->get_name() == word)
      return absl::OkStatus();
    names.emplace_back(command.app->get_name());
  }
  const std::optional<std::string_view> meant = Nearest(word, names);
  return absl::InvalidArgumentError(
      "unknown subcommand " + Quoted(word) +
      (meant ? "; did you mean " + Quoted(*meant) + "?"
             : "; --help lists them"));
}

Exit Run(int argc, char** argv) {
  CLI::App app(
      "Generates, checks, draws and lowers pipeline-parallel schedules.",
      "pipeloom");
  app.set_version_flag("--version", "pipeloom " PIPELOOM_VERSION);
  app.require_subcommand(1);
  std::vector<Command> commands;
  commands.push_back(AddList(app));
  commands.push_back(AddPrint(app));
  commands.push_back(AddExplain(app));
  commands.push_back(AddDiff(app));
  commands.push_back(AddValidate(app));
  commands.push_back(AddLower(app));
  commands.push_back(AddSimulate(app));
  commands.push_back(AddDiagnose(app));
  commands.push_back(AddCompletion(app));
  commands.push_back(AddEstimate(app));
  commands.push_back(AddTune(app));
  if (const absl::Status known =
          CheckSubcommand(argc > 1 ? argv[1] : "-", commands);
      !known.ok()) {
    ReportError(known);
    return Exit::kBadInput;
  }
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
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return static_cast<int>(pipeloom::cli::Run(argc, argv));
  } catch (const std::bad_alloc&) {
    pipeloom::cli::ReportError(absl::ResourceExhaustedError("out of memory"));
    return static_cast<int>(pipeloom::cli::Exit::kBadInput);
  }
}
