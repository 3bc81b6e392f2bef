"""Python as it is written: the user's functions run with hooks in them, which let a trace follow all that they do.

``rewriting`` puts the hooks in. ``memory`` keeps track of what the code writes, ``control`` records its branches and
loops, and ``calls`` redirects its calls. The hooks are gathered here.
"""

from flatgrad.ad.python import access, operators
from flatgrad.ad.python.calls import polynomials, resolving  # noqa: F401
from flatgrad.ad.python.control import failures, statements
from flatgrad.ad.python.control.pure import record_if_pure
from flatgrad.ad.python.entry import as_is, as_written, without_hooks
from flatgrad.ad.python.memory import exposure, session, text
from flatgrad.ad.python.memory.exposure import HiddenArrayError
from flatgrad.ad.python.memory.session import has_promotions
from flatgrad.ad.python.rewriting import HOOKS

__all__ = ["HiddenArrayError", "as_is", "as_written", "has_promotions", "record_if_pure", "without_hooks"]

_BY_MODULE = {
    access: "item attribute held_item held_attribute update iterate unpack managed matched",
    statements: "truth decided negation select both either if_ then returning jumping returned for_ while_ after_loop "
    "cells_born touch_cells touch_global",
    failures: "catching passing raised",
    exposure: "current",
    session: "born",
    text: "formatted",
    resolving: "call_in_loop",
}

for _staged, _hooks in HOOKS.items():
    vars(_hooks).update({name: getattr(home, name) for home, names in _BY_MODULE.items() for name in names.split()})
    vars(_hooks).update(operators.HOOKS if _staged else operators.PLAIN_HOOKS)
    vars(_hooks).update(items_of=access.ItemsOf, attributes_of=access.AttributesOf)
    vars(_hooks).update(call=resolving.call_hook(_staged))
