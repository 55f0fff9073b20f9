"""As lines.c, through mpi4py, which releases the interpreter's lock in each call."""

import time

from mpi4py import MPI


def exchange(first: MPI.Win, second: MPI.Win, rank: int) -> None:
    first.Fence()
    try:
        first.Put(b"1", 0, target=99)  # fails
    except MPI.Exception:
        first.Fence()
    else:
        raise AssertionError("the put is out of range")
    time.sleep(1.5 * rank)
    second.Fence()  # stalls


first = MPI.Win.Allocate(8, 8, comm=MPI.COMM_WORLD)  # first
second = MPI.Win.Allocate(8, 8, comm=MPI.COMM_WORLD)  # second
exchange(first, second, MPI.COMM_WORLD.rank)
first.Free()
second.Free()
