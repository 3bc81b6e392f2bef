"""Over random sequences of calls, a transformed function gives, prints and leaves behind what the plain one does."""

import collections
import contextlib
import dataclasses
import io
import os
import random
import re
import types
import warnings

import call_sequences
import numpy as np
import pytest
from as_written import loaded
from oracles import copied
from ways import compile_every_loop

import flatgrad as fg
from flatgrad.ad.compiler.cpu.runtime import toolchain

DIRECTION = np.array([0.7, -0.4, 0.5, 0.3])
PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", 1000))
DERIVATIVES = [
    fg.value_and_grad,
    lambda f: fg.jit(fg.value_and_grad(f)),
    lambda f: fg.value_and_grad(fg.checkpoint(f)),
    lambda f: fg.value_and_grad(fg.jit(f)),
]
WIDER = ["int", "int64", "float", "float64"]
NUMBER = r"-?\d+\.\d*(?:e[-+]\d+)?"
pytestmark = pytest.mark.filterwarnings("ignore:flatgrad found no C compiler")


def position(generator):
    if isinstance(generator, random.Random):
        return hash(generator.getstate()[1]), generator.gauss_next
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    words = {name: hash(np.asarray(own).tobytes()) if np.ndim(own) else own for name, own in state["state"].items()}
    spare = [state.get(flag) and state[name] for flag, name in (("has_uint32", "uinteger"), ("has_gauss", "gauss"))]
    return [*words.values(), state.get("buffer_pos"), *spare]


def parts(x, home):
    """What an object holds, by name. None if it is compared as a whole."""
    if isinstance(x, dict):
        return {"keys": repr(list(x)), **x}
    if isinstance(x, list | tuple | collections.deque):
        return dict(enumerate([*x, len(x)]))
    if isinstance(x, random.Random | np.random.Generator | np.random.RandomState):
        return dict(enumerate(position(x)))
    if isinstance(x, types.FunctionType) and x.__module__ == home:
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return dict(enumerate([x.__qualname__, x.__defaults__, x.__kwdefaults__, *cells]))
    if isinstance(x, type) and x.__module__ == home:
        return {name: own for name, own in vars(x).items() if not name.startswith("_")}
    if type(x).__module__ == home:
        return vars(x) if hasattr(x, "__dict__") else {own.name: getattr(x, own.name) for own in dataclasses.fields(x)}
    return None


def snapshot(module, known):
    """For each path, a type and a value. ``known`` keeps every object that can change, with its first path, so one that
    has been replaced is still watched, and identity is compared from call to call."""
    found, seen, arrays = {}, set(), {}

    def visit(path, x):
        inside, value = parts(x, module.__name__), None
        if isinstance(x, np.ndarray | set) or (inside is not None and not isinstance(x, tuple)):
            found[f"{path} is"] = known.setdefault(id(x), (f"{path}#{len(known)}", x))[0], None
            if id(x) in seen:
                return
            seen.add(id(x))
        if type(x) is np.ndarray:
            value, arrays[path] = x.copy(), x
        elif isinstance(x, int | float | str | np.generic):
            value = x
        elif isinstance(x, set):
            value = repr(sorted(map(repr, x)))
        found[path] = type(x).__name__, value
        for name, part in (inside or {}).items():
            visit(f"{path}.{name}", part)

    for name, x in sorted(vars(module).items()):
        if not name.startswith(("_", "edit_", "EDITS")):
            visit(name, x)
    visit("random", random.random.__self__)
    visit("np.random", np.random.random.__self__)
    for path, x in [own for key, own in known.items() if key not in seen]:
        visit(f"former {path}", x)
    sharing = collections.defaultdict(list)
    for path, x in arrays.items():
        sharing[id(x if x.base is None else x.base)].append(path)
    for paths in sharing.values():
        for k, path in enumerate(paths):
            found[f"{path} overlaps"] = next(own for own in paths[: k + 1] if overlap(arrays[own], arrays[path])), None
    return found


def overlap(a, b):
    return a is b or np.shares_memory(a, b)


def text(string):
    """The words, and the floats among them."""
    return re.sub(rf" *{NUMBER} *", "#", string), np.array(re.findall(NUMBER, string), float)


def calls(module, seed):
    """The arguments of each call, once the edits before it are made."""
    rng = np.random.default_rng(seed)
    for edit in module.EDITS:
        with contextlib.suppress(IndexError):  # f has emptied a list
            edit()
        yield rng.uniform(0.05, 0.95, 4), module.U, module.TREE


def attempt(f, args, stream):
    """The result or the exception, and all that has been printed."""
    with contextlib.redirect_stdout(stream) as printed:
        try:
            return f(*args), None, printed.getvalue()
        except (ValueError, LookupError, RuntimeError, AssertionError) as error:
            if isinstance(error, fg.TraceError | fg.FallbackWarning):
                raise
            return None, error, printed.getvalue()


def observations(module, f, seed, has_gradient=False):
    known, stream = {}, io.StringIO()
    for args in calls(module, seed):
        snapshot(module, known)
        result, error, printed = attempt(f, args, stream)
        result, gradient = result if has_gradient and not error else (result, None)
        seen = {"raised": text(repr(error)), "printed": text(printed), "result": (type(result).__name__, result)}
        yield seen | {"x": ("ndarray", args[0])} | snapshot(module, known), gradient, error


def require_same(found, expected):
    """The number of values that are of a wider type, as one whose type depends on the path may be."""
    widened = 0
    for path in expected | found:
        (kind, value), (wanted_kind, wanted) = (own.get(path, ("missing", None)) for own in (found, expected))
        if {kind, wanted_kind} <= set(WIDER) and WIDER.index(kind) > WIDER.index(wanted_kind):
            widened, wanted_kind, wanted = widened + 1, kind, type(value)(wanted)
        is_same = kind == wanted_kind
        if is_same and isinstance(wanted, float | np.ndarray):
            is_same = np.shape(value) == np.shape(wanted) and np.asarray(value).dtype == np.asarray(wanted).dtype
            is_same = is_same and np.allclose(value, wanted, rtol=1e-8, atol=1e-11)
        elif is_same:
            is_same = value == wanted
        assert is_same, f"{path}: expected {wanted_kind} {wanted}, found {kind} {value}"
    return widened


def stores_copies(f):
    """Whether a compiled loop has chosen among outer objects, which ``explain`` reports."""
    jitted = getattr(f, "_compiled", None) or f
    return any(own.has_copies for variants in getattr(jitted, "_entries", {}).values() for own in variants.found)


def without_identities(seen):
    return {
        path: x for path, x in seen.items() if not path.startswith("former") and not path.endswith((" is", " overlaps"))
    }


def check_gradient(gradient, load, seed, number):
    """Each of the three values comes from the sequence run again from its start."""

    def at(step):
        module = load()
        for k, (x, *rest) in enumerate(calls(module, seed)):
            value = attempt(module.f, copied((x + step * DIRECTION * (k == number), *rest)), io.StringIO())[0]
            if k == number:
                return np.nan if value is None else value

    values = [at(step) for step in (-1e-6, 0, 1e-6)]
    left, right = np.diff(values) / 1e-6
    if abs(left - right) < 1e-3 * (1 + abs(left)):  # else it is beside a jump or a kink
        rounding = 1e-5 + 1e-7 * abs(values[1])
        np.testing.assert_allclose(gradient @ DIRECTION, (left + right) / 2, rtol=1e-4, atol=rounding)


def outcome(load, transform, seed):
    """The copies run one after the other, since they share the environment and the libraries' own generators."""
    has_gradient, plain = transform is not fg.jit, load()
    python = (lambda *args: np.float64(plain.f(*copied(args)))) if has_gradient else plain.f
    expected = [seen for seen, _, _ in observations(plain, python, seed)]
    ours, gradients, counts = load(), {}, collections.Counter(sequences=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fg.FallbackWarning)
        steps = observations(ours, f := transform(ours.f), seed, has_gradient)
        for number, wanted in enumerate(expected):
            error = None
            try:
                found, gradient, error = next(steps)
                if has_gradient and not error:
                    gradients[number], found["result"] = gradient, ("float64", found["result"][1])
                if stores_copies(f):
                    found = {path: x for path, x in found.items() if path in wanted or f"{path} is" not in wanted}
                    counts["copied"], found, wanted = 1, *map(without_identities, (found, wanted))
                counts["widened"] |= bool(require_same(found, wanted))
            except fg.TraceError:
                if not has_gradient:
                    raise
                counts["refused"] = 1
                break
            except AssertionError as failure:
                failure.add_note(f"in call {number}")
                raise failure from error
    for number in list(gradients)[-2:]:
        check_gradient(gradients[number], load, seed, number)
    return counts + collections.Counter(fallen=fg.FallbackWarning in [said.category for said in caught])


def run(seed, folder, monkeypatch):
    """Two in five take a derivative, and one in three has every loop compiled once. One in seven goes through C."""
    source, transform = call_sequences.sequence(seed), DERIVATIVES[seed // 5 % 4] if seed % 5 < 2 else fg.jit
    with monkeypatch.context() as patch:
        for name in ("SEQUENCE_GAIN", "SEQUENCE_MODE"):
            patch.setenv(name, "")  # which restores it afterwards
        if seed % 3 == 0:
            compile_every_loop(patch)
        if seed % 7:
            patch.setattr(toolchain, "find_compiler", lambda: None)
        try:
            return outcome(lambda: loaded(source, folder / f"sequence_{seed}.py"), transform, seed)
        except BaseException as error:
            error.add_note(f"in sequence {seed}")
            raise


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(50))
def test_a_sequence_of_calls(seed, tmp_path, monkeypatch):
    run(seed, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(20))
def test_many_sequences(part, tmp_path, monkeypatch, record_property):
    """``--junitxml`` keeps the counts."""
    counts = collections.Counter()
    for seed in range(1000 + part * PROGRAMS // 20, 1000 + (part + 1) * PROGRAMS // 20):
        counts += run(seed, tmp_path, monkeypatch)
    record_property("sequences", dict(counts))
    assert counts["fallen"] + counts["refused"] <= 0.4 * counts["sequences"]
