// What two sequences have in common, for every kind of diff.

#ifndef PIPELOOM_SUPPORT_SUBSEQUENCE_H_
#define PIPELOOM_SUPPORT_SUBSEQUENCE_H_

#include <string>
#include <vector>

namespace pipeloom {

// The indices, ascending, of a longest subsequence that rises strictly.
std::vector<int> LongestRise(const std::vector<int>& values);

// A line that moved has both places; one that came or went has -1 for the
// other.
struct LineEdit {
  int before = -1;
  int after = -1;
};

// The edits in order of their places. Of equal lines, the k-th meets the k-th.
std::vector<LineEdit> CompareLines(const std::vector<std::string>& before,
                                   const std::vector<std::string>& after);

}  // namespace pipeloom

#endif  // PIPELOOM_SUPPORT_SUBSEQUENCE_H_
