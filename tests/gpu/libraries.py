"""The parts of the driver, cuBLAS, cuSOLVER and cuFFT that flatgrad calls, on NumPy and SciPy.

The parameters have the names that NVIDIA's headers give them, in lower case, and test_headers.py holds them to those.
Matrices are stored by columns. Like the real libraries, each submits its work to the stream that it was last given.
"""

import ctypes
import functools
import re

import numpy as np
import scipy.linalg
from gpu import simulation

DTYPES = {"S": "f4", "D": "f8", "C": "c8", "Z": "c16"}
DATA_TYPES = {0: np.dtype("f4"), 1: np.dtype("f8"), 4: np.dtype("c8"), 5: np.dtype("c16")}
HANDLE, FAILED = 1, 13


def memory(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def addresses(address, count):
    return memory(address, count, "u8").tolist()


def matrix(dtype, address, rows, columns, leading):
    assert leading >= rows
    flat = memory(address, leading * (columns - 1) + rows, dtype)
    return np.lib.stride_tricks.as_strided(flat, (rows, columns), (flat.itemsize, leading * flat.itemsize))


def turned(a, form):
    return [a, a.T, a.conj().T][form]


class Library:
    """Its methods get plain values for ctypes' numbers, and the object itself for a reference. One whose first
    parameter is ``t`` stands for four functions, and gets their dtype there."""

    stream = None
    refuses_capture = False

    def split(self, symbol):
        """The function's dtype prefix, if any, and the name of its method here."""
        return re.fullmatch(rf"{self.prefix}([SDCZ](?=ge|tr[s]|po))?(.*?)(?:_v2)?", symbol).groups()

    def __getattr__(self, name):
        letter, function = self.split(name)
        method = functools.partial(getattr(type(self), function), self, *[DTYPES.get(letter)] * bool(letter))

        def call(*args):
            args = [getattr(a, "_obj", a.value if isinstance(a, ctypes._SimpleCData) else a) for a in args]
            if not letter or function.endswith("bufferSize"):
                return method(*args) or 0
            assert args[0] == HANDLE and self.is_ready
            return self.submit(lambda: method(*args))

        return call

    def submit(self, work):
        if self.refuses_capture and self.stream.captured is not None:
            self.stream.is_invalidated = True
            return FAILED
        simulation.counts[self.prefix] += 1
        self.stream.submit(work)
        return 0


class Cublas(Library):
    prefix, is_ready = "cublas", False

    def Create(self, handle):
        simulation.require_no_capture("a new handle")
        handle.value = HANDLE

    def SetStream(self, handle, streamid):
        self.stream, self.is_ready = simulation.stream_at(streamid), False

    def SetWorkspace(self, handle, workspace, workspacesizeinbytes):
        assert workspace % 256 == 0
        self.is_ready = workspacesizeinbytes > 0

    def gemm(self, t, handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        a, b = matrix(t, a, *((k, m) if transa else (m, k)), lda), matrix(t, b, *((n, k) if transb else (k, n)), ldb)
        c, alpha, beta = matrix(t, c, m, n, ldc), np.frombuffer(alpha, t, 1), np.frombuffer(beta, t, 1)
        c[...] = alpha * (turned(a, transa) @ turned(b, transb)) + (beta * c if beta else 0)

    def gemmStridedBatched(
        self, t, handle, transa, transb, m, n, k, alpha,
        a, lda, stridea, b, ldb, strideb, beta, c, ldc, stridec, batchcount,
    ):  # fmt: skip
        for i in range(0, batchcount * np.dtype(t).itemsize, np.dtype(t).itemsize):
            x, y, z = a + i * stridea, b + i * strideb, c + i * stridec
            self.gemm(t, handle, transa, transb, m, n, k, alpha, x, lda, y, ldb, beta, z, ldc)

    def gemmBatched(
        self, t, handle, transa, transb, m, n, k, alpha, aarray, lda, barray, ldb, beta, carray, ldc, batchcount
    ):
        for x, y, z in zip(*(addresses(p, batchcount) for p in (aarray, barray, carray)), strict=True):
            assert (x | y | z) % 16 == 0
            self.gemm(t, handle, transa, transb, m, n, k, alpha, x, lda, y, ldb, beta, z, ldc)

    def trsm(self, t, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb):
        size, b = n if side else m, matrix(t, b, m, n, ldb)
        solve = scipy.linalg.get_blas_funcs("trsm", dtype=t)
        b[...] = solve(np.frombuffer(alpha, t, 1)[0], matrix(t, a, size, size, lda), b, side, not uplo, trans, diag)

    def trsv(self, t, handle, uplo, trans, diag, n, a, lda, x, incx):
        assert incx == 1
        self.trsm(t, handle, 0, uplo, trans, diag, n, 1, np.ones(1, t), a, lda, x, n)

    def trsmBatched(self, t, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb, batchcount):
        for x, y in zip(addresses(a, batchcount), addresses(b, batchcount), strict=True):
            self.trsm(t, handle, side, uplo, trans, diag, m, n, alpha, x, lda, y, ldb)

    def getrfBatched(self, t, handle, n, a, lda, p, info, batchsize):
        for i, x in enumerate(addresses(a, batchsize)):
            Cusolver().getrf(t, handle, n, n, x, lda, 1, p + 4 * n * i, info + 4 * i)


class Cusolver(Library):
    prefix, is_ready = "cusolverDn", True
    most_bytes = 2**31 - 1  # of the matrices of one call for eigenvectors
    Create = Cublas.Create

    def SetStream(self, handle, streamid):
        self.stream = simulation.stream_at(streamid)

    def potrf_bufferSize(self, t, handle, uplo, n, a, lda, lwork):
        lwork.value = n

    def getrf_bufferSize(self, t, handle, m, n, a, lda, lwork):
        lwork.value = n

    def CreateParams(self, params):
        params.value = 2

    def DestroyParams(self, params):
        pass

    # fmt: off
    def XsyevBatched_bufferSize(
        self, handle, params, jobz, uplo, n, datatypea, a, lda, datatypew, w, computetype,
        workspaceinbytesondevice, workspaceinbytesonhost, batchsize,
    ):
        assert batchsize == 1 or batchsize * n * lda * DATA_TYPES[datatypea].itemsize <= self.most_bytes
        workspaceinbytesondevice.value, workspaceinbytesonhost.value = n * batchsize, 8

    def Xsyevd_bufferSize(
        self, handle, params, jobz, uplo, n, datatypea, a, lda, datatypew, w, computetype,
        workspaceinbytesondevice, workspaceinbytesonhost,
    ):
        workspaceinbytesondevice.value, workspaceinbytesonhost.value = n, 8

    def XsyevBatched(
        self, handle, params, jobz, uplo, n, datatypea, a, lda, datatypew, w, computetype,
        bufferondevice, workspaceinbytesondevice, bufferonhost, workspaceinbytesonhost, info, batchsize,
    ):
        """cuSOLVER promises no phase, so each vector gets a different one."""
        assert self.stream.captured is None and (params, computetype) == (2, datatypea)
        assert bufferondevice and workspaceinbytesondevice >= n * batchsize
        assert len(bufferonhost) >= workspaceinbytesonhost >= 8
        t = DATA_TYPES[datatypea]
        assert batchsize == 1 or batchsize * n * lda * t.itemsize <= self.most_bytes
        simulation.counts[self.prefix] += 1
        for k in range(batchsize):
            own = matrix(t, a + k * n * lda * t.itemsize, n, n, lda)
            memory(info, batchsize, "i4")[k] = failed = np.isnan(own).any()
            values, vectors = np.linalg.eigh(np.eye(n) if failed else own, "U" if uplo else "L")
            memory(w, n * batchsize, DATA_TYPES[datatypew])[k * n :][:n] = values
            own[...] = jobz * vectors * (np.exp(1j * np.arange(n)) if t.kind == "c" else (-1) ** np.arange(n))

    def Xsyevd(
        self, handle, params, jobz, uplo, n, datatypea, a, lda, datatypew, w, computetype,
        bufferondevice, workspaceinbytesondevice, bufferonhost, workspaceinbytesonhost, info,
    ):
        self.XsyevBatched(
            handle, params, jobz, uplo, n, datatypea, a, lda, datatypew, w, computetype,
            bufferondevice, workspaceinbytesondevice, bufferonhost, workspaceinbytesonhost, info, 1,
        )
    # fmt: on

    def potrf(self, t, handle, uplo, n, a, lda, workspace, lwork, devinfo):
        assert workspace and lwork >= n
        a, factorise = matrix(t, a, n, n, lda), scipy.linalg.get_lapack_funcs("potrf", dtype=t)
        a[...], memory(devinfo, 1, "i4")[0] = factorise(a, lower=not uplo, clean=False)

    def potrfBatched(self, t, handle, uplo, n, aarray, lda, infoarray, batchsize):
        for i, x in enumerate(addresses(aarray, batchsize)):
            self.potrf(t, handle, uplo, n, x, lda, 1, n, infoarray + 4 * i)

    def getrf(self, t, handle, m, n, a, lda, workspace, devipiv, devinfo):
        a = matrix(t, a, m, n, lda)
        a[...], rows, memory(devinfo, 1, "i4")[0] = scipy.linalg.get_lapack_funcs("getrf", dtype=t)(a)
        memory(devipiv, n, "i4")[:] = rows + 1


class Cufft(Library):
    prefix = "cufft"

    def __init__(self):
        self.plans = []

    def PlanMany(self, plan, rank, n, inembed, istride, idist, onembed, ostride, odist, type, batch):
        simulation.require_no_capture("a new plan")
        assert (rank, inembed, onembed) == (1, None, None)
        plan.value = len(self.plans)
        self.plans.append((type, n.value, batch))

    def SetStream(self, plan, stream):
        self.stream = simulation.stream_at(stream)

    def Destroy(self, plan):
        pass

    def execute(self, plan, idata, odata, direction=None, *, kind, dtypes):
        (own, n, batch), x, y = self.plans[plan], idata, odata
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

        return self.submit(work)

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

    def CtxGetCurrent(self, pctx):
        pctx.value = 1

    def StreamGetCaptureInfo(
        self, hstream, capturestatus_out, id_out, graph_out, dependencies_out, numdependencies_out
    ):
        captured = simulation.stream_at(hstream).captured
        assert captured is not None
        self.graphs[id(captured)], graph_out.value, numdependencies_out.value = captured, id(captured), len(captured)

    def GraphConditionalHandleCreate(self, phandle_out, hgraph, ctx, defaultlaunchvalue, flags):
        word = ctypes.c_uint(defaultlaunchvalue)
        phandle_out.value = ctypes.addressof(word)
        self.conditions[phandle_out.value] = word, hgraph

    def GraphAddNode(self, phgraphnode, hgraph, dependencies, numdependencies, nodeparams):
        assert ctypes.sizeof(nodeparams) == 256 and (nodeparams.type, nodeparams.count) == (13, 1)
        (word, owner), body, repeats = self.conditions.pop(nodeparams.handle), [], nodeparams.kind == 1
        assert owner == hgraph and numdependencies == len(self.graphs[hgraph])
        self.graphs[id(body)], nodeparams.bodies = body, ctypes.pointer(ctypes.c_void_p(id(body)))

        def run():
            while word.value:
                for work in body:
                    work()
                if not repeats:
                    break

        self.graphs[hgraph].append(run)

    def StreamUpdateCaptureDependencies(self, hstream, dependencies, numdependencies, flags):
        assert (numdependencies, flags) == (1, 1)

    def StreamBeginCaptureToGraph(self, hstream, hgraph, dependencies, dependencydata, numdependencies, mode):
        stream = simulation.stream_at(hstream)
        assert stream.captured is None
        stream.captured = self.graphs[hgraph]

    def StreamEndCapture(self, hstream, phgraph):
        stream = simulation.stream_at(hstream)
        stream.captured = None
        return simulation.CAPTURE_INVALIDATED * stream.is_invalidated


@functools.cache
def load(name):
    return {"cuda": Driver, "cublas": Cublas, "cusolver": Cusolver, "cufft": Cufft}[name]()
