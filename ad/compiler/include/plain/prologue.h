#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Signed integers wrap, as NumPy's do; other compilers need -fwrapv for that. GCC's deletion of null-pointer checks and
   its predictive commoning are off, as in flatgrad's own builds. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("wrapv", "no-strict-aliasing", "no-delete-null-pointer-checks", "no-predictive-commoning", "no-math-errno")
#endif
/* These warnings catch mistakes in hand-written code. Generated code uses one form for all dtypes, such as x != x for
   NaN. */
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wparentheses"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-function"
#endif
#ifdef __FAST_MATH__
#error "exp, log and tanh here rely on IEEE arithmetic: build this file without -ffast-math"
#endif
