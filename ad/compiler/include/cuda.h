/* The qualifiers of the GPU target. NVRTC has the maths functions built in, but not the constants of math.h. */

#define FG_CUDA
#define FG_INLINE static __device__ __forceinline__
#define FG_FUNCTION static __device__ __noinline__
#define FG_KERNEL static __device__ __noinline__
#define FG_VECTORISED FG_KERNEL
#define FG_GLOBAL extern "C" __global__
#define FG_SIMD
#define FG_SIMD_SUMS(...)
#define FG_UNROLL _Pragma("unroll")
#define FG_ALIGNED __align__(16)
#define restrict __restrict__
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#endif
typedef bool flag;
