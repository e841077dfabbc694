// What a model's layers and the links between its ranks cost.

#ifndef PIPELOOM_PIPELINE_SRC_MEASURE_H_
#define PIPELOOM_PIPELINE_SRC_MEASURE_H_

#include "absl/status/statusor.h"
#include "pipeloom/pipeline/choose.h"

namespace pipeloom::internal {

// Every rank profiles every layer. The result is right on the leading rank.
absl::StatusOr<LayerCosts> MeasureModel(const LayerChain& model,
                                        LayerProfileOptions options,
                                        Company& company);

// Sets the layers' `offload`, from the slowest rank while all copy at once.
absl::Status MeasureHostLink(c10::Device device, Company& company,
                             LayerCosts& layers);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_MEASURE_H_
