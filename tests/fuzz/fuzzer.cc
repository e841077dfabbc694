// libFuzzer's entry point. tests/fuzz/run builds and starts it.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const kTarget = std::getenv("PIPELOOM_FUZZ_TARGET");
  const std::string_view target = kTarget == nullptr ? "" : kTarget;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  if (target != "other") pipeloom::fuzz::FuzzSchedule(bytes);
  if (target != "schedule") pipeloom::fuzz::FuzzOtherFiles(bytes);
  return 0;
}
