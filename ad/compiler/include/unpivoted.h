/* What scipy/sparse/unpivoted.py calls: frontal.h's factors of a CSR matrix, and solves whose residual is checked. */

#define EPSILON (BITS == 64 ? 0x1p-52 : 0x1p-23)

typedef struct {
  i64 n, fronts, stack_size;
  const i32 *indices, *indptr, *assembly, *sweep;
  const i64 *diagonal, *mirror; /* positions of each row's diagonal entry and each entry's transpose, or null */
} analysis;

/* Whether the two triangles differ by no more than the rounding errors of Cholesky's method would make them. */
static int is_symmetric(const analysis *a, const T *data) {
  for (i64 i = 0; a->mirror && i < a->n; i++)
    for (i64 p = a->indptr[i]; p < a->indptr[i + 1] && a->indices[p] < i; p++) {
      const f64 gap = (data[p] - data[a->mirror[p]]) / EPSILON;
      const f64 square = gap / data[a->diagonal[i]] * (gap / data[a->diagonal[a->indices[p]]]);
      if (gap && !(fabs(square) <= 16)) return 0;
    }
  return a->mirror != 0;
}

/* Gives whether the factors are symmetric, or -1 if a pivot has cancelled so far that the matrix may be singular. */
i64 fg_factor(const analysis *a, const T *data, T *factors, T *scratch) {
  const i64 symmetric = is_symmetric(a, data);
  NAME(frontal_factors)(data, a->assembly, factors, scratch, a->fronts, a->stack_size, symmetric);
  const i32 *plan = a->sweep;
  for (i64 f = 0; f < a->fronts; f++) {
    const i64 w = plan[0], m = plan[1];
    for (i64 k = 0; k < w; k++)
      if (!(fabs(factors[k * m + k] * data[a->diagonal[plan[2 + k]]]) * EPSILON < 0x1p-12)) return -1;
    plan += m + 4, factors += (2 - symmetric) * w * m;
  }
  return symmetric;
}

/* r = b - A x. Returns whether the componentwise backward error is within a few roundings (Oettli and Prager, 1964).
   Each |x[i]| is increased by the rounding error of the largest, so that tiny elements do not fail the test. */
static int is_solved(const analysis *a, const T *data, const T *b, const T *x, T *r, T *bound, i64 adjoint) {
  T least = 0;
  for (i64 i = 0; i < a->n; i++) r[i] = b[i], bound[i] = fabs(b[i]), least = fabs(x[i]) > least ? fabs(x[i]) : least;
  least *= EPSILON;
  for (i64 i = 0; i < a->n; i++) {
    T sum = 0, size = 0;
    for (i64 p = a->indptr[i]; p < a->indptr[i + 1]; p++) {
      const i64 j = a->indices[p];
      if (adjoint) r[j] -= data[p] * x[i], bound[j] += fabs(data[p]) * (fabs(x[i]) + least);
      else sum += data[p] * x[j], size += fabs(data[p]) * (fabs(x[j]) + least);
    }
    r[i] -= sum, bound[i] += size;
  }
  for (i64 i = 0; i < a->n; i++)
    if (!(fabs(r[i]) <= 8 * EPSILON * bound[i] && bound[i] < INFINITY)) return 0;
  return 1;
}

/* For k right-hand sides, one after another, with iterative refinement. Gives whether all were solved. */
i64 fg_solve(const analysis *a, const T *data, const T *factors, const T *b, T *x, T *scratch, i64 k, i64 adjoint,
             i64 symmetric) {
  const i64 n = a->n;
  T *residual = scratch + n, *step = scratch + 2 * n;
  for (; k; k--, b += n, x += n) {
    NAME(frontal_solve)(data, b, factors, a->sweep, x, scratch, n, a->fronts, adjoint, symmetric);
    for (int refinements = 0; !is_solved(a, data, b, x, residual, step, adjoint); refinements++) {
      if (refinements == 2) return 0;
      NAME(frontal_solve)(data, residual, factors, a->sweep, step, scratch, n, a->fronts, adjoint, symmetric);
      for (i64 i = 0; i < n; i++) x[i] += step[i];
    }
  }
  return 1;
}
