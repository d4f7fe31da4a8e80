// Prints this machine's limits for a number of threads: bytes read from memory per second, and
// float32 multiply-adds per second. Each is the best of several tries.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define BYTES (1024L << 20)
#define CHAINS 12
#define ROUNDS 30000000L
#define MOST_THREADS 1024

typedef float vec __attribute__((vector_size(4 * LANES)));

static vec *memory;
static long threads, streams, fetches;
static volatile float seed = 0.5f, sink;

static void *read_memory(void *index) {
  long count = BYTES / sizeof(vec) / threads / streams / 4 * 4;
  const vec *p = memory + (long)index * count * streams;
  vec a = {0}, b = {0}, c = {0}, d = {0};
  for (long i = 0; i < count; i += 4)
    for (const vec *q = p + i; q < p + count * streams; q += count) {
      for (long line = 0; line < fetches; line++)
        __builtin_prefetch((const char *)q + 2048 + 64 * line);
      a += q[0], b += q[1], c += q[2], d += q[3];
    }
  sink = (a + b + c + d)[0];
  return NULL;
}

static void *multiply_add(void *index) {
  vec x = seed - (vec){0}, sums[CHAINS];
  for (int j = 0; j < CHAINS; j++) sums[j] = x * (float)j;
  for (long i = 0; i < ROUNDS; i++) {
#pragma GCC unroll 12
    for (int j = 0; j < CHAINS; j++) sums[j] = sums[j] * x + x;
  }
  for (int j = 0; j < CHAINS; j++) x += sums[j];
  for (int j = 0; j < LANES; j++) sink = x[j];
  return NULL;
}

static double best_seconds(void *(*work)(void *)) {
  double best = 1e9;
  for (int attempt = 0; attempt < 10; attempt++) {
    pthread_t team[MOST_THREADS];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < threads; i++) pthread_create(&team[i], NULL, work, (void *)i);
    for (long i = 0; i < threads; i++) pthread_join(team[i], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) * 1e-9;
    if (seconds < best) best = seconds;
  }
  return best;
}

int main(int argc, char **argv) {
  threads = argc > 1 ? atol(argv[1]) : 1;
  if (threads < 1 || threads > MOST_THREADS) return 1;
  if (posix_memalign((void **)&memory, 2 << 20, BYTES)) return 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
  memset(memory, 0x3f, BYTES);
  double bandwidth = 0;
  for (streams = 1; streams <= 8; streams *= 2)
    for (fetches = 0; fetches <= 2; fetches += 2) {  // some processors do better on their own
      double rate = BYTES / best_seconds(read_memory);
      if (rate > bandwidth) bandwidth = rate;
    }
  double multiply_adds = (double)threads * ROUNDS * CHAINS * LANES;
  printf("%g %g\n", bandwidth, multiply_adds / best_seconds(multiply_add));
}
