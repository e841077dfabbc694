// What must hold for any bytes at all. Each function aborts if it does not.

#ifndef PIPELOOM_TESTS_FUZZ_TARGETS_H_
#define PIPELOOM_TESTS_FUZZ_TARGETS_H_

#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "flight/flight_record.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/ir/report.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/trace.h"
#include "pipeloom/ir/validate.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/schedules/pattern.h"
#include "support/text.h"

namespace pipeloom::fuzz {

inline void Require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "broken property: %s\n", property);
  std::abort();
}

inline void FuzzSchedule(std::string_view bytes) {
  const Queues queues = kAllQueues[bytes.size() % 4];
  ValidateOptions options{.queues = queues};
  if (bytes.size() % 3 == 0) {
    options.runtime = Runtime::kPyTorch;
    options.max_memory = 2;
    options.max_bubble = 0.1;
  }
  const Validation result = ValidateBytes(std::string(bytes), "input", options);
  for (const LocatedDiagnostic& finding : result.findings) {
    for (const std::string& text :
         {finding.diagnostic.message, finding.location.excerpt}) {
      Require(Printable(text) == text, "a report holds only printable text");
    }
  }
  FormatReport({&result, 1}, {static_cast<ReportFormat>(bytes.size() % 5)});

  const absl::StatusOr<Schedule> schedule = ParseSchedule(bytes);
  Require(schedule.ok() == (result.verdict != Verdict::kUnchecked),
          "validation checks exactly what parses");
  if (!schedule.ok()) return;
  const bool valid = Verify(*schedule, queues).ok();
  Require(valid || !result.valid(), "validation is no laxer than Verify");
  Require(Simulate(*schedule).ok() || !valid, "a valid schedule simulates");
  for (ScheduleFormat format : {ScheduleFormat::kCsv, ScheduleFormat::kProto}) {
    const auto written = SerializeSchedule(*schedule, format);
    if (!written.ok()) {
      Require(format == ScheduleFormat::kCsv &&
                  (!valid || !schedule->skips.empty()),
              "only CSV refuses, and only skips or faults");
      continue;
    }
    const absl::StatusOr<Schedule> again = ParseSchedule(*written);
    Require(again.ok() && *again == *schedule, "a schedule reads back");
  }
}

inline void FuzzOtherFiles(std::string_view bytes) {
  if (const absl::StatusOr<Costs> costs = ParseCosts(bytes); costs.ok()) {
    const absl::StatusOr<Costs> again = ParseCosts(SerializeCosts(*costs));
    Require(again.ok() && *again == *costs, "costs read back");
  }
  if (const absl::StatusOr<Plan> plan = ParsePlan(bytes); plan.ok()) {
    const auto written = SerializePlan(*plan, PlanFormat::kProto);
    Require(written.ok(), "a plan that was read can be written");
    const absl::StatusOr<Plan> again = ParsePlan(*written);
    Require(again.ok() && *again == *plan, "a plan reads back");
  }
  ParseLayerCosts(bytes).IgnoreError();
  ParseLayerSplit(bytes).IgnoreError();
  ParseFlightRecord(bytes).IgnoreError();
  ParseTrace(bytes).IgnoreError();
  ParsePattern(bytes, "input").IgnoreError();
}

}  // namespace pipeloom::fuzz

#endif  // PIPELOOM_TESTS_FUZZ_TARGETS_H_
