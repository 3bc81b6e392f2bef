/* Vectorised sin, cos, tan, powers and fmod. Ordinary operands use a branchless formula, and the rest fall back to
   libm.

   That branch would keep GCC from vectorising the caller's loop. So real.h only declares these functions, and a
   separate library defines the one named by WANTED, for every width, under the names of the x86-64 vector ABI. */

#ifdef FG_VECTOR_MATHS
#if BITS == 32
#define LIBM(name) name##f
#else
#define LIBM(name) name
#endif
#define FMA(a, b, c) LIBM(fma)(a, b, c)
#define ROUNDER ((T)(BITS == 32 ? 0x1.8p23 : 0x1.8p52))

/* sin(x + quarters π/2), from x = n π/2 + r and Taylor's series in r. π/2 has three parts. */
FG_INLINE T NAME(sine)(flag is_scalar, T x, UNSIGNED quarters) {
  T rounded = FMA(x, 0.6366197723675814, ROUNDER), n = rounded - ROUNDER;
  T r = FMA(n, BITS == 32 ? -0x1.921fb6p0 : -0x1.921fb54442d18p0, x);
  r = FMA(n, BITS == 32 ? 0x1.777a5cp-25 : -0x1.1a62633145c07p-54, r);
  r = FMA(n, BITS == 32 ? 0x1.ee59dap-50 : 0x1.f1976b7ed8fbcp-110, r);
  T s = r * r, q = s * s, odd = FMA(1 / 362880., s, -1 / 5040.), even = FMA(1 / 40320., s, -1 / 720.);
  if (BITS == 32) even = FMA(-1 / 3628800., q, even);
  if (BITS == 64) { /* pairing terms shortens the dependency chain */
    T last = FMA(FMA(1 / 355687428096000., s, -1 / 1307674368000.), q, FMA(1 / 6227020800., s, -1 / 39916800.));
    odd = FMA(last, q, odd);
    last = FMA(FMA(1 / 20922789888000., s, -1 / 87178291200.), q, FMA(1 / 479001600., s, -1 / 3628800.));
    even = FMA(last, q, even);
  }
  odd = FMA(FMA(odd, q, FMA(1 / 120., s, -1 / 6.)), s * r, r);
  even = FMA(FMA(even, q, FMA(1 / 24., s, -1 / 2.)), s, 1);
  UNSIGNED turn = NAME(bits)(rounded) + quarters, is_even = -(turn & 1);
  if (is_scalar) return turn & 1 ? (turn & 2 ? -even : even) : turn & 2 ? -odd : odd;
  return NAME(from_bits)(((NAME(bits)(even) & is_even) | (NAME(bits)(odd) & ~is_even)) ^ (turn & 2) << (BITS - 2));
}

/* The formulas give NaN where they do not hold. For a scalar, a branch is quicker than a mask. */
FG_INLINE T NAME(only_if)(flag is_scalar, flag holds, T y) {
  return is_scalar ? (holds ? y : NAN) : NAME(from_bits)(NAME(bits)(y) | -(UNSIGNED)!holds);
}

FG_INLINE flag NAME(is_reducible)(T x) { return LIBM(fabs)(x) < (BITS == 32 ? 0x1p15f : 0x1p30f); }

FG_INLINE T NAME(quick_sin)(flag is_scalar, T x) {
  T y = NAME(sine)(is_scalar, x, 0);
  UNSIGNED zero = x == 0 ? NAME(bits)(x) : 0; /* the series loses the sign of zero */
  y = is_scalar ? (x == 0 ? x : y) : NAME(from_bits)(NAME(bits)(y) | zero);
  return NAME(only_if)(is_scalar, NAME(is_reducible)(x), y);
}

FG_INLINE T NAME(quick_cos)(flag is_scalar, T x) {
  return NAME(only_if)(is_scalar, NAME(is_reducible)(x), NAME(sine)(is_scalar, x, 1));
}

FG_INLINE T NAME(quick_tan)(flag is_scalar, T x) { return NAME(quick_sin)(is_scalar, x) / NAME(sine)(is_scalar, x, 1); }

/* The rounded quotient is right or one too large, and either way the remainder is exact. */
FG_INLINE T NAME(quick_fmod)(flag is_scalar, T x, T y) {
  T a = LIBM(fabs)(x), b = LIBM(fabs)(y), quotient = LIBM(trunc)(a / b), rest = FMA(-quotient, b, a);
  return NAME(only_if)(is_scalar, quotient < ROUNDER, LIBM(copysign)(rest + (rest < 0 ? b : 0), x));
}

/* exp(y log x), with the leading terms of both series summed in two parts. The error before the last rounding is far
   below half an ulp, so a power that is a floating-point number comes out exactly. */
FG_INLINE T NAME(quick_power)(flag is_scalar, T x, T y) {
  NAME(parts) l = NAME(log_in_parts)(x, 0);
  T logarithm = l.high + l.low, product = y * logarithm, lost = FMA(y, l.low - (logarithm - l.high), FMA(y, logarithm, -product));

  /* product + lost = k log 2 + r + r_low, where r is exact. */
  T rounded = FMA(y * (T)1.4426950408889634, logarithm, ROUNDER), k = rounded - ROUNDER;
  T r = FMA(k, -0.6931471805599453, product), r_low = FMA(k, BITS == 32 ? 0x1.05c61p-29 : -0x1.abc9e3b39803fp-56, lost);
  T square = r * r, fourth = square * square, terms = FMA(1 / 40320., r, 1 / 5040.);
  if (BITS == 64) {
    T last = FMA(FMA(1 / 87178291200., r, 1 / 6227020800.), square, FMA(1 / 479001600., r, 1 / 39916800.));
    terms = FMA(last, fourth, FMA(FMA(1 / 3628800., r, 1 / 362880.), square, terms));
  }
  terms = FMA(terms, fourth, FMA(FMA(1 / 720., r, 1 / 120.), square, FMA(1 / 24., r, 1 / 6.)));
  T first = 1 + r, second = FMA(r, r / 2, first);
  T rest = FMA(r * square, terms, FMA(r_low, second, FMA(r, r / 2, first - second) + (1 - first + r)));
  T result = NAME(from_bits)(NAME(bits)(second + FMA(rest, r_low, rest)) + (NAME(bits)(rounded) << (BITS == 32 ? 23 : 52)));
  flag holds = (x > (T)0x1p-100) & (x < INFINITY) & (LIBM(fabs)(product) < 32);
  return NAME(only_if)(is_scalar, holds, result);
}

FG_INLINE T NAME(quick_power_below)(flag is_scalar, T x, T y, T above) {
  return NAME(only_if)(is_scalar, NAME(is_normal)(above), above / x);
}

#define pow_below(x, y, above) pow(x, y)
#define pow_belowf(x, y, above) powf(x, y)
#define CALL(function, ...) function(__VA_ARGS__)
#define ONE(before, after) before x after
#define TWO(before, after) before x after, before y after
#define THREE(before, after) TWO(before, after), before z after
#define JOINED(a, b, c) a##b##c
#define JOIN(a, b, c) JOINED(a, b, c)
#define VECTOR(lanes) T __attribute__((vector_size(lanes * sizeof(T))))

#define WIDE(prefix, lanes, name, libm, OPERANDS, letters)                                         \
  VECTOR(lanes) JOIN(prefix##lanes, letters, NAME(name))(OPERANDS(VECTOR(lanes), )) {              \
    union { VECTOR(lanes) whole; T lane[lanes]; u64 words[lanes * BITS / 64]; } result, is_nan;    \
    FG_SIMD for (int i = 0; i < lanes; i++) result.lane[i] = NAME(quick_##name)(0, OPERANDS(, [i])); \
    is_nan.whole = (VECTOR(lanes))(result.whole != result.whole);                                  \
    u64 failed = 0;                                                                                \
    FG_UNROLL for (int i = 0; i < lanes * BITS / 64; i++) failed |= is_nan.words[i];               \
    for (int i = 0; __builtin_expect(failed != 0, 0) && i < lanes; i++)                            \
      if (result.lane[i] != result.lane[i]) result.lane[i] = CALL(LIBM(libm), OPERANDS(, [i]));    \
    return result.whole;                                                                           \
  }

#ifdef __AVX512F__
#define WIDEST WIDE
#else
#define WIDEST(...)
#endif
#if BITS == 32
#define WIDTHS(...) WIDE(_ZGVbN, 4, __VA_ARGS__) WIDE(_ZGVcN, 8, __VA_ARGS__) WIDE(_ZGVdN, 8, __VA_ARGS__) WIDEST(_ZGVeN, 16, __VA_ARGS__)
#else
#define WIDTHS(...) WIDE(_ZGVbN, 2, __VA_ARGS__) WIDE(_ZGVcN, 4, __VA_ARGS__) WIDE(_ZGVdN, 4, __VA_ARGS__) WIDEST(_ZGVeN, 8, __VA_ARGS__)
#endif

#define FUNCTION(name, libm, OPERANDS, letters)                  \
  T NAME(name)(OPERANDS(T, )) {                                  \
    T result = NAME(quick_##name)(1, OPERANDS(, ));              \
    return result == result ? result : CALL(LIBM(libm), OPERANDS(, )); \
  }                                                              \
  WIDTHS(name, libm, OPERANDS, letters)

#define DEFINE_sin FUNCTION(sin, sin, ONE, v_)
#define DEFINE_cos FUNCTION(cos, cos, ONE, v_)
#define DEFINE_tan FUNCTION(tan, tan, ONE, v_)
#define DEFINE_power FUNCTION(power, pow, TWO, vv_)
#define DEFINE_power_below FUNCTION(power_below, pow_below, THREE, vvv_)
#define DEFINE_fmod FUNCTION(fmod, fmod, TWO, vv_)
#define PASTE(name) DEFINE_##name
#define DEFINE(name) PASTE(name)
DEFINE(WANTED)
#endif
