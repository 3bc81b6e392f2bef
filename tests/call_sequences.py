"""Random sequences of calls to a function that reads, writes, prints and draws, with edits to its surroundings.

Each is the source of a module. ``f(x, u, tree)`` takes four floats in [0.05, 0.95] and the module's ``U`` and ``TREE``,
and gives a float. ``EDITS`` has a function for each call, to be run before it.

The table has the layout and the holes of ``wide_features``, with these rows:

define  Outer state, and the code that goes with it      do    A statement of f       test  A condition
edit    What the caller may do between two calls         $g    A generator of NumPy's, of any kind
"""

import re

import wide_programs
from python_programs import indented

TABLE = """
[globals]
define RATE, COUNT, FLAG, MODE, BEST = $k, 0, True, "low", None
do     s += RATE * $x
do     RATE = 0.5 * RATE + 0.4 * $s
do     COUNT += 1; s += $x * (COUNT % 3)
do     FLAG = <<not FLAG | bool($c)>>
do     MODE = "<<low | high>>"
do     s += $x if MODE == "low" else 0.5
do     if BEST is None or x[0] < BEST:
           BEST = x[0]
test   <<FLAG | RATE < $t | COUNT % 2 == 0 | BEST is None>>
edit   RATE = <<$k | $k | $k | 1 | np.float64($k)>>
edit   <<COUNT = 0 | COUNT += 5 | FLAG = not FLAG | MODE = "high" | BEST = None>>

[cells]
define def account(balance, gain):
           def deposit(a):
               nonlocal balance
               balance = 0.5 * balance + gain * a
               return balance
           def adjust(new):
               nonlocal gain
               gain = new
           return deposit, adjust, lambda: balance
       deposit, adjust, balance = account($k, $k)
do     s += deposit($s)
do     s += $x * balance()
do     adjust($s)
test   balance() > $t
edit   <<adjust | deposit>>($k)
edit   deposit, adjust, balance = account($k, $k)

[defaults]
define def scaled(a, by=$k, *, shift=$k, table=np.ones(2)):
           return a * by + shift * table[1]
       def noted(a, notes=[]):
           notes.append(a)
           return notes[0]
do     s += scaled($x<< | , 0.5 | , shift=$s>>)
do     s += noted($s)
edit   scaled.__defaults__ = ($k,)
edit   scaled.__kwdefaults__<<["shift"] | ["table"][1]>> = $k
edit   noted.__defaults__[0].<<clear() | insert(0, $k)>>

[helpers]
define def helper(a):
           return a * $k
       def outer(a):
           return helper(a) + 0.1
       RULES = {"p": np.sin, "q": helper, "r": functools.partial(max, 0.4137)}
do     s += <<helper | outer | RULES["p"] | RULES["q"] | RULES["r"]>>($x)
do     s += sum(map(helper, [$x, $s]))
do     for rule in RULES.values():
           s += rule($x)
edit   def helper(a):
           return a * a + $k
edit   helper = <<np.cos | math.tanh | lambda a: a - $k>>
edit   outer.__code__ = (lambda a: helper(a) * $k).__code__
edit   RULES["<<p | q | z>>"] = <<np.tanh | outer | lambda a: $k * a>>

[objects]
define class Body:
           g, made = $k, 0
           def __init__(self, mass):
               self.mass, self.v, self.steps = mass, np.full(4, 0.5), 0
           @property
           def weight(self):
               return self.g * self.mass
           def kick(self, a):
               self.v <<*= | = self.v *>> a
               self.v += 0.1
               self.steps += 1
       class Heavy(Body):
           g = 2.0
       one, two = Body($k), Body($k)
do     s += $x * <<one | two>>.<<weight | mass | g | v[$j] | v.sum()>>
do     <<one | two>>.kick($s); s += <<one | two>>.v[$j]
do     <<one | two>>.<<mass | g | extra>> = $s
do     s += $x * getattr(one, "extra", 0.25)
do     Body.<<made += 1 | g = $s>>
do     <<one, two = two, one | one.v, two.v = two.v, one.v | two = Body($s) | two.v = one.v>>
test   <<one is two | hasattr(two, "extra") | isinstance(one, Heavy) | one.mass > $t>>
edit   <<Body.g | one.g | one.mass | two.mass | one.extra | one.v[1] | two.v[:]>> = $k
edit   <<two = one | two = Body($k) | one = Heavy($k) | two.v = one.v | two.v = two.v.copy() | one.__class__ = Heavy>>
edit   vars(one).pop("<<g | extra>>", None)
edit   Body.weight = property(lambda self: self.mass + $k)

[dataclasses]
define @dataclasses.dataclass<< | (slots=True)>>
       class State:
           time: float
           y: np.ndarray
           log: list
       @dataclasses.dataclass(frozen=True)
       class Config:
           step: float
           order: int
       state, config = State(0.0, np.full(4, $k), []), Config($k, 2)
do     state.time += config.step * $s; s += state.time
do     state.y<< | [:]>> = 0.5 * state.y + config.step * $v
do     s += state.y[$j] * $x**config.order
do     state.log.append(<<state.time | state.y.copy() | state.y | (k, $s)>>)
do     state = dataclasses.replace(state, time=$s)
do     for _ in range(config.order):
           s += $x * config.step
test   state.time > $t
edit   config = Config($k, <<1 | 2 | 3>>)
edit   state<<.time = $k | .y[2] = $k | .y = np.full(4, $k) | .log = [] |  = State($k, state.y, [])>>

[dicts]
define table = <<dict | collections.OrderedDict>>(p=$k, q=$k)
       nested, tally = {"inner": table, "w": np.ones(4)}, <<collections.Counter() | collections.defaultdict(int)>>
do     s += $x * <<table | nested["inner"]>>.get($key, 0.3)
do     <<table | nested["inner"]>>[$key] = $s
do     s += $x * <<sum(table.values()) | len(table) | table.pop("r", 0.2) | table.setdefault("r", $s)>>
do     table.update(<<p | r>>=$s)
do     for place, name in enumerate(table):
           s += place * table[name] * $x
do     nested["w"]<< | [1:]>> *= $s; s += nested["w"][$j]
do     tally[$key] += 1
test   "r" in table
edit   table["<<p | q | r | z>>"] = $k
edit   table<<.pop("r", None) | ["p"] = table.pop("p", 0.5) |  = dict(table)>>
edit   <<nested["inner"] = table | nested["inner"] = {"p": $k} | nested["w"][:] = $k | tally.clear()>>

[lists]
define items, history = [$k, $k, $k], []
       others = <<items | [0.5, 0.6]>>
do     s += $x * <<items[0] | items[-1] | others[1] | sum(items) | len(items) | max(items) | np.mean(items)>>
do     <<items | others>>[<<0 | 1 | -1>>] = $s
do     history.<<append($s) | append($v) | append({"at": $s}) | extend([$s, k])>>
do     <<items | others>>.append($s); s += <<items | others>>.pop(<<0 | -1>>)
do     items.<<reverse | sort>>()
do     for item in others:
           s += item * $x
do     s += $x * len(history)
test   <<history | len(items) > 3 | items is others>>
edit   <<items | others>><<.append($k) | [0] = $k | [-1] = $k | .reverse() | .insert(0, $k)>>
edit   <<others = items | others = list(items) | items = [$k, $k] | history.clear() | history = [] | history += [1.0]>>

[deques, sets and tuples]
define window, seen, pair = collections.deque([$k], maxlen=3), {1}, ($k, np.full(2, $k))
do     window.<<append | append | appendleft>>($s)
do     s += $x * <<window[0] | window[-1] | sum(window) / len(window) | len(seen) | pair[0] | pair[1][1]>>
do     window.rotate(1)
do     seen.<<add | add | discard>>(<<1 | 2 | "p" | k>>)
do     pair = (<<$s | pair[0]>>, <<pair[1] | 0.5 * pair[1] + $s>>)
do     pair[1][<<0 | 1>>] = $s
test   <<1 | 2>> in seen
edit   <<window.append($k) | window = collections.deque([$k], maxlen=2) | seen.add(2) | seen.clear()>>
edit   pair<< = ($k, pair[1]) |  = (pair[0], np.full(2, $k)) | [1][1] = $k>>

[arrays]
define grid, spare, order = np.linspace(0.1, 0.9, 8).reshape(2, 4), np.full(4, $k), np.array([2, 0, 3, 1])
       row = <<grid[0] | grid[1, ::-1] | np.full(4, 0.3)>>
do     s += $x * <<row[$j] | grid[1, $j] | grid.sum() | spare.std() | row @ spare | (grid @ x)[0] | x[order][0]>>
do     <<row | spare | grid[0] | grid[1]>>[$j] = $s
do     <<row | spare | grid | grid[:, 1]>> *= $s; grid += 0.05
do     <<row | spare | grid[1]>>[:] = $v
do     np.<<add | multiply>>($v, 0.5, out=<<row | spare>>)
do     <<spare = $v | spare = spare * $s | row, spare = spare, row | row = grid[1] | spare = row.copy()>>
do     order[:] = <<order[::-1] | np.argsort(x + 0.001 * np.arange(4))>>
do     s += $x * spare[spare > $t].sum()
test   <<row | spare>>[$j] > $t
edit   <<row[1] | grid[0, 2] | grid[:] | spare[:] | spare[3]>> = $k
edit   <<row | spare>> = <<grid[0] | grid[1] | row | spare | spare[::-1] | row.copy() | np.full(4, $k)>>
edit   <<grid = grid.copy() | grid = np.asfortranarray(grid) | grid = np.full((3, 4), $k) | order[:] = order[::-1]>>

[large arrays]
define field = np.linspace(0.1, 0.9, 6000)
       edge, frozen = field[<<:4 | -4: | ::1500>>], np.full(5000, $k)
       frozen.flags.writeable = False
do     s += <<np.sin(field * $x).mean() | $x * field.mean() | $x * field[3000] | field[10:14] @ x | edge @ x>>
do     s += <<field[int(5000 * $x)] | (frozen * $x).mean() | $x * frozen[7] | $x * field[$i] | $x * field.size / 9e3>>
do     <<field[3000] | field[$i] | field[::2] | edge[$j]>> = $s
do     field <<*= | = field *>> 0.9 + 0.1 * $s
test   field[<<0 | 3000>>] > $t
edit   <<field[3000] | field[11] | field[:] | field[-1] | edge[0] | field[1]>> = $k
edit   <<field = field.copy() | field = np.full(7000, $k) | edge = field[:4] | edge = edge.copy()>>
edit   frozen = np.full(5000, $k)

[environment]
define os.environ["SEQUENCE_GAIN"] = "$k"
       os.environ.pop("SEQUENCE_MODE", None)
do     s += $x * float(<<os.environ["SEQUENCE_GAIN"] | os.getenv("SEQUENCE_GAIN") | os.getenv("SEQUENCE_MODE", 1)>>)
test   <<"SEQUENCE_MODE" in os.environ | os.getenv("SEQUENCE_MODE") == "2">>
edit   os.environ<<["SEQUENCE_GAIN"] = "$k" | ["SEQUENCE_MODE"] = "2" | .pop("SEQUENCE_MODE", None)>>

[arguments]
define kept = np.full(4, $k)
do     <<u | tree["w"] | x | kept>>[$j] = $s
do     <<u | tree["w"] | u[1:]>> *= $s; u += 0.1
do     s += $x * <<u[$j] | u.sum() | tree["w"][$j] | tree["b"] | tree["rest"][-1] | kept[$j]>>
do     tree["<<b | new>>"] = $s
do     tree["w"] = <<$v | 0.5 * tree["w"] + $s>>
do     tree["rest"]<<.append($s) | [0] = $s>>
do     kept = <<u | u.copy() | tree["w"] | u[::-1]>>
test   <<u[$j] | tree["b"]>> > $t
edit   <<U[1] | TREE["w"][:] | TREE["b"] | TREE["rest"][0] | kept[2]>> = $k
edit   <<U = U.copy() | U = kept | kept = U | kept = kept.copy() | U = np.full(8, $k)[::2] | TREE["w"] = U>>
edit   TREE = {"w": np.full(4, $k), "b": $k, "rest": [$k]}

[prints]
define LABEL = "step"
do     print(<<"here" | LABEL | LABEL, $s | k, $i | $v | f"{LABEL}: {$s:.4f}" | "%.3f" % $x | $x, end=" ">>)
do     sys.stdout.write(<<LABEL | f"{$i} {$x:.3f};">>)
edit   LABEL = "<<stage | round>>"

[exceptions]
define LIMIT, passed = 0.8137, 0
do     if $x > LIMIT:
           raise <<ValueError("too large") | KeyError(passed) | RuntimeError(f"at {x[0]:.3f}")>>
       passed += 1
do     assert $x < LIMIT, "too large"
do     try:
           $body
           if $c:
               raise ValueError
           passed += 1
       except ValueError:
           s += $x
do     try:
           s += [0.1, 0.2, 0.3][int(3.6 * $x)]
       finally:
           passed += 1
edit   LIMIT = <<0.6137 | 0.9137 | 0.0>>

[NumPy's generators]
define rng = np.random.Generator(np.random.<<PCG64 | PCG64 | MT19937 | Philox | SFC64>>(1))
       legacy, second = np.random.RandomState(2), np.random.default_rng(3)
do     s += $x * $g.<<random() | normal() | uniform(0.2, 0.8) | exponential() | poisson(3.0) | beta(2.0, 3.0)>>
do     s += $g.<<normal($x, 0.1) | normal(0.0, $x) | uniform(0.0, $x) | exponential($x) | gamma(2.0, $x)>>
do     s += x @ $g.<<random(4) | standard_normal(4) | permutation(4) | binomial(5, 0.3, 4) | dirichlet(np.ones(4))>>
do     s += x[<<rng.integers(4) | legacy.randint(4) | $g.choice(4) | $g.choice(4, p=[0.1, 0.2, 0.3, 0.4])>>]
do     t = $v; $g.shuffle(t); s += t[0]
do     while $g.random() > 0.3 + 0.5 * $x:
           s += 0.1
do     s += $x * np.random.default_rng(5).normal()
do     <<legacy | np.random>>.seed(7)
test   $g.random() < $x
edit   <<rng | second>> = <<np.random.default_rng(4) | rng | second | np.random.Generator(np.random.MT19937(1))>>
edit   <<legacy.seed(5) | np.random.seed(6) | $g.normal() | rng.integers(9, dtype=np.int32)>>

[Python's generators]
define dice, deck = random.Random(1), [0.1, 0.2, 0.3, 0.4]
do     s += $x * <<dice | random>>.<<random() | gauss(0.0, 1.0) | randint(1, 6) | choice(deck) | triangular()>>
do     s += <<dice | random>>.<<uniform(0.0, $x) | gauss($x, 0.1) | expovariate(1 + $x) | normalvariate($x, 0.1)>>
do     <<dice | random>>.shuffle(deck); s += $x * deck[0]
do     s += $x * <<dice | random>>.<<sample(deck, 2) | choices(deck, k=2)>>[1]
test   <<dice | random>>.random() < $x
edit   <<dice.seed(2) | random.seed(3) | dice = random.Random(4) | dice.gauss() | random.random() | deck.append($k)>>
"""
FEATURES = wide_programs.parse(TABLE)
PRELUDE = """import collections, dataclasses, functools, math, os, random, sys
import numpy as np

np.random.seed(0)
random.seed(0)
U, TREE = np.full(4, 0.5), {"w": np.linspace(0.2, 0.8, 4), "b": 0.3, "rest": [0.6]}
"""
FORMS = [
    "def f(x, u, tree):\nBODY",
    "def f(x, u, tree):\nBODY",
    "def run(self, x, u, tree):\nBODY\n\nf = type('Model', (), {'run': run})().run",
    "def run(self, x, u, tree):\nBODY\n\nf = type('Model', (), {'__call__': run})()",
]


class Writer(wide_programs.Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.features = self.rng.sample(list(FEATURES), self.pick(1, 2, 2, 3))

    def rows(self, kind):
        return [row for name in self.features for row in FEATURES[name][kind]]

    def fill(self, template):
        return super().fill(
            re.sub(r"\$g\b", lambda _: self.pick("rng", "rng", "second", "legacy", "np.random"), template)
        )

    def array(self):
        return self.fill("<<(x * $k) | (x[::-1] * $s) | np.array([$s, 0.2, $s, 0.7]) | np.full(4, $k)>>")

    def condition(self):
        tests = self.rows("test")
        return self.fill(self.pick(*tests)) if tests and self.rng.random() < 0.3 else self.comparison()

    def step(self):
        lines = []
        for line in self.pick(*FEATURES[self.pick(*self.features)]["do"]).splitlines():
            if line.strip() == "$body":
                lines += indented(self.step())
            else:
                lines.append(self.fill(line))
        return lines

    def edit(self):
        """Some calls follow the one before with nothing in between."""
        rows = [self.fill(self.pick(*self.rows("edit"))) for _ in range(self.pick(0, 0, 1, 1, 1, 2))]
        return "\n".join(rows).splitlines() or ["pass"]


def assigned(code):
    """The names that a module's code binds."""
    names = compile(code, "", "exec").co_names
    heads = " ".join(re.findall(r"^(?:def )?([\w, ]+)(?: =|\()", code, re.MULTILINE))
    return [name for name in names if name in re.findall(r"\w+", heads)]


def sequence(seed):
    writer = Writer(seed)
    parts = [writer.step() for _ in range(writer.pick(2, 3, 4))]
    parts += [writer.branch(writer.condition(), 1, False)] if writer.rng.random() < 0.6 else []
    parts += [writer.loop(writer.pick(1, 1, 2))] if writer.rng.random() < 0.5 else []
    writer.rng.shuffle(parts)
    state = "\n".join(map(writer.fill, writer.rows("define")))
    outer = f"global {', '.join(['U', 'TREE', *assigned(state)])}"
    lines = [
        outer,
        "s, a, b, k, n = 0.0, x[0], 0.25, 1, int(6 * x[3])",
        *(line for part in parts for line in part),
        "return TOTAL",
    ]
    body = "\n".join(indented(lines)).replace("TOTAL", "(s + a * b)")
    edits = [
        "\n".join([f"def edit_{k}():", *indented([outer, *writer.edit()])]) for k in range(writer.rng.randint(5, 10))
    ]
    schedule = f"EDITS = [{', '.join(f'edit_{k}' for k in range(len(edits)))}]\n"
    code = [PRELUDE, state, writer.pick(*FORMS).replace("BODY", body), *edits, schedule]
    return f"# {', '.join(writer.features)}\n" + "\n\n".join(code)
