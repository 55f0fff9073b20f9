/* races_openmp [cured]: races between the operations of one thread and the loads of another. For two ranks. */
#include "races.h"

#include <omp.h>

#define FETCH(index) (GET(w, (int *)w.base + (index), w.next, 63), MPI_Win_flush_local_all(w.win))

/* It orders nothing that the checker can see, and only makes sure of which thread does what. */
static void await(int *flag) {
    while (!__atomic_load_n(flag, __ATOMIC_RELAXED)) usleep(100);
}

static void constructs(void) {
    struct window w = open_locked(ALLOCATE);
    int has_begun = 0;
    FETCH(0);
#pragma omp parallel num_threads(3)
    {
        bool is_first = omp_get_thread_num() == 0;
        sink = INTS(w)[0];
        if (is_first) FETCH(1); /* race: barrier */
        if (cured) {
#pragma omp barrier
        }
        sink = INTS(w)[1]; /* race: barrier */

        if (is_first) {
#pragma omp critical(window)
            FETCH(2); /* race: critical */
        } else if (cured) {
#pragma omp critical(window)
            sink = INTS(w)[2];
        } else {
#pragma omp critical(another)
            sink = INTS(w)[2]; /* race: critical */
        }
#pragma omp barrier

#pragma omp for ordered schedule(static, 1)
        for (int i = 0; i < 2; i++) {
            if (i == 1 && !cured) sink = INTS(w)[3]; /* race: ordered */
#pragma omp ordered
            if (i == 0) FETCH(3); /* race: ordered */
            else if (cured) sink = INTS(w)[3];
        }

#pragma omp sections
        {
#pragma omp section
            FETCH(4); /* race: sections */
#pragma omp section
            if (!cured) sink = INTS(w)[4]; /* race: sections */
        }
        sink = INTS(w)[4];

#pragma omp single
        {
#pragma omp task shared(has_begun)
            {
                __atomic_store_n(&has_begun, 1, __ATOMIC_RELAXED);
                FETCH(5); /* race: task */
            }
            await(&has_begun);
            if (cured) {
#pragma omp taskwait
            }
            sink = INTS(w)[5]; /* race: task */
        }
    }
    for (int i = 0; i < 6; i++) FETCH(i);
    close_locked(&w);
}

/* The first thread waits within MPI, and serves the put there, while the other loads. */
static void beside_a_wait(void) {
    struct window w = open_locked(CREATE_MALLOC);
    if (w.rank == 0) {
        PUT(w, &one, 1, 0), MPI_Win_flush(1, w.win); /* race: waiting */
        usleep(50000);
        MPI_Barrier(w.comm);
    } else {
#pragma omp parallel num_threads(2)
        {
            if (omp_get_thread_num() == 0) MPI_Barrier(w.comm);
            else usleep(20000);
            if (cured) {
#pragma omp barrier
            }
            sink = INTS(w)[0]; /* race: waiting */
        }
    }
    close_locked(&w);
}

int main(int argc, char **argv) {
    cured = argc > 1 && strcmp(argv[1], "cured") == 0;
    start_with(MPI_THREAD_SERIALIZED);
    CHECK_EQUAL(world_size, 2);
    RUN(constructs);
    RUN(beside_a_wait);
    int code = finish();
    printf("rank %d has finished\n", world_rank);
    return code;
}
