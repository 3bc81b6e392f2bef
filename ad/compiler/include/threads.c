/* One thread pool for all maps. The calling thread works too, and never waits for a worker that has not joined the
   job. */

enum { MOST_THREADS = 1024 };

static struct {
  pthread_mutex_t lock;
  pthread_cond_t wake;
  atomic_int busy, sleepers;
  int started;
  _Alignas(64) job *_Atomic open;
  atomic_int rounds;
  _Alignas(64) atomic_int workers; /* workers that may have seen the open job */
  struct { _Alignas(64) atomic_llong next; } ranges[MOST_THREADS]; /* the first unclaimed batch element of each range */
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
static int thread_count = 1;

/* Workers run on the cores allowed here or, if none are given, on those of the thread that starts them. */
#ifdef __linux__
static cpu_set_t cores;
void fg_allow_core(int core) { CPU_SET(core, &cores); }
static void move_to_cores(void) { if (CPU_COUNT(&cores)) sched_setaffinity(0, sizeof cores, &cores); }
#else
void fg_allow_core(int core) {}
static void move_to_cores(void) {}
#endif

/* clang, up to version 16 at least, rejects a plain 0 for an atomic pointer, and chained assignments to atomics. */
static void close_job(void) { pool.open = (job *)0; }

static void forget_pool(void) {
  pthread_mutex_init(&pool.lock, 0);
  pthread_cond_init(&pool.wake, 0);
  memset(&spare, 0, sizeof spare);
  pthread_mutex_init(&spare.lock, 0);
  close_job();
  pool.busy = 0, pool.started = 0, pool.sleepers = 0, pool.workers = 0;
}

static int blame(fg_context *c, int status, i64 batch_element) {
  if (c->report.depth < FG_DEPTH) c->report.batch_elements[c->report.depth++] = batch_element;
  return status;
}

static i64 start_of(const job *j, int range) { return (j->batch_elements * range + thread_count - 1) / thread_count; }

/* Run batch elements until none is left, then hand their tapes to the job's owner. A thread starts with its own range,
   whose data the previous map has left in its cache, and then steals from the others. The calling thread visits the
   ranges in order, so it stops only once every batch element before a failure is claimed. */
static void share(job *j, char *arena, int thread) {
  fg_context *owner = &j->owner->public;
  context c = {{poll, host, owner->map, grow, release, owner->blas, FUEL}, j->owner->call, .job = j};
  i64 batch = 1 + j->batch_elements / (16 * thread_count), first;
  int status = 0;
  for (int turn = 0; turn < thread_count && !status; turn++) {
    int range = (thread + turn) % thread_count;
    atomic_llong *next = &pool.ranges[range].next;
    i64 end = start_of(j, range + 1);
    while (!status && *next < end && (first = atomic_fetch_add(next, batch)) < j->failed)
      for (c.batch_element = first; c.batch_element < first + batch && c.batch_element < end; c.batch_element++)
        if ((status = j->task(&c.public, j->parameters, arena, c.batch_element))) break;
  }
  if (!status && !c.tapes) return;
  pthread_mutex_lock(&pool.lock);
  if (reserve(j->owner, owner->tapes.count + c.public.tapes.count)) {
    release(&c.public, 0);
    status = FG_MEMORY, c.batch_element = -1;
  }
  for (i64 i = 0; i < c.public.tapes.count; i++) j->owner->tapes[owner->tapes.count++] = c.tapes[i];
  if (status && c.batch_element < j->failed) j->failed = c.batch_element, j->status = status, owner->report = c.public.report;
  pthread_mutex_unlock(&pool.lock);
  free(c.tapes);
}

static void sleep_past(int round) {
  pthread_mutex_lock(&pool.lock);
  for (pool.sleepers++; pool.rounds == round;) pthread_cond_wait(&pool.wake, &pool.lock);
  pool.sleepers--;
  pthread_mutex_unlock(&pool.lock);
}

static void *work(void *thread) {
  move_to_cores();
  allocation arena = {0};
  for (int seen = 0;;) {
    for (i64 start = now(); pool.rounds == seen && now() - start < SPIN_NANOSECONDS;) {}
    if (pool.rounds == seen) free(arena.start), arena = (allocation){0}, sleep_past(seen);
    seen = pool.rounds;
    if (!pool.open) continue;
    pool.workers++;
    job *j = pool.open;
    if (j && (!arena.start || arena.size < j->arena_size))
      free(arena.start), arena = (allocation){malloc(j->arena_size + ALIGNMENT), j->arena_size};
    if (j && arena.start) share(j, aligned(arena.start), (size_t)thread);
    pool.workers--;
  }
  return 0;
}

static void announce(job *j) {
  pthread_attr_t attributes;
  pthread_t thread;
  if (pool.started < thread_count - 1 && !pthread_attr_init(&attributes)) {
    pthread_attr_setstacksize(&attributes, 8 << 20);
    while (pool.started < thread_count - 1 && !pthread_create(&thread, &attributes, work, (void *)(pool.started + 1L)))
      pool.started++;
    pthread_attr_destroy(&attributes);
  }
  for (int k = 0; k < thread_count; k++) atomic_store_explicit(&pool.ranges[k].next, start_of(j, k), memory_order_relaxed);
  pool.open = j, pool.rounds++;
  if (pool.sleepers) pthread_mutex_lock(&pool.lock), pthread_cond_broadcast(&pool.wake), pthread_mutex_unlock(&pool.lock);
}

static int map(fg_context *c, fg_task *task, char **parameters, char *arena, i64 arena_size, i64 batch_elements, int threaded) {
  if (!threaded || thread_count == 1 || atomic_exchange(&pool.busy, 1)) {
    for (i64 batch_element = 0; batch_element < batch_elements; batch_element++) {
      int status = task(c, parameters, arena, batch_element);
      if (status) return blame(c, status, batch_element);
    }
    return 0;
  }
  job j = {(context *)c, task, parameters, arena_size, batch_elements, batch_elements};
  announce(&j);
  share(&j, arena, 0);
  close_job();
  for (i64 start = now(); pool.workers;)
    if (now() - start > SPIN_NANOSECONDS) nanosleep(&(struct timespec){0, 50 * 1000}, 0), poll(c);
  pool.busy = 0;
  return j.owner->call->interrupted ? FG_INTERRUPTED : j.status ? blame(c, j.status, j.failed) : 0;
}
