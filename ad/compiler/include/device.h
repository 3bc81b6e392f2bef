/* The device-side runtime: the run record, each thread's context, and error reporting. */

/* One run of a program. record.py reads it back. */
struct fg_run {
  u64 first; /* the earliest failure: launch number << 40 | element or batch index */
  i64 status, lock;
  char *heap, *log; /* the log is a linked list of deferred host calls, newest first */
  u64 heap_size, heap_used;
  i64 stop; /* the host sets it on Ctrl-C */
  fg_report report;
};

struct fg_context {
  fg_run *run;
  char *start, *top, *end; /* the piece of the heap that this thread's tapes grow in */
  i64 fuel;                /* work left until the next check for Ctrl-C */
  int width;               /* the size of the thread group, whose threads have equal contexts */
  char **pieces;           /* with interleaved tapes: the warp's piece of each size */
  fg_report report;
};

#define FG_THREAD ((i64)blockIdx.x * blockDim.x + threadIdx.x)
#define FG_THREADS ((i64)gridDim.x * blockDim.x)
#define FG_TRY(call) do { int status = (call); if (status) return status; } while (0)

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

/* Initialise the context. Returns false if an earlier launch has failed, which makes this one's operands invalid. */
FG_INLINE bool fg_enter(fg_context *context, fg_run *run, i64 launch) {
  context->run = run, context->start = context->top = context->end = 0, context->report.depth = 0;
  context->fuel = FG_FUEL, context->width = 1, context->pieces = 0;
  return *(volatile u64 *)&run->first >> 40 >= (u64)launch;
}

FG_INLINE int fg_blame(fg_context *context, int status, i64 batch_element) {
  if (context->report.depth < FG_DEPTH) context->report.batch_elements[context->report.depth++] = batch_element;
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

template <class T> FG_INLINE void fg_atomic_add(T *place, T x) { atomicAdd(place, x); }
FG_INLINE void fg_atomic_add(i64 *place, i64 x) { atomicAdd((u64 *)place, (u64)x); }
FG_INLINE void fg_atomic_add(c64 *place, c64 x) { atomicAdd(&place->re, x.re), atomicAdd(&place->im, x.im); }
FG_INLINE void fg_atomic_add(c128 *place, c128 x) { atomicAdd(&place->re, x.re), atomicAdd(&place->im, x.im); }
FG_INLINE void fg_atomic_maximum(u64 *place, u64 x) { atomicMax(place, x); }
