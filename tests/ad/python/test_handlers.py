"""A handler sees the exceptions that Python would raise, and none that only tracing causes."""

import numpy as np
from ways import LOW, compiles, falls_back, has_no_gradient


def test_an_error_of_tracing_is_not_swallowed():
    def f(x):
        cache = {}
        try:
            return cache.setdefault(tuple(x), x @ x)
        except Exception:
            return 1e10 + x[0]

    has_no_gradient(f, "differentiated number as a key")


def test_an_overflow_under_errstate():
    def f(x):
        try:
            with np.errstate(over="raise"):
                return 1 / np.exp(2000 * x[1])
        except FloatingPointError:
            return 1e3 + x[0]

    compiles(f, LOW / 10)
    falls_back(f, LOW, match="floating-point error that np.errstate or a handler asks for")


def test_a_division_by_zero():
    def f(x):
        try:
            return float(x[1]) / float(np.floor(x[0]))
        except ZeroDivisionError:
            return 7 * x[1]

    compiles(f, LOW, LOW + 2, LOW)


def test_a_failed_factorisation():
    def f(x):
        K = np.array([[x[0], 0.6], [0.6, x[1]]])
        try:
            return np.linalg.cholesky(K).sum()
        except np.linalg.LinAlgError:
            return np.linalg.cholesky(K + np.eye(2)).sum()

    compiles(f, LOW + 1)
    falls_back(f, LOW, match="raises LinAlgError.*inside a try")
