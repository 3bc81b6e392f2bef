/* exp, log and tanh. On the CPU they have no branches or calls, so that loops over them vectorise. elementary.h and
   real.h are included next, and real.h undefines these macros. */

#if BITS == 32
#define LIBM(name) name##f
#else
#define LIBM(name) name
#endif

#ifdef FG_CUDA

FG_INLINE T NAME(exp)(T x) { return LIBM(exp)(x); }
FG_INLINE T NAME(log)(T x) { return LIBM(log)(x); }
FG_INLINE T NAME(log1p)(T x) { return LIBM(log1p)(x); }
FG_INLINE T NAME(tanh)(T x) { return LIBM(tanh)(x); }

#else

#if defined(__FMA__) || defined(__aarch64__)
#define FMA(a, b, c) LIBM(fma)(a, b, c)
#else
#define FMA(a, b, c) ((T)(a) * (T)(b) + (T)(c))
#endif
#define MANTISSA (BITS == 32 ? 23 : 52)
#define BIAS (BITS == 32 ? 127 : 1023)
#define ROUNDER ((T)(3ULL << (MANTISSA - 1))) /* adding it leaves the nearest integer in the low bits */
#define LN2_HIGH ((T)(BITS == 32 ? 0x1.62e4p-1 : 0x1.62e42fee00000p-1)) /* short, so that n times it is exact */
#define LN2_LOW ((T)(BITS == 32 ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33))

FG_INLINE UNSIGNED NAME(bits)(T x) { union { T real; UNSIGNED bits; } both = {x}; return both.bits; }
FG_INLINE T NAME(from_bits)(UNSIGNED x) { union { UNSIGNED bits; T real; } both = {x}; return both.real; }

/* 2^n, from n + ROUNDER. */
FG_INLINE T NAME(two_to)(T rounded) { return NAME(from_bits)((NAME(bits)(rounded) + BIAS) << MANTISSA); }

/* exp(x - n log 2) - 1 for the nearest n. Here and below, float32 uses Taylor's series and float64 a Chebyshev
   interpolant. The terms are summed as a tree (Estrin's scheme), which shortens the dependency chain. */
FG_INLINE T NAME(reduced_expm1)(T x, T n) {
  T r = FMA(n, -LN2_LOW, FMA(n, -LN2_HIGH, x)), s = r * r, q = s * s;
  if (BITS == 32) return FMA(FMA(FMA(FMA(1 / 5040., r, 1 / 720.), s, FMA(1 / 120., r, 1 / 24.)), s, FMA(1 / 6., r, 0.5)), s, r);
  T first = FMA(FMA(0.008333333333326136, r, 0.04166666666666667), s, FMA(0.1666666666666667, r, 0.5));
  T second = FMA(FMA(2.7557255400206422e-06, r, 2.4801587325547743e-05), s, FMA(1.9841269874820627e-04, r, 0.0013888888888883748));
  T third = FMA(2.0914686968086876e-09, s, FMA(2.5105217004720745e-08, r, 2.75572736431103e-07));
  return FMA(FMA(FMA(third, q, second), q, first), s, r);
}

/* min(|x|, limit), compared as integers so that the compiler sees no branch. A NaN becomes the limit. */
FG_INLINE T NAME(capped)(T x, T limit) {
  SIGNED_BITS size = (SIGNED_BITS)NAME(bits)(LIBM(fabs)(x)), most = (SIGNED_BITS)NAME(bits)(limit);
  return NAME(from_bits)(size < most ? size : most);
}

/* x * 2^n, in two factors so that the result can be subnormal or infinite. */
FG_INLINE T NAME(times_two_to)(T x, T n) {
  T half = FMA(n, 0.5, ROUNDER);
  return x * NAME(two_to)(half) * NAME(two_to)(n - (half - ROUNDER) + ROUNDER);
}

FG_INLINE T NAME(exp)(T x) {
  T within = LIBM(copysign)(NAME(capped)(x, BITS == 32 ? 110 : 750), x);
  T n = FMA(within, 1.4426950408889634, ROUNDER) - ROUNDER, y = NAME(times_two_to)(1 + NAME(reduced_expm1)(within, n), n);
  return x == x ? y : x;
}

/* tanh x = t / (t + 2) with t = exp(2x) - 1, which loses nothing near zero. */
FG_INLINE T NAME(tanh)(T x) {
  T twice = NAME(capped)(x + x, BITS == 32 ? 20 : 40), rounded = FMA(twice, 1.4426950408889634, ROUNDER);
  T scale = NAME(two_to)(rounded), t = FMA(NAME(reduced_expm1)(twice, rounded - ROUNDER), scale, scale - 1);
  T y = LIBM(copysign)(t / (t + 2), x);
  return x == x ? y : x;
}

/* x = 2^n (1 + f) with 1 + f within a factor of sqrt 2 of one, and log(1 + f) = 2 artanh s = f + s rest, for
   s = f / (2 + f). */
typedef struct { T n, f, s, rest; } NAME(logarithm);

/* The reduction of x / 2^less, for a positive normal x. */
FG_INLINE NAME(logarithm) NAME(normal_log)(T x, T less) {
  const UNSIGNED root = NAME(bits)(0.7071067811865476), fraction = ((UNSIGNED)1 << MANTISSA) - 1;
  UNSIGNED shifted = NAME(bits)(x) + (NAME(bits)(1) - root);
  T n = NAME(from_bits)(NAME(bits)(ROUNDER) + (shifted >> MANTISSA)) - (ROUNDER + BIAS + less);
  T near_one = NAME(from_bits)((shifted & fraction) + root), f = near_one - 1, s = f / (near_one + 1), z = s * s, q = z * z;
  T series = FMA(FMA(2 / 9., z, 2 / 7.), q, FMA(2 / 5., z, 2 / 3.));
  if (BITS == 64) {
    T last = FMA(FMA(0.13086767009948175, z, 0.13268759668560612), q, FMA(0.15386240205813478, z, 0.18181795630884753));
    series = FMA(last, q * q, FMA(FMA(0.2222222239180047, z, 0.2857142857080323), q, FMA(0.4000000000000088, z, 2 / 3.)));
  }
  return (NAME(logarithm)){n, f, s, FMA(series, z, -f)};
}

FG_INLINE NAME(logarithm) NAME(reduced_log)(T x) {
  flag tiny = x < (T)0x1p-100;
  return NAME(normal_log)(x * (tiny ? (T)0x1p60 : 1), tiny ? (T)60 : 0);
}

FG_INLINE T NAME(log_or_special)(T x, T y) {
  T special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return (x > 0) & (x < INFINITY) ? y : special;
}

FG_INLINE T NAME(joined_log)(NAME(logarithm) l) { return FMA(l.n, LN2_HIGH, l.f + FMA(l.s, l.rest, l.n * LN2_LOW)); }
FG_INLINE T NAME(log)(T x) { return NAME(log_or_special)(x, NAME(joined_log)(NAME(reduced_log)(x))); }

/* The quotient corrects for the rounding error of 1 + x. */
FG_INLINE T NAME(log1p)(T x) {
  T sum = 1 + x, lost = (x - (sum - 1)) / sum;
  T y = NAME(log)(sum) + (fg_isfinite(lost) ? lost : 0);
  return x == 0 ? x : y;
}

/* Scalar versions with identical results. A branch handles rare operands, which keeps masks off the common path. */
FG_APART T NAME(rare_exp)(T x) { return NAME(exp)(x); }
FG_APART T NAME(rare_log)(T x) { return NAME(log)(x); }

FG_INLINE T NAME(scalar_exp)(T x) {
  if (__builtin_expect(!(LIBM(fabs)(x) < (BITS == 32 ? 86 : 707)), 0)) return NAME(rare_exp)(x);
  T rounded = FMA(x, 1.4426950408889634, ROUNDER);
  return (1 + NAME(reduced_expm1)(x, rounded - ROUNDER)) * NAME(two_to)(rounded);
}

FG_INLINE T NAME(scalar_log)(T x) {
  if (__builtin_expect(!((x >= (T)0x1p-100) & (x < INFINITY)), 0)) return NAME(rare_log)(x);
  return NAME(joined_log)(NAME(normal_log)(x, 0));
}

#endif
