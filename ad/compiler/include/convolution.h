/* out[k] is the sum over j of a[start + k - j] * v[j], for vectors of n and m elements. */
FG_FUNCTION void NAME(convolution)(const T *a, const T *v, T *out, i64 n, i64 m, i64 start, i64 length) {
  if (n < m) {
    const T *longer = v;
    i64 count = m;
    v = a, m = n, a = longer, n = count;
  }
  if (m < 16) { /* a short kernel: vectorise along the result */
    for (i64 k = 0; k < length; k++) out[k] = 0;
    for (i64 j = 0; j < m; j++) {
      i64 first = j > start ? j - start : 0, end = n + j - start < length ? n + j - start : length;
      for (i64 k = first; k < end; k++) out[k] += a[start + k - j] * v[j];
    }
    return;
  }
  for (i64 k = 0; k < length; k++) { /* eight sums, which vectorise and keep long float32 sums accurate */
    i64 at = start + k, j = at >= n ? at - n + 1 : 0, end = at < m ? at + 1 : m;
    T sums[8] = {0, 0, 0, 0, 0, 0, 0, 0}, total = 0;
    for (; j + 8 <= end; j += 8)
      for (int lane = 0; lane < 8; lane++) sums[lane] += a[at - j - lane] * v[j + lane];
    for (; j < end; j++) total += a[at - j] * v[j];
    for (int lane = 0; lane < 8; lane++) total += sums[lane];
    out[k] = total;
  }
}
