// A team of threads that shares out numbered tasks. The caller's thread is member 0.
#pragma once
#include <stdint.h>

typedef struct team team;
typedef void task_fn(const void *context, int64_t task, int member);

team *team_create(int size);  // NULL when the threads cannot be started
void team_destroy(team *);
int team_size(const team *);

// Runs tasks 0 to count-1, in no promised order, and returns when all are done.
void team_run(team *, task_fn *, const void *context, int64_t count);

// Makes this thread round to nearest and flush denormals, as all members do. Returns the mode
// that it had, for `set_float_mode`.
uint64_t enter_float_mode(void);
void set_float_mode(uint64_t);
