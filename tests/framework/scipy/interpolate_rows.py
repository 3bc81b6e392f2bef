import numpy as np

from .table import Row

X, AT = np.array([0.0, 0.7, 1.1, 2.0, 2.6, 3.3, 4.0]), np.array([-0.3, 0.3, 1.3, 2.45, 3.9, 4.5])
Y, TABLE = (7,), np.cos(np.arange(14.0).reshape(2, 7))
KINDS = ["linear", "nearest", "nearest-up", "previous", "next", "zero", "slinear", "quadratic", "cubic", 4]
POINTS = np.array([[0.3, 1.3], [2.45, 0.2], [3.9, 2.2], [4.5, 1.0]])
SURFACE = np.sin(X[:, None] + X[:6] ** 2)


def everything(spline, at):
    calculus = spline.derivative()(at), spline.antiderivative()(at), spline.integrate(at[0], at[3])
    return spline(at), spline(at[1], 2), spline(at, extrapolate=False), spline.c, *calculus


def cubic_ends(sp, x, y, at, slope):
    ends = ["natural", "clamped", ((1, slope), (2, -slope)), ("not-a-knot", (1, 0.5))]
    return [sp.interpolate.CubicSpline(x[:n], y[:n], bc_type=end)(at) for end in ends for n in (2, 3, 7)]


def periodic(sp, x, y, at):
    splines = [sp.interpolate.CubicSpline(x[:n], np.append(y[: n - 1], y[0]), bc_type="periodic") for n in (2, 3, 7)]
    return [(spline(at), spline.integrate(at[0], at[-1] + 0.1)) for spline in splines]


def conditions(sp, x, y, at, slope):
    cases = [
        (3, "natural"),
        (3, ([(1, slope)], "clamped")),
        (2, (None, [(1, slope)])),
        (5, ([(1, 0), (2, slope)],) * 2),
    ]
    return [sp.interpolate.make_interp_spline(x, y, k, bc_type=ends)(at) for k, ends in cases]


def fitpack(sp, x, y, at):
    si = sp.interpolate
    tck, spline = si.splrep(x, y), si.InterpolatedUnivariateSpline(x, y, k=2, ext=3)
    evaluated = [si.splev(at, tck, der, ext) for der in (0, 1) for ext in (0, 1, 3)]
    return tck[:2], evaluated, spline(at), spline.derivative()(at), spline.integral(at[0], at[3])


def fixed_tables(sp, at):
    si = sp.interpolate
    lines = [si.interp1d(X, TABLE, kind, fill_value="extrapolate") for kind in ("linear", "previous", "cubic")]
    splines = [si.CubicSpline(X, TABLE, 1), si.Akima1DInterpolator(X, TABLE[0]), si.make_interp_spline(X, TABLE.T)]
    surfaces = (
        si.RegularGridInterpolator((X, X[:6]), SURFACE)((at[1], at[2])),
        si.RectBivariateSpline(X, X[:6], SURFACE),
    )
    smooth = si.UnivariateSpline(X, TABLE[1], s=0.1)
    return [f(at) for f in (*lines, *splines, smooth)], surfaces[0], surfaces[1].ev(at, at[::-1])


def gridded(*methods, **options):
    def f(sp, x, values, points):
        grid = (x, X[5::-1])
        made = [
            sp.interpolate.RegularGridInterpolator(grid, values, m, False, fill, **options)
            for m in methods
            for fill in (None, 1.0)
        ]
        return [(g(points), g(points[0]), g((points[:, :1], points[:, 1]))) for g in made]

    return f


def bivariate(sp, x, values, at):
    spline = sp.interpolate.RectBivariateSpline(x, X[:6], values, ky=2)
    return spline(at, at[1:3]), spline.ev(at[1:3], at[2], dx=1)


def direct_solver(matrix, side, **options):
    return np.linalg.solve(matrix.toarray(), side), 0


ROWS = [
    Row(
        "interp1d",
        lambda sp, x, y, at: [sp.interpolate.interp1d(x, y, k, fill_value="extrapolate")(at) for k in KINDS],
        X,
        Y,
        AT,
    ),
    Row(
        "interp1d unsorted",
        lambda sp, x, y, at: sp.interpolate.interp1d(x[::-1], y, axis=1)(at[1:5].reshape(2, 2)),
        X,
        (2, 7, 3),
        AT,
    ),
    Row(
        "interp1d filled",
        lambda sp, y, at, v: sp.interpolate.interp1d(X, y, bounds_error=False, fill_value=(v, 2))(at),
        Y,
        AT,
        0.5,
        compiled=True,
    ),
    Row("CubicSpline", lambda sp, x, y, at: everything(sp.interpolate.CubicSpline(x, y, axis=1), at), X, (2, 7), AT),
    Row(
        "short splines",
        lambda sp, x, y, at: [sp.interpolate.CubicSpline(x[:n], y[:n])(at) for n in (2, 3, 4)],
        X,
        Y,
        AT,
        compiled=True,
    ),
    Row("ends", cubic_ends, X, Y, AT, 0.3),
    Row("periodic", periodic, X, Y, AT),
    Row("Hermite", lambda sp, x, y, d, at: sp.interpolate.CubicHermiteSpline(x, y, d)(at), X, Y, Y, AT),
    Row(
        "Pchip",
        lambda sp, x, y, at: [sp.interpolate.PchipInterpolator(x[:n], y[:n])(at) for n in (2, 7)],
        X,
        TABLE.T,
        AT,
    ),
    Row("PPoly", lambda sp, c, x, at: everything(sp.interpolate.PPoly(c, x[::-1]), at), (3, 6), X, AT),
    Row("degrees", lambda sp, x, y, at: [sp.interpolate.make_interp_spline(x, y, k)(at) for k in range(6)], X, Y, AT),
    Row(
        "make_interp_spline",
        lambda sp, y, at: everything(sp.interpolate.make_interp_spline(X, y, axis=1), at),
        (2, 7),
        AT,
    ),
    Row("conditions", conditions, X, Y, AT, 0.3),
    Row(
        "BSpline",
        lambda sp, t, c, at: [everything(sp.interpolate.BSpline(t, c, 2, e), at) for e in (False, "periodic")],
        X,
        (4,),
        AT,
    ),
    Row("FITPACK", fitpack, X, Y, AT),
    Row("fixed tables", fixed_tables, AT),
    Row("grids", gridded("linear", "nearest"), X, (7, 6, 2), POINTS),
    Row("smooth grids", gridded("cubic", "quintic", solver=direct_solver), X, (7, 6), POINTS, rtol=1e-8),
    Row("interpn", lambda sp, v, p: sp.interpolate.interpn((X, X[:6]), v, p[:3]), SURFACE, POINTS, compiled=True),
    Row("RectBivariateSpline", bivariate, X, SURFACE, AT),
]
