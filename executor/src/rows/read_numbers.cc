#include "executor/src/rows/read_numbers.h"

#include <array>
#include <cmath>

namespace pipeloom::internal {
namespace {

constexpr size_t kMostReads = 4;
constexpr std::array kEpsilons = {0.0,  1e-12, 1e-8, 1e-7,
                                  1e-6, 1e-5,  1e-4, 1e-3};

bool IsMadeOf(double number, double read) {
  for (const double epsilon : kEpsilons) {
    for (const double base : {read + epsilon, std::sqrt(read + epsilon),
                              std::sqrt(read) + epsilon}) {
      if (IsShortNumber(number * base) || IsShortNumber(number / base))
        return true;
    }
  }
  return false;
}

}  // namespace

void ReadNumbers::Add(double number, const RowCause& cause) {
  // One with few bits may well be a constant's inverse.
  if (!std::isnormal(number) || IsShortNumber(number) ||
      IsShortNumber(1 / number) || number == std::round(number))
    return;
  if (reads_.size() == kMostReads) reads_.pop_front();
  reads_.emplace_back(
      number,
      std::make_shared<const RowCause>(RowCause{
          .text =
              cause.text +
              ", and once the host has read that, it comes back as a number"}));
}

std::shared_ptr<const RowCause> ReadNumbers::CauseIn(
    const OperatorCall& op) const {
  if (reads_.empty()) return nullptr;
  for (const double number : op.Numbers()) {
    if (IsShortNumber(number)) continue;
    for (const auto& [read, cause] : reads_) {
      if (IsMadeOf(number, read) || IsMadeOf(std::exp(number), read))
        return cause;
    }
  }
  return nullptr;
}

}  // namespace pipeloom::internal
