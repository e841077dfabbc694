// What a rank's own error says about the cause.

#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "flight/causes.h"
#include "flight/phrases.h"

namespace pipeloom::flight {

using Trigger = Scene::Trigger;

Trigger Classify(const absl::Status& failure) {
  // A hook may return any code.
  if (absl::StrContains(failure.message(), kHookFailed) &&
      !absl::IsAborted(failure)) {
    return Trigger::kError;
  }
  if (absl::IsDeadlineExceeded(failure)) return Trigger::kTimeout;
  if (absl::IsUnavailable(failure)) return Trigger::kConnection;
  return absl::IsAborted(failure) ? Trigger::kHearsay : Trigger::kError;
}

Finding OwnError(const Scene& scene) {
  const absl::Status& failure = scene.record(scene.first).failure;
  const std::string message(failure.message());
  // Every rank reports a refused handshake, so the first is no more to blame.
  if (absl::IsFailedPrecondition(failure) &&
      absl::StrContains(message, kDisagreeOn)) {
    return {.kind = FindingKind::kMismatch,
            .candidates = scene.Where([](const auto&) { return true; }),
            .explanation = message};
  }
  const bool mismatch = absl::IsInvalidArgument(failure) &&
                        (absl::StrContains(message, kShapesAreStatic) ||
                         absl::StrContains(message, kSizeMismatch));
  // The executor starts an error with its rank in the pipeline, and the action.
  const std::string own =
      absl::StrCat("rank ", scene.record(scene.first).identity.rank, ", ");
  const Position& position = scene.position(scene.first);
  const std::string detail =
      message.starts_with(own) && position.entry != nullptr
          ? absl::StrCat("in step ", position.entry->step, " at ",
                         message.substr(own.size()))
          : absl::StrCat(Describe(position), ": ", message);
  return scene.Blame(
      mismatch ? FindingKind::kMismatch : FindingKind::kError, {scene.first},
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
