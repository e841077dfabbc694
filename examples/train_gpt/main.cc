// Trains a byte-level GPT on a pipeline schedule. This file starts the ranks,
// as threads or as one process of many; docs/trainer.md is the manual.

#include <ATen/Parallel.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "examples/train_gpt/flags.h"
#include "examples/train_gpt/job.h"
#include "examples/train_gpt/trainer.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/executor/transports/world.h"
#include "pipeloom/ir/status_macros.h"

namespace gpt {
namespace {

// Ranks that each took every core would spend their time waiting for it.
void ShareCores(const Flags& flags, int ranks_here) {
  if (!flags.threads && std::getenv("OMP_NUM_THREADS") != nullptr) return;
  at::set_num_threads(
      flags.threads.value_or(std::max(1, at::get_num_threads() / ranks_here)));
}

// Consecutive ranks make a pipeline.
absl::StatusOr<bool> RunRank(const Job& job, const pipeloom::World& world) {
  const int size = job.schedule.num_ranks();
  const auto join = [&](int first, int count, int stride) {
    pipeloom::TransportOptions options = {.name = job.flags.transport,
                                          .world = world,
                                          .timeout = job.start_timeout()};
    for (int i = 0; i < count; ++i) options.ranks.push_back(first + i * stride);
    return pipeloom::MakeTransport(options);
  };
  Groups groups;
  PIPELOOM_ASSIGN_OR_RETURN(groups.pipeline,
                            join(world.rank / size * size, size, 1));
  if (job.flags.data_parallel > 1) {
    PIPELOOM_ASSIGN_OR_RETURN(
        groups.data_parallel,
        join(world.rank % size, job.flags.data_parallel, size));
  }
  return Train(job, groups);
}

absl::StatusOr<bool> RunThreads(const Job& job) {
  constexpr int kMaxThreads = 1024;
  if (job.world_size() > kMaxThreads) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--transport %s runs at most %d ranks, not %d",
                        job.flags.transport, kMaxThreads, job.world_size()));
  }
  if (const int processes = pipeloom::LaunchedRanks(); processes > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("with --transport ", job.flags.transport,
                     " each of the launcher's ", processes,
                     " processes would run the whole job; choose gloo or nccl, "
                     "or launch one"));
  }
  ShareCores(job.flags, job.world_size());
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::mutex mutex;
  absl::Status cause;
  bool passed = true;
  {
    std::vector<std::jthread> threads;
    threads.reserve(job.world_size());
    for (int rank = 0; rank < job.world_size(); ++rank) {
      threads.emplace_back([&, rank] {
        at::init_num_threads();
        const absl::StatusOr<bool> result =
            RunRank(job, {.store = store,
                          .rank = rank,
                          .size = job.world_size(),
                          .local_rank = rank});
        const std::lock_guard lock(mutex);
        // A rank that was only told of a failure may end before its culprit.
        if (cause.ok() || (absl::IsAborted(cause) && !result.ok() &&
                           !absl::IsAborted(result.status()))) {
          cause = result.status();
        }
        passed = passed && result.value_or(false);
      });
    }
  }
  PIPELOOM_RETURN_IF_ERROR(cause);
  return passed;
}

absl::StatusOr<bool> RunProcess(const Job& job) {
  const absl::StatusOr<pipeloom::World> world =
      pipeloom::WorldFromEnvironment(job.start_timeout());
  if (absl::IsInvalidArgument(world.status())) {
    // Says the same, unless the transport itself is unknown or unavailable.
    PIPELOOM_RETURN_IF_ERROR(
        pipeloom::MakeTransport({.name = job.flags.transport}).status());
  }
  PIPELOOM_RETURN_IF_ERROR(world.status());
  if (world->size != job.world_size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "WORLD_SIZE is %d, but a schedule of %d ranks with --data-parallel %d "
        "needs %d",
        world->size, job.schedule.num_ranks(), job.flags.data_parallel,
        job.world_size()));
  }
  ShareCores(job.flags, world->single_host ? world->size : 1);
  return RunRank(job, *world);
}

bool JoinsThreads(const std::string& transport) {
  return std::ranges::any_of(pipeloom::ListTransports(), [&](const auto& each) {
    return each.name == transport && each.joins_threads;
  });
}

void Complain(const absl::Status& status) {
  std::cerr << absl::StrCat("train_gpt: ", status.message(), "\n");
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);
  gpt::Flags flags;
  if (const std::optional<int> status = gpt::ParseFlags(argc, argv, flags)) {
    return *status;
  }
  const absl::StatusOr<gpt::Job> job =
      pipeloom::Catching([&] { return gpt::LoadJob(flags); });
  if (!job.ok()) {
    gpt::Complain(job.status());
    return 2;
  }
  const absl::StatusOr<bool> passed = pipeloom::Catching([&] {
    return gpt::JoinsThreads(flags.transport) ? gpt::RunThreads(*job)
                                              : gpt::RunProcess(*job);
  });
  if (passed.ok()) return *passed ? 0 : 1;
  gpt::Complain(passed.status());
  const bool bad_input = absl::IsInvalidArgument(passed.status()) ||
                         absl::IsNotFound(passed.status());
  return bad_input ? 2 : 1;
}
