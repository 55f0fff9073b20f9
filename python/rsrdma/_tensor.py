"""Arrays that NumPy cannot hold, and the arrays of other libraries, by DLPack."""

from __future__ import annotations

import ctypes
import importlib.util
import math
from ctypes import (
    POINTER,
    c_char_p,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint64,
    c_void_p,
    py_object,
)
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._cuda import Allocation, Gpu

BFLOAT16 = "bfloat16"

# DLPack's codes for devices, and for the kinds of element.
_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_BFLOAT = 4


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(POINTER(_DLTensor), py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def dtype_name(dtype: Any) -> str:
    """The name of a numeric type of NumPy's, PyTorch's or JAX's, or of one that is given by name."""
    name = str(dtype).removeprefix("torch.")
    if BFLOAT16 in (name, getattr(dtype, "__name__", None)):
        return BFLOAT16
    known = np.dtype(name if type(dtype).__module__ == "torch" else dtype)
    if known.kind not in "biufc" or not known.isnative:
        raise TypeError(f"{known} is not a numeric type of this machine")
    return known.name


def storage(dtype: str) -> np.dtype[Any]:
    """What NumPy keeps such elements as."""
    return np.dtype("uint16" if dtype == BFLOAT16 else dtype)


class Tensor:
    """An array on a GPU, or of bfloat16. Other libraries take it without a copy, as by `torch.from_dlpack`.

    `numpy.asarray` gives its values in host memory.
    """

    def __init__(
        self,
        owner: object,
        address: int,
        shape: tuple[int, ...],
        dtype: str,
        gpu: Gpu | None = None,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self._owner, self._strides = owner, strides
        self.address, self.shape, self.dtype, self.gpu = address, shape, dtype, gpu

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: str, gpu: Gpu | None) -> Tensor:
        if gpu is None:
            array = np.empty(shape, storage(dtype))
            return cls(array, array.ctypes.data, shape, dtype)
        memory = Allocation(gpu, math.prod(shape) * storage(dtype).itemsize)
        return cls(memory, memory.address, shape, dtype, gpu)

    @classmethod
    def of(cls, array: Any, stream: int = 0) -> Tensor:
        """A view of any array. One on a GPU is ready for `stream`."""
        if isinstance(array, Tensor):
            return array
        if isinstance(array, np.ndarray):
            return cls(array, array.ctypes.data, array.shape, dtype_name(array.dtype), None, array.strides)
        # PyTorch exports nothing that it keeps a gradient for, and the memory of a marked view has other values.
        if hasattr(array, "resolve_neg"):
            array = array.detach().resolve_conj().resolve_neg()
        # DLPack has 1 for the default stream.
        is_remote = is_on_gpu(array)
        capsule = array.__dlpack__(stream=stream or 1) if is_remote else array.__dlpack__()
        seen = _open_capsule(capsule, b"dltensor").contents
        if seen.code not in _KINDS or seen.lanes != 1:
            raise TypeError(f"arrays of {array.dtype} are not supported")
        dtype = "bool" if _KINDS[seen.code] == "bool" else f"{_KINDS[seen.code]}{seen.bits}"
        strides = tuple(step * seen.bits // 8 for step in seen.strides[: seen.ndim]) if seen.strides else None
        address, gpu = (seen.data or 0) + seen.byte_offset, Gpu(seen.device_id) if is_remote else None
        return cls(capsule, address, tuple(seen.shape[: seen.ndim]), dtype, gpu, strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * storage(self.dtype).itemsize

    @property
    def is_contiguous(self) -> bool:
        return self._strides is None or self._bits().flags.c_contiguous

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"rsrdma.Tensor(shape={self.shape}, dtype={self.dtype}, on {'a GPU' if self.gpu else 'the host'})"

    def _interface(self, address: int) -> dict[str, Any]:
        typestr = storage(self.dtype).str
        return {"version": 3, "data": (address, False), "shape": self.shape, "typestr": typestr, "strides": self._strides}

    def _bits(self) -> NDArray[Any]:
        """NumPy's view of the memory. Nothing may read one of a GPU's."""
        return np.asarray(SimpleNamespace(owner=self, __array_interface__=self._interface(self.address or 1)))

    def to_host(self) -> NDArray[Any]:
        """Its values, with bfloat16 as float32. Others that are in host memory are not copied."""
        bits = self._bits()
        if self.gpu is not None:
            reaches = [(length - 1) * step for length, step in zip(bits.shape, bits.strides) if bits.size]
            low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
            copy = np.empty(high - low + bits.itemsize, np.uint8)
            self.gpu.copy(copy.ctypes.data, self.address + low, copy.size if bits.size else 0)
            bits = np.ndarray(bits.shape, bits.dtype, copy, -low, bits.strides)
        if self.dtype != BFLOAT16:
            return bits
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.gpu is None and self.dtype == BFLOAT16 and importlib.util.find_spec("ml_dtypes"):
            values = self._bits().view(importlib.import_module("ml_dtypes").bfloat16)
        elif copy is False:
            raise ValueError("NumPy can have these values only as a copy")
        else:
            values = self.to_host()
        array: NDArray[Any] = values.astype(dtype or values.dtype, copy=bool(copy))
        return array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.gpu is None or self.dtype == BFLOAT16:
            raise AttributeError("this interface is for GPU memory, and has no bfloat16")
        return self._interface(self.address if self.nbytes else 0)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self.gpu is None else (_CUDA, self.gpu.number)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        """Any stream may use it at once, since no call returns one that is still being written."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("rsrdma exports its arrays only where they are")
        # NumPy's capsule has the deleter that keeps this alive.
        capsule = self._bits().__dlpack__()
        exported = _open_capsule(capsule, b"dltensor").contents
        exported.device_type, exported.device_id = self.__dlpack_device__()
        if self.dtype == BFLOAT16:
            exported.code = _BFLOAT
        return capsule


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)


def on_host(values: Any) -> Any:
    """Any library's array as NumPy's, with bfloat16 as float32. Numbers and lists stay as they are."""
    if isinstance(values, (np.ndarray, np.generic)):
        return values.astype(np.float32) if values.dtype.kind == "V" and values.dtype.name == BFLOAT16 else values
    if not hasattr(values, "__dlpack__"):
        return values
    tensor = Tensor.of(values)
    if tensor.gpu is not None:
        tensor.gpu.synchronize()
    return tensor.to_host()


def to_bfloat16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """The bits of the nearest, or of the even one in a tie."""
    bits = values.reshape(-1).view(np.uint32)
    rounded = np.where(np.isnan(values.reshape(-1)), bits | 0x400000, bits + (0x7FFF + (bits >> 16 & 1)))
    return (rounded >> 16).astype(np.uint16).reshape(values.shape)
