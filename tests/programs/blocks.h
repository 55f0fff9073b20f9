/* Blocks that are malloc's on stock Open MPI and shareable here: from MPI_Alloc_mem, or with SHARE_HEAP set, from malloc. */
#ifndef BLOCKS_H
#define BLOCKS_H

#include <sys/mman.h>
#include <sys/wait.h>

#include "process.h"

#define PAGE ((size_t)getpagesize())

/* Once it is inlined, gcc 12 takes its result for a dangling pointer. */
__attribute__((noinline, unused)) static char *new_block(size_t bytes) {
    char *block = NULL;
    if (getenv("SHARE_HEAP")) block = malloc(bytes);
    else OK(MPI_Alloc_mem(bytes, MPI_INFO_NULL, &block));
    CHECK(block != NULL);
    return block;
}

static inline void free_block(char *block) {
    if (getenv("SHARE_HEAP")) free(block);
    else OK(MPI_Free_mem(block));
}

static inline char *first_whole_page(char *block) { return block + -(uintptr_t)block % PAGE; }

static inline bool holds(const char *memory, size_t bytes, char value) {
    return memory[0] == value && memcmp(memory, memory + 1, bytes - 1) == 0;
}

static inline void map_zeros_over(char *pages, size_t bytes) {
    CHECK(mmap(pages, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == pages);
}

/* Collective. The paths must be those of `flavor`. */
static inline MPI_Win window_on(char *memory, size_t bytes, enum flavor flavor) {
    MPI_Win win;
    MPI_Win_create(memory, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    check_paths(win, flavor);
    return win;
}

/* Collective: each rank of the window puts a byte to the next. */
static inline void put_to_next(MPI_Win win, MPI_Aint displacement, char value) {
    MPI_Group group;
    int rank, size;
    MPI_Win_get_group(win, &group);
    MPI_Group_rank(group, &rank);
    MPI_Group_size(group, &size);
    MPI_Group_free(&group);
    MPI_Win_fence(0, win);
    MPI_Put(&value, 1, MPI_CHAR, (rank + 1) % size, displacement, 1, MPI_CHAR, win);
    MPI_Win_fence(0, win);
}

/* Whether the kernel gives the mapping at `address` a flag, such as " wr", in /proc/self/smaps. */
static inline bool has_flag(const void *address, const char *flag) {
    char line[PATH_MAX + 128];
    bool is_inside = false;
    FILE *smaps = fopen("/proc/self/smaps", "r");
    CHECK(smaps != NULL);
    while (CHECK(fgets(line, sizeof line, smaps)), !is_inside || strncmp(line, "VmFlags:", 8) != 0) {
        uintptr_t start, end;
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2) is_inside = start <= (uintptr_t)address && (uintptr_t)address < end;
    }
    fclose(smaps);
    return strstr(line, flag) != NULL;
}

static inline int ranks_on_this_host(void) {
    int ranks;
    MPI_Comm_size(host_comm, &ranks);
    return ranks;
}

static inline int status_of(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return status;
}

#define RUN_ON_NEW_MEMORY(test)                                        \
    for (enum flavor flavor = ALLOCATE; flavor <= SHARED; flavor++) \
        if (begin_case(#test, flavor_name(flavor))) test(flavor)

#endif
