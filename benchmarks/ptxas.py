"""What each kernel needs on an H100, as NVRTC's assembler reports it. No device is needed."""

import functools
import re
from typing import NamedTuple

from cupy.cuda import nvrtc

from flatgrad.ad.compiler.cuda.render import OPTIONS

CUPYS_OPTIONS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space")  # which it adds to any module's
nvrtc.getVersion()  # loads it now, while the name "cupy" surely means the real one


class Needs(NamedTuple):
    registers: int
    spilled: int  # bytes that a thread stores for want of registers
    shared: int  # bytes


@functools.cache
def needs(code, options=OPTIONS):
    """By the name of each kernel."""
    program = nvrtc.createProgram(code, "program.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["-arch=sm_90", "--ptxas-options=-v", *options, *CUPYS_OPTIONS])
    except nvrtc.NVRTCError as error:
        raise AssertionError(nvrtc.getProgramLog(program)) from error
    reports = re.split(r"Compiling entry function '(\w+)'", nvrtc.getProgramLog(program))[1:]
    nvrtc.destroyProgram(program)
    patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes smem"
    return {
        name: Needs(*(max(map(int, re.findall(pattern, report)), default=0) for pattern in patterns))
        for name, report in zip(reports[::2], reports[1::2], strict=True)
    }
