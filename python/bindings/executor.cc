// pipeloom._executor: the executor, on flat lists of tensors.
//
// The GIL is released for every call that may wait, and for the executor's
// destruction, which joins a thread that may be in an abort hook.

#include "pipeloom/executor/executor.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "calls.h"
#include "executor/src/autograd/saved_variables.h"
#include "measuring.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/observers/finite_check.h"
#include "pipeloom/executor/observers/profiler.h"
#include "pipeloom/executor/observers/tracer.h"
#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/executor/transports/c10d.h"
#include "pipeloom/executor/transports/gloo.h"
#include "pipeloom/executor/transports/nccl.h"
#include "pipeloom/executor/vocabulary.h"
#include "trials.h"

namespace pipeloom::python {
namespace {

using Handle = std::shared_ptr<Executor>;

// The side input in which Python passes what its `count` has given.
constexpr char kCount[] = "pipeloom's count";

template <typename T>
c10::intrusive_ptr<T> FromTorch(py::handle object) {
  return c10::intrusive_ptr<T>::reclaim_copy(object.cast<T*>());
}

template <typename Make>
std::shared_ptr<Transport> Connect(bool interruptible, const Make& make) {
  MeetingScope meeting;
  return Block(
      interruptible, [&](const absl::Status&) { meeting.Cancel(); },
      [&]() -> absl::StatusOr<std::shared_ptr<Transport>> {
        auto made = make();
        if (!made.ok()) return made.status();
        return DestroyedWithoutGil<Transport>(*std::move(made));
      });
}

std::shared_ptr<Transport> MakeC10d(py::handle backend, py::handle store,
                                    c10::Device device,
                                    std::vector<int> world_ranks,
                                    py::object new_backend, double timeout,
                                    bool interruptible) {
  const auto pointer = FromTorch<c10d::Backend>(backend);
  C10dOptions options = {.device = device,
                         .store = FromTorch<c10d::Store>(store),
                         .world_ranks = std::move(world_ranks),
                         .timeout = Milliseconds(timeout)};
  if (!new_backend.is_none()) {
    options.new_backend = [make = Share(std::move(new_backend))](
                              const c10::intrusive_ptr<c10d::Store>& place,
                              int rank, const std::vector<int>& members) {
      return InPython([&] {
        return FromTorch<c10d::Backend>((*make)(place, rank, members));
      });
    };
  }
  return Connect(interruptible,
                 [&] { return MakeC10dTransport(pointer, options); });
}

// A communicator of our own among `members`, which share `store`. All ranks are
// those of the whole job.
std::shared_ptr<Transport> MakeNccl(py::handle store, int rank, int size,
                                    std::vector<int> members,
                                    c10::Device device, double timeout,
                                    bool interruptible) {
  const World world = {FromTorch<c10d::Store>(store), rank, size};
  // An accelerator's default is its counterpart of NCCL. The CPU's is not.
  const TransportOptions options = {.name = device.is_cpu() ? "nccl" : "",
                                    .device = device,
                                    .world = world,
                                    .ranks = std::move(members),
                                    .timeout = Milliseconds(timeout)};
  return Connect(interruptible, [&] { return MakeTransport(options); });
}

std::function<at::Tensor(const at::Tensor&)> TensorFunction(
    py::object function) {
  if (function.is_none()) return nullptr;
  return [function = Share(std::move(function))](const at::Tensor& tensor) {
    return InPythonAnywhere([&] { return ToTensor((*function)(tensor)); });
  };
}

void AddWeightCallbacks(const py::dict& fields, ExecutorOptions& options) {
  options.gradient_of = TensorFunction(fields["gradient_of"]);
  options.sharded = {
      TensorFunction(fields["local_part"]),
      [norm = Share(fields["squared_norm"])](const Tensors& weights) {
        return InPython([&] { return ToTensor((*norm)(ToList(weights))); });
      }};
  options.describe_leaf = [describe = Share(fields["describe_leaf"])](
                              const at::Tensor& tensor, Leaf& leaf) {
    InPythonAnywhere([&] {
      (*describe)(tensor, py::cast(&leaf, py::return_value_policy::reference));
    });
  };
  if (fields["counts"].cast<bool>()) {
    options.count = [](const Batch& batch) {
      const auto count = batch.side.find(kCount);
      return count != batch.side.end() ? count->second : at::Tensor();
    };
  }
}

void AddCallbacks(const py::dict& fields, ExecutorOptions& options) {
  if (!fields["loss"].is_none()) {
    options.loss = [loss = Share(fields["loss"])](const Tensors& outputs,
                                                  const Tensors& /*targets*/,
                                                  const StageContext& context) {
      return InPython([&] {
        try {
          return (*loss)(ToList(outputs), context.microbatch,
                         context.recomputing)
              .cast<at::Tensor>();
        } catch (const py::error_already_set& error) {
          // What a failed trial means is the executor's to say.
          if (!context.recomputing || !error.matches(PyExc_Exception)) throw;
          const std::string text = py::str(error.value());
          throw std::runtime_error(
              text.empty() ? std::string(py::repr(error.value())) : text);
        }
      });
    };
  }
  options.locate = Locator(fields["locate"]);
  if (!fields["run_overlapped"].is_none()) {
    options.run_overlapped =
        [run = Share(fields["run_overlapped"])](const OverlappedPair& pair) {
          // Python may keep a half for longer than the pair lives.
          const auto alive = std::make_shared<const OverlappedPair>(pair);
          const auto half = [&](std::function<void()> OverlappedPair::* part) {
            return py::cpp_function([weak = std::weak_ptr(alive), part] {
              const auto held = weak.lock();
              if (!held) throw std::runtime_error("this pair has already run");
              try {
                WithoutGil((*held).*part);
              } catch (const std::exception& error) {
                Get(absl::UnknownError(error.what()));
              }
            });
          };
          InPython([&] {
            (*run)(Action(pair.action), half(&OverlappedPair::forward),
                   half(&OverlappedPair::backward));
          });
        };
  }
  if (!fields["vouch_for_factor"].is_none()) {
    options.vouch_for_factor = [vouch = Share(fields["vouch_for_factor"])] {
      return InPythonAnywhere([&] { return (*vouch)().cast<bool>(); });
    };
  }
  if (!fields["edit_plan"].is_none()) {
    options.edit_plan = [edit = Share(fields["edit_plan"])](Plan& plan) {
      InPython([&] { plan = (*edit)(Plan(plan)).cast<Plan>(); });
    };
  }
}

Handle Create(const Schedule& schedule, const py::list& stage_fields,
              const py::dict& fields, bool interruptible) {
  std::vector<std::shared_ptr<Transport>> transports;
  const auto transport = [&](py::handle object) -> std::shared_ptr<Transport> {
    if (object.is_none()) return nullptr;
    return transports.emplace_back(object.cast<std::shared_ptr<Transport>>());
  };
  ExecutorOptions options = {
      .reduction = static_cast<Reduction>(fields["reduction"].cast<int>()),
      .transport = transport(fields["transport"]),
      .shapes =
          fields["dynamic"].cast<bool>() ? Shapes::kDynamic : Shapes::kStatic,
      .costs = fields["costs"].cast<Costs>(),
      .measure_costs = fields["measure_costs"].cast<std::optional<bool>>(),
      .job_size = fields["job_size"].cast<std::optional<int>>(),
      .max_message_buffers =
          fields["max_message_buffers"].cast<std::optional<int>>(),
      .share_loss = fields["share_loss"].cast<bool>(),
      .share_over_wrappers = fields["share_over_wrappers"].cast<bool>(),
      .seed = fields["seed"].cast<std::optional<uint64_t>>(),
      .first_step = fields["first_step"].cast<int64_t>(),
      .data_parallel = transport(fields["data_parallel"]),
      .timeout = Milliseconds(fields["timeout"].cast<double>()),
      .first_step_timeout =
          Milliseconds(fields["first_step_timeout"].cast<double>()),
      .flight_recorder = {.folder =
                              fields["flight_record"].cast<std::string>()},
      .sum_in_float32 = fields["sum_in_float32"].cast<bool>(),
      .check_ties = fields["check_ties"].cast<bool>(),
      .check_rows = fields["check_rows"].cast<bool>(),
      .check_updates = fields["check_updates"].cast<bool>(),
      .device = fields["device"].cast<c10::Device>(),
      .constant_factors = fields["constant_factors"].cast<bool>(),
      .max_host_memory =
          fields["max_host_memory"].cast<std::optional<int64_t>>()};
  for (const py::handle group : fields["shard_groups"]) {
    const auto pair = group.cast<py::tuple>();
    options.shard_groups.push_back({transport(pair[0]), ToTensors(pair[1])});
  }
  for (const py::handle group : fields["stage_groups"]) {
    const auto pair = group.cast<py::tuple>();
    options.stage_groups.push_back(
        {transport(pair[0]), pair[1].cast<bool>(), pair[2].cast<bool>()});
  }
  if (!fields["streams"].is_none())
    options.streams =
        Get(ParseStreamMode(fields["streams"].cast<std::string>()));
  AddCallbacks(fields, options);
  AddWeightCallbacks(fields, options);
  std::vector<Stage> stages;
  for (const py::handle stage : stage_fields) {
    stages.emplace_back(MakeStage(stage.cast<py::dict>())).understudy =
        MakeUnderstudy(stage["understudy"]);
  }
  return Block(
      interruptible,
      [&](const absl::Status& why) {
        for (const auto& each : transports) each->Abort(why);
      },
      [&]() -> absl::StatusOr<Handle> {
        auto made =
            Executor::Create(schedule, std::move(stages), std::move(options));
        if (!made.ok()) return made.status();
        return DestroyedWithoutGil<Executor>(*std::move(made));
      });
}

py::tuple Run(Executor& executor, bool training, const py::list& data,
              const py::dict& fields, bool interruptible) {
  std::vector<Batch> batches;
  for (const py::handle each : data) {
    const auto parts = each.cast<py::tuple>();
    batches.push_back({ToTensors(parts[0]), ToTensors(parts[1]),
                       parts[2].cast<decltype(Batch::side)>()});
  }
  const StepOptions options = {
      .token_count = fields["token_count"].cast<std::optional<double>>(),
      .loss_scale = fields["loss_scale"].cast<double>(),
      .reduce_gradients = fields["reduce_gradients"].cast<bool>(),
      .max_grad_norm = fields["max_grad_norm"].cast<std::optional<double>>(),
      .return_outputs = fields["return_outputs"].cast<bool>(),
      .weight = fields["weight"].cast<double>(),
      .share_overflow = fields["share_overflow"].cast<bool>(),
      .stages_reduce = fields["stages_reduce"].cast<bool>(),
      .divide_afterwards = fields["divide_afterwards"].cast<bool>(),
      .batch_rows = fields["batch_rows"].cast<std::optional<int64_t>>(),
      .batch_digest = fields["batch_digest"].cast<std::optional<uint64_t>>(),
      .is_sum = fields["is_sum"].cast<bool>()};
  const StepResult result = Block(interruptible, executor, [&] {
    return training ? executor.StepMicrobatches(batches, options)
                    : executor.EvaluateMicrobatches(batches, options);
  });
  py::list outputs;
  for (const Tensors& each : result.outputs) outputs.append(ToList(each));
  return py::make_tuple(result.loss, ToList(result.microbatch_losses), outputs,
                        result.grad_norm, result.metrics, result.count);
}

const StageContext& Context() {
  const StageContext* context = CurrentStageContext();
  if (context == nullptr) {
    throw std::runtime_error(
        "this works only inside a stage or a loss that an executor runs");
  }
  return *context;
}

// What a stage or a loss can ask of the action that runs it.
void BindContext(py::module_& module) {
  module.def("in_stage", [] { return CurrentStageContext() != nullptr; });
  module.def("context", [] {
    const StageContext& now = Context();
    return py::make_tuple(now.stage, now.microbatch, now.step, now.training,
                          now.recomputing,
                          now.loss_weight.Peek().value_or(std::nan("")));
  });
  module.def("begin_layer", [](int layer) { Context().BeginLayer(layer); });
  module.def("loss_weight", [] {
    return Get(WithoutGil([] {
      return Catching([]() -> absl::StatusOr<double> {
        return static_cast<double>(Context().loss_weight);
      });
    }));
  });
  module.def("batch", [] {
    const Batch& batch = *Context().batch;
    return py::make_tuple(ToList(batch.targets), batch.side);
  });
  const auto checked = [](const auto& body) {
    Get(Catching([&] {
      body();
      return absl::OkStatus();
    }));
  };
  module.def("add_loss", [checked](const at::Tensor& loss, int reduction) {
    checked([&] {
      Context().AddLoss(loss, static_cast<AddedReduction>(reduction));
    });
  });
  module.def("report", [checked](const std::string& name,
                                 const at::Tensor& value, int reduction) {
    checked([&] {
      Context().Report(name, value, static_cast<MetricReduction>(reduction));
    });
  });
}

std::vector<torch::autograd::SavedVariable>* SavedByFunction(
    torch::autograd::Node& node) {
  if (std::string_view(typeid(node).name()) != "N5torch8autograd6PyNodeE")
    return nullptr;
  const py::gil_scoped_acquire gil;
  const auto context = py::reinterpret_steal<py::object>(
      torch::autograd::functionToPyObject(node.getptr()));
  return &reinterpret_cast<THPFunction*>(context.ptr())->saved_variables;
}

void BindVocabulary(py::module_& module) {
  using Optional = const std::optional<at::Tensor>&;
  const auto checked = [](const auto& body) {
    return Get(
        Catching([&] { return absl::StatusOr<decltype(body())>(body()); }));
  };
  py::class_<Vocabulary>(module, "Vocabulary")
      .def(py::init([=](int64_t words, int pieces) {
        return checked([&] { return Vocabulary(words, pieces); });
      }))
      .def("begin", &Vocabulary::begin)
      .def("embed",
           [=](const Vocabulary& self, const at::Tensor& tokens,
               const Tensors& weights, int64_t padding) {
             return checked(
                 [&] { return self.Embed(tokens, weights, padding); });
           })
      .def("score",
           [=](const Vocabulary& self, int piece, const at::Tensor& hidden,
               const at::Tensor& weight, Optional bias,
               const at::Tensor& labels, Optional scores) {
             return checked([&] {
               return self.Score(piece, hidden, weight,
                                 bias.value_or(at::Tensor()), labels,
                                 scores.value_or(at::Tensor()));
             });
           })
      .def("cross_entropy",
           [=](const Vocabulary& self, const at::Tensor& scores,
               const at::Tensor& labels, int64_t reduction, int64_t ignored) {
             return checked([&] {
               return self.CrossEntropy(scores, labels, reduction, ignored);
             });
           });
}

void BindLeaf(py::module_& module) {
  py::enum_<Leaf::Role>(module, "Role")
      .value("WEIGHT", Leaf::Role::kWeight)
      .value("DATA", Leaf::Role::kData)
      .value("STAND_IN", Leaf::Role::kStandIn);
  py::class_<Leaf>(module, "Leaf")
      .def_readwrite("role", &Leaf::role)
      .def_readwrite("name", &Leaf::name)
      .def_readwrite("kind", &Leaf::kind)
      .def_readwrite("shared_as", &Leaf::shared_as)
      .def_readwrite("sharding", &Leaf::sharding)
      .def_readwrite("is_of_loss", &Leaf::is_of_loss)
      .def_readwrite("averaged_by_stage", &Leaf::averaged_by_stage)
      .def_readwrite("summed_by_stage", &Leaf::summed_by_stage)
      .def_readwrite("has_own_gradient", &Leaf::has_own_gradient);
}

// `kinds` has a bit for each HookKind that `function` is to see.
HookHandle AddHook(Executor& executor, bool post, unsigned kinds,
                   py::object function) {
  Hook hook = [kinds,
               function = Share(std::move(function))](const HookEvent& event) {
    const int kind = static_cast<int>(event.kind);
    if ((kinds >> kind & 1) == 0) return absl::OkStatus();
    std::optional<Action> action;
    std::optional<std::string> collective;
    if (event.collective != nullptr) {
      collective = ToString(*event.collective);
    } else if (event.kind != HookKind::kStep) {
      action = event.action;
    }
    std::optional<int> peer;
    if (event.peer != kNone) peer = event.peer;
    InPython([&] {
      (*function)(kind, event.id, event.step, event.training,
                  py::cast(action, py::return_value_policy::copy), collective,
                  peer, ToList(event.tensors), event.finished, event.stream);
    });
    return absl::OkStatus();
  };
  return post ? executor.hooks().AddPost(std::move(hook))
              : executor.hooks().AddPre(std::move(hook));
}

HookHandle AddAbortHook(Executor& executor, py::object function) {
  return executor.hooks().AddAbort(
      [function = Share(std::move(function))](const absl::Status& reason) {
        const py::gil_scoped_acquire gil;
        // A backward that failed leaves its exception pending on this thread.
        const py::error_scope pending;
        try {
          (*function)(absl::StatusCodeToString(reason.code()),
                      Text(std::string(reason.message())));
        } catch (py::error_already_set& error) {
          error.discard_as_unraisable("an abort hook");
        }
      });
}

// Keeps the executor alive for as long as its observer.
template <typename Observer>
struct Observing {
  Observing(Handle handle, int skip_steps, int max_steps)
      : executor(std::move(handle)),
        observer(*executor, {skip_steps, max_steps}) {}

  Handle executor;
  Observer observer;
};

template <typename Observer, typename Convert>
void BindObserver(py::module_& module, const char* name, Convert convert) {
  using Self = Observing<Observer>;
  py::class_<Self>(module, name)
      .def(py::init<Handle, int, int>())
      .def("gather",
           [convert](Self& self, bool interruptible) {
             return convert(Block(interruptible, *self.executor,
                                  [&] { return self.observer.Gather(); }));
           })
      .def("write",
           [](Self& self, const std::string& path, bool interruptible) {
             Block(interruptible, *self.executor,
                   [&] { return self.observer.Write(path); });
           });
}

}  // namespace

PYBIND11_MODULE(_executor, module) {
  // Schedule, Plan and Action are bound there.
  py::module_::import("pipeloom._core");

  module.def("stop_gloo_preempting", &StopGlooPreempting);
  internal::FindPythonSavedWith(&SavedByFunction);
  BindMeasuring(module);
  BindVocabulary(module);
  BindContext(module);
  BindLeaf(module);
  BindTrials(module);
  module.attr("COUNT") = kCount;
  module.attr("MAX_BLOCKS") = NcclOptions().max_blocks;
  py::class_<Transport, std::shared_ptr<Transport>>(module, "Transport")
      .def_static("c10d", &MakeC10d)
      .def_static("nccl", &MakeNccl);
  py::class_<HookHandle>(module, "HookHandle")
      .def("remove", &HookHandle::Remove,
           py::call_guard<py::gil_scoped_release>());

  py::class_<Executor, Handle>(module, "Executor")
      .def(py::init(&Create))
      .def("run", &Run)
      .def("synchronize",
           [](Executor& self, bool interruptible) {
             Block(interruptible, self, [&] { return self.Synchronize(); });
           })
      .def("finish",
           [](Executor& self, bool interruptible) {
             Block(interruptible, self, [&] { return self.Finish(); });
           })
      .def("set_weights",
           [](Executor& self, int stage, Tensors parameters, Tensors buffers) {
             Block(/*interruptible=*/false, self, [&] {
               return self.SetWeights(stage, std::move(parameters),
                                      std::move(buffers));
             });
           })
      .def("align_weights",
           [](Executor& self, bool interruptible) {
             Block(interruptible, self, [&] { return self.AlignWeights(); });
           })
      .def_property_readonly("gradient_sum_bytes",
                             &Executor::gradient_sum_bytes)
      .def("resume", &Executor::Resume)
      .def("forget_shapes", &Executor::ForgetShapes)
      .def("measure_costs", &Executor::MeasureCosts)
      .def("measured_costs",
           [](const Executor& self) { return self.measured_costs(); })
      .def_property_readonly(
          "streams",
          [](const Executor& self) { return ToString(self.streams()); })
      .def_property_readonly(
          "fenced",
          [](const Executor& self) { return self.fence() == Fence::kAll; })
      .def("set_timeout",
           [](Executor& self, double seconds) {
             self.SetTimeout(Milliseconds(seconds));
           })
      .def("abort",
           [](Executor& self, const std::string& reason) {
             WithoutGil([&] { self.Abort(absl::CancelledError(reason)); });
           })
      .def("check", [](const Executor& self) { Get(self.status()); })
      .def("plan", [](const Executor& self) { return self.plan(); })
      .def_property_readonly("step", &Executor::step)
      .def("add_hook", &AddHook)
      .def("add_abort_hook", &AddAbortHook)
      .def("add_finite_check", [](Executor& self, bool allow_infinity,
                                  std::map<int, Tensors> parameters) {
        return AddFiniteCheck(self, {allow_infinity, std::move(parameters)});
      });

  BindObserver<Tracer>(module, "Tracer", [](const Trace& trace) {
    return Text(TraceToJson(trace));
  });
  BindObserver<Profiler>(module, "Profiler", [](Costs costs) { return costs; });
}

}  // namespace pipeloom::python
