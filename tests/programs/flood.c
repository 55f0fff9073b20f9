/* All ranks flood rank 0 without ever flushing. Nothing is lost, and no process grows by more than 48 MiB.
 *
 * The argument is how many MiB each rank sends in each of the large floods. */
#include "process.h"

#define MOST_GROWTH (48 << 20)
#define CHUNK ((int)(MIB / 4 / sizeof(int)))
#define SMALL_FOR_EACH_CHUNK 1000

static int chunks;

static void forget_peak_memory(void) {
    FILE *control = fopen("/proc/self/clear_refs", "w");
    CHECK(control != NULL && fputs("5", control) >= 0 && fclose(control) == 0);
}

/* The target holds its own lock and sleeps at first, so that all that may pile up does. */
static void flood(enum flavor flavor) {
    const MPI_Aint sums = 0, constants = CHUNK * sizeof(int), scratch = 2 * constants;
    struct window w = open_window(flavor, 3 * constants);
    int *ones = zeroed(CHUNK * sizeof(int)), *fetched = new_pattern(CHUNK * sizeof(int), 0), *own = w.base;
    for (int i = 0; i < CHUNK; i++) ones[i] = 1, own[CHUNK + i] = i;
    if (w.rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
    MPI_Barrier(w.comm);
    forget_peak_memory();
    long long before = status_bytes("VmRSS:");

    if (w.rank == 0) {
        usleep(200 * 1000);
        MPI_Win_unlock(0, w.win);
    } else {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, w.win);
        for (int chunk = 0; chunk < chunks; chunk++) {
            MPI_Accumulate(ones, CHUNK, MPI_INT, 0, at(&w, 0, sums), CHUNK, MPI_INT, MPI_SUM, w.win);
            for (int i = 0; i < SMALL_FOR_EACH_CHUNK; i++)
                MPI_Accumulate(ones, 1, MPI_INT, 0, at(&w, 0, sums + i * sizeof(int)), 1, MPI_INT, MPI_SUM, w.win);
        }
        /* These overlap, but all carry the same values. */
        for (int chunk = 0; chunk < chunks; chunk++) {
            MPI_Put(ones, CHUNK, MPI_INT, 0, at(&w, 0, scratch), CHUNK, MPI_INT, w.win);
            MPI_Get_accumulate(NULL, 0, MPI_INT, fetched, CHUNK, MPI_INT, 0, at(&w, 0, constants), CHUNK, MPI_INT, MPI_NO_OP, w.win);
        }
        MPI_Win_unlock(0, w.win);
        for (int i = 0; i < CHUNK; i++) CHECK_EQUAL(fetched[i], i);
    }
    MPI_Barrier(w.comm);

    long long growth = status_bytes("VmHWM:") - before;
    if (growth > MOST_GROWTH) FAIL("the process grew by %lld bytes", growth);
    if (w.rank == 0) {
        printf("the target grew by %lld KiB\n", growth / 1024);
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, w.win);
        for (int i = 0; i < CHUNK; i++) CHECK_EQUAL(own[i], (w.size - 1) * chunks * (i < SMALL_FOR_EACH_CHUNK ? 2 : 1));
        CHECK_BYTES(own + 2 * CHUNK, ones, CHUNK * sizeof(int));
        MPI_Win_unlock(0, w.win);
    }
    free(ones);
    free(fetched);
    close_window(&w);
}

static void flood_private_memory(void) { flood(CREATE_MALLOC); }

/* It comes first, while there is no connection yet. */
static void lock_all_connects_only_to_rank_0(void) {
    connect_all_ranks();
    struct window w = open_window(ALLOCATE, 8);
    int before = descriptors("socket:", NULL);
    MPI_Win_lock_all(0, w.win);
    MPI_Win_flush_all(w.win);
    MPI_Win_unlock_all(w.win);
    CHECK(w.rank == 0 || descriptors("socket:", NULL) <= before + (host_of[world_rank] != host_of[0]));
    MPI_Barrier(w.comm);
    close_window(&w);
}

int main(int count, char **arguments) {
    start();
    CHECK(count == 2);
    chunks = 4 * atoi(arguments[1]);
    RUN(lock_all_connects_only_to_rank_0);
    RUN(flood_private_memory);
    return finish();
}
