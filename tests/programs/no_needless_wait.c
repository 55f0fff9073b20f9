/* Nothing waits for a rank that it does not need. A rank stays outside MPI until the other has got on, so
 * a needless wait never ends. */
#include "side_channel.h"

static atomic_int *stage;
static int stages;

static void await_value(const struct window *w, int index, long value) {
    for (int unused; ((volatile long *)w->base)[index] != value; MPI_Win_sync(w->win))
        MPI_Iprobe(MPI_ANY_SOURCE, 0, w->comm, &unused, MPI_STATUS_IGNORE);
}

/* Rank 0 completes `count` puts locally, one by one, and then computes. */
static void puts_arrive(enum flavor flavor, int count) {
    if (flavor == SHARED) return;
    struct window w = open_window(flavor, count * sizeof(long));
    MPI_Win_lock_all(0, w.win);
    /* A connection is made on first use, which takes both ends. */
    long unused;
    MPI_Get(&unused, 1, MPI_LONG, w.next, at(&w, w.next, 0), 1, MPI_LONG, w.win);
    settle(&w);
    for (long round = 1; round <= 6; round++) {
        stages++;
        for (int i = 0; w.rank == 0 && i < count; i++) {
            MPI_Request request;
            MPI_Aint where = at(&w, 1, i * sizeof round);
            if (round % 3 == 0) {
                MPI_Rput(&round, 1, MPI_LONG, 1, where, 1, MPI_LONG, w.win, &request);
                MPI_Wait(&request, MPI_STATUS_IGNORE);
            } else {
                MPI_Put(&round, 1, MPI_LONG, 1, where, 1, MPI_LONG, w.win);
                round % 3 == 1 ? MPI_Win_flush_local(1, w.win) : MPI_Win_flush_local_all(w.win);
            }
        }
        if (w.rank == 0) compute_until(stage, stages);
        if (w.rank == 1) await_value(&w, count - 1, round);
        if (w.rank == 1) ++*stage;
        settle(&w);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void a_lone_put_leaves_at_once(enum flavor flavor) { puts_arrive(flavor, 1); }

static void the_end_of_a_burst_leaves_too(enum flavor flavor) { puts_arrive(flavor, 50); }

/* Without a progress thread, a target that computes is as good as stopped. */
static void request_calls_return_while_the_target_is_away(enum flavor flavor) {
    enum { COUNT = 1 << 20, PUT = 0, GET, ACCUMULATE, STRIDED_PUT, STRIDED_GET = STRIDED_PUT + 2, PARTS = STRIDED_GET + 2 };
    if (flavor == SHARED) return;
    struct window w = open_window(flavor, world_rank == 1 ? PARTS * COUNT * sizeof(long) : 8);
    long *data = new_pattern(COUNT * sizeof(long), 1), *got = zeroed(2 * COUNT * sizeof(long));
    long(*parts)[COUNT] = w.base;
    MPI_Datatype strided;
    MPI_Type_vector(COUNT / 1024, 1024, 2048, MPI_LONG, &strided);
    MPI_Type_commit(&strided);
    if (w.rank == 1) memcpy(parts[GET], data, sizeof parts[0]), memcpy(parts[STRIDED_GET], data, sizeof parts[0]);
    MPI_Win_lock_all(0, w.win);
    settle(&w);
    stages += 2;
    if (w.rank == 1) ++*stage;
    if (w.rank == 1) compute_until(stage, stages);
    if (w.rank == 0) {
        MPI_Request requests[5];
#define PART(index) at(&w, 1, (index) * sizeof parts[0])
        compute_until(stage, stages - 1);
        MPI_Rput(data, COUNT, MPI_LONG, 1, PART(PUT), COUNT, MPI_LONG, w.win, &requests[0]);
        MPI_Rget(got, COUNT, MPI_LONG, 1, PART(GET), COUNT, MPI_LONG, w.win, &requests[1]);
        MPI_Raccumulate(data, COUNT, MPI_LONG, 1, PART(ACCUMULATE), COUNT, MPI_LONG, MPI_SUM, w.win, &requests[2]);
        MPI_Rput(data, COUNT, MPI_LONG, 1, PART(STRIDED_PUT), 1, strided, w.win, &requests[3]);
        MPI_Rget(got + COUNT, COUNT, MPI_LONG, 1, PART(STRIDED_GET), 1, strided, w.win, &requests[4]);
        /* The operations that are queued must not need the datatype any more. */
        MPI_Type_free(&strided);
        ++*stage;
        MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
        CHECK_BYTES(got, data, sizeof parts[0]);
        CHECK_BYTES(got + COUNT + 1024, data + 2048, 1024 * sizeof(long));
        memset(data, 0, sizeof parts[0]);
    } else {
        MPI_Type_free(&strided);
    }
    settle(&w);
    if (w.rank == 1) {
        CHECK_BYTES(parts[PUT], data, sizeof parts[0]);
        CHECK_BYTES(parts[ACCUMULATE], data, sizeof parts[0]);
        CHECK_BYTES(&parts[STRIDED_PUT + 1][COUNT - 2048], data + COUNT - 1024, 1024 * sizeof(long));
    }
    MPI_Win_unlock_all(w.win);
    free(data);
    free(got);
    close_window(&w);
}

/* Without a progress thread, only rank 0's polls can serve rank 1. It polls only while a fetch is under way, and
 * naps until that may have arrived. So a few polls have to do for each. */
static void a_rank_that_naps_serves_at_each_poll(enum flavor flavor) {
    enum { FETCHES = 40, POLLS_FOR_EACH = 25 };
    if (flavor == SHARED) return;
    struct window w = open_window(flavor, sizeof(long));
    long one = 1, old, polls = 0;
    MPI_Win_lock_all(0, w.win);
    MPI_Get(&old, 1, MPI_LONG, 0, at(&w, 0, 0), 1, MPI_LONG, w.win);
    settle(&w);
    for (int i = 0; i < FETCHES; i++) {
        stages++;
        if (w.rank == w.size - 1) {
            ++*stage;
            MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, at(&w, 0, 0), MPI_SUM, w.win);
            MPI_Win_flush(0, w.win);
        }
        if (w.rank == 0) compute_until(stage, stages);
        for (; w.rank == 0 && *(volatile long *)w.base <= i; polls++) {
            usleep(2000);
            i % 2 ? MPI_Win_flush(0, w.win) : MPI_Win_sync(w.win);
        }
    }
    CHECK(polls <= FETCHES * POLLS_FOR_EACH);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

/* Run with stall_is_error. The last rank gives up on a lock that rank 0 holds, which fails its window. */
static void a_lock_that_timed_out_leaves_no_ticket(void) {
    for (enum flavor flavor = ALLOCATE; flavor < FLAVORS; flavor += DYNAMIC - ALLOCATE) {
        struct window w = open_window(flavor, sizeof(long));
        MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
        if (w.rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        MPI_Barrier(w.comm);
        if (w.rank == w.size - 1) {
            CHECK_CLASS(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win), MPI_ERR_OTHER);
        }
        MPI_Barrier(w.comm);
        if (w.rank == 0) {
            OK(MPI_Win_unlock(0, w.win));
            OK(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win));
            OK(MPI_Win_unlock(0, w.win));
        }
        MPI_Barrier(w.comm);
    }
}

int main(void) {
    start();
    stage = new_side_counter();
    if (getenv("OMPI_MCA_osc_rsrdma_stall_is_error")) {
        RUN(a_lock_that_timed_out_leaves_no_ticket);
    } else if (parameter_is("OMPI_MCA_osc_rsrdma_helper_thread", "0")) {
        RUN_ON_EVERY_FLAVOR(a_lone_put_leaves_at_once);
        RUN_ON_EVERY_FLAVOR(a_rank_that_naps_serves_at_each_poll);
        RUN_ON_EVERY_FLAVOR(request_calls_return_while_the_target_is_away);
    } else {
        RUN_ON_EVERY_FLAVOR(the_end_of_a_burst_leaves_too);
    }
    return finish();
}
