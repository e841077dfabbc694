// The device files of estimate.h.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/parse_file.h"
#include "pipeloom/ir/estimate.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr char kDeviceFormat[] = "pipeloom.device";
constexpr int kDeviceVersion = 1;

constexpr std::pair<const char*, double DeviceSpeeds::*> kDeviceFields[] = {
    {"matmul_tflops", &DeviceSpeeds::matmul_tflops},
    {"attention_tflops", &DeviceSpeeds::attention_tflops},
    {"memory_gb_per_s", &DeviceSpeeds::memory_gb_per_s},
    {"devices_per_node", &DeviceSpeeds::devices_per_node},
    {"node_gb_per_s", &DeviceSpeeds::node_gb_per_s},
    {"node_latency_ms", &DeviceSpeeds::node_latency_ms},
    {"network_gb_per_s", &DeviceSpeeds::network_gb_per_s},
    {"network_latency_ms", &DeviceSpeeds::network_latency_ms},
    {"message_overhead_ms", &DeviceSpeeds::message_overhead_ms},
    {"host_gb_per_s", &DeviceSpeeds::host_gb_per_s}};

// The A100's are set by published runs. The others' are the same shares of the
// data sheet's for memory and links, and lower ones for arithmetic, which their
// power limit holds back.
std::vector<DeviceSpeeds> KnownDevices() {
  return {{"A100", 240, 100, 1700, 8, 200, 0.02, 23, 0.04, 0.3, 6},
          {"H100", 650, 400, 2800, 8, 300, 0.02, 46, 0.04, 0.3, 12},
          {"H200", 650, 400, 4000, 8, 300, 0.02, 46, 0.04, 0.3, 12}};
}

}  // namespace

absl::StatusOr<DeviceSpeeds> ParseDevice(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const nlohmann::json json, ParseJson(bytes));
  if (!json.contains("format") || json["format"] != kDeviceFormat) {
    return absl::InvalidArgumentError(absl::StrCat(
        R"(this is not a device file, which has "format": ")", kDeviceFormat,
        "\"; `pipeloom estimate --print-device` writes one"));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(json, kDeviceVersion));
  std::vector<std::string_view> known = {"format", "version", "name"};
  for (const auto& field : kDeviceFields) known.emplace_back(field.first);
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(json, known));
  const nlohmann::json name = json.value("name", nlohmann::json("the device"));
  if (!name.is_string())
    return absl::InvalidArgumentError("\"name\" must be a string");
  DeviceSpeeds device = {name.get<std::string>()};
  for (const auto& [key, member] : kDeviceFields) {
    if (!json.contains(key))
      return absl::InvalidArgumentError(Quoted(key) + " is missing");
    PIPELOOM_ASSIGN_OR_RETURN(const double value,
                              JsonNumber(json[key], Quoted(key)));
    const bool is_count = member == &DeviceSpeeds::devices_per_node;
    const double least = is_count                                 ? 1
                         : std::string_view(key).ends_with("_ms") ? 0
                                                                  : 1e-6;
    constexpr double kMost = 65'536;
    if (value < least || value > kMost ||
        (is_count && value != std::floor(value))) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s is %g, and must be a %snumber from %g to %g", Quoted(key), value,
          is_count ? "whole " : "", least, kMost));
    }
    device.*member = value;
  }
  return device;
}

absl::StatusOr<DeviceSpeeds> LoadDevice(std::string_view name_or_path) {
  const std::string given(name_or_path);
  for (const DeviceSpeeds& device : KnownDevices()) {
    if (device.name == absl::AsciiStrToUpper(given)) return device;
  }
  std::error_code ignored;
  if (given == "-" || std::filesystem::exists(given, ignored))
    return ParseFile(given, ParseDevice);
  return absl::NotFoundError(
      absl::StrCat("the device ", Quoted(given),
                   " is no file, and none of a100, h100 and h200"));
}

std::string SerializeDevice(const DeviceSpeeds& device) {
  nlohmann::json json = {{"format", kDeviceFormat},
                         {"version", kDeviceVersion},
                         {"name", device.name}};
  for (const auto& [key, member] : kDeviceFields) {
    const double value = device.*member;
    json[key] = value;
    if (value == std::floor(value)) json[key] = static_cast<int64_t>(value);
  }
  return DumpJson(json);
}

}  // namespace pipeloom
