// The recurrent scan. `ops.py` says what it computes, and `recurrent.h` how state is kept.
//
// A token makes one pass over its tile, in which the delta rule also takes the next token's k·S.
// One more pass, before the first token, applies the ring's notes and takes that token's k·S. Both
// sum it row by row, so a result does not depend on where a chunk begins.
//
// To recall is to take k·S. `by_row` means that each row of S has a decay of its own.
#include "recurrent.h"

#define SCAN_COLUMNS 32  // in the widest tile
#define VECTORS (SCAN_COLUMNS / LANES)
#define MOST_NOTES 16  // that one pass applies

typedef struct {
  view out, q, k, v, decay, strength;
  const float *skip;
  i64 delta;
  tiles state;  // [key dimension][value column]. A note is what was written, the key and the decay.
} scan_op;

typedef struct {
  const scan_op *op;
  const step *step;
} scan_job;

// What one token gives one tile, and where its output goes.
typedef struct {
  const float *q, *k, *v, *decay;
  float *out, strength;
} token;

// One tile on its way through one chunk.
typedef struct {
  const scan_op *op;
  i64 head, key_column, column, decays;  // `decays` is how many a token has: one, or one per row
  const float *state;                    // where the last pass left it
  const char *ahead;                     // what is yet to be prefetched of the next task's tile
  i64 pace;                              // bytes of that, for each row of a pass
  float recalled[SCAN_COLUMNS];          // k·S, for the token that comes next
} walk;

INLINE token token_at(const walk *w, i64 row) {
  const scan_op *op = w->op;
  float strength = row_of(&op->strength, row)[w->head];
  return (token){row_of(&op->q, row) + w->key_column,
                 row_of(&op->k, row) + w->key_column,
                 row_of(&op->v, row) + w->column,
                 row_of(&op->decay, row) + w->head * w->decays,
                 row_of(&op->out, row) + w->column,
                 op->delta ? sigmoid(splat(strength))[0] : strength};
}

INLINE void prefetch_token(const walk *w, i64 row) {
  const scan_op *op = w->op;
  prefetch_floats(row_of(&op->q, row) + w->key_column, op->state.rows);
  prefetch_floats(row_of(&op->k, row) + w->key_column, op->state.rows);
  prefetch_floats(row_of(&op->v, row) + w->column, SCAN_COLUMNS);
  prefetch_floats(row_of(&op->out, row) + w->column, SCAN_COLUMNS);
  prefetch_floats(row_of(&op->decay, row) + w->head * w->decays, w->decays);
  prefetch_floats(row_of(&op->strength, row) + w->head, 1);
}

// Decoding waits for memory, so each of its passes asks for a share of the next tile.
INLINE void prefetch_share(const char *p, i64 bytes) {
  __builtin_prefetch(p, 0, 2);
  if (bytes > 64) __builtin_prefetch(p + 64, 0, 2);
}

// k·S is of the decayed S. Decays by row are folded into the key here, and a single decay is
// applied to the sum, in `token_columns`.
INLINE vec recalling_key(const int by_row, const token *x, i64 i) {
  return by_row ? splat(x->k[i]) * splat(x->decay[i]) : splat(x->k[i]);
}

// The next two functions work on `vectors` vectors of `n` columns each, from column `at` on.

// Applies `count` notes, which leaves the state in `to`, and takes k·S for any `next`.
INLINE void redo_columns(const int vectors, const i64 n, const int by_row, walk *w, i64 at,
                         float *to, const float *const *notes, i64 count, const token *next) {
  const i64 depth = w->op->state.rows;
  const i64 stride = vectors > 1 ? SCAN_COLUMNS : w->op->state.columns;
  const float *from = w->state + at;
  const char *ahead = w->ahead;
  const i64 pace = w->pace;
  const token x = next ? *next : (token){0};
  vec recalled[VECTORS], cells[VECTORS];
  UNROLL for (int j = 0; j < vectors; j++) recalled[j] = (vec){0};
  for (i64 i = 0; i < depth; i++) {
    prefetch_share(ahead + i * pace, pace);
    UNROLL for (int j = 0; j < vectors; j++) cells[j] = load_upto(from + i * stride + j * LANES, n);
    for (i64 m = 0; m < count; m++) {
      const float *note = notes[m];
      vec key = splat(note[stride + i]), decay = splat(note[stride + depth + i * by_row]);
      UNROLL for (int j = 0; j < vectors; j++)
        cells[j] = fmadd(key, load_upto(note + at + j * LANES, n), cells[j] * decay);
    }
    if (count)
      UNROLL for (int j = 0; j < vectors; j++)
        store_upto(to + at + i * stride + j * LANES, cells[j], n);
    if (!next) continue;
    vec key = recalling_key(by_row, &x, i);
    UNROLL for (int j = 0; j < vectors; j++) recalled[j] = fmadd(key, cells[j], recalled[j]);
  }
  UNROLL for (int j = 0; j < vectors; j++) store_upto(w->recalled + at + j * LANES, recalled[j], n);
}

// Applies one token, which leaves the state in `to`, and takes k·S for `next` if it `recalls`.
INLINE void token_columns(const int vectors, const i64 n, const int by_row, const int recalls,
                          walk *w, i64 at, float *to, const token x, const token next,
                          float *note) {
  const scan_op *op = w->op;
  const i64 depth = op->state.rows, stride = vectors > 1 ? SCAN_COLUMNS : op->state.columns;
  const float *from = w->state + at;
  const char *ahead = w->ahead;
  const i64 pace = w->pace;
  vec write[VECTORS], read[VECTORS], recalled[VECTORS], decay = splat(*x.decay);
  UNROLL for (int j = 0; j < vectors; j++) {
    vec old = load_upto(w->recalled + at + j * LANES, n);
    write[j] = (load_upto(x.v + at + j * LANES, n) - (by_row ? old : old * decay)) * x.strength;
    if (note) store_upto(note + at + j * LANES, write[j], n);
    read[j] = recalled[j] = (vec){0};
  }
  for (i64 i = 0; i < depth; i++) {
    if (!recalls) prefetch_share(ahead + i * pace, pace);
    vec key = splat(x.k[i]), query = splat(x.q[i]), kept = by_row ? splat(x.decay[i]) : decay;
    vec next_key = recalls ? recalling_key(by_row, &next, i) : key;
    UNROLL for (int j = 0; j < vectors; j++) {
      vec cell = fmadd(key, write[j], load_upto(from + i * stride + j * LANES, n) * kept);
      store_upto(to + at + i * stride + j * LANES, cell, n);
      read[j] = fmadd(query, cell, read[j]);
      if (recalls) recalled[j] = fmadd(next_key, cell, recalled[j]);
    }
  }
  vec skip = splat(op->skip ? op->skip[w->head] : 0.0f);
  UNROLL for (int j = 0; j < vectors; j++) {
    i64 i = at + j * LANES;
    store_upto(x.out + i, fmadd(load_upto(x.v + i, n), skip, read[j]), n);
    store_upto(w->recalled + i, recalled[j], n);
  }
}

// Applies the notes from position `start` to `end`.
static void redo(walk *w, const step *s, const chunk *c, i64 tile, i64 start, i64 end, float *to,
                 const token *next) {
  const tiles *t = &w->op->state;
  if (start == end && !next) return;
  do {
    const float *notes[MOST_NOTES];
    i64 count = min(end - start, MOST_NOTES);
    for (i64 m = 0; m < count; m++) notes[m] = note_at(s, c, t, tile, start++);
    if (t->columns < SCAN_COLUMNS)
      for (i64 j = 0; j < t->columns; j += LANES)
        redo_columns(1, t->columns - j, w->decays > 1, w, j, to, notes, count, next);
    else if (w->decays > 1)
      redo_columns(VECTORS, LANES, 1, w, 0, to, notes, count, next);
    else
      redo_columns(VECTORS, LANES, 0, w, 0, to, notes, count, next);
    if (count) w->state = to;
  } while (start < end);
  w->ahead += t->rows * w->pace;
}

static void take_token(walk *w, float *to, const token *x, const token *next, float *note) {
  const tiles *t = &w->op->state;
  const int by_row = w->decays > 1;
  if (note) {
    memcpy(note + t->columns, x->k, t->rows * sizeof(float));
    memcpy(note + t->columns + t->rows, x->decay, w->decays * sizeof(float));
  }
  if (t->columns < SCAN_COLUMNS)
    for (i64 j = 0; j < t->columns; j += LANES)
      token_columns(1, t->columns - j, by_row, !!next, w, j, to, *x, next ? *next : *x, note);
  else if (next && by_row)
    token_columns(VECTORS, LANES, 1, 1, w, 0, to, *x, *next, note);
  else if (next)
    token_columns(VECTORS, LANES, 0, 1, w, 0, to, *x, *next, note);
  else if (by_row)
    token_columns(VECTORS, LANES, 1, 0, w, 0, to, *x, *x, note);
  else
    token_columns(VECTORS, LANES, 0, 0, w, 0, to, *x, *x, note);
  w->state = to;
}

static void scan_task(const void *context, i64 task, int member) {
  const scan_op *op = ((const scan_job *)context)->op;
  const step *s = ((const scan_job *)context)->step;
  const tiles *t = &op->state;
  const chunk *c = &s->chunks[task / t->count];
  i64 tile = task % t->count, size = t->rows * t->columns * sizeof(float);
  i64 heads = op->strength.width, head = tile * t->columns * heads / op->v.width;
  i64 later = min(task + 1, s->chunk_count * t->count - 1);
  i64 passes = op->delta || c->stored_at < c->position ? 2 : 1;
  float *stored = tile_in(s, c->recurrent, t, tile), *copy = own_scratch(s, member);
  walk w = {.op = op,
            .head = head,
            .key_column = head * op->k.width / (heads * t->rows) * t->rows,
            .column = tile * t->columns,
            .decays = op->decay.width / heads,
            .state = stored,
            .ahead = (char *)tile_in(s, s->chunks[later / t->count].recurrent, t, later % t->count),
            .pace = t->columns * sizeof(float) / passes};
  if (c->stored_at == 0) memset(stored, 0, size);  // whatever its blocks held

  token next = c->rows ? token_at(&w, c->first_row) : (token){0};
  const token *recalling = op->delta && c->rows ? &next : NULL;
  i64 split = min(c->store_at, c->position);
  redo(&w, s, c, tile, c->stored_at, split, stored, split == c->position ? recalling : NULL);
  if (split < c->position) redo(&w, s, c, tile, split, c->position, copy, recalling);

  for (i64 i = 0; i < c->rows; i++) {
    i64 at = c->position + i, row = c->first_row + i;
    token x = next;
    if (i + 1 < c->rows) next = token_at(&w, row + 1);
    if (i + 2 < c->rows) prefetch_token(&w, row + 2);
    float *note = at < c->store_at ? NULL : note_at(s, c, t, tile, at);
    take_token(&w, note ? copy : stored, &x, i + 1 < c->rows ? recalling : NULL, note);
    if (s->snapshots[row]) memcpy(tile_in(s, s->snapshots[row], t, tile), w.state, size);
  }
}

OP(scan) { team_run(s->team, scan_task, &(scan_job){op, s}, s->chunk_count * op->state.count); }
