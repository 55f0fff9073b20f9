"""A table whose rows are spread over the ranks."""

from __future__ import annotations

import contextlib
import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ._cuda import Allocation, Gpu
from ._keys import Indices, check_bounds, elements_of, row_key, rows_of
from ._libraries import library_of
from ._operands import OnGpu, OnHost
from ._tensor import BFLOAT16, Tensor, dtype_name, storage
from ._window import (
    ACCUMULATE,
    FETCH_AND_OP,
    GET,
    MAY_COUNT_BACK,
    NARROW_INDICES,
    PUT,
    Addresses,
    Window,
    addresses_of,
)

# Other ranks may use an array for as long as it is open, whether or not this one still refers to it.
_OPEN: set[Array] = set()


class _HostMemory:
    """Memory that the host's other ranks can map, for as long as this object lives."""

    def __init__(self, size: int) -> None:
        buffer = MPI.Alloc_mem(max(size, 1))
        weakref.finalize(self, lambda: None if MPI.Is_finalized() else MPI.Free_mem(buffer)).atexit = False
        buffer[:] = 0
        self.address = buffer.address


def _gpu_named(device: str) -> Gpu | None:
    kind, _, number = device.partition(":")
    if device != "cpu" and not (device == "cuda" or (kind == "cuda" and number.isdigit())):
        raise ValueError(f'the device is "cpu", "cuda" or "cuda:N", not {device!r}')
    return None if device == "cpu" else Gpu(int(number) if number else None)


class Array:
    """An array of zeros, whose rows the ranks of `comm` hold in equal blocks. Any rank can index all of it, as in NumPy.

    Making one, `barrier` and `close` are collective. No other call needs another rank to take part.
    """

    def __init__(
        self, shape: int | Sequence[int], dtype: Any = "float64", *, comm: MPI.Intracomm = MPI.COMM_WORLD, device: str = "cpu"
    ) -> None:
        # A rank that left alone would leave the others waiting.
        problem: Exception | None = None
        try:
            self._allocate(shape, dtype, comm, str(device))
        except (TypeError, ValueError, OverflowError, MemoryError, RuntimeError) as error:
            problem = error
        reports = comm.allgather(problem or (self.shape, self.dtype))
        for rank, report in enumerate(reports):
            if problem or isinstance(report, Exception):
                raise problem or RuntimeError(f"rank {rank} cannot make its part of the array: {report}")
        if len(set(reports)) > 1:
            raise ValueError(f"the ranks ask for different arrays: {sorted(set(reports))}")

        self._width, self._op = math.prod(self.shape[1:]), MPI.LOR if self.dtype == "bool" else MPI.SUM
        self._context = self._gpu or contextlib.nullcontext()
        unit = max(self._width * storage(self.dtype).itemsize, 1)
        with self._context:
            win = MPI.Win.Create(MPI.buffer.fromaddress(self._local.address, self._local.nbytes), unit, comm=comm)
        win.Set_errhandler(MPI.ERRORS_RETURN)
        self.window = Window(win)
        """The window, in a `Lock_all` epoch. Its displacements count rows."""
        self._comm = comm.Dup()
        win.Lock_all(MPI.MODE_NOCHECK)
        _OPEN.add(self)

    def _allocate(self, shape: int | Sequence[int], dtype: Any, comm: MPI.Intracomm, device: str) -> None:
        self.shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
        self.dtype = dtype_name(dtype)
        """The name of its elements' type, such as "float32" or "bfloat16"."""
        if not self.shape or min(self.shape) < 0:
            raise ValueError(f"an array needs at least one axis, and none of negative length: {self.shape}")
        self._gpu, block = _gpu_named(device), -(-self.shape[0] // comm.size)
        self.local_rows = range(self.shape[0])[comm.rank * block : (comm.rank + 1) * block]
        """The numbers of this rank's rows."""
        own = (len(self.local_rows), *self.shape[1:])
        size = math.prod(own) * storage(self.dtype).itemsize
        if size >= 2**63:
            raise MemoryError(f"{size} bytes do not fit the address space")
        memory = _HostMemory(size) if self._gpu is None else Allocation(self._gpu, size, zeroed=True)
        self._local = Tensor(memory, memory.address, own, self.dtype, self._gpu)

    @property
    def local(self) -> Any:
        """This rank's rows, without a copy: NumPy's array, or on a GPU and for bfloat16 a `Tensor`."""
        return self._local if self._gpu or self.dtype == BFLOAT16 else self._local.to_host()

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"rsrdma.Array({self.shape}, {self.dtype!r}, device={'cuda' if self._gpu else 'cpu'!r})"

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("the rows of other ranks can only be copied")
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        """A copy of what `key` selects."""
        return self._apply(GET, key, None)

    def __setitem__(self, key: Any, values: Any) -> None:
        """Of a row that is selected twice, the last value stays."""
        self._apply(PUT, key, values)

    def add_at(self, key: Any, values: Any) -> None:
        """Adds `values` to what `key` selects, as `numpy.add.at` does, and atomically for each element."""
        self._apply(ACCUMULATE, key, values)

    def fetch_add(self, key: Any, values: Any) -> Any:
        """As `add_at`, and returns what each element held just before."""
        return self._apply(FETCH_AND_OP, key, values)

    def _apply(self, kind: int, key: Any, values: Any) -> Any:
        """Takes the usual call, whose arrays are fit as they are, and leaves any other to `_convert_and_apply`."""
        library = library_of(key.__class__, self.dtype, self._gpu and self._gpu.number)
        if library is None or library.element is None or not key.ndim:
            return self._convert_and_apply(kind, key, values)
        is_narrow, shape = key.dtype == library.int32, (*key.shape, *self.shape[1:])
        indices = library.address(key, library.int32 if is_narrow else library.int64)
        origin = 0 if kind == GET else library.address(values, library.element)
        if not indices or 0 in shape or not (kind == GET or (origin and values.shape == shape)):
            return self._convert_and_apply(kind, key, values)
        with self._context:
            result, fetched = library.empty(shape) if kind in (GET, FETCH_AND_OP) else (None, 0)
            addresses, rows = (origin, fetched, 0, indices), None if self._gpu else key
            self._start(kind, addresses, math.prod(key.shape), self._width, is_narrow, library.stream(), rows)
        return result

    def _convert_and_apply(self, kind: int, key: Any, values: Any) -> Any:
        key, rows, width = row_key(key, len(self.shape)), None, self.shape[1:]
        operands = OnHost() if self._gpu is None else OnGpu(self._gpu, self.dtype, key, values)
        indices = operands.indices(key) if isinstance(operands, OnGpu) else None
        if indices is None:
            rows = rows_of(key, len(self))
            if rows is None:
                selected, width = elements_of(key, self.shape), ()
            else:
                selected = rows
                # Otherwise the engine checks them at once.
                if self._gpu or 0 in width:
                    check_bounds(rows, len(self))
            indices = operands.take(selected, "int32" if selected.itemsize == 4 else "int64")
        shape = indices.shape + width
        origin = None if kind == GET else operands.values(values, shape, self.dtype, "unsafe" if kind == PUT else "same_kind")
        result, view = operands.result(shape, self.dtype) if kind in (GET, FETCH_AND_OP) else (None, None)

        addresses, is_narrow = addresses_of(origin, view, None, indices), indices.dtype == "int32"
        with self._context:
            self._start(kind, addresses, math.prod(indices.shape), math.prod(width), is_narrow, operands.stream, rows)
        if isinstance(operands, OnGpu) and operands.must_wait and self._gpu:
            self._gpu.synchronize(operands.stream)
        return result[()] if isinstance(result, np.ndarray) and not shape else result

    def _start(
        self, kind: int, addresses: Addresses, count: int, width: int, is_narrow: bool, stream: int | None, rows: Indices | None
    ) -> None:
        """Without a stream, it also completes the call. `rows` are its indices, if an error is to name one."""
        try:
            self.window._rows(kind, MAY_COUNT_BACK | NARROW_INDICES * is_narrow, addresses, count, width, self.dtype, self._op, stream)
        except MPI.Exception:
            if rows is not None:
                check_bounds(rows, len(self))
            raise
        if stream is None:
            self.window.win.Flush_local_all()

    def barrier(self) -> None:
        """Waits for all ranks. Then every earlier update, and every store to `local`, shows everywhere."""
        if self not in _OPEN:
            raise ValueError("the array has been closed")
        win = self.window.win
        try:
            if self._gpu:
                self._gpu.synchronize()
            win.Flush_all()
        except MPI.Exception as error:
            if error.Get_error_class() != MPI.ERR_RMA_RANGE:
                raise
            raise IndexError(f"an index on the GPU was out of bounds for axis 0 with size {len(self)}") from error
        finally:
            win.Sync()
            self._comm.Barrier()
            win.Sync()

    def close(self) -> None:
        """Ends all access by index. Views of `local` keep their memory."""
        if self not in _OPEN:
            return
        try:
            self.barrier()
        finally:
            _OPEN.remove(self)
            self.window.win.Unlock_all()
            self.window.win.Free()
            self._comm.Free()

    def __enter__(self) -> Array:  # noqa: PYI034 (`Self` needs Python 3.11)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception the other ranks may never come.
        if kind is None:
            self.close()
