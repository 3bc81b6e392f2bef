/* Multifrontal sparse L D U factorisation without pivoting, and its solves. primitives/fronts.py describes the plan. */

/* row[j] -= sum over k < count of weights[k * m] * panel[k * m + j], for start <= j < m. */
FG_FUNCTION void NAME(frontal_update)(T *__restrict row, const T *weights, const T *__restrict panel, i64 count,
                                      i64 start, i64 m) {
  for (; count >= 4; count -= 4, weights += 4 * m, panel += 4 * m) {
    const T a = weights[0], b = weights[m], c = weights[2 * m], d = weights[3 * m];
    FG_SIMD for (i64 j = start; j < m; j++)
      row[j] = row[j] - a * panel[j] - b * panel[m + j] - c * panel[2 * m + j] - d * panel[3 * m + j];
  }
  for (; count; count--, weights += m, panel += m) {
    const T a = *weights;
    FG_SIMD for (i64 j = start; j < m; j++) row[j] -= a * panel[j];
  }
}

/* The same update for `height` rows, where row i uses weights + i. Four rows at a time keep their sums in registers. */
FG_FUNCTION void NAME(frontal_update_rows)(T *rows, const T *weights, const T *panel, i64 height, i64 count, i64 start,
                                           i64 m) {
  enum { HEIGHT = 4, WIDTH = 16 };
  for (; height >= HEIGHT && m >= WIDTH && count; height -= HEIGHT, rows += HEIGHT * m, weights += HEIGHT)
    for (i64 j = start; j < m; j += WIDTH) {
      const i64 left = j + WIDTH <= m ? j : m - WIDTH; /* the last tile overlaps the one before */
      T sums[HEIGHT][WIDTH] = {{0}};
      for (i64 k = 0; k < count; k++)
        FG_UNROLL for (int i = 0; i < HEIGHT; i++)
          FG_UNROLL for (int c = 0; c < WIDTH; c++) sums[i][c] += weights[k * m + i] * panel[k * m + left + c];
      for (int i = 0; i < HEIGHT; i++)
        FG_SIMD for (int c = 0; c < WIDTH; c++) rows[i * m + left + c] -= c >= (int)(j - left) ? sums[i][c] : 0;
    }
  for (; height; height--, rows += m, weights++) NAME(frontal_update)(rows, weights, panel, count, start, m);
}

/* Eliminate the first w pivots of an m by m front, by Crout's method. The trailing block becomes the update matrix.
   Only the upper triangle of a `symmetric` front is used. */
FG_FUNCTION void NAME(frontal_eliminate)(T *front, T *upper, T *lower, i64 w, i64 m, i64 symmetric) {
  enum { DEPTH = 64 }; /* pivots whose rows stay in the cache together */
  for (i64 j = 0; j < w * m; j++) upper[j] = front[j];
  for (i64 k = 0; k < w; k++)
    for (i64 j = 0; j < m; j++) lower[k * m + j] = symmetric ? 0 : front[j * m + k];
  for (i64 k = 0; k < w; k++) {
    const i64 first = k - k % 4, height = w - k < 4 ? w - k : 4;
    T *row = upper + k * m, *column = lower + k * m;
    if (k == first) NAME(frontal_update_rows)(row, lower + k, upper, height, k, k, m);
    if (k == first && !symmetric) NAME(frontal_update_rows)(column, upper + k, lower, height, k, k, m);
    NAME(frontal_update)(row, lower + first * m + k, upper + first * m, k - first, k, m);
    if (!symmetric) NAME(frontal_update)(column, upper + first * m + k, lower + first * m, k - first, k + 1, m);
    const T inverse = 1 / row[k], *unscaled = symmetric ? row : column;
    FG_SIMD for (i64 j = k + 1; j < m; j++) column[j] = unscaled[j] * inverse;
  }
  for (i64 k = 0; k < w; k += DEPTH)
    for (i64 i = w; i < m; i += 4)
      NAME(frontal_update_rows)(front + i * m, lower + k * m + i, upper + k * m, m - i < 4 ? m - i : 4,
                                w - k < DEPTH ? w - k : DEPTH, symmetric ? i : w, m);
  for (i64 k = 0; k < w; k++) {
    T *row = upper + k * m;
    const T inverse = row[k] = 1 / row[k];
    FG_SIMD for (i64 j = k + 1; j < m; j++) row[j] *= inverse;
  }
}

/* Symmetric factors leave out L, which is the transpose of U. */
FG_FUNCTION void NAME(frontal_factors)(const T *entries, const i32 *plan, T *factors, void *scratch, i64 fronts,
                                       i64 stack_size, i64 symmetric) {
  T *stack = (T *)scratch, *front = stack + stack_size;
  for (; fronts; fronts--) {
    i64 w = plan[0], m = plan[1], count = plan[2], children = plan[3];
    T *update = stack + plan[4];
    FG_SIMD for (i64 i = 0; i < m * m; i++) front[i] = 0;
    for (plan += 5; count; count--, plan += 2) front[plan[1]] += entries[plan[0]];
    for (; children; children--, plan += 2 + plan[0]) {
      const i64 size = plan[0];
      const i32 *places = plan + 2;
      const T *given = stack + plan[1];
      for (i64 i = 0; i < size; i++, given += size) {
        T *row = front + places[i] * m;
        for (i64 j = symmetric ? i : 0; j < size; j++) row[places[j]] += given[j];
      }
    }
    NAME(frontal_eliminate)(front, factors, factors + w * m, w, m, symmetric);
    for (i64 i = w; i < m; i++, update += m - w) {
      FG_SIMD for (i64 j = symmetric ? i : w; j < m; j++) update[j - w] = front[i * m + j];
    }
    factors += (2 - symmetric) * w * m;
  }
}

/* `entries` is unused: it is an operand only so that derivatives can flow to it. */
FG_FUNCTION void NAME(frontal_solve)(const T *entries, const T *b, const T *factors, const i32 *plan, T *x,
                                     void *scratch, i64 n, i64 fronts, i64 adjoint, i64 symmetric) {
  T *own = (T *)scratch;
  for (i64 i = 0; i < n; i++) x[i] = b[i];
  for (i64 f = 0; f < fronts; f++) {
    const i64 w = plan[0], m = plan[1];
    const i32 *rows = plan + 2;
    const T *panel = factors + (adjoint || symmetric ? 0 : w * m);
    for (i64 j = 0; j < m; j++) own[j] = x[rows[j]];
    for (i64 k = 0; k < w; k++, panel += m) {
      const T known = own[k];
      FG_SIMD for (i64 j = k + 1; j < m; j++) own[j] -= known * panel[j];
      own[k] = known * factors[k * m + k];
    }
    for (i64 j = 0; j < m; j++) x[rows[j]] = own[j];
    plan += m + 4, factors += (2 - symmetric) * w * m;
  }
  for (i64 f = 0; f < fronts; f++) {
    const i64 w = plan[-2], m = plan[-1];
    plan -= m + 4, factors -= (2 - symmetric) * w * m;
    const i32 *rows = plan + 2;
    for (i64 j = 0; j < m; j++) own[j] = x[rows[j]];
    for (i64 k = w - 1; k >= 0; k--) {
      const T *row = factors + (adjoint && !symmetric ? w * m : 0) + k * m;
      T sum = 0;
      FG_SIMD_SUMS(sum) for (i64 j = k + 1; j < m; j++) sum += row[j] * own[j];
      x[rows[k]] = own[k] -= sum;
    }
  }
}
