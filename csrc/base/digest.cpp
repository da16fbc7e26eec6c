#include "base/digest.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace systolic {

Digest& Digest::add(std::string_view bytes) {
  add(bytes.size());
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
    add(word);
  }
  return *this;
}

std::string Digest::hex() const { return format("{:016x}{:016x}", low_, high_); }

}  // namespace systolic
