// The samples of docs/accelerators.md and docs/plugins.md. tests/docs checks
// that the pages show them as they are here.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/executor/transports/nccl.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/sim/machine.h"
#include "tests/support/status.h"
#include "tests/torch_support/cluster.h"
#include "tests/torch_support/small_job.h"

namespace pipeloom {
namespace {

using test::Must;

// These three are only compiled.

[[maybe_unused]] absl::Status StartFromAWorld() {
  // Needs a GPU.
  PIPELOOM_ASSIGN_OR_RETURN(World world, WorldFromEnvironment());
  auto transport = MakeNcclTransport(world);

  return transport.status();
}

[[maybe_unused]] absl::Status StartFromAnId(int rank, int size,
                                            void (*broadcast)(void*, size_t)) {
  // Needs a GPU.
  NcclUniqueId id;
  if (rank == 0) {
    PIPELOOM_ASSIGN_OR_RETURN(id, NewNcclUniqueId());
  }
  broadcast(id.data(), id.size());  // Your own, such as MPI_Bcast from rank 0.
  auto transport = MakeNcclTransport(id, rank, size);

  return transport.status();
}

[[maybe_unused]] absl::Status StartFromACommunicator(NcclComm comm) {
  // Needs a GPU.
  bool aborted = false;
  auto transport = BorrowNcclTransport(comm, &aborted);

  return transport.status();
}

template <typename Train>
absl::Status TrainOnTheSimulatedAccelerator(Train train) {
  sim::Machine machine({.devices = 4, .seed = 7});
  PIPELOOM_ASSIGN_OR_RETURN(auto transports, machine.NcclTransports());
  train(transports);  // A thread for each, with tensors on its device().
  return machine.Check();
}

// This comes first, since it names devices and streams by their numbers.
TEST(SamplesTest, TheMachineReportsARace) {
  const absl::Status verdict =
      TrainOnTheSimulatedAccelerator([](const test::Transports& transports) {
        const at::Tensor x = at::ones({4}, transports[1]->device());
        const c10::StreamGuard guard(*transports[1]->stream());
        x.neg();
      });
  const std::string shown = R"(
race: the read by aten::neg on sim:1 stream 1 does not wait for the write by aten::fill_ on sim:1 stream 0
)";
  EXPECT_THAT("\n" + std::string(verdict.message()) + "\n",
              testing::HasSubstr(shown));
}

TEST(SamplesTest, TheMachinePassesATrainingRun) {
  EXPECT_OK(TrainOnTheSimulatedAccelerator([](test::Transports& transports) {
    test::OnThreads(4, [&](int rank) {
      test::SmallRank job("zb-v:p=4,m=4",
                          {.transport = std::move(transports[rank])});
      EXPECT_OK(job.Steps(2));
    });
  }));
}

std::string FreePort() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = {.sin_family = AF_INET,
                         .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  EXPECT_EQ(bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size);
  close(probe);
  return std::to_string(ntohs(address.sin_port));
}

TEST(SamplesTest, ATransportIsChosenByNameOrByDevice) {
  setenv("RANK", "0", /*replace=*/1);
  setenv("WORLD_SIZE", "1", /*replace=*/1);
  setenv("MASTER_ADDR", "127.0.0.1", /*replace=*/1);
  setenv("MASTER_PORT", FreePort().c_str(), /*replace=*/1);
  const std::vector<Stage> stages = {{.parameters = {at::ones({1})}}};

  auto by_name = MakeTransport({.name = "gloo"});
  auto by_device = MakeTransport({.device = DeviceOf(stages).value()});

  EXPECT_EQ(Must(by_name)->name(), "gloo");
  EXPECT_EQ(Must(by_device)->name(), "gloo");
}

}  // namespace
}  // namespace pipeloom
