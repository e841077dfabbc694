#include "sim/src/nccl/nccl_double.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::sim::internal {
namespace {

using State = Comm::State;

// Groups belong to threads.
struct OpenGroup {
  int depth = 0;
  std::vector<Call> calls;
  absl::Status error;
};
thread_local OpenGroup open_group;

// What the bytes of an id hold.
struct Id {
  const void* maker = nullptr;
  size_t clique = 0;
};

Comm& ToComm(NcclComm comm) { return *static_cast<Comm*>(comm); }

Stream& StreamOf(const Call& call) {
  return Devices()[call.stream.device].stream(call.stream.stream);
}

// The hosts that have yet to join a first contact of the launching group.
std::vector<Actor> AbsentPeers(const Comm& comm) {
  std::vector<Actor> absent;
  for (const Call& call : comm.launching) {
    const Edge edge = EdgeOf(call);
    for (const Comm* other : comm.clique->comms) {
      if ((edge == kCollectives || other->rank == call.peer) &&
          !comm.clique->contacts[edge].contains(other->rank)) {
        absent.push_back({other->device, Actor::kHost});
      }
    }
  }
  return absent;
}

Blocked InFirstContact(const Comm& comm) {
  return {
      .what = "waits for a first contact, in " + ToString(comm.launching[0]),
      .waits_for = [&comm] { return AbsentPeers(comm); },
      .polled = &comm};
}

// Notes the group's first contacts, and returns whether it has any.
absl::StatusOr<bool> BeginContacts(Shared& shared, Comm& comm,
                                   const std::vector<Call>& group) {
  auto& contacts = comm.clique->contacts;
  std::set<Edge> fresh;
  for (const Call& call : group) {
    const Edge edge = EdgeOf(call);
    if (!contacts[edge].contains(comm.rank)) fresh.insert(edge);
  }
  for (const Edge& edge : fresh) {
    const bool both_ways = fresh.contains({edge.second, edge.first});
    for (const auto& [rank, theirs] : contacts[edge]) {
      if (theirs == both_ways) continue;
      return Violate(
          shared, comm.clique,
          absl::StrFormat("ranks %d and %d group their first contact "
                          "differently",
                          rank, comm.rank));
    }
    contacts[edge][comm.rank] = both_ways;
  }
  return !fresh.empty();
}

}  // namespace

// One call into NCCL, with the checks that all make.
class NcclDouble::Entry {
 public:
  // Counted before the mutex is taken, which would hide a concurrent call.
  Entry(NcclDouble& nccl, NcclComm comm, const char* function)
      : nccl_(nccl),
        comm_(ToComm(comm)),
        function_(function),
        concurrent_(comm_.callers++ > 0),
        lock_(Acquire()) {}
  ~Entry() { --comm_.callers; }

  Comm& comm() { return comm_; }
  Lock& lock() { return lock_; }

  absl::Status Misuse(const char* when) {
    return Violate(
        *nccl_.shared_, comm_.clique,
        absl::StrFormat("%s on rank %d of communicator %d %s", function_,
                        comm_.rank, comm_.clique->number, when));
  }

  absl::Status CheckHandle() {
    if (comm_.state == State::kGone) {
      return Misuse("after it was destroyed or aborted");
    }
    const auto self = std::this_thread::get_id();
    if (concurrent_ || comm_.grouped_by.value_or(self) != self) {
      return Misuse("while another thread is using it");
    }
    return absl::OkStatus();
  }

  absl::Status CheckReady() {
    PIPELOOM_RETURN_IF_ERROR(CheckHandle());
    PIPELOOM_RETURN_IF_ERROR(comm_.error);
    if (comm_.state == State::kFinal) return Misuse("after it was finalised");
    if (comm_.state != State::kReady) {
      return Misuse("before polling saw the previous call succeed");
    }
    return nccl_.Injected(comm_.device, function_);
  }

 private:
  NcclDouble& nccl_;
  Comm& comm_;
  const char* function_;
  bool concurrent_;
  Lock lock_;
};

NcclDouble::NcclDouble(const MachineOptions& options)
    : shared_(std::make_shared<Shared>(options)) {
  const Lock lock = Acquire();
  for (const Device& device : Devices()) {
    if (!device.claimed && std::ssize(devices_) < options.devices) {
      devices_.push_back(device.index);
    }
  }
  TORCH_CHECK(std::ssize(devices_) == options.devices, "a machine of ",
              options.devices, " devices was asked for, but ", devices_.size(),
              " are free");
  for (int index : devices_) Reset(Devices()[index], shared_);
  shared_->on_deadlock = [this] {
    const absl::Status error =
        absl::InternalError("deadlock: " + shared_->report.deadlocks.back());
    for (Clique& clique : cliques_) FailClique(clique, error);
  };
}

NcclDouble::~NcclDouble() {
  const Lock lock = Acquire();
  shared_->on_deadlock = nullptr;
  for (int index : devices_) Reset(Devices()[index], nullptr);
}

void NcclDouble::FailCall(int device, const std::string& function, int skip) {
  constexpr const char* kFunctions[] = {
      "ncclSend",         "ncclRecv",         "ncclAllReduce",  "ncclGroupEnd",
      "ncclCommInitRank", "ncclCommFinalize", "ncclGetUniqueId"};
  TORCH_CHECK(std::ranges::count(kFunctions, function) > 0, "cannot fail \"",
              function, "\"; choose from ", absl::StrJoin(kFunctions, ", "));
  const Lock lock = Acquire();
  failures_[{device, function}] = skip;
}

void NcclDouble::Stall(int device, const absl::Status& error) {
  const Lock lock = Acquire();
  for (Comm& comm : comms_) {
    if (comm.device != device) continue;
    comm.stalled = true;
    comm.error.Update(error);
  }
  WakeHosts();
}

absl::Status NcclDouble::Injected(int device, const char* function) {
  if (failures_.empty()) return absl::OkStatus();
  const auto found = failures_.find({device, function});
  if (found == failures_.end() || found->second-- > 0) return absl::OkStatus();
  failures_.erase(found);
  return absl::UnavailableError(
      absl::StrCat(function, " failed: an injected error"));
}

c10::DeviceType NcclDouble::device_type() const { return c10::kPrivateUse1; }

absl::Status NcclDouble::CheckImplicitLaunchOrder() const {
  if (shared_->options.implicit_launch_order) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "set MachineOptions::implicit_launch_order");
}

absl::StatusOr<c10::Stream> NcclDouble::AcquireStream(c10::Device device) {
  return Catching([&]() -> absl::StatusOr<c10::Stream> {
    return c10::impl::VirtualGuardImpl(device.type()).getNewStream(device, -1);
  });
}

absl::StatusOr<NcclUniqueId> NcclDouble::GetUniqueId() {
  const Lock lock = Acquire();
  PIPELOOM_RETURN_IF_ERROR(Injected(devices_.at(0), "ncclGetUniqueId"));
  const Id id = {this, cliques_.size()};
  cliques_.push_back({.number = static_cast<int>(id.clique)});
  NcclUniqueId bytes = {};
  std::memcpy(bytes.data(), &id, sizeof(id));
  return bytes;
}

absl::StatusOr<NcclComm> NcclDouble::CommInitRank(const NcclUniqueId& bytes,
                                                  const CommInfo& info) {
  Id id;
  std::memcpy(static_cast<void*>(&id), bytes.data(), sizeof(id));
  const Lock lock = Acquire();
  PIPELOOM_RETURN_IF_ERROR(Injected(info.device, "ncclCommInitRank"));
  if (id.maker != this || id.clique >= cliques_.size() ||
      std::ranges::count(devices_, info.device) == 0) {
    return Violate(
        *shared_, nullptr,
        "ncclCommInitRank with an id or a device of another machine");
  }
  Clique& clique = cliques_[id.clique];
  if (clique.comms.empty()) clique.comms.resize(std::max(info.size, 0));
  if (info.size != std::ssize(clique.comms) || info.rank < 0 ||
      info.rank >= info.size || clique.comms[info.rank] != nullptr) {
    return Violate(*shared_, &clique,
                   absl::StrFormat("ncclCommInitRank as rank %d of %d does not "
                                   "fit the ranks that have joined",
                                   info.rank, info.size));
  }
  for (const Comm* other : clique.comms) {
    if (other == nullptr || other->device != info.device) continue;
    return Violate(*shared_, &clique,
                   absl::StrFormat("ranks %d and %d are both on sim:%d",
                                   other->rank, info.rank, info.device));
  }
  Comm& comm = comms_.emplace_back();
  comm.clique = &clique;
  comm.rank = info.rank;
  comm.device = info.device;  // NOLINT(bugprone-signed-char-misuse)
  comm.delay = 1;
  clique.comms[info.rank] = &comm;
  ++shared_->report.open_communicators;
  int& most = shared_->report.max_blocks;
  most =
      most < 0 || info.max_blocks == 0 ? -1 : std::max(most, info.max_blocks);
  return &comm;
}

absl::StatusOr<NcclApi::CommInfo> NcclDouble::CommGetInfo(NcclComm comm) {
  Entry entry(*this, comm, "ncclCommUserRank");
  PIPELOOM_RETURN_IF_ERROR(entry.CheckReady());
  return CommInfo{entry.comm().rank,
                  static_cast<int>(entry.comm().clique->comms.size()),
                  static_cast<c10::DeviceIndex>(entry.comm().device)};
}

bool NcclDouble::Finish(Comm& comm) {
  if (comm.state == State::kReady || comm.state == State::kFinal) return true;
  if (comm.delay > 0) {
    --comm.delay;
    return false;
  }
  if (comm.state == State::kFinalizing) {
    if (!comm.kernels.empty() && !Query(comm.kernels.back())) return false;
    comm.state = State::kFinal;
    return true;
  }
  if (std::ranges::count(comm.clique->comms, nullptr) > 0) return false;
  if (!AbsentPeers(comm).empty()) {
    PollInVain(Devices()[comm.device], InFirstContact(comm));
    RunUntil(*shared_, [] { return false; });
    BreakDeadlock(*shared_);
    return false;
  }
  comm.state = State::kReady;
  if (!comm.launching.empty()) {
    Launch(*shared_, comm, std::exchange(comm.launching, {}));
  }
  return true;
}

absl::StatusOr<NcclApi::Progress> NcclDouble::CommGetAsyncError(NcclComm comm) {
  Entry entry(*this, comm, "ncclCommGetAsyncError");
  PIPELOOM_RETURN_IF_ERROR(entry.CheckHandle());
  PIPELOOM_RETURN_IF_ERROR(entry.comm().error);
  return Finish(entry.comm()) ? Progress::kDone : Progress::kInProgress;
}

absl::Status NcclDouble::CommFinalize(NcclComm comm) {
  Entry entry(*this, comm, "ncclCommFinalize");
  PIPELOOM_RETURN_IF_ERROR(entry.CheckReady());
  if (open_group.depth > 0) return entry.Misuse("inside a group");
  entry.comm().state = State::kFinalizing;
  entry.comm().delay = 1;
  return absl::OkStatus();
}

void NcclDouble::Close(Comm& comm) {
  comm.state = State::kGone;
  --shared_->report.open_communicators;
  // A call that was never matched is left over once either end is gone.
  for (const Comm* end : comm.clique->comms) {
    if (end == nullptr || !end->error.ok()) return;
  }
  for (const Comm* end : comm.clique->comms) {
    if (end->state != State::kGone) continue;
    if (const auto leftover = FindLeftover(*end)) {
      Violate(*shared_, comm.clique,
              absl::StrCat(*leftover, " is left over: rank ", end->rank,
                           " has ended without matching it"))
          .IgnoreError();
    }
  }
}

absl::Status NcclDouble::CommDestroy(NcclComm comm) {
  Entry entry(*this, comm, "ncclCommDestroy");
  PIPELOOM_RETURN_IF_ERROR(entry.CheckHandle());
  absl::Status status;
  if (entry.comm().state != State::kFinal) {
    status = entry.Misuse("before ncclCommFinalize had ended");
  }
  Close(entry.comm());
  return status;
}

absl::Status NcclDouble::CommAbort(NcclComm handle) {
  Entry entry(*this, handle, "ncclCommAbort");
  Comm& comm = entry.comm();
  // Nothing else gets a thread out of a blocking communicator.
  if (!shared_->options.blocking_communicators || comm.state == State::kGone) {
    PIPELOOM_RETURN_IF_ERROR(entry.CheckHandle());
  }
  // NCCL would open a context on whichever device is current.
  if (c10::impl::VirtualGuardImpl(device_type()).getDevice().index() !=
      comm.device) {
    entry.Misuse("while another device is current").IgnoreError();
  }
  comm.error.Update(absl::AbortedError("the communicator was aborted"));
  CancelKernels(comm);
  // It returns only when its kernels have gone.
  if (!comm.kernels.empty()) {
    Devices()[comm.device].host_clock.Join(comm.kernels.back()->clock);
  }
  for (Comm* peer : comm.clique->comms) {
    if (peer == nullptr || !shared_->options.peers_see_abort) continue;
    peer->error.Update(absl::UnavailableError(absl::StrFormat(
        "an NCCL operation failed: the remote rank %d has aborted",
        comm.rank)));
  }
  Close(comm);
  return absl::OkStatus();
}

absl::Status NcclDouble::GroupStart() {
  ++open_group.depth;
  return absl::OkStatus();
}

absl::Status NcclDouble::CheckCall(Call& call, const void* data,
                                   c10::Stream stream) {
  const Comm& comm = *call.comm;
  const auto misuse = [&](const char* text) {
    return Violate(*shared_, comm.clique, absl::StrCat(ToString(call), text));
  };
  if (open_group.depth == 0) return misuse(" is outside a group");
  if (!open_group.calls.empty() && open_group.calls[0].comm != &comm) {
    return misuse(" is in a group with another communicator");
  }
  if (call.peer < 0 || call.peer >= std::ssize(comm.clique->comms)) {
    return misuse(" names no rank");
  }
  constexpr c10::ScalarType kTypes[] = {
      c10::kByte, c10::kChar,  c10::kInt,      c10::kLong,
      c10::kHalf, c10::kFloat, c10::kBFloat16, c10::kDouble};
  if (std::ranges::count(kTypes, call.type) == 0) {
    return misuse(" has a type that NCCL lacks");
  }
  if (stream.device_type() != device_type() ||
      stream.device_index() != comm.device) {
    return misuse(" is on another device's stream");
  }
  call.stream = {comm.device, static_cast<int>(stream.id())};
  if (call.count == 0) return absl::OkStatus();
  call.range = Find(data, call.count * c10::elementSize(call.type));
  if (!call.range.block || call.range.block->owner.device != comm.device) {
    return misuse(" is not within allocated memory of its device");
  }
  return absl::OkStatus();
}

absl::Status NcclDouble::Enqueue(const char* function, Call call,
                                 const void* data, c10::Stream stream) {
  Entry entry(*this, call.comm, function);
  absl::Status status = entry.CheckReady();
  if (status.ok()) status = CheckCall(call, data, stream);
  if (!status.ok()) {
    if (open_group.depth > 0) open_group.error.Update(status);
    return status;
  }
  entry.comm().grouped_by = std::this_thread::get_id();
  StreamOf(call).reserved = "inside an open NCCL group";
  open_group.calls.push_back(std::move(call));
  return absl::OkStatus();
}

absl::Status NcclDouble::Send(const void* data, size_t count,
                              c10::ScalarType type, int peer, NcclComm comm,
                              c10::Stream stream) {
  return Enqueue("ncclSend",
                 {Call::Kind::kSend, &ToComm(comm), {}, peer, count, type},
                 data, stream);
}

absl::Status NcclDouble::Recv(void* data, size_t count, c10::ScalarType type,
                              int peer, NcclComm comm, c10::Stream stream) {
  return Enqueue("ncclRecv",
                 {Call::Kind::kRecv, &ToComm(comm), {}, peer, count, type},
                 data, stream);
}

absl::Status NcclDouble::AllReduce(void* data, size_t count,
                                   c10::ScalarType type, NcclComm comm,
                                   c10::Stream stream) {
  return Enqueue("ncclAllReduce",
                 {Call::Kind::kAllReduce, &ToComm(comm), {}, 0, count, type},
                 data, stream);
}

absl::StatusOr<NcclApi::Progress> NcclDouble::GroupEnd() {
  if (open_group.depth == 0) {
    const Lock lock = Acquire();
    return Violate(*shared_, nullptr, "ncclGroupEnd without ncclGroupStart");
  }
  if (--open_group.depth > 0) return Progress::kDone;
  OpenGroup group = std::exchange(open_group, {});
  if (group.calls.empty()) {
    PIPELOOM_RETURN_IF_ERROR(group.error);
    return Progress::kDone;
  }
  Entry entry(*this, group.calls[0].comm, "ncclGroupEnd");
  entry.comm().grouped_by.reset();
  for (const Call& call : group.calls) StreamOf(call).reserved = nullptr;
  PIPELOOM_RETURN_IF_ERROR(group.error);
  PIPELOOM_RETURN_IF_ERROR(entry.CheckReady());
  return StartGroup(entry.lock(), std::move(group.calls));
}

absl::StatusOr<NcclApi::Progress> NcclDouble::StartGroup(
    Lock& lock, std::vector<Call> group) {
  Comm& comm = *group[0].comm;
  Device& device = Devices()[comm.device];
  BecomeHost(device);
  int unpaired = 0;
  for (const Call& call : group) {
    if (EdgeOf(call) != Edge(comm.rank, comm.rank)) continue;
    unpaired += call.kind == Call::Kind::kSend ? 1 : -1;
  }
  if (unpaired != 0) {
    return Violate(
        *shared_, comm.clique,
        "a rank's send to itself needs its receive in the same group");
  }
  PIPELOOM_ASSIGN_OR_RETURN(const bool first_contact,
                            BeginContacts(*shared_, comm, group));
  if (first_contact) {
    ++shared_->report.host_waits;
    WakeHosts();
  }
  for (const Call& call : group) {
    StreamOf(call).reserved = "before polling saw its NCCL group launched";
  }
  comm.launching = std::move(group);
  comm.state = State::kLaunching;
  if (shared_->options.blocking_communicators) {
    Await(lock, device, InFirstContact(comm),
          [&] { return !comm.error.ok() || AbsentPeers(comm).empty(); });
    PIPELOOM_RETURN_IF_ERROR(comm.error);
  } else if (first_contact || !shared_->Chance(50)) {
    comm.delay = shared_->Chance(30) ? 2 : 0;
    return Progress::kInProgress;
  }
  Finish(comm);
  return Progress::kDone;
}

}  // namespace pipeloom::sim::internal
