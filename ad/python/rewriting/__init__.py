"""Rewrites a function's syntax tree to call hooks. Nothing here knows what the hooks do."""

from flatgrad.ad.python.rewriting.functions import HOOKS, missing_source, rewritten
from flatgrad.ad.python.rewriting.liveness import Ending, Site

__all__ = ["HOOKS", "Ending", "Site", "missing_source", "rewritten"]
