#include "flight/flight_record.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "flight/cause.h"
#include "flight/json.h"
#include "flight/layout.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

using flight::Header;
using flight::Slot;

// Keeps sums and differences of times from overflowing.
bool AreTimes(std::initializer_list<FlightTime> times) {
  return std::ranges::all_of(times, [](FlightTime time) {
    return time >= 0 && time < (FlightTime{1} << 62);
  });
}

FlightPayload ReadPayload(const Slot& slot,
                          const std::vector<std::string>& dtypes) {
  if (slot.tensors == 0) return {};
  const int kept = std::min<int>(slot.num_dims, Slot::kDims);
  return {static_cast<int>(slot.tensors), slot.bytes, slot.hash,
          absl::StrCat(
              slot.dtype < dtypes.size() ? Printable(dtypes[slot.dtype]) : "?",
              "[", absl::StrJoin(slot.dims, slot.dims + kept, ", "),
              kept < slot.num_dims ? ", ...]" : "]")};
}

// Returns nothing for a slot that no recorder would have written.
std::optional<FlightEntry> ReadEntry(const Slot& slot, int num_ranks,
                                     const std::vector<std::string>& dtypes) {
  if (slot.kind > FlightKind::kWait ||
      !AreTimes({slot.start, slot.end, slot.done})) {
    return std::nullopt;
  }
  FlightEntry entry = {.kind = slot.kind,
                       .call = slot.call,
                       .step = slot.step,
                       .training = (slot.flags & flight::kTraining) != 0,
                       .start = slot.start,
                       .end = slot.end,
                       .enqueued = (slot.flags & flight::kEnqueued) != 0,
                       .done = slot.done};
  if (slot.kind < FlightKind::kCompute) return entry;
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < num_ranks; };
  if (slot.is_collective != 0) {
    const auto kind = static_cast<CollectiveKind>(slot.subject_kind);
    if (kind > CollectiveKind::kReplicaMeeting ||
        slot.num_ranks > Slot::kRanks ||
        !std::all_of(slot.ranks, slot.ranks + slot.num_ranks, is_rank)) {
      return std::nullopt;
    }
    entry.collective = {
        kind, slot.stage, {slot.ranks, slot.ranks + slot.num_ranks}};
  } else {
    entry.action = {.kind = static_cast<ActionKind>(slot.subject_kind),
                    .stage = slot.stage,
                    .microbatch = slot.microbatch,
                    .other_stage = slot.other_stage};
    if (!IsKnown(entry.action.kind)) return std::nullopt;
    if (slot.kind == FlightKind::kCompute) return entry;
    if (!is_rank(slot.peer)) return std::nullopt;
    entry.peer = slot.peer;
  }
  entry.queue = slot.queue;
  if (slot.kind != FlightKind::kWait) entry.payload = ReadPayload(slot, dtypes);
  return entry;
}

// Version 1 stored only an error's code and text.
uint8_t CausesInWording(const absl::Status& error, int rank) {
  const auto says = [&](const char* phrase) {
    return absl::StrContains(error.message(), phrase);
  };
  uint8_t causes = says("hook failed") ? flight::kHookFailed : 0;
  if (absl::IsFailedPrecondition(error) && says("disagree on"))
    causes |= flight::kRanksDisagree;
  if (absl::IsInvalidArgument(error) &&
      (says("shapes are static") || says("size mismatch")))
    causes |= flight::kWrongSize;
  if (absl::StartsWith(error.message(), absl::StrCat("rank ", rank, ", ")))
    causes |= flight::kNamesRank | flight::kNamesAction;
  return causes;
}

// `written_since` is the count of entries once `bytes` had been read. It tells
// which of them a live recorder may have been overwriting.
absl::StatusOr<FlightRecord> Parse(std::string_view bytes,
                                   uint64_t written_since) {
  if (!bytes.starts_with(flight::kMagic)) {
    return absl::InvalidArgumentError("it is not a flight record");
  }
  Header header = {};
  bytes.copy(reinterpret_cast<char*>(&header), sizeof(header));
  if (header.version > flight::kVersion) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it is a flight record of version ", header.version,
        ", and this pipeloom reads up to ", flight::kVersion, "; upgrade it"));
  }
  if (bytes.size() < sizeof(header) + header.identity_bytes) {
    return absl::InvalidArgumentError("it is cut off before its entries");
  }
  if (!std::has_single_bit(header.capacity) || header.written >> 62 != 0 ||
      !AreTimes({header.created, header.ready, header.closed, header.heartbeat,
                 header.pause_start, header.pause_end, header.signalled,
                 header.failed})) {
    return absl::InvalidArgumentError("its header is damaged");
  }
  FlightRecord record = {.run_id = header.run_id,
                         .created = header.created,
                         .ready = header.ready,
                         .heartbeat = header.heartbeat,
                         .pause_start = header.pause_start,
                         .pause_end = header.pause_end,
                         .failed = header.failed,
                         .signal = header.signal,
                         .signalled = header.signalled,
                         .closed = header.closed};
  if (header.failed != 0) {
    const bool known = header.failure_code > 0 && header.failure_code <= 16;
    record.failure = {
        known ? static_cast<absl::StatusCode>(header.failure_code)
              : absl::StatusCode::kUnknown,
        {header.failure, strnlen(header.failure, sizeof(header.failure))}};
  }
  std::vector<std::string> dtypes;
  const absl::Status identified =
      flight::ParseIdentity(bytes.substr(sizeof(header), header.identity_bytes),
                            record.identity, dtypes);
  if (!identified.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("its identity is damaged: ", identified.message()));
  }
  record.failure = flight::WithCause(
      record.failure,
      header.version > 1
          ? header.failure_causes
          : CausesInWording(record.failure, record.identity.rank));

  // Keeps the unbroken run of entries that ends with the latest.
  bytes.remove_prefix(sizeof(header) + header.identity_bytes);
  const uint64_t next = std::max(header.written, written_since) + 1;
  const uint64_t overwritten = next - std::min(next, header.capacity);
  uint64_t number = header.written;
  for (; number > overwritten; --number) {
    const uint64_t index = number % header.capacity;
    Slot slot = {};
    if (index < bytes.size() / sizeof(slot)) {
      std::memcpy(&slot, bytes.data() + index * sizeof(slot), sizeof(slot));
    }
    std::optional<FlightEntry> entry;
    if (slot.number == number) {
      entry = ReadEntry(slot, std::ssize(record.identity.members), dtypes);
    }
    record.cut_off = !entry;
    if (record.cut_off) break;
    record.entries.push_back(*std::move(entry));
  }
  std::ranges::reverse(record.entries);
  record.dropped = static_cast<int64_t>(number);
  return record;
}

// Takes an attempt's records out of `all`, and replaces those that carry its
// number but are of another run. A rank that died before it had a record counts
// one attempt fewer ever after.
std::vector<FlightRecord> TakeAttempt(std::vector<FlightRecord>& all,
                                      int attempt) {
  std::ranges::stable_sort(all, {}, &FlightRecord::created);
  std::map<std::vector<int>, uint64_t> latest_run;
  for (const FlightRecord& record : all) {
    if (record.identity.attempt == attempt && record.run_id != 0) {
      latest_run[record.identity.members] = record.run_id;
    }
  }
  std::map<int, size_t> by_rank;
  for (size_t index = 0; index < all.size(); ++index) {
    const FlightRecord& record = all[index];
    const int rank = record.identity.global_rank;
    if (record.run_id == 0) {
      if (record.identity.attempt == attempt) by_rank.try_emplace(rank, index);
    } else if (record.run_id == latest_run[record.identity.members]) {
      by_rank.insert_or_assign(rank, index);
    }
  }
  std::vector<FlightRecord> selected;
  selected.reserve(by_rank.size());
  for (const auto& [rank, index] : by_rank) {
    selected.push_back(std::move(all[index]));
    all[index].identity.attempt = kNone;
  }
  std::erase_if(all, [](const FlightRecord& record) {
    return record.identity.attempt == kNone;
  });
  return selected;
}

}  // namespace

absl::StatusOr<FlightRecord> ParseFlightRecord(std::string_view bytes) {
  return Parse(bytes, 0);
}

absl::StatusOr<FlightRecord> ReadFlightRecord(const std::string& path) {
  const FlightTime now = flight::Now();
  struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
  Header since = {};
  // Asked first, so that a process which ends meanwhile is not taken for dead.
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const bool is_open =
      fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  const absl::StatusOr<std::string> bytes = ReadFile(path);
  if (pread(fd, &since, sizeof(since), 0) != sizeof(since)) since.written = 0;
  if (fd >= 0) close(fd);
  PIPELOOM_RETURN_IF_ERROR(bytes.status());
  absl::StatusOr<FlightRecord> record = Parse(*bytes, since.written);
  if (!record.ok()) return WithPlace(path, record.status());
  if (is_open) record->open_at = now;
  return record;
}

absl::StatusOr<FlightFolder> ReadFlightFolder(const std::string& folder,
                                              std::optional<int> attempt) {
  namespace fs = std::filesystem;
  std::error_code error;
  std::set<std::string> paths;
  FlightFolder result;
  // Links are followed, each to a place that is new.
  std::set<fs::path> seen = {fs::canonical(folder, error)};
  for (fs::recursive_directory_iterator
           file(folder, fs::directory_options::follow_directory_symlink, error),
       end;
       !error && file != end; file.increment(error)) {
    std::error_code lost;
    const fs::path place = fs::canonical(*file, lost);
    if (lost && file->is_symlink(lost)) {
      result.problems.push_back(Printable(file->path().string()) +
                                " is a link that leads nowhere");
    }
    if (!seen.insert(place).second || place.empty()) {
      file.disable_recursion_pending();
    } else if (file->path().extension() == flight::kExtension &&
               file->is_regular_file(lost)) {
      paths.insert(file->path().string());
    }
  }
  if (error) {
    return absl::NotFoundError(absl::StrCat(
        "cannot read the folder ", Printable(folder), ": ", error.message()));
  }
  std::vector<FlightRecord> all;
  std::set<int> attempts;
  for (const std::string& path : paths) {
    absl::StatusOr<FlightRecord> record = ReadFlightRecord(path);
    if (!record.ok()) {
      result.problems.emplace_back(record.status().message());
      continue;
    }
    attempts.insert(record->identity.attempt);
    all.push_back(*std::move(record));
  }
  if (all.empty()) {
    return absl::NotFoundError(absl::StrCat(
        Printable(folder), " holds no flight record that can be read; ",
        paths.empty() ? "run the job with PIPELOOM_FLIGHT_RECORD=FOLDER"
                      : result.problems.front()));
  }
  result.attempt =
      attempt.value_or(std::ranges::max_element(all, {}, &FlightRecord::created)
                           ->identity.attempt);
  if (attempts.erase(result.attempt) == 0) {
    return absl::NotFoundError(
        absl::StrCat(Printable(folder), " holds no attempt ", result.attempt,
                     ", only ", absl::StrJoin(attempts, ", ")));
  }
  result.other_attempts.assign(attempts.begin(), attempts.end());
  result.records = TakeAttempt(all, result.attempt);
  while (!attempt && !all.empty())
    result.others.push_back(TakeAttempt(all, all.back().identity.attempt));
  result.paths.assign(paths.begin(), paths.end());
  return result;
}

std::string Subject(const FlightEntry& entry) {
  if (entry.kind == FlightKind::kStepBegin) return "the start of the step";
  if (entry.kind == FlightKind::kStepEnd) return "the end of the step";
  return entry.collective ? "the all-reduce of " + ToString(*entry.collective)
                          : ToString(entry.action);
}

}  // namespace pipeloom
