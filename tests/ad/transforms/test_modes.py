"""debug.nans names the line that is marked ``# here``, and debug.no_jit compiles nothing."""

import inspect
import os
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import scipy.stats
from oracles import assert_same

import flatgrad as fg
from flatgrad import debug, layers, ode, optim

X = np.array([0.5, 1.5, 2.5])
MISSING = np.array([1.0, np.nan, 2.0])


def logarithm(x):
    y = x - 1
    z = np.log(y)  # here
    return np.sum(np.tanh(z) * x)


def after_a_harmless_one(x):
    safe = np.where(x > 1, np.sqrt(x - 1), 0)
    angle = np.arccos(safe)  # here
    return np.max(angle @ np.ones((3, 2)))


def beside_a_harmless_one(x):
    roots = np.sqrt(x - 1)
    logs = np.log(1 - roots)  # here
    return np.sum(np.where(x > 1, logs, 0))


def late_in_a_loop(x):
    level, total = x[2], 0.0
    for _ in range(100):
        level = level - 0.03
        total += np.sqrt(level)  # here
    return total


def in_a_branch_of_a_while(x):
    out, i = np.zeros(3), 0
    while np.sum(out) < 100 and i < 3:
        if x[i] > 1:
            out[i] = np.log(x[i] - 1)
        else:
            out[i] = (x[i] - 1) ** 0.3  # here
        i += 1
    return np.sum(out)


def in_a_scan(x):
    def step(carry, row):
        carry = np.exp(carry * 9 + row)
        return carry, carry / (1 + carry)  # here

    return np.sum(fg.scan(step, x[0], x)[1])


def in_a_batch(x):
    def ratio(a):
        return (a - 1.5) / np.sin(a - 1.5)  # here

    return np.sum(fg.vmap(ratio)(x))


def in_a_checkpoint(x):
    @fg.checkpoint
    def inner(z):
        return np.arctanh(z.astype(np.float32))  # here

    return np.sum(inner(x) * 1j).imag


def in_half_precision(x):
    y = x.astype(ml_dtypes.bfloat16)
    y = np.log1p(-y)  # here
    return np.sum(np.exp(y) * 2)


def in_a_layer(x):
    norm = layers.LayerNorm(3, eps=0, affine=False)
    y, _ = norm(x - x, {}, {})  # here
    return np.sum(y)


def in_an_ode(x):
    def drain(t, u, rate):
        outflow = rate * np.log(1.2 - t)  # here
        return outflow - u

    return np.sum(ode.solve(drain, x, (0, 2), x[0]).u_end)


def in_an_odes_state(x):
    def drain(t, u, rate):
        return -1 - rate * np.sqrt(u)  # here

    return np.sum(ode.solve(drain, x, (0, 2), x[0]).u_end)


def in_a_distribution(x):
    densities = scipy.stats.norm.logpdf(x, 0, x[0] - 1)  # here
    return np.sum(densities)


def exponent_of_a_negative_base(x):
    y = 2 * x + 1
    z = (-2.0) ** y  # here
    return np.sum(z)


def backwards_in_a_loop(x):
    total = x[0]
    for i in range(30):
        total = np.sin(total)
        total = total + (total - 5) ** (2 * x[i % 3] + 1) / 1e5  # here
    return total


def dropped_before_a_product(x):
    weights = np.outer(x, x)
    hidden = np.where(np.isnan(MISSING), 0, np.tanh(x))
    predicted = MISSING[:, None] * np.ones(3) @ weights  # here
    return np.sum(np.where(np.isnan(MISSING)[:, None], 0, predicted)) + np.sum(hidden)


def backwards_in_an_ode(x):
    def f(t, u, n):
        decay = -0.1 * u
        return decay + (-u) ** n / 100  # here

    return np.sum(ode.solve(f, x, (0, 1), 2 * x[0] + 1).u_end)


FORWARDS = [logarithm, after_a_harmless_one, beside_a_harmless_one, late_in_a_loop, in_a_branch_of_a_while, in_a_scan]
FORWARDS += [in_a_batch, in_a_checkpoint, in_half_precision, in_a_layer, in_an_ode, in_an_odes_state]
BACKWARDS = [exponent_of_a_negative_base, backwards_in_a_loop, backwards_in_an_ode]
WAYS = {
    "grad": fg.value_and_grad,
    "jit": fg.jit,
    "jit of grad": lambda f: fg.jit(fg.value_and_grad(f)),
    "grad around jit": lambda f: fg.value_and_grad(lambda x: 2 * fg.jit(f)(x)),
    "jvp": lambda f: lambda x: fg.jvp(f, (x,), (x,)),
}


def marked_line(f):
    lines, start = inspect.getsourcelines(f)
    return f"test_modes.py:{start + next(k for k, line in enumerate(lines) if '# here' in line)}"


@pytest.mark.sampled
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("f", FORWARDS)
def test_a_nan_in_the_forward_pass(f, way):
    with debug.nans(), pytest.raises(FloatingPointError, match=f"^{marked_line(f)} makes a NaN(?! in its backward)"):
        WAYS[way](f)(X)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("f", [f for f in FORWARDS if "harmless" not in f.__name__])
def test_a_nan_in_plain_numpy(f):
    with debug.nans(), pytest.raises(FloatingPointError, match=f"^{marked_line(f)} makes a NaN"):
        f(X)


@pytest.mark.parametrize("way", ["grad", "jit of grad", "grad around jit"])
@pytest.mark.parametrize("f", BACKWARDS)
def test_a_nan_in_the_backward_pass(f, way):
    assert np.isfinite(f(X))
    with debug.nans(), pytest.raises(FloatingPointError, match=f"^{marked_line(f)} makes a NaN in its backward pass"):
        WAYS[way](f)(X)


@pytest.mark.parametrize("way", ["grad", "jit of grad"])
def test_missing_data_that_leaks_into_a_gradient(way):
    line = marked_line(dropped_before_a_product)
    with debug.nans(), pytest.raises(FloatingPointError, match=f"^{line} "):
        WAYS[way](dropped_before_a_product)(X)


@pytest.mark.parametrize("way", ["grad", "jit"])
def test_a_nan_that_is_filled_in_counts_once_it_is_used(way):
    with debug.nans():
        assert np.isnan(fg.jit(lambda x: np.where(x > 1, x, np.nan))(X)[0])
        with pytest.raises(FloatingPointError, match=f"^{marked_line(in_a_distribution)} makes a NaN"):
            WAYS[way](in_a_distribution)(X)


def beside_a_tie(x):
    shifted = x - 1.5
    return np.sum(shifted ** (4 * x[0]))  # here


@pytest.mark.parametrize("way", ["grad", "jit of grad"])
def test_a_nan_at_a_special_point(way):
    with debug.nans(), pytest.raises(FloatingPointError, match=f"^{marked_line(beside_a_tie)} makes a NaN in its back"):
        WAYS[way](beside_a_tie)(X)


def fitted(f, params=X, epochs=3, **options):
    return fg.fit(lambda p, state, batch: f(p), params, optim.sgd(0.1), epochs=epochs, progress=False, **options)


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("f", [late_in_a_loop, exponent_of_a_negative_base])
def test_fit_names_the_line(f, epochs):
    with pytest.warns(RuntimeWarning, match=f"; {marked_line(f)} makes a NaN"):
        assert fitted(f, epochs=epochs).stopped == "non-finite"


def test_fit_names_the_line_in_a_later_batch_and_in_validation():
    def loss(p, state, batch):
        scaled = p.k * batch
        return np.sum(np.log(scaled))  # here

    for data, validation in [(lambda epoch: [X, X, X - epoch], None), (X, -X)]:
        with pytest.warns(RuntimeWarning, match=f"; {marked_line(loss)} makes a NaN: log of -"):
            fg.fit(
                loss, fg.ComponentArray(k=1.0), optim.sgd(1e-3), data, validation=validation, epochs=3, progress=False
            )


def among_constants(x):
    targets = np.log(np.arange(3.0) - 0.5)  # here
    return np.sum((x - targets) ** 2)


@pytest.mark.parametrize("f", [beside_a_tie, among_constants])
def test_minimize_names_the_line(f):
    with pytest.raises(ValueError, match=f"; {marked_line(f)} makes a NaN"):
        fg.minimize(f, X)


@pytest.mark.parametrize("search", [fitted, fg.minimize])
def test_a_search_names_the_line_that_has_stopped_a_solve(search):
    def loss(x):
        def residual(y, x):
            return np.log(y - 5) - x  # here

        return np.sum(fg.root(residual, np.ones(3), x))

    with pytest.raises(fg.ConvergenceError) as caught:
        search(loss, X)
    assert caught.value.__notes__[0].startswith(f"{marked_line(loss)} makes a NaN: log of -4")


def harmless(x):
    masked = np.where(x > 1, np.log(x - 1), 0) + np.where(np.isnan(MISSING), 0, x * MISSING)
    return np.sum(masked) + np.linalg.norm(x - X) ** 2 + fg.special.logsumexp(np.where(x > 1, x, -np.inf))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("way", WAYS)
def test_harmless_nans_change_nothing(way):
    expected = WAYS[way](harmless)(X)
    with debug.nans():
        assert_same(WAYS[way](harmless)(X), expected)


def test_the_message_has_the_operands_the_text_and_an_earlier_infinity():
    def f(p):
        large = np.exp(p.rate * 1000)
        return large - large

    with debug.nans(), pytest.raises(FloatingPointError) as caught:
        fg.jit(f)(fg.ComponentArray(rate=np.ones(2)))
    start = inspect.getsourcelines(f)[1]
    assert str(caught.value) == (
        f"test_modes.py:{start + 2} makes a NaN: subtract of inf and inf; the latest infinity came from "
        f"test_modes.py:{start + 1}\n    return large - large"
    )


def test_code_that_is_already_compiled_with_a_donation_and_effects_that_happen_once():
    seen = []

    def f(x):
        debug.callback(seen.append, x[0])
        return np.sqrt(x - 1)  # here

    jitted = fg.jit(f, donate_argnums=0)
    for _ in range(2):
        assert np.isnan(jitted(X.copy())[0])
    with debug.nans():
        assert_same(jitted(X + 1), np.sqrt(X))
        with pytest.raises(FloatingPointError, match=f"^{marked_line(f)} makes a NaN: sqrt of -0.5"):
            jitted(X.copy())
    assert np.isnan(jitted(X.copy())[0]) and seen == [0.5, 0.5, 1.5, 0.5, 0.5]


def test_a_nan_in_the_data_is_named_where_it_is_used_and_may_be_passed_on():
    def f(x):
        y = x[::-1].copy()
        return y * 2  # here

    with debug.nans():
        assert_same(fg.jit(lambda x: x[::-1])(MISSING), MISSING[::-1])
        with pytest.raises(FloatingPointError, match=f"^{marked_line(f)} computes with a NaN that it was given"):
            fg.jit(f)(MISSING)


def test_a_solve_that_fails_without_a_nan_keeps_its_error():
    with debug.nans(), pytest.raises(ode.SolveError):
        fg.jit(lambda u: ode.solve(lambda t, u, p: u**2, u, (0, 2)).u_end)(1.0)


def test_no_jit_runs_python_in_this_thread_only():
    kinds = []

    @fg.jit
    def f(x):
        kinds.append(fg.as_is(lambda: type(x) is np.ndarray)())
        return np.sum(np.sin(x))

    with debug.no_jit():
        assert_same((f(X), fg.grad(f)(X)), (np.sum(np.sin(X)), np.cos(X)))
        assert kinds == [True, False] and not f.compilations
        (thread := threading.Thread(target=f, args=(X,))).start()
        thread.join()
        assert f.compilations == 1
        kinds.clear()
        f(X), f(X)
        assert kinds == [True, True]


def test_a_debugger_sees_current_values_under_a_derivative():
    shown = []

    def debugger(frame, event, _):
        if frame.f_code.co_name == "f" and event == "return":
            shown.append({name: repr(frame.f_locals[name]) for name in ("out", "total")})
        return debugger

    def f(x):
        out = np.zeros(3)
        for i in range(2):
            out[i] = 2 * x[i]
        total = np.sum(out)
        return total

    earlier = sys.gettrace()
    with debug.no_jit():
        sys.settrace(debugger)
        try:
            gradient = fg.jit(fg.grad(f))(X)
        finally:
            sys.settrace(earlier)
    assert_same(gradient, np.array([2.0, 2, 0]))
    assert shown == [{"out": "array([1., 3., 0.])", "total": "Traced(np.float64(4.0))"}]


def test_the_environment_turns_jit_off():
    program = "import flatgrad as fg; f = fg.jit(lambda x: 2 * x); print(f(1.5), f.compilations)"
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"FLATGRAD_JIT": "0"}, text=True)
    assert output.split() == ["3.0", "0"]
