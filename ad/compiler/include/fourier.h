/* Fourier transforms of rows, by the loops behind np.fft, which are pocketfft's. T is the real type. */

struct { /* foreign.py fills it in: fft, ifft, rfft for even and for odd lengths, and irfft */
  void (*loop)(char **arrays, const i64 *lengths, const i64 *strides, void *data);
  void *data;
} NAME(fourier)[5];

/* A row has `x_length` elements of `x_size` bytes, and so on. The results are divided by `divisor`, or by its root. */
FG_FUNCTION void NAME(transform)(const void *x, void *y, i64 rows, i64 x_length, i64 x_size, i64 y_length, i64 y_size,
                                 i64 kind, i64 divisor, i64 is_root) {
  T factor = 1 / (is_root ? sqrt(divisor) : divisor);
  char *arrays[] = {(char *)x, (char *)&factor, y};
  i64 lengths[] = {rows, x_length, y_length}, strides[] = {x_length * x_size, 0, y_length * y_size, x_size, y_size};
  NAME(fourier)[kind].loop(arrays, lengths, strides, NAME(fourier)[kind].data);
}
