"""A parameter server on NumPy's memory: ranks read random rows of each other's shards and add to them.

Its argument is the number of steps. It prints the sum of all shards.
"""

import random
import sys

import numpy
from mpi4py import MPI

ROWS, WIDTH, BATCH = 4096, 256, 16

comm = MPI.COMM_WORLD
shard = numpy.zeros((ROWS, WIDTH))
values, ones = numpy.empty((BATCH, WIDTH)), numpy.ones(WIDTH)
choices = random.Random(comm.rank)
window = MPI.Win.Create(shard, shard[0].nbytes, comm=comm)
window.Lock_all()
start = MPI.Wtime()
for _ in range(int(sys.argv[1])):
    places = [divmod(choices.randrange(ROWS * comm.size), ROWS) for _ in range(BATCH)]
    for value, (rank, row) in zip(values, places):
        window.Get(value, rank, row)
    window.Flush_all()
    for rank, row in places:
        window.Accumulate(ones, rank, row)
    window.Flush_all()
comm.Barrier()
seconds = MPI.Wtime() - start
window.Unlock_all()
window.Free()
total = comm.allreduce(shard.sum())
if comm.rank == 0:
    print(f"answer {total}\nseconds {seconds}")
