// Trains tied torch::nn modules, and resumes from the folder that it is given.
//
//   torchrun --standalone --nproc-per-node 2 --no-python whole_model saved
#include "whole_model.h"

#include <torch/optim/adamw.h>

#include <iostream>

#include "absl/strings/str_format.h"
#include "pipeloom/executor/transports/gloo.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/pipeline/pipeline.h"

absl::Status Train(const std::string& folder) {
  PIPELOOM_ASSIGN_OR_RETURN(auto transport, pipeloom::MakeGlooTransport());
  const torch::nn::Sequential model = MakeModel();
  const pipeloom::Batch example = MakeBatch(0);

  PIPELOOM_ASSIGN_OR_RETURN(
      auto pipeline,
      pipeloom::Pipeline::Create(model, example, Loss, transport,
                                 {.microbatches = 4, .memory = "1GB"}));
  torch::optim::AdamW optimizer(pipeline->parameters());

  PIPELOOM_ASSIGN_OR_RETURN(auto loaded, pipeline->Load(folder, optimizer));
  for (int64_t step = loaded.step; step < 300; ++step) {
    const pipeloom::Batch batch = MakeBatch(step);

    PIPELOOM_ASSIGN_OR_RETURN(auto result,
                              pipeline->Step(batch, {.max_grad_norm = 1.0}));
    optimizer.step();
    optimizer.zero_grad();

    if (transport->rank() == 0) {
      std::cout << absl::StrFormat("step %d loss %.9g\n", step,
                                   result.loss.item<double>())
                << std::flush;
    }
    if (step % 5 == 4)
      PIPELOOM_RETURN_IF_ERROR(pipeline->Save(folder, optimizer));
  }
  return absl::OkStatus();
}

int main(int argc, char** argv) {
  const absl::Status status = Train(argc > 1 ? argv[1] : "saved");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
