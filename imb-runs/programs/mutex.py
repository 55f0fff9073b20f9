"""Ranks take turns under mpi4py's Mutex at adding one to a word of rank 0, by a get and a put.

Its argument is the number of turns of each rank. It prints the word.
"""

import sys

import numpy
from mpi4py import MPI
from mpi4py.util.sync import Mutex

comm = MPI.COMM_WORLD
word, value = numpy.zeros(1), numpy.zeros(1)
window, mutex = MPI.Win.Create(word, comm=comm), Mutex(comm=comm)
window.Lock_all()
comm.Barrier()
start = MPI.Wtime()
for _ in range(int(sys.argv[1])):
    with mutex:
        window.Get(value, 0)
        window.Flush(0)
        value += 1
        window.Put(value, 0)
        window.Flush(0)
comm.Barrier()
seconds = MPI.Wtime() - start
window.Unlock_all()
window.Free()
mutex.free()
if comm.rank == 0:
    print(f"answer {word[0]}\nseconds {seconds}")
