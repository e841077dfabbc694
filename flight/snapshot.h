// Where each rank was at one moment, and for whom it waited.

#ifndef PIPELOOM_FLIGHT_SNAPSHOT_H_
#define PIPELOOM_FLIGHT_SNAPSHOT_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "flight/flight_record.h"

namespace pipeloom::flight {

// Anything shorter may be a late heartbeat, or a difference between clocks.
inline constexpr FlightTime kNoticeable = 500'000'000;

struct Position {
  enum class What {
    // There is no record, or it does not reach the moment.
    kUnknown,
    kStarting,
    kOutside,
    // The host or the device is inside `entry`.
    kWorking,
    // The host is inside a step, past `entry` and before the next.
    kBetween,
    // `entry` is the message or the all-reduce that holds the rank up.
    kWaiting,
  };

  What what = What::kUnknown;
  const FlightEntry* entry = nullptr;
  bool on_device = false;
  FlightTime since = 0;
  // When it moved on, if it did.
  FlightTime until = 0;
  // For kWaiting and kStarting: the ranks that had not done their part. If all
  // had, there are none, and `since` is when the last of them did.
  std::vector<int> waits_for;
};

struct RankView {
  // Null if there is none.
  const FlightRecord* record = nullptr;
  Position position;
};

// By global rank. It holds every rank that any of its records names.
using Snapshot = std::map<int, RankView>;

Snapshot TakeSnapshot(const std::vector<const FlightRecord*>& records,
                      FlightTime moment);

// The ranks that `start` waits for, directly or not, and those themselves.
std::set<int> Reach(const Snapshot& snapshot, std::vector<int> start);

// The other ranks that take part in a message or an all-reduce.
std::vector<int> Partners(const FlightIdentity& identity,
                          const FlightEntry& entry);
// All the other ranks of its groups.
std::vector<int> Partners(const FlightIdentity& identity);

// Whether two ranks' entries are about one message, or one all-reduce.
bool SameTransfer(const FlightEntry& a, const FlightEntry& b);

// The last sign that the process ran.
FlightTime LastSeen(const FlightRecord& record);

// Such as "in 2F5 (stage 2, microbatch 5, step 7)".
std::string Describe(const Position& position);
// "2F5 (stage 2, microbatch 5, step 7)"
std::string Place(const FlightEntry& entry);
// "rank 1", "ranks 1 and 3", "ranks 0, 4-9 and 12"
std::string RankList(std::vector<int> ranks);
// "3.2 s"
std::string Seconds(FlightTime duration);

}  // namespace pipeloom::flight

#endif  // PIPELOOM_FLIGHT_SNAPSHOT_H_
