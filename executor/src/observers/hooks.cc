#include "pipeloom/executor/hooks.h"

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "flight/cause.h"
#include "pipeloom/executor/catch.h"
#include "support/strings.h"

namespace pipeloom {

// Copied on every change, so that hooks run from a snapshot with no lock held.
template <typename Function>
class Hooks::List : public std::enable_shared_from_this<List<Function>> {
 public:
  explicit List(std::shared_ptr<std::atomic<int>> count)
      : count_(std::move(count)) {}

  HookHandle Add(Function function) {
    if (!function) return {};
    const auto entry = std::make_shared<Entry>(std::move(function));
    Edit([&](Entries& entries) { entries.push_back(entry); });
    ++*count_;
    return HookHandle([weak_list = this->weak_from_this(),
                       weak_entry = std::weak_ptr(entry)] {
      const auto list = weak_list.lock();
      const auto entry = weak_entry.lock();
      if (list == nullptr || entry == nullptr || entry->removed.exchange(true))
        return;
      list->Edit([&](Entries& entries) { std::erase(entries, entry); });
      --*list->count_;
    });
  }

  // Calls `run(function)` on each hook, up to the first error.
  template <typename Run>
  absl::Status ForEach(Run run) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<const Entries> entries = entries_;
    lock.unlock();
    for (const auto& entry : *entries) {
      if (entry->removed) continue;
      if (absl::Status status = run(entry->function); !status.ok())
        return status;
    }
    return absl::OkStatus();
  }

 private:
  struct Entry {
    explicit Entry(Function f) : function(std::move(f)) {}
    Function function;
    std::atomic<bool> removed = false;
  };
  using Entries = std::vector<std::shared_ptr<Entry>>;

  template <typename Change>
  void Edit(Change change) {
    const std::lock_guard lock(mutex_);
    Entries entries = *entries_;
    change(entries);
    entries_ = std::make_shared<const Entries>(std::move(entries));
  }

  const std::shared_ptr<std::atomic<int>> count_;
  std::mutex mutex_;
  std::shared_ptr<const Entries> entries_ = std::make_shared<const Entries>();
};

namespace {

absl::Status Call(const Hook& hook, const HookEvent& event, const char* when) {
  absl::Status status = Catching([&] { return hook(event); });
  if (status.ok()) return status;
  return flight::WithCause(
      WithPlace(absl::StrCat("a ", when, " hook failed"), status),
      flight::kHookFailed);
}

}  // namespace

Hooks::Hooks()
    : active_(std::make_shared<std::atomic<int>>(0)),
      pre_(std::make_shared<List<Hook>>(active_)),
      post_(std::make_shared<List<Hook>>(active_)),
      abort_(std::make_shared<List<AbortHook>>(
          std::make_shared<std::atomic<int>>(0))) {}

Hooks::~Hooks() = default;

HookHandle Hooks::AddPre(Hook hook) { return pre_->Add(std::move(hook)); }
HookHandle Hooks::AddPost(Hook hook) { return post_->Add(std::move(hook)); }
HookHandle Hooks::AddAbort(AbortHook hook) {
  return abort_->Add(std::move(hook));
}

absl::Status Hooks::RunPre(const HookEvent& event) {
  return pre_->ForEach(
      [&](const Hook& hook) { return Call(hook, event, "pre"); });
}

absl::Status Hooks::RunPost(const HookEvent& event) {
  return post_->ForEach(
      [&](const Hook& hook) { return Call(hook, event, "post"); });
}

void Hooks::RunAbort(const absl::Status& reason) {
  // The first failure is the one to report, so a hook's own is dropped.
  abort_
      ->ForEach([&](const AbortHook& hook) {
        Catching([&] {
          hook(reason);
          return absl::OkStatus();
        }).IgnoreError();
        return absl::OkStatus();
      })
      .IgnoreError();
}

}  // namespace pipeloom
