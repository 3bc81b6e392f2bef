"""Moves small matrix products out of a counted loop, and batches all their iterations into one large product.

A product that depends on no earlier iteration, such as a recurrent layer's input projection, is hoisted before the
loop. One that is only accumulated, such as a weight's gradient, is sunk after it.
"""

from collections import Counter
from collections.abc import Container

from flatgrad.ad.compiler.kernels.program import WORLD, Block, Buffer, Kernel, ProductStep, Step, View

_SMALL = 2**26  # multiplications up to which a product takes little longer than its launch
_MOST_KEPT = 2**28  # bytes of one temporary over all iterations
_ALIGNED = 16  # bytes of alignment that cuBLAS prefers


def new_stack(element: Buffer, iterations: int) -> View:
    unit = max(_ALIGNED // element.dtype.itemsize, 1)
    stride = -(-element.size // unit) * unit
    return View(Buffer(element.dtype, iterations * stride), (iterations, element.size), (stride, 1))


class Batching:
    """Hoists and sinks the products of one loop body.

    ``stacks`` maps some of the body's buffers to an array with one row per iteration; ``made`` lists the buffers that
    this pass adds to it. ``swapped`` buffers change between iterations even if no step writes to them. No buffer of the
    body may alias another through ``home``.
    """

    def __init__(self, body: Block, iterations: int, stacks: dict[Buffer, View], swapped: Container[Buffer]) -> None:
        self._body, self._iterations, self.stacks, self._swapped = body, iterations, stacks, swapped
        self._writers = Counter(buffer for step in body.steps for buffer in step.writes)
        self._own = set(body.buffers)
        self.made: list[Buffer] = []

    def _small_products(self) -> list[ProductStep]:
        products = [step for step in self._body.steps if isinstance(step, ProductStep)]
        return [step for step in products if len(step.c.shape) == 2 and step.work <= _SMALL and self._iterations > 1]

    def _stack(self, buffer: Buffer) -> View | None:
        """The buffer's stack, or a new one if it may have one."""
        if buffer in self.stacks:
            return self.stacks[buffer]
        fits = buffer in self._own and buffer.nbytes * self._iterations <= _MOST_KEPT
        return new_stack(buffer, self._iterations) if fits else None

    def _over_iterations(self, view: View, axis: int) -> tuple[View, View] | None:
        """The buffer's stack, and a view of it that concatenates the matrices of all iterations along ``axis``."""
        if not (stack := self._stack(view.buffer)):
            return None
        rows = view.select([axis, 1 - axis])
        layers = View(stack.buffer, (self._iterations, *rows.shape), (stack.strides[0], *rows.strides), view.offset)
        joined = layers.reshape((self._iterations * rows.shape[0], rows.shape[1]))
        return joined and (stack, joined.select([axis, 1 - axis]))

    def _keep(self, buffer: Buffer, stack: View) -> None:
        if buffer not in self.stacks:
            self.stacks[buffer] = stack
            self.made.append(buffer)
            self._body.buffers.remove(buffer)

    def _is_constant(self, buffer: Buffer) -> bool:
        return not (self._writers[buffer] or buffer in self.stacks or buffer in self._swapped or buffer is WORLD)

    def _is_written_once(self, buffer: Buffer) -> bool:
        return self._writers[buffer] == 1 and self._stack(buffer) is not None

    def _is_hoistable(self, step: Step) -> bool:
        """Whether the step could run for all iterations before the loop starts."""
        is_known = all(self._is_constant(b) or (b in self.stacks and not self._writers[b]) for b in step.reads)
        return isinstance(step, Kernel) and is_known and len(step.writes) == 1 and self._is_written_once(*step.writes)

    def hoisted(self) -> tuple[list[Step], list[ProductStep]]:
        """Remove the products that can run before the loop. Returns the kernels that feed them, and the products."""
        feeders, products = list[Step](), list[ProductStep]()
        for step in self._small_products():
            a, c = self._over_iterations(step.a, 0), self._over_iterations(step.c, 0)
            writers = [writer for writer in self._body.steps if step.a.buffer in writer.writes]
            is_ready = step.a.buffer not in self._swapped and all(map(self._is_hoistable, writers))
            is_free = self._is_constant(step.b.buffer) and not step.add and self._is_written_once(step.c.buffer)
            if a and c and is_ready and is_free:
                self._keep(step.a.buffer, a[0])
                self._keep(step.c.buffer, c[0])
                self._body.steps = [other for other in self._body.steps if other not in (step, *writers)]
                feeders += writers
                products.append(_product(a[1], step.b, c[1], step))
        return feeders, products

    def sunk(self) -> list[ProductStep]:
        """Remove the products that can run after the loop, and return them in batched form."""
        products = []
        for step in self._small_products():
            a, b, steps = self._over_iterations(step.a, 1), self._over_iterations(step.b, 0), self._body.steps
            operands = {step.a.buffer, step.b.buffer}
            total, buffer = Step([step.c], [step.c]), step.c.buffer
            others = (s for s in steps if not (isinstance(s, ProductStep) and s.add and s.c.buffer is buffer))
            is_total = step.add and not (buffer in self._own or buffer in self.stacks or buffer in self._swapped)
            is_final = all(operands.isdisjoint(later.writes) for later in steps[steps.index(step) :])
            if a and b and len(operands) == 2 and is_total and is_final and not any(map(total.conflicts, others)):
                self._keep(step.a.buffer, a[0])
                self._keep(step.b.buffer, b[0])
                steps.remove(step)
                products.append(_product(a[1], b[1], step.c, step))
        return products


def _product(a: View, b: View, c: View, like: ProductStep) -> ProductStep:
    product = ProductStep(a, b, c, like.add)
    product.line = like.line
    return product
