/* The first position of the largest or smallest element in each row. A NaN wins, as in NumPy. */

FG_FUNCTION void NAME(argmax)(const T *x, i64 *out, i64 rows, i64 n) {
  for (i64 row = 0; row < rows; row++, x += n) {
    i64 best = 0;
    for (i64 i = 1; i < n && x[best] == x[best]; i++)
      if (!(x[i] <= x[best])) best = i;
    out[row] = best;
  }
}

FG_FUNCTION void NAME(argmin)(const T *x, i64 *out, i64 rows, i64 n) {
  for (i64 row = 0; row < rows; row++, x += n) {
    i64 best = 0;
    for (i64 i = 1; i < n && x[best] == x[best]; i++)
      if (!(x[i] >= x[best])) best = i;
    out[row] = best;
  }
}
