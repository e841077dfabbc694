// Every schedule that has a name: native generators, patterns and fixed
// schedules, with the sizes that each takes.

#ifndef PIPELOOM_SCHEDULES_REGISTRY_H_
#define PIPELOOM_SCHEDULES_REGISTRY_H_

#include <deque>
#include <functional>
#include <limits>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

struct ScheduleSize {
  int ranks = 0;         // p
  int microbatches = 0;  // m
  // v. Zero asks for the generator's usual number.
  int stages_per_rank = 0;
  // g, the microbatches that go round together. Zero leaves it to the
  // generator.
  int group = 0;

  friend bool operator==(const ScheduleSize&, const ScheduleSize&) = default;
};

// Returns InvalidArgument for a count below 1, or for a size too large to be
// meant: over 4,096 ranks, 65,536 stages, or 2^23 stages times microbatches.
absl::Status CheckSize(const ScheduleSize& size);

// The values of v that a generator takes.
struct StagesPerRank {
  static constexpr int kUnlimited = std::numeric_limits<int>::max();

  static constexpr StagesPerRank Exactly(int count) {
    return {count, count, count};
  }
  static constexpr StagesPerRank Any(int usual) {
    return {1, kUnlimited, usual};
  }
  constexpr bool Allows(int count) const {
    return min <= count && count <= max;
  }

  int min = 1;
  int max = 1;
  int usual = 1;
};

struct Generator {
  // Letters, digits, '-' and '_'. Names and aliases match in any letter case.
  std::string name;
  std::vector<std::string> aliases;
  // A few words each, for `pipeloom list`: what it does, a rank's idle time,
  // and the most activations that a rank holds.
  std::string summary;
  std::string bubble;
  std::string memory;
  StagesPerRank stages_per_rank;
  bool forward_only = false;
  // Gets a size that passed CheckSize(), with a v that it takes. It states any
  // further constraint by returning an error. It may be called from any thread.
  std::function<absl::StatusOr<Schedule>(const ScheduleSize&)> generate;
  bool takes_group = false;
};

// Runs `generator` after checking `size`, and names the result, for example
// "interleaved:p=4,m=8,v=2". The result is not verified.
absl::StatusOr<Schedule> Generate(const Generator& generator,
                                  ScheduleSize size);

// A generator that takes only the size of `schedule`, and returns it.
Generator FixedGenerator(std::string name, Schedule schedule);

// What a selector chooses a training schedule for.
struct ScheduleRequest {
  // A v of zero means 1 here, since `costs` are per stage.
  ScheduleSize size;
  Costs costs;
  double max_memory = std::numeric_limits<double>::infinity();
};

// Returns a registered name, or nothing to leave the choice to the next one.
using Selector =
    std::function<std::optional<std::string>(const ScheduleRequest&)>;

// Safe to use from several threads. A generator is never removed, so pointers
// to one last as long as the registry.
class Registry {
 public:
  // Starts with the built-in schedules.
  Registry();

  // The one that LoadSchedule() and the tuner use unless told otherwise.
  static Registry& Global();

  // Returns AlreadyExists if its name or an alias is taken, and InvalidArgument
  // if it is malformed.
  absl::Status Add(Generator generator);

  // Returns NotFound, listing the names, if there is none of that name.
  absl::StatusOr<const Generator*> Find(std::string_view name) const;

  // In the order that they were added.
  std::vector<const Generator*> List() const;

  // The name "auto" stands for Select() at default costs.
  absl::StatusOr<Schedule> Generate(std::string_view name,
                                    const ScheduleSize& size) const;

  // Selectors are asked newest first.
  void AddSelector(Selector selector);

  // The schedule that a selector names. If none does, the registered training
  // schedule with the shortest simulated step among those within the memory
  // limit, or ResourceExhausted if none is.
  absl::StatusOr<Schedule> Select(ScheduleRequest request) const;

 private:
  const Generator* FindLocked(std::string_view name) const;

  mutable std::mutex mutex_;
  std::deque<Generator> generators_;
  std::vector<Selector> selectors_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_REGISTRY_H_
