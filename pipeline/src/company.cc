#include "pipeloom/pipeline/company.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"

namespace pipeloom {
namespace {

// Its step sends `elements` floats down the ranks, and their gradient back.
absl::StatusOr<std::unique_ptr<Executor>> MakeRelay(
    const std::shared_ptr<Transport>& transport, const int64_t& elements,
    std::chrono::milliseconds timeout) {
  if (transport == nullptr || transport->size() == 1) return nullptr;
  PIPELOOM_ASSIGN_OR_RETURN(
      const Schedule schedule,
      LoadSchedule(absl::StrCat("gpipe:p=", transport->size(), ",m=1")));
  Stage stage = {.index = transport->rank(),
                 .forward = [](const Tensors& inputs) { return inputs; }};
  if (stage.index == 0) {
    const at::Tensor weight =
        at::zeros({}, at::dtype(at::kFloat).device(transport->device()))
            .requires_grad_();
    stage.forward = [weight, &elements](const Tensors&) {
      return weight.expand({elements});
    };
  }
  return Executor::Create(schedule, {stage},
                          {.loss = [](const Tensors& outputs,
                                      const Tensors&) { return outputs[0][0]; },
                           .reduction = Reduction::kSum,
                           .transport = transport,
                           .shapes = Shapes::kDynamic,
                           .measure_costs = false,
                           .streams = StreamMode::kOne,
                           .timeout = timeout,
                           .first_step_timeout = timeout,
                           .flight_recorder = {.enabled = false}});
}

// Each text follows its length and a colon.
std::string Joined(const std::vector<std::string>& texts) {
  std::string all;
  for (const std::string& text : texts)
    absl::StrAppend(&all, text.size(), ":", text);
  return all;
}

void AppendParts(std::string_view all, std::vector<std::string>& texts) {
  size_t size = 0;
  for (size_t colon = all.find(':');
       absl::SimpleAtoi(std::string(all.substr(0, colon)), &size);
       colon = all.find(':')) {
    texts.emplace_back(all.substr(colon + 1, size));
    all.remove_prefix(colon + 1 + texts.back().size());
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Company>> Company::Create(
    const std::shared_ptr<Transport>& pipeline,
    const std::shared_ptr<Transport>& replicas,
    std::chrono::milliseconds timeout) {
  return Catching([&]() -> absl::StatusOr<std::unique_ptr<Company>> {
    std::unique_ptr<Company> company(new Company);
    const int64_t& elements = company->message_elements_;
    PIPELOOM_ASSIGN_OR_RETURN(company->ranks_,
                              MakeRelay(pipeline, elements, timeout));
    PIPELOOM_ASSIGN_OR_RETURN(company->replicas_,
                              MakeRelay(replicas, elements, timeout));
    return company;
  });
}

absl::StatusOr<std::vector<std::string>> Company::Gather(
    const absl::StatusOr<std::string>& own) {
  // The first byte is the status's code.
  std::vector<std::string> all = {
      static_cast<char>(own.status().code()) +
      (own.ok() ? *own : std::string(own.status().message()))};
  for (Executor* relay : {ranks_.get(), replicas_.get()}) {
    if (relay == nullptr) continue;
    const auto joined = relay->Gather(Joined(std::exchange(all, {})));
    if (!joined.ok()) Abort(joined.status());
    PIPELOOM_RETURN_IF_ERROR(joined.status());
    for (const std::string& each : *joined) AppendParts(each, all);
  }
  PIPELOOM_RETURN_IF_ERROR(own.status());
  for (int index = 0; index < all.size(); ++index) {
    const auto code = static_cast<absl::StatusCode>(all[index][0]);
    all[index].erase(0, 1);
    if (code == absl::StatusCode::kOk) continue;
    return absl::Status(
        code,
        absl::StrCat(
            "rank ", index % num_ranks(),
            replicas_ ? absl::StrCat(" of replica ", index / num_ranks()) : "",
            ": ", all[index]));
  }
  return all;
}

absl::Status Company::Agree(const absl::Status& own) {
  return (own.ok() ? Gather(std::string()) : Gather(own)).status();
}

absl::StatusOr<double> Company::TimeMessage(int64_t bytes) {
  if (ranks_ == nullptr) return 0;
  message_elements_ = std::max<int64_t>(1, bytes / 4);
  double least = std::numeric_limits<double>::infinity();
  for (int round = 0; round < 5; ++round) {
    const auto start = std::chrono::steady_clock::now();
    PIPELOOM_RETURN_IF_ERROR(ranks_->StepMicrobatches({}).status());
    PIPELOOM_RETURN_IF_ERROR(ranks_->Synchronize());
    least = std::min(least, std::chrono::duration<double, std::milli>(
                                std::chrono::steady_clock::now() - start)
                                .count());
  }
  return least / (2 * (num_ranks() - 1));
}

void Company::Abort(const absl::Status& reason) {
  for (Executor* relay : {ranks_.get(), replicas_.get()}) {
    if (relay != nullptr) relay->Abort(reason);
  }
}

}  // namespace pipeloom
