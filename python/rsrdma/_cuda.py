"""The few calls of the CUDA driver that the package needs."""

from __future__ import annotations

import ctypes
import functools
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

# Room for an answer that nobody reads.
_IGNORED = byref(c_void_p())


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as cause:
        raise RuntimeError(f"cannot load the CUDA driver: {cause}") from None
    driver.cuInit(0)
    return driver


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        error = MemoryError if status == 2 else RuntimeError
        raise error(f"{name}: {(text.value or b'unknown error').decode()}")


class Gpu:
    """A GPU, by its number. Without one it is that of the current context, or else the first."""

    def __init__(self, number: int | None = None) -> None:
        self._context, current = c_void_p(), c_int(0)
        _call("cuCtxGetCurrent", byref(self._context))
        if self._context:
            _call("cuCtxGetDevice", byref(current))
        self.number = current.value if number is None else number
        if not self._context or self.number != current.value:
            _call("cuDevicePrimaryCtxRetain", byref(self._context), self.number)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", _IGNORED)

    def synchronize(self, stream: int | None = None) -> None:
        """Waits for a stream, or for all."""
        with self:
            if stream is None:
                _call("cuCtxSynchronize")
            else:
                _call("cuStreamSynchronize", c_void_p(stream))

    def copy(self, to: int, source: int, size: int) -> None:
        """Copies between any kinds of memory, and waits for that."""
        if size:
            with self:
                _call("cuMemcpy", c_void_p(to), c_void_p(source), c_size_t(size))
            self.synchronize(0)


class Allocation:
    """Memory on a GPU, for as long as this object lives."""

    def __init__(self, gpu: Gpu, size: int, zeroed: bool = False) -> None:
        address = c_void_p()
        with gpu:
            _call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
            weakref.finalize(self, _free, gpu, address).atexit = False
            if zeroed and size:
                _call("cuMemsetD8_v2", address, 0, c_size_t(size))
                gpu.synchronize(0)
        self.address = address.value or 0


def _free(gpu: Gpu, address: c_void_p) -> None:
    with gpu:
        _call("cuMemFree_v2", address)
