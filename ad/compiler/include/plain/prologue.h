#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Signed integers wrap, as NumPy's do; other compilers need -fwrapv for that. GCC's reasoning on null pointers and its
   predictive commoning are off here as they are in flatgrad's own builds. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("wrapv", "no-strict-aliasing", "no-delete-null-pointer-checks", "no-predictive-commoning", "no-math-errno")
#endif
/* These warnings look for slips of the hand. Generated code has one form for every dtype, such as x != x for NaN. */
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
