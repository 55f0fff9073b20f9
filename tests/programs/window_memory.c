/* What the memory of a new window holds, and what it costs in pages and addresses. */
#include <sys/resource.h>
#include <sys/stat.h>

#include "blocks.h"

/* Collective. Unlike open_window, it leaves the memory as it came. */
static char *allocate(enum flavor flavor, size_t bytes, MPI_Win *win) {
    char *base;
    (flavor == SHARED ? MPI_Win_allocate_shared : MPI_Win_allocate)(bytes, 1, MPI_INFO_NULL, widest_comm(flavor), &base, win);
    check_paths(*win, flavor);
    return base;
}

static void starts_as_zeros(enum flavor flavor) {
    const size_t sizes[] = {1, 512, 5000, 20000, 100001, 3 * MIB + 8, 40 * MIB};
    void *zeros = zeroed(40 * MIB), *used;
    for (int i = 0; i < LENGTH(sizes); i++) {
        MPI_Alloc_mem(sizes[i], MPI_INFO_NULL, &used);
        memset(used, 0x5a, sizes[i]);
        MPI_Free_mem(used);
        for (int round = 0; round < 3; round++) {
            MPI_Win win;
            char *base = allocate(flavor, sizes[i], &win);
            CHECK_BYTES(base, zeros, sizes[i]);
            size_t clean = round == 1 ? sizes[i] - 1 : 0;
            memset(base + clean, 0x5a, sizes[i] - clean);
            MPI_Win_free(&win);
        }
    }
    free(zeros);
}

/* In the heap, and in private pages. */
static long long bytes_in_use(void) {
    int heap;
    struct stat file;
    CHECK_EQUAL(descriptors("memfd:rsrdma-windows", &heap), 1);
    CHECK(fstat(heap, &file) == 0);
    return file.st_blocks * 512 + status_bytes("RssAnon:");
}

/* Only shared memory can lose its pages in this way. */
static bool is_shared(char *unused) { return madvise(unused + -(uintptr_t)unused % MIB, MIB, MADV_REMOVE) == 0; }

static void untouched_pages_cost_nothing(enum flavor flavor) {
    const size_t sizes[] = {12 * MIB, 100 * MIB, 1000 * MIB};
    exercise_new_window(flavor, 1000);
    for (int round = 0; round < 2 * LENGTH(sizes); round++) {
        MPI_Win win;
        long long before = bytes_in_use();
        allocate(flavor, sizes[round / 2], &win)[5 * MIB] = 1;
        /* The page that was touched may be a huge one, in each rank's part. */
        CHECK(bytes_in_use() - before < world_size * 3 * (long long)MIB);
        MPI_Win_free(&win);
    }
}

static void freed_pages_go_back_while_the_program_sleeps(void) {
    MPI_Win win;
    memset(allocate(ALLOCATE, 48 * MIB, &win), 1, 48 * MIB);
    long long full = bytes_in_use();
    MPI_Win_free(&win);
    for (int naps = 0; bytes_in_use() > full - 40 * (long long)MIB; naps++) {
        CHECK(naps < 300);
        usleep(100000);
    }
}

static void only_ranks_with_neighbours_share_memory(enum flavor flavor) {
    const size_t bytes = 40 * MIB;
    int ranks_here = ranks_on_this_host();
    void *memory;
    MPI_Win win;
    MPI_Alloc_mem(bytes, MPI_INFO_NULL, &memory);
    CHECK_EQUAL(is_shared(memory), ranks_here > 1);
    CHECK_EQUAL(is_shared(allocate(flavor, bytes, &win)), ranks_here > 1);
    MPI_Win_free(&win);
    MPI_Free_mem(memory);
}

static void addresses_come_and_go_with_the_window(enum flavor flavor) {
    const long long bytes = 257 * MIB, slack = 16 * MIB;
    int neighbours;
    MPI_Comm_size(host_comm, &neighbours);
    exercise_new_window(flavor, 1000);
    long long before = status_bytes("VmSize:");
    MPI_Win win;
    allocate(flavor, bytes, &win);
    CHECK(status_bytes("VmSize:") - before < neighbours * bytes + slack);
    MPI_Win_free(&win);
    CHECK(status_bytes("VmSize:") - before < slack);
}

/* Windows of all sizes have come and gone, and `malloc` gets nearly all that they had. */
static void malloc_gets_the_addresses_back(enum flavor flavor) {
    const size_t room = 1000 * MIB;
    struct rlimit before;
    exercise_new_window(flavor, 1000);
    CHECK(getrlimit(RLIMIT_AS, &before) == 0);
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){status_bytes("VmSize:") + room, before.rlim_max}) == 0);
    for (size_t bytes = 200 * MIB; bytes > 0; bytes = bytes * 2 / 3) {
        MPI_Win win;
        allocate(flavor, bytes, &win);
        MPI_Win_free(&win);
    }
    void *volatile most = malloc(room - 80 * MIB);
    CHECK(most != NULL);
    free(most);
    CHECK(setrlimit(RLIMIT_AS, &before) == 0);
}

static void more_than_the_host_has(void) { allocate(getenv("SHARED") ? SHARED : ALLOCATE, (size_t)1 << 46, &(MPI_Win){0}); }

int main(void) {
    start();
    connect_all_ranks();
    RUN_ON_NEW_MEMORY(addresses_come_and_go_with_the_window);
    RUN_ON_NEW_MEMORY(malloc_gets_the_addresses_back);
    RUN_ON_NEW_MEMORY(untouched_pages_cost_nothing);
    RUN_ON_NEW_MEMORY(starts_as_zeros);
    RUN(freed_pages_go_back_while_the_program_sleeps);
    RUN_ON_NEW_MEMORY(only_ranks_with_neighbours_share_memory);
    /* It ends the job. */
    if (getenv("ONLY")) RUN(more_than_the_host_has);
    return finish();
}
