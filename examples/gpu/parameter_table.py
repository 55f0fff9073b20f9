"""A table of parameters, sharded over the ranks' GPUs. Every rank reads rows and adds gradients to them.

    mpirun -n 4 rsrdma exec python3 parameter_table.py

It needs mpi4py and CuPy, but no CUDA-aware MPI. PyTorch's tensors can stand wherever CuPy's arrays do.
"""

import random
from collections.abc import Sequence

import cupy
from mpi4py import MPI

ROWS, WIDTH, BATCH, STEPS = 4096, 64, 100, 10


class Table:
    """Row `r` is at rank `r % size`. Making and closing the table are collective."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.size = comm.size
        self.shard = cupy.zeros((-(-ROWS // comm.size), WIDTH), cupy.float32)
        finish_kernels()
        self.window = MPI.Win.Create(self.shard, self.shard[0].nbytes, comm=comm)
        self.window.Lock_all()

    def read(self, rows: Sequence[int]) -> cupy.ndarray:
        """Each number is read atomically, so other ranks may be adding to it."""
        values = cupy.empty((len(rows), WIDTH), cupy.float32)
        finish_kernels()
        for row, value in zip(rows, values):
            index, rank = divmod(row, self.size)
            self.window.Get_accumulate(value, value, rank, index, MPI.NO_OP)
        self.window.Flush_all()
        return values

    def add(self, rows: Sequence[int], gradients: cupy.ndarray) -> None:
        finish_kernels()
        for row, gradient in zip(rows, gradients):
            index, rank = divmod(row, self.size)
            self.window.Accumulate(gradient, rank, index, MPI.SUM)
        self.window.Flush_all()

    def close(self) -> None:
        self.window.Unlock_all()
        self.window.Free()


def finish_kernels() -> None:
    """MPI knows nothing of CuPy's stream, so a buffer must be ready before MPI gets it."""
    cupy.cuda.get_current_stream().synchronize()


def batch(rank: int, step: int) -> list[int]:
    return random.Random(rank * STEPS + step).choices(range(ROWS), k=BATCH)


def main() -> None:
    comm = MPI.COMM_WORLD
    cupy.cuda.Device(comm.rank % cupy.cuda.runtime.getDeviceCount()).use()
    table = Table(comm)
    for step in range(STEPS):
        rows = batch(comm.rank, step)
        # Stands for a model's gradients. They are all one, so that the sums can be checked.
        gradients = (table.read(rows) >= 0).astype(cupy.float32)
        table.add(rows, gradients)
    comm.Barrier()

    used = [row for rank in range(comm.size) for step in range(STEPS) for row in batch(rank, step)]
    expected = cupy.bincount(cupy.array(used), minlength=ROWS)
    if not (table.read(range(ROWS)) == expected[:, None]).all():
        raise SystemExit("the table has a wrong sum")
    table.close()
    if comm.rank == 0:
        print(f"{len(used)} updates arrived")


if __name__ == "__main__":
    main()
