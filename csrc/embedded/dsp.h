/* The DSP instructions of the Cortex-M4, M7, M33 and later, which work on pairs of int16 in one
 * register. For any other processor they are spelled in C, so that the code can be tested there. */
#ifndef MSD_EMBEDDED_DSP_H
#define MSD_EMBEDDED_DSP_H

#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "these kernels are little-endian; export for the portable target instead"
#endif

#if defined(__GNUC__)
#define DSP_INLINE static inline __attribute__((always_inline))
#define DSP_OUTLINE static __attribute__((noinline))
/* Keeps the compiler from loading ahead of this point, which would run it out of registers. */
#define DSP_FENCE __asm__ volatile("" ::: "memory")
#else
#define DSP_INLINE static inline
#define DSP_OUTLINE static
#define DSP_FENCE
#endif

DSP_INLINE uint32_t load_word(const void *from) {
  uint32_t word;
  memcpy(&word, from, sizeof word);
  return word;
}

DSP_INLINE uint32_t pair_of(int32_t low, int32_t high) {
  return ((uint32_t)low & 0xFFFFu) | (uint32_t)high << 16;
}

#if defined(__ARM_FEATURE_DSP) && defined(__GNUC__)

#define DSP_INSTRUCTION(text, ...)            \
  uint32_t result;                            \
  __asm__(text : "=r"(result) : __VA_ARGS__); \
  return result

DSP_INLINE uint32_t even_bytes(uint32_t x) { DSP_INSTRUCTION("sxtb16 %0, %1", "r"(x)); }
DSP_INLINE uint32_t odd_bytes(uint32_t x) { DSP_INSTRUCTION("sxtb16 %0, %1, ror #8", "r"(x)); }

DSP_INLINE uint32_t add_even_bytes(uint32_t pair, uint32_t x) {
  DSP_INSTRUCTION("uxtab16 %0, %1, %2", "r"(pair), "r"(x));
}

DSP_INLINE uint32_t add_odd_bytes(uint32_t pair, uint32_t x) {
  DSP_INSTRUCTION("uxtab16 %0, %1, %2, ror #8", "r"(pair), "r"(x));
}

DSP_INLINE uint32_t add_products(uint32_t sum, uint32_t a, uint32_t b) {
  DSP_INSTRUCTION("smlad %0, %1, %2, %3", "r"(a), "r"(b), "r"(sum));
}

DSP_INLINE uint32_t add_low_product(uint32_t sum, uint32_t a, uint32_t b) {
  DSP_INSTRUCTION("smlabb %0, %1, %2, %3", "r"(a), "r"(b), "r"(sum));
}

DSP_INLINE uint32_t add_low_by_high(uint32_t sum, uint32_t a, uint32_t b) {
  DSP_INSTRUCTION("smlabt %0, %1, %2, %3", "r"(a), "r"(b), "r"(sum));
}

DSP_INLINE uint32_t add_high_product(uint32_t sum, uint32_t a, uint32_t b) {
  DSP_INSTRUCTION("smlatt %0, %1, %2, %3", "r"(a), "r"(b), "r"(sum));
}

#else

/* Bytes 0 and 2, or 1 and 3, as a signed pair. */
DSP_INLINE uint32_t even_bytes(uint32_t x) { return pair_of((int8_t)x, (int8_t)(x >> 16)); }
DSP_INLINE uint32_t odd_bytes(uint32_t x) { return even_bytes(x >> 8); }

/* A pair plus two unsigned bytes. */
DSP_INLINE uint32_t add_even_bytes(uint32_t pair, uint32_t x) {
  return pair_of((int16_t)pair + (uint8_t)x, (int16_t)(pair >> 16) + (uint8_t)(x >> 16));
}

DSP_INLINE uint32_t add_odd_bytes(uint32_t pair, uint32_t x) {
  return add_even_bytes(pair, x >> 8);
}

DSP_INLINE uint32_t add_low_product(uint32_t sum, uint32_t a, uint32_t b) {
  return sum + (uint32_t)((int16_t)a * (int16_t)b);
}

DSP_INLINE uint32_t add_low_by_high(uint32_t sum, uint32_t a, uint32_t b) {
  return add_low_product(sum, a, b >> 16);
}

DSP_INLINE uint32_t add_high_product(uint32_t sum, uint32_t a, uint32_t b) {
  return add_low_product(sum, a >> 16, b >> 16);
}

DSP_INLINE uint32_t add_products(uint32_t sum, uint32_t a, uint32_t b) {
  return add_high_product(add_low_product(sum, a, b), a, b);
}

#endif

#endif
