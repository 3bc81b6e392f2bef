"""Sphinx's settings for ``make docs``.

The source folder is the repository's root, so that a relative link works both on the site and in the repository.
"""

import ast
import inspect
import re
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


def layer_signature(app, what, name, obj, options, signature, returns):
    """Show the parameters of a layer's ``__init__``, where Sphinx would show those of ``Layer.__new__``."""
    if not inspect.isclass(obj) or signature != "(*args, **kwargs)":
        return None
    arguments = ast.parse(textwrap.dedent(inspect.getsource(obj.__init__))).body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({re.sub('^self(, /)?(, )?', '', ast.unparse(arguments))})", None


def setup(app):
    app.connect("autodoc-process-signature", layer_signature)
    app.connect("autodoc-process-docstring", keep_absolute_values)
