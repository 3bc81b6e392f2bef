/* Complex arithmetic. The elementary functions work in double precision, whatever the type. */

FG_INLINE T NAME(of)(f64 re, f64 im) { T z; z.re = re; z.im = im; return z; }
FG_INLINE T NAME(add)(T a, T b) { T z = {a.re + b.re, a.im + b.im}; return z; }
FG_INLINE T NAME(subtract)(T a, T b) { T z = {a.re - b.re, a.im - b.im}; return z; }
FG_INLINE T NAME(multiply)(T a, T b) { T z = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; return z; }

/* Scaled by a power of two where a square would leave the range. Unlike hypot, it vectorises. */
FG_INLINE f64 NAME(absolute)(T z) {
  f64 a = fabs((f64)z.re), b = fabs((f64)z.im);
  flag large = BITS > 64 && a + b > 1e150, small = BITS > 64 && a + b < 1e-140;
  f64 scale = large ? 0x1p-600 : small ? 0x1p600 : 1, back = large ? 0x1p600 : small ? 0x1p-600 : 1;
  f64 size = sqrt(a * scale * (a * scale) + b * scale * (b * scale)) * back;
  return (a == INFINITY) | (b == INFINITY) ? INFINITY : size;
}

FG_INLINE T NAME(strong_multiply)(T a, T b) {
  return ((a.re == 0) & (a.im == 0)) | ((b.re == 0) & (b.im == 0)) ? NAME(of)(0, 0) : NAME(multiply)(a, b);
}

/* Smith's method, which does not square the divisor. */
FG_FUNCTION T NAME(divide)(T a, T b) {
  f64 re = b.re, im = b.im;
  if (re == 0 && im == 0) return NAME(of)(a.re / fabs(re), a.im / fabs(im));
  if (fabs(re) >= fabs(im)) {
    f64 ratio = im / re, size = re + im * ratio;
    return NAME(of)((a.re + a.im * ratio) / size, (a.im - a.re * ratio) / size);
  }
  f64 ratio = re / im, size = im + re * ratio;
  return NAME(of)((a.re * ratio + a.im) / size, (a.im * ratio - a.re) / size);
}

FG_FUNCTION T NAME(sqrt)(T z) {
  f64 re = z.re, im = z.im;
  if (fg_isinf(im) || (re == 0 && im == 0)) return NAME(of)(fabs(im), im);
  f64 larger = sqrt(fabs(re) / 2 + hypot(re, im) / 2), smaller = fabs(im) / (2 * larger);
  return re >= 0 ? NAME(of)(larger, copysign(smaller, im)) : NAME(of)(smaller, copysign(larger, im));
}

/* A product in which an exact zero beats an overflow, so that real arguments give real results. */
FG_INLINE f64 NAME(times)(f64 large, f64 factor) { return factor == 0 ? factor * copysign(1., large) : large * factor; }

FG_FUNCTION T NAME(polar)(f64 size, f64 angle) { return NAME(of)(size * cos(angle), NAME(times)(size, sin(angle))); }
FG_FUNCTION T NAME(exp)(T z) { return NAME(polar)(exp((f64)z.re), z.im); }

FG_FUNCTION T NAME(log)(T z) {
  f64 re = z.re, im = z.im, size = hypot(re, im), larger = fmax(fabs(re), fabs(im)), smaller = fmin(fabs(re), fabs(im));
  f64 real = fabs(size - 1) < 0.25 ? log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2 : log(size);
  return NAME(of)(real, atan2(im, re));
}

FG_FUNCTION T NAME(sinh)(T z) {
  f64 re = z.re, im = z.im;
  return NAME(of)(sinh(re) * cos(im), NAME(times)(cosh(re), sin(im)));
}

FG_FUNCTION T NAME(cosh)(T z) {
  f64 re = z.re, im = z.im;
  return NAME(of)(cosh(re) * cos(im), NAME(times)(sinh(re), sin(im)));
}

FG_FUNCTION T NAME(sin)(T z) { T w = NAME(sinh)(NAME(of)(-z.im, z.re)); return NAME(of)(w.im, -w.re); }
FG_FUNCTION T NAME(cos)(T z) { return NAME(cosh)(NAME(of)(-z.im, z.re)); }

FG_FUNCTION T NAME(tanh)(T z) {
  f64 re = z.re, s = sin((f64)z.im), c = cos((f64)z.im), h = sinh(re), size = h * h + c * c;
  if (fabs(re) > 20) return NAME(of)(copysign(1., re), 4 * s * c * exp(-2 * fabs(re)));
  return NAME(of)(h * cosh(re) / size, s * c / size);
}

FG_FUNCTION T NAME(power)(T z, T w) {
  f64 re = w.re, im = w.im;
  if (im == 0 && re == rint(re) && fabs(re) < 100 && (re >= 0 || z.re != 0 || z.im != 0)) {
    T result = NAME(of)(1, 0);
    for (int n = (int)fabs(re); n; n >>= 1, z = NAME(multiply)(z, z))
      if (n & 1) result = NAME(multiply)(result, z);
    return re < 0 ? NAME(divide)(NAME(of)(1, 0), result) : result;
  }
  if (z.re == 0 && z.im == 0) return re > 0 ? NAME(of)(0, 0) : NAME(of)(NAN, NAN);
#if defined(__aarch64__) && defined(__GNUC__) && !defined(FG_CUDA)
  /* NumPy calls the C library, which fuses these products on ARM, and the exponential magnifies the difference. */
  union { f64 parts[2]; double _Complex whole; } a = {{z.re, z.im}}, b = {{re, im}};
  a.whole = __builtin_cpow(a.whole, b.whole);
  return NAME(of)(a.parts[0], a.parts[1]);
#else
  f64 size = log(hypot((f64)z.re, (f64)z.im)), angle = atan2((f64)z.im, (f64)z.re);
  return NAME(polar)(exp(re * size - im * angle), im * size + re * angle);
#endif
}
