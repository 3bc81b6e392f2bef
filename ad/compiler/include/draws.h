/* Draws from NumPy's and Python's generators, whose state is an array of words; primitives/draws.py has its layout.
   The distributions are NumPy's own, so the stream is exactly the one that Python would get. */

typedef struct { /* NumPy's bitgen_t */
  void *words;
  u64 (*next_64)(void *);
  u32 (*next_32)(void *);
  f64 (*next_double)(void *);
  u64 (*next_raw)(void *);
} fg_bits;

struct { /* filled in by foreign.py */
  f64 (*normal)(fg_bits *), (*exponential)(fg_bits *), (*gamma)(fg_bits *, f64);
  i64 (*poisson)(fg_bits *, f64), (*binomial)(fg_bits *, f64, i64, void *);
  void (*bounded)(fg_bits *, u64, u64, i64, _Bool, u64 *);
} NAME(draws);

enum { FG_HAS_GAUSS, FG_GAUSS, FG_HAS_HALF, FG_HALF, FG_PCG_STATE, FG_PCG_STEP = 6, FG_PCG_WORDS = 8 };
enum { FG_MT_PLACE = 2, FG_MT_KEY, FG_MT_SIZE = 624, FG_MT_WORDS = FG_MT_KEY + FG_MT_SIZE };

/* O'Neill's PCG XSL RR 128/64. */
FG_FUNCTION u64 fg_pcg_64(void *words) {
  u64 *s = (u64 *)words + FG_PCG_STATE, *step = (u64 *)words + FG_PCG_STEP;
  __uint128_t factor = (__uint128_t)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645;
  __uint128_t next = ((__uint128_t)s[1] << 64 | s[0]) * factor + ((__uint128_t)step[1] << 64 | step[0]);
  u64 low = s[0] = next, high = s[1] = next >> 64, mixed = low ^ high, turn = high >> 58;
  return mixed >> turn | mixed << (-turn & 63);
}

FG_FUNCTION u32 fg_pcg_32(void *words) {
  u64 *w = words;
  if (!(w[FG_HAS_HALF] ^= 1)) return w[FG_HALF];
  u64 both = fg_pcg_64(w);
  w[FG_HALF] = both >> 32;
  return both;
}

FG_FUNCTION f64 fg_pcg_double(void *words) { return (i64)(fg_pcg_64(words) >> 11) * 0x1p-53; }

/* Matsumoto and Nishimura's MT19937. */
static void fg_mt_twist(u64 *key) {
  for (int k = 0; k < FG_MT_SIZE; k++) {
    u64 joined = (key[k] & 0x80000000) | (key[k == FG_MT_SIZE - 1 ? 0 : k + 1] & 0x7FFFFFFF);
    key[k] = key[k < FG_MT_SIZE - 397 ? k + 397 : k + 397 - FG_MT_SIZE] ^ joined >> 1 ^ (-(joined & 1) & 0x9908B0DF);
  }
}

FG_FUNCTION u32 fg_mt_32(void *words) {
  u64 *w = words;
  if (w[FG_MT_PLACE] >= FG_MT_SIZE) fg_mt_twist(w + FG_MT_KEY), w[FG_MT_PLACE] = 0;
  u32 y = w[FG_MT_KEY + w[FG_MT_PLACE]++];
  y ^= y >> 11, y ^= y << 7 & 0x9D2C5680, y ^= y << 15 & 0xEFC60000;
  return y ^ y >> 18;
}

FG_FUNCTION u64 fg_mt_64(void *words) {
  u64 high = fg_mt_32(words);
  return high << 32 | fg_mt_32(words);
}

FG_FUNCTION f64 fg_mt_double(void *words) {
  i64 high = fg_mt_32(words) >> 5, low = fg_mt_32(words) >> 6;
  return (high << 26 | low) * 0x1p-53;
}

/* RandomState's normal draws come in pairs, by Marsaglia's polar method. */
static f64 fg_polar(fg_bits *bits) {
  u64 *w = bits->words;
  f64 *spare = (f64 *)w + FG_GAUSS, x, y, square;
  if (!(w[FG_HAS_GAUSS] ^= 1)) return x = *spare, *spare = 0, x;
  do {
    x = 2 * bits->next_double(w) - 1, y = 2 * bits->next_double(w) - 1, square = x * x + y * y;
  } while (square >= 1 || square == 0);
  f64 scale = sqrt(-2 * log(square) / square);
  *spare = scale * x;
  return scale * y;
}

enum { FG_UNIFORM, FG_NORMAL, FG_EXPONENTIAL, FG_GAMMA, FG_POISSON, FG_BINOMIAL, FG_BOUNDED, FG_POLAR, FG_INVERTED,
       FG_MASKED, FG_BELOW };

/* Make `count` draws. The distribution's parameters are `real` and `whole`: a step of 0 uses one value for all draws,
   and a step of 1 one value per draw. */
FG_INLINE void NAME(draw)(const T *before, const f64 *real, const i64 *whole, T *w, void *out, i64 length, i64 law,
                          i64 count, i64 real_step, i64 whole_step) {
  for (i64 k = 0; before != w && k < length; k++) w[k] = before[k];
  int is_pcg = length == FG_PCG_WORDS;
  fg_bits bits = is_pcg ? (fg_bits){w, fg_pcg_64, fg_pcg_32, fg_pcg_double} : (fg_bits){w, fg_mt_64, fg_mt_32, fg_mt_double};
  u64 binomial[32];
  f64 *floats = out;
  i64 *integers = out;
  binomial[0] = 0;
  for (i64 k = 0; k < count; k++) {
    f64 x = real[k * real_step];
    i64 n = whole[k * whole_step];
    switch (law) { /* a separate check reports a bad parameter; here it must only not hang the draw */
      case FG_UNIFORM: floats[k] = is_pcg ? fg_pcg_double(w) : fg_mt_double(w); break;
      case FG_NORMAL: floats[k] = NAME(draws).normal(&bits); break;
      case FG_EXPONENTIAL: floats[k] = NAME(draws).exponential(&bits); break;
      case FG_GAMMA: floats[k] = x >= 0 && x < INFINITY ? NAME(draws).gamma(&bits, x) : x; break;
      case FG_POISSON: integers[k] = x >= 0 && x < 9.2e18 ? NAME(draws).poisson(&bits, x) : 0; break;
      case FG_BINOMIAL: integers[k] = x >= 0 && x <= 1 && n >= 0 ? NAME(draws).binomial(&bits, x, n, binomial) : 0; break;
      case FG_POLAR: floats[k] = fg_polar(&bits); break;
      case FG_INVERTED: floats[k] = -log(1 - bits.next_double(w)); break;
      case FG_BELOW:
        do integers[k] = n > 0 && n >> 32 == 0 ? fg_mt_32(w) >> __builtin_clz(n) : n - 1; while (integers[k] >= n);
        break;
      default: NAME(draws).bounded(&bits, 0, n - 1, 1, law == FG_MASKED, (u64 *)integers + k);
    }
  }
}
