// Runs the fuzzer's seeds and everything that it has found, without libFuzzer.

#include <gtest/gtest.h>

#include <filesystem>
#include <string>

#include "pipeloom/ir/files.h"
#include "tests/fuzz/targets.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

TEST(ReplayTest, PropertiesHoldForEachInputAndItsEveryPrefix) {
  int inputs = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(SourceDir() / "tests/fuzz/inputs")) {
    const std::string bytes = Must(ReadFile(entry.path().string()));
    for (size_t size = 0; size <= bytes.size(); ++size) {
      fuzz::FuzzSchedule(bytes.substr(0, size));
      fuzz::FuzzOtherFiles(bytes.substr(0, size));
    }
    ++inputs;
  }
  EXPECT_GT(inputs, 0);
}

}  // namespace
}  // namespace pipeloom::test
