/* A bad call returns the right error class and writes nothing, and the window stays usable. */
#include "support.h"

#define INTS 64
#define BYTES (INTS * (MPI_Aint)sizeof(int))

enum call { PUT, GET, ACCUMULATE, GET_ACCUMULATE, RPUT, RGET, RACCUMULATE, RGET_ACCUMULATE, FETCH, SWAP, CALLS };

static int source[2 * INTS] = {1, 2, 3}, sink[2 * INTS];
static const int zeros[2 * INTS];

/* `n` ints at the origin, one `type` at the target. FETCH and SWAP take one int at both. */
static int attempt(enum call call, MPI_Win win, int target, MPI_Aint where, int n, MPI_Datatype type) {
    MPI_Request request = MPI_REQUEST_NULL;
    int error;
#define TARGET target, where, 1, type
    switch (call) {
    case PUT: return MPI_Put(source, n, MPI_INT, TARGET, win);
    case GET: return MPI_Get(sink, n, MPI_INT, TARGET, win);
    case ACCUMULATE: return MPI_Accumulate(source, n, MPI_INT, TARGET, MPI_SUM, win);
    case GET_ACCUMULATE: return MPI_Get_accumulate(source, n, MPI_INT, sink, n, MPI_INT, TARGET, MPI_SUM, win);
    case FETCH: return MPI_Fetch_and_op(source, sink, MPI_INT, target, where, MPI_SUM, win);
    case SWAP: return MPI_Compare_and_swap(source, zeros, sink, MPI_INT, target, where, win);
    case RPUT: error = MPI_Rput(source, n, MPI_INT, TARGET, win, &request); break;
    case RGET: error = MPI_Rget(sink, n, MPI_INT, TARGET, win, &request); break;
    case RACCUMULATE: error = MPI_Raccumulate(source, n, MPI_INT, TARGET, MPI_SUM, win, &request); break;
    default: error = MPI_Rget_accumulate(source, n, MPI_INT, sink, n, MPI_INT, TARGET, MPI_SUM, win, &request);
    }
    return error ? error : MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static struct window open_forgiving(enum flavor flavor) {
    struct window w = open_window(flavor, BYTES);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    fill_pattern(w.base, BYTES, 5);
    MPI_Barrier(w.comm);
    return w;
}

/* Nothing was written, and every kind of epoch still works. */
static void check_unharmed_and_close(struct window *w) {
    int expected[INTS], one = 1;
    fill_pattern(expected, BYTES, 5);
    MPI_Barrier(w->comm);
    CHECK_BYTES(w->base, expected, BYTES);
    CHECK_BYTES(sink, zeros, sizeof sink);
    *(int *)w->base = 0;

#define ADD_ONE() OK(MPI_Accumulate(&one, 1, MPI_INT, w->next, at(w, w->next, 0), 1, MPI_INT, MPI_SUM, w->win))
    OK(MPI_Win_fence(0, w->win));
    ADD_ONE();
    OK(MPI_Win_fence(MPI_MODE_NOSUCCEED, w->win));
    OK(open_epoch(MPI_Win_post, w, only(w->previous), 0));
    OK(open_epoch(MPI_Win_start, w, only(w->next), 0));
    ADD_ONE();
    OK(MPI_Win_complete(w->win));
    OK(MPI_Win_wait(w->win));
    MPI_Barrier(w->comm);
    OK(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w->next, 0, w->win));
    ADD_ONE();
    OK(MPI_Win_unlock(w->next, w->win));
    MPI_Barrier(w->comm);
    CHECK_EQUAL(*(int *)w->base, 3);
    close_window(w);
}

static MPI_Datatype two_ints(MPI_Aint apart) {
    MPI_Datatype type;
    MPI_Type_create_hvector(2, 1, apart, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

static void check_refused(const struct window *w, enum call call, int target, MPI_Aint where, int n, MPI_Datatype type,
                          int expected) {
    int class, at_call = attempt(call, w->win, target, where, n, type);
    MPI_Error_class(first_error(at_call, MPI_Win_flush(target, w->win)), &class);
    if (class != expected) FAIL("call %d at %ld of rank %d gave class %d, not %d", call, (long)where, target, class, expected);
}

static void out_of_range(enum flavor flavor) {
    struct window w = open_forgiving(flavor);
    MPI_Datatype reaching[] = {two_ints(BYTES - 3), two_ints(-4), two_ints(INT64_MAX - 8)};
    OK(MPI_Win_lock_all(0, w.win));
    for (int target = 0; target < w.size; target++)
        for (enum call call = 0; call < CALLS; call++) {
            check_refused(&w, call, target, at(&w, target, BYTES), 1, MPI_INT, MPI_ERR_RMA_RANGE);
            check_refused(&w, call, target, at(&w, target, BYTES - 3), 1, MPI_INT, MPI_ERR_RMA_RANGE);
            check_refused(&w, call, target, INT64_MAX - 1, 1, MPI_INT, MPI_ERR_RMA_RANGE);
            check_refused(&w, call, target, -2, 1, MPI_INT, flavor == DYNAMIC ? MPI_ERR_RMA_RANGE : MPI_ERR_DISP);
            /* The first int is in range, and must not be written either. */
            for (int i = 0; i < LENGTH(reaching) && call < FETCH; i++)
                check_refused(&w, call, target, at(&w, target, 0), 2, reaching[i], MPI_ERR_RMA_RANGE);
        }
    OK(MPI_Win_unlock_all(w.win));

    /* Each closing call reports what it must, and closes its epoch all the same. */
    MPI_Aint beyond = at(&w, w.next, BYTES);
    MPI_Barrier(w.comm);
    OK(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w.next, 0, w.win));
    int at_call = attempt(PUT, w.win, w.next, beyond, 1, MPI_INT);
    CHECK_CLASS(first_error(at_call, MPI_Win_unlock(w.next, w.win)), MPI_ERR_RMA_RANGE);
    MPI_Barrier(w.comm);
    OK(MPI_Win_fence(0, w.win));
    at_call = attempt(PUT, w.win, w.next, beyond, 1, MPI_INT);
    CHECK_CLASS(first_error(at_call, MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win)), MPI_ERR_RMA_RANGE);
    OK(open_epoch(MPI_Win_post, &w, only(w.previous), 0));
    OK(open_epoch(MPI_Win_start, &w, only(w.next), 0));
    at_call = attempt(PUT, w.win, w.next, beyond, 1, MPI_INT);
    CHECK_CLASS(first_error(at_call, MPI_Win_complete(w.win)), MPI_ERR_RMA_RANGE);
    OK(MPI_Win_wait(w.win));

    for (int i = 0; i < LENGTH(reaching); i++) MPI_Type_free(&reaching[i]);
    check_unharmed_and_close(&w);
}

/* 2^61 units of 8 bytes are 2^64 bytes, which is 0 to careless arithmetic. */
static void a_displacement_that_wraps(void) {
    int64_t memory = 0;
    struct window w = {0};
    MPI_Win_create(&memory, sizeof memory, sizeof memory, MPI_INFO_NULL, MPI_COMM_WORLD, &w.win);
    check_paths(w.win, CREATE_MALLOC);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    OK(MPI_Win_lock_all(0, w.win));
    for (int target = 0; target < world_size; target++)
        for (enum call call = 0; call < CALLS; call++)
            check_refused(&w, call, target, (MPI_Aint)1 << 61, 1, MPI_INT, MPI_ERR_RMA_RANGE);
    OK(MPI_Win_unlock_all(w.win));
    OK(MPI_Win_free(&w.win));
    CHECK_EQUAL(memory, 0);
}

static void an_empty_part_takes_nothing(enum flavor flavor) {
    struct window w = open_window(flavor, world_rank % 2 ? 0 : BYTES);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    OK(MPI_Win_lock_all(0, w.win));
    for (int target = 0; target < w.size; target++)
        for (enum call call = 0; call < CALLS && !w.parts[target].bytes; call++)
            check_refused(&w, call, target, at(&w, target, 0), 1, MPI_INT, MPI_ERR_RMA_RANGE);
    OK(MPI_Win_unlock_all(w.win));
    close_window(&w);
}

static void operands_that_do_not_fit(enum flavor flavor) {
    struct window w = open_forgiving(flavor);
    MPI_Datatype two = two_ints(8);
    MPI_Aint where = at(&w, w.next, 0);
    OK(MPI_Win_lock_all(0, w.win));
    for (enum call call = 0; call < FETCH; call++)
        check_refused(&w, call, w.next, where, call == GET || call == RGET ? 1 : 3, two, MPI_ERR_TYPE);
    CHECK_CLASS(MPI_Fetch_and_op(source, sink, MPI_FLOAT, w.next, where, MPI_BAND, w.win), MPI_ERR_OP);
    CHECK_CLASS(MPI_Fetch_and_op(source, sink, MPI_INT, w.next, where, MPI_MAXLOC, w.win), MPI_ERR_OP);
    CHECK_CLASS(MPI_Fetch_and_op(source, sink, two, w.next, where, MPI_SUM, w.win), MPI_ERR_TYPE);
    CHECK_CLASS(MPI_Compare_and_swap(source, zeros, sink, MPI_FLOAT, w.next, where, w.win), MPI_ERR_TYPE);
    CHECK_CLASS(MPI_Compare_and_swap(source, zeros, sink, two, w.next, where, w.win), MPI_ERR_TYPE);
    OK(MPI_Win_unlock_all(w.win));
    MPI_Type_free(&two);
    check_unharmed_and_close(&w);
}

#define OUT_OF_STEP(call) CHECK_CLASS(call, MPI_ERR_RMA_SYNC)

static void check_no_access(const struct window *w, int target) {
    for (enum call call = 0; call < CALLS; call++) OUT_OF_STEP(attempt(call, w->win, target, at(w, target, 0), 1, MPI_INT));
}

/* On a fresh window, after a closing fence, and after an unlock. */
static void outside_any_epoch(enum flavor flavor) {
    struct window w = open_forgiving(flavor);
    for (int after = 0; after < 3; after++) {
        int done;
        if (after == 1) OK(MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win));
        for (int target = 0; target < w.size; target++) check_no_access(&w, target);
        OUT_OF_STEP(MPI_Win_unlock(w.next, w.win));
        OUT_OF_STEP(MPI_Win_unlock_all(w.win));
        OUT_OF_STEP(MPI_Win_flush(w.next, w.win));
        OUT_OF_STEP(MPI_Win_flush_local(w.next, w.win));
        OUT_OF_STEP(MPI_Win_flush_all(w.win));
        OUT_OF_STEP(MPI_Win_flush_local_all(w.win));
        OUT_OF_STEP(MPI_Win_complete(w.win));
        OUT_OF_STEP(MPI_Win_wait(w.win));
        OUT_OF_STEP(MPI_Win_test(w.win, &done));
        if (after == 1) {
            OK(MPI_Win_lock_all(0, w.win));
            OK(MPI_Win_unlock_all(w.win));
        }
    }
    check_unharmed_and_close(&w);
}

static void check_no_other_epoch(struct window *w) {
    OUT_OF_STEP(MPI_Win_lock(MPI_LOCK_SHARED, w->next, 0, w->win));
    OUT_OF_STEP(MPI_Win_lock_all(0, w->win));
    OUT_OF_STEP(open_epoch(MPI_Win_start, w, only(w->next), 0));
    OUT_OF_STEP(MPI_Win_fence(0, w->win));
    OUT_OF_STEP(MPI_Win_free(&w->win));
}

static void inside_the_wrong_epoch(enum flavor flavor) {
    struct window w = open_forgiving(flavor);
    OK(MPI_Win_lock(MPI_LOCK_SHARED, w.next, 0, w.win));
    check_no_other_epoch(&w);
    if (w.size > 1) {
        check_no_access(&w, w.rank);
        OUT_OF_STEP(MPI_Win_unlock(w.rank, w.win));
        OUT_OF_STEP(MPI_Win_flush(w.rank, w.win));
    }
    OUT_OF_STEP(MPI_Win_unlock_all(w.win));
    OUT_OF_STEP(MPI_Win_complete(w.win));
    OK(MPI_Win_unlock(w.next, w.win));

    OK(MPI_Win_lock_all(0, w.win));
    check_no_other_epoch(&w);
    OUT_OF_STEP(MPI_Win_unlock(w.next, w.win));
    OK(MPI_Win_unlock_all(w.win));
    MPI_Barrier(w.comm);

    OK(open_epoch(MPI_Win_post, &w, only(w.previous), 0));
    OUT_OF_STEP(open_epoch(MPI_Win_post, &w, only(w.previous), 0));
    OUT_OF_STEP(MPI_Win_fence(0, w.win));
    OUT_OF_STEP(MPI_Win_free(&w.win));
    OK(open_epoch(MPI_Win_start, &w, only(w.next), 0));
    check_no_other_epoch(&w);
    if (w.size > 1) check_no_access(&w, w.rank);
    OUT_OF_STEP(MPI_Win_unlock(w.next, w.win));
    OK(MPI_Win_complete(w.win));
    OK(MPI_Win_wait(w.win));
    check_unharmed_and_close(&w);
}

static void attaching_to_another_flavor(enum flavor flavor) {
    if (flavor == DYNAMIC) return;
    struct window w = open_forgiving(flavor);
    CHECK_CLASS(MPI_Win_attach(w.win, sink, sizeof sink), MPI_ERR_RMA_FLAVOR);
    CHECK_CLASS(MPI_Win_detach(w.win, w.base), MPI_ERR_RMA_FLAVOR);
    check_unharmed_and_close(&w);
}

/* Open MPI's MPI_Win_allocate turns every failure into MPI_ERR_WIN, whatever class the component gives. */
static void one_rank_cannot_allocate(void) {
    void *base;
    MPI_Win win;
    MPI_Comm_set_errhandler(host_comm, MPI_ERRORS_RETURN);
    for (int greedy = 0; greedy < world_size; greedy++) {
        MPI_Aint bytes = world_rank == greedy ? (MPI_Aint)1 << 50 : 64;
        CHECK_CLASS(MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win), is_preloaded() ? MPI_ERR_NO_MEM : MPI_ERR_WIN);
        if (host_of[greedy] == host_of[world_rank])
            CHECK_CLASS(MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, host_comm, &base, &win), MPI_ERR_NO_MEM);
    }
    if (host_of[world_size - 1] != 0)
        CHECK_CLASS(MPI_Win_allocate_shared(64, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win), MPI_ERR_RMA_SHARED);
    struct window w = open_forgiving(ALLOCATE);
    check_unharmed_and_close(&w);
}

int main(void) {
    start();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    RUN_ON_EVERY_FLAVOR(out_of_range);
    RUN(a_displacement_that_wraps);
    RUN_ON_EVERY_FLAVOR(an_empty_part_takes_nothing);
    RUN_ON_EVERY_FLAVOR(operands_that_do_not_fit);
    RUN_ON_EVERY_FLAVOR(outside_any_epoch);
    RUN_ON_EVERY_FLAVOR(inside_the_wrong_epoch);
    RUN_ON_EVERY_FLAVOR(attaching_to_another_flavor);
    RUN(one_rank_cannot_allocate);
    return finish();
}
