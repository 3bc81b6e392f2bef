/* Eigenvalues, singular values and QR by the loops behind np.linalg, so the signs of vectors are NumPy's. T has double
   precision. A loop takes its arrays, the lengths of its axes, and their strides: first from one matrix to the next in
   each array, and then within each. */

struct { /* filled in by foreign.py, in the order of ufunc_loops.py */
  void (*loop)(char **arrays, const i64 *lengths, const i64 *strides, void *data);
  void *data;
} NAME(spectra)[10];

int feclearexcept(int), fetestexcept(int);

#define S ((i64)sizeof(T))
#define RUN(row, ...) NAME(spectra)[row].loop(__VA_ARGS__, NAME(spectra)[row].data)

/* A loop reports a failure by the floating-point flag for an invalid operation, which is bit 0 on x86 and on ARM. */
FG_FUNCTION void NAME(checked_loop)(i64 row, char **arrays, const i64 *lengths, const i64 *strides, b8 *ok) {
  feclearexcept(1);
  RUN(row, arrays, lengths, strides);
  __builtin_memset(ok, !fetestexcept(1), lengths[0]);
}

FG_FUNCTION void NAME(eigvalsh)(const T *a, f64 *w, b8 *ok, i64 count, i64 m, i64 n, i64 row) {
  NAME(checked_loop)(row, (char *[]){(char *)a, (char *)w}, (i64[]){count, n}, (i64[]){n * n * S, n * 8, n * S, S, 8}, ok);
}

FG_FUNCTION void NAME(eigh)(const T *a, f64 *w, T *v, b8 *ok, i64 count, i64 m, i64 n, i64 row) {
  i64 strides[] = {n * n * S, n * 8, n * n * S, n * S, S, 8, n * S, S};
  NAME(checked_loop)(row, (char *[]){(char *)a, (char *)w, (char *)v}, (i64[]){count, n}, strides, ok);
}

FG_FUNCTION void NAME(svdvals)(const T *a, f64 *s, b8 *ok, i64 count, i64 m, i64 n, i64 row) {
  i64 k = m < n ? m : n, strides[] = {m * n * S, k * 8, n * S, S, 8};
  NAME(checked_loop)(row, (char *[]){(char *)a, (char *)s}, (i64[]){count, m, n, k}, strides, ok);
}

FG_FUNCTION void NAME(svd)(const T *a, T *u, f64 *s, T *vh, b8 *ok, i64 count, i64 m, i64 n, i64 row, i64 is_full) {
  i64 k = m < n ? m : n, left = is_full ? m : k, right = is_full ? n : k;
  i64 strides[] = {m * n * S, m * left * S, k * 8, right * n * S, n * S, S, left * S, S, 8, n * S, S};
  NAME(checked_loop)(row, (char *[]){(char *)a, (char *)u, (char *)s, (char *)vh}, (i64[]){count, m, n, k}, strides, ok);
}

/* `row` gives the reflectors, and the next row or the one after that multiplies them out. */
FG_FUNCTION void NAME(qr)(const T *a, T *q, T *r, void *scratch, i64 count, i64 m, i64 n, i64 row, i64 is_complete) {
  i64 k = m < n ? m : n, kept = is_complete ? m : k, lengths[] = {1, m, n, k};
  T *both = scratch, *tau = both + m * n;
  for (i64 item = 0; item < count; item++, a += m * n, q += m * kept, r += kept * n) {
    char *arrays[] = {(char *)both, (char *)tau, (char *)q};
    __builtin_memcpy(both, a, m * n * S);
    RUN(row, (char *[]){arrays[0], arrays[1]}, lengths, (i64[]){0, 0, n * S, S, S});
    RUN(row + 1 + (kept > k), arrays, lengths, (i64[]){0, 0, 0, n * S, S, S, kept * S, S});
    for (i64 i = 0; i < kept; i++)
      for (i64 j = 0; j < n; j++) r[i * n + j] = j < i ? (T){0} : both[i * n + j];
  }
}

#undef S
#undef RUN
