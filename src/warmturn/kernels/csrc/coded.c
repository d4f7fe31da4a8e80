// Puts quantised weights into the layout of `coded.h`, and reads a row back as floats.
#include "product.h"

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
  for (int k = 0; k < QUADS; k++) {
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
    scaling by = load_scaling(m, block, column % m->block * parts_of(format) / GROUP, half);
    uint32_t quad =
        format == FLOAT8 ? 0 : load_codes(format, codes, column % GROUP / 4, half, table)[lane];
    for (i64 i = column; i < min(column + 4, m->columns); i++, quad >>= 8) {
      float level = format == FLOAT8 ? load_e4m3(codes + i % GROUP * PANEL + half * LANES)[lane]
                                     : (int8_t)(quad - excess_of(m));
      out[i] = by.scale[lane] * level - by.minimum[lane];
    }
  }
}
