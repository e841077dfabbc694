#include "support/subsequence.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace pipeloom {

std::vector<int> LongestRise(const std::vector<int>& values) {
  // For each length, the subsequence that ends lowest.
  std::vector<int> ends, lasts, previous(values.size());
  for (int i = 0; i < values.size(); ++i) {
    const size_t length =
        !ends.empty() && ends.back() < values[i]
            ? ends.size()
            : std::ranges::lower_bound(ends, values[i]) - ends.begin();
    if (length == ends.size()) {
      ends.emplace_back();
      lasts.emplace_back();
    }
    ends[length] = values[i];
    lasts[length] = i;
    if (length > 0) previous[i] = lasts[length - 1];
  }
  for (size_t length = lasts.size(); length > 1; --length)
    lasts[length - 2] = previous[lasts[length - 1]];
  return lasts;
}

std::vector<LineEdit> CompareLines(const std::vector<std::string>& before,
                                   const std::vector<std::string>& after) {
  std::unordered_map<std::string_view, std::vector<int>> places;
  for (int i = static_cast<int>(before.size()) - 1; i >= 0; --i)
    places[before[i]].push_back(i);
  std::vector<int> match(after.size(), -1), matched;
  std::vector<bool> found(before.size()), kept(before.size());
  for (int i = 0; i < after.size(); ++i) {
    std::vector<int>& left = places[after[i]];
    if (left.empty()) continue;
    matched.push_back(match[i] = left.back());
    found[left.back()] = true;
    left.pop_back();
  }
  for (const int i : LongestRise(matched)) kept[matched[i]] = true;
  std::vector<LineEdit> edits;
  int old = 0;
  for (int i = 0; i <= after.size(); ++i) {
    for (; old < before.size() && !kept[old]; ++old) {
      if (!found[old]) edits.push_back({old, -1});
    }
    if (i == after.size()) break;
    if (match[i] >= 0 && kept[match[i]]) {
      ++old;
    } else {
      edits.push_back({match[i], i});
    }
  }
  return edits;
}

}  // namespace pipeloom
