// Where the hosts of one group pool a few numbers, without their devices.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORUM_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORUM_H_

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

// The least and the greatest of the values that ranks gave, and who gave them.
struct Votes {
  double low = std::numeric_limits<double>::infinity();
  double high = -std::numeric_limits<double>::infinity();
  int low_rank = 0;
  int high_rank = 0;

  void Cast(double value, int rank) { Add({value, value, rank, rank}); }
  void Add(const Votes& other);
  bool empty() const { return low > high; }
  bool differ() const { return low < high; }
  double value_or(double none) const { return empty() ? none : high; }
};

// Of one size for every purpose, so that ranks which meet for different reasons
// can still read each other's.
struct Ballot {
  std::array<Votes, 37> votes;
  std::array<double, 5> sums = {};

  void Add(const Ballot& other);
};

// The members form a binomial tree, so a meeting of n takes 2 log n hops.
class Forum {
 public:
  // Without `hosts`, a meeting goes through `group` and waits for the device.
  Forum(Transport& group, Transport* hosts, Streams& streams);

  static std::vector<Link> Links(int size);

  Transport& group() const { return group_; }

  // Gives every member the sum of all their ballots.
  absl::Status Meet(Ballot& ballot);
  // For a meeting that must not hold up an earlier rank. `ballot` gets at least
  // rank 0's votes. If any two members differ, some member learns of it.
  absl::Status Follow(Ballot& ballot);
  // Waits for what the meetings have left under way.
  absl::Status Adjourn();

  // Every member gets rank `source`'s `bytes`, whose size they all know.
  absl::Status Broadcast(std::string& bytes, int source);
  // Every member gets all the others' `lines`.
  absl::Status Unite(std::set<std::string>& lines);

  // The transport must have been aborted.
  void Clear() { pending_.clear(); }

 private:
  using Merge = std::function<void(char* ours, const char* theirs)>;

  // `from_parent` merges what comes down the tree.
  absl::Status Combine(absl::Span<char> bytes, bool hears_children,
                       const Merge& from_child, const Merge& from_parent);
  absl::Status Pool(Ballot& ballot, bool hears_children);
  absl::Status Send(absl::Span<const char> bytes, int peer);
  absl::Status Receive(const at::Tensor& buffer, int peer);

  Transport& group_;
  Transport* const hosts_;
  Streams& streams_;
  std::vector<int> children_;
  std::vector<std::unique_ptr<Pending>> pending_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORUM_H_
