/* The growing memory in which loops save values for their derivatives. */

/* In bytes. A short tape takes its memory from a shared block. A large one grows in place. */
enum { SHORT = 4 << 10, SHARED = 64 << 10, LARGE = 16 << 20, SPARE = 64 << 20, SPARE_LARGE = 1 << 30 };
enum { MOST_LARGE = 16 };       /* large blocks kept for reuse */
enum { FORESEEN = 256 << 10 }; /* the largest initial size that is forecast from the previous tape */

static int reserve(context *c, i64 count) {
  if (count <= c->capacity) return 0;
  allocation *tapes = realloc(c->tapes, 2 * count * sizeof *tapes);
  if (!tapes) return FG_MEMORY;
  c->tapes = tapes, c->capacity = 2 * count;
  return 0;
}

/* Freed blocks are kept in one free list per power of two, because new memory costs a page fault for every 4 KB. Large
   blocks are kept separately, at their exact sizes. */
static struct {
  pthread_mutex_t lock;
  char *lists[64];
  allocation large[MOST_LARGE];
  i64 size, large_count, large_size;
} spare = {PTHREAD_MUTEX_INITIALIZER};

/* The smallest free large block with a size from `least` to `most`. Failing that, with `or_smaller`, the largest
   smaller one, for the caller to enlarge: so a new block is allocated only when none is free. */
static allocation take_large(i64 least, i64 most, int or_smaller) {
  pthread_mutex_lock(&spare.lock);
  allocation *best = 0, block = {0};
  for (allocation *own = spare.large; own < spare.large + spare.large_count; own++) {
    if (own->size > most || (own->size < least && !or_smaller)) continue;
    if (!best || (best->size < least ? own->size > best->size : own->size >= least && own->size < best->size)) best = own;
  }
  if (best) block = *best, *best = spare.large[--spare.large_count], spare.large_size -= block.size;
  pthread_mutex_unlock(&spare.lock);
  return block;
}

static allocation take(i64 size) {
  int bits = 64 - __builtin_clzll(size - 1);
  pthread_mutex_lock(&spare.lock);
  allocation block = {spare.lists[bits], 1LL << bits};
  if (block.start) spare.lists[bits] = *(char **)block.start, spare.size -= block.size;
  pthread_mutex_unlock(&spare.lock);
  return block.start ? block : (allocation){malloc(block.size), block.size};
}

static void give_back(allocation block) {
  pthread_mutex_lock(&spare.lock);
  if (block.start && block.size <= LARGE && spare.size + block.size <= SPARE) {
    char **list = &spare.lists[__builtin_ctzll(block.size)];
    *(char **)block.start = *list, *list = block.start, spare.size += block.size, block.start = 0;
  } else if (block.size > LARGE && spare.large_count < MOST_LARGE && spare.large_size + block.size <= SPARE_LARGE) {
    spare.large[spare.large_count++] = block, spare.large_size += block.size, block.start = 0;
  }
  pthread_mutex_unlock(&spare.lock);
  free(block.start);
}

/* A block of at least `size` bytes with the contents of `old`, or a null one. `whole` is the tape's maximum size, or 0
   if that is very large. */
static allocation enlarged(allocation old, i64 size, i64 whole, i64 budget) {
  allocation new = {0};
  if (old.size <= LARGE && (size > LARGE || whole > LARGE)) new = take_large(size > LARGE ? size : whole, budget, size > LARGE);
  if (!new.start && size <= LARGE && !(new = take(size)).start) return new;
  if (new.size < size) {
    char *start = realloc(new.start ? new.start : old.start, size);
    if (!start) return free(new.start), (allocation){0};
    if (!new.start) return (allocation){start, size};
    new = (allocation){start, size};
  }
  if (old.start) memcpy(new.start, old.start, old.size), give_back(old);
  return new;
}

/* Enlarge the allocation in a slot, or make a new one if the slot is negative. */
static allocation allocate(context *c, i64 *slot, i64 size, i64 whole) {
  if (*slot < 0) {
    if (reserve(c, c->public.tapes.count + 1)) return (allocation){0};
    c->tapes[*slot = c->public.tapes.count++] = (allocation){0};
  }
  allocation old = c->tapes[*slot], new = {0};
  i64 budget = c->call->tape_budget + old.size;
  if (size > budget || !(new = enlarged(old, size, whole, budget)).start) return new;
  c->call->tape_budget -= new.size - old.size;
  return c->tapes[*slot] = new;
}

static int grow(fg_context *public, fg_tape *tape, i64 record_size, i64 least, i64 most) {
  context *c = (context *)public;
  i64 wanted = tape->capacity + tape->capacity / 2 + (record_size > SHORT ? 1 : 8), slot = tape->slot, fresh = -1;
  if (record_size > SHORT / 4 && record_size == c->last_record && wanted < c->last_count) wanted = c->last_count;
  if (tape->capacity && wanted * record_size <= FORESEEN) c->last_record = record_size, c->last_count = wanted;
  i64 count = wanted < least ? least : wanted > most || most <= LARGE / record_size ? most : wanted;
  if (count > (1LL << 60) / record_size) return FG_MEMORY;
  allocation block = {0, (count * record_size + 15) / 16 * 16};
  i64 slack = record_size % 32 ? 0 : ALIGNMENT, skipped = slot < 0 ? 0 : tape->start - c->tapes[slot].start;
  block.size += slack; /* for records that hold vectors */
  i64 whole = most > SPARE_LARGE / record_size ? 0 : most * record_size + ALIGNMENT;
  fg_mark *shared = &public->tapes;
  if (block.size <= SHORT && block.size > shared->end - shared->top) {
    if (!(shared->top = allocate(c, &fresh, SHARED, SHARED).start)) return FG_MEMORY;
    shared->end = shared->top + SHARED;
  }
  if (block.size <= SHORT) block.start = shared->top, shared->top += block.size;
  else if (!(block = allocate(c, &tape->slot, block.size, whole)).start) return FG_MEMORY;
  char *start = slack ? aligned(block.start) : block.start, *old = slot < 0 ? tape->start : block.start + skipped;
  if (tape->capacity && start != old) memmove(start, old, tape->capacity * record_size);
  tape->start = start, tape->capacity = (block.size - slack) / record_size;
  return 0;
}

static void release(fg_context *public, i64 count) {
  context *c = (context *)public;
  while (public->tapes.count > count) {
    allocation last = c->tapes[--public->tapes.count];
    c->call->tape_budget += last.size;
    give_back(last);
  }
}
