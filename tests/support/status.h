// Matchers and macros for absl::Status and absl::StatusOr.

#ifndef PIPELOOM_TESTS_SUPPORT_STATUS_H_
#define PIPELOOM_TESTS_SUPPORT_STATUS_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pipeloom::test {

inline absl::Status StatusOf(absl::Status status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches an error whose message holds `text`.
MATCHER_P(FailsWith, text, "fails with \"" + std::string(text) + "\"") {
  const absl::Status status = StatusOf(arg);
  *result_listener << "whose status is " << status;
  return !status.ok() &&
         std::string(status.message()).find(text) != std::string::npos;
}

// Returns the value, or throws, which fails the test.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

}  // namespace pipeloom::test

#define EXPECT_OK(value) \
  EXPECT_EQ(::pipeloom::test::StatusOf(value), absl::OkStatus())
#define ASSERT_OK(value) \
  ASSERT_EQ(::pipeloom::test::StatusOf(value), absl::OkStatus())

#endif  // PIPELOOM_TESTS_SUPPORT_STATUS_H_
