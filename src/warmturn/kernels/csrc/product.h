// What the products in `matmul.c`, `pairs.c` and `coded_product.c` share.
#pragma once
#include "coded.h"

// A product with quantised weights reads this many panels in turn. A core gets a fifth more from
// memory through four streams than through one, and the activations are read a quarter as often.
#define PANELS_AT_ONCE 4
// The most rows in its band, where a row counts once for each term. Their sums stay in the L1 cache.
#define BAND_INPUTS 48

typedef struct {
  view out, x;
  matrix weight;
  const float *bias;
  float scale;
  i64 add;
  view experts;
} matmul_op;

// Consecutive rows of activations that have one expert.
typedef struct {
  i64 row, rows, expert;
} band;

// Some rows of activations, and one panel of weights.
typedef struct {
  const matmul_op *op;
  const step *step;
  i64 row, column;
  const char *weights;
  const float *bias;  // of the whole matrix, or NULL
  const char *ahead;  // to fetch meanwhile, by this much for each column
  i64 ahead_step;
} product_tile;

typedef void (*product_function)(const product_tile *);
typedef const product_function product_functions[FORMATS][MOST_ROWS];

// `n` floats at most of one row's sums, from the tile's column `i` on.
INLINE void put_sums(const product_tile *tile, i64 row, i64 i, vec y, i64 n) {
  const matmul_op *op = tile->op;
  float *out = row_of(&op->out, tile->row + row) + tile->column + i;
  y = (tile->bias ? y + load_upto(tile->bias + tile->column + i, n) : y) * op->scale;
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
void encode_input(const matmul_op *, const step *, const band *, i64 count);
void multiply_coded(product_tile first_panel, const band *, i64 panels);
