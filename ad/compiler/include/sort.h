/* Sorting and searching along rows. NaN counts as larger than every number, as in NumPy. */

FG_FUNCTION b8 NAME(before)(T a, T b) { return a < b || (b != b && a == a); }

/* A stable merge sort of positions. Short runs are sorted by insertion first. */
FG_FUNCTION void NAME(argsort)(const T *x, i64 *out, void *scratch, i64 rows, i64 n) {
  const i64 run = 8;
  for (i64 row = 0; row < rows; row++, x += n, out += n) {
    i64 *from = out, *to = (i64 *)scratch;
    for (i64 i = 0; i < n; i++) {
      i64 j = i;
      for (; j % run && NAME(before)(x[i], x[from[j - 1]]); j--) from[j] = from[j - 1];
      from[j] = i;
    }
    for (i64 width = run; width < n; width *= 2) {
      for (i64 start = 0; start < n; start += 2 * width) {
        i64 middle = start + width < n ? start + width : n, end = middle + width < n ? middle + width : n;
        i64 i = start, j = middle, k = start;
        while (i < middle && j < end) {
          i64 right = NAME(before)(x[from[j]], x[from[i]]);
          to[k++] = from[right ? j : i];
          j += right, i += 1 - right;
        }
        while (i < middle) to[k++] = from[i++];
        while (j < end) to[k++] = from[j++];
      }
      i64 *held = from;
      from = to, to = held;
    }
    for (i64 i = 0; from != out && i < n; i++) out[i] = from[i];
  }
}

FG_FUNCTION void NAME(searchsorted)(const T *table, const T *x, i64 *out, i64 n, i64 count, i64 right) {
  for (i64 i = 0; i < count; i++) {
    i64 low = 0, high = n;
    while (low < high) {
      i64 middle = low + (high - low) / 2;
      if (right ? !NAME(before)(x[i], table[middle]) : NAME(before)(table[middle], x[i])) low = middle + 1;
      else high = middle;
    }
    out[i] = low;
  }
}
