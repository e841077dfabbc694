// Follows a rank's gradients through the trainer's code after a step, and finds
// a number that is worked out from all over them and then goes into a weight.
// The unsplit model would have worked it out from all ranks'.

#ifndef PIPELOOM_EXECUTOR_SRC_UPDATES_STATISTIC_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_UPDATES_STATISTIC_WATCH_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/by_memory.h"
#include "executor/src/updates/flow.h"

namespace pipeloom::internal {

// It loses a number that the host computes with, but sees what comes of that.
class StatisticWatch {
 public:
  // All are this rank's parts. The `options` must outlive it.
  StatisticWatch(const Tensors& weights, const Tensors& gradients,
                 const ExecutorOptions& options);

  // The step's norm has counted this one of those gradients, of the weight
  // `name`, on the guess that the update will take it.
  void Expect(const at::Tensor& gradient, std::string name);

  // How much of the batch something is of. A result has its operands' highest.
  enum class Share { kAll, kReplica, kMicrobatch };
  // Forwards have made it of only that, as K-FAC's hooks do their factors and a
  // router its counts. So it must go into no update, or a replica's only after
  // a collective.
  void Distrust(const c10::Storage& kept, Share share);
  // After that. Nor may it go into this buffer or frozen weight.
  void Protect(const at::Tensor& state);

  // Whether the trainer has kept something of these gradients for a later
  // step: scores before any update, or what a statistic has gone into.
  bool HasKept() const;
  void Inherit(const StatisticWatch& earlier);

  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

  // For the gradients that an optimiser is about to apply. Returns whether they
  // come from the rank's.
  bool Apply(const Tensors& gradients);

  bool has_seen_update() const { return has_seen_update_; }
  // Whether the host has read something of gradients from all over the rank.
  bool host_has_looked() const { return IsWide(read_); }
  // Where it last read a norm, if those that it has read cover the rank, and no
  // other rank has been asked for its own.
  CodePlace ReadNorms() const;
  // The first number of the host's by which most gradients were multiplied, 1
  // if there was none, and 0 if none has gone into a weight. It is empty if
  // they have had no one number.
  std::optional<double> HostFactor() const;
  // With `is_over`, no reduction is still to come.
  absl::Status Verdict(bool is_over) const;

 private:
  // A bit for each gradient. The last word is not 0.
  using Sources = std::vector<uint64_t>;
  // A statistic of two neighbouring gradients, as a weight's and its bias's.
  struct Local {
    Sources sources;
    CodePlace place;
  };
  struct Lineage {
    bool is_of_gradients = false;
    Share share = Share::kAll;
    // Those that it is known to be of.
    Sources sources;
    // Where the trainer's code has used such a number.
    CodePlace use;
    std::shared_ptr<const Local> local;
    // It is no mere copy of them.
    bool is_computed = false;
    // It is a norm or a sum of squares, or is made of such.
    bool is_size = false;
    // The host's number by which such a copy was first multiplied.
    std::optional<double> factor;
  };
  struct Span {
    Bytes bytes;
    Lineage lineage;
  };
  struct Memory {
    bool has_weight = false;
    bool has_gradient = false;
    bool has_state = false;
    std::vector<Span> spans;
  };

  static int64_t Count(const Lineage& lineage);
  static void Merge(const Lineage& from, Lineage& into);
  // From the first of its sources to the last.
  static int64_t Extent(const Lineage& lineage);
  bool IsKept(const Memory& memory) const;
  bool IsWide(const Lineage& lineage) const;
  Lineage Read(const at::Tensor& tensor) const;
  // `place` is the operands' in the lists of an operator that takes such.
  Lineage Derive(const OperatorCall& op, const Tensors& operands, size_t place);
  void NotePooled(const OperatorCall& op);
  void NoteRead(const OperatorCall& op);
  void NoteApplied(const Lineage& lineage);
  void Write(const at::Tensor& tensor, Lineage lineage);

  const ExecutorOptions& options_;
  int64_t num_gradients_ = 0;
  ByMemory<Memory> memory_;
  bool has_seen_update_ = false;
  bool has_met_optimizer_ = false;
  Lineage read_;
  Lineage norms_read_;
  CodePlace place_of_norms_;
  // A norm from all over the rank has been held against a bound.
  CodePlace bounded_;
  // All that an optimiser or an operator has taken, other than to edit it.
  Lineage taken_;
  std::vector<std::pair<Lineage, std::string>> expected_;
  // Of each write of gradients to a weight.
  std::vector<double> factors_;
  CodePlace applied_;
  CodePlace applied_part_;
  Share applied_share_ = Share::kAll;
  // The places of those that were applied. A loop over layers has several,
  // whereas one alone may be of a module that goes on beyond this rank.
  std::map<Sources, CodePlace> locals_;
  bool is_applying_all_ = false;
  // Clipping to an infinite bound, which serves only to get the norm.
  CodePlace measured_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_UPDATES_STATISTIC_WATCH_H_
