/* SciPy's special functions, through the C interface of scipy.special.cython_special. They compute in double
   precision, and take one more argument, a flag of Cython's. A routine's name has a letter for each operand: x for a
   number of type T, and n for an integer. */

void *NAME(special)[1024]; /* filled in by foreign.py */

#define EACH(result, types, ...) \
  for (i64 i = 0; i < count; i++) out[i] = ((result (*)types)NAME(special)[row])(__VA_ARGS__, 0)
#define ROUTINE(name, ...) FG_FUNCTION void NAME(special_##name)(__VA_ARGS__, T *out, i64 count, i64 row)

#if IS_COMPLEX
ROUTINE(x, const T *a) { EACH(c128, (c128, int), a[i]); }
#else
ROUTINE(x, const T *a) { EACH(f64, (f64, int), a[i]); }
ROUTINE(xx, const T *a, const T *b) { EACH(f64, (f64, f64, int), a[i], b[i]); }
ROUTINE(xxx, const T *a, const T *b, const T *c) { EACH(f64, (f64, f64, f64, int), a[i], b[i], c[i]); }
ROUTINE(xxxx, const T *a, const T *b, const T *c, const T *d) {
  EACH(f64, (f64, f64, f64, f64, int), a[i], b[i], c[i], d[i]);
}
ROUTINE(nx, const i64 *n, const T *a) { EACH(f64, (i64, f64, int), n[i], a[i]); }
ROUTINE(nxx, const i64 *n, const T *a, const T *b) { EACH(f64, (i64, f64, f64, int), n[i], a[i], b[i]); }
ROUTINE(nxxx, const i64 *n, const T *a, const T *b, const T *c) {
  EACH(f64, (i64, f64, f64, f64, int), n[i], a[i], b[i], c[i]);
}
#endif

#undef EACH
#undef ROUTINE
