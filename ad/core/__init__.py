"""Values, trees, errors, the graph and the interpreters. This exports the terms that every layer above uses."""

from typing import Any

from flatgrad.ad.core.tracing import (
    TO_BRANCH,
    TO_COUNT,
    TO_SELECT,
    ArrayType,
    Primitive,
    Routine,
    Trace,
    Tracer,
    concrete,
    escaped,
    is_concrete,
    is_inexact,
    is_weak,
    or_zeros,
    refuse,
    repeated,
    state,
    type_of,
    untraced,
    with_weak,
    zeros,
)
from flatgrad.ad.core.types import Flags, FlatFunction, Shape

Value = Any  # for modules that do not use types.Value yet

__all__ = [
    "TO_BRANCH",
    "TO_COUNT",
    "TO_SELECT",
    "ArrayType",
    "Flags",
    "FlatFunction",
    "Primitive",
    "Routine",
    "Shape",
    "Trace",
    "Tracer",
    "Value",
    "concrete",
    "escaped",
    "is_concrete",
    "is_inexact",
    "is_weak",
    "or_zeros",
    "refuse",
    "repeated",
    "state",
    "type_of",
    "untraced",
    "with_weak",
    "zeros",
]
