// Usage: bench_planning SCHEDULE messages|plan
//
// Generates and verifies a schedule, then places its messages or lowers it to a
// checked Plan. Prints the time that took and the peak memory, as JSON.

#include <sys/resource.h>

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/status/status.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/schedules/generate.h"

namespace pipeloom {
namespace {

absl::Status Run(std::string_view source, bool full_plan) {
  PIPELOOM_ASSIGN_OR_RETURN(const Schedule schedule, LoadSchedule(source));
  if (full_plan) return Lower(schedule).status();
  PIPELOOM_RETURN_IF_ERROR(Verify(schedule));
  return PlaceMessages(schedule).status();
}

}  // namespace
}  // namespace pipeloom

int main(int argc, char** argv) {
  const std::string_view goal = argc == 3 ? argv[2] : "";
  if (goal != "messages" && goal != "plan") {
    std::cerr << "usage: bench_planning SCHEDULE messages|plan\n";
    return 2;
  }
  const auto start = std::chrono::steady_clock::now();
  const absl::Status status = pipeloom::Run(argv[1], goal == "plan");
  const std::chrono::duration<double> elapsed =
      std::chrono::steady_clock::now() - start;
  if (!status.ok()) {
    std::cerr << status.message() << "\n";
    return 1;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::cout << nlohmann::json{{"seconds", elapsed.count()},
                              {"peak_bytes", usage.ru_maxrss * 1024}}
            << "\n";
  return 0;
}
