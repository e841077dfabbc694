#include "executor/src/rows/row_reads.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

// As `mask.any(0)` does in `x[:, mask.any(0)]`.
bool PicksColumns(const OperatorCall& op, const RowNote& mask) {
  return op.Is({"index", "nonzero"}) && !mask.is_learnt && !mask.axis &&
         mask.reach >= RowReach::kOwnRow &&
         op.tensors().back().scalar_type() == at::kBool;
}

}  // namespace

void RowReads::Add(const std::string& site, double number) {
  double& most = greatest_.try_emplace(site, number).first->second;
  most = std::max(most, number);
}

void RowReads::See(const OperatorCall& op, absl::Span<const RowNote> operands,
                   const std::vector<c10::IValue>& outputs,
                   const RowScene& scene) {
  if (outputs.empty()) return;
  // Rows that are sorted have the longest first.
  if (op.Is({"arange", "slice"})) {
    std::erase_if(of_first_row_, [&](const auto& each) {
      return NumberOf(op["end"]) == each.second;
    });
  }
  if (operands.empty() || operands[0].reach < RowReach::kOwnRow) return;
  const RowNote& operand = operands[0];
  if (PicksColumns(op, operands.back())) {
    const int64_t size = outputs[0].toTensor().numel();
    const int64_t rows =
        operand.axis ? op.tensors()[0].size(operand.axis->dim) : 1;
    return Add(SiteOf(op, scene),
               static_cast<double>(size) /
                   static_cast<double>(std::max<int64_t>(rows, 1)));
  }
  if (KindOf(op.handle()) == OperatorKind::kPad) {
    const at::Tensor& padded = outputs[0].toTensor();
    const int64_t length = padded.size(op["batch_first"].toBool() ? 1 : 0);
    return Add(SiteOf(op, scene), static_cast<double>(length));
  }
  // tolist() and numpy() call the second.
  if (!op.Is({"_local_scalar_dense", "resolve_neg"}) || operand.is_learnt ||
      !(operand.reach == RowReach::kOwnRow ||
        operand.Is(RowCause::Kind::kLongest)))
    return;
  const at::Tensor& read = op.tensors()[0];
  if (!c10::isIntegralType(read.scalar_type(), /*includeBool=*/false) ||
      read.numel() == 0 || IsSubclass(read))
    return;
  const std::string site = SiteOf(op, scene);
  const double number = outputs[0].isInt()
                            ? static_cast<double>(outputs[0].toInt())
                            : read.max().item<double>();
  Add(site, number);
  has_read_others_ |= operand.first_row > 0;
  if (operand.first_row == 0 && !operand.axis && scene.rows > 1 &&
      read.numel() == 1)
    of_first_row_.try_emplace(site, number);
}

absl::Status RowReadHistory::Add(const RowReads& reads) {
  for (const auto& [site, number] : reads.greatest()) {
    has_varied_.try_emplace(site, false);
    if (greatest_.try_emplace(site, number).first->second != number)
      varying_.push_back(site);
  }
  for (const auto& [site, number] : reads.OfFirstRow()) {
    if (of_first_row_.try_emplace(site, number).first->second == number)
      continue;
    return RefuseRows(absl::StrCat(
        site, " reads the first of them alone, and each microbatch's differs"));
  }
  return absl::OkStatus();
}

void RowReadHistory::EndCall() {
  for (const std::string& site : std::exchange(varying_, {}))
    has_varied_[site] = true;
  greatest_.clear();
  of_first_row_.clear();
}

bool RowReadHistory::awaits_variety() const {
  return std::ranges::any_of(has_varied_,
                             [](const auto& each) { return !each.second; });
}

}  // namespace pipeloom::internal
