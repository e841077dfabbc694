// A whole transport as a plug-in. It passes CPU tensors through the job's
// store, which is slow, but needs no other connection between the ranks.

#include <chrono>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace {

using pipeloom::Pending;
using pipeloom::Transfer;

class StoreTransport : public pipeloom::Transport {
 public:
  explicit StoreTransport(pipeloom::TransportSetup setup)
      : setup_(std::move(setup)) {}

  std::string name() const override { return "store"; }
  int rank() const override { return setup_.rank; }
  int size() const override { return setup_.size; }
  c10::Device device() const override { return setup_.device; }

  absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer> group) override {
    PIPELOOM_RETURN_IF_ERROR(Health());
    PIPELOOM_RETURN_IF_ERROR(pipeloom::CheckTransfers(*this, group));
    return pipeloom::Catching(
        [&]() -> absl::StatusOr<std::unique_ptr<Pending>> {
          auto receipts = std::make_unique<Receipts>(*this);
          for (const auto& [direction, peer, tensor] : group) {
            const auto* bytes = static_cast<uint8_t*>(tensor.data_ptr());
            if (direction == Transfer::Direction::kRecv) {
              receipts->tensors[NextKey(peer, rank())] = tensor;
            } else {
              setup_.store->set(NextKey(rank(), peer),
                                std::vector(bytes, bytes + tensor.nbytes()));
            }
          }
          return receipts;
        });
  }

  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor& tensor, absl::Span<const int> ranks) override {
    return pipeloom::AllReduceByExchange(*this, tensor, ranks);
  }

  absl::Status Health() override {
    const std::lock_guard lock(mutex_);
    return error_;
  }

  void Abort(const absl::Status& reason) override {
    const std::lock_guard lock(mutex_);
    error_.Update(reason.ok() ? absl::CancelledError("aborted") : reason);
  }

 private:
  struct Receipts : Pending {
    explicit Receipts(StoreTransport& transport) : transport(transport) {}

    absl::Status Wait() override {
      for (const auto& [key, tensor] : tensors) {
        PIPELOOM_RETURN_IF_ERROR(transport.Fetch(key, tensor));
      }
      return absl::OkStatus();
    }

    StoreTransport& transport;
    std::map<std::string, at::Tensor> tensors;
  };

  // There are no tags: the k-th send on a link meets its k-th receive.
  std::string NextKey(int source, int destination) {
    return absl::StrCat(source, ">", destination, "#",
                        counts_[{source, destination}]++);
  }

  absl::Status Fetch(const std::string& key, const at::Tensor& tensor) {
    return pipeloom::Catching([&] {
      // Polls, so that Abort() can end the wait.
      while (!setup_.store->check({key})) {
        PIPELOOM_RETURN_IF_ERROR(Health());
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      const std::vector<uint8_t> bytes = setup_.store->get(key);
      if (bytes.size() != tensor.nbytes()) {
        return absl::DataLossError("message " + key + " has the wrong size");
      }
      std::memcpy(tensor.data_ptr(), bytes.data(), bytes.size());
      setup_.store->deleteKey(key);
      return absl::OkStatus();
    });
  }

  const pipeloom::TransportSetup setup_;
  std::map<pipeloom::Link, int64_t> counts_;
  std::mutex mutex_;
  absl::Status error_;
};

}  // namespace

PIPELOOM_PLUGIN() {
  return pipeloom::RegisterTransport<StoreTransport>("store", c10::kCPU);
}
