// Follows a batch's rows through a stage's operators, to find where they act on
// each other. There a microbatch would not give what the whole batch does.
//
// It goes by dimensions and not by values, so one row is enough, nothing runs
// twice and no host waits. Where it loses sight of the rows, it finds nothing.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_WATCH_H_

#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/row_axis.h"

namespace pipeloom::internal {

// Where rows were first joined.
struct RowCause {
  enum class Kind {
    kOperator,
    // The positions that a mask picks in all rows.
    kList,
    // The least or the greatest of some integers, such as a length.
    kExtreme,
    kEarlierMicrobatch,
  };

  Kind kind = Kind::kOperator;
  // A clause for a message.
  std::string text;
};

// What a tensor's values depend on. A result has its operands' highest.
enum class RowReach : uint8_t {
  kNothing,
  // Random integers, which may serve to shuffle rows.
  kChance,
  // Each element's own row.
  kOwnRow,
  // Several rows: a statistic, or positions among them. Those do no harm as
  // indices, which is how a router sends rows to experts and back.
  kJoined,
  // That has gone into the values of rows.
  kCoupled,
  // And those have passed a layer with weights.
  kLayered,
};

struct RowNote {
  RowReach reach = RowReach::kNothing;
  std::optional<RowAxis> axis;
  // From kJoined on.
  std::shared_ptr<const RowCause> cause;
  // If it compares an extreme with a number: that number.
  std::optional<double> threshold;
};

// It serves the forwards of one stage in one call, each under an OperatorTap.
class RowWatch {
 public:
  // By a clause on what the host has read of several rows, the numbers that it
  // went on with.
  using Choices = std::map<std::string, std::vector<double>>;

  // `locate` is ExecutorOptions'.
  explicit RowWatch(const std::function<std::string()>& locate)
      : locate_(locate) {}

  // What the latest forward has left behind is another microbatch's from now.
  void NextMicrobatch(bool may_be_lone);
  void Set(const at::Tensor& tensor, const RowNote& note);
  RowNote Find(const at::Tensor& tensor) const;

  const Choices& choices() const { return choices_; }
  // Whether the host has branched on an extreme, as it may in any microbatch.
  bool has_branched() const { return has_branched_; }

  static bool LooksInto(const c10::OperatorHandle& handle) {
    return IsComposite(handle);
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  // A tensor is known by its memory, as `data` and a tape's aliases are made by
  // no operator.
  struct Memory {
    // It keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    // What has been written to any part of it.
    RowNote written;
    // By a digest of their offsets, sizes and strides.
    absl::flat_hash_map<uint64_t, RowNote> views;
  };
  using Notes = c10::SmallVector<RowNote, 4>;

  Memory& MemoryOf(const at::Tensor& tensor);
  std::shared_ptr<const RowCause> Blame(const OperatorCall& op, size_t operand,
                                        std::string_view verb) const;
  RowNote Derive(const OperatorCall& op, const Notes& operands,
                 const at::Tensor& result, bool is_first) const;
  void Record(const OperatorCall& op, const at::Tensor& result,
              const RowNote& note);
  void RecordRead(const RowNote& read, const c10::IValue& value);

  const std::function<std::string()>& locate_;
  absl::flat_hash_map<const c10::StorageImpl*, Memory> memory_;
  Choices choices_;
  // Those since the host last read a floating statistic.
  std::vector<double>* numbers_since_read_ = nullptr;
  bool has_branched_ = false;
  bool may_be_lone_ = true;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_WATCH_H_
