"""A table of parameters, sharded over the ranks' GPUs. Every rank reads rows and adds gradients to them.

    mpirun -n 4 python3 parameter_table.py

It needs CuPy, but no CUDA-aware MPI. PyTorch's tensors can stand wherever CuPy's arrays do.
"""

import cupy
import rsrdma

# isort: split
from mpi4py import MPI

ROWS, WIDTH, BATCH, STEPS = 4096, 64, 100, 10


def batch(rank: int, step: int) -> cupy.ndarray:
    return cupy.random.RandomState(rank * STEPS + step).randint(ROWS, size=BATCH)


def main() -> None:
    comm = MPI.COMM_WORLD
    cupy.cuda.Device(comm.rank % cupy.cuda.runtime.getDeviceCount()).use()
    with rsrdma.Array((ROWS, WIDTH), "float32", comm=comm, device="cuda") as table:
        for step in range(STEPS):
            rows = batch(comm.rank, step)
            # Stands for a model's gradients. They are all one, so that the sums can be checked.
            gradients = (table[rows] >= 0).astype(cupy.float32)
            table.add_at(rows, gradients)
        table.barrier()

        used = cupy.concatenate([batch(rank, step) for rank in range(comm.size) for step in range(STEPS)])
        expected = cupy.bincount(used, minlength=ROWS)[table.local_rows.start : table.local_rows.stop]
        if not (cupy.from_dlpack(table.local) == expected[:, None]).all():
            raise SystemExit("the table has a wrong sum")
    if comm.rank == 0:
        print(f"{len(used)} updates arrived")


if __name__ == "__main__":
    main()
