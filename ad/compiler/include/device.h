/* What a thread of the GPU has in place of the CPU's runtime. */

/* One run of a program. record.py reads it back. */
struct fg_run {
  u64 first; /* the earliest failure: the number of its launch, then its element or member */
  i64 status, lock;
  char *heap, *log; /* the log is a list of calls that the host has yet to make, the latest first */
  u64 heap_size, heap_used;
  i64 stop; /* the host sets it on Ctrl-C */
  fg_report report;
};

struct fg_context {
  fg_run *run;
  char *start, *top, *end; /* the piece of the heap that this thread's tapes grow in */
  i64 fuel;                /* work left until the next look for Ctrl-C */
  fg_report report;
};

typedef char *fg_mark;

#define FG_THREAD ((i64)blockIdx.x * blockDim.x + threadIdx.x)
#define FG_THREADS ((i64)gridDim.x * blockDim.x)
#define FG_BARRIER(width) (width > 32 ? __syncthreads() : __syncwarp())
#define FG_TRY(call) do { int status = (call); if (status) return status; } while (0)
#define FG_POLL(work) if ((context->fuel -= (work)) < 0) FG_TRY(fg_poll(context))
#define FG_MARK() context->top
#define FG_RELEASE(mark) context->top = mark >= context->start && mark <= context->end ? mark : context->start
#define FG_GROW(tape, ...) FG_TRY(fg_grow(context, &tape, __VA_ARGS__))

struct fg_scratch {
  void *start;
  __device__ fg_scratch(void *p) : start(p) {}
  template <class T> __device__ operator T *() const { return (T *)start; }
};

FG_GLOBAL void fg_reset(fg_run *run, char *heap, i64 heap_size) {
  run->first = ~0ULL, run->status = run->lock = run->stop = 0, run->heap_used = 0;
  run->heap = heap, run->heap_size = heap_size, run->log = 0;
}

enum { FG_FUEL = 100 * 1000 };

FG_INLINE int fg_poll(fg_context *context) {
  context->fuel = FG_FUEL;
  return *(volatile i64 *)&context->run->stop ? FG_INTERRUPTED : 0;
}

/* False if an earlier launch has failed, so that this one's operands mean nothing. */
FG_INLINE bool fg_enter(fg_context *context, fg_run *run, i64 launch) {
  context->run = run, context->start = context->top = context->end = 0, context->report.depth = 0;
  context->fuel = FG_FUEL;
  return *(volatile u64 *)&run->first >> 40 >= (u64)launch;
}

FG_INLINE int fg_blame(fg_context *context, int status, i64 member) {
  if (context->report.depth < FG_DEPTH) context->report.members[context->report.depth++] = member;
  return status;
}

FG_KERNEL void fg_fail(fg_context *context, int status, i64 launch, i64 position) {
  fg_run *run = context->run;
  u64 key = (u64)launch << 40 | position;
  if (atomicMin(&run->first, key) <= key) return;
  while (atomicCAS((u64 *)&run->lock, 0ULL, 1ULL)) {}
  __threadfence();
  if (*(volatile u64 *)&run->first == key) run->status = status, run->report = context->report;
  __threadfence();
  atomicExch((u64 *)&run->lock, 0ULL);
}

FG_FUNCTION char *fg_take(fg_run *run, u64 size) {
  size = (size + 15) / 16 * 16;
  u64 at = atomicAdd(&run->heap_used, size);
  return at + size <= run->heap_size ? run->heap + at : 0;
}

FG_FUNCTION void fg_copy(char *to, const char *from, i64 size) {
  if (((u64)to | (u64)from | size) % 8) for (i64 i = 0; i < size; i++) to[i] = from[i];
  else for (i64 i = 0; i < size / 8; i++) ((u64 *)to)[i] = ((const u64 *)from)[i];
}

FG_FUNCTION int fg_grow(fg_context *context, fg_tape *tape, i64 record_size, i64 least, i64 most) {
  i64 wanted = 2 * tape->capacity + 16, count = wanted < least ? least : wanted > most ? most : wanted;
  if (count > (1LL << 44) / record_size) count = (1LL << 44) / record_size + 1; /* which no heap has room for */
  i64 size = (count * record_size + 15) / 16 * 16;
  if (size > context->end - context->top) {
    i64 piece = size + (context->end - context->start); /* growing pieces let a released one be used again */
    if (!(context->top = context->start = fg_take(context->run, piece))) return FG_MEMORY;
    context->end = context->start + piece;
  }
  fg_copy(context->top, tape->start, tape->capacity * record_size);
  tape->start = context->top, tape->capacity = count;
  context->top += size;
  return 0;
}

/* Room for the operands of a call that has no results, which the host makes once the kernel has ended. */
FG_FUNCTION char *fg_defer(fg_run *run, i64 call, i64 size) {
  u64 *entry = (u64 *)fg_take(run, 16 + size);
  if (!entry) return 0;
  entry[0] = atomicExch((u64 *)&run->log, (u64)entry), entry[1] = call;
  return (char *)(entry + 2);
}

/* The value of the lane whose number differs in these bits, in a team of up to a warp. */
template <class T> FG_INLINE T fg_from_lane(T x, int bits, int width = 32) {
  union { T value; u32 words[(sizeof(T) + 3) / 4]; } both = {x};
  u32 team = ~0u >> (32 - width) << (threadIdx.x & (32 - width));
  for (int i = 0; i < (sizeof(T) + 3) / 4; i++) both.words[i] = __shfl_xor_sync(team, both.words[i], bits);
  return both.value;
}

template <class T> FG_INLINE void fg_atomic_add(T *place, T x) { atomicAdd(place, x); }
FG_INLINE void fg_atomic_add(i64 *place, i64 x) { atomicAdd((u64 *)place, (u64)x); }
FG_INLINE void fg_atomic_add(c64 *place, c64 x) { atomicAdd(&place->re, x.re), atomicAdd(&place->im, x.im); }
FG_INLINE void fg_atomic_add(c128 *place, c128 x) { atomicAdd(&place->re, x.re), atomicAdd(&place->im, x.im); }
FG_INLINE void fg_atomic_maximum(u64 *place, u64 x) { atomicMax(place, x); }
