/* The part of cuBLAS that flatgrad calls, with the signatures and argument checks of NVIDIA's documentation. */
#include <stddef.h>

enum { INVALID_VALUE = 7 };
static int has_workspace;

int cublasCreate_v2(void **handle) { *handle = &has_workspace; return 0; }
int cublasSetStream_v2(void *handle, void *stream) { return has_workspace = 0; }
int cublasSetWorkspace_v2(void *handle, void *workspace, size_t size) { return !(has_workspace = size > 0); }

#define GEMM(name, T)                                                                                                 \
  int name(void *handle, int ta, int tb, int m, int n, int k, const T *alpha, const T *a, int lda, long long sa,      \
           const T *b, int ldb, long long sb, const T *beta, T *c, int ldc, long long sc, int count) {                \
    if (handle != &has_workspace || !has_workspace || lda < (ta ? k : m) || ldb < (tb ? n : k) || ldc < m)            \
      return INVALID_VALUE;                                                                                           \
    for (; count--; a += sa, b += sb, c += sc)                                                                        \
      for (int j = 0; j < n; j++)                                                                                     \
        for (int i = 0; i < m; i++) {                                                                                 \
          double sum = 0;                                                                                             \
          for (int p = 0; p < k; p++) sum += a[ta ? p + i * lda : i + p * lda] * b[tb ? j + p * ldb : p + j * ldb];   \
          c[i + j * ldc] = *alpha * sum + (*beta ? *beta * c[i + j * ldc] : 0);                                       \
        }                                                                                                             \
    return 0;                                                                                                         \
  }

GEMM(cublasSgemmStridedBatched, float)
GEMM(cublasDgemmStridedBatched, double)
