"""Which values of a forward pass to save, so that its backward pass can recompute the rest from the fewest bytes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from flatgrad.ad.core.graph import Var

# Each variable is two vertices, joined by an edge whose capacity is its size: (var, False) "is needed", and
# (var, True) "is recomputed". Unbounded edges lead from the second to its operands' first.
_Vertex = tuple[Var, bool]


def recomputed(
    reads: Iterable[Var], operands: Callable[[Var], Sequence[Var] | None], size: Callable[[Var], int]
) -> set[Var]:
    """The variables to recompute, by a minimum cut between the ``reads`` and what has to be saved.

    ``operands(var)`` gives what a variable is recomputed from, or None if it must not be. Of the cuts with the fewest
    bytes, this is the one that recomputes least.
    """
    flow: dict[Var, int] = defaultdict(int)
    passed: dict[Var, dict[Var, int]] = defaultdict(dict)  # the flow into a variable, by the user that it comes from
    settled: set[_Vertex] = set()  # those from which no augmenting path can start any more

    def edges(vertex: _Vertex) -> Iterable[tuple[_Vertex, float]]:
        var, is_recomputed = vertex
        if is_recomputed:
            return [*(((own, False), float("inf")) for own in operands(var) or ()), ((var, False), flow[var])]
        return [((var, True), size(var) - flow[var]), *(((user, True), n) for user, n in passed[var].items())]

    def augment(start: _Vertex) -> bool:
        """Push flow along a shortest path to a variable that cannot be recomputed."""
        came: dict[_Vertex, tuple[_Vertex, float]] = {start: (start, float("inf"))}
        for vertex in (queue := [start]):
            if vertex[1] and operands(vertex[0]) is None:
                break
            for following, capacity in edges(vertex):
                if capacity and following not in came and following not in settled:
                    came[following] = vertex, capacity
                    queue.append(following)
        else:
            settled.update(came)
            return False
        path = [vertex]
        while path[-1] != start:
            path.append(came[path[-1]][0])
        amount = int(min(came[own][1] for own in path))
        for (to, is_recomputed), (source, _) in itertools.pairwise(path):
            if to is source:
                flow[to] += amount if is_recomputed else -amount
            elif is_recomputed:
                passed[source][to] -= amount
            else:
                passed[to][source] = passed[to].get(source, 0) + amount
        return True

    for var in reads:
        while (var, False) not in settled and augment((var, False)):
            pass
    return {var for var, is_recomputed in settled if is_recomputed}
