/* The page behind an address changes only in sight of the memory hooks, in its owner and in every peer.
 *
 * This program is its own registration cache, and needs no NIC. A pipe pins a page as a registration does, and
 * Open MPI's release hook invalidates it. libfabric and UCX hook the same calls. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/uio.h>

#include "process.h"

enum { CAPACITY = 900, LIVE = 6, ROUNDS = 100 };

static struct registration {
    char *_Atomic address; /* null once invalidated */
    int pipe;
} cache[CAPACITY];

static int hits;
static atomic_int invalidations;

static void invalidate(void *start, size_t bytes, void *context, bool from_malloc) {
    (void)context, (void)from_malloc;
    for (int i = 0; i < CAPACITY; i++) {
        if ((uintptr_t)cache[i].address - (uintptr_t)start >= bytes) continue;
        cache[i].address = NULL;
        invalidations++;
    }
}

static void install_hook(void) {
    int (*open_framework)(void *, int) = dlsym(RTLD_DEFAULT, "mca_base_framework_open");
    int (*add_hook)(__typeof__(invalidate) *, void *) = dlsym(RTLD_DEFAULT, "opal_mem_hooks_register_release");
    void *framework = dlsym(RTLD_DEFAULT, "opal_memory_base_framework");
    CHECK(open_framework && add_hook && framework);
    CHECK_EQUAL(open_framework(framework, 0), 0);
    CHECK_EQUAL(add_hook(invalidate, NULL), 0);
}

static struct registration *find(const char *address) {
    for (int i = 0; i < CAPACITY; i++)
        if (cache[i].address == address) return &cache[i];
    return NULL;
}

/* If the cache knows the address, a store to it must show in the page that was pinned. */
static void send_from(char *address) {
    static int evictions;
    struct registration *entry = find(address);
    if (entry) {
        char pinned;
        *address = 1 + hits++ % 100;
        CHECK_EQUAL(read(entry->pipe, &pinned, 1), 1);
        if (pinned != *address) FAIL("the page at %p was replaced, and no hook was called", (void *)address);
    }
    if (!entry) entry = find(NULL);
    if (!entry) entry = &cache[evictions++ % CAPACITY];
    if (entry->pipe) close(entry->pipe);

    int ends[2];
    *address = -1;
    CHECK_EQUAL(pipe(ends), 0);
    CHECK_EQUAL(vmsplice(ends[1], &(struct iovec){address, 1}, 1, 0), 1);
    close(ends[1]);
    entry->pipe = ends[0];
    entry->address = address;
}

/* Each rank takes a byte of its own in every whole MiB, so that later blocks meet the same addresses. */
static void send_from_all_of(char *start, size_t bytes) {
    for (size_t at = -(uintptr_t)start % MIB + world_rank; at < bytes; at += MIB) send_from(start + at);
}

struct block {
    MPI_Win win; /* null for memory from MPI_Alloc_mem */
    char *start;
};

/* Collective. A shared window is all its first rank's, so the others send from their view of a peer's memory. */
static struct block allocate_and_send(enum flavor flavor, MPI_Aint bytes) {
    struct block block = {MPI_WIN_NULL, NULL};
    MPI_Aint own = world_rank == host_of[world_rank] ? bytes : 0;
    if (flavor == CREATE_ALLOC_MEM) MPI_Alloc_mem(bytes, MPI_INFO_NULL, &block.start);
    if (flavor == ALLOCATE) MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &block.start, &block.win);
    if (flavor == SHARED) MPI_Win_allocate_shared(own, 1, MPI_INFO_NULL, host_comm, &block.start, &block.win);
    if (flavor == SHARED) MPI_Win_shared_query(block.win, 0, &own, &(int){0}, &block.start);
    if (block.win != MPI_WIN_NULL) check_path(block.win, flavor, 0);
    send_from_all_of(block.start, bytes);
    return block;
}

static void release(struct block *block) {
    OK(block->win == MPI_WIN_NULL ? MPI_Free_mem(block->start) : MPI_Win_free(&block->win));
}

/* Some blocks are reused as they are, some lose their pages beside live ones, and some are unmapped. */
static void churn(enum flavor flavor) {
    struct block live[LIVE];
    uint64_t seed = 1;
    hits = invalidations = 0;
    for (int i = 0; i < LIVE; i++) live[i] = allocate_and_send(flavor, MIB);
    for (int round = 0; round < ROUNDS; round++) {
        struct block *block = &live[next_random(&seed) % LIVE];
        release(block);
        /* Long enough for the heap's thread to purge what is free. */
        if (round == ROUNDS / 2) usleep(1300000);
        *block = allocate_and_send(flavor, round % 25 == 24 ? 40 * MIB : MIB + next_random(&seed) % (8 * MIB));
    }
    for (int i = 0; i < LIVE; i++) release(&live[i]);
    CHECK(hits > 0 && invalidations > 0);
}

int main(void) {
    start();
    install_hook();
    const enum flavor flavors[] = {SHARED, ALLOCATE, CREATE_ALLOC_MEM};
    for (int i = 0; i < LENGTH(flavors); i++)
        if (begin_case("churn", flavor_name(flavors[i]))) churn(flavors[i]);
    return finish();
}
