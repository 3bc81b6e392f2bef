"""The listings in docs/architecture.md are what the engine makes of the example there."""

import re
from pathlib import Path

import numpy as np

import flatgrad as fg
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.printer import printed
from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.compiler.preparing import prepared
from flatgrad.ad.compiler.schedule.elements import Elements
from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import Var, stage
from flatgrad.ad.numpy.boundary import Flat, to_user

PAGE = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()


def listed(graph):
    names = dict.fromkeys(graph.inputs, "x") | {
        node.outputs[0]: "abcdefghijklmn"[k] for k, node in enumerate(graph.nodes)
    }
    operands = [", ".join(names[a] if type(a) is Var else str(a) for a in node.inputs) for node in graph.nodes]
    return "\n".join(
        f"{names[n.outputs[0]]} = {n.primitive.name}({own})" for n, own in zip(graph.nodes, operands, strict=True)
    )


def listings():
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope := {})
    f, x = scope["f"], scope["x"]
    value, gradient = (stage(lambda x, g=g: Flat(g(to_user(x))).values, [type_of(x)]) for g in (f, fg.grad(f)))
    compiled = Compiled(gradient, [False], {})
    (kernel,) = [step for step in compiled.program.body.steps if hasattr(step, "ops")]
    elements = Elements(kernel, [])
    element = ir.Procedure(
        [*elements.parameters, *elements.counters], list(map(elements.statement, kernel.ops)), ir.Style.INLINE
    )
    source = re.search(r"FG_VECTORISED void kernel.*?\n}", str(compiled.code.source), re.DOTALL)[0]
    graphs = [listed(closure.graph) for closure in (value, gradient, prepared(gradient))]
    return [*graphs, printed(element).replace("main", "element"), printed(compiled.code.main), source]


def test_the_listings():
    assert re.findall(r"```(?:text|c)\n(.*?)\n```", PAGE, re.DOTALL) == listings()


def test_the_example():
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope := {})
    np.testing.assert_allclose(scope["slope"], 3 * np.exp(3 * scope["x"]))
