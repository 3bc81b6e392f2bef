"""A jitted function sees, on every call, the present state of all that it reads outside itself."""

import decimal
import gc
import warnings
from pathlib import Path

import numpy as np
import pytest
from as_written import loaded
from oracles import assert_same
from ways import LOW

import flatgrad as fg
from flatgrad import optim

MAPS = Path("/proc/self/maps")


def test_an_attribute_under_a_gradient():
    class Spring:
        stiffness = 1.0

        def energy(self, x):
            return self.stiffness * x * x

    spring = Spring()
    force = fg.jit(fg.grad(spring.energy))
    assert force(1.0) == 2
    spring.stiffness = 4.0
    assert force(1.0) == 8


def test_a_class_attribute_in_a_jitted_method():
    class Planet:
        gravity = 9.81

        @fg.jit
        def weight(self, masses):
            return self.gravity * masses.sum()

    planet = Planet()
    assert planet.weight(LOW) == pytest.approx(9.81)
    Planet.gravity = 1.62
    assert planet.weight(LOW) == pytest.approx(1.62)


def test_an_array_that_is_edited_in_place():
    data = np.ones(3)
    total = fg.jit(lambda x: (data * x).sum())
    assert total(1.0) == 3
    data[:] = 7
    assert total(1.0) == 21


def test_what_numpy_has_computed_from_an_array():
    def f(x):
        return x * data.std() + data[data > 990].sum()

    data, jitted = np.arange(1000.0), fg.jit(f)
    assert_same(jitted(1.0), f(1.0))
    data[500] = 5000
    assert_same(jitted(1.0), f(1.0))


def test_a_global_and_a_helper(tmp_path):
    source = "GAIN = 10.0\ndef helper(x): return x * x\ndef f(x): return GAIN * helper(x)\n"
    module = loaded(source, tmp_path / "redefined.py")
    f = fg.jit(module.f)
    assert f(3.0) == 90
    module.GAIN = 1.0
    assert f(3.0) == 9
    assert fg.value_and_grad(f)(3.0) == (9, 6)
    module.helper = np.negative
    assert f(3.0) == -3


def test_a_number_that_keeps_changing_becomes_an_input():
    settings = {}
    f = fg.jit(lambda x: settings["rate"] * x)
    for rate in np.linspace(0.1, 5, 50).tolist():
        settings["rate"] = rate
        assert f(2.0) == 2 * rate
    assert f.compilations <= 3


def test_fit_sees_what_its_callback_has_changed():
    def loss(p, state, batch):
        return (p - goal["at"]) ** 2

    goal = {"at": 0.0}
    run = fg.fit(loss, 0.0, optim.sgd(0.25), 0.0, epochs=60, callback=lambda _: goal.update(at=10.0), progress=False)
    assert run.params == pytest.approx(10)


def test_an_integer_argument_whose_power_passes_64_bits():
    with warnings.catch_warnings(action="ignore", category=fg.FallbackWarning):
        assert_same(fg.jit(lambda n: 1 / n**3)(3_000_000), 1 / 3_000_000**3)


@pytest.mark.skipif(not MAPS.exists(), reason="needs the list of the process's mappings")
def test_a_new_lambda_on_each_call_leaks_no_libraries():
    apply, before = fg.jit(lambda x, g: g(x)), MAPS.read_text().count("\n")
    with warnings.catch_warnings(action="ignore", category=fg.FallbackWarning):
        for _ in range(500):
            assert apply(1.0, lambda v: v * 2) == 2
    gc.collect()
    assert MAPS.read_text().count("\n") - before < 1000


TWO, THREE = decimal.Decimal(2), decimal.Decimal(3)


def with_more_digits():
    with decimal.localcontext() as context:
        context.prec += 1
        return TWO / THREE


@pytest.mark.parametrize(
    "number",
    [
        lambda: decimal.Decimal(1) / 3,
        lambda: TWO / THREE,
        lambda: -(1 / THREE),
        lambda: TWO.sqrt(),
        lambda: sum([TWO**9, THREE]),
        lambda: decimal.getcontext().prec,
        with_more_digits,
        lambda: len(str(np.ones(1) / 3)),
        lambda: len(f"{[np.ones(1) / 3]}"),
        lambda: len(np.array2string(np.ones(1) / 3)),
        lambda: np.get_printoptions()["precision"],
    ],
)
def test_a_setting_that_a_library_reads_by_itself(number):
    jitted = fg.jit(lambda x: x * float(number()), strict=True)
    first = jitted(1.0)
    with decimal.localcontext(prec=2), np.printoptions(precision=2):
        assert jitted(1.0) == float(number()) != first
    assert jitted(1.0) == first and jitted.compilations == 2


def test_the_decimal_context_is_set_on_every_call():
    @fg.jit
    def third(x):
        decimal.getcontext().prec = 3
        return x * float(1 / THREE)

    for _ in range(2):
        with decimal.localcontext() as context:
            assert third(1.0) == 0.333 and context.prec == 3


def test_print_options_that_the_function_sets(capsys):
    def f(x):
        with np.printoptions(precision=2):
            print(x / 3, f"{x / 7}")
        print(x / 3)

    jitted = fg.jit(f, strict=True)
    for sign in "-+":
        with np.printoptions(sign=sign):
            jitted(np.ones(2))
            found = capsys.readouterr().out
            f(np.ones(2))
            assert found == capsys.readouterr().out
