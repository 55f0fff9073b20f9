"""A race in Python: NumPy reads what a put writes. For two ranks."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
window = MPI.Win.Allocate(64, 8, comm=world)
own, ones = np.frombuffer(window.tomemory()), np.ones(8)
window.Fence()
if world.rank == 0:
    window.Put(ones, 1)  # race: sum
else:
    own.sum()  # race: sum
window.Fence()
assert own.sum() == 8 * world.rank
window.Free()
print(f"rank {world.rank} has finished")
