#include "pipeloom/pipeline/choose.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeline/src/measure.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/schedules/tune.h"
#include "support/strings.h"

namespace pipeloom {
namespace {

template <typename... Args>
absl::Status Misfit(const absl::FormatSpec<Args...>& format,
                    const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// What the options ask for, once they have been checked.
struct Request {
  int microbatches = 0;
  double limit = std::numeric_limits<double>::infinity();
  std::optional<Schedule> schedule;
  std::optional<LayerSplit> split;
};

absl::Status CheckSplit(const LayerSplit& split, int layers, int ranks,
                        const std::optional<Schedule>& schedule) {
  int next = 0;
  for (const LayerRange& range : split.stages) {
    if (range.begin != next || range.end < next) {
      return Misfit(
          "a stage of the split has layers %d up to %d, and should "
          "begin at %d",
          range.begin, range.end, next);
    }
    next = range.end;
  }
  if (next != layers)
    return Misfit("the split covers %d layers, and the model has %d", next,
                  layers);
  if (schedule) return CostsOf({*schedule, split}).status();
  if (split.num_stages() % ranks == 0) return absl::OkStatus();
  return Misfit("the split's %d stages do not share out over %d ranks",
                split.num_stages(), ranks);
}

absl::Status CheckNames(const std::vector<std::string>& chosen,
                        const std::vector<std::string>& names) {
  const auto [theirs, ours] = std::ranges::mismatch(chosen, names);
  if (theirs == chosen.end() || ours == names.end()) return absl::OkStatus();
  return Misfit("the choice is for another model: it has \"%s\" for \"%s\"",
                *theirs, *ours);
}

absl::StatusOr<Request> ReadRequest(const LayerChain& model,
                                    const ChoiceOptions& options, int ranks) {
  Request request = {.schedule = options.schedule, .split = options.split};
  PIPELOOM_ASSIGN_OR_RETURN(request.microbatches, MicrobatchesOf(options));
  if (!(options.seconds > 0 && std::isfinite(options.seconds)))
    return Misfit("seconds must be positive, and is %g", options.seconds);
  if (!options.memory.empty()) {
    PIPELOOM_ASSIGN_OR_RETURN(const MemoryLimit limit,
                              ParseMemoryLimit(options.memory));
    if (!limit.has_unit)
      return Misfit("memory needs a unit, as in \"70GB\", and is \"%s\"",
                    options.memory);
    request.limit = limit.value;
  }
  if (options.offload && options.profile.device.is_cpu())
    return Misfit(
        "offload needs an accelerator: on the CPU it would free nothing");
  if (options.choice) {
    if (options.schedule || options.split)
      return Misfit("a choice has its own schedule and split; give no other");
    PIPELOOM_RETURN_IF_ERROR(CheckNames(options.choice->names, model.names));
    request.schedule = options.choice->schedule;
    request.split = options.choice->split;
  }
  if (request.schedule) {
    PIPELOOM_RETURN_IF_ERROR(Verify(WithoutMessages(*request.schedule)));
    if (request.schedule->num_ranks() != ranks)
      return Misfit("the schedule is for %d ranks, and the pipeline has %d",
                    request.schedule->num_ranks(), ranks);
  }
  const int layers = static_cast<int>(model.names.size());
  if (request.split) {
    PIPELOOM_RETURN_IF_ERROR(
        CheckSplit(*request.split, layers, ranks, request.schedule));
  } else if (const int stages =
                 request.schedule ? request.schedule->num_stages() : ranks;
             layers < stages) {
    return Misfit(
        "the model comes apart into %s (%s), too few for %d stages; use fewer, "
        "or cut it by hand and give the stages to an Executor",
        Count(layers, "layer", "layers"), absl::StrJoin(model.names, ", "),
        stages);
  }
  return request;
}

// The executors compare their schedules, and know nothing of layers.
absl::Status CompareRequests(const absl::StatusOr<Request>& request,
                             const LayerChain& model,
                             const ChoiceOptions& options, Company& company) {
  if (!request.ok()) return company.Agree(request.status());
  const std::string own = absl::StrFormat(
      "%d layers from %s to %s, %d microbatches, %s%s, %s and %s",
      model.names.size(), model.names.front(), model.names.back(),
      request->microbatches,
      options.memory.empty() ? "no limit" : "a limit of " + options.memory,
      options.offload ? " with offloading" : "",
      options.choice      ? "a choice"
      : request->schedule ? "a schedule"
                          : "no schedule",
      !request->split ? "no split"
                      : "stages that end at " +
                            absl::StrJoin(request->split->stages, " ",
                                          [](std::string* out, auto range) {
                                            absl::StrAppend(out, range.end);
                                          }));
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                            company.Gather(own));
  for (const std::string& each : all) {
    if (each != all[0])
      return absl::FailedPreconditionError(absl::StrCat(
          "the ranks differ: one has ", all[0], ", and another has ", each));
  }
  return absl::OkStatus();
}

std::string WhyTuned(const TuneResult& result, const char* split) {
  const auto rival =
      std::ranges::find_if(result.named, &TuneResult::Named::fits);
  if (rival == result.named.end() || result.value <= 0)
    return absl::StrCat("No named schedule fits on ", split, ".");
  return absl::StrFormat(
      "That is %.2f times as fast as %s%s, the best named schedule that fits "
      "on %s.",
      rival->value / result.value, rival->name,
      rival->recomputes ? " with recomputation" : "", split);
}

absl::Status CheckFits(const Choice& choice, double limit) {
  PIPELOOM_ASSIGN_OR_RETURN(const Costs costs, CostsOf(choice));
  PIPELOOM_ASSIGN_OR_RETURN(const Timeline figures,
                            Simulate(choice.schedule, costs));
  if (figures.most_memory() <= limit) return absl::OkStatus();
  const auto rank = std::ranges::max_element(figures.peak_memory) -
                    figures.peak_memory.begin();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s does not fit in a memory of %s; the least that would do is %.0f B. "
      "Rank %d then holds, largest first: %s. Leave the schedule and the split "
      "to the search",
      choice.schedule.name, MemoryText(limit, true),
      std::ceil(figures.most_memory()), rank,
      Describe(figures.parts[rank], true)));
}

absl::StatusOr<Choice> Search(const Request& request, const LayerCosts& layers,
                              int ranks, const ChoiceOptions& given) {
  TuneOptions options = {.max_memory = request.limit,
                         .seconds = given.seconds,
                         .offload = given.offload};
  if (given.max_host_memory)
    options.max_host_memory = static_cast<double>(*given.max_host_memory);
  if (request.schedule) {
    Choice choice = {.schedule = *request.schedule, .layers = layers};
    if (request.split) {
      choice.split = *request.split;
      choice.reason = "The schedule and the split were given.";
    } else {
      PIPELOOM_ASSIGN_OR_RETURN(choice.split,
                                TuneSplit(choice.schedule, layers, options));
      choice.reason =
          "The schedule was given, and this is the fastest split found for it.";
    }
    PIPELOOM_RETURN_IF_ERROR(CheckLayerSplit(choice.split));
    PIPELOOM_RETURN_IF_ERROR(CheckFits(choice, request.limit));
    return choice;
  }
  if (!request.split) {
    PIPELOOM_ASSIGN_OR_RETURN(
        const TuneResult result,
        TuneLayers({ranks, request.microbatches}, layers, options));
    return Choice{result.schedule,
                  result.split,
                  layers,
                  {},
                  WhyTuned(result, "an even split")};
  }
  const LayerSplit& split = *request.split;
  PIPELOOM_RETURN_IF_ERROR(CheckLayerSplit(split));
  PIPELOOM_ASSIGN_OR_RETURN(
      const TuneResult result,
      Tune({ranks, request.microbatches, split.num_stages() / ranks},
           StageCosts(layers, split), options));
  return Choice{
      result.schedule, split, layers, {}, WhyTuned(result, "the given split")};
}

}  // namespace

absl::StatusOr<int> MicrobatchesOf(const ChoiceOptions& options) {
  const Schedule* schedule = options.choice     ? &options.choice->schedule
                             : options.schedule ? &*options.schedule
                                                : nullptr;
  if (schedule == nullptr) {
    if (options.microbatches > 0) return options.microbatches;
    return Misfit("give a positive number of microbatches, or a schedule");
  }
  if (options.microbatches != 0 &&
      options.microbatches != schedule->num_microbatches) {
    return Misfit("microbatches is %d, and the schedule has %d",
                  options.microbatches, schedule->num_microbatches);
  }
  return schedule->num_microbatches;
}

absl::StatusOr<Choice> Choose(const LayerChain& model,
                              const ChoiceOptions& options, Company& company) {
  const auto say = [&](const std::string& text) {
    if (company.leads() && options.on_progress) options.on_progress(text);
  };
  const absl::StatusOr<Request> request =
      model.names.empty() ? Misfit("the model has no layers")
                          : ReadRequest(model, options, company.num_ranks());
  PIPELOOM_RETURN_IF_ERROR(CompareRequests(request, model, options, company));
  if (options.choice && options.memory.empty()) return *options.choice;

  say(absl::StrCat("Measuring ",
                   Count(std::ssize(model.names), "layer", "layers"), " on ",
                   options.profile.device.str(), "."));
  PIPELOOM_ASSIGN_OR_RETURN(
      LayerCosts layers,
      internal::MeasureModel(model, options.profile, company));
  if (options.offload || (request->schedule && HasCopies(*request->schedule))) {
    PIPELOOM_RETURN_IF_ERROR(
        internal::MeasureHostLink(options.profile.device, company, layers));
  }
  const auto search = [&]() -> absl::StatusOr<std::string> {
    if (!company.leads()) return "";
    if (!request->schedule || !request->split)
      say(absl::StrFormat("Searching for at most %g s.", options.seconds));
    PIPELOOM_ASSIGN_OR_RETURN(
        Choice choice, Search(*request, layers, company.num_ranks(), options));
    choice.names = model.names;
    return SerializeChoice(choice);
  };
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                            company.Gather(search()));
  PIPELOOM_ASSIGN_OR_RETURN(Choice choice, ParseChoice(all[0]));
  say(Describe(choice));
  return choice;
}

}  // namespace pipeloom
