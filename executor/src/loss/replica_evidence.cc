#include "executor/src/loss/replica_evidence.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <set>
#include <string>
#include <utility>

namespace pipeloom::internal {
namespace {

// A trainer may never reduce, and an accumulation is far shorter.
constexpr size_t kMostCallsKept = 4096;
// What a count comes to for each weight, where there is no weight.
constexpr double kBoundless = 1e30;

// A mean in which each place counts otherwise, so that swapped values show.
at::Tensor SlantedMean(const at::Tensor& values) {
  const at::Tensor sizes =
      values.flatten().to(at::kDouble).abs().nan_to_num_(0, 0, 0);
  const at::Tensor slant =
      at::arange(1, sizes.numel() + 1, sizes.options()).sqrt_();
  return sizes.mul(slant).sum() / slant.sum();
}

// One number of the host's can be added to a device's with no wait.
void Mix(const at::Tensor& figure, at::Tensor& all) {
  all = all.defined() ? figure + all * std::numbers::phi : figure;
}

}  // namespace

void ReplicaEvidence::AddStatistics(const LossCall& seen) {
  Loss& loss = running_.losses.emplace_back(Loss{seen.microbatch});
  int index = 0;
  for (const at::Tensor& each : seen.watch.value().StatisticsIn(seen.loss)) {
    if (each.is_complex() || each.numel() == 0) continue;
    Mix(SlantedMean(each), loss.figures[1 + index++ % (kFirstCountPlace - 1)]);
  }
}

void ReplicaEvidence::Add(const LossCall& seen, Shown shown) {
  AddStatistics(seen);
  const OpWatch& watch = seen.watch.value();
  Loss& loss = running_.losses.back();
  loss.shown = shown;
  if (shown != Shown::kLoop || !watch.masks() ||
      watch.masks()->was_asked_about())
    loss.branch = watch.branches().BranchOf(seen.loss);
  if (loss.branch) loss.is_zero = seen.loss.detach().eq(0);
  if (shown == Shown::kAll || !watch.masks()) return;
  for (const auto& [name, count] : watch.masks()->Counts()) {
    const auto place = static_cast<int>(std::hash<std::string>()(name) %
                                        (kPlaces - kFirstCountPlace));
    Mix(count.abs(), loss.figures[kFirstCountPlace + place]);
  }
}

void ReplicaEvidence::EndCall(const Weigher& weigher) {
  InCall call = std::exchange(running_, {});
  may_differ_ = std::ranges::any_of(call.losses, [](const Loss& loss) {
    return loss.branch || loss.shown != Shown::kAll || !loss.figures.empty();
  });
  if (!may_differ_) return;
  for (Loss& loss : call.losses) {
    for (int index = 0; index < kCounted; ++index)
      loss.counts[index] =
          weigher.count(static_cast<Basis>(index), loss.microbatch);
  }
  call.doubts_mask = weigher.is_guess() && is_blank;
  if (weigher.on_device()) call.device_counts = weigher.device_counts();
  if (calls_.size() == kMostCallsKept) calls_.clear();
  calls_.push_back(std::move(call));
}

template <typename Test>
bool ReplicaEvidence::AnyLoss(Test test) const {
  return std::ranges::any_of(calls_, [&](const InCall& call) {
    return std::ranges::any_of(call.losses, test);
  });
}

bool ReplicaEvidence::has_figures() const {
  return may_go_by_rows() ||
         AnyLoss([](const Loss& loss) { return !loss.figures.empty(); });
}

bool ReplicaEvidence::may_go_by_rows() const {
  return AnyLoss([](const Loss& loss) { return loss.shown >= Shown::kLoop; });
}

std::optional<uint64_t> ReplicaEvidence::BranchDigest() const {
  std::optional<uint64_t> digest;
  for (const InCall& call : calls_) {
    std::set<uint64_t> paths;
    for (const Loss& loss : call.losses) {
      if (loss.branch) paths.insert(loss.branch->path);
    }
    for (const uint64_t path : paths)
      digest = c10::get_hash(digest.value_or(0), path);
  }
  return digest;
}

std::vector<double> ReplicaEvidence::InCall::Weights(Basis basis) const {
  const at::Tensor here =
      device_counts.defined() ? device_counts.cpu() : at::Tensor();
  std::vector<double> weights;
  weights.reserve(losses.size());
  for (const Loss& loss : losses) {
    weights.push_back(
        basis >= Basis::kSum || (basis == Basis::kMask && doubts_mask) ? 1
        : here.defined() ? here[loss.microbatch].item<double>()
                         : loss.counts[static_cast<int>(basis)]);
  }
  return weights;
}

std::vector<std::vector<ReplicaEvidence::Taken>>
ReplicaEvidence::BranchesOfCalls(Basis basis) const {
  std::vector<std::vector<Taken>> all;
  for (const InCall& call : calls_) {
    std::vector<Taken>& taken = all.emplace_back();
    const std::vector<double> weights = call.Weights(basis);
    for (size_t index = 0; index < weights.size(); ++index) {
      const Loss& loss = call.losses[index];
      if (loss.branch)
        taken.push_back(
            {*loss.branch, weights[index] > 0, loss.is_zero.item<bool>()});
    }
  }
  return all;
}

ReplicaEvidence::Figures ReplicaEvidence::FiguresUnder(Basis basis) const {
  Figures all;
  for (size_t number = 0; number < calls_.size(); ++number) {
    const InCall& call = calls_[number];
    const std::vector<double> weights = call.Weights(basis);
    std::map<int, std::set<double>> found;
    for (size_t index = 0; index < weights.size(); ++index) {
      const auto add_count = [&](int place, double count) {
        if (basis < Basis::kSum && (count > 0 || weights[index] > 0))
          found[place].insert(std::min(count / weights[index], kBoundless));
      };
      const Loss& loss = call.losses[index];
      add_count(kRowsPlace, loss.counts[static_cast<int>(Basis::kRows)]);
      for (const auto& [place, figure] : loss.figures) {
        if (place >= kFirstCountPlace) {
          add_count(place, figure.item<double>());
        } else if (weights[index] > 0) {
          found[place].insert(figure.item<double>());
        }
      }
    }
    for (const auto& [place, values] : found) {
      double& figure = all[place];
      const double value = *values.begin();
      figure = figure >= 0 && IsNear(value, *values.rbegin(), 1e-4)
                   ? figure + value * std::sqrt(number + 1)
                   : -1;
    }
  }
  return all;
}

}  // namespace pipeloom::internal
