/* c = a b + beta c for large matrices, where beta is 0 or 1. A matrix whose form is 'T' is stored by columns. */

FG_FUNCTION void NAME(gemm)(fg_context *context, char a_form, char b_form, i64 m, i64 n, i64 k, const T *a, i64 lda,
                            const T *b, i64 ldb, T *c, i64 ldc, T beta) {
  enum { DEPTH = 64, WIDTH = 32 };
  const i64 am = a_form == 'N' ? lda : 1, ak = a_form == 'N' ? 1 : lda;
  const i64 bk = b_form == 'N' ? ldb : 1, bn = b_form == 'N' ? 1 : ldb;
  T panel[DEPTH][WIDTH];
  for (i64 j = 0; j < n; j += WIDTH)
    for (i64 first = 0; first < k; first += DEPTH) {
      const i64 depth = k - first < DEPTH ? k - first : DEPTH, width = n - j < WIDTH ? n - j : WIDTH;
      for (i64 p = 0; p < depth; p++)
        for (int q = 0; q < WIDTH; q++) panel[p][q] = q < width ? b[(first + p) * bk + (j + q) * bn] : 0;
      for (i64 i = 0; i < m; i++) {
        T sums[WIDTH] = {0}, *row = c + i * ldc + j;
        for (i64 p = 0; p < depth; p++)
          for (int q = 0; q < WIDTH; q++) sums[q] += a[i * am + (first + p) * ak] * panel[p][q];
        for (int q = 0; q < width; q++) row[q] = first || beta ? row[q] + sums[q] : sums[q];
      }
    }
}
