"""Calls that change the same outer object take turns. A compiled call reads its state at its start and writes it at
its end, so two at once would lose an update that Python would keep."""

from flatgrad.ad.core.locks import Lock

_LOCKS = [Lock() for _ in range(251)]


def lock_of(address: int) -> Lock:
    return _LOCKS[address % len(_LOCKS)]
