// An indexer's top-k. `ops.py` says what it computes, and `sparse.h` how it multiplies.
//
// A task scores one range of one token's entries, and keeps the best of them. The ranges' best are
// then put side by side, and the best of those are kept. Entries are in one total order, by score
// and then by position, so the choice does not depend on the ranges.
#include "sparse.h"

#define FEWEST_ENTRIES 1024  // that are worth a task
#define TOP_K_TASKS 4        // for each member, since a range costs a selection of its own

typedef struct {
  view out, q, weights;
  part part;
  view latest;
} topk_op;

typedef struct {
  uint32_t rank;  // The score's bits, changed so that they sort as it does. It is never 0.
  int32_t number;
} candidate;

typedef struct {
  float panels[MOST_HEADS * MOST_HEAD_DIM];
  float batch[MOST_ROWS * MOST_ENTRY_FLOATS];
  candidate best[2 * MOST_TOP_K + MOST_ROWS];
} topk_workspace;
_Static_assert(sizeof(topk_workspace) <= SCRATCH_FLOATS * sizeof(float), "it must fit");

typedef struct {
  const topk_op *op;
  const step *step;
  i64 ranges;       // for each row
  candidate *kept;  // [row][range][k], filled up with rank 0
} topk_job;

// Both zeros have one rank. NaN has the highest, as it has in PyTorch.
INLINE uint32_t rank_of(float score) {
  if (score != score) return UINT32_MAX;
  uint32_t bits = float_bits(score + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Moves the best `k` candidates to the front, in their order, and returns the least of their ranks.
// That rank is found a byte at a time, by counting.
static uint32_t keep_best(candidate *list, i64 count, i64 k) {
  uint32_t least = 0;
  i64 ties = k;  // still wanted, of the ranks with the leading bytes of `least`
  for (int shift = 24; shift >= 0; shift -= 8) {
    uint32_t counts[256] = {0}, byte = 255;
    for (i64 i = 0; i < count; i++)
      counts[list[i].rank >> shift & 255] += ((list[i].rank ^ least) >> shift) < 256;
    for (; counts[byte] < ties; byte--) ties -= counts[byte];
    least |= byte << shift;
  }
  for (i64 i = 0, kept = 0; i < count; i++) {
    candidate next = list[i];
    list[kept] = next;
    ties -= next.rank == least;
    kept += (next.rank > least) | ((next.rank == least) & (ties >= 0));
  }
  return least;
}

// Adds each head's weight * relu(q . entry) to the totals of a tile of entries.
static void add_heads(vec *totals, const float *batch, i64 stride, const float *panel, i64 dim,
                      const float *weights, i64 heads) {
  sums scores[MOST_ROWS];
  score_tile(scores, batch, stride, panel, dim);
  vec first = load_upto(weights, heads), second = load_upto(weights + LANES, heads - LANES);
  UNROLL for (int r = 0; r < TILE_ROWS; r++) {
    totals[r] = fmadd(vmax(splat(0), scores[r].first), first, totals[r]);
    totals[r] = fmadd(vmax(splat(0), scores[r].second), second, totals[r]);
  }
}

// Leaves in `space->best` the best of a row's entries from `first` up to `end`, and counts them.
static i64 best_of_range(const topk_op *op, const entries *seen, i64 row, i64 first, i64 end,
                         topk_workspace *space) {
  i64 heads = op->weights.width, dim = op->part.entry_width, k = op->out.width, count = 0;
  i64 stride = entry_stride(&op->part);
  const float *q = row_of(&op->q, row), *weights = row_of(&op->weights, row);
  for (i64 h = 0; h < heads; h += PANEL)
    make_panel(space->panels + h * dim, q + h * dim, heads - h, dim);
  uint32_t least = 0;
  for (i64 at = first; at < end; at += TILE_ROWS) {
    i64 n = min(TILE_ROWS, end - at);
    for (i64 r = 0; r < n; r++) read_entry(seen, seen->first + at + r, space->batch + r * stride);
    vec totals[MOST_ROWS] = {0};
    for (i64 h = 0; h < heads; h += PANEL)
      add_heads(totals, space->batch, stride, space->panels + h * dim, dim, weights + h, heads - h);
    for (i64 r = 0; r < n; r++) {
      candidate next = {rank_of(sum_lanes(totals[r])), (int32_t)(at + r)};
      space->best[count] = next;
      count += next.rank > least;
    }
    if (count >= 2 * k) {
      least = keep_best(space->best, count, k);
      count = k;
    }
  }
  if (count > k) keep_best(space->best, count, k);
  return min(count, k);
}

static void write_choice(const topk_op *op, i64 row, const candidate *best) {
  for (i64 i = 0; i < op->out.width; i++) row_of(&op->out, row)[i] = (float)best[i].number;
}

static void range_task(const void *context, i64 task, int member) {
  const topk_job *job = context;
  const topk_op *op = job->op;
  i64 row = job->step->rows - 1 - task / job->ranges;  // A chunk's last rows take the longest.
  i64 range = task % job->ranges, k = op->out.width;
  entries seen = entries_seen(job->step, &op->part, &op->latest, row);
  i64 total = entry_count(seen);
  if (total <= k) {
    for (i64 i = 0; !range && i < total; i++) row_of(&op->out, row)[i] = (float)i;
    return;
  }
  topk_workspace *space = (topk_workspace *)own_scratch(job->step, member);
  i64 size = max(FEWEST_ENTRIES, ceil_div(total, job->ranges)), first = range * size;
  i64 end = min(total, first + size);
  i64 count = first < end ? best_of_range(op, &seen, row, first, end, space) : 0;
  if (job->ranges == 1) return write_choice(op, row, space->best);
  candidate *kept = job->kept + (row * job->ranges + range) * k;
  memcpy(kept, space->best, count * sizeof *kept);
  memset(kept + count, 0, (k - count) * sizeof *kept);
}

static void merge_task(const void *context, i64 row, int member) {
  const topk_job *job = context;
  const topk_op *op = job->op;
  i64 k = op->out.width;
  if (entry_count(entries_seen(job->step, &op->part, NULL, row)) <= k) return;
  candidate *kept = job->kept + row * job->ranges * k;
  keep_best(kept, job->ranges * k, k);
  write_choice(op, row, kept);
}

OP(topk) {
  if (!s->rows) return;
  i64 members = team_size(s->team), longest = 0;
  for (const chunk *c = s->chunks; c < s->chunks + s->chunk_count; c++)
    longest = max(longest, (c->position + c->rows) / op->part.rate);
  i64 wanted = members > 1 ? ceil_div(TOP_K_TASKS * members, s->rows) : 1;
  i64 room = SCRATCH_FLOATS * sizeof(float) / sizeof(candidate) / op->out.width / s->rows;
  i64 useful = longest > op->out.width ? longest / FEWEST_ENTRIES : 1;
  topk_job job = {op, s, max(1, min(wanted, min(room, useful))), (candidate *)s->scratch};
  team_run(s->team, range_task, &job, s->rows * job.ranges);
  if (job.ranges > 1) team_run(s->team, merge_task, &job, s->rows);
}
