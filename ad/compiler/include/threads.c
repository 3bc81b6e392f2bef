/* One pool of threads for all maps. The caller works too, and never waits for a helper that has not joined it. */

static struct {
  pthread_mutex_t lock;
  pthread_cond_t wake;
  job *open;
  atomic_int rounds, busy;
  int started;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
static int thread_count = 1;

/* The helpers run on the cores that are allowed here or, with none, on those of the thread that starts them. */
#ifdef __linux__
static cpu_set_t cores;
void fg_allow_core(int core) { CPU_SET(core, &cores); }
static void move_to_cores(void) { if (CPU_COUNT(&cores)) sched_setaffinity(0, sizeof cores, &cores); }
#else
void fg_allow_core(int core) {}
static void move_to_cores(void) {}
#endif

static void forget_pool(void) {
  pthread_mutex_init(&pool.lock, 0);
  pthread_cond_init(&pool.wake, 0);
  memset(&spare, 0, sizeof spare);
  pthread_mutex_init(&spare.lock, 0);
  pool.open = 0, pool.busy = pool.started = 0;
}

static int blame(fg_context *c, int status, i64 member) {
  if (c->report.depth < FG_DEPTH) c->report.members[c->report.depth++] = member;
  return status;
}

/* Run members until none is left, in a context whose tapes then pass to the job's owner. */
static void share(job *j, char *arena) {
  fg_context *owner = &j->owner->public;
  context c = {{poll, host, owner->map, grow, release, owner->blas, FUEL}, j->owner->call, .job = j};
  i64 batch = 1 + j->members / (16 * thread_count), first;
  int status = 0;
  while (!status && (first = atomic_fetch_add(&j->next, batch)) < j->members && first < j->failed)
    for (c.member = first; c.member < first + batch && c.member < j->members; c.member++)
      if ((status = j->task(&c.public, j->parameters, arena, c.member))) break;
  pthread_mutex_lock(&pool.lock);
  if (reserve(j->owner, owner->tapes.count + c.public.tapes.count)) {
    release(&c.public, 0);
    status = FG_MEMORY, c.member = -1;
  }
  for (i64 i = 0; i < c.public.tapes.count; i++) j->owner->tapes[owner->tapes.count++] = c.tapes[i];
  if (status && c.member < j->failed) j->failed = c.member, j->status = status, owner->report = c.public.report;
  pthread_mutex_unlock(&pool.lock);
  free(c.tapes);
}

static void *help(void *unused) {
  move_to_cores();
  for (int seen = 0;;) {
    for (i64 start = now(); pool.rounds == seen && now() - start < SPIN_NANOSECONDS;) {}
    pthread_mutex_lock(&pool.lock);
    while (pool.rounds == seen) pthread_cond_wait(&pool.wake, &pool.lock);
    job *j = pool.open;
    seen = pool.rounds;
    if (j) j->helpers++;
    pthread_mutex_unlock(&pool.lock);
    if (!j) continue;
    char *arena = malloc(j->arena_size + ALIGNMENT);
    if (arena) share(j, aligned(arena));
    free(arena);
    j->helpers--;
  }
  return unused;
}

static void announce(job *j) {
  pthread_mutex_lock(&pool.lock);
  pthread_attr_t attributes;
  pthread_t thread;
  if (pool.started < thread_count - 1 && !pthread_attr_init(&attributes)) {
    pthread_attr_setstacksize(&attributes, 8 << 20);
    while (pool.started < thread_count - 1 && !pthread_create(&thread, &attributes, help, 0)) pool.started++;
    pthread_attr_destroy(&attributes);
  }
  pool.open = j;
  if (j) pool.rounds++, pthread_cond_broadcast(&pool.wake);
  pthread_mutex_unlock(&pool.lock);
}

static int map(fg_context *c, fg_task *task, char **parameters, char *arena, i64 arena_size, i64 members, int threaded) {
  if (!threaded || thread_count == 1 || atomic_exchange(&pool.busy, 1)) {
    for (i64 member = 0; member < members; member++) {
      int status = task(c, parameters, arena, member);
      if (status) return blame(c, status, member);
    }
    return 0;
  }
  job j = {(context *)c, task, parameters, arena_size, members, 0, members};
  announce(&j);
  share(&j, arena);
  announce(0);
  for (i64 start = now(); j.helpers;)
    if (now() - start > SPIN_NANOSECONDS) nanosleep(&(struct timespec){0, 50 * 1000}, 0), poll(c);
  pool.busy = 0;
  return j.owner->call->interrupted ? FG_INTERRUPTED : j.status ? blame(c, j.status, j.failed) : 0;
}
