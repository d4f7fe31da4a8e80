// Tells `library.py` how many of the builds beyond the baseline this processor can run.
#include "step.h"

#if defined(__x86_64__)
#include <cpuid.h>

// 1 with AVX2 and FMA, 2 with AVX-512 as well, 3 with its VNNI too, and 4 with its bfloat16 on AMD,
// the only make on which that is known to be faster than float32.
EXPORT i64 processor_level(void) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) return 1;
  if (!__builtin_cpu_supports("avx512vnni")) return 2;
  unsigned features, unused;
  int has_leaf = __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  return __builtin_cpu_is("amd") && has_leaf && features >> 5 & 1 ? 4 : 3;
}
#elif defined(__linux__)
#include <sys/auxv.h>

// 1 with arm64's dot products of bytes.
EXPORT i64 processor_level(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#else
// Every Apple processor has those, so its baseline uses them.
EXPORT i64 processor_level(void) { return 0; }
#endif
