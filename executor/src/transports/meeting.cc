#include "executor/src/transports/meeting.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom {
namespace {

thread_local MeetingScope* innermost_meeting = nullptr;

}  // namespace

MeetingScope::MeetingScope() : outer_(std::exchange(innermost_meeting, this)) {}
MeetingScope::~MeetingScope() { innermost_meeting = outer_; }

bool MeetingScope::IsCancelled() {
  return innermost_meeting != nullptr && innermost_meeting->is_cancelled_;
}

}  // namespace pipeloom

namespace pipeloom::internal {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

class Room : public c10d::PrefixStore {
 public:
  Room(const std::string& name, c10::intrusive_ptr<c10d::Store> store,
       const void* origin)
      : PrefixStore(name, std::move(store)), origin_(origin) {}

  const void* origin() const { return origin_; }

 private:
  const void* origin_;
};

// Polls until `done`, and returns false at the deadline or once cancelled.
template <typename Done>
bool Await(Clock::time_point deadline, Done done) {
  for (milliseconds pause(1); !done();
       pause = std::min(2 * pause, milliseconds(100))) {
    if (Clock::now() >= deadline || MeetingScope::IsCancelled()) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

// A store may hold the keys of processes that have since been restarted, and
// machines need not agree on the number of restarts. So each guest draws a new
// ticket, and the host answers every guest's latest ticket with a new room,
// until the guest shows up in it.
std::string TicketKey(int rank) { return absl::StrCat("ticket/", rank); }
std::string AnswerKey(int rank, int64_t ticket) {
  return absl::StrCat("answer/", rank, "/", ticket);
}
std::string PresenceKey(const std::string& room, int rank) {
  return absl::StrCat(room, "/present/", rank);
}

std::string Host(c10d::Store& store, std::vector<int> missing,
                 Clock::time_point deadline) {
  const std::string room = absl::StrCat("room", store.add("rooms", 1));
  const auto has_come = [&](int rank) {
    if (store.check({PresenceKey(room, rank)})) return true;
    store.compareSet(AnswerKey(rank, store.add(TicketKey(rank), 0)), "", room);
    return false;
  };
  const bool complete = Await(deadline, [&] {
    std::erase_if(missing, has_come);
    return missing.empty();
  });
  const std::string absent = absl::StrCat(
      missing.size() == 1 ? "rank " : "ranks ", absl::StrJoin(missing, ", "));
  store.set(room + "/absent", complete ? "nobody" : absent);
  return room;
}

std::optional<std::string> Visit(c10d::Store& store, int rank,
                                 Clock::time_point deadline) {
  const std::string key = AnswerKey(rank, store.add(TicketKey(rank), 1));
  if (!Await(deadline, [&] { return store.check({key}); })) return std::nullopt;
  std::string room = store.get_to_str(key);
  store.set(PresenceKey(room, rank), "yes");
  return room;
}

}  // namespace

absl::StatusOr<c10::intrusive_ptr<c10d::Store>> Meet(
    const World& world, const std::vector<int>& ranks, milliseconds timeout) {
  if (!world.store) return absl::InvalidArgumentError("the World has no store");
  timeout = Bounded(timeout);
  const std::set<int> distinct(ranks.begin(), ranks.end());
  const std::string list = absl::StrJoin(ranks, ",");
  if (distinct.size() != ranks.size() || !distinct.contains(world.rank) ||
      *distinct.begin() < 0 || *distinct.rbegin() >= world.size) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d of %d cannot join the group [%s]: its ranks must be distinct, "
        "of the world, and include this one",
        world.rank, world.size, list));
  }
  const auto late = [&](const std::string& who) {
    if (MeetingScope::IsCancelled())
      return absl::CancelledError("the wait for " + who + " was cancelled");
    return absl::DeadlineExceededError(
        absl::StrFormat("%s did not join the group [%s] within %g s", who, list,
                        timeout.count() / 1e3));
  };
  return Catching([&]() -> absl::StatusOr<c10::intrusive_ptr<c10d::Store>> {
    const Clock::time_point deadline = Clock::now() + timeout;
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        absl::StrCat("pipeloom/", list), world.store);
    const std::optional<std::string> room =
        world.rank == ranks[0]
            ? Host(*store, {ranks.begin() + 1, ranks.end()}, deadline)
            : Visit(*store, world.rank, deadline);
    if (!room) return late(absl::StrCat("rank ", ranks[0]));
    // The host gives its verdict at most one timeout after it has answered.
    const std::string verdict = *room + "/absent";
    if (!Await(Clock::now() + timeout + std::chrono::seconds(1),
               [&] { return store->check({verdict}); })) {
      return late(absl::StrCat("rank ", ranks[0]));
    }
    const std::string absent = store->get_to_str(verdict);
    if (absent != "nobody") return late(absent);
    return c10::intrusive_ptr<c10d::Store>(
        c10::make_intrusive<Room>(*room, store, OriginOf(*world.store)));
  });
}

const void* OriginOf(const c10d::Store& store) {
  const auto* room = dynamic_cast<const Room*>(&store);
  return room != nullptr ? room->origin() : &store;
}

}  // namespace pipeloom::internal
