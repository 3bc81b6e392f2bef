"""Each call draws Python's own numbers from NumPy's and Python's generators, and leaves them where Python would."""

import random

import numpy as np
import pytest
from as_written import loaded
from oracles import assert_same

import flatgrad as fg
from flatgrad import ode
from flatgrad.ad.compiler.cpu.runtime import toolchain

pytestmark = pytest.mark.filterwarnings("ignore:flatgrad found no C compiler")

# Each row is a call on the generator. SIZE is left out for a single draw.
SHARED = """
random(SIZE); uniform(-1.0, x, SIZE); standard_normal(SIZE); normal(x, 2.0, SIZE); lognormal(0.1, x, SIZE)
standard_exponential(SIZE); exponential(x, SIZE); standard_gamma(x, SIZE); gamma(2.5, x, SIZE); beta(x, 3.0, SIZE)
poisson(x, SIZE); poisson(40 * x, SIZE); binomial(9, 0.3 * x, SIZE); binomial(400, 0.3 * x, SIZE); geometric(0.3, SIZE)
chisquare(3.0, SIZE); standard_t(4.0, SIZE); standard_cauchy(SIZE); laplace(x, 2.0, SIZE); logistic(x, 2.0, SIZE)
gumbel(x, 2.0, SIZE); weibull(x, SIZE); rayleigh(x, SIZE); triangular(0.0, 0.2, x, SIZE); vonmises(0.0, x, SIZE)
negative_binomial(3, 0.4, SIZE); choice(7, SIZE); choice([0.5, 1.5, 4.0], p=[0.2, 0.3, 0.5], SIZE)
choice(7, replace=False, SIZE); dirichlet([1.0, 2.0, x], SIZE); multinomial(9, [0.2, 0.3, 0.5], SIZE)
multivariate_normal([0.0, x], [[2.0, 0.5], [0.5, 1.0]], SIZE); permutation(5); permutation(x * np.arange(4))
"""
MODERN = """
integers(10, SIZE); integers(-5, 2**40, SIZE); integers(1, 6, endpoint=True, SIZE); integers(9, dtype=np.int32, SIZE)
random(dtype=np.float32, SIZE); standard_normal(dtype=np.float32, SIZE)
"""
LEGACY = "randint(10, SIZE); randint(-5, 2**40, SIZE); random_sample(SIZE); rand(); rand(2, 3); randn(); randn(3)"
PYTHONS = """
random(); uniform(-1.0, x); gauss(x, 2.0); normalvariate(x, 2.0); lognormvariate(0.1, x); expovariate(x); randint(1, 6)
randrange(10); randrange(3, 30, 4); getrandbits(20); triangular(0.0, x); betavariate(x, 3.0); gammavariate(2.5, x)
weibullvariate(x, 2.0); paretovariate(3.0); vonmisesvariate(0.0, x); choice([0.5, x, 4.0]); sample(range(9), 3)
choices([0.5, x, 4.0], k=3); choices([0.5, 1.5, 4.0], [1, 2, x], k=2)
"""
GENERATORS = {
    "PCG64": (lambda: np.random.default_rng(3), SHARED + MODERN),
    "MT19937": (lambda: np.random.Generator(np.random.MT19937(3)), SHARED + MODERN),
    "Philox": (lambda: np.random.Generator(np.random.Philox(3)), SHARED + MODERN),
    "RandomState": (lambda: np.random.RandomState(3), SHARED + LEGACY),
    "np.random": (lambda: np.random.seed(3) or np.random, SHARED + LEGACY),
    "Random": (lambda: random.Random(3), PYTHONS),
}
PLACES = {
    "top": "def f(x, g):\n    return DRAWS",
    "while": """def f(x, g):
    totals, t = np.zeros(COUNT), 0.0
    while t < x:
        totals, t = 0.5 * totals + np.array([np.sum(draw) for draw in DRAWS]), t + 0.3
    return totals""",
}


def rows(table, size):
    found = [row for line in table.splitlines() for row in line.split("; ") if row]
    if size:
        return [row.replace("SIZE", f"size={size}") for row in found if "SIZE" in row]
    return [row.replace(", SIZE", "").replace("SIZE", "") for row in found]


def next_draws(g):
    """These show the position, and any half of a word or of a pair that has been kept."""
    if isinstance(g, random.Random):
        return [g.gauss(0, 1), g.random()]
    return [g.integers(2**30, dtype=np.int32) if hasattr(g, "integers") else g.randint(9), g.normal(), g.random()]


def draws_as_python(f, *xs, make=GENERATORS["PCG64"][0], python=None):
    """``f(x, g)`` over several calls. The oracle is ``python``, or ``f``."""
    jitted, g = fg.jit(f, strict=True), make()
    found = [jitted(x, g) for x in xs], next_draws(g)
    g = make()
    expected = [(python or f)(x, g) for x in xs], next_draws(g)
    assert_same(found[0], expected[0], rtol=1e-11, atol=1e-12)
    assert_same(found[1], expected[1])
    assert list(map(type, fg.tree.leaves(found[0]))) == list(map(type, fg.tree.leaves(expected[0])))
    return jitted


@pytest.mark.sampled
@pytest.mark.parametrize("in_c", [True, False], ids=["c", "numpy"])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("kind", "size"), [(kind, size) for kind in GENERATORS for size in (None, 3) if rows(GENERATORS[kind][1], size)]
)
def test_every_method(kind, size, place, in_c, tmp_path, monkeypatch):
    make, table = GENERATORS[kind]
    calls = [f"{kind if kind == 'np.random' else 'g'}.{row}" for row in rows(table, size)]
    source = PLACES[place].replace("DRAWS", f"[{', '.join(calls)}]").replace("COUNT", str(len(calls)))
    if not in_c:
        monkeypatch.setattr(toolchain, "find_compiler", lambda: None)
    f = loaded(f"import numpy as np\n{source}\n", tmp_path / "methods.py").f
    draws_as_python(f, 0.7, 1.4, 0.7, make=make)


@pytest.mark.parametrize("kind", GENERATORS)
def test_shuffle(kind):
    def f(x, g):
        order, t = [0.0, x, 2.0, 3.0] if kind == "Random" else x * np.arange(4), 0.0
        g.shuffle(order)
        while t < x:
            g.shuffle(order)
            t += 0.3
        return order

    draws_as_python(f, 0.7, 1.4, make=GENERATORS[kind][0])


def test_one_trace_serves_every_call():
    assert draws_as_python(lambda x, g: x + g.normal() + g.permutation(50)[0], *[1.0] * 4).compilations == 1


def test_the_number_of_draws_depends_on_the_draws():
    def extinction(rate, g):
        n, t = 50, 0.0
        while n > 0:
            t += g.exponential(1 / (rate * n))
            if g.random() < 0.7:
                n -= 1
        return t

    draws_as_python(extinction, 2.0, 2.0, 3.0)


def test_gillespie():
    def epidemic(contact, g):
        susceptible, infected, times = 95, 5, [0.0]
        while infected > 0 and times[-1] < 20:
            infection, recovery = contact * susceptible * infected / 100, 0.5 * infected
            times.append(times[-1] + g.exponential(1 / (infection + recovery)))
            if g.random() * (infection + recovery) < infection:
                susceptible, infected = susceptible - 1, infected + 1
            else:
                infected -= 1
        return np.array(times)

    assert draws_as_python(epidemic, 1.5, 1.5, 0.4, 2.0).compilations == 1


@pytest.mark.parametrize("kind", ["PCG64", "np.random"])
def test_metropolis(kind):
    def chain(width, g):
        here, accepted, samples = np.zeros(2), 0, np.empty((500, 2))
        for i in range(500):
            there = here + width * g.normal(size=2)
            gain = 0.5 * (here @ here - there @ there)
            if gain > 0 or g.random() < np.exp(gain):
                here, accepted = there, accepted + 1
            samples[i] = here
        return samples, accepted

    assert draws_as_python(chain, 0.5, 2.0, 0.5, make=GENERATORS[kind][0]).compilations == 1


def stepped(x, g, count):
    for _ in range(count):
        x = 0.5 * x + g.normal()
    return x


def climbed(x, g):
    while x < 3:
        x = x + g.random()
    return x


FUNCTIONS = {
    "vmap": (
        lambda x, g: fg.vmap(lambda a: a * g.normal() + g.random())(x * np.ones(3)),
        lambda x, g: np.array([x * g.normal() + g.random() for _ in range(3)]),
    ),
    "vmap of a while": (
        lambda x, g: fg.vmap(lambda a: climbed(a, g))(x * np.arange(3)),
        lambda x, g: np.array([climbed(a, g) for a in x * np.arange(3)]),
    ),
    "scan": (
        lambda x, g: fg.scan(lambda c, a: (c, c * a + g.normal()), x, np.arange(3.0))[1],
        lambda x, g: np.array([x * a + g.normal() for a in range(3)]),
    ),
    "fori_loop": (
        lambda x, g: fg.fori_loop(0, 200, lambda _, c: 0.5 * c + g.normal(), x),
        lambda x, g: stepped(x, g, 200),
    ),
    "while_loop": (lambda x, g: fg.while_loop(lambda c: c < 3, lambda c: c + g.random(), x), climbed),
    "cond": (
        lambda x, g: fg.cond(x > 1, lambda a: a + g.normal(), lambda a: a * g.random() * g.random(), x),
        lambda x, g: x + g.normal() if x > 1 else x * g.random() * g.random(),
    ),
}
XS = np.array([0.7, 1.4, 0.7])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_draws_in_a_function_under_jit(name):
    f, python = FUNCTIONS[name]
    draws_as_python(f, *XS, python=python)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_draws_in_a_function_without_jit(name):
    ours, reference, (f, python) = np.random.default_rng(0), np.random.default_rng(0), FUNCTIONS[name]
    assert_same([f(x, ours) for x in XS], [python(x, reference) for x in XS])
    assert next_draws(ours) == next_draws(reference)


def test_a_checkpoint_sees_the_same_draws_again():
    def noisy(rate, g, wrap):
        def block(u):
            for _ in range(300):
                u = u + 0.01 * rate * np.sin(u) * g.normal()
            return u

        return wrap(block)(wrap(block)(rate))

    draws_as_python(
        lambda rate, g: fg.grad(lambda r: noisy(r, g, fg.checkpoint))(rate),
        *XS,
        python=lambda rate, g: fg.grad(noisy)(rate, g, lambda f: f),
    )


def test_a_constant_draws_once():
    ours, reference = np.random.default_rng(0), np.random.default_rng(0)
    offset, first = fg.constant(lambda: ours.normal(size=2)), reference.normal(size=2)
    f = fg.jit(lambda x: x + offset())
    assert_same([f(1.0), f(2.0)], [1 + first, 2 + first])
    assert f.compilations == 1
    assert next_draws(ours) == next_draws(reference)


def test_a_generator_that_is_seeded_inside_repeats_its_draws():
    draws_as_python(lambda x, g: climbed(x, np.random.default_rng(5)), 0.7, 0.7, 1.4)


def test_the_field_of_an_ode_may_not_draw():
    def end(rate):
        return ode.solve(lambda t, u, p: -p * u + g.normal(), np.ones(2), (0.0, 1.0), rate).u

    g = np.random.default_rng(0)
    with pytest.raises(fg.TraceError, match=r"test_draws.py:\d+ draws from a generator.*deterministic"):
        fg.jit(end, strict=True)(0.5)
    assert next_draws(g) == next_draws(np.random.default_rng(0))


@pytest.mark.parametrize("jit", [True, False])
def test_the_loss_of_minimize_may_not_draw(jit):
    g = np.random.default_rng(0)
    with pytest.raises(fg.TraceError, match="deterministic"):
        fg.minimize(lambda p: (p - g.normal()) ** 2, 0.0, jit=jit)


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda x, outer: x + outer["g"].normal(), "draws from a generator"),
        (lambda x, outer: x + np.random.rand(), "draws from a generator"),
        (lambda x, outer: x + random.random(), "draws from a generator"),
        (lambda x, outer: outer["log"].append(x) or x, "writes to something"),
        (lambda x, outer: outer["buffer"].fill(x) or x, "writes to something"),
        (lambda x, outer: outer.update(last=x) or x, "writes to something"),
    ],
)
def test_export_refuses_draws_and_writes(f, match, tmp_path):
    outer = {"g": np.random.default_rng(0), "log": [], "buffer": np.zeros(2), "last": None}
    with pytest.raises(fg.TraceError, match=f"exports a function that {match} outside it"):
        fg.jit(lambda x: f(x, outer)).export(tmp_path, 1.0)
    assert not list(tmp_path.iterdir())
    assert (outer["log"], outer["buffer"].tolist(), outer["last"]) == ([], [0, 0], None)
    assert next_draws(outer["g"]) == next_draws(np.random.default_rng(0))


@pytest.mark.parametrize("seeded", [np.random.default_rng, lambda n: np.random.default_rng(seed=[3, n]), random.Random])
def test_a_traced_seed_falls_back_with_a_remedy(seeded):
    def noisy(x, seed):
        return x * seeded(seed).random()

    with pytest.warns(fg.FallbackWarning, match="traced.*Seed the generator outside and pass it in"):
        assert fg.jit(noisy)(2.0, 5) == noisy(2.0, 5)
    assert fg.jit(noisy, static_argnames="seed", strict=True)(2.0, 5) == noisy(2.0, 5)


def test_generators_of_any_seed_share_a_compilation():
    noisy = fg.jit(lambda x, g: x * g.random(), strict=True)
    for seed in range(4):
        assert noisy(2.0, np.random.default_rng(seed)) == 2 * np.random.default_rng(seed).random()
    assert noisy.compilations == 1
