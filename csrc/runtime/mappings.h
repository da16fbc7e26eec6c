// The CPU plugin maps memory for each kernel of an executable, and aborts when Linux allows the process no
// more mappings. So the programs in memory are bounded by those too.
#pragma once

#include <cstddef>

namespace systolic::runtime {

// Call for each new program. Whether the process has over half of the mappings that it may. Counting them is
// slow, so that is done only once enough instructions have come.
bool are_mappings_scarce(size_t new_instructions);

}  // namespace systolic::runtime
