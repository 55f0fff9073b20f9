/* A buffer that is used again is not registered again, and one that was freed is.
 *
 * It needs two hosts. It counts the registrations of the strict provider whose library is its argument. Without one
 * it counts the calls that reach libibverbs, which takes -rdynamic: `make test-verbs` runs it so. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "support.h"

enum { BYTES = 1 << 20, ROUNDS = 5 };

static char *_Atomic watched;
static atomic_int registrations;

static void count(const void *start, size_t bytes) {
    if (watched && (const char *)start < watched + BYTES && watched < (const char *)start + bytes) registrations++;
}

static void count_in_strict_provider(const char *library) {
    void *provider = dlopen(library, RTLD_LAZY);
    CHECK(provider != NULL);
    *(__typeof__(count) **)dlsym(provider, "strict_on_registration") = count;
}

void *ibv_reg_mr_iova2(void *domain, void *start, size_t bytes, uint64_t address, unsigned access) {
    count(start, bytes);
    __typeof__(ibv_reg_mr_iova2) *real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
    return real(domain, start, bytes, address, access);
}

static void watch(char *buffer) {
    watched = buffer;
    registrations = 0;
}

/* Collective. Puts from `buffer` and gets into it, with data that no other round has. */
static void there_and_back(const struct window *w, char *buffer, int round) {
    char *mine = new_pattern(BYTES, round * w->size + w->rank), *theirs = new_pattern(BYTES, round * w->size + w->previous);
    memcpy(buffer, mine, BYTES);
    MPI_Put(buffer, BYTES, MPI_BYTE, w->next, at(w, w->next, 0), BYTES, MPI_BYTE, w->win);
    settle(w);
    CHECK_BYTES(w->base, theirs, BYTES);
    memset(buffer, 0, BYTES);
    MPI_Get(buffer, BYTES, MPI_BYTE, w->next, at(w, w->next, 0), BYTES, MPI_BYTE, w->win);
    settle(w);
    CHECK_BYTES(buffer, mine, BYTES);
    free(mine), free(theirs);
}

static char *map(void *where, int flags) {
    char *memory = mmap(where, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static char *keep(char *buffer) { return buffer; }

static char *unmap_and_map(char *buffer) {
    CHECK(munmap(buffer, BYTES) == 0);
    return map(buffer, MAP_FIXED_NOREPLACE);
}

static char *map_over(char *buffer) { return map(buffer, MAP_FIXED); }

static char *discard(char *buffer) {
    CHECK(madvise(buffer, BYTES, MADV_DONTNEED) == 0);
    return buffer;
}

/* Too much for glibc to keep, so `free` gives the pages back. */
enum { HUGE = 40 << 20 };

static char *free_and_malloc(char *buffer) {
    free(buffer);
    return zeroed(HUGE);
}

/* `renew` must give the same address in every round. Returns how often that was registered. */
static int count_registrations(char *(*allocate)(void), char *(*renew)(char *)) {
    struct window w = open_window(CREATE_MALLOC, BYTES);
    MPI_Win_lock_all(0, w.win);
    there_and_back(&w, zeroed(BYTES), ROUNDS); /* connects, which maps memory too */
    char *buffer = allocate();
    watch(buffer);
    for (int round = 0; round < ROUNDS; round++) {
        there_and_back(&w, buffer, round);
        buffer = renew(buffer);
        CHECK(buffer == watched);
    }
    watched = NULL;
    MPI_Win_unlock_all(w.win);
    close_window(&w);
    return registrations;
}

static char *mapped(void) { return map(NULL, 0); }
static char *allocated(void) { return zeroed(HUGE); }

static void a_kept_buffer_is_registered_once(void) { CHECK_EQUAL(count_registrations(mapped, keep), 1); }
static void an_unmapped_buffer_is_registered_anew(void) { CHECK_EQUAL(count_registrations(mapped, unmap_and_map), ROUNDS); }
static void a_replaced_buffer_is_registered_anew(void) { CHECK_EQUAL(count_registrations(mapped, map_over), ROUNDS); }
static void a_discarded_buffer_is_registered_anew(void) { CHECK_EQUAL(count_registrations(mapped, discard), ROUNDS); }

/* In a process without memory hooks nothing is cached, and the put and the get each register. */
static void a_freed_buffer_is_registered_anew(void) {
    int count = count_registrations(allocated, free_and_malloc);
    if (!is_preloaded() || count != 2 * ROUNDS) CHECK_EQUAL(count, ROUNDS);
}

static void a_new_window_at_an_old_address_gets_the_new_pages(void) {
    char *memory = mapped(), *origin = zeroed(BYTES);
    watch(memory);
    for (int round = 0; round < ROUNDS; round++) {
        struct window w = {.comm = MPI_COMM_WORLD, .rank = world_rank, .size = 2, .base = memory};
        w.next = w.previous = 1 - world_rank;
        w.parts = (struct part[2]){0};
        MPI_Win_create(memory, BYTES, 1, MPI_INFO_NULL, w.comm, &w.win);
        check_paths(w.win, CREATE_MALLOC);
        MPI_Win_lock_all(0, w.win);
        there_and_back(&w, origin, round);
        MPI_Win_unlock_all(w.win);
        MPI_Win_free(&w.win);
        unmap_and_map(memory);
    }
    CHECK_EQUAL(registrations, ROUNDS);
}

int main(int argc, char **argv) {
    start();
    if (argc > 1) count_in_strict_provider(argv[1]);
    CHECK(world_size == 2 && host_of[0] != host_of[1]);
    RUN(a_kept_buffer_is_registered_once);
    RUN(an_unmapped_buffer_is_registered_anew);
    RUN(a_replaced_buffer_is_registered_anew);
    RUN(a_discarded_buffer_is_registered_anew);
    RUN(a_freed_buffer_is_registered_anew);
    RUN(a_new_window_at_an_old_address_gets_the_new_pages);
    return finish();
}
