#include "flight/writer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "flight/cause.h"
#include "flight/json.h"

namespace pipeloom::flight {
namespace {

// The open records, for the handlers of signals and of the exit. A forked child
// shares the mappings, so each is noted with its process.
struct Watched {
  std::atomic<Header*> header;
  std::atomic<pid_t> pid;
};
constinit std::array<Watched, 256> watched = {};

void NoteSignal(int signal) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  // A later handler of the program's has passed it on, and decides what
  // follows.
  if (action.sa_handler != NoteSignal) return;
  for (Watched& record : watched) {
    Header* header = record.header.load();
    if (header == nullptr || record.pid.load() != getpid()) continue;
    Publish(header->signal, signal);
    Publish(header->signalled, Now());
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// A program may well exit without destroying its executor.
void NoteExit() {
  for (Watched& record : watched) {
    Header* header = record.header.load();
    if (header != nullptr && record.pid.load() == getpid())
      Publish(header->closed, Now());
  }
}

void Watch(Header* header, bool note_signals) {
  [[maybe_unused]] static const int once = std::atexit(NoteExit);
  for (Watched& record : watched) {
    Header* none = nullptr;
    if (!record.header.compare_exchange_strong(none, header)) continue;
    record.pid = getpid();
    break;
  }
  if (!note_signals) return;
  for (int signal : {SIGTERM, SIGINT}) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = NoteSignal;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

absl::Status FileError(const std::string& path, int number) {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot write the flight record ", path, ": ",
                   std::generic_category().message(number)));
}

}  // namespace

FlightTime Now() {
  timespec time = {};
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * FlightTime{1'000'000'000} + time.tv_nsec;
}

absl::StatusOr<std::unique_ptr<Writer>> Writer::Create(Options options) {
  constexpr int kMostEntries = 1 << 22;
  if (options.capacity < 1 || options.capacity > kMostEntries) {
    return absl::InvalidArgumentError(
        absl::StrCat("the flight recorder's capacity must be from 1 to ",
                     kMostEntries, ", not ", options.capacity));
  }
  std::error_code error;
  std::filesystem::create_directories(options.folder, error);
  if (error) return FileError(options.folder, error.value());

  FlightIdentity& identity = options.identity;
  std::string path;
  int fd = -1;
  for (;; ++identity.attempt) {
    path = absl::StrCat(options.folder, "/rank", identity.global_rank,
                        ".attempt", identity.attempt, std::string(kExtension));
    fd = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0) break;
    if (errno != EEXIST) return FileError(path, errno);
  }
  // The lock tells readers that the process is alive. Without it, as on a file
  // system that has none, they go by the heartbeat.
  struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  fcntl(fd, F_OFD_SETLK, &lock);

  std::string json = SerializeIdentity(identity, options.dtypes);
  json.resize((json.size() / sizeof(Slot) + 1) * sizeof(Slot), ' ');
  const uint64_t capacity = std::bit_ceil<uint64_t>(options.capacity + 1);
  const size_t bytes = sizeof(Header) + json.size() + capacity * sizeof(Slot);
  int failure = posix_fallocate(fd, 0, static_cast<off_t>(bytes));
  void* memory = MAP_FAILED;
  if (failure == 0) {
    memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    failure = errno;
  }
  if (memory == MAP_FAILED) {
    close(fd);
    unlink(path.c_str());
    return FileError(path, failure);
  }
  // Takes the page faults now instead of in the first steps.
  std::memset(memory, 0, bytes);
  auto* header = static_cast<Header*>(memory);
  json.copy(reinterpret_cast<char*>(header + 1), json.size());
  header->identity_bytes = json.size();
  header->capacity = capacity;
  header->created = header->heartbeat = Now();
  Publish(header->version, kVersion);
  kMagic.copy(header->magic, kMagic.size());
  Watch(header, options.note_signals);
  return std::unique_ptr<Writer>(new Writer(fd, memory, bytes));
}

Writer::Writer(int fd, void* memory, size_t bytes)
    : fd_(fd),
      bytes_(bytes),
      header_(static_cast<Header*>(memory)),
      slots_(reinterpret_cast<Slot*>(reinterpret_cast<char*>(header_ + 1) +
                                     header_->identity_bytes)),
      mask_(header_->capacity - 1) {}

Writer::~Writer() {
  for (Watched& record : watched) {
    Header* own = header_;
    record.header.compare_exchange_strong(own, nullptr);
  }
  Publish(header_->closed, Now());
  munmap(header_, bytes_);
  close(fd_);
}

void Writer::Beat() {
  const FlightTime now = Now();
  if (now - header_->heartbeat > header_->pause_end - header_->pause_start) {
    Publish(header_->pause_start, header_->heartbeat);
    Publish(header_->pause_end, now);
  }
  Publish(header_->heartbeat, now);
}

void Writer::Done(uint64_t number) {
  const uint64_t written = std::atomic_ref(header_->written).load();
  if (number + mask_ > written) Publish(At(number).done, Now());
}

void Writer::Fail(const absl::Status& reason) {
  if (header_->failed != 0) return;
  Beat();
  std::string(reason.message())
      .copy(header_->failure, sizeof(header_->failure) - 1);
  header_->failure_code = static_cast<int32_t>(reason.code());
  header_->failure_causes = CausesOf(reason);
  Publish(header_->failed, Now());
}

void Writer::Flush() { msync(header_, bytes_, MS_SYNC); }

}  // namespace pipeloom::flight
