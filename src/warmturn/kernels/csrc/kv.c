// Stores keys and values in the pool, as `attention.h` lays them out.
#include "attention.h"

// Stores one head's key or value for the token in that slot of a page.
INLINE void put(const attention_layer *layer, char *to, i64 half, i64 slot, const float *x) {
  i64 n = layer->op->head_dim, format = layer->step->kv_format;
  float scale = 1.0f;
  if (is_quantised_kv(format)) {
    uint16_t stored = scale_for(x, n, format), *scales = (uint16_t *)(to + PAGE_TOKENS * n);
    for (i64 i = 0; i < layer->scale_copies; i++) scales[i * PAGE_TOKENS + slot] = stored;
    scale = from_bfloat16(stored);
  }
  i64 at = half == KEYS ? slot : slot * n, stride = half == KEYS ? PAGE_TOKENS : 1;
  put_values(format, to + at * size_of(format), stride, x, n, scale);
}

// A page's tokens share the cache lines of its keys, so one task takes a band of rows for a head.
typedef struct {
  const attention_layer *layer;
  i64 band_rows, bands;
} store_job;

static void store_band(const void *context, i64 task, int member) {
  const store_job *job = context;
  const attention_layer *layer = job->layer;
  const attention_op *op = layer->op;
  const step *s = layer->step;
  i64 head = task / job->bands, first = task % job->bands * job->band_rows;
  piece keys = piece_of(layer, head, KEYS), values = piece_of(layer, head, VALUES);
  for (i64 row = first; row < min(s->rows, first + job->band_rows); row++) {
    const chunk *c = chunk_of(s, row);
    if (op->window ? !c->writes_window : c->replays) continue;
    i64 position = c->position + row - c->first_row, column = head * op->head_dim;
    i64 page = position / PAGE_TOKENS, slot = position % PAGE_TOKENS;
    page_table table = table_of(op, c);
    put(layer, in_page(keys, table, page), KEYS, slot, row_of(&op->k, row) + column);
    if (!op->latent)
      put(layer, in_page(values, table, page), VALUES, slot, row_of(&op->v, row) + column);
  }
}

void store_kv(const attention_layer *layer) {
  const step *s = layer->step;
  store_job job = {layer, min(PAGE_TOKENS, ceil_div(s->rows, s->chunk_count))};
  job.bands = ceil_div(s->rows, job.band_rows);
  team_run(s->team, store_band, &job, layer->op->kv_heads * job.bands);
}
