/* Matrix products in registers, on vectors of LANES elements. Every size and stride is a constant where these are
   inlined, so each product gets loops of its own shape; products.py chooses the tiles. */

typedef T NAME(vector) __attribute__((vector_size(LANES * sizeof(T)), aligned(sizeof(T))));
#define VECTOR NAME(vector)

/* Keep x in a register. Otherwise GCC reloads it for each row, and the loads take longer than the arithmetic. */
FG_INLINE VECTOR NAME(in_register)(VECTOR x) {
#if !defined(__clang__) && (LANES * BITS == 256 && defined(__AVX__) || LANES * BITS == 512 && defined(__AVX512F__))
  __asm__("" : "+v"(x));
#endif
  return x;
}

/* `rows` rows and `width` vectors of c. A tile too small to hide the latency sums k in `ways` interleaved parts. */
FG_INLINE void NAME(tile)(int rows, int width, int ways, i64 k, const T *a, i64 am, i64 ak, const T *b, i64 bk,
                          T *c, i64 cm, i64 cn, int add) {
  FG_CONTRACT
  VECTOR sums[24];
  FG_UNROLL for (int s = 0; s < ways * rows * width; s++) sums[s] = (VECTOR){0};
  _Pragma("GCC unroll 1") for (i64 p = 0; p < k; p += ways) {
    VECTOR row[8];
    FG_UNROLL for (int s = 0; s < ways * width; s++)
      row[s] = NAME(in_register)(*(const VECTOR *)(b + (p + s / width) * bk + s % width * LANES));
    FG_UNROLL for (int s = 0; s < ways * rows * width; s++)
      sums[s] += a[s / width % rows * am + (p + s / width / rows) * ak] * row[s / width / rows * width + s % width];
  }
  FG_UNROLL for (int s = ways * rows * width - 1; s >= rows * width; s--) sums[s - rows * width] += sums[s];
  if (cn == 1) {
    FG_UNROLL for (int s = 0; s < rows * width; s++) {
      VECTOR *out = (VECTOR *)(c + s / width * cm + s % width * LANES);
      *out = add ? *out + sums[s] : sums[s];
    }
    return;
  }
  T spilled[24 * LANES];
  FG_UNROLL for (int s = 0; s < rows * width; s++) *(VECTOR *)(spilled + s * LANES) = sums[s];
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < width * LANES; j++)
      c[i * cm + j * cn] = add ? c[i * cm + j * cn] + spilled[i * width * LANES + j] : spilled[i * width * LANES + j];
}

/* `count` panels of `width` vectors each. With `packed`, a panel of b is first copied there, row by row. */
FG_INLINE void NAME(panels)(int rows, int width, int ways, T *packed, i64 m, i64 k, i64 count, const T *a, i64 am, i64 ak,
                            const T *b, i64 bk, i64 bn, T *c, i64 cm, i64 cn, int add) {
  const int columns = width * LANES;
  _Pragma("GCC unroll 1") for (i64 j = 0; j < count; j++, b += columns * bn, c += columns * cn) {
    if (packed)
      _Pragma("GCC unroll 1") for (i64 p = 0; p < k; p++)
        FG_SIMD for (int q = 0; q < columns; q++) packed[p * columns + q] = b[p * bk + q * bn];
    const T *panel = packed ? packed : b;
    i64 step = packed ? columns : bk, whole = m - m % rows;
    _Pragma("GCC unroll 1") for (i64 i = 0; i < whole; i += rows)
      NAME(tile)(rows, width, ways, k, a + i * am, am, ak, panel, step, c + i * cm, cm, cn, add);
    if (m % rows) NAME(tile)(m % rows, width, ways, k, a + whole * am, am, ak, panel, step, c + whole * cm, cm, cn, add);
  }
}

FG_INLINE T NAME(total)(VECTOR x) {
  enum { PART = LANES < 4 ? LANES : 16 / sizeof(T) };
  typedef T part __attribute__((vector_size(PART * sizeof(T))));
  union { VECTOR whole; part parts[LANES / PART]; } split = {x};
  part sum = split.parts[0];
  FG_UNROLL for (int i = 1; i < LANES / PART; i++) sum += split.parts[i];
  return PART == 1 ? sum[0] : PART == 2 ? sum[0] + sum[1 % PART] : (sum[0] + sum[2 % PART]) + (sum[1 % PART] + sum[3 % PART]);
}

/* Dot products of `rows` rows of a at a time, which divides m, with each column of b. Both are contiguous along k. */
FG_INLINE void NAME(dots)(int rows, int ways, i64 m, i64 n, i64 k, const T *a, i64 am, const T *b, i64 bn,
                          T *c, i64 cm, i64 cn, int add) {
  FG_CONTRACT
  const i64 whole = k - k % (ways * LANES);
  _Pragma("GCC unroll 1") for (i64 i = 0; i < m; i += rows)
    _Pragma("GCC unroll 1") for (i64 j = 0; j < n; j++) {
      const T *x = a + i * am, *y = b + j * bn;
      VECTOR sums[8];
      FG_UNROLL for (int s = 0; s < ways * rows; s++) sums[s] = (VECTOR){0};
      for (i64 p = 0; p < whole; p += ways * LANES)
        FG_UNROLL for (int s = 0; s < ways * rows; s++)
          sums[s] += *(const VECTOR *)(x + s % rows * am + p + s / rows * LANES) * *(const VECTOR *)(y + p + s / rows * LANES);
      FG_UNROLL for (int s = ways * rows - 1; s >= rows; s--) sums[s - rows] += sums[s];
      FG_UNROLL for (int r = 0; r < rows; r++) {
        T sum = NAME(total)(sums[r]), *out = c + (i + r) * cm + j * cn;
        for (i64 p = whole; p < k; p++) sum += x[r * am + p] * y[p];
        *out = add ? *out + sum : sum;
      }
    }
}

#undef VECTOR
