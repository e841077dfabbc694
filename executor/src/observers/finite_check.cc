#include "pipeloom/executor/observers/finite_check.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

class FiniteCheck {
 public:
  explicit FiniteCheck(FiniteCheckOptions options)
      : options_(std::move(options)) {}

  absl::Status Before(const HookEvent& event) {
    if (event.kind != HookKind::kCompute) return absl::OkStatus();
    return Check(event, event.tensors, Role::kInput);
  }

  absl::Status After(const HookEvent& event) {
    if (event.kind == HookKind::kStep) return ReadDeferred();
    if (event.kind != HookKind::kCompute) return absl::OkStatus();
    PIPELOOM_RETURN_IF_ERROR(Check(event, event.tensors, Role::kOutput));
    const ActionKind kind = event.action.kind;
    const auto weights = options_.parameters.find(event.action.stage);
    if (weights == options_.parameters.end() ||
        (kind != ActionKind::kBackward &&
         kind != ActionKind::kBackwardWeight)) {
      return absl::OkStatus();
    }
    Tensors gradients;
    for (const at::Tensor& weight : weights->second) {
      gradients.push_back(weight.defined() ? weight.grad() : weight);
    }
    return Check(event, gradients, Role::kWeight);
  }

 private:
  enum class Role { kInput, kOutput, kWeight };

  struct Suspect {
    Action action;
    int64_t step;
    Role role;
    int position;
  };

  absl::Status Check(const HookEvent& event,
                     absl::Span<const at::Tensor> tensors, Role role) {
    const c10::NoGradGuard no_grad;
    for (int position = 0; position < std::ssize(tensors); ++position) {
      at::Tensor tensor = tensors[position];
      if (!tensor.defined() || tensor.is_nested() ||
          !(tensor.is_floating_point() || tensor.is_complex())) {
        continue;
      }
      if (tensor.is_sparse()) tensor = tensor._values();
      // Few operators take 8-bit floats.
      if (tensor.element_size() == 1) tensor = tensor.to(at::kFloat);
      at::Tensor bad = options_.allow_infinity
                           ? tensor.isnan().any()
                           : tensor.isfinite().all().logical_not();
      const Suspect suspect = {event.action, event.step, role, position};
      if (!bad.is_cpu()) {
        flags_.push_back(std::move(bad));
        suspects_.push_back(suspect);
      } else if (bad.item<bool>()) {
        return Error(suspect);
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadDeferred() {
    if (flags_.empty()) return absl::OkStatus();
    const std::vector<Suspect> suspects = std::exchange(suspects_, {});
    const at::Tensor flags = at::stack(std::exchange(flags_, {})).cpu();
    for (size_t i = 0; i < suspects.size(); ++i) {
      if (flags.const_data_ptr<bool>()[i]) return Error(suspects[i]);
    }
    return absl::OkStatus();
  }

  absl::Status Error(const Suspect& suspect) const {
    const Action& action = suspect.action;
    const bool forward = action.kind == ActionKind::kForward;
    const std::string where =
        absl::StrFormat("stage %d, microbatch %d (%s, step %d)", action.stage,
                        action.microbatch, ToString(action), suspect.step);
    const char* what = options_.allow_infinity ? "a NaN" : "a NaN or Inf";
    if (suspect.role != Role::kInput) {
      return absl::OutOfRangeError(
          absl::StrCat(where, " made ", what, " in ",
                       suspect.role == Role::kWeight ? "the gradient of weight "
                       : forward                     ? "output "
                                                     : "the gradient of input ",
                       suspect.position));
    }
    const std::string text = absl::StrCat(
        where, " was given ", what, " in ",
        forward ? "input " : "the gradient of output ", suspect.position);
    if (forward && action.stage == 0) {
      return absl::OutOfRangeError(text + " of the batch");
    }
    // The code says that the fault lies with another rank.
    return absl::AbortedError(
        text + "; the stage that sent it made it, or passed it on");
  }

  const FiniteCheckOptions options_;
  // What an accelerator has yet to tell, in the order of issue.
  Tensors flags_;
  std::vector<Suspect> suspects_;
};

}  // namespace

HookHandle AddFiniteCheck(Executor& executor, FiniteCheckOptions options) {
  const auto check = std::make_shared<FiniteCheck>(std::move(options));
  const HookHandle pre = executor.hooks().AddPre(
      [check](const HookEvent& event) { return check->Before(event); });
  const HookHandle post = executor.hooks().AddPost(
      [check](const HookEvent& event) { return check->After(event); });
  return HookHandle([pre, post] {
    pre.Remove();
    post.Remove();
  });
}

}  // namespace pipeloom
