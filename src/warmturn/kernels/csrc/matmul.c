// Weights: packing them, looking up a row, and multiplying by them.
#include "product.h"

#define BLOCK_BYTES (192 << 10)  // of activations that stay in the second-level cache
#define TASK_BYTES (32 << 10)    // of weights, at least, in one task

INLINE i64 index_of(const matrix *m, i64 row, i64 column) {
  return (row / PANEL * m->columns + column) * PANEL + row % PANEL;
}

INLINE float element(const matrix *m, i64 row, i64 column) {
  const uint16_t *halves = (const uint16_t *)m->data;
  if (m->format == PAIRS)
    return from_bfloat16(halves[2 * index_of(m, row, column / 2) + column % 2]);
  i64 index = index_of(m, row, column);
  if (m->format == FLOAT32) return ((const float *)m->data)[index];
  return m->format == BFLOAT16 ? from_bfloat16(halves[index]) : from_float16(halves[index]);
}

EXPORT i64 packed_rows(const matrix *m) { return ceil_div(m->rows, PANEL) * PANEL; }
EXPORT i64 packed_bytes(const matrix *m) { return ceil_div(m->rows, PANEL) * panel_bytes(m); }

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
  if (is_coded(m)) decode_row(m, s->tokens[row], out);
  for (i64 i = 0; i < op->out.width; i++)
    out[i] = op->scale * (is_coded(m) ? out[i] : element(m, s->tokens[row], i));
}

OP(embed) { for_rows(embed_row, op, s, s->rows, PANEL * op->out.width); }

void finish_last_panel(const product_tile *tile, i64 row, const float *sums) {
  for (i64 i = 0, n = tile->op->weight.rows - tile->column; i < n; i += LANES)
    put_sums(tile, row, i, load(sums + i), n - i);
}

INLINE void multiply(const int rows, const int format, const product_tile *tile) {
  const view *x = &tile->op->x;
  multiply_rows(rows, format, tile, row_of(x, tile->row), x->stride);
}

SPECIALISE(multiply, product_tile, FLOAT32)
SPECIALISE(multiply, product_tile, BFLOAT16)
SPECIALISE(multiply, product_tile, FLOAT16)
static product_functions multiply_for = {BY_HEIGHT(multiply, FLOAT32),
                                         BY_HEIGHT(multiply, BFLOAT16),
                                         BY_HEIGHT(multiply, FLOAT16)};

INLINE const product_function *functions_of(const matrix *m) {
  if (m->format == PAIRS) return multiply_pairs_for[PAIRS];
  return (is_coded(m) ? multiply_coded_for : multiply_for)[m->format];
}

// Consecutive rows of activations that have one expert.
typedef struct {
  i64 row, rows, expert;
} band;

typedef struct {
  const matmul_op *op;
  const step *step;
  band *bands;
  i64 tile_rows, panels, panels_per_task, column_tasks;
} matmul_job;

static void matmul_task(const void *context, i64 task, int member) {
  const matmul_job *job = context;
  const matmul_op *op = job->op;
  const matrix *m = &op->weight;
  const band *b = &job->bands[task / job->column_tasks];
  i64 tiles = ceil_div(b->rows, job->tile_rows), size = panel_bytes(m);
  i64 depth = is_coded(m) ? ceil_div(m->columns, GROUP) : m->columns;
  i64 ahead_step = ceil_div(size / depth, tiles), shorter = b->rows / tiles;
  i64 longer = b->rows % tiles, first_panel = task % job->column_tasks * job->panels_per_task;
  i64 end_panel = min(job->panels, first_panel + job->panels_per_task);
  for (i64 panel = first_panel; panel < end_panel; panel++) {
    const char *weights = m->data + (b->expert * job->panels + panel) * size;
    const float *bias = op->bias ? op->bias + b->expert * m->rows + panel * PANEL : NULL;
    // Between them, a panel's tiles fetch the next panel at an even pace.
    const char *ahead = weights + (tiles > 1 ? size : is_coded(m) ? AHEAD_OF_CODES : AHEAD);
    for (i64 t = 0, row = b->row; t < tiles; t++, ahead += depth * ahead_step) {
      i64 height = shorter + (t < longer);
      product_tile tile = {op, job->step, row, panel * PANEL, weights, bias, ahead, ahead_step};
      functions_of(m)[height - 1](&tile);
      row += height;
    }
  }
}

OP(matmul) {
  const matrix *m = &op->weight;
  i64 rows = rows_of(&op->x, s), count = 0;
  if (!rows) return;
  if (is_coded(m)) encode_input(op, s);
  if (m->format == PAIRS) round_input(op, s);
  matmul_job job = {op, s, (band *)s->scratch, is_coded(m) ? CODED_ROWS : TILE_ROWS};
  i64 row_bytes = m->columns * (is_coded(m) && m->format != FLOAT8 ? m->terms + 1 : 4);
  i64 blocks = ceil_div(rows, max(8 * job.tile_rows, BLOCK_BYTES / row_bytes));
  i64 most = ceil_div(rows, blocks * job.tile_rows) * job.tile_rows;
  for (i64 row = 0; row < rows; count++) {
    band *b = &job.bands[count];
    *b = (band){row, 0, expert_of(op, row)};
    for (; row < rows && b->rows < most && expert_of(op, row) == b->expert; row++) b->rows++;
  }
  job.panels = ceil_div(m->rows, PANEL);
  job.panels_per_task = ceil_div(TASK_BYTES, panel_bytes(m));
  job.column_tasks = ceil_div(job.panels, job.panels_per_task);
  team_run(s->team, matmul_task, &job, count * job.column_tasks);
}
