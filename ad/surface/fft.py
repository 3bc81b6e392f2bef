"""`np.fft` on traced arrays."""
