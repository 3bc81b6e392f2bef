/* Declarations shared across the runtime. It is one library, built once per machine from the files listed in
   executable.py. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { FUEL = 20 * 1000 * 1000, ALIGNMENT = 64, SPIN_NANOSECONDS = 200 * 1000 };

typedef struct { char *start; i64 size; } allocation;
typedef struct job job;

/* One call from Python. */
typedef struct {
  object *callback;
  pthread_t thread;
  atomic_llong tape_budget; /* bytes that tapes may still take */
  atomic_int interrupted;
} call;

typedef struct {
  fg_context public;
  call *call;
  allocation *tapes;
  i64 capacity;
  job *job; /* the parallel map that this thread is working on, and its current batch element */
  i64 batch_element;
  i64 last_record, last_count; /* the size that the last tape reached, a forecast for the next one */
} context;

struct job {
  context *owner;
  fg_task *task;
  char **parameters;
  i64 arena_size, batch_elements;
  atomic_llong failed; /* the first batch element that has failed */
  int status;
};

static i64 now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static char *aligned(char *p) { return p + -(size_t)p % ALIGNMENT; }

/* malloc. A large block asks for huge pages, which take far fewer faults to touch. */
static void *allocate_pages(i64 size) {
  char *start = malloc(size);
#ifdef MADV_HUGEPAGE
  if (start && size > 4 << 20) madvise(start + -(size_t)start % 4096, size - 4096, MADV_HUGEPAGE);
#endif
  return start;
}

/* Calls back into Python. Only the calling thread makes them, so a pending exception is on the thread that will raise
   it. */

static int poll(fg_context *public) {
  context *c = (context *)public;
  public->fuel = FUEL;
  if (!c->call->interrupted && pthread_equal(c->call->thread, pthread_self())) {
    int lock = PyGILState_Ensure();
    if (PyErr_CheckSignals()) c->call->interrupted = 1;
    PyGILState_Release(lock);
  }
  return c->call->interrupted || (c->job && c->job->failed < c->batch_element) ? FG_INTERRUPTED : 0;
}

static int host(fg_context *public, i64 number, char **arrays) {
  context *c = (context *)public;
  int lock = PyGILState_Ensure();
  object *result = PyObject_CallFunction(c->call->callback, "iLL", 0, number, (i64)arrays);
  Py_DecRef(result);
  PyGILState_Release(lock);
  return result ? 0 : (c->call->interrupted = 1, FG_INTERRUPTED);
}
