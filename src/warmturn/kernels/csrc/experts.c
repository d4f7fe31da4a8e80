// Sends rows to their experts and brings them back. `ops.py` says what these compute.
#include <float.h>

#include "step.h"

enum { EXPERT, PLACE, WEIGHT };  // the columns of the routes
#define MAX_GROUPS 64            // as in model/experts.py
#define STRIP_COLUMNS 1024

enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

typedef struct {
  view out, routes, x, logits;
  const float *bias, *factors;
  i64 score, normalise;
  float scale;
  i64 groups, chosen_groups;
  const float *table;
} route_op;

// The rows are cut into equal parts. Each counts its choices, then places them by all the counts.
typedef struct {
  const route_op *op;
  const step *step;
  i64 rows, parts;
  i64 padded;       // the experts, in whole cache lines
  int32_t *counts;  // [part][padded]
} route_job;

// The index of the largest of `n` values, or of the first if several tie. LANES must divide `n`.
INLINE i64 first_largest(const float *values, i64 n) {
  vec top = load(values);
  ivec starts = {0};
  for (int32_t e = LANES; e < n; e += LANES) {
    vec next = load(values + e);
    starts = (ivec)choose(next > top, (vec)(e + (ivec){0}), (vec)starts);
    top = vmax(next, top);
  }
  vec places = __builtin_convertvector(starts + lane_numbers(), vec);
  return -max_lanes(choose(top == max_lanes(top), -places, splat(-INFINITY)));
}

// Rules out the experts of all but the best groups. The first of equal groups wins.
static void choose_groups(const route_op *op, float *merits) {
  float sums[MAX_GROUPS];
  i64 size = op->logits.width / op->groups;
  for (i64 g = 0; g < op->groups; g++) {
    float best = -INFINITY, second = -INFINITY;
    for (i64 e = g * size; e < (g + 1) * size; e++) {
      if (merits[e] > best) second = best, best = merits[e];
      else if (merits[e] > second) second = merits[e];
    }
    sums[g] = best + second;
  }
  for (i64 g = 0; g < op->groups; g++) {
    i64 better = 0;
    for (i64 h = 0; h < op->groups; h++) better += h < g ? sums[h] >= sums[g] : sums[h] > sums[g];
    for (i64 e = g * size; better >= op->chosen_groups && e < (g + 1) * size; e++)
      merits[e] = -INFINITY;
  }
}

// A softmax's scores are not yet divided by their sum. `top` is the largest logit.
INLINE vec score_of(const route_op *op, vec logits, float top) {
  if (op->score == SOFTMAX) return exp_negative(logits - top);
  if (op->score == SIGMOID) return sigmoid(logits);
  for (int i = 0; i < LANES; i++)
    logits[i] = sqrtf(logits[i] > 20.0f ? logits[i] : log1pf(expf(logits[i])));
  return logits;
}

// Chooses a row's experts by the table, or by merit, which is score + bias, and counts them. A
// choice's PLACE, its row in `out`, is not known yet, so until `send_part` it holds its expert.
static void choose_row(const route_op *op, const step *s, i64 row, int32_t *counts) {
  i64 n = op->logits.width, first = row * op->routes.copies, end = first + op->routes.copies;
  i64 whole = ceil_div(n, LANES) * LANES;
  float *scores = row_of(&op->logits, row), merits[whole], chosen = 0;
  vec tops = splat(-INFINITY), totals = {0};
  for (i64 e = 0; e < n; e += LANES) {
    ivec is_expert = lane_numbers() < (int32_t)(n - e);
    tops = vmax(choose(is_expert, load_upto(scores + e, n - e), tops), tops);
  }
  float top = max_lanes(tops);
  for (i64 e = 0; e < n; e += LANES) {
    ivec is_expert = lane_numbers() < (int32_t)(n - e);
    vec score = score_of(op, load_upto(scores + e, n - e), top);
    vec merit = op->bias ? score + load_upto(op->bias + e, n - e) : score;
    merit = choose(merit > -FLT_MAX, merit, splat(-FLT_MAX));  // so that even NaN can be chosen
    store_upto(scores + e, score, n - e);
    store(merits + e, choose(is_expert, merit, splat(-INFINITY)));
    totals += choose(is_expert, score, (vec){0});
  }
  if (op->chosen_groups < op->groups) choose_groups(op, merits);
  i64 token = s->tokens[op->logits.per_output ? s->output_rows[row] : row];
  const float *named = op->table ? op->table + token * op->routes.copies : NULL;
  for (i64 i = first; i < end; i++) {
    i64 best = named ? (i64)named[i - first] : first_largest(merits, whole);
    merits[best] = -INFINITY;
    row_of(&op->routes, i)[PLACE] = best;
    counts[best]++;
    chosen += scores[best];
  }
  float total = op->normalise ? chosen + 1e-20f : op->score == SOFTMAX ? sum_lanes(totals) : 1.0f;
  float scale = op->scale / total;
  for (i64 i = first; i < end; i++) {
    i64 e = row_of(&op->routes, i)[PLACE];
    row_of(&op->routes, i)[WEIGHT] = scores[e] * scale * (op->factors ? op->factors[e] : 1.0f);
  }
}

INLINE i64 first_row(const route_job *job, i64 part) { return job->rows * part / job->parts; }

static void choose_part(const void *context, i64 part, int member) {
  const route_job *job = context;
  int32_t *counts = memset(job->counts + part * job->padded, 0, job->padded * sizeof *counts);
  for (i64 row = first_row(job, part); row < first_row(job, part + 1); row++)
    choose_row(job->op, job->step, row, counts);
}

// A choice's place is after all those of lower experts, and after earlier ones of its own.
static void send_part(const void *context, i64 part, int member) {
  const route_job *job = context;
  const route_op *op = job->op;
  const i64 n = job->padded, k = op->routes.copies;
  int32_t totals[n], next[n];
  memset(totals, 0, sizeof totals);
  for (i64 other = 0; other < job->parts; other++) {
    if (other == part) memcpy(next, totals, sizeof totals);
    for (i64 e = 0; e < n; e++) totals[e] += job->counts[other * n + e];
  }
  for (i64 e = 0, lower = 0; e < n; lower += totals[e++]) next[e] += lower;
  for (i64 i = first_row(job, part) * k; i < first_row(job, part + 1) * k; i++) {
    i64 expert = row_of(&op->routes, i)[PLACE], place = next[expert]++;
    row_of(&op->routes, i)[PLACE] = place;
    row_of(&op->routes, place)[EXPERT] = expert;
    memcpy(row_of(&op->out, place), row_of(&op->x, i / k), op->x.width * sizeof(float));
  }
}

OP(route) {
  i64 rows = rows_of(&op->x, s), padded = ceil_div(op->logits.width, 16) * 16;
  i64 parts = min(min(rows, team_size(s->team)), SCRATCH_FLOATS / padded);
  route_job job = {op, s, rows, parts, padded, (int32_t *)s->scratch};
  team_run(s->team, choose_part, &job, parts);
  team_run(s->team, send_part, &job, parts);
}

typedef struct {
  view out, x, routes;
  float scale;
  i64 add;
} combine_op;

// Each row is cut into strips of columns, so that even a single row is shared out.
static void combine_strip(const void *context, const step *s, i64 strip) {
  const combine_op *op = context;
  const i64 width = op->out.width, strips = ceil_div(width, STRIP_COLUMNS), k = op->routes.copies;
  const i64 row = strip / strips, start = strip % strips * STRIP_COLUMNS;
  const float *inputs[k];
  float *out = row_of(&op->out, row), weights[k];
  for (i64 j = 0; j < k; j++) {
    const float *route = row_of(&op->routes, row * k + j);
    inputs[j] = row_of(&op->x, route[PLACE]);
    weights[j] = route[WEIGHT];
  }
  for (i64 i = start, n = min(width, start + STRIP_COLUMNS); i < n; i += LANES) {
    vec sum = {0};
    for (i64 j = 0; j < k; j++)
      sum = fmadd(load_upto(inputs[j] + i, n - i), splat(weights[j]), sum);
    sum *= op->scale;
    store_upto(out + i, op->add ? sum + load_upto(out + i, n - i) : sum, n - i);
  }
}

OP(combine) {
  i64 strips = rows_of(&op->out, s) * ceil_div(op->out.width, STRIP_COLUMNS);
  for_rows(combine_strip, op, s, strips, min(op->out.width, STRIP_COLUMNS) * op->routes.copies);
}
