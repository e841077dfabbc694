// What a rank holds. The simulator, the budgets, the tuner and the pictures all
// count with this.

#ifndef PIPELOOM_IR_MEMORY_H_
#define PIPELOOM_IR_MEMORY_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// A rank's memory at one moment.
struct MemoryParts {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  // The most that its messages may take.
  double buffers = 0;
  // Saved by forwards whose I has not run, and by those that wait for their W.
  double activations = 0;
  double for_weight = 0;
  // What the running pass, or the optimiser, takes for itself.
  double transient = 0;

  // The level at which a step starts.
  double resident() const { return weights + gradients + optimizer + buffers; }
  double total() const {
    return resident() + activations + for_weight + transient;
  }
};

struct MemoryPart {
  // In JSON, and in a sentence.
  const char* key;
  const char* name;
  double MemoryParts::* member;
};

inline constexpr MemoryPart kMemoryParts[] = {
    {"weights", "weights", &MemoryParts::weights},
    {"gradients", "gradients", &MemoryParts::gradients},
    {"optimizer", "optimiser state", &MemoryParts::optimizer},
    {"activations", "activations", &MemoryParts::activations},
    {"for_weight", "kept for W", &MemoryParts::for_weight},
    {"transient", "transient", &MemoryParts::transient},
    {"buffers", "buffers", &MemoryParts::buffers}};

// Every rank may hold this many messages, and one more for each that its order
// keeps waiting beyond two. See BufferCaps() in simulator.h.
inline constexpr int kLeastBuffers = 5;

// Each rank's memory while its optimiser runs, when it holds no activations.
// `buffers` has each rank's number of messages. A schedule that does not train
// has weights and buffers only.
std::vector<MemoryParts> MemoryAtRest(const Costs& costs,
                                      const std::vector<int>& placement,
                                      const StageGraph& graph,
                                      const std::vector<int>& buffers,
                                      bool trains = true);

// Applies the compute `action` to a rank's memory `level`, and returns the
// highest level on the way.
double ApplyMemory(const Action& action, const Costs& costs, double& level);

// "71.35 GB" with units, and otherwise the number.
std::string MemoryText(double memory, bool has_units);
// Those that are not zero, largest first: "optimiser state 52.1 GB, ...".
std::string Describe(const MemoryParts& parts, bool has_units);

struct MemoryLimit {
  double value = 0;
  // If so, `value` is in bytes.
  bool has_unit = false;
};

// A number, which may be followed by MB, GB, TB, MiB, GiB, TiB or B.
absl::StatusOr<MemoryLimit> ParseMemoryLimit(std::string_view text);
// Refuses a unit against costs without units, and the reverse.
absl::Status CheckUnits(const MemoryLimit& limit, const Costs& costs);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_MEMORY_H_
