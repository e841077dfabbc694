#include "tests/torch_support/cluster.h"

#include <gtest/gtest.h>

#include <exception>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

#include "pipeloom/executor/transports/gloo.h"
#include "pipeloom/executor/transports/local.h"
#include "tests/support/status.h"

namespace pipeloom::test {

Cluster LocalCluster() {
  return {[](const std::vector<int>& ranks) {
    return MakeLocalTransports(static_cast<int>(ranks.size()));
  }};
}

Cluster GlooCluster() {
  return {[](const std::vector<int>& ranks) {
    const int size = static_cast<int>(ranks.size());
    const auto store = c10::make_intrusive<c10d::HashStore>();
    Transports ends(size);
    OnThreads(size, [&](int rank) {
      ends[rank] = Must(
          MakeGlooTransport(World{.store = store, .rank = rank, .size = size}));
    });
    return ends;
  }};
}

void OnThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&body, rank] {
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
      }
    });
  }
}

}  // namespace pipeloom::test
