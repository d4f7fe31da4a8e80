// Vectors of floats, as wide as the instruction set that this file is compiled for.
//
// The build turns floating-point contraction off, so `fmadd` is the only place where a product
// and a sum fuse. One expression then rounds the same way in every loop shape that uses it.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// LANES may be set from outside, to check a width that the processor at hand does not have.
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec load(const void *p) {
  vec v;
  memcpy(&v, p, sizeof v);
  return v;
}

INLINE void store(void *p, vec v) { memcpy(p, &v, sizeof v); }

// The first `n` floats at most; missing lanes are zero.
INLINE vec load_upto(const float *p, i64 n) {
  if (__builtin_expect(n >= LANES, 1)) return load(p);
  float lanes[LANES] = {0};
  for (i64 i = 0; i < n; i++) lanes[i] = p[i];
  return load(lanes);
}

INLINE void store_upto(float *p, vec v, i64 n) {
  if (__builtin_expect(n >= LANES, 1)) {
    store(p, v);
    return;
  }
  float lanes[LANES];
  store(lanes, v);
  for (i64 i = 0; i < n; i++) p[i] = lanes[i];
}

INLINE vec fmadd(vec a, vec b, vec c) {
#if defined(__AVX512F__) && LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && LANES == 4
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE vec choose(ivec mask, vec yes, vec no) {
  return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec vmax(vec a, vec b) {
#if defined(__AVX2__) && LANES == 8
  return _mm256_max_ps(a, b);
#else
  return choose(a > b, a, b);
#endif
}

INLINE ivec lane_numbers(void) {
  ivec numbers;
  UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

// Lane `i` of the result is lane `i ^ distance`.
INLINE vec exchange(vec v, const int distance) {
#ifdef __clang__
  vec other;
  UNROLL for (int i = 0; i < LANES; i++) other[i] = v[i ^ distance];
  return other;
#else
  return __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
}

INLINE float sum_lanes(vec v) {
  UNROLL for (int half = LANES / 2; half; half /= 2) v += exchange(v, half);
  return v[0];
}

INLINE float max_lanes(vec v) {
  UNROLL for (int half = LANES / 2; half; half /= 2) v = vmax(exchange(v, half), v);
  return v[0];
}

// e^x for x <= 0, to about one unit in the last place: 1 at 0, and 0 below -88. NaN stays NaN.
INLINE vec exp_negative(vec x) {
  const float round = 12583039.0f;  // 1.5 * 2^23 + 127: adding it leaves a biased exponent
  x = vmax(splat(-88.0f), x);
  vec shifted = fmadd(x, splat(1.44269504f), splat(round));
  vec n = shifted - round;
  vec r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x));
  vec p = fmadd(splat(1.38146e-3f), r, splat(8.36871e-3f));
  p = fmadd(p, r, splat(4.166839e-2f));
  p = fmadd(p, r, splat(1.6666521e-1f));
  p = fmadd(p, r, splat(4.9999994e-1f));
  p = fmadd(p, r, splat(1.0f));
  p = fmadd(p, r, splat(1.0f));
  return p * (vec)((uvec)shifted << 23);
}

INLINE vec sigmoid(vec x) {
  vec e = exp_negative((vec)((uvec)x | 0x80000000u));
  return choose(x < 0.0f, e, splat(1.0f)) / (1.0f + e);
}

INLINE uint16_t to_bfloat16(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return x != x ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// How weights or KV are stored, as in `native.py`.
// PAIRS is bfloat16 with two columns in the place of each float32.
enum { FLOAT32, BFLOAT16, FLOAT16, PAIRS, BYTES, FLOAT8, NIBBLES, NIBBLES_BY_16,
       TWO_BITS, THREE_BITS, FOUR_BITS, FIVE_BITS, SIX_BITS, FORMATS };

// KV is FLOAT32, BFLOAT16, or one of these, which `kv.h` describes.
enum { KV_INT8 = 16, KV_FP8, KV_FORMATS };

INLINE i64 size_of(int format) {
  return format >= KV_INT8 ? 1 : format == FLOAT32 || format == PAIRS ? 4 : 2;
}

INLINE float from_float16(uint16_t half) {
  uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
  uint32_t bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  float x;
  memcpy(&x, &bits, sizeof x);
  if (!exponent) x = (float)fraction * 0x1p-24f;
  return half >> 15 ? -x : x;
}

INLINE vec load_float16(const void *p) {
#if defined(__AVX512F__) && LANES == 16
  return _mm512_cvtph_ps(_mm256_loadu_si256(p));
#elif defined(__F16C__) && LANES == 8
  return _mm256_cvtph_ps(_mm_loadu_si128(p));
#elif defined(__aarch64__) && LANES == 4
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
#else
  float lanes[LANES];
  for (int i = 0; i < LANES; i++) lanes[i] = from_float16(((const uint16_t *)p)[i]);
  return load(lanes);
#endif
}

INLINE float from_bfloat16(uint16_t half) {
  uint32_t bits = (uint32_t)half << 16;
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}
