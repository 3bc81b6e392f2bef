/* Complex arithmetic. The elementary functions work in double precision, whatever the type. */

FG_INLINE T NAME(of)(f64 re, f64 im) { T z; z.re = re; z.im = im; return z; }
FG_INLINE T NAME(add)(T a, T b) { T z = {a.re + b.re, a.im + b.im}; return z; }
FG_INLINE T NAME(subtract)(T a, T b) { T z = {a.re - b.re, a.im - b.im}; return z; }
FG_INLINE T NAME(multiply)(T a, T b) { T z = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; return z; }

/* |z|, scaled by a power of two where a square would overflow or underflow. Unlike hypot, it vectorises. */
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

/* The reciprocal of 0 is NaN in both parts, unlike a division by 0. */
FG_FUNCTION T NAME(reciprocal)(T z) { return z.re == 0 && z.im == 0 ? NAME(of)(NAN, NAN) : NAME(divide)(NAME(of)(1, 0), z); }

/* From here on, infinities and NaN give what Annex G of the C standard asks for, as they do in NumPy. */

/* A power of four that scales a number away from overflow and underflow. */
FG_INLINE f64 NAME(towards_one)(f64 re, f64 im) {
  f64 larger = fmax(fabs(re), fabs(im));
  return larger > 0x1p1000 ? 0x1p-100 : larger < 0x1p-1000 ? 0x1p100 : 1;
}

FG_FUNCTION T NAME(sqrt)(T z) {
  f64 re = z.re, im = z.im, scale = NAME(towards_one)(re, im);
  if (fg_isinf(im) || (re == 0 && im == 0)) return NAME(of)(fabs(im), im);
  f64 larger = sqrt((fabs(re * scale) + hypot(re * scale, im * scale)) / 2) / sqrt(scale), smaller = fabs(im) / (2 * larger);
  return re >= 0 ? NAME(of)(larger, copysign(smaller, im)) : NAME(of)(smaller, copysign(larger, im));
}

/* A product in which 0 times infinity is 0, so that real arguments give real results after an overflow. */
FG_INLINE f64 NAME(times)(f64 large, f64 factor) { return factor == 0 ? factor * copysign(1., large) : large * factor; }

/* exp(x) (re + i im), which may be in range where exp(x) is not. */
FG_FUNCTION T NAME(grown)(f64 x, f64 re, f64 im) {
  f64 root = exp(x / 2);
  return NAME(of)(NAME(times)(root, NAME(times)(root, re)), NAME(times)(root, NAME(times)(root, im)));
}

FG_FUNCTION T NAME(exp_of)(f64 re, f64 im) {
  if (fg_isinf(re) && !fg_isfinite(im)) return re > 0 ? NAME(of)(re, NAN) : NAME(of)(0, 0);
  if (re > 700) return NAME(grown)(re, cos(im), sin(im));
  f64 size = exp(re);
  return NAME(of)(size * cos(im), NAME(times)(size, sin(im)));
}

FG_FUNCTION T NAME(exp)(T z) { return NAME(exp_of)(z.re, z.im); }

FG_FUNCTION f64 NAME(log_of_size)(f64 re, f64 im) {
  f64 scale = NAME(towards_one)(re, im), size = hypot(re * scale, im * scale);
  f64 larger = fmax(fabs(re), fabs(im)), smaller = fmin(fabs(re), fabs(im));
  if (scale != 1) return log(size) - log(scale);
  return fabs(size - 1) < 0.25 ? log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2 : log(size);
}

FG_FUNCTION T NAME(log)(T z) { return NAME(of)(NAME(log_of_size)(z.re, z.im), atan2((f64)z.im, (f64)z.re)); }

FG_FUNCTION T NAME(sinh)(T z) {
  f64 re = z.re, im = z.im;
  if (!fg_isfinite(im)) return NAME(of)(re == 0 || fg_isinf(re) ? fabs(re) : NAN, NAN);
  if (fabs(re) > 700) return NAME(grown)(fabs(re), copysign(.5, re) * cos(im), sin(im) / 2);
  return NAME(of)(sinh(re) * cos(im), NAME(times)(cosh(re), sin(im)));
}

FG_FUNCTION T NAME(cosh)(T z) {
  f64 re = z.re, im = z.im;
  if (!fg_isfinite(im)) return NAME(of)(fg_isinf(re) ? INFINITY : NAN, re == 0 ? 0 : NAN);
  if (fabs(re) > 700) return NAME(grown)(fabs(re), cos(im) / 2, copysign(.5, re) * sin(im));
  return NAME(of)(cosh(re) * cos(im), NAME(times)(sinh(re), sin(im)));
}

FG_FUNCTION T NAME(sin)(T z) {
  T w = NAME(sinh)(NAME(of)(-z.im, z.re));
  return NAME(of)(w.im, fg_isfinite(z.re) ? -w.re : w.re);
}

FG_FUNCTION T NAME(cos)(T z) { return NAME(cosh)(NAME(of)(-z.im, z.re)); }

FG_FUNCTION T NAME(tanh)(T z) {
  f64 re = z.re, s = sin((f64)z.im), c = cos((f64)z.im), h = sinh(re), size = h * h + c * c;
  if (!fg_isfinite(z.im)) return fg_isinf(re) ? NAME(of)(copysign(1., re), 0) : NAME(of)(re == 0 ? re : NAN, NAN);
  if (fabs(re) > 20) return NAME(of)(copysign(1., re), 4 * s * c * exp(-2 * fabs(re)));
  return NAME(of)(h * cosh(re) / size, s == 0 ? s : s * c / size);
}

/* Annex G's recovery for a product that came out as NaN + NaN i: maps one part of a factor to a finite number that
   keeps the direction of the infinite result. */
FG_INLINE f64 NAME(direction)(f64 part, f64 other) {
  return fg_isinf(part) ? copysign(1., part) : fg_isinf(other) || part != part ? copysign(0., part) : part;
}

FG_FUNCTION T NAME(power)(T z, T w) {
  f64 re = w.re, im = w.im;
  if (im == 0 && (re == 1 || re == 2 || re == 3))
    return re == 1 ? z : NAME(multiply)(z, re == 2 ? z : NAME(multiply)(z, z));
  if (im == 0 && re == rint(re) && fabs(re) < 100 && (re >= 0 || z.re != 0 || z.im != 0)) {
    T result = NAME(of)(1, 0);
    for (int n = (int)fabs(re); n; n >>= 1, z = NAME(multiply)(z, z))
      if (n & 1) result = NAME(multiply)(result, z);
    return re < 0 ? NAME(divide)(NAME(of)(1, 0), result) : result;
  }
  if (z.re == 0 && z.im == 0) return re > 0 ? NAME(of)(0, 0) : NAME(of)(NAN, NAN);
#if defined(__aarch64__) && defined(__GNUC__) && !defined(FG_CUDA)
  /* NumPy calls the C library, which fuses these products on ARM, and the exponential magnifies the difference. */
  union { f64 parts[2]; double _Complex whole; } base = {{z.re, z.im}}, exponent = {{re, im}};
  base.whole = __builtin_cpow(base.whole, exponent.whole);
  return NAME(of)(base.parts[0], base.parts[1]);
#else
  f64 size = NAME(log_of_size)(z.re, z.im), angle = atan2((f64)z.im, (f64)z.re);
  f64 x = re * size - im * angle, y = im * size + re * angle;
  if (x != x && y != y && (fg_isinf(re) || fg_isinf(im) || fg_isinf(size))) {
    f64 a = NAME(direction)(re, im), b = NAME(direction)(im, re);
    f64 c = NAME(direction)(size, angle), d = NAME(direction)(angle, size);
    x = INFINITY * (a * c - b * d), y = INFINITY * (a * d + b * c);
  }
  return NAME(exp_of)(x, y);
#endif
}
