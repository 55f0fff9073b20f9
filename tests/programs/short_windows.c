/* Windows that live for one epoch, which begins as soon as their constructor returns on the origin. */
#include "support.h"

#define TURNS 60

/* Each rank adds to every other word of the next one's, which it knows the size of. */
static void use_at_once(MPI_Comm comm, enum flavor flavor, int turn) {
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size, count = 1 + turn * turn % 700;
    MPI_Aint bytes = 2 * (count + rank) * sizeof(int64_t);
    int64_t *base, *operands = zeroed(count * sizeof(int64_t));
    MPI_Datatype every_other;
    MPI_Type_vector(count, 1, 2, MPI_INT64_T, &every_other);
    MPI_Type_commit(&every_other);
    for (int i = 0; i < count; i++) operands[i] = 1000 * turn + rank + i;

    MPI_Win win;
    if (flavor == ALLOCATE) {
        MPI_Win_allocate(bytes, sizeof *base, MPI_INFO_NULL, comm, &base, &win);
    } else {
        if (flavor == CREATE_MALLOC) base = malloc(bytes);
        else MPI_Alloc_mem(bytes, MPI_INFO_NULL, &base);
        MPI_Win_create(base, bytes, sizeof *base, MPI_INFO_NULL, comm, &win);
    }
    if (turn % 2) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, win);
    else MPI_Win_lock_all(0, win);
    MPI_Accumulate(operands, count, MPI_INT64_T, next, 2 * next, 1, every_other, MPI_REPLACE, win);
    MPI_Accumulate(operands, count, MPI_INT64_T, next, 2 * next, 1, every_other, MPI_SUM, win);
    if (turn % 2) MPI_Win_unlock(next, win);
    else MPI_Win_unlock_all(win);
    MPI_Barrier(comm);

    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win);
    for (int i = 0; i < count; i++) CHECK_EQUAL(base[2 * (rank + i)], 2 * (1000 * turn + previous + i));
    MPI_Win_unlock(rank, win);
    if (!on_stock) check_paths(win, flavor);
    MPI_Win_free(&win);
    if (flavor == CREATE_MALLOC) free(base);
    if (flavor == CREATE_ALLOC_MEM) MPI_Free_mem(base);
    MPI_Type_free(&every_other);
    free(operands);
}

static const enum flavor flavors[] = {CREATE_MALLOC, CREATE_ALLOC_MEM, ALLOCATE};

static void on_one_communicator(void) {
    for (int turn = 0; turn < TURNS; turn++) use_at_once(MPI_COMM_WORLD, flavors[turn / 4 % 3], turn);
}

/* Groups of one size, and one group in two orders, which a library may give the same handle. */
static void on_a_new_communicator_each_time(void) {
    for (int turn = 0; turn < TURNS; turn++) {
        int colours[] = {world_rank / 2, world_rank % 2, 0, 0}, kind = turn / 2 % LENGTH(colours);
        MPI_Comm comm;
        MPI_Comm_split(MPI_COMM_WORLD, colours[kind], kind == 3 ? -world_rank : world_rank, &comm);
        use_at_once(comm, flavors[turn / 20], turn);
        MPI_Comm_free(&comm);
    }
}

int main(void) {
    start();
    RUN(on_one_communicator);
    RUN(on_a_new_communicator_each_time);
    return finish();
}
