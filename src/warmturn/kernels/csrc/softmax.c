// The arithmetic of attention: a unit's softmax over one span, and the merging of spans.
//
// Pages are read one at a time, by all the queries that see them, while the next is fetched. Scores
// are in powers of 2.
#include "attention.h"

#define SPAN_PAGES (SPAN / PAGE_TOKENS)
#define ROW_FLOATS (sizeof(((workspace *)0)->rows[0]) / sizeof(float))
#define LOG2_E 1.44269504f

// Some rows of a workspace times a page's keys or values.
typedef struct {
  const float *a;
  const char *b;
  float *out;
  i64 half, depth, columns, out_stride;
  const char *ahead;  // to fetch meanwhile, by this much for each panel and step of depth
  i64 ahead_step;
} page_product;

// Scores are written in order. Values are added to `out`, and stay in the order of `sums`.
INLINE void multiply_tile(const int rows, const int format, const page_product *p) {
  // With few rows, one panel has too few sums to hide the latency of a multiply-add.
  const int panels = rows <= 2 && 2 * PANEL <= PAGE_TOKENS ? 2 : 1;
  const i64 size = size_of(format), b_stride = p->columns * size, ahead_step = p->ahead_step;
  const char *ahead = p->ahead;
  for (i64 column = 0; column < p->columns; column += panels * PANEL) {
    sums acc[2][MOST_ROWS];
    const float *a[MOST_ROWS];
    const char *b = p->b + column * size;
    float *out = p->out + column;
    const i64 out_stride = p->out_stride;
    UNROLL for (int r = 0; r < rows; r++) a[r] = p->a + r * ROW_FLOATS;
    UNROLL for (int i = 0; i < panels; i++) clear(rows, acc[i]);
    if (p->half == VALUES)
      UNROLL for (int i = 0; i < panels; i++)
        UNROLL for (int r = 0; r < rows; r++) {
          acc[i][r].first = load(out + r * out_stride + i * PANEL);
          acc[i][r].second = load(out + r * out_stride + i * PANEL + LANES);
        }
    for (i64 left = p->depth / 4; left; left--) {
      UNROLL for (int k = 0; k < 4; k++, b += b_stride, ahead += panels * ahead_step) {
        if (k * panels * PANEL * size % 64 == 0) __builtin_prefetch(ahead, 0, LOCALITY);
        if (panels * PANEL * size > 64) __builtin_prefetch(ahead + 64, 0, LOCALITY);
        UNROLL for (int i = 0; i < panels; i++)
          multiply_add(rows, format, acc[i], a, k, b + i * PANEL * size);
      }
      UNROLL for (int r = 0; r < rows; r++) a[r] += 4;
    }
    for (int k = 0; k < p->depth % 4; k++, b += b_stride)
      UNROLL for (int i = 0; i < panels; i++)
        multiply_add(rows, format, acc[i], a, k, b + i * PANEL * size);
    const int are_scores = p->half == KEYS;
    UNROLL for (int i = 0; i < panels; i++)
      UNROLL for (int r = 0; r < rows; r++) {
        sums sum = are_scores ? in_order(format, acc[i][r]) : acc[i][r];
        store(out + r * out_stride + i * PANEL, sum.first);
        store(out + r * out_stride + i * PANEL + LANES, sum.second);
      }
  }
}

SPECIALISE(multiply_tile, page_product, FLOAT32)
SPECIALISE(multiply_tile, page_product, BFLOAT16)
SPECIALISE(multiply_tile, page_product, KV_INT8)
SPECIALISE(multiply_tile, page_product, KV_FP8)
static void (*const multiply_tile_for[KV_FORMATS][MOST_ROWS])(const page_product *) = {
    BY_HEIGHT(multiply_tile, FLOAT32), BY_HEIGHT(multiply_tile, BFLOAT16),
    BY_HEIGHT(multiply_tile, KV_INT8), BY_HEIGHT(multiply_tile, KV_FP8)};

// Between them, the tiles fetch the next page at an even pace.
INLINE void multiply_page(page_product p, i64 format, i64 rows) {
  i64 tiles = ceil_div(rows, TILE_ROWS), steps = p.depth * ceil_div(p.columns, PANEL);
  i64 shorter = rows / tiles, longer = rows % tiles;
  p.ahead_step = ceil_div(PANEL * size_of(format), tiles);
  for (i64 tile = 0; tile < tiles; tile++) {
    i64 height = shorter + (tile < longer);
    multiply_tile_for[format][height - 1](&p);
    p.a += height * ROW_FLOATS;
    p.out += height * p.out_stride;
    p.ahead += steps * p.ahead_step;
  }
}

// Consecutive queries of a unit that read the same page.
typedef struct {
  const char *keys, *values;
  i64 position;  // of the page
  i64 query, count;
  i64 first, end;  // the positions that all of them see
} reading;

// Lists the readings of a span in order of position, and returns how many there are.
static i64 list_readings(const unit *u, i64 span, reading *readings) {
  piece keys = piece_of(u->layer, u->kv_head, KEYS);
  piece values = piece_of(u->layer, u->kv_head, VALUES);
  i64 count = 0;
  for (i64 page = span * SPAN_PAGES; page < (span + 1) * SPAN_PAGES; page++) {
    i64 start = page * PAGE_TOKENS, stop = start + PAGE_TOKENS;
    for (i64 i = 0; i < u->count;) {
      const query *q = &u->queries[i++];
      if (q->first >= stop || q->end <= start) continue;
      reading r = {in_page(keys, q->table, page), in_page(values, q->table, page), start, i - 1};
      r.first = max(start, q->first);
      r.end = min(stop, q->end);
      for (q++; i < u->count && q->first < stop && q->end > start; i++, q++) {
        if (q->table.blocks != q[-1].table.blocks && in_page(keys, q->table, page) != r.keys) break;
        r.first = max(r.first, q->first);
        r.end = min(r.end, q->end);
      }
      r.count = i - r.query;
      readings[count++] = r;
    }
  }
  return count;
}

// The keys that are likely to be read after this span: the next span's, or else the next head's.
static const char *keys_after(const unit *u, i64 span) {
  const query *q = &u->queries[0];
  piece keys = piece_of(u->layer, u->kv_head, KEYS);
  i64 next = max(q->first, (span + 1) * SPAN);
  if (next < q->end) return in_page(keys, q->table, next / PAGE_TOKENS);
  return in_page(keys, q->table, q->first / PAGE_TOKENS) + 2 * u->layer->piece_bytes;
}

INLINE float *scores_at(const unit *u, i64 query, i64 position) {
  return u->space->rows[query].scores + (size_t)position % SPAN;
}

// Multiplies the queries' scores, or their weights, by the scales of those keys or values.
static void apply_scales(const unit *u, const reading *r, const char *codes, const char *ahead) {
  i64 offset = PAGE_TOKENS * u->layer->op->head_dim;
  __builtin_prefetch(ahead + offset);
  for (i64 slot = 0; slot < PAGE_TOKENS; slot += LANES) {
    vec scales = load_kv_scales(u->layer->step->kv_format, codes + offset + 2 * slot);
    for (i64 i = r->query; i < r->query + r->count; i++) {
      float *scores = scores_at(u, i, r->position + slot);
      store(scores, load(scores) * scales);
    }
  }
}

static void score(const unit *u, const reading *r, const char *ahead) {
  i64 format = u->layer->step->kv_format;
  page_product p = {u->space->rows[r->query].q, r->keys, scores_at(u, r->query, r->position), KEYS,
                    u->layer->op->head_dim, PAGE_TOKENS, ROW_FLOATS, ahead};
  multiply_page(p, format, r->count);
  if (is_quantised_kv(format)) apply_scales(u, r, r->keys, ahead);
}

// 2^x for x <= 0, to about two units in the last place: 1 at 0, and 0 from -127. NaN stays NaN.
INLINE vec exp2_negative(vec x) {
  const float round = 12583039.0f;  // 1.5 * 2^23 + 127: adding it leaves a biased exponent
  x = vmax(splat(-127.0f), x);
  vec shifted = x + round, r = x - (shifted - round);
  vec p = fmadd(splat(1.3264727e-3f), r, splat(9.671513e-3f));
  p = fmadd(p, r, splat(5.5507337e-2f));
  p = fmadd(p, r, splat(2.4022242e-1f));
  p = fmadd(p, r, splat(6.93147e-1f));
  p = fmadd(p, r, splat(1.0f));
  return p * (vec)((uvec)shifted << 23);
}

// Turns scores[first..end) into weights.
static void soften(partial *p, float *scores, i64 first, i64 end) {
  enum { WAYS = PAGE_TOKENS / LANES };
  i64 from = first - first % PAGE_TOKENS;
  for (i64 i = from; i < first; i++) scores[i] = -INFINITY;
  for (i64 i = end; i % PAGE_TOKENS; i++) scores[i] = -INFINITY;
  vec tops[WAYS], total = {0};
  UNROLL for (int way = 0; way < WAYS; way++) tops[way] = splat(-INFINITY);
  for (i64 i = from; i < end; i += PAGE_TOKENS)
    UNROLL for (int way = 0; way < WAYS; way++)
      tops[way] = vmax(tops[way], load(scores + i + way * LANES));
  UNROLL for (int way = 1; way < WAYS; way++) tops[0] = vmax(tops[0], tops[way]);
  float top = max_lanes(tops[0]);
  for (i64 i = from; i < end; i += LANES) {
    vec weights = exp2_negative(load(scores + i) - top);
    store(scores + i, weights);
    total += weights;
  }
  p->top = top;
  p->total = sum_lanes(total);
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
  return to;
}

// Adds the values from `first` to `end`, which all the reading's queries see, to their partials.
static void add_values(const unit *u, const reading *r, float *partials, const char *ahead) {
  const attention_layer *layer = u->layer;
  i64 n = layer->op->head_dim, format = layer->step->kv_format;
  if (r->first >= r->end) return;
  const char *values = r->values + (r->first - r->position) * n * size_of(format);
  page_product p = {scores_at(u, r->query, r->first), values,
                    partial_at(layer, partials, r->query)->values, VALUES,
                    r->end - r->first, n, layer->partial_floats, ahead};
  multiply_page(p, format, r->count);
}

// A weight of 0 does not stop a NaN, so no query may weigh a value that it does not see. Each takes
// by itself what it sees before and after the positions that all of them see.
static void weigh(const unit *u, reading r, float *partials, const char *ahead) {
  i64 format = u->layer->step->kv_format, stop = r.position + PAGE_TOKENS;
  if (is_quantised_kv(format)) apply_scales(u, &r, r.values, ahead);
  if (u->layer->op->latent)
    r.values = transpose((char *)u->space->latent_values, r.keys, u->layer->op->head_dim, format);
  r.end = max(r.first, r.end);
  reading own = r;
  own.count = 1;
  for (own.query = r.query; r.first > r.position && own.query < r.query + r.count; own.query++) {
    own.first = max(r.position, u->queries[own.query].first);
    own.end = min(r.first, u->queries[own.query].end);
    add_values(u, &own, partials, r.values);
  }
  add_values(u, &r, partials, ahead);
  for (own.query = r.query; r.end < stop && own.query < r.query + r.count; own.query++) {
    own.first = r.end;
    own.end = min(stop, u->queries[own.query].end);
    add_values(u, &own, partials, r.values);
  }
}

void attend_span(const unit *u, i64 span, float *partials) {
  reading readings[SPAN_PAGES * UNIT_QUERIES];
  i64 count = list_readings(u, span, readings), base = span * SPAN;
  for (i64 i = 0; i < count; i++)
    score(u, &readings[i], i + 1 < count ? readings[i + 1].keys : readings[0].values);
  memset(partials, 0, u->count * u->layer->partial_floats * sizeof(float));
  for (i64 i = 0; i < u->count; i++) {
    i64 first = max(0, u->queries[i].first - base), end = min(SPAN, u->queries[i].end - base);
    if (first < end) soften(partial_at(u->layer, partials, i), scores_at(u, i, 0), first, end);
  }
  for (i64 i = 0; i < count; i++)
    weigh(u, readings[i], partials, i + 1 < count ? readings[i + 1].values : keys_after(u, span));
}

void load_queries(const unit *u) {
  const attention_op *op = u->layer->op;
  float scale = op->scale * LOG2_E;
  for (i64 i = 0, n = op->head_dim; i < u->count; i++) {
    const float *q = row_of(&op->q, u->queries[i].row) + u->queries[i].head * n;
    for (i64 j = 0; j < n; j++) u->space->rows[i].q[j] = q[j] * scale;
  }
}

void merge_partial(const attention_layer *layer, partial *into, const partial *next) {
  if (next->total == 0) return;
  if (into->total == 0) {
    memcpy(into, next, layer->partial_floats * sizeof(float));
    return;
  }
  int rises = next->top > into->top;
  float shrink = exp2_negative(splat(-fabsf(next->top - into->top)))[0];
  float a = rises ? shrink : 1.0f, b = rises ? 1.0f : shrink;
  for (i64 i = 0, n = ceil_div(layer->op->head_dim, PANEL) * PANEL; i < n; i += LANES)
    store(into->values + i, fmadd(load(into->values + i), splat(a), load(next->values + i) * b));
  into->total = into->total * a + next->total * b;
  if (rises) into->top = next->top;
}

void write_output(const attention_layer *layer, const query *q, const partial *p) {
  const attention_op *op = layer->op;
  float total = op->sinks ? p->total + exp2f(op->sinks[q->head] * LOG2_E - p->top) : p->total;
  float scale = 1.0f / total, *out = row_of(&op->out, q->row) + q->head * op->head_dim;
  for (i64 i = 0, n = op->head_dim; i < n; i += PANEL) {
    sums sum = {load(p->values + i) * scale, load(p->values + i + LANES) * scale};
    sum = in_order(layer->step->kv_format, sum);
    store_upto(out + i, sum.first, n - i);
    store_upto(out + i + LANES, sum.second, n - i - LANES);
  }
}
