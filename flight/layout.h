// Version 2 of a flight record's bytes, which are little-endian:
//
//   Header | the identity, as JSON padded with spaces | `capacity` Slots
//
// Entry n, counted from 1, is in slot n % capacity. Version 1 has zeros for
// `failure_causes` and `queue`.

#ifndef PIPELOOM_FLIGHT_LAYOUT_H_
#define PIPELOOM_FLIGHT_LAYOUT_H_

#include <bit>
#include <cstdint>
#include <string_view>

#include "flight/flight_record.h"

namespace pipeloom::flight {

inline constexpr std::string_view kMagic = "PLFLIGHT";
inline constexpr uint32_t kVersion = 2;
inline constexpr std::string_view kExtension = ".flight";

// The fields are those of FlightRecord.
struct Header {
  char magic[8];
  uint32_t version;
  uint32_t identity_bytes;
  // A power of two.
  uint64_t capacity;
  // The number of whole entries. The next may be half written.
  uint64_t written;
  uint64_t run_id;
  FlightTime created;
  FlightTime ready;
  FlightTime closed;
  FlightTime heartbeat;
  FlightTime pause_start;
  FlightTime pause_end;
  // Each is written after what it dates.
  FlightTime signalled;
  FlightTime failed;
  int32_t signal;
  int32_t failure_code;
  uint8_t failure_causes;
  char reserved[15];
  char failure[3968];
};

// The fields are those of FlightEntry.
struct Slot {
  static constexpr int kDims = 6;
  static constexpr int kRanks = 4;

  uint64_t number;
  int64_t step;
  FlightTime start;
  FlightTime end;
  FlightTime done;
  uint32_t call;
  FlightKind kind;
  // An ActionKind, or a CollectiveKind whose subject is in `stage`.
  uint8_t subject_kind;
  uint8_t is_collective;
  uint8_t flags;
  int32_t stage;
  int32_t microbatch;
  int32_t other_stage;
  int32_t peer;

  // The rest is written only for a message or an all-reduce, or a wait for one.
  int64_t bytes;
  uint32_t hash;
  uint32_t tensors;
  // An index into the identity's "dtypes".
  uint8_t dtype;
  uint8_t num_dims;
  uint8_t num_ranks;
  char reserved[3];
  uint16_t queue;
  uint32_t dims[kDims];
  int32_t ranks[kRanks];
};
inline constexpr uint8_t kTraining = 1;
inline constexpr uint8_t kEnqueued = 2;

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(Header) == 4096 && sizeof(Slot) == 128);

FlightTime Now();

}  // namespace pipeloom::flight

#endif  // PIPELOOM_FLIGHT_LAYOUT_H_
