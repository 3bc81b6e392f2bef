"""Locks that serialise jitted calls which mutate the same outer object.

A compiled call reads its state on entry and writes it back on exit, so two concurrent calls would lose an update that
plain Python would keep.
"""

from flatgrad.ad.core.locks import Lock

_LOCKS = [Lock() for _ in range(251)]


def lock_of(address: int) -> Lock:
    return _LOCKS[address % len(_LOCKS)]
