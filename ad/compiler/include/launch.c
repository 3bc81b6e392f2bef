/* The entry point from Python: check the arguments, allocate the results, and run. */

/* executable.py lays these out as rows of 64-bit integers. */
typedef struct {
  object *element_type, *scalar_type; /* scalar_type: a scalar type accepted instead of the array, if any */
  i64 kind, ndim, *shape, nbytes, donated;
} argument;
enum { ARRAY, NUMBER, INTEGER }; /* a Python float or complex is laid out like a NumPy scalar; an int is not */

typedef struct {
  fg_task *main;
  char **parameters;
  argument *arguments;
  void **blas;
  i64 argument_count, result_count, parameter_count, arena_size, tape_budget, is_long;
} plan;

static object *array_type, *empty;

/* The address of an argument's data, or null unless it matches the plan exactly. */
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
  dtype *elements = (dtype *)BODY(a->dtype);
  if (elements->scalar_type != expected->element_type || (elements->byte_order != '=' && elements->byte_order != '|')) return 0;
  if (a->ndim != expected->ndim || (a->flags & flags) != flags) return 0;
  for (int axis = 0; axis < a->ndim; axis++)
    if (a->shape[axis] != expected->shape[axis]) return 0;
  return a->data;
}

typedef struct { char *start, *end; i64 donated; } span;

static int by_start(const void *a, const void *b) {
  char *first = ((const span *)a)->start, *second = ((const span *)b)->start;
  return (first > second) - (first < second);
}

/* Whether the arguments are as planned, and no donated one shares memory with another. */
static int accepts(const plan *p, object *const *args, char **addresses, i64 *spare, span *spans) {
  i64 count = 0, donations = 0;
  for (i64 i = 0; i < p->argument_count; i++) {
    const argument *own = &p->arguments[i];
    if (!(addresses[i] = numbers(args[i], own, &spare[i]))) return 0;
    if (own->nbytes) spans[count++] = (span){addresses[i], addresses[i] + own->nbytes, own->donated};
    donations += own->donated;
  }
  if (!donations) return 1;
  qsort(spans, count, sizeof *spans, by_start);
  char *reach = 0, *donated_reach = 0;
  for (span *s = spans; s < spans + count; s++) {
    if (s->start < (s->donated ? reach : donated_reach)) return 0;
    if (s->end > reach) reach = s->end;
    if (s->donated) donated_reach = s->end;
  }
  return 1;
}

/* All programs share one arena, whose first word is its size. A call that finds it in use allocates another. */
static i64 *_Atomic idle_arena;

static i64 *take_arena(i64 size) {
  i64 *arena = atomic_exchange(&idle_arena, 0);
  if (arena && *arena >= size) return arena;
  free(arena);
  if ((arena = allocate_pages(size + 2 * ALIGNMENT))) *arena = size;
  return arena;
}

/* Run the program. False means that an exception is set. */
static int execute(plan *p, object *callback, char **addresses) {
  call own = {callback, pthread_self(), p->tape_budget};
  context c = {{poll, host, map, grow, release, p->blas, FUEL}, &own};
  i64 *arena = take_arena(p->arena_size);
  if (!arena) return PyErr_NoMemory(), 0;
  void *thread = p->is_long ? PyEval_SaveThread() : 0;
  int status = p->main(&c.public, addresses, aligned((char *)(arena + 1)), 0);
  release(&c.public, 0);
  free(c.tapes);
  if (thread) PyEval_RestoreThread(thread);
  free(atomic_exchange(&idle_arena, arena));
  if (status && !own.interrupted) Py_DecRef(PyObject_CallFunction(callback, "iLL", status, 0LL, (i64)&c.public.report));
  return !status && !PyErr_Occurred(); /* a loop of SciPy's may have set one, under its errstate */
}

/* self is (plan, callback, the arguments of np.empty for each result, objects to keep alive). Returns the tuple of
   results, or None if an argument does not match the plan. */
static object *launch(object *self, object *const *args, long count) {
  plan *p = (plan *)((array *)BODY(PyTuple_GetItem(self, 0)))->data;
  i64 n = p->parameter_count; /* five words each: address, spare for an int's value, and span */
  char *few[5 * 64], **addresses = n <= 64 ? few : malloc(5 * n * sizeof(char *));
  if (!addresses) return PyErr_NoMemory();
  memcpy(addresses, p->parameters, n * sizeof(char *));
  int fits = count == p->argument_count && accepts(p, args, addresses, (i64 *)(addresses + n), (span *)(addresses + 2 * n));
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
