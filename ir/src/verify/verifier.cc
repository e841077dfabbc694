#include "pipeloom/ir/verifier.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/src/verify/checks.h"
#include "ir/src/verify/dependency_graph.h"

namespace pipeloom {
namespace {

using verify::Context;

// A status is read in a log, where a few faults are enough.
constexpr int kFaultsInAStatus = 5;

absl::Status ToStatus(const DiagnosticList& errors) {
  if (errors.empty()) return absl::OkStatus();
  std::string text;
  for (const Diagnostic& error : errors.kept())
    absl::StrAppend(&text, text.empty() ? "" : "\n", ToString(error));
  if (errors.omitted() > 0)
    absl::StrAppend(&text, "\nand ", errors.omitted(), " more");
  return absl::InvalidArgumentError(text);
}

void CheckRows(Context& context) {
  context.suspect.resize(context.index.size());
  verify::CheckActions(context);
  verify::CheckComplete(context);
  verify::CheckOrder(context);
}

bool HasCycle(const Context& context, Queues queues) {
  const DependencyGraph graph(context.index, {queues, &context.suspect});
  return !graph.Sort().knots.empty();
}

// Returns whether there were any.
bool ReportCycles(Context& context, std::optional<Queues> queues) {
  const DependencyGraph graph(context.index, {queues, &context.suspect});
  const std::vector<std::vector<int>> knots = graph.Sort().knots;
  verify::ReportDeadlocks(context, graph, knots);
  return !knots.empty();
}

void CheckAll(Context& context, const VerifyOptions& options, Faults& faults) {
  CheckRows(context);
  verify::CheckSharding(context);
  // Two messages that a sender and a receiver put in different orders wait for
  // each other in the graph, so this one test covers matching too.
  if (!HasCycle(context, options.queues)) return;

  const bool only_fault = faults.errors.empty();
  const bool matched = verify::CheckMatching(context, options.queues);
  // No order of messages mends a cycle in the compute, so that is the cause.
  if (ReportCycles(context, std::nullopt)) return;
  // After a mismatch, only a deadlock that needs no queue is a separate fault.
  ReportCycles(context, matched ? options.queues : Queues::kNone);
  for (Queues looser : kAllQueues) {
    if (!only_fault || looser <= options.queues || HasCycle(context, looser))
      continue;
    faults.safe_under = looser;
    faults.errors.kept().front().notes.push_back({absl::StrCat(
        "this order of messages is safe under --queues ", ToString(looser),
        ", but not under --queues ", ToString(options.queues))});
    break;
  }
}

}  // namespace

Faults FindFaults(const Schedule& schedule, const VerifyOptions& options) {
  Faults faults{.errors = DiagnosticList(options.max_diagnostics)};
  if (!verify::CheckShape(schedule, faults.errors)) return faults;
  const ActionIndex index(schedule);
  Context context{.index = index, .errors = faults.errors};
  CheckAll(context, options, faults);
  if (options.advise && !faults.errors.empty())
    verify::AddRemedies(context, options.queues);
  return faults;
}

absl::Status Verify(const Schedule& schedule, Queues queues) {
  return ToStatus(FindFaults(schedule, {queues, kFaultsInAStatus}).errors);
}

std::optional<ActionIndex> TryIndex(const Schedule& schedule) {
  DiagnosticList errors(1);
  if (!verify::CheckShape(schedule, errors)) return std::nullopt;
  return ActionIndex(schedule);
}

absl::StatusOr<OrderedCompute> OrderCompute(const Schedule& schedule) {
  DiagnosticList errors(kFaultsInAStatus);
  if (!verify::CheckShape(schedule, errors)) return ToStatus(errors);
  ActionIndex index(schedule);
  Context context{.index = index, .errors = errors, .compute_only = true};
  CheckRows(context);
  const DependencyGraph graph(index, {.ignored = &context.suspect});
  DependencyGraph::Sorted sorted = graph.Sort();
  verify::ReportDeadlocks(context, graph, sorted.knots);
  if (!errors.empty()) return ToStatus(errors);
  return OrderedCompute{std::move(index), std::move(sorted.order)};
}

}  // namespace pipeloom
