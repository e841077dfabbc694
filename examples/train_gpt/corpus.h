// The text to learn, and the batches drawn from it.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_CORPUS_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_CORPUS_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/executor/batch.h"

namespace gpt {

// A batch depends on the seed, its step and its size alone, so a run sees the
// same data however it is pipelined, and after it resumes.
class Corpus {
 public:
  // Reads `path`, or this project's README and docs if that is empty. The last
  // tenth is kept for validation.
  static absl::StatusOr<Corpus> Load(const std::string& path, int context,
                                     uint64_t seed);

  // Rows of `context` bytes, and as targets the bytes that follow each.
  pipeloom::Batch Training(int64_t step, int rows, c10::Device device) const;
  pipeloom::Batch Validation(int rows, c10::Device device) const;

  const std::string& text() const { return text_; }

 private:
  Corpus() = default;
  pipeloom::Batch Rows(const std::vector<size_t>& starts,
                       c10::Device device) const;

  std::string text_;
  size_t training_size_ = 0;
  int context_ = 0;
  uint64_t seed_ = 0;
};

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_CORPUS_H_
