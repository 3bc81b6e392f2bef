/* Factorisations and solves of large matrices, by SciPy's LAPACK and BLAS. They take the same arguments as those of
   linalg.h, and also complex numbers. Fortran sees the transposes of C-order arrays. Integers are passed as in
   blas.h. */

struct { /* filled in by foreign.py */
  void (*potrf)(const char *, i64 *, T *, i64 *, i64 *);
  void (*getrf)(i64 *, i64 *, T *, i64 *, void *, i64 *);
  void (*trsm)(const char *, const char *, const char *, const char *, i64 *, i64 *, T *, const T *, i64 *, T *, i64 *);
} NAME(lapack);

FG_FUNCTION void NAME(lapack_cholesky)(const T *a, T *l, i64 count, i64 n) {
  for (i64 m = 0; m < count; m++, a += n * n, l += n * n) {
    i64 failed = 0;
    for (i64 i = 0; i < n; i++) {
      __builtin_memcpy(l + i * n, a + i * n, (i + 1) * sizeof(T));
      __builtin_memset(l + i * n + i + 1, 0, (n - i - 1) * sizeof(T));
    }
    NAME(lapack).potrf("U", &n, l, &n, &failed);
    if (failed) l[0] = (T){0};
  }
}

/* Transpose in cache-sized blocks. `to` may be `from`. */
FG_FUNCTION void NAME(transpose)(const T *from, T *to, i64 n) {
  enum { SIDE = 8 };
  for (i64 top = 0; top < n; top += SIDE)
    for (i64 left = 0; left <= top; left += SIDE)
      for (i64 i = top; i < top + SIDE && i < n; i++)
        for (i64 j = left; j < left + SIDE && j <= i; j++) {
          T below = from[i * n + j], above = from[j * n + i];
          to[i * n + j] = above, to[j * n + i] = below;
        }
}

/* LAPACK's pivot indices start at 1, so their second 32-bit word is zero only if they have 64 bits. */
FG_FUNCTION void NAME(lapack_lu)(const T *a, T *lu, i64 *order, void *scratch, i64 count, i64 n) {
  i32 *exchanges = scratch;
  for (i64 m = 0; m < count; m++, a += n * n, lu += n * n, order += n) {
    i64 singular;
    NAME(transpose)(a, lu, n);
    NAME(lapack).getrf(&n, &n, lu, &n, exchanges, &singular);
    NAME(transpose)(lu, lu, n);
    for (i64 i = 0; i < n; i++) order[i] = i;
    for (i64 i = 0, step = n > 1 && !exchanges[1] ? 2 : 1; i < n; i++) {
      i64 other = fg_within(exchanges[i * step] - 1, n), held = order[i];
      order[i] = order[other], order[other] = held;
    }
  }
}

FG_FUNCTION void NAME(trsm)(const T *a, T *x, i64 n, i64 k, i64 adjoint, i64 lower, i64 unit) {
  T one = {1};
  NAME(lapack).trsm("R", lower ? "U" : "L", adjoint ? "C" : "N", unit ? "U" : "N", &k, &n, &one, a, &n, x, &k);
}

FG_FUNCTION void NAME(lapack_triangular_solve)(const T *a, const T *b, T *x, i64 count, i64 n, i64 k, i64 adjoint,
                                               i64 lower, i64 unit) {
  __builtin_memcpy(x, b, count * n * k * sizeof(T));
  for (i64 m = 0; m < count; m++) NAME(trsm)(a + m * n * n, x + m * n * k, n, k, adjoint, lower, unit);
}

FG_FUNCTION void NAME(lapack_lu_solve)(const T *a, const T *b, const T *lu, const i64 *order, T *x, void *scratch,
                                       i64 count, i64 n, i64 k, i64 adjoint) {
  for (i64 m = 0; m < count; m++, b += n * k, x += n * k, lu += n * n, order += n) {
    T *solved = adjoint ? scratch : x;
    for (i64 i = 0; i < n; i++) __builtin_memcpy(solved + i * k, b + (adjoint ? i : order[i]) * k, k * sizeof(T));
    NAME(trsm)(lu, solved, n, k, adjoint, !adjoint, !adjoint);
    NAME(trsm)(lu, solved, n, k, adjoint, adjoint, adjoint);
    for (i64 i = 0; adjoint && i < n; i++) __builtin_memcpy(x + order[i] * k, solved + i * k, k * sizeof(T));
  }
}
