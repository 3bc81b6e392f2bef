"""The listings in docs/architecture.md are what the engine makes of the examples there."""

import re
import runpy
import string
from pathlib import Path

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.ad.compiler.graph.preparing import prepared
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.printer import printed
from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.compiler.schedule.elements import Elements
from flatgrad.ad.compiler.target import Target
from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import Var, stage
from flatgrad.ad.numpy.boundary import Flat, to_user
from flatgrad.ad.python import as_written

PAGE = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()


@pytest.fixture(scope="module")
def scope(tmp_path_factory):
    """The page's code, run from a file so that it has source."""
    path = tmp_path_factory.mktemp("architecture") / "page.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)))
    return runpy.run_path(str(path), run_name="page")


def traced(f, x):
    return stage(lambda x: Flat(as_written(f)(to_user(x))).values, [type_of(x)])


def listed(closure):
    graph, letters = closure.graph, iter(string.ascii_lowercase)
    names = dict(zip(graph.inputs, [*map(str, closure.captured), "x"], strict=True))

    def spelled(atoms):
        names.update((a, next(letters)) for a in atoms if type(a) is Var and a not in names)
        return ", ".join(names[a] if type(a) is Var else str(a) for a in atoms)

    def lines(graph, indent):
        for node in graph.nodes:
            place = f" at {node.params['region']}" if "region" in node.params else ""
            yield f"{indent}{spelled(node.outputs)} = {node.primitive.name}({spelled(node.inputs)}){place}"
            for body in node.graphs:
                yield f"{indent}  body({spelled(body.inputs)}):"
                yield from lines(body, indent + "    ")
                yield f"{indent}    yield {spelled(body.outputs)}"

    return "\n".join(lines(graph, ""))


def through_every_layer(f, x):
    value, gradient = traced(f, x), traced(fg.grad(f), x)
    compiled = Compiled(gradient, [False], {})
    (kernel,) = [step for step in compiled.program.body.steps if hasattr(step, "ops")]
    elements = Elements(kernel, [])
    element = ir.Procedure(
        [*elements.parameters, *elements.counters], list(map(elements.statement, kernel.ops)), ir.Style.INLINE
    )
    source = re.search(r"FG_VECTORISED void kernel.*?\n}", str(compiled.code.source), re.DOTALL)[0]
    graphs = map(listed, (value, gradient, prepared(gradient, Target(64))))
    return [*graphs, printed(element).replace("main", "element"), printed(compiled.code.main), source]


def test_the_listings(scope):
    as_python = [listed(traced(scope[name], np.float64(1))) for name in ("decay", "fill")]
    as_python.append(listed(traced(scope["roughness"], np.ones(100))))
    expected = [*through_every_layer(scope["f"], scope["x"]), *as_python]
    assert re.findall(r"```(?:text|c)\n(.*?)\n```", PAGE, re.DOTALL) == expected


def test_the_example(scope):
    np.testing.assert_allclose(scope["slope"], 3 * np.exp(3 * scope["x"]))
