// Prints this machine's limits for a number of threads, each the best of several tries: bytes read
// from memory per second, and multiply-adds per second of float32, of codes of up to 6 bits, and of
// codes of 8 bits. The last two differ only on x86 without VNNI, where sums start out in 16 bits.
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
#define ROUNDS 10000000L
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

// Each of these adds the products of 4 * LANES pairs of bytes to `sum`, and does nothing else.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) && LANES == 8
#if LANES == 8
#define DOT "%{vex%} vpdpbusd %2, %2, %0"
#else
#define DOT "vpdpbusd %2, %2, %0"
#endif
#define SMALL_DOT DOT
#elif defined(__x86_64__)
#define SMALL_DOT "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
#define DOT "vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
#elif defined(__ARM_FEATURE_DOTPROD)
#define DOT "sdot %0.4s, %2.16b, %2.16b"
#define SMALL_DOT DOT
#else
#define DOT "smull %1.8h, %2.8b, %2.8b\n smlal2 %1.8h, %2.16b, %2.16b\n sadalp %0.4s, %1.8h"
#define SMALL_DOT DOT
#endif
#ifdef __x86_64__
#define REGISTER "x"
#else
#define REGISTER "w"
#endif

#define STEP(instructions, sum) \
  __asm__ volatile(instructions : "+" REGISTER(sum), "=&" REGISTER(spare) : REGISTER(x))
#define REPEAT(name, first, second)                                     \
  static void *name(void *index) {                                      \
    vec x = seed - (vec){0}, sums[CHAINS] = {{0}}, spare;               \
    for (long i = 0; i < ROUNDS; i++)                                   \
      _Pragma("GCC unroll 12") for (int j = 0; j < CHAINS; j += 2) {    \
        STEP(first, sums[j]);                                           \
        STEP(second, sums[j + 1]);                                      \
      }                                                                 \
    return NULL;                                                        \
  }
REPEAT(multiply_small_codes, SMALL_DOT, SMALL_DOT)
REPEAT(multiply_bytes, SMALL_DOT, DOT)  // Sums of 16 bits must be widened after every second step.

static double best_seconds(void *(*work)(void *)) {
  double best = 1e9;
  for (int attempt = 0; attempt < 4; attempt++) {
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
  printf("%g %g %g %g\n", bandwidth, multiply_adds / best_seconds(multiply_add),
         4 * multiply_adds / best_seconds(multiply_small_codes),
         4 * multiply_adds / best_seconds(multiply_bytes));
}
