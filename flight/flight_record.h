// What the flight recorder leaves behind: one file for each rank and attempt,
// which can be read while the job runs and after its process has been killed.

#ifndef PIPELOOM_FLIGHT_FLIGHT_RECORD_H_
#define PIPELOOM_FLIGHT_FLIGHT_RECORD_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/action.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom {

// Nanoseconds since the Unix epoch, by the recording host's clock. 0 is never.
using FlightTime = int64_t;

// Whose record it is. The lists hold global ranks, in the order of each group.
struct FlightIdentity {
  int global_rank = 0;
  int pipeline = 0;
  // Its rank in the pipeline.
  int rank = 0;
  std::vector<int> members;
  // The data-parallel group, if there is one, and the shard groups.
  std::vector<int> replicas;
  std::vector<std::vector<int>> shards;
  std::string host;
  int64_t pid = 0;
  // Counts the executors that this global rank has had in the folder, from 0.
  int attempt = 0;
  std::string plan_name;
  // Of the Plan that the ranks first compare. A difference in a later one fails
  // the executor, and so shows as its failure.
  uint64_t plan_digest = 0;
  std::string transport;
  std::string device;
  // The pipeloom release that wrote it.
  std::string release;
};

// The numbers are stored.
enum class FlightKind : uint8_t {
  kStepBegin = 0,
  kStepEnd = 1,
  kCompute = 2,
  kMessage = 3,
  kCollective = 4,
  kWait = 5,
};

// What a message or an all-reduce carries.
struct FlightPayload {
  int tensors = 0;
  int64_t bytes = 0;
  // Of all the tensors' shapes and dtypes.
  uint32_t hash = 0;
  // The first tensor, such as "Float[2, 16]".
  std::string first;
};

struct FlightEntry {
  FlightKind kind = FlightKind::kStepBegin;
  // Counts the executor's calls of Step() and Evaluate(), from 1.
  int64_t call = 0;
  int64_t step = 0;
  bool training = true;
  // Means nothing for a step's ends, or if `collective` is set.
  Action action;
  // Its ranks are listed only if they are few, and all of this pipeline.
  std::optional<Collective> collective;
  // The other end of a message, as a rank of the pipeline.
  int peer = kNone;
  // The queue that it was issued on. Version 1 has 0 throughout.
  int queue = 0;
  FlightPayload payload;
  // When the host entered and left it.
  FlightTime start = 0;
  FlightTime end = 0;
  // If the host only enqueued it: when the device was first seen to be past it.
  bool enqueued = false;
  FlightTime done = 0;
};

struct FlightRecord {
  FlightIdentity identity;
  // The same on all ranks that started one pipeline together. It is 0 until
  // they have met.
  uint64_t run_id = 0;
  FlightTime created = 0;
  // The end of start-up.
  FlightTime ready = 0;
  // A thread renews this ten times a second, whatever the rank is doing.
  FlightTime heartbeat = 0;
  // The longest time without a heartbeat.
  FlightTime pause_start = 0;
  FlightTime pause_end = 0;
  // With its causes, as cause.h reads them.
  absl::Status failure;
  FlightTime failed = 0;
  // SIGTERM or SIGINT, if one of them ended the process.
  int signal = 0;
  FlightTime signalled = 0;
  // The executor's destruction, or its process's own exit.
  FlightTime closed = 0;

  // The latest entries, oldest first, and the number of earlier ones.
  std::vector<FlightEntry> entries;
  int64_t dropped = 0;
  // The file is short or damaged, and some entries are lost.
  bool cut_off = false;
  // When the file was read, if its process still had it open then.
  FlightTime open_at = 0;
};

// Returns InvalidArgument for other data, for a file that ends before its
// entries begin, and for a newer version.
absl::StatusOr<FlightRecord> ParseFlightRecord(std::string_view bytes);
// The same from a file, which may be in use. Errors name it.
absl::StatusOr<FlightRecord> ReadFlightRecord(const std::string& path);

struct FlightFolder {
  // Those of one attempt, by ascending global rank.
  std::vector<FlightRecord> records;
  int attempt = 0;
  std::vector<int> other_attempts;
  // Why each file that could not be read was passed over.
  std::vector<std::string> problems;
  // Every other executor's records, the latest first, unless an attempt was
  // asked for. A rank's executors in one process each count as an attempt.
  std::vector<std::vector<FlightRecord>> others;
  // All the records' files.
  std::vector<std::string> paths;
};

// Reads the records of `attempt` in and below `folder`; by default those of the
// attempt that began last. Returns NotFound if there are none.
absl::StatusOr<FlightFolder> ReadFlightFolder(
    const std::string& folder, std::optional<int> attempt = std::nullopt);

// "2F5", or "the all-reduce of the loss".
std::string Subject(const FlightEntry& entry);

// {"version", "records": [...]}, with every field and entry. Times are in
// microseconds since the Unix epoch, or null.
std::string FlightRecordsToJson(const std::vector<FlightRecord>& records);

}  // namespace pipeloom

#endif  // PIPELOOM_FLIGHT_FLIGHT_RECORD_H_
