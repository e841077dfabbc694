// Judges a schedule by running it step by step on a model of the transport. It
// is slow and plain, and shares no code with the verifier but the Schedule
// type.

#ifndef PIPELOOM_TESTS_IR_INTERPRETER_H_
#define PIPELOOM_TESTS_IR_INTERPRETER_H_

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::test {

enum class Outcome {
  kFinishes,
  kBroken,    // work is missing, repeated, misplaced, or lacks its input
  kMismatch,  // a send lines up with another message's receive
  kHangs,
};

class Interpreter {
 public:
  Interpreter(const Schedule& schedule, Queues queues)
      : schedule_(schedule), queues_(queues) {
    for (int s = 1; s < schedule.num_stages(); ++s)
      edges_.push_back({s - 1, s});
    edges_.insert(edges_.end(), schedule.skips.begin(), schedule.skips.end());
    for (const std::vector<Action>& row : schedule.rows) {
      for (const Action& a : row) {
        messages_ |= IsMessage(a.kind);
        backward_ |= IsCompute(a.kind) && a.kind != ActionKind::kForward;
      }
    }
  }

  Outcome Run() {
    if (!DoesExactlyTheWork()) return Outcome::kBroken;
    for (int rank = 0; rank < schedule_.num_ranks(); ++rank) {
      if (!RunsAlone(rank)) return Outcome::kBroken;
    }
    if (!LinesUp()) return Outcome::kMismatch;
    next_.assign(schedule_.num_ranks(), 0);
    posted_.resize(schedule_.num_ranks());
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < schedule_.num_ranks(); ++rank)
        moved |= Issue(rank) || Transfer(rank);
    }
    for (int rank = 0; rank < schedule_.num_ranks(); ++rank) {
      if (next_[rank] < schedule_.rows[rank].size() || !posted_[rank].empty())
        return Outcome::kHangs;
    }
    return Outcome::kFinishes;
  }

 private:
  using Kind = ActionKind;
  // A kind, a stage, a microbatch, and a message's other stage.
  using Work = std::tuple<Kind, int, int, int>;

  int RankOf(int stage) const { return schedule_.placement[stage]; }

  static std::vector<Work> WorkOf(const Action& a) {
    std::vector<Work> work;
    const auto add = [&](Kind kind, int stage, int m) {
      if (kind == Kind::kBackward) {
        work.emplace_back(Kind::kBackwardInput, stage, m, kNone);
        kind = Kind::kBackwardWeight;
      }
      work.emplace_back(kind, stage, m,
                        IsMessage(kind) ? a.other_stage : kNone);
    };
    add(a.kind == Kind::kOverlap ? Kind::kForward : a.kind, a.stage,
        a.microbatch);
    if (a.kind == Kind::kOverlap)
      add(a.other_kind, a.other_stage, a.other_microbatch);
    return work;
  }

  bool DoesExactlyTheWork() const {
    std::multiset<Work> wanted, found;
    for (int m = 0; m < schedule_.num_microbatches; ++m) {
      for (int s = 0; s < schedule_.num_stages(); ++s) {
        wanted.emplace(Kind::kForward, s, m, kNone);
        if (!backward_) continue;
        wanted.emplace(Kind::kBackwardInput, s, m, kNone);
        wanted.emplace(Kind::kBackwardWeight, s, m, kNone);
      }
      for (const auto [from, to] : edges_) {
        if (!messages_ || RankOf(from) == RankOf(to)) continue;
        wanted.emplace(Kind::kSendForward, from, m, to);
        wanted.emplace(Kind::kRecvForward, to, m, from);
        if (!backward_) continue;
        wanted.emplace(Kind::kSendBackward, to, m, from);
        wanted.emplace(Kind::kRecvBackward, from, m, to);
      }
    }
    for (int rank = 0; rank < schedule_.num_ranks(); ++rank) {
      for (const Action& action : schedule_.rows[rank]) {
        for (const Work& work : WorkOf(action)) {
          const int stage = std::get<1>(work);
          if (stage >= schedule_.num_stages() || RankOf(stage) != rank)
            return false;
          if (!IsSharding(action.kind)) found.insert(work);
        }
      }
    }
    return wanted == found;
  }

  // What must be done before `action` starts. A receive counts once it has
  // ended.
  std::vector<Work> Needs(const Action& action) const {
    std::vector<Work> needs;
    const std::vector<Work> own = WorkOf(action);
    for (const auto& [kind, stage, m, other] : own) {
      const auto need = [&, m = m](Kind k, int s, int o = kNone) {
        needs.emplace_back(k, s, m, o);
      };
      if (kind == Kind::kSendForward || kind == Kind::kBackwardInput)
        need(Kind::kForward, stage);
      if (kind == Kind::kSendBackward || action.kind == Kind::kBackwardWeight) {
        need(Kind::kBackwardInput, stage);
      }
      for (const auto [from, to] : edges_) {
        const bool sent = messages_ && RankOf(from) != RankOf(to);
        if (kind == Kind::kForward && to == stage)
          sent ? need(Kind::kRecvForward, to, from) : need(kind, from);
        if (kind == Kind::kBackwardInput && from == stage)
          sent ? need(Kind::kRecvBackward, from, to) : need(kind, to);
      }
    }
    return needs;
  }

  // Runs one row as if every other rank answered at once.
  bool RunsAlone(int rank) const {
    const std::vector<Action>& row = schedule_.rows[rank];
    std::set<int> sharded, reduced;
    for (const Action& a : row) {
      if (a.kind == Kind::kUnshard || a.kind == Kind::kReshard)
        sharded.insert(a.stage);
    }
    std::set<Work> done;
    for (const Action& action : row) {
      for (const Work& need : Needs(action)) {
        if (RankOf(std::get<1>(need)) == rank && !done.contains(need))
          return false;
      }
      for (const Work& work : WorkOf(action)) {
        const auto [kind, stage, m, other] = work;
        if ((IsCompute(kind) && sharded.contains(stage)) ||
            (kind == Kind::kBackwardWeight && reduced.contains(stage)) ||
            (kind == Kind::kUnshard && sharded.erase(stage) == 0) ||
            (kind == Kind::kReshard && !sharded.insert(stage).second) ||
            (kind == Kind::kReduceGrad &&
             !(backward_ && reduced.insert(stage).second))) {
          return false;
        }
        done.insert(work);
      }
    }
    return true;
  }

  bool IsGradient(const Action& a) const {
    return a.kind == Kind::kSendBackward || a.kind == Kind::kRecvBackward;
  }

  bool LinesUp() const {
    if (queues_ == Queues::kNone) return true;
    std::map<std::tuple<int, int, bool>, std::vector<Message>> sent, expected;
    for (const std::vector<Action>& row : schedule_.rows) {
      for (const Action& a : row) {
        if (!IsMessage(a.kind)) continue;
        const Message m = a.message();
        (IsSend(a.kind)
             ? sent
             : expected)[{RankOf(m.source), RankOf(m.destination),
                          queues_ == Queues::kDirection && IsGradient(a)}]
            .push_back(m);
      }
    }
    return sent == expected;
  }

  // Posts the rank's next action if it is a message, or runs it if it can.
  bool Issue(int rank) {
    if (next_[rank] == schedule_.rows[rank].size()) return false;
    const Action& action = schedule_.rows[rank][next_[rank]];
    if (IsMessage(action.kind)) {
      posted_[rank].push_back(action);
    } else {
      for (const Work& need : Needs(action)) {
        if (!done_.contains(need)) return false;
      }
      for (const Work& work : WorkOf(action)) done_.insert(work);
    }
    ++next_[rank];
    return true;
  }

  bool HeadsItsQueue(const Action& end) const {
    for (const Action& earlier : posted_[RankOf(end.stage)]) {
      if (earlier == end) return true;
      const bool same_peer =
          RankOf(earlier.other_stage) == RankOf(end.other_stage);
      if (queues_ == Queues::kRank || (queues_ == Queues::kPair && same_peer) ||
          (queues_ == Queues::kDirection && same_peer &&
           IsGradient(earlier) == IsGradient(end))) {
        return false;
      }
    }
    return false;
  }

  // Ends one of the rank's sends, together with its receive.
  bool Transfer(int rank) {
    for (const Action send : posted_[rank]) {
      if (!IsSend(send.kind)) continue;
      const Action recv = Action::Recv(send.message());
      if (!HeadsItsQueue(send) || !HeadsItsQueue(recv)) continue;
      std::erase(posted_[rank], send);
      std::erase(posted_[RankOf(recv.stage)], recv);
      done_.insert(WorkOf(recv)[0]);
      return true;
    }
    return false;
  }

  const Schedule& schedule_;
  const Queues queues_;
  std::vector<Skip> edges_;
  bool messages_ = false;
  bool backward_ = false;
  std::vector<int> next_;
  std::vector<std::vector<Action>> posted_;
  std::set<Work> done_;
};

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_IR_INTERPRETER_H_
