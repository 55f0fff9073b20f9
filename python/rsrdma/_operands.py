"""Brings indices and values to where a call needs them: contiguous, of one type, and on the table's device."""

from __future__ import annotations

import sys
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._cuda import Gpu
from ._libraries import library_of, package_of
from ._tensor import (
    BFLOAT16,
    Tensor,
    dtype_name,
    is_on_gpu,
    on_host,
    storage,
    to_bfloat16,
)

Casting = Literal["same_kind", "unsafe"]


class OnHost:
    """The operands of one call on a table in host memory."""

    stream: int | None = None

    def take(self, array: NDArray[Any], dtype: str) -> Tensor:
        return Tensor(array, array.ctypes.data, array.shape, dtype)

    def values(self, values: Any, shape: tuple[int, ...], dtype: str, casting: Casting) -> Tensor:
        values, wanted = on_host(values), np.dtype("float32" if dtype == BFLOAT16 else dtype)
        is_alike = isinstance(values, np.ndarray) and (values.shape, values.dtype) == (shape, wanted)
        if not (is_alike and values.flags.c_contiguous):
            given, values = values, np.empty(shape, wanted)
            if casting == "unsafe":
                values[...] = given
            else:
                np.copyto(values, given, casting)
        return self.take(to_bfloat16(values) if dtype == BFLOAT16 else values, dtype)

    def result(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Tensor]:
        """What the program gets, and a view of it."""
        array = np.empty(shape, storage(dtype))
        view = self.take(array, dtype)
        return view if dtype == BFLOAT16 else array, view


class OnGpu(OnHost):
    """The same for a table on a GPU. The call goes on the current stream of PyTorch or CuPy."""

    stream: int

    def __init__(self, gpu: Gpu, dtype: str, *operands: Any) -> None:
        kinds = [operand.__class__ for operand in operands if is_on_gpu(operand)]
        kind: Any = next((kind for kind in kinds if library_of(kind, dtype, gpu.number)), object)
        self._gpu, self._package, self._library = gpu, package_of(kind), library_of(kind, dtype, gpu.number)
        # Only that library's allocator knows how long the stream needs an array.
        self.must_wait = self._library is None
        self.stream = (self._library and self._library.stream()) or 0
        if self.must_wait:
            # Whichever stream the program last used may still be working on the table.
            gpu.synchronize()

    def take(self, array: NDArray[Any], dtype: str) -> Tensor:
        copy = Tensor.empty(array.shape, dtype, self._gpu)
        self._gpu.copy(copy.address, array.ctypes.data, array.nbytes)
        self.must_wait = True
        return copy

    def view(self, array: Any, shape: tuple[int, ...], dtype: str) -> Tensor | None:
        """An array on the GPU in this shape and type, unless its library cannot make that."""
        view, name = Tensor.of(array, self.stream), package_of(array.__class__)
        if view.gpu is None or view.gpu.number != self._gpu.number:
            return None
        self.must_wait |= name != self._package
        if (view.shape, view.dtype) == (shape, dtype) and view.is_contiguous:
            return view
        if np.broadcast_shapes(view.shape, shape) != shape:
            return None
        if name == "torch":
            array = array.to(getattr(sys.modules[name], dtype)).expand(shape).contiguous()
        elif name == "cupy" and dtype != BFLOAT16:
            array = sys.modules[name].broadcast_to(array, shape).astype(dtype, order="C")
        elif hasattr(array, "__array_namespace__"):
            array = array.__array_namespace__().broadcast_to(array, shape).astype(dtype)
        view = Tensor.of(array, self.stream)
        return view if (view.shape, view.dtype) == (shape, dtype) and view.is_contiguous else None

    def indices(self, key: Any) -> Tensor | None:
        """`key`, if it is an array of integers that can stay on the GPU."""
        dtype = dtype_name(key.dtype) if is_on_gpu(key) else ""
        return self.view(key, tuple(key.shape), "int32" if dtype == "int32" else "int64") if "int" in dtype else None

    def values(self, values: Any, shape: tuple[int, ...], dtype: str, casting: Casting) -> Tensor:
        def like(name: str) -> str:
            return "float32" if name == BFLOAT16 else name

        # What is wrong with the others, NumPy says.
        may_stay = is_on_gpu(values) and np.can_cast(like(dtype_name(values.dtype)), like(dtype), casting)
        view = self.view(values, shape, dtype) if may_stay else None
        return super().values(values, shape, dtype, casting) if view is None else view

    def result(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Tensor]:
        if self._library is None or self._library.element is None:
            view, self.must_wait = Tensor.empty(shape, dtype, self._gpu), True
            return view, view
        with self._gpu:
            array, address = self._library.empty(shape)
        return array, Tensor(array, address, shape, dtype, self._gpu)
