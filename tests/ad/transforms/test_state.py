"""Programs with state, each run plainly and jitted. A program takes the transform, and returns all that it has seen."""

import contextlib
import datetime
import functools
import io
import threading
import weakref
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.spatial.transform import Rotation

import flatgrad as fg

POINTS = [np.array([0.5, 1.0, -1.5]) + 0.37 * k * (-1) ** k for k in range(5)]
COMPILED, ANY = [], []


class Thing:
    def __init__(self, **fields):
        vars(self).update(fields)


def calls(f, edit=lambda k: None):
    return [(f(x.copy()), edit(k))[0] for k, x in enumerate(POINTS)]


def assert_same(got, want):
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif want is None or isinstance(want, str):
        assert got == want
    else:
        assert isinstance(got, np.ndarray | np.generic | int | float)
        np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-14)


@ANY.append
def an_array_that_a_branch_chose(jit):
    a, b = np.zeros(2), np.zeros(2)

    def f(x):
        chosen = a if x[0] > 0 else b
        chosen[0] += x[1]

    calls(jit(f))
    return a, b


@ANY.append
def an_argument_that_a_branch_chose(jit):
    def f(a, b, x):
        chosen = a if x > 0 else b
        chosen += x

    jit(f)(a := np.zeros(2), b := np.zeros(2), 1.0)
    return a, b


@ANY.append
def a_table_of_rows(jit):
    table, agent = defaultdict(lambda: np.zeros(2)), Thing(place=0)

    def f(x):
        table[agent.place][0] += x[0] + table[agent.place + 1].max()
        agent.place = (agent.place + 1) % 3

    calls(jit(f))
    return dict(table)


@ANY.append
def a_list_that_an_index_chose_under_a_gradient(jit):
    rows = [[0.0, 0.0], [0.0, 0.0]]

    @jit
    def f(x):
        rows[int(x[0] > 0)][0] += x[1]
        return x[0]

    return calls(fg.grad(lambda x: 2 * f(x))), rows


@COMPILED.append
def objects_in_an_array(jit):
    agents = np.array([Thing(k=1.0, total=0.0), Thing(k=2.0)])

    def f(x):
        agents[0].total += agents[1].k * x[0]

    calls(jit(f), lambda k: setattr(agents[1], "k", k + 3.0))
    return agents[0].total


@ANY.append
def a_ragged_array(jit):
    ragged = np.empty(2, object)
    ragged[0], ragged[1] = np.ones(4)[1:], np.ones(2)

    def f(x):
        ragged[0][:] += x
        ragged[np.int64(1)][:] += x[0]

    calls(jit(f))
    return list(ragged)


@ANY.append
def objects_behind_a_view_and_a_weak_set(jit):
    one, other = Thing(k=1.0), Thing(k=2.0)
    groups = {"one": one}.values(), weakref.WeakSet([other])

    def f(x):
        for group in groups:
            for thing in group:
                thing.k += x[0]

    calls(jit(f))
    return one.k, other.k


@ANY.append
def what_a_solver_s_function_stores(jit):
    side, seen = Thing(square=0.0), []

    def storing(t, a):
        side.square = t * t
        return t**3 - a

    def logging(t, a):
        seen.append(t)
        return t**3 - a

    for residual in (storing, logging):
        calls(jit(lambda x, residual=residual: optimize.brentq(residual, -5, 5, args=(x[1],))))
    return side.square, seen


@COMPILED.append
def a_stored_view_at_a_traced_index(jit):
    swarm = Thing(places=np.arange(6.0).reshape(2, 3))

    def f(x):
        swarm.best = swarm.places[np.argmin(x[:2]), ::-1]

    jit(f)(POINTS[0])
    swarm.places *= 2
    return swarm.best


@ANY.append
def a_stored_slice_of_traced_length(jit):
    pool = Thing(all=np.arange(6.0))

    def f(x):
        pool.active = pool.all[: np.sum(x > 0)]

    jit(f)(POINTS[0])
    pool.all *= 2
    return pool.active


@COMPILED.append
def a_deque_of_another_bound(jit):
    window = Thing(items=deque([1.0, 2.0, 3.0], 3))

    def f(x):
        window.items.append(1.0)
        return window.items[0] * x[0]

    return calls(jit(f), lambda k: setattr(window, "items", deque([1.0, 2.0, 3.0], 4)))


@COMPILED.append
def a_property_that_comes_later(jit):
    class Own(Thing):
        pass

    own = Own(k=1.0)
    return calls(jit(lambda x: x[0] * own.k), lambda k: setattr(Own, "k", property(lambda self: 5.0)))


@COMPILED.append
def the_same_moment_in_another_zone(jit):
    clock, zone = Thing(now=datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)), datetime.timedelta(hours=1)
    f = jit(lambda x: x[0] * clock.now.hour)
    return calls(f, lambda k: setattr(clock, "now", clock.now.astimezone(datetime.timezone(zone))))


@COMPILED.append
def the_base_of_a_view(jit):
    part = (whole := np.ones(400))[:3]
    return calls(jit(lambda x: x[0] * part.base[9]), lambda k: whole.put(9, k + 2))


@COMPILED.append
def an_array_in_cython_s_memory(jit):
    rotation = Rotation.from_rotvec([[0, 0, 1.0], [0, 1, 0]])
    return calls(jit(lambda x: rotation.as_matrix()[0] @ x))


@ANY.append
def a_masked_argument(jit):
    return jit(lambda a: a.sum())(np.ma.array(POINTS[0], mask=[0, 1, 0]))


@COMPILED.append
def a_density_after_a_global_draw(jit):
    np.random.seed(0)
    return calls(jit(lambda x: stats.norm.logpdf(x + np.random.randn()))), np.random.randn()


@COMPILED.append
def a_distribution_with_a_traced_scale(jit):
    rng = np.random.default_rng(0)
    return calls(jit(lambda x: stats.gamma.rvs(2.0, scale=x[1] ** 2, size=2, random_state=rng))), rng.random()


@COMPILED.append
def a_double_buffer_under_a_gradient(jit):
    grid = Thing(old=np.ones(3), new=np.zeros(3))

    def f(x):
        grid.new[:] = 0.5 * grid.old + x
        grid.old, grid.new = grid.new, grid.old
        return np.sum(grid.old**2)

    return calls(jit(fg.grad(f))), grid.old, grid.new


@ANY.append
def a_memo(jit):
    misses = []

    @functools.cache
    def weight(k):
        misses.append(k)
        return 0.5**k

    return calls(jit(lambda x: x * weight(2)), lambda k: k == 2 and weight.cache_clear()), misses


@ANY.append
def printing_into_a_buffer(jit):
    f = jit(lambda x: print("%.2f" % x[0]))  # noqa: UP031
    with contextlib.redirect_stdout(io.StringIO()) as text:
        calls(f)
    return text.getvalue()


@COMPILED.append
def an_argument_of_no_dimensions(jit):
    def f(total, x):
        total += x[0]

    calls(functools.partial(jit(f), total := np.zeros(())))
    return total


@COMPILED.append
def a_method_with_state_inside_a_gradient(jit):
    class Noisy:
        rng, count = np.random.default_rng(1), 0

        @jit
        def step(self, x):
            self.count += 1
            return np.sum(x**2 * self.rng.normal(size=3))

    noisy = Noisy()
    return calls(fg.grad(lambda x: 2 * noisy.step(x))), noisy.count


@COMPILED.append
def counts_of_changing_length(jit):
    return calls(jit(lambda x: np.sum(np.bincount(np.abs(3 * x).astype(int), minlength=12) ** 2)))


@COMPILED.append
def the_end_of_a_history(jit):
    history = []

    @jit
    def f(x):
        before = sum(history[-2:])
        history.append(x @ x)
        return before, np.mean(history[-3:])

    return [calls(f) for _ in range(4)], history


@ANY.append
def a_stored_slice_of_a_stored_array(jit):
    pool = Thing()

    def f(x):
        pool.all = 2 * x
        pool.active = pool.all[: np.argmax(x) + 1]

    jit(f)(POINTS[0])
    pool.active += 1
    return pool.all


@COMPILED.append
def a_view_that_is_stored_under_a_gradient(jit):
    best, rows = Thing(), np.eye(3)

    def f(x):
        best.row = rows[np.argmax(x)]
        return x.sum()

    (f if jit(f) is f else jit(fg.grad(f)))(POINTS[0])
    best.row += 1
    return rows


@ANY.append
def a_cache_of_draws_and_objects_by_a_traced_key(jit):
    rng = np.random.default_rng(0)
    noise, site = functools.cache(lambda k: rng.random()), functools.cache(lambda k: Thing(visits=0))

    @jit
    def f(k):
        site(k).visits += 1
        return noise(k), site(k).visits

    return [f(k) for k in (1, 1, 2, 1)]


@COMPILED.append
def a_cached_recursion_on_a_traced_value(jit):
    @functools.cache
    def walk(n, k, p):
        return p if k in (0, n) else p * walk(n - 1, k, p) + (1 - p) * walk(n - 1, k - 1, p) ** 2

    return jit(lambda p: walk(26, 13, p))(0.3)


@COMPILED.append
def a_cached_array_that_is_edited(jit):
    table = functools.cache(np.ones)
    return calls(jit(lambda x: x * table(3)), lambda k: table(3).put(0, k + 2))


@ANY.append
def global_draws_in_a_library_s_callback(jit):
    np.random.seed(0)
    means = pd.Series([1.0, 2.0])
    callbacks = stats.norm.rvs, lambda mean: stats.norm(mean).rvs()
    return [calls(jit(lambda x, draw=draw: x * means.map(draw).sum())) for draw in callbacks]


@COMPILED.append
def the_labels_of_a_traced_series(jit):
    weights = pd.Series([1.0, 2.0, 3.0], index=[2, 0, 1])
    return calls(jit(lambda x: pd.DataFrame({"u": weights * x})["u"][0]))


@ANY.append
def a_row_that_a_loop_has_chosen(jit):
    search, points = Thing(), np.arange(600.0).reshape(200, 3) / 100

    def f(x):
        best = points[0]
        for k in range(200):
            best = points[k] if np.sum((points[k] - x) ** 2) < np.sum((best - x) ** 2) else best
        search.best = best

    jit(f)(POINTS[0])
    points += 1
    return search.best


def stepped(jit, end):
    model = Thing(start=np.ones(3))

    def f(end):
        u, t = model.start, 0.0
        while t < end:
            u, t = 0.9 * u, t + 0.1
        model.u = u

    jit(f)(end)
    return model.u, model.u is model.start


COMPILED.append(functools.partial(stepped, end=1.0))
ANY.append(functools.partial(stepped, end=0.0))


@ANY.append
def a_new_object_that_may_override_its_class(jit):
    class Own:
        level = 1.0

    kept = Thing()

    def f(x):
        kept.own = own = Own()
        if x[0] < 0:
            own.level = x[1]

    jit(f)(POINTS[0])
    Own.level = 2.0
    return kept.own.level


MOVES = {
    "merged": lambda d, items: (d | {"c": 1.0}).values(),
    "items": lambda d, items: [x for _, x in d.items()],
    "copied": lambda d, items: dict(d.copy(), c=1.0).values(),
    "joined": lambda d, items: list(items) + items,
    "zipped": lambda d, items: [a * b for a, b in zip(items, tuple(items), strict=True)],
}


@pytest.mark.sampled
@pytest.mark.parametrize("count", [2, 100])
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_an_edit_shows_in_an_array_that_has_changed_containers(move, count):
    def program(jit):
        items = [np.full(3, 1.0 + k) for k in range(count)]
        d = dict(zip("ab", items, strict=False))

        def f(x):
            total = sum(np.sum(own) for own in move(d, items)) * x
            for k, (own, other) in enumerate(zip(items, items, strict=True)):
                total = total + k * own * other * x
            return total

        return calls(jit(f), lambda k: items[1].fill(k))

    assert_same(program(fg.jit), program(lambda f: f))


def test_arrays_that_only_change_containers_are_not_compared():
    tables = {"a": np.ones(50_000), "b": np.ones(50_000)}
    f = fg.jit(lambda x: sum(np.sum(x * own) for own in (tables | {"a": x}).values()))
    assert f(2.0) == 100_004 and "compare" not in str(f.explain(2.0))
    assert "compare" in str(fg.jit(lambda x: x * tables["a"].sum()).explain(2.0))


@pytest.mark.sampled
@pytest.mark.parametrize("program", COMPILED)
def test_it_compiles_and_does_what_python_does(program):
    assert_same(program(functools.partial(fg.jit, strict=True)), program(lambda f: f))


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")
@pytest.mark.parametrize("program", ANY)
def test_it_does_what_python_does(program):
    assert_same(program(fg.jit), program(lambda f: f))


@pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")
def test_vmap_writes_to_an_array_that_a_batch_element_chose():
    rows = [np.zeros(1), np.zeros(1)]

    def f(x):
        rows[int(x > 0)][0] += x
        return x

    fg.vmap(f)(np.array([1.0, -2.0, 3.0]))
    assert np.array(rows).tolist() == [[-2], [4]]


def test_what_a_solver_s_function_stores_has_no_derivative():
    side = SimpleNamespace(square=0.0)

    def residual(t, a):
        side.square = t * t
        return t**3 - a

    def f(a):
        optimize.brentq(residual, -5, 5, args=(a,))
        return side.square

    with pytest.raises(fg.TraceError, match="what a solver's function has stored"):
        fg.grad(f)(0.5)
    assert side.square == 0


def test_threads_lose_no_update():
    counter = Thing(total=np.zeros(50_000), calls=0)

    @fg.jit
    def step(x):
        counter.total += x
        counter.calls += 1

    threads = [threading.Thread(target=lambda: [step(1.0) for _ in range(100)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counter.calls == 300 and np.all(counter.total == 300)


def test_a_checkpoint_leaves_a_plain_array_of_a_traced_length():
    kept = Thing()

    def f(x):
        kept.large = 2 * x[x > 0.4]
        return x.sum()

    with pytest.warns(fg.FallbackWarning, match="whose length is traced"):
        fg.grad(fg.checkpoint(f))(POINTS[0])
    assert type(kept.large) is np.ndarray and kept.large.tolist() == [1, 2]
