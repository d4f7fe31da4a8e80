// Weights: packing them, looking up a row, and multiplying by them.
#include "product.h"

#define BAND_BYTES (192 << 10)  // of float activations, which stay in the second-level cache
#define TASK_BYTES (32 << 10)   // of weights
#define TASKS_PER_MEMBER 8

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
  i64 first;
} embed_op;

static void embed_row(const void *context, const step *s, i64 row) {
  const embed_op *op = context;
  const matrix *m = &op->table;
  float *out = row_of(&op->out, row);
  i64 entry = s->tokens[row] - op->first;
  if (entry < 0 || entry >= m->rows) {
    memset(out, 0, op->out.width * sizeof(float));
    return;
  }
  if (is_coded(m)) decode_row(m, entry, out);
  for (i64 i = 0; i < op->out.width; i++)
    out[i] = op->scale * (is_coded(m) ? out[i] : element(m, entry, i));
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

// Multiplies a band by unquantised weights, in tiles of about equal height.
static void multiply_floats(product_tile tile, const band *b) {
  const matrix *m = &tile.op->weight;
  const product_function *by_height =
      (m->format == PAIRS ? multiply_pairs_for : multiply_for)[m->format];
  const i64 tiles = ceil_div(b->rows, TILE_ROWS), size = panel_bytes(m);
  // Between them, a panel's tiles fetch the next panel at an even pace.
  tile.ahead = tile.weights + (tiles > 1 ? size : AHEAD);
  tile.ahead_step = ceil_div(size / m->columns, tiles);
  for (i64 t = 0; t < tiles; t++) {
    i64 height = b->rows / tiles + (t < b->rows % tiles);
    by_height[height - 1](&tile);
    tile.row += height;
    tile.ahead += m->columns * tile.ahead_step;
  }
}

typedef struct {
  const matmul_op *op;
  const step *step;
  band *bands;
  i64 band_count, panels, panels_per_task, column_tasks;
} matmul_job;

INLINE i64 panels_at_once(const matrix *m, const band *b) {
  return is_coded(m) || b->rows <= FEW_ROWS ? PANELS_AT_ONCE : 1;
}

static void matmul_task(const void *context, i64 task, int member) {
  const matmul_job *job = context;
  const matmul_op *op = job->op;
  const matrix *m = &op->weight;
  // From one task to the next, a member keeps either the weights or the band in its cache.
  const int keeps_weights = is_coded(m) && !op->experts.data;
  const band *b = &job->bands[keeps_weights ? task % job->band_count : task / job->column_tasks];
  const i64 column_task = keeps_weights ? task / job->band_count : task % job->column_tasks;
  i64 panel = column_task * job->panels_per_task;
  const i64 end = min(job->panels, panel + job->panels_per_task), size = panel_bytes(m);
  const float *bias = op->bias ? op->bias + b->expert * m->rows : NULL;
  for (i64 at_once = panels_at_once(m, b); panel < end; panel += at_once) {
    const char *weights = m->data + (b->expert * job->panels + panel) * size;
    const i64 panels = min(at_once, end - panel);
    product_tile tile = {op, job->step, b->row, panel * PANEL, panels, weights, bias};
    (is_coded(m) ? multiply_coded : multiply_floats)(tile, b);
  }
}

INLINE i64 expert_of(const matmul_op *op, i64 row) {
  return op->experts.data ? (i64)*row_of(&op->experts, row) : 0;
}

// The most rows in a band. Bands of floats are about equal, and are whole tiles.
static i64 band_rows(const matrix *m, i64 rows) {
  if (is_coded(m)) return BAND_INPUTS / m->terms;
  i64 bands = ceil_div(rows, max(8 * TILE_ROWS, BAND_BYTES / (m->columns * sizeof(float))));
  return ceil_div(rows, bands * TILE_ROWS) * TILE_ROWS;
}

// As many as are worth a task, unless that would leave a large team with too few tasks.
static i64 panels_per_task(const matmul_job *job) {
  const matrix *m = &job->op->weight;
  const i64 at_once = panels_at_once(m, job->bands);
  const i64 wanted = ceil_div(TASK_BYTES, at_once * panel_bytes(m)) * at_once;
  const i64 tasks = TASKS_PER_MEMBER * team_size(job->step->team);
  return max(1, min(wanted, job->panels * job->band_count / tasks));
}

OP(matmul) {
  const matrix *m = &op->weight;
  const i64 rows = rows_of(&op->x, s);
  if (!rows) return;
  matmul_job job = {op, s, (band *)s->scratch};
  for (i64 row = 0, most = band_rows(m, rows); row < rows;) {
    band *b = &job.bands[job.band_count++];
    *b = (band){row, 0, expert_of(op, row)};
    for (; row < rows && b->rows < most && expert_of(op, row) == b->expert; row++) b->rows++;
  }
  if (is_coded(m) && m->format != FLOAT8) encode_input(op, s, job.bands, job.band_count);
  if (m->format == PAIRS) round_input(op, s);
  job.panels = ceil_div(m->rows, PANEL);
  job.panels_per_task = panels_per_task(&job);
  job.column_tasks = ceil_div(job.panels, job.panels_per_task);
  team_run(s->team, matmul_task, &job, job.band_count * job.column_tasks);
}
