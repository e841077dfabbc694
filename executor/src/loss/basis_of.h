// Finds which of the weigher's counts a loss divides by. Each function waits
// for the device.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_BASIS_OF_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_BASIS_OF_H_

#include <array>
#include <optional>
#include <utility>

#include "executor/src/loss/loss_graph.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// In the order in which they are supposed.
inline constexpr std::array kLikeliest = {
    Basis::kLabels, Basis::kShiftedLabels, Basis::kElements,
    Basis::kRows,   Basis::kSum,           Basis::kMask};

double DivisorOf(const MeanTerm& term);

// The mask that the term goes by, if the loss has made one of the batch.
std::optional<MaskRecipe> MaskOf(const MeanTerm& term, const MaskWatch& masks);
// Whether a term divides by something of the data that is no such mask's sum.
bool HasUnknownCount(const LossShape& shape,
                     const std::optional<MaskWatch>& masks);
// The labels' basis that counts as the `mask` does in all the call's
// microbatches, or else Basis::kMask.
Basis BasisLike(const MaskRecipe& mask, const Weigher& weigher,
                const Call& call);

// Whether the shape's numbers could mean something else than it says.
bool DoubtsNumbers(const LossShape& shape, const Weigher& weigher,
                   int microbatch, const Tensors& outputs);

// What the shape counts, and whether it divides by that very count.
std::pair<Basis, bool> BasisOf(const LossShape& shape, const Weigher& weigher,
                               int microbatch, const Call& call);

// Whether a term divides by something of the data that the weigher does not
// count, and so fits its weights only while that is even.
bool MayFitByChance(const LossShape& shape, const Weigher& weigher,
                    const Call& call);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_BASIS_OF_H_
