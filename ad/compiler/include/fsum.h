/* The sum of each row, rounded once, as Python's math.fsum gives it. */

/* The rounding error of sum = a + b (Knuth's TwoSum). */
FG_INLINE T NAME(sum_error)(T a, T b, T sum) {
  T from_b = sum - a;
  return (a - (sum - from_b)) + (b - from_b);
}

/* Shewchuk's method: the sum so far is held exactly, in parts that do not overlap, the smallest first. */
FG_FUNCTION T NAME(sum_in_parts)(const T *x, i64 n, T *parts, i64 *status) {
  T special = 0, infinite = 0;
  i64 count = 0;
  for (i64 i = 0; i < n; i++) {
    T term = x[i];
    if (!fg_isfinite(term)) {
      special += term, infinite += term == term ? term : 0, count = 0;
      continue;
    }
    i64 kept = 0;
    for (i64 j = 0; j < count; j++) {
      T part = parts[j], sum = term + part, error = fabs(term) < fabs(part) ? term - (sum - part) : part - (sum - term);
      if (error != 0) parts[kept++] = error;
      term = sum;
    }
    if (!fg_isfinite(term)) return *status = 1, NAN;
    if (term != 0) parts[kept++] = term;
    count = kept;
  }
  if (infinite != infinite) *status = 2;
  if (special != 0) return special;

  T total = 0, error = 0;
  while (count && error == 0) {
    T part = parts[--count], sum = total + part;
    error = part - (sum - total), total = sum;
  }
  /* The remaining parts break a rounding tie. */
  T beyond = total + 2 * error;
  return count && (error < 0) == (parts[count - 1] < 0) && beyond - total == 2 * error ? beyond : total;
}

/* The status is 1 after an overflow, and 2 if there are infinities of both signs. Most sums fit in two parts. */
FG_FUNCTION void NAME(fsum)(const T *x, T *out, i64 *status, T *parts, i64 rows, i64 n) {
  for (i64 row = 0; row < rows; row++, x += n) {
    T high = 0, low = 0, lost = 0, size = 0;
    for (i64 i = 0; i < n; i++) {
      T sum = high + x[i], error = NAME(sum_error)(high, x[i], sum), rest = low + error;
      lost += fabs(NAME(sum_error)(low, error, rest)), size += fabs(x[i]), high = sum, low = rest;
    }
    status[row] = 0;
    out[row] = lost == 0 && size < 1e308 ? high + low : NAME(sum_in_parts)(x, n, parts, status + row);
  }
}
