// The layout of quantised weights, whose forms `coding.py` describes.
//
// A panel has PANEL = 2 * LANES rows, and is a run of blocks. A block has its rows' scales, then
// their factors, and then the codes of each group of 32 columns. Scales and factors are
// [index][row]. Integer codes are [four columns][row], and floats are [column][row].
//
// NIBBLES index a table of levels, while FOUR_BITS and its like count up from a zero. Signed levels
// have the BIAS of `bytes.h` added.
//
// A code of less than a byte is cut into planes of 4, 2 or 1 bits, the low bits first. In a plane a
// lane serves two rows, LANES apart: the first has each byte's low nibble, and the second its high.
#pragma once
#include "bytes.h"
#include "step.h"
#include "tile.h"

#define GROUP 32           // columns, as in coding.py
#define QUADS (GROUP / 4)  // A quad is four columns, whose bytes fill a lane.

// As `Scaling` in coding.py.
enum { PLAIN, MINIMUM, ZERO_POINT, FACTORS, FACTOR_PAIRS, FACTOR_NIBBLES, E4M3, E4M3_OVER_SCALE };

INLINE int is_coded(const matrix *m) { return m->format >= BYTES; }

INLINE int bits_of(int format) {
  switch (format) {
    case BYTES: case FLOAT8: return 8;
    case SIX_BITS: return 6;
    case FIVE_BITS: return 5;
    case THREE_BITS: return 3;
    case TWO_BITS: return 2;
    default: return 4;
  }
}

INLINE int low_plane_bits(int format) { return bits_of(format) < 4 ? 2 : 4; }
INLINE int has_levels(int format) { return format == NIBBLES || format == NIBBLES_BY_16; }
INLINE int is_signed(int format) { return format == BYTES || has_levels(format); }

// A part is the columns of a group that share a factor: the whole group, or each half.
INLINE int parts_of(int format) {
  return format == NIBBLES_BY_16 || format == SIX_BITS || bits_of(format) < 4 ? 2 : 1;
}

INLINE int has_minimum(int scaling) {
  return scaling == MINIMUM || scaling == ZERO_POINT || scaling == FACTOR_PAIRS ||
         scaling == FACTOR_NIBBLES;
}

INLINE i64 code_bytes(int format) { return GROUP * PANEL * bits_of(format) / 8; }  // of a group

// These two count for one row and one block.
INLINE i64 scale_count(const matrix *m) { return 1 + has_minimum(m->scaling); }
INLINE i64 factor_count(const matrix *m) {
  i64 each = m->scaling == FACTOR_PAIRS ? 2 : m->scaling >= FACTORS;
  return each * parts_of(m->format) * m->block / GROUP;
}

INLINE i64 factors_offset(const matrix *m) {
  return scale_count(m) * PANEL * size_of(m->scale_format);
}

INLINE i64 header_bytes(const matrix *m) {
  return ceil_div(factors_offset(m) + factor_count(m) * PANEL, sizeof(vec)) * sizeof(vec);
}

INLINE i64 block_bytes(const matrix *m) {
  return header_bytes(m) + m->block / GROUP * code_bytes(m->format);
}

INLINE i64 panel_bytes(const matrix *m) {
  if (is_coded(m)) return ceil_div(m->columns, m->block) * block_bytes(m);
  return m->columns * PANEL * size_of(m->format);
}

// Four columns of a plane of `width` bits, for the panel's first or second LANES rows. Each is
// moved up by `to` bits.
INLINE ivec from_plane(const char *plane, int width, int quad, int half, int to) {
  uvec bytes = (uvec)load(plane + quad * width / 4 * sizeof(vec));
  int from = 4 * half + quad * width % 4;
  bytes = from > to ? bytes >> (from - to) : bytes << (to - from);
  return (ivec)(bytes & (((1u << width) - 1) << to) * 0x01010101u);
}

// The same columns and rows, as the bytes that are multiplied.
INLINE ivec load_codes(const int format, const char *codes, int quad, int half, ivec table) {
  if (format == BYTES) return (ivec)load(codes + (2 * quad + half) * sizeof(vec));
  int low = low_plane_bits(format), high = bits_of(format) - low;
  ivec code = from_plane(codes, low, quad, half, 0);
  if (high) code |= from_plane(codes + 2 * low * sizeof(vec), high, quad, half, low);
  return has_levels(format) ? look_up(table, code) : code;
}

INLINE ivec level_table(const matrix *m, const int format) {
  return has_levels(format) ? (ivec)((uvec)load(m->levels) ^ BIAS * 0x01010101u) : (ivec){0};
}

// What the bytes from `load_codes` exceed their levels by.
INLINE int32_t excess_of(const matrix *m) { return is_signed(m->format) ? BIAS : m->zero; }

INLINE vec load_scales(const char *p, int format) {
  return format == FLOAT32 ? load(p) : format == FLOAT16 ? load_float16(p) : load_bfloat16(p);
}

// A weight is scale * level - minimum.
typedef struct {
  vec scale, minimum;
} scaling;

// Of the first or second LANES rows. `part` counts the block's groups, or else their halves.
INLINE scaling load_scaling(const matrix *m, const char *block, i64 part, int half) {
  const int kind = m->scaling;
  const i64 size = size_of(m->scale_format);
  const char *scales = block + half * LANES * size;
  const char *factors = block + (1 + has_minimum(kind)) * PANEL * size + half * LANES;
  vec scale = load_scales(scales, m->scale_format);
  vec second = has_minimum(kind) ? load_scales(scales + PANEL * size, m->scale_format) : (vec){0};
  if (kind == ZERO_POINT) return (scaling){scale, scale * second};
  if (kind == PLAIN || kind == MINIMUM) return (scaling){scale, second};
  factors += (kind == FACTOR_PAIRS ? 2 : 1) * part * PANEL;
  if (kind == E4M3) return (scaling){load_e4m3(factors) * scale};
  if (kind == E4M3_OVER_SCALE) return (scaling){load_e4m3(factors) / scale};
  ivec factor = load_int8(factors);
  if (kind == FACTORS) return (scaling){scale * to_floats(factor)};
  ivec other = kind == FACTOR_PAIRS ? load_int8(factors + PANEL) : factor >> 4 & 15;
  if (kind == FACTOR_NIBBLES) factor &= 15;
  return (scaling){scale * to_floats(factor), second * to_floats(other)};
}
