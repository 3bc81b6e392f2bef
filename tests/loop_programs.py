"""Random nests of counted loops, whose iterations are and are not independent, with branches, exits and writes."""

import numpy as np

HEADER = """import math
import numpy as np
N, M = {n}, {m}
PLACES, ORDER = np.arange(N + 4) * 7 % 5, np.arange(N + 4) * {stride} % (N + 4)

def f(x, u):
    a, b, bins, table = np.linspace(0, 1, N + 4), 0.5 * x, np.zeros({bins}), 0.3 * u
    points, kept = np.zeros((N + 4, 3)), [x[0]]
    s, t, last, count = 0.0, x[1], x[2], 0
"""
FOOTER = """    parts = [a, b, bins, table.ravel(), points.ravel(), np.array(kept), np.array([s, t, last, 0.1 * count])]
    return sum(np.sum(np.sin(p + np.arange(len(p)))) for p in parts[:5] + parts[6:]) + np.sum(np.sin(parts[5]))
"""


class _Writer:
    """``joined`` is the chance that a statement makes an iteration wait for another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.joined = self.pick(0, 0, 0.1, 0.4)
        self.names = list(self.rng.permutation(["a", "b", "table", "points"]))[: self.pick(1, 2, 4)]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, p):
        return self.rng.random() < p

    def near(self, counter):
        return self.pick(counter, counter, f"{counter} + 1", f"{counter} - 1", f"{counter} + 2", f"-{counter}")

    def place(self, name, inner, is_own):
        i = "i" if is_own else self.pick(self.near("i"), self.near("i"), "0", "ORDER[i]")
        if name == "table":
            return f"table[{i}, {('j' if is_own else self.near('j')) if inner else self.pick(0, 1)}]"
        return f"points[{i}, {self.pick(0, 1, 2)}]" if name == "points" else f"{name}[{i}]"

    def atom(self, inner):
        if self.chance(self.joined):
            return self.pick("t", "s", "last", "bins[1]", self.place(self.pick(*self.names), inner, False))
        options = [f"x[{self.near('i')}]", "x[ORDER[i]]", "y", "y", "0.01 * i", "x[3]", "u[i, :3].sum()"]
        options += [self.place(self.pick(*self.names), inner, True), self.pick("a", "b") + "[i + 1]"]
        return self.pick(*options, *[f"u[{self.near('i')}, {self.near('j')}]", "x[j]", "x[i - j]"] * inner)

    def value(self, inner, depth=2):
        if not depth:
            return self.atom(inner)
        forms = ["({} + {})", "({} - 0.7 * {})", "np.tanh({} * {})", "math.sin({})", "math.sqrt(1 + {} ** 2)"]
        forms += ["math.exp(-abs({} + 0.0123))", "max({}, 0.37 * {} + 0.0321)", "{}"]
        return self.pick(*forms).format(self.value(inner, depth - 1), self.value(inner, depth - 1))

    def condition(self, inner):
        return self.pick(f"{self.value(inner, 1)} > 0.2137", f"{self.atom(inner)} < 0.5713", "i % 3 == 0", "i > 2")

    def statement(self, inner):
        v, name = f"np.tanh({self.value(inner)})", self.pick(*self.names)
        if self.chance(self.joined):
            joining = [f"t = 0.5 * t + {v}", f"{self.place(name, inner, False)} = {v}", f"t = max(t, {v} + 0.0017)"]
            return self.pick(*joining, *[f"kept.append({v})"] * (not inner))
        own = self.place(name, inner, True)
        options = [f"{own} = {v}", f"{own} = {v}", f"{own} += {v}", f"{own} -= {v}", f"{own} *= {v}", f"y = {v}"]
        options += [f"s += {v}", f"s -= {v}", f"bins[PLACES[i]] += {v}", f"bins[int(2 + 2 * {v}) % 4] -= y"]
        options += ["count += 1", f"last = {v}", *[f"points[i] += {v} * u[i, 1:4]"] * (name == "points")]
        return self.pick(*options)

    def block(self, inner, depth, may_leave=False):
        lines = []
        for _ in range(self.pick(1, 1, 2, 3)):
            kind = self.pick("plain", "plain", "if", "for") if depth else "plain"
            if kind == "for" and not inner:
                bounds = self.pick("1, M", "1, M", "M - 1, 0, -1", "1, M, 2", "1, 1 + i % M")
                lines += [f"for j in range({bounds}):", *_indented(self.block(True, depth - 1, self.chance(0.3)))]
            elif kind == "if":
                words = ["if", *["elif"] * self.pick(0, 0, 1), *["else"] * self.pick(0, 1)]
                for word in words:
                    test = "" if word == "else" else f" {self.condition(inner)}"
                    lines += [f"{word}{test}:", *_indented(self.block(inner, depth - 1, may_leave))]
            else:
                lines.append(self.statement(inner))
        if self.chance(0.15):
            lines += [f"if {self.condition(inner)}:", "    " + ("break" if may_leave else "continue")]
        return lines

    def table(self):
        """Each cell from some of its neighbours."""
        steps = [(-1, 0), (0, -1), (-1, -1), (1, 0), (0, 1), (0, 0), (-1, 1), (1, -1)][: self.pick(3, 6, 6, 8)]
        p, q, r = (f"table[i + {di}, j + {dj}]" for di, dj in (self.pick(*steps) for _ in range(3)))
        cell = f"math.sin({p} + x[i]) * math.exp(-{q} ** 2) + np.tanh({r} * u[i, j] - x[j])"
        body = self.pick([f"table[i, j] = {cell}"], [f"if u[i, j] > {p}:", f"    table[i, j] += {cell}"])
        return ["for i in range(1, N):", "    for j in range(1, M):", *_indented(_indented(body))]

    def nest(self):
        if self.chance(0.12):
            return self.table()
        bounds = self.pick("1, N", "1, N", "2, N + 1", "N, 0, -1", "1, N, 2")
        lines = [f"for i in range({bounds}):", "    y = x[i]", *_indented(self.block(False, 3, self.chance(0.1)))]
        lines += ["    kept.append(y)"] * self.chance(0.15)
        return ["for _ in range(9):", *_indented(lines), "    x = x + 0.01 * np.sin(a)"] if self.chance(0.15) else lines


def _indented(lines):
    return [f"    {line}" for line in lines]


def program(seed, n=None):
    """The source of ``f``, and its arguments."""
    writer = _Writer(seed)
    own, m = writer.pick(20, 70, 70, 135), writer.pick(5, 18)
    n = n or own
    header = HEADER.format(n=n, m=m, stride=writer.pick(1, 3, 4), bins=writer.pick(5, 40))
    source = header + "\n".join(_indented(writer.nest())) + "\n" + FOOTER
    return source, (writer.rng.uniform(-1, 1, n + 4), writer.rng.uniform(-1, 1, (n + 4, m + 4)))
