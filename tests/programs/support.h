/* What the test programs share: checks, and windows of every flavor whose paths are verified.
 *
 * A program calls start(), runs its cases with RUN or RUN_ON_EVERY_FLAVOR, and returns finish().
 * The first failed check ends the job. ONLY=name in the environment runs one case alone. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <mpi.h>
#include <rsrdma.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof((array)[0])))

static int world_rank, world_size;
/* ON_STOCK=1 in the environment: another component must serve every window, as the oracle. */
static bool on_stock;
static char current_case[128] = "start";

/* ---- Checks ---- */

__attribute__((format(printf, 3, 4), noreturn)) static inline void fail_at(const char *file, int line,
                                                                           const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED %s:%d: rank %d in %s: %s\n", file, line, world_rank, current_case, message);
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))

/* For integers of up to 64 bits, and for floating-point values that should be exact. */
#define CHECK_EQUAL(actual, expected)                                            \
    do {                                                                         \
        long double actual_ = (actual), expected_ = (expected);                  \
        if (actual_ != expected_)                                                \
            FAIL("%s is %.20Lg, not %.20Lg", #actual, actual_, expected_);       \
    } while (0)

/* The call must return an error of this class, or MPI_SUCCESS. */
#define CHECK_CLASS(call, expected)                                              \
    do {                                                                         \
        int class_;                                                              \
        MPI_Error_class((call), &class_);                                        \
        if (class_ != (expected))                                                \
            FAIL("%s gave class %d, not %s (%d)", #call, class_, #expected, expected); \
    } while (0)

#define OK(call) CHECK_CLASS(call, MPI_SUCCESS)

/* MPI may report an operation's error at the call, or at the next synchronisation. */
static inline int first_error(int at_call, int at_synchronisation) { return at_call ? at_call : at_synchronisation; }

#define CHECK_BYTES(actual, expected, length) check_bytes_at(__FILE__, __LINE__, #actual, actual, expected, length)

static inline void check_bytes_at(const char *file, int line, const char *name, const void *actual,
                                  const void *expected, size_t length) {
    const unsigned char *is = actual, *should = expected;
    if (length == 0 || memcmp(is, should, length) == 0) return;
    size_t at = 0;
    while (at + 1 < length && is[at] == should[at]) at++;
    fail_at(file, line, "byte %zu of %zu in %s is %#x, not %#x", at, length, name, is[at], should[at]);
}

/* ---- Data ---- */

static inline void *zeroed(size_t bytes) {
    void *memory = calloc(bytes ? bytes : 1, 1);
    CHECK(memory != NULL);
    return memory;
}

/* SplitMix64. */
static inline uint64_t next_random(uint64_t *state) {
    uint64_t z = (*state += 0x9e3779b97f4a7c15u);
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
    return z ^ (z >> 31);
}

/* Bytes that depend on the seed and do not repeat, so a misplaced piece shows. */
static inline void fill_pattern(void *memory, size_t bytes, uint64_t seed) {
    seed = next_random(&seed);
    for (size_t done = 0; done < bytes; done += 8) {
        uint64_t word = next_random(&seed);
        memcpy((char *)memory + done, &word, bytes - done < 8 ? bytes - done : 8);
    }
}

static inline void *new_pattern(size_t bytes, uint64_t seed) {
    void *memory = zeroed(bytes);
    fill_pattern(memory, bytes, seed);
    return memory;
}

/* ---- Paths ---- */

enum flavor { CREATE_MALLOC, CREATE_ALLOC_MEM, ALLOCATE, SHARED, DYNAMIC, FLAVORS };

static inline const char *flavor_name(enum flavor flavor) {
    return (const char *[]){"create on malloc", "create on Alloc_mem", "allocate", "shared", "dynamic"}[flavor];
}

/* The test host of each rank of MPI_COMM_WORLD, named by its lowest rank. */
static int *host_of;
static MPI_Comm host_comm;

static inline bool parameter_is(const char *variable, const char *value) {
    const char *setting = getenv(variable);
    return setting && strcmp(setting, value) == 0;
}

/* Whether rsrdma is the preloaded library, and not Open MPI's component. */
static inline bool is_preloaded(void) { return dlopen("librsrdma.so", RTLD_LAZY | RTLD_NOLOAD) != NULL; }

#ifndef OMPI_MAJOR_VERSION
#define OMPI_MAJOR_VERSION 0
#endif
static inline bool is_component_of(int series) { return OMPI_MAJOR_VERSION == series && !is_preloaded(); }

static inline const char *expected_path(enum flavor flavor, int world_peer) {
    if (parameter_is("OMPI_MCA_osc_rsrdma_btls", "ofi")) return "ofi";
    if (host_of[world_peer] != host_of[world_rank]) return "ofi";
    if (flavor == DYNAMIC) return "sm";
    if (world_peer == world_rank || flavor == ALLOCATE || flavor == SHARED) return "mapped";
    return flavor == CREATE_ALLOC_MEM && !parameter_is("OMPI_MCA_osc_rsrdma_shareable_alloc", "0") ? "mapped" : "sm";
}

/* Our component must serve the window, and reach `peer` by the path that the design gives for this flavor. */
static inline void check_path(MPI_Win win, enum flavor flavor, int peer) {
    MPI_Group group, world;
    int world_peer;
    MPI_Win_get_group(win, &group);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_translate_ranks(group, 1, &peer, world, &world_peer);
    MPI_Group_free(&group);
    MPI_Group_free(&world);

    const char *path = RSRDMA_Win_path(win, peer), *expected = expected_path(flavor, world_peer);
    if (!path) FAIL("rsrdma does not serve this window");
    if (strcmp(path, expected) != 0) FAIL("the path to rank %d is %s, not %s", peer, path, expected);
}

/* For a window in which no rank's part is empty. */
static inline void check_paths(MPI_Win win, enum flavor flavor) {
    MPI_Group group;
    int size;
    MPI_Win_get_group(win, &group);
    MPI_Group_size(group, &size);
    MPI_Group_free(&group);
    for (int peer = 0; peer < size; peer++) check_path(win, flavor, peer);
}

/* ---- Windows ---- */

struct window {
    MPI_Win win;
    MPI_Comm comm;
    enum flavor flavor;
    int rank, size;
    int next, previous; /* neighbours in a ring */
    void *base;
    size_t bytes;
    struct part { MPI_Aint start, bytes; } *parts;
};

/* The displacement of a byte of `peer`'s part, whatever the flavor. */
static inline MPI_Aint at(const struct window *w, int peer, MPI_Aint offset) { return w->parts[peer].start + offset; }

/* Collective. The window is zeroed, has a displacement unit of 1 and is in no epoch. `bytes` may differ by rank. */
static inline struct window open_window_on(MPI_Comm comm, enum flavor flavor, size_t bytes, MPI_Info info) {
    struct window w = {.comm = comm, .flavor = flavor, .bytes = bytes};
    MPI_Comm_rank(comm, &w.rank);
    MPI_Comm_size(comm, &w.size);
    w.next = (w.rank + 1) % w.size;
    w.previous = (w.rank + w.size - 1) % w.size;

    struct part mine = {0, bytes};
    if (flavor == CREATE_MALLOC || flavor == DYNAMIC) w.base = zeroed(bytes);
    if (flavor == CREATE_ALLOC_MEM) MPI_Alloc_mem(bytes, MPI_INFO_NULL, &w.base);
    if (flavor == ALLOCATE) {
        MPI_Win_allocate(bytes, 1, info, comm, &w.base, &w.win);
    } else if (flavor == SHARED) {
        MPI_Win_allocate_shared(bytes, 1, info, comm, &w.base, &w.win);
    } else if (flavor == DYNAMIC) {
        MPI_Win_create_dynamic(info, comm, &w.win);
        if (bytes) MPI_Win_attach(w.win, w.base, bytes);
        MPI_Get_address(w.base, &mine.start);
    } else {
        MPI_Win_create(w.base, bytes, 1, info, comm, &w.win);
    }
    if (bytes) memset(w.base, 0, bytes);

    w.parts = zeroed(w.size * sizeof mine);
    MPI_Allgather(&mine, 2, MPI_AINT, w.parts, 2, MPI_AINT, comm);
    CHECK((RSRDMA_Win_path(w.win, w.rank) == NULL) == on_stock);
    for (int peer = 0; peer < w.size; peer++)
        if (w.parts[peer].bytes && !on_stock) check_path(w.win, flavor, peer);
    return w;
}

/* All ranks that can have a window of this flavor together. */
static inline MPI_Comm widest_comm(enum flavor flavor) { return flavor == SHARED ? host_comm : MPI_COMM_WORLD; }

static inline struct window open_window(enum flavor flavor, size_t bytes) {
    return open_window_on(widest_comm(flavor), flavor, bytes, MPI_INFO_NULL);
}

static inline void close_window(struct window *w) {
    OK(MPI_Win_free(&w->win));
    if (w->flavor == CREATE_MALLOC || w->flavor == DYNAMIC) free(w->base);
    if (w->flavor == CREATE_ALLOC_MEM && w->base) MPI_Free_mem(w->base);
    free(w->parts);
}

/* Collective, inside lock_all: every earlier operation and store is visible to every later load and operation. */
static inline void settle(const struct window *w) {
    MPI_Win_flush_all(w->win);
    MPI_Win_sync(w->win);
    MPI_Barrier(w->comm);
    MPI_Win_sync(w->win);
}

/* The group of those ranks of the window whose bits are set. */
static inline MPI_Group group_of(const struct window *w, uint64_t members) {
    MPI_Group all, group;
    int ranks[64], count = 0;
    for (int rank = w->size - 1; rank >= 0; rank--) /* backwards, so that group ranks are not window ranks */
        if (members >> rank & 1) ranks[count++] = rank;
    MPI_Win_get_group(w->win, &all);
    MPI_Group_incl(all, count, ranks, &group);
    MPI_Group_free(&all);
    return group;
}

/* MPI_Win_post or MPI_Win_start, for such a set of ranks. */
static inline int open_epoch(int (*call)(MPI_Group, int, MPI_Win), const struct window *w, uint64_t members, int mode) {
    MPI_Group group = group_of(w, members);
    int result = call(group, mode, w->win);
    if (members) MPI_Group_free(&group);
    return result;
}

static inline uint64_t only(int rank) { return (uint64_t)1 << rank; }
static inline uint64_t everyone(const struct window *w) { return UINT64_MAX >> (64 - w->size); }

/* ---- Running ---- */

static inline void start_with(int thread_level) {
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    CHECK(provided >= thread_level);
    on_stock = parameter_is("ON_STOCK", "1");

    int host = world_rank;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host_comm);
    MPI_Bcast(&host, 1, MPI_INT, 0, host_comm);
    host_of = zeroed(world_size * sizeof host);
    MPI_Allgather(&host, 1, MPI_INT, host_of, 1, MPI_INT, MPI_COMM_WORLD);
}

static inline void start(void) { start_with(MPI_THREAD_SINGLE); }

/* Announces a case, so that the output of a hung job says where it is. */
static inline bool begin_case(const char *name, const char *variant) {
    if (getenv("ONLY") && !parameter_is("ONLY", name)) return false;
    MPI_Barrier(MPI_COMM_WORLD);
    snprintf(current_case, sizeof current_case, "%s(%s)", name, variant);
    if (world_rank == 0) puts(current_case), fflush(stdout);
    return true;
}

#define RUN(test) (begin_case(#test, "") ? test() : (void)0)
#define RUN_ON_EVERY_FLAVOR(test)                              \
    for (enum flavor flavor_ = 0; flavor_ < FLAVORS; flavor_++) \
        if (begin_case(#test, flavor_name(flavor_))) test(flavor_)

static inline int finish(void) {
    if (strcmp(current_case, "start") == 0 && getenv("ONLY")) FAIL("there is no case named %s", getenv("ONLY"));
    MPI_Comm_free(&host_comm);
    free(host_of);
    return MPI_Finalize();
}

#endif
