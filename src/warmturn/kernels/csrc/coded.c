// Products with quantised weights. For integer codes a row of activations is cut into bytes too, a
// group at a time and whatever the other rows hold. A group's sum is exact, and an output adds its
// groups in order. With two terms, a second set of bytes holds what the first fell short by.
// Float codes are widened, and multiplied as any float weight is.
#include "product.h"

typedef struct {
  int32_t quads[GROUP / 4];
  float scale;
  // These are for the whole group, or for each half. With narrow sums, a start is two of 16 bits.
  int32_t starts[2];  // The sum starts from here, which cancels the codes' excess.
  float negated[2];   // The activations' sum is negated, and multiplies the weights' minimum.
} input_group;

typedef int8_t narrow __attribute__((vector_size(LANES)));

INLINE char *block_at(const matrix *m, i64 row, i64 column) {
  return m->data + row / PANEL * panel_bytes(m) + column / m->block * block_bytes(m);
}

INLINE void pack_group(const int format, char *to, i64 row, const uint8_t *codes) {
  const int low = low_plane_bits(format), high = bits_of(format) - low, half = row / LANES;
  uint32_t *lane = (uint32_t *)to + row % LANES;
  if (format == FLOAT8) {
    for (int i = 0; i < GROUP; i++) to[i * PANEL + row] = codes[i];
    return;
  }
  for (int k = 0; k < GROUP / 4; k++) {
    uint32_t quad;
    memcpy(&quad, codes + 4 * k, sizeof quad);
    if (format == BYTES) {
      lane[(2 * k + half) * LANES] = quad ^ BIAS * 0x01010101u;
      continue;
    }
    uint32_t lows = quad & ((1u << low) - 1) * 0x01010101u;
    lane[k * low / 4 * LANES] |= lows << (4 * half + k * low % 4);
    if (high)
      lane[(2 * low + k * high / 4) * LANES] |= (quad ^ lows) >> low << (4 * half + k * high % 4);
  }
}

// Copies the tensors of a `Codes` into the zeroed `m`, from its row `first` on.
EXPORT void pack_codes(const matrix *m, const uint8_t *codes, const char *scales,
                       const char *factors, i64 first, i64 rows) {
  const i64 size = size_of(m->scale_format), header = header_bytes(m), each = block_bytes(m);
  const i64 scales_each = scale_count(m), factors_each = factor_count(m);
  for (i64 row = first; row < first + rows; row++) {
    char *block = block_at(m, row, 0);
    for (i64 column = 0; column < m->columns; column += m->block, block += each) {
      for (i64 i = 0; i < scales_each; i++, scales += size)
        memcpy(block + (i * PANEL + row % PANEL) * size, scales, size);
      for (i64 i = 0; i < factors_each; i++)
        block[factors_offset(m) + i * PANEL + row % PANEL] = *factors++;
      for (i64 g = 0; g < m->block / GROUP; g++, codes += GROUP)
        pack_group(m->format, block + header + g * code_bytes(m->format), row % PANEL, codes);
    }
  }
}

void decode_row(const matrix *m, i64 row, float *out) {
  const int format = m->format, half = row % PANEL / LANES, lane = row % LANES;
  const ivec table = level_table(m, format);
  for (i64 column = 0; column < m->columns; column += 4) {
    const char *block = block_at(m, row, column);
    const char *codes = block + header_bytes(m) + column % m->block / GROUP * code_bytes(format);
    scaling by = load_scaling(m, m->scaling, block, column % m->block * parts_of(format) / GROUP, half);
    uint32_t quad = format == FLOAT8 ? 0 : load_codes(format, codes, column % GROUP / 4, half, table)[lane];
    for (i64 i = column; i < min(column + 4, m->columns); i++, quad >>= 8) {
      float level = format == FLOAT8 ? load_e4m3(codes + i % GROUP * PANEL + half * LANES)[lane]
                                     : (int8_t)(quad - excess_of(m));
      out[i] = by.scale[lane] * level - by.minimum[lane];
    }
  }
}

INLINE input_group *input_row(const matrix *m, const step *s, i64 row) {
  return (input_group *)s->codes + row * ceil_div(m->columns, GROUP) * m->terms;
}

// Leaves in `x` what the bytes fall short by.
INLINE void encode_group(input_group *out, vec *x, int format, int32_t excess) {
  const int parts = parts_of(format);
  const float round = 12582912.0f;  // 1.5 * 2^23
  vec tops = {0}, halves[2] = {{0}};
  UNROLL for (int i = 0; i < GROUP / LANES; i++) tops = vmax(tops, (vec)((ivec)x[i] & INT32_MAX));
  float top = max_lanes(tops), scale = top / 127.0f, inverse = top > 1e-30f ? 127.0f / top : 0.0f;
  UNROLL for (int i = 0; i < GROUP / LANES; i++) {
    vec shifted = x[i] * inverse + round, whole = shifted - round;
    narrow bytes = __builtin_convertvector((ivec)shifted, narrow);
    memcpy((int8_t *)out->quads + i * LANES, &bytes, sizeof bytes);
    x[i] -= whole * scale;
    halves[2 * i * LANES / GROUP] += whole;
  }
  out->scale = scale;
  for (int part = 0; part < parts; part++) {
    vec wholes = parts == 1 ? halves[0] + halves[1] : halves[part];
    float sum = sum_lanes(wholes);
    if (sum != sum) out->scale = NAN;  // An activation that is NaN must reach the output.
    out->starts[part] = sum == sum ? -excess * (int32_t)sum : 0;
    if (has_narrow_sums(format) && excess && sum == sum) {
      int32_t low = 0;
      for (int i = 0; i < LANES; i += 4) low -= excess * (int32_t)(wholes[i] + wholes[i + 1]);
      out->starts[part] = (uint32_t)(out->starts[part] - low) << 16 | (uint16_t)low;
    }
    out->negated[part] = -sum * scale;
  }
}

static void encode_row(const void *context, const step *s, i64 row) {
  const matmul_op *op = context;
  const matrix *m = &op->weight;
  const float *source = row_of(&op->x, row);
  const int32_t *order = m->order ? m->order + expert_of(op, row) * m->columns : NULL;
  input_group *out = input_row(m, s, row);
  for (i64 column = 0, n = m->columns; column < n; column += GROUP) {
    float gathered[GROUP];
    for (i64 i = 0; order && i < min(GROUP, n - column); i++) gathered[i] = source[order[column + i]];
    const float *group = order ? gathered : source + column;
    vec x[GROUP / LANES];
    UNROLL for (int i = 0; i < GROUP / LANES; i++)
      x[i] = load_upto(group + i * LANES, n - column - i * LANES);
    for (i64 term = 0; term < m->terms; term++)
      encode_group(out++, x, m->format, excess_of(m));
  }
}

void encode_input(const matmul_op *op, const step *s) {
  if (op->weight.format != FLOAT8) for_rows(encode_row, op, s, rows_of(&op->x, s), op->x.width);
}

INLINE ivec add_quad(const int format, ivec sum, ivec codes, ivec x) {
  if (format == BYTES || has_levels(format)) return add_dots(sum, codes, x);
  return has_narrow_sums(format) ? add_narrow_dots(sum, codes, x) : add_small_dots(sum, codes, x);
}

// Adds one group, which is the block's `g`th.
INLINE void add_group(const int rows, const int format, sums *acc, const matrix *m,
                      const char *block, i64 g, const char *codes, const input_group *x, i64 stride,
                      ivec table) {
  const int kind = m->scaling;
  const int parts = parts_of(format), quads = GROUP / 4 / parts;
  UNROLL for (int part = 0; part < parts; part++) {
    ivec first[MOST_ROWS], second[MOST_ROWS];
    UNROLL for (int r = 0; r < rows; r++)
      first[r] = second[r] = x[r * stride].starts[part] + (ivec){0};
    UNROLL for (int i = 0; i < quads; i++) {
      const int k = part * quads + i;
      ivec a = load_codes(format, codes, k, 0, table), b = load_codes(format, codes, k, 1, table);
      UNROLL for (int r = 0; r < rows; r++) {
        ivec quad = x[r * stride].quads[k] + (ivec){0};
        first[r] = add_quad(format, first[r], a, quad);
        second[r] = add_quad(format, second[r], b, quad);
      }
    }
    scaling low = load_scaling(m, kind, block, g * parts + part, 0);
    scaling high = load_scaling(m, kind, block, g * parts + part, 1);
    UNROLL for (int r = 0; r < rows; r++) {
      float scale = x[r * stride].scale;
      if (has_narrow_sums(format)) first[r] = add_halves(first[r]), second[r] = add_halves(second[r]);
      acc[r].first = fmadd(to_floats(first[r]), low.scale * scale, acc[r].first);
      acc[r].second = fmadd(to_floats(second[r]), high.scale * scale, acc[r].second);
    }
    if (!has_minimum(kind)) continue;
    UNROLL for (int r = 0; r < rows; r++) {
      vec negated = splat(x[r * stride].negated[part]);
      acc[r].first = fmadd(low.minimum, negated, acc[r].first);
      acc[r].second = fmadd(high.minimum, negated, acc[r].second);
    }
  }
}

INLINE void add_float8_group(const int rows, sums *acc, const matrix *m, const char *block,
                             const char *codes, const float *x, i64 stride, i64 columns) {
  vec low = load_scaling(m, PLAIN, block, 0, 0).scale;
  vec high = load_scaling(m, PLAIN, block, 0, 1).scale;
  for (i64 i = 0; i < columns; i++, codes += PANEL) {
    vec first = load_e4m3(codes) * low, second = load_e4m3(codes + LANES) * high;
    UNROLL for (int r = 0; r < rows; r++) {
      acc[r].first = fmadd(splat(x[r * stride + i]), first, acc[r].first);
      acc[r].second = fmadd(splat(x[r * stride + i]), second, acc[r].second);
    }
  }
}

INLINE void multiply_scaled(const int rows, const int format, const matrix *m,
                            const product_tile *tile) {
  const view *floats = &tile->op->x;
  const input_group *x = input_row(m, tile->step, tile->row);
  const i64 groups = ceil_div(m->columns, GROUP), terms = m->terms, ahead_step = tile->ahead_step;
  const i64 header = header_bytes(m), groups_in_block = m->block / GROUP;
  const char *codes = tile->weights, *block = codes, *ahead = tile->ahead;
  const ivec table = level_table(m, format);
  sums acc[MOST_ROWS];
  clear(rows, acc);
  for (i64 at = 0, g = 0; at < groups; at++, g = g + 1 < groups_in_block ? g + 1 : 0) {
    for (i64 i = 0; i < ahead_step; i += 64) __builtin_prefetch(ahead + i, 0, 2);
    if (!g) block = codes, codes += header;
    if (format == FLOAT8)
      add_float8_group(rows, acc, m, block, codes, row_of(floats, tile->row) + at * GROUP,
                       floats->stride, min(GROUP, m->columns - at * GROUP));
    else
      for (i64 term = 0; term < terms; term++)
        add_group(rows, format, acc, m, block, g, codes, x++, groups * terms, table);
    codes += code_bytes(format);
    ahead += ahead_step;
  }
  UNROLL for (int r = 0; r < rows; r++) finish(tile, r, acc[r]);
}

// Runs the product if the matrix has this form, in a copy of the loop that has it as constants.
INLINE int multiply_if(const int rows, const int format, const int kind, const int scale_format,
                       const int block, const product_tile *tile) {
  matrix m = tile->op->weight;
  if (m.terms != 1) return 0;  // With a loop over terms, compilers unpack a group onto the stack.
  if (m.scaling != kind || m.scale_format != scale_format || m.block != block) return 0;
  multiply_scaled(rows, format, &m, tile);
  return 1;
}

INLINE void multiply_coded(const int rows, const int format, const product_tile *tile) {
  if (rows > CODED_ROWS) return;
  // These are the forms of --quantization, and GGUF's most common ones.
  if ((format == BYTES || format == NIBBLES) && multiply_if(rows, format, PLAIN, BFLOAT16, 32, tile))
    return;
  if (format == BYTES && multiply_if(rows, format, PLAIN, FLOAT16, 32, tile)) return;
  if (format == FOUR_BITS && multiply_if(rows, format, FACTOR_PAIRS, FLOAT16, 256, tile)) return;
  if (format == SIX_BITS && multiply_if(rows, format, FACTORS, FLOAT16, 256, tile)) return;
  matrix m = tile->op->weight;
  if (format == TWO_BITS) m.scaling = FACTOR_NIBBLES;  // These have no other scaling.
  if (format == THREE_BITS || format == SIX_BITS) m.scaling = FACTORS;
  multiply_scaled(rows, format, &m, tile);
}

#define EACH_FORMAT(F)                                                                  \
  F(BYTES) F(FLOAT8) F(NIBBLES) F(NIBBLES_BY_16) F(TWO_BITS) F(THREE_BITS) F(FOUR_BITS) \
  F(FIVE_BITS) F(SIX_BITS)
#define DEFINE(format) SPECIALISE(multiply_coded, product_tile, format)
#define LIST(format) BY_HEIGHT(multiply_coded, format),
EACH_FORMAT(DEFINE)
product_functions multiply_coded_for = {EACH_FORMAT(LIST)};
