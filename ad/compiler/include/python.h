/* The few parts of CPython's stable ABI and of NumPy 2's that the runtime uses, so that it builds without their
   headers. layouts.c checks these structs when the runtime loads. */

typedef struct object object;
typedef struct { const char *name; object *(*function)(object *, object *const *, long); int flags; const char *doc; } method;
enum { FAST_CALL = 0x80 };

/* An object's header ends with its type. An array's fields, or a scalar's number, follow it. */
static long header_size;
#define BODY(x) ((char *)(x) + header_size)
#define TYPE(x) ((object **)BODY(x))[-1]

typedef struct { char *data; int ndim; i64 *shape, *strides; object *base, *dtype; int flags; } array;
typedef struct { object *scalar_type; char kind, code, byte_order; } dtype;
enum { CONTIGUOUS = 0x1, ALIGNED = 0x100, WRITEABLE = 0x400 };

object *PyCFunction_NewEx(method *, object *, object *);
object *PyObject_Call(object *, object *, object *);
object *PyObject_CallFunction(object *, const char *, ...);
object *Py_BuildValue(const char *, ...);
object *PyTuple_New(long);
object *PyTuple_GetItem(object *, long);
int PyTuple_SetItem(object *, long, object *);
i64 PyLong_AsLongLongAndOverflow(object *, int *);
void Py_DecRef(object *);
object *PyBool_FromLong(long);
long PyDict_Size(object *);
int PyDict_Next(object *, long *, object **, object **);
object *PyDict_GetItem(object *, object *);
long PyList_Size(object *);
object *PyList_GetItem(object *, long);
object *PyObject_GenericGetDict(object *, void *);
void PyErr_Clear(void);
object *PyErr_Occurred(void);
object *PyErr_NoMemory(void);
int PyErr_CheckSignals(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
