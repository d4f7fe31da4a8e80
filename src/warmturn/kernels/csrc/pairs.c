// Products in the processor's own bfloat16 instruction, which takes two columns at once. The
// activations are rounded to bfloat16 for it, each by itself, and the sums stay in float32.
#include "product.h"

#ifdef __AVX512BF16__
EXPORT const int has_pairs = 1;

// In floats. It is at most a quarter more than they need, and spreads rows over the cache's sets.
INLINE i64 stride_of(const matmul_op *op) {
  i64 vectors = ceil_div(op->weight.columns, LANES);
  return vectors * LANES + min(LANES, vectors * LANES / 4);
}

static void round_row(const void *context, const step *s, i64 row) {
  const matmul_op *op = context;
  const float *x = row_of(&op->x, row);
  float *out = (float *)s->codes + row * stride_of(op);
  for (i64 n = 2 * op->weight.columns; n > 0; n -= 2 * LANES, x += 2 * LANES, out += LANES)
    store(out, (vec)_mm512_cvtne2ps_pbh(load_upto(x + LANES, n - LANES), load_upto(x, n)));
}

void round_input(const matmul_op *op, const step *s) {
  for_rows(round_row, op, s, rows_of(&op->x, s), op->x.width);
}

INLINE void multiply_pairs(const int rows, const int format, const product_tile *tile) {
  i64 stride = stride_of(tile->op);
  multiply_rows(rows, format, tile, (float *)tile->step->codes + tile->row * stride, stride);
}

SPECIALISE(multiply_pairs, product_tile, PAIRS)
product_functions multiply_pairs_for = {BY_HEIGHT(multiply_pairs, PAIRS)};
#else
void round_input(const matmul_op *op, const step *s) {}
product_functions multiply_pairs_for = {{0}};
#endif
