"""The hooks reach all Python that has source, and what they cannot follow is refused."""

import contextlib
import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
from ways import differentiates, filled, has_no_gradient, traces

import flatgrad as fg

EDITED = """import numpy as np
def g(a=0.0, b=0.0): return a
def h(): return 2.5
def f(x):
    return np.sin(x[0]) + 2 * np.cos(x[0]) + g(a=2.0) * h() * x[1]**2
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [("sin(x[0]) + 2 * np.cos", "cos(x[0]) + 2 * np.sin"), ("a=2.0)", "b=2.0)"), ("2.5", "3.5"), ("**2", "**4")],
)
def test_a_function_whose_file_was_edited_runs_as_it_was_loaded(tmp_path, old, new):
    exec(compile(EDITED, path := tmp_path / "edited.py", "exec"), scope := {})
    path.write_text(EDITED.replace(old, new))
    differentiates(scope["f"])


def test_below_the_init_of_a_dataclass():
    @dataclasses.dataclass
    class Mast:
        height: float
        in_feet: dataclasses.InitVar[bool] = True

        def __post_init__(self, in_feet):
            if in_feet and isinstance(self.height, float):
                self.height *= 0.3048

    differentiates(lambda x: Mast(x[0]).height)


def test_below_code_without_source():
    exec("def shim(x): return helper(x)", scope := {"helper": lambda x: filled(x) @ x})
    differentiates(scope["shim"])


def test_below_the_standard_library():
    @contextlib.contextmanager
    def quiet():
        yield

    differentiates(quiet()(lambda x: filled(x) @ x))


def test_a_question_about_types_without_source():
    exec("def f(x): return x**2 if np.isscalar(x) else x", scope := {"np": np})
    assert fg.grad(scope["f"])(3.0) == 6


def test_a_count_with_a_float_step():
    def f(x):
        s = 0.0
        for t in itertools.count(0.0, 0.1):
            if t >= 1.0:
                return s
            s += x[0]

    traces(f)


def test_powers_of_two_are_exact():
    assert fg.jit(lambda k: 2.0**k)(np.arange(12.0)).tolist() == [2**k for k in range(12)]


def test_the_order_of_an_argument_in_memory():
    a = np.arange(6.0).reshape(2, 3).T
    f = fg.jit(lambda a: a.ravel("K"))
    for own in (a, np.ascontiguousarray(a), a):
        assert f(own).tolist() == own.ravel("K").tolist()


def test_a_number_that_passes_through_text():
    has_no_gradient(lambda x: float(f"{x[0]:.17g}") ** 2 + x[1], "reads a number from text")


def stays_a_series(x):
    given = pd.Series([1.0, 2, 3, 5]) * x[0]
    out = np.where(given > 0, given, 0)
    return (pd.Series(out) if isinstance(given, pd.Series) else out).var()


@pytest.mark.parametrize(
    "f",
    [
        stays_a_series,
        lambda x: pd.DataFrame({"a": np.ones(3) * x[0], "b": np.ones(3)}).sum(numeric_only=True).sum(),
        lambda x: pd.Series(np.array([1, np.nan, 4]) * x[0]).fillna(0).sum(),
        lambda x: pd.Series(np.array([1.26, 4]) * x[0]).round(1).sum(),
    ],
)
def test_traced_values_in_pandas(f):
    differentiates(f)


def test_a_data_frame_holds_traced_floats():
    differentiates(lambda x: (pd.DataFrame({"a": np.arange(3) * x[0], "b": np.ones(3)})["a"] ** 2).sum())


def test_an_annotation_alone_in_a_loop():
    def f(x):
        for _ in range(2):
            y: np.ndarray
            y = x**2
            if x[0] > 0.5:
                y = x * 2
            x = y
        return x.sum()

    differentiates(f)
