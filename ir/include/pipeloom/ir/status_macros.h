// Early returns for absl::Status. Older Abseil releases have none of their own.

#ifndef PIPELOOM_IR_STATUS_MACROS_H_
#define PIPELOOM_IR_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define PIPELOOM_RETURN_IF_ERROR(expression)                                \
  do {                                                                      \
    if (absl::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)

// `target` is a declaration or an lvalue; `expression` gives a StatusOr.
#define PIPELOOM_ASSIGN_OR_RETURN(target, expression)                   \
  PIPELOOM_ASSIGN_OR_RETURN_(PIPELOOM_JOIN_(result_, __LINE__), target, \
                             expression)

// NOLINTBEGIN(bugprone-macro-parentheses): these arguments are declarations.
#define PIPELOOM_ASSIGN_OR_RETURN_(result, target, expression) \
  auto result = (expression);                                  \
  if (!result.ok()) return std::move(result).status();         \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define PIPELOOM_JOIN_(a, b) PIPELOOM_JOIN_EXPANDED_(a, b)
#define PIPELOOM_JOIN_EXPANDED_(a, b) a##b

#endif  // PIPELOOM_IR_STATUS_MACROS_H_
