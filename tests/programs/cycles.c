/* Creating, using and freeing 10,000 windows of each flavor leaves memory, mappings and descriptors flat. */
#include <malloc.h>

#include "process.h"

#define WARM_UP 200
#define CYCLES 10000

struct footprint {
    long long allocated, resident, address_space;
    int mappings, descriptors;
};

static struct footprint after_cycles(enum flavor flavor, int cycles) {
    for (int cycle = 0; cycle < cycles; cycle++) {
        struct window w = open_window(flavor, 1000 + cycle % 8 * 3000);
        int one = 1;
        MPI_Win_fence(MPI_MODE_NOPRECEDE, w.win);
        MPI_Accumulate(&one, 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT, MPI_SUM, w.win);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
        CHECK_EQUAL(*(int *)w.base, 1);
        close_window(&w);
    }
    struct mallinfo2 heap = mallinfo2();
    return (struct footprint){heap.uordblks + heap.hblkhd, status_bytes("VmRSS:"), status_bytes("VmSize:"), mappings(""),
                              descriptors("", NULL)};
}

#define CHECK_GROWTH(field, most)              \
    if (after.field - before.field > (most))   \
    FAIL(#field " grew from %lld to %lld", (long long)before.field, (long long)after.field)

static void stay_flat(enum flavor flavor) {
    struct footprint before = after_cycles(flavor, WARM_UP), after = after_cycles(flavor, CYCLES);
    /* One leaked block in each cycle would be 32 bytes or more. */
    CHECK_GROWTH(allocated, 16 * CYCLES);
    /* Rings and buffer pools are touched for the first time long after they are made. */
    CHECK_GROWTH(resident, 4 << 20);
    /* A thread's first allocation makes the C library map an arena of 64 MiB, in two parts. */
    CHECK_GROWTH(address_space, 65 << 20);
    CHECK_GROWTH(mappings, 4);
    CHECK_GROWTH(descriptors, 0);
}

int main(void) {
    start();
    connect_all_ranks();
    RUN_ON_EVERY_FLAVOR(stay_flat);
    return finish();
}
