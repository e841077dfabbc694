#include "pipeloom/ir/layout.h"

#include <algorithm>
#include <charconv>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

// Each layer may have a stage of its own, and an empty one beside it.
constexpr size_t kLongestLayout = size_t{3} * kMaxLayers;

// The letters and bars that a layout stands for.
class LayoutReader {
 public:
  explicit LayoutReader(std::string_view text) : text_(text) {}

  absl::StatusOr<std::string> Read(bool in_brackets = false) {
    std::string all;
    while (!AtEnd() && (!in_brackets || text_[at_] != ')')) {
      std::string piece(1, text_[at_]);
      if (piece == "(" && !in_brackets) {
        ++at_;
        PIPELOOM_ASSIGN_OR_RETURN(piece, Read(/*in_brackets=*/true));
        if (AtEnd()) return Fault("a bracket is not closed");
      } else if (piece == "(") {
        return Fault("brackets do not nest");
      } else if (piece.find_first_of("EtmL|") != 0) {
        return Fault("expected E, t, m, L or |");
      }
      ++at_;
      PIPELOOM_ASSIGN_OR_RETURN(const size_t count, ReadCount());
      if (all.size() + count * piece.size() > kLongestLayout)
        return Fault("the layout is too long");
      for (size_t turn = 0; turn < count; ++turn) all += piece;
    }
    return all;
  }

 private:
  bool AtEnd() {
    at_ = std::min(text_.find_first_not_of(", \t\r\n", at_), text_.size());
    return at_ == text_.size();
  }

  absl::StatusOr<size_t> ReadCount() {
    if (AtEnd() || text_[at_] != '*') return 1;
    ++at_;
    size_t count = 0;
    const auto [end, error] =
        std::from_chars(text_.data() + at_, text_.data() + text_.size(), count);
    if (error != std::errc() || count > kLongestLayout)
      return Fault("expected the number of repeats");
    at_ = end - text_.data();
    return count;
  }

  absl::Status Fault(const char* cause) const {
    return absl::InvalidArgumentError(absl::StrCat(
        "the layout ", Quoted(text_), ", at character ", at_ + 1, ": ", cause));
  }

  const std::string_view text_;
  size_t at_ = 0;
};

// "ttt" stays, and "tttt" becomes "t*4".
std::string WithRepeats(const std::string& letters) {
  std::string text;
  for (size_t at = 0, end = 0; at < letters.size(); at = end) {
    end = std::min(letters.find_first_not_of(letters[at], at), letters.size());
    text += end - at > 3 ? absl::StrFormat("%c*%d", letters[at], end - at)
                         : letters.substr(at, end - at);
  }
  return text;
}

}  // namespace

absl::StatusOr<LayerSplit> ParseLayout(std::string_view text,
                                       const LayerCosts& layers) {
  PIPELOOM_ASSIGN_OR_RETURN(std::string letters, LayoutReader(text).Read());
  LayerSplit split = {{LayerRange()}};
  for (const char letter : letters) {
    const int end = split.stages.back().end;
    if (letter == '|') {
      split.stages.push_back({end, end});
    } else {
      ++split.stages.back().end;
    }
  }
  std::erase(letters, '|');
  const std::string kinds =
      layers.kinds.empty()
          ? "E" + std::string(std::max(0, layers.num_layers - 2), 't') + "L"
          : layers.kinds;
  for (const auto& [letter, one, many] :
       {std::tuple('t', "block", "blocks"),
        {'E', "embedding", "embeddings"},
        {'m', "multi-token head", "multi-token heads"},
        {'L', "output layer", "output layers"}}) {
    const auto has = std::ranges::count(letters, letter);
    const auto wanted = std::ranges::count(kinds, letter);
    if (has == wanted) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("the layout has %s (%c), and the model has %d",
                        Count(has, one, many), letter, wanted));
  }
  if (letters == kinds) return split;
  return absl::InvalidArgumentError(
      "the layout must have E first, then the blocks, then any m, and L last");
}

std::optional<std::string> LayoutOf(const LayerSplit& split,
                                    const LayerCosts& layers,
                                    const Schedule& schedule) {
  const int ranks = schedule.num_ranks(), stages = split.num_stages();
  if (std::ranges::count(layers.kinds, 'L') != 1 || ranks == 0 ||
      stages % ranks != 0 || stages != schedule.num_stages())
    return std::nullopt;
  std::vector<std::string> parts;
  for (int stage = 0; stage < stages; ++stage) {
    const LayerRange& range = split.stages[stage];
    const std::string letters =
        layers.kinds.substr(range.begin, range.end - range.begin);
    // Its multi-token heads stay together, in a rank's last stage.
    const auto heads = std::ranges::count(letters, 'm');
    if (schedule.placement[stage] != stage % ranks ||
        (heads > 0 && (heads < std::ranges::count(layers.kinds, 'm') ||
                       stage < stages - ranks)))
      return std::nullopt;
    parts.push_back(WithRepeats(letters) + (stage + 1 < stages ? "|" : ""));
  }
  std::string text;
  for (size_t at = 0, end = 0; at < parts.size(); at = end) {
    while (end < parts.size() && parts[end] == parts[at]) ++end;
    text +=
        end - at > 1 ? absl::StrCat("(", parts[at], ")*", end - at) : parts[at];
  }
  return text;
}

}  // namespace pipeloom
