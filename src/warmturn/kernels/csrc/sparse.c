// Sparse attention. `ops.py` says what it computes, and `sparse.h` how it multiplies.
//
// A token's entries are taken in order of position, BATCH_ENTRIES at a time, into a running softmax
// for each head. A task takes some panels of one token's heads through all of its entries.
#include "sparse.h"

typedef struct {
  view out, q;
  float scale;
  part part;
  view latest, chosen;
  part window;
  const float *sinks;
} sparseattention_op;

// A panel of heads, with their running softmax: the largest score, and sums relative to it.
typedef struct {
  float q[MOST_HEAD_DIM * PANEL], values[(MOST_HEAD_DIM + MOST_ROWS) * PANEL];
  float top[PANEL], mass[PANEL];
} head_panel;

typedef struct {
  head_panel panels[MOST_HEADS / PANEL];
  float batch[BATCH_ENTRIES * MOST_ENTRY_FLOATS];
  float weights[BATCH_ENTRIES * PANEL];
} sparse_workspace;
_Static_assert(sizeof(sparse_workspace) <= SCRATCH_FLOATS * sizeof(float), "it must fit");

typedef struct {
  const sparseattention_op *op;
  const step *step;
  i64 heads, dim, value_dim;
  i64 task_heads, tasks;  // for each row
} sparse_job;

// Turns a batch's scores into weights, and returns what the earlier sums are to be multiplied by.
INLINE vec weigh(head_panel *heads, float *weights, i64 count, i64 lane) {
  vec earlier = load(heads->top + lane), top = earlier, mass = {0};
  for (i64 e = 0; e < count; e++) top = vmax(load(weights + e * PANEL + lane), top);
  for (i64 e = 0; e < count; e++) {
    vec weight = exp_negative(load(weights + e * PANEL + lane) - top);
    store(weights + e * PANEL + lane, weight);
    mass += weight;
  }
  vec kept = exp_negative(earlier - top);
  store(heads->top + lane, top);
  store(heads->mass + lane, fmadd(load(heads->mass + lane), kept, mass));
  return kept;
}

static void attend_batch(const sparse_job *job, head_panel *heads, sparse_workspace *space,
                         i64 count, i64 stride) {
  sums tile[MOST_ROWS];
  float *weights = space->weights;
  for (i64 e = 0; e < count; e += TILE_ROWS) {
    score_tile(tile, space->batch + e * stride, stride, heads->q, job->dim);
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
      store(weights + (e + r) * PANEL, tile[r].first * job->op->scale);
      store(weights + (e + r) * PANEL + LANES, tile[r].second * job->op->scale);
    }
  }
  sums kept = {weigh(heads, weights, count, 0), weigh(heads, weights, count, LANES)};
  // Here the rows of a tile are columns of the entries, and its depth is the entries.
  for (i64 i = 0; i < job->value_dim; i += TILE_ROWS) {
    float *values = heads->values + i * PANEL;
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
      tile[r].first = load(values + r * PANEL) * kept.first;
      tile[r].second = load(values + r * PANEL + LANES) * kept.second;
    }
    for (i64 e = 0; e < count; e++) {
      const float *columns[MOST_ROWS];
      UNROLL for (int r = 0; r < TILE_ROWS; r++) columns[r] = space->batch + e * stride + i + r;
      multiply_add(TILE_ROWS, FLOAT32, tile, columns, 0, (const char *)(weights + e * PANEL));
    }
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
      store(values + r * PANEL, tile[r].first);
      store(values + r * PANEL + LANES, tile[r].second);
    }
  }
}

// Adds a part's entries, or only those in `chosen`, to the softmax of the first `panels` panels.
static void attend(const sparse_job *job, sparse_workspace *space, i64 panels, entries seen,
                   const float *chosen) {
  i64 stride = entry_stride(seen.part);
  i64 total = chosen ? min(entry_count(seen), job->op->chosen.width) : entry_count(seen);
  for (i64 done = 0; done < total; done += BATCH_ENTRIES) {
    i64 count = min(BATCH_ENTRIES, total - done);
    for (i64 e = 0; e < count; e++) {
      i64 number = seen.first + (chosen ? (i64)chosen[done + e] : done + e);
      read_entry(&seen, number, space->batch + e * stride);
    }
    for (i64 p = 0; p < panels; p++) attend_batch(job, &space->panels[p], space, count, stride);
  }
}

static void heads_task(const void *context, i64 task, int member) {
  const sparse_job *job = context;
  const sparseattention_op *op = job->op;
  const step *s = job->step;
  sparse_workspace *space = (sparse_workspace *)own_scratch(s, member);
  i64 row = s->rows - 1 - task / job->tasks;  // A chunk's last rows take the longest.
  i64 first = task % job->tasks * job->task_heads, count = min(job->task_heads, job->heads - first);
  i64 panels = ceil_div(count, PANEL);
  for (i64 p = 0; p < panels; p++) {
    head_panel *heads = &space->panels[p];
    i64 head = first + p * PANEL, left = count - p * PANEL;
    make_panel(heads->q, row_of(&op->q, row) + head * job->dim, left, job->dim);
    memset(heads->values, 0, (job->value_dim + TILE_ROWS) * PANEL * sizeof(float));
    for (i64 h = 0; h < PANEL; h++) {  // A sink is a first score, which has no value.
      int has_sink = op->sinks && h < left;
      heads->top[h] = has_sink ? op->sinks[head + h] : -INFINITY;
      heads->mass[h] = (float)has_sink;
    }
  }
  const float *chosen = op->chosen.data ? row_of(&op->chosen, row) : NULL;
  if (op->part.rate) attend(job, space, panels, entries_seen(s, &op->part, &op->latest, row), chosen);
  if (op->window.rate) attend(job, space, panels, entries_seen(s, &op->window, NULL, row), NULL);
  for (i64 h = 0; h < count; h++) {
    const head_panel *heads = &space->panels[h / PANEL];
    float *out = row_of(&op->out, row) + (first + h) * job->value_dim;
    float scale = 1.0f / heads->mass[h % PANEL];
    for (i64 i = 0; i < job->value_dim; i++) out[i] = heads->values[i * PANEL + h % PANEL] * scale;
  }
}

OP(sparseattention) {
  if (!s->rows) return;
  i64 dim = (op->part.rate ? op->part : op->window).entry_width, heads = op->q.width / dim;
  // Each task reads the entries again, so a row is cut only if a member would be short of work.
  i64 members = team_size(s->team), panels = ceil_div(heads, PANEL);
  i64 wanted = s->rows % members ? ceil_div(s->rows > 1 ? 4 * members : members, s->rows) : 1;
  sparse_job job = {op, s, heads, dim, op->out.width / heads, ceil_div(panels, wanted) * PANEL};
  job.tasks = ceil_div(heads, job.task_heads);
  team_run(s->team, heads_task, &job, s->rows * job.tasks);
}
