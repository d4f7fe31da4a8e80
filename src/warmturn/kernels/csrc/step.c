// The library's entry points, apart from the ops themselves.
#include "step.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define COST_PER_TASK 8192  // elements; less is not worth passing between cores

typedef struct {
  void (*run)(const void *op, const step *);
  const void *op;
} instruction;

EXPORT void run_step(const instruction *program, i64 length, const step *s) {
  uint64_t mode = enter_float_mode();
  for (i64 i = 0; i < length; i++) program[i].run(program[i].op, s);
  set_float_mode(mode);
}

#ifdef SOURCE_DIGEST
EXPORT const i64 source_digest = SOURCE_DIGEST;  // of this folder, from setup.py
#endif

EXPORT team *start_team(i64 size) { return team_create((int)size); }
EXPORT void stop_team(team *t) { team_destroy(t); }
EXPORT i64 scratch_floats(i64 threads) { return (threads + 1) * SCRATCH_FLOATS; }

// 0 for the baseline alone, 1 with AVX2 and FMA, 2 with AVX-512 as well, 3 with its VNNI too,
// 4 with its bfloat16 on AMD, the only make on which that is known to be faster than float32.
EXPORT i64 x86_level(void) {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) return 1;
  if (!__builtin_cpu_supports("avx512vnni")) return 2;
  unsigned features, unused;
  int has_leaf = __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  return __builtin_cpu_is("amd") && has_leaf && features >> 5 & 1 ? 4 : 3;
#else
  return 0;
#endif
}

typedef struct {
  row_fn *fn;
  const void *op;
  const step *step;
  i64 rows, rows_per_task;
} row_job;

static void row_task(const void *context, i64 task, int member) {
  const row_job *job = context;
  i64 end = min(job->rows, (task + 1) * job->rows_per_task);
  for (i64 row = task * job->rows_per_task; row < end; row++) job->fn(job->op, job->step, row);
}

void for_rows(row_fn *fn, const void *op, const step *s, i64 rows, i64 cost_per_row) {
  row_job job = {fn, op, s, rows, ceil_div(COST_PER_TASK, cost_per_row)};
  team_run(s->team, row_task, &job, ceil_div(rows, job.rows_per_task));
}
