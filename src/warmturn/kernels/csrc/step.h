// What every op sees of one step. `native.py` mirrors these structs, and fills each op's own
// struct from the fields of its class in `ops.py`, in order.
#pragma once
#include "team.h"
#include "vec.h"

#define EXPORT __attribute__((visibility("default")))

#define PAGE_TOKENS 32
#define SCRATCH_FLOATS (1 << 20)

// Columns of an activation buffer. Rows are padded, so a whole panel may always be stored.
typedef struct {
  float *data;
  i64 stride, width;
  i64 per_output;  // it has a row for each output, not for each token
} view;

// Weights as [panel][column][row within the panel], where a row is one output.
typedef struct {
  char *data;
  i64 rows, columns, format;
} matrix;

// Consecutive tokens of one sequence, and the pool blocks that hold its state.
typedef struct {
  i64 first_row, rows, position;
  const int32_t *full, *window;  // [page][layer]
  const int32_t *recurrent;
  i64 replays;  // its full KV is in the pool already, and must be left as it is
} chunk;

typedef struct {
  i64 rows, outputs, chunk_count;
  const chunk *chunks;
  const int32_t *tokens;
  const int32_t *output_rows;
  const int32_t *const *snapshots;  // by row: blocks that get the recurrent state after it, or NULL
  char *pool;
  i64 block_bytes, kv_format;
  team *team;
  float *scratch;  // SCRATCH_FLOATS shared by the team, then as many for each member
} step;

#define OP(name) EXPORT void op_##name(const name##_op *op, const step *s)

INLINE i64 rows_of(const view *v, const step *s) { return v->per_output ? s->outputs : s->rows; }
INLINE float *row_of(const view *v, i64 row) { return v->data + row * v->stride; }

INLINE const chunk *chunk_of(const step *s, i64 row) {
  const chunk *c = s->chunks;
  while (row >= c->first_row + c->rows) c++;
  return c;
}

typedef void row_fn(const void *op, const step *, i64 row);

// Calls `fn` for each row, on the whole team when the rows are worth sharing out.
void for_rows(row_fn *fn, const void *op, const step *, i64 rows, i64 cost_per_row);
