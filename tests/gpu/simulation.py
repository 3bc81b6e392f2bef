"""A stand-in for CuPy without a device. Its kernels run on the CPU.

It is as strict as CuPy about mixing with NumPy's arrays and about what may happen during a capture, and it counts
what a test cannot otherwise see.
"""

import collections
import ctypes
import os
import types
import weakref

import cupy
import numpy as np
from gpu import kernels

from flatgrad.ad.numpy.handle import TracedArray

__name__ = "cupy.simulation"  # so that flatgrad takes this for a library's code, and not the user's
backwards = not os.environ.get("FLATGRAD_FORWARDS")  # the order of blocks, warps and lanes
counts = collections.Counter()  # of reads, launches and replays
_streams, _pool = [], collections.defaultdict(list)


def require_no_capture(what):
    assert get_current_stream().captured is None, f"{what} during a capture"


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


def _through(function, args, kwargs, source=None):
    require_no_capture("an array operation")
    result = function(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})
    target = kwargs.get("out")
    return target[0] if type(target) is tuple else _device(result, args[0] if source is None and args else source)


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
        return _through(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function in (np.asarray, np.array):
            return asarray(*args, **kwargs)
        return _through(function, args, kwargs) if set(types) == {ndarray} else NotImplemented

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._array, name)
        if not callable(found):
            return _device(found, self)

        def method(self, *args, **kwargs):
            return _through(found, args, kwargs, self)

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
        require_no_capture("a read")
        counts["reads"] += 1
        return self._array.copy()

    def set(self, host):
        require_no_capture("a write")
        counts["writes"] += 1
        assert (host.shape, host.dtype) == (self.shape, self.dtype)
        self._array[...] = host

    def item(self):
        return self.get().item()

    def __getitem__(self, index):
        """As in CuPy, a single element is a view."""
        index = _plain(index if type(index) is tuple else (index,), strict=False)
        return _device(self._array[index if any(entry is ... for entry in index) else (*index, ...)], self)

    def __setitem__(self, index, value):
        self._array[_plain(index, strict=False)] = _plain(value)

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
        return _through(getattr(np, name), args, kwargs)

    function.__name__ = name
    return globals().setdefault(name, function)


def is_available():
    return True


def asarray(x, dtype=None, **options):
    return _device(np.asarray(x._array, dtype, **options) if isinstance(x, ndarray) else np.array(x, dtype))


def empty(shape, dtype=float):
    """Filled with bytes that are NaN, -1 and a bad address."""
    require_no_capture("an allocation")
    if np.prod(shape) > 2**28:
        raise MemoryError("out of memory on the simulated device")
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    free = _pool[size]  # as in CuPy's pool, freed memory is given out again
    memory = free.pop() if free else bytearray(size)
    whole = np.frombuffer(memory, "u1")
    whole.fill(255)
    if size < 2**24:
        weakref.finalize(whole, free.append, memory)
    return _device(whole.view(dtype).reshape(shape))


class Stream:
    done = True

    def __init__(self, non_blocking=False):
        self.ptr, self.captured = id(self), None

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *_):
        _streams.pop()

    def submit(self, work):
        work() if self.captured is None else self.captured.append(work)

    def begin_capture(self):
        assert self is not _streams[0], "the default stream cannot be captured"
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None
        return types.SimpleNamespace(launch=lambda: [counts.update(["replays"]), *(work() for work in captured)])

    def synchronize(self):
        pass


def stream_at(ptr):
    return next(stream for stream in _streams if stream.ptr == ptr)


def get_current_stream():
    return _streams[-1]


_streams.append(Stream())
cuda = types.SimpleNamespace(
    Stream=Stream,
    get_current_stream=get_current_stream,
    runtime=types.SimpleNamespace(getDevice=lambda: 0),
    UnownedMemory=lambda ptr, size, owner, device_id: types.SimpleNamespace(ptr=ptr, size=size),
    MemoryPointer=lambda memory, offset: types.SimpleNamespace(ptr=memory.ptr + offset, size=memory.size - offset),
)


class RawModule:
    def __init__(self, code, options):
        self._kernels = kernels.built(code, options)
        counts["modules"] += 1

    def get_function(self, name):
        kernel = self._kernels[name]

        def launch(grid, block, args):
            assert len(args) == kernel.parameters <= 512 and all(type(arg) is np.uint64 for arg in args)
            assert 1 <= grid[0] < 2**31 and 1 <= block[0] <= kernel.most_threads
            counts["launches"] += 1

            def work():
                hangs = kernel.run(grid[0], block[0], (ctypes.c_uint64 * len(args))(*args), backwards)
                assert not hangs, "not all threads reach a barrier or a shuffle"

            get_current_stream().submit(work)

        return launch
