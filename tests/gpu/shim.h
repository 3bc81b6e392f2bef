// What unchanged CUDA C needs to compile for the CPU.
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <utility>

#include "threads.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static __attribute__((section("shared")))
#define __syncthreads() shim_barrier(__LINE__)
#define __activemask() shim_converged()
#define __ffs __builtin_ffs

template <class T> static T atomicAdd(T *p, T x) { return std::exchange(*p, *p + x); }
template <class T> static T atomicMin(T *p, T x) { return std::exchange(*p, x < *p ? x : *p); }
template <class T> static T atomicMax(T *p, T x) { return std::exchange(*p, x > *p ? x : *p); }
template <class T> static T atomicExch(T *p, T x) { return std::exchange(*p, x); }
template <class T> static T atomicCAS(T *p, T expected, T x) { return std::exchange(*p, *p == expected ? x : *p); }
static void __threadfence() {}
static void __syncwarp() { shim_exchange(~0u, 0, 0); }
static unsigned __shfl_sync(unsigned mask, unsigned x, int lane) { return shim_exchange(mask, x, lane); }
static unsigned __shfl_xor_sync(unsigned mask, unsigned x, int bits) { return shim_exchange(mask, x, threadIdx.x % 32 ^ bits); }
static void cudaGraphSetConditional(uint64_t handle, unsigned value) { *(unsigned *)handle = value; }

extern char __start_shared[] __attribute__((weak)), __stop_shared[] __attribute__((weak));

namespace shim {

// A block finds NaN, -1 and bad addresses in its shared memory.
static void spoil() { memset(__start_shared, 255, __stop_shared - __start_shared); }

template <class... A, size_t... I> static void call(void (*kernel)(A...), const uint64_t *words, std::index_sequence<I...>) {
  static_assert(((sizeof(A) == 8) && ...), "every argument is passed as 64 bits");
  kernel((A)words[I]...);
}

template <class... A> static void call(void (*kernel)(A...), const uint64_t *words) {
  call(kernel, words, std::index_sequence_for<A...>());
}

}  // namespace shim
