// The library's entry points, apart from the ops themselves.
#include "step.h"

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
