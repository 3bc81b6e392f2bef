"""Rewritten code means what the original does, and shows the user's own lines."""

import functools
import importlib.util
import linecache
import math
import subprocess
import sys
import traceback

import numpy as np
import pytest
from as_written import X, check, recorded
from ways import compiles

import flatgrad as fg

SCALE, CALLS = 2.0, 0


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return float(function(*args, **kwargs))

    return wrapper


class Vector:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __add__(self, other):
        return Vector(*np.array([self.x + other.x, self.y + other.y], float))

    def __rmul__(self, factor):
        return Vector(float(factor) * self.x, factor * self.y)

    def __abs__(self):
        return math.hypot(self.x, self.y)

    def __getitem__(self, k):
        return math.sin(self.y) if k else self.x

    def __iter__(self):
        yield from (math.cos(self.x), self.y)

    def __call__(self, t):
        return self.x if t > 0.5 else self.y

    @staticmethod
    @logged
    def half(y):
        return y / 2

    @classmethod
    def diagonal(cls, y):
        return cls(y, math.exp(y))


def special_methods(x):
    v = x[2] * (Vector(x[0], x[1]) + Vector.diagonal(x[3]))
    a, b = v
    return abs(v) + v[1] + a * b + v(x[0]) + v.half(x[1])


class Lazy:
    def __init__(self, y):
        self.__y = y

    @functools.cached_property
    def root(self):
        return math.sqrt(self.__y)

    def __getattr__(self, name):
        return math.exp(self.__y)

    def __enter__(self):
        self.__y = math.cos(self.__y)
        return self

    def __exit__(self, *details):
        pass


def attributes(x):
    with Lazy(x[0]) as lazy:
        return lazy.root + lazy.anything


def scopes(x, /, power: "Unknown" = 2, *rest, shift=SCALE, **options):  # noqa: F821
    global CALLS
    import math as m

    y: float = x[0]
    f, g = lambda z: m.sin(z) if z > 0.5 else z, lambda z: m.cos(z) if z > 0.5 else -z
    late = [lambda: k for k in range(3)]  # noqa: B023

    class Local:
        factor = 3

    def inner(z, bound=float(y)):
        return z * bound * Local.factor

    if x[1] > 0:
        y = inner(y) ** power
        CALLS = 0
    del inner
    (a, b), c = (x[:2], x[2])
    return f(y) + g(x[1]) + late[0]() + a * b * c + shift + sum({k: x[k] for k in range(2)}.values())


def reads_its_frame(x):
    y = float(x[0])
    for k in range(3):
        y = y * k + 1
    return eval("y") * locals()["k"] * x[1]


def matches(x, kind="pair"):
    match kind, x[0]:
        case "pair", y if kind:
            if y > 0:
                return math.sin(y)
    return 0.0


@pytest.mark.parametrize("f", [special_methods, attributes, scopes, reads_its_frame, matches])
def test_a_function_keeps_its_meaning(f):
    check(f)


@pytest.mark.parametrize("transform", [fg.grad, fg.jit])
def test_a_traceback_shows_the_users_lines(transform):
    def f(x):
        for _ in range(2):
            if x.size:
                x = x @ np.ones(9)

    with pytest.raises(ValueError, match="9") as caught:
        transform(f)(X)
    own = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert (own[-1].name, own[-1].line) == ("f", "x = x @ np.ones(9)")


SOURCE = "import numpy as np\n\ndef f(x):\n    return np.sin(x) if x > 0 else 2 * x\n"


def test_a_file_that_has_changed_is_not_believed(tmp_path):
    (path := tmp_path / "edited.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(SOURCE.replace("2 *", "3 *"))
    assert fg.grad(module.f)(-1.0) == 2
    with pytest.raises(fg.TraceError, match="has changed since it was imported"):
        recorded(module.f)(1.0)
    compiles(module.f, 1.0, -1.0)


def test_a_missing_source_is_named_first_unless_the_error_is_in_a_callee():
    def unpack(x):
        return np.unpackbits(x)

    exec("def f(x): return float(x)\ndef g(x): return 2 * unpack(x)", scope := {"unpack": unpack})
    cause = "has no source, so it runs without hooks"
    with pytest.raises(fg.TraceError, match=rf"^<string>:1: f {cause}\. This line turns a traced value"):
        fg.grad(scope["f"])(1.0)
    assert f"not compiled: f {cause}" in str(fg.jit(fg.grad(scope["f"])).explain(1.0))
    with pytest.raises(fg.TraceError, match=rf"^test_rewriting.py:\d+.*unpackbits.*\(g {cause}\)$"):
        fg.grad(scope["g"])(1.0)


def test_a_function_with_no_source_runs_as_it_is():
    exec(SOURCE, scope := {})
    assert fg.grad(scope["f"])(-1.0) == 2
    with pytest.raises(fg.TraceError, match="f has no source"):
        recorded(scope["f"])(1.0)
    compiles(scope["f"], 1.0, -1.0)


def test_a_notebook_cell():
    """Its statements are compiled one by one, and its text is only in linecache."""
    name, scope = "<ipython-input-1>", {"np": np}
    linecache.cache[name] = len(SOURCE), None, SOURCE.splitlines(True), name
    exec(compile(SOURCE.replace("import numpy as np", ""), name, "exec"), scope)
    assert recorded(scope["f"])(-1.0) == -2


def test_a_command_line():
    code = f"{SOURCE}import flatgrad as fg\nprint(fg.vmap(f)(np.array([-1.0])))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[-2.]\n"
