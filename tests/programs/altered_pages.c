/* The program drops, replaces, protects or locks pages of its memory.
 *
 * A block must behave as one that malloc has mapped for itself, and a window as stock Open MPI's. */
#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>

#include "blocks.h"

/* ---- Dropping ---- */

static void dropped_pages_are_zeros(void) {
    const size_t sizes[] = {5 * PAGE, 3 * MIB};
    for (int i = 0; i < LENGTH(sizes); i++) {
        char *block = memset(new_block(sizes[i]), 1, sizes[i]), *pages = first_whole_page(block) + PAGE;
        /* The kernel rounds the length up. */
        CHECK_EQUAL(madvise(pages, PAGE + 1, MADV_DONTNEED), 0);
        CHECK(holds(pages, 2 * PAGE, 0) && pages[-1] == 1 && pages[2 * PAGE] == 1);
        free_block(block);
    }
}

static void other_advice_and_refused_calls_change_nothing(void) {
    char *block = memset(new_block(MIB), 1, MIB), *pages = first_whole_page(block);
    const int harmless[] = {MADV_WILLNEED, MADV_RANDOM, MADV_NORMAL, MADV_DONTDUMP, MADV_DODUMP};
    for (int i = 0; i < LENGTH(harmless); i++) CHECK_EQUAL(madvise(pages, PAGE, harmless[i]), 0);
    CHECK_EQUAL(posix_madvise(pages, PAGE, POSIX_MADV_DONTNEED), 0);
    CHECK(madvise(pages + 1, 2 * PAGE, MADV_DONTNEED) != 0 && errno == EINVAL);
    CHECK_EQUAL(mlock(pages, PAGE), 0);
    CHECK(madvise(pages, PAGE, MADV_DONTNEED) != 0 && errno == EINVAL);
    CHECK(holds(block, MIB, 1) && munlock(pages, PAGE) == 0);
    free_block(block);
}

static void pages_are_dropped_under_a_window(void) {
    char *block = memset(new_block(MIB), 1, MIB), *pages = first_whole_page(block), found[2];
    MPI_Win win = window_on(pages, 2 * PAGE, CREATE_ALLOC_MEM);
    CHECK_EQUAL(madvise(pages, PAGE, MADV_DONTNEED), 0);
    MPI_Win_fence(0, win);
    MPI_Get(found, 2, MPI_CHAR, (world_rank + 1) % world_size, PAGE - 1, 2, MPI_CHAR, win);
    put_to_next(win, 5, 2);
    CHECK(found[0] == 0 && found[1] == 1 && pages[5] == 2);
    MPI_Win_free(&win);
    free_block(block);
}

/* ---- Replacing ---- */

static void a_file_over_a_block_is_neither_dropped_nor_reused(void) {
    char *block = new_block(MIB), *pages = first_whole_page(block), byte;
    int file = memfd_create("mine", 0);
    CHECK(ftruncate(file, PAGE) == 0 && mmap(pages, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == pages);
    memset(block, 1, MIB);
    CHECK_EQUAL(madvise(pages, 2 * PAGE, MADV_DONTNEED), 0);
    CHECK(holds(pages, PAGE, 1) && holds(pages + PAGE, PAGE, 0));
    free_block(block);
    free_block(memset(new_block(MIB), 2, MIB));
    CHECK(pread(file, &byte, 1, 0) == 1 && byte == 1);
    close(file);
}

static void a_window_on_replaced_pages_reaches_the_new_ones(void) {
    char *block = memset(new_block(MIB), 1, MIB), *pages = first_whole_page(block);
    map_zeros_over(pages + PAGE, PAGE);
    const struct { size_t first, count; enum flavor path; } parts[] = {{0, 3, CREATE_MALLOC}, {1, 1, CREATE_MALLOC}, {2, 1, CREATE_ALLOC_MEM}};
    for (int i = 0; i < LENGTH(parts); i++) {
        char *start = pages + parts[i].first * PAGE;
        size_t bytes = parts[i].count * PAGE;
        MPI_Win win = window_on(start, bytes, parts[i].path);
        put_to_next(win, bytes / 2, 2 + i);
        CHECK_EQUAL(start[bytes / 2], 2 + i);
        MPI_Win_free(&win);
    }
    free_block(block);
}

static void pages_may_be_replaced_beside_a_region_and_after_it(void) {
    char *block = new_block(MIB), *pages = first_whole_page(block);
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    check_paths(win, DYNAMIC);
    MPI_Win_attach(win, pages, PAGE);
    map_zeros_over(pages + PAGE, PAGE);
    MPI_Win_detach(win, pages);
    map_zeros_over(memset(pages, 1, PAGE), PAGE);
    CHECK(holds(pages, 2 * PAGE, 0));
    MPI_Win_free(&win);
    free_block(block);
}

static void moved_pages_outlive_their_block(void) {
    char *block = memset(new_block(MIB), 1, MIB);
    char *moved = mremap(first_whole_page(block), 2 * PAGE, 4 * PAGE, MREMAP_MAYMOVE);
    CHECK(moved != MAP_FAILED);
    free_block(block);
    free_block(memset(new_block(MIB), 2, MIB));
    CHECK(holds(moved, 2 * PAGE, 1) && holds(moved + 2 * PAGE, 2 * PAGE, 0));
    munmap(moved, 4 * PAGE);
}

/* ---- What outlives a block ---- */

enum alteration { PROTECT, LOCK, WITHHOLD, REPLACE, UNMAP, ALTERATIONS };

static void alter(enum alteration how, char *pages, size_t bytes) {
    if (how == PROTECT) CHECK_EQUAL(mprotect(pages, bytes, PROT_NONE), 0);
    if (how == LOCK) CHECK_EQUAL(mlock(pages, bytes), 0);
    if (how == WITHHOLD) CHECK_EQUAL(madvise(pages, bytes, MADV_DONTFORK), 0);
    if (how == REPLACE) map_zeros_over(pages, bytes);
    if (how == UNMAP) CHECK_EQUAL(munmap(pages, bytes), 0);
}

static void check_is_plain(char *page, long long locked_before) {
    CHECK(has_flag(page, " wr") && !has_flag(page, " dc"));
    CHECK_EQUAL(status_bytes("VmLck:"), locked_before);
}

static void nothing_outlives_a_block(void) {
    const size_t sizes[] = {33 * MIB, MIB, getenv("SHARE_HEAP") ? 100 << 10 : 4 * PAGE};
    long long locked = status_bytes("VmLck:");
    for (int i = 0; i < LENGTH(sizes); i++)
        for (enum alteration how = 0; how <= ALTERATIONS; how++) {
            char *block = new_block(sizes[i]), *pages = first_whole_page(block);
            check_is_plain(pages, locked);
            MPI_Win win = window_on(pages, 2 * PAGE, CREATE_ALLOC_MEM);
            put_to_next(win, PAGE, 1 + how);
            CHECK_EQUAL(pages[PAGE], 1 + how);
            MPI_Win_free(&win);
            alter(how, pages, 2 * PAGE);
            free_block(block);
        }
}

/* In a shared window, all ranks but the first alter their view of a peer's memory. */
static void nothing_outlives_a_window(enum flavor flavor) {
    const size_t sizes[] = {4 * PAGE, MIB};
    long long locked = status_bytes("VmLck:");
    for (int i = 0; i < LENGTH(sizes); i++)
        for (enum alteration how = 0; how <= ALTERATIONS; how++) {
            struct window w = open_window(flavor, sizes[i]);
            char *pages = first_whole_page(w.base);
            check_is_plain(pages, locked);
            put_to_next(w.win, 2 * PAGE - 1, 1);
            CHECK_EQUAL(((char *)w.base)[2 * PAGE - 1], 1);
            alter(how, pages, 2 * PAGE);
            close_window(&w);
        }
}

static void blocks_of_32_mib_start_as_zeros(void) {
    const size_t sizes[] = {40 * MIB, 40 * MIB, 32 * MIB, 32 * MIB};
    for (int i = 0; i < LENGTH(sizes); i++) {
        char *block = new_block(sizes[i]);
        for (size_t at = 0; at < sizes[i]; at += MIB - 1) CHECK_EQUAL(block[at]++, 0);
        free_block(block);
    }
}

/* ---- What ends a process ---- */

/* The neighbours hold what glibc would take for a block's size. A child makes the mistake, so that the job goes on. */
static void free_of_a_block_ends_the_process(void) {
    const size_t sizes[] = {8, 64, PAGE, MIB};
    for (int i = 0; i < 2 * LENGTH(sizes); i++) {
        size_t *blocks[2], bytes = sizes[i / 2];
        for (int j = 0; j < LENGTH(blocks); j++) {
            MPI_Alloc_mem(bytes, MPI_INFO_NULL, &blocks[j]);
            for (size_t word = 0; word < bytes / sizeof(size_t); word++) blocks[j][word] = 0x41;
        }
        for (int j = 0; j < LENGTH(blocks); j++) {
            pid_t child = fork();
            if (child == 0) {
                setrlimit(RLIMIT_CORE, &(struct rlimit){0});
                signal(SIGABRT, SIG_DFL);
                if (i % 2) free(blocks[j]);
                _exit(i % 2 == 0 && realloc(blocks[j], 2 * MIB) == NULL);
            }
            CHECK_EQUAL(WTERMSIG(status_of(child)), SIGABRT);
        }
        for (int j = 0; j < LENGTH(blocks); j++) MPI_Free_mem(blocks[j]);
    }
}

static void pages_are_replaced_under_a_window(void) {
    char *block = memset(new_block(MIB), 1, MIB), *pages = first_whole_page(block), found[2];
    MPI_Win win = window_on(pages, 2 * PAGE, CREATE_ALLOC_MEM);
    map_zeros_over(pages + PAGE, PAGE);
    MPI_Win_fence(0, win);
    MPI_Get(found, 2, MPI_CHAR, (world_rank + 1) % world_size, PAGE - 1, 2, MPI_CHAR, win);
    put_to_next(win, PAGE + 5, 2);
    CHECK(found[0] == 1 && found[1] == 0 && pages[PAGE + 5] == 2);
    MPI_Win_free(&win);
    free_block(block);
}

static void pages_are_replaced_under_a_region(void) {
    char *block = new_block(MIB), *pages = first_whole_page(block);
    MPI_Aint mine, theirs;
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    check_paths(win, DYNAMIC);
    MPI_Win_attach(win, pages, PAGE);
    MPI_Get_address(pages, &mine);
    MPI_Sendrecv(&mine, 1, MPI_AINT, (world_rank + world_size - 1) % world_size, 0, &theirs, 1, MPI_AINT,
                 (world_rank + 1) % world_size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    put_to_next(win, theirs, 1);
    map_zeros_over(pages, PAGE);
    put_to_next(win, theirs + 1, 2);
    CHECK(pages[0] == 0 && pages[1] == 2);
    MPI_Win_detach(win, pages);
    MPI_Win_free(&win);
    free_block(block);
}

int main(void) {
    start();
    RUN(dropped_pages_are_zeros);
    RUN(other_advice_and_refused_calls_change_nothing);
    RUN(pages_are_dropped_under_a_window);
    RUN(a_file_over_a_block_is_neither_dropped_nor_reused);
    RUN(a_window_on_replaced_pages_reaches_the_new_ones);
    RUN(pages_may_be_replaced_beside_a_region_and_after_it);
    RUN(moved_pages_outlive_their_block);
    RUN(nothing_outlives_a_block);
    RUN_ON_NEW_MEMORY(nothing_outlives_a_window);
    RUN(blocks_of_32_mib_start_as_zeros);
    RUN(free_of_a_block_ends_the_process);
    RUN(pages_are_replaced_under_a_window);
    RUN(pages_are_replaced_under_a_region);
    return finish();
}
