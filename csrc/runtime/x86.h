// Asks an x86-64 processor what it can do.
#pragma once

#include <cpuid.h>

#include <cstdint>

namespace msd {

struct CpuidLeaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Zeros for a leaf that the processor lacks.
inline CpuidLeaf cpuid(unsigned leaf, unsigned subleaf) {
  CpuidLeaf found;
  __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
  return found;
}

inline bool has_bit(uint64_t bits, int bit) { return bits >> bit & 1; }

// The registers that the system saves when it switches threads, as the bits of XCR0.
inline unsigned saved_state() {
  constexpr int kOsXsave = 27;
  if (!has_bit(cpuid(1, 0).ecx, kOsXsave)) return 0;
  unsigned enabled, upper_half;
  asm volatile("xgetbv" : "=a"(enabled), "=d"(upper_half) : "c"(0));
  return enabled;
}

}  // namespace msd
