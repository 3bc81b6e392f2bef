"""The public names are those of the reference, and each is documented."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest
from public import DOCS, MODULES, public_names

import flatgrad as fg

REFERENCE = (DOCS / "reference.md").read_text()


def test_dir_shows_only_what_the_manual_lists():
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", REFERENCE, re.MULTILINE)))
    assert sorted(listed) == [name for name in dir(fg) if name != "__version__"]


def test_the_reference_has_a_page_for_each_module():
    assert re.findall(r"^   (flatgrad\S*)$", REFERENCE, re.MULTILINE) == MODULES


@pytest.mark.parametrize("module", MODULES)
def test_a_module_lists_each_name_once(module):
    names = importlib.import_module(module).__all__
    assert len(set(names)) == len(names)


def parameters(thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    if inspect.isclass(thing) and issubclass(thing, fg.layers.Layer):
        thing = thing.__init__  # Layer.__new__ takes anything
    return [name for name in inspect.signature(thing).parameters if name != "self"]


def missing_from_docstring(name, thing):
    """The parameters without an entry such as ``a:`` or ``a, b:``, and the example, which a method may omit."""
    text = inspect.cleandoc(thing.__doc__ or "")
    described = re.findall(r"\w+", " ".join(re.findall(r"^ +([\w*, ]+):", text, re.MULTILINE)))
    missing = [own for own in parameters(thing) if own not in described]
    if "." not in name and ">>> " not in text:
        missing.append("an example")
    return missing if text else ["a docstring"]


@pytest.mark.parametrize("module", MODULES)
def test_each_docstring_describes_the_parameters_and_has_an_example(module):
    missing = {name: missing_from_docstring(name, thing) for name, thing in public_names(module).items()}
    assert {name: what for name, what in missing.items() if what} == {}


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
