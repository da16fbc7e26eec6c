#include "pjrt/options.h"

#include <cstdint>

namespace systolic::pjrt {
namespace {

// The two wire types of protocol buffers that the options use.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}
std::string number_field(int field, int64_t value) { return varint(field << 3) + varint(value); }
std::string bytes_field(int field, const std::string& bytes) {
  return varint(field << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string flag(const std::string& name, const std::string& value) {
  constexpr int kOverrides = 7, kKey = 1, kValue = 2;
  return bytes_field(kOverrides, bytes_field(kKey, name) + bytes_field(kValue, value));
}
std::string boolean(bool value) { return number_field(2, value); }

}  // namespace

std::string compile_options(std::string_view platform) {
  constexpr int kBuildOptions = 3, kPortable = 4, kDeviceOrdinal = 1, kReplicas = 4, kPartitions = 5;
  std::string options =
      bytes_field(kBuildOptions, number_field(kDeviceOrdinal, -1) + number_field(kReplicas, 1) +
                                     number_field(kPartitions, 1)) +
      number_field(kPortable, true);
  // Otherwise XLA drops the roundings to 16 bits that PyTorch makes.
  options += flag("xla_allow_excess_precision", boolean(false));
  // Otherwise a maximum loses NaNs.
  if (platform == "cpu") options += flag("xla_cpu_enable_fast_min_max", boolean(false));
  return options;
}

}  // namespace systolic::pjrt
