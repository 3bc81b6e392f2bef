/* Without LAPACK, large real matrices use the routines for small ones, which are included above as plain_*. */

FG_FUNCTION void NAME(lapack_cholesky)(const T *a, T *l, i64 count, i64 n) { NAME(plain_cholesky)(a, l, count, n); }

FG_FUNCTION void NAME(lapack_lu)(const T *a, T *lu, i64 *order, void *scratch, i64 count, i64 n) {
  NAME(plain_lu)(a, lu, order, count, n);
}

FG_FUNCTION void NAME(lapack_triangular_solve)(const T *a, const T *b, T *x, i64 count, i64 n, i64 k, i64 adjoint,
                                               i64 lower, i64 unit) {
  NAME(plain_triangular_solve)(a, b, x, count, n, k, adjoint, lower, unit);
}

FG_FUNCTION void NAME(lapack_lu_solve)(const T *a, const T *b, const T *lu, const i64 *order, T *x, void *scratch,
                                       i64 count, i64 n, i64 k, i64 adjoint) {
  NAME(plain_lu_solve)(a, b, lu, order, x, count, n, k, adjoint);
}
