// The product of a band of activations and a few panels of quantised weights, for every form.
//
// A group of weights is unpacked once, and then all the band's rows go past it. With integer codes
// a group's sum is exact, and an output adds its groups in order, so it does not depend on the
// band. Float codes are widened, and multiplied as any float weight is.
//
// The loops, from the outside in: `add_groups` goes along the columns and over the panels,
// `add_group` over the inputs (see `activations.h`), and `add_rows` over a group's quads.
#include "activations.h"

#define ROWS_AT_ONCE 4  // whose sums are kept in registers, with most forms

// A group's columns of a panel.
typedef struct {
  const char *codes;
  ivec table;
  scaling parts[2][2];  // for each part, and the first or second LANES rows
} weight_group;

INLINE ivec broadcast(int32_t x) { return x + (ivec){0}; }

// Hides where `p` points, so that compilers load from it afresh in each turn of a loop. They would
// otherwise try to keep its contents in the few registers that AVX2 has, and spill the sums.
INLINE void *afresh(const void *p) {
  if (HAS_NARROW_SUMS) __asm__ volatile("" : "+r"(p));
  return (void *)p;
}

// Whether to load the inputs' `starts`. Only a form whose excess is the constant 0 skips them.
INLINE int has_start(const matrix *m) {
  const int excess = excess_of(m);
  return has_magnitudes(m->format) || !__builtin_constant_p(excess) || excess;
}

// Adds the products of the group's `k`th quad to one input's sums. Both begin as its start.
INLINE void add_quad(const matrix *m, ivec *wide, ivec *narrow, ivec codes, const input_group *x,
                     const int k) {
  const ivec quad = broadcast(x->quads[k]);
#if HAS_NARROW_SUMS
  const int run = quads_per_sum(m->format), is_whole = is_one_narrow_sum(m->format);
  ivec dots = has_magnitudes(m->format)
                  ? narrow_dots(quad, flip_bits(broadcast(x->quads[QUADS + k]), codes))
                  : narrow_dots(codes, quad);
  *narrow = k % run || (is_whole && has_start(m)) ? add_narrow(*narrow, dots) : dots;
  if ((k + 1) % run == 0) *wide = is_whole ? widen(*narrow) : add_wide(*wide, widen(*narrow));
#else
  *wide = add_dots(*wide, codes, quad);
#endif
}

// Adds one group to the sums of `rows` inputs. `layout` is the format of `w->codes`: the matrix's
// own, or BYTES once they have been unpacked.
INLINE void add_rows(const int rows, const int layout, const matrix *m, vec (*acc)[2],
                     const weight_group *w, const input_group *x) {
  const int format = m->format, parts = parts_of(format), quads = QUADS / parts;
  const int held = has_magnitudes(format) ? 2 : 1;  // quads that an input takes at a time
  UNROLL for (int part = 0; part < parts; part++) {
    ivec wide[MOST_ROWS][2], narrow[MOST_ROWS][2], codes[2][2];
    UNROLL for (int r = 0; r < rows; r++)
      wide[r][0] = wide[r][1] = narrow[r][0] = narrow[r][1] =
          broadcast(has_start(m) ? input_after(x, format, r)->starts[part] : 0);
    UNROLL for (int k = part * quads; k < (part + 1) * quads; k += held) {
      UNROLL for (int i = 0; i < 2 * held; i++)
        codes[i / 2][i % 2] = load_codes(layout, w->codes, k + i / 2, i % 2, w->table);
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int i = 0; i < 2 * held; i++)
          add_quad(m, &wide[r][i % 2], &narrow[r][i % 2], codes[i / 2][i % 2],
                   input_after(x, format, r), k + i / 2);
    }
    if (part) acc = afresh(acc);
    const scaling by[2] = {w->parts[part][0], w->parts[part][1]};
    UNROLL for (int r = 0; r < rows; r++) {
      const input_group *input = input_after(x, format, r);
      const vec scale = splat(input->scale), negated = splat(input->negated[part]);
      UNROLL for (int half = 0; half < 2; half++) {
        vec sum = fmadd(to_floats(wide[r][half]), by[half].scale * scale, acc[r][half]);
        acc[r][half] = has_minimum(m->scaling) ? fmadd(by[half].minimum, negated, sum) : sum;
      }
    }
  }
}

// An input that has both narrow and wide sums takes more registers. With VNNI, unpacked codes stay
// in half of the registers, but codes that were bytes already are loaded as they are needed.
INLINE int inputs_at_once(int format) {
  if (BIAS && format == BYTES) return MOST_ROWS;
  return ROWS_AT_ONCE - (HAS_NARROW_SUMS && !is_one_narrow_sum(format));
}

// Adds the block's `g`th group to the sums of all the inputs. `few` is their number if it is a
// constant, and then the codes are unpacked in registers. If it is 0, they are unpacked to memory.
INLINE void add_group(const int few, const matrix *m, vec (*acc)[2], const char *block, i64 g,
                      const char *codes, const input_group *x, i64 inputs) {
  const int format = m->format, parts = parts_of(format);
  weight_group w;
  w.codes = codes;
  w.table = level_table(m, format);
  UNROLL for (int i = 0; i < 2 * parts; i++)
    w.parts[i / 2][i % 2] = load_scaling(m, block, g * parts + i / 2, i % 2);
  if (few) {
    add_rows(few, format, m, acc, &w, afresh(x));
    return;
  }
  ivec bytes[2 * QUADS];
  if (format != BYTES) {
    UNROLL for (int i = 0; i < 2 * QUADS; i++)
      bytes[i] = load_codes(format, codes, i / 2, i % 2, w.table);
    w.codes = (const char *)bytes;
  }
  const int rows = inputs_at_once(format);
  i64 r = 0;
  for (; r + rows <= inputs; r += rows)
    add_rows(rows, BYTES, m, acc + r, afresh(&w), input_after(x, format, r));
  if (rows > 4 && r + 4 <= inputs) {
    add_rows(4, BYTES, m, acc + r, afresh(&w), input_after(x, format, r));
    r += 4;
  }
  if (r + 2 <= inputs) {
    add_rows(2, BYTES, m, acc + r, afresh(&w), input_after(x, format, r));
    r += 2;
  }
  if (r < inputs) add_rows(1, BYTES, m, acc + r, afresh(&w), input_after(x, format, r));
}

INLINE void add_float_rows(const int rows, vec (*acc)[2], vec (*weights)[2], const float *x,
                           i64 stride, i64 columns) {
  vec totals[ROWS_AT_ONCE][2];
  UNROLL for (int r = 0; r < rows; r++) totals[r][0] = acc[r][0], totals[r][1] = acc[r][1];
  for (i64 i = 0; i < columns; i++)
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int half = 0; half < 2; half++)
        totals[r][half] = fmadd(splat(x[r * stride + i]), weights[i][half], totals[r][half]);
  UNROLL for (int r = 0; r < rows; r++) acc[r][0] = totals[r][0], acc[r][1] = totals[r][1];
}

INLINE void add_float8_group(const matrix *m, vec (*acc)[2], const char *block, const char *codes,
                             const float *x, i64 stride, i64 columns, i64 rows) {
  vec weights[GROUP][2];
  UNROLL for (int half = 0; half < 2; half++) {
    vec scale = load_scaling(m, block, 0, half).scale;
    for (i64 i = 0; i < GROUP; i++)
      weights[i][half] = load_e4m3(codes + i * PANEL + half * LANES) * scale;
  }
  i64 r = 0;
  for (; r + ROWS_AT_ONCE <= rows; r += ROWS_AT_ONCE)
    add_float_rows(ROWS_AT_ONCE, acc + r, weights, x + r * stride, stride, columns);
  for (; r < rows; r++) add_float_rows(1, acc + r, weights, x + r * stride, stride, columns);
}

// Computes the tile's sums, as [panel][input]. Each term of each row is one of the inputs.
INLINE void add_groups(const int few, const matrix *m, vec (*acc)[2], const product_tile *tile,
                       const band *b, const i64 inputs) {
  const view *floats = &tile->op->x;
  const input_group *x = inputs_of(m, tile->step, b);
  const i64 size = panel_bytes(m), header = header_bytes(m), groups_in_block = m->block / GROUP;
  const i64 group_bytes = block_bytes(m) / groups_in_block;
  // With AVX2, bytes for one input go by so fast that the processor's prefetcher does better alone.
  const i64 fetched_bytes = LANES < 16 && few == 1 && m->format == BYTES ? 0 : group_bytes;
  const i64 panels = tile->panels;
  i64 block = 0, codes = 0;  // These are offsets within a panel.
  memset(acc, 0, panels * inputs * sizeof *acc);
  for (i64 column = 0, g = 0; column < m->columns; column += GROUP) {
    if (g == 0) block = codes, codes += header;
    const i64 fetched = fetched_at(tile, size, column / GROUP * group_bytes);
    for (i64 p = 0; p < panels; p++) {
      const char *panel = tile->weights + p * size;
      for (i64 i = 0; i < fetched_bytes; i += 64)
        __builtin_prefetch(panel + fetched + i, 0, LOCALITY);
      if (m->format == FLOAT8)
        add_float8_group(m, acc + p * inputs, panel + block, panel + codes,
                         row_of(floats, b->row) + column, floats->stride,
                         min(GROUP, m->columns - column), inputs);
      else
        add_group(few, m, acc + p * inputs, panel + block, g, panel + codes, x, inputs);
    }
    x = input_after(x, m->format, inputs);
    codes += code_bytes(m->format);
    if (++g == groups_in_block) g = 0;
  }
}

INLINE void add_band(const matrix *m, vec (*acc)[2], const product_tile *tile, const band *b) {
  const i64 inputs = b->rows * m->terms;
  // For so few inputs, it is faster to unpack the codes in registers as they are needed.
  if (inputs == 1)
    add_groups(1, m, acc, tile, b, 1);
  else if (inputs == 2)
    add_groups(2, m, acc, tile, b, 2);
  else if (inputs == 3)
    add_groups(3, m, acc, tile, b, 3);
  else
    add_groups(0, m, acc, tile, b, inputs);
}

// Each form gets a copy of the product, with these fields of the matrix as constants: the format,
// the scaling, the scales' format, the block and the zero. The first form that fits is used. The
// forms without ANY are those of --quantization and GGUF's most common.
#define ANY -1
#define EACH_FORM(F)                           \
  F(BYTES, PLAIN, BFLOAT16, 32, 0)             \
  F(BYTES, PLAIN, FLOAT16, 32, 0)              \
  F(NIBBLES, PLAIN, BFLOAT16, 32, 0)           \
  F(FOUR_BITS, FACTOR_PAIRS, FLOAT16, 256, 0)  \
  F(SIX_BITS, FACTORS, FLOAT16, 256, 32)       \
  F(THREE_BITS, FACTORS, FLOAT16, 256, 4)      \
  F(TWO_BITS, FACTOR_NIBBLES, FLOAT16, 256, 0) \
  F(BYTES, ANY, ANY, ANY, ANY)                 \
  F(FLOAT8, PLAIN, ANY, ANY, ANY)              \
  F(NIBBLES, ANY, ANY, ANY, ANY)               \
  F(NIBBLES_BY_16, ANY, ANY, ANY, ANY)         \
  F(FOUR_BITS, ANY, ANY, ANY, ANY)             \
  F(FIVE_BITS, ANY, ANY, ANY, ANY)

INLINE int fits(i64 field, const i64 value) { return value == ANY || field == value; }
INLINE i64 constant(i64 field, const i64 value) { return value == ANY ? field : value; }

#define DEFINE(FORMAT, SCALING, SCALES, BLOCK, ZERO)                          \
  static __attribute__((noinline)) void add_##FORMAT##_##SCALING##_##SCALES(  \
      vec(*acc)[2], const product_tile *tile, const band *b) {                \
    matrix m = tile->op->weight;                                              \
    m.format = FORMAT;                                                        \
    m.scaling = constant(m.scaling, SCALING);                                 \
    m.scale_format = constant(m.scale_format, SCALES);                        \
    m.block = constant(m.block, BLOCK);                                       \
    m.zero = constant(m.zero, ZERO);                                          \
    add_band(&m, acc, tile, b);                                               \
  }
EACH_FORM(DEFINE)

#define CALL_IF_FITS(FORMAT, SCALING, SCALES, BLOCK, ZERO)                                 \
  if (m->format == FORMAT && fits(m->scaling, SCALING) && fits(m->scale_format, SCALES) && \
      fits(m->block, BLOCK) && fits(m->zero, ZERO))                                        \
    add_##FORMAT##_##SCALING##_##SCALES(acc, &tile, b);                                    \
  else

void multiply_coded(product_tile tile, const band *b) {
  const matrix *m = &tile.op->weight;
  vec acc[PANELS_AT_ONCE * BAND_INPUTS][2];
  EACH_FORM(CALL_IF_FITS) __builtin_trap();  // `packing.py` makes no other form.
  for (i64 p = 0, i = 0; p < tile.panels; p++, tile.column += PANEL)
    for (i64 r = 0; r < b->rows; r++) {
      sums sum = {{0}};
      for (i64 term = 0; term < m->terms; term++, i++) {
        sum.first += acc[i][0];
        sum.second += acc[i][1];
      }
      finish(&tile, r, sum);
    }
}
