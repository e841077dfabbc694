#include "pipeloom/executor/vocabulary.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "executor/src/autograd/saved_variables.h"
#include "executor/src/torch_versions.h"

namespace pipeloom {
namespace internal {
namespace {

// One node for all but the product, which a Tape can then split. It keeps the
// logits in their own type, where autograd would keep a float32 copy.
class ScoreBackward final : public SavingNode {
 public:
  // Each but the first has a last dimension of 1.
  enum Saved { kLogits, kTotal, kColumn, kHasLabel, kEarlierShare };

  std::string name() const override { return "pipeloom::ScoreBackward"; }

 private:
  Tensors apply(Tensors&& gradients) override {
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "an output layer in pieces has no second derivative");
    Tensors result(2);
    if (!gradients[0].defined()) return result;
    const at::Tensor of_total = gradients[0].narrow(-1, 0, 1);
    const at::Tensor of_label = gradients[0].narrow(-1, 1, 1);
    if (task_should_compute_output(0)) {
      const at::Tensor logits = saved[kLogits].unpack();
      result[0] = (logits - saved[kTotal].unpack())
                      .exp_()
                      .mul_(of_total)
                      .scatter_add_(-1, saved[kColumn].unpack(),
                                    of_label * saved[kHasLabel].unpack())
                      .to(logits.scalar_type());
    }
    if (task_should_compute_output(1))
      result[1] =
          at::cat({of_total * saved[kEarlierShare].unpack(), of_label}, -1);
    return result;
  }
};

// `column` is the label's among the logits, if it has one.
at::Tensor AddScores(const at::Tensor& logits, const at::Tensor& column,
                     const at::Tensor& earlier) {
  const bool records = torch::autograd::compute_requires_grad(logits, earlier);
  const c10::NoGradGuard no_grad;
  const at::Tensor inside = column.clamp(0, logits.size(-1) - 1);
  const at::Tensor has_label = inside == column;
  const at::ScalarType wide =
      at::promote_types(logits.scalar_type(), at::kFloat);
  // Words may be masked with minus infinity.
  const at::Tensor most =
      logits.amax(-1, /*keepdim=*/true).to(wide).nan_to_num(0, 0, 0);
  at::Tensor total =
      (logits - most).exp_().sum(-1, /*keepdim=*/true).log_().add_(most);
  at::Tensor label = logits.gather(-1, inside).to(wide).where(has_label, 0);
  at::Tensor share;
  if (earlier.defined()) {
    total = at::logaddexp(earlier.narrow(-1, 0, 1), total);
    label = label + earlier.narrow(-1, 1, 1);
  }
  at::Tensor scores = at::cat({total, label}, -1);
  if (!records) return scores;
  total = total.nan_to_num(0, 0, 0);
  if (earlier.defined()) share = (earlier.narrow(-1, 0, 1) - total).exp_();
  const auto node = MakeNode<ScoreBackward>();
  node->set_next_edges(torch::autograd::collect_next_edges(logits, earlier));
  for (const at::Tensor& tensor : {logits, total, inside, has_label, share})
    node->saved.emplace_back(tensor, /*is_output=*/false);
  torch::autograd::set_history(scores, node);
  return scores;
}

}  // namespace
}  // namespace internal

Vocabulary::Vocabulary(int64_t words, int pieces)
    : words_(words), pieces_(pieces) {
  TORCH_CHECK(pieces >= 1 && pieces <= words, "a vocabulary of ", words,
              " words cannot be cut into ", pieces, " pieces");
}

void Vocabulary::CheckRows(const at::Tensor& weight, int piece) const {
  TORCH_CHECK(piece >= 0 && piece < pieces_, "there is no piece ", piece,
              " of ", pieces_);
  TORCH_CHECK(weight.dim() == 2 && weight.size(0) == end(piece) - begin(piece),
              "piece ", piece, " has ", end(piece) - begin(piece),
              " words, and its weight has the shape ", weight.sizes());
}

at::Tensor Vocabulary::Rows(const at::Tensor& whole, int piece) const {
  TORCH_CHECK(whole.dim() > 0 && whole.size(0) == words_,
              "a weight of the shape ", whole.sizes(), " is not of ", words_,
              " words");
  return whole.detach()
      .narrow(0, begin(piece), end(piece) - begin(piece))
      .clone(at::MemoryFormat::Contiguous)
      .set_requires_grad(whole.requires_grad());
}

std::string Vocabulary::NameOf(const std::string& name, int piece) const {
  return absl::StrCat(name, "[", begin(piece), ":", end(piece), "/", words_,
                      "]");
}

at::Tensor Vocabulary::Embed(const at::Tensor& tokens, const Tensors& weights,
                             int64_t padding) const {
  TORCH_CHECK(weights.size() == pieces_, "there are ", pieces_, " pieces, and ",
              weights.size(), " weights");
  at::Tensor result;
  for (int piece = 0; piece < pieces_; ++piece) {
    CheckRows(weights[piece], piece);
    // A token that is no word is left for the embedding to refuse.
    at::Tensor rows = tokens - begin(piece);
    if (piece > 0) rows.clamp_min_(0);
    if (piece + 1 < pieces_) rows.clamp_max_(end(piece) - begin(piece) - 1);
    const bool pads = padding >= begin(piece) && padding < end(piece);
    const at::Tensor own =
        at::embedding(weights[piece], rows, pads ? padding - begin(piece) : -1);
    result = piece == 0
                 ? own
                 : own.where(tokens.ge(begin(piece)).unsqueeze(-1), result);
  }
  return result;
}

at::Tensor Vocabulary::Score(int piece, const at::Tensor& hidden,
                             const at::Tensor& weight, const at::Tensor& bias,
                             const at::Tensor& labels,
                             const at::Tensor& scores) const {
  CheckRows(weight, piece);
  TORCH_CHECK(scores.defined() == (piece > 0),
              "each piece but the first takes the scores of the one before");
  TORCH_CHECK(hidden.dim() > 0 && labels.scalar_type() == at::kLong &&
                  labels.sizes() == hidden.sizes().slice(0, hidden.dim() - 1),
              "a hidden state of the shape ", hidden.sizes(),
              " needs an int64 label for each token, and has ",
              labels.scalar_type(), labels.sizes());
  return internal::AddScores(at::linear(hidden, weight, bias),
                             (labels - begin(piece)).unsqueeze(-1), scores);
}

// By way of nll_loss(), whose reduction the executor can read.
at::Tensor Vocabulary::CrossEntropy(const at::Tensor& scores,
                                    const at::Tensor& labels, int64_t reduction,
                                    int64_t ignore_index) const {
  const int64_t last = labels.dim();
  TORCH_CHECK(scores.dim() == last + 1 && scores.size(last) == 2 &&
                  labels.sizes() == scores.sizes().slice(0, last),
              "scores of the shape ", scores.sizes(),
              " are not for labels of the shape ", labels.sizes());
  const at::Tensor of_label = (scores.select(last, 1) - scores.select(last, 0))
                                  .reshape({labels.numel(), 1});
  // A label that is no word stays as it is, to be ignored or refused.
  const at::Tensor is_word =
      labels.ge(0) & labels.lt(words_) & labels.ne(ignore_index);
  const at::Tensor loss = at::nll_loss(
      of_label.expand({labels.numel(), 2}),
      labels.masked_fill(is_word, ignore_index == 0 ? 1 : 0).reshape(-1),
      std::nullopt, reduction, ignore_index);
  return reduction == at::Reduction::None ? loss.view(labels.sizes()) : loss;
}

}  // namespace pipeloom
