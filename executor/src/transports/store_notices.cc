// Abort notices that travel through a c10d::Store. A call to a store whose
// server is stopped or cut off never returns, so all calls are made by a thread
// for which nobody waits long.

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <ctime>
#include <fstream>
#include <mutex>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "executor/src/transports/abort_notices.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

constexpr std::chrono::milliseconds kPollPeriod(500);
constexpr std::chrono::milliseconds kPatience(400);

struct Mailbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<std::string> outgoing;
  std::optional<std::string> incoming;
  // The visits to the store that have been asked for, and made.
  int64_t requested = 0;
  int64_t served = 0;
  bool stop = false;
  bool ended = false;
};

double SecondsOf(clockid_t clock) {
  timespec time = {};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) +
         static_cast<double>(time.tv_nsec) / 1e9;
}

// When this process started, in seconds since the Unix epoch.
double StartOfProcess() {
  constexpr int kFieldAfterName = 19;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  const std::vector<std::string> fields =
      absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
  double ticks = 0;
  if (fields.size() <= kFieldAfterName ||
      !absl::SimpleAtod(fields[kFieldAfterName], &ticks))
    return 0;
  return SecondsOf(CLOCK_REALTIME) - SecondsOf(CLOCK_BOOTTIME) +
         ticks / static_cast<double>(sysconf(_SC_CLK_TCK));
}

// Returns the first notice, which is `outgoing` if there was none. A launcher
// may keep its store for the job's next attempt, so each notice starts with its
// time, and one from before this process does not count.
std::optional<std::string> Exchange(
    c10d::Store& store, const std::string& key,
    const std::optional<std::string>& outgoing) {
  const auto read =
      [](const std::string& stored) -> std::optional<std::string> {
    const size_t space = stored.find(' ');
    double time = 0;
    if (!absl::SimpleAtod(stored.substr(0, space), &time) ||
        time < StartOfProcess())
      return std::nullopt;
    return stored.substr(space + 1);
  };
  const std::string stored = store.check({key}) ? store.get_to_str(key) : "";
  std::optional<std::string> notice = read(stored);
  if (notice || !outgoing) return notice;
  return read(store.compareSet(
                  key, stored,
                  absl::StrFormat("%.3f %s", SecondsOf(CLOCK_REALTIME),
                                  *outgoing)))
      .value_or(*outgoing);
}

void Serve(Mailbox& box, c10d::Store& store, const std::string& key) {
  std::unique_lock lock(box.mutex);
  for (bool reachable = true; reachable && !box.incoming;) {
    box.changed.wait_for(lock, kPollPeriod, [&] {
      return box.stop || box.requested > box.served;
    });
    if (box.stop) break;
    const int64_t request = box.requested;
    const std::optional<std::string> outgoing = box.outgoing;
    std::optional<std::string> incoming;
    lock.unlock();
    reachable = Catching([&] {
                  incoming = Exchange(store, key, outgoing);
                  return absl::OkStatus();
                }).ok();
    lock.lock();
    box.incoming = std::move(incoming);
    box.served = request;
    box.changed.notify_all();
  }
  box.ended = true;
  box.changed.notify_all();
}

class StoreNotices : public AbortNotices {
 public:
  StoreNotices(c10::intrusive_ptr<c10d::Store> store, std::string key)
      : thread_([box = box_, store = std::move(store), key = std::move(key)] {
          Serve(*box, *store, key);
        }) {}

  ~StoreNotices() override {
    std::unique_lock lock(box_->mutex);
    box_->stop = true;
    box_->changed.notify_all();
    const bool ended =
        box_->changed.wait_for(lock, kPatience, [&] { return box_->ended; });
    lock.unlock();
    ended ? thread_.join() : thread_.detach();
  }

  void Publish(const std::string& text) override { Visit(text); }
  std::optional<std::string> Fetch(int /*peer*/) override {
    Visit(std::nullopt);
    return Peek();
  }
  std::optional<std::string> Peek() override {
    const std::lock_guard lock(box_->mutex);
    return box_->incoming;
  }

 private:
  void Visit(std::optional<std::string> outgoing) {
    std::unique_lock lock(box_->mutex);
    // An earlier visit's text may still be waiting for the thread.
    if (outgoing) box_->outgoing = std::move(outgoing);
    const int64_t request = ++box_->requested;
    box_->changed.notify_all();
    box_->changed.wait_for(lock, kPatience, [&] {
      return box_->ended || box_->served >= request;
    });
  }

  std::shared_ptr<Mailbox> box_ = std::make_shared<Mailbox>();
  std::thread thread_;
};

class OverheardNotices : public AbortNotices {
 public:
  explicit OverheardNotices(std::shared_ptr<AbortNotices> pipeline)
      : pipeline_(std::move(pipeline)) {}

  // The pipeline's transport is being aborted on another thread. If the link
  // closed first, its peer would publish that as the cause.
  void Publish(const std::string& /*text*/) override {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!Peek() && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::optional<std::string> Peek() override { return pipeline_->Peek(); }
  std::optional<std::string> Fetch(int /*peer*/) override {
    return pipeline_->Fetch(-1);
  }

 private:
  const std::shared_ptr<AbortNotices> pipeline_;
};

}  // namespace

std::shared_ptr<AbortNotices> Overhear(std::shared_ptr<AbortNotices> pipeline) {
  if (pipeline == nullptr) return nullptr;
  return std::make_shared<OverheardNotices>(std::move(pipeline));
}

std::unique_ptr<AbortNotices> MakeStoreNotices(c10d::Store& store, int rank) {
  // Counting this process's transports keeps an earlier one's notice from the
  // next.
  static const uint64_t program = std::random_device()();
  const int64_t count = store.add(
      absl::StrCat("pipeloom/made/", rank, "/", program, "/", getpid()), 1);
  // The clone has a connection of its own, so the trainer's waits don't hold
  // it.
  return std::make_unique<StoreNotices>(store.clone(),
                                        absl::StrCat("pipeloom/abort/", count));
}

}  // namespace pipeloom::internal
