import numpy as np
import pytest

import flatgrad as fg
from flatgrad import debug

X = np.array([1.0, 2.0])


def noisy(x):
    debug.print("x={:.0f} {name}", x, name="a")
    return x * x


def test_print_shows_each_run_once(capsys):
    compiled = fg.jit(noisy)
    for f in (noisy, compiled, compiled, fg.grad(noisy), fg.hessian(noisy), fg.grad(fg.checkpoint(noisy))):
        f(3.0)
        assert capsys.readouterr().out == "x=3 a\n"
    fg.vmap(fg.grad(noisy))(X)
    assert capsys.readouterr().out == "x=1 a\nx=2 a\n"


def test_prints_keep_their_order_in_loops_and_branches(capsys):
    def body(i, x):
        debug.print("{}", {"i": i})
        return fg.cond(i > 0, noisy, lambda x: x + 1, x)

    f = fg.grad(lambda x: fg.fori_loop(0, 3, body, x, fg.Periodic(2)))
    for run in (f, fg.jit(f)):
        assert run(1.0) == 32
        assert capsys.readouterr().out.splitlines() == ["{'i': 0}", "{'i': 1}", "x=2 a", "{'i': 2}", "x=4 a"]


def checked(x):
    debug.check(x > 0, "{} is not positive", x)
    return np.sum(x)


@pytest.mark.parametrize("transform", [lambda f: f, fg.grad, fg.jit, lambda f: fg.grad(fg.checkpoint(f))])
def test_check_names_the_first_failure(transform):
    f = transform(checked)
    f(X)
    with pytest.raises(ValueError, match=r"^-1.0 is not positive$"):
        f(-X)
    f(X)


def test_check_names_the_batch_element():
    for f in (fg.vmap(checked), fg.jit(fg.vmap(checked))):
        with pytest.raises(ValueError, match=r"nan is not positive \(batch element 1\)"):
            f(np.array([[1, 1], [1, np.nan]]))


def test_a_check_in_a_branch_that_is_not_taken():
    f = fg.vmap(lambda x: fg.cond(x > 0, checked, np.negative, x))
    assert f(np.array([-1.0, 2.0])).tolist() == fg.jit(f)(np.array([-1.0, 2.0])).tolist() == [1, 2]


def test_messages():
    with pytest.raises(ValueError, match=r"a \{set\}"):
        debug.check(False, "a {set}")
    with pytest.raises(TypeError, match="real values"):
        debug.check(True, "{}", 1j)
    with pytest.raises(TypeError, match="format string"):
        debug.print(X)
