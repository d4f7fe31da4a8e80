// What the products in `matmul.c`, `pairs.c` and `coded.c` share.
#pragma once
#include "coded.h"

#if defined(__AVX512F__) || defined(__aarch64__)
#define CODED_ROWS 6
#else
#define CODED_ROWS 4
#endif

typedef struct {
  view out, x;
  matrix weight;
  const float *bias;
  float scale;
  i64 add;
  view experts;
} matmul_op;

// A few rows of activations, and one panel of weights.
typedef struct {
  const matmul_op *op;
  const step *step;
  i64 row, column;
  const char *weights;
  const float *bias;
  const char *ahead;  // to fetch meanwhile, by this much for each column or group
  i64 ahead_step;
} product_tile;

typedef void (*product_function)(const product_tile *);
typedef const product_function product_functions[FORMATS][MOST_ROWS];

INLINE i64 expert_of(const matmul_op *op, i64 row) {
  return op->experts.data ? (i64)*row_of(&op->experts, row) : 0;
}

// `n` floats at most of one row's sums, from the tile's column `i` on.
INLINE void put_sums(const product_tile *tile, i64 row, i64 i, vec y, i64 n) {
  const matmul_op *op = tile->op;
  float *out = row_of(&op->out, tile->row + row) + tile->column + i;
  y = (tile->bias ? y + load_upto(tile->bias + i, n) : y) * op->scale;
  store_upto(out, op->add ? y + load_upto(out, n) : y, n);
}

void finish_last_panel(const product_tile *, i64 row, const float *sums);

INLINE void finish(const product_tile *tile, i64 row, sums sum) {
  if (tile->column + PANEL > tile->op->weight.rows) {
    float lanes[PANEL];
    store(lanes, sum.first);
    store(lanes + LANES, sum.second);
    finish_last_panel(tile, row, lanes);
    return;
  }
  put_sums(tile, row, 0, sum.first, LANES);
  put_sums(tile, row, LANES, sum.second, LANES);
}

INLINE void multiply_rows(const int rows, const int format, const product_tile *tile,
                          const float *x, i64 stride) {
  sums acc[MOST_ROWS];
  clear(rows, acc);
  accumulate(rows, format, acc, x, stride, tile->weights, PANEL * size_of(format),
             tile->op->weight.columns, tile->ahead, tile->ahead_step);
  UNROLL for (int r = 0; r < rows; r++) finish(tile, r, in_order(format, acc[r]));
}

void round_input(const matmul_op *, const step *);
extern product_functions multiply_pairs_for;

void decode_row(const matrix *, i64 row, float *out);
void encode_input(const matmul_op *, const step *);
extern product_functions multiply_coded_for;
