#include "pipeloom/viz/print.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/lowering/rewrites.h"
#include "viz/src/draw/formats.h"
#include "viz/src/draw/html.h"
#include "viz/src/draw/picture.h"

namespace pipeloom {
namespace {

std::optional<ScheduleFormat> StoredForm(OutputFormat format) {
  switch (format) {
    case OutputFormat::kCsv:
      return ScheduleFormat::kCsv;
    case OutputFormat::kJson:
      return ScheduleFormat::kJson;
    case OutputFormat::kProto:
      return ScheduleFormat::kProto;
    default:
      return std::nullopt;
  }
}

bool HasOwnTimes(const Costs& costs) {
  return costs.has_units || Costs{costs.forward, costs.backward_input,
                                  costs.backward_weight, costs.comm} != Costs{};
}

absl::StatusOr<std::string> Draw(const Schedule& schedule,
                                 const PrintOptions& options) {
  PIPELOOM_ASSIGN_OR_RETURN(
      const viz::Picture picture,
      viz::MakePicture(
          schedule,
          {options.costs, options.queues, options.ranks,
           options.follow ? Selection{{{*options.follow, *options.follow}}}
                          : options.microbatches,
           options.time}));
  switch (options.format) {
    case OutputFormat::kDot:
      return viz::DrawDot(picture);
    case OutputFormat::kSvg:
      return viz::DrawSvg(picture);
    case OutputFormat::kHtml:
      return viz::DrawHtml(
          picture, options.measured,
          options.costs_are_given || HasOwnTimes(options.costs));
    case OutputFormat::kPerfetto:
      return TraceToJson(viz::DrawTrace(picture));
    default:
      if (options.follow) return viz::DrawJourney(picture, options.text);
      return options.text.height > 0 ? viz::DrawScreen(picture, options.text)
                                     : viz::DrawText(picture, options.text);
  }
}

}  // namespace

absl::StatusOr<std::string> PrintSchedule(const Schedule& schedule,
                                          const PrintOptions& options) {
  const std::optional<ScheduleFormat> stored = StoredForm(options.format);
  if (stored &&
      !(options.ranks.all() && options.microbatches.all() && !options.time)) {
    return absl::InvalidArgumentError(absl::StrCat(
        ToString(options.format),
        " holds a whole schedule; only a picture can show some of its ranks, "
        "microbatches or time"));
  }
  if (options.follow && options.format != OutputFormat::kText)
    return absl::InvalidArgumentError("only text can list a microbatch's way");
  if (options.measured && options.format != OutputFormat::kHtml)
    return absl::InvalidArgumentError("only html can show a measured trace");
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(options.costs, schedule.num_stages()));

  std::optional<Schedule> placed;
  if (options.runtime == Runtime::kPyTorch) {
    if (stored.value_or(ScheduleFormat::kCsv) != ScheduleFormat::kCsv)
      return absl::InvalidArgumentError("PyTorch reads schedules only as CSV");
    PIPELOOM_ASSIGN_OR_RETURN(
        placed,
        ForPyTorch(options.reorder ? WithoutMessages(schedule) : schedule,
                   options.costs));
  } else if (options.reorder || (options.comms && !HasMessages(schedule))) {
    absl::StatusOr<Schedule> result = PlaceMessages(schedule, options.costs);
    if (result.ok()) {
      placed = *std::move(result);
    } else if (stored) {
      return absl::FailedPreconditionError(absl::StrCat(
          "cannot place the messages: ", result.status().message()));
    }
  }
  const Schedule& shown = placed ? *placed : schedule;
  return stored ? SerializeSchedule(shown, *stored) : Draw(shown, options);
}

}  // namespace pipeloom
