// The integer expressions of pattern files.

#ifndef PIPELOOM_SCHEDULES_SRC_PATTERNS_EXPRESSION_H_
#define PIPELOOM_SCHEDULES_SRC_PATTERNS_EXPRESSION_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace pipeloom {

using Variables = std::map<std::string, int64_t, std::less<>>;

// C's notation: + - * / %, comparisons, && || !, ?: and parentheses, with
// min(a, b) and max(a, b). Division rounds down, and a remainder has the sign
// of its divisor.
struct Expression {
  std::string text;
  // Where `text` starts, for errors, which begin "PLACE:COLUMN: ".
  std::string place;
  int column = 1;

  // Checks the syntax, and that every name is among `variables`.
  absl::Status Check(const Variables& variables) const;

  // Also fails on division by zero, and on a value past 2^31 either way.
  absl::StatusOr<int64_t> Evaluate(const Variables& variables) const;
};

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_SRC_PATTERNS_EXPRESSION_H_
