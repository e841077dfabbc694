#include "executor/src/run/shape_channel.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

constexpr int64_t kMostWords = 1 << 24;

// It stops at kMostWords, so no sizes can make it overflow.
int64_t WordsOf(const TensorSpec& spec) {
  if (!spec.defined()) return 0;
  constexpr int64_t kLimit = 8 * kMostWords;
  auto bytes = static_cast<int64_t>(c10::elementSize(spec.dtype));
  for (const int64_t size : spec.sizes)
    bytes = std::min(kLimit, bytes * std::min(kLimit, size));
  return (bytes + 7) / 8;
}

// Gloo cannot be asked whether a receive has finished, so this looks at memory
// that another thread may be writing. The answer is only a hint: the words are
// used after a proper wait.
[[gnu::no_sanitize("thread")]] bool IsWritten(const volatile int64_t* word) {
  return *word != 0;
}

}  // namespace

// A layout travels as one block of this many words, and a second if that is
// short.
int64_t ShapeChannel::BlockWords() const {
  return streams_.on_host() ? 512 : 64;
}

bool ShapeChannel::Carries(const Layout& layout, int64_t words) const {
  if (!streams_.on_host() || has_host_channel()) return false;
  for (const TensorSpec& spec : layout) words += WordsOf(spec);
  return words <= BlockWords();
}

absl::StatusOr<ShapeChannel::Sent> ShapeChannel::Send(
    int peer, int queue, const Layout& layout, const Tensors& tensors,
    std::vector<std::unique_ptr<Pending>>& pending) {
  const Route route = RouteOf(peer, queue);
  const c10::OptionalStreamGuard on_queue(route.transport.stream());
  const std::vector<int64_t> words = Encode(layout);
  const int64_t count = std::max(std::ssize(words), BlockWords());
  const at::Tensor on_host = at::detail::empty_cpu({count}, at::kLong);
  int64_t* const first = on_host.mutable_data_ptr<int64_t>();
  int64_t* next = std::ranges::copy(words, first).out;
  std::fill(next, first + count, 0);
  const bool carried = Carries(layout, std::ssize(words));
  for (size_t position = 0; carried && position < layout.size(); ++position) {
    if (WordsOf(layout[position]) == 0) continue;
    const at::Tensor& tensor = tensors[position];
    std::memcpy(next, tensor.const_data_ptr(), tensor.nbytes());
    next += WordsOf(layout[position]);
  }
  const at::Tensor all =
      on_host.to(route.transport.device(), at::kLong, /*non_blocking=*/true);
  const Tensors blocks = count == BlockWords()
                             ? Tensors{all}
                             : all.tensor_split(at::IntArrayRef{BlockWords()});
  for (const at::Tensor& block : blocks) {
    PIPELOOM_ASSIGN_OR_RETURN(pending.emplace_back(),
                              route.transport.Post({{Transfer::Direction::kSend,
                                                     route.peer, block}}));
  }
  return Sent{{on_host, all}, carried};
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
  return Start(RouteOf(peer, queue), BlockWords(), blocks_[peer]);
}

bool ShapeChannel::Arriving(int peer) const {
  const Block& block = blocks_[peer];
  return block.words.defined() &&
         (IsWritten(block.words.const_data_ptr<int64_t>()) ||
          block.pending->HasEnded());
}

absl::StatusOr<ShapeChannel::Announced> ShapeChannel::Receive(int peer,
                                                              int queue) {
  PIPELOOM_RETURN_IF_ERROR(Expect(peer, queue));
  const Route route = RouteOf(peer, queue);
  Block& block = blocks_[peer];
  PIPELOOM_ASSIGN_OR_RETURN(at::Tensor words, Finish(route, block));
  const int64_t count = *words.const_data_ptr<int64_t>();
  if (count > BlockWords() && count <= kMostWords) {
    PIPELOOM_RETURN_IF_ERROR(Start(route, count - BlockWords(), block));
    PIPELOOM_ASSIGN_OR_RETURN(const at::Tensor rest, Finish(route, block));
    words = at::cat({words, rest});
  }
  Announced result;
  PIPELOOM_ASSIGN_OR_RETURN(
      result.layout, Decode(absl::MakeConstSpan(words.const_data_ptr<int64_t>(),
                                                words.numel())));
  if (!Carries(result.layout, count)) return result;
  const int64_t* next = words.const_data_ptr<int64_t>() + count;
  for (const TensorSpec& spec : result.layout) {
    const at::Tensor& tensor = result.tensors.emplace_back(
        spec.defined() ? at::empty(SizesInMemory(spec), spec.dtype)
                       : at::Tensor());
    if (WordsOf(spec) == 0) continue;
    std::memcpy(tensor.mutable_data_ptr(), next, tensor.nbytes());
    next += WordsOf(spec);
  }
  return result;
}

void ShapeChannel::Clear() {
  for (Block& block : blocks_) block = {};
}

}  // namespace pipeloom::internal
