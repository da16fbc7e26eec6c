// 128-bit fingerprints, fed a word at a time because that is how signatures and programs arrive.
// Caches trust a digest without comparing what it stands for. The same input gives the same digest in
// every process. It is no defence against an adversary.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace systolic {

class Digest {
 public:
  Digest& add(uint64_t word) {
    // Each step is a bijection of the state for a given word, so nothing already added is lost.
    low_ ^= word;
    high_ += fold(low_ ^ 0xe7037ed1a0b428dbULL, 0x9e3779b97f4a7c15ULL);
    low_ = (low_ << 23 | low_ >> 41) + fold(high_, 0xd6e8feb86659fd93ULL);
    return *this;
  }
  Digest& add(const Digest& other) { return add(other.low_).add(other.high_); }
  Digest& add(std::span<const int64_t> words) {
    add(words.size());
    for (int64_t word : words) add(static_cast<uint64_t>(word));
    return *this;
  }
  Digest& add(std::string_view bytes);

  uint64_t word() const { return low_; }
  std::string hex() const;
  bool operator==(const Digest&) const = default;

 private:
  static uint64_t fold(uint64_t a, uint64_t b) {
    __uint128_t product = static_cast<__uint128_t>(a) * b;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }

  uint64_t low_ = 0x243f6a8885a308d3ULL;
  uint64_t high_ = 0x13198a2e03707344ULL;
};

struct DigestHash {
  size_t operator()(const Digest& digest) const noexcept { return digest.word(); }
};

}  // namespace systolic
