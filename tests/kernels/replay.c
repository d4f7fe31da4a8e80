// Runs one step of another process, so that kernels for another processor can be checked under
// qemu without a Python of their own. Reads that process's pages from standard input and maps them
// at the same addresses; afterwards writes the ranges that were asked for to standard output.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "step.h"

#define ADDRESS_TAKEN 2  // by this process, whose own addresses are random, so try again

static void take(void *into, size_t size) {
  if (fread(into, 1, size, stdin) != size) exit(3);
}

static i64 number(void) {
  i64 value;
  take(&value, sizeof value);
  return value;
}

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  // The second argument is the level of the build, which the processor must be found to have.
  i64 level = ((i64(*)(void))dlsym(library, "processor_level"))();
  if (level != atoi(argv[2])) return fputs("the processor's level is misread", stderr), 4;
  for (i64 count = number(); count; count--) {
    void *start = (void *)number();
    i64 size = number();
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (mmap(start, size, PROT_READ | PROT_WRITE, flags, -1, 0) != start) return ADDRESS_TAKEN;
    take(start, size);
  }
  void **program = (void **)number();
  i64 length = number();
  step *s = (step *)number();
  for (i64 i = 0; i < length; i++) {
    char name[32];
    take(name, sizeof name);
    program[2 * i] = dlsym(library, name);
  }
  i64 threads = number();
  s->team = ((team * (*)(i64)) dlsym(library, "start_team"))(threads);
  s->scratch = malloc((threads + 1) * SCRATCH_FLOATS * sizeof(float));
  ((void (*)(void *, i64, step *))dlsym(library, "run_step"))(program, length, s);
  for (i64 count = number(); count; count--) {
    void *start = (void *)number();
    fwrite(start, 1, number(), stdout);
  }
}
