// What a rank's own error says about the cause.

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "flight/cause.h"
#include "flight/scene.h"

namespace pipeloom::flight {

using Trigger = Scene::Trigger;

Trigger Classify(const absl::Status& failure) {
  // A hook may return any code.
  if ((CausesOf(failure) & kHookFailed) != 0 && !absl::IsAborted(failure)) {
    return Trigger::kError;
  }
  if (absl::IsDeadlineExceeded(failure)) return Trigger::kTimeout;
  if (absl::IsUnavailable(failure)) return Trigger::kConnection;
  return absl::IsAborted(failure) ? Trigger::kHearsay : Trigger::kError;
}

Finding OwnError(const Scene& scene) {
  const absl::Status& failure = scene.record(scene.first).failure;
  const std::string message(failure.message());
  const uint8_t causes = CausesOf(failure);
  // Every rank reports a refused handshake, so the first is no more to blame.
  if ((causes & kRanksDisagree) != 0) {
    return {.kind = FindingKind::kMismatch,
            .candidates = scene.Where([](const auto&) { return true; }),
            .explanation = message};
  }
  // That is its rank in the pipeline, where a finding gives the global one.
  const std::string own =
      absl::StrCat("rank ", scene.record(scene.first).identity.rank, ", ");
  const Position& position = scene.position(scene.first);
  const std::string detail =
      (causes & kNamesAction) != 0 && position.entry != nullptr
          ? absl::StrCat("in step ", position.entry->step, " at ",
                         absl::StripPrefix(message, own))
          : absl::StrCat(Describe(position), ": ", message);
  return scene.Blame(
      (causes & kWrongSize) != 0 ? FindingKind::kMismatch : FindingKind::kError,
      {scene.first},
      absl::StrCat("rank ", scene.first, " failed first, ", detail));
}

Finding Hearsay(const Scene& scene) {
  const std::vector<int> unseen = scene.Unseen();
  if (unseen.empty()) return OwnError(scene);
  return {.candidates = unseen,
          .explanation = absl::StrCat(
              "the failure began where the records are missing or end, on ",
              RankList(unseen), "; rank ", scene.first,
              " heard: ", scene.record(scene.first).failure.message())};
}

}  // namespace pipeloom::flight
