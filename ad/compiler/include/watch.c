/* Checks that some slots of Python objects still hold the same pointers: the fast path past a jitted function's
   guards. */

/* watching.py lays these out as rows of 64-bit integers. `at` is a position in a dict or a list, or an offset. */
typedef struct { i64 kind; object *owner; i64 at; object *key, *value; } fact;
enum { POINTER, DICT_SIZE, DICT_ENTRY, DICT_ITEM, NO_ENTRY, LIST_SIZE, LIST_ITEM, NAMESPACE };

static int holds(const fact *f) {
  long at = f->at;
  object *key, *value;
  switch (f->kind) {
    case POINTER: return *(object **)((char *)f->owner + at) == f->value;
    case DICT_SIZE: return PyDict_Size(f->owner) == at;
    case DICT_ENTRY:
      if (PyDict_Next(f->owner, &at, &key, &value) && key == f->key) return value == f->value;
      return PyDict_GetItem(f->owner, f->key) == f->value;
    case DICT_ITEM: return PyDict_Next(f->owner, &at, &key, &value) && at == f->at + 1 && key == f->key && value == f->value;
    case NO_ENTRY: return !PyDict_GetItem(f->owner, f->key);
    case LIST_SIZE: return PyList_Size(f->owner) == at;
    case LIST_ITEM: return PyList_GetItem(f->owner, at) == f->value;
  }
  if ((value = PyObject_GenericGetDict(f->owner, 0))) Py_DecRef(value);
  else PyErr_Clear();
  return value == f->value;
}

/* self is (the rows, objects to keep alive). */
static object *all_hold(object *self, object *const *args, long count) {
  array *rows = (array *)BODY(PyTuple_GetItem(self, 0));
  const fact *f = (const fact *)rows->data, *end = f + rows->shape[0];
  while (f < end && holds(f)) f++;
  return PyBool_FromLong(f == end);
}

object *fg_watcher(object *self) {
  static method definition = {"unchanged", all_hold, FAST_CALL};
  return PyCFunction_NewEx(&definition, self, 0);
}
