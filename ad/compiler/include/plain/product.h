/* Matrix products: c = a b, or c += a b. Each matrix has a stride for its rows and one for its columns. */

/* `count` panels of `width * LANES` columns each. */
FG_INLINE void NAME(panels)(int rows, int width, int ways, T *packed, i64 m, i64 k, i64 count, const T *a, i64 am, i64 ak,
                            const T *b, i64 bk, i64 bn, T *c, i64 cm, i64 cn, int add) {
  const int columns = width * LANES;
  for (i64 j = 0; j < count; j++, b += j < count ? columns * bn : 0, c += j < count ? columns * cn : 0)
    for (i64 i = 0; i < m; i++) {
      T sums[24 * LANES];
      for (int q = 0; q < columns; q++) sums[q] = 0;
      for (i64 p = 0; p < k; p++)
        for (int q = 0; q < columns; q++) sums[q] += a[i * am + p * ak] * b[p * bk + q * bn];
      for (int q = 0; q < columns; q++) c[i * cm + q * cn] = add ? c[i * cm + q * cn] + sums[q] : sums[q];
    }
}

/* The rows of a and the columns of b are contiguous. */
FG_INLINE void NAME(dots)(int rows, int ways, i64 m, i64 n, i64 k, const T *a, i64 am, const T *b, i64 bn,
                          T *c, i64 cm, i64 cn, int add) {
  for (i64 i = 0; i < m; i++)
    for (i64 j = 0; j < n; j++) {
      const T *x = a + i * am, *y = b + j * bn;
      T sums[LANES] = {0}, sum = 0;
      for (i64 p = 0; p < k - k % LANES; p += LANES)
        for (int q = 0; q < LANES; q++) sums[q] += x[p + q] * y[p + q];
      for (int q = 0; q < LANES; q++) sum += sums[q];
      for (i64 p = k - k % LANES; p < k; p++) sum += x[p] * y[p];
      c[i * cm + j * cn] = add ? c[i * cm + j * cn] + sum : sum;
    }
}
