/* A network moves what memory holds now, and not what it held before it was freed and allocated again.
 *
 * Only a NIC with a registration cache can get this wrong, so `make test-verbs` runs it. It needs two hosts. */
#include "support.h"

/* Too much to be kept for reuse, and too much to be copied on its way. */
enum { ALLOCATED = 300 << 20, MOVED = 1 << 20, ROUNDS = 3 };

/* The rank with the same place on the other host. */
static int partner(void) { return (world_rank + world_size / 2) % world_size; }

/* Collective. Open MPI moves the data, from `memory` and into the bytes behind those. */
static void exchange(char *memory, int round) {
    void *expected = new_pattern(MOVED, round * world_size + partner());
    fill_pattern(memory, MOVED, round * world_size + world_rank);
    MPI_Sendrecv(memory, MOVED, MPI_BYTE, partner(), 0, memory + MOVED, MOVED, MPI_BYTE, partner(), 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    CHECK_BYTES(memory + MOVED, expected, MOVED);
    free(expected);
}

static void send_from_alloc_mem(void) {
    for (int round = 0; round < ROUNDS; round++) {
        char *memory;
        MPI_Alloc_mem(ALLOCATED, MPI_INFO_NULL, &memory);
        exchange(memory, round);
        MPI_Free_mem(memory);
    }
}

/* All of the window is the first rank's, so the others use their view of a peer's memory. */
static void send_from_a_shared_window(void) {
    int place = world_rank - host_of[world_rank], unit;
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win win;
        MPI_Aint bytes = place == 0 ? ALLOCATED : 0;
        char *memory;
        MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, host_comm, &memory, &win);
        check_path(win, SHARED, 0);
        MPI_Win_shared_query(win, 0, &bytes, &unit, &memory);
        exchange(memory + place * 2 * MOVED, round);
        MPI_Win_free(&win);
    }
}

static void put_between_allocated_windows(void) {
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win win;
        char *memory, *expected = new_pattern(MOVED, round * world_size + partner());
        MPI_Win_allocate(ALLOCATED, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &win);
        check_paths(win, ALLOCATE);
        fill_pattern(memory, MOVED, round * world_size + world_rank);
        MPI_Win_fence(0, win);
        MPI_Put(memory, MOVED, MPI_BYTE, partner(), MOVED, MOVED, MPI_BYTE, win);
        MPI_Win_fence(0, win);
        CHECK_BYTES(memory + MOVED, expected, MOVED);
        MPI_Win_free(&win);
        free(expected);
    }
}

int main(void) {
    start();
    CHECK(host_of[partner()] != host_of[world_rank]);
    RUN(send_from_alloc_mem);
    RUN(send_from_a_shared_window);
    RUN(put_between_allocated_windows);
    return finish();
}
