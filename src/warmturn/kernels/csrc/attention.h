// Paged attention. A page holds, for each layer and head, K as [dimension][token] and then V as
// [token][dimension], so that both products are plain tiles. Neither crosses a pool block. MLA's
// latent is stored once, as K, and is transposed into V each time that a page is read.
//
// Quantised K and V are each followed by their scales, as [copy][token]. The products are taken
// over the codes, and the scales are applied to the scores and to the softmax's weights. `KvFormat`
// in cache/kv_format.py says why a head may have several copies of a scale.
//
// Positions are cut into spans at multiples of SPAN. A query's softmax over each span is computed
// alone (`softmax.c`), and the spans are merged in order. Its result is therefore the same
// whichever queries are beside it, and whichever threads take its spans (`attention.c`).
#pragma once
#include "step.h"
#include "tile.h"

#define SPAN 256
#define UNIT_QUERIES 96  // at most, that read a page while it is in the processor's cache

typedef struct {
  view out, q, k, v;
  i64 kv_heads, head_dim;
  float scale;
  i64 window, offset, latent;
  const float *sinks;
  i64 first, reach, block;
} attention_op;

enum { NO_BLOCK, CAUSAL_BLOCK, BIDIRECTIONAL_BLOCK };

// An op, and the sizes that follow from it.
typedef struct {
  const attention_op *op;
  const step *step;
  i64 group;                      // of query heads, that share one KV head
  i64 scale_copies, piece_bytes;  // of one head's keys or values in a page
  i64 partial_floats;
} attention_layer;

// A chunk's pages of the layer's class, as [page][block].
typedef struct {
  const int32_t *blocks;
  i64 stride;
} page_table;

INLINE page_table table_of(const attention_op *op, const chunk *c) {
  if (op->window) return (page_table){c->window, c->window_blocks};
  return (page_table){c->full, c->full_blocks};
}

enum { KEYS, VALUES };

// Where one head's keys or values lie in a page. A `half` is KEYS or VALUES.
typedef struct {
  i64 block, block_bytes;
  char *start;
} piece;

INLINE piece piece_of(const attention_layer *layer, i64 head, i64 half) {
  i64 index = layer->op->latent ? head : 2 * head + half, size = layer->step->block_bytes;
  i64 offset = layer->op->offset + index * layer->piece_bytes;
  return (piece){offset / size, size, layer->step->pool + offset % size};
}

INLINE char *in_page(piece p, page_table table, i64 page) {
  return p.start + table.blocks[page * table.stride + p.block] * p.block_bytes;
}

// One head of one token. It sees the positions from `first` up to, not including, `end`.
typedef struct {
  page_table table;
  i64 row, head, first, end;
} query;

// A query's softmax over some positions: the largest score, and sums weighted relative to it. The
// mass is the sum of the weights, or 0 if there are no positions. Only the layer's
// `partial_floats` of it are used.
typedef struct {
  float top, mass, padding[14], values[MOST_HEAD_DIM];
} partial;

// What is computed for one query. Its size is constant, so that a tile needs one pointer for all
// its rows, and is an odd number of cache lines, so that those fall in different cache sets.
typedef struct {
  float q[MOST_HEAD_DIM], scores[SPAN], padding[16];
  partial span, total;
} query_state;

// A member's scratch.
typedef struct {
  query_state states[UNIT_QUERIES];
  float latent_values[PAGE_TOKENS * (MOST_HEAD_DIM + 1)];
} workspace;

// Queries to one KV head, from any chunks. Neighbours that have a page in common read it together.
typedef struct {
  const attention_layer *layer;
  workspace *space;
  i64 kv_head, count;
  query queries[UNIT_QUERIES];
} unit;

// Writes the keys and values of the step's tokens to the pool.
void store_kv(const attention_layer *);

// Puts the unit's queries in its workspace, with no positions in their totals.
void load_queries(const unit *);

// Computes each query's partial over the span with that number, into its state's `span`.
void attend_span(const unit *, i64 span);

// Extends `into` by the positions of `next`. Callers merge in order, since rounding depends on it.
void merge_partial(const attention_layer *, partial *into, const partial *next);

// Normalises a query's total, with any sink, and writes it to the op's output.
void write_output(const attention_layer *, const query *, const partial *total);
