#include "runtime/cpu.h"

#include "runtime/amx.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace msd {

std::vector<IsaLevel> isa_levels() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  return {{"baseline", true},
          {"avx2", avx2},
          {"avx512", avx512},
          {"avx512vnni", vnni},
          {"avx512amx", vnni && has_amx()}};
#elif defined(__aarch64__) && defined(__linux__)
  return {{"neon", true}, {"neondot", (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0}};
#elif defined(__aarch64__)
  return {{"neon", true}, {"neondot", false}};
#else
  return {{"baseline", true}};
#endif
}

}  // namespace msd
