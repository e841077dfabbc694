#include "executor/src/loss/outcome.h"

#include <ATen/ATen.h>

#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace pipeloom::internal {
namespace {

enum BufferSlot : int64_t { kMass, kIsTotal, kLoss, kFirstMetric };

// The letter with which a returned metric's key starts.
constexpr char kReturned = 'r';

// The reported metrics' keys, or the returned ones'.
std::vector<std::string> KeysIn(const std::string& names, bool returned) {
  std::vector<std::string> keys =
      absl::StrSplit(names, '\n', absl::SkipEmpty());
  std::erase_if(keys, [&](const std::string& key) {
    return (key[0] == kReturned) != returned;
  });
  return keys;
}

}  // namespace

std::string CallOutcome::Keys() const {
  std::string keys = metrics_.Names();
  for (const std::string& name : study_.Names())
    keys += kReturned + name + '\n';
  return keys;
}

std::vector<std::string> CallOutcome::Include(const std::set<std::string>& keys,
                                              const Call& call) {
  std::vector<std::string> others;
  for (const std::string& key : keys) {
    if (key[0] == kReturned) {
      study_.Include(key.substr(1), call);
    } else {
      others.push_back(
          absl::StrCat("\"", absl::StripAsciiWhitespace(key.substr(1)), "\""));
    }
  }
  return others;
}

void CallOutcome::Reduce(Call& call) {
  if (!call.has_last_stage) return;
  StepResult& result = call.result;
  if (!result.outputs.empty()) result.outputs.resize(call.active);
  if (!result.microbatch_losses.empty()) {
    result.microbatch_losses.resize(call.active);
    result.loss = weigher_.Total(call.weighed_losses);
  }
  names_ = Keys();
  tallies_ = study_.EndCall(call);
  reduced_ = metrics_.Reduce(weigher_);
}

const at::Tensor& CallOutcome::Buffer(const Call& call) {
  if (buffer_.defined()) return buffer_;
  buffer_ = at::zeros({kFirstMetric + std::ssize(KeysIn(names_, false)) +
                       kTallySize * std::ssize(KeysIn(names_, true))},
                      at::dtype(at::kDouble).device(device_));
  if (!call.has_last_stage) return buffer_;
  const at::Tensor mass = weigher_.Mass(device_);
  const bool is_total = weigher_.is_total();
  buffer_[kMass].copy_(mass);
  if (is_total) buffer_[kIsTotal].fill_(1);
  if (!call.result.loss.defined()) {
    buffer_[kLoss].fill_(std::nan(""));
  } else {
    buffer_[kLoss].copy_(call.result.loss).mul_(mass);
  }
  int slot = kFirstMetric;
  for (const auto& [key, value] : reduced_)
    buffer_[slot++].copy_(Metrics::IsMean(key) ? value * mass : value);
  if (tallies_.defined()) buffer_.slice(0, slot).copy_(tallies_.view(-1));
  return buffer_;
}

void CallOutcome::Finish(Call& call) {
  if (buffer_.defined()) {
    const at::Tensor mass = buffer_[kMass];
    const at::Tensor means = buffer_ / mass.where(mass > 0, 1);
    call.result.loss =
        buffer_[kLoss].where(buffer_[kIsTotal] > 0, means[kLoss]);
    call.result.count = mass.where(buffer_[kIsTotal] == 0, std::nan(""));
    int slot = kFirstMetric;
    for (const std::string& key : KeysIn(names_, /*returned=*/false))
      reduced_[key] = (Metrics::IsMean(key) ? means : buffer_)[slot++];
    tallies_ = buffer_.slice(0, slot);
  }
  at::Tensor& loss = call.result.loss;
  if (const at::Tensor added = Metrics::TakeAddedLoss(reduced_);
      added.defined())
    loss = loss + added.to(loss.scalar_type());
  if (const auto keys = KeysIn(names_, /*returned=*/true); !keys.empty()) {
    const MetricValues chosen = ChooseValues(tallies_);
    std::vector<std::string> names;
    for (const std::string& key : keys) {
      reduced_[key] = chosen.values[std::ssize(names)];
      names.push_back(key.substr(1));
    }
    if (call.has_last_stage) study_.NoteDoubts(names, chosen.is_in_doubt, call);
  }
  for (const auto& [key, value] : reduced_) {
    TORCH_CHECK(
        call.result.metrics.emplace(key.substr(1), value).second,
        "the metric \"", key.substr(1),
        "\" is given in two ways: as a mean, as a sum or beside the loss");
  }
  Clear();
}

void CallOutcome::Clear() {
  metrics_.Clear();
  reduced_.clear();
  names_.clear();
  tallies_.reset();
  buffer_.reset();
}

}  // namespace pipeloom::internal
