#include "executor/src/gradients/collectives.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/run/layout.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Keeps the clipping factor finite, as in torch.nn.utils.clip_grad_norm_.
constexpr double kNormEpsilon = 1e-6;
// A larger weight is copied in parts, each of which takes twice its size.
constexpr int64_t kBroadcastElements = 1 << 21;

bool IsAcrossReplicas(CollectiveKind kind) {
  return kind == CollectiveKind::kReplicaGradients ||
         kind == CollectiveKind::kReplicaTiedGradients ||
         kind == CollectiveKind::kReplicaLoss;
}

std::string Drifted(const TiedWeight& tied) {
  return absl::StrCat(
      " no longer equals the other copies of the tied weight \"", tied.name,
      "\"; give all the same optimiser settings, clip with `max_grad_norm`, "
      "and call align_weights() after loading one of them");
}

}  // namespace

bool TakesNorm(const Call& call) {
  return call.options.max_grad_norm.has_value() ||
         (call.options.share_overflow && call.reduces);
}

Collectives::Collectives(const ExecutorOptions& options, const Account& account,
                         Audit& audit, Streams& streams, Reporter& reporter)
    : options_(options),
      account_(account),
      audit_(audit),
      streams_(streams),
      reporter_(reporter) {}

Transport& Collectives::TransportOf(const Collective& collective) const {
  if (IsAcrossReplicas(collective.kind)) return *options_.data_parallel;
  if (collective.kind == CollectiveKind::kGroupGradientNorm)
    return *options_.shard_groups[collective.subject].transport;
  return *options_.transport;
}

absl::Status Collectives::Broadcast(Transport& transport,
                                    const at::Tensor& weight, bool is_source,
                                    const std::vector<int>& ranks) {
  if (ranks.size() == 1) return absl::OkStatus();
  const at::Tensor values = account_.Values(weight);
  const int64_t parts = 1 + values.numel() / kBroadcastElements;
  for (const at::Tensor& part :
       parts > 1 ? values.chunk(parts) : Tensors{values}) {
    const at::Tensor sum = at::zeros(
        part.sizes(), at::dtype(part.scalar_type()).device(streams_.device()));
    if (is_source) sum.copy_(part);
    // Every transport can sum bytes, and not every one bools or 8-bit floats.
    PIPELOOM_RETURN_IF_ERROR(streams_.AllReduceNow(
        transport, sum.element_size() == 1 ? sum.view(at::kByte) : sum, ranks));
    part.copy_(sum);
  }
  return absl::OkStatus();
}

absl::Status Collectives::AlignWeights(const Tensors& buffers) {
  if (Transport* replicas = options_.data_parallel.get()) {
    for (const Tensors* list : {&account_.listed().all, &buffers}) {
      for (const at::Tensor& tensor : *list) {
        PIPELOOM_RETURN_IF_ERROR(Broadcast(
            *replicas, tensor, replicas->rank() == 0, AllRanks(*replicas)));
      }
    }
  }
  for (const TiedWeight& tied : account_.listed().tied) {
    if (tied.copies.empty()) continue;
    PIPELOOM_RETURN_IF_ERROR(
        Broadcast(*options_.transport, tied.copies[0], tied.owned, tied.ranks));
    for (int index = 1; index < tied.copies.size(); ++index) {
      account_.Values(tied.copies[index])
          .copy_(account_.Values(tied.copies[0]));
    }
  }
  return absl::OkStatus();
}

absl::Status Collectives::CompareTies() {
  for (const TiedWeight& tied : account_.listed().tied) {
    if (tied.copies.empty()) continue;
    const at::Tensor own = CopySample(account_.Values(tied.copies[0]));
    // It has one size on all ranks, whatever has become of their copies.
    const at::Tensor sum =
        at::zeros({kCopySample}, own.options().device(streams_.device()));
    const at::Tensor first = sum.slice(0, 0, own.numel());
    if (tied.owned) first.copy_(own);
    if (tied.ranks.size() > 1) {
      PIPELOOM_RETURN_IF_ERROR(
          streams_.AllReduceNow(*options_.transport, sum, tied.ranks));
    }
    for (const at::Tensor& copy : tied.copies) {
      PIPELOOM_RETURN_IF_ERROR(RequireEqualCopies(
          first.to(own.device()), CopySample(account_.Values(copy)),
          copy.scalar_type(), account_.NameOf(copy) + Drifted(tied), audit_));
    }
  }
  return absl::OkStatus();
}

// Every copy of a tied weight holds the sum of earlier steps. Only one may keep
// it, or this step's all-reduce would count it once for each.
void Collectives::BeginStep(bool weights_changed) {
  if (weights_changed) reductions_ = 0;
  for (const TiedWeight& tied : account_.listed().tied) {
    for (int index = tied.owned ? 1 : 0; index < tied.copies.size(); ++index) {
      const at::Tensor gradient = account_.Gradient(tied.copies[index]);
      if (tied.copies[index].requires_grad() && gradient.defined())
        gradient.zero_();
    }
  }
}

// Moves the gradients of a rank's further copies into its first.
absl::Status Collectives::Fold(const TiedWeight& tied) {
  const at::Tensor& first = tied.copies[0];
  for (int index = 1; index < tied.copies.size(); ++index) {
    const at::Tensor& copy = tied.copies[index];
    PIPELOOM_RETURN_IF_ERROR(RequireEqualCopies(
        CopySample(account_.Values(first)), CopySample(account_.Values(copy)),
        copy.scalar_type(), account_.NameOf(copy) + Drifted(tied), audit_));
    const at::Tensor part = account_.Gradient(copy);
    if (!first.requires_grad() || !part.defined()) continue;
    const at::Tensor sum = account_.Gradient(first);
    if (part.is_sparse() && (!sum.defined() || sum.is_sparse())) {
      first.mutable_grad() = sum.defined() ? sum + part : part.clone();
    } else {
      account_.DenseGradient(first).add_(part);
    }
    part.zero_();
  }
  return absl::OkStatus();
}

void Collectives::Unfold(const TiedWeight& tied) const {
  const at::Tensor sum = account_.Gradient(tied.copies[0]);
  if (!sum.defined() || !tied.copies[0].requires_grad()) return;
  for (int index = 1; index < tied.copies.size(); ++index) {
    if (sum.is_sparse()) {
      tied.copies[index].mutable_grad() = sum.clone();
    } else {
      account_.DenseGradient(tied.copies[index]).copy_(sum);
    }
  }
}

at::Tensor Collectives::SquaredNorm() const {
  const at::TensorOptions float64 =
      at::dtype(at::kDouble).device(streams_.device());
  Tensors norms = {at::zeros({}, float64)};
  Tensors sharded;
  for (const at::Tensor& weight : account_.AllWeights()) {
    if (account_.listed().counted_elsewhere.Has(weight)) continue;
    if (!account_.Values(weight).is_same(weight)) {
      sharded.push_back(weight);
      continue;
    }
    const at::Tensor gradient = account_.Gradient(weight);
    if (!gradient.defined()) continue;
    const at::Tensor values =
        gradient.is_sparse() ? gradient.coalesce().values() : gradient;
    norms.push_back(at::linalg_vector_norm(
                        values, 2, std::nullopt, false,
                        at::promote_types(values.scalar_type(), at::kFloat))
                        .to(float64));
  }
  at::Tensor square = at::stack(norms).square().sum();
  if (sharded.empty()) return square;
  // Its collectives may not overlap our last messages.
  streams_.Order(streams_.stream(StreamId::kComm),
                 streams_.stream(StreamId::kCompute));
  const at::Tensor whole = options_.sharded.squared_norm(sharded).to(float64);
  // Every member of a shard group has that.
  return std::ranges::all_of(options_.shard_groups,
                             [](const ShardGroup& group) {
                               return group.transport->rank() == 0;
                             })
             ? square + whole
             : square;
}

absl::Status Collectives::Prepare(const Collective& collective,
                                  const Call& call, const at::Tensor& loss) {
  InFlight work;
  const auto pack = [&](const Tensors& weights, Tensors compared) {
    work.bucket.emplace(account_, weights, std::move(compared),
                        streams_.device(),
                        IsAcrossReplicas(collective.kind)
                            ? options_.data_parallel->size()
                            : static_cast<int>(collective.ranks.size()),
                        options_.sum_in_float32);
    work.buffers = work.bucket->buffers();
  };
  switch (collective.kind) {
    case CollectiveKind::kReplicaGradients: {
      if (!call.options.reduce_gradients) return absl::OkStatus();
      const Tensors& weights =
          account_.listed().finished_by.at(collective.subject);
      pack(weights, reductions_ == 0 || weights.empty()
                        ? weights
                        : Tensors{weights[reductions_ % weights.size()]});
      break;
    }
    case CollectiveKind::kReplicaTiedGradients:
      if (!call.options.reduce_gradients) return absl::OkStatus();
      [[fallthrough]];
    case CollectiveKind::kTiedGradients: {
      const TiedWeight& tied = account_.listed().tied[collective.subject];
      PIPELOOM_RETURN_IF_ERROR(Fold(tied));
      if (IsAcrossReplicas(collective.kind) || collective.ranks.size() > 1)
        pack({tied.copies[0]}, {tied.copies[0]});
      break;
    }
    case CollectiveKind::kGradientNorm:
    case CollectiveKind::kGroupGradientNorm:
      if (!TakesNorm(call)) return absl::OkStatus();
      if (!squared_norm_.defined()) squared_norm_ = SquaredNorm();
      work.buffers = {squared_norm_};
      break;
    case CollectiveKind::kLoss:
    case CollectiveKind::kReplicaLoss:
      work.buffers = {loss};
      break;
    case CollectiveKind::kCosts:
    case CollectiveKind::kMeeting:
    case CollectiveKind::kReplicaMeeting:
      return absl::OkStatus();
  }
  in_flight_.emplace(&collective, std::move(work));
  return absl::OkStatus();
}

absl::Status Collectives::Start(const Collective& collective) {
  const auto found = in_flight_.find(&collective);
  if (found == in_flight_.end()) return absl::OkStatus();
  InFlight& work = found->second;
  Transport& transport = TransportOf(collective);
  const bool in_pipeline =
      !IsAcrossReplicas(collective.kind) &&
      collective.kind != CollectiveKind::kGroupGradientNorm;
  const std::vector<int> ranks =
      in_pipeline ? collective.ranks : AllRanks(transport);
  const HookEvent event = {.kind = HookKind::kCollective,
                           .collective = &collective,
                           .tensors = work.buffers,
                           .stream = streams_.stream(StreamId::kComm)};
  return reporter_.Around(event, [&](HookEvent&) {
    return streams_.AllReduce(transport, work.buffers, ranks, work.pending);
  });
}

absl::Status Collectives::Finish(const Collective& collective) {
  const auto found = in_flight_.find(&collective);
  if (found == in_flight_.end()) return absl::OkStatus();
  InFlight& work = found->second;
  const HookEvent event = {.kind = HookKind::kWait,
                           .collective = &collective,
                           .tensors = work.buffers,
                           .finished = streams_.on_host(),
                           .stream = streams_.stream(StreamId::kCompute)};
  PIPELOOM_RETURN_IF_ERROR(
      reporter_.Around(event, [&](HookEvent&) -> absl::Status {
        for (std::unique_ptr<Pending>& pending : work.pending)
          PIPELOOM_RETURN_IF_ERROR(Await(pending));
        return absl::OkStatus();
      }));
  const bool across = IsAcrossReplicas(collective.kind);
  const TiedWeight* tied = collective.kind == CollectiveKind::kTiedGradients
                               ? &account_.listed().tied[collective.subject]
                               : nullptr;
  if (work.bucket) {
    work.bucket->Unpack(across ? 1.0 / options_.data_parallel->size() : 1.0);
    PIPELOOM_RETURN_IF_ERROR(work.bucket->Compare(
        tied != nullptr
            ? Drifted(*tied)
            : " differs between the replicas; give all the same optimiser "
              "settings, let no forward edit it as an embedding's max_norm "
              "does, and call align_weights() after loading one of them",
        audit_));
  }
  if (tied != nullptr) Unfold(*tied);
  in_flight_.erase(found);
  return absl::OkStatus();
}

void Collectives::EndStep(Call& call) {
  if (call.options.reduce_gradients) ++reductions_;
  if (!squared_norm_.defined()) return;
  const at::Tensor norm =
      std::exchange(squared_norm_, {}).sqrt().div_(call.options.loss_scale);
  if (call.options.max_grad_norm) call.result.grad_norm = norm;
  const double most = call.options.max_grad_norm.value_or(
      std::numeric_limits<double>::infinity());
  if (std::isinf(most) && !call.options.share_overflow) return;
  // Multiplying by 1 costs less than asking the device whether to.
  at::Tensor factor =
      std::isinf(most)
          ? at::ones_like(norm)
          : (norm + kNormEpsilon).reciprocal_().mul_(most).clamp_max_(1.0);
  if (call.options.share_overflow)
    factor = factor.where(norm.isfinite(), std::nan(""));
  for (const at::Tensor& weight : account_.AllWeights()) {
    const at::Tensor gradient = account_.Gradient(weight);
    if (gradient.defined()) gradient.mul_(factor.to(gradient.device()));
  }
}

void Collectives::Clear() {
  in_flight_.clear();
  squared_norm_.reset();
}

}  // namespace pipeloom::internal
