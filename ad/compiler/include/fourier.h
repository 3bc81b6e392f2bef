/* Fourier transforms. T is the real type. */

FG_INLINE T NAME(factor)(i64 divisor, i64 is_root) { return 1 / (is_root ? sqrt(divisor) : divisor); }

/* Transforms of any length, by the pocketfft loops behind np.fft. */
struct { /* filled in by foreign.py: fft, ifft, rfft for even and for odd lengths, and irfft */
  void (*loop)(char **arrays, const i64 *lengths, const i64 *strides, void *data);
  void *data;
} NAME(fourier)[5];

/* A row of x has `x_length` elements of `x_size` bytes, and likewise for y. The results are divided by `divisor` or,
   with `is_root`, by its square root. */
FG_FUNCTION void NAME(transform)(const void *x, void *y, i64 rows, i64 x_length, i64 x_size, i64 y_length, i64 y_size,
                                 i64 kind, i64 divisor, i64 is_root) {
  T factor = NAME(factor)(divisor, is_root);
  char *arrays[] = {(char *)x, (char *)&factor, y};
  i64 lengths[] = {rows, x_length, y_length}, strides[] = {x_length * x_size, 0, y_length * y_size, x_size, y_size};
  NAME(fourier)[kind].loop(arrays, lengths, strides, NAME(fourier)[kind].data);
}

/* Our own transforms, for lengths with no prime factor above 7. Each lane of a vector holds a different signal. The
   inverse transform is the forward one with the real and imaginary parts exchanged. */

#if defined(__AVX512F__)
#define WIDTH (512 / BITS)
#elif defined(__AVX__)
#define WIDTH (256 / BITS)
#else
#define WIDTH (128 / BITS)
#endif
#define VECTOR NAME(signals)
#define PAIR NAME(complex_signals)
#define ROOTS NAME(roots_of_unity)
typedef T VECTOR __attribute__((vector_size(WIDTH * sizeof(T)), aligned(sizeof(T))));
typedef struct { VECTOR re, im; } PAIR;

typedef struct ROOTS { struct ROOTS *next; i64 n, columns; T values[]; } ROOTS;
static ROOTS *NAME(kept_roots);

static __attribute__((destructor)) void NAME(free_roots)(void) {
  for (ROOTS *next; NAME(kept_roots); NAME(kept_roots) = next) next = NAME(kept_roots)->next, __builtin_free(NAME(kept_roots));
}

/* Twiddle factors exp(-2 pi i k / n), for k < n or, with `columns`, for k = row * column in a table of n elements. They
   are cached until the program is unloaded. If that allocation fails, they are written to `spare`. */
static __attribute__((noinline)) const T *NAME(roots)(i64 n, i64 columns, T *spare) {
  for (ROOTS *kept = __atomic_load_n(&NAME(kept_roots), __ATOMIC_ACQUIRE); kept; kept = kept->next)
    if (kept->n == n && kept->columns == columns) return kept->values;
  ROOTS *own = __builtin_malloc(sizeof(ROOTS) + 2 * n * sizeof(T));
  T *values = own ? own->values : spare;
  for (i64 i = 0; i < n; i++) {
    const i64 k = columns ? i / columns * (i % columns) : i, quarters = (8 * k + n) / (2 * n);
    const f64 angle = 1.5707963267948966 * (4 * k - quarters * n) / n, c = cos(angle), s = sin(angle);
    const f64 turns[] = {c, -s, -c, s};
    values[2 * i] = turns[quarters & 3], values[2 * i + 1] = turns[(quarters + 1) & 3];
  }
  if (!own) return values;
  own->n = n, own->columns = columns, own->next = 0;
  while (!__atomic_compare_exchange_n(&NAME(kept_roots), &own->next, own, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {}
  return values;
}

/* The even or odd elements of a and b concatenated or, with `zips`, the first or second half of their interleaving. */
FG_INLINE VECTOR NAME(shuffled)(VECTOR a, VECTOR b, int zips, int second) {
  typedef SIGNED_BITS indices __attribute__((vector_size(sizeof(VECTOR))));
  static const union { SIGNED_BITS each[16]; indices all; } count = {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
  const indices from = zips ? (count.all >> 1) + (count.all & 1) * WIDTH + second * WIDTH / 2 : 2 * count.all + second;
#ifdef __clang__
  VECTOR result;
  FG_UNROLL for (int i = 0; i < WIDTH; i++) result[i] = from[i] < WIDTH ? a[from[i] % WIDTH] : b[from[i] % WIDTH];
  return result;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

/* Transpose a WIDTH by WIDTH block. Input rows from `from_rows` on repeat the last, and only `to_rows` rows are
   stored. */
static __attribute__((noinline)) void NAME(transpose_square)(const T *from, i64 from_step, i64 from_rows, T *to, i64 to_step,
                                                             i64 to_rows) {
  VECTOR a[WIDTH], b[WIDTH];
  FG_UNROLL for (int i = 0; i < WIDTH; i++) a[i] = *(const VECTOR *)(from + (i < from_rows ? i : from_rows - 1) * from_step);
  FG_UNROLL for (int round = 0; round < __builtin_ctz(WIDTH); round++) {
    FG_UNROLL for (int i = 0; i < WIDTH; i++) b[i] = NAME(shuffled)(a[i / 2], a[i / 2 + WIDTH / 2], 1, i % 2);
    FG_UNROLL for (int i = 0; i < WIDTH; i++) a[i] = b[i];
  }
  FG_UNROLL for (int i = 0; i < WIDTH; i++)
    if (i < to_rows) *(VECTOR *)(to + i * to_step) = a[i];
}

/* Load rows of `length` real numbers into the lanes, one row per lane. store_rows is the inverse. */
static void NAME(load_rows)(const T *x, PAIR *lanes, i64 rows, i64 length) {
  T *to = (T *)lanes;
  for (i64 j = 0; length < WIDTH && j < length * WIDTH; j++) to[j] = j % WIDTH < rows ? x[j % WIDTH * length + j / WIDTH] : 0;
  for (i64 j = 0; length >= WIDTH && j < length; j += WIDTH) {
    const i64 at = j + WIDTH <= length ? j : length - WIDTH;
    NAME(transpose_square)(x + at, length, rows, to + at * WIDTH, WIDTH, WIDTH);
  }
}

static void NAME(store_rows)(const PAIR *lanes, T *y, i64 rows, i64 length) {
  const T *from = (const T *)lanes;
  for (i64 j = 0; length < WIDTH && j < length * WIDTH; j++)
    if (j % WIDTH < rows) y[j % WIDTH * length + j / WIDTH] = from[j];
  for (i64 j = 0; length >= WIDTH && j < length; j += WIDTH) {
    const i64 at = j + WIDTH <= length ? j : length - WIDTH;
    NAME(transpose_square)(from + at * WIDTH, WIDTH, WIDTH, y + at, length, rows);
  }
}

/* Load up to WIDTH columns of n complex rows into the lanes, one column per lane. store_columns is the inverse. */
static __attribute__((noinline)) void NAME(load_columns)(const T *x, PAIR *lanes, i64 n, i64 columns) {
  PAIR padded = {0};
  for (i64 j = 0; j < n; j++, x += 2 * columns) {
    const PAIR own = *(const PAIR *)(columns < WIDTH ? __builtin_memcpy(&padded, x, 2 * columns * sizeof(T)) : x);
    lanes[j] = (PAIR){NAME(shuffled)(own.re, own.im, 0, 0), NAME(shuffled)(own.re, own.im, 0, 1)};
  }
}

static __attribute__((noinline)) void NAME(store_columns)(const PAIR *lanes, T *y, i64 n, i64 columns) {
  PAIR padded;
  for (i64 j = 0; j < n; j++, y += 2 * columns) {
    const VECTOR re = lanes[j].re, im = lanes[j].im;
    *(columns < WIDTH ? &padded : (PAIR *)y) = (PAIR){NAME(shuffled)(re, im, 1, 0), NAME(shuffled)(re, im, 1, 1)};
    if (columns < WIDTH) __builtin_memcpy(y, &padded, 2 * columns * sizeof(T));
  }
}

FG_INLINE PAIR NAME(plus)(PAIR a, PAIR b) { return (PAIR){a.re + b.re, a.im + b.im}; }
FG_INLINE PAIR NAME(minus)(PAIR a, PAIR b) { return (PAIR){a.re - b.re, a.im - b.im}; }
FG_INLINE PAIR NAME(times_minus_i)(PAIR a) { return (PAIR){a.im, -a.re}; }
FG_INLINE PAIR NAME(turned)(PAIR a, const T *w) { return (PAIR){a.re * w[0] - a.im * w[1], a.re * w[1] + a.im * w[0]}; }

/* The transform of p elements, in place. Root k of order p is at w + k * step. */
FG_INLINE void NAME(butterfly)(int p, PAIR *z, const T *w, i64 step) {
  PAIR sums[4], gaps[4];
  if (p % 2 == 0) {
    FG_UNROLL for (int k = 0; k < p / 2; k++) sums[k] = NAME(plus)(z[k], z[k + p / 2]), gaps[k] = NAME(minus)(z[k], z[k + p / 2]);
    z[0] = sums[0], z[1] = gaps[0];
    if (p == 2) return;
    z[0] = NAME(plus)(sums[0], sums[1]), z[1] = NAME(plus)(gaps[0], NAME(times_minus_i)(gaps[1]));
    z[2] = NAME(minus)(sums[0], sums[1]), z[3] = NAME(minus)(gaps[0], NAME(times_minus_i)(gaps[1]));
    return;
  }
  const PAIR first = z[0];
  FG_UNROLL for (int k = 1; k <= p / 2; k++)
    sums[k] = NAME(plus)(z[k], z[p - k]), gaps[k] = NAME(minus)(z[k], z[p - k]), z[0] = NAME(plus)(z[0], sums[k]);
  FG_UNROLL for (int j = 1; j <= p / 2; j++) {
    PAIR even = first, odd = {0};
    FG_UNROLL for (int k = 1; k <= p / 2; k++) {
      const T *root = w + j * k % p * step;
      even.re += root[0] * sums[k].re, even.im += root[0] * sums[k].im;
      odd.re -= root[1] * gaps[k].im, odd.im += root[1] * gaps[k].re;
    }
    z[j] = NAME(plus)(even, odd), z[p - j] = NAME(minus)(even, odd);
  }
}

/* One pass of Stockham's method, over `done` interleaved signals of p * left elements. */
FG_INLINE void NAME(pass)(int p, const PAIR *restrict from, PAIR *restrict to, i64 done, i64 left, const T *w, i64 step) {
  for (i64 j = 0; j < left; j++)
    for (i64 q = 0; q < done; q++) {
      PAIR z[7];
      FG_UNROLL for (int k = 0; k < p; k++) z[k] = from[q + done * (j + k * left)];
      NAME(butterfly)(p, z, w, step * done * left);
      if (j) FG_UNROLL for (int k = 1; k < p; k++) z[k] = NAME(turned)(z[k], w + j * k * done * step);
      FG_UNROLL for (int k = 0; k < p; k++) to[q + done * (p * j + k)] = z[k];
    }
}

FG_INLINE void NAME(rescale)(PAIR *z, i64 n, T factor, i64 exchanges) {
  for (i64 j = 0; j < n && (exchanges || factor != 1); j++)
    z[j] = exchanges ? (PAIR){z[j].im * factor, z[j].re * factor} : (PAIR){z[j].re * factor, z[j].im * factor};
}

/* The transform of `a`, times a factor. Returns whichever of `a` and `b` holds the result. */
static __attribute__((noinline)) PAIR *NAME(stockham)(PAIR *a, PAIR *b, i64 n, const T *w, i64 step, i64 inverse, T factor) {
  NAME(rescale)(a, n, 1, inverse);
  for (i64 done = 1, left = n; left > 1;) {
    if (left % 4 == 0) NAME(pass)(4, a, b, done, left /= 4, w, step), done *= 4;
    else if (left % 2 == 0) NAME(pass)(2, a, b, done, left /= 2, w, step), done *= 2;
    else if (left % 3 == 0) NAME(pass)(3, a, b, done, left /= 3, w, step), done *= 3;
    else if (left % 5 == 0) NAME(pass)(5, a, b, done, left /= 5, w, step), done *= 5;
    else NAME(pass)(7, a, b, done, left /= 7, w, step), done *= 7;
    PAIR *held = a;
    a = b, b = held;
  }
  NAME(rescale)(a, n, factor, inverse);
  return a;
}

/* A real signal of 2 h elements is transformed as h complex ones. This converts their transform to twice the first h +
   1 elements of the real signal's transform, or back with `inverse`, and multiplies by a factor. It works in place on
   `lanes` signals; each element holds the lanes' real parts, and then their imaginary parts. */
FG_INLINE void NAME(untangle)(T *z, int lanes, i64 h, const T *w, i64 inverse, T factor) {
  for (int l = 0; l < lanes; l++)
    if (inverse) z[lanes + l] = z[(2 * h + 1) * lanes + l] = 0;
    else z[2 * h * lanes + l] = z[l], z[(2 * h + 1) * lanes + l] = z[lanes + l];
  for (i64 k = 0; 2 * k <= h; k++) {
    T *own = z + 2 * k * lanes, *mirror = z + 2 * (h - k) * lanes;
    const T c = w[2 * k + 1], s = inverse ? w[2 * k] : -w[2 * k];
    FG_SIMD for (int l = 0; l < lanes; l++) {
      const T even_re = own[l] + mirror[l], even_im = own[lanes + l] - mirror[lanes + l];
      const T re = own[l] - mirror[l], im = own[lanes + l] + mirror[lanes + l], odd_re = re * c - im * s, odd_im = re * s + im * c;
      mirror[l] = (even_re - odd_re) * factor, mirror[lanes + l] = (odd_im - even_im) * factor;
      own[l] = (even_re + odd_re) * factor, own[lanes + l] = (even_im + odd_im) * factor;
    }
  }
}

FG_INLINE PAIR *NAME(aligned_lanes)(void *scratch) { return (PAIR *)((char *)scratch + -(u64)scratch % 64); }

/* Transform each row, with one row per lane. With `is_real`, n must be even. */
FG_FUNCTION void NAME(transform_rows)(const void *x, void *y, void *scratch, i64 rows, i64 n, i64 is_real, i64 inverse,
                                      i64 divisor, i64 is_root) {
  const i64 h = is_real ? n / 2 : n, x_length = 2 * (h + (is_real && inverse)), y_length = 2 * (h + (is_real && !inverse));
  PAIR *a = NAME(aligned_lanes)(scratch), *b = a + h + 1;
  const T *w = NAME(roots)(n, 0, (T *)(b + h + 1)), factor = NAME(factor)(divisor, is_root);
  for (i64 row = 0; row < rows; row += WIDTH) {
    NAME(load_rows)((const T *)x + row * x_length, a, rows - row, x_length);
    if (is_real && inverse) NAME(untangle)((T *)a, WIDTH, h, w, 1, factor);
    PAIR *z = NAME(stockham)(a, b, h, w, 2 * n / h, inverse, is_real ? 1 : factor);
    if (is_real && !inverse) NAME(untangle)((T *)z, WIDTH, h, w, 0, factor / 2);
    NAME(store_rows)(z, (T *)y + row * y_length, rows - row, y_length);
  }
}

/* The last group of columns overlaps the one before. */
FG_INLINE i64 NAME(first_column)(i64 c, i64 columns) { return c && c + WIDTH > columns ? columns - WIDTH : c; }

/* Transform each column of a stack of complex matrices, with one column per lane. */
FG_FUNCTION void NAME(transform_columns)(const void *x, void *y, void *scratch, i64 count, i64 n, i64 columns, i64 inverse,
                                         i64 divisor, i64 is_root) {
  PAIR *a = NAME(aligned_lanes)(scratch), *b = a + n;
  const T *w = NAME(roots)(n, 0, (T *)(b + n)), factor = NAME(factor)(divisor, is_root);
  for (i64 m = 0; m < count; m++)
    for (i64 c = 0; c < columns; c += WIDTH) {
      const i64 at = 2 * (m * n * columns + NAME(first_column)(c, columns));
      NAME(load_columns)((const T *)x + at, a, n, columns);
      NAME(store_columns)(NAME(stockham)(a, b, n, w, 2, inverse, factor), (T *)y + at, n, columns);
    }
}

/* Each row as a matrix of `height` rows, by the four-step method (Bailey, 1990): transforms of its columns, twiddle
   factors, a transposition, and transforms of the columns again. With `is_real`, n is even. */
FG_FUNCTION void NAME(transform_long)(const void *x, void *y, void *scratch, i64 rows, i64 n, i64 height, i64 is_real,
                                      i64 inverse, i64 divisor, i64 is_root) {
  const i64 h = is_real ? n / 2 : n, columns = h / height;
  T *middle = (T *)NAME(aligned_lanes)(scratch), *half = middle + 2 * h;
  PAIR *a = NAME(aligned_lanes)(middle + 6 * n + 2), *b = a + height;
  const T *twiddles = NAME(roots)(h, columns, middle + 4 * n + 2), *circle = is_real ? NAME(roots)(n, 0, half + n + 2) : 0;
  for (i64 row = 0; row < rows; row++) {
    const T *from = (const T *)x + row * 2 * (h + (is_real && inverse)), *w = NAME(roots)(height, 0, (T *)(b + height));
    T *to = (T *)y + row * 2 * (h + (is_real && !inverse));
    if (is_real && inverse) from = __builtin_memcpy(half, from, (n + 2) * sizeof(T)), NAME(untangle)(half, 1, h, circle, 1, 1);
    for (i64 c = 0; c < columns; c += WIDTH) {
      const i64 at = NAME(first_column)(c, columns);
      NAME(load_columns)(from + 2 * at, a, height, columns);
      PAIR *z = NAME(stockham)(a, b, height, w, 2, inverse, 1), *t = z == a ? b : a;
      NAME(load_columns)(twiddles + 2 * at, t, height, columns);
      for (i64 j = 1; j < height; j++) {
        const VECTOR re = t[j].re, im = inverse ? -t[j].im : t[j].im;
        z[j] = (PAIR){z[j].re * re - z[j].im * im, z[j].re * im + z[j].im * re};
      }
      NAME(store_rows)(z, middle + 2 * at * height, columns - at, 2 * height);
    }
    NAME(transform_columns)(middle, to, a, 1, columns, height, inverse, divisor, is_root);
    if (is_real && !inverse) NAME(untangle)(to, 1, h, circle, 0, 0.5);
  }
}

#undef WIDTH
#undef VECTOR
#undef PAIR
#undef ROOTS
