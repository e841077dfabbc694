#include "examples/train_gpt/progress.h"

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/files.h"

namespace gpt {

void Print(const std::string& line) {
  std::fputs((line + "\n").c_str(), stdout);
  std::fflush(stdout);
}

Progress::Progress(const Job& job, int64_t done, int64_t last_step)
    : job_(job), first_step_(done + 1), last_step_(last_step) {
  const Flags& flags = job.flags;
  Print(absl::StrFormat("model     %d blocks of width %d, %s embeddings, %s",
                        flags.model.blocks, flags.model.width,
                        flags.model.untied ? "untied" : "tied",
                        flags.model.float64 ? "float64" : "float32"));
  Print(absl::StrFormat("text      %d bytes, %d rows of %d in a step",
                        job.corpus.text().size(), job.rows,
                        flags.model.context));
  Print(absl::StrCat("schedule  ", flags.schedule, " on ", flags.transport,
                     flags.data_parallel > 1
                         ? absl::StrCat(", ", flags.data_parallel, " pipelines")
                         : ""));
  std::string layers = "layers   ";
  for (const pipeloom::LayerRange& range : job.split.stages) {
    absl::StrAppend(&layers, " [", range.begin, ",", range.end, ")",
                    range.recompute ? " recomputed" : "");
  }
  Print(layers);
  if (done > 0) Print(absl::StrCat("resuming  after step ", done));
}

absl::Status Progress::Report(const StepReport& report) {
  const Flags& flags = job_.flags;
  ++steps_;
  seconds_ += report.seconds;
  if (report.step == first_step_ || report.step == last_step_ ||
      report.validation_loss ||
      (flags.log_every > 0 && report.step % flags.log_every == 0)) {
    const std::string last = absl::StrCat(last_step_);
    std::string line = absl::StrFormat("step %*d/%s  loss %.4f  %7.0f tokens/s",
                                       static_cast<int>(last.size()),
                                       report.step, last, report.loss,
                                       static_cast<double>(steps_) * job_.rows *
                                           flags.model.context / seconds_);
    if (report.validation_loss) {
      absl::StrAppendFormat(&line, "  validation %.4f",
                            *report.validation_loss);
    }
    Print(line);
    steps_ = 0;
    seconds_ = 0;
  }
  if (flags.log.empty()) return absl::OkStatus();
  nlohmann::ordered_json entry = {{"step", report.step}};
  const auto add = [&](const char* key, std::optional<double> value) {
    if (value && std::isfinite(*value)) entry[key] = *value;
  };
  add("loss", report.loss);
  add("gradient_norm", report.gradient_norm);
  add("validation_loss", report.validation_loss);
  add("seconds", report.seconds);
  return pipeloom::AppendLine(flags.log, entry.dump());
}

}  // namespace gpt
