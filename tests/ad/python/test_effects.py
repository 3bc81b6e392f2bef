"""The table of library calls, held to what NumPy, SciPy and the standard library really do."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import datetime
import functools
import hashlib
import heapq
import importlib
import inspect
import io
import math
import multiprocessing
import operator
import os
import pathlib
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
import types

import numpy as np
import pytest
from scipy import interpolate, linalg, ndimage, optimize, sparse, spatial, special, stats
from scipy.sparse import linalg as sparse_linalg

from flatgrad.ad.core import heap
from flatgrad.ad.core.dispatch import REGISTRY
from flatgrad.ad.python.effects import Effects, World, effects_of, is_labelled, numerical, with_out_by_name

pytestmark = pytest.mark.filterwarnings("ignore")
MODULES = [name for name, rows in numerical.ROWS.items() if any(names == "*" for _, names in rows)]
MODULES.remove("matplotlib.pyplot")
# They draw from the global generator, but that changes their results by rounding only.
RANDOMISED = ("logm", "fractional_matrix_power", "expm", "expm_multiply", "svds", "eigs", "eigsh")
RANDOMISED += ("BarycentricInterpolator", "barycentric_interpolate")
WITHOUT_SAMPLES = ("scipy.differentiate", "scipy.optimize.elementwise", "scipy.spatial.transform")
# Their compiled code trusts its options, and can corrupt memory if they make no sense. They get only outputs and flags.
UNCHECKED = ("scipy.ndimage", "scipy.interpolate", "scipy.integrate", "scipy.optimize")
# Slow on any input, or compiled code that does not check its arguments.
SKIPPED = set(
    """as_strided ndarray recarray chararray shgo direct bootstrap permutation_test goodness_of_fit dunnett tukey_hsd
    multiscale_graphcorr sobol_indices differential_evolution dual_annealing basinhopping make_distribution
    splint splev sproot spalde bisplev""".split()  # noqa: SIM905
)


@pytest.fixture(autouse=True)
def _in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def matrix():
    return np.asfortranarray([[4.0, 1.0, 0.5], [1.0, 3.0, 0.25], [0.5, 0.25, 2.0]])


def vector():
    return np.array([0.75, 0.25, 0.5])


def indices():
    return np.array([2, 0, 1])


def with_nan():
    return np.array([2.0, np.nan, 1.0])


def mask():
    return np.array([True, False, True])


def one():
    return 1


SAMPLES = [
    [matrix] * 4,
    [vector] * 4,
    [matrix, vector, vector, vector],
    [vector, indices, vector, one],
    [with_nan, one, one, one],
    [mask, vector, vector, one],
    [lambda: [vector(), vector()], one, one, one],
    [lambda: 3, one, vector, vector],
    [lambda: np.arange(9.0), lambda: np.cos(np.arange(9.0)), one, one],
]


def contents(x):
    if isinstance(x, np.ma.MaskedArray):
        return contents(x.data), contents(np.ma.getmaskarray(x))
    if isinstance(x, np.ndarray):
        return x.shape, x.dtype, x.flags.writeable, x.tobytes()
    if sparse.issparse(x):
        return contents(x.toarray())
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state
    if isinstance(x, list | tuple | collections.deque):
        return [contents(item) for item in x]
    return copy.copy(x) if isinstance(x, dict | set | bytearray) else None


def global_state():
    _, key, *rest = np.random.get_state()
    return key.tobytes(), rest


class Checker:
    """Makes calls, and notes every effect that the table does not declare."""

    def __init__(self):
        self.faults, self.calls, self.changes = set(), 0, 0

    def call(self, function, args, kwargs, name):
        effects = effects_of(function, args, kwargs)
        if effects is None or effects.world is World.WRITES:
            return None
        given = [getattr(function, "__self__", None), *args, *kwargs.values()]
        before = list(map(contents, given))
        try:
            result = function(*args, **kwargs)
        except Exception:
            return None
        self.calls += 1
        for k, x in enumerate(given):
            if contents(x) != before[k]:
                self.changes += 1
                if not any(x is written for written in effects.writes):
                    self.faults.add(f"{name} writes argument {k} of {len(args)} and {list(kwargs)}")
        return [result]

    def sweep(self, make, name):
        """``make`` gives the function, so that a method has a new object each time."""
        try:
            parameters = list(inspect.signature(make()).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        needed = sum(p.default is p.empty for p in positional)
        is_open = not parameters or any(p.kind is p.VAR_POSITIONAL for p in parameters)
        state, depth = global_state(), 1 if name.startswith(UNCHECKED) else 3
        for sample in SAMPLES:
            for count in range(needed, 5) if is_open else range(needed, len(positional) + 1)[:depth]:
                if count > 4 or not (found := self.call(make(), [x() for x in sample[:count]], {}, name)):
                    continue
                for key, value in self.options(parameters, found[0]):
                    self.call(make(), [x() for x in sample[:count]], {key: value()}, name)
                    if key in (names := [p.name for p in positional])[count:]:
                        between = [p.default for p in positional[count : names.index(key)]]
                        self.call(make(), [*(x() for x in sample[:count]), *between, value()], {}, name)
        if global_state() != state and name.rpartition(".")[2] not in RANDOMISED:
            self.faults.add(f"{name} draws from the global generator")

    @staticmethod
    def options(parameters, result):
        for name in [p.name for p in parameters] or ["out"]:
            if name.startswith(("overwrite", "inplace", "in_place")):
                yield name, lambda: True
            elif name == "copy":
                yield name, lambda: False
            elif name in ("rng", "seed", "random_state"):
                yield name, lambda: np.random.default_rng(0)
            elif name in ("out", "output", "distances", "kwargs") and isinstance(result, np.ndarray | np.generic):
                yield name.replace("kwargs", "out"), lambda: np.ones_like(result)


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODULES)
def test_a_modules_functions_do_only_what_is_declared(name, tmp_path):
    module, checker = importlib.import_module(name), Checker()
    for key in getattr(module, "__all__", dir(module)):
        function = getattr(module, key, None)
        is_special = isinstance(function, np.ufunc) and name == "scipy.special"
        if callable(function) and not (key.startswith("_") or key in SKIPPED or is_special):
            checker.sweep(lambda function=function: function, f"{name}.{key}")
    assert not checker.faults, "\n".join(sorted(checker.faults))
    assert not list(tmp_path.iterdir())
    assert checker.calls or name in WITHOUT_SAMPLES


def test_whatever_can_be_traced_is_known():
    checker = Checker()
    for key in REGISTRY:
        function = vars(np).get(key) or vars(special).get(key) if isinstance(key, str) else key
        if callable(function):
            assert effects_of(function, (), {}) is not None, key
            checker.sweep(lambda function=function: function, str(key))
    assert not checker.faults, "\n".join(sorted(checker.faults))
    assert checker.changes > 100


OBJECTS = {
    "ndarray": matrix,
    "vector": vector,
    "scalar": lambda: np.float64(2),
    "matrix": lambda: np.matrix(matrix()),
    "masked": lambda: np.ma.masked_invalid(with_nan()),
    "ufunc": lambda: np.add,
    "generator": lambda: np.random.default_rng(0),
    "csr": lambda: sparse.csr_array(matrix()),
    "lil": lambda: sparse.lil_matrix(matrix()),
    "list": lambda: [3, 1, 2],
    "dict": lambda: {1: 2},
    "set": lambda: {1, 2},
    "deque": lambda: collections.deque([3, 1, 2]),
    "Counter": lambda: collections.Counter([3, 1, 1]),
    "OrderedDict": lambda: collections.OrderedDict({1: 2}),
    "bytearray": lambda: bytearray(b"ab"),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_an_objects_methods_do_only_what_is_declared(kind):
    make, checker = OBJECTS[kind], Checker()
    for name in dir(make()):
        if inspect.isroutine(getattr(type(make()), name, None)):
            checker.sweep(lambda name=name: getattr(make(), name), name)
    assert not checker.faults, "\n".join(sorted(checker.faults))
    assert checker.calls


def test_every_public_method_of_an_array_is_known():
    a = vector()
    names = [name for name in dir(a) if not name.startswith("_") and callable(getattr(np.ndarray, name, None))]
    assert [name for name in names if effects_of(getattr(a, name), (), {}) is None] == []
    assert [name for name in names if effects_of(getattr(np.ndarray, name), (a,), {}) is None] == []


ANY_TAKES_A_DTYPE = np.lib.NumpyVersion(np.__version__) < "2.6.0"


@pytest.mark.parametrize(
    ("function", "args", "after"),
    [
        (np.dot, (matrix(), vector()), ()),
        (np.add, (vector(), vector()), ()),
        (special.erf, (vector(),), ()),
        (np.sum, (matrix(), 0, None), (False,)),
        (np.concatenate, ([vector()[:1], vector()[1:]], 0), ()),
        (np.add.reduce, (matrix(), 0, None), (False, 1.0)),
        (np.add.accumulate, (vector(), 0, None), ()),
        (np.add.reduceat, (vector(), [0, 1, 2], 0, None), ()),
        (np.ndarray.sum, (matrix(), 0, None), ()),
        (vector().clip, (0, 0.6), ()),
        (vector().round, (1,), ()),
        (vector().take, ([2, 0, 1], 0), ("clip",)),
        (vector().compress, ([True] * 3, 0), ()),
        (matrix().dot, (vector(),), ()),
        (np.ones((2, 2, 3)).trace, (0, 0, 1, None), ()),
        *[(getattr(matrix(), name), (0,), ()) for name in ("max", "min", "argmax", "argmin")],
        *[(getattr(matrix(), name), (0, None), ()) for name in ("sum", "prod", "mean", "std", "var")],
        *[(getattr(matrix(), name), (0, None) if ANY_TAKES_A_DTYPE else (0,), ()) for name in ("any", "all")],
        *[(getattr(vector(), name), (0, None), ()) for name in ("cumsum", "cumprod")],
    ],
)
def test_out_by_position(function, args, after):
    out = np.zeros_like(function(*args))
    given = (*args, out, *after)
    assert function(*given) is out
    assert [id(x) for x in effects_of(function, given, {}).writes] == [id(out)]
    assert effects_of(function, args, {}) == Effects((), World.NONE, True)
    expected, out[:] = out.copy(), 0
    moved, named = with_out_by_name(function, given, {})
    assert len(moved) == len(args)
    assert function(*moved, **named) is named["out"] is out
    np.testing.assert_array_equal(out, expected)


class Opaque:
    """Like a traced array, it has no truth and cannot be compared."""

    __bool__ = __eq__ = __hash__ = __iter__ = None


def test_arguments_are_told_apart_by_identity_alone():
    a, b, c = Opaque(), Opaque(), Opaque()

    def written(function, *args, **kwargs):
        return "".join("abc"[[id(a), id(b), id(c)].index(id(x))] for x in effects_of(function, args, kwargs).writes)

    assert written(np.modf, a, out=(b, c)) == written(np.modf, a, b, c) == "bc"
    assert written(np.copyto, src=a, dst=b) == written(np.add.at, b, a, c) == "b"
    assert written(np.nan_to_num, a) == written(linalg.solve, a, b, overwrite_b=False) == ""
    assert written(np.nan_to_num, a, b) == written(np.median, a, None, None, b) == "a"
    assert written(linalg.solve, a, b, overwrite_b=c) == "b"
    assert written(linalg.qr_update, a, b, c, c, True) == "abc"
    assert written(ndimage.sobel, a, 0, np.float32) == ""
    assert written(ndimage.sobel, a, 0, b) == written(np.ma.add, a, c, b) == "b"
    assert written(operator.iadd, a, b) == written(heapq.heappush, a, b) == written(setattr, a, "x", b) == "a"
    assert with_out_by_name(np.modf, (a, b), {})[1]["out"][1] is None


def test_what_a_user_wrote_is_unknown():
    class Mine(list):
        def append(self, x): ...

        def fill(self): ...

    class Failure(Exception):
        def __init__(self): ...

    def fill(): ...

    fill.__module__ = "numpy"
    hidden = np.frompyfunc(print, 1, 1)
    for function in (Mine, Mine().append, Mine().fill, Failure, fill, hidden, hidden.reduce, np.nditer, eval, 3):
        assert effects_of(function, (), {}) is None, function
    for function in (operator.call, operator.methodcaller("sort"), linalg.blas.daxpy, functools.partial(print)):
        assert effects_of(function, (), {}) is None, function
    mine = Mine()
    assert effects_of(super(Mine, mine).append, (1,), {}).writes[0] is mine


def test_the_world():
    def world(function, *args, **kwargs):
        return effects_of(function, args, kwargs).world

    rng, path = np.random.default_rng(0), pathlib.Path("x")
    with open(path, "w") as output, open(path) as source:
        writing = [world(output.write, ""), world(output.close), world(open, path, "a"), world(path.open, mode="r+")]
        reading = [world(source.read), world(source.close), world(open, path), world(path.read_text)]
    writing += [world(np.save, path), world(print), world(time.sleep), world(np.random.rand), world(random.random)]
    writing += [world(np.random.seed), world(stats.norm.rvs), world(stats.norm().rvs), world(os.environ.pop, "A")]
    writing += [world(optimize.fmin), world(optimize.minimize, options={"disp": True}), world(subprocess.run)]
    reading += [world(np.load, path), world(time.time), world(np.random.default_rng), world(random.Random)]
    reading += [world(os.environ.get, "A"), world(datetime.datetime.now), world(random.SystemRandom().gauss)]
    neither = [world(np.random.default_rng, 0), world(rng.normal), world(stats.norm.rvs, random_state=rng)]
    neither += [world(print, file=io.StringIO()), world(optimize.fmin, disp=0), world(optimize.brentq)]
    assert writing == [World.WRITES] * len(writing)
    assert reading == [World.READS] * len(reading)
    assert neither == [World.NONE] * len(neither)
    assert effects_of(stats.norm().rvs, (3, rng), {}).writes == (rng,)


def test_common_calls_are_known_to_be_pure():
    point = collections.namedtuple("point", "x")(1)
    spline = interpolate.CubicSpline([0, 1, 2], [0, 1, 4])
    rotation, operator_ = spatial.transform.Rotation.identity(), sparse_linalg.aslinearoperator(matrix())
    reading = [
        math.sin,
        sorted,
        "".join,
        (1).bit_length,
        {}.get,
        dict.fromkeys,
        str.maketrans,
        np.float64,
        np.add.__call__,
    ]
    reading += [np.poly1d([1]), np.polynomial.Chebyshev([1]), np.polynomial.Polynomial.fit, np.emath.sqrt, np.ma.sum]
    reading += [spline, spline.derivative, stats.norm, stats.norm.pdf, stats.norm().cdf, stats.multivariate_normal]
    reading += [stats.multivariate_normal.logpdf, special.legendre(2), special.sph_harm_y, special.logsumexp, World]
    reading += [rotation.apply, rotation.from_rotvec, operator_.matvec, spatial.KDTree(matrix()).query, stats.skew]
    reading += [sparse_linalg.splu(sparse.csc_array(matrix())).solve, sparse.eye_array(2).tocsr, point._make]
    keeping = [functools.partial, dataclasses.fields, types.SimpleNamespace, ValueError, np.linalg.LinAlgError, slice]
    keeping += [point._replace, point._asdict, np.shape, np.zeros_like, inspect.signature, object.__new__]
    assert [f for f in reading if effects_of(f, (), {}) != Effects((), World.NONE, True)] == []
    assert [f for f in keeping if effects_of(f, (), {}) != Effects((), World.NONE, False)] == []


def test_calls_that_only_move_items():
    def moves(function, *args, **kwargs):
        return effects_of(function, args, kwargs).moves_only

    a = vector()
    items, entries = [a], {"a": a}
    moving = [moves(list, entries), moves(zip, items, (a,), strict=True), moves(dict, entries, b=a), moves(items.copy)]
    moving += [moves(entries.items), moves(list.__add__, items, items), moves(dict.__or__, entries, entries)]
    reading = [moves(list, a), moves(zip, items, a), moves(dict, [a[:2]]), moves(sum, items), moves(items.index, a)]
    reading += [moves(list.__eq__, items, items), moves(collections.defaultdict(list).items)]
    assert moving == [True] * len(moving)
    assert reading == [False] * len(reading)


def test_rows_wait_for_their_module_and_skip_a_users_replacement():
    script = """
import sys, numpy as np
from flatgrad.ad.python.effects import effects_of
np.cross = lambda: None
assert effects_of(np.cross, (), {}) is None and effects_of(np.sin, (), {}) and "scipy" not in sys.modules
import scipy.constants
assert effects_of(scipy.constants.value, (), {})
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_ways_to_the_world():
    variable = contextvars.ContextVar("variable")
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        writing = [database.execute, database.commit, database.cursor().fetchone, sqlite3.connect, variable.set]
    writing += [tempfile.mkdtemp, tempfile.mkstemp, tempfile.TemporaryDirectory, tempfile.NamedTemporaryFile]
    assert [f for f in writing if effects_of(f, (), {}).world is not World.WRITES] == []
    assert effects_of(io.FileIO, ("p", "x"), {}).world is World.WRITES
    assert effects_of(io.FileIO, ("p",), {}).world is effects_of(multiprocessing.cpu_count, (), {}).world is World.READS


def test_pandas_writes_where_it_is_given_a_file():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1]})
    for writer in (frame.to_csv, frame.to_json, frame.to_pickle, frame.to_html, frame["a"].to_csv):
        assert effects_of(writer, ("path",), {}).world is World.WRITES
    assert effects_of(frame.to_csv, (), {}) == effects_of(frame.to_numpy, (), {}) == Effects((), World.NONE, True)


def test_pandas_methods_take_the_row_of_their_package():
    pandas = pytest.importorskip("pandas")

    class Mine(pandas.DataFrame): ...

    for frame in (pandas.DataFrame({"a": [1]}), Mine({"a": [1]})):
        assert effects_of(frame.fillna, (0,), {}).writes == ()
        assert effects_of(frame.fillna, (0,), {"inplace": True}).writes[0] is frame
        assert effects_of(frame.pop, ("a",), {}).writes[0] is frame
        assert effects_of(frame.sample, (), {}).world is World.WRITES
        assert effects_of(frame.sample, (), {"random_state": 0}).world is World.NONE
        assert is_labelled(frame)
    assert effects_of(pandas.concat, (), {}) is effects_of(pandas.DataFrame.pop, (frame, "a"), {}) is None
    assert [is_labelled(x) for x in (pandas.concat, pandas.Series, np.sum, stats.norm)] == [True, True, False, False]


def test_a_distribution_reaches_its_own_generator_but_not_the_global_one():
    frozen = stats.norm()
    assert not any(isinstance(x, np.random.RandomState) for x in heap.reach([frozen]))
    frozen.random_state = own = np.random.RandomState(0)
    assert any(x is own for x in heap.reach([frozen]))


def test_pyplot_writes_but_what_it_imports_does_not():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    assert all(effects_of(f, (), {}).world is World.WRITES for f in (pyplot.plot, pyplot.savefig, pyplot.subplots))
    assert effects_of(contextlib.ExitStack, (), {}) is None


def test_state_that_is_kept_in_c():
    rng = np.random.default_rng(0)
    seeds = rng.bit_generator.seed_seq
    for digest in (hashlib.md5(), hashlib.sha3_256(), hashlib.blake2b()):
        assert effects_of(digest.update, (b"",), {}) == Effects((digest,), World.NONE, True)
    for spawn in (rng.spawn, rng.bit_generator.spawn, seeds.spawn):
        assert seeds in effects_of(spawn, (1,), {}).writes


@pytest.mark.parametrize("name", RANDOMISED)
def test_internal_randomness_is_no_effect(name):
    home = next(module for module in (sparse_linalg, linalg, interpolate) if hasattr(module, name))
    assert effects_of(getattr(home, name), (matrix(),), {}) == Effects((), World.NONE, True)
