// Ops that work on each row alone. `ops.py` says what they compute.
#include "step.h"

typedef struct {
  view out, x;
  const float *weight;
  i64 group;
  float eps;
  i64 add;
} norm_op;

static void norm_row(const void *context, const step *s, i64 row) {
  const norm_op *op = context;
  for (i64 start = 0, n = op->group; start < op->x.width; start += n) {
    const float *x = row_of(&op->x, row) + start, *weight = op->weight + start;
    float *out = row_of(&op->out, row) + start;
    vec squares = {0};
    for (i64 i = 0; i < n; i += LANES) {
      vec v = load_upto(x + i, n - i);
      squares = fmadd(v, v, squares);
    }
    float scale = 1.0f / sqrtf(sum_lanes(squares) / (float)n + op->eps);
    for (i64 i = 0; i < n; i += LANES) {
      vec v = load_upto(x + i, n - i) * scale * load_upto(weight + i, n - i);
      store_upto(out + i, op->add ? v + load_upto(out + i, n - i) : v, n - i);
    }
  }
}

OP(norm) { for_rows(norm_row, op, s, rows_of(&op->x, s), op->x.width); }

enum { SILU, GELU_TANH, SIGMOID, CLAMPED, CAPPED_SILU, RELU, IDENTITY };

typedef struct {
  view x, gate;
  i64 activation;
  float slope, limit;
} gate_op;

INLINE vec gated(const gate_op *op, vec v, vec g) {
  if (op->activation == IDENTITY) return g * v;
  if (op->activation == RELU) return choose(g < splat(0), splat(0), g) * v;
  vec high = splat(op->limit);
  if (op->activation == CLAMPED || op->activation == CAPPED_SILU)
    v = choose(v > high, high, choose(v < -high, -high, v));
  if (op->activation == CLAMPED) {
    g = choose(g > high, high, g);
    v += 1.0f;
  }
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  vec open = sigmoid(op->activation == GELU_TANH ? 1.59576912f * (g + 0.044715f * g * g * g)
                                                 : op->slope * g);
  if (op->activation != SIGMOID) open *= g;
  if (op->activation == CAPPED_SILU) open = choose(open > high, high, open);
  return open * v;
}

static void gate_row(const void *context, const step *s, i64 row) {
  const gate_op *op = context;
  const float *gate = row_of(&op->gate, row);
  i64 is_narrow = op->gate.width < op->x.width, parts = is_narrow ? op->gate.width : 1;
  for (i64 part = 0, n = op->x.width / parts; part < parts; part++) {
    float *x = row_of(&op->x, row) + part * n;
    for (i64 i = 0; i < n; i += LANES) {
      vec g = is_narrow ? splat(gate[part]) : load_upto(gate + i, n - i);
      store_upto(x + i, gated(op, load_upto(x + i, n - i), g), n - i);
    }
  }
}

OP(gate) { for_rows(gate_row, op, s, rows_of(&op->x, s), 2 * op->x.width); }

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
} angles_op;

static void angles_row(const void *context, const step *s, i64 row) {
  const angles_op *op = context;
  const chunk *c = chunk_of(s, row);
  float position = (float)(c->position + row - c->first_row), *out = row_of(&op->out, row);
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
  float low, high;
} decay_op;

static void decay_row(const void *context, const step *s, i64 row) {
  const decay_op *op = context;
  float *out = row_of(&op->out, row), *dt = row_of(&op->dt, row);
  for (i64 i = 0; i < op->dt.width; i++) {
    float x = dt[i] + op->bias[i];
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
  float softcap;
} logsumexp_op;

static void logsumexp_row(const void *context, const step *s, i64 row) {
  const logsumexp_op *op = context;
  float *x = row_of(&op->x, row);
  i64 n = op->x.width;
  if (op->softcap)
    for (i64 i = 0; i < n; i++) x[i] = tanhf(x[i] / op->softcap) * op->softcap;
  for (i64 i = n; i % LANES; i++) x[i] = -INFINITY;  // the row's padding
  float top = -INFINITY;
  i64 best = 0;  // at first, the start of the span that has the first largest value
  for (i64 start = 0; start < n; start += 512) {
    vec tops = splat(-INFINITY);
    for (i64 i = start; i < min(n, start + 512); i += LANES) tops = vmax(tops, load(x + i));
    if (max_lanes(tops) > top) top = max_lanes(tops), best = start;
  }
  while (best < n - 1 && x[best] != top) best++;
  double total = 0;
  for (i64 start = 0; start < n; start += 1024) {  // short float sums keep the error small
    vec part = {0};
    for (i64 i = start; i < min(n, start + 1024); i += LANES)
      part += exp_negative(load(x + i) - top);
    total += sum_lanes(part);
  }
  float *out = row_of(&op->out, row);
  out[0] = (float)(top + log(total));
  out[1] = (float)best;
}

OP(logsumexp) { for_rows(logsumexp_row, op, s, s->outputs, op->x.width); }
