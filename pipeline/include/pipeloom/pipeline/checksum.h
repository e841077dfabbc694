// The checksum that checkpoints hold, also for a trainer's note on its data.

#ifndef PIPELOOM_PIPELINE_CHECKSUM_H_
#define PIPELOOM_PIPELINE_CHECKSUM_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace pipeloom {

// 64-bit FNV-1a, in hexadecimal.
inline std::string Checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return absl::StrFormat("%016x", hash);
}

}  // namespace pipeloom

#endif  // PIPELOOM_PIPELINE_CHECKSUM_H_
