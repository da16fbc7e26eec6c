// The plugin's own trace, for XProf. It is taken if SYSTOLIC_XPROF_DIR is set. A failure is a warning.
#pragma once

#include "pjrt/tracer.h"

namespace systolic::profiler {

class XProf {
 public:
  void start();
  void stop();

 private:
  std::string directory_;
  std::unique_ptr<pjrt::Tracer> tracer_;
};

}  // namespace systolic::profiler
