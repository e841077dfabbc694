// SplitMix64. Unlike the standard distributions, it gives the same numbers with
// every standard library.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_RANDOM_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_RANDOM_H_

#include <cstdint>

namespace pipeloom::tuner {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Bits() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  // From 0 up to, but not including, `count`.
  int Below(int count) {
    return static_cast<int>((Bits() >> 32) * count >> 32);
  }
  double Between(double low, double high) {
    return low + ((high - low) * static_cast<double>(Bits() >> 11) * 0x1p-53);
  }
  bool Chance(double probability) { return Between(0, 1) < probability; }

 private:
  uint64_t state_;
};

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_RANDOM_H_
