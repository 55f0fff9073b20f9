/* Counters that all ranks see without MPI: test hosts share one file system, and so one page of a file. */
#ifndef SIDE_CHANNEL_H
#define SIDE_CHANNEL_H

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support.h"

/* Collective. The counter starts at zero. */
static inline atomic_int *new_side_counter(void) {
    char path[] = "/tmp/rsrdma-test-XXXXXX";
    int file = world_rank == 0 ? mkstemp(path) : -1;
    if (world_rank == 0) CHECK(file >= 0 && ftruncate(file, sizeof(atomic_int)) == 0);
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (world_rank != 0) file = open(path, O_RDWR);
    atomic_int *counter = mmap(NULL, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(counter != MAP_FAILED);
    close(file);
    MPI_Barrier(MPI_COMM_WORLD);
    if (world_rank == 0) unlink(path);
    return counter;
}

/* Stays outside MPI until the counter has reached `value`. */
static inline void compute_until(atomic_int *counter, int value) {
    while (*counter < value) usleep(200);
}

#endif
