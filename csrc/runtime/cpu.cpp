#include "runtime/cpu.h"

#include "runtime/amx.h"
#include "runtime/system.h"

#if defined(__x86_64__)
#include "runtime/x86.h"
#endif

namespace msd {

std::vector<IsaLevel> isa_levels() {
#if defined(__x86_64__)
  // __builtin_cpu_supports needs a library that not every compiler for Windows has.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe0;
  constexpr int kFma = 12, kBmi = 3, kAvx2 = 5, kBmi2 = 8;
  constexpr int kF = 16, kDq = 17, kCd = 28, kBw = 30, kVl = 31, kVnni = 11;
  const unsigned saved = saved_state();
  const CpuidLeaf extended = cpuid(7, 0);
  auto has = [&](auto... bits) { return (has_bit(extended.ebx, bits) && ...); };
  const bool avx2 =
      (saved & kYmmState) == kYmmState && has_bit(cpuid(1, 0).ecx, kFma) && has(kAvx2, kBmi, kBmi2);
  const bool avx512 = avx2 && (saved & kZmmState) == kZmmState && has(kF, kBw, kCd, kDq, kVl);
  const bool vnni = avx512 && has_bit(extended.ecx, kVnni);
  return {{"baseline", true},
          {"avx2", avx2},
          {"avx512", avx512},
          {"avx512vnni", vnni},
          {"avx512amx", vnni && has_amx()}};
#elif defined(__aarch64__)
  return {{"neon", true}, {"neondot", system::has_dot_products()}};
#else
  return {{"baseline", true}};
#endif
}

bool has_separate_adders() {
#if defined(__x86_64__)
  // AMD's cores from Zen 3 on. Before it, a multiply-add borrowed a register port from an adder.
  constexpr unsigned kZen3Family = 0x19;
  const unsigned version = cpuid(1, 0).eax;
  const unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
  return cpuid(0, 0).ebx == signature_AMD_ebx && family >= kZen3Family;
#else
  return false;
#endif
}

}  // namespace msd
