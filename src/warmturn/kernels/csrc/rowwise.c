// Ops that work on each row alone. `ops.py` says what they compute.
#include "step.h"

typedef struct {
  view out, x;
  const float *weight;
  i64 group;
  float eps;
  i64 add;
  const float *bias;
} norm_op;

// Writes x less its mean to `out`.
static float *centre(float *out, const float *x, i64 n) {
  vec total = {0};
  for (i64 i = 0; i < n; i += LANES) total += load_upto(x + i, n - i);
  float mean = sum_lanes(total) / (float)n;
  for (i64 i = 0; i < n; i++) out[i] = x[i] - mean;
  return out;
}

static void norm_row(const void *context, const step *s, i64 row) {
  const norm_op *op = context;
  for (i64 start = 0, n = op->group; start < op->x.width; start += n) {
    const float *x = row_of(&op->x, row) + start, *weight = op->weight + start;
    float *out = row_of(&op->out, row) + start;
    if (op->bias) x = centre(out, x, n);
    vec squares = {0};
    for (i64 i = 0; i < n; i += LANES) {
      vec v = load_upto(x + i, n - i);
      __builtin_prefetch(weight + i);
      squares = fmadd(v, v, squares);
    }
    float scale = 1.0f / sqrtf(sum_lanes(squares) / (float)n + op->eps);
    for (i64 i = 0; i < n; i += LANES) {
      vec v = load_upto(x + i, n - i) * scale * load_upto(weight + i, n - i);
      store_upto(out + i, op->add ? v + load_upto(out + i, n - i) : v, n - i);
    }
    for (i64 i = 0; op->bias && i < n; i++) out[i] += op->bias[start + i];
  }
}

OP(norm) { for_rows(norm_row, op, s, rows_of(&op->x, s), op->x.width); }

enum { SILU, GELU_TANH, SIGMOID, CLAMPED, CAPPED_SILU, RELU, IDENTITY, CLAMPED_SILU, SITU };

typedef struct {
  view x, gate;
  i64 activation;
  float slope, limit;
} gate_op;

// bound * tanh(x / bound)
INLINE vec soft_cap(vec x, float bound) { return (2.0f * sigmoid(2.0f * x / bound) - 1.0f) * bound; }

INLINE vec gated(const gate_op *op, vec v, vec g) {
  if (op->activation == IDENTITY) return g * v;
  if (op->activation == RELU) return choose(g < splat(0), splat(0), g) * v;
  if (op->activation == SITU)
    return soft_cap(g, op->slope) * sigmoid(g) * (op->limit ? soft_cap(v, op->limit) : v);
  vec high = splat(op->limit);
  int clamps_gate = op->activation == CLAMPED || op->activation == CLAMPED_SILU;
  if (clamps_gate || op->activation == CAPPED_SILU)
    v = choose(v > high, high, choose(v < -high, -high, v));
  if (clamps_gate) g = choose(g > high, high, g);
  if (op->activation == CLAMPED) v += 1.0f;
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  vec open = sigmoid(op->activation == GELU_TANH ? 1.59576912f * (g + 0.044715f * g * g * g)
                                                 : op->slope * g);
  if (op->activation != SIGMOID) open *= g;
  if (op->activation == CAPPED_SILU) open = choose(open > high, high, open);
  return open * v;
}

#define GATE_COLUMNS 1024  // in a strip of a row

static void gate_strip(const void *context, const step *s, i64 index) {
  const gate_op *op = context;
  i64 width = op->x.width, strips = ceil_div(width, GATE_COLUMNS), row = index / strips;
  i64 first = index % strips * GATE_COLUMNS, end = min(width, first + GATE_COLUMNS);
  const float *gate = row_of(&op->gate, row);
  float *x = row_of(&op->x, row);
  i64 is_narrow = op->gate.width < width, part_width = is_narrow ? width / op->gate.width : width;
  for (i64 part = first / part_width; first < end; first = ++part * part_width)
    for (i64 i = first, stop = min(end, (part + 1) * part_width); i < stop; i += LANES) {
      vec g = is_narrow ? splat(gate[part]) : load_upto(gate + i, stop - i);
      store_upto(x + i, gated(op, load_upto(x + i, stop - i), g), stop - i);
    }
}

OP(gate) {
  i64 strips = rows_of(&op->x, s) * ceil_div(op->x.width, GATE_COLUMNS);
  for_rows(gate_strip, op, s, strips, 4 * min(op->x.width, GATE_COLUMNS));
}

typedef struct {
  view x;
  const float *factor;
} scale_op;

static void scale_row(const void *context, const step *s, i64 row) {
  const scale_op *op = context;
  float *x = row_of(&op->x, row), factor = *op->factor;
  for (i64 i = 0; i < op->x.width; i++) x[i] *= factor;
}

OP(scale) { for_rows(scale_row, op, s, rows_of(&op->x, s), op->x.width); }

typedef struct {
  view x;
  float growth;
  i64 period;
} positionscale_op;

static void positionscale_row(const void *context, const step *s, i64 row) {
  const positionscale_op *op = context;
  const chunk *c = chunk_of(s, row);
  i64 periods = (c->position + row - c->first_row) / op->period;
  float *x = row_of(&op->x, row), factor = 1.0f + op->growth * logf((float)(1 + periods));
  for (i64 i = 0; i < op->x.width; i++) x[i] *= factor;
}

OP(positionscale) { for_rows(positionscale_row, op, s, s->rows, op->x.width); }

typedef struct {
  view out;
  const float *frequencies;
  float scale;
  i64 rate;
} angles_op;

static void angles_row(const void *context, const step *s, i64 row) {
  const angles_op *op = context;
  const chunk *c = chunk_of(s, row);
  i64 groups = (c->position + row - c->first_row + 1) / op->rate;
  float position = (float)(max(groups - 1, 0) * op->rate), *out = row_of(&op->out, row);
  for (i64 i = 0, half = op->out.width / 2; i < half; i++) {
    float angle = position * op->frequencies[i];
    out[i] = cosf(angle) * op->scale;
    out[half + i] = sinf(angle) * op->scale;
  }
}

OP(angles) { for_rows(angles_row, op, s, s->rows, 32 * op->out.width); }

typedef struct {
  view x, angles;
  i64 head_dim, start, interleaved;
} rotate_op;

static void rotate_row(const void *context, const step *s, i64 row) {
  const rotate_op *op = context;
  i64 half = op->angles.width / 2;
  const float *cosines = row_of(&op->angles, row), *sines = cosines + half;
  for (i64 start = 0; start < op->x.width; start += op->head_dim) {
    float *x = row_of(&op->x, row) + start + op->start;
    if (op->interleaved) {
      for (i64 i = 0; i < half; i++) {
        float a = x[2 * i], b = x[2 * i + 1];
        x[2 * i] = a * cosines[i] - b * sines[i];
        x[2 * i + 1] = b * cosines[i] + a * sines[i];
      }
      continue;
    }
    for (i64 i = 0; i < half; i += LANES) {
      i64 n = half - i;
      vec cosine = load_upto(cosines + i, n), sine = load_upto(sines + i, n);
      vec a = load_upto(x + i, n), b = load_upto(x + half + i, n);
      store_upto(x + i, a * cosine - b * sine, n);
      store_upto(x + half + i, b * cosine + a * sine, n);
    }
  }
}

OP(rotate) { for_rows(rotate_row, op, s, s->rows, op->x.width); }

typedef struct {
  view out, dt;
  const float *rate, *bias;
  float low, high, bound;
} decay_op;

static void decay_row(const void *context, const step *s, i64 row) {
  const decay_op *op = context;
  float *out = row_of(&op->out, row), *dt = row_of(&op->dt, row);
  for (i64 i = 0; i < op->dt.width; i++) {
    float x = dt[i] + op->bias[i];
    if (op->bound) {
      out[i] = expf(op->bound / (1.0f + expf(-expf(op->rate[i]) * x)));
      continue;
    }
    x = x > 20.0f ? x : log1pf(expf(x));
    dt[i] = x < op->low ? op->low : x > op->high ? op->high : x;
    out[i] = expf(-expf(op->rate[i]) * dt[i]);
  }
}

OP(decay) { for_rows(decay_row, op, s, s->rows, 64 * op->dt.width); }

typedef struct {
  view out, x;
} select_op;

OP(select) {
  for (i64 i = 0; i < s->outputs; i++)
    memcpy(row_of(&op->out, i), row_of(&op->x, s->output_rows[i]), op->x.width * sizeof(float));
}

typedef struct {
  view out, x;
  float scale;
  i64 add;
} copy_op;

static void copy_row(const void *context, const step *s, i64 row) {
  const copy_op *op = context;
  const float *x = row_of(&op->x, row);
  float *out = row_of(&op->out, op->x.per_output > op->out.per_output ? s->output_rows[row] : row);
  for (i64 i = 0; i < op->x.width; i++)
    out[i] = op->add ? out[i] + x[i] * op->scale : x[i] * op->scale;
}

OP(copy) { for_rows(copy_row, op, s, rows_of(&op->x, s), op->x.width); }

typedef struct {
  view out, x;
  float softcap;
} logsumexp_op;

#define LOGIT_COLUMNS 2048  // in a strip of a row. Short float sums keep the error small.

// A strip's largest value, and its sum of exponentials relative to that.
typedef struct {
  float top, total;
} strip_sum;

typedef struct {
  const logsumexp_op *op;
  i64 first_row, strips;
  strip_sum *sums;  // [row][strip]
} logsumexp_job;

static void sum_strip(const void *context, const step *s, i64 index) {
  const logsumexp_job *job = context;
  const logsumexp_op *op = job->op;
  i64 first = index % job->strips * LOGIT_COLUMNS, n = min(LOGIT_COLUMNS, op->x.width - first);
  float *x = row_of(&op->x, job->first_row + index / job->strips) + first;
  if (op->softcap)
    for (i64 i = 0; i < n; i++) x[i] = tanhf(x[i] / op->softcap) * op->softcap;
  for (i64 i = n; i % LANES; i++) x[i] = -INFINITY;  // the row's padding
  vec tops = splat(-INFINITY), total = {0};
  for (i64 i = 0; i < n; i += LANES) tops = vmax(tops, load(x + i));
  float top = max_lanes(tops), offset = top == -INFINITY ? 0 : top;
  for (i64 i = 0; i < n; i += LANES) total += exp_negative(load(x + i) - offset);
  job->sums[index] = (strip_sum){top, sum_lanes(total)};
}

static void add_strips(const void *context, const step *s, i64 row) {
  const logsumexp_job *job = context;
  const strip_sum *sums = job->sums + row * job->strips;
  i64 highest = 0;
  for (i64 i = 1; i < job->strips; i++)
    if (sums[i].top > sums[highest].top) highest = i;
  float top = sums[highest].top;
  double total = 0;
  for (i64 i = 0; i < job->strips; i++) total += sums[i].total * exp(sums[i].top - top);
  const float *x = row_of(&job->op->x, job->first_row + row);
  i64 best = highest * LOGIT_COLUMNS;
  while (best < job->op->x.width - 1 && x[best] != top) best++;
  float *out = row_of(&job->op->out, job->first_row + row);
  out[0] = (float)(top + log(total));
  out[1] = (float)best;
}

OP(logsumexp) {
  logsumexp_job job = {op, 0, ceil_div(op->x.width, LOGIT_COLUMNS), (strip_sum *)s->scratch};
  i64 most_rows = SCRATCH_FLOATS * sizeof(float) / sizeof(strip_sum) / job.strips;
  for (; job.first_row < s->outputs; job.first_row += most_rows) {
    i64 rows = min(most_rows, s->outputs - job.first_row);
    for_rows(sum_strip, &job, s, rows * job.strips, 2 * min(LOGIT_COLUMNS, op->x.width));
    for_rows(add_strips, &job, s, rows, LOGIT_COLUMNS);
  }
}
