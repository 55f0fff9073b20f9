/* Windows with acc_single_intrinsic. The argument says who must apply their accumulates: "fabric" or "cpu". */
#include "support.h"

#define ROUNDS 40
#define LONG_ARRAY 3000

static bool by_fabric;

static struct window open_intrinsic(enum flavor flavor, size_t bytes) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "acc_single_intrinsic", "true");
    struct window w = open_window_on(MPI_COMM_WORLD, flavor, bytes, info);
    MPI_Info_free(&info);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, w.win);
    return w;
}

static void close_intrinsic(struct window *w) {
    MPI_Win_unlock_all(w->win);
    close_window(w);
}

/* This also shows who applies them, on every peer alike: only the fabric refuses one atomic per element. */
static void scattered_elements(enum flavor flavor) {
    struct window w = open_intrinsic(flavor, 2 * 64 * sizeof(int));
    int ones[64];
    for (int i = 0; i < 64; i++) ones[i] = 1;
    MPI_Datatype every_other;
    MPI_Type_vector(64, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    for (int target = 0; target < w.size; target++) {
        int code = MPI_Accumulate(ones, 64, MPI_INT, target, 0, 1, every_other, MPI_SUM, w.win);
        CHECK_EQUAL(code != MPI_SUCCESS, by_fabric);
    }
    MPI_Type_free(&every_other);
    settle(&w);
    for (int i = 0; i < 2 * 64; i++) CHECK_EQUAL(((int *)w.base)[i], by_fabric || i % 2 ? 0 : w.size);
    close_intrinsic(&w);
}

/* Every rank, the owner too, draws from each counter by fetch-and-add or by compare-and-swap. */
static void each_ticket_is_drawn_once(enum flavor flavor) {
    struct window w = open_intrinsic(flavor, sizeof(int64_t));
    int tickets = ROUNDS * w.size, *drawn = zeroed(w.size * tickets * sizeof(int));
    for (int round = 0; round < ROUNDS; round++) {
        for (int target = 0; target < w.size; target++) {
            int64_t one = 1, ticket = 0, guess;
            if ((round + w.rank) % 2) {
                MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, target, 0, MPI_SUM, w.win);
                MPI_Win_flush(target, w.win);
            } else {
                do {
                    guess = ticket;
                    int64_t next = guess + 1;
                    MPI_Compare_and_swap(&next, &guess, &ticket, MPI_INT64_T, target, 0, w.win);
                    CHECK_CLASS(MPI_Win_flush(target, w.win), MPI_SUCCESS);
                } while (ticket != guess);
            }
            CHECK(ticket >= 0 && ticket < tickets);
            drawn[target * tickets + ticket]++;
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, drawn, w.size * tickets, MPI_INT, MPI_SUM, w.comm);
    for (int i = 0; i < w.size * tickets; i++) CHECK_EQUAL(drawn[i], 1);
    free(drawn);
    close_intrinsic(&w);
}

static void one_origins_operations_keep_their_order(enum flavor flavor) {
    struct window w = open_intrinsic(flavor, world_size * sizeof(uint64_t));
    const uint64_t operands[] = {0xff00000000000f00, 0x0f000000000000ff, 3, 5};
    const MPI_Op ops[] = {MPI_REPLACE, MPI_BAND, MPI_SUM, MPI_PROD};
    for (int target = 0; target < w.size; target++) {
        MPI_Aint mine = w.rank * sizeof(uint64_t);
        uint64_t result = 0;
        for (int i = 0; i < LENGTH(ops); i++)
            MPI_Accumulate(&operands[i], 1, MPI_UINT64_T, target, mine, 1, MPI_UINT64_T, ops[i], w.win);
        MPI_Fetch_and_op(NULL, &result, MPI_UINT64_T, target, mine, MPI_NO_OP, w.win);
        MPI_Win_flush(target, w.win);
        CHECK(result == 0x4b0000000000000f);
    }
    close_intrinsic(&w);
}

/* Too long to be injected, and so many that each rank answers atomics while its own are under way. */
static void long_arrays(enum flavor flavor) {
    struct window w = open_intrinsic(flavor, LONG_ARRAY * sizeof(float));
    float values[LONG_ARRAY];
    for (int i = 0; i < LONG_ARRAY; i++) values[i] = i;
    for (int round = 0; round < ROUNDS; round++)
        for (int target = 0; target < w.size; target++)
            CHECK_CLASS(MPI_Accumulate(values, LONG_ARRAY, MPI_FLOAT, target, 0, LONG_ARRAY, MPI_FLOAT, MPI_SUM, w.win),
                        MPI_SUCCESS);
    settle(&w);
    for (int i = 0; i < LONG_ARRAY; i++) CHECK_EQUAL(((float *)w.base)[i], i * w.size * ROUNDS);
    close_intrinsic(&w);
}

static void run_on_two_flavors(const char *name, void (*test)(enum flavor)) {
    const enum flavor flavors[] = {CREATE_MALLOC, ALLOCATE};
    for (int i = 0; i < LENGTH(flavors); i++)
        if (begin_case(name, flavor_name(flavors[i]))) test(flavors[i]);
}

#define RUN_ON_TWO_FLAVORS(test) run_on_two_flavors(#test, test)

int main(int argc, char **argv) {
    start();
    CHECK(argc == 2);
    by_fabric = strcmp(argv[1], "fabric") == 0;
    RUN_ON_TWO_FLAVORS(scattered_elements);
    RUN_ON_TWO_FLAVORS(each_ticket_is_drawn_once);
    RUN_ON_TWO_FLAVORS(one_origins_operations_keep_their_order);
    RUN_ON_TWO_FLAVORS(long_arrays);
    return finish();
}
