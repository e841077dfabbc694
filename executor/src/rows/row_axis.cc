#include "executor/src/rows/row_axis.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_split.h"

namespace pipeloom::internal {
namespace {

using KindTable = absl::flat_hash_map<std::string, OperatorKind>;

KindTable MakeKindTable() {
  using enum OperatorKind;
  KindTable table;
  for (const auto& [kind, names] :
       std::initializer_list<std::pair<OperatorKind, const char*>>{
           {kAttention, "scaled_dot_product_attention"},
           {kMove,
            "cat gather index_add index_copy index_reduce index_select scatter "
            "scatter_add scatter_reduce"},
           {kBroadcast, "copy expand masked_fill repeat where"},
           {kDrop, "all any select squeeze unbind"},
           {kFlatten, "flatten"},
           {kIndex, "_unsafe_index index"},
           {kInsert, "stack unsqueeze"},
           {kLayerNorm, "layer_norm rms_norm"},
           {kList, "masked_select nonzero"},
           {kWhole,
            "adaptive_max_pool1d batch_norm instance_norm max_pool1d "
            "nanquantile quantile"},
           {kPart,
            "slice split split_with_sizes unsafe_split "
            "unsafe_split_with_sizes"},
           {kPad, "_pad_packed_sequence pad_sequence"},
           {kPut, "_index_put_impl index_put masked_scatter"},
           {kPermute, "permute t transpose"},
           {kProduct,
            "addmm addmv baddbmm bmm cdist dot einsum linear matmul mm mv"},
           {kRecurrent, "gru lstm rnn_relu rnn_tanh"},
           {kReshape, "_reshape_alias _unsafe_view view"},
           {kUntold, "_unique2 as_strided unique_consecutive unique_dim"}}) {
    for (const absl::string_view name : absl::StrSplit(names, ' '))
      table.emplace(name, kind);
  }
  return table;
}

// The rows at `axis_` of one operand.
class RowTracer {
 public:
  RowTracer(const OperatorCall& op, size_t operand, RowAxis axis,
            const at::Tensor& result, bool may_be_lone)
      : op_(op),
        operand_(operand),
        source_(op.tensors()[operand]),
        result_(result),
        axis_(axis),
        may_be_lone_(may_be_lone) {}

  RowFate Trace() const {
    switch (KindOf(op_.handle())) {
      case OperatorKind::kAttention:
        return Attend();
      case OperatorKind::kMove:
        return Move();
      case OperatorKind::kBroadcast:
        return FromTheRight();
      case OperatorKind::kDrop:
        return Drop();
      case OperatorKind::kFlatten:
        return Flatten();
      case OperatorKind::kIndex:
        return Index();
      case OperatorKind::kInsert:
        return To(axis_.dim + (Dim("dim", result_) <= axis_.dim ? 1 : 0));
      case OperatorKind::kLayerNorm:
        return {To(axis_.dim).axis,
                axis_.dim + std::ssize(op_["normalized_shape"].toIntList()) >=
                    source_.dim()};
      case OperatorKind::kList:
        return {Spread(0), op_.Is({"nonzero"})};
      case OperatorKind::kPart:
        return Part();
      case OperatorKind::kPermute:
        return Permute();
      case OperatorKind::kProduct:
        return Multiply();
      case OperatorKind::kRecurrent:
        return Recur();
      case OperatorKind::kReshape:
        return Reshape();
      case OperatorKind::kPut:
        return operand_ == 0 ? To(axis_.dim) : RowFate();
      case OperatorKind::kPad:
      case OperatorKind::kUntold:
        return {};
      case OperatorKind::kWhole:
      case OperatorKind::kOther:
        break;
    }
    if (op_.handle().hasTag(at::Tag::pointwise)) return FromTheRight();
    if (op_.Joins(axis_.dim)) return Join();
    if (op_.WorksAlong()) return Drop();
    const bool stays = result_.dim() == source_.dim() ||
                       (axis_.dim == 0 && operand_ == 0) ||
                       op_.Is({"embedding", "unfold"});
    return stays ? To(axis_.dim) : RowFate();
  }

 private:
  int64_t size() const { return source_.size(axis_.dim); }

  int64_t Dim(std::string_view argument, const at::Tensor& of) const {
    return c10::maybe_wrap_dim(op_[argument].toInt(), of.dim());
  }

  // They keep their number and their order.
  RowFate To(int64_t dim) const {
    if (dim < 0 || dim >= result_.dim() || result_.size(dim) != size())
      return {};
    return {RowAxis{dim, axis_.is_outer, axis_.is_guess}};
  }

  std::optional<RowAxis> Spread(int64_t dim) const {
    if (dim >= result_.dim()) return std::nullopt;
    return RowAxis{dim, /*is_outer=*/false, axis_.is_guess};
  }

  RowFate FromTheRight() const {
    const int64_t dim = axis_.dim + result_.dim() - source_.dim();
    if (dim < 0) return {};
    if (size() == 1 && !op_.Is({"expand", "repeat"})) {
      return {.axis = RowAxis{dim, axis_.is_outer, axis_.is_guess},
              .is_broadcast = result_.size(dim) > 1};
    }
    return size() > 1 && result_.size(dim) != size() ? RowFate{Spread(dim)}
                                                     : To(dim);
  }

  RowFate Join() const {
    if (op_.Is({"topk"})) return {Spread(axis_.dim), /*joins=*/true};
    const bool scans = result_.sizes() == source_.sizes() &&
                       op_["keepdim"].isNone() &&
                       !op_.Is({"bincount", "histc"});
    if (!scans) return {.joins = true};
    if (!op_.Is({"sort"})) return {axis_, /*joins=*/true};
    return {Spread(axis_.dim), /*joins=*/true};
  }

  // Some dimensions vanish, unless it keeps them with the size 1.
  RowFate Drop() const {
    const auto goes = [&](int64_t dim) {
      return op_.TakesDimension(dim) &&
             (!op_.Is({"squeeze"}) || source_.size(dim) == 1);
    };
    if (goes(axis_.dim)) return {};
    int64_t dim = axis_.dim;
    for (int64_t each = 0; each < axis_.dim; ++each)
      dim -= result_.dim() < source_.dim() && goes(each) ? 1 : 0;
    return To(dim);
  }

  // A part of the rows may well be one row.
  RowFate Part() const {
    const c10::IValue start = op_["start"];
    const c10::IValue end = op_["end"];
    const bool is_open =
        op_.Is({"slice"}) && !(start.isInt() && start.toInt() != 0) &&
        !(end.isInt() && end.toInt() != std::numeric_limits<int64_t>::max());
    return is_open || !op_.TakesDimension(axis_.dim) ? To(axis_.dim)
                                                     : RowFate();
  }

  RowFate Permute() const {
    if (op_.Is({"t"})) return To(source_.dim() - 1 - axis_.dim);
    if (op_.Is({"transpose"})) {
      const int64_t a = Dim("dim0", source_);
      const int64_t b = Dim("dim1", source_);
      return To(axis_.dim == a ? b : axis_.dim == b ? a : axis_.dim);
    }
    const std::vector<int64_t> order = op_["dims"].toIntVector();
    return To(std::ranges::find_if(order,
                                   [&](int64_t dim) {
                                     return (dim - axis_.dim) % source_.dim() ==
                                            0;
                                   }) -
              order.begin());
  }

  RowFate Flatten() const {
    const int64_t first = Dim("start_dim", source_);
    const int64_t last = Dim("end_dim", source_);
    if (axis_.dim < first) return To(axis_.dim);
    if (axis_.dim > last) return To(axis_.dim - last + first);
    return {
        RowAxis{first, axis_.is_outer && axis_.dim == first, axis_.is_guess}};
  }

  // They go to the first dimension that has as many elements before it.
  RowFate Reshape() const {
    if (result_.numel() != source_.numel() || source_.numel() == 0) return {};
    const int64_t wanted =
        c10::multiply_integers(source_.sizes().slice(0, axis_.dim));
    int64_t before = 1;
    for (int64_t dim = 0; dim < result_.dim() && before <= wanted; ++dim) {
      const int64_t own = result_.size(dim);
      const bool holds_all = before * own % (wanted * size()) == 0;
      if (before < wanted && holds_all && size() > 1) return {Spread(dim)};
      if (before == wanted && (own > 1 || may_be_lone_ || size() == 1)) {
        // A lone row could belong to what comes before it.
        if (size() == 1 && own > 1 && wanted > 1) return {};
        if (!holds_all && own > 1 && !axis_.is_outer) return {};
        const bool is_sure = size() == 1 && (dim + 1 == result_.dim() ||
                                             result_.size(dim + 1) > 1);
        return {RowAxis{dim, axis_.is_outer,
                        axis_.is_guess || (own == 1 && !is_sure)}};
      }
      before *= own;
    }
    return {};
  }

  RowFate Move() const {
    const int64_t along = Dim("dim", result_);
    const bool is_list =
        op_.Is({"index_add", "index_copy", "index_reduce", "index_select"}) &&
        operand_ == 1;
    if ((is_list ? along : axis_.dim) != along) return To(axis_.dim);
    if (op_.Is({"cat", "gather", "index_select"}))
      return {.axis = Spread(along), .is_indexed = operand_ == 0};
    // What is scattered may land in rows or in bins.
    return operand_ == 0 ? To(along) : RowFate();
  }

  RowFate Index() const {
    const c10::IValue indices = op_["indices"];
    std::vector<int64_t> taken;
    int64_t next = 0;
    for (const c10::IValue& each : indices.toListRef()) {
      if (!each.isTensor() || !each.toTensor().defined()) {
        ++next;
        continue;
      }
      const at::Tensor& index = each.toTensor();
      for (int64_t count = index.scalar_type() == at::kBool ? index.dim() : 1;
           count > 0; --count)
        taken.push_back(next++);
    }
    if (taken.empty()) return {};
    const int64_t rank =
        result_.dim() - op_.tensors()[0].dim() + std::ssize(taken);
    const int64_t first =
        taken.back() - taken[0] < std::ssize(taken) ? taken[0] : 0;
    if (operand_ > 0) {
      return source_.scalar_type() == at::kBool
                 ? RowFate{Spread(first + rank - 1)}
                 : To(first + rank - source_.dim() + axis_.dim);
    }
    if (std::ranges::count(taken, axis_.dim) > 0) {
      return {.axis = rank == 1 ? Spread(first) : std::nullopt,
              .is_indexed = true};
    }
    const int64_t dim =
        axis_.dim -
        (std::ranges::lower_bound(taken, axis_.dim) - taken.begin());
    return To(dim < first ? dim : dim + rank);
  }

  RowFate Multiply() const {
    if (op_.Is({"einsum"})) return SumAsEinstein();
    const bool has_addend = op_.Is({"addmm", "addmv", "baddbmm"});
    const int64_t factor =
        static_cast<int64_t>(operand_) - (has_addend ? 1 : 0);
    if (factor < 0 || factor > 1) return FromTheRight();
    const bool is_turned = factor == 1 && op_.Is({"cdist", "linear"});
    const int64_t from_end = source_.dim() - 1 - axis_.dim;
    const bool is_right = factor == 1 && !is_turned && source_.dim() > 1;
    if (from_end == (is_right ? 1 : 0)) return {.joins = true};
    if (is_turned && from_end == 1) return To(result_.dim() - 1);
    const at::Tensor& other = op_.tensors()[operand_ + 1 - 2 * factor];
    return To(result_.dim() - 1 - from_end +
              (other.dim() == 1 && from_end > 0 ? 1 : 0));
  }

  RowFate SumAsEinstein() const {
    std::string equation = op_["equation"].toStringRef();
    std::erase(equation, ' ');
    const std::vector<std::string> sides = absl::StrSplit(equation, "->");
    const std::vector<std::string> terms = absl::StrSplit(sides[0], ',');
    if (sides.size() != 2 || operand_ >= terms.size()) return {};
    // The ellipsis becomes a character for each dimension, from the right.
    const auto spelt = [](std::string term, int64_t rank) {
      const size_t dots = term.find("...");
      if (dots == std::string::npos) return term;
      term.erase(dots, 3);
      for (char each = 1; std::ssize(term) < rank; ++each)
        term.insert(dots, 1, each);
      return term;
    };
    const size_t dim =
        spelt(sides[1], result_.dim())
            .find(spelt(terms[operand_], source_.dim()).at(axis_.dim));
    if (dim == std::string::npos) return {.joins = true};
    return To(static_cast<int64_t>(dim));
  }

  // The operands are the queries, the keys, the values and a mask.
  RowFate Attend() const {
    const int64_t from_end = source_.dim() - 1 - axis_.dim;
    // A mask that has them for its queries was a table, and has been split.
    if (operand_ > 2)
      return {.joins = source_.dim() == 2 && from_end == 1 &&
                       op_.tensors()[0].size(-2) > size()};
    if (from_end == 0) return {};
    // Behind a lone head, a lone row was taken for that.
    const bool is_time =
        from_end == 1 || (from_end == 2 && axis_.dim > 0 && axis_.is_guess &&
                          source_.size(-2) == 1);
    if (operand_ > 0 && is_time) return {.joins = true};
    return To(result_.dim() - 1 - from_end);
  }

  // The results are the outputs, and the states with a layer in front.
  RowFate Recur() const {
    const c10::IValue rows_first = op_["batch_first"];
    if (operand_ > 0 || !rows_first.isBool() || axis_.dim > 1) return {};
    if (axis_.dim == (rows_first.toBool() ? 1 : 0)) {
      // One step of a lone row looks the same either way.
      if (axis_.is_guess && source_.size(1 - axis_.dim) == 1) return {};
      return {To(axis_.dim).axis, /*joins=*/true};
    }
    const bool is_output = result_.size(0) == source_.size(0) &&
                           result_.size(1) == source_.size(1);
    // A state of as many layers as rows could be taken for outputs.
    if (is_output && result_.size(0) == result_.size(1)) return {};
    return To(is_output ? axis_.dim : 1);
  }

  const OperatorCall& op_;
  const size_t operand_;
  const at::Tensor& source_;
  const at::Tensor& result_;
  const RowAxis axis_;
  const bool may_be_lone_;
};

}  // namespace

OperatorKind KindOf(const c10::OperatorHandle& handle) {
  static const auto* const kKinds = new KindTable(MakeKindTable());
  if (!handle.operator_name().name.starts_with("aten::"))
    return OperatorKind::kOther;
  const std::string_view name = OperatorCall::NameOf(handle);
  const auto found = kKinds->find(absl::string_view(name.data(), name.size()));
  return found == kKinds->end() ? OperatorKind::kOther : found->second;
}

bool IsPointwise(const OperatorCall& op) {
  return KindOf(op.handle()) == OperatorKind::kBroadcast ||
         op.handle().hasTag(at::Tag::pointwise);
}

bool IsComposite(const c10::OperatorHandle& handle) {
  using enum OperatorKind;
  if (!handle.hasKernelForDispatchKey(
          c10::DispatchKey::CompositeImplicitAutograd))
    return false;
  const OperatorKind kind = KindOf(handle);
  return kind != kAttention && kind != kFlatten && kind != kPad &&
         kind != kLayerNorm && kind != kWhole && kind != kProduct &&
         kind != kRecurrent;
}

RowFate FateOfRows(const OperatorCall& op, size_t operand, RowAxis axis,
                   const at::Tensor& result, bool may_be_lone) {
  return RowTracer(op, operand, axis, result, may_be_lone).Trace();
}

}  // namespace pipeloom::internal
