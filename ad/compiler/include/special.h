/* SciPy's special functions, by the loops of its ufuncs. A routine's name gives the number of operands. It takes those
   and the result, their common length, the loop's row, and the size of an element of each. */

struct { /* filled in by foreign.py */
  void (*loop)(char **arrays, const i64 *lengths, const i64 *strides, void *data);
  void *data;
} NAME(special)[2048];

#define RUN(arrays, ...) NAME(special)[row].loop((char **)arrays, &count, (i64[]){__VA_ARGS__}, NAME(special)[row].data)

FG_FUNCTION void NAME(special_1)(const void *a, void *out, i64 count, i64 row, i64 i, i64 j) {
  const void *arrays[] = {a, out};
  RUN(arrays, i, j);
}

FG_FUNCTION void NAME(special_2)(const void *a, const void *b, void *out, i64 count, i64 row, i64 i, i64 j, i64 k) {
  const void *arrays[] = {a, b, out};
  RUN(arrays, i, j, k);
}

FG_FUNCTION void NAME(special_3)(const void *a, const void *b, const void *c, void *out, i64 count, i64 row, i64 i, i64 j,
                                 i64 k, i64 l) {
  const void *arrays[] = {a, b, c, out};
  RUN(arrays, i, j, k, l);
}

FG_FUNCTION void NAME(special_4)(const void *a, const void *b, const void *c, const void *d, void *out, i64 count, i64 row,
                                 i64 i, i64 j, i64 k, i64 l, i64 m) {
  const void *arrays[] = {a, b, c, d, out};
  RUN(arrays, i, j, k, l, m);
}

#undef RUN
