"""Rows for what runs SciPy's own Python, or has SciPy find the indices that it needs."""

import numpy as np
import scipy.spatial.transform

from .table import Row

T, RNG = np.linspace(0, 2, 21), np.random.default_rng(0)
SIGNAL, IMAGE, SITES = np.sin(np.arange(48.0) ** 1.3), RNG.normal(size=(5, 6)), RNG.uniform(size=(12, 2))
INSIDE = SITES[:9].reshape(3, 3, 2).mean(1)
HAS_ROTATIONS = hasattr(scipy.spatial.transform, "_rotation_xp")
ROUGH = {"rtol": 1e-6, "slope": 1e-3, "step": 1e-2, "order": 1}


def rotations(sp, v):
    R = scipy.spatial.transform.Rotation
    turned = R.from_euler("xyz", v) * R.from_quat([0.1, 0.2, 0.3, 0.9]).inv()
    return turned.as_rotvec(), R.from_euler("z", 0.3).apply(v), R.from_matrix(turned.as_matrix()).as_euler("ZYX")


def designs(sp, w):
    band = sp.signal.butter(3, np.stack([w / 3, w]), "band", output="sos")
    return sp.signal.butter(4, w), band, sp.signal.cheby1(3, 1 + w, w), sp.signal.firwin(9, w)


def responses(sp, c):
    system = ([c[0], c[1]], [1, c[2], 2])
    return sp.signal.tf2ss(*system), sp.signal.lsim(system, np.sin(T), T)[1], sp.signal.step(system, T=T)[1]


def resampled(sp, x):
    signal = sp.signal
    spectra = signal.stft(x, nperseg=8)[2], signal.coherence(x, x * SIGNAL[:24], nperseg=8)[1]
    return signal.resample(x, 15), signal.resample_poly(x, 3, 2), *spectra


def images(sp, image, angle):
    turned = sp.ndimage.rotate(image, 40 * angle, reshape=False, mode="nearest")
    return sp.ndimage.zoom(image, 1.5), turned, sp.ndimage.center_of_mass(image), sp.ndimage.shift(image, 0.3, order=4)


def scattered(sp, step, heights):
    sites, si = SITES + step / 50, sp.interpolate
    kernels = [si.RBFInterpolator(sites, heights, kernel=k, epsilon=3 + step)(INSIDE) for k in ("gaussian", "cubic")]
    methods = [si.griddata(sites, heights, INSIDE * (1 + step / 90), method) for method in ("linear", "nearest")]
    return kernels, methods, si.RBFInterpolator(sites, heights, smoothing=0.1)(sites[:2] + 0.1)


def neighbours(sp, scale, x):
    far = sp.spatial.cKDTree(SITES * scale).query(x, k=2)[0]
    return far, sp.spatial.KDTree(SITES).query(x[0], p=1)[0], sp.spatial.KDTree(SITES, boxsize=1).query(x)[0]


def densities(sp, data, at):
    kde = sp.stats.gaussian_kde(data, weights=1 + data[0])
    return kde(at), kde.logpdf(at), sp.stats.gaussian_kde(SIGNAL).pdf(at[0])


def pendulum(sp, p):
    def slopes(t, y):
        return np.vstack([y[1], -p[0] * np.sin(y[0])])

    def ends(a, b):
        return np.array([a[0] - p[1], b[0] - 1])

    found = sp.integrate.solve_bvp(slopes, ends, np.linspace(0, 1 + p[2], 9), np.zeros((2, 9)), tol=1e-6)
    return found.sol([0.3, 0.6]), found.y[:, -1]


def vibration(sp, length):
    x = np.linspace(0, length, 9)
    guess = np.stack([np.sin(T[:9] * 4), np.cos(T[:9] * 4)])
    slopes, ends = lambda t, y, k: np.vstack([y[1], -k[0] * y[0]]), lambda a, b, k: np.array([a[0], b[0], a[1] - 1])
    return sp.integrate.solve_bvp(slopes, ends, x, guess, [9 / length**2], tol=1e-7).p


def elements(sp, a):
    solvers = sp.optimize.elementwise
    bracket = solvers.bracket_root(lambda x, a: x**3 - 9 * a, 0.0, args=(a,)).bracket
    root = solvers.find_root(lambda x, a: x**3 - 9 * a, bracket, args=(a,)).x
    return root, solvers.find_minimum(lambda x, a: np.cosh(x - a) + a * x, (-3.0, 0.1, 4.0), args=(a,)).f_x


def eigenpairs(sp, d, e):
    matrix = sp.sparse.diags([e, d + np.arange(8), e], [-1, 0, 1])
    w, v = sp.sparse.linalg.eigsh(matrix, 2, sp.sparse.diags(1 + d), sigma=-1.0)
    return w, v**2, sp.sparse.linalg.eigsh(matrix, 3, which="SA", return_eigenvectors=False)


def flows(sp, a, b):
    matrix, act = sp.sparse.csr_array(IMAGE[:, :5]) * a, sp.sparse.linalg.expm_multiply
    return act(matrix, b), act(matrix, b, 0.5, 2, 3)


def fits(sp, y):
    found = sp.optimize.leastsq(lambda p: p[0] * np.exp(-p[1] * T[:6]) - y, [1, 1], xtol=1e-14, ftol=1e-14)
    return found[0], sp.optimize.nnls(IMAGE.T[:, :4] + y[0], y)


def integrals(sp, a):
    area = sp.integrate.dblquad(lambda y, x: np.exp(-a[0] * x * y), 0, a[1], 0, lambda x: x * a[0])[0]
    return area, sp.integrate.quad_vec(lambda x: np.exp(-1j * a * x), 0, a[1])[0]


def legendre(sp, x):
    pairs = [(0, 3), (2, 3), (-1, 2), (1, 2.5), (3, 2)]
    harmonics = sp.special.sph_harm_y(np.array([[0], [3], [3], [2]]), np.array([[0], [2], [-3], [1]]), 5 * x, x[::-1])
    return [sp.special.lpmv(m, v, x) for m, v in pairs], harmonics


def elliptic(sp, u, m):
    functions = sp.special.ellipj, sp.special.ellipkinc, sp.special.ellipeinc
    return [f(6 * u, own) for f in functions for own in (m, m / 100)]


def gamma_zeros(sp, h):
    x, special = h - 0.5, sp.special
    return special.binom(2 + x, 3), special.binom(2.5, x - 1), special.poch(x - 2, [1, 4]), special.rgamma(x - 1)


ROWS = [
    *([Row("Rotation", rotations, (3,), compiled=True)] if HAS_ROTATIONS else []),
    *(
        [Row("Rotation at rest", lambda sp, v: rotations(sp, v - 0.5), np.full(3, 0.5), order=1)]
        if HAS_ROTATIONS
        else []
    ),
    Row("designs", designs, 0.4),
    Row("responses", responses, (3,), compiled=True),
    Row("a numerator that starts with 0", lambda sp, b: sp.signal.tf2ss([b, 1], [1, 2, 3])[2], 1e-3, slow=True),
    Row("an input of 0", lambda sp, u: sp.signal.lsim(([1], [1, 1, 2]), u - 0.5, T)[1], np.full(21, 0.5)),
    Row("lfilter_zi", lambda sp, a: sp.signal.lfilter_zi([1, 2], a), np.array([1.0, 0.3, 0.2])),
    Row("resampling", resampled, (24,)),
    Row("images", images, (5, 6), ()),
    Row("Akima", lambda sp, y, at: sp.interpolate.Akima1DInterpolator(T[:8], y)(at / 2), (8,), (3,)),
    Row("scattered", scattered, (), (12,), rtol=1e-8),
    Row("neighbours", neighbours, (), (3, 2), compiled=True),
    Row("gaussian_kde", densities, (2, 7), (2, 3)),
    Row("solve_bvp", pendulum, (3,), slope=1e-4, step=1e-2, order=1, loops=True),
    Row("solve_bvp with a parameter", vibration, 1.2, slope=1e-4, step=1e-2, order=1, slow=True, loops=True),
    Row("elementwise", elements, (3,), rtol=1e-7, slope=1e-5, step=1e-3, order=1),
    Row("eigsh", eigenpairs, (8,), (7,), rtol=1e-8),
    Row("expm_multiply", flows, (), (5,), slow=True),
    Row("schur", lambda sp, a: (sp.linalg.schur(a + IMAGE[:4, :4]), sp.linalg.polar(a)), (4, 4)),
    Row("leastsq and nnls", fits, (6,), **ROUGH),
    Row("dblquad and quad_vec", integrals, (2,), rtol=1e-8, slow=True),
    Row("Legendre", legendre, (3,)),
    Row("elliptic", elliptic, (2,), (2,)),
    Row("zeros of 1 / gamma", gamma_zeros, 0.5, slope=1e-5),
    Row(
        "other distributions",
        lambda sp, x, c: (sp.stats.burr(c, 2).cdf(x), sp.stats.levy.logpdf(x, 0, c)),
        (3,),
        (),
        loops=True,
    ),
    Row("tests", lambda sp, x: (sp.stats.ttest_ind(x, x**2).pvalue, sp.stats.describe(x)[1:], sp.stats.iqr(x)), (7,)),
]
