/* Uses everything once and frees what it made, so that a memory checker should find only one deliberate leak. */
#include "process.h"

static void windows_and_requests(enum flavor flavor) {
    enum { BYTES = 300 * 1000, COUNT = 100 };
    struct window w = open_window(flavor, BYTES);
    exercise(&w);

    MPI_Datatype every_other;
    MPI_Request request;
    MPI_Type_vector(COUNT, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    int *ones = malloc(COUNT * sizeof(int)), *found = malloc(COUNT * sizeof(int));
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    MPI_Win_fence(0, w.win);
    MPI_Put(ones, COUNT, MPI_INT, w.next, at(&w, w.next, 0), 1, every_other, w.win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    MPI_Win_lock_all(0, w.win);
    MPI_Rget_accumulate(ones, COUNT, MPI_INT, found, COUNT, MPI_INT, w.next, at(&w, w.next, 0), 1, every_other, MPI_SUM,
                        w.win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_unlock_all(w.win);
    CHECK_BYTES(found, ones, COUNT * sizeof(int));

    open_epoch(MPI_Win_post, &w, only(w.previous), 0);
    open_epoch(MPI_Win_start, &w, only(w.next), 0);
    MPI_Win_complete(w.win);
    MPI_Win_wait(w.win);
    MPI_Type_free(&every_other);
    free(ones);
    free(found);
    close_window(&w);
}

/* Memory that the application never set, and that a peer or the network did, counts as set. */
static void bulk_data_defines_memory(void) {
    char *base = malloc(BULK), *found = malloc(BULK), *data = new_pattern(BULK, 1);
    int next = (world_rank + 1) % world_size;
    MPI_Win win;
    MPI_Win_create(base, BULK, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    CHECK(RSRDMA_Win_path(win, next) != NULL);
    MPI_Win_fence(0, win);
    MPI_Put(data, BULK, MPI_BYTE, next, 0, BULK, MPI_BYTE, win);
    MPI_Win_fence(0, win);
    CHECK_BYTES(base, data, BULK);
    MPI_Get(found, BULK, MPI_BYTE, next, 0, BULK, MPI_BYTE, win);
    MPI_Win_fence(0, win);
    CHECK_BYTES(found, data, BULK);
    MPI_Win_free(&win);
    free(base);
    free(found);
    free(data);
}

/* Shows that the checker is at work, and that the suppressions spare the application's own faults. */
__attribute__((noinline)) static void leak_on_purpose(void) {
    for (int i = 0; i < 10; i++) {
        void *volatile lost = malloc(1);
        (void)lost;
    }
}

int main(void) {
    start();
    leak_on_purpose();
    RUN_ON_EVERY_FLAVOR(windows_and_requests);
    RUN(bulk_data_defines_memory);
    return finish();
}
