#include "tests/support/environment.h"

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

namespace pipeloom::test {

std::filesystem::path SourceDir() {
  const char* folder = std::getenv("PIPELOOM_SOURCE_DIR");
  return folder != nullptr ? folder : std::filesystem::current_path();
}

std::optional<std::filesystem::path> ReferenceData() {
  std::filesystem::path folder = SourceDir().parent_path() / "shared" / "data";
  if (!std::filesystem::is_directory(folder)) return std::nullopt;
  return folder;
}

std::optional<std::filesystem::path> PyTorchSchedules() {
  const char* build = std::getenv("PIPELOOM_BUILD_DIR");
  std::filesystem::path folder =
      (build != nullptr ? build : SourceDir() / "build") / "tests/pytorch";
  if (!std::filesystem::is_directory(folder)) return std::nullopt;
  return folder;
}

int Seeds(int quick) {
  const char* seeds = std::getenv("PIPELOOM_SEEDS");
  return seeds != nullptr ? std::stoi(seeds) : quick;
}

}  // namespace pipeloom::test
