import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import flatgrad as fg

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "list_api.py"))


def test_the_reference_lists_the_public_names_and_signatures():
    assert SCRIPT["PAGE"].read_text("utf-8") == SCRIPT["current_page"](), "run docs/list_api.py"


@pytest.mark.parametrize("name", SCRIPT["MODULES"])
def test_every_public_name_is_described(name):
    module = importlib.import_module(name)
    assert len(set(module.__all__)) == len(module.__all__)
    assert [key for key, thing in SCRIPT["entries"](module) if not SCRIPT["summary"](thing)] == []


@pytest.mark.parametrize("name", ["layers", "ode", "optim"])
def test_a_package_exports_exactly_what_it_imports(name):
    package = getattr(fg, name)
    imported = {key for key, thing in vars(package).items() if callable(thing) and key[0] != "_"}
    assert imported == set(package.__all__)


def test_submodules_are_attributes_and_can_be_imported_and_completed():
    for name in fg._MODULES:
        assert getattr(fg, name) is importlib.import_module(f"flatgrad.{name}") and name in dir(fg)
    with pytest.raises(AttributeError, match="no attribute 'gard'"):
        fg.gard  # noqa: B018


def test_importing_leaves_the_heavy_libraries_alone():
    heavy = "{'scipy', 'tqdm', 'safetensors', 'mpi4py', 'cupy', 'flatgrad.ode'}"
    code = f"import sys, flatgrad; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
