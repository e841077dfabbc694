#include "pipeloom/ir/changes.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "support/subsequence.h"

namespace pipeloom {
namespace {

// An action that occurs several times, such as an UNSHARD, may be matched with
// an occurrence this many before or after its own.
constexpr int kReach = 4;

// Numbers the actions of two schedules densely. A B and its I get the same
// number, as do pairs that differ only in that way.
//
// Most actions are alone with their kind, stage and microbatch, and are found
// in a table by those: hashing a million of them costs more than all the rest.
class Identities {
 public:
  Identities(const Schedule& a, const Schedule& b)
      : stages_(std::max(a.num_stages(), b.num_stages())),
        microbatches_(std::max({a.num_microbatches, b.num_microbatches, 0})) {
    if (stages_ * microbatches_ > 2 * (CountActions(a) + CountActions(b)))
      stages_ = 0;
  }

  int Add(const Action& action) {
    int& number = (*this)[action];
    if (number == kNone) number = size_++;
    return number;
  }
  int Find(const Action& action) { return (*this)[action]; }
  int size() const { return size_; }

 private:
  struct Entry {
    int number = kNone;
    int other_stage = kNone;
    int other_microbatch = kNone;
  };

  int& operator[](const Action& action) {
    const int kind = static_cast<int>(action.kind == ActionKind::kBackward
                                          ? ActionKind::kBackwardInput
                                          : action.kind);
    if (kind < tables_.size() && action.stage >= 0 && action.stage < stages_ &&
        action.microbatch >= 0 && action.microbatch < microbatches_) {
      tables_[kind].resize(stages_ * microbatches_);
      Entry& entry =
          tables_[kind][action.stage * microbatches_ + action.microbatch];
      if (entry.number == kNone)
        entry = {kNone, action.other_stage, action.other_microbatch};
      if (entry.other_stage == action.other_stage &&
          entry.other_microbatch == action.other_microbatch) {
        return entry.number;
      }
    }
    const std::array key = {kind, action.stage, action.microbatch,
                            action.other_stage, action.other_microbatch};
    return others_.try_emplace(key, kNone).first->second;
  }

  size_t stages_;
  size_t microbatches_;
  std::array<std::vector<Entry>, static_cast<int>(ActionKind::kUnshard)>
      tables_;
  absl::flat_hash_map<std::array<int, 5>, int> others_;
  int size_ = 0;
};

// What gets matched: an action, or half of a pair that the other side lacks.
struct Token {
  Action action;
  ActionRef place;
  int identity = kNone;
  // Its token on the other side.
  int match = kNone;
  // The index in the other side's row after the last match before it.
  int home = kNone;
  bool moved = false;
  // A W that a split or a fusion accounts for.
  bool explained = false;
  bool starts_broken_pair = false;
};

// One schedule's tokens, in the order of its rows.
class Side {
 public:
  Side(const Schedule& schedule, const Schedule& other, Identities& all) {
    Identities pairs(schedule, other);
    std::vector<int> left;
    for (const auto& row : other.rows) {
      for (const Action& action : row) {
        if (action.kind != ActionKind::kOverlap) continue;
        const int pair = pairs.Add(action);
        left.resize(pairs.size());
        ++left[pair];
      }
    }
    tokens.reserve(CountActions(schedule));
    for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
      for (int index = 0; index < schedule.rows[rank].size(); ++index) {
        const Action& action = schedule.rows[rank][index];
        const auto add = [&](const Action& part) {
          tokens.push_back({part, {rank, index}, all.Add(part)});
        };
        const bool is_pair = action.kind == ActionKind::kOverlap;
        const int pair = is_pair ? pairs.Find(action) : kNone;
        if (!is_pair || (pair != kNone && left[pair]-- > 0)) {
          add(action);
        } else {
          ForEachPart(action, add);
          tokens[tokens.size() - 2].starts_broken_pair = true;
        }
      }
      row_starts.push_back(static_cast<int>(tokens.size()));
    }
  }

  // Makes Occurrences() answer for the tokens as they now stand.
  void Index(int num_identities) {
    first_.assign(num_identities + 1, 0);
    for (const Token& token : tokens) ++first_[token.identity];
    std::partial_sum(first_.begin(), first_.end(), first_.begin());
    sorted_.resize(tokens.size());
    for (int i = static_cast<int>(tokens.size()) - 1; i >= 0; --i)
      sorted_[--first_[tokens[i].identity]] = i;
  }

  // The tokens that have `identity`, ascending.
  std::span<const int> Occurrences(int identity) const {
    if (identity == kNone) return {};
    return {sorted_.data() + first_[identity],
            sorted_.data() + first_[identity + 1]};
  }

  // A pair's halves have no order, so they take the one that `other` has.
  void AlignPairs(const Side& other, int num_identities) {
    bool changed = false;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (!tokens[i].starts_broken_pair) continue;
      const auto forward = other.Occurrences(tokens[i].identity);
      const auto backward = other.Occurrences(tokens[i + 1].identity);
      if (!forward.empty() && !backward.empty() && backward[0] < forward[0]) {
        std::swap(tokens[i], tokens[i + 1]);
        changed = true;
      }
      ++i;
    }
    if (changed) Index(num_identities);
  }

  int num_ranks() const { return static_cast<int>(row_starts.size()) - 1; }

  std::vector<Token> tokens;
  // Each rank's first token, and then the total.
  std::vector<int> row_starts = {0};

 private:
  std::vector<int> first_;
  std::vector<int> sorted_;
};

void FindHomes(Side& side, const Side& other, int rank) {
  int home = 0;
  for (int i = side.row_starts[rank]; i < side.row_starts[rank + 1]; ++i) {
    Token& token = side.tokens[i];
    token.home = home;
    if (token.match != kNone) home = other.tokens[token.match].place.index + 1;
  }
}

// Matches the tokens of each rank that kept their order, by the method of Hunt
// and Szymanski: each token offers its possible matches in descending order.
void MatchInOrder(Side& before, Side& after, int num_identities) {
  std::vector<int> seen(num_identities);
  std::vector<int> olds, news;
  for (int rank = 0; rank < std::min(before.num_ranks(), after.num_ranks());
       ++rank) {
    const int first = before.row_starts[rank];
    const int last = before.row_starts[rank + 1];
    olds.clear();
    news.clear();
    for (int i = after.row_starts[rank]; i < after.row_starts[rank + 1]; ++i) {
      const int identity = after.tokens[i].identity;
      const auto same = before.Occurrences(identity);
      const int own = seen[identity]++;
      for (int k = std::min<int>(own + kReach + 1, same.size());
           k-- > std::max(own - kReach, 0);) {
        if (same[k] < first || same[k] >= last) continue;
        olds.push_back(same[k]);
        news.push_back(i);
      }
    }
    for (const int i : LongestRise(olds)) {
      before.tokens[olds[i]].match = news[i];
      after.tokens[news[i]].match = olds[i];
    }
    FindHomes(before, after, rank);
    FindHomes(after, before, rank);
  }
}

// Matches the rest, in the order of their occurrences.
void MatchMoved(Side& before, Side& after, int num_identities) {
  std::vector<int> tried(num_identities);
  for (int i = 0; i < after.tokens.size(); ++i) {
    Token& token = after.tokens[i];
    if (token.match != kNone) continue;
    const auto candidates = before.Occurrences(token.identity);
    int& k = tried[token.identity];
    while (k < candidates.size() && before.tokens[candidates[k]].match != kNone)
      ++k;
    if (k == candidates.size()) continue;
    token.match = candidates[k];
    token.moved = true;
    before.tokens[token.match].match = i;
  }
}

Action BackwardOf(const Action& action) {
  return action.kind == ActionKind::kOverlap ? action.backward_half() : action;
}

// The W on `side` that belongs to `backward`.
Token ClaimWeight(Side& side, const Action& backward, Identities& identities) {
  const auto found = side.Occurrences(
      identities.Find(Action::W(backward.stage, backward.microbatch)));
  if (found.empty()) return {};
  Token& token = side.tokens[found.back()];
  token.explained = true;
  return token;
}

bool Relocated(const Schedule& before, const Schedule& after, int stage) {
  return stage >= 0 &&
         stage < std::min(before.num_stages(), after.num_stages()) &&
         before.placement[stage] != after.placement[stage];
}

}  // namespace

std::vector<Change> FindChanges(const Schedule& before, const Schedule& after) {
  Identities identities(before, after);
  Side old_side(before, after, identities);
  Side new_side(after, before, identities);
  old_side.Index(identities.size());
  new_side.Index(identities.size());
  old_side.AlignPairs(new_side, identities.size());
  new_side.AlignPairs(old_side, identities.size());
  MatchInOrder(old_side, new_side, identities.size());
  MatchMoved(old_side, new_side, identities.size());

  std::vector<Change> changes;
  // Pages that stay untouched cost nothing, unlike copying as it grows.
  changes.reserve(old_side.tokens.size() + new_side.tokens.size());
  // Each pass below finds its changes in order; this joins them to the others.
  size_t merged = 0;
  const auto merge_pass = [&] {
    std::ranges::inplace_merge(changes, changes.begin() + merged, std::less(),
                               &Change::place);
    merged = changes.size();
  };
  const auto match_of = [](const Token& token, const Side& other) {
    return token.match == kNone ? ActionRef{} : other.tokens[token.match].place;
  };
  for (int i = 0; i < new_side.tokens.size(); ++i) {
    const Token& now = new_side.tokens[i];
    const ActionRef was = match_of(now, old_side);
    if (now.starts_broken_pair) {
      changes.push_back(
          {ChangeKind::kPaired, after.at(now.place), was, now.place});
      // AlignPairs() has put the backward first if it was.
      const Token& other_half = new_side.tokens[std::max(i - 1, 0)];
      changes.back().backward_leads = i > 0 && other_half.place == now.place;
    }
    if (now.match == kNone) continue;
    if (now.moved && (was.rank == now.place.rank ||
                      !Relocated(before, after, now.action.stage))) {
      changes.push_back({ChangeKind::kMoved,
                         now.action,
                         was,
                         now.place,
                         {},
                         old_side.tokens[now.match].home,
                         now.home});
    }
    const Action from = BackwardOf(old_side.tokens[now.match].action);
    const Action to = BackwardOf(now.action);
    if (from.kind == to.kind) continue;
    const bool split = from.kind == ActionKind::kBackward;
    const Token weight =
        ClaimWeight(split ? new_side : old_side, to, identities);
    changes.push_back({split ? ChangeKind::kSplit : ChangeKind::kFused,
                       split ? from : to, was, now.place, weight.place,
                       weight.home});
  }
  merge_pass();
  for (const Token& token : old_side.tokens) {
    if (token.starts_broken_pair) {
      changes.push_back({ChangeKind::kUnpaired, before.at(token.place),
                         token.place, match_of(token, new_side)});
    }
    if (token.match == kNone && !token.explained) {
      changes.push_back({ChangeKind::kRemoved,
                         token.action,
                         token.place,
                         {},
                         {},
                         token.home});
    }
  }
  merge_pass();
  for (const Token& token : new_side.tokens) {
    if (token.match == kNone && !token.explained)
      changes.push_back({ChangeKind::kAdded, token.action, {}, token.place});
  }
  merge_pass();
  return changes;
}

}  // namespace pipeloom
