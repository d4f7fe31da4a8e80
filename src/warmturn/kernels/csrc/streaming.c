// Copies for `streaming.py`. With AVX2 they use non-temporal stores, since an ordinary store first
// reads the line that it overwrites. Other builds use memcpy.
#include "step.h"

#define LINE_BYTES 64
#define STREAMS 4  // A core reads memory faster in several places at once.

typedef struct {
  char *start;
  i64 bytes;
} target;

INLINE void stream_line(char *to, const char *from) {
#if defined(__AVX2__)
  UNROLL for (int i = 0; i < LINE_BYTES; i += 32)
    _mm256_stream_si256((void *)(to + i), _mm256_loadu_si256((const void *)(from + i)));
#else
  memcpy(to, from, LINE_BYTES);
#endif
}

static void stream(char *to, const char *from, i64 bytes) {
  i64 head = min(bytes, -(uintptr_t)to % LINE_BYTES);
  i64 share = (bytes - head) / (STREAMS * LINE_BYTES) * LINE_BYTES, tail = head + STREAMS * share;
  memcpy(to, from, head);
  for (i64 at = head; at < head + share; at += LINE_BYTES)
    UNROLL for (int i = 0; i < STREAMS; i++)
      stream_line(to + at + i * share, from + at + i * share);
  memcpy(to + tail, from + tail, bytes - tail);
}

// Fills the pieces with consecutive bytes.
EXPORT void stream_into(const target *pieces, i64 count, const char *from) {
  for (i64 i = 0; i < count; from += pieces[i++].bytes)
    stream(pieces[i].start, from, pieces[i].bytes);
#if defined(__AVX2__)
  _mm_sfence();
#endif
}
