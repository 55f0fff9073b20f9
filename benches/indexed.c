/* Random updates and gets of 8 bytes in a table on all ranks, one by one and by indexed calls, in nanoseconds for each.
 * Without rsrdma it times only the first. */
#include <rsrdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BATCH = 1 << 14, STEPS = 8, ROUNDS = 7 };
enum form { ADD, ADD_INDEXED, GET, GET_INDEXED, FORMS };

static MPI_Aint indices[STEPS][BATCH];
static long ones[BATCH], found[BATCH];

static void step(enum form form, const MPI_Aint *where, MPI_Aint words, MPI_Win win) {
    if (form == ADD_INDEXED) RSRDMA_Accumulate_indexed(ones, BATCH, NULL, where, 1, MPI_LONG, MPI_SUM, win);
    if (form == GET_INDEXED) RSRDMA_Get_indexed(found, BATCH, NULL, where, 1, MPI_LONG, win);
    int bits = __builtin_ctzl(words);
    for (int i = 0; i < BATCH && form == ADD; i++)
        MPI_Accumulate(&ones[i], 1, MPI_LONG, where[i] >> bits, where[i] & (words - 1), 1, MPI_LONG, MPI_SUM, win);
    for (int i = 0; i < BATCH && form == GET; i++)
        MPI_Get(&found[i], 1, MPI_LONG, where[i] >> bits, where[i] & (words - 1), 1, MPI_LONG, win);
    MPI_Win_flush_all(win);
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

/* Every form draws the same indices, so the gets add up to the same, and find every word updated. */
static double median_time(enum form form, int rank, int ranks, MPI_Aint words, MPI_Win win, long *sum) {
    double times[ROUNDS];
    srandom(1 + rank);
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < STEPS * BATCH; i++) indices[i / BATCH][i % BATCH] = random() % (words * ranks);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int i = 0; i < STEPS; i++) step(form, indices[i], words, win);
        times[round] = MPI_Wtime() - start;
        for (int i = 0; i < BATCH && form >= GET; i++) *sum += found[i], found[i] = 0;
    }
    MPI_Allreduce(MPI_IN_PLACE, times, ROUNDS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(times, ROUNDS, sizeof *times, ascending);
    return 1e9 * times[ROUNDS / 2] / (STEPS * BATCH);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 0; i < BATCH; i++) ones[i] = 1;
    if (rank == 0) printf("%9s%12s%12s%12s%12s\n", "each rank", "accumulate", "indexed", "get", "indexed");
    for (MPI_Aint mebibytes = 1; mebibytes <= 64; mebibytes *= 64) {
        MPI_Aint words = (mebibytes << 20) / sizeof(long);
        long *table, total = 0, sums[FORMS] = {0};
        MPI_Win win;
        MPI_Win_allocate(mebibytes << 20, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &table, &win);
        int has_rsrdma = RSRDMA_Win_path(win, 0) != NULL;
        MPI_Win_lock_all(0, win);
        memset(table, 0, mebibytes << 20);
        MPI_Win_sync(win);
        sleep(2); /* Memory that has lasted so long has its huge pages. */
        if (rank == 0) printf("%5ld MiB", (long)mebibytes);
        for (enum form form = ADD; form < FORMS; form++) {
            int is_timed = has_rsrdma || form == ADD || form == GET;
            double time = is_timed ? median_time(form, rank, ranks, words, win, &sums[form]) : 0;
            if (rank == 0) is_timed ? printf("%12.1f", time) : printf("%12s", "-");
        }
        if (rank == 0) puts("");
        MPI_Win_sync(win);
        for (MPI_Aint i = 0; i < words; i++) total += table[i];
        MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        int has_all_updates = total == (1L + has_rsrdma) * ranks * ROUNDS * STEPS * BATCH;
        if (!has_all_updates || sums[GET] < ROUNDS * BATCH || (has_rsrdma && sums[GET] != sums[GET_INDEXED])) {
            fprintf(stderr, "rank %d: the table is wrong\n", rank);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
        MPI_Win_unlock_all(win);
        MPI_Win_free(&win);
    }
    return MPI_Finalize();
}
