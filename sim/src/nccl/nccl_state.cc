#include "sim/src/nccl/nccl_state.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"

namespace pipeloom::sim::internal {

// The calls that belong together: a send and its receive, in that order, or
// every rank's all-reduce.
struct Meeting {
  struct Seat {
    // Its communicator's device, which is known before the call is.
    int device = 0;
    std::optional<Call> call;
    std::shared_ptr<Op> op;
  };

  std::vector<Seat> seats;
  // The data of a send that finished early, and when it left.
  std::optional<std::vector<std::byte>> buffer;
  double buffer_time = 0;
  bool done = false;
};

namespace {

using Kind = Call::Kind;

template <typename T>
void SumAs(const Meeting& meeting) {
  const auto values = [&](int rank) {
    return reinterpret_cast<T*>(meeting.seats[rank].call->range.data());
  };
  for (size_t i = 0; i < meeting.seats[0].call->count; ++i) {
    T sum = values(0)[i];
    for (int r = 1; r < meeting.seats.size(); ++r) sum = sum + values(r)[i];
    for (int r = 0; r < meeting.seats.size(); ++r) values(r)[i] = sum;
  }
}

void Sum(const Meeting& meeting) {
  switch (meeting.seats[0].call->type) {
    case c10::kDouble:
      return SumAs<double>(meeting);
    case c10::kFloat:
      return SumAs<float>(meeting);
    case c10::kHalf:
      return SumAs<c10::Half>(meeting);
    case c10::kBFloat16:
      return SumAs<c10::BFloat16>(meeting);
    // Unsigned, which gives the same bits and may overflow.
    case c10::kLong:
      return SumAs<uint64_t>(meeting);
    case c10::kInt:
      return SumAs<uint32_t>(meeting);
    default:
      return SumAs<uint8_t>(meeting);
  }
}

bool IsRunning(const Meeting::Seat& seat) {
  return seat.op && seat.op->started && seat.op->pending() &&
         !seat.call->comm->stalled;
}

// Moves the data if every call is running.
bool Complete(Meeting& meeting, const MachineOptions& options) {
  auto present = absl::MakeSpan(meeting.seats).subspan(meeting.buffer ? 1 : 0);
  if (!std::ranges::all_of(present, IsRunning)) return false;
  double start = meeting.buffer_time;
  for (const auto& seat : present) start = std::max(start, seat.op->start);
  const Call& last = *meeting.seats.back().call;
  const double end = start + options.transfer_time +
                     options.byte_time * static_cast<double>(last.range.size);
  for (const auto& seat : present) seat.op->end = std::max(seat.op->end, end);
  if (last.kind == Kind::kAllReduce) {
    Sum(meeting);
  } else if (last.count > 0) {
    std::memmove(last.range.data(),
                 meeting.buffer ? meeting.buffer->data()
                                : meeting.seats[0].call->range.data(),
                 last.range.size);
  }
  meeting.done = true;
  return true;
}

// A group on its stream. Its calls progress independently, and it ends as one.
class Kernel final : public Task {
 public:
  explicit Kernel(const Shared& shared, const Comm& comm)
      : shared_(shared), comm_(comm) {}

  void Add(std::shared_ptr<Meeting> meeting, Kind kind) {
    open_.emplace_back(std::move(meeting), kind);
  }

  Outcome Run(Op& op) override {
    if (comm_.stalled) return Outcome::kStuck;
    const size_t finished = std::erase_if(open_, [&](const auto& entry) {
      Meeting& meeting = *entry.first;
      if (meeting.done || Complete(meeting, shared_.options)) {
        return true;
      }
      if (entry.second != Kind::kSend || !*shared_.options.buffered_sends) {
        return false;
      }
      const Range& range = meeting.seats[0].call->range;
      meeting.buffer.emplace(range.size);
      if (range.block) {
        std::memcpy(meeting.buffer->data(), range.data(), range.size);
      }
      meeting.buffer_time = op.start;
      return true;
    });
    if (open_.empty()) return Outcome::kDone;
    return finished > 0 ? Outcome::kMoved : Outcome::kStuck;
  }

  std::vector<Actor> WaitsFor() const override {
    std::vector<Actor> actors;
    if (comm_.stalled) return actors;
    for (const auto& [meeting, kind] : open_) {
      for (const Meeting::Seat& seat : meeting->seats) {
        if (!seat.op) {
          actors.push_back({seat.device, Actor::kHost});
        } else if (!seat.op->started && seat.op->pending()) {
          actors.push_back(seat.op->actor);
        }
      }
    }
    return actors;
  }

 private:
  const Shared& shared_;
  const Comm& comm_;
  std::vector<std::pair<std::shared_ptr<Meeting>, Kind>> open_;
};

// Seats `call` with the k-th calls of its edge.
std::shared_ptr<Meeting> Match(Shared& shared, const Call& call,
                               const std::shared_ptr<Op>& op) {
  Clique& clique = *call.comm->clique;
  const Edge edge = EdgeOf(call);
  // A rank's sends to itself and its receives from itself count apart.
  const Edge counter = edge.first == edge.second && call.kind == Kind::kRecv
                           ? Edge(-2, -2)
                           : edge;
  const auto key = std::pair(edge, call.comm->launched[counter]++);
  std::shared_ptr<Meeting>& slot = clique.meetings[key];
  if (!slot) {
    slot = std::make_shared<Meeting>();
    for (const Comm* comm : edge == kCollectives
                                ? clique.comms
                                : std::vector{clique.comms[edge.first],
                                              clique.comms[edge.second]}) {
      slot->seats.push_back({comm->device});
    }
  }
  std::shared_ptr<Meeting> meeting = slot;
  for (const Meeting::Seat& seat : meeting->seats) {
    if (seat.call &&
        (seat.call->count != call.count || seat.call->type != call.type)) {
      Violate(shared, &clique,
              absl::StrCat(ToString(call), " meets ", ToString(*seat.call)))
          .IgnoreError();
      break;
    }
  }
  Meeting::Seat& seat = meeting->seats[edge == kCollectives ? call.comm->rank
                                       : call.kind == Kind::kSend ? 0
                                                                  : 1];
  seat.call = call;
  seat.op = op;
  if (std::ranges::all_of(meeting->seats, [](auto& s) { return !!s.op; })) {
    clique.meetings.erase(key);
  }
  return meeting;
}

// Two communicators on one device need one order, from events or from NCCL.
void OrderAmongCommunicators(Shared& shared, Comm& comm,
                             const std::shared_ptr<Op>& op) {
  Device& device = Devices()[comm.device];
  const auto& [clique, last] = device.last_collective;
  if (last && clique != comm.clique->number && !last->cancelled) {
    if (shared.options.implicit_launch_order) {
      op->behind = last;
      // NCCL may run them at once, and need not.
      op->may_overlap = shared.options.timing == Timing::kRandom;
    } else if (!last->KnownTo(op->clock)) {
      Violate(shared, comm.clique,
              absl::StrCat(
                  "two communicators have unordered operations on sim:",
                  comm.device, ", with no implicit launch order: ", last->what,
                  " and ", op->what))
          .IgnoreError();
    }
  }
  device.last_collective = {comm.clique->number, op};
}

}  // namespace

std::string ToString(const Call& call) {
  const std::string size =
      absl::StrCat(call.count, " x ", c10::toString(call.type));
  const std::string rank = absl::StrFormat(
      "rank %d of communicator %d", call.comm->rank, call.comm->clique->number);
  if (call.kind == Kind::kAllReduce) {
    return absl::StrFormat("ncclAllReduce(%s) of %s", size, rank);
  }
  return absl::StrFormat(
      "%s(%s %s %d) of %s", call.kind == Kind::kSend ? "ncclSend" : "ncclRecv",
      size, call.kind == Kind::kSend ? "to" : "from", call.peer, rank);
}

Edge EdgeOf(const Call& call) {
  if (call.kind == Kind::kAllReduce) return kCollectives;
  return call.kind == Kind::kSend ? Edge(call.comm->rank, call.peer)
                                  : Edge(call.peer, call.comm->rank);
}

absl::Status Violate(Shared& shared, Clique* clique, const std::string& text) {
  Shared::Note(shared.report.violations, text);
  absl::Status error = absl::InvalidArgumentError("misuse of NCCL: " + text);
  if (clique != nullptr) FailClique(*clique, error);
  return error;
}

void FailClique(Clique& clique, const absl::Status& error) {
  for (Comm* comm : clique.comms) {
    if (comm == nullptr) continue;
    comm->error.Update(error);
    CancelKernels(*comm);
  }
}

void CancelKernels(Comm& comm) {
  for (const auto& kernel : comm.kernels) kernel->cancelled = true;
  Device& device = Devices()[comm.device];
  for (const Call& call : std::exchange(comm.launching, {})) {
    device.stream(call.stream.stream).reserved = nullptr;
  }
  device.stalled = true;
  device.blocked.waits_for = nullptr;
  WakeHosts();
}

void Launch(Shared& shared, Comm& comm, const std::vector<Call>& group) {
  Device& device = Devices()[comm.device];
  const Actor stream = group[0].stream;
  auto task = std::make_unique<Kernel>(shared, comm);
  Kernel& kernel = *task;
  Op next = {.what = absl::StrJoin(group, " with ",
                                   [](std::string* out, const Call& call) {
                                     *out += ToString(call);
                                   }),
             .task = std::move(task)};

  // A group over several streams waits for all of them, and blocks them all.
  std::set<int> others;
  for (const Call& call : group) {
    device.stream(call.stream.stream).reserved = nullptr;
    if (call.stream != stream) others.insert(call.stream.stream);
  }
  const auto follow = [&](Op& op, int id, const std::shared_ptr<Op>& earlier) {
    if (!earlier) return;
    op.after.push_back(earlier);
    device.stream(id).clock.Join(earlier->clock);
  };
  for (int id : others) follow(next, stream.stream, device.stream(id).last);
  // One communicator is serial, whatever the streams.
  if (!comm.kernels.empty()) follow(next, stream.stream, comm.kernels.back());
  const std::shared_ptr<Op> op = Issue(stream, std::move(next));
  for (int id : others) {
    Op join = {.what = "the end of an NCCL group"};
    follow(join, id, op);
    Issue({comm.device, id}, std::move(join));
  }

  while (!comm.kernels.empty() && comm.kernels.front()->done) {
    comm.kernels.pop_front();
  }
  comm.kernels.push_back(op);
  for (const Call& call : group) {
    if (call.range.block) {
      if (call.kind == Kind::kRecv) Poison(call.range);
      Declare(op, call.range,
              call.kind == Kind::kSend ? Use::kRead : Use::kWrite);
    }
    kernel.Add(Match(shared, call, op), call.kind);
  }
  OrderAmongCommunicators(shared, comm, op);
  Advance(device);
  WakeHosts();
}

std::optional<std::string> FindLeftover(const Comm& comm) {
  for (const auto& [key, meeting] : comm.clique->meetings) {
    const auto missing = [&](const Meeting::Seat& seat) {
      return !seat.call && seat.device == comm.device;
    };
    if (std::ranges::none_of(meeting->seats, missing)) continue;
    for (const Meeting::Seat& seat : meeting->seats) {
      if (seat.call) return ToString(*seat.call);
    }
  }
  return std::nullopt;
}

}  // namespace pipeloom::sim::internal
