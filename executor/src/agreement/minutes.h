// What the meetings of a pipeline and those of its replicas have in common.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_MINUTES_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_MINUTES_H_

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "executor/src/agreement/forum.h"
#include "executor/src/observers/flight_recorder.h"
#include "executor/src/run/call.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// Notes each meeting of one group in the flight record, as an all-reduce and a
// wait for it.
class Minutes {
 public:
  // `recorder` may be null.
  Minutes(CollectiveKind kind, FlightRecorder* recorder)
      : meeting_{.kind = kind}, recorder_(recorder) {}

  void BeginCall() { meeting_.subject = kNone; }
  absl::Status Keep(const Call& call,
                    const std::function<absl::Status()>& meet);

 private:
  Collective meeting_;
  FlightRecorder* const recorder_;
};

// The first error among the questions put to it.
class Dissent {
 public:
  // `member` is "rank" or "replica".
  explicit Dissent(const char* member) : member_(member) {}

  using Wording = std::function<std::string(double)>;
  void Check(const char* what, const Votes& votes,
             const Wording& word = Number);
  const absl::Status& status() const { return status_; }

  static std::string Number(double value);
  static std::string OnOrOff(double value);
  // For a number of which 0 stands for none.
  static std::string NumberOrNone(double value);

 private:
  const char* const member_;
  absl::Status status_;
};

// A digest that a double holds exactly. It moves with each of the bits.
inline double AsVote(uint64_t digest) {
  return static_cast<double>(digest % ((uint64_t{1} << 52) - 1));
}

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_MINUTES_H_
