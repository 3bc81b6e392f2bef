"""A stand-in for CuPy without a device. Its kernels run on the CPU.

Each operation on arrays is replayed on the real CuPy, and refused if that refuses it. The simulation also refuses what
may not happen during a capture, and it counts what a test cannot otherwise see.
"""

import collections
import ctypes
import operator
import os
import types
import weakref

import cupy
import numpy as np
from gpu import generators, kernels, replay

from flatgrad.ad.numpy.handle import TracedArray

__name__ = "cupy.simulation"  # so that flatgrad takes this for a library's code, and not the user's
backwards = not os.environ.get("FLATGRAD_FORWARDS")  # the order of blocks, warps and lanes
counts = collections.Counter()  # of reads, launches and replays
fault = 0  # the status that the device is left with by the next kernel, such as 700 for a bad address
_streams, _pool, _status = [], collections.defaultdict(list), [0]
CAPTURE_INVALIDATED, _ALIGNMENT = 901, 512


def require_no_capture(what):
    assert all(stream.captured is None for stream in _streams), f"{what} during a capture"


def _wait(what):
    """A fault shows in each later call that waits for the device."""
    require_no_capture(what)
    if _status[0]:
        raise cupy.cuda.runtime.CUDARuntimeError(_status[0])


def reset():
    counts.clear()
    _status[0] = 0


def _real(x):
    if isinstance(x, tuple | list):
        return type(x)(map(_real, x))
    return replay.hollow(x._array) if isinstance(x, ndarray) else x


def _replay(function, args, kwargs):
    return replay.replayed(lambda: function(*_real(args), **{key: _real(value) for key, value in kwargs.items()}))


def _like(result, real):
    """What the real CuPy has made without a device is a view, or no array."""
    if isinstance(real, cupy.ndarray) and real.size:
        assert (result.shape, result.dtype, result.data.ptr) == (real.shape, real.dtype, real.data.ptr)
    elif real is None and isinstance(result, ndarray):
        require_no_capture("an array operation")
    return result


def _plain(x, strict=True):
    if isinstance(x, tuple | list):
        return type(x)(_plain(item, strict) for item in x)
    if strict and isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(x, TracedArray):
        raise TypeError(f"Unsupported type {type(x)}")
    return x._array if isinstance(x, ndarray) else x


def _device(x, source=None):
    """As in CuPy, a view of the ``source`` has the array that owns their memory as its base."""
    if isinstance(x, tuple | list):
        items = [_device(item, source) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    if not isinstance(x, np.ndarray | np.generic):
        return x
    array = object.__new__(ndarray)
    array._array = np.asarray(x)
    if isinstance(source, ndarray) and np.may_share_memory(array._array, source._array):
        array.base = source if source.base is None else source.base
    return array


def _through(function, real, args, kwargs):
    """``function`` is NumPy's, and ``real`` is what a user with CuPy's arrays would have called."""
    plain, options = _plain(args), {key: _plain(value) for key, value in kwargs.items()}
    expected, result, target = _replay(real, args, kwargs), function(*plain, **options), kwargs.get("out")
    if target is not None:
        return _like(target[0] if type(target) is tuple else target, expected)
    return _like(_device(result, args[0] if args else None), expected)


class _Ufunc:
    def __init__(self, name):
        self._own, self._real, self.__name__ = getattr(np, name), getattr(cupy, name), name
        self.types = self._real.types

    def __call__(self, *args, **kwargs):
        if any(isinstance(x, TracedArray) for x in args):  # CuPy hands the call to such an operand
            return self._own(*args, **kwargs)
        replay.require_loop(self._own, args[: self._own.nin])
        return _through(self._own, self._real, args, kwargs)

    def at(self, *args):
        _through(self._own.at, self._real.at, args, {})


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __array_priority__ = 100
    __cuda_array_interface__ = property(lambda self: self._array.__array_interface__)
    device, base = types.SimpleNamespace(id=0), None

    def __init__(self, shape, dtype, memptr):
        assert np.prod(shape, dtype=int) * np.dtype(dtype).itemsize <= memptr.size
        self._array = np.frombuffer((ctypes.c_char * memptr.size).from_address(memptr.ptr), dtype).reshape(shape)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if getattr(np, ufunc.__name__, None) is ufunc and not hasattr(cupy, ufunc.__name__):
            return NotImplemented
        if any(hasattr(x, "__array_ufunc__") and not isinstance(x, ndarray | np.ndarray) for x in inputs):
            return NotImplemented
        if method == "at" and isinstance(inputs[1], tuple | list):  # as up to CuPy 14.2
            return NotImplemented
        if method == "__call__" and hasattr(cupy, ufunc.__name__):
            replay.require_loop(ufunc, inputs)
        return _through(getattr(ufunc, method), getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function in (np.asarray, np.array):
            return asarray(*args, **kwargs)
        return _through(function, function, args, kwargs) if set(types) == {ndarray} else NotImplemented

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(cupy.ndarray, name):
            raise AttributeError(name)
        found = getattr(self._array, name)
        if not callable(found):
            return _device(found, self)

        def method(self, *args, **kwargs):
            return _through(getattr(np.ndarray, name), getattr(cupy.ndarray, name), (self, *args), kwargs)

        method.__name__ = name
        return types.MethodType(method, self)

    @property
    def flags(self):
        own = self._array.flags
        return types.SimpleNamespace(c_contiguous=own.c_contiguous, f_contiguous=own.f_contiguous)

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self._array.ctypes.data)

    def get(self):
        _wait("a read")
        counts["reads"] += 1
        return self._array.copy()

    def set(self, host):
        _wait("a write")
        _replay(cupy.ndarray.set, (self, host), {})
        counts["writes"] += 1
        assert (host.shape, host.dtype) == (self.shape, self.dtype)
        self._array[...] = host

    def item(self):
        return self.get().item()

    def __getitem__(self, index):
        """As in CuPy, a single element is a view."""
        expected = _replay(operator.getitem, (self, index), {})
        index = _plain(index if type(index) is tuple else (index,), strict=False)
        part = self._array[index if any(entry is ... for entry in index) else (*index, ...)]
        return _like(_device(part, self), expected)

    def __setitem__(self, index, value):
        require_no_capture("an array operation")
        _replay(operator.setitem, (self, index, value), {})
        self._array[_plain(index, strict=False)] = _plain(value, strict=np.ndim(_plain(value, False)) > 0)

    def __len__(self):
        return len(self._array)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __str__(self):
        return str(self.get())


def __getattr__(name):
    """The functions that CuPy shares with NumPy. They take neither NumPy's arrays nor traced ones."""
    if not callable(getattr(np, name, None)) or not hasattr(cupy, name):
        raise AttributeError(name)

    def function(*args, **kwargs):
        return _through(getattr(np, name), getattr(cupy, name), args, kwargs)

    function.__name__ = name
    return globals().setdefault(name, _Ufunc(name) if isinstance(getattr(cupy, name), cupy.ufunc) else function)


def is_available():
    return True


def asarray(x, dtype=None, **options):
    require_no_capture("an upload")
    _replay(cupy.asarray, (x, dtype), options)
    return _device(np.asarray(x._array, dtype, **options) if isinstance(x, ndarray) else np.array(x, dtype))


def empty(shape, dtype=float):
    """Filled with bytes that are NaN, -1 and a bad address."""
    require_no_capture("an allocation")
    if np.prod(shape) > 2**28:
        raise MemoryError("out of memory on the simulated device")
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    free = _pool[size]  # as in CuPy's pool, freed memory is given out again
    memory = free.pop() if free else bytearray(size + _ALIGNMENT)
    whole = np.frombuffer(memory, "u1", size, -np.frombuffer(memory, "u1").ctypes.data % _ALIGNMENT)
    whole.fill(255)
    if size < 2**24:
        weakref.finalize(whole, free.append, memory)
    return _device(whole.view(dtype).reshape(shape))


class Stream:
    """Work is done as it is submitted. A library sets ``is_invalidated`` if it refuses a call during a capture."""

    done = property(lambda self: _query(self.ptr) == 0)

    def __init__(self, non_blocking=False):
        self.ptr, self.captured, self.is_invalidated = id(self), None, False

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *_):
        _streams.pop()

    def submit(self, work):
        if self.captured is not None:
            assert self is get_current_stream(), "work for the graph around the one that is being captured"
            return self.captured.append(work)
        require_no_capture("work on another stream")
        work()

    def begin_capture(self):
        assert self is not _streams[0], "the default stream cannot be captured"
        assert self.captured is None
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None
        if self.is_invalidated:
            raise cupy.cuda.runtime.CUDARuntimeError(CAPTURE_INVALIDATED)

        def launch():
            require_no_capture("the launch of a graph")
            counts["replays"] += 1
            for work in captured:
                work()

        return types.SimpleNamespace(launch=launch)

    def synchronize(self):
        _wait("a wait")


def _query(stream):
    require_no_capture("a query")
    return _status[0]


def stream_at(ptr):
    return next(stream for stream in _streams if stream.ptr == ptr)


def get_current_stream():
    return _streams[-1]


_streams.append(Stream())
cuda = types.SimpleNamespace(
    Stream=Stream,
    get_current_stream=get_current_stream,
    runtime=types.SimpleNamespace(getDevice=lambda: 0, streamQuery=_query),
    UnownedMemory=lambda ptr, size, owner, device_id: types.SimpleNamespace(ptr=ptr, size=size),
    MemoryPointer=lambda memory, offset: types.SimpleNamespace(ptr=memory.ptr + offset, size=memory.size - offset),
)

random = generators


class RawModule:
    def __init__(self, code, options):
        require_no_capture("a new module")
        self._kernels = kernels.built(code, options)
        counts["modules"] += 1

    def get_function(self, name):
        kernel = self._kernels[name]

        def launch(grid, block, args):
            assert len(args) == kernel.parameters <= 512 and all(type(arg) is np.uint64 for arg in args)
            assert 1 <= grid[0] < 2**31 and 1 <= block[0] <= kernel.most_threads
            counts["launches"] += 1

            def work():
                found = kernel.run(grid[0], block[0], (ctypes.c_uint64 * len(args))(*args), backwards)
                assert not found, f"{name}: {kernels.FAULTS[found]}"
                _status[0] = _status[0] or fault

            get_current_stream().submit(work)

        return launch
