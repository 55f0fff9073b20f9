/* One rank spawns one worker after another, and fills the window of each. Their memory ends with them. */
#include "process.h"

enum { BYTES = 16 << 20, WORKERS = 5 };

static void share_a_window(MPI_Comm other, bool is_worker) {
    MPI_Comm both;
    MPI_Win win;
    char *base, *data = new_pattern(BYTES, 1);
    MPI_Intercomm_merge(other, is_worker, &both);
    MPI_Win_allocate(is_worker ? BYTES : 0, 1, MPI_INFO_NULL, both, &base, &win);
    const char *path = RSRDMA_Win_path(win, 1);
    CHECK(path && strcmp(path, "mapped") == 0);
    MPI_Win_fence(0, win);
    if (!is_worker) MPI_Put(data, BYTES, MPI_BYTE, 1, 0, BYTES, MPI_BYTE, win);
    MPI_Win_fence(0, win);
    if (is_worker) CHECK_BYTES(base, data, BYTES);
    MPI_Win_free(&win);
    MPI_Comm_free(&both);
    MPI_Comm_disconnect(&other);
    free(data);
}

int main(int argc, char **argv) {
    (void)argc;
    MPI_Comm other;
    start();
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) {
        share_a_window(other, true);
        return finish();
    }
    /* The launcher starts workers without the wrapper, which is this program's first argument. */
    char *command[] = {"exec", argv[0], NULL};
    long long resident = 0, addresses = 0;
    for (int worker = 0; worker < WORKERS; worker++) {
        MPI_Comm_spawn(argv[1], command, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
        share_a_window(other, false);
        if (worker == 0) resident = status_bytes("RssShmem:"), addresses = mapped_bytes("memfd:rsrdma");
    }
    /* The last worker may not have ended yet. */
    CHECK(status_bytes("RssShmem:") - resident < 2 * BYTES);
    CHECK(mapped_bytes("memfd:rsrdma") - addresses < 2 * BYTES);
    return finish();
}
