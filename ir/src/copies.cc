#include "pipeloom/ir/copies.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "pipeloom/ir/memory.h"

namespace pipeloom {

std::vector<CopyPoint> CopyPoints(const std::vector<Action>& row,
                                  const std::vector<Interval>& times) {
  std::vector<CopyPoint> points;
  const int size = static_cast<int>(row.size());
  // Copies run in the row's order, so neither search ever goes back.
  int during = 0, after = 0;
  for (int copy = 0; copy < size; ++copy) {
    if (!IsCopy(row[copy].kind)) continue;
    const auto add = [&](int& at, bool releases, auto is_it) {
      at = std::max(at, copy);
      while (at < size && !(IsCompute(row[at].kind) && is_it(times[at]))) ++at;
      if (at < size) points.push_back({at, copy, releases});
    };
    const Interval own = times[copy];
    add(during, false, [&](const Interval& time) {
      return time.start >= own.start || time.end > own.start;
    });
    if (row[copy].kind == ActionKind::kReload) continue;
    add(after, true,
        [&](const Interval& time) { return time.start >= own.end; });
  }
  // A copy waits for those before it anyway, so they are released first.
  std::ranges::sort(points, {}, [](const CopyPoint& point) {
    return std::tuple(point.compute, point.copy, point.releases);
  });
  return points;
}

double HostMemory(const std::vector<Action>& row, const Costs& costs) {
  double held = 0, most = 0;
  for (const Action& action : row) {
    if (!IsCopy(action.kind)) continue;
    const double size = costs.memory_forward[action.stage];
    held += action.kind == ActionKind::kOffload ? size : -size;
    most = std::max(most, held);
  }
  return most;
}

double MemoryWalk::Reach(int index) {
  double top = level;
  for (; next_ < points_.size() && points_[next_].compute <= index; ++next_) {
    const Action& copy = row_[points_[next_].copy];
    if (points_[next_].releases) level -= costs_.memory_forward[copy.stage];
    if (copy.kind == ActionKind::kReload)
      level += costs_.memory_forward[copy.stage];
    top = std::max(top, level);
  }
  return top;
}

double MemoryWalk::Pass(int index) {
  const double top = Reach(index);
  return std::max(top, ApplyMemory(row_[index], costs_, level));
}

}  // namespace pipeloom
