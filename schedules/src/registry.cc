#include "pipeloom/schedules/registry.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/status_macros.h"
#include "schedules/src/generators/generators.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr int kMostRanks = 4096;
constexpr int kMostStages = 1 << 16;
constexpr int kMostForwards = 1 << 23;
constexpr std::string_view kAuto = "auto";

bool SameName(std::string_view a, std::string_view b) {
  return absl::EqualsIgnoreCase({a.data(), a.size()}, {b.data(), b.size()});
}

bool IsName(const std::string& name) {
  return !name.empty() && std::ranges::all_of(name, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_';
  });
}

std::string DescribeStages(const StagesPerRank& range) {
  if (range.min == range.max) return absl::StrCat("v=", range.min);
  if (range.max == StagesPerRank::kUnlimited) {
    return absl::StrCat("v of at least ", range.min);
  }
  return absl::StrCat("v from ", range.min, " to ", range.max);
}

absl::StatusOr<Schedule> SelectFastest(const Registry& registry,
                                       const ScheduleRequest& request) {
  std::optional<Schedule> best;
  std::pair<double, double> best_step_and_peak;
  double least_peak = std::numeric_limits<double>::infinity();
  for (const Generator* generator : registry.List()) {
    if (generator->forward_only) continue;
    absl::StatusOr<Schedule> schedule = Generate(*generator, request.size);
    if (!schedule.ok()) continue;
    const absl::StatusOr<Timeline> timeline =
        Simulate(*schedule, request.costs);
    if (!timeline.ok()) continue;
    const double peak = std::ranges::max(timeline->peak_memory);
    least_peak = std::min(least_peak, peak);
    if (peak > request.max_memory) continue;
    if (!best || std::pair(timeline->step, peak) < best_step_and_peak) {
      best = *std::move(schedule);
      best_step_and_peak = {timeline->step, peak};
    }
  }
  if (best) return *std::move(best);
  return absl::ResourceExhaustedError(absl::StrFormat(
      "no named schedule fits in a memory of %.10g; the smallest needs %.10g",
      request.max_memory, least_peak));
}

}  // namespace

absl::Status CheckSize(const ScheduleSize& size) {
  for (const auto& [what, count] :
       {std::pair("p, the number of ranks,", size.ranks),
        std::pair("m, the number of microbatches,", size.microbatches),
        std::pair("v, the stages per rank,", size.stages_per_rank)}) {
    if (count < 1) {
      return absl::InvalidArgumentError(
          absl::StrCat(what, " must be at least 1, not ", count));
    }
  }
  const auto too_many = [](int64_t count, const char* what, int limit) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the schedule is too large: %d %s, where the limit is %d", count, what,
        limit));
  };
  if (size.ranks > kMostRanks) return too_many(size.ranks, "ranks", kMostRanks);
  const int64_t stages = int64_t{size.ranks} * size.stages_per_rank;
  if (stages > kMostStages) return too_many(stages, "stages", kMostStages);
  if (stages * size.microbatches > kMostForwards) {
    return too_many(stages * size.microbatches, "forwards (p*v*m)",
                    kMostForwards);
  }
  return absl::OkStatus();
}

absl::StatusOr<Schedule> Generate(const Generator& generator,
                                  ScheduleSize size) {
  const StagesPerRank& range = generator.stages_per_rank;
  if (size.stages_per_rank == 0) size.stages_per_rank = range.usual;
  PIPELOOM_RETURN_IF_ERROR(CheckSize(size));
  if (!range.Allows(size.stages_per_rank)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s takes %s stages per rank, not v=%d", generator.name,
                        DescribeStages(range), size.stages_per_rank));
  }
  if (size.group != 0 && !generator.takes_group) {
    return absl::InvalidArgumentError(absl::StrCat(
        generator.name, " takes no g; the interleaved schedules do"));
  }
  if (size.group < 0 || size.group > size.microbatches) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "g, the microbatches in a group, must be from 1 to m=%d, not %d",
        size.microbatches, size.group));
  }
  PIPELOOM_ASSIGN_OR_RETURN(Schedule schedule, generator.generate(size));
  schedule.name =
      absl::StrCat(generator.name, ":p=", size.ranks, ",m=", size.microbatches);
  if (range.min != range.max) {
    absl::StrAppend(&schedule.name, ",v=", size.stages_per_rank);
  }
  if (size.group != 0) absl::StrAppend(&schedule.name, ",g=", size.group);
  return schedule;
}

Generator FixedGenerator(std::string name, Schedule schedule) {
  const int ranks = std::max(1, schedule.num_ranks());
  const int stages = std::max(1, (schedule.num_stages() + ranks - 1) / ranks);
  const ScheduleSize fixed = {ranks, schedule.num_microbatches, stages};
  const std::string only =
      absl::StrCat("p=", fixed.ranks, ",m=", fixed.microbatches);
  Generator generator = {.name = name,
                         .summary = absl::StrCat("fixed, for ", only),
                         .stages_per_rank = StagesPerRank::Exactly(stages),
                         .forward_only = !HasBackward(schedule)};
  generator.generate =
      [fixed, only, name = std::move(name), schedule = std::move(schedule)](
          const ScheduleSize& size) -> absl::StatusOr<Schedule> {
    if (size == fixed) return schedule;
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is a fixed schedule, and takes only ", only));
  };
  return generator;
}

Registry::Registry()
    : generators_{
          generators::GPipe(),         generators::OneForwardOneBackward(),
          generators::Interleaved(),   generators::LoopedBfs(),
          generators::ZbH1(),          generators::ZbH2(),
          generators::InterleavedZb(), generators::ZbV(),
          generators::VHalf(),         generators::VMin(),
          generators::DualPipeV(),     generators::Inference()} {}

Registry& Registry::Global() {
  // Never destroyed: a generator may belong to a plug-in that is gone by exit.
  static auto* const registry = new Registry;
  return *registry;
}

absl::Status Registry::Add(Generator generator) {
  const StagesPerRank& range = generator.stages_per_rank;
  if (!generator.generate || range.min < 1 || !range.Allows(range.usual)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the generator \"", generator.name,
        "\" needs a function, and stages per rank with 1 <= min <= usual <= "
        "max"));
  }
  std::vector<std::string> names = generator.aliases;
  names.push_back(generator.name);
  const std::scoped_lock lock(mutex_);
  for (const std::string& name : names) {
    if (!IsName(name)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "\"", name,
          "\" cannot name a schedule; use letters, digits, '-' and '_'"));
    }
    if (SameName(name, kAuto) || FindLocked(name) != nullptr) {
      return absl::AlreadyExistsError(
          absl::StrCat("the schedule name \"", name, "\" is taken"));
    }
  }
  generators_.push_back(std::move(generator));
  return absl::OkStatus();
}

const Generator* Registry::FindLocked(std::string_view name) const {
  const auto matches = [&](const std::string& known) {
    return SameName(known, name);
  };
  for (const Generator& generator : generators_) {
    if (matches(generator.name) ||
        std::ranges::any_of(generator.aliases, matches)) {
      return &generator;
    }
  }
  return nullptr;
}

absl::StatusOr<const Generator*> Registry::Find(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  if (const Generator* generator = FindLocked(name)) return generator;
  return absl::NotFoundError(absl::StrCat(
      "unknown schedule ", Quoted(name), "; the names are ",
      absl::StrJoin(generators_, ", ",
                    [](std::string* out, const Generator& generator) {
                      out->append(generator.name);
                    })));
}

std::vector<const Generator*> Registry::List() const {
  const std::scoped_lock lock(mutex_);
  std::vector<const Generator*> list;
  list.reserve(generators_.size());
  for (const Generator& generator : generators_) list.push_back(&generator);
  return list;
}

absl::StatusOr<Schedule> Registry::Generate(std::string_view name,
                                            const ScheduleSize& size) const {
  if (SameName(name, kAuto)) return Select({.size = size});
  PIPELOOM_ASSIGN_OR_RETURN(const Generator* generator, Find(name));
  return pipeloom::Generate(*generator, size);
}

void Registry::AddSelector(Selector selector) {
  if (!selector) return;
  const std::scoped_lock lock(mutex_);
  selectors_.insert(selectors_.begin(), std::move(selector));
}

absl::StatusOr<Schedule> Registry::Select(ScheduleRequest request) const {
  ScheduleSize& size = request.size;
  if (size.stages_per_rank == 0) size.stages_per_rank = 1;
  PIPELOOM_RETURN_IF_ERROR(CheckSize(size));
  PIPELOOM_RETURN_IF_ERROR(
      CheckCosts(request.costs, size.ranks * size.stages_per_rank));
  std::vector<Selector> selectors;
  {
    // Copied, so that a selector may use the registry.
    const std::scoped_lock lock(mutex_);
    selectors = selectors_;
  }
  for (const Selector& selector : selectors) {
    if (const std::optional<std::string> name = selector(request)) {
      PIPELOOM_ASSIGN_OR_RETURN(const Generator* generator, Find(*name));
      return pipeloom::Generate(*generator, size);
    }
  }
  return SelectFastest(*this, request);
}

}  // namespace pipeloom
