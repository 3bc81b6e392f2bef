/* The element types, for C and for CUDA C. The target's header has defined the qualifiers before this. */

typedef unsigned char b8, u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;
typedef float f32;
typedef double f64;
typedef struct { f32 re, im; } c64;
typedef struct { f64 re, im; } c128;

/* Storage-only types: they are copied, and f16 and bf16 are also converted to and from f32. */
typedef u16 f16, bf16;
typedef struct { u64 bits[2]; } f128;
typedef struct { u64 bits[4]; } c256;
typedef struct { char *start; i64 stride, length; } tape_view;

/* Why a function stopped early. */
enum { FG_CHECK = 1, FG_MEMORY, FG_INTERRUPTED };

/* A failed check: its number, the failing element, and the batch index in each enclosing map, innermost first. */
enum { FG_DEPTH = 8 };
typedef struct {
  i64 check, position, depth, batch_elements[FG_DEPTH];
  union { f64 real; i64 integer; } values[6];
} fg_report;

/* The records that one run of a loop has saved. `slot` is the index of their allocation, or negative if they share
   one. */
typedef struct { char *start; i64 capacity, slot; } fg_tape;

FG_INLINE c64 fg_c64(f32 re, f32 im) { c64 z = {re, im}; return z; }
FG_INLINE c128 fg_c128(f64 re, f64 im) { c128 z = {re, im}; return z; }
FG_INLINE tape_view fg_tape_view(char *start, i64 stride, i64 length) { tape_view s = {start, stride, length}; return s; }
#define fg_complex_f32 fg_c64
#define fg_complex_f64 fg_c128
#define fg_isinf(x) (((x) == INFINITY) | ((x) == -INFINITY))
#define fg_isfinite(x) (((x) < INFINITY) & ((x) > -INFINITY))

/* Float to integer conversions. An out-of-range value gives what the processor gives NumPy: on ARM the nearest integer,
   or 0 for NaN, and on x86 the most negative integer. Narrow types are truncated from 32 bits. */
#ifdef __aarch64__
FG_INLINE i32 fg_to_i32(f64 x) { return (i32)(x == x ? fmin(fmax(x, -2147483648.0), 2147483647.0) : 0); }
FG_INLINE u32 fg_to_u32(f64 x) { return (u32)(x > 0 ? fmin(x, 4294967295.0) : 0); }
FG_INLINE i64 fg_to_i64(f64 x) { return x >= 0x1p63 ? (i64)(~0ULL >> 1) : (i64)(x == x ? fmax(x, -0x1p63) : 0); }
FG_INLINE u64 fg_to_u64(f64 x) { return x >= 0x1p64 ? ~0ULL : (u64)(x > 0 ? x : 0); }
#define fg_to_u16(x) (u16)fg_to_u32(x)
#else
FG_INLINE i32 fg_to_i32(f64 x) { return (i32)(fabs(x) < 2147483648.0 ? x : -2147483648.0); }
FG_INLINE i64 fg_to_i64(f64 x) { return (i64)(fabs(x) < 9223372036854775808.0 ? x : -9223372036854775808.0); }
FG_INLINE u64 fg_to_u64(f64 x) {
  return x >= 9223372036854775808.0 ? (u64)fg_to_i64(x - 9223372036854775808.0) ^ 1ULL << 63 : (u64)fg_to_i64(x);
}
#define fg_to_u32(x) (u32)fg_to_i64(x)
#define fg_to_u16(x) (u16)fg_to_i32(x)
#endif
#define fg_to_i16(x) (i16)fg_to_i32(x)
#define fg_to_i8(x) (i8)fg_to_i32(x)
#define fg_to_u8(x) (u8)fg_to_u16(x)

/* i64 to f64, for which only AVX-512 has a vector instruction. Both halves are exact, so the final addition rounds as a
   cast does. */
FG_INLINE f64 fg_from_i64(i64 x) {
  union { u64 bits; f64 real; } high = {((u64)x >> 32) ^ 0x4530000080000000}, low = {(u32)x | 0x4330000000000000};
  return (high.real - 19342822341709703277445120.0) + low.real; /* 2^84 + 2^63 + 2^52 */
}

/* Half precision is computed in f32. fg_round gives the nearest number of the narrow type, ties to even, as an f32.
   None of these has a branch, so loops over them are vectorised. */
FG_INLINE u32 fg_to_bits(f32 x) { union { f32 real; u32 bits; } both = {x}; return both.bits; }
FG_INLINE f32 fg_from_bits(u32 x) { union { u32 bits; f32 real; } both = {x}; return both.real; }
FG_INLINE f32 fg_round_bf16(f32 x) {
  u32 bits = fg_to_bits(x);
  return fg_from_bits((x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}
FG_INLINE bf16 fg_narrow_bf16(f32 x) { return (bf16)(fg_to_bits(fg_round_bf16(x)) >> 16); }
FG_INLINE f32 fg_widen_bf16(bf16 x) { return fg_from_bits((u32)x << 16); }
/* Adding 2^13 times the leading power of two drops 13 bits. The scaling by 2^112 and back overflows where f16 does. */
FG_INLINE f32 fg_round_f16(f32 x) {
  i32 bits = (i32)fg_to_bits(x), power = bits & 0x7f800000;
  power = power < 0x38800000 ? 0x38800000 : power;
  power = power > 0x47800000 ? 0x47800000 : power;
  f32 large = fg_from_bits(power + (13 << 23)), size = fg_from_bits(bits & 0x7fffffff) + large - large;
  return fg_from_bits(fg_to_bits(size * fg_from_bits(0x77800000) * fg_from_bits(0x07800000)) | (bits & 0x80000000));
}
FG_INLINE f32 fg_round_to_odd(f64 x) {
  f32 y = (f32)x;
  return fg_from_bits((fg_to_bits(y) - (fabs(y) > fabs(x))) | (fabs(y) != fabs(x)));
}
FG_INLINE f16 fg_narrow_f16(f32 x) {
  i32 bits = (i32)fg_to_bits(fg_round_f16(x)), size = bits & 0x7fffffff;
  i32 small = fg_to_bits(fg_from_bits(size) + 0.5f) - 0x3f000000, normal = (size - 0x38000000) >> 13;
  i32 finite = size < 0x38800000 ? small : normal, special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  return (f16)((size < 0x7f800000 ? finite : special) | (bits >> 16 & 0x8000));
}
FG_INLINE f32 fg_widen_f16(f16 x) {
  i32 bits = x, size = bits & 0x7fff, normal = (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
  i32 small = fg_to_bits(fg_from_bits(size | 0x3f000000) - 0.5f);
  return fg_from_bits((size < 0x400 ? small : normal) | (u32)(bits & 0x8000) << 16);
}

/* Clamp a bad index to 0. A separate check reports it, but may run after the access, which must stay in bounds. */
FG_INLINE i64 fg_within(i64 index, i64 length) { return (u64)index < (u64)length ? index : 0; }
