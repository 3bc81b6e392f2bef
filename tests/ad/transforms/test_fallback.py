"""What jit and vmap do with a function that they cannot compile whole: they specialise, call back, or run Python."""

import collections
import contextlib
import io
import itertools
import pickle
import random
import time
import types
import warnings

import numpy as np
import pytest
import scipy.special
from oracles import assert_same, check_derivatives
from ways import HIGH, LOW, compiles, falls_back, loops

import flatgrad as fg
from flatgrad import optim


def line_of(function, offset):
    return f"test_fallback.py:{function.__code__.co_firstlineno + offset}"


def opaque(x):
    """It has a derivative, but no compiled code can make the text that it measures."""
    return np.sum(x**2) * len(f"{fg.stop_gradient(x[0]):g}".strip("0"))


TEXT = "needs the characters of a string"


def uncompiled(match=TEXT):
    return pytest.warns(fg.FallbackWarning, match=f"runs uncompiled.*{match}")


# Specialisation


def halved(x):
    return x if x[0] < 0.5 else np.sin(halved(x / 2))


def of_a_length(x):
    return np.full(int(4 * x[0]), x[1])


def of_a_type(x):
    return x.sum() if x[0] < 0.5 else x


def of_a_key(x):
    table = {int(4 * x[0]): np.sin(x), 1: np.cos(x)}
    return table.get(3, x) * len(table)


def with_a_handler(x):
    try:
        if x[0] > 0.5:
            raise ValueError("too large")
        return np.sin(x)
    except ValueError:
        return -x


SPECIALISED = pytest.mark.parametrize("f", [halved, of_a_length, of_a_type, of_a_key, with_a_handler])


@SPECIALISED
def test_each_path_is_compiled_once(f):
    assert compiles(f, HIGH, HIGH + 0.01).compilations == 1
    assert compiles(f, HIGH, LOW, HIGH + 0.01, LOW + 0.01, HIGH).compilations == (1 if f is of_a_type else 2)


@SPECIALISED
def test_the_gradient_of_each_path(f):
    compiles(fg.value_and_grad(lambda x: np.sum(f(x) ** 2)))


def test_a_branch_that_can_be_carried_is_not_specialised():
    f = compiles(lambda x: np.sin(x) if x[0] > 0.5 else -x)
    assert f.compilations == 1
    assert "specialised" not in str(f.explain(LOW))


def test_a_path_that_raises_leaves_the_others_compiled():
    f = compiles(of_a_length, LOW)
    with pytest.raises(ValueError, match="negative"):
        f(-LOW)
    assert_same(f(LOW), of_a_length(LOW))


def test_explain_shows_the_path_of_its_arguments():
    f = fg.jit(of_a_key)
    for x, key in ((LOW, 1), (HIGH, 3)):
        (row,) = [row for row in str(f.explain(x)).splitlines() if "specialised" in row]
        assert line_of(of_a_key, 1) in row
        assert f"specialised on {key}" in row


def test_explain_shows_why_nothing_is_compiled():
    shown = str(fg.jit(opaque).explain(LOW))
    assert line_of(opaque, 2) in shown
    assert f"not compiled: it {TEXT}" in shown


def test_paths_that_keep_changing_end_in_one_warning(monkeypatch):
    monkeypatch.setattr("flatgrad.ad.transforms.compiled.MAX_PATHS", 2)
    points = [np.array([k / 4, 1.0]) for k in range(1, 7)]
    f, strict = fg.jit(of_a_key), fg.jit(of_a_key, strict=True)
    with uncompiled(f"{line_of(of_a_key, 1)}.*keep changing") as caught:
        for x in points * 2:
            assert_same(f(x), of_a_key(x))
    assert (len(caught), f.compilations) == (1, 3)
    for x in points[:3]:
        strict(x)
    with pytest.raises(fg.TraceError, match="keep changing"):
        strict(points[3])
    assert_same(strict(points[0]), of_a_key(points[0]))


def test_a_path_of_too_many_decisions_is_not_compiled():
    def f(x):
        return len({int(k * x[0]) for k in range(300)}) * x

    falls_back(f, LOW, match="decisions")


@pytest.mark.parametrize("f", [halved, of_a_length, of_a_key, with_a_handler, opaque])
def test_export_refuses(tmp_path, f):
    with pytest.raises(fg.TraceError, match=TEXT if f is opaque else "cannot be exported"):
        fg.jit(f).export(tmp_path, HIGH)
    assert not list(tmp_path.iterdir())


def test_export_refuses_a_result_whose_type_depends_on_the_path(tmp_path):
    with pytest.raises(fg.TraceError, match="no tree of arrays of fixed shapes"):
        fg.jit(of_a_type).export(tmp_path, LOW)


def test_a_missed_guard_finds_a_donated_argument_as_it_was():
    def step(x):
        moved = 2 * x + 1
        return of_a_key((moved - 1) / 2) + moved * x

    f = fg.jit(step, donate_argnums=0)
    for x in (LOW, HIGH, LOW, HIGH):
        assert_same(f(x.copy()), step(x))
    assert f.compilations == 2


# The warning, and strict


def test_the_warning_comes_once_with_the_line_and_the_reason():
    f = fg.jit(opaque)
    with uncompiled() as caught:
        for x in (LOW, HIGH, np.ones(3), LOW):
            assert f(x) == opaque(x)
    (warning,) = caught
    assert str(warning.message).startswith("opaque runs uncompiled")
    assert f"{line_of(opaque, 2)} {TEXT}" in str(warning.message)
    assert warning.filename == __file__
    assert f.compilations == 0


def test_the_warning_comes_before_the_run():
    events = []

    def f(x):
        events.append("started")
        return opaque(x)

    with warnings.catch_warnings():
        warnings.simplefilter("always", fg.FallbackWarning)
        warnings.showwarning = lambda *details: events.append("warned")
        fg.jit(f)(LOW)
    assert events == ["warned", "started"]


def test_a_functions_own_error_gets_no_warning():
    with pytest.raises(ValueError, match="broadcast"):
        fg.jit(lambda x: x + np.ones(3))(LOW)


def test_strict_raises_on_every_call_and_runs_nothing():
    ran = []

    @fg.jit(strict=True)
    def f(x):
        ran.append(True)
        return opaque(x)

    for _ in range(2):
        with pytest.raises(fg.TraceError, match=f"{line_of(opaque, 2)} {TEXT}"):
            f(LOW)
    assert not ran


def test_fit():
    def fit(**options):
        return fg.fit(lambda p, state, y: opaque(p - y), LOW, optim.sgd(0.1), HIGH, epochs=2, progress=False, **options)

    with pytest.raises(fg.TraceError, match=TEXT):
        fit(strict=True)
    with uncompiled() as caught:
        run = fit()
    expected = LOW
    for _ in range(2):
        expected = expected - 0.1 * fg.grad(opaque)(expected - HIGH)
    assert_same(run.params, expected)
    assert len(caught) == 1


def test_minimize():
    def loss(p):
        return np.sum((p - HIGH) ** 2) + 0 * opaque(p)

    with pytest.raises(fg.TraceError, match=TEXT):
        fg.minimize(loss, LOW, strict=True)
    with uncompiled() as caught:
        result = fg.minimize(loss, LOW)
    assert_same(result.params, fg.minimize(loss, LOW, jit=False).params)
    np.testing.assert_allclose(result.params, HIGH)
    assert len(caught) == 1


def test_pickling_keeps_strict():
    strict, lenient = pickle.loads(pickle.dumps([fg.jit(opaque, strict=True), fg.jit(opaque)]))
    with pytest.raises(fg.TraceError, match=TEXT):
        strict(LOW)
    with uncompiled():
        assert lenient(LOW) == opaque(LOW)


# No effect happens twice


class World:
    """What is older than a call, and can be changed by it."""

    def __init__(self, path):
        self.path, self.count, self.items, self.table, self.seen = path, 0, [], {"n": 0}, set()
        self.queue, self.array, self.text = collections.deque(range(9)), np.zeros(2), io.StringIO()
        self.part = types.SimpleNamespace(path=path, count=0, items=self.items, array=self.array)  # with no iterator
        self.rng, self.random = np.random.default_rng(0), random.Random(0)
        self.iterator, self.counter, self.generator = iter(range(9)), itertools.count(), (k for k in range(9))
        self.lines = io.StringIO("1\n2\n3\n4\n5\n6\n7\n8\n")
        path.write_text("")

    def state(self):
        held = self.count, self.part.count, self.items, self.table, self.seen, self.queue, self.array.tolist()
        ahead = map(next, (self.iterator, self.counter, self.generator, self.lines))
        return *held, *ahead, self.rng.random(), self.random.random(), self.text.getvalue(), self.path.read_text()


def count(world):
    world.count += 1


def update_a_dict(world):
    world.table["n"] += 1
    world.table[len(world.table)] = None


def write_an_element(world):
    world.array[0] += 1


def write_an_array(world):
    world.array += 1


def write_a_file(world):
    with open(world.path, "a") as file:
        file.write("line\n")


def without_hooks(effect):
    """It gets no iterator, since one in its reach would end the trace before the effect."""
    effect = fg.as_is(effect)
    return lambda world: effect(world.part)


EFFECTS = {
    "print": lambda world: print("said"),
    "debug.print": lambda world: fg.debug.print("said"),
    "debug.callback": lambda world: fg.debug.callback(world.items.append, "called"),
    "append": lambda world: world.items.append("item"),
    "attribute": count,
    "dict": update_a_dict,
    "set": lambda world: world.seen.add(len(world.seen)),
    "deque": lambda world: world.queue.popleft(),
    "element": write_an_element,
    "array": write_an_array,
    "out": lambda world: np.add(world.array, 1, out=world.array)[0],
    "NumPy's generator": lambda world: world.rng.random(),
    "Python's generator of numbers": lambda world: world.random.random(),
    "generator": lambda world: next(world.generator),
    "iterator": lambda world: next(world.iterator),
    "counter": lambda world: next(world.counter),
    "file": write_a_file,
    "stream": lambda world: world.text.write("text"),
    "print to a stream": lambda world: print("text", file=world.text),
    "readline": lambda world: int(world.lines.readline()),
    "as_is attribute": without_hooks(count),
    "as_is append": without_hooks(lambda world: world.items.append("item")),
    "as_is array": without_hooks(write_an_array),
    "as_is iterator": fg.as_is(lambda world: next(world.iterator)),
    "as_is print": without_hooks(lambda world: print("said")),
    "as_is file": without_hooks(write_a_file),
}
IN_PYTHON = {"generator", "iterator", "counter", "file", "stream", "print to a stream", "readline"}
IN_PYTHON |= {"as_is iterator", "as_is print", "as_is file"}


@pytest.fixture
def outcome(tmp_path, capsys):
    """The results of some calls of a function that has an effect before ``rest``, and all that they leave behind."""

    def outcome(transform, effect, rest, points):
        world = World(tmp_path / "log")

        def f(x):
            return (effect(world) or 0) + rest(x)

        run = transform(f)
        return [np.round(run(x), 12).tolist() for x in points], world.state(), capsys.readouterr().out

    return outcome


def plain(f):
    return f


@pytest.mark.parametrize("name", EFFECTS)
def test_a_failed_trace_repeats_no_effect(outcome, name):
    case = EFFECTS[name], opaque, [LOW, HIGH]
    with uncompiled("test_fallback.py"):
        assert outcome(fg.jit, *case) == outcome(plain, *case)


@pytest.mark.sampled
@pytest.mark.parametrize("name", EFFECTS)
def test_a_missed_guard_repeats_no_effect(outcome, name):
    case = EFFECTS[name], of_a_key, [LOW, HIGH, LOW, HIGH]
    with uncompiled("test_fallback.py") if name in IN_PYTHON else contextlib.nullcontext():
        assert outcome(fg.jit, *case) == outcome(plain, *case)


@pytest.mark.parametrize("name", EFFECTS)
def test_vmaps_loop_has_each_effect_once_for_each_batch_element(outcome, name):
    case = EFFECTS[name], of_a_key, [np.stack([LOW, HIGH, LOW])]
    with warnings.catch_warnings(action="ignore", category=fg.FallbackWarning):
        assert outcome(fg.vmap, *case) == outcome(lambda f: lambda batch: [f(x) for x in batch], *case)


def test_traced_values_are_shown_once_around_a_missed_guard(capsys):
    def f(x):
        print("before", x[0])
        y = of_a_key(x)
        print("after", x[1])
        return y

    jitted = fg.jit(f)
    for x in (LOW, HIGH, LOW, HIGH):
        jitted(x)
    assert capsys.readouterr().out == "before 0.3\nafter 0.7\nbefore 0.9\nafter 0.4\n" * 2
    assert jitted.compilations == 2


def test_the_callbacks_of_a_loop_run_once_before_a_miss_that_ends_in_python():
    seen = []

    def f(x):
        for k in range(100):
            fg.debug.callback(seen.append, x[0] + k)
        return x.sum() if x[0] < 0.5 else opaque(x)

    jitted = fg.jit(f)
    assert jitted(LOW) == LOW.sum()
    with uncompiled():
        assert jitted(HIGH) == opaque(HIGH)
    assert seen == [x[0] + k for x in (LOW, HIGH) for k in range(100)]


def test_a_failed_trace_leaves_no_traced_value_behind():
    kept, array = types.SimpleNamespace(items=[]), np.zeros(2)

    def f(x):
        kept.last = 2 * x
        kept.items.append(x[0])
        array[:] += x
        return opaque(x)

    with uncompiled():
        fg.jit(f)(LOW)
    assert (type(kept.last), type(kept.items[0])) == (np.ndarray, np.float64)
    assert_same((kept.last, kept.items, array), (2 * LOW, [LOW[0]], LOW))


# The smallest call


def test_one_library_call_goes_back_to_python():
    def f(x):
        for _ in range(1000):
            x = np.sin(x)
        return scipy.special.struve(0, x) + 1

    falls_back(f, LOW, match="calls struve")
    jitted = fg.jit(f)
    with pytest.warns(fg.FallbackWarning, match=f"goes back to Python at .*{line_of(f, 3)}, on every call") as caught:
        for x in (LOW, HIGH):
            assert_same(jitted(x), f(x))
    assert (len(caught), jitted.compilations) == (1, 1)
    assert "loop compiled once" in str(jitted.explain(LOW))


def test_explain_names_the_call_that_goes_back_to_python():
    assert "back to Python for struve" in str(fg.jit(lambda x: scipy.special.struve(0, x)).explain(LOW))


def test_a_call_whose_result_changes_its_shape_is_traced_again():
    def f(x):
        return 2 * np.setxor1d(x, [0.3])

    jitted = fg.jit(f)
    with pytest.warns(fg.FallbackWarning, match="goes back to Python") as caught:
        for x in (LOW, HIGH, LOW):
            assert_same(jitted(x), f(x))
    assert (len(caught), jitted.compilations) == (1, 2)


def test_a_call_that_goes_back_to_python_loses_no_derivative():
    with uncompiled("calls struve"), pytest.raises(fg.TraceError, match="calls struve"):
        fg.jit(fg.grad(lambda x: scipy.special.struve(0, x).sum()))(LOW)


# With other transforms


def test_an_uncompiled_gradient_obeys_the_memory_limit(monkeypatch):
    def f(x):
        y = np.full(10_000, opaque(x))
        for _ in range(20):
            y = np.sin(y)
        return y.sum()

    monkeypatch.setenv("FLATGRAD_MEMORY_LIMIT", "1e6")
    gradient = fg.jit(fg.grad(f))
    with uncompiled(), pytest.raises(MemoryError, match=f"{line_of(f, 3)}.*FLATGRAD_MEMORY_LIMIT"):
        gradient(LOW)
    expected = fg.grad(f)(LOW)  # which nobody asked to compile
    monkeypatch.setenv("FLATGRAD_MEMORY_LIMIT", "1e8")
    assert_same(gradient(LOW), expected)


@SPECIALISED
def test_the_gradient_of_a_specialised_function(f):
    def loss(x):
        return np.sum(f(x) ** 2)

    gradient = fg.value_and_grad(fg.jit(loss, strict=True))
    for x in (LOW, HIGH, LOW):
        assert_same(gradient(x), fg.value_and_grad(loss)(x))


def test_the_gradient_of_an_uncompiled_function():
    with pytest.raises(fg.TraceError, match=TEXT):
        fg.grad(fg.jit(opaque, strict=True))(LOW)
    f = fg.jit(opaque)
    with uncompiled() as caught:
        for x in (LOW, HIGH):
            assert_same(fg.grad(f)(x), 4 * x)
    assert len(caught) == 1


def test_jit_inside_an_uncompiled_gradient():
    def gradient(inner):
        return fg.grad(lambda x: np.sum(inner(2 * x) * x))

    with pytest.raises(fg.TraceError, match=TEXT):
        gradient(fg.jit(opaque, strict=True))(LOW)
    f = fg.jit(opaque)
    with uncompiled() as caught:
        for x in (LOW, HIGH):
            assert_same(gradient(f)(x), gradient(opaque)(x))
    assert len(caught) == 1


def test_only_the_outermost_function_warns():
    inner = fg.jit(opaque)

    def outer(x):
        return 2 * inner(x)

    with uncompiled() as caught:
        assert_same(fg.jit(fg.grad(outer))(LOW), 8 * LOW)
    assert [str(warning.message).split()[0] for warning in caught] == ["outer"]


BATCH = np.stack([LOW, HIGH, LOW + 0.01])


@pytest.mark.parametrize("f", [halved, of_a_key, with_a_handler, opaque])
def test_vmap_loops_over_the_batch(f):
    loops(f, BATCH, match="test_fallback.py")


def test_vmaps_loop_warns_once_and_keeps_the_axes():
    def f(x, scale):
        return {"y": scale * of_a_key(x), "same": scale}

    mapped = fg.vmap(f, (1, None), {"y": 1, "same": None})
    with pytest.warns(fg.FallbackWarning, match=f"once for each element.*{line_of(of_a_key, 1)}") as caught:
        for scale in (2.0, 3.0):
            assert_same(mapped(BATCH.T, scale), {"y": np.stack([scale * of_a_key(x) for x in BATCH], 1), "same": scale})
    assert len(caught) == 1


def test_vmaps_loop_has_derivatives():
    with pytest.warns(fg.FallbackWarning, match="once for each element"):
        check_derivatives(fg.vmap(of_a_key), (BATCH,))
    loops(fg.grad(opaque), BATCH, match=TEXT)


def test_vmaps_loop_needs_results_of_one_shape():
    with pytest.warns(fg.FallbackWarning), pytest.raises(fg.TraceError, match="differ in shape or structure"):
        fg.vmap(of_a_length)(BATCH)


def test_vmaps_loop_inside_jit():
    falls_back(fg.vmap(opaque), BATCH, match=TEXT, python=lambda batch: np.array([opaque(x) for x in batch]))


def test_a_slow_trace_that_fails_on_one_path_is_not_tried_on_every_call(monkeypatch):
    traces = []

    def f(x):
        fg.constant(lambda: traces.append(time.sleep(0.05)))()
        return opaque(np.full(int(4 * x[0]), x[1]))

    monkeypatch.setattr("flatgrad.ad.transforms.variants.GRACE", 0)
    jitted = fg.jit(f)
    with uncompiled():
        jitted(HIGH)
    traces.clear()
    assert jitted(HIGH) == opaque(np.full(3, HIGH[1])) and len(traces) == 1  # which is Python's own call


def test_a_trace_that_fills_a_librarys_cache_is_tried_again_beside_another_thread(monkeypatch):
    table, model = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0]}), types.SimpleNamespace()

    def f(w):
        model.results = table.assign(c=table["a"] * w)
        return model.results["c"].sum()

    monkeypatch.setattr("threading.active_count", lambda: 2)
    assert fg.jit(f, strict=True)(LOW) == pytest.approx(1.7)
