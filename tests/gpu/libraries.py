"""The parts of the driver, cuBLAS, cuSOLVER and cuFFT that flatgrad calls, on NumPy and SciPy.

Signatures and argument checks follow NVIDIA's documentation. Matrices are stored by columns. Like the real
libraries, each submits its work to the stream that it was last given.
"""

import ctypes
import functools
import re

import numpy as np
import scipy.linalg
from gpu import simulation

DTYPES = {"S": "f4", "D": "f8", "C": "c8", "Z": "c16"}


def memory(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def matrix(dtype, address, rows, columns, leading):
    assert leading >= rows
    flat = memory(address, leading * (columns - 1) + rows, dtype)
    return np.lib.stride_tricks.as_strided(flat, (rows, columns), (flat.itemsize, leading * flat.itemsize))


def turned(a, form):
    return [a, a.T, a.conj().T][form]


class Library:
    """Its methods get plain values for ctypes' numbers, and the object itself for a reference."""

    stream = None

    def __getattr__(self, name):
        letter, function = re.fullmatch(rf"{self.prefix}([SDCZ](?=ge|tr[s]|po))?(.*?)(?:_v2)?", name).groups()
        method = functools.partial(getattr(type(self), function), self)

        def call(*args):
            args = [getattr(a, "_obj", a.value if isinstance(a, ctypes._SimpleCData) else a) for a in args]
            if not letter or function.endswith("bufferSize"):
                return method(*args) or 0
            assert args[0] == 1 and self.is_ready
            simulation.counts[self.prefix] += 1
            self.stream.submit(lambda: method(DTYPES[letter], *args[1:]))
            return 0

        return call

    def Create(self, handle):
        simulation.require_no_capture("a new handle")
        handle.value = 1

    def SetStream(self, handle, stream):
        self.stream = simulation.stream_at(stream)


class Cublas(Library):
    prefix, is_ready = "cublas", False

    def SetStream(self, handle, stream):
        self.stream, self.is_ready = simulation.stream_at(stream), False

    def SetWorkspace(self, handle, workspace, size):
        self.is_ready = size > 0

    def gemm(self, t, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        a, b = matrix(t, a, *((k, m) if ta else (m, k)), lda), matrix(t, b, *((n, k) if tb else (k, n)), ldb)
        c, alpha, beta = matrix(t, c, m, n, ldc), np.frombuffer(alpha, t, 1), np.frombuffer(beta, t, 1)
        c[...] = alpha * (turned(a, ta) @ turned(b, tb)) + (beta * c if beta else 0)

    def gemmStridedBatched(self, t, ta, tb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, count):
        for i in range(0, count * np.dtype(t).itemsize, np.dtype(t).itemsize):
            self.gemm(t, ta, tb, m, n, k, alpha, a + i * sa, lda, b + i * sb, ldb, beta, c + i * sc, ldc)

    def gemmBatched(self, t, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, count):
        for x, y, z in zip(*(memory(p, count, "u8").tolist() for p in (a, b, c)), strict=True):
            assert (x | y | z) % 16 == 0
            self.gemm(t, ta, tb, m, n, k, alpha, x, lda, y, ldb, beta, z, ldc)

    def trsm(self, t, right, upper, form, unit, m, n, alpha, a, lda, b, ldb):
        size, b = n if right else m, matrix(t, b, m, n, ldb)
        solve = scipy.linalg.get_blas_funcs("trsm", dtype=t)
        b[...] = solve(np.frombuffer(alpha, t, 1)[0], matrix(t, a, size, size, lda), b, right, not upper, form, unit)

    def trsv(self, t, upper, form, unit, n, a, lda, x, step):
        assert step == 1
        self.trsm(t, 0, upper, form, unit, n, 1, np.ones(1, t), a, lda, x, n)

    def trsmBatched(self, t, right, upper, form, unit, m, n, alpha, a, lda, b, ldb, count):
        for x, y in zip(*(memory(p, count, "u8").tolist() for p in (a, b)), strict=True):
            self.trsm(t, right, upper, form, unit, m, n, alpha, x, lda, y, ldb)

    def getrfBatched(self, t, n, a, lda, exchanges, info, count):
        for i, x in enumerate(memory(a, count, "u8").tolist()):
            Cusolver().getrf(t, n, n, x, lda, 1, exchanges + 4 * n * i, info + 4 * i)


class Cusolver(Library):
    prefix, is_ready = "cusolverDn", True

    def potrf_bufferSize(self, handle, first, n, a, lda, length):
        length.value = n

    getrf_bufferSize = potrf_bufferSize

    def CreateParams(self, options):
        options.value = 2

    def DestroyParams(self, options):
        pass

    def XsyevBatched_bufferSize(self, handle, options, job, upper, n, t, a, lda, tw, w, tc, on_device, on_host, count):
        on_device.value, on_host.value = n * count, 8

    def Xsyevd_bufferSize(self, *arguments):
        self.XsyevBatched_bufferSize(*arguments, 1)

    def XsyevBatched(self, handle, options, job, upper, n, t, a, lda, tw, w, tc, work, size, host, room, info, count):
        """It promises no phase, so each vector gets another."""
        assert self.stream.captured is None and (options, tc) == (2, t)
        assert work and size >= n * count and len(host) >= room >= 8
        t, tw = (np.dtype({0: "f4", 1: "f8", 4: "c8", 5: "c16"}[kind]) for kind in (t, tw))
        simulation.counts[self.prefix] += 1
        for k in range(count):
            own = matrix(t, a + k * n * lda * t.itemsize, n, n, lda)
            memory(info, count, "i4")[k] = failed = np.isnan(own).any()
            values, vectors = np.linalg.eigh(np.eye(n) if failed else own, "U" if upper else "L")
            memory(w, n * count, tw)[k * n :][:n] = values
            own[...] = job * vectors * (np.exp(1j * np.arange(n)) if t.kind == "c" else (-1) ** np.arange(n))

    def Xsyevd(self, *arguments):
        self.XsyevBatched(*arguments, 1)

    def potrf(self, t, upper, n, a, lda, work, length, info):
        assert work and length >= n
        a, factorise = matrix(t, a, n, n, lda), scipy.linalg.get_lapack_funcs("potrf", dtype=t)
        a[...], memory(info, 1, "i4")[0] = factorise(a, lower=not upper, clean=False)

    def potrfBatched(self, t, upper, n, a, lda, info, count):
        for i, x in enumerate(memory(a, count, "u8").tolist()):
            self.potrf(t, upper, n, x, lda, 1, n, info + 4 * i)

    def getrf(self, t, m, n, a, lda, work, exchanges, info):
        a = matrix(t, a, m, n, lda)
        a[...], rows, memory(info, 1, "i4")[0] = scipy.linalg.get_lapack_funcs("getrf", dtype=t)(a)
        memory(exchanges, n, "i4")[:] = rows + 1


class Cufft(Library):
    prefix = "cufft"

    def __init__(self):
        self.plans = []

    def PlanMany(self, plan, rank, n, inembed, istride, idist, onembed, ostride, odist, kind, batch):
        simulation.require_no_capture("a new plan")
        assert (rank, inembed, onembed) == (1, None, None)
        plan.value = len(self.plans)
        self.plans.append((kind, n.value, batch))

    def Destroy(self, plan):
        pass

    def execute(self, plan, x, y, direction=None, *, kind, dtypes):
        own, n, batch = self.plans[plan]
        assert own == kind and (x | y) % np.result_type(*dtypes).itemsize == 0
        lengths = [n // 2 + 1 if np.dtype(t).kind == "c" and not direction else n for t in dtypes]
        x, y = (memory(p, batch * m, t).reshape(batch, m) for p, m, t in zip((x, y), lengths, dtypes, strict=True))

        def work():
            if direction:
                y[...] = np.fft.fft(x) if direction == -1 else np.fft.ifft(x, norm="forward")
            elif y.dtype.kind == "c":
                y[...] = np.fft.rfft(x)
            else:
                assert not x[:, [0, n // 2 * (n % 2 == 0)]].imag.any(), "the spectrum is not Hermitian"
                y[...] = np.fft.irfft(x, n, norm="forward")
                x[...] = np.nan

        simulation.counts[self.prefix] += 1
        self.stream.submit(work)

    ExecR2C = functools.partialmethod(execute, kind=0x2A, dtypes="fF")
    ExecC2R = functools.partialmethod(execute, kind=0x2C, dtypes="Ff")
    ExecC2C = functools.partialmethod(execute, kind=0x29, dtypes="FF")
    ExecD2Z = functools.partialmethod(execute, kind=0x6A, dtypes="dD")
    ExecZ2D = functools.partialmethod(execute, kind=0x6C, dtypes="Dd")
    ExecZ2Z = functools.partialmethod(execute, kind=0x69, dtypes="DD")


class Driver(Library):
    """A graph is a list of functions. A condition is the address of a word, which shim.h's kernels write."""

    prefix = "cu"

    def __init__(self):
        self.graphs, self.conditions = {}, {}

    def CtxGetCurrent(self, context):
        context.value = 1

    def StreamGetCaptureInfo(self, stream, status, number, graph, last, count):
        captured = simulation.stream_at(stream).captured
        self.graphs[id(captured)], graph.value, count.value = captured, id(captured), len(captured)

    def GraphConditionalHandleCreate(self, handle, graph, context, default, flags):
        word = ctypes.c_uint(default)
        handle.value = ctypes.addressof(word)
        self.conditions[handle.value] = word, graph

    def GraphAddNode(self, node, graph, last, count, parameters):
        assert ctypes.sizeof(parameters) == 256 and (parameters.type, parameters.count) == (13, 1)
        (word, owner), body, repeats = self.conditions.pop(parameters.handle), [], parameters.kind == 1
        assert owner == graph and count == len(self.graphs[graph])
        self.graphs[id(body)], parameters.bodies = body, ctypes.pointer(ctypes.c_void_p(id(body)))

        def run():
            while word.value:
                for work in body:
                    work()
                if not repeats:
                    break

        self.graphs[graph].append(run)

    def StreamUpdateCaptureDependencies(self, stream, nodes, count, flags):
        assert (count, flags) == (1, 1)

    def StreamBeginCaptureToGraph(self, stream, graph, nodes, edges, count, mode):
        simulation.stream_at(stream).captured = self.graphs[graph]

    def StreamEndCapture(self, stream, graph):
        simulation.stream_at(stream).captured = None


@functools.cache
def load(name):
    return {"cuda": Driver, "cublas": Cublas, "cusolver": Cusolver, "cufft": Cufft}[name]()
