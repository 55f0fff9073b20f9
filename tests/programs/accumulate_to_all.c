/* Every rank accumulates floats into itself, its neighbours on the same host and the ranks on other hosts.
 *
 * This is the case in which Open MPI's osc/rdma hands libfabric a null registration handle, or one rank's
 * address with another's key. It needs several hosts with several ranks on one. */
#include "support.h"

#define NOBODY (-1)
#define ROUNDS 3

/* Small whole numbers, so that sums are exact in any order; distinct, so that a misdirected one shows. */
static float contribution(int origin, int target, int index) { return (1 << 3 * origin) * (1 + target) + index % 251; }

static void accumulate_into(const struct window *w, int target, int count, float *values) {
    for (int i = 0; i < count; i++) values[i] = contribution(w->rank, target, i);
    MPI_Accumulate(values, count, MPI_FLOAT, target, at(w, target, 0), count, MPI_FLOAT, MPI_SUM, w->win);
}

static void check_sums(enum flavor flavor, int count, int empty_rank) {
    struct window w = open_window(flavor, world_rank == empty_rank ? 0 : count * sizeof(float));
    float *values = zeroed((size_t)w.size * count * sizeof(float));

    /* One round each under fence, exclusive locks and lock_all. */
    MPI_Win_fence(MPI_MODE_NOPRECEDE, w.win);
    for (int target = 0; target < w.size; target++)
        if (w.parts[target].bytes) accumulate_into(&w, target, count, values + target * count);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);

    for (int target = 0; target < w.size; target++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, w.win);
        if (w.parts[target].bytes) accumulate_into(&w, target, count, values);
        MPI_Win_unlock(target, w.win);
    }
    MPI_Barrier(w.comm);

    MPI_Win_lock_all(0, w.win);
    for (int target = 0; target < w.size; target++)
        if (w.parts[target].bytes) accumulate_into(&w, target, count, values + target * count);
    settle(&w);

    const float *sums = w.base;
    for (int i = 0; w.bytes && i < count; i++) {
        float expected = 0;
        for (int origin = 0; origin < w.size; origin++) expected += ROUNDS * contribution(origin, w.rank, i);
        CHECK_EQUAL(sums[i], expected);
    }
    MPI_Win_unlock_all(w.win);
    free(values);
    close_window(&w);
}

static const int counts[] = {1, 1024, 300 * 1000};

static void every_window_filled(enum flavor flavor) {
    for (int i = 0; i < LENGTH(counts); i++) check_sums(flavor, counts[i], NOBODY);
}

static void one_window_empty(enum flavor flavor) {
    for (int empty_rank = 0; empty_rank < world_size; empty_rank++)
        check_sums(flavor, counts[empty_rank % LENGTH(counts)], empty_rank);
}

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(every_window_filled);
    RUN_ON_EVERY_FLAVOR(one_window_empty);
    return finish();
}
