"""Smoothing, trends, spectral densities and frequency responses."""

import numpy as np
import scipy.signal as ss

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, Scalar, Value
from flatgrad.scipy.ndimage.filters import convolve
from flatgrad.scipy.operands import covers_values, inexact, pick
from flatgrad.scipy.twins import refuse_option

Window = str | tuple[str, float] | np.ndarray


@covers_values(ss.savgol_filter)
def savgol_filter(
    x: ArrayLike,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: Scalar = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: float = 0.0,
) -> Value:
    signal, half = np.moveaxis(inexact(x), axis, -1), window_length // 2
    weights = ss.savgol_coeffs(window_length, polyorder, deriv)
    y = convolve(signal, weights, "constant" if mode == "interp" else mode, cval, axes=-1)
    if mode == "interp" and half:  # the ends come from one polynomial each, which is linear in their window
        if window_length > signal.shape[-1]:
            raise ValueError(f"{user_line()}: If mode is 'interp', window_length must be at most the size of x.")
        fit = ss.savgol_filter(np.eye(window_length), window_length, polyorder, deriv).astype(signal.dtype)
        first, last = signal[..., :window_length] @ fit[:, :half], signal[..., -window_length:] @ fit[:, -half:]
        y = np.concatenate([first, y[..., half:-half], last], -1)
    return np.moveaxis(y / delta**deriv, -1, axis)


@covers_values(ss.detrend, ignores="overwrite_data")
def detrend(data: ArrayLike, axis: int = -1, type: str = "linear") -> Value:
    if type not in ("linear", "l", "constant", "c"):
        raise ValueError(f"{user_line()}: Trend type must be 'linear' or 'constant'.")
    y = np.moveaxis(inexact(data), axis, -1)
    y, n = y - np.mean(y, -1, keepdims=True), y.shape[-1]
    if type[0] == "l" and n > 1:
        ramp = (np.arange(n) - (n - 1) / 2).astype(y.dtype)
        y = y - (y @ ramp)[..., None] * ramp / (ramp @ ramp)
    return np.moveaxis(y, -1, axis)


_detrended = detrend  # SciPy's option of the same name hides it below


@covers_values(ss.welch)
def welch(
    x: ArrayLike,
    fs: Scalar = 1.0,
    window: Window = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: str | bool = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
) -> tuple[Value, Value]:
    signal = np.moveaxis(inexact(x), axis, 0)
    is_named = isinstance(window, str | tuple)
    taper = ss.get_window(window, min(nperseg or 256, len(signal))) if is_named else inexact(window)
    m = len(taper)
    step, n = m - (m // 2 if noverlap is None else noverlap), nfft or m
    if step < 1 or n < m or m > len(signal) or scaling not in ("density", "spectrum"):
        raise ValueError(f"{user_line()}: this needs noverlap < nperseg <= nfft, and 'density' or 'spectrum'")
    if callable(detrend):
        refuse_option("signal.welch", "a function as detrend")
    segments = np.moveaxis(pick(signal, np.arange(0, len(signal) - m + 1, step)[:, None] + np.arange(m)), 1, -1)
    segments = _detrended(segments, -1, detrend) if isinstance(detrend, str) else segments
    is_half = return_onesided and signal.dtype.kind != "c"
    spectra = (np.fft.rfft if is_half else np.fft.fft)(segments * taper, n)
    power = np.mean(spectra.real**2 + spectra.imag**2, 0)
    power = power / (fs * np.sum(taper**2) if scaling == "density" else np.sum(taper) ** 2)
    power = power * np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2) if is_half else power
    frequencies = (np.fft.rfftfreq if is_half else np.fft.fftfreq)(n) * fs
    return frequencies, np.moveaxis(power, -1, axis).astype(np.finfo(signal.dtype).dtype)


@covers_values(ss.periodogram)
def periodogram(
    x: ArrayLike,
    fs: Scalar = 1.0,
    window: Window = "boxcar",
    nfft: int | None = None,
    detrend: str | bool = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
) -> tuple[Value, Value]:
    kept = np.moveaxis(np.moveaxis(inexact(x), axis, 0)[:nfft], 0, axis)
    return welch(kept, fs, window, kept.shape[axis], 0, nfft, detrend, return_onesided, scaling, axis)


@covers_values(ss.freqz)
def freqz(
    b: ArrayLike, a: ArrayLike = 1, worN: ArrayLike | None = 512, whole: bool = False, fs: Scalar = 2 * np.pi
) -> tuple[Value, Value]:
    top, bottom, count = np.atleast_1d(inexact(b)), np.atleast_1d(inexact(a)), 512 if worN is None else worN
    if top.ndim != 1 or bottom.ndim != 1:
        refuse_option("signal.freqz", "a stack of filters (use vmap)")
    is_count = isinstance(count, int | np.integer)
    w = np.arange(count) * fs / (count if whole else 2 * count) if is_count else np.atleast_1d(inexact(count))  # type: ignore[operator, arg-type]
    delay = np.exp(-2j * np.pi * w / fs)
    return w, np.polyval(top[::-1], delay) / np.polyval(bottom[::-1], delay)
