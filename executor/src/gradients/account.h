// Every tensor on this rank that gets a gradient, and where that gradient is.
// Scaling, summing, clipping, tying and averaging all work from it.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_ACCOUNT_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_ACCOUNT_H_

#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "executor/src/autograd/running.h"
#include "executor/src/gradients/hook_guard.h"
#include "executor/src/gradients/weights.h"
#include "executor/src/operators/by_tensor.h"
#include "executor/src/run/call.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

// Whether sums in this type lose much.
bool IsShort(c10::ScalarType type);

// `leaf`, as ExecutorOptions::describe_leaf corrects it.
Leaf Describe(const at::Tensor& tensor, Leaf leaf,
              const ExecutorOptions& options);

// Methods may throw what libtorch and the trainer's callbacks throw.
class Account final : public LeafObserver {
 public:
  // All must outlive it.
  Account(const Schedule& schedule, const std::vector<Stage>& stages,
          const ExecutorOptions& options, const TiedStages& tied,
          bool checks_hooks);

  // Reads the stages' lists, at the start and when they have changed.
  void List();
  const Weights& listed() const { return listed_; }
  // The weights that a backward has found, in that order.
  Tensors Unlisted() const;
  // The listed ones, and then those.
  Tensors AllWeights() const;

  const Leaf& LeafOf(const at::Tensor& weight) const;
  // The first stage that lists it or has reached it.
  int StageOf(const at::Tensor& weight) const;
  bool WasReached(const at::Tensor& weight) const;
  // Whether the first forwards on this rank applied it more than once.
  bool IsReused(const at::Tensor& weight) const;
  bool IsListed(const at::Tensor& tensor) const;
  // "weight 'head.bias' of stage 3".
  std::string NameOf(const at::Tensor& weight) const;
  // Of the weights' shapes and types, and of which are trainable.
  uint64_t Digest(const Tensors& weights) const;

  // These give this rank's part. A gradient is undefined if there is none.
  at::Tensor Values(const at::Tensor& weight) const;
  at::Tensor Gradient(const at::Tensor& weight) const;
  // The same, but dense, and made of zeros if need be.
  at::Tensor DenseGradient(const at::Tensor& weight) const;
  c10::ScalarType GradientType(const at::Tensor& weight) const;

  // The course of a training step. The gradients of its passes are divided by
  // `divisor` in Close().
  void BeginStep(const Call& call, double divisor);
  // `is_last` says that the stage's weights get no more after this action.
  void BeginAction(int stage, bool is_last);
  absl::Status EndAction();
  // The stage's reduction starts, so no gradient may be added to it.
  void Seal(int stage);
  void Close();
  // After a failure.
  void Clear() { hook_guards_.clear(); }
  // Refuses a weight whose gradient was taken where we cannot find it, if it is
  // tied or `for_all` says why every gradient is needed.
  absl::Status CheckGradientsAreKnown(const char* for_all) const;

  // For IsReused(), from a stage's first outputs.
  void CountUses(const Tensors& outputs);

  void Reach(const at::Tensor& leaf, bool hooked) noexcept override;
  // How often that has been called.
  struct Reaches {
    // For a leaf that is listed, or has outlived an action.
    int64_t of_weights = 0;
    // For one whose gradient a hook or a wrapper takes further.
    int64_t with_effects = 0;
  };
  Reaches TakeReaches() { return std::exchange(reaches_, {}); }

  // The gradients that backwards leave while it lasts are dropped.
  class Shield {
   public:
    explicit Shield(Account& account);
    ~Shield();
    Shield(const Shield&) = delete;
    Shield& operator=(const Shield&) = delete;

   private:
    friend class Account;

    Account& account_;
    // Each leaf, and the gradient that it had.
    std::vector<std::pair<at::Tensor, at::Tensor>> kept_;
  };

  int64_t sum_bytes() const { return most_sum_bytes_; }

 private:
  // One that is not listed may be a temporary, and is left to die.
  struct Entry {
    at::Tensor Lock() const { return at::Tensor(tensor.lock()); }

    WeakTensor tensor;
    Leaf leaf;
    int stage = 0;
    bool listed = false;
    bool tied = false;
    bool hooked = false;
    bool sealed = false;
    // The latest action that reached it, or 0.
    int64_t action = 0;
    // The tensor's version then.
    int64_t version = 0;
    // The latest step that has multiplied its earlier gradient.
    int64_t step = 0;
    // The stage whose end settles `sum`, if any.
    int open_for = kNone;
    // Its gradient's tensor was there before this step, and is the trainer's.
    bool keeps_tensor = false;
    at::Tensor sum;
  };

  Entry& Add(const at::Tensor& tensor, Leaf leaf, int stage);
  const Entry& At(const at::Tensor& tensor) const;
  at::Tensor Home(const Entry& entry, const at::Tensor& tensor) const;
  void Scale(const Entry& entry, const at::Tensor& tensor, bool divide) const;
  void Begin(Entry& entry, const at::Tensor& tensor);
  void Admit(const at::Tensor& leaf, bool hooked);
  void Collect(Entry& entry, const at::Tensor& tensor);
  void Settle(Entry& entry);
  template <typename Drop>
  void Forget(Drop drop);

  const Schedule& schedule_;
  const std::vector<Stage>& stages_;
  const ExecutorOptions& options_;
  const TiedStages& tied_;
  const bool checks_hooks_;
  Weights listed_;
  // Holds the listed tensors that are no weights.
  Tensors others_;
  std::deque<Entry> entries_;
  absl::flat_hash_map<const void*, Entry*> by_tensor_;
  absl::flat_hash_map<const void*, int> uses_;

  std::mutex mutex_;
  Reaches reaches_;
  Shield* shield_ = nullptr;
  absl::Status fault_;
  // Those of the running action.
  std::deque<HookGuard> hook_guards_;
  Tensors batch_leaves_;
  double divisor_ = 1;
  int64_t step_ = 0;
  int64_t action_ = 0;
  int64_t first_action_ = 0;
  int stage_ = 0;
  bool is_last_ = false;
  int64_t sum_bytes_ = 0;
  int64_t most_sum_bytes_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_ACCOUNT_H_
