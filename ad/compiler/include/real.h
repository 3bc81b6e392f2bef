/* NumPy's arithmetic on real numbers, beyond C's own and the functions of elementary.h. */

/* Whether x is finite and normal. If a power x^y is, then x^(y - 1) can be computed from it by a division. */
FG_INLINE flag NAME(is_normal)(T x) { return (LIBM(fabs)(x) >= (T)(BITS == 32 ? 0x1p-126 : 0x1p-1022)) & fg_isfinite(x); }

/* The C library's table-driven pow has little more than half the latency of ours. The last bit may differ. */
FG_INLINE T NAME(scalar_power)(T x, T y) { return LIBM(pow)(x, y); }
FG_INLINE T NAME(scalar_power_below)(T x, T y, T above) { return NAME(is_normal)(above) ? above / x : LIBM(pow)(x, y); }

#ifdef FG_VECTOR_MATHS /* defined in vectors.h */
FG_SIMD_FUNCTION T NAME(sin)(T x);
FG_SIMD_FUNCTION T NAME(cos)(T x);
FG_SIMD_FUNCTION T NAME(tan)(T x);
FG_SIMD_FUNCTION T NAME(power)(T x, T y);
FG_SIMD_FUNCTION T NAME(power_below)(T x, T y, T above);
FG_SIMD_FUNCTION T NAME(fmod)(T x, T y);
#else
FG_INLINE T NAME(sin)(T x) { return LIBM(sin)(x); }
FG_INLINE T NAME(cos)(T x) { return LIBM(cos)(x); }
FG_INLINE T NAME(tan)(T x) { return LIBM(tan)(x); }
FG_INLINE T NAME(power)(T x, T y) { return LIBM(pow)(x, y); }
FG_INLINE T NAME(power_below)(T x, T y, T above) { return NAME(scalar_power_below)(x, y, above); }
FG_INLINE T NAME(fmod)(T x, T y) { return LIBM(fmod)(x, y); }
#endif

/* x * 2^n for an integer n. The largest factor comes last, so that a subnormal result is rounded once. */
FG_INLINE T NAME(ldexp)(T x, T n) {
#ifdef FG_CUDA
  return LIBM(ldexp)(x, (int)n);
#else
  T last = LIBM(copysign)(NAME(capped)(n, BIAS - 1), n), second = LIBM(copysign)(NAME(capped)(n - last, BIAS - 1), n);
  T first = LIBM(copysign)(NAME(capped)(n - last - second, BIAS - 1), n);
  return x * NAME(two_to)(first + ROUNDER) * NAME(two_to)(second + ROUNDER) * NAME(two_to)(last + ROUNDER);
#endif
}

FG_INLINE T NAME(strong_multiply)(T a, T b) {
  T product = a * b;
  return (a == 0) | (b == 0) ? 0 : product;
}

FG_INLINE T NAME(logaddexp)(T a, T b) {
  T gap = a == b ? 0 : LIBM(fabs)(a - b);
  return (a > b ? a : b) + NAME(log1p)(NAME(exp)(-gap));
}

FG_INLINE T NAME(logaddexp2)(T a, T b) {
  T gap = a == b ? 0 : LIBM(fabs)(a - b);
  return (a > b ? a : b) + NAME(log1p)(NAME(exp2)(-gap)) * (T)1.4426950408889634;
}

/* The remainder has the divisor's sign, and the quotient agrees with it, as in Python. */
FG_INLINE T NAME(remainder)(T a, T b) {
  T r = NAME(fmod)(a, b);
  return LIBM(copysign)(r + (LIBM(copysign)((T)1, b) * r < 0 ? b : 0), b);
}

FG_INLINE T NAME(floor_divide)(T a, T b) {
  T r = NAME(fmod)(a, b), ratio = a / b, quotient = (a - r) / b - (LIBM(copysign)((T)1, b) * r < 0 ? (T)1 : (T)0);
  T below = LIBM(floor)(quotient), nearest = below + (quotient - below > (T)0.5 ? (T)1 : (T)0);
  return b == 0 ? ratio : quotient == 0 ? LIBM(copysign)((T)0, ratio) : nearest;
}

#undef LIBM
#undef FMA
#undef MANTISSA
#undef BIAS
#undef ROUNDER
#undef LN2_HIGH
#undef LN2_LOW
