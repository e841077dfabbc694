#include "executor/src/gradients/collectives.h"

#include <ATen/ATen.h>

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Keeps the clipping factor finite, as in torch.nn.utils.clip_grad_norm_.
constexpr double kNormEpsilon = 1e-6;

bool IsAcrossReplicas(CollectiveKind kind) {
  return kind == CollectiveKind::kReplicaGradients ||
         kind == CollectiveKind::kReplicaTiedGradients ||
         kind == CollectiveKind::kReplicaLoss;
}

// Moves the gradients of a rank's further copies into its first.
void Fold(const Tensors& copies) {
  at::Tensor& sum = copies[0].mutable_grad();
  for (int index = 1; index < copies.size(); ++index) {
    at::Tensor part = std::exchange(copies[index].mutable_grad(), {});
    if (!part.defined()) continue;
    if (sum.defined() && sum.is_sparse()) std::swap(sum, part);
    sum = sum.defined() ? sum.add_(part) : std::move(part);
  }
}

void Unfold(const Tensors& copies) {
  const at::Tensor& sum = copies[0].grad();
  for (int index = 1; sum.defined() && index < copies.size(); ++index)
    copies[index].mutable_grad() = sum.clone();
}

}  // namespace

Collectives::Collectives(const ExecutorOptions& options, Weights weights,
                         Streams& streams, Reporter& reporter)
    : options_(options),
      weights_(std::move(weights)),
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
  const at::Tensor sum =
      at::zeros(weight.sizes(),
                at::dtype(weight.scalar_type()).device(streams_.device()));
  if (is_source) sum.copy_(weight);
  PIPELOOM_RETURN_IF_ERROR(streams_.AllReduceNow(transport, sum, ranks));
  weight.copy_(sum);
  return absl::OkStatus();
}

absl::Status Collectives::AlignWeights() {
  if (Transport* replicas = options_.data_parallel.get()) {
    for (const at::Tensor& weight : weights_.all) {
      PIPELOOM_RETURN_IF_ERROR(Broadcast(
          *replicas, weight, replicas->rank() == 0, AllRanks(*replicas)));
    }
  }
  for (const TiedWeight& tied : weights_.tied) {
    if (tied.copies.empty()) continue;
    PIPELOOM_RETURN_IF_ERROR(
        Broadcast(*options_.transport, tied.copies[0], tied.owned, tied.ranks));
    for (int index = 1; index < tied.copies.size(); ++index)
      tied.copies[index].copy_(tied.copies[0]);
  }
  return absl::OkStatus();
}

// Every copy of a tied weight holds the sum of earlier steps. Only one may keep
// it, or this step's all-reduce would count it once for each.
void Collectives::BeginCall(const Call& call) {
  if (!call.training) return;
  for (const TiedWeight& tied : weights_.tied) {
    for (int index = tied.owned ? 1 : 0; index < tied.copies.size(); ++index) {
      const at::Tensor& copy = tied.copies[index];
      if (copy.requires_grad() && copy.grad().defined())
        copy.mutable_grad().zero_();
    }
  }
}

at::Tensor Collectives::SquaredNorm() const {
  const at::TensorOptions float64 =
      at::dtype(at::kDouble).device(streams_.device());
  Tensors norms = {at::zeros({}, float64)};
  for (const at::Tensor& weight : weights_.in_norm) {
    if (!weight.grad().defined()) continue;
    const at::Tensor values = weight.grad().is_sparse()
                                  ? weight.grad().coalesce().values()
                                  : weight.grad();
    norms.push_back(at::linalg_vector_norm(
                        values, 2, std::nullopt, false,
                        at::promote_types(values.scalar_type(), at::kFloat))
                        .to(float64));
  }
  return at::stack(norms).square().sum();
}

at::Tensor Collectives::LossToShare(Call& call) const {
  at::Tensor loss =
      at::zeros({}, at::dtype(at::kDouble).device(streams_.device()));
  if (!call.has_last_stage) return loss;
  TotalLoss(call);
  return call.result.loss.defined()
             ? loss.copy_(call.result.loss)
             : loss.fill_(std::numeric_limits<double>::quiet_NaN());
}

void Collectives::Prepare(const Collective& collective, Call& call) {
  InFlight work;
  switch (collective.kind) {
    case CollectiveKind::kReplicaGradients:
      if (!call.options.reduce_gradients) return;
      work.bucket.emplace(weights_.finished_by.at(collective.subject),
                          streams_.device());
      break;
    case CollectiveKind::kReplicaTiedGradients:
      if (!call.options.reduce_gradients) return;
      [[fallthrough]];
    case CollectiveKind::kTiedGradients: {
      const Tensors& copies = weights_.tied[collective.subject].copies;
      if (!copies[0].requires_grad()) return;
      Fold(copies);
      if (IsAcrossReplicas(collective.kind) || collective.ranks.size() > 1) {
        work.bucket.emplace(Tensors{copies[0]}, streams_.device());
      }
      break;
    }
    case CollectiveKind::kGradientNorm:
    case CollectiveKind::kGroupGradientNorm:
      if (!call.options.max_grad_norm.has_value()) return;
      if (!squared_norm_.defined()) squared_norm_ = SquaredNorm();
      work.buffers = {squared_norm_};
      break;
    case CollectiveKind::kLoss:
    case CollectiveKind::kReplicaLoss:
      if (!loss_.defined()) loss_ = LossToShare(call);
      work.buffers = {loss_};
      break;
    case CollectiveKind::kCosts:
      return;
  }
  if (work.bucket) work.buffers = work.bucket->buffers();
  in_flight_.emplace(&collective, std::move(work));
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
  const double scale = IsAcrossReplicas(collective.kind)
                           ? 1.0 / options_.data_parallel->size()
                           : 1.0;
  if (work.bucket) work.bucket->Unpack(scale);
  if (collective.kind == CollectiveKind::kReplicaLoss) loss_.mul_(scale);
  if (collective.kind == CollectiveKind::kTiedGradients)
    Unfold(weights_.tied[collective.subject].copies);
  in_flight_.erase(found);
  return absl::OkStatus();
}

void Collectives::EndCall(Call& call) {
  if (loss_.defined()) call.result.loss = std::exchange(loss_, {});
  if (!squared_norm_.defined()) return;
  const at::Tensor norm =
      std::exchange(squared_norm_, {}).sqrt().div_(call.options.loss_scale);
  call.result.grad_norm = norm;
  if (std::isinf(*call.options.max_grad_norm)) return;
  // Multiplying by 1 costs less than asking the device whether to.
  const at::Tensor factor = (norm + kNormEpsilon)
                                .reciprocal_()
                                .mul_(*call.options.max_grad_norm)
                                .clamp_max_(1.0);
  for (const at::Tensor& weight : weights_.all) {
    if (weight.grad().defined())
      weight.mutable_grad().mul_(factor.to(weight.grad().device()));
  }
}

void Collectives::Clear() {
  in_flight_.clear();
  squared_norm_.reset();
  loss_.reset();
}

}  // namespace pipeloom::internal
