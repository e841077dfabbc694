// The part of a c10d transport that is the same on the host and on a stream.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_BASE_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_BASE_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "executor/src/transports/abort_notices.h"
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
inline constexpr int kGreetingTag = Tag(5);

class C10dBase : public C10dTransport {
 public:
  C10dBase(c10::intrusive_ptr<c10d::Backend> backend,
           std::vector<int> world_ranks, std::shared_ptr<AbortNotices> notices)
      : backend_(std::move(backend)),
        world_ranks_(std::move(world_ranks)),
        notices_(std::move(notices)) {}

  std::string name() const override { return backend_->getBackendName(); }
  int rank() const final { return backend_->getRank(); }
  int size() const final { return backend_->getSize(); }
  std::vector<int> world_ranks() const final { return world_ranks_; }
  const c10::intrusive_ptr<c10d::Backend>& backend() const final {
    return backend_;
  }
  const void* origin() const override { return backend_.get(); }
  absl::Status Health() override;
  void Abort(const absl::Status& reason) final;

 protected:
  // Ends the backend's work and wakes the calls that wait for it.
  virtual void Stop() = 0;

  const std::shared_ptr<AbortNotices>& notices() const { return notices_; }

  // The first error. Cheap while there is none.
  absl::Status Error();
  // Notes that talking to `peer`, or to the group if it is negative, failed
  // with `error`. Returns the best account of the first error.
  absl::Status Fail(int peer, const absl::Status& error);

  // Hands one transfer to the backend. May throw.
  c10::intrusive_ptr<c10d::Work> Issue(const Transfer& transfer, int tag,
                                       bool as_bytes);
  // Whether backends can be relied on to sum this tensor themselves.
  static bool IsNativelySummed(const at::Tensor& tensor);

 private:
  // Keeps `error` if it is the first, and returns the first.
  absl::Status Note(const absl::Status& error, bool is_notice);

  const c10::intrusive_ptr<c10d::Backend> backend_;
  const std::vector<int> world_ranks_;
  const std::shared_ptr<AbortNotices> notices_;

  std::atomic<bool> failed_ = false;
  std::mutex error_mutex_;
  absl::Status error_;
  bool error_is_notice_ = false;

  // Held while fetching or publishing a notice, and while stopping.
  std::mutex abort_mutex_;
  bool aborted_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_BASE_H_
