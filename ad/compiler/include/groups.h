/* Collective operations of a thread group: a single thread, part of a warp, a warp, or a whole block. */

#define FG_BARRIER(width) (width > 32 ? __syncthreads() : __syncwarp())
#define FG_POLL(work) if ((context->fuel -= (work)) < 0) FG_TRY(fg_poll(context))

template <int SIZE> FG_INLINE char *fg_shared_memory() {
  __shared__ FG_ALIGNED char shared[SIZE];
  return shared;
}

template <class T> union fg_words { T value; u32 words[(sizeof(T) + 3) / 4]; };

/* The value of x in the lane whose number is this one's XOR `bits`, in a group no wider than a warp. */
template <class T> FG_INLINE T fg_from_lane(T x, int bits, int width = 32) {
  fg_words<T> both = {x};
  u32 mask = ~0u >> (32 - width) << (threadIdx.x & (32 - width));
  for (int i = 0; i < sizeof both / 4; i++) both.words[i] = __shfl_xor_sync(mask, both.words[i], bits);
  return both.value;
}

FG_INLINE bool fg_is_first(fg_context *context) { return threadIdx.x % context->width == 0; }

FG_INLINE u64 fg_from_first(fg_context *context, u64 x) {
  if (context->width == 1) return x;
  if (context->width == 32) return (u64)__shfl_sync(~0u, (u32)(x >> 32), 0) << 32 | __shfl_sync(~0u, (u32)x, 0);
  u64 *shared = (u64 *)fg_shared_memory<8>();
  if (!threadIdx.x) *shared = x;
  __syncthreads();
  x = *shared;
  __syncthreads();
  return x;
}

/* Check for Ctrl-C. The first thread's reading is broadcast, so that the whole group agrees. */
FG_INLINE int fg_poll(fg_context *context) {
  context->fuel = FG_FUEL * context->width;
  return fg_from_first(context, *(volatile i64 *)&context->run->stop) ? FG_INTERRUPTED : 0;
}

FG_INLINE i64 fg_largest(i64 x) {
  u32 lanes = __activemask(), own = x < 0 ? 0 : x < 1 << 30 ? x : 1 << 30;
  for (u32 rest = lanes; rest; rest &= rest - 1) {
    i64 other = __shfl_sync(lanes, own, __ffs(rest) - 1);
    x = other > x ? other : x;
  }
  return x;
}
