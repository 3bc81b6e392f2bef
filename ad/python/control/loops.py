"""Runs a loop, either unrolled by Python or compiled to one node. It may switch to compiling after some iterations."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from flatgrad.ad.core import state
from flatgrad.ad.core.errors import LINE, TraceError, here
from flatgrad.ad.core.graph import MOST_NODES, Node, Stage
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.numpy.extents.lengths import as_value, is_traced
from flatgrad.ad.numpy.integers import Integer, greatest
from flatgrad.ad.primitives.control.branch import branch as branch_primitive
from flatgrad.ad.python import paths
from flatgrad.ad.python.control import commits
from flatgrad.ad.python.control.branches import branch
from flatgrad.ad.python.control.exits import GO_ON, Block, Exit
from flatgrad.ad.python.control.failures import as_trace_error, is_fatal, line_of
from flatgrad.ad.python.control.spaces import IterationSpace
from flatgrad.ad.python.control.speculation import LoopBailout, Speculation
from flatgrad.ad.python.memory.regions import EffectBailout, can_unroll
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import Location
from flatgrad.ad.python.rewriting import Ending, Site

FEW_ITERATIONS = 8  # a nest with at most this many in all is unrolled without a speculative trace
LAST_ITERATIONS = 2  # when only this many remain, they are unrolled
MANY_ITERATIONS = 32  # from this many, an array whose length changes in every iteration gets a traced length
LONGEST_PATH = 5000  # the most operations in a loop that is unrolled for the present arguments alone
_EXTRAPOLATE_FROM = 5000  # the operations after which the final size of an unrolled loop is extrapolated
_END = object()


def then(ending: Exit | None, rest: Block, site: Site, own: Sequence[Location]) -> Exit:
    """Run ``rest`` on the paths where the previous block fell through."""
    if ending is None or ending.kinds == {Ending.NEXT}:
        return rest() or GO_ON
    if Ending.NEXT not in ending.kinds:
        return ending
    return branch(ending.is_(Ending.NEXT), rest, lambda: ending.among(ending.kinds - {Ending.NEXT}), site, own)


def _call_path() -> Hashable:
    frame, path = sys._getframe(), list[Hashable]()
    while frame.f_back and len(path) < 64:
        path.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(path)


def _recorded() -> int:
    return len(state.stage.nodes) if isinstance(state.stage, Stage) else 0


def _with_branches(nodes: Sequence[Node]) -> int:
    """The number of nodes, including those inside branches."""
    sides = (side for node in nodes if node.primitive is branch_primitive for side in node.graphs)
    return len(nodes) + sum(_with_branches(side.nodes) for side in sides)


class LoopRunner:
    """One execution of a loop. ``iteration(item)`` runs its body, and ``space`` has the items."""

    def __init__(
        self, site: Site, own: Sequence[Location], space: IterationSpace, iteration: Callable[[Any], Exit], start: Exit
    ) -> None:
        self.site, self.own, self.space, self.iteration, self.ending = site, own, space, iteration, start
        self.done, self.peels, self.first_node = 0, 2, _recorded()
        self.items: Iterator[object] | None = None
        self.bailout: LoopBailout | None = None  # why the loop is being unrolled
        self.is_compiled, self.may_resize = False, True
        self.is_indexed = False  # whether items are fetched by index, since the length is or was traced
        self.next_check = 1  # the iteration at which to check again whether unrolling has grown too large
        self.line = here()
        self.length: int | None = None  # the concrete length, while the loop is specialised
        # Whether it is unrolled for the present call's number of iterations.
        self.is_specialised = paths.is_pinned(self.line)

    def run(self) -> Exit:
        now = local.now
        saved = now.weight, now.bailouts, state.unrolling
        self.weight, now.bailouts = now.weight, {} if now.bailouts is None else now.bailouts
        self.key: Hashable = None
        try:
            while Ending.NEXT in self.ending.kinds:
                self.is_specialised = self.is_specialised and self._specialise()
                if Ending.NEXT not in self.ending.kinds:
                    break
                length = self.length if self.is_specialised else self.space.length()
                left = None if length is None else greatest(length - self.done, 0)
                now.weight = self.weight
                if not self.is_specialised and self._wants_speculation(left):
                    if self._compiled(left):
                        break
                    if self.is_specialised:
                        continue
                now.weight = self.weight * max(length if type(length) is int else self.done, 1)
                if self.bailout and self.bailout.reason:
                    state.unrolling = f"The loop at {self.site.where} is unrolled, because it {self.bailout.reason}"
                self._require_within_limit(left)
                if not self._run_iteration(left):
                    break
            self._report()
            if self.bailout and self.key:
                now.bailouts[self.key] = self.bailout.reason
        finally:
            now.weight, now.bailouts = saved[:2]
            # A large unrolled loop may be cited in a later warning.
            if _recorded() - self.first_node < 4 * commits.BUDGET:
                state.unrolling = saved[2]
        return self.ending.renamed(Ending.NEXT, Ending.DONE)

    def _require_within_limit(self, left: Integer | None) -> None:
        """Raise early if unrolling the rest of the loop would exceed the limit on a graph's size."""
        if self.done < 2 or self.done.bit_count() > 1 or type(left) is not int or not isinstance(state.stage, Stage):
            return
        spent = _with_branches(state.stage.nodes[self.first_node :])
        if spent > _EXTRAPOLATE_FROM and spent + spent / self.done * left > MOST_NODES:
            cause = f". {state.unrolling}" if state.unrolling else ""
            raise paths.PathTooLongError(
                f"{self.line} takes a function past the limit of {MOST_NODES:,} operations{cause}"
            )

    def _specialise(self) -> bool:
        """Specialise on whether the loop continues, and on its length. False if jit cannot evaluate them."""
        if len(self.ending.kinds) > 1:
            if (kind := paths.specialised(to_value(self.ending.kind))) is None:
                return False
            self.ending = self.ending.among({Ending(int(kind))})
        length = self.space.length() if Ending.NEXT in self.ending.kinds else None
        self.is_indexed |= length is not None and is_traced(length)
        if length is not None and is_traced(length) and (length := paths.specialised(as_value(length))) is None:
            return False
        self.length = None if length is None else int(length)
        self.bailout = self.bailout if self.bailout and self.bailout.reason else LoopBailout("cannot be compiled once")
        if _recorded() - self.first_node > LONGEST_PATH:
            raise paths.PathTooLongError(
                f"{self.line} has a loop that is too long to unroll, but it {self.bailout.reason}"
            )
        return True

    def _report(self) -> None:
        """Report the loop's form to ``explain``, unless it has added nothing to the graph."""
        if state.loops is None or (_recorded() == self.first_node and not self.is_compiled):
            return
        if self.is_compiled:
            what = "loop compiled once" + f", after {self.done} unrolled" * bool(self.done)
        else:
            what = f"loop unrolled {self.done} times, because it {(self.bailout and self.bailout.reason) or 'is short'}"
        state.loops[self.site.where, "form"] = what

    def _is_forced(self, left: Integer | None) -> bool:
        """Whether the loop must be compiled, since unrolling would never end."""
        if left is None:
            return len(self.ending.kinds) > 1 and not self.space.is_finite
        return is_traced(left)

    def _wants_speculation(self, left: Integer | None) -> bool:
        if self._is_forced(left):
            return True
        if (type(left) is int and left <= LAST_ITERATIONS) or (self.bailout and self.bailout.reason):
            return False
        if self.space.obstacle:
            self.bailout = LoopBailout(self.space.obstacle)
            return False
        if state.stage is None:
            return len(self.ending.kinds) > 1 and (left is None or int(left) > FEW_ITERATIONS)
        if self.bailout is None and (left is None or left * self.weight > FEW_ITERATIONS):
            self.key, bailouts = self.key or (self.site, _call_path()), local.now.bailouts or {}
            self.bailout = LoopBailout(bailouts[self.key]) if self.key in bailouts else None
            return self.bailout is None
        spent = (_recorded() - self.first_node) * self.weight
        if self.done < self.next_check or spent * (left or self.done) <= 4 * commits.BUDGET * self.done:
            return False
        self.next_check = 2 * self.done
        return True

    def _compiled(self, left: Integer | None) -> bool:
        """Try to compile the iterations that are left."""
        is_forced, done = self._is_forced(left), self.done
        if self.space.obstacle:
            return self._give_up(LoopBailout(self.space.obstacle), None, left)
        speculation = Speculation(
            self.site,
            self.own,
            lambda k: self.iteration(self.space.at(k + done if done else k)),
            left,
            self.ending,
            self.peels,
            self.may_resize and (type(left) is not int or left >= MANY_ITERATIONS),
            self.space.sources,
        )
        try:
            self.ending = commits.compile_once(speculation, not is_forced and state.stage is not None)
        except LoopBailout as bailed:
            bailout, failure = bailed, None
        except (Exception, EffectBailout) as error:
            if isinstance(error, Warning | MemoryError) and is_fatal(error):
                raise
            bailout, failure = LoopBailout(_reason(error), peel=self.peels > 1), error
        else:
            if speculation.leaves_last:
                self.ending = self.iteration(self.space.at(done + speculation.count))  # type: ignore[operator]
            self.bailout, self.is_compiled = None, True
            return True
        if speculation.has_resized and (failure or not bailout.peel):
            self.may_resize = False
            return self._compiled(left)
        if bailout.peel and self.peels:
            self.peels, self.bailout = self.peels - 1, None
        elif is_forced:
            return self._give_up(bailout, failure, left)
        else:
            self.bailout = bailout
        return False

    def _give_up(self, bailout: LoopBailout, failure: BaseException | None, left: Integer | None) -> bool:
        """Specialise a loop that can be neither compiled nor unrolled, or else make it fail if it is entered.

        Returns whether the loop is finished.
        """
        self.bailout = bailout
        if not local.now.regions and not isinstance(failure, paths.PathTooLongError) and self._specialise():
            self.is_specialised = True
            return False
        if isinstance(failure, EffectBailout):
            raise failure if can_unroll() else as_trace_error(failure, "in a loop whose length is traced") from None
        if failure is None:
            raise TraceError(
                f"{self.site.where}: this loop's length is traced, so it must compile once, but it {bailout.reason}"
            )
        if isinstance(failure, TraceError) or is_fatal(failure) or can_unroll():
            raise failure

        def fail() -> None:
            raise failure

        self.ending = then(self.ending, functools.partial(self._if_left, left, fail), self.site, self.own)
        return True

    def _if_left(self, left: Integer | None, block: Block) -> Exit:
        if left is None or not is_traced(is_left := left > 0):
            return (block() or GO_ON) if left is None or is_left else GO_ON
        return branch(as_value(is_left), block, lambda: GO_ON, self.site, self.own)

    def _run_iteration(self, left: Integer | None) -> bool:
        if left is not None and (is_traced(left) or self.is_indexed):
            if not is_traced(left) and not left:
                return False
            self.is_indexed = True
            block: Block = functools.partial(self._if_left, left, lambda: self.iteration(self.space.at(self.done)))
        else:
            self.items = self.items or self.space.native()
            if (item := next(self.items, _END)) is _END:
                return False
            block = functools.partial(self.iteration, item)
        self.ending = then(self.ending, block, self.site, self.own)
        self.done += 1
        return True


def _reason(error: BaseException) -> str:
    if isinstance(error, EffectBailout):
        return f"has an effect that cannot be compiled: {error}"
    with contextlib.suppress(Exception):
        if not LINE.match(cause := str(error)):
            what = ":" if isinstance(error, TraceError) else f" raises {type(error).__name__}:"
            cause = f"{line_of(error)}{what} {cause}"
        return f"could not be recorded: {cause}"
    return "could not be recorded"
