/* Under `rsrdma exec --share-heap`: every allocation call stays right, and large blocks make mapped windows. */
#include <errno.h>
#include <malloc.h>
#include <pthread.h>

#include "blocks.h"

enum { LARGE = 1 << 20 };
static char *before_init;

static void makes_a_mapped_window(void *block) {
    MPI_Win win;
    int *cell = (int *)block + 1000;
    *cell = 0;
    MPI_Win_create(cell, sizeof *cell, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    check_paths(win, CREATE_ALLOC_MEM);
    MPI_Win_fence(0, win);
    for (int peer = 0; peer < world_size; peer++) MPI_Accumulate(&world_size, 1, MPI_INT, peer, 0, 1, MPI_INT, MPI_SUM, win);
    MPI_Win_fence(0, win);
    CHECK_EQUAL(*cell, world_size * world_size);
    MPI_Win_free(&win);
    CHECK(malloc_usable_size(block) >= LARGE);
    free(block);
}

static void every_call_gives_shareable_memory(void) {
    void *aligned = NULL, *page = valloc(LARGE), *huge = aligned_alloc(2 * LARGE, 2 * LARGE);
    CHECK_EQUAL(posix_memalign(&aligned, 3, LARGE), EINVAL);
    CHECK_EQUAL(posix_memalign(&aligned, 512, LARGE), 0);
    CHECK((uintptr_t)aligned % 512 == 0 && (uintptr_t)page % getpagesize() == 0 && (uintptr_t)huge % (2 * LARGE) == 0);
    void *blocks[] = {before_init, malloc(LARGE), calloc(LARGE, 1), aligned, page, huge, memalign(8, LARGE),
                      realloc(malloc(10), LARGE), reallocarray(NULL, LARGE, 1)};
    for (int i = 0; i < LENGTH(blocks); i++) makes_a_mapped_window(blocks[i]);
}

static void too_much_is_refused(void) {
    volatile size_t most = SIZE_MAX;
    char *block = new_pattern(LARGE, 1), *copy = new_pattern(LARGE, 1);
    CHECK(!malloc(most) && !calloc(most / 2, 4) && !memalign(4096, most - 100) && errno == ENOMEM);
    char *grown = realloc(block, most - 100);
    CHECK(!grown);
    if (!grown) CHECK_BYTES(block, copy, LARGE), free(block);
    free(copy);
}

static long resident_pages(char *start, size_t bytes) {
    size_t page = getpagesize(), pages = bytes / page - 1;
    unsigned char *is_resident = zeroed(pages);
    CHECK_EQUAL(mincore(start + page - (uintptr_t)start % page, pages * page, is_resident), 0);
    long count = 0;
    for (size_t i = 0; i < pages; i++) count += is_resident[i] & 1;
    free(is_resident);
    return count;
}

static void untouched_pages_cost_nothing(void) {
    const size_t bytes = 512 << 20;
    char *block = calloc(bytes, 1);
    block[bytes / 2] = 7;
    block = realloc(block, 2 * bytes);
    CHECK(resident_pages(block, 2 * bytes) * getpagesize() <= 4 << 20);
    CHECK(block[bytes / 2] == 7 && block[bytes / 4] == 0);
    free(block);
}

/* Blocks on both sides of the threshold are made, resized and checked. */
static void *churn(void *first_seed) {
    enum { BLOCKS = 8 };
    uint64_t seed = (uintptr_t)first_seed;
    unsigned char *blocks[BLOCKS] = {0};
    size_t lens[BLOCKS] = {0};
    for (int turn = 0; turn < 400; turn++) {
        int i = next_random(&seed) % BLOCKS;
        size_t len = 1 + next_random(&seed) % (16 << next_random(&seed) % 16), kept = len < lens[i] ? len : lens[i];
        bool is_new = turn % 3 == 0;
        if (is_new) free(blocks[i]);
        blocks[i] = is_new ? calloc(len, 1) : realloc(blocks[i], len);
        for (size_t at = 0; at < (is_new ? len : kept); at++) CHECK(blocks[i][at] == (is_new ? 0 : i + 1));
        memset(blocks[i], i + 1, lens[i] = len);
    }
    for (int i = 0; i < BLOCKS; i++) free(blocks[i]);
    return NULL;
}

static void threads_allocate_at_once(void) {
    pthread_t threads[3];
    for (intptr_t i = 0; i < LENGTH(threads); i++) pthread_create(&threads[i], NULL, churn, (void *)i);
    for (int i = 0; i < LENGTH(threads); i++) pthread_join(threads[i], NULL);
}

static void a_child_allocates_and_leaves_the_parent_alone(void) {
    char *block = new_pattern(LARGE, 2), *copy = new_pattern(LARGE, 2);
    int status;
    pid_t child = fork();
    if (child == 0) {
        memset(copy, 0, LARGE), free(copy);
        churn(NULL);
        _exit(memcmp(realloc(block, 3 * LARGE), new_pattern(LARGE, 2), LARGE) != 0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK_BYTES(block, copy, LARGE);
    CHECK_EQUAL(system("true"), 0);
    free(block), free(copy);
}

/* It runs before MPI_Init, when there are no memory hooks. */
static void drop_and_move_pages(void) {
    char *block = memset(malloc(LARGE), 1, LARGE), *page = first_whole_page(block);
    CHECK(madvise(page, PAGE, MADV_DONTNEED) == 0 && holds(page, PAGE, 0));
    char *moved = mremap(page + PAGE, PAGE, 2 * PAGE, MREMAP_MAYMOVE);
    CHECK(moved != MAP_FAILED);
    free(block);
    CHECK(holds(moved, PAGE, 1) && holds(moved + PAGE, PAGE, 0));
}

static void realloc_takes_replaced_pages_along(void) {
    char *block = calloc(LARGE, 1), *page = first_whole_page(block);
    size_t offset = page - block;
    map_zeros_over(page, PAGE);
    memset(page, 1, PAGE);
    block = realloc(block, 4 * LARGE);
    CHECK(holds(block + offset, PAGE, 1));
    free(block);
}

int main(void) {
    drop_and_move_pages();
    before_init = malloc(LARGE);
    start();
    RUN(every_call_gives_shareable_memory);
    RUN(realloc_takes_replaced_pages_along);
    RUN(too_much_is_refused);
    RUN(untouched_pages_cost_nothing);
    RUN(threads_allocate_at_once);
    RUN(a_child_allocates_and_leaves_the_parent_alone);
    return finish();
}
