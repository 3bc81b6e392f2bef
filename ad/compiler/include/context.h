/* The interface between compiled CPU code and the runtime. Each thread has its own context. */

typedef struct fg_context fg_context;
typedef int fg_task(fg_context *context, char **parameters, char *arena, i64 batch_element);

/* The state of the tape allocator: the number of allocations, and the free part of the one that short tapes share. */
typedef struct { i64 count; char *top, *end; } fg_mark;

struct fg_context {
  int (*poll)(fg_context *);
  int (*host)(fg_context *, i64 call, char **arrays);
  int (*map)(fg_context *, fg_task *, char **parameters, char *arena, i64 arena_size, i64 batch_elements, int threaded);
  int (*grow)(fg_context *, fg_tape *, i64 record_size, i64 least, i64 most);
  void (*release)(fg_context *, i64 count);
  void **blas; /* sgemm and dgemm */
  i64 fuel;    /* work left until the next check for Ctrl-C */
  fg_mark tapes;
  fg_report report;
};

#define FG_TRY(call) do { int status = (call); if (__builtin_expect(status, 0)) return status; } while (0)
#define FG_POLL(work) if (__builtin_expect((context->fuel -= (work)) < 0, 0)) FG_TRY(context->poll(context))
#define FG_MARK() context->tapes
#define FG_RELEASE(mark) if (context->tapes.count > mark.count) context->release(context, mark.count); context->tapes = mark
#define fg_scratch(p) (void *)(p)

/* Grows a copy of the tape's descriptor, so that the original can stay in registers. */
#define FG_GROW(tape, ...) do { fg_tape copy = tape; FG_TRY(context->grow(context, &copy, __VA_ARGS__)); tape = copy; } while (0)
#define FG_MAP(...) FG_TRY(context->map(context, __VA_ARGS__))

/* Undo buffer swaps. `now` holds the current addresses of `count` buffers, followed by their original ones. Exchanges
   their contents until each buffer is back at its original address. */
static __attribute__((noinline, unused)) void fg_restore(int count, char **now, i64 size) {
  for (int i = 0; i < count; i++)
    for (int j = i + 1; j < count; j++)
      if (now[j] == now[count + i]) {
        char *restrict a = now[i], *restrict b = now[j];
        FG_SIMD for (i64 k = 0; k < size; k++) { char kept = a[k]; a[k] = b[k], b[k] = kept; }
        now[i] = b, now[j] = a;
      }
}
