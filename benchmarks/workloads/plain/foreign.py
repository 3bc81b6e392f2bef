"""The peers that go through C and C++."""

import contextlib
import platform
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.workloads.plain import leaves

PRELUDE = """
#define FOR(i, a, b) for (int i = a; i < b; i++)
#define LEN(a) ((int)(sizeof(a) / sizeof(a[0])))
""" + "".join(f"#define {name} __builtin_{name}\n" for name in ("exp", "fabs", "log", "pow", "sqrt"))


def casadi_call(ca, inputs, outputs, values, shapes):
    """Compiled to C, and called through buffers, with no conversions. CasADi reads an array column by column."""
    options = {"jit": True, "compiler": "shell", "jit_options": {"flags": ["-O2", "-march=native", "-fno-math-errno"]}}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        function = ca.Function("f", inputs, [ca.densify(output) for output in outputs], options)
    buffer, run = function.buffer()
    values, results = [np.ascontiguousarray(value, float) for value in values], [np.zeros(shape) for shape in shapes]
    for i, value in enumerate(values):
        buffer.set_arg(i, memoryview(value.ravel()))
    for i, result in enumerate(results):
        buffer.set_res(i, memoryview(result.ravel()))

    def call(_alive=(function, buffer, values)):
        run()
        return results

    return call


def _clang_target():
    if platform.machine() != "x86_64":
        return ()
    return "-target-cpu", "x86-64-v4" if "avx512vl" in Path("/proc/cpuinfo").read_text() else "x86-64-v3"


def enzyme(jax, names, body):
    """A JAX function whose C++ ``body`` Enzyme differentiates. It reads the leaves by ``names``, and sets ``total``."""
    from enzyme_ad.jax import cpp_call

    def f(*args):
        arrays = [leaf.astype(float) for leaf in leaves(args)]
        declared = ", ".join(
            f"const enzyme::tensor<double, {', '.join(map(str, array.shape))}>& {name}"
            for name, array in zip(names.split(), arrays, strict=True)
        )
        source = f"void f(enzyme::tensor<double, 1>& out, {declared}) {{ double total = 0; {body} out[0] = total; }}"
        shapes, argv = [jax.core.ShapedArray([1], np.float64)], ("-O3", *_clang_target())
        return cpp_call(*arrays, out_shapes=shapes, source=PRELUDE + source, argv=argv)[0][0]

    return f
