/* Products with a CSR matrix whose indices were checked when its pattern was made. The dense operands have k columns. k
   == 1 has its own loops, which keep each row's scalar in a register. */

/* y = A x */
FG_FUNCTION void NAME(csr_product)(const T *data, const T *x, const i32 *indices, const i32 *indptr,
                                   T *__restrict y, i64 rows, i64 k) {
  for (i64 row = 0; row < rows; row++, y += k) {
    i64 start = indptr[row], end = indptr[row + 1];
    if (k == 1) {
      T sum = 0;
      for (i64 p = start; p < end; p++) sum += data[p] * x[indices[p]];
      *y = sum;
      continue;
    }
    for (i64 j = 0; j < k; j++) y[j] = 0;
    for (i64 p = start; p < end; p++)
      for (i64 j = 0; j < k; j++) y[j] += data[p] * x[indices[p] * k + j];
  }
}

/* y = A' x */
FG_FUNCTION void NAME(csr_transposed_product)(const T *data, const T *x, const i32 *indices, const i32 *indptr,
                                              T *__restrict y, i64 rows, i64 columns, i64 k) {
  for (i64 i = 0; i < columns * k; i++) y[i] = 0;
  for (i64 row = 0; row < rows; row++, x += k) {
    i64 start = indptr[row], end = indptr[row + 1];
    if (k == 1)
      for (i64 p = start; p < end; p++) y[indices[p]] += data[p] * *x;
    else
      for (i64 p = start; p < end; p++)
        for (i64 j = 0; j < k; j++) y[indices[p] * k + j] += data[p] * x[j];
  }
}

/* The entries of u v' at the stored positions. */
FG_FUNCTION void NAME(csr_sampled_product)(const T *u, const T *v, const i32 *indices, const i32 *indptr,
                                           T *__restrict out, i64 rows, i64 k) {
  for (i64 row = 0; row < rows; row++, u += k) {
    i64 start = indptr[row], end = indptr[row + 1];
    if (k == 1)
      for (i64 p = start; p < end; p++) out[p] = *u * v[indices[p]];
    else
      for (i64 p = start; p < end; p++) {
        T sum = 0;
        for (i64 j = 0; j < k; j++) sum += u[j] * v[indices[p] * k + j];
        out[p] = sum;
      }
  }
}
