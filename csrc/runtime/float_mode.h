// How a thread's arithmetic rounds, and whether it flushes subnormal numbers to zero.
#pragma once

#include <cfenv>
#include <cstdint>

namespace msd {

// Reads the control registers itself, as fegetenv and fesetenv cost as much as a small job.
class FloatMode {
 public:
  static FloatMode of_this_thread() {
    FloatMode mode;
#if defined(__x86_64__)
    asm volatile("stmxcsr %0" : "=m"(mode.mxcsr_));
    asm volatile("fnstcw %0" : "=m"(mode.x87_control_));
    mode.mxcsr_ &= ~kExceptionFlags;
#elif defined(__aarch64__)
    asm volatile("mrs %0, fpcr" : "=r"(mode.fpcr_));
#else
    mode.rounding_ = std::fegetround();
#endif
    return mode;
  }

  // Makes it this thread's mode. Writing a register stalls the core, so only a change is written.
  void adopt() const {
    const FloatMode current = of_this_thread();
#if defined(__x86_64__)
    if (current.mxcsr_ != mxcsr_) asm volatile("ldmxcsr %0" : : "m"(mxcsr_) : "memory");
    if (current.x87_control_ != x87_control_) {
      // A flag that is left from earlier work would trap once the new mode unmasks it.
      asm volatile("fnclex; fldcw %0" : : "m"(x87_control_) : "memory");
    }
#elif defined(__aarch64__)
    if (current.fpcr_ != fpcr_) asm volatile("msr fpcr, %0" : : "r"(fpcr_) : "memory");
#else
    if (current.rounding_ != rounding_) std::fesetround(rounding_);
#endif
  }

 private:
#if defined(__x86_64__)
  // These record what has happened, and are no part of the mode.
  static constexpr uint32_t kExceptionFlags = 0x3f;
  uint32_t mxcsr_ = 0;
  uint16_t x87_control_ = 0;
#elif defined(__aarch64__)
  uint64_t fpcr_ = 0;
#else
  int rounding_ = FE_TONEAREST;
#endif
};

}  // namespace msd
