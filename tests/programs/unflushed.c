/* Operations take effect when they do on stock Open MPI, which is sooner than MPI promises. Most of these
 * cases are erroneous. ON_STOCK=1 runs them on stock, but for the parts that only some of its set-ups give. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support.h"

enum { WORDS = 40, ROUNDS = 12, TAG = 7 };

static long load(const struct window *w, int index) { return ((volatile long *)w->base)[index]; }
static MPI_Aint word(const struct window *w, int rank, long index) { return at(w, rank, index * sizeof(long)); }

/* ---- In the call ---- */

static void operations_on_mapped_memory_are_done_on_return(enum flavor flavor) {
    enum { APART = 129 };
    if (on_stock && flavor != ALLOCATE && flavor != SHARED) return;
    struct window w = open_window(flavor, 2 * WORDS * APART * sizeof(long));
    for (int i = 0; i < WORDS; i++) ((long *)w.base)[i * APART] = i + 1;
    MPI_Win_lock_all(0, w.win);
    settle(&w);
    bool next_is_mapped = on_stock || strcmp(RSRDMA_Win_path(w.win, w.next), "mapped") == 0;
    for (long i = 0, got[WORDS] = {0}; i < WORDS; i++) {
        int source = next_is_mapped ? w.next : w.rank;
        MPI_Get(&got[i], 1, MPI_LONG, source, word(&w, source, i * APART), 1, MPI_LONG, w.win);
        CHECK_EQUAL(got[i], i + 1);
    }
    for (long i = 0; i < WORDS; i++) {
        MPI_Accumulate(&i, 1, MPI_LONG, w.rank, word(&w, w.rank, (WORDS + i) * APART), 1, MPI_LONG, MPI_SUM, w.win);
        CHECK_EQUAL(load(&w, (WORDS + i) * APART), i);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void open_page(int number, siginfo_t *fault, void *context) {
    (void)number, (void)context;
    uintptr_t page = sysconf(_SC_PAGESIZE);
    if (mprotect((void *)((uintptr_t)fault->si_addr & -page), page, PROT_READ | PROT_WRITE)) _exit(1);
}

/* In the second round its pages open only on a fault, as in a software shared memory. */
static void a_long_accumulate_has_read_its_buffer_on_return(void) {
    enum { COUNT = 300001 };
    struct window w = open_window(CREATE_MALLOC, COUNT * sizeof(long));
    long *operands = mmap(NULL, w.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct sigaction before;
    MPI_Win_lock_all(0, w.win);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = open_page, .sa_flags = SA_SIGINFO}, &before);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < COUNT; i++) operands[i] = i;
        if (round) mprotect(operands, w.bytes, PROT_NONE);
        MPI_Accumulate(operands, COUNT, MPI_LONG, w.next, word(&w, w.next, 0), COUNT, MPI_LONG, MPI_SUM, w.win);
        memset(operands, -1, w.bytes);
    }
    sigaction(SIGSEGV, &before, NULL);
    settle(&w);
    for (int i = 0; i < COUNT; i++) CHECK_EQUAL(load(&w, i), 2 * i);
    MPI_Win_unlock_all(w.win);
    munmap(operands, w.bytes);
    close_window(&w);
}

enum fetch { FETCH_AND_OP, GET_ACCUMULATE, COMPARE_AND_SWAP, GET, FETCHES };

/* Stock's get returns with its data only where it can use cross-memory attach. */
static int fetches(void) { return on_stock ? GET : FETCHES; }

/* Reads the next rank's first word, which should be `expected`, and leaves it one higher. */
static void fetch_and_use(const struct window *w, enum fetch fetch, long *result, long expected) {
    static const long one = 1;
    static long next;
    MPI_Aint where = word(w, w->next, 0);
    *result = -1, next = expected + 1;
    if (fetch == FETCH_AND_OP) MPI_Fetch_and_op(&one, result, MPI_LONG, w->next, where, MPI_SUM, w->win);
    if (fetch == GET_ACCUMULATE)
        MPI_Get_accumulate(&one, 1, MPI_LONG, result, 1, MPI_LONG, w->next, where, 1, MPI_LONG, MPI_SUM, w->win);
    if (fetch == COMPARE_AND_SWAP) MPI_Compare_and_swap(&next, &expected, result, MPI_LONG, w->next, where, w->win);
    if (fetch == GET) MPI_Get(result, 1, MPI_LONG, w->next, where, 1, MPI_LONG, w->win);
    CHECK_EQUAL(*(volatile long *)result, expected);
    if (fetch == GET) MPI_Put(&next, 1, MPI_LONG, w->next, where, 1, MPI_LONG, w->win);
}

static void the_first_fetch_returns_with_its_result(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(long));
    long results[7 * FETCHES], count = 0;
#define FETCH() (fetch_and_use(&w, fetch, &results[count], count), count++)
    for (enum fetch fetch = 0; (int)fetch < fetches(); fetch++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w.next, 0, w.win), FETCH();
        MPI_Win_flush(w.next, w.win), FETCH();
        MPI_Win_flush_local_all(w.win), FETCH();
        MPI_Win_unlock(w.next, w.win);
        MPI_Barrier(w.comm);
        MPI_Win_lock_all(MPI_MODE_NOCHECK, w.win), FETCH();
        MPI_Win_sync(w.win), FETCH();
        MPI_Barrier(w.comm), FETCH();
        MPI_Win_unlock_all(w.win);
        MPI_Win_fence(0, w.win), FETCH();
        MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    }
    close_window(&w);
}

/* As a loop does that spins on an atomic. */
static void a_fetch_into_the_last_ones_buffer_returns_with_its_result(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(long));
    MPI_Win_lock_all(0, w.win);
    for (long count = 0, result; count < 3 * FETCHES; count++) fetch_and_use(&w, count % fetches(), &result, count);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void an_operand_may_be_its_own_result(enum flavor flavor) {
    if (on_stock && (flavor == ALLOCATE || flavor == SHARED)) return;
    struct window w = open_window(flavor, sizeof(long));
    long value = 5;
    *(long *)w.base = 100;
    MPI_Win_fence(0, w.win);
    MPI_Fetch_and_op(&value, &value, MPI_LONG, w.next, word(&w, w.next, 0), MPI_SUM, w.win);
    MPI_Win_fence(0, w.win);
    CHECK_EQUAL(value, 100);
    CHECK_EQUAL(load(&w, 0), 105);
    close_window(&w);
}

/* Stock gives several elements no such meaning, but there is only one that makes sense. */
static void so_may_many_in_any_layout(enum flavor flavor) {
    enum { COUNT = 20000 };
    struct window w = open_window(flavor, COUNT * sizeof(long));
    long *values = zeroed(2 * COUNT * sizeof(long));
    MPI_Datatype alternate;
    MPI_Type_vector(COUNT, 1, 2, MPI_LONG, &alternate);
    MPI_Type_commit(&alternate);
    for (int stride = 1; stride <= 2; stride++) {
        MPI_Datatype type = stride == 1 ? MPI_LONG : alternate;
        int count = stride == 1 ? COUNT : 1;
        for (long i = 0; i < COUNT; i++) values[i * stride] = i, ((long *)w.base)[i] = 7;
        MPI_Win_fence(0, w.win);
        MPI_Get_accumulate(values, count, type, values, count, type, w.next, word(&w, w.next, 0), COUNT, MPI_LONG, MPI_SUM, w.win);
        MPI_Win_fence(0, w.win);
        for (long i = 0; i < COUNT; i++) CHECK(values[i * stride] == 7 && load(&w, i) == 7 + i);
    }
    MPI_Type_free(&alternate);
    free(values);
    close_window(&w);
}

/* ---- In order ---- */

/* Short operations go as messages and long ones by RDMA, where there is that. */
static void no_operation_overtakes_another_on_the_same_bytes(enum flavor flavor) {
    enum { LONG = 1 << 16, LAST = LONG - 1 };
    struct window w = open_window(flavor, LONG * sizeof(long));
    long *many = zeroed(LONG * sizeof(long)), *got = zeroed(LONG * sizeof(long)), one[2], first;
    MPI_Aint all = word(&w, w.next, 0), last = word(&w, w.next, LAST);
    MPI_Win_lock_all(0, w.win);
    for (long round = 1; round <= ROUNDS; round++) {
        many[LAST] = -round;
        /* It takes the place of the first fetch, which waits. */
        MPI_Get(&first, 1, MPI_LONG, w.next, all, 1, MPI_LONG, w.win);
        MPI_Put(&round, 1, MPI_LONG, w.next, last, 1, MPI_LONG, w.win);
        if (round % 2) MPI_Win_flush_local(w.next, w.win);
        MPI_Get(got, LONG, MPI_LONG, w.next, all, LONG, MPI_LONG, w.win);
        MPI_Get(&one[0], 1, MPI_LONG, w.next, last, 1, MPI_LONG, w.win);
        MPI_Put(many, LONG, MPI_LONG, w.next, all, LONG, MPI_LONG, w.win);
        MPI_Get(&one[1], 1, MPI_LONG, w.next, last, 1, MPI_LONG, w.win);
        MPI_Win_flush(w.next, w.win);
        CHECK_EQUAL(got[LAST], round);
        CHECK_EQUAL(one[0], round);
        CHECK_EQUAL(one[1], -round);
    }
    MPI_Win_unlock_all(w.win);
    free(many), free(got);
    close_window(&w);
}

/* Dekker's exclusion: each of two ranks tells the other, and looks whether it has been told. */
static void a_read_follows_what_is_locally_complete(enum flavor flavor) {
    if (flavor == SHARED) return;
    struct window w = open_window(flavor, sizeof(long));
    int other = w.size - 1 - w.rank;
    MPI_Win_lock_all(0, w.win);
    for (long round = 1, seen; round <= 4 * ROUNDS; round++) {
        MPI_Request request = MPI_REQUEST_NULL;
        MPI_Barrier(w.comm);
        MPI_Accumulate(&round, 1, MPI_LONG, other, word(&w, other, 0), 1, MPI_LONG, MPI_REPLACE, w.win);
        MPI_Win_flush_local(other, w.win);
        if (round % 2) MPI_Fetch_and_op(NULL, &seen, MPI_LONG, w.rank, word(&w, w.rank, 0), MPI_NO_OP, w.win);
        else MPI_Rget(&seen, 1, MPI_LONG, w.rank, word(&w, w.rank, 0), 1, MPI_LONG, w.win, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Win_flush_local(w.rank, w.win);
        long others;
        MPI_Sendrecv(&seen, 1, MPI_LONG, other, TAG, &others, 1, MPI_LONG, other, TAG, w.comm, MPI_STATUS_IGNORE);
        CHECK(seen == round || others == round);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

/* ---- Before another rank can hear of them ---- */

enum way {
    SEND, ISEND, BSEND, PERSISTENT_SEND, RECEIVE, BARRIER, IBARRIER, BCAST, ALLREDUCE, IALLTOALLV,
    UNLOCK, FENCE, POST, FLAG, COUNTER, WAYS
};

/* Made before any window, from the first rank to the last. */
static MPI_Request persistent;

/* Collective. When it returns in the last rank, that has heard from the first. */
static void tell(enum way way, MPI_Comm comm, const struct window *other, long round) {
    int last = world_size - 1, token = 0, counts[64] = {0}, places[64] = {0};
    bool is_first = world_rank == 0, is_last = world_rank == last;
    MPI_Request request = MPI_REQUEST_NULL;
    long one = 1, old;
    if (way == SEND && is_first) MPI_Send(&token, 1, MPI_INT, last, TAG, comm);
    if (way == ISEND && is_first) MPI_Isend(&token, 1, MPI_INT, last, TAG, comm, &request);
    if (way == BSEND && is_first) MPI_Bsend(&token, 1, MPI_INT, last, TAG, comm);
    if (way <= BSEND && is_last) MPI_Recv(&token, 1, MPI_INT, 0, TAG, comm, MPI_STATUS_IGNORE);
    if (way == PERSISTENT_SEND && (is_first || is_last)) MPI_Start(&persistent), MPI_Wait(&persistent, MPI_STATUS_IGNORE);
    if (way == RECEIVE && is_first) MPI_Recv(&token, 1, MPI_INT, last, TAG, comm, MPI_STATUS_IGNORE);
    if (way == RECEIVE && is_last) MPI_Ssend(&token, 1, MPI_INT, 0, TAG, comm);
    if (way == BARRIER) MPI_Barrier(comm);
    if (way == IBARRIER) MPI_Ibarrier(comm, &request);
    if (way == BCAST) MPI_Bcast(&token, 1, MPI_INT, 0, comm);
    if (way == ALLREDUCE) MPI_Allreduce(MPI_IN_PLACE, &token, 1, MPI_INT, MPI_SUM, comm);
    if (way == IALLTOALLV) {
        counts[last - world_rank] = is_first || is_last;
        MPI_Ialltoallv(&one, counts, places, MPI_LONG, &old, counts, places, MPI_LONG, comm, &request);
    }
    if (way == UNLOCK && is_last) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, other->win);
    if (way == UNLOCK && (is_first || is_last)) MPI_Win_unlock(0, other->win);
    if (way == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, other->win);
    if (way == POST && is_first) open_epoch(MPI_Win_post, other, only(last), 0), MPI_Win_wait(other->win);
    if (way == POST && is_last) open_epoch(MPI_Win_start, other, only(0), 0), MPI_Win_complete(other->win);
    if (way == FLAG && is_first) MPI_Put(&round, 1, MPI_LONG, last, word(other, last, 0), 1, MPI_LONG, other->win);
    if (way == COUNTER && is_first) MPI_Fetch_and_op(&one, &old, MPI_LONG, last, word(other, last, 1), MPI_SUM, other->win);
    if (way >= FLAG && is_first) MPI_Win_flush(last, other->win);
    while (way >= FLAG && is_last && load(other, way - FLAG) != round) {
        /* Stock has no progress thread. */
        if (on_stock) MPI_Iprobe(0, TAG, comm, &token, MPI_STATUS_IGNORE);
        MPI_Win_sync(other->win);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* The first rank writes to the last, and tells it so. Across hosts a flag follows only what is complete locally. */
static void writes_precede_word_of_them(enum flavor flavor) {
    if (flavor == SHARED) return;
    struct window w = open_window(flavor, WORDS * sizeof(long)), other = open_window(ALLOCATE, 2 * sizeof(long));
    int last = world_size - 1;
    int on_this_host;
    MPI_Comm_size(host_comm, &on_this_host);
    bool is_nearby = on_this_host == world_size && !on_stock && strcmp(RSRDMA_Win_path(w.win, w.next), "sm") == 0;
    long value = 0;
    MPI_Win_lock_all(0, w.win);
    for (enum way way = 0; way < WAYS; way++) {
        MPI_Comm comm;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        if (way >= FLAG) MPI_Win_lock_all(MPI_MODE_NOCHECK, other.win);
        for (long round = 1; round <= ROUNDS; round++) {
            enum { PLAIN, REQUEST, FLUSH_LOCAL } completion = way >= FLAG && !is_nearby ? 1 + round % 2 : round % 3;
            if (on_stock && way >= UNLOCK && completion == PLAIN) completion = FLUSH_LOCAL;
            if (way == UNLOCK && w.rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, other.win);
            MPI_Barrier(MPI_COMM_WORLD);
            value++;
            for (int i = 0; w.rank == 0 && i < WORDS; i++) {
                MPI_Request request = MPI_REQUEST_NULL;
                if (completion == REQUEST) MPI_Rput(&value, 1, MPI_LONG, last, word(&w, last, i), 1, MPI_LONG, w.win, &request);
                else if (i % 2) MPI_Put(&value, 1, MPI_LONG, last, word(&w, last, i), 1, MPI_LONG, w.win);
                else MPI_Accumulate(&value, 1, MPI_LONG, last, word(&w, last, i), 1, MPI_LONG, MPI_REPLACE, w.win);
                if (completion == FLUSH_LOCAL) MPI_Win_flush_local(last, w.win);
                MPI_Wait(&request, MPI_STATUS_IGNORE);
            }
            tell(way, comm, &other, round);
            for (int i = WORDS - 1; w.rank == last && i >= 0; i--)
                if (load(&w, i) != value) FAIL("word %d is missing in round %ld of way %d", i, round, way);
            settle(&w);
        }
        if (way >= FLAG) MPI_Win_unlock_all(other.win);
        MPI_Comm_free(&comm);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&other);
    close_window(&w);
}

static void long_writes_and_later_fetches_precede_a_collective(enum flavor flavor) {
    enum { LONG = 1 << 17 };
    struct window w = open_window(flavor, LONG * sizeof(long));
    long *many = zeroed(LONG * sizeof(long)), got[2];
    MPI_Win_lock_all(0, w.win);
    for (long round = 1; round <= 4; round++) {
        many[0] = many[LONG - 1] = round;
        if (round % 2) MPI_Put(many, LONG, MPI_LONG, w.next, word(&w, w.next, 0), LONG, MPI_LONG, w.win);
        else MPI_Accumulate(many, LONG, MPI_LONG, w.next, word(&w, w.next, 0), LONG, MPI_LONG, MPI_REPLACE, w.win);
        MPI_Barrier(w.comm);
        CHECK_EQUAL(load(&w, LONG - 1), round);
        for (int i = 0; i < 2; i++) MPI_Fetch_and_op(NULL, &got[i], MPI_LONG, w.next, word(&w, w.next, 0), MPI_NO_OP, w.win);
        MPI_Allreduce(MPI_IN_PLACE, got, 2, MPI_LONG, MPI_MIN, w.comm);
        CHECK_EQUAL(got[1], round);
        settle(&w);
    }
    MPI_Win_unlock_all(w.win);
    free(many);
    close_window(&w);
}

/* The origin learns from Win_start alone that the target is ready. MPI lets that call return sooner. */
static void start_returns_after_the_post(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(long)), data = open_window_on(w.comm, flavor, sizeof(long), MPI_INFO_NULL);
    int last = w.size - 1;
    long got = 0;
    MPI_Win_lock_all(MPI_MODE_NOCHECK, data.win);
    if (w.rank == last && last > 0) {
        usleep(20000);
        *(long *)data.base = 42;
        MPI_Win_sync(data.win);
        open_epoch(MPI_Win_post, &w, only(0), 0);
        MPI_Win_wait(w.win);
    } else if (w.rank == 0 && last > 0) {
        open_epoch(MPI_Win_start, &w, only(last), 0);
        MPI_Get(&got, 1, MPI_LONG, last, word(&data, last, 0), 1, MPI_LONG, data.win);
        MPI_Win_flush(last, data.win);
        CHECK_EQUAL(got, 42);
        MPI_Win_complete(w.win);
    }
    MPI_Win_unlock_all(data.win);
    close_window(&data);
    close_window(&w);
}

/* The windows stay open, and the program looks after MPI_Finalize. */
static int writes_precede_the_end(void) {
    static long values[WORDS];
    struct window w = open_window(CREATE_MALLOC, sizeof values);
    MPI_Win_lock_all(0, w.win);
    MPI_Comm_free(&host_comm);
    for (int i = 0; i < WORDS; i++) values[i] = i + 1, MPI_Put(&values[i], 1, MPI_LONG, w.next, word(&w, w.next, i), 1, MPI_LONG, w.win);
    MPI_Finalize();
    return memcmp(w.base, values, sizeof values) != 0;
}

int main(int argc, char **argv) {
    static char send_buffer[1 << 16];
    static int token;
    start();
    if (argc > 1 && strcmp(argv[1], "end") == 0) return writes_precede_the_end();
    MPI_Buffer_attach(send_buffer, sizeof send_buffer);
    if (world_rank == 0) MPI_Send_init(&token, 1, MPI_INT, world_size - 1, TAG, MPI_COMM_WORLD, &persistent);
    else MPI_Recv_init(&token, 1, MPI_INT, 0, TAG, MPI_COMM_WORLD, &persistent);
    RUN_ON_EVERY_FLAVOR(operations_on_mapped_memory_are_done_on_return);
    RUN(a_long_accumulate_has_read_its_buffer_on_return);
    RUN_ON_EVERY_FLAVOR(the_first_fetch_returns_with_its_result);
    RUN_ON_EVERY_FLAVOR(a_fetch_into_the_last_ones_buffer_returns_with_its_result);
    RUN_ON_EVERY_FLAVOR(no_operation_overtakes_another_on_the_same_bytes);
    RUN_ON_EVERY_FLAVOR(a_read_follows_what_is_locally_complete);
    RUN_ON_EVERY_FLAVOR(writes_precede_word_of_them);
    RUN_ON_EVERY_FLAVOR(long_writes_and_later_fetches_precede_a_collective);
    RUN_ON_EVERY_FLAVOR(start_returns_after_the_post);
    RUN_ON_EVERY_FLAVOR(an_operand_may_be_its_own_result);
    if (!on_stock) RUN_ON_EVERY_FLAVOR(so_may_many_in_any_layout);
    MPI_Request_free(&persistent);
    return finish();
}
