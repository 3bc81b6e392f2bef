/* Loops and branches inside a CUDA graph. control.py lays out these structs and launches the kernels.

   A body's launches have the same arguments in every iteration. So the elements that an iteration reads and saves have
   fixed addresses, and are copied from and to the tapes between iterations. */

#ifdef __CUDACC__
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(u64 handle, u32 value);
#endif

struct fg_loop {
  i64 *limit_at, *counter, *iterations_at;
  b8 *go; /* null if always true; limit_at is null if the limit is constant */
  i64 limit, reverse, is_counted, frees_tapes, record_size;
  i64 iterations, next, capacity, kept; /* next < 0 at the end; `kept` bytes must move from the old tape */
  char *tape, *old;
  u64 mark;
};

/* What one block copies: part of an element that the next iteration reads, or that the previous one saved. */
struct fg_piece {
  tape_view *whole;
  char *element;
  i64 is_saved, offset, start, size; /* offset: of the element in the record; start: of the piece in the element */
};

FG_INLINE bool fg_is_running(fg_run *run) { return !*(volatile i64 *)&run->status && !*(volatile i64 *)&run->stop; }

/* Grow the tape, if necessary, to hold record i. */
FG_INLINE bool fg_extend(fg_run *run, fg_loop *loop, i64 i) {
  if (i < loop->capacity) return true;
  i64 wanted = 2 * loop->capacity + 8, count = loop->is_counted || loop->reverse || wanted > loop->limit ? loop->limit : wanted;
  char *tape = fg_take(run, count > (1LL << 44) / loop->record_size ? 1LL << 44 : count * loop->record_size);
  if (!tape) return run->first = 0, run->status = FG_MEMORY, false;
  loop->old = loop->tape, loop->kept = loop->capacity * loop->record_size;
  loop->tape = tape, loop->capacity = count;
  return true;
}

/* Runs before the first iteration and after each, and decides whether there is another. */
FG_GLOBAL void fg_advance(fg_run *run, fg_loop *state, u64 handle, i64 is_first) {
  fg_loop loop = *state;
  bool is_running = fg_is_running(run);
  loop.kept = 0;
  if (is_first) {
    loop.limit = loop.limit_at ? *loop.limit_at : loop.limit;
    loop.iterations = loop.capacity = 0, loop.tape = 0;
  } else {
    if (loop.frees_tapes && is_running) run->heap_used = loop.mark;
    if (loop.record_size) is_running = is_running && fg_extend(run, &loop, loop.next);
    loop.iterations = is_running ? loop.iterations + 1 : 0;
  }
  bool again = is_running && loop.iterations < loop.limit && (!loop.go || *loop.go);
  loop.next = !again ? -1 : loop.reverse ? loop.limit - 1 - loop.iterations : loop.iterations;
  loop.mark = run->heap_used;
  if (again) *loop.counter = loop.next;
  else *loop.iterations_at = loop.iterations;
  *state = loop;
  cudaGraphSetConditional(handle, again);
}

template <class W> FG_INLINE void fg_copy_as(char *to, const char *from, i64 size, i64 thread, i64 threads) {
#pragma unroll 4
  for (i64 i = thread; i < size / sizeof(W); i += threads) ((W *restrict)to)[i] = from ? ((const W *restrict)from)[i] : W();
}

/* A cooperative copy, in the widest words that the alignment allows. A null source writes zeros. */
FG_INLINE void fg_copy_together(char *to, const char *from, i64 size, i64 thread, i64 threads) {
  struct __align__(16) quad { u64 low, high; };
  u64 bits = (u64)to | (u64)from | size;
  if (bits % 16 == 0) fg_copy_as<quad>(to, from, size, thread, threads);
  else if (bits % 4 == 0) fg_copy_as<u32>(to, from, size, thread, threads);
  else fg_copy_as<u8>(to, from, size, thread, threads);
}

/* Copies elements to and from the tapes. Runs after fg_advance, with one block per piece. */
FG_GLOBAL void fg_exchange(const fg_loop *loop, const fg_piece *pieces) {
  fg_piece piece = pieces[blockIdx.x];
  char *element = piece.element + piece.start;
  if (loop->kept) fg_copy_together(loop->tape, loop->old, loop->kept, FG_THREAD, FG_THREADS);
  if (piece.is_saved) {
    char *start = loop->iterations ? loop->tape + piece.offset : 0;
    i64 i = loop->reverse ? loop->limit - loop->iterations : loop->iterations - 1;
    if (loop->iterations) fg_copy_together(start + i * loop->record_size + piece.start, element, piece.size, threadIdx.x, blockDim.x);
    if (loop->next < 0 && !piece.start && !threadIdx.x) *piece.whole = fg_tape_view(start, loop->record_size, loop->iterations);
  } else if (loop->next >= 0) {
    tape_view x = piece.whole ? *piece.whole : fg_tape_view(0, 0, 0);
    char *from = loop->next < x.length ? x.start + loop->next * x.stride + piece.start : 0;
    fg_copy_together(element, from, piece.size, threadIdx.x, blockDim.x);
  }
}

/* `sides` has a bit for each side of the branch that launches anything. After a failure neither runs. */
FG_GLOBAL void fg_choose(fg_run *run, const b8 *predicate, i64 sides, u64 if_true, u64 if_false) {
  bool is_running = fg_is_running(run);
  if (sides & 1) cudaGraphSetConditional(if_true, is_running && *predicate);
  if (sides & 2) cudaGraphSetConditional(if_false, is_running && !*predicate);
}
