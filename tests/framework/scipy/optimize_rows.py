import numpy as np

from .table import Row

T = np.linspace(0, 2, 8)
Y = 2 * np.exp(-1.5 * T) + 0.05 * np.sin(7 * T)
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
# A minimiser is accurate only to the square root of the precision, which limits the finite differences too.
ROUGH = {"rtol": 1e-6, "slope": 1e-3, "step": 1e-2, "order": 1}


def cubic(x, a):
    return x**3 + x - a


def system(x, p):
    return [x[0] ** 3 + x[0] + x[1] * p[0] - 1, np.sinh(x[1]) - p[1] * x[0]]


def bowl(x, p):
    return np.sum(np.cosh(x - p)) + p[0] * x[0] * x[1]


def bowl_slope(x, p):
    return np.sinh(x - p) + p[0] * x[::-1]


def decay(t, height, rate):
    return height * np.exp(-rate * t)


def decay_slopes(t, height, rate):
    return np.stack([np.exp(-rate * t), -t * decay(t, height, rate)], 1)


def fields(result, names):
    return [result[name] for name in names.split()]


def fitted(sp, y, names="x cost fun jac", **options):
    misfit, slopes = lambda p, noise: decay(T, *p) - Y - noise / 9, lambda p, noise: decay_slopes(T, *p)
    return fields(sp.optimize.least_squares(misfit, [1, 1], slopes, args=(y,), **TIGHT, **options), names)


ROWS = [
    Row(
        "brentq",
        lambda sp, a, b: sp.optimize.brentq(lambda x: np.cos(9 * x) - a * x, 0, 5 + b),
        0.4,
        0.1,
        compiled=True,
        slope=1e-5,
    ),
    *(
        Row(
            name, lambda sp, a, name=name: getattr(sp.optimize, name)(cubic, 0, 1, args=(a,), xtol=1e-15), (), slow=True
        )
        for name in ("brenth", "ridder", "toms748")
    ),
    Row("bisect", lambda sp, a: sp.optimize.bisect(cubic, 0, 1, (a,), xtol=1e-15, full_output=True)[1].root, ()),
    Row("newton", lambda sp, a: sp.optimize.newton(cubic, a, lambda x, a: 3 * x**2 + 1, (a,)), (), compiled=True),
    Row("newton on arrays", lambda sp, a: sp.optimize.newton(cubic, np.ones(3), args=(a,), tol=1e-12), (3,)),
    Row("root_scalar", lambda sp, a: sp.optimize.root_scalar(cubic, a, bracket=[0, 1]).root, ()),
    Row("root_scalar secant", lambda sp, a: sp.optimize.root_scalar(cubic, a, x0=0, x1=1, xtol=1e-13).root, ()),
    Row("fsolve", lambda sp, p: sp.optimize.fsolve(system, [0, 0], p, xtol=1e-12), (2,), compiled=True),
    Row("root", lambda sp, p: sp.optimize.root(lambda x: system(x, p), [0, 0], method="lm", tol=1e-13).x, (2,)),
    Row(
        "root with a Jacobian",
        lambda sp, p: sp.optimize.root(lambda x: (cubic(x, p), np.diag(3 * x**2 + 1)), p, jac=True, tol=1e-12).x,
        (2,),
    ),
    Row("fixed_point", lambda sp, p: sp.optimize.fixed_point(lambda x: p * np.cos(x), np.ones(2), xtol=1e-13), (2,)),
    Row(
        "minimize_scalar",
        lambda sp, a: fields(sp.optimize.minimize_scalar(lambda x: np.exp(x) - a * x), "x fun"),
        (),
        **ROUGH,
    ),
    Row(
        "minimize_scalar at a bound",
        lambda sp, a, b: fields(
            sp.optimize.minimize_scalar(lambda x: np.exp(x) - a * x, bounds=(b, 2), options={"xatol": 1e-9}), "x fun"
        ),
        (),
        (),
        **ROUGH,
    ),
    Row(
        "minimize",
        lambda sp, p: fields(sp.optimize.minimize(bowl, [0, 0], (p,), jac=bowl_slope, tol=1e-7), "x fun"),
        (2,),
        compiled=True,
        **ROUGH,
    ),
    Row(
        "minimize within bounds",
        lambda sp, p, b: sp.optimize.minimize(bowl, [2, 0], (p,), bounds=[(1 + b, None), (None, 3)], tol=1e-12).x,
        (2,),
        (),
        **ROUGH,
    ),
    Row("least_squares", fitted, (8,), compiled=True, **ROUGH),
    Row("least_squares robust", lambda sp, y: fitted(sp, y, "x cost", loss="soft_l1", f_scale=0.03), (8,), **ROUGH),
    Row("least_squares bounded", lambda sp, y, b: fitted(sp, y, bounds=(0, [9, 1 + b / 9])), (8,), (), **ROUGH),
    Row(
        "curve_fit",
        lambda sp, y, s: sp.optimize.curve_fit(decay, T, Y + y / 9, sigma=1 + s, jac=decay_slopes, **TIGHT),
        (8,),
        (8,),
        compiled=True,
        **ROUGH,
    ),
    Row(
        "curve_fit with a covariance",
        lambda sp, t, s: sp.optimize.curve_fit(decay, T + t / 9, Y, [1, 1], np.eye(8) + s, True, ftol=1e-14),
        (8,),
        (),
        **ROUGH | {"rtol": 1e-5},
    ),
]
