"""Random Python programs: nested loops, branches, aliases, views, objects, lists and early exits.

Each is the source of a module with a function ``f(x, n)``, of four floats and a small integer, that gives a float.
"""

import random

PRELUDE = """
import math
import numpy as np

TABLE = np.linspace(0.3, 1.7, 40)

class Box:
    def __init__(self, s, arr):
        self.s, self.arr, self.count = s, arr, 0

    @property
    def energy(self):
        return math.sin(self.s) + self.arr[0]

    def kick(self, a):
        self.count += 1
        if a > 0.37:
            self.s = np.tanh(self.s + a)
            return self.s
        self.arr[1] = np.cos(a)
        return 0.5

def clipped(a, low):
    if a < low:
        return low
    elif a > 0.91:
        return 0.91 + 0.1 * np.tanh(a)
    return a

def smooth(arr, a):
    for j in range(1, len(arr)):
        arr[j] = 0.5 * (arr[j - 1] + np.sin(arr[j] * a))

def f(x, n):
    rng = np.random.default_rng(1)
    a, b, c, k, best = x[0], 0.25, 0, 1, None
    u, v, w = x * 1.0, np.zeros(4), np.array([0.1, 0.2, x[1], 0.4])
    start, M = v, np.ones((4, 4))
    row, column = M[1], M[:, 2]
    o, d, xs = Box(x[2], np.full(4, 0.3)), {"p": 0.5, "q": x[3]}, [0.5]
"""
TOTAL = (
    "a + 2 * b + 3 * c + 0.1 * k + np.sum(u * TABLE[:4]) + v @ TABLE[4:8] + np.sum(w * w)"
    " + np.sum(np.sin(M) * TABLE[:4]) + start[1] + o.energy + o.arr.sum() + 0.1 * o.count + d['p'] * d['q']"
    " + sum(xs) + len(xs) + (0.0 if best is None else best)"
)
ARRAYS, NAMED = ["u", "v", "w", "row", "column", "o.arr", "M[0]"], ["u", "v", "w"]
SCALARS = ["a", "b", "c", "o.s", "d['p']", "d['q']"]


class Writer:
    def __init__(self, seed):
        self.rng, self.counters, self.made = random.Random(seed), [], 0

    def pick(self, *options):
        option = self.rng.choice(options)
        return option() if callable(option) else option

    def number(self):
        return f"{self.rng.uniform(0.1, 0.9):.5f}"

    def integer(self):
        """Not negative."""
        name = self.pick("k", "n", "2", *self.counters, *self.counters)
        return self.pick(name, name, f"({name} + 1)", f"({name} * 3 // 2)", lambda: f"({name} + {self.integer()})")

    def index(self):
        return self.pick("0", "-1", "2", *[lambda: f"{self.integer()} % 4"] * 4)

    def scalar(self, depth=2):
        leaves = [*SCALARS, self.number, lambda: f"{self.pick(*ARRAYS)}[{self.index()}]"]
        leaves += [lambda: f"M[{self.index()}, {self.index()}]", lambda: f"TABLE[{self.integer()} % 40]"]
        if not depth:
            return self.pick(*leaves, "xs[-1]", "o.energy", lambda: f"0.1 * {self.integer()}")

        def s():
            return self.scalar(depth - 1)

        return self.pick(
            *[s] * 3,
            *[lambda: f"({s()} {self.pick('+', '-', '*')} {s()})"] * 4,
            lambda: f"math.sin({s()})",
            lambda: f"float({s()})",
            lambda: f"{self.pick('min', 'max')}({s()}, {self.number()})",
            lambda: f"({s()} if {self.condition(0)} else {s()})",
            lambda: f"clipped({s()}, {self.number()})",
            lambda: f"np.sum({self.array(0)})",
            lambda: f"{self.array(0)}[:{self.integer()} % 5].sum()",
            lambda: "({}[:{n}] @ {}[:{n}])".format(*self.rng.sample(ARRAYS, 2), n=f"{self.integer()} % 5"),
            lambda: f"np.sum(np.cos({self.pick(*ARRAYS)}[{self.pick(*ARRAYS)} > {self.number()}]))",
            lambda: f"sum(e * {s()} for e in {self.pick(*NAMED)} if e < {self.number()})",
        )

    def array(self, depth=1):
        if not depth:
            return self.pick(*ARRAYS, lambda: f"M[{self.index()}]", lambda: f"M[:, {self.index()}]")
        return self.pick(
            lambda: f"np.sin({self.array(0)} + {self.scalar(0)})",
            lambda: f"np.tanh({self.array(0)} * {self.array(0)}[::-1])",
            lambda: f"np.cos(np.array([{self.scalar(0)}, 0.5, {self.scalar(0)}, {self.scalar(0)}], dtype=float))",
            lambda: f"{self.array(0)}.copy()",
            lambda: f"np.full(4, {self.number()})",
            lambda: f"np.array([math.cos(e + {self.scalar(0)}) for e in {self.pick(*NAMED)}])",
        )

    def condition(self, depth=1):
        plain = [lambda: f"{self.scalar(depth)} {self.pick('<', '>')} {self.number()}1"] * 3
        plain += [lambda: f"{self.integer()} % 3 == 0", lambda: f"{self.integer()} < 4"]
        if not depth:
            return self.pick(*plain)
        return self.pick(
            *plain,
            lambda: f"({self.condition(0)} {self.pick('and', 'or')} {self.condition(0)})",
            lambda: f"not {self.condition(0)}",
            lambda: f"0.1231 < {self.scalar(0)} < 0.7771",
            lambda: f"any(e > {self.number()}1 for e in {self.pick(*NAMED)})",
        )

    def simple(self):
        s, target, cut = self.scalar, self.pick(*ARRAYS), f"{self.integer()} % 5"
        common = [
            lambda: f"{self.pick(*SCALARS)} = np.tanh({s()})",
            lambda: f"{self.pick(*SCALARS)} += 0.1 * math.cos({s()})",
            lambda: f"{target}[{self.index()}] {self.pick('=', '+=', '*=')} np.cos({s()})",
            lambda: f"M[{self.index()}, {self.index()}] = np.sin({s()})",
            lambda: f"{target} {self.pick('+=', '*=')} 0.5 * {self.array()}",
            lambda: f"{self.pick(*NAMED)} = {self.array()}",
        ]
        return self.pick(
            *common,
            *common,
            lambda: f"a, b = b, np.sin({s()})",
            lambda: f"k = (k + {self.integer()}) % 7",
            lambda: f"{target}[1:] = {self.array(0)}[:-1]",
            lambda: f"{target}[:{cut}] {self.pick('=', '-=')} 0.5 * {self.array(0)}[:{cut}][::-1]",
            lambda: f"{target}[{target} > {self.number()}1] {self.pick('=', '*=')} {self.number()}",
            lambda: "{0}, {1} = {1}, {0}".format(*self.rng.sample(NAMED, 2)),
            lambda: f"{self.pick(*NAMED)} = {self.array(self.rng.random() < 0.5)}",
            lambda: f"xs.append(np.sin({s()}))",
            lambda: f"c = o.kick({s()})",
            lambda: f"smooth({target}, {s(0)})",
            lambda: f"b = b * 0.5 + {self.pick('rng.normal()', 'rng.uniform(0, 1)', 'rng.random(2)[1]')}",
            "best = a if best is None or a < best - 0.0011 else best",
        )

    def block(self, depth, in_loop):
        return [line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        roll = self.rng.random()
        if roll < 0.08 and depth < 3:
            exits = ["break", "continue"] * 2 * in_loop + [f"return {self.scalar(1)} + u[0]"]
            return [f"if {self.condition()}:", f"    {self.pick(*exits)}"]
        if roll < 0.55 or not depth:
            return [self.simple()]
        if roll < 0.75:
            lines = [f"if {self.condition()}:", *indented(self.block(depth - 1, in_loop))]
            return lines + (["else:", *indented(self.block(depth - 1, in_loop))] if self.rng.random() < 0.5 else [])
        return self.loop(depth)

    def loop(self, depth):
        self.made += 1
        i, iterations = f"i{self.made}", self.pick(0, 1, 3, 4, 5, 12 if depth == 3 else 2)
        head = self.pick(
            *[[f"for {i} in range({iterations}):"]] * 4,
            [f"for {i} in range({self.integer()} % 4):"],
            [f"for {i} in reversed(range(1, {iterations})):"],
            [f"for {i}, b in enumerate({self.pick(*NAMED, 'TABLE[:5]', '[0.1, 0.7, 0.4]')}):"],
            [f"for {i}, (a, c) in enumerate(zip(u, TABLE)):"],
            [f"{i} = 0", f"while {i} < {iterations}:", f"    {i} += 1"],
            [f"{i} = 0", f"while {i} < 4 and {self.condition(0)}:", f"    {i} += 1"],
        )
        self.counters.append(i)
        lines = head + indented(self.block(depth - 1, True))
        self.counters.pop()
        return lines + (["else:", f"    {self.simple()}"] if self.rng.random() < 0.1 else [])


def indented(lines):
    return [f"    {line}" for line in lines]


def program(seed):
    writer = Writer(seed)
    body = [line for _ in range(3) for line in writer.statement(3, False)] + writer.loop(2)
    return PRELUDE + "\n".join(indented([*body, f"return {TOTAL}"])) + "\n"
