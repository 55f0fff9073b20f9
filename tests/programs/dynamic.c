/* Dynamic windows: what is attached can be reached at once, to the byte, and nothing else can. */
#include <sys/mman.h>

#include "support.h"

/* A window with nothing attached, inside lock_all, and a block on each rank to attach parts of. */
struct pool {
    MPI_Win win;
    char *mine;
    int next;
    MPI_Aint theirs; /* the next rank's block */
};

/* Neighbours map such regions, as far as the owner's directory has room. */
static bool is_shareable;

static MPI_Aint exchange_address(const void *mine) {
    MPI_Aint address, theirs;
    MPI_Get_address(mine, &address);
    MPI_Sendrecv(&address, 1, MPI_AINT, (world_rank + world_size - 1) % world_size, 0, &theirs, 1, MPI_AINT,
                 (world_rank + 1) % world_size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return theirs;
}

static struct pool open_pool(size_t bytes) {
    struct pool p = {.next = (world_rank + 1) % world_size};
    if (is_shareable) MPI_Alloc_mem(bytes, MPI_INFO_NULL, &p.mine);
    p.mine = is_shareable ? memset(p.mine, 0, bytes) : zeroed(bytes);
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &p.win);
    MPI_Win_set_errhandler(p.win, MPI_ERRORS_RETURN);
    check_paths(p.win, DYNAMIC);
    p.theirs = exchange_address(p.mine);
    MPI_Win_lock_all(0, p.win);
    return p;
}

static void close_pool(struct pool *p) {
    OK(MPI_Win_unlock_all(p->win));
    OK(MPI_Win_free(&p->win));
    is_shareable ? (void)MPI_Free_mem(p->mine) : free(p->mine);
}

static int put(const struct pool *p, const void *data, int bytes, MPI_Aint offset) {
    int at_call = MPI_Put(data, bytes, MPI_BYTE, p->next, p->theirs + offset, bytes, MPI_BYTE, p->win);
    return first_error(at_call, MPI_Win_flush(p->next, p->win));
}

static int get(const struct pool *p, void *data, int bytes, MPI_Aint offset) {
    int at_call = MPI_Get(data, bytes, MPI_BYTE, p->next, p->theirs + offset, bytes, MPI_BYTE, p->win);
    return first_error(at_call, MPI_Win_flush(p->next, p->win));
}

static void meet(const struct pool *p) {
    MPI_Barrier(MPI_COMM_WORLD);
    OK(MPI_Win_sync(p->win));
}

static void a_hundred_thousand_regions(void) {
    enum { REGIONS = 100 * 1000, PITCH = 8, SHUFFLE = 30011 };
    struct pool p = open_pool(REGIONS * PITCH);
    static int values[REGIONS];
    for (long i = 0; i < REGIONS; i++) OK(MPI_Win_attach(p.win, p.mine + i * SHUFFLE % REGIONS * PITCH, sizeof(int)));
    meet(&p);
    for (int i = 0; i < REGIONS; i++) {
        values[i] = i + 1;
        OK(MPI_Put(&values[i], 1, MPI_INT, p.next, p.theirs + i * PITCH, 1, MPI_INT, p.win));
    }
    OK(MPI_Win_flush(p.next, p.win));

    /* One access may touch them all, so long as it skips the gaps. */
    MPI_Datatype all;
    MPI_Type_create_hvector(REGIONS, 1, PITCH, MPI_INT, &all);
    MPI_Type_commit(&all);
    OK(MPI_Accumulate(values, REGIONS, MPI_INT, p.next, p.theirs, 1, all, MPI_SUM, p.win));
    OK(MPI_Win_flush(p.next, p.win));
    MPI_Type_free(&all);
    CHECK_CLASS(put(&p, values, 1, 777 * PITCH + sizeof(int)), MPI_ERR_RMA_RANGE);
    meet(&p);

    for (long i = 0; i < REGIONS; i++) {
        CHECK_EQUAL(*(int64_t *)(p.mine + i * PITCH), 2 * (i + 1));
        OK(MPI_Win_detach(p.win, p.mine + i * PITCH));
    }
    close_pool(&p);
}

/* As a rank has that owns no elements. A search for each would take minutes. */
static void empty_regions_are_detached_as_fast(void) {
    enum { REGIONS = 300 * 1000 };
    struct pool p = open_pool(REGIONS);
    for (int i = 0; i < REGIONS; i++) OK(MPI_Win_attach(p.win, p.mine + i / 2, 0));
    for (int i = 0; i < REGIONS; i++) OK(MPI_Win_detach(p.win, p.mine + i / 2));
    CHECK_CLASS(MPI_Win_detach(p.win, p.mine), MPI_ERR_RMA_RANGE);
    close_pool(&p);
}

static void exact_to_the_byte(int bytes) {
    enum { START = 13 };
    int room = START + bytes + START;
    struct pool p = open_pool(room);
    char *data = new_pattern(room, 1), *expected = zeroed(room), *fetched = zeroed(room);
    OK(MPI_Win_attach(p.win, p.mine + START, bytes));
    meet(&p);
    CHECK_CLASS(put(&p, data, bytes, START - 1), MPI_ERR_RMA_RANGE);
    CHECK_CLASS(put(&p, data, bytes + 1, START), MPI_ERR_RMA_RANGE);
    CHECK_CLASS(get(&p, fetched, bytes, START + 1), MPI_ERR_RMA_RANGE);
    meet(&p);
    CHECK_BYTES(p.mine, expected, room);
    CHECK_BYTES(fetched, expected, room);
    meet(&p);
    OK(put(&p, data, bytes, START));
    meet(&p);
    memcpy(expected + START, data, bytes);
    CHECK_BYTES(p.mine, expected, room);
    close_pool(&p); /* freeing detaches */
    free(data);
    free(expected);
    free(fetched);
}

static void a_small_region_is_exact(void) { exact_to_the_byte(5); }
static void a_large_region_is_exact(void) { exact_to_the_byte(1000 * 1000); }

static void an_access_may_span_adjacent_regions(void) {
    const int cuts[] = {0, 3, 4096, 4097, 300 * 1000, 700 * 1000}, bytes = cuts[LENGTH(cuts) - 1];
    struct pool p = open_pool(bytes);
    char *data = new_pattern(bytes, 2), *back = zeroed(bytes);
    for (int i = LENGTH(cuts) - 2; i >= 0; i--) OK(MPI_Win_attach(p.win, p.mine + cuts[i], cuts[i + 1] - cuts[i]));
    meet(&p);
    OK(put(&p, data, bytes, 0));
    OK(get(&p, back, bytes, 0));
    CHECK_BYTES(back, data, bytes);

    int64_t zero = 0, straddler;
    OK(MPI_Fetch_and_op(&zero, &straddler, MPI_INT64_T, p.next, p.theirs, MPI_BOR, p.win));
    OK(MPI_Win_flush(p.next, p.win));
    CHECK_BYTES(&straddler, data, sizeof straddler);
    meet(&p);

    /* A hole of one byte refuses the whole access. */
    OK(MPI_Win_detach(p.win, p.mine + 4096));
    meet(&p);
    memset(back, 0, bytes);
    CHECK_CLASS(put(&p, back, bytes, 0), MPI_ERR_RMA_RANGE);
    meet(&p);
    CHECK_BYTES(p.mine, data, bytes);
    close_pool(&p);
    free(data);
    free(back);
}

/* Only a message says that a region is there. Addresses recur with other sizes, which a stale cache would miss. */
static void regions_come_and_go(void) {
    struct pool p = open_pool(1);
    for (int round = 0; round < 60; round++) {
        int bytes = round % 3 == 0 ? 200 * 1000 + round : 100 - round;
        char *region, *data = new_pattern(bytes, round);
        if (round % 2) MPI_Alloc_mem(bytes, MPI_INFO_NULL, &region);
        else region = zeroed(bytes);
        OK(MPI_Win_attach(p.win, region, bytes));
        p.theirs = exchange_address(region);
        OK(put(&p, data, bytes, 0));
        meet(&p);
        CHECK_BYTES(region, data, bytes);

        OK(MPI_Win_detach(p.win, region));
        meet(&p);
        CHECK_CLASS(put(&p, data + 1, bytes - 1, 0), MPI_ERR_RMA_RANGE);
        meet(&p);
        CHECK_BYTES(region, data, bytes);
        if (round % 2) MPI_Free_mem(region);
        else free(region);
        free(data);
    }
    close_pool(&p);
}

static void bad_attaches_change_nothing(void) {
    struct pool p = open_pool(100);
    char data[20] = "still attached";
    OK(MPI_Win_attach(p.win, p.mine + 40, 20));
    CHECK_CLASS(MPI_Win_attach(p.win, p.mine + 40, 20), MPI_ERR_RMA_ATTACH);
    CHECK_CLASS(MPI_Win_attach(p.win, p.mine + 30, 11), MPI_ERR_RMA_ATTACH);
    CHECK_CLASS(MPI_Win_attach(p.win, p.mine + 59, 11), MPI_ERR_RMA_ATTACH);
    CHECK_CLASS(MPI_Win_attach(p.win, p.mine, 100), MPI_ERR_RMA_ATTACH);
    CHECK_CLASS(MPI_Win_detach(p.win, p.mine + 41), MPI_ERR_RMA_RANGE);
    OK(MPI_Win_attach(p.win, p.mine + 80, 0));
    OK(MPI_Win_detach(p.win, p.mine + 80));
    meet(&p);
    CHECK_CLASS(put(&p, data, 1, 30), MPI_ERR_RMA_RANGE);
    CHECK_CLASS(put(&p, data, 8, -p.theirs), MPI_ERR_RMA_RANGE);     /* address 0 */
    CHECK_CLASS(put(&p, data, 8, -p.theirs - 4), MPI_ERR_RMA_RANGE); /* wraps at 2^64 */
    OK(put(&p, data, sizeof data, 40));
    meet(&p);
    CHECK_BYTES(p.mine + 40, data, sizeof data);
    close_pool(&p);
}

static void a_fetch_stays_behind_an_accumulate_across_regions(void) {
    struct pool p = open_pool(2 * sizeof(long));
    long ones[] = {1, 1}, seen;
    OK(MPI_Win_attach(p.win, p.mine, sizeof(long)));
    OK(MPI_Win_attach(p.win, p.mine + sizeof(long), sizeof(long)));
    meet(&p);
    for (int round = 1; round <= 20; round++) {
        OK(MPI_Accumulate(ones, 2, MPI_LONG, p.next, p.theirs, 2, MPI_LONG, MPI_SUM, p.win));
        OK(MPI_Fetch_and_op(NULL, &seen, MPI_LONG, p.next, p.theirs, MPI_NO_OP, p.win));
        OK(MPI_Win_flush(p.next, p.win));
        CHECK_EQUAL(seen, round);
    }
    close_pool(&p);
}

/* A key for the pages that were there before would let a NIC write to those, with no error. */
static void other_pages_come_at_the_same_address(void) {
    enum { BYTES = 1 << 20 };
    struct pool p = open_pool(1);
    char *pages = NULL;
    for (int round = 1; round <= 4; round++) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | (pages ? MAP_FIXED : 0), bytes = round % 2 ? BYTES : 8;
        CHECK((pages = mmap(pages, BYTES, PROT_READ | PROT_WRITE, flags, -1, 0)) != MAP_FAILED);
        OK(MPI_Win_attach(p.win, pages, BYTES));
        p.theirs = exchange_address(pages);
        void *data = new_pattern(bytes, round);
        OK(put(&p, data, bytes, 0));
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_sync(p.win);
        CHECK_BYTES(pages, data, bytes);
        OK(MPI_Win_detach(p.win, pages));
        free(data);
    }
    munmap(pages, BYTES);
    close_pool(&p);
}

int main(void) {
    start();
    for (int pass = 0; pass < 2; is_shareable = ++pass) {
        RUN(a_small_region_is_exact);
        RUN(a_large_region_is_exact);
        RUN(an_access_may_span_adjacent_regions);
        RUN(a_fetch_stays_behind_an_accumulate_across_regions);
        RUN(regions_come_and_go);
        RUN(bad_attaches_change_nothing);
        RUN(a_hundred_thousand_regions);
    }
    is_shareable = false;
    RUN(other_pages_come_at_the_same_address);
    RUN(empty_regions_are_detached_as_fast);
    return finish();
}
