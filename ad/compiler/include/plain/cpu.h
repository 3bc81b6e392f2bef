/* The qualifiers, in C99. */

#define FG_INLINE static inline
#define FG_FUNCTION static inline
#define FG_APART static
#define FG_KERNEL static
#define FG_VECTORISED static
#define FG_PRODUCT static
#define FG_PART static
#define FG_PART_WITH_LOOPS static
#define FG_CONTRACT
#define FG_SIMD
#define FG_SIMD_SUMS(...)
#define FG_UNROLL
#define FG_ALIGNED
typedef _Bool flag;
#define fg_opaque(n) (n)
#define FG_PREFETCH(address, size)
