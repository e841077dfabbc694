// What transports share: checks of their arguments, and an all-reduce made of
// sends and receives.

#ifndef PIPELOOM_EXECUTOR_TRANSPORTS_EXCHANGE_H_
#define PIPELOOM_EXECUTOR_TRANSPORTS_EXCHANGE_H_

#include <ATen/core/Tensor.h>

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom {

// Return InvalidArgument for arguments that break the terms of Transport::Post
// or of Transport::AllReduce.
absl::Status CheckTransfers(const Transport& transport,
                            absl::Span<const Transfer> group);
absl::Status CheckAllReduce(const Transport& transport,
                            const at::Tensor& tensor,
                            absl::Span<const int> ranks);

// Whether `tensor` has elements, and meets the terms of Transport::AllReduce.
bool IsSummable(const Transport& transport, const at::Tensor& tensor);

// What CheckOverlap() says when NCCL's implicit launch order is off, for the
// reason that NcclApi gives.
absl::Status UnorderedCommunicators(const absl::Status& remedy);

// Implements Transport::AllReduce with one Post(): each of `ranks` sends its
// tensor to all the others, and adds the copies up in rank order. So it needs
// no communicator of their own and gives all of them the same bits, but its
// traffic and scratch memory grow with their number.
//
// A host transport's sum is made in Pending::Wait(). A stream transport's is
// enqueued on its stream, from which the scratch memory is allocated too.
absl::StatusOr<std::unique_ptr<Pending>> AllReduceByExchange(
    Transport& transport, const at::Tensor& tensor,
    absl::Span<const int> ranks);

// Leaves parts[0] + parts[1] + ... in parts[own]. May overwrite parts[0], and
// may throw.
void SumInOrder(absl::Span<const at::Tensor> parts, int own);

// What the other ranks report when `rank` aborts for `reason`. Its code is
// Aborted.
absl::Status PeerAbortError(int rank, const absl::Status& reason);

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TRANSPORTS_EXCHANGE_H_
