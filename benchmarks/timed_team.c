// Stands in for team.c in `cores.py`. While it claims a number of members, it runs every task on
// the caller's thread and logs its time. Otherwise it is a real team of two.
#define team_create real_team_create
#define team_size real_team_size
#define team_run real_team_run
#include "team.c"
#undef team_create
#undef team_size
#undef team_run

#include "step.h"

#define MOST_ENTRIES (1 << 20)

// A task of an op's job. Job 0 is what the op does outside its jobs.
typedef struct {
  i64 op, job, ns;
} entry;

EXPORT i64 claimed_members, entry_count;
EXPORT entry entries[MOST_ENTRIES];
static i64 op, jobs, logged_until_ns, clock_ns = INT64_MAX;

static i64 thread_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
  return t.tv_sec * 1000000000LL + t.tv_nsec;
}

// Logs the time since the last entry, less the least that it takes to read the clock.
static void log_entry(i64 job) {
  i64 now = thread_ns();
  if (entry_count == MOST_ENTRIES) abort();
  entries[entry_count++] = (entry){op, job, max(1, now - logged_until_ns - clock_ns)};
  logged_until_ns = now;
}

team *team_create(int size) { return real_team_create(2); }
int team_size(const team *t) { return claimed_members ? claimed_members : real_team_size(t); }

void team_run(team *t, task_fn *task, const void *context, i64 count) {
  if (!claimed_members) {
    real_team_run(t, task, context, count);
    return;
  }
  log_entry(0);
  jobs++;
  for (i64 i = 0; i < count; i++) {
    task(context, i, 0);
    log_entry(jobs);
  }
}

typedef struct {
  void (*run)(const void *op, const step *);
  const void *op;
} instruction;

// Stands in for `run_step`.
EXPORT void run_timed_step(const instruction *program, i64 length, const step *s) {
  uint64_t mode = enter_float_mode();
  entry_count = jobs = 0;
  for (int i = 0; claimed_members && i < 100; i++) {
    i64 before = thread_ns();
    logged_until_ns = thread_ns();
    clock_ns = min(clock_ns, logged_until_ns - before);
  }
  for (op = 0; op < length; op++) {
    program[op].run(program[op].op, s);
    if (claimed_members) log_entry(0);
  }
  set_float_mode(mode);
}
