// The largest schedules and files that pipeloom takes. Past these, readers and
// the verifier refuse before they allocate anything of that size.

#ifndef PIPELOOM_IR_LIMITS_H_
#define PIPELOOM_IR_LIMITS_H_

#include <cstdint>

namespace pipeloom {

inline constexpr int kMaxRanks = 65'536;
inline constexpr int kMaxStages = 262'144;
inline constexpr int kMaxMicrobatches = 16'777'216;
inline constexpr int kMaxActions = 50'000'000;
// Edges between stages, skip connections included, times microbatches.
inline constexpr int kMaxHandovers = 50'000'000;
inline constexpr int64_t kMaxFileBytes = int64_t{1} << 30;

}  // namespace pipeloom

#endif  // PIPELOOM_IR_LIMITS_H_
