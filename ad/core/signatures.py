"""The parameters of a user's function."""

import inspect
import sys
from collections.abc import Callable

if sys.version_info >= (3, 14):
    from annotationlib import Format

    def signature_of(function: Callable[..., object]) -> inspect.Signature:
        """``inspect.signature`` evaluates annotations, which may name what is imported only for a type checker."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

else:

    def signature_of(function: Callable[..., object]) -> inspect.Signature:
        return inspect.signature(function)
