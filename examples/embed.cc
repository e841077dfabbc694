// Trains four layers on two ranks, with a zero-bubble schedule.
#include <ATen/ATen.h>

#include <iostream>

#include "pipeloom/executor/executor.h"
#include "pipeloom/executor/transports/local.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"

using at::Tensor;

absl::Status Train(const std::shared_ptr<pipeloom::Transport>& transport) {
  PIPELOOM_ASSIGN_OR_RETURN(auto schedule,
                            pipeloom::LoadSchedule("zb-v:p=2,m=4"));

  // A stage is any callable on tensors. Each rank builds only its own.
  std::vector<pipeloom::Stage> stages;
  std::vector<Tensor> weights;
  for (int i : pipeloom::StagesOfRank(schedule.placement, transport->rank())) {
    const Tensor w = weights.emplace_back(at::eye(16).requires_grad_());
    auto layer = [w](const Tensor& x) { return x.mm(w).tanh(); };
    stages.push_back({.index = i, .forward = layer, .parameters = {w}});
  }
  auto loss = [](const Tensor& y, const Tensor& t) { return mse_loss(y, t); };
  PIPELOOM_ASSIGN_OR_RETURN(
      auto executor,
      pipeloom::Executor::Create(schedule, stages,
                                 {.loss = loss, .transport = transport}));

  const Tensor x = at::arange(32 * 16).view({32, 16}).square().sin();
  for (int step = 0; step <= 100; ++step) {
    PIPELOOM_ASSIGN_OR_RETURN(
        auto result, executor->Step({.inputs = {x}, .targets = {x.flip(1)}}));
    for (Tensor& w : weights) {
      w.detach().sub_(w.grad());
      w.mutable_grad().reset();
    }
    // Only the last stage's rank has the loss.
    if (result.loss.defined() && step % 20 == 0) {
      std::cout << "loss " << result.loss.item<float>() << "\n";
    }
  }
  return absl::OkStatus();
}

int main() {
  // Here ranks are threads. As processes, they call MakeGlooTransport().
  const absl::Status status = pipeloom::RunLocalRanks(2, Train);
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
