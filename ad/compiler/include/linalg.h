/* Factorisations and solves for stacks of small real matrices in C order. None of them fails: a singular matrix
   gives a zero on the diagonal, and dividing by that gives infinities or NaN. */

/* Gaussian elimination in place, with partial pivoting: row i of L U is row order[i] of the matrix. Gives the
   sign of the permutation. `order` may be null. */
FG_FUNCTION T NAME(eliminate)(T *a, i64 *order, i64 n) {
  T sign = 1;
  for (i64 i = 0; order && i < n; i++) order[i] = i;
  for (i64 k = 0; k < n; k++) {
    i64 best = k;
    for (i64 i = k + 1; i < n; i++)
      if (fabs(a[i * n + k]) > fabs(a[best * n + k])) best = i;
    if (best != k) {
      for (i64 j = 0; j < n; j++) {
        T held = a[k * n + j];
        a[k * n + j] = a[best * n + j], a[best * n + j] = held;
      }
      if (order) {
        i64 held = order[k];
        order[k] = order[best], order[best] = held;
      }
      sign = -sign;
    }
    T pivot = a[k * n + k];
    for (i64 i = k + 1; pivot != 0 && i < n; i++) {
      T factor = a[i * n + k] /= pivot;
      for (i64 j = k + 1; j < n; j++) a[i * n + j] -= factor * a[k * n + j];
    }
  }
  return sign;
}

FG_FUNCTION void NAME(lu)(const T *a, T *lu, i64 *order, i64 count, i64 n) {
  for (i64 i = 0; i < count * n * n; i++) lu[i] = a[i];
  for (i64 m = 0; m < count; m++) NAME(eliminate)(lu + m * n * n, order + m * n, n);
}

FG_FUNCTION void NAME(slogdet)(const T *a, T *sign, T *size, void *scratch, i64 count, i64 n) {
  T *lu = (T *)scratch;
  for (i64 m = 0; m < count; m++, a += n * n) {
    for (i64 i = 0; i < n * n; i++) lu[i] = a[i];
    sign[m] = NAME(eliminate)(lu, 0, n), size[m] = 0;
    for (i64 i = 0; i < n; i++) {
      T pivot = lu[i * n + i];
      sign[m] = pivot == 0 || sign[m] == 0 ? 0 : pivot < 0 ? -sign[m] : sign[m];
      size[m] += log(fabs(pivot));
    }
  }
}

FG_FUNCTION void NAME(det)(const T *a, T *det, void *scratch, i64 count, i64 n) {
  for (i64 m = 0; m < count; m++, a += n * n) {
    T sign, size;
    NAME(slogdet)(a, &sign, &size, scratch, 1, n);
    det[m] = sign * exp(size);
  }
}

/* Overwrite the n rows of k columns in x by the solution of a triangular system whose entry (i, j) is
   a[i * down + j * across]. Row i of x lies at place[i], or at i if `place` is null. */
FG_FUNCTION void NAME(substitute)(const T *a, T *x, const i64 *place, i64 n, i64 k, i64 down, i64 across, i64 lower,
                                  i64 unit) {
  for (i64 step = 0; step < n; step++) {
    i64 i = lower ? step : n - 1 - step, first = lower ? 0 : i + 1, last = lower ? i : n;
    T *row = x + (place ? place[i] : i) * k;
    if (k == 1) { /* keeps the sum in a register */
      T sum = *row;
      for (i64 j = first; j < last; j++) sum -= a[i * down + j * across] * x[place ? place[j] : j];
      *row = sum;
    } else {
      for (i64 j = first; j < last; j++) {
        const T factor = a[i * down + j * across], *known = x + (place ? place[j] : j) * k;
        for (i64 c = 0; c < k; c++) row[c] -= factor * known[c];
      }
    }
    for (i64 c = 0; !unit && c < k; c++) row[c] /= a[i * (n + 1)];
  }
}

FG_FUNCTION void NAME(triangular_solve)(const T *a, const T *b, T *x, i64 count, i64 n, i64 k, i64 adjoint,
                                        i64 lower, i64 unit) {
  for (i64 i = 0; i < count * n * k; i++) x[i] = b[i];
  for (i64 m = 0; m < count; m++)
    NAME(substitute)(a + m * n * n, x + m * n * k, 0, n, k, adjoint ? 1 : n, adjoint ? n : 1, lower != adjoint, unit);
}

/* `a` is unused: it is an operand only so that derivatives can flow to it. */
FG_FUNCTION void NAME(lu_solve)(const T *a, const T *b, const T *lu, const i64 *order, T *x, i64 count, i64 n, i64 k,
                                i64 adjoint) {
  for (i64 m = 0; m < count; m++, b += n * k, x += n * k, lu += n * n, order += n) {
    for (i64 i = 0; i < n; i++)
      for (i64 c = 0; c < k; c++) x[(adjoint ? order[i] : i) * k + c] = b[(adjoint ? i : order[i]) * k + c];
    if (adjoint) {
      NAME(substitute)(lu, x, order, n, k, 1, n, 1, 0);
      NAME(substitute)(lu, x, order, n, k, 1, n, 0, 1);
    } else {
      NAME(substitute)(lu, x, 0, n, k, n, 1, 1, 1);
      NAME(substitute)(lu, x, 0, n, k, n, 1, 0, 0);
    }
  }
}

/* Reads the lower triangle. A pivot that is not positive leaves a zero on the diagonal. */
FG_FUNCTION void NAME(cholesky)(const T *a, T *l, i64 count, i64 n) {
  for (i64 m = 0; m < count; m++, a += n * n, l += n * n)
    for (i64 i = 0; i < n; i++) {
      for (i64 j = 0; j <= i; j++) {
        T sum = a[i * n + j];
        for (i64 k = 0; k < j; k++) sum -= l[i * n + k] * l[j * n + k];
        l[i * n + j] = j < i ? sum / l[j * n + j] : sum <= 0 ? 0 : sqrt(sum);
      }
      for (i64 j = i + 1; j < n; j++) l[i * n + j] = 0;
    }
}
