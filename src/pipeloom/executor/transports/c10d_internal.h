// What c10d.cc shares with the files beside it. Not part of the public API.

#ifndef PIPELOOM_EXECUTOR_TRANSPORTS_C10D_INTERNAL_H_
#define PIPELOOM_EXECUTOR_TRANSPORTS_C10D_INTERNAL_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pipeloom/executor/transports/c10d.h"

namespace pipeloom::internal {

// Tags keep our messages apart from the trainer's. With several interfaces Gloo
// picks one by the tag modulo their number, so ours are multiples of 1 to 16.
constexpr int Tag(int number) { return 720720 * (2000 + number); }
inline constexpr int kMessageTag = Tag(0);
inline constexpr int kReduceTag = Tag(1);
inline constexpr int kNoticeTag = Tag(2);
inline constexpr int kFlushTag = Tag(3);
inline constexpr int kUnusedTag = Tag(4);

// Carries the reason for an abort to the peers. No method throws, and none
// blocks for more than a fraction of a second, whatever has become of them.
class AbortNotices {
 public:
  virtual ~AbortNotices() = default;

  // Called at most once, just before the connections close.
  virtual void Publish(const std::string& text) = 0;
  // A notice that has already arrived.
  virtual std::optional<std::string> Peek() = 0;
  // Looks for a notice, now that talking to `peer` (or, if it is negative, to
  // the group) has failed. Called at most once, and not during Publish().
  virtual std::optional<std::string> Fetch(int peer) = 0;
};

// May throw.
std::unique_ptr<AbortNotices> MakeStoreNotices(c10d::Store& store, int rank);

// Gloo's writes to a closed connection raise SIGPIPE, which Python ignores but
// which would end a C++ program. Disarms it, unless the program has a handler.
void SurviveBrokenPipes();

// Closes every connection of a Gloo backend, whose own abort() does nothing.
void CloseGloo(c10d::Backend& backend);

// `notices` may be null.
std::shared_ptr<C10dTransport> MakeHostTransport(
    c10::intrusive_ptr<c10d::Backend> backend, std::vector<int> world_ranks,
    std::unique_ptr<AbortNotices> notices);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_TRANSPORTS_C10D_INTERNAL_H_
