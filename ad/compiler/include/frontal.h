/* Sparse factors L D U without pivoting, and solves with them. primitives/fronts.py describes the plan's streams. */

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

/* Eliminate the first w pivots of an m by m front, by Crout's method. The rest of it becomes its update. */
FG_FUNCTION void NAME(frontal_eliminate)(T *front, T *upper, T *lower, i64 w, i64 m) {
  for (i64 k = 0; k < w; k++) {
    T *row = upper + k * m, *column = lower + k * m;
    for (i64 j = 0; j < m; j++) row[j] = front[k * m + j], column[j] = front[j * m + k];
    NAME(frontal_update)(row, lower + k, upper, k, k, m);
    NAME(frontal_update)(column, upper + k, lower, k, k + 1, m);
    const T inverse = 1 / row[k];
    FG_SIMD for (i64 j = k + 1; j < m; j++) column[j] *= inverse;
  }
  for (i64 i = w; i < m; i++) NAME(frontal_update)(front + i * m, lower + i, upper, w, w, m);
  for (i64 k = 0; k < w; k++) {
    T *row = upper + k * m;
    const T inverse = row[k] = 1 / row[k];
    FG_SIMD for (i64 j = k + 1; j < m; j++) row[j] *= inverse;
  }
}

FG_FUNCTION void NAME(frontal_factors)(const T *entries, const i32 *plan, T *factors, void *scratch, i64 fronts,
                                       i64 stack_size) {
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
        for (i64 j = 0; j < size; j++) row[places[j]] += given[j];
      }
    }
    NAME(frontal_eliminate)(front, factors, factors + w * m, w, m);
    for (i64 i = w; i < m; i++, update += m - w) {
      FG_SIMD for (i64 j = w; j < m; j++) update[j - w] = front[i * m + j];
    }
    factors += 2 * w * m;
  }
}

/* The entries are an operand only for the sake of derivatives. */
FG_FUNCTION void NAME(frontal_solve)(const T *entries, const T *b, const T *factors, const i32 *plan, T *x,
                                     void *scratch, i64 n, i64 fronts, i64 adjoint) {
  T *own = (T *)scratch;
  for (i64 i = 0; i < n; i++) x[i] = b[i];
  for (i64 f = 0; f < fronts; f++) {
    const i64 w = plan[0], m = plan[1];
    const i32 *rows = plan + 2;
    const T *panel = factors + (adjoint ? 0 : w * m);
    for (i64 j = 0; j < m; j++) own[j] = x[rows[j]];
    for (i64 k = 0; k < w; k++, panel += m) {
      const T known = own[k];
      FG_SIMD for (i64 j = k + 1; j < m; j++) own[j] -= known * panel[j];
      own[k] = known * factors[k * m + k];
    }
    for (i64 j = 0; j < m; j++) x[rows[j]] = own[j];
    plan += m + 4, factors += 2 * w * m;
  }
  for (i64 f = 0; f < fronts; f++) {
    const i64 w = plan[-2], m = plan[-1];
    plan -= m + 4, factors -= 2 * w * m;
    const i32 *rows = plan + 2;
    for (i64 j = 0; j < m; j++) own[j] = x[rows[j]];
    for (i64 k = w - 1; k >= 0; k--) {
      const T *row = factors + (adjoint ? w * m : 0) + k * m;
      T sum = 0;
#pragma omp simd reduction(+ : sum)
      for (i64 j = k + 1; j < m; j++) sum += row[j] * own[j];
      x[rows[k]] = own[k] -= sum;
    }
  }
}
