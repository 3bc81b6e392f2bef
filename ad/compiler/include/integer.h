/* NumPy's integer arithmetic, where C's is undefined or rounds differently. */

#define SIGNED ((T)-1 < 0)

FG_INLINE T NAME(fmod)(T a, T b) { return b == 0 || (SIGNED && b == (T)-1) ? 0 : a % b; }

FG_INLINE T NAME(remainder)(T a, T b) {
  T r = NAME(fmod)(a, b);
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

FG_INLINE T NAME(floor_divide)(T a, T b) {
  if (b == 0) return 0;
  if (SIGNED && b == (T)-1) return (T)(0 - (u64)a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

FG_INLINE T NAME(power)(T base, T exponent) {
  u64 result = 1, square = (u64)base;
  for (; exponent > 0; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return (T)result;
}

FG_INLINE T NAME(left_shift)(T a, T b) { return b >= 0 && b < BITS ? (T)((UNSIGNED)a << b) : 0; }
FG_INLINE T NAME(right_shift)(T a, T b) { return b >= 0 && b < BITS ? a >> b : a < 0 ? (T)-1 : 0; }

#undef SIGNED
