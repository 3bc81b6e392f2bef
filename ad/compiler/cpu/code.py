"""A program's code for the CPU: its schedule, the passes, and the text."""

import ctypes

from flatgrad.ad.compiler.cpu.outlining import outline
from flatgrad.ad.compiler.cpu.render import CpuRenderer
from flatgrad.ad.compiler.cpu.schedule import CpuSchedule
from flatgrad.ad.compiler.ir.passes import run_passes
from flatgrad.ad.compiler.kernels.program import Program
from flatgrad.ad.core.errors import SourceLine


class CpuCode:
    """``entry`` names the function in ``source``. ``checks`` and ``calls`` number what it may report or call back."""

    library: ctypes.CDLL  # once it is loaded

    def __init__(self, program: Program, vector_bytes: int) -> None:
        schedule = CpuSchedule(program, vector_bytes)
        self.checks, self.calls, self.blas = schedule.checks, schedule.calls, schedule.blas
        self.arena_size, self.vector_bytes = schedule.arena_size, vector_bytes
        self.main = run_passes(schedule.main)
        self.render()

    def render(self, lines: dict[SourceLine | None, int] | None = None) -> None:
        """With ``lines``, for profiling."""
        renderer = CpuRenderer(outline(self.main), self.vector_bytes, lines)
        self.is_profiled = lines is not None
        self.source, self.entry = renderer.source, renderer.entry
