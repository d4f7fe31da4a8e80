// The ops with recurrent state. Both go token by token, so a snapshot can follow any token.
//
// State is cut into tiles of independent columns, each of which lies within one pool block. A
// task takes one tile through one chunk. Past `store_at` it works on a copy, and notes in the ring
// what a later step needs to do the same again.
#include "step.h"

#define SCAN_COLUMNS 32  // in the widest tile

typedef struct {
  const i64 *offsets;  // of each tile, in bytes from the start of the sequence's state
  i64 count, rows, columns;
  i64 ring_offset, note_floats;
} tiles;

typedef struct {
  const void *op;
  const step *step;
} recurrent_job;

// One tile on its way through one chunk.
typedef struct {
  const void *op;
  const step *step;
  const chunk *chunk;
  i64 tile;
  const char *ahead;  // the next task's tile
} walk;

typedef void redo_fn(const walk *, float *state, const float *note);
typedef void token_fn(const walk *, float *state, i64 row, float *note);  // `note` may be NULL

INLINE float *tile_in(const step *s, const int32_t *blocks, const tiles *t, i64 tile) {
  i64 offset = t->offsets[tile], size = s->block_bytes;
  return (float *)(s->pool + blocks[offset / size] * size + offset % size);
}

INLINE float *note_at(const walk *w, const tiles *t, i64 position) {
  i64 slots = w->step->ring_slots;
  return w->chunk->ring + t->ring_offset * slots +
         (w->tile * slots + position % slots) * t->note_floats;
}

INLINE void take_through(const recurrent_job *job, const tiles *t, i64 task, int member,
                         redo_fn *redo, token_fn *token) {
  const step *s = job->step;
  const chunk *c = &s->chunks[task / t->count];
  i64 size = t->rows * t->columns * sizeof(float);
  i64 next = min(task + 1, s->chunk_count * t->count - 1);
  walk w = {job->op, s, c, task % t->count};
  w.ahead = (char *)tile_in(s, s->chunks[next / t->count].recurrent, t, next % t->count);
  float *state = tile_in(s, c->recurrent, t, w.tile);
  if (c->stored_at == 0) memset(state, 0, size);  // whatever its blocks held
  for (i64 at = c->stored_at; at < c->position + c->rows; at++) {
    if (at == c->store_at) state = memcpy(own_scratch(s, member), state, size);
    if (at < c->position) {
      redo(&w, state, note_at(&w, t, at));
      continue;
    }
    i64 row = c->first_row + at - c->position;
    token(&w, state, row, at < c->store_at ? NULL : note_at(&w, t, at));
    if (s->snapshots[row]) memcpy(tile_in(s, s->snapshots[row], t, w.tile), state, size);
    w.ahead = (char *)state;
  }
}

typedef struct {
  view x;
  const float *weight, *bias;
  tiles state;  // the inputs before this one, oldest first. A note is an input.
  i64 silu;
} conv_op;

INLINE void conv_redo(const walk *w, float *state, const float *note) {
  const tiles *t = &((const conv_op *)w->op)->state;
  memmove(state, state + t->columns, (t->rows - 1) * t->columns * sizeof(float));
  memcpy(state + (t->rows - 1) * t->columns, note, t->columns * sizeof(float));
}

INLINE void conv_token(const walk *w, float *state, i64 row, float *note) {
  const conv_op *op = w->op;
  i64 n = op->state.columns, kept = op->state.rows, channels = op->x.width;
  const float *weight = op->weight + w->tile * n, *bias = op->bias ? op->bias + w->tile * n : NULL;
  float *x = row_of(&op->x, row) + w->tile * n;
  if (note) memcpy(note, x, n * sizeof(float));
  for (i64 i = 0; i < n; i += LANES) {
    vec newer = load_upto(x + i, n - i), sum = bias ? load_upto(bias + i, n - i) : (vec){0};
    for (i64 j = kept; j > 0; j--) {
      sum = fmadd(newer, load_upto(weight + j * channels + i, n - i), sum);
      vec older = load_upto(state + (j - 1) * n + i, n - i);
      store_upto(state + (j - 1) * n + i, newer, n - i);
      newer = older;
    }
    sum = fmadd(newer, load_upto(weight + i, n - i), sum);
    store_upto(x + i, op->silu ? sum * sigmoid(sum) : sum, n - i);
  }
}

static void conv_task(const void *context, i64 task, int member) {
  const conv_op *op = ((const recurrent_job *)context)->op;
  take_through(context, &op->state, task, member, conv_redo, conv_token);
}

OP(conv) {
  team_run(s->team, conv_task, &(recurrent_job){op, s}, s->chunk_count * op->state.count);
}

typedef struct {
  view out, q, k, v, decay, strength;
  const float *skip;
  i64 delta;
  tiles state;  // [key dimension][value column]. A note is what was written, the key and the decay.
} scan_op;

typedef struct {
  const float *q, *k, *v, *decay;
  float strength, skip, *out, *note;
} scan_input;

INLINE int decays_by_row(const scan_op *op) { return op->decay.width > op->strength.width; }

// One token's effect on `vectors` vectors of state columns from `at` on, which hold `n` each.
INLINE void scan_columns(const int vectors, const i64 n, const int by_row, const walk *w,
                         float *state, i64 at, const scan_input *x) {
  const scan_op *op = w->op;
  const i64 depth = op->state.rows, stride = op->state.columns;
  const float *q = x->q, *k = x->k, *v = x->v + at, *decays = x->decay, decay = *decays;
  const char *ahead = w->ahead;
  vec write[SCAN_COLUMNS / LANES], read[SCAN_COLUMNS / LANES];
  state += at;
  UNROLL for (int j = 0; j < vectors; j++) write[j] = read[j] = (vec){0};
  if (op->delta)
    for (i64 i = 0; i < depth; i++) {
      vec key = splat(by_row ? k[i] * decays[i] : k[i]);
      UNROLL for (int j = 0; j < vectors; j++)
        write[j] = fmadd(key, load_upto(state + i * stride + j * LANES, n), write[j]);
    }
  UNROLL for (int j = 0; j < vectors; j++) {
    write[j] = (load_upto(v + j * LANES, n) - (by_row ? write[j] : write[j] * decay)) * x->strength;
    if (x->note) store_upto(x->note + at + j * LANES, write[j], n);
  }
  for (i64 i = 0; i < depth; i++) {
    __builtin_prefetch(ahead + i * 128, 1, 2);
    __builtin_prefetch(ahead + i * 128 + 64, 1, 2);
    vec key = splat(k[i]), query = splat(q[i]), kept = splat(by_row ? decays[i] : decay);
    UNROLL for (int j = 0; j < vectors; j++) {
      float *cell = state + i * stride + j * LANES;
      vec next = fmadd(key, write[j], load_upto(cell, n) * kept);
      store_upto(cell, next, n);
      read[j] = fmadd(query, next, read[j]);
    }
  }
  UNROLL for (int j = 0; j < vectors; j++) {
    vec y = fmadd(load_upto(v + j * LANES, n), splat(x->skip), read[j]);
    store_upto(x->out + at + j * LANES, y, n);
  }
}

INLINE void scan_token(const walk *w, float *state, i64 row, float *note) {
  const scan_op *op = w->op;
  const tiles *t = &op->state;
  i64 column = w->tile * t->columns, heads = op->strength.width, by_row = decays_by_row(op);
  i64 head = column * heads / op->v.width, decays = by_row ? t->rows : 1;
  i64 key_column = head * op->k.width / (heads * t->rows) * t->rows;
  float strength = row_of(&op->strength, row)[head];
  scan_input x = {row_of(&op->q, row) + key_column, row_of(&op->k, row) + key_column,
                  row_of(&op->v, row) + column,     row_of(&op->decay, row) + head * decays,
                  op->delta ? sigmoid(splat(strength))[0] : strength,
                  op->skip ? op->skip[head] : 0.0f, row_of(&op->out, row) + column, note};
  if (note) {
    memcpy(note + t->columns, x.k, t->rows * sizeof(float));
    memcpy(note + t->columns + t->rows, x.decay, decays * sizeof(float));
  }
  if (t->columns < SCAN_COLUMNS)
    for (i64 j = 0; j < t->columns; j += LANES)
      scan_columns(1, t->columns - j, by_row, w, state, j, &x);
  else if (by_row)
    scan_columns(SCAN_COLUMNS / LANES, LANES, 1, w, state, 0, &x);
  else
    scan_columns(SCAN_COLUMNS / LANES, LANES, 0, w, state, 0, &x);
}

INLINE void redo_columns(const i64 n, const scan_op *op, float *restrict state,
                         const float *restrict note) {
  const float *k = note + n, *decays = k + op->state.rows;
  for (i64 i = 0, by_row = decays_by_row(op); i < op->state.rows; i++, state += n)
    for (i64 j = 0; j < n; j += LANES) {
      vec kept = load_upto(state + j, n - j) * decays[i * by_row];
      store_upto(state + j, fmadd(splat(k[i]), load_upto(note + j, n - j), kept), n - j);
    }
}

INLINE void scan_redo(const walk *w, float *state, const float *note) {
  const scan_op *op = w->op;
  if (op->state.columns == SCAN_COLUMNS)
    redo_columns(SCAN_COLUMNS, op, state, note);
  else
    redo_columns(op->state.columns, op, state, note);
}

static void scan_task(const void *context, i64 task, int member) {
  const scan_op *op = ((const recurrent_job *)context)->op;
  take_through(context, &op->state, task, member, scan_redo, scan_token);
}

OP(scan) {
  team_run(s->team, scan_task, &(recurrent_job){op, s}, s->chunk_count * op->state.count);
}
