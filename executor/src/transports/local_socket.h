// Small messages between two ranks of one machine, over Unix sockets.
//
// Gloo takes two packets and two turns of its I/O thread for each message. Here
// a send is one system call, which does not wait for the receive, and the
// thread that wants a message reads it.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_LOCAL_SOCKET_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_LOCAL_SOCKET_H_

#include <ATen/core/Tensor.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pipeloom::internal {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

// One thread at a time uses it. Any other may call Shut().
class LocalSocket {
 public:
  // Larger messages are better copied by another thread, beside compute.
  static constexpr size_t kMostBytes = 32 << 10;

  // The same at both ends, and never 0.
  using Id = uint64_t;

  LocalSocket(Id id, Descriptor data, Descriptor bell);
  ~LocalSocket();

  Id id() const { return id_; }

  // When it returns, the peer gets the bytes even if this process ends. It
  // waits only for a peer that is stopped, and only if the socket is full.
  absl::Status Send(const at::Tensor& tensor);

  // Queues a buffer for the next message, and returns that message's number.
  int64_t Expect(at::Tensor buffer);
  // Whether Await() would return at once.
  bool HasEnded(int64_t message);
  absl::Status Await(int64_t message);

  // Wakes the calls at both ends. What was sent can still be received.
  void Shut();

 private:
  // These need `mutex_`. The first returns whether it has read anything.
  bool Read(bool waits);
  void Deliver();

  void AnswerBell();

  const Id id_;
  const pid_t process_ = getpid();
  const Descriptor data_;
  // A sender that finds `data_` full rings, and the peer's thread empties it.
  const Descriptor bell_;

  std::mutex mutex_;
  // Each message is its length and its bytes.
  std::string inbox_;
  size_t consumed_ = 0;
  std::deque<at::Tensor> buffers_;
  int64_t delivered_ = 0;
  // Why nothing more will come.
  absl::Status ended_;
  std::array<char, 2 * kMostBytes> chunk_;

  std::thread answerer_;
};

// What one rank must tell another, by other means, for that to connect to it.
struct Invitation {
  // 0 if there is nothing to connect to. Any process can see it.
  LocalSocket::Id id = 0;
  uint64_t secret = 0;
};

class LocalListener {
 public:
  LocalListener();

  const Invitation& invitation() const { return invitation_; }
  // After the peer's ConnectLocally() has succeeded.
  absl::StatusOr<std::shared_ptr<LocalSocket>> Accept();

 private:
  const Descriptor socket_;
  Invitation invitation_;
};

// Never waits. Null if the listener is on another machine, or in another
// network namespace.
std::shared_ptr<LocalSocket> ConnectLocally(const Invitation& invitation);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_LOCAL_SOCKET_H_
