"""Our calls, and the stand-ins that answer them, against NVIDIA's headers.

The stand-ins give NumPy's results only if each argument means what its name says. So it is enough that their names come
in the headers' order, that each argument has the width of its parameter, and that the constants agree.
"""

import ctypes
import functools
import importlib.util
import inspect
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.ad.compiler.cuda import control, cufft, cusolver, libraries, record, self_tests

pytestmark = [pytest.mark.cuda, pytest.mark.slow]  # the packages that have the headers take a gigabyte
HEADERS = "".join(f"#include <{name}.h>\n" for name in ("stddef", "cuda", "cublas_api", "cusolverDn", "cufft"))
LIBRARIES = ("cuda", "cublas", "cusolver", "cufft")
WIDE = re.compile(r"\*|\[\]|size_t|int64_t|long long|Handle_t|Params_t|Stream_t|CUstream |CUgraph |CUcontext")


def compiled(source, *options):
    spec = importlib.util.find_spec("nvidia")
    folders = (
        [path for root in spec.submodule_search_locations for path in Path(root).glob("*/include")] if spec else []
    )
    if not any((folder / "cusolverDn.h").exists() for folder in folders):
        pytest.skip("needs the extra 'headers'")
    command = ["g++", "-x", "c++", "-DCUBLASAPI=", *(f"-I{folder}" for folder in folders), *options, "-"]
    run = subprocess.run(command, input=HEADERS + source, text=True, capture_output=True)
    assert not run.returncode, run.stderr[:3000]
    return run.stdout


@functools.cache
def prototypes():
    """The parameters of each symbol. The driver's older ones, which it still exports, need the macro."""
    text = compiled("", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL")
    found = re.findall(r"\b(cu\w+)\s*\(([^()]*)\)\s*;", text)
    return {name: [" ".join(own.split()) for own in parameters.split(",")] for name, parameters in found}


class Checked:
    """A library that holds each call to its prototype, and notes the stand-ins that are reached."""

    def __init__(self, library, reached):
        self._library, self._reached = library, reached

    def __getattr__(self, name):
        parameters, (_, function) = prototypes()[name], self._library.split(name)
        signature = inspect.signature(getattr(self._library, function)).parameters.values()
        own = [p.name for p in signature if p.name != "t" and p.kind is not p.KEYWORD_ONLY]
        names = [re.findall(r"\w+", parameter)[-1].lower() for parameter in parameters]
        assert own[: len(names)] == names and own[len(names) :] in ([], ["direction"]), name

        def call(*arguments):
            are_wide = [not isinstance(argument, int | ctypes.c_int) for argument in arguments]
            assert are_wide == [bool(WIDE.search(parameter)) for parameter in parameters], name
            self._reached.add((type(self._library), function))
            return getattr(self._library, name)(*arguments)

        return call


def in_each_dtype(x):
    def f(x):
        square = x @ np.conj(x.mT) + 150 * np.eye(150, dtype=x.dtype)
        found = np.linalg.cholesky(square), np.linalg.solve(square, x), np.linalg.eigvalsh(square)
        return found, np.fft.fft(x), np.fft.irfft(np.fft.rfft(x.real))

    return [f(own.astype(dtype)) for own in (x, x[0]) for dtype in "fdFD"]


def test_each_call_fits_its_prototype(simulated, monkeypatch):
    reached, stand_ins = set(), {name: libraries.load(name) for name in LIBRARIES}
    prototypes()
    monkeypatch.setattr(libraries, "load", lambda name: Checked(stand_ins[name], reached))
    monkeypatch.setattr(libraries, "_handles", functools.cache(libraries._handles.__wrapped__))
    monkeypatch.setattr(self_tests, "_passed", {})
    x = fg.to_gpu(np.random.default_rng(0).normal(size=(2, 150, 150)))
    fg.jit(in_each_dtype)(x)
    for depth in (48, 45):  # stacks that are aligned, and not
        heads = fg.jit(lambda x: (own := x.reshape(2, 150, 3, -1).transpose(0, 2, 1, 3)) @ own.mT)
        fg.jit(lambda x, n, heads=heads: fg.fori_loop(0, n, lambda i, y: heads(y).sum() * y, x))(x[..., : 3 * depth], 2)
    for library in map(type, stand_ins.values()):
        functions = {name for name in vars(library) if name != "execute" and name[0] != "_"}
        functions = {name for name in functions if callable(getattr(library, name))}
        assert functions <= {function for own, function in reached if own is library}


def test_the_constants_and_the_layouts(simulated):
    from gpu import libraries as stand_ins

    node, conditional = control._NodeParameters, "offsetof(CUgraphNodeParams, conditional.{})".format
    facts = {
        "sizeof(CUgraphNodeParams)": ctypes.sizeof(node),
        conditional("handle"): node.handle.offset,
        conditional("type"): node.kind.offset,
        conditional("size"): node.count.offset,
        conditional("phGraph_out"): node.bodies.offset,
        conditional("ctx"): node.context.offset,
        "CU_GRAPH_NODE_TYPE_CONDITIONAL": control._CONDITIONAL_NODE,
        "CU_GRAPH_COND_TYPE_IF": control._IF,
        "CU_GRAPH_COND_TYPE_WHILE": control._WHILE,
        "CU_STREAM_SET_CAPTURE_DEPENDENCIES": control._REPLACE_DEPENDENCIES,
        "CU_STREAM_CAPTURE_MODE_RELAXED": control._RELAXED_CAPTURE,
        "cudaErrorNotReady": record._NOT_READY,
        "CUBLAS_FILL_MODE_LOWER": cusolver._LOWER,
        "CUBLAS_FILL_MODE_UPPER": cusolver._UPPER,
        "CUBLAS_SIDE_RIGHT": cusolver._RIGHT,
        "CUBLAS_OP_N": cusolver._PLAIN,
        "CUBLAS_OP_T": cusolver._TRANSPOSED,
        "CUBLAS_OP_C": cusolver._ADJOINT,
        "CUBLAS_DIAG_UNIT": 1,
        "CUSOLVER_EIG_MODE_VECTOR": 1,
        "CUFFT_FORWARD": -1,
        "CUFFT_INVERSE": 1,
    }
    no_memory = "CUDA_ERROR_OUT_OF_MEMORY CUBLAS_STATUS_ALLOC_FAILED CUSOLVER_STATUS_ALLOC_FAILED CUFFT_ALLOC_FAILED"
    facts |= zip(no_memory.split(), map(libraries._OUT_OF_MEMORY.get, LIBRARIES), strict=True)
    facts |= {f"CUFFT_{name}": number for name, number in cufft._KINDS.values()}
    for char, name in zip("fdFD", ("R_32F", "R_64F", "C_32F", "C_64F"), strict=True):
        facts[f"CUDA_{name}"] = cusolver._DATA_TYPES[char]
        assert stand_ins.DATA_TYPES[cusolver._DATA_TYPES[char]].char == char
    compiled("".join(f"static_assert({name} == {value});\n" for name, value in facts.items()), "-fsyntax-only")
