// pipeloom._core: everything that needs no libtorch. The package's Python files
// give it its public shape.

#include <pybind11/operators.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "common.h"
#include "costs.h"
#include "ir/src/formats/action_text.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/ir/report.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/validate.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/lowering/repair.h"
#include "pipeloom/lowering/rewrites.h"
#include "pipeloom/lowering/validate_plan.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/registry.h"
#include "pipeloom/schedules/tune.h"
#include "pipeloom/viz/diff.h"
#include "pipeloom/viz/diff_plans.h"
#include "pipeloom/viz/explain.h"
#include "pipeloom/viz/print.h"
#include "pipeloom/viz/print_plan.h"
#include "support/strings.h"

namespace pipeloom::python {
namespace {

using String = const std::string&;
using Pair = std::pair<int, int>;
// Ranks, microbatches and stages per rank.
using Size = std::tuple<int, int, int>;

// For calls that may take long, or that call a generator written in Python.
template <typename Body>
auto Run(const Body& body) {
  return Get(WithoutGil(body));
}

template <typename To>
To Convert(const Size& size) {
  return {std::get<0>(size), std::get<1>(size), std::get<2>(size)};
}

// A list such as "0,4-7", or its ranges.
using Selected = std::variant<std::vector<Pair>, std::string>;
Selection Select(const Selected& selected) {
  const auto* text = std::get_if<std::string>(&selected);
  return text != nullptr ? Get(ParseSelection(*text))
                         : Selection{std::get<0>(selected)};
}

template <typename T>
std::optional<T> If(bool known, T value) {
  return known ? std::optional(value) : std::nullopt;
}
std::optional<int> Index(int value) { return If(value != kNone, value); }

void BindAction(py::module_& module) {
  const auto text = [](const Action& action) { return ToString(action); };
  const auto parse = [](String text) { return Get(ParseAction(text)); };
  py::class_<Action>(module, "Action")
      .def(py::init(parse))
      .def_property_readonly("kind",
                             [](const Action& a) { return ToString(a.kind); })
      .def_readonly("stage", &Action::stage)
      .def_property_readonly(
          "microbatch", [](const Action& a) { return Index(a.microbatch); })
      .def_property_readonly(
          "other_stage", [](const Action& a) { return Index(a.other_stage); })
      .def_property_readonly("is_compute",
                             [](const Action& a) { return IsCompute(a.kind); })
      .def_property_readonly("is_message",
                             [](const Action& a) { return IsMessage(a.kind); })
      .def_property_readonly(
          "parts",
          [](const Action& a) {
            std::vector<Action> parts;
            ForEachPart(a, [&](const Action& part) { parts.push_back(part); });
            return parts;
          })
      .def("__hash__",
           [](const Action& a) {
             return (int64_t{a.stage} << 32) + (int64_t{a.microbatch} << 4) +
                    static_cast<int>(a.kind);
           })
      .def(py::self == py::self)  // NOLINT(misc-redundant-expression)
      .def("__str__", text)
      .def("__repr__",
           [](const Action& a) { return "Action('" + ToString(a) + "')"; })
      .def(py::pickle(text, parse));
}

void BindSchedule(py::module_& module) {
  py::class_<Schedule>(module, "Schedule")
      .def(py::init([](String name, int num_microbatches,
                       std::vector<int> placement,
                       const std::vector<Pair>& skips,
                       std::vector<std::vector<Action>> rows) {
        Schedule schedule = {
            name, num_microbatches, std::move(placement), {}, std::move(rows)};
        for (const auto& [source, destination] : skips)
          schedule.skips.push_back({source, destination});
        return schedule;
      }))
      .def_property_readonly("name",
                             [](const Schedule& s) { return Text(s.name); })
      .def_readonly("num_microbatches", &Schedule::num_microbatches)
      .def_readonly("placement", &Schedule::placement)
      .def_property_readonly("num_ranks", &Schedule::num_ranks)
      .def_property_readonly("has_messages", &HasMessages)
      .def_property_readonly("has_backward", &HasBackward)
      .def("rows", [](const Schedule& s) { return s.rows; })
      .def("skips",
           [](const Schedule& s) {
             std::vector<Pair> skips;
             skips.reserve(s.skips.size());
             for (const Skip& skip : s.skips)
               skips.emplace_back(skip.source, skip.destination);
             return skips;
           })
      .def(py::self == py::self)  // NOLINT(misc-redundant-expression)
      .def("without_messages", &WithoutMessages)
      .def("with_messages",
           [](const Schedule& s, const Costs& costs) {
             return Run([&] { return PlaceMessages(s, costs); });
           })
      .def(
          "with_sharding",
          [](const Schedule& s, bool reduce_grad, int max_unsharded,
             std::vector<int> lookahead) {
            Run([&] { return Verify(WithoutMessages(s)); });
            return InsertSharding(
                s, {reduce_grad, true, max_unsharded, std::move(lookahead)});
          },
          py::arg("reduce_grad") = true,
          py::arg("max_unsharded") = ShardingOptions().max_unsharded,
          py::arg("lookahead") = std::vector<int>())
      .def("for_pytorch",
           [](const Schedule& s, const Costs& costs) {
             return Run([&] { return ForPyTorch(s, costs); });
           })
      .def("forward_only", &ForwardOnly)
      .def("repair",
           [](const Schedule& s, const Costs& costs, String queues) {
             const Queues model = Get(ParseQueues(queues));
             Repaired repaired = Run([&] { return Repair(s, costs, model); });
             py::list moves;
             for (const Move& move : repaired.moves)
               moves.append(ToString(move));
             return py::make_tuple(std::move(repaired.schedule), moves);
           })
      .def("explain",
           [](const Schedule& s, const Costs& costs, const Selected& ranks) {
             const ExplainOptions options = {costs, Select(ranks)};
             std::vector<Explanation> one;
             one.push_back(Run([&] { return Explain(s, options); }));
             return py::make_tuple(Text(ExplanationAsText(one[0])),
                                   Text(ExplanationsAsJson(one)));
           })
      .def("simulate",
           [](const Schedule& s, const Costs& costs) {
             const Timeline timeline = Run([&] { return Simulate(s, costs); });
             py::list rows;
             for (const std::vector<Interval>& intervals : timeline.rows) {
               py::list row;
               for (const Interval& interval : intervals)
                 row.append(py::make_tuple(interval.start, interval.end));
               rows.append(row);
             }
             py::list parts;
             for (const MemoryParts& rank : timeline.parts) {
               py::dict named;
               for (const MemoryPart& part : kMemoryParts)
                 named[part.key] = rank.*part.member;
               parts.append(named);
             }
             return py::make_tuple(timeline.step, timeline.span,
                                   timeline.bubble, timeline.peak_memory, rows,
                                   parts, timeline.host_memory);
           })
      .def("lower",
           [](const Schedule& s, const Costs& costs, String streams) {
             const StreamMode mode = Get(ParseStreamMode(streams));
             return Run(
                 [&] { return Lower(s, {.costs = costs, .streams = mode}); });
           })
      .def("print", [](const Schedule& s, String format, bool comms,
                       const Costs& costs, String queues, const Selected& ranks,
                       const Selected& microbatches, int width, bool color,
                       const std::optional<std::string>& measured,
                       bool costs_are_given,
                       std::optional<std::pair<double, double>> time) {
        PrintOptions options = {.format = Get(ParseOutputFormat(format)),
                                .comms = comms,
                                .costs = costs,
                                .queues = Get(ParseQueues(queues)),
                                .ranks = Select(ranks),
                                .microbatches = Select(microbatches),
                                .text = {width, color},
                                .costs_are_given = costs_are_given};
        if (time) {
          options.time = Get(ParseInterval(
              ExactNumber(time->first) + "-" +
              (std::isinf(time->second) ? "" : ExactNumber(time->second))));
        }
        if (measured) options.measured = Get(ParseTrace(*measured));
        return py::bytes(Run([&] { return PrintSchedule(s, options); }));
      });

  py::class_<Plan>(module, "Plan")
      .def_property_readonly("digest", &Digest)
      .def("print", [](const Plan& plan, String format, const Selected& ranks,
                       bool color) {
        return py::bytes(Get(PrintPlan(
            plan, {Get(ParseOutputFormat(format)), Select(ranks), color})));
      });

  py::class_<ScheduleDiff>(module, "Diff")
      .def(py::init([](const Schedule& before, const Schedule& after,
                       bool comms, const Costs& costs, bool no_comms) {
        return Run([&] {
          return DiffSchedules(before, after, {comms, costs, no_comms});
        });
      }))
      .def_readonly("equal", &ScheduleDiff::equal)
      .def("print", [](const ScheduleDiff& diff, String format, bool color,
                       int max_changes) {
        return Text(Get(PrintDiff(
            diff, {Get(ParseOutputFormat(format)), color, max_changes})));
      });

  py::class_<PlanDiff>(module, "PlanDiff")
      .def(py::init([](const Plan& before, const Plan& after, bool no_comms) {
        return Run(
            [&] { return DiffPlans(before, after, {.no_comms = no_comms}); });
      }))
      .def_readonly("equal", &PlanDiff::equal)
      .def("print", [](const PlanDiff& diff, String format, bool color,
                       int max_changes) {
        return Text(Get(PrintDiff(
            diff, {Get(ParseOutputFormat(format)), color, max_changes})));
      });
}

template <typename Read>
Schedule ReadAndWarn(const Read& read) {
  std::vector<std::string> warnings;
  Schedule schedule = Run([&] { return read(&warnings); });
  for (String warning : warnings) {
    py::module_::import("warnings").attr("warn")(warning);
  }
  return schedule;
}

void BindFiles(py::module_& module) {
  module.def("is_schedule_file", &IsScheduleFile);
  module.def("load_schedule", [](String source) {
    return ReadAndWarn(
        [&](auto* warnings) { return LoadSchedule(source, warnings); });
  });
  module.def("read_schedule", [](String path) {
    return ReadAndWarn(
        [&](auto* warnings) { return ReadSchedule(path, warnings); });
  });
  module.def("parse_schedule",
             [](String bytes) { return Get(ParseSchedule(bytes)); });
  module.def("parse_plan", [](String bytes) { return Get(ParsePlan(bytes)); });
  module.def("format_of",
             [](String path, const std::vector<std::string>& formats) {
               return Get(FormatOfEnding(path, formats, "format="));
             });
  // `source` is the file that the schedule in `bytes` came from.
  module.def("write_schedule",
             [](String path, std::string bytes, String source) {
               if (Replaces(path, source))
                 bytes = Get(RewriteSchedule(Get(ReadFile(path)), bytes));
               Unwrap(WriteFile(path, bytes), "_write_error");
             });
  module.def("check_output", [](String path, String input) {
    Get(CheckOutputs({path}, {input}));
  });
  module.def("write_file", [](String path, String bytes) {
    Unwrap(WriteFile(path, bytes), "_write_error");
  });
}

void BindValidation(py::module_& module) {
  py::class_<ValidateOptions>(module, "ValidateOptions")
      .def(py::init([](String queues, bool pytorch, const Size& expect,
                       const Costs& costs, std::optional<double> max_memory,
                       std::optional<double> max_bubble, int max_diagnostics,
                       const Schedule* baseline, double max_slowdown,
                       double max_memory_growth, const LayeredModel* model) {
        ValidateOptions options = {
            Get(ParseQueues(queues)),
            pytorch ? Runtime::kPyTorch : Runtime::kPipeloom,
            Convert<ExpectedSize>(expect),
            costs,
            max_memory,
            max_bubble,
            max_diagnostics,
            std::nullopt,
            max_slowdown,
            max_memory_growth};
        if (model != nullptr) options.model = *model;
        if (baseline != nullptr) {
          options.baseline = {
              baseline->name.empty() ? "the baseline" : baseline->name,
              *baseline};
        }
        Get(CheckOptions(options));
        return options;
      }));
  py::class_<Validation>(module, "Validation")
      .def_property_readonly("valid", &Validation::valid)
      .def("refuse",
           [](Validation& result, String message, String remedy) {
             if (result.valid()) result.verdict = Verdict::kInvalid;
             result.findings.insert(result.findings.begin(),
                                    {{.code = DiagnosticCode::kRuntime,
                                      .message = message,
                                      .remedy = remedy}});
           })
      .def("diagnostics",
           [](const Validation& result) {
             py::list list;
             for (const LocatedDiagnostic& finding : result.findings) {
               const Diagnostic& found = finding.diagnostic;
               const Location& at = finding.location;
               list.append(py::make_tuple(
                   ToString(found.code), ToString(found.severity),
                   Text(found.message), Text(found.remedy), Index(at.ref.rank),
                   Index(at.ref.index), If(!at.action.empty(), at.action),
                   If(at.line > 0, at.line), If(at.line > 0, at.column)));
             }
             return list;
           })
      .def("print", [](const Validation& result, int format, bool color) {
        return Text(FormatReport({&result, 1},
                                 {static_cast<ReportFormat>(format), color}));
      });
  module.def("validate", &Validate, py::call_guard<py::gil_scoped_release>());
  module.def("validate_plan", &ValidatePlan,
             py::call_guard<py::gil_scoped_release>());
  module.def("validate_file", &ValidateFile,
             py::call_guard<py::gil_scoped_release>());
}

void BindRegistry(py::module_& module) {
  module.def("generate", [](String name, const Size& size, int group) {
    auto wanted = Convert<ScheduleSize>(size);
    wanted.group = group;
    return Run([&] { return Registry::Global().Generate(name, wanted); });
  });
  module.def("list_generators", [] {
    py::list list;
    for (const Generator* g : Registry::Global().List()) {
      list.append(py::make_tuple(g->name, g->aliases, g->summary, g->bubble,
                                 g->memory, g->forward_only));
    }
    return list;
  });
  // `function` returns a Schedule, or says why it cannot.
  module.def("add_generator", [](String name, std::vector<std::string> aliases,
                                 String summary, const Size& stages_per_rank,
                                 bool forward_only, py::object function) {
    const auto generate =
        [function = Share(std::move(function))](
            const ScheduleSize& size) -> absl::StatusOr<Schedule> {
      const py::gil_scoped_acquire gil;
      try {
        const py::object result =
            (*function)(size.ranks, size.microbatches, size.stages_per_rank);
        if (py::isinstance<Schedule>(result)) return result.cast<Schedule>();
        return absl::InvalidArgumentError(result.cast<std::string>());
      } catch (const std::exception& error) {
        return absl::UnknownError(error.what());
      }
    };
    Get(Registry::Global().Add(
        {.name = name,
         .aliases = std::move(aliases),
         .summary = summary,
         .stages_per_rank = Convert<StagesPerRank>(stages_per_rank),
         .forward_only = forward_only,
         .generate = generate}));
  });
}

py::tuple TuneFromPython(const Size& size, const py::object& costs, bool span,
                         double max_memory, std::optional<double> seconds,
                         std::optional<int64_t> iterations, uint64_t seed,
                         int threads, const py::object& on_progress,
                         const Schedule* start, bool offload,
                         double max_host_memory) {
  std::atomic<bool> interrupt = false;
  std::optional<py::error_already_set> failure;
  const auto report = [&](const TuneProgress& progress) {
    if (interrupt) return;
    const py::gil_scoped_acquire gil;
    try {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      if (!on_progress.is_none())
        on_progress(progress.seconds, progress.iterations, progress.best);
    } catch (py::error_already_set& error) {
      failure = std::move(error);
      interrupt = true;
    }
  };
  const TuneOptions options = {
      .objective = span ? Objective::kSpan : Objective::kStep,
      .max_memory = max_memory,
      .seconds = seconds,
      .iterations = iterations,
      .seed = seed,
      .threads = threads,
      .interrupt = &interrupt,
      .on_progress = report,
      .offload = offload,
      .max_host_memory = max_host_memory};
  const bool by_layer = py::isinstance<LayerCosts>(costs);
  const auto layers = by_layer ? costs.cast<LayerCosts>()
                               : LayerCosts{.costs = costs.cast<Costs>()};
  absl::StatusOr<TuneResult> outcome = WithoutGil([&] {
    if (start != nullptr) return TuneFrom(*start, layers.costs, options);
    const auto wanted = Convert<ScheduleSize>(size);
    return by_layer ? TuneLayers(wanted, layers, options)
                    : Tune(wanted, layers.costs, options);
  });
  if (failure) throw *std::move(failure);
  TuneResult result = Get(std::move(outcome));
  py::list split;
  for (const LayerRange& range : result.split.stages)
    split.append(py::make_tuple(range.begin, range.end, range.recompute));
  py::list named;
  for (const TuneResult::Named& n : result.named)
    named.append(
        py::make_tuple(n.name + (n.recomputes ? " with recomputation" : ""),
                       n.value, n.peak_memory, n.fits));
  return py::make_tuple(std::move(result.schedule), result.value,
                        result.peak_memory, result.lower_bound, result.costs,
                        split, named, result.iterations, result.layout);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.attr("VERSION") = PIPELOOM_VERSION;
#ifdef PIPELOOM_TORCH_VERSION
  module.attr("TORCH_VERSION") = PIPELOOM_TORCH_VERSION;
#else
  module.attr("TORCH_VERSION") = py::none();
#endif
  BindCosts(module);
  BindAction(module);
  BindSchedule(module);
  BindFiles(module);
  BindValidation(module);
  BindRegistry(module);
  module.def("tune", &TuneFromPython);
}

}  // namespace pipeloom::python
