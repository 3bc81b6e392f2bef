"""The Python front end: it runs the user's functions with hooks in them, so that a trace can follow all they do.

``rewriting`` inserts the hooks, ``memory`` tracks mutation, ``control`` records branches and loops, ``calls`` redirects
calls, ``effects`` says what library calls change, and ``guards`` checks what jit has assumed. This module binds each
hook's name to its implementation.

Terms used throughout:

- A *plain* value is an ordinary Python, NumPy or CuPy object. A *handle* is a ``TracedArray``.
- *Unhooked* code has not been rewritten: C, or Python without source. Its reads and writes cannot be observed.
- An *outer* object existed before the trace began. A *slot* is a variable, attribute, entry or array's contents.
- A *region* is one side of a branch, or a loop's body, recorded speculatively and then undone.
- A *join* merges what the paths of a branch or loop leave in a slot, like a phi node. It yields a copy.
- A *stand-in* is a placeholder that only the hooks understand, such as a tagged union or poison.
"""

from flatgrad.ad.python import access, attributes, iteration, operators, updates
from flatgrad.ad.python.calls import polynomials, resolving  # noqa: F401
from flatgrad.ad.python.control import failures, handlers, statements
from flatgrad.ad.python.control.failures import is_explicit, line_of
from flatgrad.ad.python.control.handlers import is_from_tracing
from flatgrad.ad.python.control.pure import record_if_pure
from flatgrad.ad.python.entry import as_is, as_written, without_hooks
from flatgrad.ad.python.guards.calls import watching
from flatgrad.ad.python.guards.constant import constant
from flatgrad.ad.python.memory import exposure, session, text
from flatgrad.ad.python.memory.regions import EffectBailout
from flatgrad.ad.python.memory.stale import HiddenArrayError
from flatgrad.ad.python.memory.transaction import Transaction
from flatgrad.ad.python.methods import is_staged
from flatgrad.ad.python.rewriting import HOOKS

__all__ = [
    "EffectBailout",
    "HiddenArrayError",
    "Transaction",
    "as_is",
    "as_written",
    "constant",
    "is_explicit",
    "is_from_tracing",
    "is_staged",
    "line_of",
    "record_if_pure",
    "without_hooks",
]

_BY_MODULE = {
    access: "item",
    attributes: "attribute",
    updates: "held_item held_attribute update",
    iteration: "iterate unpack mapping readable matched",
    statements: "truth decided testable negation select both either if_ then returning jumping returned for_ while_ "
    "after_loop cells_allocated touch_cells touch_global global_value outer_value imported defining",
    handlers: "catching passing pass_in_group may_swallow managed",
    failures: "raised",
    exposure: "key",
    operators: "without_ties",
    session: "allocated",
    text: "field formatted",
    resolving: "call_in_loop",
}

for _staged, _hooks in HOOKS.items():
    vars(_hooks).update({name: getattr(home, name) for home, names in _BY_MODULE.items() for name in names.split()})
    vars(_hooks).update(operators.HOOKS, items_of=access.ItemsOf, attributes_of=attributes.AttributesOf)
    vars(_hooks).update(call=watching(resolving.call_hook(True)) if _staged else resolving.call_hook(False))
