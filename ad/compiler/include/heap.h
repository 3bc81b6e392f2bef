/* The device heap, which holds the tapes of loops and the log of deferred host calls.

   Each thread group takes pieces of growing size. Where a warp's tapes are interleaved, its threads share each piece: a
   thread owns one word in every line of 32, and its addresses and sizes include the other threads' words. */

typedef char *fg_mark;
enum { FG_LINE = 128, FG_SIZES = 48 };

#define FG_MARK() context->top
#define FG_RELEASE(mark) context->top = mark >= context->start && mark <= context->end ? mark : context->start
#define FG_GROW(tape, ...) do { fg_tape copy = tape; FG_TRY(fg_grow(context, &copy, __VA_ARGS__)); tape = copy; } while (0)
#define FG_INTERLEAVE() \
  __shared__ char *pieces[8][FG_SIZES]; \
  context->pieces = pieces[threadIdx.x / 32]; \
  for (int k = threadIdx.x % 32; k < FG_SIZES; k += 32) context->pieces[k] = 0; \
  __syncwarp()

FG_FUNCTION char *fg_take(fg_run *run, u64 size) {
  size = (size + 15) / 16 * 16;
  u64 at = atomicAdd(&run->heap_used, size);
  return at + size <= run->heap_size ? run->heap + at : 0;
}

/* This thread's first word in the warp's piece of 2^k bytes. The first thread to ask allocates it, while the others
   wait. */
FG_INLINE char *fg_piece_of_warp(fg_context *context, int k) {
  enum { ASKED = 1, REFUSED };
  u64 *piece = (u64 *)&context->pieces[k], start;
  if (!atomicCAS(piece, 0ULL, (u64)ASKED)) {
    start = (u64)fg_take(context->run, (1ULL << k) + FG_LINE);
    atomicExch(piece, start ? (start + FG_LINE - 1) / FG_LINE * FG_LINE : (u64)REFUSED);
  }
  while ((start = *(volatile u64 *)piece) == ASKED) {}
  return start == REFUSED ? 0 : (char *)start + threadIdx.x % 32 * 4;
}

/* Take a piece of at least `size` bytes. It is larger than the previous one, so that it can be reused after a
   release. */
FG_INLINE bool fg_next_piece(fg_context *context, i64 size) {
  i64 last = context->end - context->start;
  int k = 0;
  if (context->pieces) {
    while (1LL << k < size || 1LL << k <= last) k++;
    context->start = k < FG_SIZES ? fg_piece_of_warp(context, k) : 0;
  } else
    context->start = (char *)fg_from_first(context, fg_is_first(context) ? (u64)fg_take(context->run, size + last) : 0);
  context->top = context->start, context->end = context->start + (context->pieces ? 1LL << k : size + last);
  return context->start;
}

FG_FUNCTION void fg_copy(fg_context *context, char *to, const char *from, i64 size) {
  int lane = threadIdx.x % context->width, width = context->width;
  if (((u64)to | (u64)from | size) % 8) for (i64 i = lane; i < size; i += width) to[i] = from[i];
  else for (i64 i = lane; i < size / 8; i += width) ((u64 *)to)[i] = ((const u64 *)from)[i];
}

FG_FUNCTION int fg_grow(fg_context *context, fg_tape *tape, i64 record_size, i64 least, i64 most) {
  i64 wanted = 2 * tape->capacity + 16, count = wanted < least ? least : wanted > most ? most : wanted;
  if (count > (1LL << 44) / record_size) count = (1LL << 44) / record_size + 1; /* too large for any heap */
  else if (context->pieces && count < most) { /* round up to fill a piece */
    i64 whole = FG_LINE;
    while (whole < count * record_size) whole *= 2;
    count = whole / record_size < most ? whole / record_size : most;
  }
  i64 unit = context->pieces ? FG_LINE : 16, size = (count * record_size + unit - 1) / unit * unit;
  if (size > context->end - context->top && !fg_next_piece(context, size)) return FG_MEMORY;
  if (context->pieces)
    for (i64 at = 0; at < tape->capacity * record_size; at += FG_LINE) *(u32 *)(context->top + at) = *(u32 *)(tape->start + at);
  else if (tape->capacity) {
    if (context->width > 1) FG_BARRIER(context->width);
    fg_copy(context, context->top, tape->start, tape->capacity * record_size);
    if (context->width > 1) FG_BARRIER(context->width);
  }
  tape->start = context->top, tape->capacity = count;
  context->top += size;
  return 0;
}

template <int COUNT, class T> FG_INLINE void fg_spread(const T *elements, u32 *words) {
  for (int i = 0; i < COUNT; i++) {
    fg_words<T> both = {elements[i]};
    for (int w = 0; w < sizeof both / 4; w++) words[32 * (i * (sizeof both / 4) + w)] = both.words[w];
  }
}

/* Read elements from an interleaved tape. Past its end, `words` points at `blank`, and the result is zeros. */
template <int COUNT, class T> FG_INLINE void fg_collect(T *elements, const u32 *words, const void *blank) {
  for (int i = 0; i < COUNT; i++) {
    fg_words<T> both;
    for (int w = 0; w < sizeof both / 4; w++) both.words[w] = words == blank ? 0 : words[32 * (i * (sizeof both / 4) + w)];
    elements[i] = both.value;
  }
}

/* Log a call without results, for the host to make after the kernel. Returns `size` bytes for its operands. */
FG_FUNCTION char *fg_defer(fg_context *context, i64 call, i64 size) {
  u64 *entry = fg_is_first(context) ? (u64 *)fg_take(context->run, 16 + size) : 0;
  if (entry) entry[0] = atomicExch((u64 *)&context->run->log, (u64)entry), entry[1] = call;
  return (char *)fg_from_first(context, entry ? (u64)(entry + 2) : 0);
}
