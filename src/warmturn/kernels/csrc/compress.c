// DeepSeek V4's compressor. `ops.py` says what it computes, and `recurrent.h` how state is kept.
#include "recurrent.h"

typedef struct {
  view out, values, gates;
  const float *bias;
  i64 rate;
  tiles state;  // A note has a value and a biased gate, for the open group and for any next one.
} compress_op;

enum { TOP, MASS, TOTAL, SOFTMAX_ROWS };  // They follow the state's first row, which is `out`.

typedef struct {
  const compress_op *op;
  const step *step;
} compress_job;

// Adds one token to a running softmax of `n` columns.
static void add_token(float *softmax, const float *values, const float *gates, i64 n) {
  for (i64 i = 0; i < n; i += LANES) {
    float *at = softmax + i;
    vec gate = load_upto(gates + i, n - i), mass = load_upto(at + MASS * n, n - i);
    vec earlier = choose(mass == 0.0f, gate, load_upto(at + TOP * n, n - i));
    vec top = vmax(earlier, gate), kept = exp_negative(earlier - top);
    vec weight = exp_negative(gate - top), added = weight * load_upto(values + i, n - i);
    store_upto(at + TOP * n, top, n - i);
    store_upto(at + MASS * n, fmadd(mass, kept, weight), n - i);
    store_upto(at + TOTAL * n, fmadd(load_upto(at + TOTAL * n, n - i), kept, added), n - i);
  }
}

static void end_group(float *state, i64 groups, i64 n) {
  float *open = state + n;
  i64 softmax_floats = SOFTMAX_ROWS * n;
  for (i64 i = 0; i < n; i++) state[i] = open[TOTAL * n + i] / open[MASS * n + i];
  memcpy(open, open + softmax_floats, (groups - 1) * softmax_floats * sizeof(float));
  memset(open + (groups - 1) * softmax_floats, 0, softmax_floats * sizeof(float));
}

// The open group comes first in a note, and last in a token's columns.
static void make_note(const compress_op *op, float *note, i64 row, i64 position, i64 column) {
  const float *bias = op->bias + position % op->rate * op->gates.width;
  i64 n = op->state.columns, width = op->out.width;
  for (i64 at = op->gates.width - width + column; at >= 0; at -= width, note += 2 * n) {
    memcpy(note, row_of(&op->values, row) + at, n * sizeof(float));
    for (i64 i = 0; i < n; i++) note[n + i] = row_of(&op->gates, row)[at + i] + bias[at + i];
  }
}

static void compress_task(const void *context, i64 task, int member) {
  const compress_job *job = context;
  const compress_op *op = job->op;
  const step *s = job->step;
  const tiles *t = &op->state;
  const chunk *c = &s->chunks[task / t->count];
  i64 tile = task % t->count, n = t->columns, groups = op->gates.width / op->out.width;
  i64 tile_bytes = t->rows * n * sizeof(float);
  float *state = tile_in(s, c->recurrent, t, tile), *own_note = own_scratch(s, member);
  if (c->stored_at == 0) memset(state, 0, tile_bytes);  // whatever its blocks held
  for (i64 at = c->stored_at; at < c->position + c->rows; at++) {
    if (at == c->store_at) state = memcpy(own_note + t->note_floats, state, tile_bytes);
    i64 row = c->first_row + at - c->position;
    int is_new = at >= c->position;
    float *note = is_new && at < c->store_at ? own_note : note_at(s, c, t, tile, at);
    if (is_new) make_note(op, note, row, at, tile * n);
    for (i64 g = 0; g < groups; g++)
      add_token(state + (1 + g * SOFTMAX_ROWS) * n, note + 2 * g * n, note + (2 * g + 1) * n, n);
    if ((at + 1) % op->rate == 0) end_group(state, groups, n);
    if (!is_new) continue;
    memcpy(row_of(&op->out, row) + tile * n, state, n * sizeof(float));
    if (s->snapshots[row]) memcpy(tile_in(s, s->snapshots[row], t, tile), state, tile_bytes);
  }
}

OP(compress) {
  compress_job job = {op, s};
  team_run(s->team, compress_task, &job, s->chunk_count * op->state.count);
}
