"""The source that is rewritten is that of the code that was loaded."""

import __future__

import collections.abc
import doctest
import functools
import importlib.util
import linecache
import os
import subprocess
import sys

import pytest

from flatgrad.ad.python.rewriting import missing_source, rewritten, sources

MODES = pytest.mark.parametrize("staged", [False, True])


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "loaded.py").write_text(text)
        exec(compile(text, str(path), "exec"), scope := {})
        return scope, path

    return load


def found(function):
    return sources.find(function.__code__, function.__globals__)


def printed(*arguments, typed=None):
    done = subprocess.run([sys.executable, *arguments], input=typed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


TEXT = """import math

def f(x, y):
    g = lambda: 1.0
    if x:
        y = max(x, 0.0, key=abs)
        x = 1
    return math.sin(x) - math.cos(y), g
"""
EDITS = [
    ("sin(x) - math.cos", "cos(x) - math.sin"),
    ("key=", "kex="),
    ("0.0", "-0.0"),
    ("x = 1", "x = True"),
    ("1.0", "2.0"),
    ("        x = 1", "    x = 1"),
    ("(x, y)", "(x, *, y)"),
    ("def f", "def ("),
]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edited_function_has_no_source(load, old, new):
    scope, path = load(TEXT)
    path.write_text(TEXT.replace(old, new))
    assert "has changed since it was imported" in missing_source(scope["f"], False)


@MODES
@pytest.mark.parametrize("edited", ["\n\ndef h(): pass\n" + TEXT, TEXT + "return\n", TEXT.replace("1.0", "1.  # one")])
def test_an_edit_that_leaves_a_function_alone(load, edited, staged):
    scope, path = load(TEXT)
    path.write_text(edited)
    assert rewritten(scope["f"], staged)(0, 0)[1].__code__ is scope["f"](0, 0)[1].__code__
    assert edited.splitlines()[found(scope["f"]).node.lineno - 1] == "def f(x, y):"


def test_a_text_that_was_read_before_the_edit_still_serves(load):
    scope, path = load(TEXT)
    linecache.getlines(str(path))
    path.write_text("")
    assert found(scope["f"])


def test_a_reloaded_function_has_its_new_lines(load):
    found(load(TEXT)[0]["f"])
    assert found(load("\n" + TEXT)[0]["f"]).node.lineno == 4


def test_lambdas_on_one_line(load):
    line = "fs = [lambda x: x - 1, lambda x: 1 - x, lambda x: 1 - x, lambda x=lambda: 0: lambda: 0]"
    fs = load(line)[0]["fs"]
    columns = [found(f).node.col_offset for f in [*fs, fs[3].__defaults__[0], fs[3]()]]
    assert columns == [k for k in range(len(line)) if line.startswith("lambda", k)]


def test_lambdas_on_one_line_without_columns():
    program = """from flatgrad.ad.python.rewriting import missing_source, rewritten
f, g = lambda: 1, lambda: 2
def h(c):
    one = c and (lambda: 1)
    return one, (lambda: 2) if False else (lambda: 3)
print(missing_source(g, True), [k() for k in rewritten(h, True)(True)])"""
    expected = "<lambda> has no source that can be distinguished from the other lambdas on its line [1, 3]"
    assert printed("-X", "no_debug_ranges", "-Bc", program) == expected


NESTED = [
    "return [lambda: c - 1, lambda: 1 - c, lambda: 1 - c]",
    "return [(lambda: c) if c else (lambda: c), c and (lambda: 0)]",
    "return [g for k in range(2) for g in (lambda: k, lambda: -k)]",
    "return list(lambda: k for k in range(2))",
    "g = lambda a=lambda: 1, *, b=lambda: 2, **rest: (a, b)\n return [g, *g()]",
    "if not c:\n  def g(): return 1\n else:\n  def g(): return 2\n return [g]",
    "@(lambda h: h)\n def g(a: int = lambda: c): return a\n return [g, g()]",
    "class A:\n  def g(self): return c\n return [A.g]",
    "try: return [lambda: 1]\n finally: c = lambda: 2",
]
if sys.version_info >= (3, 12):
    NESTED += ["def g[T: int](a: T = lambda: c): return T, a\n return [g, g()[1]]"]


@MODES
@pytest.mark.parametrize("body", NESTED)
def test_nested_functions_keep_their_own_code(load, body, staged):
    f = load(f"def f(c):\n {body}")[0]["f"]
    for ours, theirs in zip(rewritten(f, staged)(1), f(1), strict=True):
        assert ours.__code__ is theirs.__code__
        assert ours.__kwdefaults__ is None or ours.__kwdefaults__.keys() == theirs.__kwdefaults__.keys()
        assert rewritten(ours, staged)


def test_the_decorator_of_a_class_is_outside_it(load):
    scope, _ = load("__a = 1\n@(lambda cls: lambda: __a)\nclass A: pass")
    assert rewritten(scope["A"], False)() == 1


def test_imports_anywhere_at_the_top_level(load):
    text = "def f(x): return os.getcwd(), p.join(x)\ntry:\n import os.path\nfinally:\n from os import path as p"
    assert found(load(text)[0]["f"])


def test_a_module_that_names_super(load):
    """From Python 3.12 on, that changes the bytecode of its methods."""
    assert found(load("kept = super\nclass A:\n def f(self): return super().f()")[0]["A"].f)


def test_inherited_future_flags(tmp_path):
    (path := tmp_path / "cell.py").write_text(text := "def f():\n def g(x: Unknown): pass\n return g")
    exec(compile(text, str(path), "exec", __future__.annotations.compiler_flag), scope := {})
    assert rewritten(scope["f"], False)().__annotations__ == {"x": "Unknown"}


def test_asserts_that_pytest_rewrote():
    def outer(x):
        def inner():
            assert os.path.join(x, "b") != x, "same"

        return inner

    assert found(outer).node.name == "outer"
    assert found(outer("a")).node.name == "inner"
    assert found(lambda: 1).node.body.value == 1


@pytest.mark.parametrize("hook", ["false", "true"])
def test_an_edited_assert_under_pytest(tmp_path, hook):
    (path := tmp_path / "test_edited.py").write_text("""import pathlib
from flatgrad.ad.python.rewriting import missing_source, rewritten
def same(x): assert x > 1
def edited(x): assert x > 2
def test():
    path = pathlib.Path(__file__)
    path.write_text(path.read_text().replace("2", "3"))
    assert rewritten(same, False) and "has changed" in missing_source(edited, False)
""")
    options = ["--disable-plugin-autoload", "-o", f"enable_assertion_pass_hook={hook}"]
    assert "1 passed" in printed("-m", "pytest", *options, str(path))


def test_a_frozen_module():
    assert found(collections.abc.Mapping.get).class_name == "Mapping"
    assert found(os.path.join).node.name == "join"


def test_a_doctest():
    text = ">>> import math\n>>> def f(x): return math.sin(x)\n>>> found(f).node.name\n'f'"
    test = doctest.DocTestParser().get_doctest(text, {"found": found}, "example", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, 3)


@pytest.mark.skipif(not importlib.util.find_spec("IPython"), reason="needs IPython")
def test_ipython(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cell = """import asyncio, math
from flatgrad.ad.python.rewriting import rewritten
%pwd
def f(x): return math.cos(x)
g = await asyncio.sleep(0, lambda x: math.exp(x))
print(rewritten(f, True)(0), rewritten(g, True)(0))"""
    assert printed("-c", f"import IPython; IPython.InteractiveShell().run_cell({cell!r})") == "1.0 1.0"
    cell = "import flatgrad as fg, numpy\ndef f(x): return 2 * x\nprint(fg.jit(f).explain(numpy.ones(99)).rows[0].line)"
    assert printed("-c", f"import IPython; IPython.InteractiveShell.instance().run_cell({cell!r}, True)") == "In[1]:2"


@pytest.mark.skipif(sys.version_info < (3, 13), reason="the prompt keeps no source")
def test_the_prompt():
    typed = "import math\nfrom flatgrad.ad.python.rewriting import rewritten\ndef f(x): return math.cos(x)\n\n"
    assert printed("-i", typed=typed + "rewritten(f, True)(0)\n") == "1.0"


def test_an_expression_too_deep_to_rewrite(load, request):
    request.addfinalizer(functools.partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)
    scope, _ = load("def f(x): return " + " + ".join(["x"] * 600))
    assert missing_source(scope["f"], True) == "f is nested too deeply to be rewritten"
