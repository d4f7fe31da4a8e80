// Shares out a step's attention over the team. None of these choices changes a result.
//
// Chunks that begin with the same page are put in one bundle, up to UNIT_QUERIES queries to each KV
// head, so that their common pages are read together (cascade attention). Any other chunk is a
// bundle by itself. A bundle's queries to each KV head are cut into units. A task is a unit or, if
// that makes too few, one span of a unit (as in flash decoding). Those spans are run in waves. A
// wave is as many as the scratch has room for, and its partials are merged before the next begins.
#include "attention.h"

#include <stddef.h>

#define MOST_CHUNKS 512  // that are planned together
#define TASKS_PER_MEMBER 8
#define FEWEST_QUERIES (2 * TILE_ROWS)  // that are worth cutting a unit for
#define READ_COST 3                     // To read KV takes about as long as this many queries.

typedef struct {
  const chunk *const *chunks;
  i64 queries;  // to each KV head
  i64 first_span, spans;
  double cost;
  i64 unit_queries, units;
  i64 by_span;  // whether each span is a task
  i64 tasks;    // in this wave
  i64 first_partial, end_partial;
} bundle;

typedef struct {
  attention_layer layer;
  const chunk *chunks[MOST_CHUNKS];
  bundle bundles[MOST_CHUNKS];
  i64 bundle_count;
  float *partials;  // [slot][query], for the bundles that go by span. Slot 0 has the totals.
  i64 slot_partials;
  i64 spans_done, wave_spans;
} attention_job;

// The first position that a chunk's token at that position sees.
INLINE i64 first_seen(const attention_op *op, const chunk *c, i64 position) {
  i64 window = op->window ? op->window : op->reach;
  return max(window ? min(position, c->anchor) + 1 - window : 0, min(op->first, position));
}

// How many of a chunk's tokens attend.
INLINE i64 attending(const attention_op *op, const chunk *c) {
  return op->block && c->anchor > c->position ? 0 : c->rows;
}

// How two chunks' page tables compare, over the pages that both read.
typedef struct {
  int share;  // whether they begin with the same page
  i64 order;  // negative if the first sorts before the second
} likeness;

static likeness compare(const attention_op *op, const chunk *a, const chunk *b) {
  page_table x = table_of(op, a), y = table_of(op, b);
  i64 first = max(first_seen(op, a, a->position), first_seen(op, b, b->position)) / PAGE_TOKENS;
  i64 end = ceil_div(min(a->position + a->rows, b->position + b->rows), PAGE_TOKENS), low = first;
  for (i64 high = end; low < high;) {  // Sequences that have parted do not meet again.
    i64 page = (low + high) / 2;
    if (x.blocks[page * x.stride] == y.blocks[page * y.stride]) low = page + 1;
    else high = page;
  }
  if (low >= end) return (likeness){low > first, a->position - b->position};
  return (likeness){low > first, (i64)x.blocks[low * x.stride] - y.blocks[low * y.stride]};
}

// Sorts by page table, so that the chunks that share a prefix end up next to each other.
static void insert_sorted(const attention_op *op, const chunk **sorted, i64 count, const chunk *c) {
  i64 low = 0;
  for (i64 high = count; low < high;) {
    i64 middle = (low + high) / 2;
    if (compare(op, c, sorted[middle]).order < 0) high = middle;
    else low = middle + 1;
  }
  memmove(sorted + low + 1, sorted + low, (count - low) * sizeof *sorted);
  sorted[low] = c;
}

static void make_bundles(attention_job *job, const chunk *chunks, i64 count) {
  const attention_op *op = job->layer.op;
  i64 group = job->layer.group, long_count = 0, short_count = 0;
  for (const chunk *c = chunks; c < chunks + count; c++)
    if (attending(op, c) * group > UNIT_QUERIES) job->chunks[long_count++] = c;
  for (const chunk *c = chunks; c < chunks + count; c++)
    if (attending(op, c) && c->rows * group <= UNIT_QUERIES)
      insert_sorted(op, job->chunks + long_count, short_count++, c);
  job->bundle_count = 0;
  bundle *b = NULL;
  for (i64 i = 0; i < long_count + short_count; i++) {
    const chunk *c = job->chunks[i];
    i64 queries = c->rows * group, end = c->position + c->rows, middle = end - c->rows / 2;
    i64 first_span = first_seen(op, c, c->position) / SPAN;
    i64 seen = middle - first_seen(op, c, middle - 1);
    if (!b || b->queries + queries > UNIT_QUERIES || !compare(op, job->chunks[i - 1], c).share) {
      b = &job->bundles[job->bundle_count++];
      *b = (bundle){job->chunks + i, .first_span = first_span, .cost = READ_COST * seen};
    }
    i64 end_span = max(b->first_span + b->spans, ceil_div(end, SPAN));
    b->first_span = min(b->first_span, first_span);
    b->spans = end_span - b->first_span;
    b->queries += queries;
    b->cost += (double)queries * seen;
  }
}

// Cuts a bundle into about `tasks` for each KV head. To cut by span needs room for the partials,
// and to cut by query reads the KV again, so the first suits few queries and the second many.
static void cut(bundle *b, i64 tasks) {
  int is_long = b->queries > UNIT_QUERIES;
  i64 units = is_long ? tasks : ceil_div(tasks, 2 * b->spans);
  // Smaller units are slower for each query, and are made only for members that would be idle.
  i64 most = max(b->queries / FEWEST_QUERIES, ceil_div(tasks / TASKS_PER_MEMBER, b->spans));
  i64 even = ceil_div(b->queries, max(1, min(units, most)));
  if (even > TILE_ROWS) even = ceil_div(even, TILE_ROWS) * TILE_ROWS;
  b->unit_queries = min(UNIT_QUERIES, even);
  b->units = ceil_div(b->queries, b->unit_queries);
  b->by_span = b->spans > 1 && b->units * (is_long ? 2 : 1) < tasks;
}

// Cuts the bundles, and lays out the whole scratch: the members' workspaces, and then the partials.
static void plan(attention_job *job) {
  const attention_layer *layer = &job->layer;
  i64 members = team_size(layer->step->team), heads = layer->op->kv_heads;
  i64 tasks = members > 1 ? TASKS_PER_MEMBER * members : 1;
  job->partials = (float *)((workspace *)layer->step->scratch + members);
  i64 room = (own_scratch(layer->step, members) - job->partials) / layer->partial_floats;
  double cost = 0;
  for (i64 i = 0; i < job->bundle_count; i++) cost += job->bundles[i].cost;
  job->slot_partials = 0;
  for (bundle *b = job->bundles; b < job->bundles + job->bundle_count; b++) {
    cut(b, ceil(b->cost / cost * tasks / heads));
    if (2 * (job->slot_partials + heads * b->queries) > room) b->by_span = 0;
    b->first_partial = job->slot_partials;
    if (b->by_span) job->slot_partials += heads * b->queries;
    b->end_partial = job->slot_partials;
  }
  job->wave_spans = room / max(1, job->slot_partials) - 1;
}

INLINE partial *in_slot(const attention_job *job, i64 slot, i64 index) {
  index += slot * job->slot_partials;
  return (partial *)(job->partials + index * job->layer.partial_floats);
}

INLINE i64 spans_in_wave(const attention_job *job, const bundle *b) {
  return max(0, min(job->wave_spans, b->spans - job->spans_done));
}

// Lists `count` of a bundle's queries to a KV head, from `index` on. They are in order of token.
static void list_queries(const attention_layer *layer, const bundle *b, i64 kv_head, i64 index,
                         i64 count, query *out) {
  const chunk *const *c = b->chunks;
  i64 token = index / layer->group, head = index % layer->group;
  for (i64 i = 0; i < count; i++) {
    while (token >= (*c)->rows) token -= (*c++)->rows;
    i64 position = (*c)->position + token;
    i64 end = layer->op->block == BIDIRECTIONAL_BLOCK ? (*c)->position + (*c)->rows : position + 1;
    out[i] = (query){table_of(layer->op, *c), (*c)->first_row + token,
                     kv_head * layer->group + head, first_seen(layer->op, *c, position), end};
    if (++head == layer->group) head = 0, token++;
  }
}

static void attend_all_spans(const unit *u) {
  const attention_layer *layer = u->layer;
  i64 first = u->queries[0].first, end = 0;
  for (i64 i = 0; i < u->count; i++) {
    first = min(first, u->queries[i].first);
    end = max(end, u->queries[i].end);
  }
  query_state *states = u->space->states;
  for (i64 span = first / SPAN; span * SPAN < end; span++) {
    attend_span(u, span);
    for (i64 i = 0; i < u->count; i++) merge_partial(layer, &states[i].total, &states[i].span);
  }
  for (i64 i = 0; i < u->count; i++) write_output(layer, &u->queries[i], &states[i].total);
}

// A bundle's tasks are in the order [head][span][unit].
static void attend_task(const void *context, i64 task, int member) {
  const attention_job *job = context;
  const attention_layer *layer = &job->layer;
  const bundle *b = job->bundles;
  for (; task >= b->tasks; b++) task -= b->tasks;
  i64 spans = b->by_span ? spans_in_wave(job, b) : 1, span = task / b->units % spans;
  // Later tokens see more, so units are taken from each end in turn.
  i64 turn = task % b->units;
  i64 first = (turn % 2 ? turn / 2 : b->units - 1 - turn / 2) * b->unit_queries;
  unit u;
  u.layer = layer;
  u.space = (workspace *)layer->step->scratch + member;
  u.kv_head = task / b->units / spans;
  u.count = min(b->unit_queries, b->queries - first);
  list_queries(layer, b, u.kv_head, first, u.count, u.queries);
  load_queries(&u);
  if (!b->by_span) {
    attend_all_spans(&u);
    return;
  }
  i64 index = b->first_partial + u.kv_head * b->queries + first;
  attend_span(&u, b->first_span + job->spans_done + span);
  for (i64 i = 0; i < u.count; i++)
    memcpy(in_slot(job, 1 + span, index + i), &u.space->states[i].span,
           layer->partial_floats * sizeof(float));
}

// Merges a wave's spans into one query's total, and writes its output after the last wave.
static void merge_wave(const void *context, const step *s, i64 index) {
  const attention_job *job = context;
  const attention_layer *layer = &job->layer;
  const bundle *b = job->bundles;
  while (index >= b->end_partial) b++;
  partial *total = in_slot(job, 0, index);
  i64 spans = spans_in_wave(job, b);
  if (!job->spans_done) total->mass = 0;
  for (i64 slot = 1; slot <= spans; slot++) merge_partial(layer, total, in_slot(job, slot, index));
  if (job->spans_done + spans != b->spans) return;
  query q;
  index -= b->first_partial;
  list_queries(layer, b, index / b->queries, index % b->queries, 1, &q);
  write_output(layer, &q, total);
}

static void run_waves(attention_job *job) {
  const attention_layer *layer = &job->layer;
  for (job->spans_done = 0;; job->spans_done += job->wave_spans) {
    i64 tasks = 0, most_spans = 0;
    for (bundle *b = job->bundles; b < job->bundles + job->bundle_count; b++) {
      i64 spans = b->by_span ? spans_in_wave(job, b) : !job->spans_done;
      b->tasks = layer->op->kv_heads * spans * b->units;
      tasks += b->tasks;
      most_spans = max(most_spans, spans);
    }
    if (!tasks) return;
    team_run(layer->step->team, attend_task, job, tasks);
    for_rows(merge_wave, job, layer->step, job->slot_partials, most_spans * layer->partial_floats);
  }
}

OP(attention) {
  if (!s->rows) return;
  attention_layer layer = {op, s, op->q.width / op->head_dim / op->kv_heads};
  layer.scale_copies = s->values_per_scale ? op->head_dim / s->values_per_scale : 0;
  layer.piece_bytes =
      PAGE_TOKENS * (op->head_dim * size_of(s->kv_format) + layer.scale_copies * sizeof(uint16_t));
  // No tile is wider than a page's tokens.
  layer.partial_floats = offsetof(partial, values) / sizeof(float) +
                         ceil_div(op->head_dim, PAGE_TOKENS) * PAGE_TOKENS;
  if (op->k.data) store_kv(&layer);
  attention_job job;
  job.layer = layer;
  for (i64 first = 0; first < s->chunk_count; first += MOST_CHUNKS) {
    make_bundles(&job, s->chunks + first, min(MOST_CHUNKS, s->chunk_count - first));
    plan(&job);
    run_waves(&job);
  }
}
