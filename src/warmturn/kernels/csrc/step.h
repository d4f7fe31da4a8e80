// What every op sees of one step. `native.py` mirrors these structs, and fills each op's own
// struct from the fields of its class in `ops.py`, in order.
#pragma once
#include "team.h"
#include "vec.h"

#define EXPORT __attribute__((visibility("default")))

#define PAGE_TOKENS 32
#define SCRATCH_FLOATS (1 << 20)

// Columns of an activation buffer, or none if `data` is NULL. Rows are padded to whole vectors.
typedef struct {
  float *data;
  i64 stride, width;
  i64 per_output;  // it has rows for each output, not for each token
  i64 copies;      // that many
} view;

// Weights as [expert][panel][column][row within the panel], where a row is one output. `coded.h`
// says how the quantised formats differ, and the fields after `format` are theirs.
typedef struct {
  char *data;
  i64 rows, columns, format;
  const int8_t *levels;  // that the codes of NIBBLES stand for
  i64 zero;              // the code that stands for 0, in a format without levels
  i64 block;             // columns that share a scale
  i64 scale_format, scaling;
  i64 terms;             // bytes into which a product cuts each activation
  const int32_t *order;  // for each expert and column, the input that it multiplies; or NULL
} matrix;

// Consecutive tokens of one sequence, and the pool blocks that hold its state.
typedef struct {
  i64 first_row, rows, position;
  const int32_t *full, *window;  // [page][block]
  const int32_t *recurrent;
  i64 full_blocks, window_blocks;  // in a page
  i64 replays;                     // its full KV is in the pool already, and must be left as it is
  i64 writes_window, anchor;       // see `Chunk` in step.py
  float *ring;                     // see `Ring` in step.py
  i64 stored_at, store_at;
} chunk;

typedef struct reader reader;

typedef struct {
  i64 rows, outputs, chunk_count;
  const chunk *chunks;
  const int32_t *tokens;
  const int32_t *output_rows;
  const int32_t *const *snapshots;  // by row: blocks that get the recurrent state after it, or NULL
  char *pool;
  i64 block_bytes, kv_format;
  i64 values_per_scale;  // see `KvFormat` in cache/kv_format.py
  team *team;
  float *scratch;  // SCRATCH_FLOATS shared by the team, then as many for each member
  void *codes;     // room for the quantised input of any product
  i64 ring_slots;
  reader *reader;  // that reads mapped weights ahead, or NULL
} step;

#define OP(name) EXPORT void op_##name(const name##_op *op, const step *s)

INLINE float *own_scratch(const step *s, int member) {
  return s->scratch + (member + 1) * SCRATCH_FLOATS;
}

INLINE i64 rows_of(const view *v, const step *s) {
  return (v->per_output ? s->outputs : s->rows) * v->copies;
}
INLINE float *row_of(const view *v, i64 row) { return v->data + row * v->stride; }

INLINE const chunk *chunk_of(const step *s, i64 row) {
  const chunk *c = s->chunks;
  while (row >= c->first_row + c->rows) c++;
  return c;
}

typedef void row_fn(const void *op, const step *, i64 row);

// Calls `fn` for each row, on the whole team when the rows are worth sharing out.
void for_rows(row_fn *fn, const void *op, const step *, i64 rows, i64 cost_per_row);
