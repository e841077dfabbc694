// Pictures as one HTML file that needs no network. The page itself is in
// viz/src/html/; this gives it its data.

#ifndef PIPELOOM_VIZ_SRC_DRAW_HTML_H_
#define PIPELOOM_VIZ_SRC_DRAW_HTML_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/changes.h"
#include "pipeloom/ir/trace.h"
#include "viz/src/draw/picture.h"

namespace pipeloom::viz {

// Lays the last steps of `measured` against the prediction. Returns
// InvalidArgument if it holds no compute, or compute that the schedule lacks or
// has in another order.
absl::StatusOr<std::string> DrawHtml(const Picture& picture,
                                     const std::optional<Trace>& measured,
                                     bool in_milliseconds);

// Both schedules on one time axis, with `changes` marked. `described` has a
// line for each of the first few.
std::string DrawDiffHtml(const Picture& before, const Picture& after,
                         const std::vector<Change>& changes,
                         const std::vector<std::string>& described,
                         const std::vector<std::string>& summary);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_HTML_H_
