/* Sorting and searching along rows. NaN counts as larger than every number, as in NumPy. */

FG_INLINE b8 NAME(before)(T a, T b) { return (a < b) | ((b != b) & (a == a)); }

/* An order-preserving integer key. Both zeros have the same key, and so do all NaNs. */
FG_INLINE u64 NAME(key)(T x) {
  if ((T)0.5 == 0) return (u64)(i64)x ^ (u64)((T)-1 < 0) << 63;
  union { T real; UNSIGNED bits; } own = {(T)(x + 0)};
  const u64 bits = (u64)own.bits << (64 - BITS);
  return (x != x ? ~0ULL : bits ^ ((u64)((i64)bits >> 63) | 1ULL << 63)) >> (64 - BITS);
}

#ifndef FG_NETWORK
#define FG_NETWORK

/* Batcher's bitonic network, for integers below 2^61. They are reinterpreted as floats, which have the same order,
   because every processor has a vector minimum for floats. They lie in rows of eight, and the sorted order runs down
   each column in turn, so that nearly all comparisons are between whole rows. */
typedef union { u64 bits; f64 real; } fg_word;
FG_INLINE f64 fg_packed(u64 bits) { fg_word word = {bits | 1ULL << 61}; return word.real; }
FG_INLINE u64 fg_unpacked(f64 real) { fg_word word; word.real = real; return word.bits ^ 1ULL << 61; }

FG_INLINE void fg_order_rows(f64 *restrict low, f64 *restrict high) {
  FG_SIMD for (int c = 0; c < 8; c++) {
    const f64 a = low[c], b = high[c];
    low[c] = a < b ? a : b, high[c] = b < a ? a : b;
  }
}

/* Compare and exchange column c of one row with column c ^ flip of another row, or of the same one. */
FG_INLINE void fg_order_columns(f64 *first, f64 *second, int flip, int top) {
  f64 a[8], b[8], low[8], high[8];
  FG_UNROLL for (int c = 0; c < 8; c++) a[c] = first[c], b[c] = second[c ^ flip];
  FG_UNROLL for (int c = 0; c < 8; c++) low[c] = a[c] < b[c] ? a[c] : b[c], high[c] = b[c] < a[c] ? a[c] : b[c];
  FG_UNROLL for (int c = 0; c < 8; c++) first[c] = c & top ? high[c] : low[c];
  FG_UNROLL for (int c = 0; c < 8; c++) second[c] = c & top ? high[c ^ flip] : low[c ^ flip];
}

/* Sort the bitonic runs of 2 * distance rows, going through the cache once for all the short distances. */
FG_FUNCTION void fg_clean(f64 *a, i64 rows, i64 distance) {
  const i64 block = rows < 256 ? rows : 256;
  for (i64 start = 0; start < rows; start += block)
    for (i64 d = distance; d; d /= 2)
      for (i64 k = 0, pairs = start & (2 * d - 1) ? 0 : d > block / 2 ? d : block / 2; k < pairs; k++) {
        f64 *row = a + 8 * (start + k + (k & -d));
        fg_order_rows(row, row + 8 * d);
      }
}

FG_INLINE void fg_merge_columns(f64 *a, i64 rows, int width) {
  for (i64 r = 0; r < rows / 2; r++) fg_order_columns(a + 8 * r, a + 8 * (rows - 1 - r), 2 * width - 1, width);
  for (i64 r = 0; r < rows; r++)
    FG_UNROLL for (int d = 2; d; d /= 2)
      if (d < width) fg_order_columns(a + 8 * r, a + 8 * r, d, d);
  fg_clean(a, rows, rows / 2);
}

/* Sort the n packed words in `a`, and write them to `out` as integers. The capacity of `a` must be n rounded up to a
   power of two, and at least 16. */
FG_FUNCTION void fg_sort_words(f64 *a, i64 *out, i64 n) {
  i64 rows = 2;
  while (8 * rows < n) rows *= 2;
  for (i64 i = n; i < 8 * rows; i++) a[i] = INFINITY;
  for (i64 d = 1; d < rows; d *= 2) {
    for (i64 k = 0; k < rows / 2; k++) fg_order_rows(a + 8 * (k + (k & -d)), a + 8 * ((k + (k & -d)) ^ (2 * d - 1)));
    fg_clean(a, rows, d / 2);
  }
  fg_merge_columns(a, rows, 1), fg_merge_columns(a, rows, 2), fg_merge_columns(a, rows, 4);
  for (i64 c = 0, i = 0; i < n; c++)
    for (i64 r = 0; r < rows && i < n; r++) out[i++] = (i64)fg_unpacked(a[8 * r + c]);
}

FG_INLINE int fg_bit_length(u64 x) {
  int length = 0;
  FG_UNROLL for (int step = 32; step; step /= 2) length += x >> length >> step ? step : 0;
  return length + (x != 0);
}
#endif

/* Sorts words that pack the leading bits of each key with its index. Runs that tie are then sorted by the remaining
   bits. */
FG_FUNCTION void NAME(argsort_by_network)(const T *x, i64 *out, f64 *words, i64 n) {
  u64 least = ~0ULL, most = 0;
  for (i64 i = 0; (T)0.5 == 0 && i < n; i++) {
    const u64 key = NAME(key)(x[i]);
    least = key < least ? key : least, most = key > most ? key : most;
  }
  if ((T)0.5 != 0) least = 0, most = ~0ULL >> (64 - BITS);
  const int width = fg_bit_length(n - 1), excess = fg_bit_length(most - least) + width - 61, cut = excess > 0 ? excess : 0;
  const i64 position = (1LL << width) - 1;
  FG_SIMD for (i64 i = 0; i < n; i++) words[i] = fg_packed((NAME(key)(x[i]) - least) >> cut << width | i);
  fg_sort_words(words, out, n);
  for (i64 end = 1; cut && end < n; end++) {
    if ((out[end] ^ out[end - 1]) > position) continue;
    const i64 start = end - 1, head = out[start];
    b8 is_sorted = 1;
    for (; end < n && (out[end] ^ head) <= position; end++)
      is_sorted &= !NAME(before)(x[out[end] & position], x[out[end - 1] & position]);
    if (is_sorted) continue;
    for (i64 i = start; i < end; i++) {
      const i64 own = out[i] & position;
      words[i - start] = fg_packed(((NAME(key)(x[own]) - least) & ((1ULL << cut) - 1)) << width | own);
    }
    fg_sort_words(words, out + start, end - start);
  }
  FG_SIMD for (i64 i = 0; i < n; i++) out[i] &= position;
}

/* A stable argsort, for n up to 2^29. In a short row, each element's rank is found by counting. */
FG_FUNCTION void NAME(argsort)(const T *x, i64 *out, void *scratch, i64 rows, i64 n) {
  for (i64 row = 0; row < rows; row++, x += n, out += n) {
    u64 *keys = (u64 *)scratch;
    if (n > 16) {
      NAME(argsort_by_network)(x, out, (f64 *)scratch, n);
      continue;
    }
    FG_SIMD for (i64 i = 0; i < n; i++) keys[i] = NAME(key)(x[i]);
    for (i64 i = 0; i < n; i++) {
      i64 rank = 0;
      FG_SIMD_SUMS(rank) for (i64 j = 0; j < n; j++) rank += (keys[j] < keys[i]) | ((keys[j] == keys[i]) & (j < i));
      out[rank] = i;
    }
  }
}

/* Branchless binary search. The searches of a block are interleaved, which hides the latency of their loads. */
FG_INLINE void NAME(search_block)(const T *table, const T *x, i64 *out, i64 n, int count, i64 right) {
  i64 found[8] = {0};
  for (i64 length = n; length; length /= 2) {
    const i64 half = (length + 1) / 2;
    FG_UNROLL for (int i = 0; i < count; i++) {
      const T entry = table[found[i] + half - 1];
      found[i] += half & -(i64)(right ? entry <= x[i] : entry < x[i]);
    }
  }
  FG_UNROLL for (int i = 0; i < count; i++) out[i] = found[i];
}

/* Interpolation search: guess each position as if the table were evenly spaced, for as long as most guesses are right.
   Returns the number of values done. */
FG_INLINE i64 NAME(search_evenly)(const T *table, const T *x, i64 *out, i64 n, i64 count, i64 right) {
  const f64 first = (f64)table[0], last = (f64)(n - 2), density = (f64)(n - 1) / ((f64)table[n - 1] - first);
  i64 i = 0;
  for (i64 misses = 0; i + 8 <= count && misses <= 1 + i / 64; i += 8) {
    b8 hits = 1;
    for (i64 j = i; j < i + 8; j++) {
      const f64 place = ((f64)x[j] - first) * density, positive = place > 0 ? place : 0;
      const i64 guess = (i64)(positive < last ? positive : last);
      const i64 passed = right ? (table[guess] <= x[j]) + (table[guess + 1] <= x[j]) : (table[guess] < x[j]) + (table[guess + 1] < x[j]);
      out[j] = guess + passed, hits &= (passed == 1) | (guess + passed == 0) | (guess + passed == n);
    }
    if (!hits) NAME(search_block)(table, x + i, out + i, n, 8, right), misses++;
  }
  return i;
}

FG_FUNCTION void NAME(searchsorted)(const T *table, const T *x, i64 *out, i64 n, i64 count, i64 right) {
  i64 i = n > 16 ? NAME(search_evenly)(table, x, out, n, count, right) : 0;
  for (; i + 8 <= count; i += 8) {
    const i64 last = i ? out[i - 1] : 0;
    b8 stays = last > 0 && last < n && last == out[i - 2]; /* common when the queries are sorted */
    if (stays) FG_UNROLL for (int j = 0; j < 8; j++) stays &= (table[last - 1] < x[i + j]) & (x[i + j] < table[last]), out[i + j] = last;
    if (!stays) NAME(search_block)(table, x + i, out + i, n, 8, right);
  }
  for (; i < count; i++) NAME(search_block)(table, x + i, out + i, n, 1, right);
  i64 nans = 0;
  FG_SIMD_SUMS(nans) for (i64 j = 0; j < count; j++) nans += x[j] != x[j];
  if (!nans) return;
  i64 numbers = n;
  while (!right && numbers && table[numbers - 1] != table[numbers - 1]) numbers--;
  for (i = 0; i < count; i++) out[i] = x[i] != x[i] ? numbers : out[i];
}
