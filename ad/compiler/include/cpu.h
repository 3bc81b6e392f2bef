/* The qualifiers of the CPU target. */

#include <math.h>

#define FG_INLINE static inline __attribute__((always_inline))
#define FG_FUNCTION static inline
#define FG_KERNEL static __attribute__((noinline))
#define FG_SIMD _Pragma("omp simd")
#define FG_UNROLL _Pragma("GCC unroll 32")
#define FG_ALIGNED _Alignas(32)
#define restrict __restrict__
typedef _Bool flag;

/* Left alone, GCC turns the choices in a loop into branches, and then cannot vectorise it. It fuses multiplications
   with additions only in products. Before version 12 an attribute makes it forget its flags, so they are repeated. */
#ifdef __clang__
#define FG_VECTORISED FG_KERNEL
#define FG_PRODUCT FG_KERNEL
#define FG_CONTRACT _Pragma("clang fp contract(fast)")
#else
#define FG_WITH(...) __attribute__((optimize("no-math-errno", "no-trapping-math", "wrapv", "no-strict-aliasing", __VA_ARGS__)))
#define FG_VECTORISED FG_KERNEL FG_WITH("fp-contract=off", "no-tree-sink", "no-thread-jumps", "no-tree-pre")
#define FG_PRODUCT FG_KERNEL FG_WITH("fp-contract=fast")
#define FG_CONTRACT
#endif
