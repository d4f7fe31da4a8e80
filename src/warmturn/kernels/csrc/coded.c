// Quantised weights. A row of activations is cut into bytes too, a group at a time and whatever
// the other rows hold. A group's sum is exact, and an output adds its groups in order.
//
// A panel is [group], and each group has a vector of scales and then [four columns][row]. A lane
// serves two rows, LANES apart: they share its scales as halves, and its NIBBLES as low and high.
#include "bytes.h"
#include "product.h"

typedef struct {
  int32_t quads[GROUP / 4];
  float scale;
  int32_t start;  // of the sum, which cancels BIAS
} input_group;

typedef int8_t narrow __attribute__((vector_size(LANES)));

INLINE char *group_at(const matrix *m, i64 row, i64 column) {
  return m->data + row / PANEL * panel_bytes(m) + column / GROUP * group_bytes(m->format);
}

INLINE uint16_t *scale_at(const matrix *m, i64 row, i64 column) {
  return (uint16_t *)group_at(m, row, column) + row % LANES * 2 + row % PANEL / LANES;
}

INLINE uint8_t *code_at(const matrix *m, i64 row, i64 column) {
  i64 lanes = m->format == BYTES ? PANEL : LANES;
  return (uint8_t *)group_at(m, row, column) + sizeof(vec) +
         (column % GROUP / 4 * lanes + row % lanes) * 4 + column % 4;
}

// Copies `rows` rows, with a byte for each code, into the zeroed `m` from its row `first` on.
EXPORT void pack_codes(const matrix *m, const uint8_t *codes, const uint16_t *scales, i64 first,
                       i64 rows) {
  for (i64 row = first; row < first + rows; row++)
    for (i64 column = 0; column < m->columns; column += GROUP) {
      *scale_at(m, row, column) = *scales++;
      uint8_t *to = code_at(m, row, column);
      for (i64 i = 0; i < GROUP; i += 4, codes += 4) {
        uint32_t quad, *lane = (uint32_t *)to + i / 4 * (m->format == BYTES ? PANEL : LANES);
        memcpy(&quad, codes, sizeof quad);
        *lane |= m->format == BYTES ? quad ^ BIAS * 0x01010101u : quad << row % PANEL / LANES * 4;
      }
    }
}

float coded_element(const matrix *m, i64 row, i64 column) {
  uint8_t code = *code_at(m, row, column);
  int8_t level = m->format == BYTES ? code ^ BIAS : m->levels[code >> row % PANEL / LANES * 4 & 15];
  return level * from_bfloat16(*scale_at(m, row, column));
}

INLINE input_group *input_row(const matrix *m, const step *s, i64 row) {
  return (input_group *)s->codes + row * ceil_div(m->columns, GROUP) * m->terms;
}

// Leaves in `x` what the bytes fall short by.
INLINE void encode_group(input_group *out, vec *x) {
  const float round = 12582912.0f;  // 1.5 * 2^23
  vec tops = {0}, total = {0};
  UNROLL for (int i = 0; i < GROUP / LANES; i++) tops = vmax(tops, (vec)((ivec)x[i] & INT32_MAX));
  float top = max_lanes(tops), scale = top / 127.0f, inverse = top > 1e-30f ? 127.0f / top : 0.0f;
  UNROLL for (int i = 0; i < GROUP / LANES; i++) {
    vec shifted = x[i] * inverse + round, whole = shifted - round;
    narrow bytes = __builtin_convertvector((ivec)shifted, narrow);
    memcpy((int8_t *)out->quads + i * LANES, &bytes, sizeof bytes);
    x[i] -= whole * scale;
    total += whole;
  }
  float sum = sum_lanes(total);
  out->scale = sum == sum ? scale : NAN;
  out->start = sum == sum ? -BIAS * (int32_t)sum : 0;
}

static void encode_row(const void *context, const step *s, i64 row) {
  const matmul_op *op = context;
  input_group *out = input_row(&op->weight, s, row);
  for (i64 column = 0, n = op->weight.columns; column < n; column += GROUP) {
    vec x[GROUP / LANES];
    UNROLL for (int i = 0; i < GROUP / LANES; i++)
      x[i] = load_upto(row_of(&op->x, row) + column + i * LANES, n - column - i * LANES);
    for (i64 term = 0; term < op->weight.terms; term++) encode_group(out++, x);
  }
}

void encode_input(const matmul_op *op, const step *s) {
  for_rows(encode_row, op, s, rows_of(&op->x, s), op->x.width);
}

INLINE void add_group(const int rows, const int format, sums *acc, const char *weights,
                      const input_group *x, i64 stride, ivec table) {
  ivec first[MOST_ROWS], second[MOST_ROWS];
  UNROLL for (int r = 0; r < rows; r++) first[r] = second[r] = x[r * stride].start + (ivec){0};
  const char *codes = weights + sizeof(vec);
  UNROLL for (int k = 0; k < GROUP / 4; k++) {
    ivec a = (ivec)load(codes + (format == BYTES ? 2 * k : k) * sizeof(vec));
    ivec b = format == BYTES ? (ivec)load(codes + (2 * k + 1) * sizeof(vec)) : look_up(table, a >> 4);
    if (format == NIBBLES) a = look_up(table, a);
    UNROLL for (int r = 0; r < rows; r++) {
      ivec quad = x[r * stride].quads[k] + (ivec){0};
      first[r] = add_dots(first[r], a, quad);
      second[r] = add_dots(second[r], b, quad);
    }
  }
  vec low = (vec)((uvec)load(weights) << 16), high = odd_columns(load(weights));
  UNROLL for (int r = 0; r < rows; r++) {
    float scale = x[r * stride].scale;
    acc[r].first = fmadd(__builtin_convertvector(first[r], vec), low * scale, acc[r].first);
    acc[r].second = fmadd(__builtin_convertvector(second[r], vec), high * scale, acc[r].second);
  }
}

INLINE void multiply_coded(const int rows, const int format, const product_tile *tile) {
  if (rows > CODED_ROWS) return;
  const matrix *m = &tile->op->weight;
  const input_group *x = input_row(m, tile->step, tile->row);
  const i64 groups = ceil_div(m->columns, GROUP), terms = m->terms, ahead_step = tile->ahead_step;
  const char *weights = tile->weights, *ahead = tile->ahead;
  ivec table = format == NIBBLES ? (ivec)((uvec)load(m->levels) ^ BIAS * 0x01010101u) : (ivec){0};
  sums acc[MOST_ROWS];
  clear(rows, acc);
  for (i64 g = 0; g < groups; g++, weights += group_bytes(format), ahead += ahead_step) {
    for (i64 i = 0; i < ahead_step; i += 64) __builtin_prefetch(ahead + i, 0, 2);
    for (i64 term = 0; term < terms; term++)
      add_group(rows, format, acc, weights, x++, groups * terms, table);
  }
  UNROLL for (int r = 0; r < rows; r++) finish(tile, r, acc[r]);
}

SPECIALISE(multiply_coded, product_tile, BYTES)
SPECIALISE(multiply_coded, product_tile, NIBBLES)
product_functions multiply_coded_for = {BY_HEIGHT(multiply_coded, BYTES),
                                        BY_HEIGHT(multiply_coded, NIBBLES)};
