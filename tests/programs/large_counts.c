/* MPI 4.0: counts and units beyond an int, and rsrdma.h with the values of the program's ABI. */
#include <rsrdma.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "FAILED: %s\n", #condition), (void)MPI_Abort(MPI_COMM_WORLD, 1)))

int main(void) {
    const MPI_Count many = (1LL << 31) + 5;
    int rank;
    MPI_Win win;
    MPI_Request request;
    MPI_Datatype ends;
    char *base, *mine = calloc(many, 1), found[2] = {0, 0}, one = 1, before = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    /* With this unit, displacement 1 is the last byte. */
    MPI_Win_allocate_c(rank == 1 ? many : 0, many - 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Type_create_hvector_c(2, 1, many - 1, MPI_SIGNED_CHAR, &ends);
    MPI_Type_commit(&ends);
    MPI_Win_lock_all(0, win);
    if (rank == 0) {
        mine[0] = 10;
        mine[many - 1] = 20;
        MPI_Put_c(mine, many, MPI_SIGNED_CHAR, 1, 0, many, MPI_SIGNED_CHAR, win);
        MPI_Win_flush(1, win);
        MPI_Fetch_and_op(&one, &before, MPI_SIGNED_CHAR, 1, 1, MPI_SUM, win);
        MPI_Win_flush(1, win);
        MPI_Rget_c(found, 2, MPI_SIGNED_CHAR, 1, 0, 1, ends, win, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(before == 20 && found[0] == 10 && found[1] == 21);
    }
    CHECK(RSRDMA_Win_path(win, 1) != NULL && RSRDMA_Win_path(MPI_WIN_NULL, 1) == NULL);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
#define NOTIFY(type, rank, op) RSRDMA_Accumulate_notify(&one, 0, type, rank, 0, 0, type, op, 0, win)
    CHECK(NOTIFY(MPI_SIGNED_CHAR, 1, MPI_SUM) == MPI_SUCCESS && NOTIFY(MPI_DOUBLE, MPI_PROC_NULL, MPI_MAX) == MPI_SUCCESS);
    CHECK(NOTIFY(MPI_DATATYPE_NULL, 1, MPI_SUM) == MPI_ERR_TYPE && NOTIFY(MPI_INT, 1, MPI_NO_OP) == MPI_ERR_OP);
    CHECK(RSRDMA_Notify_wait(win, 0, rank == 1 ? 2 : 0, NULL) == MPI_SUCCESS);
    MPI_Win_unlock_all(win);
    CHECK(NOTIFY(MPI_INT, 1, MPI_SUM) == MPI_ERR_RMA_SYNC);

    MPI_Aint size, unit;
    MPI_Win_shared_query_c(win, rank, &size, &unit, &base);
    CHECK(rank == 0 || (size == many && unit == many - 1));
    MPI_Type_free(&ends);
    MPI_Win_free(&win);
    return MPI_Finalize();
}
