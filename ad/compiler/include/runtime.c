/* What compiled functions need at run time: tapes, a pool of threads, and a way in from and back to Python.
   It is built once per machine, after cpu.h, base.h, context.h and python.h. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { FUEL = 20 * 1000 * 1000, ALIGNMENT = 64, SPIN_NANOSECONDS = 200 * 1000 };

typedef struct { char *start; i64 size; } allocation;
typedef struct job job;

/* One call from Python. */
typedef struct {
  object *callback;
  pthread_t thread;
  atomic_llong room; /* bytes that tapes may still take */
  atomic_int interrupted;
} call;

typedef struct {
  fg_context public;
  call *call;
  allocation *tapes;
  i64 capacity;
  job *job; /* the map whose members this thread shares with others, and the member that it is at */
  i64 member;
} context;

struct job {
  context *owner;
  fg_task *task;
  char **parameters;
  i64 arena_size, members;
  atomic_llong next, failed; /* the first member that nobody has taken, and the first that has failed */
  atomic_int helpers;
  int status;
};

static i64 now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static char *aligned(char *p) { return p + -(size_t)p % ALIGNMENT; }

/* Tapes */

static int reserve(context *c, i64 count) {
  if (count <= c->capacity) return 0;
  allocation *tapes = realloc(c->tapes, 2 * count * sizeof *tapes);
  if (!tapes) return FG_MEMORY;
  c->tapes = tapes, c->capacity = 2 * count;
  return 0;
}

static int grow(fg_context *public, fg_tape *tape, i64 record_size, i64 least, i64 most) {
  context *c = (context *)public;
  if (!tape->capacity) {
    FG_TRY(reserve(c, public->tapes + 1));
    c->tapes[tape->slot = public->tapes++] = (allocation){0};
  }
  allocation *own = &c->tapes[tape->slot];
  i64 wanted = tape->capacity + tape->capacity / 2 + 1 + 1024 / record_size;
  i64 count = wanted < least ? least : wanted > most ? most : wanted;
  if (count > (c->call->room + own->size) / record_size) return FG_MEMORY;
  char *start = realloc(own->start, count * record_size);
  if (!start) return FG_MEMORY;
  c->call->room -= count * record_size - own->size;
  *own = (allocation){start, count * record_size};
  tape->start = start, tape->capacity = count;
  return 0;
}

static void release(fg_context *public, i64 mark) {
  context *c = (context *)public;
  while (public->tapes > mark) {
    allocation last = c->tapes[--public->tapes];
    free(last.start);
    c->call->room += last.size;
  }
}

/* Back to Python. Only the calling thread goes there, so an exception waits on the thread that will raise it. */

static int poll(fg_context *public) {
  context *c = (context *)public;
  public->fuel = FUEL;
  if (!c->call->interrupted && pthread_equal(c->call->thread, pthread_self())) {
    int lock = PyGILState_Ensure();
    if (PyErr_CheckSignals()) c->call->interrupted = 1;
    PyGILState_Release(lock);
  }
  return c->call->interrupted || (c->job && c->job->failed < c->member) ? FG_INTERRUPTED : 0;
}

static int host(fg_context *public, i64 number, char **arrays) {
  context *c = (context *)public;
  int lock = PyGILState_Ensure();
  object *result = PyObject_CallFunction(c->call->callback, "iLL", 0, number, (i64)arrays);
  Py_DecRef(result);
  PyGILState_Release(lock);
  return result ? 0 : (c->call->interrupted = 1, FG_INTERRUPTED);
}

/* Threads. The caller works too, and never waits for a helper that has not joined it. */

static struct {
  pthread_mutex_t lock;
  pthread_cond_t wake;
  job *open;
  atomic_int rounds, busy;
  int started;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
static int thread_count = 1;

static void forget_pool(void) {
  pthread_mutex_init(&pool.lock, 0);
  pthread_cond_init(&pool.wake, 0);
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
  if (reserve(j->owner, owner->tapes + c.public.tapes)) {
    release(&c.public, 0);
    status = FG_MEMORY, c.member = -1;
  }
  for (i64 i = 0; i < c.public.tapes; i++) j->owner->tapes[owner->tapes++] = c.tapes[i];
  if (status && c.member < j->failed) j->failed = c.member, j->status = status, owner->report = c.public.report;
  pthread_mutex_unlock(&pool.lock);
  free(c.tapes);
}

static void *help(void *unused) {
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

/* In from Python */

/* executable.py lays these out as rows of 64-bit integers. */
typedef struct {
  object *dtype, *scalar_type; /* the type of the scalars that may stand for the array, if it has no axes */
  i64 kind, ndim, *shape, nbytes, donated;
} argument;
enum { ARRAY, NUMBER, INTEGER }; /* a Python float or complex is laid out like a NumPy scalar; an int is not */

typedef struct {
  fg_task *main;
  char **parameters, *arena;
  argument *arguments;
  void **blas;
  i64 argument_count, result_count, parameter_count, arena_size, room, is_long, busy;
} plan;

static object *array_type, *empty;

/* The address of an argument's numbers, or null unless it is exactly what the plan was made for. */
static char *numbers(object *x, const argument *expected, i64 *spare) {
  if (TYPE(x) == expected->scalar_type && expected->kind == INTEGER) {
    int overflow;
    *spare = PyLong_AsLongLongAndOverflow(x, &overflow);
    return overflow ? 0 : (char *)spare;
  }
  if (TYPE(x) == expected->scalar_type) return BODY(x);
  if (TYPE(x) != array_type || expected->kind != ARRAY) return 0;
  array *a = (array *)BODY(x);
  int flags = CONTIGUOUS | ALIGNED | (expected->donated ? WRITEABLE : 0);
  if (a->dtype != expected->dtype || a->ndim != expected->ndim || (a->flags & flags) != flags) return 0;
  for (int axis = 0; axis < a->ndim; axis++)
    if (a->shape[axis] != expected->shape[axis]) return 0;
  return a->data;
}

static int accepts(const plan *p, object *const *args, char **addresses, i64 *spare) {
  for (i64 i = 0; i < p->argument_count; i++)
    if (!(addresses[i] = numbers(args[i], &p->arguments[i], &spare[i]))) return 0;
  for (i64 i = 0; i < p->argument_count; i++)
    for (i64 j = 0; p->arguments[i].donated && j < p->argument_count; j++)
      if (i != j && addresses[i] < addresses[j] + p->arguments[j].nbytes &&
          addresses[j] < addresses[i] + p->arguments[i].nbytes) return 0;
  return 1;
}

/* Run the program. False means that an exception is set. */
static int execute(plan *p, object *callback, char **addresses) {
  call own = {callback, pthread_self(), p->room};
  context c = {{poll, host, map, grow, release, p->blas, FUEL}, &own};
  char *borrowed = p->busy ? malloc(p->arena_size + ALIGNMENT) : 0; /* another thread has the plan's arena */
  if (p->busy && !borrowed) return PyErr_NoMemory(), 0;
  p->busy = 1;
  void *thread = p->is_long ? PyEval_SaveThread() : 0;
  int status = p->main(&c.public, addresses, aligned(borrowed ? borrowed : p->arena), 0);
  release(&c.public, 0);
  free(c.tapes);
  if (thread) PyEval_RestoreThread(thread);
  if (borrowed) free(borrowed); else p->busy = 0;
  if (status && !own.interrupted) Py_DecRef(PyObject_CallFunction(callback, "iLL", status, 0LL, (i64)&c.public.report));
  return !status;
}

/* self is (plan, callback, the arguments of np.empty for each result, what must stay alive). Gives the tuple of
   results, or None if an argument is not as planned. */
static object *launch(object *self, object *const *args, long count) {
  plan *p = (plan *)((array *)BODY(PyTuple_GetItem(self, 0)))->data;
  char *few[256], **addresses = p->parameter_count <= 128 ? few : malloc(2 * p->parameter_count * sizeof(char *));
  if (!addresses) return PyErr_NoMemory();
  memcpy(addresses, p->parameters, p->parameter_count * sizeof(char *));
  int fits = count == p->argument_count && accepts(p, args, addresses, (i64 *)(addresses + p->parameter_count));
  object *results = fits ? PyTuple_New(p->result_count) : Py_BuildValue("");
  for (i64 i = 0; fits && results && i < p->result_count; i++) {
    object *result = PyObject_Call(empty, PyTuple_GetItem(PyTuple_GetItem(self, 2), i), 0);
    if (result) addresses[count + i] = ((array *)BODY(result))->data, PyTuple_SetItem(results, i, result);
    else Py_DecRef(results), results = 0;
  }
  if (fits && results && !execute(p, PyTuple_GetItem(self, 1), addresses)) Py_DecRef(results), results = 0;
  if (addresses != few) free(addresses);
  return results;
}

void fg_start(object *ndarray, object *numpy_empty, long object_header, int threads) {
  array_type = ndarray, empty = numpy_empty, header_size = object_header, thread_count = threads;
  pthread_atfork(0, 0, forget_pool);
}

object *fg_launcher(object *self) {
  static method definition = {"compiled function", launch, FAST_CALL};
  return PyCFunction_NewEx(&definition, self, 0);
}
