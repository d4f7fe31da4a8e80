// What the products in `matmul.c`, `pairs.c` and `coded_product.c` share.
//
// A row of activations is a token. A row of weights is an output, and so is a column of the result.
// A panel is PANEL rows of weights, and a band is the rows of activations that are multiplied by a
// panel while it is in the processor's cache.
#pragma once
#include "coded.h"

// A product interleaves its reads of this many panels, unless it has float weights and more than
// FEW_ROWS rows. On Zen 3, a core gets a fifth more from memory through four streams than one.
#define PANELS_AT_ONCE 4
#define FEW_ROWS 4
#define STRETCH_BYTES 512  // of a panel of floats, that are read in its turn
// Each stream is fetched this many bytes ahead, as measured on Sapphire Rapids and on Zen 3.
#define AHEAD_IN_PANEL (LANES == 16 ? 3072 : 1024)

// The most rows in a band with quantised weights, where a row counts once for each term. Their sums
// stay in the first-level cache.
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

// Some rows of activations, and one or more consecutive panels of weights.
typedef struct {
  const matmul_op *op;
  const step *step;
  i64 row, column, panels;
  const char *weights;
  const float *bias;  // of the whole matrix, or NULL
  const char *ahead;  // What a tall tile of floats fetches, by `ahead_step` for each column.
  i64 ahead_step;
} product_tile;

typedef void (*product_function)(const product_tile *);
typedef const product_function product_functions[FORMATS][MOST_ROWS];

// Writes at most `n` of one row's sums, from the tile's column `i` on, with the bias and the scale.
INLINE void put_sums(const product_tile *tile, i64 row, i64 i, vec y, i64 n) {
  const matmul_op *op = tile->op;
  float *out = row_of(&op->out, tile->row + row) + tile->column + i;
  y = (tile->bias ? y + load_upto(tile->bias + tile->column + i, n) : y) * op->scale;
  store_upto(out, op->add ? y + load_upto(out, n) : y, n);
}

void finish_last_panel(const product_tile *, i64 row, const float *sums);

// Writes one row's sums over a panel. The last panel may reach past the matrix's end.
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

// The offset to prefetch, from the start of each of the tile's panels, while `offset` is being
// read. Past a panel's end, it lies in the corresponding panel of the next tile.
INLINE i64 fetched_at(const product_tile *tile, i64 panel_size, i64 offset) {
  offset += AHEAD_IN_PANEL;
  return offset < panel_size ? offset : offset + (tile->panels - 1) * panel_size;
}

// Takes the panels in turn, a stretch of columns at a time. Each sum still runs in order of column.
INLINE void multiply_few_rows(const int rows, const int format, product_tile tile, const float *x,
                              i64 stride) {
  const i64 columns = tile.op->weight.columns, column_bytes = PANEL * size_of(format);
  const i64 size = columns * column_bytes, stretch = STRETCH_BYTES / column_bytes;
  sums kept[PANELS_AT_ONCE][FEW_ROWS], acc[FEW_ROWS];
  for (i64 p = 0; p < tile.panels; p++) clear(rows, kept[p]);
  for (i64 column = 0; column < columns; column += stretch) {
    const i64 offset = column * column_bytes, fetched = fetched_at(&tile, size, offset);
    for (i64 p = 0; p < tile.panels; p++) {
      const char *panel = tile.weights + p * size;
      UNROLL for (int r = 0; r < rows; r++) acc[r] = kept[p][r];
      accumulate(rows, format, acc, x + column, stride, panel + offset, column_bytes,
                 min(stretch, columns - column), panel + fetched, column_bytes);
      UNROLL for (int r = 0; r < rows; r++) kept[p][r] = acc[r];
    }
  }
  for (i64 p = 0; p < tile.panels; p++, tile.column += PANEL)
    for (int r = 0; r < rows; r++) finish(&tile, r, in_order(format, kept[p][r]));
}

INLINE void multiply_rows(const int rows, const int format, const product_tile *tile,
                          const float *x, i64 stride) {
  if (rows <= FEW_ROWS && tile->panels > 1) {
    multiply_few_rows(rows, format, *tile, x, stride);
    return;
  }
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
void multiply_coded(product_tile, const band *);
