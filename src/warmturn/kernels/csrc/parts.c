// Writes and reads the parts of pages in which sparse attention keeps its entries.
#include "sparse.h"

entries entries_seen(const step *s, const part *p, const view *latest, i64 row) {
  const chunk *c = chunk_of(s, row);
  entries seen = {s, p, c->full, c->full_blocks, c->position + row - c->first_row};
  seen.end = (seen.position + 1) / p->rate;
  if (p->window) {
    seen.blocks = c->window;
    seen.page_blocks = c->window_blocks;
    seen.first = max(0, seen.end - p->window);
  }
  seen.first = max(seen.first, min(p->first, seen.end - 1));
  if (latest && latest->data) seen.latest = row_of(latest, row);
  return seen;
}

// Some bytes of a page that are next to each other in memory.
typedef struct {
  char *data;
  i64 bytes;  // up to the end of their block
} run;

// The run that begins `offset` bytes into the part, in the page of that position.
INLINE run run_at(const entries *e, i64 position, i64 offset) {
  i64 size = e->step->block_bytes, at = e->part->offset + offset;
  i64 block = e->blocks[position / PAGE_TOKENS * e->page_blocks + at / size];
  return (run){e->step->pool + block * size + at % size, size - at % size};
}

INLINE uint16_t *scale_at(const entries *e, i64 position) {
  i64 offset = PAGE_TOKENS * e->part->width + position % PAGE_TOKENS * sizeof(uint16_t);
  return (uint16_t *)run_at(e, position, offset).data;
}

// It may read and write a vector past the `n` values. Both the pool and `out` have room for that.
INLINE void widen(const int format, float *out, const char *stored, i64 n, float scale) {
  if (format == FLOAT32) memcpy(out, stored, n * sizeof(float));
  for (i64 i = 0; format == BFLOAT16 && i < n; i++)
    out[i] = from_bfloat16(((const uint16_t *)stored)[i]);
  for (i64 i = 0; is_quantised_kv(format) && i < n; i += LANES)
    store(out + i, load_kv_codes(format, stored + i) * scale);
}

// Widens the slices of `tokens` tokens from `position` on. Unscaled ones are read in one go.
INLINE void read_slices(const int format, const entries *e, i64 position, i64 tokens, float *out) {
  const i64 size = size_of(format), width = e->part->width;
  for (i64 end = position + tokens, together; position < end; position += together) {
    i64 slot = position % PAGE_TOKENS;
    float scale = 1.0f;
    together = is_quantised_kv(format) ? 1 : min(end - position, PAGE_TOKENS - slot);
    if (is_quantised_kv(format))
      scale = from_bfloat16(*scale_at(e, position)) * (format == KV_FP8 ? FP8_FACTOR : 1.0f);
    for (i64 at = slot * width, stop = at + together * width, n; at < stop; at += n, out += n) {
      run from = run_at(e, position, at * size);
      n = min(stop - at, from.bytes / size);
      widen(format, out, from.data, n, scale);
    }
  }
}

void read_entry(const entries *e, i64 number, float *out) {
  i64 rate = e->part->rate, position = (number + 1) * rate - 1, format = e->step->kv_format;
  if (e->latest && number == e->end - 1) memcpy(out, e->latest, e->part->entry_width * sizeof *out);
  else if (format == BFLOAT16) read_slices(BFLOAT16, e, position, rate, out);
  else if (format == FLOAT32) read_slices(FLOAT32, e, position, rate, out);
  else if (format == KV_INT8) read_slices(KV_INT8, e, position, rate, out);
  else read_slices(KV_FP8, e, position, rate, out);
}

typedef struct {
  view x;
  part part;
} store_op;

static void store_row(const void *context, const step *s, i64 row) {
  const store_op *op = context;
  const part *p = &op->part;
  if (chunk_of(s, row)->replays && !p->window) return;
  entries e = entries_seen(s, p, NULL, row);
  i64 format = s->kv_format, size = size_of(format), first = (e.position + 1) % p->rate * p->width;
  float slice[MOST_HEAD_DIM], scale = 1.0f;
  for (i64 i = 0; i < p->width; i++)
    slice[i] = first + i < p->entry_width ? row_of(&op->x, row)[first + i] : 0.0f;
  if (is_quantised_kv(format))
    scale = from_bfloat16(*scale_at(&e, e.position) = scale_for(slice, p->width, format));
  for (i64 at = 0, n; at < p->width; at += n) {
    run to = run_at(&e, e.position, (e.position % PAGE_TOKENS * p->width + at) * size);
    n = min(p->width - at, to.bytes / size);
    put_values(format, to.data, 1, slice + at, n, scale);
  }
}

OP(store) { for_rows(store_row, op, s, s->rows, 2 * op->part.width); }
