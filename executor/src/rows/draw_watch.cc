#include "executor/src/rows/draw_watch.h"

#include <ATen/Context.h>

#include <mutex>
#include <string_view>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {

void DrawWatch::See(const OperatorCall& op,
                    const std::vector<c10::IValue>& outputs) {
  if (!op.IsRandom()) return;
  const Tensors results = op.Results(outputs);
  // What has no rows may be meant for all of them.
  if (results.empty() || !HasPlainMemory(results[0]) ||
      results[0].numel() == 0 || !rows_->FitsRows(results[0].sizes()))
    return;
  const c10::IValue given = op["generator"];
  at::Generator generator =
      given.isGenerator()
          ? given.toGenerator()
          : at::globalContext().defaultGenerator(results[0].device());
  const std::lock_guard lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  const size_t digest = absl::HashOf(std::string_view(
      static_cast<const char*>(state.const_data_ptr()), state.nbytes()));
  if (drawn_.try_emplace(digest, microbatch_).first->second == microbatch_)
    return;
  status_.Update(absl::FailedPreconditionError(absl::StrCat(
      std::string(op.name()),
      " draws the same numbers for the rows of each microbatch, since the "
      "forward or the loss seeds its generator; add "
      "stage_context().microbatch to the seed, leave the seeding to the option "
      "`seed`, or turn `check_rows` off")));
}

}  // namespace pipeloom::internal
