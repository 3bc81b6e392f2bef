"""Random Python programs over library calls, objects, containers, iterators, handlers, identity and types.

Each is the source of a module with a function ``f(x, n)``, of four floats in [0.05, 0.95] and a small integer, that
gives a float. It nests the statements of one to three features of ``wide_features`` in branches and loops.
"""

import collections
import re

import python_programs
from python_programs import indented
from wide_features import LANGUAGE, LIBRARIES

MODULES = [
    *"bisect collections contextlib copy dataclasses functools heapq itertools math operator random statistics".split(),  # noqa: SIM905
    *[f"scipy.{name}" for name in ("integrate", "interpolate", "linalg", "ndimage", "sparse", "special", "stats")],
]
HELPERS = {
    "weigh": "def weigh(items):\n    return sum(item / (1 + place) for place, item in enumerate(items))",
    "filled": "def filled(values):\n    array = np.zeros(4)\n    array[:] = values\n    return array",
}
MARGIN = 7


def parse(table):
    """For each feature, its rows by their kind."""
    features = {}
    for section in table.strip().split("\n\n"):
        name, *lines = section.splitlines()
        rows = features[name.strip("[]")] = collections.defaultdict(list)
        for line in lines:
            if word := line[:MARGIN].strip():
                last = rows[word]
                last.append(line[MARGIN:])
            else:
                last[-1] += "\n" + line[MARGIN:]
    return features


FEATURES = parse(LIBRARIES) | parse(LANGUAGE)


class Writer(python_programs.Writer):
    """The sum ``s`` takes all that the features compute. Only outside loops does it feed back, so there is no chaos."""

    def __init__(self, seed):
        super().__init__(seed)
        self.features = self.rng.sample(list(FEATURES), self.pick(1, 1, 1, 2, 2, 3))
        self.uses, self.busy = collections.Counter(), []
        self.repeats = 1  # how often the statement that is being written may run

    def number(self):
        return f"{self.rng.uniform(0.1, 0.9):.3f}"

    def threshold(self):
        """It has more digits than any number, so nothing hits it."""
        return f"{self.rng.uniform(0.3, 0.7):.4f}137"

    def argument(self):
        return f"x[{self.rng.randrange(4)}]"

    def integer(self):
        name = self.pick("k", "n", "1", "2", *self.counters * 4)
        return self.pick(name, name, f"({name} + 1)")

    def known(self):
        """Between 0 and 1, and independent of the arguments."""
        if not self.counters:
            return self.number()
        return self.pick(self.number, f"(0.1 + 0.13 * ({self.pick(*self.counters)} % 7))")

    def varying(self):
        """Between 0 and 1, and most often a function of x."""
        waves = [f"(0.5 + 0.4 * {self.pick('math', 'np')}.sin({self.argument()} + {i}))" for i in self.counters]
        return self.pick("a", "b", self.argument, self.argument, lambda: f"x[{self.index()}]", *waves * 2)

    def scalar(self):
        return self.pick(*[self.varying] * 4, self.known, lambda: f"({self.varying()} * {self.known()})")

    def array(self):
        """A new array of four numbers between 0 and 1."""
        return self.fill("<<(x * $k) | (x[::-1] * $s) | filled(x) | np.array([$s, 0.2, $s, 0.7]) | np.full(4, $k)>>")

    def comparison(self):
        return f"{self.varying()} {self.pick('<', '>')} {self.threshold()}"

    def condition(self):
        tests = [(name, test) for name in self.features for test in FEATURES[name]["test"]]
        if tests and self.rng.random() < 0.35:
            name, test = self.pick(*tests)
            self.uses.setdefault(name, 0)  # the feature now needs its start
            return self.fill(test)
        return self.pick(
            *[self.comparison] * 6,
            lambda: f"{self.integer()} % 3 == 0",
            lambda: f"({self.comparison()} {self.pick('and', 'or')} {self.comparison()})",
        )

    def iterations(self):
        """Enough to be compiled, unless other loops multiply them."""
        return self.rng.randint(40, 100 // self.repeats) if self.repeats <= 2 else self.rng.randint(2, 3)

    def fill(self, template):
        holes = {
            "s": self.scalar,
            "x": self.varying,
            "k": self.known,
            "t": self.threshold,
            "c": self.condition,
            "i": self.integer,
            "j": self.index,
            "v": self.array,
            "N": lambda: str(self.iterations()),
            "key": lambda: self.pick('"p"', '"q"', '"r"', '"p"', '"q"', lambda: f'"pqr"[{self.integer()} % 3]'),
        }
        template = re.sub("<<(.*?)>>", lambda match: self.pick(*match[1].split(" | ")), template)
        return re.sub(r"\$(\w+)", lambda match: holes[match[1]](), template)

    def step(self):
        """A statement of the feature that has had the fewest. A feature is never nested in itself."""
        free = [name for name in self.features if name not in self.busy]
        if not free or (self.uses and self.rng.random() < 0.15):
            plain = ["a = 0.1 + 0.4 * (a + $s)", "b = 0.9 - 0.5 * $s", "k = (k + 1) % 5", "s += $s * $s"]
            if self.repeats == 1:
                plain.append("b = 0.5 + 0.4 * np.sin(0.05 * s)")
            return [self.fill(self.pick(*plain))]
        name = min(free, key=lambda name: self.uses[name])
        self.uses[name] += 1
        self.busy.append(name)
        lines, template, repeats = [], self.pick(*FEATURES[name]["do"]), self.repeats
        for line in template.splitlines():
            if line.strip() == "$body":
                self.repeats *= 4 if re.search(r"^(for|while) ", template, re.MULTILINE) else 1
                lines += [line.removesuffix("$body") + inner for inner in self.statement(1, False)]
                self.repeats = repeats
            else:
                lines.append(self.fill(line))
        self.busy.pop()
        return lines

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.pick(1, 1, 2)) for line in self.statement(depth, in_loop)]
        if self.rng.random() < 0.08:
            lines += [f"if {self.condition()}:", f"    {self.pick(*['break', 'continue'] * in_loop, 'return -TOTAL')}"]
        return lines

    def statement(self, depth, in_loop):
        roll = self.rng.random()
        if roll < 0.55 or not depth:
            return self.step()
        return self.branch(self.condition(), depth, in_loop) if roll < 0.85 else self.loop(depth)

    def branch(self, condition, depth, in_loop):
        lines = [f"if {condition}:", *indented(self.block(depth - 1, in_loop))]
        return lines + (["else:", *indented(self.block(depth - 1, in_loop))] if self.rng.random() < 0.4 else [])

    def loop(self, depth):
        self.made += 1
        i, many, repeats = f"i{self.made}", self.iterations(), self.repeats
        iterations, head = self.pick(
            *[(many, [f"for {i} in range({many}):"])] * 4,
            (many, [f"{i} = 0", f"while {i} < {many}:", f"    {i} += 1"]),
            (2, [f"for {i} in range(2):"]),
            (3, [f"for {i} in range(3):"]),
            (3, [f"for {i} in range(n % 4):"]),
            (3, [f"{i} = 0", f"while {i} < 3.137 * {self.argument()}:", f"    {i} += 1"]),
        )
        self.counters.append(i)
        self.repeats *= iterations
        lines = head + indented(self.block(depth - 1, True))
        self.repeats = repeats
        self.counters.pop()
        return lines


def program(seed):
    writer = Writer(seed)
    parts = [
        writer.branch(f"{writer.argument()} {writer.pick('<', '>')} {writer.threshold()}", 2, False),
        writer.loop(2) if writer.rng.random() < 0.6 else writer.step(),
        writer.step(),
    ]
    writer.rng.shuffle(parts)

    def rows(kind):
        return [writer.fill(row) for name in writer.uses for row in FEATURES[name][kind]]

    start = "\n".join(["s, a, b, k = 0.0, x[0], 0.25, 1", *rows("start")]).splitlines()
    body = "\n".join(indented([*start, *(line for part in parts for line in part), "return TOTAL"]))
    body = body.replace("TOTAL", f"({' + '.join(['s + a * b + 0.1 * k', *rows('total')])})")
    code = "\n\n".join([*rows("define"), f"def f(x, n):\n{body}\n"])
    code = "\n\n".join([*(helper for name, helper in HELPERS.items() if f"{name}(" in code), code])
    imports = [f"import {name}\n" for name in MODULES if f"{name}." in code]
    return f"# {', '.join(writer.uses)}\n{''.join(imports)}import numpy as np\n\n{code}"
