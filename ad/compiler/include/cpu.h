/* The qualifiers of the CPU target. */

/* With AVX-512 masks on shorter vectors, GCC 12 cannot select between 64-bit numbers by a byte or float32 condition,
   and leaves the whole loop scalar. So use either full-width vectors or AVX2. */
#if defined(__AVX512VL__) && !defined(__clang__)
#pragma GCC target("no-avx512vl", "prefer-vector-width=512")
#endif

#include <math.h>

#define FG_INLINE static inline __attribute__((always_inline))
#define FG_FUNCTION static inline
#define FG_APART static __attribute__((noinline, const, unused))
#define FG_SIMD _Pragma("omp simd")
#define FG_PRAGMA(text) _Pragma(#text)
#define FG_SIMD_SUMS(...) FG_PRAGMA(omp simd reduction(+ : __VA_ARGS__))
#define FG_UNROLL _Pragma("GCC unroll 32")
#define FG_ALIGNED _Alignas(64)
#define restrict __restrict__
typedef _Bool flag;

/* An optimisation barrier: hides the value of n from the compiler. */
FG_INLINE long long fg_opaque(long long n) { __asm__("" : "+r"(n)); return n; }

#define FG_LOCAL static
#ifdef __clang__
#define FG_KERNEL FG_LOCAL __attribute__((noinline))
#define FG_VECTORISED FG_KERNEL
#define FG_PRODUCT FG_KERNEL
#define FG_PART FG_KERNEL
#define FG_PART_WITH_LOOPS FG_KERNEL
#define FG_CONTRACT _Pragma("clang fp contract(fast)")
#else
/* Before GCC 12 an optimize attribute resets the command-line flags, so they are repeated here. Predictive commoning
   may write back elements that belong to another thread. toolchain.py explains the flag for null pointers. */
#define FG_WITH(...) FG_LOCAL __attribute__((noinline, optimize( \
  "no-math-errno", "no-trapping-math", "wrapv", "no-strict-aliasing", "no-predictive-commoning", \
  "no-delete-null-pointer-checks", __VA_ARGS__)))
#define FG_KERNEL FG_WITH("fp-contract=off")
/* By default GCC turns the selects in a loop into branches, and then cannot vectorise it. */
#define FG_VECTORISED FG_WITH("fp-contract=off", "no-tree-sink", "no-thread-jumps", "no-tree-pre")
#define FG_PRODUCT FG_WITH("fp-contract=fast")
/* The outlined parts of a long function skip the passes that are slow on them and gain little. */
#define FG_LIGHTLY "fp-contract=off", "no-tree-dse", "no-dse", "no-thread-jumps", "no-gcse", "no-code-hoisting", \
  "no-rerun-cse-after-loop", "no-schedule-insns2"
#define FG_PART_WITH_LOOPS FG_WITH(FG_LIGHTLY, "no-tree-sink", "no-tree-pre")
#define FG_PART FG_WITH(FG_LIGHTLY, "no-tree-pre", "no-tree-slp-vectorize")
#define FG_CONTRACT
#endif

#if defined(__linux__) && defined(__x86_64__) && defined(__AVX2__) && defined(__FMA__) && !defined(__clang__)
#define FG_VECTOR_MATHS
#ifndef FG_SIMD_FUNCTION
#define FG_SIMD_FUNCTION __attribute__((simd("notinbranch"), const, nothrow))
#endif
#endif

#define FG_PREFETCH(address, size) FG_UNROLL for (int line = 0; line < size; line += 64) __builtin_prefetch(address + line)
