// Rounds activations to the bytes that `activations.h` describes.
#include "activations.h"

#define GROUPS_PER_TASK 64  // at least, over all of a band's rows

INLINE vec magnitude(vec x) { return (vec)((ivec)x & INT32_MAX); }

// What a part's sum starts from, given the sums of its activations by lane. A narrow start is two
// of 16 bits: the low one for the first two columns of every quad, and the high one for the others.
INLINE int32_t start_for(vec totals, int format, int excess) {
  if (!is_one_narrow_sum(format)) return -excess * (int32_t)sum_lanes(totals);
  totals += exchange(totals, 1);
  UNROLL for (int distance = 4; distance < LANES; distance *= 2)
    totals += exchange(totals, distance);
  return (uint32_t)(-excess * (int32_t)totals[2]) << 16 | (uint16_t)(-excess * (int32_t)totals[0]);
}

// Rounds a group of activations to bytes, and leaves the error in `x` for the next term.
INLINE void encode_group(const int magnitudes, input_group *out, vec *x, int format, int excess) {
  const int parts = parts_of(format);
  const float round = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  vec tops = {0}, totals[2] = {{0}}, flipped[2] = {{0}};
  UNROLL for (int i = 0; i < GROUP / LANES; i++) {
    vec size = magnitude(x[i]);
    if (magnitudes) {  // The same two columns of two quads share a narrow sum.
      size += exchange(size, 1);
      size += exchange(size, 4 % LANES);
    }
    tops = vmax(tops, size);
  }
  const float limit = magnitudes ? 253.0f : 127.0f;  // Rounding four magnitudes may add 2.
  float top = max_lanes(tops), scale = top / limit, inverse = top > 1e-30f ? limit / top : 0.0f;
  UNROLL for (int i = 0; i < GROUP / LANES; i++) {
    vec whole = x[i] * inverse + round - round;
    int8_t *bytes = (int8_t *)out->quads + i * LANES;
    store_low_bytes(bytes, (ivec)((magnitudes ? magnitude(whole) : whole) + round));
    if (magnitudes) store_low_bytes(bytes + GROUP, whole < 0.0f);
    x[i] -= whole * scale;
    totals[2 * i * LANES / GROUP] += whole;
    flipped[2 * i * LANES / GROUP] += vmax(-whole, splat(0));
  }
  if (parts == 1) totals[0] += totals[1], flipped[0] += flipped[1];
  out->scale = scale;
  for (int part = 0; part < parts; part++) {
    float total = sum_lanes(totals[part]);
    out->negated[part] = -total * scale;
    if (total != total)
      out->scale = NAN;  // An activation that is NaN must reach the output.
    else if (magnitudes)
      out->starts[part] = (int32_t)sum_lanes(flipped[part]);
    else
      out->starts[part] = excess ? start_for(totals[part], format, excess) : 0;
  }
}

typedef struct {
  const matmul_op *op;
  const step *step;
  const band *bands;
  i64 groups_per_task, tasks_per_band;
} encode_job;

INLINE void encode_groups(const int magnitudes, const encode_job *job, const band *b, i64 first) {
  const matrix *m = &job->op->weight;
  const i64 n = m->columns, end = min(first + job->groups_per_task, ceil_div(n, GROUP));
  const int32_t *order = m->order ? m->order + b->expert * n : NULL;
  const int format = m->format, excess = excess_of(m);
  input_group *inputs = inputs_of(m, job->step, b);
  for (i64 r = 0; r < b->rows; r++) {
    const float *source = row_of(&job->op->x, b->row + r);
    for (i64 g = first, column = g * GROUP; g < end; g++, column += GROUP) {
      float gathered[GROUP];
      for (i64 i = 0; order && i < min(GROUP, n - column); i++)
        gathered[i] = source[order[column + i]];
      const float *group = order ? gathered : source + column;
      vec x[GROUP / LANES];
      UNROLL for (int i = 0; i < GROUP / LANES; i++)
        x[i] = load_upto(group + i * LANES, n - column - i * LANES);
      for (i64 term = 0; term < m->terms; term++) {
        input_group *out = input_after(inputs, format, (g * b->rows + r) * m->terms + term);
        encode_group(magnitudes, out, x, format, excess);
      }
    }
  }
}

static void encode_task(const void *context, i64 task, int member) {
  const encode_job *job = context;
  const band *b = &job->bands[task / job->tasks_per_band];
  i64 first = task % job->tasks_per_band * job->groups_per_task;
  if (has_magnitudes(job->op->weight.format))
    encode_groups(1, job, b, first);
  else
    encode_groups(0, job, b, first);
}

void encode_input(const matmul_op *op, const step *s, const band *bands, i64 count) {
  i64 groups_per_task = max(4, GROUPS_PER_TASK * count / rows_of(&op->x, s));
  encode_job job = {op, s, bands, groups_per_task,
                    ceil_div(op->weight.columns, groups_per_task * GROUP)};
  team_run(s->team, encode_task, &job, count * job.tasks_per_band);
}
