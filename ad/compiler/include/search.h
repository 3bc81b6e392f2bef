/* The first position of the largest or smallest element in each row. A NaN wins, as in NumPy. */

FG_INLINE b8 NAME(beats)(T x, T best, int is_max) { return (is_max ? !(x <= best) : !(x >= best)) & (best == best); }

/* Blocks are compared with vector instructions. Only the block with the winner is then scanned in order. */
FG_INLINE i64 NAME(extreme_position)(const T *x, i64 n, int is_max) {
  enum { WIDTH = 32, BLOCK = 4 * WIDTH };
  i64 position = 0, start = 0, winner = -1;
  T best = x[0];
  for (; start + BLOCK <= n; start += BLOCK) {
    int wins = 0;
    FG_SIMD_SUMS(wins) for (int i = 0; i < BLOCK; i++) wins += is_max ? !(x[start + i] <= best) : !(x[start + i] >= best);
    if (!wins || best != best) continue;
    T own[WIDTH];
    FG_SIMD for (int i = 0; i < WIDTH; i++) own[i] = x[start + i];
    for (int j = WIDTH; j < BLOCK; j += WIDTH) {
      FG_SIMD for (int i = 0; i < WIDTH; i++) own[i] = NAME(beats)(x[start + j + i], own[i], is_max) ? x[start + j + i] : own[i];
    }
    FG_UNROLL for (int half = WIDTH / 2; half; half /= 2)
      FG_SIMD for (int i = 0; i < half; i++) own[i] = NAME(beats)(own[half + i], own[i], is_max) ? own[half + i] : own[i];
    best = own[0], winner = start;
  }
  if (winner >= 0)
    for (position = winner; x[position] != best && x[position] == x[position];) position++;
  if (best != best) return position;
  b8 has_nan = 0;
  for (i64 i = start; i < n; i++) {
    const b8 wins = is_max ? x[i] > best : x[i] < best;
    position += (i - position) & -(i64)wins, has_nan |= x[i] != x[i];
    best = is_max ? (x[i] > best ? x[i] : best) : (x[i] < best ? x[i] : best);
  }
  if (has_nan)
    for (position = start; x[position] == x[position];) position++;
  return position;
}

FG_FUNCTION void NAME(argmax)(const T *x, i64 *out, i64 rows, i64 n) {
  for (i64 row = 0; row < rows; row++) out[row] = NAME(extreme_position)(x + row * n, n, 1);
}

FG_FUNCTION void NAME(argmin)(const T *x, i64 *out, i64 rows, i64 n) {
  for (i64 row = 0; row < rows; row++) out[row] = NAME(extreme_position)(x + row * n, n, 0);
}
