// Compiling for a TPU that is not there.
#pragma once

#include <cstdint>
#include <string>

#include "pjrt/plugin.h"

namespace systolic::pjrt {

// What the TPU's compiler says of a program.
struct Report {
  double flops = 0;
  double bytes_accessed = 0;
  int64_t argument_bytes = 0;
  int64_t output_bytes = 0;
  int64_t aliased_bytes = 0;
  int64_t temporary_bytes = 0;
  int64_t peak_bytes = 0;
};

class Topology {
 public:
  // A name such as "v6e:2x2". The result lives as long as the process.
  static const Topology& named(const std::string& name);

  const std::string& name() const { return name_; }
  // Throws the compiler's refusal.
  Report compile(const std::string& text) const;

 private:
  explicit Topology(std::string name);

  std::string name_;
  const Plugin& plugin_;
  PJRT_TopologyDescription* description_;
};

}  // namespace systolic::pjrt
