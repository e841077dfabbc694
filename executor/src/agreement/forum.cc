#include "executor/src/agreement/forum.h"

#include <ATen/EmptyTensor.h>

#include <cstring>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "executor/src/startup/all_gather.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

int ParentOf(int rank) { return rank & (rank - 1); }

at::Tensor HostBytes(size_t count) {
  return at::detail::empty_cpu({static_cast<int64_t>(count)}, at::kByte);
}

const char* BytesOf(const at::Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

}  // namespace

void Votes::Add(const Votes& other) {
  if (other.empty()) return;
  if (empty()) *this = other;
  if (std::pair(other.low, other.low_rank) < std::pair(low, low_rank)) {
    low = other.low;
    low_rank = other.low_rank;
  }
  if (std::pair(other.high, other.high_rank) > std::pair(high, high_rank)) {
    high = other.high;
    high_rank = other.high_rank;
  }
}

void Ballot::Add(const Ballot& other) {
  for (size_t i = 0; i < votes.size(); ++i) votes[i].Add(other.votes[i]);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += other.sums[i];
}

Forum::Forum(Transport& group, Transport* hosts, Streams& streams)
    : group_(group), hosts_(hosts), streams_(streams) {
  for (int rank = 1; rank < group.size(); ++rank) {
    if (ParentOf(rank) == group.rank()) children_.push_back(rank);
  }
}

std::vector<Link> Forum::Links(int size) {
  std::vector<Link> links;
  for (int rank = 1; rank < size; ++rank)
    links.insert(links.end(), {{rank, ParentOf(rank)}, {ParentOf(rank), rank}});
  std::ranges::sort(links);
  return links;
}

absl::Status Forum::Send(absl::Span<const char> bytes, int peer) {
  const at::Tensor copy = HostBytes(bytes.size());
  std::memcpy(copy.mutable_data_ptr(), bytes.data(), bytes.size());
  PIPELOOM_ASSIGN_OR_RETURN(
      pending_.emplace_back(),
      hosts_->Post({{Transfer::Direction::kSend, peer, copy}}));
  return absl::OkStatus();
}

absl::Status Forum::Receive(const at::Tensor& buffer, int peer) {
  PIPELOOM_ASSIGN_OR_RETURN(
      pending_.emplace_back(),
      hosts_->Post({{Transfer::Direction::kRecv, peer, buffer}}));
  return absl::OkStatus();
}

absl::Status Forum::Combine(absl::Span<char> bytes, bool hears_children,
                            const Merge& from_child, const Merge& from_parent) {
  const int rank = group_.rank();
  if (group_.size() == 1) return absl::OkStatus();
  if (hosts_ == nullptr) {
    PIPELOOM_ASSIGN_OR_RETURN(
        const std::vector<std::string> all,
        AllGather({bytes.data(), bytes.size()}, group_, streams_));
    for (const std::string& each : all) {
      TORCH_CHECK(each.size() == bytes.size(),
                  "a peer sent something else; does every rank make the same "
                  "calls?");
      if (&each == all.data()) {
        std::ranges::copy(each, bytes.data());
      } else {
        from_child(bytes.data(), each.data());
      }
    }
    return absl::OkStatus();
  }
  // The children's buffers, and then the parent's.
  Tensors heard;
  const size_t first = pending_.size();
  for (int child : children_)
    PIPELOOM_RETURN_IF_ERROR(
        Receive(heard.emplace_back(HostBytes(bytes.size())), child));
  if (rank != 0) {
    PIPELOOM_RETURN_IF_ERROR(
        Receive(heard.emplace_back(HostBytes(bytes.size())), ParentOf(rank)));
  }
  for (size_t index = 0; hears_children && index < children_.size(); ++index) {
    PIPELOOM_RETURN_IF_ERROR(Await(pending_[first + index]));
    from_child(bytes.data(), BytesOf(heard[index]));
  }
  if (rank != 0) {
    PIPELOOM_RETURN_IF_ERROR(Send(bytes, ParentOf(rank)));
    PIPELOOM_RETURN_IF_ERROR(Await(pending_[first + children_.size()]));
    from_parent(bytes.data(), BytesOf(heard.back()));
  }
  for (int child : children_) PIPELOOM_RETURN_IF_ERROR(Send(bytes, child));
  return absl::OkStatus();
}

absl::Status Forum::Pool(Ballot& ballot, bool hears_children) {
  Ballot theirs;
  const Merge from_child = [&](char* /*ours*/, const char* bytes) {
    std::memcpy(&theirs, bytes, sizeof theirs);
    ballot.Add(theirs);
  };
  // A parent that only follows has not heard our votes.
  const Merge from_parent = [&](char* ours, const char* bytes) {
    from_child(ours, bytes);
    ballot.sums = theirs.sums;
  };
  return Combine({reinterpret_cast<char*>(&ballot), sizeof ballot},
                 hears_children, from_child, from_parent);
}

absl::Status Forum::Meet(Ballot& ballot) {
  return Pool(ballot, /*hears_children=*/true);
}

absl::Status Forum::Follow(Ballot& ballot) {
  return Pool(ballot, /*hears_children=*/false);
}

absl::Status Forum::Adjourn() {
  for (std::unique_ptr<Pending>& pending : pending_)
    PIPELOOM_RETURN_IF_ERROR(Await(pending));
  pending_.clear();
  return absl::OkStatus();
}

absl::Status Forum::Broadcast(std::string& bytes, int source) {
  if (group_.rank() != source) std::ranges::fill(bytes, 0);
  const Merge either = [&](char* ours, const char* theirs) {
    std::transform(ours, ours + bytes.size(), theirs, ours, std::bit_or());
  };
  return Combine(absl::MakeSpan(bytes), true, either, either);
}

absl::Status Forum::Unite(std::set<std::string>& lines) {
  std::set<std::string> unheard = lines;
  while (true) {
    std::string bytes = absl::StrJoin(unheard, "\n");
    Ballot ballot;
    Votes& sizes = ballot.votes[0];
    sizes.Cast(static_cast<double>(bytes.size()), group_.rank());
    PIPELOOM_RETURN_IF_ERROR(Meet(ballot));
    if (sizes.high == 0) return Adjourn();
    bytes.resize(static_cast<size_t>(sizes.high));
    PIPELOOM_RETURN_IF_ERROR(Broadcast(bytes, sizes.high_rank));
    for (const auto line : absl::StrSplit(bytes, '\n'))
      unheard.erase(*lines.emplace(line.data(), line.size()).first);
  }
}

}  // namespace pipeloom::internal
