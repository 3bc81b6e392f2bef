/* Loops and branches inside a CUDA graph. control.py lays these records out, and places the kernels.

   The launches of a body have the same arguments on every iteration. So the elements that an iteration reads and saves have
   places of their own, and are copied from and to the tapes between iterations. */

#ifdef __CUDACC__
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(u64 handle, u32 value);
#endif

struct fg_loop {
  i64 *limit_at, *counter, *iterations_at;
  b8 *go; /* null if it is always true, as limit_at is if the limit is a constant */
  i64 limit, reverse, is_counted, frees_tapes, record_size;
  i64 iterations, next, capacity, kept; /* next is negative after the last iteration. `kept` bytes move from the old tape */
  char *tape, *old;
  u64 mark;
};

/* What one block copies: part of an element that the next iteration reads, or that the last one saves. */
struct fg_piece {
  tape_view *whole;
  char *element;
  i64 is_saved, offset, start, size; /* offset is the element's in the record, and start the piece's in the element */
};

FG_INLINE bool fg_goes_on(fg_run *run) { return !*(volatile i64 *)&run->status && !*(volatile i64 *)&run->stop; }

/* Makes sure that the tape has a record i. */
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
FG_GLOBAL void fg_turn(fg_run *run, fg_loop *state, u64 handle, i64 is_first) {
  fg_loop loop = *state;
  bool is_sound = fg_goes_on(run);
  loop.kept = 0;
  if (is_first) {
    loop.limit = loop.limit_at ? *loop.limit_at : loop.limit;
    loop.iterations = loop.capacity = 0, loop.tape = 0;
  } else {
    if (loop.frees_tapes && is_sound) run->heap_used = loop.mark;
    if (loop.record_size) is_sound = is_sound && fg_extend(run, &loop, loop.next);
    loop.iterations = is_sound ? loop.iterations + 1 : 0;
  }
  bool again = is_sound && loop.iterations < loop.limit && (!loop.go || *loop.go);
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

/* Some threads copy together, in the widest words that fit. With no source they write zeros. */
FG_INLINE void fg_copy_together(char *to, const char *from, i64 size, i64 thread, i64 threads) {
  struct __align__(16) quad { u64 low, high; };
  u64 bits = (u64)to | (u64)from | size;
  if (bits % 16 == 0) fg_copy_as<quad>(to, from, size, thread, threads);
  else if (bits % 4 == 0) fg_copy_as<u32>(to, from, size, thread, threads);
  else fg_copy_as<u8>(to, from, size, thread, threads);
}

/* Follows fg_turn, with a block for each piece. */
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
  bool is_sound = fg_goes_on(run);
  if (sides & 1) cudaGraphSetConditional(if_true, is_sound && *predicate);
  if (sides & 2) cudaGraphSetConditional(if_false, is_sound && !*predicate);
}
