/* Tangent rules of the probe that tests whether ties move, for real and complex numbers; special_points/probe.py
   defines them. A program may have thousands, which seldom run, so scalar code calls them instead of inlining them. */

#if IS_COMPLEX
#define SIZE(x) NAME(absolute)(x)
#define EQUAL(a, b) (((a).re == (b).re) & ((a).im == (b).im))
#define PLUS NAME(add)
#define MINUS NAME(subtract)
#define OF(x) NAME(of)(x, 0)
#else
#define SIZE(x) (BITS == 32 ? fabsf((f32)(x)) : (T)fabs(x))
#define EQUAL(a, b) ((a) == (b))
#define PLUS(a, b) ((a) + (b))
#define MINUS(a, b) ((a) - (b))
#define OF(x) ((T)(x))
#endif
#if BITS == (IS_COMPLEX ? 64 : 32)
#define REAL f32
#define NOISE (256 * 0x1p-23f)
#else
#define REAL f64
#define NOISE (256 * 0x1p-52)
#endif

FG_INLINE REAL NAME(movement)(T a, T b, T of_a, T of_b) {
  REAL size = SIZE(a), gap = SIZE(MINUS(of_a, of_b)), noise = (size < INFINITY ? size : 0) * NOISE;
  REAL is_more = gap > noise ? (REAL)1 : (REAL)0, moved = gap < INFINITY ? is_more : gap;
  return EQUAL(a, b) ? moved : 0;
}

FG_INLINE T NAME(beyond_rounding)(T total, T part) { return (REAL)SIZE(total) < (REAL)SIZE(part) * NOISE ? OF(0) : total; }

FG_INLINE T NAME(product_tangent)(T a, T b, T of_a, T of_b) {
  T zero = OF(0), usual = PLUS(NAME(strong_multiply)(of_a, b), NAME(strong_multiply)(of_b, a));
  T moved = OF(NAME(movement)(zero, zero, of_a, zero) + NAME(movement)(zero, zero, of_b, zero));
  return EQUAL(a, zero) & EQUAL(b, zero) ? moved : usual;
}

#ifndef FG_CUDA
FG_APART REAL NAME(scalar_movement)(T a, T b, T of_a, T of_b) { return NAME(movement)(a, b, of_a, of_b); }
FG_APART T NAME(scalar_beyond_rounding)(T total, T part) { return NAME(beyond_rounding)(total, part); }
FG_APART T NAME(scalar_product_tangent)(T a, T b, T of_a, T of_b) { return NAME(product_tangent)(a, b, of_a, of_b); }
#endif

#undef SIZE
#undef EQUAL
#undef PLUS
#undef MINUS
#undef OF
#undef REAL
#undef NOISE
