/* MPI 4.0 sessions: windows without MPI_Init, and one of them left open at the end. */
#include <pthread.h>

#include "support.h"

/* Each is a round trip across hosts. */
static int locks_between_the_first_two(MPI_Win win) {
    return strcmp(RSRDMA_Win_path(win, !world_rank), "ofi") == 0 ? 20000 : 500000;
}

struct world {
    MPI_Session session;
    MPI_Group everybody;
    MPI_Comm comm;
};

static struct world open_world(MPI_Info info, const char *tag) {
    struct world world;
    MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, &world.session);
    MPI_Group_from_session_pset(world.session, "mpi://WORLD", &world.everybody);
    MPI_Comm_create_from_group(world.everybody, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &world.comm);
    return world;
}

static int close_world(struct world *world) {
    MPI_Group_free(&world->everybody);
    MPI_Comm_free(&world->comm);
    return MPI_Session_finalize(&world->session);
}

static int *allocate_sum(MPI_Comm comm, MPI_Win *win) {
    int *sum;
    MPI_Win_allocate(sizeof *sum, sizeof *sum, MPI_INFO_NULL, comm, &sum, win);
    CHECK(RSRDMA_Win_path(*win, 0) != NULL);
    *sum = 0;
    return sum;
}

struct locker {
    MPI_Win win;
    int target;
};

static void *lock_and_add(void *argument) {
    struct locker *locker = argument;
    int one = 1;
    for (int left = locks_between_the_first_two(locker->win); left > 0; left--) {
        MPI_Win_lock(MPI_LOCK_SHARED, locker->target, 0, locker->win);
        MPI_Accumulate(&one, 1, MPI_INT, locker->target, 0, 1, MPI_INT, MPI_SUM, locker->win);
        MPI_Win_unlock(locker->target, locker->win);
    }
    return NULL;
}

/* Open MPI 5.0 gives a later session the level that it asks for. Others may give it less. */
static bool lets_threads_overlap(MPI_Session session) {
    MPI_Info info;
    char level[64] = "";
    int length = sizeof level, found;
    MPI_Session_get_info(session, &info);
    MPI_Info_get_string(info, "thread_level", &length, level, &found);
    MPI_Info_free(&info);
    bool is_multiple = strcmp(level, "MPI_THREAD_MULTIPLE") == 0;
    CHECK(is_multiple || !is_component_of(5));
    return is_multiple;
}

static void a_later_session_may_bring_threads(void) {
    MPI_Info info;
    MPI_Win win;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", "MPI_THREAD_MULTIPLE");
    struct world world = open_world(info, "threads");
    int *sum = allocate_sum(world.comm, &win);
    MPI_Barrier(world.comm);

    if (world_rank == 0) {
        pthread_t other;
        struct locker lockers[] = {{win, 0}, {win, 1}};
        bool overlap = lets_threads_overlap(world.session);
        if (!overlap) lock_and_add(&lockers[1]);
        CHECK(pthread_create(&other, NULL, lock_and_add, &lockers[0]) == 0);
        if (overlap) lock_and_add(&lockers[1]);
        pthread_join(other, NULL);
    }
    MPI_Barrier(world.comm);
    MPI_Win_lock(MPI_LOCK_SHARED, world_rank, 0, win);
    CHECK_EQUAL(*sum, world_rank < 2 ? locks_between_the_first_two(win) : 0);
    MPI_Win_unlock(world_rank, win);
    MPI_Win_free(&win);
    MPI_Info_free(&info);
    close_world(&world);
}

int main(void) {
    struct world world = open_world(MPI_INFO_NULL, "sessions");
    MPI_Comm_rank(world.comm, &world_rank);
    MPI_Comm_size(world.comm, &world_size);

    int one = 1;
    MPI_Win win[2];
    for (int i = 0; i < 2; i++) {
        int *sum = allocate_sum(world.comm, &win[i]);
        MPI_Win_post(world.everybody, 0, win[i]);
        MPI_Win_start(world.everybody, 0, win[i]);
        for (int peer = 0; peer < world_size; peer++) MPI_Accumulate(&one, 1, MPI_INT, peer, 0, 1, MPI_INT, MPI_SUM, win[i]);
        MPI_Win_complete(win[i]);
        MPI_Win_wait(win[i]);
        CHECK_EQUAL(*sum, world_size);
    }
    MPI_Win_free(&win[0]);

    /* With no MPI_COMM_WORLD to raise it on, a request's error comes at the next synchronisation. */
    MPI_Request request;
    MPI_Win_create_dynamic(MPI_INFO_NULL, world.comm, &win[0]);
    MPI_Win_set_errhandler(win[0], MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, win[0]);
    MPI_Rget(&one, 1, MPI_INT, (world_rank + 1) % world_size, 4096, 1, MPI_INT, win[0], &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK_CLASS(MPI_Win_unlock_all(win[0]), MPI_ERR_RMA_RANGE);
    MPI_Win_free(&win[0]);

    a_later_session_may_bring_threads();
    return close_world(&world);
}
