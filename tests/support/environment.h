// Where tests find files, and how much of a seeded test they run.

#ifndef PIPELOOM_TESTS_SUPPORT_ENVIRONMENT_H_
#define PIPELOOM_TESTS_SUPPORT_ENVIRONMENT_H_

#include <filesystem>
#include <optional>

namespace pipeloom::test {

// The root of the checkout.
std::filesystem::path SourceDir();

// The reference data beside the checkout. Tests that read it skip without it.
std::optional<std::filesystem::path> ReferenceData();

// The CSV files that the installed PyTorch wrote, if the build has one.
std::optional<std::filesystem::path> PyTorchSchedules();

// The number of seeds to try: $PIPELOOM_SEEDS, or else the `quick` share.
int Seeds(int quick);

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_SUPPORT_ENVIRONMENT_H_
