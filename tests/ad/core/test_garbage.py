import gc

import pytest

import flatgrad as fg
from flatgrad.ad.core.garbage import collected_rarely


@pytest.fixture(autouse=True)
def _usual_threshold():
    usual = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*usual)


def test_a_trace_that_fails_puts_the_threshold_back():
    usual = gc.get_threshold()
    with pytest.raises(ZeroDivisionError):
        fg.jit(lambda x: x + 1 // 0)(1.0)
    assert gc.get_threshold() == usual


def test_the_outermost_of_a_nest_decides():
    usual = gc.get_threshold()
    with collected_rarely():
        with collected_rarely():
            pass
        assert gc.get_threshold()[0] > usual[0]
    assert gc.get_threshold() == usual


@pytest.mark.parametrize("chosen", [0, 10**6])
def test_a_threshold_that_the_program_chose_stays(chosen):
    with collected_rarely():
        gc.set_threshold(chosen)
    with collected_rarely():
        assert gc.get_threshold()[0] == chosen
    assert gc.get_threshold()[0] == chosen
