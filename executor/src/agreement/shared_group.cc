#include "executor/src/agreement/shared_group.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/startup/all_gather.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {

std::shared_ptr<SharedGroup> SharedGroup::Of(const Transport& transport) {
  struct Registry {
    std::mutex mutex;
    std::map<std::tuple<const void*, int, std::vector<int>>,
             std::weak_ptr<SharedGroup>>
        groups;
  };
  static auto* const registry = new Registry;
  const std::lock_guard lock(registry->mutex);
  std::erase_if(registry->groups,
                [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<SharedGroup>& known = registry->groups[{
      transport.origin(), transport.rank(), transport.world_ranks()}];
  std::shared_ptr<SharedGroup> group = known.lock();
  if (!group) known = group = std::make_shared<SharedGroup>();
  return group;
}

absl::StatusOr<Transport*> SharedGroup::ConnectHosts(Transport& group,
                                                     Streams& streams,
                                                     Watchdog& watchdog) {
  if (!group.stream()) return &group;
  if (group.size() == 1) return nullptr;
  watchdog.SetActivity("connecting the hosts");
  std::string mine = absl::StrCat(std::random_device()(), "/", group.rank());
  if (channel_ && channel_->Health().ok()) mine = channel_name_;
  if (!group.features().host_channel) mine.clear();
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                            AllGather(mine, group, streams));
  if (std::ranges::count(all, "") > 0) return nullptr;
  if (std::ranges::count(all, mine) != group.size()) {
    const auto opened = group.OpenHostChannel();
    // A peer's own failure says it all.
    if (absl::IsAborted(opened.status())) return opened.status();
    if (!opened.ok()) {
      return absl::Status(opened.status().code(),
                          absl::StrCat("cannot connect the hosts: ",
                                       opened.status().message()));
    }
    channel_ = *opened;
    channel_name_ = all[0] + all[1];
  }
  watchdog.Add(channel_);
  return channel_.get();
}

SharedGroup::Turn::Turn(SharedGroup& group, const Watchdog& watchdog)
    : group_(group) {
  const std::thread::id self = std::this_thread::get_id();
  TORCH_CHECK(group.user_ != self,
              "an executor was called inside a call of another on its group");
  PollUntil([&] {
    TORCH_CHECK(!watchdog.failed(), "another executor's call holds the group");
    std::thread::id nobody;
    return group.user_.compare_exchange_strong(nobody, self);
  });
}

}  // namespace pipeloom::internal
