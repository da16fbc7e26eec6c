// PyTorch ships fmt's headers but exports none of its code, so this file alone compiles it.
#define FMT_HEADER_ONLY
#include "base/error.h"

#include <fmt/format.h>

namespace systolic {

std::string vformat(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace systolic
