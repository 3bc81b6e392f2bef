import numpy as np

from .table import Row

ROWS = [
    Row(
        "quad",
        lambda sp, a, b, k: sp.integrate.quad(lambda x, k: np.sin(k * x * x), 3 + a, b, k)[0],
        (),
        (),
        (),
        compiled=True,
    ),
    Row(
        "to infinity",
        lambda sp, a, p: sp.integrate.quad(lambda x: np.sum(np.exp(-p * x)), a, np.inf)[0],
        (),
        (2,),
        rtol=1e-8,
    ),
    Row(
        "backwards",
        lambda sp, a: [
            sp.integrate.quad(lambda x: np.exp(-x * x), *ends)[0] for ends in [(np.inf, a), (a, -np.inf), (2, a)]
        ],
        (),
        rtol=1e-8,
    ),
    Row("whole line", lambda sp, a: sp.integrate.quad(lambda x: 1 / (a + x * x), -np.inf, np.inf)[0], (), rtol=1e-8),
    Row(
        "singular end",
        lambda sp, a: sp.integrate.quad(lambda x: np.cos(x) / np.sqrt(x) + np.log(a * x), 0, a)[0],
        (),
        rtol=1e-8,
        order=1,
    ),
    Row(
        "points",
        lambda sp, a: sp.integrate.quad(lambda x: np.where(x < a, x * a, np.cos(x)), 0, 1, points=[a, 7])[0],
        (),
    ),
    Row(
        "complex",
        lambda sp, a: sp.integrate.quad(lambda x: np.exp(1j * a * x), 0, 2, complex_func=True)[0],
        (),
        slow=True,
    ),
    Row("fixed_quad", lambda sp, a, p: sp.integrate.fixed_quad(lambda x: p[:, None] ** x, a, 2, n=7)[0], (), (2,)),
]
