/* The remaining elementary functions and the error function. Like exponential.h they have no branches or calls. They
   need fused multiply-adds. The tables hold the coefficients of Chebyshev interpolants, constant term first. */

#if defined(FG_CUDA) || !(defined(__FMA__) || defined(__aarch64__))

#define OF_ONE(name, libm) FG_INLINE T NAME(name)(T x) { return LIBM(libm)(x); }
OF_ONE(exp2, exp2) OF_ONE(expm1, expm1) OF_ONE(log2, log2) OF_ONE(log10, log10) OF_ONE(cbrt, cbrt)
OF_ONE(rounded_log, log)
OF_ONE(sinh, sinh) OF_ONE(cosh, cosh) OF_ONE(arcsinh, asinh) OF_ONE(arccosh, acosh) OF_ONE(arctanh, atanh)
OF_ONE(arcsin, asin) OF_ONE(arccos, acos) OF_ONE(arctan, atan) OF_ONE(erf, erf) OF_ONE(erfc, erfc)
FG_INLINE T NAME(arctan2)(T y, T x) { return LIBM(atan2)(y, x); }
FG_INLINE T NAME(hypot)(T x, T y) { return LIBM(hypot)(x, y); }
FG_INLINE T NAME(ndtr)(T x) { return (T)(erfc(-0.7071067811865476 * x) / 2); }
#undef OF_ONE

#else

#define EITHER(short, long) ((T)(BITS == 32 ? short : long))
#define POLYNOMIAL(table, x) NAME(polynomial)(NAME(table), sizeof NAME(table) / sizeof(T), x)

FG_INLINE T NAME(polynomial)(const T *table, int count, T x) {
  T square = x * x, even = table[count - 2], odd = table[count - 1];
  FG_UNROLL for (int k = count - 4; k >= 0; k -= 2) even = FMA(even, square, table[k]), odd = FMA(odd, square, table[k + 1]);
  return FMA(odd, x, even);
}

FG_INLINE T NAME(exp2)(T x) {
  T within = LIBM(copysign)(NAME(capped)(x, EITHER(160, 1100)), x), n = within + ROUNDER - ROUNDER;
  T y = NAME(times_two_to)(1 + NAME(reduced_expm1)((within - n) * (T)0.6931471805599453, 0), n);
  return x == x ? y : x;
}

/* (exp x - less) / 2, without intermediate overflow. x must not be far below zero, or far past the overflow
   threshold. */
FG_INLINE T NAME(half_exp)(T x, T less) {
  T rounded = FMA(x, 1.4426950408889634, ROUNDER), quarter = NAME(two_to)(rounded - 2);
  return 2 * FMA(NAME(reduced_expm1)(x, rounded - ROUNDER), quarter, quarter - less / 4);
}

FG_INLINE T NAME(expm1)(T x) {
  T y = 2 * NAME(half_exp)(LIBM(copysign)(NAME(capped)(x, x < 0 ? 40 : EITHER(89, 710)), x), 1);
  return LIBM(fabs)(x) > (T)0x1p-60 ? y : x;
}

FG_INLINE T NAME(sinh)(T x) {
  T size = NAME(capped)(x, EITHER(89.5, 710.6)), half = NAME(half_exp)(size, 1), other = half / FMA(2, half, 1);
  T y = LIBM(copysign)(half + (size < 40 ? other : 0), x);
  return LIBM(fabs)(x) > (T)0x1p-60 ? y : x;
}

FG_INLINE T NAME(cosh)(T x) {
  T half = NAME(half_exp)(NAME(capped)(x, EITHER(89.5, 710.6)), 0), y = half + (T)0.25 / half;
  return x == x ? y : x;
}

FG_INLINE T NAME(log2)(T x) {
  NAME(logarithm) l = NAME(reduced_log)(x);
  return NAME(log_or_special)(x, FMA(FMA(l.s, l.rest, l.f), 1.4426950408889634, l.n));
}

/* Computed as a high and a low part, so that a power of ten gives an exact integer. */
FG_INLINE T NAME(log10)(T x) {
  NAME(logarithm) l = NAME(reduced_log)(x);
  T natural = FMA(l.s, l.rest, l.f), low = FMA(l.s, l.rest, l.f - natural) * (T)0.4342944819032518;
  low = FMA(natural, EITHER(-1.010305005e-8, 1.098319650216765e-17), low);
  low = FMA(l.n, EITHER(-1.432098890e-8, -2.8037281277851704e-18), low);
  return NAME(log_or_special)(x, FMA(l.n, 0.3010299956639812, FMA(natural, 0.4342944819032518, low)));
}

/* log x - less * log 2 as high + low, to about seven more bits than T has, for a positive normal x. It uses the series
   of reduced_log, and keeps the rounding errors of the first two terms. */
typedef struct { T high, low; } NAME(parts);

FG_INLINE NAME(parts) NAME(log_in_parts)(T x, T less) {
  const UNSIGNED root = NAME(bits)(0.7071067811865476), shifted = NAME(bits)(x) + (NAME(bits)(1) - root);
  T n = NAME(from_bits)(NAME(bits)(ROUNDER) + (shifted >> MANTISSA)) - (ROUNDER + BIAS + less);
  T f = NAME(from_bits)((shifted & (((UNSIGNED)1 << MANTISSA) - 1)) + root) - 1, inverse = 1 / (2 + f);
  T s = f * inverse, s_low = FMA(-s, f, FMA(-2, s, f)) * inverse, z = s * s, q = z * z, series = FMA(2 / 11., z, 2 / 9.);
  if (BITS == 64) {
    T last = FMA(FMA(2 / 23., z, 2 / 21.), q, FMA(2 / 19., z, 2 / 17.));
    series = FMA(last, q * q, FMA(FMA(2 / 15., z, 2 / 13.), q, series));
  }
  series = FMA(series, q, FMA(2 / 7., z, 2 / 5.));
  T cube = s * z, cube_low = FMA(s, FMA(s, s, -z), FMA(s, z, -cube));
  T whole = n * LN2_HIGH, linear = FMA(2, s, whole), high = FMA(cube, 2 / 3., linear);
  T low = FMA(2, s, whole - linear) + FMA(cube, 2 / 3., linear - high);
  low += FMA(cube_low, 2 / 3., FMA(2 * s_low, 1 + z + q, n * LN2_LOW));
  low = FMA(cube, FMA(z, series, EITHER(-0x1.555556p-26, 0x1.5555555555555p-55)), low); /* with the rounding error of 2/3 */
  return (NAME(parts)){high, low};
}

/* log x, correctly rounded with rare exceptions, like the C library's. */
FG_INLINE T NAME(rounded_log)(T x) {
  flag tiny = x < (T)0x1p-100;
  NAME(parts) l = NAME(log_in_parts)(x * (tiny ? (T)0x1p60 : 1), tiny ? (T)60 : 0);
  return NAME(log_or_special)(x, l.high + l.low);
}

/* One Newton step with an exact residual makes the roots of perfect cubes exact. */
FG_INLINE T NAME(cbrt)(T x) {
  flag tiny = LIBM(fabs)(x) < (T)0x1p-100;
  T size = LIBM(fabs)(x) * (tiny ? (T)0x1p60 : 1), root = NAME(exp2)(NAME(log2)(size) * (T)(1 / 3.)), square = root * root;
  root -= FMA(FMA(root, root, -square), root, FMA(square, root, -size)) / (3 * square);
  T y = LIBM(copysign)(root * (tiny ? (T)0x1p-20 : 1), x);
  return (size > 0) & (size < INFINITY) ? y : x;
}

FG_INLINE T NAME(hypot)(T x, T y) {
  T a = LIBM(fabs)(x), b = LIBM(fabs)(y), up = EITHER(0x1p90, 0x1p600), down = 1 / up;
  flag large = a + b > EITHER(0x1p50, 0x1p400), small = a + b < EITHER(0x1p-50, 0x1p-400);
  T scale = large ? down : small ? up : 1, back = large ? up : small ? down : 1;
  T longer = (a > b ? a : b) * scale, shorter = (a > b ? b : a) * scale;
  T length = LIBM(sqrt)(FMA(longer, longer, shorter * shorter)) * back;
  return (a == INFINITY) | (b == INFINITY) ? INFINITY : length;
}

/* log1p(sum), for the inverse hyperbolic functions. For a large x, sum is about 2x and may overflow, so this uses
   log1p(x) + log 2. */
FG_INLINE T NAME(area)(T x, T sum) {
  flag large = x > (T)0x1p60;
  return NAME(log1p)(large ? x : sum) + (large ? (T)0.6931471805599453 : 0);
}

FG_INLINE T NAME(arcsinh)(T x) {
  T size = LIBM(fabs)(x);
  return LIBM(copysign)(NAME(area)(size, FMA(size, size / (1 + LIBM(sqrt)(FMA(x, x, 1))), size)), x);
}

FG_INLINE T NAME(arccosh)(T x) {
  T y = NAME(area)(x, x - 1 + LIBM(sqrt)(FMA(x, x, -1)));
  return x < 1 ? NAN : y;
}

FG_INLINE T NAME(arctanh)(T x) {
  T size = LIBM(fabs)(x);
  return LIBM(copysign)(NAME(log1p)(2 * size / (1 - size)) / 2, x);
}

static const T NAME(of_arctan)[] = { /* (arctan(z) / z - 1) / z², in z² up to 1/4 */
#if BITS == 32
  -0.333333329, 0.199998752, -0.142798011, 0.110068807, -0.0823550576, 0.0422568596
#else
  -0.33333333333333326, 0.199999999999916, -0.14285714284106285, 0.11111110990139533, -0.09090904370311348,
  0.07692198451257941, -0.06665052856794013, 0.058664967492257074, -0.05157516225552972, 0.04283578705573422,
  -0.02895352123252625, 0.011152908092096216
#endif
};

/* Reduces the angle to a multiple of pi/4 plus arctan(z), with |z| at most 1/2. */
FG_INLINE T NAME(arctan2)(T y, T x) {
  T a = LIBM(fabs)(x), b = LIBM(fabs)(y);
  flag steep = b > a, behind = LIBM(copysign)((T)1, x) < 0;
  T longer = steep ? b : a, shorter = steep ? a : b, shrink = longer > 1 ? (T)0.5 : 1;
  flag diagonal = (shorter + shorter > longer) | (shorter == INFINITY);
  T above = (shorter - longer) * shrink, below = FMA(shorter, shrink, longer * shrink);
  T z = (diagonal ? above : shorter) / (diagonal ? below : longer);
  z = shorter == longer ? 0 : z;
  T angle = FMA(z * z * z, POLYNOMIAL(of_arctan, z * z), z), eighths = diagonal ? (T)1 : steep ? (T)2 : (T)0;
  eighths = behind ? 4 - eighths : eighths;
  angle = FMA(eighths, EITHER(-2.185569500e-8, 3.061616997868383e-17), steep != behind ? -angle : angle);
  return LIBM(copysign)(FMA(eighths, 0.7853981633974483, angle), y);
}

FG_INLINE T NAME(arctan)(T x) { return NAME(arctan2)(x, 1); }
FG_INLINE T NAME(arcsin)(T x) { return NAME(arctan2)(x, LIBM(sqrt)(FMA(-x, x, 1))); }
FG_INLINE T NAME(arccos)(T x) { return NAME(arctan2)(LIBM(sqrt)(FMA(-x, x, 1)), x); }

static const T NAME(of_erf)[] = { /* erf(x) / x - 1, in x² up to 1 */
#if BITS == 32
  0.128379167, -0.376126385, 0.112837825, -0.0268654307, 0.00522103181, -0.000848408041, 0.00011265959,
  -9.66704457e-06
#else
  0.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777, 0.0052239776071164225,
  -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
  -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10
#endif
};

static const T NAME(of_erfc)[] = { /* erfc(x) exp(x²) (1 + 2x) - 1, in (x - 2) / (x + 2), or with 4 for 64 bits */
#if BITS == 32
  0.276978382, -0.0927638135, -0.166030477, 0.164050844, -0.054218563, -0.00802953634, 0.00871355954, 0.00125011985,
  -0.00143214548, -0.000401999675, 0.000179629602, 8.4773119e-05
#else
  0.2329951186255525, -0.13962111684056253, 0.015379652102619558, 0.06809705425469323, -0.10103906603629459,
  0.09373283499833023, -0.0663303658124095, 0.03716751553777026, -0.01619773405599449, 0.005031969975753176,
  -0.0007577732973669146, -0.00019925668432389153, 0.00015062169704678355, -2.439924428312988e-05,
  -1.1222046316669005e-05, 5.709784760966506e-06, 2.9377854943443786e-07, -8.254699744871162e-07,
  7.471952780500971e-08, 1.1005996198640057e-07, -1.799947545903142e-08, -1.4091982822555755e-08,
  1.868487385473519e-09, 1.263782858042137e-09
#endif
};

/* erfc x for x >= 0. The square of x is passed as a * b, so that its rounding error can be corrected. */
FG_INLINE T NAME(tail)(T x, T a, T b) {
  T middle = EITHER(2, 4), square = a * b, t = FMA(2, x / (x + middle), -1), inverse = 1 / FMA(2, x, 1);
  T scaled = FMA(POLYNOMIAL(of_erfc, t), inverse, inverse);
  return FMA(scaled, FMA(-a, b, square), scaled) * NAME(exp)(-square);
}

FG_INLINE T NAME(erfc)(T x) {
  T size = NAME(capped)(x, EITHER(11, 28)), tail = NAME(tail)(size, size, size), rest = 2 - tail;
  return x == 0 ? 1 : x > 0 ? tail : x < 0 ? rest : x;
}

FG_INLINE T NAME(ndtr)(T x) {
  T size = NAME(capped)(x, EITHER(15, 39)), tail = NAME(tail)(size * (T)0.7071067811865476, size, size / 2) / 2, rest = 1 - tail;
  return x == 0 ? (T)0.5 : x < 0 ? tail : x > 0 ? rest : x;
}

FG_INLINE T NAME(erf)(T x) {
  T size = NAME(capped)(x, 7), far = LIBM(copysign)(1 - NAME(tail)(size, size, size), x);
  T near = FMA(x, POLYNOMIAL(of_erf, x * x), x);
  return LIBM(fabs)(x) >= 1 ? far : near;
}

#undef EITHER
#undef POLYNOMIAL
#endif
