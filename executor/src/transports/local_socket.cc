#include "executor/src/transports/local_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <random>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace pipeloom::internal {
namespace {

using MessageLength = uint64_t;

uint64_t RandomWord() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>(1)(source);
}

Descriptor NewSocket() {
  return Descriptor(
      socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// Calls bind() or connect(). The address is abstract, so it leaves no file.
bool AtAddress(int (*call)(int, const sockaddr*, socklen_t),
               const Descriptor& socket, LocalSocket::Id id) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  absl::StrCat("pipeloom-", id)
      .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              sizeof address) == 0;
}

}  // namespace

LocalSocket::LocalSocket(Id id, Descriptor data, Descriptor bell)
    : id_(id), data_(std::move(data)), bell_(std::move(bell)) {
  // From here on, each call says for itself whether it waits.
  for (const Descriptor* each : {&data_, &bell_})
    fcntl(each->get(), F_SETFL, 0);
  answerer_ = std::thread([this] { AnswerBell(); });
}

LocalSocket::~LocalSocket() {
  Shut();
  process_ == getpid() ? answerer_.join() : answerer_.detach();
}

void LocalSocket::Shut() {
  // A forked child shares the sockets with its parent.
  if (process_ != getpid()) return;
  shutdown(data_.get(), SHUT_RDWR);
  shutdown(bell_.get(), SHUT_RDWR);
}

absl::Status LocalSocket::Send(const at::Tensor& tensor) {
  const MessageLength length = tensor.nbytes();
  std::string message(reinterpret_cast<const char*>(&length), sizeof length);
  message.append(static_cast<const char*>(tensor.const_data_ptr()), length);
  constexpr int kFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
  for (std::string_view left = message; !left.empty();) {
    const ssize_t sent = send(data_.get(), left.data(), left.size(), kFlags);
    if (sent >= 0) {
      left.remove_prefix(sent);
    } else if (errno == EAGAIN) {
      send(bell_.get(), "", 1, kFlags);
      pollfd room = {.fd = data_.get(), .events = POLLOUT};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return absl::ErrnoToStatus(errno, "cannot write to the local socket");
    }
  }
  return absl::OkStatus();
}

bool LocalSocket::Read(bool waits) {
  if (!ended_.ok()) return false;
  const ssize_t count =
      recv(data_.get(), chunk_.data(), chunk_.size(), waits ? 0 : MSG_DONTWAIT);
  if (count > 0) {
    inbox_.append(chunk_.data(), count);
  } else if (count == 0 || errno == ECONNRESET) {
    ended_ = absl::UnavailableError("the peer has closed its local socket");
  } else if (errno != EAGAIN && errno != EINTR) {
    ended_ = absl::ErrnoToStatus(errno, "cannot read from the local socket");
  }
  return count > 0;
}

void LocalSocket::Deliver() {
  MessageLength length = 0;
  while (!buffers_.empty() && inbox_.size() - consumed_ >= sizeof length) {
    const char* const message = inbox_.data() + consumed_;
    std::memcpy(&length, message, sizeof length);
    const at::Tensor& buffer = buffers_.front();
    if (length != buffer.nbytes()) {
      ended_ = absl::DataLossError(
          absl::StrFormat("it sent %d bytes where %d were expected; does every "
                          "rank make the same calls?",
                          length, buffer.nbytes()));
      return;
    }
    if (inbox_.size() - consumed_ < sizeof length + length) break;
    std::memcpy(buffer.mutable_data_ptr(), message + sizeof length, length);
    consumed_ += sizeof length + length;
    buffers_.pop_front();
    ++delivered_;
  }
  if (2 * consumed_ >= inbox_.size())
    inbox_.erase(0, std::exchange(consumed_, 0));
}

int64_t LocalSocket::Expect(at::Tensor buffer) {
  const std::lock_guard lock(mutex_);
  const int64_t message = delivered_ + std::ssize(buffers_);
  buffers_.push_back(std::move(buffer));
  Deliver();
  return message;
}

bool LocalSocket::HasEnded(int64_t message) {
  const std::lock_guard lock(mutex_);
  do {
    Deliver();
  } while (message >= delivered_ && Read(/*waits=*/false));
  return message < delivered_ || !ended_.ok();
}

absl::Status LocalSocket::Await(int64_t message) {
  const std::lock_guard lock(mutex_);
  for (Deliver(); message >= delivered_; Deliver()) {
    if (!ended_.ok()) return ended_;
    Read(/*waits=*/true);
  }
  return absl::OkStatus();
}

// It touches no tensor, whose last reference might need Python's lock.
void LocalSocket::AnswerBell() {
  for (char ring = 0;;) {
    const ssize_t count = recv(bell_.get(), &ring, 1, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return;
    const std::lock_guard lock(mutex_);
    while (Read(/*waits=*/false)) {
    }
  }
}

LocalListener::LocalListener() : socket_(NewSocket()) {
  const LocalSocket::Id id = RandomWord();
  if (AtAddress(bind, socket_, id) && listen(socket_.get(), SOMAXCONN) == 0)
    invitation_ = {id, RandomWord()};
}

absl::StatusOr<std::shared_ptr<LocalSocket>> LocalListener::Accept() {
  std::vector<Descriptor> ends;
  while (ends.size() < 2) {
    Descriptor end(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (end.get() < 0)
      return absl::ErrnoToStatus(errno, "cannot accept a local socket");
    uint64_t secret = 0;
    if (recv(end.get(), &secret, sizeof secret, MSG_DONTWAIT) ==
            sizeof secret &&
        secret == invitation_.secret) {
      ends.push_back(std::move(end));
    }
  }
  return std::make_shared<LocalSocket>(invitation_.id, std::move(ends[0]),
                                       std::move(ends[1]));
}

std::shared_ptr<LocalSocket> ConnectLocally(const Invitation& invitation) {
  std::array ends = {NewSocket(), NewSocket()};
  for (const Descriptor& end : ends) {
    if (!AtAddress(connect, end, invitation.id) ||
        send(end.get(), &invitation.secret, sizeof invitation.secret,
             MSG_NOSIGNAL) != sizeof invitation.secret) {
      return nullptr;
    }
  }
  return std::make_shared<LocalSocket>(invitation.id, std::move(ends[0]),
                                       std::move(ends[1]));
}

}  // namespace pipeloom::internal
