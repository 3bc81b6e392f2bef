/* Cumulative operations along rows. A NaN propagates, as in NumPy. */

FG_FUNCTION void NAME(running_add)(const T *x, T *out, i64 rows, i64 n) {
  for (i64 row = 0; n && row < rows; row++, x += n, out += n) {
    T total = out[0] = x[0];
    for (i64 i = 1; i < n; i++) out[i] = total += x[i];
  }
}

FG_FUNCTION void NAME(running_multiply)(const T *x, T *out, i64 rows, i64 n) {
  for (i64 row = 0; n && row < rows; row++, x += n, out += n) {
    T total = out[0] = x[0];
    for (i64 i = 1; i < n; i++) out[i] = total *= x[i];
  }
}

FG_FUNCTION void NAME(running_maximum)(const T *x, T *out, i64 rows, i64 n) {
  for (i64 row = 0; n && row < rows; row++, x += n, out += n) {
    T best = out[0] = x[0];
    for (i64 i = 1; i < n; i++) out[i] = best = best >= x[i] || best != best ? best : x[i];
  }
}

FG_FUNCTION void NAME(running_minimum)(const T *x, T *out, i64 rows, i64 n) {
  for (i64 row = 0; n && row < rows; row++, x += n, out += n) {
    T best = out[0] = x[0];
    for (i64 i = 1; i < n; i++) out[i] = best = best <= x[i] || best != best ? best : x[i];
  }
}

/* out[i] = a[i] * out[i - 1] + b[i] from a start of zero, where zero times anything is zero. */
FG_FUNCTION void NAME(recurrence)(const T *a, const T *b, T *out, i64 rows, i64 n) {
  for (i64 row = 0; row < rows; row++, a += n, b += n, out += n) {
    T last = 0;
    for (i64 i = 0; i < n; i++) out[i] = last = last == 0 || a[i] == 0 ? b[i] : a[i] * last + b[i];
  }
}
