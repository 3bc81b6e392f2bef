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
