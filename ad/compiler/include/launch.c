/* The way in from Python: check the arguments, allocate the results, and run. */

/* executable.py lays these out as rows of 64-bit integers. */
typedef struct {
  object *element_type, *scalar_type; /* the second is that of the scalars that may stand for the array, if any */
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
  dtype *elements = (dtype *)BODY(a->dtype);
  if (elements->scalar_type != expected->element_type || (elements->byte_order != '=' && elements->byte_order != '|')) return 0;
  if (a->ndim != expected->ndim || (a->flags & flags) != flags) return 0;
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
