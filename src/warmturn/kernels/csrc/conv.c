// The causal convolution. `ops.py` says what it computes, and `recurrent.h` how state is kept.
#include "recurrent.h"

#define NARROWEST_STRIP 32  // columns
#define TASKS_PER_MEMBER 4
#define ROWS_AHEAD 4

typedef struct {
  view x;
  const float *weight, *bias;
  tiles state;  // the inputs before this one, oldest first. A note is an input.
  i64 silu;
} conv_op;

// A task takes a strip, which is one of the equal parts of a tile's columns.
typedef struct {
  const conv_op *op;
  const step *step;
  i64 strips;  // in a tile
} conv_job;

static void copy_strip(const tiles *t, float *to, const float *from, i64 n) {
  for (i64 j = 0; j < t->rows; j++)
    memcpy(to + j * t->columns, from + j * t->columns, n * sizeof(float));
}

static void shift_in(const tiles *t, float *state, const float *input, i64 n) {
  for (i64 j = 1; j <= t->rows; j++, state += t->columns)
    memcpy(state, j < t->rows ? state + t->columns : input, n * sizeof(float));
}

// Convolves `n` channels of one token, from `channel` on. `x` and `state` begin at that channel.
// `kept` is the kernel's width less one, and `is_whole` says that LANES divides `n`.
INLINE void convolve(const i64 kept, const int is_whole, const conv_op *op, float *restrict x,
                     float *restrict state, i64 channel, i64 n) {
  const i64 stride = op->state.columns, channels = op->x.width, silu = op->silu;
  const float *weight = op->weight + channel, *bias = op->bias ? op->bias + channel : NULL;
  for (i64 i = 0; i < n; i += LANES) {
    const i64 lanes = is_whole ? LANES : n - i;
    vec newer = load_upto(x + i, lanes), sum = bias ? load_upto(bias + i, lanes) : (vec){0};
    for (i64 j = kept; j > 0; j--) {
      sum = fmadd(newer, load_upto(weight + j * channels + i, lanes), sum);
      vec older = load_upto(state + (j - 1) * stride + i, lanes);
      store_upto(state + (j - 1) * stride + i, newer, lanes);
      newer = older;
    }
    store_upto(x + i, fmadd(newer, load_upto(weight + i, lanes), sum), lanes);
  }
  for (i64 i = 0; silu && i < n; i += LANES) {
    const i64 lanes = is_whole ? LANES : n - i;
    vec sum = load_upto(x + i, lanes);
    store_upto(x + i, sum * sigmoid(sum), lanes);
  }
}

static void conv_task(const void *context, i64 task, int member) {
  const conv_job *job = context;
  const conv_op *op = job->op;
  const step *s = job->step;
  const tiles *t = &op->state;
  const chunk *c = &s->chunks[task / job->strips / t->count];
  i64 tile = task / job->strips % t->count, n = t->columns / job->strips;
  i64 column = task % job->strips * n, channel = tile * t->columns + column;
  i64 end = c->position + c->rows;
  float *state = tile_in(s, c->recurrent, t, tile) + column;
  for (i64 j = 0; c->stored_at == 0 && j < t->rows; j++)
    memset(state + j * t->columns, 0, n * sizeof(float));  // whatever its blocks held
  for (i64 at = c->stored_at; at < end; at++) {
    if (at == c->store_at) {
      copy_strip(t, own_scratch(s, member), state, n);
      state = own_scratch(s, member);
    }
    if (at < c->position) {
      shift_in(t, state, note_at(s, c, t, tile, at) + column, n);
      continue;
    }
    i64 row = c->first_row + at - c->position;
    float *x = row_of(&op->x, row) + channel;
    if (at + ROWS_AHEAD < end) prefetch_floats(x + ROWS_AHEAD * op->x.stride, n);
    if (at >= c->store_at) memcpy(note_at(s, c, t, tile, at) + column, x, n * sizeof(float));
    if (t->rows == 3 && n % LANES == 0)
      convolve(3, 1, op, x, state, channel, n);
    else
      convolve(t->rows, 0, op, x, state, channel, n);
    if (s->snapshots[row]) copy_strip(t, tile_in(s, s->snapshots[row], t, tile) + column, state, n);
  }
}

OP(conv) {
  conv_job job = {op, s, 1};
  i64 wanted = s->rows > s->chunk_count ? TASKS_PER_MEMBER * team_size(s->team) : 0;
  while (op->state.count * job.strips < wanted &&
         op->state.columns % (2 * job.strips * NARROWEST_STRIP) == 0)
    job.strips *= 2;
  team_run(s->team, conv_task, &job, s->chunk_count * op->state.count * job.strips);
}
