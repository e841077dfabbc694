#include <sched.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>

#include "absl/strings/numbers.h"
#include "pipeloom/executor/transports/gloo.h"

namespace pipeloom {

int StopGlooPreempting() {
  namespace fs = std::filesystem;
  int changed = 0;
  std::error_code error;
  for (fs::directory_iterator task("/proc/self/task", error), end;
       !error && task != end; task.increment(error)) {
    std::string name;
    std::ifstream(task->path() / "comm") >> name;
    pid_t thread = 0;
    const sched_param parameters = {};
    if (name == "gloo_tcp_loop" &&
        absl::SimpleAtoi(task->path().filename().string(), &thread) &&
        sched_getscheduler(thread) == SCHED_OTHER &&
        sched_setscheduler(thread, SCHED_BATCH, &parameters) == 0) {
      ++changed;
    }
  }
  return changed;
}

}  // namespace pipeloom
