// Spreads a pass whose ranks are independent over threads.

#ifndef PIPELOOM_LOWERING_SRC_FOR_EACH_RANK_H_
#define PIPELOOM_LOWERING_SRC_FOR_EACH_RANK_H_

#include <cstddef>
#include <functional>

namespace pipeloom::internal {

// Calls `visit(rank)` once for each rank, in any order. It uses several threads
// only if `size`, the actions or steps of all ranks, makes that worth while.
void ForEachRank(int num_ranks, size_t size,
                 const std::function<void(int)>& visit);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_LOWERING_SRC_FOR_EACH_RANK_H_
