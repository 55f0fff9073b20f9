"""The calls of rsrdma.h, on a window of mpi4py's."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from ctypes import byref, c_char_p, c_int, c_int64, c_uint64, c_void_p
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from . import _start
from ._tensor import BFLOAT16, Tensor

PUT, GET, ACCUMULATE, FETCH_AND_OP = range(4)

# What tells rsrdma that a datatype is a 16-bit real, as in rsrdma.h.
_TAGS = {"float16": 0x66703136, BFLOAT16: 0x62663136}

NARROW_INDICES, MAY_COUNT_BACK = 1, 2

# Those of the origin, the result, the ranks and the indices.
Addresses = tuple[int, ...]

_DEVICE_HANDLE = np.dtype([("state", "u8"), ("ring", "u8"), ("rank", "i4"), ("size", "i4"), ("counters", "i4"), ("spins", "i4")])


class _Indexed(ctypes.Structure):
    """`struct rsrdma_indexed_`."""

    _fields_ = (
        *((name, c_int) for name in ("kind", "flags")),
        *((name, c_void_p) for name in ("origin", "result", "ranks", "indices")),
        *((name, c_int64) for name in ("count", "width")),
        *((name, c_void_p) for name in ("type", "op")),
    )


class _Elements(ctypes.Structure):
    _fields_ = (("start", c_int64), ("count", c_int64), ("type", c_void_p))


class _Notified(ctypes.Structure):
    """`struct rsrdma_operation_`."""

    _fields_ = (
        *((name, c_int) for name in ("kind", "rank", "counter")),
        *((name, _Elements) for name in ("origin", "result", "target")),
        ("op", c_void_p),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    for name in ("librsrdma.so", "mca_osc_rsrdma.so"):
        try:
            library = ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            continue
        library.rsrdma_win_path.restype = c_char_p
        return library
    raise RuntimeError(f"rsrdma is not loaded: {_start.why_absent}")


@functools.cache
def _datatype(dtype: str) -> MPI.Datatype:
    if dtype in _TAGS:
        return MPI.UINT16_T.Create_hvector(1, 1, _TAGS[dtype]).Commit()
    return MPI.Datatype.fromcode(np.dtype(dtype).char)


def _buffer(array: Any, stream: int | None, is_written: bool = False) -> Tensor:
    tensor = Tensor.of(array, stream or 0)
    if not tensor.is_contiguous:
        raise ValueError("a window's calls take only contiguous arrays")
    if is_written and isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError("the array for the result is read-only")
    return tensor


def addresses_of(*arrays: Tensor | None) -> Addresses:
    return tuple(0 if array is None else array.address for array in arrays)


def _as_int(number: int) -> int:
    """ctypes would cut one that is too large."""
    if c_int(number).value != number:
        raise OverflowError(f"{number} is too large for a rank or a counter")
    return number


class Window:
    """What rsrdma adds to a window: indexed calls, notified access, and the handle for kernels.

    Epochs and flushes are `win`'s own. As in mpi4py, an array must be kept, and left alone, until its operation is complete.
    With a `stream`, which is a CUDA stream's address, an operation takes its turn there.
    """

    def __init__(self, win: MPI.Win) -> None:
        self.win = win
        if _library().rsrdma_win_path(self._handle(), 0) is None:
            raise RuntimeError(f"rsrdma does not serve this window: {_start.why_absent}")

    def _handle(self) -> c_void_p:
        if self.win == MPI.WIN_NULL:
            raise ValueError("the window has been freed")
        return c_void_p(self.win.handle)

    def _call(self, name: str, *arguments: object) -> None:
        if error := getattr(_library(), f"rsrdma_{name}")(*arguments):
            raise MPI.Exception(error)

    def _issue(self, name: str, call: ctypes.Structure, stream: int | None) -> None:
        if stream is None:
            self._call(name, byref(call), self._handle())
        else:
            self._call(f"{name}_on_stream", byref(call), self._handle(), c_void_p(stream))

    def path(self, rank: int) -> str:
        """How this rank reaches `rank`: "mapped", "sm" or "ofi"."""
        path: bytes | None = _library().rsrdma_win_path(self._handle(), _as_int(rank))
        if path is None:
            raise ValueError(f"the window has no rank {rank}")
        return path.decode()

    def _rows(
        self, kind: int, flags: int, addresses: Addresses, count: int, width: int, dtype: str, op: MPI.Op, stream: int | None
    ) -> None:
        self._issue("indexed", _Indexed(kind, flags, *addresses, count, width, _datatype(dtype).handle, op.handle), stream)

    def _indexed(self, kind: int, values: Any, result: Any, indices: Any, ranks: Any, op: MPI.Op, stream: int | None) -> None:
        where, owners = _buffer(indices, stream), None if ranks is None else _buffer(ranks, stream)
        if where.dtype != "int64" or (owners is not None and (owners.dtype, owners.shape) != ("int32", where.shape)):
            raise TypeError("indices must be int64, and any ranks as many int32")
        origin = None if values is None else _buffer(values, stream)
        fetched = None if result is None else _buffer(result, stream, is_written=True)
        kinds = {(rows.shape, rows.dtype) for rows in (origin, fetched) if rows is not None}
        (shape, dtype), axes = kinds.pop(), len(where.shape)
        if kinds or shape[:axes] != where.shape:
            raise ValueError("values and results must be alike, with one row for each index")
        addresses = addresses_of(origin, fetched, owners, where)
        self._rows(kind, 0, addresses, math.prod(where.shape), math.prod(shape[axes:]), dtype, op, stream)

    def get_indexed(self, result: Any, indices: Any, ranks: Any = None, *, stream: int | None = None) -> None:
        """Starts to get a row for each index.

        The indices count the rows of all ranks, in the order of the ranks. With `ranks`, they are displacements there.
        """
        self._indexed(GET, None, result, indices, ranks, MPI.OP_NULL, stream)

    def put_indexed(self, values: Any, indices: Any, ranks: Any = None, *, stream: int | None = None) -> None:
        self._indexed(PUT, values, None, indices, ranks, MPI.OP_NULL, stream)

    def accumulate_indexed(
        self, values: Any, indices: Any, ranks: Any = None, *, op: MPI.Op = MPI.SUM, stream: int | None = None
    ) -> None:
        self._indexed(ACCUMULATE, values, None, indices, ranks, op, stream)

    def fetch_and_op_indexed(
        self, values: Any, result: Any, indices: Any, ranks: Any = None, *, op: MPI.Op = MPI.SUM, stream: int | None = None
    ) -> None:
        self._indexed(FETCH_AND_OP, values, result, indices, ranks, op, stream)

    def _notified(self, kind: int, array: Any, rank: int, displacement: int, counter: int, op: MPI.Op, stream: int | None) -> None:
        data = _buffer(array, stream, is_written=kind == GET)
        count, datatype = math.prod(data.shape), _datatype(data.dtype).handle
        here, there = _Elements(data.address, count, datatype), _Elements(displacement, count, datatype)
        self._issue("notified", _Notified(kind, _as_int(rank), _as_int(counter), here, here, there, op.handle), stream)

    def put_notify(self, values: Any, rank: int, displacement: int, counter: int, *, stream: int | None = None) -> None:
        """Starts a put, which then adds one to a counter of `rank`. The count never shows before the data."""
        self._notified(PUT, values, rank, displacement, counter, MPI.OP_NULL, stream)

    def get_notify(self, result: Any, rank: int, displacement: int, counter: int, *, stream: int | None = None) -> None:
        self._notified(GET, result, rank, displacement, counter, MPI.OP_NULL, stream)

    def accumulate_notify(
        self, values: Any, rank: int, displacement: int, counter: int, *, op: MPI.Op = MPI.SUM, stream: int | None = None
    ) -> None:
        self._notified(ACCUMULATE, values, rank, displacement, counter, op, stream)

    def notifications(self, counter: int, *, reset: bool = False) -> int:
        """The value of one of this rank's counters. `reset` zeroes it in the same step."""
        value = c_uint64()
        self._call("notify_reset" if reset else "notify_read", self._handle(), _as_int(counter), byref(value))
        return value.value

    def wait_notifications(self, counter: int, at_least: int, *, stream: int | None = None) -> None:
        """Waits, or has the stream wait, until one of this rank's counters has reached `at_least`."""
        name = "notify_wait" if stream is None else "notify_wait_on_stream"
        self._call(name, self._handle(), _as_int(counter), c_uint64(max(at_least, 0)), c_void_p(stream))

    def device_handle(self) -> NDArray[np.void]:
        """The `rsrdma::handle` of rsrdma_device.cuh, as CuPy's kernels take a struct.

        It is collective, and the handle lasts until the passive epoch ends.
        """
        handle = np.zeros(1, _DEVICE_HANDLE)
        self._call("get_device_handle", self._handle(), c_void_p(handle.ctypes.data))
        return handle
