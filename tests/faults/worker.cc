// One rank of a small job on Gloo, which suffers a fault when told to. See
// campaign.py, which starts it.

#include <ATen/ATen.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "pipeloom/executor/executor.h"
#include "pipeloom/executor/transports/gloo.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"

namespace pipeloom {
namespace {

using std::chrono::milliseconds;
using Flags = std::map<std::string, std::string>;

// Appends a line of tab-separated fields to the job's log.
void Log(const Flags& flags, const std::string& what, const std::string& text) {
  std::ofstream(flags.at("log"), std::ios::app)
      << absl::StrCat(what, "\t", std::getenv("RANK"), "\t",
                      absl::ToUnixMicros(absl::Now()), "\t", text, "\n");
}

// Strikes at the `at`-th chance from step `from_step` on.
class Fault {
 public:
  Fault(const Flags& flags, bool is_victim)
      : flags_(flags),
        kind_(is_victim ? flags.at("fault") : "none"),
        from_step_(std::stoi(flags.at("from_step"))),
        countdown_(std::stoi(flags.at("at"))) {}

  absl::Status OnEvent(const HookEvent& event, bool before) {
    const bool starts_compute = before && event.kind == HookKind::kCompute;
    if (starts_compute) place_ = ToString(event.action);
    if (event.step < from_step_ || kind_ == "outside") return absl::OkStatus();
    if (kind_ == "throw" || kind_ == "hang" || kind_ == "slow") {
      if (starts_compute && countdown_-- == 0) armed_ = true;
    } else if (countdown_-- == 0) {
      Strike();
    }
    return absl::OkStatus();
  }
  // Called from the model's own code, forward and backward.
  void InModel() {
    if (std::exchange(armed_, false)) Strike();
  }
  void AfterStep(int step) {
    if (kind_ == "outside" && step == from_step_) Strike();
  }

 private:
  void Strike() {
    if (kind_ == "none") return;
    // NOLINTNEXTLINE(bugprone-command-processor): the campaign's own command.
    if (kind_ == "cut" && std::system(flags_.at("command").c_str()) != 0) {
      throw std::runtime_error("could not cut the link");
    }
    Log(flags_, "fault", place_);
    if (kind_ == "kill") std::raise(SIGKILL);
    if (kind_ == "stop") std::raise(SIGSTOP);
    if (kind_ == "throw") throw std::runtime_error("the seeded exception");
    if (kind_ == "slow") {
      std::this_thread::sleep_for(
          milliseconds(std::stoi(flags_.at("timeout_ms")) + 1000));
    }
    while (kind_ == "hang" || kind_ == "outside") pause();
  }

  const Flags& flags_;
  const std::string kind_;
  const int from_step_;
  int countdown_;
  bool armed_ = false;
  std::string place_;
};

Stage MakeStage(int index, Fault& fault) {
  const at::Tensor weight = at::eye(8).requires_grad_();
  const auto in_backward = [&fault](const at::Tensor&) { fault.InModel(); };
  weight.register_hook(in_backward);
  return {.index = index,
          .forward =
              [=, &fault](const at::Tensor& x) {
                fault.InModel();
                std::this_thread::sleep_for(milliseconds(1));
                at::Tensor y = x.mm(weight).tanh();
                y.register_hook(in_backward);
                return y;
              },
          .parameters = {weight}};
}

absl::Status Run(const Flags& flags) {
  PIPELOOM_ASSIGN_OR_RETURN(const Schedule schedule,
                            LoadSchedule(flags.at("schedule")));
  PIPELOOM_ASSIGN_OR_RETURN(const World world, WorldFromEnvironment());
  const int depth = schedule.num_ranks();
  GlooOptions row, column;
  for (int rank = 0; rank < world.size; ++rank) {
    if (rank / depth == world.rank / depth) row.ranks.push_back(rank);
    if (rank % depth == world.rank % depth) column.ranks.push_back(rank);
  }
  PIPELOOM_ASSIGN_OR_RETURN(const auto pipeline, MakeGlooTransport(world, row));
  std::shared_ptr<Transport> data_parallel;
  if (world.size > depth) {
    PIPELOOM_ASSIGN_OR_RETURN(data_parallel, MakeGlooTransport(world, column));
  }
  // A job that torchrun has restarted is spared.
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  Fault fault(flags, world.rank == std::stoi(flags.at("victim")) &&
                         (restarts == nullptr || restarts == std::string("0")));
  std::vector<Stage> stages;
  for (int index : StagesOfRank(schedule.placement, pipeline->rank())) {
    stages.push_back(MakeStage(index, fault));
  }
  const milliseconds timeout(std::stoi(flags.at("timeout_ms")));
  ExecutorOptions options = {
      .loss = [](const at::Tensor& y,
                 const at::Tensor& target) { return at::mse_loss(y, target); },
      .transport = pipeline,
      .shapes = flags.at("dynamic") == "1" ? Shapes::kDynamic : Shapes::kStatic,
      .share_loss = flags.at("share_loss") == "1",
      .timeout = timeout};
  if (flags.at("from_step") == "0") options.first_step_timeout = timeout;
  if (flags.at("replicated") == "1") options.data_parallel = data_parallel;
  PIPELOOM_ASSIGN_OR_RETURN(const std::unique_ptr<Executor> executor,
                            Executor::Create(schedule, stages, options));
  executor->hooks().AddPre(
      [&](const HookEvent& event) { return fault.OnEvent(event, true); });
  executor->hooks().AddPost(
      [&](const HookEvent& event) { return fault.OnEvent(event, false); });

  const at::Tensor rows = at::ones({2 * schedule.num_microbatches, 8});
  for (int step = 0; step < std::stoi(flags.at("steps")); ++step) {
    PIPELOOM_RETURN_IF_ERROR(executor->Step({{rows}, {rows}}).status());
    fault.AfterStep(step);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace pipeloom

int main(int argc, char** argv) {
  pipeloom::Flags flags;
  for (int i = 1; i < argc; ++i) {
    flags.insert(std::pair<std::string, std::string>(
        absl::StrSplit(argv[i], absl::MaxSplits('=', 1))));
  }
  pipeloom::Log(flags, "pid", absl::StrCat(getpid()));
  const absl::Status status = pipeloom::Run(flags);
  const std::string text = status.ToString();
  pipeloom::Log(flags, "result", text.substr(0, text.find('\n')));
  // All of ours is destroyed by now. libtorch's static destructors take a tenth
  // of a second of CPU, which a busy machine stretches to seconds.
  std::_Exit(status.ok() ? 0 : 1);
}
