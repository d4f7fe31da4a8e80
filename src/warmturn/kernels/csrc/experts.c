// Sends rows to their experts and brings them back. `ops.py` says what these compute.
#include "step.h"

enum { EXPERT, PLACE, WEIGHT };  // the columns of the routes
#define MAX_GROUPS 64            // as in model/experts.py

typedef struct {
  view out, routes, x, logits;
  const float *bias, *factors;
  i64 sigmoid, normalise;
  float scale;
  i64 groups, chosen_groups;
} route_op;

INLINE float merit_of(const route_op *op, const float *scores, i64 expert) {
  return op->bias ? scores[expert] + op->bias[expert] : scores[expert];
}

// Returns a bit for each group whose experts may be chosen. The first of equal groups wins.
static uint64_t choose_groups(const route_op *op, const float *scores) {
  if (op->chosen_groups == op->groups) return ~(uint64_t)0;
  float merits[MAX_GROUPS];
  for (i64 g = 0, size = op->logits.width / op->groups; g < op->groups; g++) {
    float best = -INFINITY, second = -INFINITY;
    for (i64 e = g * size; e < (g + 1) * size; e++) {
      float merit = merit_of(op, scores, e);
      if (merit > best) second = best, best = merit;
      else if (merit > second) second = merit;
    }
    merits[g] = best + second;
  }
  uint64_t open = 0;
  for (i64 i = 0; i < op->chosen_groups; i++) {
    i64 best = -1;
    for (i64 g = 0; g < op->groups; g++)
      if (!(open >> g & 1) && (best < 0 || merits[g] > merits[best])) best = g;
    open |= (uint64_t)1 << best;
  }
  return open;
}

static int is_chosen(const route_op *op, i64 first, i64 end, i64 expert) {
  for (i64 i = first; i < end; i++)
    if (row_of(&op->routes, i)[PLACE] == expert) return 1;
  return 0;
}

// Leaves each choice's expert where its place will be.
static void choose_row(const void *context, const step *s, i64 row) {
  const route_op *op = context;
  float *scores = row_of(&op->logits, row), top = -INFINITY, total = 0, chosen = 0;
  i64 n = op->logits.width, first = row * op->routes.copies, end = first + op->routes.copies;
  for (i64 e = 0; e < n; e++) top = scores[e] > top ? scores[e] : top;
  for (i64 e = 0; e < n; e += LANES) {
    vec logits = load_upto(scores + e, n - e);
    store_upto(scores + e, op->sigmoid ? sigmoid(logits) : exp_negative(logits - top), n - e);
  }
  for (i64 e = 0; e < n; e++) total += scores[e];
  uint64_t open = choose_groups(op, scores);
  for (i64 i = first, size = n / op->groups; i < end; i++) {
    i64 best = -1;
    for (i64 g = 0; g < op->groups; g++) {
      if (!(open >> g & 1)) continue;
      for (i64 e = g * size; e < (g + 1) * size; e++) {
        float merit = merit_of(op, scores, e);
        if ((best < 0 || merit > top) && !is_chosen(op, first, i, e)) best = e, top = merit;
      }
    }
    row_of(&op->routes, i)[PLACE] = best;
    chosen += scores[best];
  }
  float scale = op->scale / (op->normalise ? chosen + 1e-20f : op->sigmoid ? 1.0f : total);
  for (i64 i = first; i < end; i++) {
    i64 e = row_of(&op->routes, i)[PLACE];
    row_of(&op->routes, i)[WEIGHT] = scores[e] * scale * (op->factors ? op->factors[e] : 1.0f);
  }
}

static void send_row(const void *context, const step *s, i64 choice) {
  const route_op *op = context;
  memcpy(row_of(&op->out, row_of(&op->routes, choice)[PLACE]),
         row_of(&op->x, choice / op->routes.copies), op->x.width * sizeof(float));
}

OP(route) {
  i64 choices = rows_of(&op->routes, s), experts = op->logits.width, *next = (i64 *)s->scratch;
  for_rows(choose_row, op, s, rows_of(&op->x, s), experts * op->routes.copies);
  memset(next, 0, (experts + 1) * sizeof *next);
  for (i64 i = 0; i < choices; i++) next[(i64)row_of(&op->routes, i)[PLACE] + 1]++;
  for (i64 e = 1; e < experts; e++) next[e] += next[e - 1];
  for (i64 i = 0; i < choices; i++) {
    i64 expert = row_of(&op->routes, i)[PLACE], place = next[expert]++;
    row_of(&op->routes, i)[PLACE] = place;
    row_of(&op->routes, place)[EXPERT] = expert;
  }
  for_rows(send_row, op, s, choices, op->x.width);
}

typedef struct {
  view out, x, routes;
  float scale;
  i64 add;
} combine_op;

static void combine_row(const void *context, const step *s, i64 row) {
  const combine_op *op = context;
  float *out = row_of(&op->out, row);
  for (i64 i = 0, n = op->out.width, k = op->routes.copies; i < n; i += LANES) {
    vec sum = {0};
    for (i64 choice = row * k; choice < (row + 1) * k; choice++) {
      const float *route = row_of(&op->routes, choice);
      sum = fmadd(load_upto(row_of(&op->x, route[PLACE]) + i, n - i), splat(route[WEIGHT]), sum);
    }
    sum *= op->scale;
    store_upto(out + i, op->add ? sum + load_upto(out + i, n - i) : sum, n - i);
  }
}

OP(combine) {
  for_rows(combine_row, op, s, rows_of(&op->out, s), op->out.width * op->routes.copies);
}
