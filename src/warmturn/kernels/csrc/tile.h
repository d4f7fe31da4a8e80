// The inner loop of attention and of unquantised products: a few rows times a panel of columns.
//
// Each output is one chain of multiply-adds in order of depth. Its value therefore does not
// depend on the shape of the tile that computes it.
#pragma once
#include "kv.h"
#include "vec.h"

#define PANEL (2 * LANES)

#define MOST_ROWS 8
#ifndef TILE_ROWS
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_ROWS MOST_ROWS  // 32 vector registers
#else
#define TILE_ROWS 6
#endif
#endif

// How many bytes ahead a single pass over the weights fetches, and which cache they go to.
// These were measured on Zen 4 and on Zen 3, whose own prefetchers differ.
#ifdef __AVX512F__
enum { AHEAD = 4096, LOCALITY = 3 };
#else
enum { AHEAD = 2048, LOCALITY = 2 };
#endif

// SPECIALISE copies the inline function `name(rows, format, tile)` with the first two as
// constants, so that the sums stay in registers. BY_HEIGHT lists the copies, by rows - 1.
#define SHAPE(name, type, rows, format)                     \
  static void name##_##rows##_##format(const type *tile) { \
    if (rows <= TILE_ROWS) name(rows, format, tile);        \
  }
#define SHAPE_NAME(name, type, rows, format) name##_##rows##_##format,
#define EACH_HEIGHT(F, name, type, f)                                             \
  F(name, type, 1, f) F(name, type, 2, f) F(name, type, 3, f) F(name, type, 4, f) \
  F(name, type, 5, f) F(name, type, 6, f) F(name, type, 7, f) F(name, type, 8, f)
#define SPECIALISE(name, type, format) EACH_HEIGHT(SHAPE, name, type, format)
#define BY_HEIGHT(name, format) [format] = {EACH_HEIGHT(SHAPE_NAME, name, , format)}

// One row's sums over a panel. With bfloat16 they are the even and the odd columns, because
// those widen with one instruction each; `in_order` sorts them.
typedef struct {
  vec first, second;
} sums;

INLINE void clear(const int rows, sums *acc) {
  UNROLL for (int r = 0; r < rows; r++) acc[r].first = acc[r].second = (vec){0};
}

// With 16 registers a tile has none to spare. Compilers spill its sums unless each is updated in
// place and in the order written, and the mask stays in memory.
#if defined(__FMA__) && LANES == 8
INLINE void add_product(vec *sum, vec a, vec b) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(*sum) : "x"(a), "x"(b));
}
INLINE vec odd_columns(vec pairs) {
  static const ivec mask = {-65536, -65536, -65536, -65536, -65536, -65536, -65536, -65536};
  vec odd;
  __asm__ volatile("vpand %2, %1, %0" : "=x"(odd) : "x"(pairs), "m"(mask));
  return odd;
}
#else
INLINE void add_product(vec *sum, vec a, vec b) { *sum = fmadd(a, b, *sum); }
INLINE vec odd_columns(vec pairs) { return (vec)((uvec)pairs & 0xffff0000u); }
#endif

// Adds one step of depth: acc[r] += a[r][k] * the panel's row at `b`.
INLINE void multiply_add(const int rows, const int format, sums *acc, const float *const *a,
                         int k, const char *b) {
  vec first = load(b), second;
  if (format == BFLOAT16) {
    second = odd_columns(first);
    first = (vec)((uvec)first << 16);
  } else if (format == FLOAT16) {
    first = load_float16(b);
    second = load_float16(b + 2 * LANES);
  } else if (is_quantised_kv(format)) {
    first = load_kv_codes(format, b);
    second = load_kv_codes(format, b + LANES);
  } else {
    second = load(b + 4 * LANES);
  }
  UNROLL for (int r = 0; r < rows; r++) {
#ifdef __AVX512BF16__
    if (format == PAIRS) {
      __m512bh pair = (__m512bh)_mm512_set1_ps(a[r][k]);
      acc[r].second = _mm512_dpbf16_ps(acc[r].second, pair, (__m512bh)second);
      acc[r].first = _mm512_dpbf16_ps(acc[r].first, pair, (__m512bh)first);
      continue;
    }
#endif
    vec x = splat(a[r][k]);
    add_product(&acc[r].second, x, second);
    add_product(&acc[r].first, x, first);
  }
}

// Adds `depth` steps, and meanwhile fetches `ahead_step` bytes for each from `ahead` onwards.
INLINE void accumulate(const int rows, const int format, sums *acc, const float *a,
                       i64 a_stride, const char *b, i64 b_stride, i64 depth, const char *ahead,
                       i64 ahead_step) {
  const float *at[MOST_ROWS], *end = a + depth;
  UNROLL for (int r = 0; r < rows; r++) at[r] = a + r * a_stride;
  for (const float *stop = end - depth % 4; at[0] < stop; ahead += 4 * ahead_step) {
    UNROLL for (int k = 0; k < 4; k++, b += b_stride) {
      // Once for each cache line. To fetch only every second line is worse than to fetch none.
      if (PANEL * size_of(format) > 64 ? ahead_step <= 64 : k * PANEL * size_of(format) % 64 == 0)
        __builtin_prefetch(ahead + k * ahead_step, 0, LOCALITY);
      multiply_add(rows, format, acc, at, k, b);
    }
    UNROLL for (int r = 0; r < rows; r++) {
      at[r] += 4;
      __asm__("" : "+r"(at[r]));  // or it becomes an offset for each row and step, on the stack
    }
  }
  for (int k = 0; k < depth % 4; k++, b += b_stride) multiply_add(rows, format, acc, at, k, b);
}

#define ZIP2(i) i, i + LANES, i + 1, i + 1 + LANES
#if LANES == 4
#define ZIP(i) ZIP2(i)
#elif LANES == 8
#define ZIP(i) ZIP2(i), ZIP2(i + 2)
#else
#define ZIP(i) ZIP2(i), ZIP2(i + 2), ZIP2(i + 4), ZIP2(i + 6)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

INLINE sums in_order(const int format, sums s) {
  if (format != BFLOAT16) return s;
  return (sums){SHUFFLE(s.first, s.second, ZIP(0)), SHUFFLE(s.first, s.second, ZIP(LANES / 2))};
}
