"""Every rank adds to a word of each, on a window that rsrdma must serve."""

import ctypes
import os
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
window = MPI.Win.Allocate(8, 8, comm=world)

# No MPI of PyPI's loads a component.
path = ctypes.CDLL("librsrdma.so", mode=os.RTLD_NOLOAD).rsrdma_win_path
path.argtypes, path.restype = [ctypes.c_size_t, ctypes.c_int], ctypes.c_char_p
assert [path(window.handle, rank) for rank in range(world.size)] == [b"mapped"] * world.size

word = memoryview(window.tomemory()).cast("q")
word[0] = 0
mine = array("q", [world.rank + 1])
window.Fence()
for rank in range(world.size):
    window.Accumulate(mine, rank)
window.Fence()
assert world.size > 1 and word[0] == world.size * (world.size + 1) // 2
window.Free()
if world.rank == 0:
    print("rsrdma served", MPI.get_vendor())
