"""Random NumPy programs, as source text, so that a failure can be shrunk line by line and pasted into a script.

A statement is kept only if NumPy runs it and its results stay small. A program names single precision as ``f4`` and
``c8``, so the same text also runs in double precision, where finite differences are accurate. Comparisons and casts
to integers add odd offsets, so that a difference in rounding does not change their outcome.
"""

import itertools
import textwrap
import warnings
from typing import NamedTuple

import numpy as np

import flatgrad as fg

LARGEST, MOST_ELEMENTS = 60, 2500
LENGTHS = [0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 7, 8, 9, 16, 17, 33]


def _fresh(values):
    return tuple(v.copy() for v in values)


def _fori_loop(lower, upper, body, carry):
    for i in range(lower, upper):
        carry = body(i, _fresh(carry))
    return _fresh(carry)


def _while_loop(go, body, carry):
    while go(carry):
        carry = body(_fresh(carry))
    return _fresh(carry)


def _scan(body, carry, xs, reverse):
    ys = []
    for x in xs[:: -1 if reverse else 1]:
        carry, y = body(_fresh(carry), x.copy())
        ys.append(y.copy())
    return _fresh(carry), np.stack(ys[:: -1 if reverse else 1])


def _cond(choice, first, second, operands):
    return _fresh((first if choice else second)(_fresh(operands)))


PLAIN = {
    "lift": np.asarray,
    "fori_loop": lambda *args, checkpoint: _fori_loop(*args),
    "while_loop": _while_loop,
    "scan": _scan,
    "cond": _cond,
    "checkpoint": lambda f: f,
}
TRACED = {"lift": fg.asarray, **{name: getattr(fg, name) for name in PLAIN if name != "lift"}}


def names_for(library, double):
    precision = {"f4": np.float64, "c8": np.complex128} if double else {"f4": np.float32, "c8": np.complex64}
    return {"np": np, "copies": _fresh, "Periodic": fg.Periodic, "Binomial": fg.Binomial, **library, **precision}


def doubled(x):
    return x.astype(np.result_type(x.dtype, np.float64)) if x.dtype.kind in "fc" else x


class Program(NamedTuple):
    inputs: dict
    statements: list
    outputs: list

    @property
    def source(self):
        lifts = [f"{name} = lift({name})" for name, x in self.inputs.items() if x.ndim]
        body = "\n".join([*lifts, *self.statements, f"return [{', '.join(self.outputs)}]"])
        return f"def program({', '.join(self.inputs)}):\n{textwrap.indent(body, '    ')}"

    def function(self, library, double=False):
        names = names_for(library, double)
        exec(self.source, names)
        return names["program"]

    def arguments(self, double=False):
        return tuple(doubled(x).copy() if double else x.copy() for x in self.inputs.values())

    def smaller(self):
        """The programs with one output or one line less. Many of them do not run."""
        for i in range(len(self.outputs)):
            yield self._replace(outputs=self.outputs[:i] + self.outputs[i + 1 :])
        for i, statement in reversed(list(enumerate(self.statements))):
            lines = statement.splitlines()
            shorter = ["\n".join(lines[:j] + lines[j + 1 :]) for j in range(1, len(lines) - 1)]
            for replacement in [[], *([text] for text in shorter)]:
                yield self._replace(statements=self.statements[:i] + replacement + self.statements[i + 1 :])

    def __str__(self):
        return "\n".join([self.source, *(f"# {name}: {x.dtype}{list(x.shape)}" for name, x in self.inputs.items())])


class Scope:
    """The statements of one function so far, and the variables that they leave in both precisions."""

    most_elements = MOST_ELEMENTS

    def __init__(self, rng, start, counter, depth=0):
        self.rng, self.start, self.counter, self.depth = rng, start, counter, depth
        self.statements = []
        self.variables, self.twin = self.run([])

    def inner(self, start):
        """The scope of a nested function."""
        return Scope(self.rng, start, self.counter, self.depth + 1)

    def run(self, statements):
        results = []
        for double, start in enumerate(self.start):
            names = names_for(PLAIN, double) | start()
            exec("\n".join(statements), names)
            results.append({name: x for name, x in names.items() if name[0] == "v" or name == "i"})
        return results

    def attempt(self, statement):
        """Keep a statement if it is well behaved."""
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                variables, twin = self.run([*self.statements, statement])
            except (ValueError, TypeError, IndexError, ArithmeticError, Warning):
                return
        if all(_is_tame(np.asarray(x), np.asarray(twin[name]), self.most_elements) for name, x in variables.items()):
            self.statements.append(statement)
            self.variables, self.twin = variables, twin

    def grow(self, count):
        for _ in range(8 * count):
            if len(self.statements) < count:
                kinds = [self.assignment] * 12 + [self.write] * 6 + [self.control] * (2 - self.depth)
                try:
                    statement = self.rng.choice(kinds)()
                except (IndexError, ValueError, TypeError, ArithmeticError, Warning):  # it does not fit the variables
                    continue
                self.attempt(statement)

    def new_name(self):
        return f"v{next(self.counter)}"

    def pick(self, accept=lambda x: True):
        """A variable: more often a recent one, and one that has derivatives."""
        names = [name for name, x in self.variables.items() if name != "i" and accept(x)]
        names += names[-3:]
        weights = [6 if x.dtype.kind in "fc" and x.size else 1 for x in map(self.variables.get, names)]
        return self.rng.choices(names, weights)[0]

    def evaluate(self, expression):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return eval(expression, names_for(PLAIN, False) | self.variables)

    def fitting(self, shape, exactly=False):
        """An expression that broadcasts with this shape or, with ``exactly``, to it."""
        for _ in range(6):
            name = self.pick()
            expression = self.rng.choice([name, name, f"{name}.T", f"{name}[..., None]", self.indexed(name)])
            try:
                if np.broadcast_shapes(np.shape(self.evaluate(expression)), shape) == shape or not exactly:
                    return expression
            except (ValueError, IndexError, ArithmeticError, Warning):
                continue
        return self.rng.choice(["0.75", "2", f"np.resize({self.pick()}, {shape})"])

    def position(self, length):
        """An integer index that is traced under jit."""
        return f"{self.rng.choice(['i', '(i + 1)'] if 'i' in self.variables else ['vn', 'vk[1]'])} % {length}"

    def index(self, shape):
        rng, entries = self.rng, []
        for n in shape[: rng.randint(0, len(shape)) + 1]:
            start, stop = (rng.choice(["", "", rng.randint(-n - 1, n + 1)]) for _ in range(2))
            options = [":", ":", f"{start}:{stop}", f"{start}:{stop}:{rng.choice([-2, -1, 2, 3])}", "None, :"]
            if n:
                options += [rng.randrange(-n, n), self.position(n), f"vk % {n}", f"vk[:, None] % {n} - {n}"]
                options += [[rng.randrange(-n, n) for _ in range(3)], [rng.random() < 0.6 for _ in range(n)]]
            entries.append(str(rng.choice(options)))
        return ", ".join(entries + ["..."] * (not entries or rng.random() < 0.1))

    def indexed(self, name):
        return f"{name}[{self.index(self.variables[name].shape)}]" if self.variables[name].ndim else name

    def condition(self, name):
        return f"np.real({name}) {self.rng.choice('<>')} {self.rng.choice([-0.317, 0.113, 0.571])}"

    def expression(self):
        rng, a = self.rng, self.pick()
        x = self.variables[a]
        axis = rng.randrange(-x.ndim, x.ndim) if x.ndim else None
        axes = rng.choice([axis, axis, None, tuple(rng.sample(range(x.ndim), min(x.ndim, 2)))])
        fields = {
            "a": a,
            "b": self.fitting(x.shape),
            "c": self.pick(),
            "part": self.indexed(a),
            "test": self.condition(a),
            "axis": axis,
            "axes": f"axis={axes}" + rng.choice(["", ", keepdims=True"]),
            "order": rng.sample(range(x.ndim), x.ndim),
            "n": rng.choice([1, 2, 2, 3, 4]),
            "dtype": rng.choice(["f4", "f4", "float", "complex", "c8"]),
            "integer": rng.choice(["int", "np.int32", "np.int8", "np.uint8"]),
            "mode": rng.choice(["constant", "edge", "wrap", "reflect"]),
        }
        return rng.choice(rng.choice(EXPRESSIONS)).format(**fields)

    def assignment(self):
        expression = self.expression()
        x = self.evaluate(expression)
        if np.ndim(x):  # lifted, since a result that depends on nothing traced would be a plain array
            expression = f"lift({expression})"
        elif isinstance(x, np.ndarray) and not (expression.endswith("...]") and x.base is not None):
            expression = f"({expression})[()]"  # flatgrad treats a new array without axes as a scalar
        return f"{self.new_name()} = {expression}"

    def write(self):
        a = self.pick(lambda x: isinstance(x, np.ndarray) and x.flags.writeable)
        x = self.variables[a]
        index = self.index(x.shape)
        part, whole = self.fitting(np.shape(self.evaluate(f"{a}[{index}]")), True), self.fitting(x.shape, True)
        if x.dtype.kind not in "fc":  # a float would be truncated
            part, whole = (f"np.positive({e}, dtype=int)" for e in (part, whole))
        fields = {"a": a, "index": index, "part": part, "whole": whole, "test": self.condition(a), "c": self.pick()}
        return self.rng.choice(WRITES).format(op=self.rng.choice("+-*"), **fields)

    def function(self, name, parameters, carried, extra=None, tail=""):
        """A nested function that edits or replaces its carry, and only reads what lies outside it."""
        own = [self.new_name() for _ in carried]

        def start(variables):
            inner = {new: variables[old].copy() for new, old in zip(own, carried, strict=True)}
            given = {key: eval(text, dict(variables)) for key, text in (extra or {}).items()}
            return {key: _read_only(x) for key, x in (variables | given).items()} | inner

        scope = self.inner([lambda v=v: start(v) for v in (self.variables, self.twin)])
        scope.grow(self.rng.randint(1, 4))
        results = []
        for old in own:
            like = scope.variables[old]
            new = scope.pick(lambda x, like=like: (x.shape, x.dtype) == (like.shape, like.dtype))
            results.append(
                f"np.sin({old}) + 0.5 * {new}" if like.dtype.kind == "f" and self.rng.random() < 0.5 else new
            )
        lines = [f"{', '.join(own)}, = carry[:{len(own)}]", *scope.statements]
        lines.append(f"return ({', '.join(results)},{tail.format(any=scope.pick())}")
        return f"def {name}({parameters}):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"

    def control(self):
        rng, f = self.rng, f"f{next(self.counter)}_"
        carried = [self.pick() for _ in range(rng.randint(1, 2))]
        carry, results = f"({', '.join(carried)},)", "".join(f"{self.new_name()}, " for _ in carried)
        iterations = rng.choice(["0", "1", "3", "vn", "vn", "vk[0] % 4"])
        kind = rng.choice(["fori_loop", "fori_loop", "while_loop", "scan", "cond", "cond", "checkpoint"])
        if kind == "fori_loop":
            policy = rng.choice([None, None, "Periodic(2)", "Binomial(2)"])
            body = self.function(f, "i, carry", carried, {"i": "0"}, ")")
            return f"{body}{results}= fori_loop(0, {iterations}, {f}, {carry}, checkpoint={policy})"
        if kind == "while_loop":
            body = self.function(f, "carry", carried, tail=" carry[-1] + 1)")
            return f"{body}{results}_ = while_loop(lambda c: c[-1] < {iterations}, {f}, (*{carry}, np.int64(0)))"
        if kind == "scan":
            xs, row = self.pick(lambda x: x.ndim and 0 < len(x) < 10), self.new_name()
            body = self.function(f, f"carry, {row}", carried, {row: f"{xs}[0]"}, "), {any}")
            return f"{body}({results}), {self.new_name()} = scan({f}, {carry}, {xs}, reverse={rng.random() < 0.3})"
        first = self.function(f, "carry", carried, tail=")")
        if kind == "checkpoint":  # with copies, because there one array that appears twice stays one
            return f"{first}{results}= copies(checkpoint({f})(copies({carry})))"
        second = self.function(f"{f}else", "carry", carried, tail=")")
        return f"{first}{second}{results}= cond({self.condition(self.pick() + '.sum()')}, {f}, {f}else, {carry})"


def _read_only(x):
    if isinstance(x, np.ndarray):
        x = x.view()
        x.flags.writeable = False
    return x


def _is_tame(x, twin, most_elements):
    if x.size > most_elements or x.ndim > 4 or x.dtype == np.float16 or twin.dtype != doubled(twin).dtype:
        return False
    return bool(np.all(np.abs(x) <= LARGEST)) and np.allclose(x, twin, rtol=0, atol=5e-5)


# fmt: off
EXPRESSIONS = [
    ["{a} + {b}", "{a} - {b}", "{a} * {b}", "{b} * {a} + {a}", "{a} / (1.5 + abs({b}))", "0.5 * {a} - 1", "{a} * vn"],
    ["{a} + {b}", "{a} * {b}", "np.maximum({a}, {b})", "np.minimum({a}, 0.21)", "np.where({test}, {a}, {b})",
     "np.hypot({a}, 1 + abs({b}))", "np.arctan2({a}, 2 + abs({b}))", "np.logaddexp({a}, {b})",
     "(1 + abs({a})) ** {b}"],
    ["np.sin({a})", "np.cos({a})", "np.exp({a} / 4)", "np.tanh(np.real({a}))", "np.log(1.5 + abs({a}))", "-{a}",
     "np.sqrt(1 + abs({a}))", "{a} ** 2", "{a} ** 3", "np.conj({a})", "np.clip({a}, -0.43, 0.61)", "np.real({a})",
     "np.imag({a})", "{a} * 1j", "np.log1p({a} * {a})"],
    ["{a}.astype({dtype})", "(3.7 * abs({a}) + 0.213).astype({integer})", "{test}", "{a}.copy()", "np.zeros_like({a})",
     "np.full_like({a}, 2)", "np.floor(1.37 * {a} + 0.213)", "np.positive({a}, dtype=int) // {n} % 3",
     "~({test}) & ({b} != 7)"],
    ["{part}"],
    ["{part}", "{a}.T", "{a}.transpose({order})", "{a}.reshape(-1)", "{a}.reshape({n}, -1)", "{a}.reshape(-1, {n})",
     "{a}.ravel()", "np.flip({a}, {axis})", "{a}[None]", "np.squeeze({a})", "np.broadcast_to({a}, ({n}, *{a}.shape))",
     "np.diagonal({a})", "np.array_split({a}, 2, {axis})[1]"],
    ["{a}.sum({axes})", "{a}.sum({axes})", "{a}.mean({axes})", "{a}.prod({axes})", "np.real({a}).max({axes})",
     "np.real({a}).min({axes})", "{a}.var({axes})", "np.any({test}, {axes})", "np.sum({a}, {axes}, where={test})",
     "np.cumsum({a}, {axis})", "np.cumprod({a}, {axis})", "np.sort(np.real({a}), {axis})",
     "np.argmax(np.real({a}) + np.arange({a}.size).reshape({a}.shape) / 97, {axis})"],
    ["{a} @ {c}", "{a} @ {c}.T", "{a}.T @ {a}", "{a} @ np.matrix_transpose({a})", "{a} @ {b}", "np.outer({a}, {c})",
     "np.vdot({a}, {a})",
     "np.einsum('...i,...i', {a}, {b})", "np.tensordot({a}, {a}, ({axis}, {axis}))", "np.convolve({a}, {c}.ravel())"],
    ["np.concatenate([{a}, {b}], {axis})", "np.concatenate([{a}, {c}, {part}], None)", "np.stack([{a}, 2 * {a}], -1)",
     "np.roll({a}, {n}, {axis})", "np.tile({a}, {n})", "np.repeat({a}, {n}, {axis})", "np.pad({a}, (1, {n}), '{mode}')",
     "np.diff({a}, axis={axis})", "np.tril({a})", "np.take(lift({a}), vk, {axis}, mode='clip')"],
]
WRITES = [
    "{a}[{index}] = {part}", "{a}[{index}] = {part}", "{a}[{index}] {op}= {part}", "{a}[{index}] {op}= {part}",
    "{a} {op}= {whole}", "{a}[...] = {whole}", "{a}[{test}] = 2", "{a}[1:] {op}= {a}[:-1]", "{a}[::-1] = {a}",
    "np.add.at({a}, np.s_[{index}], {part})", "np.multiply.at({a}, np.s_[{index}], {part})",
    "np.multiply({a}, {whole}, out={a})", "np.add({whole}, 1, out={a}, where={test})", "np.copyto({a}, {whole})",
]
# fmt: on


def random_program(rng):
    """A program drawn with a ``random.Random``."""
    numbers, counter = np.random.default_rng(rng.getrandbits(64)), itertools.count()
    lengths = [rng.choice(LENGTHS[1:]), *rng.choices(LENGTHS, k=2)]
    inputs = {"vn": np.int64(rng.randint(1, 4)), "vk": numbers.integers(0, 9, 3)}
    for position in range(rng.randint(1, 3)):
        shape = rng.choices(lengths, k=rng.choice([0, 1, 1, 2, 2, 2, 3]))
        shape = shape[:2] if np.prod(shape) > MOST_ELEMENTS else shape
        dtype = np.dtype(rng.choice(["f8", "f8", "f8", "f4", "c16", *(["c8", "i4", "?"] if position else [])]))
        x = numbers.uniform(-1, 1, shape) + (1j * numbers.uniform(-1, 1, shape) if dtype.kind == "c" else 0)
        inputs[f"v{next(counter)}"] = np.asarray(x if dtype.kind in "fc" else np.rint(2 * x)).astype(dtype)[()]
    program = Program(inputs, [], [])
    scope = Scope(rng, [lambda d=d: dict(zip(inputs, program.arguments(d), strict=True)) for d in (0, 1)], counter)
    scope.grow(rng.randint(3, 12))
    outputs = [*list(scope.variables)[-1:], *(scope.pick() for _ in range(rng.randint(1, 3)))]
    return Program(inputs, scope.statements, list(dict.fromkeys(outputs)))
