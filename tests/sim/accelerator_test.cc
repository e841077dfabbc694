// The simulated accelerator: its operators, and that its checks can fail.

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "pipeloom/sim/machine.h"
#include "tests/support/status.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom {
namespace {

using test::FailsWith;
using test::Near;

c10::Stream NewStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
}

c10::Event Record(c10::Stream stream) {
  c10::Event event(stream.device_type(), c10::EventFlag::BACKEND_DEFAULT);
  event.record(stream);
  return event;
}

class AcceleratorTest : public testing::Test {
 protected:
  at::Tensor Ones() { return at::ones({4}, device_); }
  void OnSide(const std::function<void()>& body) {
    const c10::StreamGuard guard(side_);
    body();
  }
  int64_t HostWaits(const std::function<void()>& body) {
    const int64_t before = machine_.report().host_waits;
    body();
    return machine_.report().host_waits - before;
  }

  sim::Machine machine_{{.devices = 2}};
  const c10::Device device_ = machine_.device(1);
  const c10::Stream main_{c10::Stream::DEFAULT, device_};
  const c10::Stream side_ = NewStream(device_);
};

TEST_F(AcceleratorTest, OperatorsAndTheirGradientsEqualTheCpus) {
  using T = const at::Tensor&;
  const std::vector<std::function<at::Tensor(T)>> functions = {
      [](T x) { return at::gelu(at::linear(x, x * 2, x[0])).softmax(-1); },
      [](T x) { return at::layer_norm(x, {4}, x[0], x[1]); },
      [](T x) { return x.t().slice(0, 1, 3).unfold(1, 2, 1).reshape({-1}); },
      [](T x) { return x.diagonal().expand({3, 4}).flip(1); },
      [](T x) {
        at::Tensor y = x.clone();
        y.select(1, 2).mul_(3).relu_();
        return y;
      },
      [](T x) {
        return at::cat({x, x.tanh()}, 1).masked_fill(x.repeat({1, 2}) > 0, 1);
      },
      [](T x) {
        return at::embedding(x, at::arange(3, x.options().dtype(at::kLong)));
      },
      [](T x) { return at::cross_entropy_loss(x, x.argmin(1)); },
      [](T x) { return x.index({x > 0}); },
      [](T x) { return std::get<0>(x.sort(1)).cumsum(0); },
      [](T x) { return at::scaled_dot_product_attention(x, x, x); },
      [](T x) { return at::conv1d(x.view({1, 2, 8}), x.view({4, 2, 2})); },
      [](T x) {
        return at::batch_norm(x, x[0], x[1], {}, {}, true, .1, 1e-5, false);
      },
      [](T x) {
        return at::abs(at::view_as_complex(x.view({8, 2})).conj().clone());
      },
      [](T x) { return (x.to(at::kBFloat16) * 3).to(at::kDouble); },
  };
  at::manual_seed(0);
  const at::Tensor values = at::randn({4, 4}, at::kDouble);
  for (size_t i = 0; i < functions.size(); ++i) {
    SCOPED_TRACE(i);
    const at::Tensor expected = values.clone().requires_grad_();
    const at::Tensor actual = values.to(device_).requires_grad_();
    const at::Tensor result = functions[i](actual);
    EXPECT_EQ(result.device(), device_);
    EXPECT_TRUE(Near(result, functions[i](expected)));
    result.square().sum().backward();
    functions[i](expected).square().sum().backward();
    EXPECT_TRUE(Near(actual.grad(), expected.grad()));
  }
  EXPECT_OK(machine_.Check());
}

TEST_F(AcceleratorTest, ResizingKeepsTheValues) {
  at::Tensor x = at::arange(4, device_);
  x.resize_({1000});
  EXPECT_TRUE(Near(x.slice(0, 0, 4), at::arange(4)));
  EXPECT_EQ(x.set_().numel(), 0);
  EXPECT_EQ(x.device(), device_);
}

TEST_F(AcceleratorTest, RefusesToMixDevices) {
  EXPECT_THROW(Ones().mul(at::ones({4})), c10::Error);
  EXPECT_THROW(at::dot(Ones(), at::ones({4}, machine_.device(0))), c10::Error);
  EXPECT_TRUE(Near(Ones().to(machine_.device(0)), at::ones({4})));
}

TEST_F(AcceleratorTest, EachDeviceHasItsOwnGenerator) {
  const auto drop = [](c10::Device device) {
    return at::dropout(at::ones({64}, device), 0.5, /*train=*/true);
  };
  at::Generator generator = at::globalContext().defaultGenerator(device_);
  generator.set_current_seed(5);
  const at::Tensor state = generator.get_state();
  const at::Tensor first = drop(device_);
  EXPECT_FALSE(Near(drop(device_), first));
  generator.set_state(state);
  drop(machine_.device(0));
  drop(at::kCPU);
  EXPECT_TRUE(Near(drop(device_), first));
  at::manual_seed(5);
  EXPECT_TRUE(Near(drop(at::kCPU), first));
}

TEST_F(AcceleratorTest, Autocasts) {
  const at::Tensor weight = at::ones({4, 4}, device_).requires_grad_();
  at::autocast::set_autocast_dtype(device_.type(), at::kBFloat16);
  at::autocast::set_autocast_enabled(device_.type(), true);
  const at::Tensor y = at::linear(Ones(), weight);
  const at::Tensor z = y.softmax(0);
  at::autocast::set_autocast_enabled(device_.type(), false);
  at::autocast::clear_cache();
  EXPECT_EQ(y.scalar_type(), at::kBFloat16);
  EXPECT_EQ(z.scalar_type(), at::kFloat);
  y.sum().backward();
  EXPECT_TRUE(Near(weight.grad(), at::ones({4, 4})));
}

TEST_F(AcceleratorTest, FreshMemoryIsPoisonedAndReusedAtOnce) {
  const void* address = Ones().data_ptr();
  const at::Tensor fresh = at::empty({4}, device_);
  EXPECT_EQ(fresh.data_ptr(), address);
  EXPECT_TRUE(fresh.isnan().all().item<bool>());
  EXPECT_GE(machine_.peak_bytes(1), 16);
  EXPECT_EQ(machine_.peak_bytes(0), 0);
}

TEST_F(AcceleratorTest, EventsOrderStreams) {
  const at::Tensor x = Ones();
  Record(main_).block(side_);
  OnSide([&] { x.mul_(2); });
  Record(side_).block(main_);
  EXPECT_TRUE(Near(x, at::full({4}, 2.0)));
  EXPECT_OK(machine_.Check());
}

TEST_F(AcceleratorTest, ReportsAReadBeforeItsWrite) {
  const at::Tensor x = Ones();
  OnSide([&] { x.neg(); });
  EXPECT_THAT(machine_.Check(),
              FailsWith("the read by aten::neg on sim:1 stream 1 does not wait "
                        "for the write by aten::fill_"));
}

TEST_F(AcceleratorTest, ReportsAWriteDuringARead) {
  const at::Tensor x = Ones();
  Record(main_).block(side_);
  OnSide([&] { x.neg(); });
  x.neg();
  EXPECT_OK(machine_.Check());
  x.mul_(2);
  EXPECT_THAT(machine_.Check(), FailsWith("does not wait for the read"));
}

TEST_F(AcceleratorTest, TracksBytesNotTensors) {
  const at::Tensor x = Ones();
  Record(main_).block(side_);
  OnSide([&] { x.slice(0, 0, 2).neg_(); });
  x.slice(0, 2, 4).neg_();
  EXPECT_OK(machine_.Check());
  x.slice(0, 1, 3).neg_();
  EXPECT_THAT(machine_.Check(), FailsWith("race"));
}

TEST_F(AcceleratorTest, AWaitKeepsTheRecordThatItSaw) {
  c10::Event event = Record(main_);
  event.block(side_);
  const at::Tensor x = Ones();
  event.record(main_);
  OnSide([&] { x.neg(); });
  EXPECT_THAT(machine_.Check(), FailsWith("race"));
}

TEST_F(AcceleratorTest, ReportsAnEarlyFreeUnlessTheStreamWasRecorded) {
  for (bool record : {true, false}) {
    at::Tensor x = Ones();
    Record(main_).block(side_);
    OnSide([&] { x.neg(); });
    if (record) x.record_stream(side_);
    x.reset();
    EXPECT_EQ(machine_.Check().ok(), record);
  }
  EXPECT_THAT(machine_.Check(), FailsWith("freed for reuse"));
}

TEST_F(AcceleratorTest, ReportsAWriteToMemoryThatItsLastOwnerStillUses) {
  Record(main_).block(side_);
  Ones();
  const at::Tensor fresh = at::empty({4}, device_);
  OnSide([&] { fresh.zero_(); });
  EXPECT_THAT(machine_.Check(), FailsWith("race"));
}

TEST_F(AcceleratorTest, OnlyTheHostsOwnPollOrdersStreams) {
  for (bool by_host : {true, false}) {
    const at::Tensor x = Ones();
    const c10::Event event = Record(main_);
    const auto poll = [&] {
      while (!event.query()) std::this_thread::yield();
    };
    by_host ? poll() : std::thread(poll).join();
    OnSide([&] { x.neg(); });
    EXPECT_EQ(machine_.Check().ok(), by_host);
    side_.synchronize();
  }
}

TEST_F(AcceleratorTest, CountsHostWaitsAsCudaHasThem) {
  const at::Tensor x = Ones();
  const at::Tensor host = at::ones({4});
  EXPECT_EQ(HostWaits([&] { (x * 2 + x).sum(); }), 0);
  EXPECT_EQ(HostWaits([&] { host.to(device_, at::kFloat, true); }), 0);
  EXPECT_EQ(HostWaits([&] { x.to(at::kCPU, at::kFloat, true); }), 0);
  EXPECT_EQ(HostWaits([&] { Record(main_).query(); }), 0);
  EXPECT_EQ(HostWaits([&] { host.to(device_); }), 1);
  EXPECT_EQ(HostWaits([&] { x.cpu(); }), 1);
  EXPECT_EQ(HostWaits([&] { x.sum().item(); }), 1);
  EXPECT_EQ(HostWaits([&] { x.nonzero(); }), 1);
  EXPECT_EQ(HostWaits([&] { x.index({x > 0}); }), 1);
  EXPECT_EQ(HostWaits([&] { Record(main_).synchronize(); }), 1);
  EXPECT_EQ(HostWaits([&] {
              for (auto event = Record(main_); !event.query();) {
              }
            }),
            1);
}

TEST_F(AcceleratorTest, AnAsynchronousCopyArrivesWithItsStream) {
  const at::Tensor x = Ones();
  const at::Tensor pinned =
      at::zeros({4}, at::TensorOptions().pinned_memory(true));
  pinned.copy_(x, /*non_blocking=*/true);
  EXPECT_TRUE(Near(pinned, at::zeros({4})));
  x.mul_(2);
  main_.synchronize();
  EXPECT_TRUE(Near(pinned, at::ones({4})));
}

TEST_F(AcceleratorTest, StreamsOverlapOnTheirOwnClock) {
  const c10::Event start = Record(main_);
  sim::LaunchTimedKernel(device_, 3);
  OnSide([&] { sim::LaunchTimedKernel(device_, 5); });
  Record(side_).block(main_);
  sim::LaunchTimedKernel(device_, 1);
  const c10::Event end = Record(main_);
  end.synchronize();
  EXPECT_EQ(start.elapsedTime(end), 6);
}

TEST_F(AcceleratorTest, AnEndlessKernelHoldsItsStreamButNotTheHost) {
  sim::LaunchEndlessKernel(device_);
  Ones().neg();
  const c10::Event event = Record(main_);
  for (int i = 0; i < 500; ++i) ASSERT_FALSE(event.query());
  machine_.EndEndlessKernels();
  EXPECT_TRUE(event.query());
  EXPECT_OK(machine_.Check());
}

TEST_F(AcceleratorTest, MachinesDoNotShareDevices) {
  at::Tensor survivor;
  {
    const sim::Machine other({.devices = 1});
    EXPECT_EQ(other.device(0).index(), 2);
    survivor = at::ones({4}, other.device(0));
  }
  EXPECT_TRUE(Near(survivor * 2, at::full({4}, 2.0)));
  EXPECT_EQ(machine_.report().host_waits, 0);
  EXPECT_THROW(sim::Machine({.devices = sim::kNumDevices}), c10::Error);
}

}  // namespace
}  // namespace pipeloom
