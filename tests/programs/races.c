/* races [cured]: races between operations, loads and stores, and each kind of order that cures them. For two ranks. */
#include "races.h"

#include <fcntl.h>
#include <pthread.h>

static void tell(const struct window *w, int from) {
    if (w->rank == from) MPI_Send(NULL, 0, MPI_INT, 1 - from, 0, w->comm);
    else MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, w->comm, MPI_STATUS_IGNORE);
}

static void fences(enum flavor flavor) {
    struct window w = open_window(flavor, 256);
    int got = 0;
    MPI_Win_fence(MPI_MODE_NOPRECEDE, w.win);
    if (w.size > 1 && w.rank == 0) {
        PUT(w, &one, 1, 3); /* race: load */
        GET(w, &got, 1, 5); /* race: store */
        PUT(w, &one, 1, 7); /* race: two_puts */
    }
    CURE(MPI_Win_fence(0, w.win));
    if (w.rank == 1) {
        sink = INTS(w)[3]; /* race: load */
        INTS(w)[5] = 1; /* race: store */
        PUT(w, &one, 1, 7); /* race: two_puts */
        INTS(w)[4] = INTS(w)[2] + INTS(w)[5];
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    if (w.rank == 1) CHECK_EQUAL(INTS(w)[3] + INTS(w)[7], 2);
    close_window(&w);
}

static void datatypes(void) {
    struct window w = open_window(ALLOCATE, 256);
    int ints[8] = {0};
    float real = 0;
    MPI_Datatype column;
    MPI_Type_vector(8, 1, 4, MPI_INT, &column);
    MPI_Type_commit(&column);
    MPI_Win_fence(0, w.win);
    if (w.rank == 0) {
        MPI_Put(ints, 8, MPI_INT, 0, 0, 1, column, w.win); /* race: columns */
        MPI_Accumulate(ints, 2, MPI_INT, 1, 0, 2, MPI_INT, MPI_SUM, w.win); /* race: elements */
        MPI_Accumulate(ints, 2, MPI_INT, 1, 32, 2, MPI_INT, MPI_SUM, w.win); /* race: alignment */
    } else {
        MPI_Put(ints, 8, MPI_INT, 0, 4, 1, column, w.win);
        MPI_Put(ints, 8, MPI_INT, 0, cured ? 8 : 112, 1, column, w.win); /* race: columns */
        MPI_Accumulate(&real, 1, MPI_FLOAT, 1, cured ? 8 : 4, 1, MPI_FLOAT, MPI_SUM, w.win); /* race: elements */
        MPI_Accumulate(ints, 1, MPI_INT, 1, cured ? 36 : 34, 1, MPI_INT, MPI_SUM, w.win); /* race: alignment */
    }
    MPI_Win_fence(0, w.win);
    MPI_Type_free(&column);
    close_window(&w);
}

static void buffers(void) {
    struct window w = open_locked(CREATE_MALLOC);
    static volatile int global;
    volatile int local[2] = {0}, *heap = zeroed(64);
    char text[64] = "beside";
    MPI_Request requests[2];
    PUT(w, (int *)&local[0], w.next, 0); /* race: origin */
    sink = local[0], local[1] = 1;
    CURE(MPI_Win_flush_local(w.next, w.win));
    local[0] = 1; /* race: origin */
    GET(w, (int *)heap, w.next, 1); /* race: result */
    CURE(MPI_Win_flush_local_all(w.win));
    sink = *heap; /* race: result */
    MPI_Rget((int *)&global, 1, MPI_INT, w.next, 8, 1, MPI_INT, w.win, &requests[0]); /* race: request */
    MPI_Rget((int *)heap + 1, 1, MPI_INT, w.next, 8, 1, MPI_INT, w.win, &requests[1]);
    MPI_Wait(&requests[cured ? 0 : 1], MPI_STATUS_IGNORE);
    sink = global; /* race: request */
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);

    /* strlen reads beyond the end of its string. */
    GET(w, text + 8, w.next, 3); /* race: copy */
    size_t (*volatile measure)(const char *) = strlen;
    void *(*volatile copy)(void *, const void *, size_t) = memcpy;
    CHECK_EQUAL(measure(text), 6);
    CURE(MPI_Win_flush(w.next, w.win));
    copy(text + 32, text, 12); /* race: copy */
    GET(w, (int *)heap + 2, w.next, 3); /* race: message */
    CURE(MPI_Win_flush(w.next, w.win));
    MPI_Sendrecv((int *)heap + 2, 1, MPI_INT, 0, 0, text, 1, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE); /* race: message */
    int zeros = open("/dev/zero", O_RDONLY);
    PUT(w, (int *)heap + 3, w.next, 4); /* race: system_call */
    CURE(MPI_Win_flush(w.next, w.win));
    CHECK_EQUAL(read(zeros, (int *)heap + 3, 4), 4); /* race: system_call */
    close(zeros);
    close_locked(&w);
    free((int *)heap);
}

static void flushes(void) {
    struct window w = open_locked(DYNAMIC);
    if (w.rank == 0) PUT(w, &one, 1, 0); /* race: local_flush */
    cured ? MPI_Win_flush(1, w.win) : MPI_Win_flush_local(1, w.win);
    tell(&w, 0);
    if (w.rank == 1) sink = INTS(w)[0]; /* race: local_flush */
    close_locked(&w);
}

/* Only the second of two messages follows the put. Their communicators and their tags do not tell them apart. */
static void messages(void) {
    struct window w = open_locked(ALLOCATE);
    MPI_Comm copy;
    MPI_Request requests[2];
    MPI_Comm_dup(w.comm, &copy);
    for (int i = 0; i < 2; i++) {
        if (w.rank == 0) {
            MPI_Send_init(NULL, 0, MPI_INT, 1, 5, w.comm, &requests[0]);
            MPI_Start(&requests[0]);
            PUT(w, &one, 1, i); /* race: first_message */
            MPI_Win_flush(1, w.win);
            MPI_Isend(NULL, 0, MPI_INT, 1, 5, i ? copy : w.comm, &requests[1]);
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
            MPI_Request_free(&requests[0]);
        } else {
            MPI_Irecv(NULL, 0, MPI_INT, 0, 5, w.comm, &requests[0]);
            MPI_Irecv(NULL, 0, MPI_INT, 0, 5, i ? copy : w.comm, &requests[1]);
            for (int is_over = 0; !is_over;) MPI_Test(&requests[cured], &is_over, MPI_STATUS_IGNORE);
            sink = INTS(w)[i]; /* race: first_message */
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        }
    }
    MPI_Comm_free(&copy);
    if (w.rank == 0) {
        PUT(w, &one, 1, 2), MPI_Win_flush(1, w.win); /* race: synchronous_send */
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, w.comm, MPI_STATUS_IGNORE);
    } else {
        (cured ? MPI_Ssend : MPI_Send)(NULL, 0, MPI_INT, 0, 0, w.comm);
        sink = INTS(w)[2]; /* race: synchronous_send */
    }
    close_locked(&w);
}

static void collectives(void) {
    struct window w = open_locked(ALLOCATE);
    int value = 0, total;
    MPI_Request request;
    if (w.rank == 0) PUT(w, &one, 1, 0), MPI_Win_flush_all(w.win); /* race: broadcast */
    MPI_Bcast(&value, 1, MPI_INT, cured ? 0 : 1, w.comm);
    if (w.rank == 1) sink = INTS(w)[0]; /* race: broadcast */
    if (w.rank == 0) PUT(w, &one, 1, 1), MPI_Win_flush_all(w.win); /* race: reduction */
    MPI_Reduce(&value, &total, 1, MPI_INT, MPI_SUM, cured ? 1 : 0, w.comm);
    if (w.rank == 1) sink = INTS(w)[1]; /* race: reduction */
    if (w.rank == 0) PUT(w, &one, 1, 2), MPI_Win_flush_all(w.win); /* race: nonblocking */
    MPI_Ibarrier(w.comm, &request);
    CURE(MPI_Wait(&request, MPI_STATUS_IGNORE));
    if (w.rank == 1) sink = INTS(w)[2]; /* race: nonblocking */
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    close_locked(&w);
}

/* MPI_Win_complete does not complete a put at its target. */
static void exposure(void) {
    struct window w = open_window(CREATE_ALLOC_MEM, 256);
    open_epoch(w.rank ? MPI_Win_post : MPI_Win_start, &w, only(w.next), 0);
    if (w.rank == 0) PUT(w, &one, 1, 0), MPI_Win_complete(w.win); /* race: before_wait */
    tell(&w, 0);
    if (w.rank == 1) {
        CURE(MPI_Win_wait(w.win));
        sink = INTS(w)[0]; /* race: before_wait */
        if (!cured) MPI_Win_wait(w.win);
    }
    close_window(&w);
}

static void locks(void) {
    struct window w = open_window(ALLOCATE, 256);
    MPI_Win_lock(cured && w.rank == 0 ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 1, 0, w.win);
    if (w.rank == 0) PUT(w, &one, 1, 0); /* race: shared_locks */
    if (w.rank == 1) sink = INTS(w)[0]; /* race: shared_locks */
    MPI_Win_unlock(1, w.win);
    close_window(&w);
}

/* Each flag is seen, and so may be reset. But it orders only the data that was complete before it. */
static void flags(void) {
    struct window w = open_locked(ALLOCATE);
    int seen = 0;
    if (w.rank == 0) {
        PUT(w, &one, 1, 8); /* race: fetched_flag */
        CURE(MPI_Win_flush(1, w.win));
        MPI_Accumulate(&one, 1, MPI_INT, 1, 0, 1, MPI_INT, MPI_SUM, w.win);
        MPI_Win_flush(1, w.win);
    } else {
        while (!seen) MPI_Fetch_and_op(NULL, &seen, MPI_INT, 1, 0, MPI_NO_OP, w.win), MPI_Win_flush(1, w.win);
        INTS(w)[0] = INTS(w)[8]; /* race: fetched_flag */
    }
    MPI_Barrier(w.comm);
    if (w.rank == 0) {
        PUT(w, &one, 1, 9); /* race: polled_flag */
        CURE(MPI_Win_flush(1, w.win));
        MPI_Accumulate(&one, 1, MPI_INT, 1, 4, 1, MPI_INT, MPI_SUM, w.win);
        MPI_Win_flush(1, w.win);
    } else {
        do MPI_Win_sync(w.win);
        while (INTS(w)[1] == 0);
        sink = INTS(w)[9]; /* race: polled_flag */
        /* To have polled does not complete a rank's own accumulates. */
        MPI_Accumulate(&one, 1, MPI_INT, 1, 8, 1, MPI_INT, MPI_SUM, w.win); /* race: own_flag */
        CURE(MPI_Win_flush(1, w.win));
        GET(w, &seen, 1, 2); /* race: own_flag */
    }
    close_locked(&w);
}

static void extensions(void) {
    struct window w = open_locked(ALLOCATE);
    const int rows[2] = {1, 2};
    const int64_t indices[2] = {64 + 10 + 2 * w.rank, cured ? 20 + w.rank : 20};
    if (w.rank == 0) {
        RSRDMA_Put_notify(&one, 1, MPI_INT, 1, 0, 1, MPI_INT, 0, w.win); /* race: notification */
        RSRDMA_Put_indexed(rows, 2, NULL, indices, 1, MPI_INT, w.win); /* race: rows */
    } else {
        CURE(RSRDMA_Notify_wait(w.win, 0, 1, NULL));
        sink = INTS(w)[0]; /* race: notification */
        RSRDMA_Put_indexed(rows, 2, NULL, indices, 1, MPI_INT, w.win); /* race: rows */
    }
    close_locked(&w);
}

/* Two windows on the same memory, in which a buffer lies too. */
static void aliases(void) {
    struct window w = open_locked(CREATE_MALLOC);
    MPI_Win other;
    MPI_Win_create((int *)w.base + 8, 64, 4, MPI_INFO_NULL, w.comm, &other);
    MPI_Win_lock_all(0, other);
    if (w.rank == 0) {
        MPI_Put(&one, 1, MPI_INT, 1, 1, 1, MPI_INT, other); /* race: two_windows */
        MPI_Put(&one, 1, MPI_INT, 1, 2, 1, MPI_INT, other); /* race: buffer_in_window */
    }
    MPI_Win_unlock_all(other);
    CURE(MPI_Barrier(w.comm));
    if (w.rank == 1) {
        PUT(w, &one, 1, 9); /* race: two_windows */
        PUT(w, (int *)w.base + 10, 0, 0); /* race: buffer_in_window */
    }
    MPI_Win_free(&other);
    close_locked(&w);
}

/* A rank loads from its neighbour's part of a shared window. */
static void neighbours(void) {
    struct window w = open_locked(SHARED);
    if (w.size > 1 && w.rank == 1) PUT(w, &one, 1, 0), MPI_Win_flush(1, w.win); /* race: on_one_host */
    CURE(MPI_Barrier(w.comm));
    if (w.size > 1 && w.rank == 0) sink = INTS(w)[64]; /* race: on_one_host */
    close_locked(&w);
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t barrier;

static void *load_thrice(void *window) {
    const struct window *w = window;
    sink = INTS(*w)[0]; /* race: creation */
    CURE(pthread_mutex_lock(&mutex));
    sink = INTS(*w)[1]; /* race: mutex */
    CURE(pthread_mutex_unlock(&mutex));
    CURE(pthread_barrier_wait(&barrier));
    sink = INTS(*w)[2]; /* race: barrier */
    return NULL;
}

static void threads(void) {
    struct window w = open_locked(CREATE_MALLOC);
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 2);
    if (!cured) pthread_create(&thread, NULL, load_thrice, &w);
    PUT(w, &one, w.rank, 0), MPI_Win_flush_all(w.win); /* race: creation */
    CURE(pthread_create(&thread, NULL, load_thrice, &w));
    CURE(pthread_mutex_lock(&mutex));
    PUT(w, &one, w.rank, 1), MPI_Win_flush_all(w.win); /* race: mutex */
    CURE(pthread_mutex_unlock(&mutex));
    PUT(w, &one, w.rank, 2), MPI_Win_flush_all(w.win); /* race: barrier */
    CURE(pthread_barrier_wait(&barrier));
    pthread_join(thread, NULL);
    for (int i = 0; i < 3; i++) PUT(w, &one, w.rank, i);
    close_locked(&w);
}

int main(int argc, char **argv) {
    cured = argc > 1 && strcmp(argv[1], "cured") == 0;
    start_with(MPI_THREAD_FUNNELED);
    CHECK_EQUAL(world_size, 2);
    RUN_ON_EVERY_FLAVOR(fences);
    RUN(datatypes);
    RUN(buffers);
    RUN(flushes);
    RUN(messages);
    RUN(collectives);
    RUN(exposure);
    RUN(locks);
    RUN(flags);
    RUN(extensions);
    RUN(aliases);
    RUN(neighbours);
    RUN(threads);
    int code = finish();
    printf("rank %d has finished\n", world_rank);
    return code;
}
