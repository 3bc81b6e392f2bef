"""Sphinx's settings for ``make docs``.

The source folder is the repository's root, so that a relative link works both on the site and in the repository.
"""

import ast
import inspect
import re
import sys
import textwrap
from pathlib import Path

import flatgrad

project, release = "flatgrad", flatgrad.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build", "docs/templates"]
templates_path = [str(Path(__file__).with_name("templates"))]  # absolute, since autosummary starts from the root
default_role = "literal"
myst_heading_anchors = 3
nitpicky = True  # so a public name without an entry is an error
nitpick_ignore_regex = [("py:(class|exc)", ".*")]  # the classes of Python and NumPy have no pages here

html_theme = "furo"
html_title = f"flatgrad {release}"
html_show_copyright = False

# The reference has a page for each module, with the names in its __all__ and these methods of its classes.
autosummary_ignore_module_all = False
autosummary_context = {
    "public_methods": {
        "ComponentArray": "like, labels, to_tree, keys, values, items, get, copy, astype",
        "Constraint": "inverse, log_jacobian",
        "Layer": "init, forward, initial_state, apply, checked_input",
        "Posterior": "summary, to_arviz",
        "custom_jvp": "defjvp",
        "custom_vjp": "defvjp",
    }
}
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_numpy_docstring = False
napoleon_use_ivar = True


def keep_absolute_values(app, what, name, obj, options, lines):
    """Write |x| with the mathematical bar, since reStructuredText would read it as a substitution."""
    for i, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[i] = re.sub(r"\|(\S(?:[^|]*\S)?)\|", r"∣\1∣", line)


def layer_signature(layer):
    """The parameters of a layer's ``__init__``, where Sphinx would show those of ``Layer.__new__``."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(layer.__init__))).body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({re.sub('^self(, /)?(, )?', '', ast.unparse(arguments))})"


def definition(name, module):
    """The value of a module's constant if it is a number, and otherwise the expression that was assigned to it."""
    if isinstance(value := getattr(module, name), int | float):
        return repr(value)
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return ast.unparse(node.value)
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return definition(name, sys.modules[node.module])
    raise LookupError(f"{module.__name__} does not assign {name}, which is the default of a public parameter")


def readable_signature(app, what, name, obj, options, signature, returns):
    """Show a layer's own parameters, and write out each default that is a constant such as ``_RTOL``."""
    if not signature:
        return None
    if inspect.isclass(obj) and signature == "(*args, **kwargs)":
        signature = layer_signature(obj)

    def written_out(constant):
        function = inspect.unwrap(obj.__init__ if inspect.isclass(obj) else obj)
        return definition(constant[0], sys.modules[function.__globals__["__name__"]])

    return re.sub(r"(?<==)_?[A-Z][A-Z_]+(?=[,)])", written_out, signature), returns


def setup(app):
    app.connect("autodoc-process-signature", readable_signature)
    app.connect("autodoc-process-docstring", keep_absolute_values)
