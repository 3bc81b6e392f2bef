"""Random programs on large arrays, whose operands are views with strides of either sign.

Their lengths lie around those at which the generated code changes: whole vectors, unrolled loops, sums in stages,
and work that is shared between threads.
"""

import itertools

import numpy as np

from .programs import Program, Scope

AROUND = [4, 8, 16, 32, 64, 128]
SHAPES = [
    *([(n + off,) for n in (*AROUND, 500, 1024, 4096) for off in (-1, 0, 1)] * 2),
    *[(m, n + off) for m in (2, 5, 16, 33) for n in AROUND for off in (-1, 0, 1)],
    *[(n, m) for n in (31, 500, 4097) for m in (2, 3, 4)],
    *[(3, 9, 17), (8, 3, 32), (17, 16, 3), (2, 33, 33)] * 3,
    *[(20_001,), (65_536,), (100_003,), (150, 130), (3, 20_001)],
]
# fmt: off
EXPRESSIONS = [
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} - {b} * {c}", "{a} / (1.5 + abs({b}))", "np.maximum({a}, {b})",
    "np.maximum({a}, 0) * {b}", "np.where({a} > 0.113, {b}, {c})", "np.sin({a}) * {b}", "np.cos(3 * {a})",
    "np.tanh({a} + {b})", "np.exp({a} / 4)", "np.log1p({a} * {a})", "(1 + abs({a})) ** {b}", "({a} * {a} + 1) ** -0.5",
    "{a}.astype(f4)", "{a} * (3.7 * abs({b}) + 0.213).astype(np.int32)", "{a}.copy()", "{a} * {line}", "{a} + {line}",
    "({a} * {b}).mean({axis}, keepdims=True) + {c}", "{a} - {b}.max({axis}, keepdims=True)", "({a} - {b}).mean()",
    "{a}.mean({axis})", "np.roll({a}, {shift}, {axis})", "np.roll({a}, 1, {axis}) + np.roll({a}, -1, {axis}) - {b}",
    "np.roll({a} * {b}, {shift}, -1) - np.roll({c}, {shift}, 0)", "np.pad({a}, 1)", "np.pad({a}, (1, 2), 'edge')",
    "np.diff({a}, axis={axis}, prepend=0) * {b}", "np.concatenate([{a}, {b}], {axis})", "np.cumsum({a}, {axis}) / 99",
    "np.take(lift({a}), np.arange({length}) * vk[1] % {length}, {axis})", "{a} @ {line} / 99", "{line} @ {a}.T / 99",
    "{a}[:40] @ {b}[:40].T / 99",
]
WRITES = [
    "{a}[...] = {b}", "{a}[...] += {b}", "{a}[...] -= 0.5 * ({b} + {c})", "{a}[...] *= {b}", "{a}[...] = 0",
    "np.add.at({a}, np.arange(len({b})) * vk[1] % len({b}) // 2, {b} / 9)",
]
# fmt: on


class StridedScope(Scope):
    most_elements = 10**6

    def __init__(self, *args, shape):
        self.shape = shape
        super().__init__(*args)

    def inner(self, start):
        return StridedScope(self.rng, start, self.counter, self.depth + 1, shape=self.shape)

    def cut(self, length, wanted):
        """A slice of this many elements."""
        step = self.rng.choice([s for s in (1, 1, 1, 2, 3) if (wanted - 1) * s < length])
        spare = length - (wanted - 1) * step - 1
        first = self.rng.choice([0, spare, min(spare, 1), self.rng.randint(0, spare)])
        last = first + (wanted - 1) * step
        return (
            f"{first}:{last + 1}:{step}" if self.rng.random() < 0.6 else f"{last}:{first - 1 if first else ''}:{-step}"
        )

    def view(self, accept=lambda x: True):
        """An expression of the program's shape."""

        def fits(shape):
            return len(shape) == len(self.shape) and all(np.greater_equal(shape, self.shape))

        name = self.pick(lambda x: fits(x.shape) and accept(x))
        shape = self.variables[name].shape
        if fits(shape[::-1]) and self.rng.random() < 0.3:
            name, shape = f"{name}.T", shape[::-1]
        return f"{name}[{', '.join(map(self.cut, shape, self.shape))}]"

    def expression(self):
        axis = self.rng.randrange(len(self.shape))
        return self.rng.choice(EXPRESSIONS).format(
            **{letter: self.view() for letter in "abc"},
            line=f"{self.view()}[{'0, ' * (len(self.shape) - 1)}:]",
            axis=axis,
            length=self.shape[axis],
            shift=self.rng.choice([1, -1, 2, 17]),
        )

    def write(self):
        return self.rng.choice(WRITES).format(a=self.view(lambda x: x.flags.writeable), b=self.view(), c=self.view())


def strided_program(rng):
    """A program drawn with a ``random.Random``."""
    numbers, counter, shape = np.random.default_rng(rng.getrandbits(64)), itertools.count(), rng.choice(SHAPES)
    inputs = {"vn": np.int64(rng.randint(1, 4)), "vk": numbers.integers(0, 9, 3)}
    dtype = rng.choice(["f8", "f8", "f4"])
    for _ in range(rng.randint(1, 2)):
        room = [rng.choice([n, n + 2, 2 * n, 3 * n if len(shape) == 1 else n + 1]) for n in shape]
        inputs[f"v{next(counter)}"] = numbers.uniform(-1, 1, room).astype(dtype)
    program = Program(inputs, [], [])
    start = [lambda d=d: dict(zip(inputs, program.arguments(d), strict=True)) for d in (0, 1)]
    scope = StridedScope(rng, start, counter, shape=shape)
    scope.grow(rng.randint(1, 6))
    return Program(inputs, scope.statements, list(dict.fromkeys([*list(scope.variables)[-2:], scope.pick()])))
