/* c = a b, or c += a b, by Fortran's gemm. It sees rows as columns, so it is asked for b' a'. */

FG_FUNCTION void NAME(gemm)(fg_context *context, char a_form, char b_form, int m, int n, int k, const T *a, int lda,
                            const T *b, int ldb, T *c, int ldc, T beta) {
  typedef void gemm(char *, char *, int *, int *, int *, T *, const T *, int *, const T *, int *, T *, T *, int *);
  T alpha = 1;
  ((gemm *)context->blas[BITS == 64])(&b_form, &a_form, &n, &m, &k, &alpha, b, &ldb, a, &lda, &beta, c, &ldc);
}
