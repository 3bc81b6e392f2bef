"""The code in the README, the docs and the docstrings runs."""

import doctest
import importlib
import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.special

import flatgrad as fg
from flatgrad.ad.core.dispatch import REGISTRY
from flatgrad.ad.numpy.handle import TracedArray

ROOT = Path(__file__).parent.parent
PAGES = [*(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")), *sorted(ROOT.glob("docs/*.md"))]
MARKS = {"interop.md": [pytest.mark.oracle, pytest.mark.slow]}


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=MARKS.get(page.name, ())) for page in PAGES if code(page)]
)
def test_the_code_of_a_page(page, tmp_path):
    if "import pvlib" in code(page):
        pytest.importorskip("pvlib")
    strictly = "import warnings, flatgrad; warnings.simplefilter('error', flatgrad.FallbackWarning)\n"
    (tmp_path / "page.py").write_text(strictly + code(page))
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr[-3000:]


def quoted_messages():
    """Each program of docs/troubleshooting.md that goes wrong, with the message that the page shows after it."""
    page = (ROOT / "docs/troubleshooting.md").read_text()
    pairs = re.findall(r"^```py\n([^`]*)```\s+```text\n([^`]*)```", page, re.MULTILINE)
    return [pytest.param(program, message, id=re.search(r"def (\w+)", program)[1]) for program, message in pairs]


@pytest.mark.parametrize(("program", "message"), quoted_messages())
def test_a_quoted_message_is_the_real_one(program, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(program)
    with warnings.catch_warnings(), mock.patch.dict(os.environ), pytest.raises(Exception) as caught:
        warnings.simplefilter("error")
        runpy.run_path(str(tmp_path / "model.py"), {"np": np, "fg": fg})
    kind, _, text = " ".join(message.split()).partition(": ")
    assert kind in [own.__name__ for own in caught.type.__mro__]
    assert re.fullmatch(".*".join(map(re.escape, text.split(" ..."))), " ".join(str(caught.value).split()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    def anchors(target):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    assert [(target, anchor) for target, anchor in links if anchor not in anchors(target)] == []


def supported_names():
    """The traceable functions in the registry, under the headings of docs/numpy.md."""
    names = {entry.name for entry in REGISTRY.values()}
    in_numpy = {name for name in names if hasattr(np, name) or name in ("matvec", "vecmat")}  # those need NumPy 2.2

    def under(prefix):
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    members = {name for name in dir(np.ndarray) if name[0] != "_" and hasattr(TracedArray, name)}
    return {
        "`np`": in_numpy,
        **{f"`np.{module}`": under(f"{module}.") for module in ("linalg", "fft", "lib.stride_tricks")},
        "`np.emath`": under("lib.scimath."),
        "`scipy.special`": {name for name in names - in_numpy if hasattr(scipy.special, name)},
        "Methods of those ufuncs": under("ufunc."),
        "Methods and attributes of arrays": members - {"item", "tolist", "tobytes"},  # docs/python.md has those
    }


def test_the_manual_lists_the_supported_functions():
    sections = (ROOT / "docs/numpy.md").read_text().partition("## Supported functions")[2].split("\n### ")[1:]
    listed = {heading: set(re.findall(r"`(\w+)`", text)) for heading, text in (s.split("\n", 1) for s in sections)}
    supported = supported_names()
    assert list(listed) == list(supported)
    assert {heading: difference for heading in listed if (difference := listed[heading] ^ supported[heading])} == {}


def modules_with_examples():
    for folder in ("framework", "ad", "layers", "optim"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            if ">>> " in path.read_text():
                parts = ["flatgrad", *path.relative_to(ROOT).with_suffix("").parts]
                yield ".".join(part for part in parts if part not in ("framework", "__init__"))


@pytest.mark.parametrize("module", list(modules_with_examples()))
def test_the_examples_in_docstrings(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    result = doctest.testmod(importlib.import_module(module), extraglobs={"np": np, "fg": fg}, optionflags=flags)
    assert not result.failed
