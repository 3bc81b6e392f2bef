// Runs unchanged CUDA C on the CPU, one warp after another. The lanes of a warp that shuffles take turns as fibres.
#include <math.h>
#include <stdint.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __align__(n) __attribute__((aligned(n)))

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

template <class T> static T atomicAdd(T *p, T x) { return std::exchange(*p, *p + x); }
template <class T> static T atomicMin(T *p, T x) { return std::exchange(*p, x < *p ? x : *p); }
template <class T> static T atomicMax(T *p, T x) { return std::exchange(*p, x > *p ? x : *p); }
template <class T> static T atomicExch(T *p, T x) { return std::exchange(*p, x); }
template <class T> static T atomicCAS(T *p, T expected, T x) { return std::exchange(*p, *p == expected ? x : *p); }
static void __threadfence() {}
static void cudaGraphSetConditional(uint64_t handle, unsigned value) { *(unsigned *)handle = value; }

namespace shim {

static ucontext_t home, lanes[32];
static unsigned offered[2][32], shuffles[32];
static bool ended[32];
static void (*thread)(const uint64_t *);
static const uint64_t *arguments;

static void lane() {
  thread(arguments);
  ended[threadIdx.x % 32] = true;
}

// False if some lanes ended while others waited in a shuffle, which is undefined on a device.
static bool warp_in_turns(unsigned first) {
  static char stacks[32][1 << 16];
  for (int i = 0; i < 32; i++) {
    getcontext(&lanes[i]);
    lanes[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
    lanes[i].uc_link = &home;
    makecontext(&lanes[i], lane, 0);
    ended[i] = shuffles[i] = 0;
  }
  for (int count = 0; count < 32;) {
    count = 0;
    for (int i = 0; i < 32; i++) threadIdx.x = first + i, swapcontext(&home, &lanes[i]), count += ended[i];
    if (count % 32) return false;
  }
  return true;
}

template <class... A, size_t... I> static void call(void (*kernel)(A...), const uint64_t *words, std::index_sequence<I...>) {
  static_assert(((sizeof(A) == 8) && ...), "every argument is passed as 64 bits");
  kernel((A)words[I]...);
}

template <class... A> static void call(void (*kernel)(A...), const uint64_t *words) {
  call(kernel, words, std::index_sequence_for<A...>());
}

// A device promises no order, so the threads run from the last to the first, where plain code would not expect it.
static int launch(void (*kernel)(const uint64_t *), bool shuffling, unsigned grid, unsigned block, const uint64_t *words) {
  thread = kernel, arguments = words, gridDim.x = grid, blockDim.x = block;
  for (blockIdx.x = grid; blockIdx.x--;)
    for (unsigned t = block; t--;)
      if (!shuffling) threadIdx.x = t, kernel(words);
      else if (block % 32 || (t % 32 == 0 && !warp_in_turns(t))) return 1;
  return 0;
}

}  // namespace shim

static unsigned __shfl_down_sync(unsigned, unsigned x, int distance) {
  unsigned own = threadIdx.x % 32, *round = shim::offered[shim::shuffles[own]++ % 2];
  round[own] = x;
  swapcontext(&shim::lanes[own], &shim::home);
  return own + distance < 32 ? round[own + distance] : x;
}
