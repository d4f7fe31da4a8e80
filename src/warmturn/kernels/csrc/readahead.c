// Reads mapped weights ahead of the products that need them, on a thread of its own. It only
// advises the system, so a request that is dropped or late costs time and changes no result.
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "step.h"

#define QUEUE_LENGTH 4096
#define ADVICE_BYTES (128 << 10)  // Linux cuts longer advice short, at the disk's own limit.
#define LONG_BYTES (4 << 20)

typedef struct {
  char *start, *end;
} range;

struct reader {
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t has_work;
  i64 taken, added, stopping;
  range queue[QUEUE_LENGTH];
};

// A long range is faulted in, by huge pages where the file system has them, which costs a fraction
// of the processor's time. That would read far beyond a short range.
static void read_range(range r) {
  char *at = r.start - (uintptr_t)r.start % sysconf(_SC_PAGESIZE);
#ifdef MADV_POPULATE_READ
  if (r.end - at >= LONG_BYTES && !madvise(at, r.end - at, MADV_POPULATE_READ)) return;
#endif
  for (; at < r.end; at += ADVICE_BYTES) madvise(at, min(ADVICE_BYTES, r.end - at), MADV_WILLNEED);
}

static void *read_ranges(void *context) {
  reader *r = context;
  for (;;) {
    pthread_mutex_lock(&r->lock);
    while (r->taken == r->added && !r->stopping) pthread_cond_wait(&r->has_work, &r->lock);
    i64 stopping = r->stopping;
    range next = r->queue[r->taken++ % QUEUE_LENGTH];
    pthread_mutex_unlock(&r->lock);
    if (stopping) return NULL;
    read_range(next);
  }
}

static void ask(reader *r, char *start, i64 size) {
  pthread_mutex_lock(&r->lock);
  if (r->added - r->taken < QUEUE_LENGTH)
    r->queue[r->added++ % QUEUE_LENGTH] = (range){start, start + size};
  pthread_mutex_unlock(&r->lock);
  pthread_cond_signal(&r->has_work);
}

// Returns NULL if the thread cannot be started.
EXPORT reader *start_reader(void) {
  reader *r = calloc(1, sizeof *r);
  if (!r) return NULL;
  pthread_mutex_init(&r->lock, NULL);
  pthread_cond_init(&r->has_work, NULL);
  if (!pthread_create(&r->thread, NULL, read_ranges, r)) return r;
  free(r);
  return NULL;
}

EXPORT void stop_reader(reader *r) {
  pthread_mutex_lock(&r->lock);
  r->stopping = 1;
  pthread_mutex_unlock(&r->lock);
  pthread_cond_signal(&r->has_work);
  pthread_join(r->thread, NULL);
  free(r);
}

i64 packed_bytes(const matrix *);  // of one expert

typedef struct {
  matrix weight;
  i64 experts;
  view x;
  i64 least_rows;
  view routes;
} readahead_op;

OP(readahead) {
  i64 rows = rows_of(&op->x, s), size = packed_bytes(&op->weight);
  if (!s->reader || rows < op->least_rows) return;
  if (!op->routes.data) return ask(s->reader, op->weight.data, op->experts * size);
  for (i64 row = 0, last = -1; row < rows; row++) {  // The rows are ordered by expert.
    i64 expert = *row_of(&op->routes, row);
    if (expert != last) ask(s->reader, op->weight.data + expert * size, size);
    last = expert;
  }
}
