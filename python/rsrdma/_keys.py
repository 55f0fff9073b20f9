"""Turns what stands between an array's brackets into indices, by NumPy's rules."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._tensor import on_host

Indices = NDArray[np.signedinteger[Any]]


def _takes_all(part: Any) -> bool:
    return part is Ellipsis or (isinstance(part, slice) and part == slice(None))


def row_key(key: Any, ndim: int) -> Any:
    """The part of `key` for the first axis, if the rest selects everything. Otherwise all of it."""
    first, *rest = (key if isinstance(key, tuple) else (key,)) or (Ellipsis,)
    ellipses = sum(part is Ellipsis for part in (first, *rest))
    # NumPy has an error for too many parts, and what follows a mask or a new axis depends on that.
    is_plain = isinstance(first, (slice, int)) or first is Ellipsis or "int" in str(getattr(first, "dtype", ""))
    if rest and not (is_plain and ellipses <= 1 and len(rest) - ellipses < ndim and all(map(_takes_all, rest))):
        return key
    return key if isinstance(first, tuple) else slice(None) if first is Ellipsis else first


def rows_of(key: Any, rows: int) -> Indices | None:
    """The rows that `key` selects, unchecked, or None unless it selects along the first axis alone."""
    if isinstance(key, slice):
        return np.arange(*key.indices(rows))
    if key is None or key is Ellipsis or isinstance(key, tuple):
        return None
    indices = np.asarray(on_host(key))
    if indices.dtype.kind == "b":
        if indices.ndim != 1:
            return None
        # NumPy raises its error for a mask of another length.
        np.broadcast_to(False, rows)[indices]
        return np.flatnonzero(indices)
    if indices.dtype.kind not in "iu" and (indices.size or isinstance(key, np.ndarray)):
        raise IndexError("only integers, slices, ellipsis, None and arrays of integers or booleans are valid indices")
    return np.require(indices, np.int32 if indices.dtype == np.int32 else np.int64, ["C", "A"])


def check_bounds(indices: Indices, rows: int) -> None:
    wrong = indices[(indices < -rows) | (indices >= rows)]
    if wrong.size:
        raise IndexError(f"index {wrong[0]} is out of bounds for axis 0 with size {rows}") from None


def elements_of(key: Any, shape: tuple[int, ...]) -> Indices:
    """The numbers of the elements that any key selects, in the shape of its result."""
    parts = [on_host(part) for part in (key if isinstance(key, tuple) else (key,))]
    # NumPy indexes the numbers of just those rows that the first part names.
    rows = rows_of(parts[0], shape[0])
    if rows is None:
        rows = np.arange(shape[0])
    else:
        check_bounds(rows, shape[0])
        parts[0] = slice(None) if isinstance(parts[0], slice) else np.arange(rows.size).reshape(rows.shape)[()]
    width = math.prod(shape[1:])
    firsts = rows.astype(np.int64).reshape(-1, 1) % max(shape[0], 1) * width
    numbers = (firsts + np.arange(width)).reshape(rows.size, *shape[1:])
    return np.require(numbers[tuple(parts)], np.int64, ["C", "A"])
