// What the ops of sparse attention share. `Part` in ops.py describes how their state is stored.
//
// There is one KV head, and different tokens read different entries. So entries are widened to
// float32 a batch at a time, and are the rows of a tile. Query heads are the columns of its panel.
// A head's sums stay in its own lane, and do not depend on which heads are beside it.
#pragma once
#include "step.h"
#include "tile.h"

#define MOST_HEADS 128  // These three are as in model/indexer.py and model/compressed.py.
#define MOST_TOP_K (1 << 16)
#define MOST_RATE 1024
#define BATCH_ENTRIES 96  // TILE_ROWS divides it.

// Room for an entry with any padding of its slices, and for a vector that passes its end.
#define MOST_ENTRY_FLOATS (MOST_HEAD_DIM + MOST_RATE + 48)

// As `Part` in ops.py. A `rate` of 0 stands for None.
typedef struct {
  i64 offset, entry_width, width, rate, window, first;
} part;

// The entries that one token sees in a part are those from `first` up to, not including, `end`.
typedef struct {
  const step *step;
  const part *part;
  const int32_t *blocks;  // [page][block]
  i64 page_blocks;
  i64 position, first, end;
  const float *latest;  // the last of them, if the op has it as an operand
} entries;

entries entries_seen(const step *, const part *, const view *latest, i64 row);

INLINE i64 entry_count(entries seen) { return seen.end - seen.first; }

// Widens the entry with that number into `out`, which has room for `entry_stride` floats.
void read_entry(const entries *, i64 number, float *out);

// An odd number of cache lines, so that the entries of a batch fall in different cache sets.
INLINE i64 entry_stride(const part *p) { return ((ceil_div(p->rate * p->width, 16) + 1) | 1) * 16; }

// Lays `count` heads of `dim` values out as [value][PANEL], with zeros if there are fewer heads.
INLINE void make_panel(float *panel, const float *heads, i64 count, i64 dim) {
  if (count < PANEL) memset(panel, 0, dim * PANEL * sizeof(float));
  for (i64 head = 0; head < min(count, PANEL); head++)
    for (i64 i = 0; i < dim; i++) panel[i * PANEL + head] = heads[head * dim + i];
}

// The products of TILE_ROWS entries with a panel of queries.
INLINE void score_tile(sums *scores, const float *batch, i64 stride, const float *panel, i64 dim) {
  const char *queries = (const char *)panel;
  clear(TILE_ROWS, scores);
  accumulate(TILE_ROWS, FLOAT32, scores, batch, stride, queries, 4 * PANEL, dim, queries, 0);
}
