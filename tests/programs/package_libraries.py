"""The Python package with the arrays of CuPy, PyTorch and JAX on a GPU, and with NumPy as the model."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import rsrdma

# Or each rank would take most of the GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

# isort: split
import cupy
import jax.numpy as jnp
import numpy as np
import torch
from mpi4py import MPI

COMM = MPI.COMM_WORLD
RANK, SIZE = COMM.rank, COMM.size
NEXT = (RANK + 1) % SIZE

# How each library takes NumPy's array to the GPU, and the class of what a call with its arrays gives.
LIBRARIES: dict[str, tuple[Any, type]] = {
    "cupy": (cupy.asarray, cupy.ndarray),
    "torch": (lambda array: torch.from_numpy(array).cuda(), torch.Tensor),
    "jax": (jnp.asarray, rsrdma.Tensor),
}


def assert_same(found: Any, expected: Any, what: object = "") -> None:
    if isinstance(found, torch.Tensor):
        found = (found.float() if found.dtype == torch.bfloat16 else found).cpu()
    found = np.asarray(found.get() if isinstance(found, cupy.ndarray) else found)
    assert found.shape == np.shape(expected) and (found == expected).all(), f"{what}: {found}, not {expected}"


def each_library_puts_adds_and_gets() -> None:
    for name, (to_gpu, kind) in LIBRARIES.items():
        for dtype, index_type, width in [("float32", "int64", 8), ("float16", "int32", 3), ("int32", "int16", 1)]:
            model = np.zeros((50, width), dtype)
            with rsrdma.Array(model.shape, dtype, device="cuda") as table:
                for rank in range(-1, SIZE):
                    random = np.random.default_rng(rank + 1)
                    rows, values = random.integers(-50, 50, (6, 20)), random.integers(9, size=(6, 20, width)).astype(dtype)
                    if rank == -1:
                        model[rows] = values
                    else:
                        np.add.at(model, rows, values)
                    if RANK == max(rank, 0):
                        (table.add_at if rank >= 0 else table.__setitem__)(to_gpu(rows.astype(index_type)), to_gpu(values))
                    table.barrier()
                found = table[to_gpu(rows.astype(index_type))]
                assert isinstance(found, kind), (name, type(found))
                assert_same(found, model[rows], (name, dtype))


def arrays_come_in_any_strides_and_from_two_libraries() -> None:
    wide, own = np.arange(48, dtype="float32").reshape(4, 12), np.arange(8) // 2 + 4 * NEXT
    with rsrdma.Array((4 * SIZE, 3), "float32", device="cuda") as table:
        for name, (to_gpu, _) in LIBRARIES.items():
            for other, (indices_to_gpu, _) in LIBRARIES.items():
                for cut in (lambda array: array[:, ::4], lambda array: array.T[:4, :3], lambda array: array[1, :3]):
                    rows = indices_to_gpu(own)[::2]
                    table[rows] = 1
                    table.add_at(rows, cut(to_gpu(wide)))
                    assert_same(table[rows], np.broadcast_to(cut(wide) + 1, (4, 3)), (name, other))


def pytorchs_own_kinds_of_tensor_work() -> None:
    rows = torch.tensor([NEXT], device="cuda")
    with rsrdma.Array((SIZE, 2), torch.bfloat16, device="cuda") as table:
        table.add_at(rows, torch.nn.Parameter(torch.tensor([[1.5, -2]], dtype=torch.bfloat16, device="cuda")))
        assert_same(table[rows], [[1.5, -2]])
    with rsrdma.Array((SIZE, 1), torch.complex64, device="cuda") as table:
        table[rows] = torch.tensor([[1 + 2j]], device="cuda").conj()
        assert_same(table[rows], [[1 - 2j]])


def each_library_takes_the_local_rows_without_a_copy() -> None:
    with rsrdma.Array((SIZE, 4), "float32", device="cuda") as table:
        torch.from_dlpack(table.local).add_(1)
        cupy.from_dlpack(table.local)[...] += 2
        cupy.asarray(table.local)[...] += 4
        table.barrier()
        assert_same(jnp.from_dlpack(table.local), np.full((1, 4), 7))
        assert_same(jnp.from_dlpack(table[jnp.array([NEXT])]), np.full((1, 4), 7))


def calls_take_their_turn_on_the_current_stream() -> None:
    """The operands are right only after a long kernel, so a call on any other stream would find zeros."""
    with rsrdma.Array((SIZE, 4), "float32", device="cuda") as table:
        stream = torch.cuda.Stream()
        on_cupys = cupy.cuda.ExternalStream(stream.cuda_stream)
        for step, (convert, current) in enumerate([(lambda array: array, torch.cuda.stream(stream)), (cupy.from_dlpack, on_cupys)], 1):
            rows, ones = torch.zeros(1, dtype=torch.int64, device="cuda"), torch.zeros((1, 4), device="cuda")
            operands = convert(rows), convert(ones)
            table.barrier()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000_000)
                rows.fill_(NEXT), ones.fill_(1)
            with current:
                table.add_at(*operands)
                found = table[operands[0]]
            stream.synchronize()
            assert_same(found, np.full((1, 4), step))


def a_wrong_index_is_raised_at_the_barrier() -> None:
    with rsrdma.Array((SIZE, 4), "float32", device="cuda") as table:
        for name in ("cupy", "torch"):
            to_gpu = LIBRARIES[name][0]
            table.add_at(to_gpu(np.array([0, SIZE])), to_gpu(np.ones((2, 4), "float32")))
            try:
                table.barrier()
            except IndexError:
                assert_same(table[:], np.zeros((SIZE, 4)))
            else:
                raise AssertionError(f"no IndexError with {name}")


def cupys_kernels_take_the_device_handle() -> None:
    source = """#include <rsrdma_device.cuh>
    extern "C" __global__ void greet(rsrdma::handle h) {
        rsrdma::put_value<rsrdma::thread>(h, h.rank + 1, (h.rank + 1) % h.size, 0, 0);
        rsrdma::flush<rsrdma::thread>(h);
    }"""
    kernel = cupy.RawKernel(source, "greet", options=("-std=c++17", f"-I{Path(__file__).parents[2] / 'include'}"))
    kernel.compile()
    with rsrdma.Array(SIZE, "int32", device="cuda") as table:
        kernel((1,), (1,), (table.window.device_handle(),))
        table.window.wait_notifications(0, 1)
        assert_same(table.local, [(RANK - 1) % SIZE + 1])


CASES = [
    each_library_puts_adds_and_gets,
    arrays_come_in_any_strides_and_from_two_libraries,
    pytorchs_own_kinds_of_tensor_work,
    each_library_takes_the_local_rows_without_a_copy,
    calls_take_their_turn_on_the_current_stream,
    a_wrong_index_is_raised_at_the_barrier,
    cupys_kernels_take_the_device_handle,
]

try:
    for case in CASES:
        if RANK == 0:
            print(case.__name__, flush=True)
        case()
except BaseException:  # noqa: BLE001 (the other ranks would wait)
    sys.excepthook(*sys.exc_info())
    COMM.Abort(1)
