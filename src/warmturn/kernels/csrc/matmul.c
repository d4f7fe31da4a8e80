// Weights: packing them, looking up a row, and multiplying by them.
#include "step.h"
#include "tile.h"

#define BLOCK_BYTES (192 << 10)  // of activations that stay in the second-level cache
#define TASK_BYTES (32 << 10)    // of weights, at least, in one task
#define AHEAD_BYTES 2048         // how far ahead a single pass over the weights fetches

INLINE i64 index_of(const matrix *m, i64 row, i64 column) {
  return (row / PANEL * m->columns + column) * PANEL + row % PANEL;
}

INLINE float element(const matrix *m, i64 index) {
  if (m->format == FLOAT32) return ((const float *)m->data)[index];
  uint16_t half = ((const uint16_t *)m->data)[index];
  return m->format == BFLOAT16 ? from_bfloat16(half) : from_float16(half);
}

// Copies `rows` row-major rows into `m`, from its row `first` on.
EXPORT void pack_rows(const matrix *m, const void *source, i64 first, i64 rows) {
  for (i64 row = 0, n = m->columns; row < rows; row++) {
    i64 at = index_of(m, first + row, 0);
    if (size_of(m->format) == 2)
      for (i64 i = 0; i < n; i++)
        ((uint16_t *)m->data)[at + i * PANEL] = ((const uint16_t *)source)[row * n + i];
    else
      for (i64 i = 0; i < n; i++)
        ((float *)m->data)[at + i * PANEL] = ((const float *)source)[row * n + i];
  }
}

typedef struct {
  view out;
  matrix table;
  float scale;
} embed_op;

static void embed_row(const void *context, const step *s, i64 row) {
  const embed_op *op = context;
  const matrix *m = &op->table;
  float *out = row_of(&op->out, row);
  for (i64 i = 0, at = index_of(m, s->tokens[row], 0); i < m->columns; i++, at += PANEL)
    out[i] = op->scale * element(m, at);
}

OP(embed) { for_rows(embed_row, op, s, s->rows, PANEL * op->out.width); }

typedef struct {
  view out, x;
  matrix weight;
  const float *bias;
  float scale;
  i64 add;
} matmul_op;

typedef struct {
  const matmul_op *op;
  i64 row, panel;
  const char *ahead;
  i64 ahead_step;
} product_tile;

INLINE void multiply(const int rows, const int format, const product_tile *tile) {
  const matmul_op *op = tile->op;
  const i64 b_stride = PANEL * size_of(format), depth = op->weight.columns;
  sums acc[MOST_ROWS];
  clear(rows, acc);
  accumulate(rows, format, acc, row_of(&op->x, tile->row), op->x.stride,
             op->weight.data + tile->panel * depth * b_stride, b_stride, depth, tile->ahead,
             tile->ahead_step);
  const i64 column = tile->panel * PANEL, stride = op->out.stride, add = op->add;
  const float scale = op->scale, *bias = op->bias;
  float *out = row_of(&op->out, tile->row) + column;
  UNROLL for (int r = 0; r < rows; r++, out += stride) {
    sums sum = in_order(format, acc[r]);
    UNROLL for (int i = 0; i < PANEL; i += LANES) {
      vec y = i ? sum.second : sum.first;
      y = (bias ? y + load(bias + column + i) : y) * scale;
      store(out + i, add ? y + load(out + i) : y);
    }
  }
}

SPECIALISE(multiply, product_tile, FLOAT32)
SPECIALISE(multiply, product_tile, BFLOAT16)
SPECIALISE(multiply, product_tile, FLOAT16)
static void (*const multiply_for[FORMATS][MOST_ROWS])(const product_tile *) = {
    BY_HEIGHT(multiply, FLOAT32), BY_HEIGHT(multiply, BFLOAT16), BY_HEIGHT(multiply, FLOAT16)};

typedef struct {
  const matmul_op *op;
  i64 rows, rows_per_task, panels, panels_per_task, column_tasks;
} matmul_job;

static void matmul_task(const void *context, i64 task, int member) {
  const matmul_job *job = context;
  const matmul_op *op = job->op;
  i64 first_row = task / job->column_tasks * job->rows_per_task;
  i64 rows = min(job->rows_per_task, job->rows - first_row), tiles = ceil_div(rows, TILE_ROWS);
  i64 first_panel = task % job->column_tasks * job->panels_per_task;
  i64 b_stride = PANEL * size_of(op->weight.format), depth = op->weight.columns;
  i64 ahead_step = ceil_div(b_stride, tiles), shorter = rows / tiles, longer = rows % tiles;
  i64 end_panel = min(job->panels, first_panel + job->panels_per_task);
  for (i64 panel = first_panel; panel < end_panel; panel++) {
    // Between them, a panel's tiles fetch the next panel at an even pace.
    const char *ahead = op->weight.data + panel * depth * b_stride;
    ahead += tiles == 1 ? AHEAD_BYTES : depth * b_stride;
    for (i64 t = 0, row = first_row; t < tiles; t++, ahead += depth * ahead_step) {
      i64 height = shorter + (t < longer);
      product_tile tile = {op, row, panel, ahead, ahead_step};
      multiply_for[op->weight.format][height - 1](&tile);
      row += height;
    }
  }
}

OP(matmul) {
  i64 rows = rows_of(&op->x, s), depth = op->weight.columns;
  if (!rows) return;
  i64 blocks = ceil_div(rows, max(8 * TILE_ROWS, BLOCK_BYTES / (4 * depth)));
  matmul_job job = {op, rows, ceil_div(rows, blocks * TILE_ROWS) * TILE_ROWS};
  job.panels = ceil_div(op->weight.rows, PANEL);
  job.panels_per_task = ceil_div(TASK_BYTES, depth * PANEL * 2);
  job.column_tasks = ceil_div(job.panels, job.panels_per_task);
  team_run(s->team, matmul_task, &job, ceil_div(rows, job.rows_per_task) * job.column_tasks);
}
