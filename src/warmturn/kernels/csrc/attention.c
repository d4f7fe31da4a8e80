// Paged attention. A page holds, for each layer and head, K as [dimension][token] and then V as
// [token][dimension], so that both products are plain tiles. Neither crosses a pool block. A latent
// is stored once, as K, and turned into V while it is in the cache.
//
// Quantised K and V are each followed by their scales, as [copy][token]. The products are taken
// over the codes, and the scales are applied to the scores and to the softmax's weights.
//
// Positions are cut into spans at multiples of SPAN. A query's softmax over each span is computed
// alone, and the spans are merged in order. Prefill does that in one task and decode shares the
// spans out over the team, with the same arithmetic.
#include "step.h"
#include "tile.h"

#define SPAN 256
#define SPAN_PAGES (SPAN / PAGE_TOKENS)
#define UNIT_QUERIES 96  // that read a span while it is in the cache

typedef struct {
  view out, q, k, v;
  i64 kv_heads, head_dim;
  float scale;
  i64 window, offset, latent;
  const float *sinks;
  i64 first;
} attention_op;

// A query's softmax over some positions: the largest score, and sums weighted relative to it.
typedef struct {
  float top, total, padding[14], values[];
} partial;

typedef struct {
  const attention_op *op;
  const step *step;
  i64 group;  // of query heads, that share one KV head
  i64 unit_tokens, partial_floats;
  i64 scale_copies, piece_bytes;  // of one head's keys or values in a page
  i64 spans, queries;  // the most that any unit has
} attention_job;

// The queries that some tokens of one chunk put to one KV head, ordered by token.
typedef struct {
  const attention_job *job;
  const chunk *chunk;
  i64 head, row, position, queries;
  float *q;  // [query][dimension], scaled
} unit;

enum { KEYS, VALUES };

// Where a head's keys or values lie in each page of a chunk.
typedef struct {
  const int32_t *blocks;
  i64 stride, block_bytes;
  char *start;
} piece;

INLINE piece piece_of(const attention_job *job, const chunk *c, i64 head, i64 half) {
  const attention_op *op = job->op;
  i64 index = op->latent ? head : 2 * head + half, size = job->step->block_bytes;
  i64 offset = op->offset + index * job->piece_bytes;
  return (piece){(op->window ? c->window : c->full) + offset / size,
                 op->window ? c->window_blocks : c->full_blocks, size,
                 job->step->pool + offset % size};
}

INLINE char *in_page(piece p, i64 page) {
  return p.start + p.blocks[page * p.stride] * p.block_bytes;
}

// Stores one head's key or value for the token in that slot of a page.
INLINE void put(const attention_job *job, char *to, i64 half, i64 slot, const float *x) {
  i64 n = job->op->head_dim, format = job->step->kv_format;
  i64 at = half == KEYS ? slot : slot * n, stride = half == KEYS ? PAGE_TOKENS : 1;
  if (format == BFLOAT16) {
    for (i64 i = 0; i < n; i++) ((uint16_t *)to)[at + i * stride] = to_bfloat16(x[i]);
  } else if (format == FLOAT32) {
    for (i64 i = 0; i < n; i++) ((float *)to)[at + i * stride] = x[i];
  } else {
    uint16_t stored = scale_for(x, n, format), *scales = (uint16_t *)(to + PAGE_TOKENS * n);
    for (i64 copy = 0; copy < job->scale_copies; copy++) scales[copy * PAGE_TOKENS + slot] = stored;
    float scale = from_bfloat16(stored);
    if (format == KV_INT8)
      for (i64 i = 0; i < n; i++) to[at + i * stride] = to_int8(x[i] / scale);
    else
      for (i64 i = 0; i < n; i++) to[at + i * stride] = to_fp8(x[i] / scale);
  }
}

static void store_row(const void *context, const step *s, i64 row) {
  const attention_job *job = context;
  const attention_op *op = job->op;
  const chunk *c = chunk_of(s, row);
  if (c->replays && !op->window) return;
  i64 position = c->position + row - c->first_row, n = op->head_dim;
  i64 page = position / PAGE_TOKENS, slot = position % PAGE_TOKENS;
  for (i64 head = 0; head < op->kv_heads; head++) {
    put(job, in_page(piece_of(job, c, head, KEYS), page), KEYS, slot,
        row_of(&op->k, row) + head * n);
    if (!op->latent)
      put(job, in_page(piece_of(job, c, head, VALUES), page), VALUES, slot,
          row_of(&op->v, row) + head * n);
  }
}

// Writes a page of keys as a page of values.
static char *transpose(char *restrict to, const char *restrict keys, i64 n, i64 format) {
  for (i64 slot = 0; slot < PAGE_TOKENS; slot++)
    if (format == BFLOAT16)
      for (i64 i = 0; i < n; i++)
        ((uint16_t *)to)[slot * n + i] = ((const uint16_t *)keys)[i * PAGE_TOKENS + slot];
    else if (format == FLOAT32)
      for (i64 i = 0; i < n; i++)
        ((float *)to)[slot * n + i] = ((const float *)keys)[i * PAGE_TOKENS + slot];
    else
      for (i64 i = 0; i < n; i++) to[slot * n + i] = keys[i * PAGE_TOKENS + slot];
  if (is_quantised_kv(format))
    memcpy(to + PAGE_TOKENS * n, keys + PAGE_TOKENS * n, PAGE_TOKENS * sizeof(uint16_t));
  return to;
}

// A query sees the positions from `first_seen` up to, not including, `end_seen`.
INLINE i64 end_seen(const unit *u, i64 query) { return u->position + query / u->job->group + 1; }
INLINE i64 first_seen(const unit *u, i64 query) {
  const attention_op *op = u->job->op;
  i64 end = end_seen(u, query);
  return op->window ? max(0, end - op->window) : min(op->first, end - 1);
}

INLINE partial *partial_at(const attention_job *job, float *base, i64 index) {
  return (partial *)(base + index * job->partial_floats);
}

// Turns scores[first..end) into weights, and zeroes the rest of scores[from..to).
static void soften(partial *p, float *scores, i64 from, i64 first, i64 end, i64 to) {
  first = max(first, from), end = min(end, to);
  if (first >= end) {
    for (i64 i = from; i < to; i++) scores[i] = 0;
    p->total = 0;
    return;
  }
  // Lanes keep their absolute positions, and an unseen position adds an exact zero.
  from -= from % LANES;
  for (i64 i = from; i < first; i++) scores[i] = -INFINITY;
  for (i64 i = end; i < to || i % LANES; i++) scores[i] = -INFINITY;
  vec even = splat(-INFINITY), odd = even, total = {0};
  i64 i = from;
  for (; i + LANES < to; i += 2 * LANES) {
    even = vmax(even, load(scores + i));
    odd = vmax(odd, load(scores + i + LANES));
  }
  if (i < to) even = vmax(even, load(scores + i));
  float top = max_lanes(vmax(even, odd));
  for (i = from; i < to; i += LANES) {
    vec weights = exp_negative(load(scores + i) - top);
    store(scores + i, weights);
    total += weights;
  }
  p->top = top;
  p->total = sum_lanes(total);
}

// A few queries, and the positions [from, to) of one span that any of them sees.
typedef struct {
  const float *q;
  i64 head_dim, from, to;
  // While keys are read the values are fetched, and then the next span's keys.
  const char *key_pages[SPAN_PAGES], *value_pages[SPAN_PAGES], *next_pages[SPAN_PAGES];
  float (*scores)[SPAN];
  float *values;  // of the first query's partial
  i64 values_stride;
} span_tile;

INLINE void store_sums(const int rows, const int format, const sums *acc, float *out,
                       i64 stride) {
  UNROLL for (int r = 0; r < rows; r++) {
    sums sum = in_order(format, acc[r]);
    store(out + r * stride, sum.first);
    store(out + r * stride + LANES, sum.second);
  }
}

// Multiplies each query's scores, or its weights, by the scales that those pages have for them.
INLINE void apply_scales(const int rows, const int format, const span_tile *t,
                         const char *const *pages) {
  for (size_t at = t->from - t->from % LANES; at < t->to; at += LANES) {
    const char *scales = pages[at / PAGE_TOKENS] + PAGE_TOKENS * t->head_dim;
    vec scale = load_kv_scales(format, (const uint16_t *)scales + at % PAGE_TOKENS);
    UNROLL for (int r = 0; r < rows; r++) store(&t->scores[r][at], load(&t->scores[r][at]) * scale);
  }
}

INLINE void score(const int rows, const int format, const span_tile *t) {
  const i64 size = size_of(format), n = t->head_dim;
  for (size_t at = t->from - t->from % PANEL; at < t->to; at += PANEL) {
    i64 page = at / PAGE_TOKENS, slot = at % PAGE_TOKENS;
    sums acc[MOST_ROWS];
    clear(rows, acc);
    accumulate(rows, format, acc, t->q, n, t->key_pages[page] + slot * size, PAGE_TOKENS * size, n,
               t->value_pages[page] + slot * n * size, PANEL * size);
    store_sums(rows, format, acc, &t->scores[0][at], SPAN);
    if (is_quantised_kv(format)) __builtin_prefetch(t->value_pages[page] + PAGE_TOKENS * n);
  }
  if (is_quantised_kv(format)) apply_scales(rows, format, t, t->key_pages);
}

INLINE void weigh(const int rows, const int format, const span_tile *t) {
  const i64 size = size_of(format), n = t->head_dim;
  if (is_quantised_kv(format)) apply_scales(rows, format, t, t->value_pages);
  for (i64 column = 0; column < n; column += PANEL) {
    sums acc[MOST_ROWS];
    clear(rows, acc);
    for (size_t at = t->from, count; at < t->to; at += count) {
      i64 page = at / PAGE_TOKENS, slot = at % PAGE_TOKENS;
      count = min(PAGE_TOKENS - slot, t->to - at);
      accumulate(rows, format, acc, &t->scores[0][at], SPAN,
                 t->value_pages[page] + (slot * n + column) * size, n * size, count,
                 t->next_pages[page] + column * PAGE_TOKENS * size, PANEL * size);
    }
    store_sums(rows, format, acc, t->values + column, t->values_stride);
  }
}

SPECIALISE(score, span_tile, FLOAT32)
SPECIALISE(score, span_tile, BFLOAT16)
SPECIALISE(score, span_tile, KV_INT8)
SPECIALISE(score, span_tile, KV_FP8)
SPECIALISE(weigh, span_tile, FLOAT32)
SPECIALISE(weigh, span_tile, BFLOAT16)
SPECIALISE(weigh, span_tile, KV_INT8)
SPECIALISE(weigh, span_tile, KV_FP8)
typedef void (*const span_functions[KV_FORMATS][MOST_ROWS])(const span_tile *);
static span_functions score_for = {BY_HEIGHT(score, FLOAT32), BY_HEIGHT(score, BFLOAT16),
                                   BY_HEIGHT(score, KV_INT8), BY_HEIGHT(score, KV_FP8)};
static span_functions weigh_for = {BY_HEIGHT(weigh, FLOAT32), BY_HEIGHT(weigh, BFLOAT16),
                                   BY_HEIGHT(weigh, KV_INT8), BY_HEIGHT(weigh, KV_FP8)};

// Writes the partials of some queries for the span that begins at `base`. Returns whether the first
// one's values are finite, which they are not if any value that the tile has read is not.
static int attend_tile(const unit *u, span_tile *t, i64 base, float *out, i64 query, i64 rows) {
  const attention_job *job = u->job;
  const i64 format = job->step->kv_format;
  t->q = u->q + query * t->head_dim;
  t->values = partial_at(job, out, query)->values;
  t->from = max(0, first_seen(u, query) - base);
  t->to = max(t->from, min(SPAN, end_seen(u, query + rows - 1) - base));
  if (t->from < t->to) score_for[format][rows - 1](t);
  for (i64 r = 0; r < rows; r++)
    soften(partial_at(job, out, query + r), t->scores[r], t->from, first_seen(u, query + r) - base,
           end_seen(u, query + r) - base, t->to);
  if (t->from == t->to) return 1;
  weigh_for[format][rows - 1](t);
  vec zeros = {0};
  for (i64 i = 0; i < t->head_dim; i += LANES) zeros += load_upto(t->values + i, t->head_dim - i) * 0.0f;
  return sum_lanes(zeros) == 0;
}

// Writes a partial for each of the unit's queries.
static void attend_span(const unit *u, i64 span, float *out) {
  const attention_job *job = u->job;
  _Alignas(64) float scores[MOST_ROWS][SPAN];
  span_tile t = {.head_dim = job->op->head_dim, .scores = scores};
  t.values_stride = job->partial_floats;
  i64 base = span * SPAN, format = job->step->kv_format;
  i64 first_page = first_seen(u, 0) / PAGE_TOKENS;
  i64 last_page = (end_seen(u, u->queries - 1) - 1) / PAGE_TOKENS;
  piece keys = piece_of(job, u->chunk, u->head, KEYS);
  piece values = piece_of(job, u->chunk, u->head, VALUES);
  for (i64 page = max(first_page, span * SPAN_PAGES); page <= last_page; page++) {
    i64 i = page - span * SPAN_PAGES;
    if (i == SPAN_PAGES) break;
    t.key_pages[i] = in_page(keys, page);
    t.value_pages[i] = in_page(values, page);
    t.next_pages[i] = in_page(keys, min(last_page, page + SPAN_PAGES));
    if (job->op->latent) {  // at the end of the member's scratch
      float *room = u->q + SCRATCH_FLOATS - PANEL - (i + 1) * PAGE_TOKENS * t.head_dim;
      t.value_pages[i] = transpose((char *)room, t.key_pages[i], t.head_dim, format);
    }
  }
  for (i64 query = 0, tiles = ceil_div(u->queries, TILE_ROWS); tiles; tiles--) {
    i64 rows = ceil_div(u->queries - query, tiles);
    // A query weighs the values that only its neighbours see by 0, which does not stop a NaN. An
    // earlier token's state would then be cached with a fault that a cold run does not have.
    if (!attend_tile(u, &t, base, out, query, rows) && rows > 1)
      for (i64 r = 0; r < rows; r++) attend_tile(u, &t, base, out, query + r, 1);
    query += rows;
  }
}

static void merge(const attention_job *job, partial *into, const partial *next) {
  if (next->total == 0) return;
  if (into->total == 0) {
    memcpy(into, next, job->partial_floats * sizeof(float));
    return;
  }
  int rises = next->top > into->top;
  float shrink = exp_negative(splat(-fabsf(next->top - into->top)))[0];
  float a = rises ? shrink : 1.0f, b = rises ? 1.0f : shrink;
  for (i64 i = 0; i < job->op->head_dim; i += LANES)
    store(into->values + i, fmadd(load(into->values + i), splat(a), load(next->values + i) * b));
  into->total = into->total * a + next->total * b;
  if (rises) into->top = next->top;
}

INLINE float *query_in(const view *v, const unit *u, i64 query) {
  i64 group = u->job->group, head = u->head * group + query % group;
  return row_of(v, u->row + query / group) + head * u->job->op->head_dim;
}

INLINE i64 units_in(const attention_job *job, const chunk *c) {
  return job->op->kv_heads * ceil_div(c->rows, job->unit_tokens);
}

static unit find_unit(const attention_job *job, i64 index) {
  const chunk *c = job->step->chunks;
  for (; index >= units_in(job, c); c++) index -= units_in(job, c);
  i64 per_head = ceil_div(c->rows, job->unit_tokens), offset = index % per_head * job->unit_tokens;
  return (unit){job, c, index / per_head, c->first_row + offset, c->position + offset,
                min(job->unit_tokens, c->rows - offset) * job->group};
}

INLINE i64 first_span(const unit *u) { return first_seen(u, 0) / SPAN; }
INLINE i64 end_span(const unit *u) { return ceil_div(end_seen(u, u->queries - 1), SPAN); }

// Puts the unit's queries in the member's scratch, and returns the scratch after them.
static float *load_queries(unit *u, int member) {
  const attention_op *op = u->job->op;
  u->q = own_scratch(u->job->step, member);
  for (i64 query = 0, n = op->head_dim; query < u->queries; query++) {
    const float *q = query_in(&op->q, u, query);
    for (i64 i = 0; i < n; i++) u->q[query * n + i] = q[i] * op->scale;
  }
  return u->q + u->queries * u->job->partial_floats;
}

static void merge_span(const unit *u, float *totals, float *partials) {
  for (i64 query = 0; query < u->queries; query++)
    merge(u->job, partial_at(u->job, totals, query), partial_at(u->job, partials, query));
}

static void write_output(const unit *u, float *totals) {
  for (i64 query = 0; query < u->queries; query++) {
    const partial *p = partial_at(u->job, totals, query);
    const float *sinks = u->job->op->sinks;
    i64 head = u->head * u->job->group + query % u->job->group;
    float scale = 1.0f / (sinks ? p->total + expf(sinks[head] - p->top) : p->total);
    float *out = query_in(&u->job->op->out, u, query);
    for (i64 i = 0; i < u->job->op->head_dim; i++) out[i] = p->values[i] * scale;
  }
}

static void unit_task(const void *context, i64 task, int member) {
  unit u = find_unit(context, task);
  float *totals = load_queries(&u, member), *partials = totals + u.queries * u.job->partial_floats;
  attend_span(&u, first_span(&u), totals);
  for (i64 span = first_span(&u) + 1; span < end_span(&u); span++) {
    attend_span(&u, span, partials);
    merge_span(&u, totals, partials);
  }
  write_output(&u, totals);
}

INLINE float *shared_partials(const attention_job *job, i64 task) {
  return job->step->scratch + task * job->queries * job->partial_floats;
}

static void span_task(const void *context, i64 task, int member) {
  const attention_job *job = context;
  unit u = find_unit(job, task / job->spans);
  i64 span = first_span(&u) + task % job->spans;
  if (span >= end_span(&u)) return;
  load_queries(&u, member);
  attend_span(&u, span, shared_partials(job, task));
}

static void merge_task(const void *context, i64 task, int member) {
  const attention_job *job = context;
  unit u = find_unit(job, task);
  float *totals = shared_partials(job, task * job->spans);
  for (i64 i = 1; i < end_span(&u) - first_span(&u); i++)
    merge_span(&u, totals, shared_partials(job, task * job->spans + i));
  write_output(&u, totals);
}

OP(attention) {
  attention_job job = {op, s, op->q.width / op->head_dim / op->kv_heads};
  job.unit_tokens = max(1, UNIT_QUERIES / job.group);
  job.scale_copies = s->values_per_scale ? op->head_dim / s->values_per_scale : 0;
  job.piece_bytes =
      PAGE_TOKENS * (op->head_dim * size_of(s->kv_format) + job.scale_copies * sizeof(uint16_t));
  job.partial_floats = sizeof(partial) / sizeof(float) + ceil_div(op->head_dim, PANEL) * PANEL;
  if (op->k.data) for_rows(store_row, &job, s, s->rows, 4 * op->k.width);

  i64 units = 0;
  for (i64 i = 0; i < s->chunk_count; i++) units += units_in(&job, &s->chunks[i]);
  if (units < 8 * team_size(s->team))
    for (i64 i = 0; i < units; i++) {
      unit u = find_unit(&job, i);
      job.spans = max(job.spans, end_span(&u) - first_span(&u));
      job.queries = max(job.queries, u.queries);
    }
  if (job.spans > 1 && units * job.spans * job.queries * job.partial_floats <= SCRATCH_FLOATS) {
    team_run(s->team, span_task, &job, units * job.spans);
    team_run(s->team, merge_task, &job, units);
  } else {
    team_run(s->team, unit_task, &job, units);
  }
}
