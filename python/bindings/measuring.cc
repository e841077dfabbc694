#include "measuring.h"

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "calls.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/memory_meter.h"
#include "pipeloom/executor/profile_layers.h"
#include "pipeloom/pipeline/choose.h"

namespace pipeloom::python {
namespace {

using Ranges = std::vector<std::tuple<int, int, bool>>;

// `make_optimizer` takes weights and returns a step.
LayerProfileOptions ProfileOptions(c10::Device device,
                                   py::object make_optimizer,
                                   bool sum_in_float32) {
  LayerProfileOptions options = {device, nullptr, sum_in_float32};
  if (make_optimizer.is_none()) return options;
  options.make_optimizer =
      [make = Share(std::move(make_optimizer))](const Tensors& weights) {
        return InPython([&] { return Procedure((*make)(ToList(weights))); });
      };
  return options;
}

// `loss` takes the outputs.
LossFunction LossOfOutputs(py::object loss) {
  return
      [loss = Share(std::move(loss))](const Tensors& outputs, const Tensors&) {
        return InPython([&] { return ToTensor((*loss)(ToList(outputs))); });
      };
}

LayerCosts ProfileFromPython(const py::list& layers, const py::list& inputs,
                             py::object loss, c10::Device device,
                             py::object make_optimizer, bool sum_in_float32,
                             int repeats) {
  std::vector<Stage> stages;
  for (const py::handle layer : layers)
    stages.push_back(MakeStage(layer.cast<py::dict>()));
  LayerProfileOptions options =
      ProfileOptions(device, std::move(make_optimizer), sum_in_float32);
  options.repeats = repeats;
  const LossFunction function = LossOfOutputs(std::move(loss));
  const Batch example = {ToTensors(inputs)};
  return Get(WithoutGil(
      [&] { return ProfileLayers(stages, example, function, options); }));
}

// Those that say what is given.
ChoiceOptions GivenOptions(const py::dict& fields) {
  ChoiceOptions options = {
      .microbatches = fields["microbatches"].cast<int>(),
      .memory = fields["memory"].cast<std::string>(),
      .seconds = fields["seconds"].cast<double>(),
      .schedule = fields["schedule"].cast<std::optional<Schedule>>(),
      .choice = fields["choice"].cast<std::optional<Choice>>(),
      .offload = fields["offload"].cast<bool>(),
      .max_host_memory =
          fields["max_host_memory"].cast<std::optional<int64_t>>()};
  if (const auto ranges = fields["split"].cast<std::optional<Ranges>>()) {
    LayerSplit& split = options.split.emplace();
    for (const auto& [begin, end, recompute] : *ranges)
      split.stages.push_back({begin, end, recompute});
  }
  return options;
}

template <typename Body>
auto InCompany(bool interruptible, Company& company, const Body& body) {
  return Block(
      interruptible, [&](const absl::Status& why) { company.Abort(why); },
      [&] { return Catching(body); });
}

Choice ChooseFromPython(Company& company, const py::dict& fields,
                        bool interruptible) {
  ChoiceOptions options = GivenOptions(fields);
  options.profile = ProfileOptions(fields["device"].cast<c10::Device>(),
                                   fields["make_optimizer"],
                                   fields["sum_in_float32"].cast<bool>());
  options.profile.tries_loss = fields["tries_loss"].cast<bool>();
  options.on_progress = [say = Share(fields["say"])](const std::string& text) {
    InPython([&] { (*say)(Text(text)); });
  };
  const LayerChain chain = {
      .names = fields["names"].cast<std::vector<std::string>>(),
      .make =
          [make = Share(fields["make"])](int layer) {
            return InPython([&] { return MakeStage((*make)(layer)); });
          },
      .microbatch = {ToTensors(fields["inputs"]), ToTensors(fields["targets"])},
      .loss = LossOfOutputs(fields["loss"]),
      .other_bytes = fields["other_bytes"].cast<double>(),
      .sharded = fields["sharded"].cast<std::vector<bool>>()};
  return InCompany(interruptible, company,
                   [&] { return Choose(chain, options, company); });
}

std::shared_ptr<Company> MakeCompany(const std::shared_ptr<Transport>& pipeline,
                                     const std::shared_ptr<Transport>& replicas,
                                     double timeout, bool interruptible) {
  return DestroyedWithoutGil<Company>(Block(
      interruptible,
      [&](const absl::Status& why) {
        for (const auto& each : {pipeline, replicas}) {
          if (each) each->Abort(why);
        }
      },
      [&] {
        return Company::Create(pipeline, replicas, Milliseconds(timeout));
      }));
}

py::list GatherBytes(Company& company, const std::string& own, bool failed,
                     bool interruptible) {
  py::list all;
  for (const std::string& each : InCompany(interruptible, company, [&] {
         return failed ? company.Gather(absl::AbortedError(own))
                       : company.Gather(own);
       })) {
    all.append(py::bytes(each));
  }
  return all;
}

void BindChoice(py::module_& module) {
  py::class_<Choice>(module, "Choice")
      .def_static("read",
                  [](const std::string& path) { return Get(ReadChoice(path)); })
      .def("write",
           [](const Choice& self, const std::string& path) {
             Get(WriteChoice(path, self));
           })
      .def("describe", [](const Choice& self) { return Text(Describe(self)); })
      .def("schedule", [](const Choice& self) { return self.schedule; })
      .def("layers", [](const Choice& self) { return self.layers; })
      .def("costs", [](const Choice& self) { return Get(CostsOf(self)); })
      .def("split", [](const Choice& self) {
        Ranges ranges;
        for (const auto& [begin, end, recompute] : self.split.stages)
          ranges.emplace_back(begin, end, recompute);
        return ranges;
      });
  module.def("microbatches_of", [](const py::dict& fields) {
    return Get(MicrobatchesOf(GivenOptions(fields)));
  });
}

}  // namespace

void BindMeasuring(py::module_& module) {
  module.def("profile_layers", &ProfileFromPython);
  py::class_<MemoryMeter>(module, "MemoryMeter")
      .def(py::init<c10::Device>())
      .def("peak", &MemoryMeter::peak)
      .def("reset_peak", &MemoryMeter::ResetPeak);
  BindChoice(module);
  py::class_<Company, std::shared_ptr<Company>>(module, "Company")
      .def(py::init(&MakeCompany))
      .def("gather", &GatherBytes)
      .def("choose", &ChooseFromPython);
}

}  // namespace pipeloom::python
