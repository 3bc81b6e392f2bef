"""A pytest plugin that notes the calls which NumPy's and SciPy's tests make to those libraries.

It rewrites each test module, so that ``f(x)`` becomes ``_recorded(f)(x)``. That also reaches ufuncs, methods of arrays,
classes and operators, which cannot be patched. Whether flatgrad covers a function plays no part here.
"""

import ast
import builtins
import collections
import importlib.machinery
import io
import operator
import pickle
import re
import resource
import signal
import sys
import types
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from replay.calls import Call, Record

CASES = 24  # of one parametrised test
SECONDS = 0.5  # of processor time for one test
PER_LINE, PER_SIGNATURE = 60, 3  # calls that are kept from one line, and of those with one signature
LARGEST = 40_000  # bytes of arguments

# These files build programs, read files or URLs, or test what has no numbers in it.
IGNORED = re.compile(
    r"test_(_datasource|io|loadtxt|format|cython\w*|extending|limited_api|cpu_\w+|simd\w*|mem_policy|memmap|"
    r"multithreading|datetime|strings|stringdtype|defchararray|unicode|nditer|arrayprint|dtype|casting_\w+|mpmath|"
    r"cdflib|precompute_\w+|linprog|milp|qmc|sampling|fast_gen_inversion|fit|continuous|resampling|_\w+)\.py"
)
OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul",
}  # fmt: skip
COMPARISONS = re.compile(r"(xp_)?assert_(array_)?(allclose|close|almost_equal|equal)")
EXPECTATIONS = {"raises", "assert_raises", "assert_raises_regex", "assertRaises", "warns", "assert_warns"}

records: dict[bytes, Record] = {}
counts = collections.Counter()
originals: dict[types.CodeType, types.CodeType] = {}  # the code of each rewritten function, as it was written
makers: dict[int, tuple[object, Call]] = {}  # by id, the objects that this test has had the library make


class Rewriter(ast.NodeTransformer):
    def _operation(self, node, name, *operands):
        callee = ast.Attribute(ast.Name("_operator", ast.Load()), name, ast.Load())
        return ast.copy_location(ast.Call(self._recorded(callee), list(operands), []), node)

    def _recorded(self, callee):
        return ast.Call(ast.Name("_recorded", ast.Load()), [callee], [])

    def visit_Call(self, node):
        self.generic_visit(node)
        node.func = self._recorded(node.func)
        return node

    def visit_BinOp(self, node):
        self.generic_visit(node)
        name = OPERATORS.get(type(node.op))
        return self._operation(node, name, node.left, node.right) if name else node

    def visit_Subscript(self, node):
        self.generic_visit(node)
        return self._operation(node, "getitem", node.value, node.slice) if type(node.ctx) is ast.Load else node

    def visit_Assign(self, node):
        self.generic_visit(node)
        target, *others = node.targets
        if others or type(target) is not ast.Subscript:
            return node
        return ast.copy_location(
            ast.Expr(self._operation(node, "setitem", target.value, target.slice, node.value)), node
        )

    def visit_match_case(self, node):
        return node


def _functions(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _functions(constant)


def _get_code(loader, name, unchanged=importlib.machinery.SourceFileLoader.get_code):
    if "/tests/test_" not in loader.path:
        return unchanged(loader, name)
    tree = ast.parse(loader.get_data(loader.path))
    written = compile(tree, loader.path, "exec")
    rewritten = compile(ast.fix_missing_locations(Rewriter().visit(tree)), loader.path, "exec")
    pairs = zip(_functions(rewritten), _functions(written), strict=False)
    if "." not in name:  # it is in no package, so the replay could not import it
        cloudpickle.register_pickle_by_value(sys.modules[name])
    originals.update({new: old for new, old in pairs if new.co_firstlineno == old.co_firstlineno})
    return rewritten


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, x):
        if type(x) is types.CodeType and x in originals:
            return self.dispatch_table[types.CodeType](originals[x])
        if isinstance(x, np.ndarray) and x.nbytes > LARGEST:
            raise pickle.PicklingError
        return super().reducer_override(x)


def _public(thing) -> str | None:
    """The name of a function or class of the libraries, as in scipy.sparse.linalg.cg."""
    name, module = getattr(thing, "__name__", "_"), getattr(thing, "__module__", None)
    if isinstance(thing, np.ufunc):
        module = "numpy" if getattr(np, name, None) is thing else "scipy.special"
    if not isinstance(module, str) or not module.startswith(("numpy", "scipy")) or ".test" in module:
        return None
    module = module.partition("._")[0]
    return f"{module}.{name}" if hasattr(sys.modules.get(module), name) and name[0] != "_" else None


def _identify(callee) -> tuple[str | None, object, str | None]:
    """Its name if it is the libraries', and the first two fields of a Call."""
    if getattr(callee, "__module__", None) == "_operator":
        return f"operator.{callee.__name__}", callee, None
    owner, method = getattr(callee, "__self__", None), getattr(callee, "__name__", "__call__")
    if method == "__call__" and owner is None:
        owner = callee
    if owner is None or isinstance(owner, types.ModuleType):
        return _public(callee), callee, None
    kind = type(owner)
    if isinstance(owner, np.ufunc | type):
        name = _public(owner)
    elif kind.__module__.startswith("scipy.stats._") and kind.__name__.endswith(("_gen", "_frozen")):
        name = "scipy.stats." + type(getattr(owner, "dist", owner)).__name__.rpartition("_")[0]
    else:
        name = "numpy.generic" if isinstance(owner, np.number) else _public(kind)
    return name and f"{name}.{method}", owner, method


def _kind(x, depth=0) -> str:
    if isinstance(x, np.ndarray | np.generic):
        odd = x.dtype.kind in "fc" and x.size < LARGEST and not np.isfinite(np.asarray(x)).all()
        return f"{type(x).__name__[0]}{x.dtype.char}{x.ndim}{'e' * (not x.size)}{'n' * odd}"
    if isinstance(x, list | tuple) and depth < 3:
        return f"[{','.join(_kind(item, depth + 1) for item in x[:3])}]"
    is_option = x is None or isinstance(x, str) or (isinstance(x, int) and abs(x) < 6 and not depth)
    return repr(x)[:20] if is_option or (isinstance(x, float) and not np.isfinite(x)) else type(x).__name__


def _pickled(call: Call) -> bytes | None:
    try:
        Pickler(file := io.BytesIO()).dump(call)
    except Exception:
        return None
    return file.getvalue() if file.tell() < LARGEST else None


def _recorded(callee):
    """What the test calls in place of ``callee``."""
    try:
        label = getattr(callee, "__name__", "")
        if COMPARISONS.fullmatch(label):
            return lambda *args, **kwargs: None  # they take most of the time, and the replay has its own
        if label in EXPECTATIONS:
            return lambda *args, **kwargs: callee(*args[:1], *map(_if_callable, args[1:]), **kwargs)
        name, target, method = _identify(callee)
    except Exception:
        return callee
    if name is None:
        return callee
    frame = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"

    def record(*args, **kwargs):
        counts[name, place, "tries"] += 1
        is_irrelevant = name.startswith("operator.") and not any(hasattr(x, "dtype") for x in args[:2])
        if is_irrelevant or counts[name, place] >= PER_LINE or counts[name, place, "tries"] > 20 * PER_LINE:
            return callee(*args, **kwargs)
        options = [f"{key}={_kind(x)}" for key, x in kwargs.items()]
        signature = " ".join([_kind(target), *map(_kind, args), *options])
        call = Call(makers.get(id(target), (None, target))[1], method, args, kwargs)
        pickled = _pickled(call) if counts[name, place, signature] < PER_SIGNATURE else None
        try:
            result = callee(*args, **kwargs)
            if type(result).__module__.startswith("scipy."):
                makers[id(result)] = result, call
            return result
        except Exception as error:
            options.append(type(error).__name__)
            raise
        finally:
            if pickled and pickled not in records:
                counts.update([(name, place), (name, place, signature)])
                records[pickled] = Record(name, " ".join([signature, *options[len(kwargs) :]]), place, pickled)

    return record


def _if_callable(x):
    """As in ``assert_raises(ValueError, np.sum, x, axis=3)``."""
    return _recorded(x) if callable(x) and not (isinstance(x, type) and issubclass(x, np.generic)) else x


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, help="the file for the calls")


def pytest_configure():
    vars(builtins).update(_recorded=_recorded, _operator=operator)
    importlib.machinery.SourceFileLoader.get_code = _get_code
    signal.signal(signal.SIGPROF, lambda *_: pytest.skip("it takes too long"))
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def pytest_ignore_collect(collection_path):
    return bool(IGNORED.fullmatch(collection_path.name)) or None


def pytest_collection_modifyitems(items):
    tests = collections.defaultdict(list)
    for item in items:
        if not any(map(item.get_closest_marker, ("slow", "xslow", "skip"))):
            tests[item.nodeid.partition("[")[0]].append(item)
    rng = np.random.default_rng(0)
    items[:] = [cases[i] for cases in tests.values() for i in sorted(rng.permutation(len(cases))[:CASES])]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    signal.setitimer(signal.ITIMER_PROF, SECONDS, SECONDS)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        makers.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item, call):
    """The outcome is of no interest, and describing a failure is slow."""
    return pytest.TestReport(item.nodeid, item.location, {}, "passed", None, call.when)


def pytest_sessionfinish(session):
    path = session.config.getoption("record")
    if records:
        path.with_suffix(".draft").write_bytes(pickle.dumps(list(records.values())))
        path.with_suffix(".draft").replace(path)
