#include "executor/src/run/shape_channel.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// A layout travels as one block of this many words, and a second if that is
// short.
constexpr int64_t kBlockWords = 64;
constexpr int64_t kMostWords = 1 << 24;

// Gloo cannot be asked whether a receive has finished, so this looks at memory
// that another thread may be writing. The answer is only a hint: the words are
// used after a proper wait.
[[gnu::no_sanitize("thread")]] bool IsWritten(const volatile int64_t* word) {
  return *word != 0;
}

}  // namespace

absl::StatusOr<Tensors> ShapeChannel::Send(
    int peer, int queue, const Layout& layout,
    std::vector<std::unique_ptr<Pending>>& pending) {
  const Route route = RouteOf(peer, queue);
  const c10::OptionalStreamGuard on_queue(route.transport.stream());
  std::vector<int64_t> words = Encode(layout);
  words.resize(std::max<size_t>(words.size(), kBlockWords));
  const at::Tensor on_host = at::empty({std::ssize(words)}, at::kLong);
  std::ranges::copy(words, on_host.mutable_data_ptr<int64_t>());
  const at::Tensor all =
      on_host.to(route.transport.device(), at::kLong, /*non_blocking=*/true);
  const Tensors blocks = words.size() == kBlockWords
                             ? Tensors{all}
                             : all.tensor_split(at::IntArrayRef{kBlockWords});
  for (const at::Tensor& block : blocks) {
    PIPELOOM_ASSIGN_OR_RETURN(pending.emplace_back(),
                              route.transport.Post({{Transfer::Direction::kSend,
                                                     route.peer, block}}));
  }
  return Tensors{on_host, all};
}

absl::Status ShapeChannel::Start(Route route, int64_t count, Block& block) {
  const c10::OptionalStreamGuard on_queue(route.transport.stream());
  block.words =
      at::empty({count}, at::dtype(at::kLong).device(route.transport.device()));
  if (block.words.is_cpu()) *block.words.mutable_data_ptr<int64_t>() = 0;
  PIPELOOM_ASSIGN_OR_RETURN(block.pending,
                            route.transport.Post({{Transfer::Direction::kRecv,
                                                   route.peer, block.words}}));
  return absl::OkStatus();
}

absl::StatusOr<at::Tensor> ShapeChannel::Finish(Route route, Block& block) {
  const c10::OptionalStreamGuard on_queue(route.transport.stream());
  PIPELOOM_RETURN_IF_ERROR(Await(block.pending));
  PIPELOOM_RETURN_IF_ERROR(streams_.Drain(route.transport.stream()));
  return std::exchange(block.words, {}).cpu();
}

absl::Status ShapeChannel::Expect(int peer, int queue) {
  if (blocks_[peer].words.defined()) return absl::OkStatus();
  return Start(RouteOf(peer, queue), kBlockWords, blocks_[peer]);
}

bool ShapeChannel::Arriving(int peer) const {
  const at::Tensor& words = blocks_[peer].words;
  return words.defined() && IsWritten(words.const_data_ptr<int64_t>());
}

absl::StatusOr<Layout> ShapeChannel::Receive(int peer, int queue) {
  PIPELOOM_RETURN_IF_ERROR(Expect(peer, queue));
  const Route route = RouteOf(peer, queue);
  Block& block = blocks_[peer];
  PIPELOOM_ASSIGN_OR_RETURN(at::Tensor words, Finish(route, block));
  const int64_t count = *words.const_data_ptr<int64_t>();
  if (count > kBlockWords && count <= kMostWords) {
    PIPELOOM_RETURN_IF_ERROR(Start(route, count - kBlockWords, block));
    PIPELOOM_ASSIGN_OR_RETURN(const at::Tensor rest, Finish(route, block));
    words = at::cat({words, rest});
  }
  return Decode(
      absl::MakeConstSpan(words.const_data_ptr<int64_t>(), words.numel()));
}

void ShapeChannel::Clear() {
  for (Block& block : blocks_) block = {};
}

}  // namespace pipeloom::internal
