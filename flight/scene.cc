#include "flight/scene.h"

#include <algorithm>
#include <utility>

namespace pipeloom::flight {

std::vector<int> Scene::Unseen() const {
  std::vector<int> unseen;
  for (const auto& [rank, view] : ranks) {
    if (view.position.what == Position::What::kUnknown) unseen.push_back(rank);
  }
  return unseen;
}

Finding Scene::Blame(FindingKind kind, std::vector<int> culprits,
                     std::string explanation) const {
  Finding finding = {.kind = kind, .explanation = std::move(explanation)};
  const FlightEntry* entry = position(culprits[0]).entry;
  if (entry != nullptr && entry->kind >= FlightKind::kCompute &&
      !entry->collective) {
    finding.action = entry->action;
    finding.step = entry->step;
  }
  std::ranges::sort(culprits);
  finding.culprits = std::move(culprits);
  return finding;
}

}  // namespace pipeloom::flight
