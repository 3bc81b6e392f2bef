"""Transforms where people work: in notebooks, at the prompt, and on the workers of joblib and Dask."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import flatgrad as fg

# Without hooks, a plain array takes no traced value.
DEFINITIONS = """import numpy as np, flatgrad as fg
def f(k):
    u = np.ones(2)
    u[0] = k * k
    return u.sum()

class Model:
    def __call__(self, k):
        u = np.ones(2)
        u[1] = f(k)
        return u[1]

@fg.jit(strict=True)
def g(k):
    return f(k)

@fg.grad
def h(k):
    return g(k)

@fg.custom_jvp
def own(k):
    return f(k)

own.defjvp(lambda primals, tangents: (f(*primals), 7 * tangents[0]))
"""
TASKS = "[fg.jit(fg.grad(f)), g, h, fg.grad(Model()), fg.grad(own), lambda k: g(k) + 1]"
RESULTS = "[4.0, 5.0, 4.0, 4.0, 7.0, 6.0]"


@pytest.fixture
def printed(tmp_path):
    def run(*arguments):
        environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
        options = {"capture_output": True, "text": True, "cwd": tmp_path, "env": environment, "timeout": 200}
        done = subprocess.run([sys.executable, *arguments], **options)
        return [line[2:] for line in done.stdout.splitlines() if line.startswith("= ")] or done.stdout + done.stderr

    return run


@pytest.fixture
def notebook(printed, tmp_path):
    pytest.importorskip("IPython")

    def run(*cells):
        shell = "from IPython import InteractiveShell as S"
        (tmp_path / "cells.py").write_text(f"{shell}\nfor cell in {cells!r}: S.instance().run_cell(cell)")
        return printed("cells.py")

    return run


def test_joblib_from_a_notebook(notebook):
    pytest.importorskip("joblib")
    run = f"import joblib\nprint('=', [*map(float, joblib.Parallel(2)(joblib.delayed(t)(2.0) for t in {TASKS}))])"
    plain = "joblib.Parallel(2)([joblib.delayed(lambda: fg.grad(lambda k: np.zeros(1).__setitem__(0, k))(1.0))()])"
    found = notebook(DEFINITIONS, run, f"try: {plain}\nexcept fg.TraceError as error: print('=', error)")
    assert found[0] == RESULTS and "has no source in this process" in found[1]


@pytest.mark.slow
def test_dask_from_a_notebook(notebook):
    pytest.importorskip("dask")
    compute = f"dask.compute(*[dask.delayed(t)(2.0) for t in {TASKS}], scheduler='processes', num_workers=2)"
    cell = f"import dask\nprint('=', [*map(float, {compute})])"
    assert notebook(DEFINITIONS, cell) == [RESULTS]


def test_a_script_that_the_worker_cannot_read(printed, tmp_path):
    pytest.importorskip("cloudpickle")
    by_name = "import pickle; assert pickle.loads(pickle.dumps(g)) is g and b'np.ones' not in pickle.dumps(fg.grad(f))"
    dump = f"import cloudpickle, os; cloudpickle.dump({TASKS}, open('tasks', 'wb')); os.remove(__file__)"
    (tmp_path / "main.py").write_text(f"{DEFINITIONS}\n{by_name}\n{dump}")
    assert printed("main.py") == ""
    load = "import pickle; print('=', [float(t(2.0)) for t in pickle.load(open('tasks', 'rb'))])"
    assert printed("-c", load) == [RESULTS]


def test_a_task_of_a_script_that_makes_its_own_transform(printed, tmp_path):
    pytest.importorskip("joblib")
    task = "joblib.delayed(lambda k: float(fg.jit(fg.grad(f), strict=True)(k)))(2.0)"
    (tmp_path / "main.py").write_text(f"{DEFINITIONS}\nimport joblib\nprint('=', joblib.Parallel(2)([{task}]))")
    assert printed("main.py") == ["[4.0]"]


def cubes(x, power=3):
    return np.sum(x**power)


def test_a_worker_traces_an_imported_function_once():
    task = pickle.dumps(fg.jit(fg.grad(cubes)))
    for x in (1.0, 2.0):
        assert pickle.loads(task)(x) == 3 * x**2
    assert pickle.loads(task) is pickle.loads(task) and pickle.loads(task).compilations == 1
    assert pickle.loads(pickle.dumps(fg.jit(fg.grad(cubes, 1))))(2.0, 1.0) == 2 * np.log(2)


def test_each_copy_of_a_closure_has_its_own_values():
    cloudpickle, scale = pytest.importorskip("cloudpickle"), np.ones(1)
    scaled = fg.jit(lambda x: x * scale)
    first = cloudpickle.dumps(scaled)
    scale[0] = 2
    assert [pickle.loads(task)(1.0) for task in (first, cloudpickle.dumps(scaled), first)] == [1, 2, 1]


def test_functions_under_the_timing_magics(notebook):
    filled = "lambda k: (u := np.zeros(1), u.__setitem__(0, k * {}))[0][0]"
    cells = [
        f"%%time\n{DEFINITIONS}\n%pwd",
        f"%time print('=', fg.grad(f)(2.0), g(2.0), fg.grad({filled.format(3)})(2.0))",
        f"%timeit -n 1 -r 1 print('=', fg.grad({filled.format(5)})(2.0))",
        f"%%time\n{DEFINITIONS.replace('k * k', '3 * k')}\nprint('=', fg.grad(f)(2.0))",
    ]
    assert notebook(*cells) == ["4.0 5.0 3.0", "5.0", "3.0"]


def test_autoreload(notebook, tmp_path):
    (tmp_path / "model.py").write_text(DEFINITIONS)
    edited = "\n\n" + DEFINITIONS.replace("k * k", "np.square(2 * k)").replace("= f(k)", "= 3 * f(k)")
    show = "print('=', slope(2.0), model.g(2.0), fg.grad(instance)(2.0))"
    cells = [
        "%load_ext autoreload",
        "%autoreload 2",
        "import model, os, time, flatgrad as fg; slope, instance = fg.jit(fg.grad(model.f)), model.Model()",
        show,
        f"open('model.py', 'w').write({edited!r}); os.utime('model.py', (time.time() + 9,) * 2)",
        show,
    ]
    assert notebook(*cells) == ["4.0 5.0 4.0", "16.0 17.0 48.0"]
