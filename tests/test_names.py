"""One name means one thing in the source."""

import ast
import collections
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = [path for folder in ("ad", "framework", "layers", "optim") for path in sorted((ROOT / folder).rglob("*.py"))]


def test_no_two_classes_share_a_name():
    """A leading underscore makes no other name, unless it marks a private subclass of its namesake."""
    homes = collections.defaultdict(list)
    for path in SOURCE:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef) and node.name.lstrip("_") not in map(ast.unparse, node.bases):
                homes[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert len(homes) > 200
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
