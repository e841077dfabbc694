#include "examples/train_gpt/corpus.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_format.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;

// The checkout that holds this program, or else the one that it was built from.
fs::path FindCheckout() {
  std::error_code error;
  fs::path folder = fs::read_symlink("/proc/self/exe", error);
  while (folder.has_relative_path()) {
    folder = folder.parent_path();
    if (fs::exists(folder / "examples" / "train_gpt" / "corpus.cc", error)) {
      return folder;
    }
  }
  return PIPELOOM_SOURCE_DIR;
}

absl::StatusOr<std::string> ReadDocs() {
  const fs::path checkout = FindCheckout();
  std::vector<fs::path> pages;
  std::error_code error;
  for (const fs::path& folder : {checkout, checkout / "docs"}) {
    for (const auto& entry : fs::directory_iterator(folder, error)) {
      if (entry.path().extension() == ".md") pages.push_back(entry.path());
    }
  }
  if (pages.empty()) {
    return absl::NotFoundError(absl::StrFormat(
        "found no docs in %s to train on; name a file with --text",
        checkout.string()));
  }
  std::sort(pages.begin(), pages.end());
  std::string text;
  for (const fs::path& page : pages) {
    PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes,
                              pipeloom::ReadFile(page.string()));
    text += bytes;
  }
  return text;
}

}  // namespace

absl::StatusOr<Corpus> Corpus::Load(const std::string& path, int context,
                                    uint64_t seed) {
  Corpus corpus;
  PIPELOOM_ASSIGN_OR_RETURN(
      corpus.text_, path.empty() ? ReadDocs() : pipeloom::ReadFile(path));
  const size_t size = corpus.text_.size();
  const size_t row = context + 1;
  if (size < 2 * row) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has %d bytes, but --context %d needs at least %d",
        path.empty() ? "the default text" : path, size, context, 2 * row));
  }
  corpus.training_size_ = size - std::max(size / 10, row);
  corpus.context_ = context;
  corpus.seed_ = seed;
  return corpus;
}

pipeloom::Batch Corpus::Training(int64_t step, int rows,
                                 c10::Device device) const {
  std::seed_seq key{seed_, seed_ >> 32, static_cast<uint64_t>(step)};
  std::mt19937_64 random(key);
  std::vector<size_t> starts(rows);
  for (size_t& start : starts) start = random() % (training_size_ - context_);
  return Rows(starts, device);
}

pipeloom::Batch Corpus::Validation(int rows, c10::Device device) const {
  const size_t choices = text_.size() - training_size_ - context_;
  std::vector<size_t> starts(rows);
  for (int row = 0; row < rows; ++row) {
    starts[row] = training_size_ + choices * row / rows;
  }
  return Rows(starts, device);
}

pipeloom::Batch Corpus::Rows(const std::vector<size_t>& starts,
                             c10::Device device) const {
  at::Tensor tokens = at::empty({std::ssize(starts), context_ + 1}, at::kLong);
  int64_t* token = tokens.data_ptr<int64_t>();
  for (const size_t start : starts) {
    for (int i = 0; i <= context_; ++i) {
      *token++ = static_cast<unsigned char>(text_[start + i]);
    }
  }
  tokens = tokens.to(device);
  return {.inputs = {tokens.narrow(1, 0, context_)},
          .targets = {tokens.narrow(1, 1, context_)}};
}

}  // namespace gpt
