// The ops with recurrent state. Both go token by token, so a snapshot can follow any token.
//
// State is cut into tiles of independent columns, each of which lies within one pool block. A
// task takes one tile through one chunk.
#include "step.h"

#define SCAN_COLUMNS 32  // in the widest tile

typedef struct {
  const i64 *offsets;  // of each tile, in bytes from the start of the sequence's state
  i64 count, rows, columns;
} tiles;

typedef struct {
  const void *op;
  const step *step;
} recurrent_job;

INLINE float *tile_in(const step *s, const int32_t *blocks, const tiles *t, i64 tile) {
  i64 offset = t->offsets[tile], size = s->block_bytes;
  return (float *)(s->pool + blocks[offset / size] * size + offset % size);
}

INLINE i64 tile_bytes(const tiles *t) { return t->rows * t->columns * sizeof(float); }

// The chunk's own tile. A sequence starts from zeros, whatever its blocks held.
static float *open_tile(const step *s, const chunk *c, const tiles *t, i64 tile) {
  float *state = tile_in(s, c->recurrent, t, tile);
  if (c->position == 0) memset(state, 0, tile_bytes(t));
  return state;
}

INLINE void snapshot(const step *s, i64 row, const tiles *t, i64 tile, const float *state) {
  if (s->snapshots[row]) memcpy(tile_in(s, s->snapshots[row], t, tile), state, tile_bytes(t));
}

typedef struct {
  view x;
  const float *weight, *bias;
  tiles state;  // the inputs before this one, oldest first
} conv_op;

static void conv_task(const void *context, i64 task, int member) {
  const conv_op *op = ((const recurrent_job *)context)->op;
  const step *s = ((const recurrent_job *)context)->step;
  const chunk *c = &s->chunks[task / op->state.count];
  i64 tile = task % op->state.count, n = op->state.columns, kept = op->state.rows;
  i64 channels = op->x.width;
  float *state = open_tile(s, c, &op->state, tile);
  const float *weight = op->weight + tile * n, *bias = op->bias ? op->bias + tile * n : NULL;
  for (i64 row = c->first_row; row < c->first_row + c->rows; row++) {
    float *x = row_of(&op->x, row) + tile * n;
    for (i64 i = 0; i < n; i += LANES) {
      vec newer = load_upto(x + i, n - i), sum = bias ? load_upto(bias + i, n - i) : (vec){0};
      for (i64 j = kept; j > 0; j--) {
        sum = fmadd(newer, load_upto(weight + j * channels + i, n - i), sum);
        vec older = load_upto(state + (j - 1) * n + i, n - i);
        store_upto(state + (j - 1) * n + i, newer, n - i);
        newer = older;
      }
      sum = fmadd(newer, load_upto(weight + i, n - i), sum);
      store_upto(x + i, sum * sigmoid(sum), n - i);
    }
    snapshot(s, row, &op->state, tile, state);
  }
}

OP(conv) {
  team_run(s->team, conv_task, &(recurrent_job){op, s}, s->chunk_count * op->state.count);
}

typedef struct {
  view out, q, k, v, decay, strength;
  const float *skip;
  i64 delta;
  tiles state;  // [key dimension][value column]
} scan_op;

// One token's effect on `vectors` vectors of state columns, which hold `n` columns each.
INLINE void scan_token(const int vectors, const i64 n, const scan_op *op, float *state,
                       const float *q, const float *k, const float *v, float decay,
                       float strength, float skip, float *out, const char *ahead) {
  const i64 depth = op->state.rows, stride = op->state.columns;
  vec write[SCAN_COLUMNS / LANES], read[SCAN_COLUMNS / LANES];
  UNROLL for (int j = 0; j < vectors; j++) write[j] = read[j] = (vec){0};
  if (op->delta)
    for (i64 i = 0; i < depth; i++)
      UNROLL for (int j = 0; j < vectors; j++)
        write[j] = fmadd(splat(k[i]), load_upto(state + i * stride + j * LANES, n), write[j]);
  UNROLL for (int j = 0; j < vectors; j++)
    write[j] = (load_upto(v + j * LANES, n) - write[j] * decay) * strength;
  for (i64 i = 0; i < depth; i++) {
    __builtin_prefetch(ahead + i * 128, 1, 2);
    __builtin_prefetch(ahead + i * 128 + 64, 1, 2);
    vec key = splat(k[i]), query = splat(q[i]);
    UNROLL for (int j = 0; j < vectors; j++) {
      float *cell = state + i * stride + j * LANES;
      vec next = fmadd(key, write[j], load_upto(cell, n) * decay);
      store_upto(cell, next, n);
      read[j] = fmadd(query, next, read[j]);
    }
  }
  UNROLL for (int j = 0; j < vectors; j++)
    store_upto(out + j * LANES, fmadd(load_upto(v + j * LANES, n), splat(skip), read[j]), n);
}

static void scan_task(const void *context, i64 task, int member) {
  const scan_op *op = ((const recurrent_job *)context)->op;
  const step *s = ((const recurrent_job *)context)->step;
  const tiles *t = &op->state;
  const chunk *c = &s->chunks[task / t->count];
  i64 tile = task % t->count, column = tile * t->columns, heads = op->decay.width;
  i64 head = column / (op->v.width / heads), key_heads = op->k.width / t->rows;
  i64 key_column = head / (heads / key_heads) * t->rows;
  float *state = open_tile(s, c, t, tile), skip = op->skip ? op->skip[head] : 0.0f;
  i64 next = min(task + 1, s->chunk_count * t->count - 1);
  const char *ahead = (char *)tile_in(s, s->chunks[next / t->count].recurrent, t, next % t->count);
  for (i64 row = c->first_row; row < c->first_row + c->rows; row++, ahead = (char *)state) {
    const float *q = row_of(&op->q, row) + key_column, *k = row_of(&op->k, row) + key_column;
    const float *v = row_of(&op->v, row) + column;
    float *out = row_of(&op->out, row) + column;
    float decay = row_of(&op->decay, row)[head], strength = row_of(&op->strength, row)[head];
    if (op->delta) strength = sigmoid(splat(strength))[0];
    if (t->columns == SCAN_COLUMNS)
      scan_token(SCAN_COLUMNS / LANES, LANES, op, state, q, k, v, decay, strength, skip, out,
                 ahead);
    else
      for (i64 j = 0; j < t->columns; j += LANES)
        scan_token(1, t->columns - j, op, state + j, q, k, v + j, decay, strength, skip,
                   out + j, ahead);
    snapshot(s, row, t, tile, state);
  }
}

OP(scan) {
  team_run(s->team, scan_task, &(recurrent_job){op, s}, s->chunk_count * op->state.count);
}
