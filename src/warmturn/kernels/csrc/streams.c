// Weighs and mixes a row's residual streams. `ops.py` says what these compute.
#include "step.h"

#define MAX_STREAMS 16  // that `mix` writes, as in model/residual.py
#define STRIP_COLUMNS 1024

typedef struct {
  view out, x, weights;
  i64 width;
} mix_op;

// All the streams of a column are read before any is written, so `out` may overwrite `x`.
static void mix_strip(const void *context, const step *s, i64 strip) {
  const mix_op *op = context;
  const i64 width = op->width, inputs = op->x.width / width, outputs = op->out.width / width;
  const i64 strips = ceil_div(width, STRIP_COLUMNS), row = strip / strips;
  const i64 start = strip % strips * STRIP_COLUMNS, end = min(width, start + STRIP_COLUMNS);
  const float *x = row_of(&op->x, row), *weights = row_of(&op->weights, row);
  float *out = row_of(&op->out, row);
  for (i64 column = start; column < end; column += LANES) {
    vec sums[MAX_STREAMS];
    for (i64 j = 0; j < outputs; j++) {
      vec sum = {0};
      for (i64 i = 0; i < inputs; i++) {
        vec values = load_upto(x + i * width + column, end - column);
        sum = fmadd(values, splat(weights[j * inputs + i]), sum);
      }
      sums[j] = sum;
    }
    for (i64 j = 0; j < outputs; j++) store_upto(out + j * width + column, sums[j], end - column);
  }
}

OP(mix) {
  i64 strips = rows_of(&op->out, s) * ceil_div(op->width, STRIP_COLUMNS);
  for_rows(mix_strip, op, s, strips, min(op->width, STRIP_COLUMNS) * op->weights.width);
}

// Divides `n` values, which are `stride` apart, by their sum + eps.
static void normalise(float *x, i64 n, i64 stride, float eps) {
  float total = 0;
  for (i64 i = 0; i < n; i++) total += x[i * stride];
  for (i64 i = 0; i < n; i++) x[i * stride] /= total + eps;
}

static void softmax_in_place(float *x, i64 n) {
  float top = x[0];
  for (i64 i = 1; i < n; i++) top = x[i] > top ? x[i] : top;
  for (i64 i = 0; i < n; i++) x[i] = expf(x[i] - top);
  normalise(x, n, 1, 0);
}

typedef struct {
  view out, x;
  const float *scale, *bias;
  i64 streams, iterations;
  float eps;
} hyperweights_op;

static void hyperweights_row(const void *context, const step *s, i64 row) {
  const hyperweights_op *op = context;
  const i64 n = op->streams;
  const float *x = row_of(&op->x, row);
  float logits[MAX_STREAMS * (MAX_STREAMS + 2)], *out = row_of(&op->out, row);
  for (i64 i = 0; i < op->x.width; i++) logits[i] = x[i] * op->scale[i] + op->bias[i];
  for (i64 i = 0; i < n; i++) out[i] = 1.0f / (1.0f + expf(-logits[i])) + op->eps;
  if (op->x.width == n) return;

  float *mixing = logits + 2 * n;  // [old stream][new stream]
  for (i64 i = 0; i < n; i++) softmax_in_place(mixing + i * n, n);
  for (i64 i = 0; i < n * n; i++) mixing[i] += op->eps;
  for (i64 iteration = 0; iteration < op->iterations; iteration++) {
    for (i64 i = 0; iteration && i < n; i++) normalise(mixing + i * n, n, 1, op->eps);
    for (i64 j = 0; j < n; j++) normalise(mixing + j, n, n, op->eps);
  }
  for (i64 j = 0; j < n; j++) {
    float *weights = out + n + j * (n + 1);
    for (i64 i = 0; i < n; i++) weights[i] = mixing[i * n + j];
    weights[n] = 2.0f / (1.0f + expf(-logits[n + j]));
  }
}

OP(hyperweights) {
  for_rows(hyperweights_row, op, s, rows_of(&op->x, s), 8 * op->iterations * op->x.width);
}

typedef struct {
  view out, x;
  const float *query;
  float eps;
} streamsoftmax_op;

static void streamsoftmax_row(const void *context, const step *s, i64 row) {
  const streamsoftmax_op *op = context;
  const i64 streams = op->out.width, n = op->x.width / streams;
  float *out = row_of(&op->out, row);
  for (i64 stream = 0; stream < streams; stream++) {
    const float *x = row_of(&op->x, row) + stream * n;
    vec products = {0}, squares = {0};
    for (i64 i = 0; i < n; i += LANES) {
      vec values = load_upto(x + i, n - i);
      products = fmadd(values, load_upto(op->query + i, n - i), products);
      squares = fmadd(values, values, squares);
    }
    out[stream] = sum_lanes(products) / sqrtf(sum_lanes(squares) / (float)n + op->eps);
  }
  softmax_in_place(out, streams);
}

OP(streamsoftmax) { for_rows(streamsoftmax_row, op, s, rows_of(&op->x, s), op->x.width); }
