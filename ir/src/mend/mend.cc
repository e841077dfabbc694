// MendOrder() of moves.h.
//
// Each conflict names a few actions, one of which must move. A greedy search
// takes that which gets furthest; searches of growing depth then look for
// fewer. Of the smallest sets, the simulator picks one, and the actions' new
// places.

#include "ir/src/mend/mend.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ir/src/mend/order_graph.h"
#include "ir/src/verify/checks.h"
#include "pipeloom/ir/moves.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"

namespace pipeloom {
namespace {

constexpr int kMostMoves = 500;
constexpr int kMostSolutions = 16;
// Past this many actions, a search would double a verification's memory for a
// hint.
constexpr int kMostForAHint = 4'000'000;

// Puts each loose node at the nearest place that works. Returns false if one
// has none, which only messages can cause.
bool PutNearby(OrderGraph& graph, const std::vector<int>& loose) {
  for (const int node : loose) {
    if (graph.Advance()) return false;
    const std::vector<int> places = graph.PlacesFor(node);
    if (places.empty()) return false;
    graph.Put(node, std::ranges::min(places, {}, [&](int place) {
                return std::abs(place - graph.position(node));
              }));
  }
  return true;
}

struct Solution {
  std::vector<int> moved;
  OrderGraph graph;
};

// Finds better places for the moved actions, by simulating.
class Polisher {
 public:
  // The moves, whether the losses are out of order, the step, the peak memory,
  // and how far the actions went.
  using Score = std::tuple<int, bool, float, float, int>;

  Polisher(const ActionIndex& index, const MendOptions& options)
      : index_(index), options_(options) {}

  Score Polish(Solution& solution, int64_t trials) const {
    OrderGraph& graph = solution.graph;
    Score best = Judge(solution);
    const int64_t each = trials / std::max<int>(solution.moved.size(), 1);
    for (const int node : solution.moved) {
      if (each < 2) break;
      int place = graph.position(node);
      graph.SetLoose(node, true);
      graph.Advance();
      std::vector<int> places = graph.PlacesFor(node);
      // Tries a few evenly spread places, and then those around the best.
      for (int64_t left = each; left > 0 && !places.empty();) {
        const int64_t size = std::ssize(places);
        const int64_t stride =
            size <= left ? 1 : (size + 1) / std::max<int64_t>(left / 3, 3) + 1;
        for (int64_t i = size - 1; left > 0 && i > -stride; i -= stride) {
          const int tried = places[std::max<int64_t>(i, 0)];
          if (tried == place) continue;
          graph.Put(node, tried);
          --left;
          if (const Score score = Judge(solution); score < best) {
            best = score;
            place = tried;
          }
        }
        const int64_t at =
            std::ranges::lower_bound(places, place) - places.begin();
        if (stride == 1) break;
        places = {places.begin() + std::max<int64_t>(at - stride + 1, 0),
                  places.begin() + std::min(at + stride, size)};
        if (std::ssize(places) == size) break;
      }
      graph.Put(node, place);
    }
    return best;
  }

 private:
  Score Judge(const Solution& solution) const {
    Schedule schedule = solution.graph.ToSchedule();
    const int moves =
        static_cast<int>(solution.moved.size()) + MendSharding(schedule);
    const Timeline timeline =
        Simulate(schedule, options_.costs, options_.queues)
            .value_or(Timeline());
    int distance = 0;
    for (const int node : solution.moved)
      distance +=
          std::abs(solution.graph.position(node) - index_.ref(node).index);
    return {moves, !KeepsLossesInOrder(schedule), timeline.step,
            timeline.most_memory(), distance};
  }

  const ActionIndex& index_;
  const MendOptions& options_;
};

class MoveSearch {
 public:
  MoveSearch(const ActionIndex& index, const MendOptions& options)
      : index_(index),
        options_(options),
        graph_(index, options.queues),
        trials_((options.quick ? 400'000 : 2'000'000) / (index.size() + 100)),
        wanted_(std::clamp<int64_t>(trials_ / 4, 1, kMostSolutions)) {}

  std::optional<Schedule> Run() {
    const int64_t size = index_.size();
    const int64_t effort =
        options_.quick ? 2'000'000 + (10 * size) : 40'000'000 + (100 * size);
    // Each move takes two passes to place.
    Search(std::min<int64_t>(kMostMoves, effort / (2 * size)), effort, 1,
           std::numeric_limits<int>::max());
    const int64_t end = work() + (options_.quick ? 1'000'000 : 6'000'000);
    for (int depth = 1; depth <= std::min(fewest_, kMostMoves); ++depth)
      Search(depth, end - work(), wanted_, depth);
    if (solutions_.empty()) return std::nullopt;

    Solution* best = &solutions_.front();
    std::optional<Polisher::Score> lowest;
    for (Solution& solution : solutions_) {
      if (trials_ < 2) break;
      const Polisher::Score score =
          Polisher(index_, options_)
              .Polish(solution, trials_ / std::ssize(solutions_));
      if (lowest && score >= *lowest) continue;
      lowest = score;
      best = &solution;
    }
    return best->graph.ToSchedule();
  }

 private:
  int64_t work() const { return graph_.work() + other_work_; }

  // Loosens up to `depth` actions, until it has `enough` solutions of at most
  // `good` moves.
  void Search(int depth, int64_t effort, int enough, int good) {
    depth_ = depth;
    good_ = good;
    end_ = work() + effort;
    enough_ = enough;
    if (effort > 0) Descend();
  }

  bool IsOver() const {
    return work() > end_ || (solutions_.size() >= enough_ && fewest_ <= good_);
  }

  void Descend() {
    const std::optional<OrderGraph::Conflict> conflict = graph_.Advance();
    const std::vector<int> movable = conflict ? conflict->movable : Consider();
    if (loose_.size() >= depth_) return;
    const int stuck = graph_.progress();
    const auto with_loose = [&](int node, auto body) {
      graph_.SetLoose(node, true);
      loose_.push_back(node);
      body();
      loose_.pop_back();
      graph_.Rewind(stuck);
      graph_.SetLoose(node, false);
    };
    // Until there is a solution, those go first that get furthest.
    std::vector<std::pair<int, int>> turns;
    bool probes = solutions_.empty();
    for (const int node : movable) {
      int reached = 0;
      if (probes && !IsOver()) {
        with_loose(node, [&] {
          probes = graph_.Advance().has_value();
          reached = graph_.progress() + !probes;
        });
      }
      turns.emplace_back(reached, node);
    }
    std::ranges::stable_sort(turns, std::greater(),
                             &std::pair<int, int>::first);
    for (const auto& [reached, node] : turns) {
      if (IsOver()) return;
      with_loose(node, [&] { Descend(); });
    }
  }

  // Returns the compute that might move in place of sharding actions.
  std::vector<int> Consider() {
    std::vector<int> key = loose_;
    std::ranges::sort(key);
    const auto [entry, is_new] = considered_.try_emplace(key);
    if (!is_new) return entry->second;
    Solution solution{loose_, graph_};
    // The place of one message can leave another none.
    bool placed = false;
    for (size_t turn = 0;
         !placed && turn < std::clamp<size_t>(loose_.size(), 1, 4); ++turn) {
      if (turn > 0) {
        std::ranges::rotate(solution.moved, solution.moved.end() - 1);
        solution.graph = graph_;
      }
      placed = PutNearby(solution.graph, solution.moved);
      other_work_ += solution.graph.work() - graph_.work() + graph_.size();
    }
    if (!placed) return {};
    Schedule schedule = solution.graph.ToSchedule();
    std::vector<ActionRef> misplaced;
    const int moves =
        static_cast<int>(loose_.size()) + MendSharding(schedule, &misplaced);
    for (const ActionRef at : misplaced) {
      const int node = solution.graph.node_at(at);
      if (!std::ranges::binary_search(key, node)) entry->second.push_back(node);
    }
    if (moves < fewest_) solutions_.clear();
    fewest_ = std::min(fewest_, moves);
    if (moves == fewest_ && solutions_.size() < wanted_)
      solutions_.push_back(std::move(solution));
    return entry->second;
  }

  const ActionIndex& index_;
  const MendOptions& options_;
  OrderGraph graph_;
  // The simulations to spend, and the solutions to spend them on.
  const int64_t trials_;
  const int wanted_;

  int depth_ = 0;
  int64_t end_ = 0;
  int enough_ = 0;
  int good_ = 0;
  int64_t other_work_ = 0;
  std::vector<int> loose_;
  std::map<std::vector<int>, std::vector<int>> considered_;
  int fewest_ = std::numeric_limits<int>::max();
  std::vector<Solution> solutions_;
};

absl::Status Unmendable(const std::string& cause) {
  return absl::FailedPreconditionError("no move can mend it: " + cause);
}

absl::Status Unmendable(const DiagnosticList& errors) {
  return Unmendable(ToString(errors.kept().front()));
}

bool IsComplete(const ActionIndex& index, DiagnosticList& errors) {
  verify::Context context{index, errors, false,
                          std::vector<bool>(index.size())};
  verify::CheckActions(context);
  verify::CheckComplete(context);
  return errors.empty();
}

absl::Status CheckShardingCounts(const Schedule& schedule) {
  // For each stage: its UNSHARDs, RESHARDs and REDUCE_GRADs.
  std::vector<std::array<int, 3>> counts(schedule.num_stages());
  for (const std::vector<Action>& row : schedule.rows) {
    for (const Action& action : row) {
      if (!IsSharding(action.kind)) continue;
      ++counts[action.stage][static_cast<int>(action.kind) -
                             static_cast<int>(ActionKind::kUnshard)];
    }
  }
  const bool backward = HasBackward(schedule);
  for (int stage = 0; stage < counts.size(); ++stage) {
    const auto [unshards, reshards, reductions] = counts[stage];
    if (reshards > unshards || reshards < unshards - 1) {
      return Unmendable(absl::StrCat("stage ", stage, " has ", unshards,
                                     " UNSHARD and ", reshards,
                                     " RESHARD, which must take turns"));
    }
    if (reductions > static_cast<int>(backward))
      return Unmendable(
          absl::StrCat("stage ", stage, " has a REDUCE_GRAD too many"));
  }
  return absl::OkStatus();
}

// Only overlapped pairs can need each other's results.
absl::Status CheckPairs(const ActionIndex& index) {
  const auto is_pair = [](const Action& action) {
    return action.kind == ActionKind::kOverlap;
  };
  if (std::ranges::none_of(index.schedule().rows, [&](const auto& row) {
        return std::ranges::any_of(row, is_pair);
      }))
    return absl::OkStatus();
  OrderGraph graph(index, Queues::kNone);
  for (int node = 0; node < graph.size(); ++node) graph.SetLoose(node, true);
  const std::optional<OrderGraph::Conflict> conflict = graph.Advance();
  if (!conflict) return absl::OkStatus();
  std::vector<std::string> pairs;
  for (const int node : conflict->cycle) {
    if (is_pair(index.action(node)) && pairs.size() < 4)
      pairs.push_back(ToString(index.action(node)));
  }
  return Unmendable(absl::StrCat(
      absl::StrJoin(pairs, " and "),
      pairs.size() == 1 ? " needs its own result"
                        : " need each other's results",
      ", since a pair waits for the inputs of both halves; write the halves as "
      "separate actions"));
}

}  // namespace

absl::StatusOr<Schedule> MendOrder(const Schedule& schedule,
                                   const MendOptions& options) {
  DiagnosticList errors(1);
  if (!verify::CheckShape(schedule, errors)) return Unmendable(errors);
  const ActionIndex index(schedule);
  if (!IsComplete(index, errors)) return Unmendable(errors);
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(options.costs, schedule.num_stages()));
  PIPELOOM_RETURN_IF_ERROR(CheckPairs(index));
  PIPELOOM_RETURN_IF_ERROR(CheckShardingCounts(schedule));

  std::optional<Schedule> mended;
  if (!options.quick || index.size() <= kMostForAHint)
    mended = MoveSearch(index, options).Run();
  if (!mended && !options.quick && !index.has_messages()) {
    OrderGraph graph(index, options.queues);
    graph.PullNeedsForward();
    mended = graph.ToSchedule();
  }
  if (!mended) return absl::ResourceExhaustedError("the search gave up");
  MendSharding(*mended);
  errors = FindFaults(*mended, {options.queues, 1, /*advise=*/false}).errors;
  if (errors.empty()) return *std::move(mended);
  return absl::InternalError("the mended schedule is invalid: " +
                             ToString(errors.kept().front()));
}

std::optional<Schedule> AddActions(Schedule schedule,
                                   const std::vector<Action>& actions,
                                   Queues queues) {
  std::vector<ActionRef> added;
  for (const Action& action : actions) {
    const int rank = schedule.placement[action.stage];
    if (rank < 0 || rank >= schedule.num_ranks()) return std::nullopt;
    added.push_back({rank, static_cast<int>(schedule.rows[rank].size())});
    schedule.rows[rank].push_back(action);
  }
  DiagnosticList errors(1);
  const ActionIndex index(schedule);
  if (!IsComplete(index, errors)) return std::nullopt;
  Solution solution{.graph = OrderGraph(index, queues)};
  for (const ActionRef at : added) {
    solution.moved.push_back(index.node(at));
    solution.graph.SetLoose(index.node(at), true);
  }
  if (!PutNearby(solution.graph, solution.moved)) return std::nullopt;
  const MendOptions options{.queues = queues};
  Polisher(index, options).Polish(solution, 400'000 / (index.size() + 100));
  Schedule whole = solution.graph.ToSchedule();
  if (!FindFaults(whole, {queues, 1, /*advise=*/false}).errors.empty())
    return std::nullopt;
  return whole;
}

}  // namespace pipeloom
