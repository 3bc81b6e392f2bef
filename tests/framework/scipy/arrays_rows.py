"""Integrals of samples, transforms, filters and distances."""

import itertools

import numpy as np
import scipy.signal

from .table import Row

MODES = ["full", "same", "valid"]
EDGES = ["reflect", "constant", "nearest", "mirror", "wrap"]
GRID_EDGES = [*EDGES, "grid-constant", "grid-wrap", "grid-mirror"]
METRICS = "euclidean sqeuclidean cityblock chebyshev minkowski seuclidean mahalanobis cosine correlation"
POINTS = np.array([[0.3, 2.2, 14.7, -0.7, 17.6, -20.3], [1.4, 3.8, 0.1, 2.3, 15.2, 40.4]])
SECTIONS = scipy.signal.butter(3, 0.3, output="sos")


def simpson(sp, y, x):
    points = np.cumsum(x)
    return [
        (sp.integrate.simpson(y[:, :n], points[:n]), sp.integrate.simpson(y.T[:n], dx=x[0], axis=0))
        for n in range(2, 7)
    ]


def trapezoids(sp, y, x):
    si = sp.integrate
    return (
        si.trapezoid(y, x),
        si.trapezoid(y, dx=0.5),
        si.cumulative_trapezoid(y, x),
        si.cumulative_trapezoid(y, y**2, axis=0, initial=0),
    )


def fourier(sp, x):
    sf = sp.fft
    lines = [getattr(sf, name)(x, 5, 0, "ortho") for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")]
    return (
        lines,
        sf.fft2(x, workers=2),
        sf.irfftn(sf.rfftn(x), x.shape),
        sf.ifftn(x, 3),
        sf.fftshift(x),
        sf.fftfreq(4, x[0, 0]),
    )


def trigonometric(name):
    def f(sp, x):
        options = itertools.product((1, 2, 3, 4), (None, "ortho", "forward"))
        one, many = getattr(sp.fft, name), getattr(sp.fft, name + "n")
        others = (
            one(x * (1 + 2j), n=6, axis=0),
            one(x, 3, 3, norm="ortho", orthogonalize=False),
            many(x, s=(2, 5)),
            many(x, 1),
        )
        return [one(x, kind, norm=norm) for kind, norm in options], others

    return Row(name, f, (3, 4))


def convolutions(*names, **options):
    return lambda sp, a, b: [
        getattr(sp.signal, n)(*pair, mode, **options) for n in names for mode in MODES for pair in [(a, b), (b, a)]
    ]


def lfilter(sp, b, a, x, zi):
    a = a + 2 * np.eye(len(a))[0]
    return sp.signal.lfilter(b, a, x), sp.signal.lfilter(b, a, x.T, 0, zi.T), sp.signal.lfilter(a, 2.0, x[:, :1], zi=zi)


def zero_phase(sp, b, a, x):
    both = [sp.signal.filtfilt(b, a + 2 * np.eye(3)[0], x, padtype=pad) for pad in ("odd", "even", "constant", None)]
    return both, sp.signal.sosfiltfilt(SECTIONS, x), sp.signal.hilbert(x), sp.signal.hilbert(x, 5)


def sections(sp, parts, x, zi):
    return sp.signal.sosfilt(np.insert(parts, 3, 1.0, axis=1), x, zi=zi), sp.signal.sosfilt(SECTIONS, x, 0)


def smoothed(sp, x, delta):
    ss = sp.signal
    fits = ss.savgol_filter(x, 5, 2), ss.savgol_filter(x.T, 4, 2, 1, delta, 0), ss.savgol_filter(x, 5, 3, mode="mirror")
    return fits, ss.detrend(x), ss.detrend(x, 0, "constant")


def spectra(sp, x, fs):
    ss = sp.signal
    halves = ss.welch(x, fs, nperseg=4), ss.welch(x.T, window=np.ones(5), noverlap=1, nfft=7, detrend="linear", axis=0)
    whole = (
        ss.periodogram(x * 1j, fs, return_onesided=False, scaling="spectrum"),
        ss.periodogram(x, nfft=6, detrend=False),
    )
    return halves, whole, ss.freqz(x[0, :3], [1, fs], 4), ss.freqz(x[0], worN=x[1], fs=fs)


def fftpack(sp, x):
    return [getattr(sp.fftpack, name)(x) for name in ("fft", "ifft", "fft2", "ifftn", "dct", "idct", "dst", "idst")]


def windows(sp, x, w, c):
    sn = sp.ndimage
    whole = [f(x, w, mode=mode, cval=c, origin=(0, -1)) for f in (sn.convolve, sn.correlate) for mode in EDGES]
    return whole, sn.convolve1d(x, w[0], 0), sn.correlate1d(x, w[1] * 1j, origin=1)


def smoothing(sp, x, sigma):
    sn = sp.ndimage
    bells = (
        sn.gaussian_filter(x, 5.0),
        sn.gaussian_filter(x, (0, 1), mode="nearest"),
        sn.gaussian_filter1d(x, 0.7, 0, 3),
    )
    boxes = sn.uniform_filter(x), sn.uniform_filter(x, (2, 4), mode=("wrap", "constant")), sn.uniform_filter1d(x, 3)
    return bells, sn.gaussian_filter(x, sigma, (1, 0), radius=2), boxes


def sampled(order):
    def f(sp, x, at, c):
        return [sp.ndimage.map_coordinates(x, at, order=order, mode=mode, cval=c) for mode in GRID_EDGES]

    return Row(f"map_coordinates of order {order}", f, (17, 16), POINTS, 0.4, slow=order in (2, 4, 5))


def moved(sp, x, shift, matrix):
    return sp.ndimage.shift(x, shift), sp.ndimage.affine_transform(x, matrix, shift, (3, 3), order=1, mode="mirror")


def distances(sp, a, b):
    sd = sp.spatial.distance
    return [(sd.cdist(a, b, metric), sd.pdist(a, metric)) for metric in METRICS.split()]


def distance_options(sp, a, w):
    sd = sp.spatial.distance
    pairs = sd.euclidean(a[0], a[1], w), sd.cosine(a[0], w), sd.mahalanobis(a[0], a[1], np.diag(w))
    own = sd.cdist(a, a[:2], lambda u, v: np.sum(w * u * v))
    square = sd.squareform(sd.pdist(a, "minkowski", p=3, w=w))
    return pairs, own, square, sd.squareform(square), sp.spatial.distance_matrix(a, a)


ROWS = [
    Row("simpson", simpson, (2, 6), (6,)),
    Row("trapezoid", trapezoids, (2, 5), (5,), compiled=True),
    Row("fft", fourier, (3, 4)),
    *map(trigonometric, ["dct", "idct", "dst", "idst"]),
    Row("dctn", lambda sp, x: sp.fft.dctn(x), (3, 4), compiled=True),
    Row("convolve", convolutions("convolve", "correlate", "fftconvolve", "oaconvolve"), (7,), (4,)),
    Row(
        "complex correlate",
        lambda sp, a, b: convolutions("correlate", "fftconvolve")(sp, a + 1j, b * 1j),
        (4, 3),
        (2, 2),
    ),
    Row("long windows", convolutions("convolve", method="direct"), (9, 7), (7, 5)),
    Row("convolve2d", convolutions("convolve2d", "correlate2d"), (4, 5), (2, 3)),
    Row(
        "boundaries",
        lambda sp, a, b: [sp.signal.convolve2d(a, b, "same", e, 2) for e in ("fill", "wrap", "symm")],
        (4, 5),
        (2, 3),
    ),
    Row("along axes", lambda sp, a, b: sp.signal.fftconvolve(a, b, "same", axes=1), (3, 6), (1, 3)),
    Row("lfilter", lfilter, (2,), (3,), (2, 6), (2, 2), compiled=True),
    Row("complex lfilter", lambda sp, a, x: sp.signal.lfilter([1], [1, a], x), 0.3 + 0.4j, (5,)),
    Row("filtfilt", zero_phase, (3,), (3,), (2, 14)),
    Row("sosfilt", sections, (2, 5), (3, 6), (2, 3, 2)),
    Row("savgol_filter", smoothed, (2, 9), 0.5),
    Row("spectra", spectra, (2, 9), 0.5),
    Row("fftpack", fftpack, (2, 3)),
    Row("windows", windows, (4, 5), (2, 3), 0.5),
    Row("smoothing", smoothing, (4, 5), 0.8),
    Row(
        "edges",
        lambda sp, x: (sp.ndimage.laplace(x, mode="wrap"), sp.ndimage.sobel(x), sp.ndimage.prewitt(x, 0)),
        (4, 5),
        compiled=True,
    ),
    *map(sampled, range(6)),
    Row("shift", moved, (5, 6), (2,), (2, 2)),
    Row("distances", distances, (5, 3), (2, 3)),
    Row("distance options", distance_options, (4, 3), (3,), compiled=True),
]
