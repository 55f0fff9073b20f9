/* A window on memory that the program shares by itself is reached through its owner, wherever the owner has it then. */
#include <fcntl.h>
#include <sched.h>
#include <sys/shm.h>

#include "blocks.h"

/* Each rank's segment has the same id, in a namespace of its own. */
static void segments_that_look_alike(void) {
    CHECK_EQUAL(unshare(CLONE_NEWIPC), 0);
    int id = shmget(IPC_PRIVATE, PAGE, 0600);
    char *segment = shmat(id, NULL, 0);
    CHECK(segment != (void *)-1 && shmctl(id, IPC_RMID, NULL) == 0);
    MPI_Win win = window_on(segment, PAGE, CREATE_MALLOC);
    put_to_next(win, 0, 1 + world_rank);
    CHECK_EQUAL(segment[0], 1 + (world_rank + world_size - 1) % world_size);
    MPI_Win_free(&win);
}

/* Collective. A file of which each rank has `pages` pages, and that all ranks of a host map. */
static int map_common_file(int pages, char **all) {
    size_t bytes = world_size * pages * PAGE;
    int file = shm_open("/common", O_RDWR | O_CREAT, 0600);
    CHECK(file >= 0 && ftruncate(file, bytes) == 0);
    CHECK((*all = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) != MAP_FAILED);
    MPI_Barrier(MPI_COMM_WORLD);
    shm_unlink("/common");
    return file;
}

static void the_owner_moves_on_through_a_file(void) {
    char *all;
    int file = map_common_file(2, &all);
    size_t first = 2 * world_rank * PAGE;
    char *slab = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, first);
    MPI_Win win = window_on(slab, PAGE, CREATE_MALLOC);
    put_to_next(win, 0, 1);
    CHECK(mmap(slab, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, first + PAGE) == slab);
    put_to_next(win, 0, 2);
    CHECK(all[first] == 1 && all[first + PAGE] == 2);
    MPI_Win_free(&win);
}

static void windows_add_no_mappings_of_the_file(void) {
    char *all;
    MPI_Win wins[20];
    map_common_file(1, &all);
    int before = mappings("/common");
    for (int i = 0; i < LENGTH(wins); i++) wins[i] = window_on(all + world_rank * PAGE + i, 1, CREATE_MALLOC);
    CHECK_EQUAL(mappings("/common"), before);
    for (int i = 0; i < LENGTH(wins); i++) MPI_Win_free(&wins[i]);
}

int main(void) {
    start();
    RUN(the_owner_moves_on_through_a_file);
    RUN(windows_add_no_mappings_of_the_file);
    RUN(segments_that_look_alike);
    return finish();
}
