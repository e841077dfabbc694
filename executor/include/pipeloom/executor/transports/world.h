// How the processes of a job find each other.

#ifndef PIPELOOM_EXECUTOR_TRANSPORTS_WORLD_H_
#define PIPELOOM_EXECUTOR_TRANSPORTS_WORLD_H_

#include <atomic>
#include <chrono>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/status/statusor.h"

namespace pipeloom {

// This process's place in the job. A trainer that has a store already fills it
// in itself.
struct World {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int size = 1;
  // Its number on this machine, which usually picks its device.
  int local_rank = 0;
  // If all ranks are on this machine, nothing listens beyond loopback.
  bool single_host = true;
};

// While one lives, the transports that its thread makes can be told to stop
// waiting for their peers. They then fail as cancelled.
class MeetingScope {
 public:
  MeetingScope();
  ~MeetingScope();

  // From any thread.
  void Cancel() { is_cancelled_ = true; }
  // Of the calling thread's innermost.
  static bool IsCancelled();

 private:
  MeetingScope* const outer_;
  std::atomic<bool> is_cancelled_ = false;
};

// Reads RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and, if set, LOCAL_RANK, as
// torchrun sets them, and connects to the job's store. Rank 0 serves the store
// unless torchrun does, and must then keep its World for as long as any rank
// makes groups.
//
// Returns InvalidArgument, naming the variable, if one is missing or malformed.
absl::StatusOr<World> WorldFromEnvironment(
    std::chrono::milliseconds timeout = std::chrono::minutes(5));

// The job's processes, as torchrun, Open MPI, MPICH or Slurm tells them, or 0.
int LaunchedRanks();

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TRANSPORTS_WORLD_H_
