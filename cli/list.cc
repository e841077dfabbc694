#include "schedules/src/list.h"

#include <memory>
#include <string>

#include "cli/commands.h"
#include "cli/common.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/registry.h"

namespace pipeloom::cli {
namespace {

absl::StatusOr<Exit> List(const Output& output) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, output.Format());
  const Registry& registry = Registry::Global();
  PIPELOOM_RETURN_IF_ERROR(output.Write(
      format == "json" ? ListAsJson(registry) : ListAsText(registry)));
  return Exit::kSuccess;
}

}  // namespace

Command AddList(CLI::App& parent) {
  const auto output = std::make_shared<Output>();
  CLI::App& app = *parent.add_subcommand(
      "list", "Name the schedules, with their bubbles and memory");
  output->AddFormatTo(app, {"text", "json"});
  return {&app, [output] { return List(*output); }};
}

}  // namespace pipeloom::cli
