#ifndef PIPELOOM_TESTS_SIM_THREADS_H_
#define PIPELOOM_TESTS_SIM_THREADS_H_

#include <functional>
#include <future>
#include <vector>

namespace pipeloom::test {

// Runs `body` for each rank on a thread of its own, and rethrows what it
// throws.
inline void OnThreads(int ranks, const std::function<void(int rank)>& body) {
  std::vector<std::future<void>> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.push_back(std::async(std::launch::async, body, rank));
  }
  for (auto& thread : threads) thread.get();
}

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_SIM_THREADS_H_
