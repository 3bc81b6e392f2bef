"""State that holds for the length of a block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def setting(owner: object, name: str, value: object) -> Iterator[None]:
    saved = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, saved)
