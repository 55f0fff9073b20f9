/* Making, querying and freeing windows. */
#include "support.h"

/* Each rank puts a pattern into all of its neighbour's part, and reads it back. */
static void pass_around(const struct window *w) {
    size_t bytes = w->parts[w->next].bytes;
    char *sent = new_pattern(bytes, w->next), *back = zeroed(bytes), *expected = new_pattern(w->bytes, w->rank);
    MPI_Win_fence(0, w->win);
    MPI_Put(sent, bytes, MPI_BYTE, w->next, at(w, w->next, 0), bytes, MPI_BYTE, w->win);
    MPI_Win_fence(0, w->win);
    MPI_Get(back, bytes, MPI_BYTE, w->next, at(w, w->next, 0), bytes, MPI_BYTE, w->win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w->win);
    CHECK_BYTES(w->base, expected, w->bytes);
    CHECK_BYTES(back, sent, bytes);
    free(sent);
    free(back);
    free(expected);
}

static void use_once(MPI_Comm comm, enum flavor flavor, size_t bytes) {
    struct window w = open_window_on(comm, flavor, bytes, MPI_INFO_NULL);
    pass_around(&w);
    close_window(&w);
}

static void *attribute(MPI_Win win, int key) {
    void *value;
    int found;
    MPI_Win_get_attr(win, key, &value, &found);
    CHECK(found);
    return value;
}

static void attributes(enum flavor flavor) {
    const int flavors[] = {MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_ALLOCATE,
                           MPI_WIN_FLAVOR_SHARED, MPI_WIN_FLAVOR_DYNAMIC};
    struct window w = open_window(flavor, 100 + world_rank);
    CHECK(attribute(w.win, MPI_WIN_BASE) == (flavor == DYNAMIC ? MPI_BOTTOM : w.base));
    CHECK_EQUAL(*(MPI_Aint *)attribute(w.win, MPI_WIN_SIZE), flavor == DYNAMIC ? 0 : w.bytes);
    CHECK_EQUAL(*(int *)attribute(w.win, MPI_WIN_CREATE_FLAVOR), flavors[flavor]);
    CHECK_EQUAL(*(int *)attribute(w.win, MPI_WIN_MODEL), MPI_WIN_UNIFIED);
    close_window(&w);
}

static void unequal_and_empty_parts(enum flavor flavor) {
    const size_t sizes[] = {0, 1, 4097, 3 << 20};
    for (int shift = 0; shift < LENGTH(sizes); shift++)
        use_once(widest_comm(flavor), flavor, sizes[(world_rank + shift) % LENGTH(sizes)]);
    use_once(widest_comm(flavor), flavor, 0);
}

/* Just below, at and above each power of two: wherever one protocol hands over to the next. */
static void every_transfer_size(enum flavor flavor) {
    enum { LARGEST = (1 << 20) + 1, ROOM = LARGEST + 8 };
    struct window w = open_window(flavor, ROOM);
    char *sent = new_pattern(2 * ROOM, 7), *back = zeroed(ROOM), *source = sent;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w.next, 0, w.win);
    for (int power = 1; power < LARGEST; power *= 2)
        for (int bytes = power - 1; bytes <= power + 1; bytes++, source++) {
            MPI_Aint where = at(&w, w.next, 3);
            MPI_Put(source, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, w.win);
            MPI_Win_flush(w.next, w.win);
            MPI_Get(back, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, w.win);
            MPI_Win_flush(w.next, w.win);
            CHECK_BYTES(back, source, bytes);
        }
    MPI_Win_unlock(w.next, w.win);
    close_window(&w);
    free(sent);
    free(back);
}

static void one_rank_alone(enum flavor flavor) { use_once(MPI_COMM_SELF, flavor, 1000); }

/* Siblings have the same context id in Open MPI, so that cannot name what they share. */
static void sibling_communicators_at_once(enum flavor flavor) {
    for (int split = 0; split < 6; split++) {
        MPI_Comm sibling;
        MPI_Comm_split(widest_comm(flavor), split % 3 == 2 ? 0 : (world_rank >> split % 3) % 2, -world_rank, &sibling);
        use_once(sibling, flavor, 5000 + world_rank);
        MPI_Comm_free(&sibling);
    }
}

static int count_copy(MPI_Comm comm, int key, void *copies, void *value, void *copy, int *keep) {
    (void)comm, (void)key, (void)value, (void)copy;
    ++*(int *)copies;
    *keep = 0;
    return MPI_SUCCESS;
}

static void the_communicator_is_only_borrowed(enum flavor flavor) {
    MPI_Comm comm;
    MPI_Request pending;
    int key, copies = 0, message, arrived;
    MPI_Comm_dup(widest_comm(flavor), &comm);
    MPI_Comm_create_keyval(count_copy, MPI_COMM_NULL_DELETE_FN, &key, &copies);
    MPI_Comm_set_attr(comm, key, NULL);
    MPI_Irecv(&message, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &pending);

    struct window w = open_window_on(comm, flavor, 64, MPI_INFO_NULL);
    pass_around(&w);
    MPI_Test(&pending, &arrived, MPI_STATUS_IGNORE);
    CHECK(!arrived);
    CHECK_EQUAL(copies, 0);
    MPI_Cancel(&pending);
    MPI_Wait(&pending, MPI_STATUS_IGNORE);
    MPI_Comm_free(&comm);
    MPI_Comm_free_keyval(&key);

    pass_around(&w);
    close_window(&w);
}

static void thousands_alive(void) {
#ifdef OPEN_MPI
    enum { WINDOWS = 2500 };
#else
    enum { WINDOWS = 2000 }; /* MPICH has room for 2,048 windows and communicators, with or without rsrdma. */
#endif
    struct window *all = zeroed(WINDOWS * sizeof *all);
    for (int i = 0; i < WINDOWS; i++) all[i] = open_window(i % FLAVORS, sizeof i);
    for (int i = 0; i < WINDOWS; i++) {
        MPI_Win_lock(MPI_LOCK_SHARED, all[i].next, 0, all[i].win);
        MPI_Put(&i, 1, MPI_INT, all[i].next, at(&all[i], all[i].next, 0), 1, MPI_INT, all[i].win);
        MPI_Win_unlock(all[i].next, all[i].win);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int step = 0; step < WINDOWS; step++) {
        int i = step * 7 % WINDOWS;
        CHECK_EQUAL(*(int *)all[i].base, i);
        close_window(&all[i]);
    }
    free(all);
}

static void each_target_has_its_own_displacement_unit(void) {
    enum { BYTES = 1000 };
    int next = (world_rank + 1) % world_size, unit = 3 + 4 * world_rank;
    char *base, expected[BYTES] = {0}, mark = 'x';
    MPI_Win win;
    MPI_Win_allocate(BYTES, unit, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    check_paths(win, ALLOCATE);
    memset(base, 0, BYTES);
    MPI_Win_fence(0, win);
    MPI_Put(&mark, 1, MPI_CHAR, next, 5, 1, MPI_CHAR, win);
    MPI_Win_fence(0, win);
    expected[5 * unit] = mark;
    CHECK_BYTES(base, expected, BYTES);
    MPI_Win_free(&win);
}

/* Two overlapping windows on odd parts of one block, which is of a different kind on each rank. */
static void windows_on_any_memory(void) {
    enum { BYTES = 20000 };
    static char in_data[BYTES];
    char on_stack[BYTES], *from_mpi;
    MPI_Alloc_mem(BYTES, MPI_INFO_NULL, &from_mpi);
    char *blocks[] = {from_mpi, in_data, on_stack};
    int next = (world_rank + 1) % world_size;

    for (int shift = 0; shift < LENGTH(blocks); shift++) {
        char *block = memset(blocks[(world_rank + shift) % LENGTH(blocks)], 0, BYTES), seen = 0, mark = 'a' + shift;
        MPI_Win outer, inner;
        MPI_Win_create(block + 1, BYTES - 2, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &outer);
        MPI_Win_create(block + 5001, 1, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &inner);
        check_path(inner, (next + shift) % LENGTH(blocks) == 0 ? CREATE_ALLOC_MEM : CREATE_MALLOC, next);
        MPI_Win_fence(0, inner);
        MPI_Put(&mark, 1, MPI_CHAR, next, 0, 1, MPI_CHAR, inner);
        MPI_Win_fence(0, inner);
        MPI_Win_free(&inner);
        MPI_Win_fence(0, outer);
        MPI_Get(&seen, 1, MPI_CHAR, next, 5000, 1, MPI_CHAR, outer);
        MPI_Win_fence(0, outer);
        CHECK_EQUAL(seen, mark);
        CHECK_EQUAL(block[5001], mark);
        MPI_Win_free(&outer);
    }
    MPI_Free_mem(from_mpi);
}

/* MPI-4.1: on any flavor, a real mapping or size 0. */
static void shared_query_on_every_flavor(enum flavor flavor) {
    struct window w = open_window(flavor, 100 + world_rank);
    fill_pattern(w.base, w.bytes, w.rank);
    MPI_Win_fence(0, w.win);
    for (int peer = 0; peer < w.size; peer++) {
        MPI_Aint bytes = -1;
        int unit;
        void *base, *expected = new_pattern(w.parts[peer].bytes, peer);
        MPI_Win_shared_query(w.win, peer, &bytes, &unit, &base);
        bool mapped = flavor != DYNAMIC && strcmp(RSRDMA_Win_path(w.win, peer), "mapped") == 0;
        if (mapped || bytes) CHECK_EQUAL(bytes, w.parts[peer].bytes);
        CHECK_BYTES(base, expected, bytes);
        free(expected);
    }
    MPI_Win_fence(0, w.win);
    close_window(&w);
}

static void share(const char *noncontiguous) {
    MPI_Info info;
    int rank, unit;
    MPI_Comm_rank(host_comm, &rank);
    MPI_Info_create(&info);
    MPI_Info_set(info, "alloc_shared_noncontig", noncontiguous);
    struct window w = open_window_on(host_comm, SHARED, rank == 0 ? 0 : 1000 * rank + 1, info);
    MPI_Info_free(&info);

    MPI_Aint bytes;
    char *part, *first, *end = NULL;
    MPI_Win_shared_query(w.win, MPI_PROC_NULL, &bytes, &unit, &first);
    CHECK_EQUAL(bytes, w.size > 1 ? 1001 : 0);
    MPI_Win_lock_all(0, w.win);
    for (int peer = 1; peer < w.size; peer++, end = part + bytes) {
        MPI_Win_shared_query(w.win, peer, &bytes, &unit, &part);
        CHECK_EQUAL(bytes, 1000 * peer + 1);
        CHECK_EQUAL(unit, 1);
        if (peer == 1) CHECK(part == first);
        if (peer == rank) CHECK(part == w.base);
        if (peer > 1 && strcmp(noncontiguous, "false") == 0) CHECK(part == end);
        part[bytes - 1 - rank] = 1 + rank;
    }
    settle(&w);
    for (int peer = 0; rank > 0 && peer < w.size; peer++) CHECK_EQUAL(((char *)w.base)[w.bytes - 1 - peer], 1 + peer);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void shared_contiguous(void) { share("false"); }
static void shared_noncontiguous(void) { share("true"); }

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(attributes);
    RUN_ON_EVERY_FLAVOR(unequal_and_empty_parts);
    RUN_ON_EVERY_FLAVOR(every_transfer_size);
    RUN_ON_EVERY_FLAVOR(one_rank_alone);
    RUN_ON_EVERY_FLAVOR(sibling_communicators_at_once);
    RUN_ON_EVERY_FLAVOR(the_communicator_is_only_borrowed);
    RUN_ON_EVERY_FLAVOR(shared_query_on_every_flavor);
    RUN(each_target_has_its_own_displacement_unit);
    RUN(windows_on_any_memory);
    RUN(shared_contiguous);
    RUN(shared_noncontiguous);
    RUN(thousands_alive);
    return finish();
}
