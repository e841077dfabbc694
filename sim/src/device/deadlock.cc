// Finds a deadlock from the state of the streams and hosts, with no timer.

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "sim/src/device/runtime.h"

namespace pipeloom::sim::internal {
namespace {

// Each actor that is stuck, and all those that must move before it can.
using Waits = std::map<Actor, std::vector<Actor>>;

Waits CollectWaits(const Shared& shared) {
  Waits waits;
  for (const Device& device : Devices()) {
    if (device.shared.get() != &shared) continue;
    if (device.blocked.waits_for) {
      waits[{device.index, Actor::kHost}] = device.blocked.waits_for();
    }
    for (const Stream& stream : device.streams) {
      if (stream.queue.empty()) continue;
      const Op& head = *stream.queue.front();
      std::vector<Actor>& others = waits[head.actor];
      if (head.started) others = head.task->WaitsFor();
      if (head.IsHeldBack()) others.push_back(head.behind->actor);
      for (const auto& earlier : head.after) {
        if (!earlier->done) others.push_back(earlier->actor);
      }
    }
  }
  return waits;
}

// Returns a cycle, or nothing.
std::vector<Actor> FindCycle(Waits waits) {
  // Whoever waits for nobody that is stuck is on no cycle.
  for (bool shrunk = true; shrunk;) {
    for (auto& [actor, others] : waits) {
      std::erase_if(others, [&](Actor a) { return !waits.contains(a); });
    }
    shrunk = std::erase_if(waits, [](auto& w) { return w.second.empty(); }) > 0;
  }
  if (waits.empty()) return {};
  std::vector<Actor> path;
  Actor next = waits.begin()->first;
  while (std::ranges::count(path, next) == 0) {
    path.push_back(next);
    next = waits[next].front();
  }
  path.erase(path.begin(), std::ranges::find(path, next));
  return path;
}

std::string Describe(Actor actor) {
  Device& device = Devices()[actor.device];
  if (actor.stream == Actor::kHost) {
    return absl::StrCat(ToString(actor), " ", device.blocked.what);
  }
  return absl::StrCat(ToString(actor), " is at ",
                      device.stream(actor.stream).queue.front()->what);
}

}  // namespace

bool BreakDeadlock(Shared& shared) {
  const std::vector<Actor> cycle = FindCycle(CollectWaits(shared));
  if (cycle.empty() || !shared.on_deadlock) return false;
  std::string text = "each waits for the next, and the last for the first:";
  for (Actor actor : cycle) absl::StrAppend(&text, "\n  ", Describe(actor));
  Shared::Note(shared.report.deadlocks, text);
  shared.on_deadlock();
  WakeHosts();
  return true;
}

}  // namespace pipeloom::sim::internal
