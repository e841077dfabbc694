#include "costs.h"

#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ir/src/formats/stated_costs.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/estimate.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/layout.h"
#include "pipeloom/ir/memory.h"

namespace pipeloom::python {
namespace {

using Ranges = std::vector<std::tuple<int, int, bool>>;

formats::StatedCosts Stated(const py::dict& values) {
  formats::StatedCosts stated;
  for (const auto& [key, value] : values) {
    if (formats::IsTextKey(py::str(key))) {
      stated.texts.emplace(py::str(key), py::str(value));
      continue;
    }
    stated.numbers.emplace(py::str(key),
                           py::isinstance<py::list>(value)
                               ? PerStage(value.cast<std::vector<double>>())
                               : PerStage(value.cast<double>()));
  }
  return stated;
}

template <typename AnyCosts>
py::dict Values(const AnyCosts& costs) {
  const formats::StatedCosts stated = formats::State(costs);
  py::dict values = py::cast(stated.texts);
  for (const auto& [key, cost] : stated.numbers) {
    values[key.c_str()] =
        cost.uniform() ? py::cast(cost[0]) : py::cast(cost.values());
    if (key == "layers" || key == "ranks_per_node")
      values[key.c_str()] = static_cast<int>(cost[0]);
  }
  return values;
}

double Limit(const Costs& costs, const std::string& text) {
  const MemoryLimit limit = Get(ParseMemoryLimit(text));
  Get(CheckUnits(limit, costs));
  return limit.value;
}

LayeredModel MakeModel(const LayerCosts& layers,
                       const std::optional<Ranges>& ranges,
                       const std::optional<std::string>& layout,
                       bool recompute) {
  LayeredModel model = {layers, std::nullopt, recompute};
  if (layout) model.split = Get(ParseLayout(*layout, layers));
  if (!ranges) return model;
  LayerSplit& split = model.split.emplace();
  for (const auto& [begin, end, recomputes] : *ranges)
    split.stages.push_back({begin, end, recomputes});
  Get(CheckLayerSplit(split));
  return model;
}

py::tuple EstimateFromPython(const std::string& config,
                             const std::string& device,
                             const py::dict& fields) {
  const EstimateOptions options = {
      .sequence = fields["sequence"].cast<int>(),
      .rows = fields["rows"].cast<int>(),
      .eager_attention = fields["eager"].cast<bool>(),
      .transformers_kernels = fields["transformers"].cast<bool>(),
      .tensor_parallel = fields["tensor_parallel"].cast<int>(),
      .shards = fields["shards"].cast<int>(),
      .bytes_per_weight = fields["bytes_per_weight"].cast<double>(),
      .ranks_per_node = fields["ranks_per_node"].cast<std::optional<int>>(),
      .overlap = fields["overlap"].cast<double>(),
      .output_pieces = fields["output_pieces"].cast<int>()};
  const Estimate estimate =
      Get(EstimateLayers(config, Get(LoadDevice(device)), options));
  return py::make_tuple(estimate.layers, estimate.num_weights,
                        estimate.assumptions);
}

}  // namespace

void BindCosts(py::module_& module) {
  using Path = const std::string&;
  py::class_<Costs>(module, "Costs")
      .def(py::init([](const py::dict& values) {
        return Get(formats::SettleCosts(Stated(values)));
      }))
      .def_static("read", [](Path path) { return Get(ReadCosts(path)); })
      .def("limit", &Limit)
      .def("values", &Values<Costs>);
  py::class_<LayerCosts>(module, "LayerCosts")
      .def(py::init([](const py::dict& values) {
        return Get(formats::SettleLayerCosts(Stated(values)));
      }))
      .def_static("read", [](Path path) { return Get(ReadLayerCosts(path)); })
      .def("limit", [](const LayerCosts& layers,
                       Path text) { return Limit(layers.costs, text); })
      .def("values", &Values<LayerCosts>);
  py::class_<LayeredModel>(module, "LayeredModel")
      .def(py::init(&MakeModel))
      .def("stage_costs",
           [](const LayeredModel& model, const Schedule& schedule) {
             return Get(StageCosts(model, schedule));
           });
  module.def("read_split", [](Path path) {
    Ranges ranges;
    for (const LayerRange& range : Get(ReadLayerSplit(path)).stages)
      ranges.emplace_back(range.begin, range.end, range.recompute);
    return ranges;
  });
  module.def("read_config", [](Path path) {
    return py::bytes(Get(ReadFile(ConfigPath(path))));
  });
  module.def("estimate", &EstimateFromPython);
  module.def("device_file", [](Path bytes) {
    return SerializeDevice(Get(ParseDevice(bytes)));
  });
  module.def("load_device",
             [](Path name) { return SerializeDevice(Get(LoadDevice(name))); });
}

}  // namespace pipeloom::python
