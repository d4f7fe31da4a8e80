// Each member starts on a contiguous share of the tasks, so that it streams through memory, and
// then takes from the others. A member that the system has paused therefore holds nobody up.
#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "vec.h"

#define SPINS_PER_YIELD 256
#define AWAKE_NS 2000000  // long enough to bridge the gap between two steps

typedef struct {
  _Alignas(128) _Atomic i64 next;
  i64 end;
  team *team;
  pthread_t thread;
} member;

struct team {
  _Alignas(128) _Atomic uint64_t epoch;  // odd while a job is open
  task_fn *task;
  const void *context;
  int size;
  _Atomic int stopping, sleepers;
  _Alignas(128) _Atomic int working;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  member members[];
};

#if defined(__x86_64__)
void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
uint64_t enter_float_mode(void) {
  uint64_t before = _mm_getcsr();
  set_float_mode(0x9fc0);
  return before;
}
INLINE void pause_briefly(void) { _mm_pause(); }
#elif defined(__aarch64__)
void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
uint64_t enter_float_mode(void) {
  uint64_t before;
  __asm__ volatile("mrs %0, fpcr" : "=r"(before));
  set_float_mode(1 << 24);
  return before;
}
INLINE void pause_briefly(void) { __asm__ volatile("isb"); }
#else
#error "the native kernels need x86-64 or arm64"
#endif

static i64 now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void work(team *t, int me) {
  for (int i = 0; i < t->size; i++) {
    member *owner = &t->members[(me + i) % t->size];
    while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
      i64 task = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed);
      if (task < owner->end) t->task(t->context, task, me);
    }
  }
}

// Waits for the epoch to move on from `seen`: spinning at first, then asleep.
static uint64_t await_epoch(team *t, uint64_t seen) {
  for (i64 deadline = 0;;) {
    for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
      uint64_t epoch = t->epoch;
      if (epoch != seen) return epoch;
      pause_briefly();
    }
    sched_yield();
    if (!deadline) deadline = now_ns() + AWAKE_NS;
    if (now_ns() < deadline) continue;
    pthread_mutex_lock(&t->lock);
    t->sleepers++;
    while (t->epoch == seen) pthread_cond_wait(&t->wake, &t->lock);
    t->sleepers--;
    pthread_mutex_unlock(&t->lock);
  }
}

static void *serve(void *argument) {
  member *me = argument;
  team *t = me->team;
  enter_float_mode();
  for (uint64_t epoch = 0; !t->stopping;) {
    epoch = await_epoch(t, epoch);
    if (epoch % 2 == 0) continue;
    t->working++;
    if (t->epoch == epoch) work(t, (int)(me - t->members));  // else the job closed meanwhile
    t->working--;
  }
  return NULL;
}

static void advance(team *t, int by) {
  t->epoch += by;
  if (!t->sleepers) return;
  pthread_mutex_lock(&t->lock);
  pthread_cond_broadcast(&t->wake);
  pthread_mutex_unlock(&t->lock);
}

void team_run(team *t, task_fn *task, const void *context, i64 count) {
  if (count <= 1 || t->size == 1) {
    for (i64 i = 0; i < count; i++) task(context, i, 0);
    return;
  }
  t->task = task;
  t->context = context;
  for (int i = 0; i < t->size; i++) {
    atomic_store_explicit(&t->members[i].next, count * i / t->size, memory_order_relaxed);
    t->members[i].end = count * (i + 1) / t->size;
  }
  advance(t, 1);
  work(t, 0);
  t->epoch++;
  for (int spin = 1; t->working; spin++) {
    pause_briefly();
    if (spin % SPINS_PER_YIELD == 0) sched_yield();
  }
}

team *team_create(int size) {
  size_t bytes = sizeof(team) + size * sizeof(member);
  team *t;
  if (posix_memalign((void **)&t, 128, bytes)) return NULL;
  memset(t, 0, bytes);
  pthread_mutex_init(&t->lock, NULL);
  pthread_cond_init(&t->wake, NULL);
  for (t->size = 1; t->size < size; t->size++) {
    member *m = &t->members[t->size];
    m->team = t;
    if (pthread_create(&m->thread, NULL, serve, m)) {
      team_destroy(t);
      return NULL;
    }
  }
  return t;
}

void team_destroy(team *t) {
  t->stopping = 1;
  advance(t, 2);
  for (int i = 1; i < t->size; i++) pthread_join(t->members[i].thread, NULL);
  pthread_mutex_destroy(&t->lock);
  pthread_cond_destroy(&t->wake);
  free(t);
}

int team_size(const team *t) { return t->size; }
