/* Helper kernels for calls of NVIDIA's libraries. They work for any dtype: an element is `words` 32-bit words. */

#define FG_EACH(at, count) for (i64 at = FG_THREAD; at < (count); at += FG_THREADS)

FG_GLOBAL void fg_duplicate(char *to, const char *from, i64 size) {
  fg_copy_together(to, from, size, FG_THREAD, FG_THREADS);
}

/* The addresses of the matrices of up to three stacks. */
FG_GLOBAL void fg_point(char **addresses, const i64 *offsets, i64 count, i64 stacks, char *a, char *b, char *c) {
  FG_EACH(at, stacks * count) addresses[at] = (at < count ? a : at < 2 * count ? b : c) + offsets[at];
}

FG_GLOBAL void fg_transpose(u32 *to, const u32 *from, i64 count, i64 n, i64 words) {
  FG_EACH(at, count * n * n) {
    i64 i = at / n % n, j = at % n;
    for (i64 w = 0; w < words; w++) to[at * words + w] = from[(at + (j - i) * (n - 1)) * words + w];
  }
}

/* Row i of each matrix comes from row order[i] or, with `inverse`, goes there. A row is `words` long. */
FG_GLOBAL void fg_permute(u32 *to, const u32 *from, const i64 *order, i64 count, i64 n, i64 words, i64 inverse) {
  FG_EACH(at, count * n * words) {
    i64 row = at / words, other = at + (fg_within(order[row], n) - row % n) * words;
    to[inverse ? other : at] = from[inverse ? at : other];
  }
}

/* Convert LAPACK's pivot indices, which start at 1, to a permutation: each row follows the swaps backwards. */
FG_GLOBAL void fg_order(i64 *order, const i32 *exchanges, i64 count, i64 n) {
  FG_EACH(at, count * n) {
    i32 row = at % n;
    const i32 *own = exchanges + (at - row);
    for (i32 k = n; k--;) row = row == k ? own[k] - 1 : row == own[k] - 1 ? k : row;
    order[at] = row;
  }
}

/* Zero the upper triangle of each factor, and also its diagonal if the factorisation failed. */
FG_GLOBAL void fg_keep_lower(u32 *factors, const i32 *failed, i64 count, i64 n, i64 words) {
  FG_EACH(at, count * n * n) {
    i64 i = at / n % n, j = at % n;
    if (j > i || (j == i && failed[at / n / n]))
      for (i64 w = 0; w < words; w++) factors[at * words + w] = 0;
  }
}

template <class T> FG_INLINE void fg_eigenvectors_as(T *to, T *values, const T *from, const i32 *failed, i64 count, i64 n, i64 is_complex, i64 row) {
  FG_EACH(at, count * n * n) {
    i64 i = at / n % n, j = at % n, column = at - i * n - j + j * n;
    T spoilt = failed[at / n / n] ? NAN : 1;
    if (!i) values[at / n / n * n + j] *= spoilt;
    if (!to) continue;
    if (!is_complex) to[at] = spoilt * from[column + i];
    else {
      const T *z = from + 2 * (column + i), *pivot = from + 2 * (column + row);
      T size = copysign(hypot(pivot[0], pivot[1]), pivot[0]), re = size ? pivot[0] / size : 1, im = size ? pivot[1] / size : 0;
      to[2 * at] = spoilt * (z[0] * re + z[1] * im), to[2 * at + 1] = i == row ? 0 : spoilt * (z[1] * re - z[0] * im);
    }
  }
}

/* Copy cuSOLVER's eigenvectors to C order, and rotate their phases to make one row real. LAPACK does that, and the
   derivative relies on it. A failed matrix gives NaN. A real number is `words` long. With a null `to`, there are only
   eigenvalues. */
FG_GLOBAL void fg_eigenvectors(char *to, char *values, const char *from, const i32 *failed, i64 count, i64 n, i64 words, i64 is_complex, i64 row) {
  if (words == 1) fg_eigenvectors_as((f32 *)to, (f32 *)values, (const f32 *)from, failed, count, n, is_complex, row);
  else fg_eigenvectors_as((f64 *)to, (f64 *)values, (const f64 *)from, failed, count, n, is_complex, row);
}

/* Divide real numbers by `divisor` or, with `is_root`, by its square root. A nonzero `row` is the length of each half
   spectrum. The first imaginary part of each is then zeroed, and with `is_even` the last too, as cuFFT requires. */
FG_GLOBAL void fg_scale(char *to, const char *from, i64 count, i64 words, i64 divisor, i64 is_root, i64 row, i64 is_even) {
  f64 factor = 1 / (is_root ? sqrt((f64)divisor) : divisor);
  FG_EACH(at, count) {
    bool is_ignored = row && (at % row == 1 || (is_even && at % row == row - 1));
    if (words == 1) ((f32 *)to)[at] = is_ignored ? 0 : ((const f32 *)from)[at] * (f32)factor;
    else ((f64 *)to)[at] = is_ignored ? 0 : ((const f64 *)from)[at] * factor;
  }
}

/* out[k] is the sum over j of a[start + k - j] * v[j], by a `group` of threads: one, or a warp. */
FG_GLOBAL void fg_convolve(const char *a, const char *v, char *out, i64 n, i64 m, i64 start, i64 length, i64 words, i64 group) {
  for (i64 k = FG_THREAD / group; k < length; k += FG_THREADS / group) {
    i64 at = start + k, end = at < m ? at + 1 : m, lane = threadIdx.x % group;
    f64 sum = 0;
    for (i64 j = (at >= n ? at - n + 1 : 0) + lane; j < end; j += group)
      sum += words == 1 ? ((const f32 *)a)[at - j] * ((const f32 *)v)[j] : ((const f64 *)a)[at - j] * ((const f64 *)v)[j];
    for (int distance = group / 2; distance; distance /= 2) sum += fg_from_lane(sum, distance);
    if (!lane && words == 1) ((f32 *)out)[k] = sum;
    if (!lane && words == 2) ((f64 *)out)[k] = sum;
  }
}
