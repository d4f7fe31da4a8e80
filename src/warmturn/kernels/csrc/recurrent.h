// What `conv.c`, `scan.c` and `compress.c` share. Each can take a snapshot after any token.
//
// State is cut into tiles of independent columns, each of which lies within one pool block. A task
// takes some columns through one chunk. Past `store_at` it works on a copy, and leaves in the ring
// a note for each token, which is what a later step needs to repeat that token's update. `Ring` in
// step.py describes `stored_at` and `store_at`.
#pragma once
#include "step.h"

#define LINE_FLOATS 16  // in a cache line

typedef struct {
  const i64 *offsets;  // of each tile, in bytes from the start of the sequence's state
  i64 count, rows, columns;
  i64 ring_offset, note_floats;
} tiles;

INLINE float *tile_in(const step *s, const int32_t *blocks, const tiles *t, i64 tile) {
  i64 offset = t->offsets[tile], size = s->block_bytes;
  return (float *)(s->pool + blocks[offset / size] * size + offset % size);
}

INLINE float *note_at(const step *s, const chunk *c, const tiles *t, i64 tile, i64 position) {
  i64 slots = s->ring_slots;
  return c->ring + t->ring_offset * slots + (tile * slots + position % slots) * t->note_floats;
}

// The rows of a buffer are too far apart for the processor to fetch the next ones by itself.
INLINE void prefetch_floats(const float *p, i64 count) {
  for (i64 i = 0; i < count; i += LINE_FLOATS) __builtin_prefetch(p + i);
}
