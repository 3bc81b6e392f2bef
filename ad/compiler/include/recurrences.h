/* Gaussian elimination with partial pivoting on a band matrix in LAPACK's layout, for n rows of k right-hand sides.
   Row i of the work space holds the columns from i - lower to i + lower + upper. */
FG_FUNCTION void NAME(banded_solve)(const T *band, const T *b, T *x, i64 *singular, void *scratch, i64 n, i64 k,
                                    i64 lower, i64 upper) {
  const i64 reach = lower + upper, step = lower + reach;
  T *a = (T *)scratch + lower; /* entry (i, j) is a[i * step + j] */
  for (i64 i = 0; i < n; i++)
    for (i64 d = -lower; d <= reach; d++)
      a[i * step + i + d] = d <= upper && i + d >= 0 && i + d < n ? band[(upper - d) * n + i + d] : 0;
  for (i64 i = 0; i < n * k; i++) x[i] = b[i];
  *singular = 0;
  for (i64 j = 0; j < n; j++) {
    i64 best = j;
    for (i64 d = 1; d <= lower && j + d < n; d++)
      if (fabs(a[(j + d) * step + j]) > fabs(a[best * step + j])) best = j + d;
    T *row = a + j * step + j;
    if (best != j) {
      for (i64 d = 0; d <= reach; d++) {
        T held = row[d];
        row[d] = a[best * step + j + d], a[best * step + j + d] = held;
      }
      for (i64 c = 0; c < k; c++) {
        T held = x[j * k + c];
        x[j * k + c] = x[best * k + c], x[best * k + c] = held;
      }
    }
    *singular |= row[0] == 0;
    for (i64 below = 1; below <= lower && j + below < n; below++) {
      T *other = row + below * step, factor = other[0] / row[0];
      for (i64 d = 1; d <= reach; d++) other[d] -= factor * row[d];
      for (i64 c = 0; c < k; c++) x[(j + below) * k + c] -= factor * x[j * k + c];
    }
  }
  for (i64 j = n - 1; j >= 0; j--) {
    const T *row = a + j * step + j;
    for (i64 d = reach < n - 1 - j ? reach : n - 1 - j; d > 0; d--)
      for (i64 c = 0; c < k; c++) x[j * k + c] -= row[d] * x[(j + d) * k + c];
    for (i64 c = 0; c < k; c++) x[j * k + c] /= row[0];
  }
}

/* y[i] = x[i] - a[0] y[i - 1] - ... - a[m - 1] y[i - m], along each of `count` rows of n elements. */
FG_FUNCTION void NAME(feedback)(const T *a, const T *x, T *y, i64 count, i64 n, i64 m) {
  for (i64 row = 0; row < count; row++, x += n, y += n)
    for (i64 i = 0; i < n; i++) {
      T sum = x[i];
      for (i64 j = m < i ? m : i; j > 0; j--) sum -= a[j - 1] * y[i - j];
      y[i] = sum;
    }
}
