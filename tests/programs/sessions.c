/* Open MPI 5.0 and later: windows without MPI_Init, and one of them left open at the end. */
#include <pthread.h>

#include "support.h"

#define LOCKS 500000

struct locker {
    MPI_Win win;
    int target;
};

static void *lock_and_add(void *argument) {
    struct locker *locker = argument;
    int one = 1;
    for (int i = 0; i < LOCKS; i++) {
        MPI_Win_lock(MPI_LOCK_SHARED, locker->target, 0, locker->win);
        MPI_Accumulate(&one, 1, MPI_INT, locker->target, 0, 1, MPI_INT, MPI_SUM, locker->win);
        MPI_Win_unlock(locker->target, locker->win);
    }
    return NULL;
}

/* 5.0 gives a later session the level that it asks for. 6.0 may give it only MPI_THREAD_SERIALIZED. */
static bool lets_threads_overlap(MPI_Session session) {
    MPI_Info info;
    char level[64] = "";
    int length = sizeof level, found;
    MPI_Session_get_info(session, &info);
    MPI_Info_get_string(info, "thread_level", &length, level, &found);
    MPI_Info_free(&info);
    bool is_multiple = strcmp(level, "MPI_THREAD_MULTIPLE") == 0;
    CHECK(is_multiple || (OMPI_MAJOR_VERSION > 5 && strcmp(level, "MPI_THREAD_SERIALIZED") == 0));
    return is_multiple;
}

static void a_later_session_may_bring_threads(void) {
    MPI_Info info;
    MPI_Session session;
    MPI_Group everybody;
    MPI_Comm comm;
    MPI_Win win;
    int *sum;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", "MPI_THREAD_MULTIPLE");
    MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &everybody);
    MPI_Comm_create_from_group(everybody, "threads", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Win_allocate(sizeof *sum, sizeof *sum, MPI_INFO_NULL, comm, &sum, &win);
    CHECK(RSRDMA_Win_path(win, 0) != NULL);
    *sum = 0;
    MPI_Barrier(comm);

    if (world_rank == 0) {
        pthread_t other;
        struct locker lockers[] = {{win, 0}, {win, 1}};
        bool overlap = lets_threads_overlap(session);
        if (!overlap) lock_and_add(&lockers[1]);
        CHECK(pthread_create(&other, NULL, lock_and_add, &lockers[0]) == 0);
        if (overlap) lock_and_add(&lockers[1]);
        pthread_join(other, NULL);
    }
    MPI_Barrier(comm);
    MPI_Win_lock(MPI_LOCK_SHARED, world_rank, 0, win);
    CHECK_EQUAL(*sum, world_rank < 2 ? LOCKS : 0);
    MPI_Win_unlock(world_rank, win);
    MPI_Win_free(&win);
    MPI_Comm_free(&comm);
    MPI_Group_free(&everybody);
    MPI_Info_free(&info);
    MPI_Session_finalize(&session);
}

int main(void) {
    MPI_Session session;
    MPI_Group everybody;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &everybody);
    MPI_Comm_create_from_group(everybody, "sessions", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &world_rank);
    MPI_Comm_size(comm, &world_size);

    int *sum, one = 1;
    MPI_Win win[2];
    for (int i = 0; i < 2; i++) {
        MPI_Win_allocate(sizeof *sum, sizeof *sum, MPI_INFO_NULL, comm, &sum, &win[i]);
        CHECK(RSRDMA_Win_path(win[i], 0) != NULL);
        *sum = 0;
        MPI_Win_post(everybody, 0, win[i]);
        MPI_Win_start(everybody, 0, win[i]);
        for (int peer = 0; peer < world_size; peer++) MPI_Accumulate(&one, 1, MPI_INT, peer, 0, 1, MPI_INT, MPI_SUM, win[i]);
        MPI_Win_complete(win[i]);
        MPI_Win_wait(win[i]);
        CHECK_EQUAL(*sum, world_size);
    }
    MPI_Win_free(&win[0]);

    /* With no MPI_COMM_WORLD to raise it on, a request's error comes at the next synchronisation. */
    MPI_Request request;
    MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &win[0]);
    MPI_Win_set_errhandler(win[0], MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, win[0]);
    MPI_Rget(&one, 1, MPI_INT, (world_rank + 1) % world_size, 4096, 1, MPI_INT, win[0], &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK_CLASS(MPI_Win_unlock_all(win[0]), MPI_ERR_RMA_RANGE);
    MPI_Win_free(&win[0]);

    a_later_session_may_bring_threads();
    MPI_Group_free(&everybody);
    MPI_Comm_free(&comm);
    return MPI_Session_finalize(&session);
}
