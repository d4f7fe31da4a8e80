// Vectors of bytes, four to a lane, and their products, which are exact.
#pragma once
#include "vec.h"

typedef int16_t svec __attribute__((vector_size(4 * LANES)));

// Signed weights are kept with this added, where the instruction wants them unsigned.
#if defined(__AVX512VNNI__) && LANES == 16
#define BIAS 128
#else
#define BIAS 0
#endif

// Before VNNI, x86 multiplies bytes into narrow sums, of which a lane holds two of 16 bits, and
// takes a second multiplication to widen them. Other processors have `add_dots`. These are in
// assembly to keep them in order, or compilers postpone the additions and spill their terms.
#if !BIAS && (defined(__AVX2__) && LANES == 8 || defined(__AVX512BW__) && LANES == 16)
#define HAS_NARROW_SUMS 1
#define INSTRUCTION(name, mnemonic)                                          \
  INLINE ivec name(ivec a, ivec b) {                                         \
    __asm__ volatile(mnemonic " %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));     \
    return a;                                                                \
  }
// `a` has unsigned bytes. A lane's low half sums its first two products, its high half the others.
INSTRUCTION(narrow_dots, "vpmaddubsw")
INSTRUCTION(add_narrow, "vpaddw")  // Each half wraps around by itself.
INSTRUCTION(add_wide, "vpaddd")
INSTRUCTION(flip_bits, "vxorps")
INSTRUCTION(dots_of_halves, "vpmaddwd")
INLINE ivec widen(ivec narrow) { return dots_of_halves(narrow, (ivec){0} + 0x10001); }
#else
#define HAS_NARROW_SUMS 0

// sum + the dot product of each lane's four weights and four inputs. No input is -128.
INLINE ivec add_dots(ivec sum, ivec weights, ivec x) {
#if BIAS
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));  // or compilers copy the sums
  return sum;
#elif defined(__ARM_FEATURE_DOTPROD) && LANES == 4
  return (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
#else
  svec even = ((svec)((uvec)weights << 8) >> 8) * ((svec)((uvec)x << 8) >> 8);
  ivec pairs = (ivec)(even + ((svec)weights >> 8) * ((svec)x >> 8));
  return sum + ((ivec)((uvec)pairs << 16) >> 16) + (pairs >> 16);
#endif
}
#endif

// Stores the low byte of each lane.
INLINE void store_low_bytes(void *p, ivec x) {
#if defined(__AVX2__) && LANES == 8
  __m256i bytes = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  __m128i low = _mm256_castsi256_si128(bytes), high = _mm256_extracti128_si256(bytes, 1);
  _mm_storel_epi64(p, _mm_unpacklo_epi32(low, high));
#else
  typedef int8_t narrow __attribute__((vector_size(LANES)));
  narrow bytes = __builtin_convertvector(x, narrow);
  memcpy(p, &bytes, sizeof bytes);
#endif
}

// It is not inlined, since its many copies would double the time to compile.
static __attribute__((noinline, unused)) ivec look_up_by_byte(ivec table, ivec codes) {
  uint8_t levels[sizeof table], bytes[sizeof codes];
  store(levels, (vec)table);
  store(bytes, (vec)codes);
  for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = levels[bytes[i]];
  return (ivec)load(bytes);
}

// Each byte, from 0 to 15, chooses among 16 bytes, which `table` holds over and over.
INLINE ivec look_up(ivec table, ivec codes) {
#if defined(__AVX512BW__) && LANES == 16
  return (ivec)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(__AVX2__) && LANES == 8
  return (ivec)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(__aarch64__) && LANES == 4
  return (ivec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  return look_up_by_byte(table, codes);
#endif
}

INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }

// These three widen LANES numbers.
INLINE ivec load_int8(const void *p) {
#if defined(__AVX512F__) && LANES == 16
  return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(p));
#elif defined(__AVX2__) && LANES == 8
  return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p));
#else
  int8_t bytes __attribute__((vector_size(LANES)));
  memcpy(&bytes, p, sizeof bytes);
  return __builtin_convertvector(bytes, ivec);
#endif
}

INLINE vec load_bfloat16(const void *p) {
#if defined(__AVX512F__) && LANES == 16
  return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16);
#elif defined(__AVX2__) && LANES == 8
  return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16);
#else
  uint16_t halves __attribute__((vector_size(2 * LANES)));
  memcpy(&halves, p, sizeof halves);
  return (vec)(__builtin_convertvector(halves, uvec) << 16);
#endif
}

// FP8 with four bits of exponent, which must not be NaN. Moved up by seven bits, it is the float16
// of 1/256 of its value.
INLINE vec load_e4m3(const void *p) {
#if defined(__AVX512F__) && LANES == 16
  __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7);
  return _mm512_cvtph_ps(halves & _mm256_set1_epi16(~0x4000)) * 256.0f;
#elif defined(__F16C__) && LANES == 8
  __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(p)), 7);
  return _mm256_cvtph_ps(halves & _mm_set1_epi16(~0x4000)) * 256.0f;
#else
  ivec bytes = load_int8(p), size = bytes & 127;
  vec value = choose(size < 8, to_floats(size) * 0x1p-9f, (vec)((size + (120 << 3)) << 20));
  return (vec)((ivec)value | (bytes & INT32_MIN));
#endif
}
