"""The libraries whose arrays are read and made directly, since DLPack takes longer than most calls do."""

from __future__ import annotations

import abc
import functools
import sys
from typing import Any

import numpy as np
from mpi4py import MPI

from ._tensor import BFLOAT16


class Library(abc.ABC):
    """One library, for tables of one type on one device."""

    def __init__(self, dtype: str) -> None:
        self.element: Any = None if dtype == BFLOAT16 else np.dtype(dtype)
        """Its name for that type, if it has one."""
        self.int32: Any = np.dtype("int32")
        self.int64: Any = np.dtype("int64")

    @abc.abstractmethod
    def address(self, array: Any, dtype: Any) -> int:
        """Zero unless a call can take the array as it is: of this library and type, contiguous, and on the device."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...]) -> tuple[Any, int]:
        """A new array of elements, and its address. A GPU's context must be current."""

    @abc.abstractmethod
    def stream(self) -> int | None:
        """The current stream."""


class _NumPy(Library):
    def address(self, array: Any, dtype: Any) -> int:
        is_fit = type(array) is np.ndarray and array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
        return MPI.buffer(array).address if is_fit else 0

    def empty(self, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = np.empty(shape, self.element)
        return array, MPI.buffer(array).address

    def stream(self) -> None:
        return None


class _CuPy(Library):
    def __init__(self, dtype: str, gpu: int) -> None:
        super().__init__(dtype)
        self._cupy, self._gpu = sys.modules["cupy"], gpu

    def address(self, array: Any, dtype: Any) -> int:
        is_fit = type(array) is self._cupy.ndarray and array.dtype == dtype and array.flags.c_contiguous
        return array.data.ptr if is_fit and array.data.device_id == self._gpu else 0

    def empty(self, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = self._cupy.ndarray(shape, self.element)
        return array, array.data.ptr

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self._gpu).ptr)


class _Torch(Library):
    def __init__(self, dtype: str, gpu: int) -> None:
        self._torch = torch = sys.modules["torch"]
        self.element, self.int32, self.int64 = getattr(torch, dtype, None), torch.int32, torch.int64
        self._device = torch.device("cuda", gpu)

    def address(self, array: Any, dtype: Any) -> int:
        if type(array) is not self._torch.Tensor or array.dtype is not dtype or array.device != self._device:
            return 0
        # A view that is marked as conjugated or negated has other values in its memory.
        is_plain = array.layout is self._torch.strided and not (array.is_conj() or array.is_neg())
        return array.data_ptr() if is_plain and array.is_contiguous() else 0

    def empty(self, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = self._torch.empty(shape, dtype=self.element, device=self._device)
        return array, array.data_ptr()

    def stream(self) -> int:
        return int(self._torch.cuda.current_stream(self._device.index).cuda_stream)


@functools.cache
def package_of(kind: type) -> str:
    """The package of an array's class, or of a base such as `torch.Tensor`."""
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return next((name for name in packages if name in ("torch", "cupy")), packages[0])


@functools.cache
def library_of(kind: type, dtype: str, gpu: int | None) -> Library | None:
    """That of an array's class, if it has arrays on this GPU, or without one on the host."""
    if gpu is None:
        return _NumPy(dtype) if kind is np.ndarray else None
    package = package_of(kind)
    return _Torch(dtype, gpu) if package == "torch" else _CuPy(dtype, gpu) if package == "cupy" else None
