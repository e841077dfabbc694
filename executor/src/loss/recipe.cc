#include "executor/src/loss/recipe.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "absl/hash/hash.h"
#include "executor/src/loss/op_note.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

bool MayMakePairs(const OperatorCall& op) {
  const Tensors& operands = op.tensors();
  return op.Is({"unsqueeze"}) ||
         (op.handle().hasTag(at::Tag::pointwise) && operands.size() == 2 &&
          operands[0].dim() != operands[1].dim() &&
          std::min(operands[0].dim(), operands[1].dim()) > 0);
}

}  // namespace

Recipe FollowRecipe(const OperatorCall& op, const at::Tensor& result,
                    const OpNotes& notes, double rows) {
  // A cast may be no operator at all in a trial, which has other types.
  if (op.Is({"to", "type_as"}) && !notes[op.tensors()[0]].is_raw)
    return notes[op.tensors()[0]].recipe;
  Recipe recipe = {
      .digest = absl::HashOf(op.name()),
      .outline = absl::HashOf(op.name()),
      .magnitudes = absl::HashOf(op.name()),
      // One row shows no pairs.
      .is_plain = op.IsPlain(result) && !(rows == 1 && MayMakePairs(op)),
      .is_random = op.IsRandom()};
  for (const at::Tensor& tensor : op.tensors()) {
    const Recipe& earlier = notes[tensor].recipe;
    recipe.digest = absl::HashOf(recipe.digest, earlier.digest);
    recipe.outline = absl::HashOf(recipe.outline, earlier.outline);
    recipe.magnitudes = absl::HashOf(recipe.magnitudes, earlier.magnitudes);
    recipe.is_plain &= earlier.is_plain;
    recipe.is_random |= earlier.is_random;
    const bool is_hosts =
        op.Is({"lift_fresh"}) || (op.Is({"to"}) && notes[tensor].is_raw);
    if (is_hosts && tensor.is_cpu() && !IsSubclass(tensor) &&
        tensor.is_non_overlapping_and_dense()) {
      recipe.digest = absl::HashOf(
          recipe.digest,
          std::string_view(static_cast<const char*>(tensor.const_data_ptr()),
                           tensor.nbytes()));
    }
  }
  const bool scales = op.Is({"div", "mul", "true_divide"});
  const bool of_sum = scales && notes.IsSum(op.tensors()[0]);
  // A divisor that was not counted here may equal the count by chance.
  if (of_sum && op.tensors().size() > 1)
    recipe.is_plain &= notes[op.tensors()[1]].is_statistic;
  for (const double number : op.Numbers()) {
    recipe.is_plain &= !scales;
    recipe.outline = absl::HashOf(recipe.outline, number == 0);
    recipe.magnitudes =
        absl::HashOf(recipe.magnitudes, std::ilogb(number) >> 1);
    // The study holds a sum's divisor against the counts.
    if (!of_sum || (op.Is({"mul"}) && !IsReciprocal(number)))
      recipe.digest = absl::HashOf(recipe.digest, number);
  }
  return recipe;
}

}  // namespace pipeloom::internal
