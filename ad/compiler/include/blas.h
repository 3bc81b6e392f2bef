/* c = a b, or c += a b, by Fortran's gemm. That is column-major, so it computes b' a'. Its integers have 32 or 64 bits,
   depending on how SciPy was built; on a little-endian machine a small i64 reads the same as either. */

FG_FUNCTION void NAME(gemm)(fg_context *context, char a_form, char b_form, i64 m, i64 n, i64 k, const T *a, i64 lda,
                            const T *b, i64 ldb, T *c, i64 ldc, T beta) {
  _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "BLAS is called with little-endian integers");
  typedef void gemm(char *, char *, i64 *, i64 *, i64 *, T *, const T *, i64 *, const T *, i64 *, T *, T *, i64 *);
  T alpha = 1;
  ((gemm *)context->blas[BITS == 64])(&b_form, &a_form, &n, &m, &k, &alpha, b, &ldb, a, &lda, &beta, c, &ldc);
}
