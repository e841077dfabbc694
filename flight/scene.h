// The causes that diagnosis looks for, each by itself.

#ifndef PIPELOOM_FLIGHT_SCENE_H_
#define PIPELOOM_FLIGHT_SCENE_H_

#include <optional>
#include <string>
#include <vector>

#include "flight/diagnose.h"
#include "flight/snapshot.h"

namespace pipeloom::flight {

// Ranks that talk to each other, at the moment when trouble first showed.
struct Scene {
  enum class Trigger {
    // There is none, and the moment is the end of the records.
    kNothing,
    kSignal,
    kTimeout,
    kConnection,
    kError,
    // A peer's word of a failure that is in no record.
    kHearsay,
  };

  Trigger trigger = Trigger::kNothing;
  // The rank that noticed.
  int first = kNone;
  FlightTime moment = 0;
  Snapshot ranks;

  const FlightRecord& record(int rank) const { return *ranks.at(rank).record; }
  const Position& position(int rank) const { return ranks.at(rank).position; }

  // The ranks with a record for which `test(record)` holds.
  template <typename Test>
  std::vector<int> Where(Test test) const {
    std::vector<int> found;
    for (const auto& [rank, view] : ranks) {
      if (view.record != nullptr && test(*view.record)) found.push_back(rank);
    }
    return found;
  }
  // The ranks whose position is unknown.
  std::vector<int> Unseen() const;

  // A finding placed where the first of `culprits` was.
  Finding Blame(FindingKind kind, std::vector<int> culprits,
                std::string explanation) const;
};

Scene::Trigger Classify(const absl::Status& failure);
// These take the error of the rank that noticed: as its own, or as word of
// another's.
Finding OwnError(const Scene& scene);
Finding Hearsay(const Scene& scene);

// Different Plans, calls, shapes or dtypes.
std::optional<Finding> FindMismatch(const Scene& scene);
// Ranks that have not run for a noticeable time.
std::optional<Finding> FindSilence(const Scene& scene);
// After a lost connection, a signal or a record that just ends: who went first.
std::optional<Finding> FindDeparture(const Scene& scene);
// The root of the waits, if they timed out or have lasted unusually long.
std::optional<Finding> FindStall(const Scene& scene);
// A rank that computes for far longer than all the others.
std::optional<Finding> FindStraggler(const Scene& scene);

}  // namespace pipeloom::flight

#endif  // PIPELOOM_FLIGHT_SCENE_H_
