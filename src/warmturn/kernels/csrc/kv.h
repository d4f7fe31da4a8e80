// Quantised KV: a byte for each value, and a bfloat16 scale for each token and head. `kv.py`
// rounds in the same way.
#pragma once
#include "vec.h"

#define MOST_HEAD_DIM 1024  // as in model/attention.py
#define LEAST_SCALE 0x1p-100f

// `load_kv_codes` reads fp8 as float16, whose exponent has a bias that is larger by 8.
#define FP8_FACTOR 256.0f

INLINE int is_quantised_kv(i64 format) { return format == KV_INT8 || format == KV_FP8; }

INLINE uint32_t float_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

// The scale that takes the largest of x to the largest code. It is NaN if any of x is.
INLINE uint16_t scale_for(const float *x, i64 n, i64 format) {
  uint32_t top = 0;
  for (i64 i = 0; i < n; i++) {
    uint32_t size = float_bits(x[i]) & 0x7fffffff;
    top = size > top ? size : top;
  }
  float scale;
  memcpy(&scale, &top, sizeof scale);
  scale /= format == KV_INT8 ? 127.0f : 448.0f;
  return to_bfloat16(scale < LEAST_SCALE ? LEAST_SCALE : scale);
}

// Adding 1.5 * 2^23 rounds to a whole number, with ties to even, and leaves it in the low bits.
INLINE uint8_t to_int8(float x) { return (uint8_t)float_bits(x + 0x1.8p23f); }

// E4M3, with ties to even, for x below 464 in size. Below 2^-6 its steps are all 2^-9.
INLINE uint8_t to_fp8(float x) {
  uint32_t size = float_bits(x) & 0x7fffffff;
  uint8_t normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
  uint8_t code = fabsf(x) < 0x1p-6f ? to_int8(fabsf(x) * 0x1p9f) : normal;
  return code | (float_bits(x) >> 24 & 0x80);
}

// Rounds `n` values to a format of KV, and writes them `stride` values apart.
INLINE void put_values(i64 format, char *to, i64 stride, const float *x, i64 n, float scale) {
  if (format == BFLOAT16)
    for (i64 i = 0; i < n; i++) ((uint16_t *)to)[i * stride] = to_bfloat16(x[i]);
  else if (format == FLOAT32)
    for (i64 i = 0; i < n; i++) ((float *)to)[i * stride] = x[i];
  else if (format == KV_INT8)
    for (i64 i = 0; i < n; i++) to[i * stride] = to_int8(x[i] / scale);
  else
    for (i64 i = 0; i < n; i++) to[i * stride] = to_fp8(x[i] / scale);
}

typedef int8_t byte_lanes __attribute__((vector_size(LANES)));
typedef int16_t short_lanes __attribute__((vector_size(2 * LANES)));
typedef uint16_t half_lanes __attribute__((vector_size(2 * LANES)));

// LANES codes as floats. Those of fp8 are too small by FP8_FACTOR.
INLINE vec load_kv_codes(const int format, const void *p) {
#if defined(__AVX512F__) && LANES == 16
  __m128i codes = _mm_loadu_si128(p);
  if (format == KV_INT8) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes));
  half_lanes halves = (half_lanes)_mm256_cvtepi8_epi16(codes);
#elif defined(__AVX2__) && LANES == 8
  __m128i codes = _mm_loadl_epi64(p);
  if (format == KV_INT8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes));
  half_lanes halves = (half_lanes)_mm_cvtepi8_epi16(codes);
#else
  byte_lanes codes;
  memcpy(&codes, p, sizeof codes);
  short_lanes shorts = __builtin_convertvector(codes, short_lanes);
  if (format == KV_INT8) return __builtin_convertvector(__builtin_convertvector(shorts, ivec), vec);
  half_lanes halves = (half_lanes)shorts;
#endif
  halves = halves << 7 & 0xbfff;  // The sign stays in the top bit alone.
  return load_float16(&halves);
}

// What LANES tokens' results of `load_kv_codes` are to be multiplied by.
INLINE vec load_kv_scales(const int format, const void *p) {
  half_lanes halves;
  memcpy(&halves, p, sizeof halves);
  vec scales = (vec)(__builtin_convertvector(halves, uvec) << 16);
  return format == KV_FP8 ? scales * FP8_FACTOR : scales;
}
