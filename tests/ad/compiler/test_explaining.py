"""explain and profile name the user's lines."""

import inspect

import numpy as np

import flatgrad as fg


def model(x, a):
    for _ in range(500):  # time
        x = x + 1e-3 * np.tanh(x)  # step
    for name in ("a", "b"):  # names
        x = x * len(name)
    return np.sum(x) + np.sum(np.linalg.eigvalsh(a + a.T) ** 2) + np.linalg.svd(a[:3, :3])[1][0]  # rest


def line_of(comment):
    source, first = inspect.getsourcelines(model)
    return f"test_explaining.py:{first + next(k for k, text in enumerate(source) if f'# {comment}' in text)}"


ARGS = np.linspace(0, 1, 4000), np.eye(4) + np.arange(4)


def test_explain():
    report = fg.jit(fg.grad(model)).explain(*ARGS)
    rows = dict(report.rows)
    assert "compiled once" in rows[line_of("time")] and "lanes" in rows[line_of("step")]
    assert 500 * 4000 * 8 <= report.memory <= 4 * 500 * 4000 * 8
    assert str(report).splitlines()[0].split()[0] == "Line" and line_of("step") in str(report)


def test_explain_names_what_returns_to_python():
    def f(x):
        fg.debug.print("{}", x)
        return x

    assert "back to Python" in str(fg.jit(f).explain(np.ones(2)))


def test_profile():
    report = fg.jit(fg.grad(model)).profile(*ARGS)
    line, forward, backward = report.rows[0]
    assert line == line_of("step") and forward > 0 and backward > 0
    assert sum(row.forward + row.backward for row in report.rows) <= report.total * 1.001
