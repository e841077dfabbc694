// Devices, streams and events: what c10::Stream, c10::Event and the guards
// call.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "sim/src/device/device.h"
#include "sim/src/device/memory.h"
#include "sim/src/device/runtime.h"

namespace pipeloom::sim::internal {
namespace {

thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kNumDevices> current_streams = {};

c10::DeviceIndex IndexOf(c10::Device device) {
  TORCH_CHECK(device.type() == kSim && device.index() < kNumDevices, device,
              " is not one of the ", kNumDevices, " simulated devices");
  return device.has_index() ? device.index() : current_device;
}

c10::Stream MakeStream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kSim, IndexOf(device)}, id);
}

// An event is its latest record, so a wait keeps the one that it saw.
using Event = std::shared_ptr<Op>;
Event& AsEvent(void* event) { return *static_cast<Event*>(event); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return kNumDevices; }

  c10::Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(c10::Device device) const override {
    current_device = IndexOf(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kSim, std::exchange(current_device, IndexOf(device))};
  }

  c10::Stream getStream(c10::Device device) const override {
    return CurrentStream(device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return MakeStream(device, 0);
  }
  c10::Stream getNewStream(c10::Device device,
                           int /*priority*/) const override {
    Device& state = Devices()[IndexOf(device)];
    const Lock lock = Acquire();
    const int id = std::max<int>(1, state.streams.size());
    state.stream(id);
    return MakeStream(device, id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device,
                                      bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::StreamId& current = current_streams[IndexOf(stream.device())];
    return MakeStream(stream.device(), std::exchange(current, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(),
                "an event of device ", int{index}, " cannot be recorded on ",
                stream);
    Device& device = Devices()[IndexOf(stream.device())];
    Lock lock = Acquire();
    if (current_device != device.index) ++device.shared->report.stray_records;
    MaybeDrain(lock, device);
    if (*event == nullptr) *event = new Event;
    AsEvent(*event) = Issue(ToActor(stream), {.what = "an event's record"});
    Advance(device);
  }
  void block(void* event, const c10::Stream& stream) const override {
    Device& device = Devices()[IndexOf(stream.device())];
    const Lock lock = Acquire();
    const Event& record = AsEvent(event);
    const Actor actor = ToActor(stream);
    if (record->generation != Devices()[record->actor.device].generation)
      return;
    if (record->actor.device == actor.device) {
      device.stream(actor.stream).clock.Join(record->clock);
    }
    Issue(actor, {.what = "a wait for an event", .after = {record}});
    Advance(device);
  }
  bool queryEvent(void* event) const override {
    Lock lock = Acquire();
    Device& device = Devices()[AsEvent(event)->actor.device];
    if (device.queries_block) {
      Await(lock, device, {}, [&] { return !device.queries_block; });
    }
    return Query(AsEvent(event));
  }
  void synchronizeEvent(void* event) const override {
    Lock lock = Acquire();
    ++Devices()[AsEvent(event)->actor.device].shared->report.host_waits;
    Synchronize(lock, AsEvent(event));
  }
  double elapsedTime(void* from, void* to,
                     c10::DeviceIndex /*index*/) const override {
    const Lock lock = Acquire();
    // With CUDA's precision.
    return static_cast<float>(AsEvent(to)->end - AsEvent(from)->end);
  }
  void destroyEvent(void* event,
                    c10::DeviceIndex /*index*/) const noexcept override {
    const Lock lock = Acquire();
    delete static_cast<Event*>(event);
  }

  bool queryStream(const c10::Stream& stream) const override {
    Device& device = Devices()[IndexOf(stream.device())];
    const Lock lock = Acquire();
    const auto last = device.stream(ToActor(stream).stream).last;
    return !last || Query(last);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Device& device = Devices()[IndexOf(stream.device())];
    Lock lock = Acquire();
    ++device.shared->report.host_waits;
    if (auto last = device.stream(ToActor(stream).stream).last) {
      Synchronize(lock, std::move(last));
    }
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Device& device = Devices()[IndexOf({kSim, index})];
    Lock lock = Acquire();
    ++device.shared->report.host_waits;
    // NOLINTNEXTLINE(modernize-loop-convert): the list may grow meanwhile.
    for (int id = 0; id < device.streams.size(); ++id) {
      if (auto last = device.streams[id].last) {
        Synchronize(lock, std::move(last));
      }
    }
  }

  void recordDataPtrOnStream(const c10::DataPtr& data,
                             const c10::Stream& stream) const override {
    const Lock lock = Acquire();
    const Range range = Find(data.get(), 0);
    const Actor actor = ToActor(stream);
    // As on CUDA, memory that is only borrowed is passed over.
    if (range.block && range.block.get() == data.get_context() &&
        range.block->owner != actor &&
        std::ranges::count(range.block->recorded, actor.stream) == 0) {
      range.block->recorded.push_back(actor.stream);
    }
  }
};

// At load, since autograd counts devices once, at a process's first backward.
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

c10::Stream CurrentStream(c10::Device device) {
  return MakeStream(device, current_streams[IndexOf(device)]);
}

}  // namespace pipeloom::sim::internal
