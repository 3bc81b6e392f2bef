"""The code in the README, the docs and the docstrings runs."""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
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


@pytest.mark.sampled
def test_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [path for folder in ("framework", "ad", "layers", "optim") for path in (ROOT / folder).rglob("*.py")]
    parts = [["flatgrad", *path.relative_to(ROOT).with_suffix("").parts] for path in files]
    names = [".".join(part for part in own if part not in ("framework", "__init__")) for own in parts]
    results = {name: doctest.testmod(importlib.import_module(name), extraglobs={"np": np}) for name in names}
    assert [name for name, result in results.items() if result.failed] == []
    assert sum(result.attempted for result in results.values()) > 100
