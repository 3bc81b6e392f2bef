"""Exported C, built as strict C99 with -lm alone, gives what the compiled function gives.

FLATGRAD_PROGRAMS sets how many random programs are drawn and FLATGRAD_SEED which.
"""

import ctypes
import math
import os
import random
import re
import resource
import runpy
import subprocess
import warnings

import numpy as np
import pytest
import scipy.sparse
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, ode, tree
from flatgrad.ad.compiler.cpu.runtime import toolchain
from flatgrad.ad.compiler.render import products
from flatgrad.ad.numpy.boundary import is_numeric

from .programs import random_program
from .strided_programs import strided_program
from .test_random_programs import SEED, Trial, assert_close

COUNT, PER_FILE = int(os.environ.get("FLATGRAD_PROGRAMS", "24")), 12
STRICT = ["-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Werror", *os.environ.get("FLATGRAD_CFLAGS", "").split()]
RNG = np.random.default_rng(0)


def build(*arguments, cwd):
    libraries = [] if {"-c", "-fsyntax-only"} & {*arguments} else ["-lm"]
    run = subprocess.run(
        [*toolchain.find_compiler(), *STRICT, *arguments, *libraries], cwd=cwd, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[:3000]


def writable_data(path):
    symbols = subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout
    return re.findall(r" [BbCDd] (fg_\w+)", symbols)


class Exported:
    """The C function, called on trees."""

    def __init__(self, jitted, folder, *args, level="-O2"):
        jitted.export(folder, *args)
        build(level, "-shared", "-fPIC", "model.c", "-o", "model.so", cwd=folder)
        assert not writable_data(folder / "model.so")  # such as a table of another library's functions
        self.function, self.header = ctypes.CDLL(str(folder / "model.so")).model, (folder / "model.h").read_text()
        self.like = [np.asarray(leaf) for leaf in tree.leaves(jitted(*args)) if is_numeric(leaf)]

    def __call__(self, *args):
        inputs = [np.array(x, order="C") for x in tree.leaves(args) if is_numeric(x) and type(x) is not bool]
        outputs, before = [np.full(x.shape, 7, x.dtype) for x in self.like], [x.tobytes() for x in inputs]
        self.status = self.function(*(ctypes.c_void_p(x.ctypes.data) for x in inputs + outputs))
        assert [x.tobytes() for x in inputs] == before
        return outputs

    def meaning(self):
        """What the header says of the last status."""
        return re.search(rf"^ \*   (?:-?\d+, )*{self.status}(?:, -?\d+)*: (.*)", self.header, re.MULTILINE)[1]


def check(f, folder, *args, **tolerances):
    jitted = fg.jit(f)
    exported = Exported(jitted, folder, *args)
    assert_same(exported(*args), jitted(*args), **tolerances)
    assert exported.status == 0
    return exported


def can_export(trial, folder):
    try:
        fg.jit(trial.everything).export(folder, trial.args)
    except fg.TraceError as error:
        assert "has no form in plain C" in str(error)
        return False
    return True


@pytest.mark.sampled
@pytest.mark.parametrize(
    "first", [pytest.param(k, marks=[pytest.mark.slow] * bool(k)) for k in range(0, COUNT, PER_FILE)]
)
def test_random_programs(first, tmp_path):
    rng, trials, drawn = random.Random(f"export {SEED} {first}"), [], 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while len(trials) < PER_FILE:
            drawn += 1
            program = random_program(rng) if drawn % 3 else strided_program(rng)
            trial = Trial(program, rng.choice(["jit", "jvp", "vjp", "vmap"]) if drawn % 3 else "jit")
            trials += [trial] * can_export(trial, tmp_path)
        arguments = [trial.args for trial in trials]
        jitted = fg.jit(lambda arguments: [t.everything(args) for t, args in zip(trials, arguments, strict=True)])
        exported = Exported(jitted, tmp_path, arguments, level="-O2" if first // PER_FILE % 2 else "-O0")
    expected = jitted(arguments)
    results = tree.flatten(expected)[1].unflatten(exported(arguments))
    assert exported.status == 0 and drawn < 3 * PER_FILE
    for trial, found, right in zip(trials, results, expected, strict=True):
        assert_close(found, right, trial.tolerance, str(trial.program))


@pytest.mark.sampled
def test_the_gradient_of_a_network_with_its_data_as_constants(tmp_path):
    model = layers.Chain(
        layers.Conv(2, 5, 3, layers.gelu), layers.Recurrence(layers.GRUCell(5, 37)), layers.Dense(37, 3)
    )
    (params, state), x = model.init(0), RNG.normal(size=(9, 6, 2)).astype(np.float32)

    def loss(params):
        return fg.losses.cross_entropy(model(x, params, state)[0], np.arange(9) % 3)

    exported = check(fg.value_and_grad(loss), tmp_path, params)
    assert re.search(r"in_params_layer_1_weight +float32 +\(3, 2, 5\) +params\.layer_1\.weight\n", exported.header)


@pytest.mark.sampled
@pytest.mark.parametrize("by_blas", [False, True])
def test_products_and_steps_that_would_go_to_threads_or_blas(by_blas, tmp_path, monkeypatch):
    if by_blas:
        monkeypatch.setattr(products, "BLAS_FROM", 2**22)
    a, b = RNG.normal(size=(170, 150)), RNG.normal(size=(150, 171))
    check(lambda a, b: (a @ b, b.T @ a.T + 1, a @ a.T, b.T @ b, a @ a[0], np.tanh(a[:, None] * a[:20])), tmp_path, a, b)
    assert ("_gemm_" in (tmp_path / "model.c").read_text()) == by_blas


@pytest.mark.parametrize(
    "solver", [ode.Tsit5(), pytest.param(ode.Rodas4(), marks=pytest.mark.slow)], ids=["explicit", "stiff"]
)
@pytest.mark.parametrize("adjoint", [ode.DiscreteAdjoint(), ode.InterpolatingAdjoint()], ids=["discrete", "continuous"])
@pytest.mark.sampled
def test_the_gradient_of_an_ode_solve_and_its_failure(solver, adjoint, tmp_path):
    def end(p):
        return ode.solve(lambda t, u, p: p * u**2, np.ones(2), (0, 1), p, solver=solver, adjoint=adjoint).u_end.sum()

    exported = check(fg.value_and_grad(end), tmp_path, -1.0, rtol=1e-9)
    assert_same(exported(0.5), (4.0, 8.0), rtol=1e-2)
    exported(2.0)
    assert exported.status > 1 and "SolveError" in exported.meaning()


@pytest.mark.sampled
@pytest.mark.parametrize("n", [3, 130])
def test_solves_of_any_size(n, tmp_path):
    def f(a):
        return np.linalg.solve(a, a.T + 1).sum() + np.linalg.cholesky(a @ a.T).sum()

    check(fg.value_and_grad(f), tmp_path, RNG.normal(size=(n, n)) + 3 * n**0.5 * np.eye(n)[::-1], rtol=1e-9, atol=1e-9)


def test_a_loop_of_run_time_length_and_the_return_codes(tmp_path):
    def f(x, count, index):
        if x < 0:
            raise ValueError("x is */ negative")
        fg.cond(x > 9, lambda: ode.errors.Warner().when(x > 9, "x is large"), lambda: None)
        for _ in range(count):
            x = fg.fori_loop(0, 3, lambda i, y: np.sin(y), x)
        return x * np.arange(3.0)[index]

    jitted = fg.jit(fg.value_and_grad(f))
    exported = Exported(jitted, tmp_path, 1.0, 2, 1)
    for count in (0, 1, 5000):
        assert_same(exported(0.5, count, 2), jitted(0.5, count, 2), rtol=1e-10)
    for args, sign, text in [((1.0, 1, 3), 1, "IndexError at test_export.py"), ((-1.0, 1, 0), 1, "ValueError")]:
        exported(*args)
        assert np.sign(exported.status) == sign and text in exported.meaning()
    assert exported(10.0, 0, 2) == [20, 2] and exported.status < 0 and exported.meaning() == "Warning: x is large"


def test_a_parallel_loop_with_a_long_inner_loop(tmp_path):
    def f(x):
        out = np.zeros(len(x))
        for i in range(len(x)):
            while out[i] < x[i]:
                out[i] += 1
            assert out[i] != 50
        return out

    x = np.full(400, 5.0)
    exported = Exported(fg.jit(f), tmp_path, x)
    x[5] = 5e6
    assert_same(exported(x), [x])


def test_every_dtype_as_an_argument_and_as_a_constant(tmp_path):
    integers = [np.array([np.iinfo(t).min, np.iinfo(t).max], t) for t in ("i1", "u2", "i4", "i8", "u8")]
    floats = [np.array([np.inf, np.nan, -0.0, np.finfo(t).smallest_subnormal, 1e3 / 3], t) for t in "efdFD"]
    arrays = [*integers, *floats, np.array([True, False]), np.zeros((0, 2)), np.arange(6.0).reshape(2, 3).T]
    jitted = fg.jit(lambda xs: ([np.concatenate([x, c]) for x, c in zip(xs, arrays, strict=True)], xs[2] + 1))
    for found, expected in zip(Exported(jitted, tmp_path, arrays)(arrays), tree.leaves(jitted(arrays)), strict=True):
        assert found.tobytes() == expected.tobytes()


def test_donated_static_repeated_and_sparse_leaves(tmp_path):
    def f(x, matrix, mode):
        y = matrix @ x if mode == "product" else x
        return {"y": y, "again": y, "x": x, "mode": mode}

    args = np.arange(3.0), scipy.sparse.csr_array(np.triu(np.ones((3, 3)))), "product"
    exported = Exported(fg.jit(f, donate_argnums=0), tmp_path, args[0].copy(), *args[1:])
    assert_same(exported(args[0], 2 * args[1]), [np.array([6.0, 6, 4])] * 2 + [args[0]])
    assert "(const double *in_x, const double *in_matrix_data, double *out_y, double *out_again," in exported.header


def test_two_models_link_into_one_program_and_hold_no_state(tmp_path):
    weights = np.array([1.5, 2.5])
    fg.jit(lambda x: np.exp(x) @ weights).export(tmp_path, np.ones(2), name="first")
    fg.jit(lambda *, scale: np.exp(scale) * weights).export(tmp_path, scale=1.0, name="second")
    (tmp_path / "main.c").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "int main(void) { double x[2] = {0, 0}, y, z[2]; return first(x, &y) || second(x, z) || y != z[0] + z[1]; }\n"
    )
    build("main.c", "first.c", "second.c", "-o", "main", cwd=tmp_path)
    assert subprocess.run([tmp_path / "main"]).returncode == 0
    build("-c", "-fno-sanitize=all", "first.c", cwd=tmp_path)
    symbols = subprocess.run(["nm", "first.o"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert re.findall(r" [BbCDdT] (\w+)", symbols) == ["first"]


def with_print(x):
    print(x)
    return x


def with_svd(x):
    return np.linalg.svd(x)[1]


def with_fft(x):
    return np.fft.rfft(x)


def with_complex_solve(x):
    return np.linalg.solve(1j * x, x)


def with_half_precision(x):
    return np.nextafter(x.astype(np.float16), 2)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (with_print, "prints"),
        (with_svd, "needs svd of float64"),
        (with_fft, "needs rfft"),
        (with_complex_solve, ".*complex128"),
        (with_half_precision, ".*float16"),
    ],
)
def test_what_needs_python_is_refused_with_its_line(f, message, tmp_path):
    with pytest.raises(fg.TraceError, match=f"test_export.py:{f.__code__.co_firstlineno + 1} {message}"):
        fg.jit(f).export(tmp_path, np.eye(2))
    assert not os.listdir(tmp_path)


TAKEN = "sin free i64 flag linux M_PI HUGE_VAL INT32_MAX FP_NAN EOF isgreater uint assert errno I math class"


@pytest.mark.parametrize("name", ["", "2d", "my-model", "../model", "int", "main", "é", 3, *TAKEN.split()])
def test_a_name_that_c_would_not_take_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="the name"):
        fg.jit(np.sin).export(tmp_path, 1.0, name=name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["MLP", "status", "parameters", "in_x", "T", "t0", "context", "run", "net", "kernel0"])
def test_any_other_name_is_refused_or_works(name, tmp_path):
    try:
        fg.jit(lambda x: np.tanh(x @ x)).export(tmp_path, np.eye(9), name=name)
    except ValueError:
        assert name in ("T", "kernel0")
    else:
        build("-std=gnu11", "-I.", "-fsyntax-only", f"{name}.c", cwd=tmp_path)


def test_the_users_text_stays_in_its_comment(tmp_path):
    texts = [
        "*\\\n/ TEXT",
        "*??/\n/ TEXT",
        "*\\\r/ TEXT",
        "*/ TEXT /*",
        "/*/",
        "a\0b",
        "é\u202e\ud800",
        "???/",
        "end\\",
    ]

    def f(p):
        for text in texts:
            fg.debug.check(p[text] > 0, text)
        return {text: 2 * p[text] for text in texts}

    (odd := tmp_path / "*\\\né??.py").write_text("def f(p):\n    assert p > 0\n    return p")
    for function, argument in [(runpy.run_path(str(odd))["f"], 1.0), (f, dict.fromkeys(texts, 1.0))]:
        (folder := tmp_path / type(argument).__name__).mkdir()
        exported = check(function, folder, argument)
        for name in ("model.h", "model.c"):
            assert re.fullmatch(rb"[\n -~]*", (folder / name).read_bytes())
    assert r"p.a\x00b" in exported.header and r"ValueError: \xe9\u202e\ud800" in exported.header


def test_a_failed_export_keeps_both_old_files_and_a_mixed_pair_does_not_build(tmp_path):
    f, limits = fg.jit(lambda x: x * np.arange(5000.0)), resource.getrlimit(resource.RLIMIT_FSIZE)
    f.export(tmp_path, 1.0)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[tmp_path / "model.c"]) - 5000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            f.export(tmp_path, np.ones(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    f.export(tmp_path, np.ones(5000))
    (tmp_path / "model.h").write_bytes(before[tmp_path / "model.h"])
    with pytest.raises(AssertionError, match="from another export"):
        build("-fsyntax-only", "model.c", cwd=tmp_path)


def test_comparisons_that_always_hold_give_no_warning(tmp_path):
    def f(i, u, b, x):
        return (
            i == i,
            i < i,
            np.maximum(i, i),
            u >= 0,
            u < 0,
            u <= 255,
            ~b,
            b > 1,
            b * b,
            abs(u),
            u // u,
            x != x,
            -b.sum(),
        )

    check(f, tmp_path, np.arange(3), np.uint8([1, 2]), np.array([True, False]), np.ones(2))


def test_a_trace_that_relies_on_a_tie_is_refused(tmp_path):
    w = np.ones(2)
    with pytest.raises(fg.TraceError, match=r"p\[0\] and p\[1\] being one array"):
        fg.jit(lambda p: fg.destructure(p)[0]).export(tmp_path, [w, w])


def test_pythons_numbers_are_exact(tmp_path):
    def f(x):
        return math.fsum(x), round(float(x[1]), 2), math.ldexp(x[1], -1070), math.log(x[4], 3)

    x = np.array([1e100, 2.675, -1e100, 1e-100, 243])
    assert Exported(fg.jit(f), tmp_path, x)(x) == list(f(x))


def test_sorts_and_searches(tmp_path):
    def f(x, k):
        positions = [[np.argsort(y), np.argmax(y), np.searchsorted(np.sort(y), y)] for y in (x, k, x > 0)]
        return tree.leaves(positions)

    check(f, tmp_path, RNG.normal(size=300), RNG.integers(9, size=300, dtype=np.uint8))
