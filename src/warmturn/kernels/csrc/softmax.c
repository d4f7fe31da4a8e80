// The arithmetic of attention: a unit's softmax over one span, and the merging of spans.
//
// `attend_span` has three stages: `score` (Q times K), `exponentiate` and `weigh_values` (the
// weights times V). Pages are read one at a time, by all the queries that see them, while the next
// are prefetched. Queries are scaled by log2(e), so that the exponentials are powers of 2.
#include "attention.h"

#define SPAN_PAGES (SPAN / PAGE_TOKENS)
#define ROW_FLOATS (sizeof(query_state) / sizeof(float))
#define STREAMS 4  // A core reads memory faster from several places in turn.
#define LOG2_E 1.44269504f

// Some queries' rows times a page's keys or values.
typedef struct {
  const float *a;
  const char *b;
  float *out;
  i64 half, depth, columns;
  const char *const *ahead;  // STREAMS places to fetch from meanwhile
  i64 fetched, ahead_step;   // bytes of each: so far, and for each panel and STREAMS steps of depth
} page_product;

INLINE void multiply_step(const int rows, const int panels, const int format, sums acc[][MOST_ROWS],
                          const float *a, const char *b) {
  const float *at[MOST_ROWS];
  UNROLL for (int r = 0; r < rows; r++) at[r] = a + r * ROW_FLOATS;
  UNROLL for (int i = 0; i < panels; i++)
    multiply_add(rows, format, acc[i], at, 0, b + i * PANEL * size_of(format));
}

// With KEYS, it writes scores to `out` in order of position. With VALUES, it adds to `out`, whose
// columns stay in the order of `sums` (see `tile.h`) until `write_output`.
INLINE void multiply_half(const int rows, const int format, const int half, const page_product *p) {
  // With few rows, one panel has too few sums to hide the latency of a multiply-add.
  const int panels = rows <= 2 && 2 * PANEL <= PAGE_TOKENS ? 2 : 1;
  const i64 size = size_of(format), width = panels * PANEL, ahead_step = panels * p->ahead_step;
  const i64 columns = half == KEYS ? PAGE_TOKENS : p->columns;
  const float *end = p->a + p->depth, *stop = end - (size_t)p->depth % STREAMS;
  const char *ahead[STREAMS];
  UNROLL for (int k = 0; k < STREAMS; k++) ahead[k] = p->ahead[k];
  i64 fetched = p->fetched;
  for (i64 column = 0; column < columns; column += width) {
    const float *a = p->a;
    const char *b = p->b + column * size;
    float *out = p->out + column;
    sums acc[2][MOST_ROWS];
    UNROLL for (int i = 0; i < panels; i++)
      UNROLL for (int r = 0; r < rows; r++) {
        const float *from = out + r * ROW_FLOATS + i * PANEL;
        acc[i][r].first = half == KEYS ? (vec){0} : load(from);
        acc[i][r].second = half == KEYS ? (vec){0} : load(from + LANES);
      }
    for (; a < stop; a += STREAMS, fetched += ahead_step) {
      // A step that reads whole lines fetches as many. Otherwise each is fetched as it falls due.
      if (width * size < 64 && (size_t)fetched % 64 < ahead_step)
        UNROLL for (int k = 0; k < STREAMS; k++)
          __builtin_prefetch(ahead[k] + fetched, 0, LOCALITY);
      UNROLL for (int k = 0; k < STREAMS; k++, b += columns * size) {
        UNROLL for (int line = 0; line < width * size / 64; line++)
          __builtin_prefetch(ahead[k] + fetched + 64 * line, 0, LOCALITY);
        multiply_step(rows, panels, format, acc, a + k, b);
      }
    }
    for (; a < end; a++, b += columns * size) {
      __asm__("" : "+r"(a));  // or the compiler unrolls this, and spills sums
      multiply_step(rows, panels, format, acc, a, b);
    }
    UNROLL for (int i = 0; i < panels; i++)
      UNROLL for (int r = 0; r < rows; r++) {
        sums sum = half == KEYS ? in_order(format, acc[i][r]) : acc[i][r];
        store(out + r * ROW_FLOATS + i * PANEL, sum.first);
        store(out + r * ROW_FLOATS + i * PANEL + LANES, sum.second);
      }
  }
}

INLINE void multiply_tile(const int rows, const int format, const page_product *p) {
  if (p->half == KEYS) multiply_half(rows, format, KEYS, p);
  else multiply_half(rows, format, VALUES, p);
}

SPECIALISE(multiply_tile, page_product, FLOAT32)
SPECIALISE(multiply_tile, page_product, BFLOAT16)
SPECIALISE(multiply_tile, page_product, KV_INT8)
SPECIALISE(multiply_tile, page_product, KV_FP8)
static void (*const multiply_tile_for[KV_FORMATS][MOST_ROWS])(const page_product *) = {
    BY_HEIGHT(multiply_tile, FLOAT32), BY_HEIGHT(multiply_tile, BFLOAT16),
    BY_HEIGHT(multiply_tile, KV_INT8), BY_HEIGHT(multiply_tile, KV_FP8)};

// Cuts the rows into tiles of about equal height. Together they prefetch a page, at an even pace.
INLINE void multiply_page(page_product p, i64 format, i64 rows) {
  i64 tiles = ceil_div(rows, TILE_ROWS), steps = p.depth / STREAMS * ceil_div(p.columns, PANEL);
  i64 shorter = rows / tiles, longer = rows % tiles;
  p.ahead_step = ceil_div(PANEL * size_of(format), tiles);
  for (i64 tile = 0; tile < tiles; tile++) {
    i64 height = shorter + (tile < longer);
    multiply_tile_for[format][height - 1](&p);
    p.a += height * ROW_FLOATS;
    p.out += height * ROW_FLOATS;
    p.fetched += steps * p.ahead_step;
  }
}

// Consecutive queries of a unit that read the same page.
typedef struct {
  const char *keys, *values;
  i64 position;  // of the page
  i64 query, count;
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
      for (q++; i < u->count && q->first < stop && q->end > start; i++, q++)
        if (q->table.blocks != q[-1].table.blocks && in_page(keys, q->table, page) != r.keys) break;
      r.count = i - r.query;
      readings[count++] = r;
    }
  }
  return count;
}

// The keys that are likely to be read after this span: the next span's, or else the next head's.
static void list_next_keys(const unit *u, i64 span, const char **pages) {
  const query *q = &u->queries[0];
  piece keys = piece_of(u->layer, u->kv_head, KEYS);
  i64 next = max(q->first, (span + 1) * SPAN);
  if (next >= q->end) {
    next = q->first;
    keys.start += 2 * u->layer->piece_bytes;
  }
  for (i64 i = 0; i < STREAMS; i++)
    pages[i] = in_page(keys, q->table, min(q->end - 1, next + i * PAGE_TOKENS) / PAGE_TOKENS);
}

// Chooses what to prefetch while a page is read: the last quarter of the next page, the third of
// the page after it, and so on. Each page has thus been fetched whole when its turn comes.
INLINE void choose_ahead(const attention_layer *layer, const char *const *next,
                         const char **ahead) {
  i64 part = PAGE_TOKENS / STREAMS * layer->op->head_dim * size_of(layer->step->kv_format);
  for (i64 i = 0; i < STREAMS; i++) ahead[i] = next[i] + (STREAMS - 1 - i) * part;
  if (layer->scale_copies) __builtin_prefetch(next[0] + STREAMS * part);
}

INLINE float *scores_at(const unit *u, i64 query, i64 position) {
  return u->space->states[query].scores + (size_t)position % SPAN;
}

// Multiplies the queries' scores, or their weights, by the scales of those keys or values.
static void apply_scales(const unit *u, const reading *r, const char *codes) {
  i64 offset = PAGE_TOKENS * u->layer->op->head_dim;
  for (i64 slot = 0; slot < PAGE_TOKENS; slot += LANES) {
    vec scales = load_kv_scales(u->layer->step->kv_format, codes + offset + 2 * slot);
    for (i64 i = r->query; i < r->query + r->count; i++) {
      float *scores = scores_at(u, i, r->position + slot);
      store(scores, load(scores) * scales);
    }
  }
}

static void score(const unit *u, const reading *r, const char **ahead) {
  i64 format = u->layer->step->kv_format;
  page_product p = {u->space->states[r->query].q, r->keys, scores_at(u, r->query, r->position),
                    KEYS, u->layer->op->head_dim, PAGE_TOKENS, ahead};
  multiply_page(p, format, r->count);
  if (is_quantised_kv(format)) apply_scales(u, r, r->keys);
}

// Turns each x <= 0 into 2^x, to about two units in the last place: 1 at 0, and 0 from -127. NaN
// stays NaN. The vectors take each step together, to hide the latency of a multiply-add.
INLINE void exp2_negative(const int count, vec *x) {
  static const float terms[] = {9.671513e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.93147e-1f, 1.0f};
  const float round = 12583039.0f;  // 1.5 * 2^23 + 127: adding it leaves a biased exponent
  vec shifted[PAGE_TOKENS / LANES], p[PAGE_TOKENS / LANES];
  UNROLL for (int i = 0; i < count; i++) {
    x[i] = vmax(splat(-127.0f), x[i]);
    shifted[i] = x[i] + round;
    x[i] -= shifted[i] - round;
    p[i] = splat(1.3264727e-3f);
  }
  UNROLL for (int term = 0; term < 5; term++)
    UNROLL for (int i = 0; i < count; i++) p[i] = fmadd(p[i], x[i], splat(terms[term]));
  UNROLL for (int i = 0; i < count; i++) x[i] = p[i] * (vec)((uvec)shifted[i] << 23);
}

// The scores of a span that a query sees, widened to whole pages.
typedef struct {
  float *first, *end;
} seen_scores;

// Finds those scores, and sets the ones that the query does not see to minus infinity.
INLINE seen_scores mask(const query *q, float *scores, i64 base) {
  i64 first = max(0, q->first - base), end = min(SPAN, q->end - base);
  if (first >= end) return (seen_scores){scores, scores};
  while (first % PAGE_TOKENS) scores[--first] = -INFINITY;
  while (end % PAGE_TOKENS) scores[end++] = -INFINITY;
  return (seen_scores){scores + first, scores + end};
}

INLINE float largest(seen_scores seen) {
  vec tops[4];
  UNROLL for (int i = 0; i < 4; i++) tops[i] = splat(-INFINITY);
  for (float *at = seen.first; at < seen.end; at += PAGE_TOKENS)
    UNROLL for (int i = 0; i < PAGE_TOKENS / LANES; i++)
      tops[i % 4] = vmax(tops[i % 4], load(at + i * LANES));
  return max_lanes(vmax(vmax(tops[0], tops[1]), vmax(tops[2], tops[3])));
}

// Turns the scores into weights, and starts each query's partial.
static void exponentiate(const unit *u, i64 base) {
  query_state *states = u->space->states;
  seen_scores seen[UNIT_QUERIES];
  for (i64 i = 0; i < u->count; i++) {
    seen[i] = mask(&u->queries[i], states[i].scores, base);
    memset(&states[i].span, 0, u->layer->partial_floats * sizeof(float));
    states[i].span.top = largest(seen[i]);
  }
  for (i64 i = 0; i < u->count; i++) {
    vec top = splat(states[i].span.top), total = {0};
    for (float *at = seen[i].first, *end = seen[i].end; at < end; at += PAGE_TOKENS) {
      vec weights[PAGE_TOKENS / LANES];
      UNROLL for (int j = 0; j < PAGE_TOKENS / LANES; j++) weights[j] = load(at + j * LANES) - top;
      exp2_negative(PAGE_TOKENS / LANES, weights);
      UNROLL for (int j = 0; j < PAGE_TOKENS / LANES; j++) {
        store(at + j * LANES, weights[j]);
        total += weights[j];
      }
    }
    states[i].span.mass = sum_lanes(total);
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
  return to;
}

// Adds to each query's partial, in order, the values that it sees from `from` up to `to`. A slot
// that a query does not see may hold NaN, which a weight of 0 would not cancel. So the queries take
// together only the positions that all of them see. For the rest, each half of them recurses.
static void add_values(const unit *u, const reading *r, i64 from, i64 to, const char **ahead) {
  i64 n = u->layer->op->head_dim, format = u->layer->step->kv_format, first = from, end = to;
  for (const query *q = u->queries + r->query; q < u->queries + r->query + r->count; q++) {
    first = max(first, q->first);
    end = min(end, q->end);
  }
  if (first >= end && r->count == 1) return;
  if (first >= end) first = end = to;
  reading halves[2] = {*r, *r};
  i64 tiles = ceil_div(r->count, TILE_ROWS);
  halves[0].count = tiles > 1 ? tiles / 2 * TILE_ROWS : r->count / 2;
  halves[1].query += halves[0].count;
  halves[1].count -= halves[0].count;
  for (int i = 0; i < 2 && r->count > 1 && from < first; i++)
    add_values(u, &halves[i], from, first, ahead);
  if (first < end) {
    const char *values = r->values + (first - r->position) * n * size_of(format);
    page_product p = {scores_at(u, r->query, first), values, u->space->states[r->query].span.values,
                      VALUES, end - first, n, ahead};
    multiply_page(p, format, r->count);
  }
  for (int i = 0; i < 2 && r->count > 1 && end < to; i++) add_values(u, &halves[i], end, to, ahead);
}

// Adds a page's values, times their weights, to the partials of the queries that read it.
static void weigh_values(const unit *u, reading r, const char **ahead) {
  i64 format = u->layer->step->kv_format;
  if (is_quantised_kv(format)) apply_scales(u, &r, r.values);
  if (u->layer->op->latent)
    r.values = transpose((char *)u->space->latent_values, r.keys, u->layer->op->head_dim, format);
  add_values(u, &r, r.position, r.position + PAGE_TOKENS, ahead);
}

void attend_span(const unit *u, i64 span) {
  reading readings[SPAN_PAGES * UNIT_QUERIES];
  i64 count = list_readings(u, span, readings);
  const char *pages[2 * SPAN_PAGES * UNIT_QUERIES + STREAMS], *ahead[STREAMS];
  for (i64 i = 0; i < count; i++) {
    pages[i] = readings[i].keys;
    pages[count + i] = readings[i].values;
  }
  list_next_keys(u, span, pages + 2 * count);
  for (i64 i = 0; i < count; i++) {
    choose_ahead(u->layer, pages + i + 1, ahead);
    score(u, &readings[i], ahead);
  }
  exponentiate(u, span * SPAN);
  for (i64 i = 0; i < count; i++) {
    choose_ahead(u->layer, pages + count + i + 1, ahead);
    weigh_values(u, readings[i], ahead);
  }
}

void load_queries(const unit *u) {
  const attention_op *op = u->layer->op;
  float scale = op->scale * LOG2_E;
  for (i64 i = 0, n = op->head_dim; i < u->count; i++) {
    const float *q = row_of(&op->q, u->queries[i].row) + u->queries[i].head * n;
    for (i64 j = 0; j < n; j++) u->space->states[i].q[j] = q[j] * scale;
    u->space->states[i].total.mass = 0;
  }
}

void merge_partial(const attention_layer *layer, partial *into, const partial *next) {
  if (next->mass == 0) return;
  if (into->mass == 0) {
    memcpy(into, next, layer->partial_floats * sizeof(float));
    return;
  }
  int rises = next->top > into->top;
  vec shrink = splat(-fabsf(next->top - into->top));
  exp2_negative(1, &shrink);
  float a = rises ? shrink[0] : 1.0f, b = rises ? 1.0f : shrink[0];
  for (i64 i = 0, n = ceil_div(layer->op->head_dim, PANEL) * PANEL; i < n; i += LANES)
    store(into->values + i, fmadd(load(into->values + i), splat(a), load(next->values + i) * b));
  into->mass = into->mass * a + next->mass * b;
  if (rises) into->top = next->top;
}

void write_output(const attention_layer *layer, const query *q, const partial *p) {
  const attention_op *op = layer->op;
  float total = op->sinks ? p->mass + exp2f(op->sinks[q->head] * LOG2_E - p->top) : p->mass;
  float scale = 1.0f / total, *out = row_of(&op->out, q->row) + q->head * op->head_dim;
  for (i64 i = 0, n = op->head_dim; i < n; i += PANEL) {
    sums sum = {load(p->values + i) * scale, load(p->values + i + LANES) * scale};
    sum = in_order(layer->step->kv_format, sum);
    store_upto(out + i, sum.first, n - i);
    store_upto(out + i + LANES, sum.second, n - i - LANES);
  }
}
