#include "flight/diagnose.h"

#include <memory>
#include <optional>
#include <string>

#include "cli/commands.h"
#include "cli/common.h"
#include "flight/flight_record.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::cli {
namespace {

struct DiagnoseFlags {
  std::string folder;
  std::optional<int> attempt;
  bool dump = false;
  Output output;
};

absl::StatusOr<Exit> Run(const DiagnoseFlags& flags) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(const FlightFolder folder,
                            ReadFlightFolder(flags.folder, flags.attempt));
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check(folder.paths));
  if (flags.dump) {
    for (const std::string& problem : folder.problems) Warn(problem);
    PIPELOOM_RETURN_IF_ERROR(
        flags.output.Write(FlightRecordsToJson(folder.records)));
    return Exit::kSuccess;
  }
  const Diagnosis diagnosis = Diagnose(folder);
  PIPELOOM_RETURN_IF_ERROR(
      flags.output.Write(format == "json" ? DiagnosisToJson(diagnosis)
                                          : DiagnosisToText(diagnosis)));
  return diagnosis.healthy() ? Exit::kSuccess : Exit::kNegative;
}

}  // namespace

Command AddDiagnose(CLI::App& parent) {
  const auto flags = std::make_shared<DiagnoseFlags>();
  CLI::App* app = parent.add_subcommand(
      "diagnose", "Tell from flight records why a job hung or failed");
  app->footer("Exits with 1 unless the job looks healthy.");
  app->add_option("FOLDER", flags->folder, "The folder of flight records")
      ->required();
  app->add_option("--attempt", flags->attempt,
                  "Which attempt to look at; by default the latest")
      ->check(RefuseOddNumber);
  app->add_flag("--dump", flags->dump,
                "Print the records themselves, as JSON, instead");
  flags->output.AddFormatTo(*app, {"text", "json"});
  flags->output.AddFileTo(*app);
  return {app, [flags] { return Run(*flags); }};
}

}  // namespace pipeloom::cli
