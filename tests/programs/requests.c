/* Rput, Rget, Raccumulate and Rget_accumulate. */
#include "support.h"

/* Tens of thousands outstanding, of all four kinds, in one Waitall with sends, receives and a barrier. */
static void any_number_mixed_with_other_requests(enum flavor flavor) {
    enum { EACH = 5000, PUT = 0, GET, ACCUMULATE, GET_ACCUMULATE, KINDS };
    struct window w = open_window(flavor, KINDS * EACH * sizeof(int));
    static int values[EACH], got[EACH], fetched[EACH];
    static MPI_Request requests[KINDS * EACH + 3];
    int(*mine)[KINDS] = w.base, received = -1, n = 0;
    for (int i = 0; i < EACH; i++) values[i] = i, mine[i][GET] = -i, mine[i][ACCUMULATE] = mine[i][GET_ACCUMULATE] = 7;
    MPI_Win_lock_all(0, w.win);
    settle(&w);

    MPI_Irecv(&received, 1, MPI_INT, w.previous, 0, w.comm, &requests[n++]);
    for (int i = 0; i < EACH; i++) {
        int target = (w.rank + i) % w.size;
        MPI_Aint row = at(&w, target, i * sizeof mine[0]);
        MPI_Rput(&values[i], 1, MPI_INT, target, row + 4 * PUT, 1, MPI_INT, w.win, &requests[n++]);
        MPI_Rget(&got[i], 1, MPI_INT, target, row + 4 * GET, 1, MPI_INT, w.win, &requests[n++]);
        MPI_Raccumulate(&values[i], 1, MPI_INT, target, row + 4 * ACCUMULATE, 1, MPI_INT, MPI_SUM, w.win, &requests[n++]);
        MPI_Rget_accumulate(&values[i], 1, MPI_INT, &fetched[i], 1, MPI_INT, target, row + 4 * GET_ACCUMULATE, 1,
                            MPI_INT, MPI_PROD, w.win, &requests[n++]);
    }
    MPI_Isend(&w.rank, 1, MPI_INT, w.next, 0, w.comm, &requests[n++]);
    MPI_Ibarrier(w.comm, &requests[n++]);
    MPI_Waitall(n, requests, MPI_STATUSES_IGNORE);

    CHECK_EQUAL(received, w.previous);
    for (int i = 0; i < n; i++) CHECK(requests[i] == MPI_REQUEST_NULL);
    for (int i = 0; i < EACH; i++) {
        CHECK_EQUAL(got[i], -i);
        CHECK_EQUAL(fetched[i], 7);
        values[i] = got[i] = fetched[i] = -1;
    }
    settle(&w);
    for (int i = 0; i < EACH; i++) CHECK_BYTES(mine[i], ((int[]){i, -i, 7 + i, 7 * i}), sizeof mine[i]);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

enum { WAYS = 5 };

static void complete(MPI_Request *request, int way) {
    int done = 0, index, cancelled;
    MPI_Status status;
    if (way == 0) MPI_Wait(request, &status);
    if (way == 1) MPI_Waitany(1, request, &index, &status);
    while (way == 2 && !done) MPI_Test(request, &done, &status);
    while (way == 3 && !done) MPI_Testsome(1, request, &done, &index, &status);
    while (way == 4 && !done) MPI_Request_get_status(*request, &done, &status);
    if (way == 4) MPI_Request_free(request);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(*request == MPI_REQUEST_NULL && !cancelled);
}

/* Completion alone, with no flush, frees the origin's buffer or fills the result's. */
static void completion_hands_the_buffer_back(enum flavor flavor) {
    enum { BYTES = 1 << 20 };
    struct window w = open_window(flavor, BYTES);
    static char buffer[BYTES], expected[BYTES];
    MPI_Request request;
    for (int round = 0; round < 4 * WAYS; round++) {
        int bytes = (int[]){1, 3000, 70 * 1000, BYTES}[round % 4], way = round % WAYS;
        MPI_Aint where = at(&w, w.next, 0);
        fill_pattern(buffer, bytes, round);
        fill_pattern(expected, bytes, round);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w.next, 0, w.win);
        MPI_Rput(buffer, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, w.win, &request);
        complete(&request, way);
        memset(buffer, 0, bytes);
        MPI_Win_flush(w.next, w.win);

        MPI_Rget(buffer, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, w.win, &request);
        complete(&request, way);
        CHECK_BYTES(buffer, expected, bytes);

        MPI_Raccumulate(buffer, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, MPI_BXOR, w.win, &request);
        complete(&request, way);
        memset(buffer, 0xff, bytes);
        MPI_Rget_accumulate(NULL, 0, MPI_BYTE, buffer, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, MPI_NO_OP,
                            w.win, &request);
        complete(&request, way);
        memset(expected, 0, bytes);
        CHECK_BYTES(buffer, expected, bytes);
        MPI_Win_unlock(w.next, w.win);
    }
    close_window(&w);
}

static void requests_outlive_their_epoch_and_window(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    MPI_Request requests[4];
    int got[3], done;
    *(int *)w.base = 50 + w.rank;
    MPI_Barrier(w.comm);
    MPI_Win_lock_all(0, w.win);
    MPI_Rget(&got[0], 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT, w.win, &requests[0]);
    MPI_Win_flush(w.next, w.win);
    MPI_Test(&requests[0], &done, MPI_STATUS_IGNORE);
    CHECK(done);
    MPI_Rget(&got[1], 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT, w.win, &requests[1]);
    MPI_Rget(&got[2], 0, MPI_INT, w.next, at(&w, w.next, 0), 0, MPI_INT, w.win, &requests[2]);
    MPI_Rget(&got[2], 1, MPI_INT, MPI_PROC_NULL, 0, 1, MPI_INT, w.win, &requests[3]);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    CHECK_EQUAL(got[0], 50 + w.next);
    CHECK_EQUAL(got[1], 50 + w.next);
}

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(any_number_mixed_with_other_requests);
    RUN_ON_EVERY_FLAVOR(completion_hands_the_buffer_back);
    RUN_ON_EVERY_FLAVOR(requests_outlive_their_epoch_and_window);
    return finish();
}
