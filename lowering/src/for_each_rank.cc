#include "lowering/src/for_each_rank.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace pipeloom::internal {
namespace {

// About a millisecond's work.
constexpr size_t kLeastPerThread = 20'000;
// Every rank of a machine lowers at the same moment.
constexpr size_t kMostThreads = 8;

}  // namespace

void ForEachRank(int num_ranks, size_t size,
                 const std::function<void(int)>& visit) {
  size_t threads = std::min<size_t>(size / kLeastPerThread, num_ranks);
  if (threads > 1) {
    threads = std::min<size_t>(
        {threads, kMostThreads, std::thread::hardware_concurrency()});
  }
  std::atomic<int> next = 0;
  const auto work = [&] {
    for (int rank = next++; rank < num_ranks; rank = next++) visit(rank);
  };
  // If no thread can be started, std::async leaves the work to get().
  std::vector<std::future<void>> others;
  while (others.size() + 1 < threads) others.push_back(std::async(work));
  work();
  for (std::future<void>& other : others) other.get();
}

}  // namespace pipeloom::internal
