// Activations as bytes, for the products with integer codes.
//
// Each group of a row has its own scale, so no row depends on another. A term is one rounding of a
// row to bytes. With two, the second holds the rounding error of the first. The products call each
// term of each row an input. A band's bytes are [group][row][term], the order in which they are
// read. `bytes.h` says what narrow sums are, and `coded.h` what quads and parts are.
#pragma once
#include "product.h"

typedef struct {
  float scale;
  // These two have an entry for each part.
  int32_t starts[2];  // The integer sum starts here, to cancel `excess_of` or the flipped bits.
  float negated[2];   // Minus the sum of the rounded activations, to multiply the weights' minimum.
  int32_t quads[];    // Signed bytes. With `has_magnitudes`, unsigned ones and then their signs.
} input_group;

// With narrow sums one operand must be unsigned. If the weights are signed, then the activations
// give their magnitudes, and a negative one flips all the bits of its weight. The flipped weight is
// 1 short of its negative, which `starts` makes up for.
INLINE int has_magnitudes(int format) { return HAS_NARROW_SUMS && is_signed(format); }

// How many quads go into a narrow sum before it is widened. Each adds two products to its 16 bits.
// Small codes cannot overflow those, once their zero is taken off. For 4, 5 and 6 bits the largest
// sums are 2 * 8 * 15 * 127, 2 * 4 * 31 * 127 and 2 * 4 * 32 * 127. For signed codes, activations
// are scaled so that the four magnitudes in a sum add up to 255 at most.
INLINE int quads_per_sum(int format) {
  return is_signed(format) ? 2 : format == FIVE_BITS ? 4 : QUADS / parts_of(format);
}

// Whether one narrow sum takes a whole part of a group. Its start is then narrow too.
INLINE int is_one_narrow_sum(int format) {
  return HAS_NARROW_SUMS && quads_per_sum(format) == QUADS / parts_of(format);
}

INLINE i64 input_bytes(int format) {
  return sizeof(input_group) + GROUP * (1 + has_magnitudes(format));
}

INLINE input_group *input_after(const input_group *x, int format, i64 count) {
  return (input_group *)((const char *)x + count * input_bytes(format));
}

INLINE input_group *inputs_of(const matrix *m, const step *s, const band *b) {
  return input_after(s->codes, m->format, b->row * ceil_div(m->columns, GROUP) * m->terms);
}
