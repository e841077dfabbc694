// The keys of a costs file, and costs as a user states them, there or from
// Python.

#ifndef PIPELOOM_IR_SRC_FORMATS_STATED_COSTS_H_
#define PIPELOOM_IR_SRC_FORMATS_STATED_COSTS_H_

#include <map>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "pipeloom/ir/layers.h"

namespace pipeloom::formats {

inline constexpr std::pair<const char*, double Costs::*> kCostNumbers[] = {
    {"comm", &Costs::comm},
    {"bandwidth", &Costs::bandwidth},
    {"comm_between_nodes", &Costs::comm_between_nodes},
    {"bandwidth_between_nodes", &Costs::bandwidth_between_nodes},
    {"message_overhead", &Costs::message_overhead},
    {"tied_exchange", &Costs::tied_exchange},
    {"overlap", &Costs::overlap}};

// Some keys of a costs file, with their values.
struct StatedCosts {
  std::map<std::string, PerStage> numbers;
  std::map<std::string, std::string> texts;
};

bool IsTextKey(const std::string& key);

// These fill in the defaults, and refuse what ParseCosts() and
// ParseLayerCosts() do.
absl::StatusOr<Costs> SettleCosts(const StatedCosts& stated);
absl::StatusOr<LayerCosts> SettleLayerCosts(const StatedCosts& stated);

// The reverse. It leaves out the keys of version 2 that are zero.
StatedCosts State(const Costs& costs);
StatedCosts State(const LayerCosts& layers);

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_STATED_COSTS_H_
