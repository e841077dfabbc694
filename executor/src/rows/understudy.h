// Runs a stage for a trial, where the language can undo what that does.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_UNDERSTUDY_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_UNDERSTUDY_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pipeloom/executor/stage.h"

namespace pipeloom::internal {

class Understudy {
 public:
  struct Result {
    Tensors outputs;
    // What functions and hooks have kept for the backward, by their names.
    std::map<std::string, std::vector<double>> numbers;
    // It has drawn from the language's own generators.
    bool draws = false;
    // The counts of calls that it goes by, if it `is_second`.
    std::string counters;
  };

  virtual ~Understudy() = default;

  // Around a real forward. The second returns whether that has done nothing
  // that a repeat could not take back. A repeat calls no collective.
  virtual void Prepare(int microbatch) = 0;
  virtual bool IsRepeatable(bool has_collectives) = 0;
  // Runs the stage as it is after that, with no compiled code, saving nothing
  // for a backward and leaving no trace. Empty if it fails. The run that
  // `is_second` is on the microbatch alone.
  virtual std::optional<Result> Run(const Tensors& inputs,
                                    const StageContext& context,
                                    bool is_second) = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_UNDERSTUDY_H_
