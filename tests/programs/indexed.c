/* indexed [gpu]: the indexed calls of rsrdma.h. Every rank knows what all do, and so what the table must hold. */
#include "gpu.h"

enum kind { GET, PUT, ADD, FETCH_ADD };

/* Where the cases keep the window, the rows and the indices, and whether their calls go to the stream. */
static enum place window_place, rows_place, indices_place;
static void *stream;
static int many = 20000;

struct table { struct window w; int width, rows, *firsts; };

/* The ranks have different numbers of rows, the second of several none, and each a few bytes more. */
static struct table open_table(enum flavor flavor, int width) {
    int rank, size;
    MPI_Comm_rank(widest_comm(flavor), &rank), MPI_Comm_size(widest_comm(flavor), &size);
    struct table t = {.width = width, .firsts = zeroed((size + 1) * sizeof(int))};
    for (int i = 0; i < size; i++) t.firsts[i + 1] = t.rows += i == 1 && size > 2 ? 0 : 40 + 7 * i;
    size_t bytes = (t.firsts[rank + 1] - t.firsts[rank]) * width * sizeof(int) + 2;
    t.w = window_place == HOST ? open_window(flavor, bytes) : open_window_in(window_place, MPI_COMM_WORLD, flavor, bytes);
    MPI_Win_set_errhandler(t.w.win, MPI_ERRORS_RETURN);
    OK(MPI_Win_lock_all(0, t.w.win));
    return t;
}

static void check_table(struct table *t, const int *model) {
    settle(&t->w);
    CHECK_ANY_BYTES(t->w.base, model + t->firsts[t->w.rank] * t->width, t->w.bytes - 2);
    settle(&t->w);
}

static void close_table(struct table *t) {
    OK(MPI_Win_unlock_all(t->w.win));
    window_place == HOST ? close_window(&t->w) : close_window_in(window_place, &t->w);
    free(t->firsts);
    end_loans();
}

static MPI_Aint *random_rows(const struct table *t, int count, uint64_t seed) {
    MPI_Aint *rows = zeroed(count * sizeof *rows);
    for (int i = 0; i < count; i++) rows[i] = next_random(&seed) % t->rows;
    return rows;
}

/* Makes a call on copies of the arrays, and completes it. `values` are replaced by what it fetches. */
static int call(struct table *t, enum kind kind, int *values, int count, const int *ranks, const MPI_Aint *indices) {
    size_t bytes = count * t->width * sizeof(int);
    void *origin = lend(rows_place, values, bytes, 0), *result = lend(rows_place, values, bytes, 4);
    MPI_Win win = t->w.win;
#define ROWS count, ranks ? lend(indices_place, ranks, 4 * count, 0) : NULL, lend(indices_place, indices, 8 * count, 0), t->width, MPI_INT
#define CALL(name, ...) (stream ? RSRDMA_##name##_indexed_on_stream(__VA_ARGS__, win, stream) : RSRDMA_##name##_indexed(__VA_ARGS__, win))
    int error = kind == GET   ? CALL(Get, result, ROWS)
                : kind == PUT ? CALL(Put, origin, ROWS)
                : kind == ADD ? CALL(Accumulate, origin, ROWS, MPI_SUM)
                              : CALL(Fetch_and_op, origin, result, ROWS, MPI_SUM);
    if (stream) CU(cuStreamSynchronize, P(stream));
    error = first_error(error, MPI_Win_flush_local_all(win));
    copy_any(values, result, bytes);
    return error;
}

/* The same for some rows, by their ranks and displacements if it `is_displaced`. */
static void call_on_rows(struct table *t, enum kind kind, int *values, int count, MPI_Aint *rows, bool is_displaced) {
    int *ranks = zeroed(count * sizeof *ranks);
    MPI_Aint *displacements = zeroed(count * sizeof *displacements);
    for (int i = 0; i < count; i++) {
        while (rows[i] >= t->firsts[ranks[i] + 1]) ranks[i]++;
        displacements[i] = (rows[i] - t->firsts[ranks[i]]) * t->width * sizeof(int);
    }
    OK(call(t, kind, values, count, is_displaced ? ranks : NULL, is_displaced ? displacements : rows));
    free(ranks), free(displacements);
}

static void rows_go_where_the_model_says(enum flavor flavor) {
    for (int variant = 0; variant < 6 && flavor != DYNAMIC; variant++) {
        int width = (int[]){1, 3, 128}[variant / 2], count = width == 128 ? many / 100 + 2 : many;
        struct table t = open_table(flavor, width);
        int *model = zeroed(t.rows * width * sizeof(int));
        /* One rank puts, and then all add at once. */
        for (int turn = -1; turn < t.w.size; turn++) {
            MPI_Aint *rows = random_rows(&t, count, turn);
            int *values = new_pattern(count * width * sizeof(int), turn);
            for (int i = 0; i < count * width; i++) {
                int *cell = &model[rows[i / width] * width + i % width];
                *cell = (turn < 0 ? 0 : *cell) + (unsigned)values[i];
            }
            if (t.w.rank == (turn < 0 ? 0 : turn)) call_on_rows(&t, turn < 0 ? PUT : ADD, values, count, rows, variant & 1);
            if (turn < 0 || turn == t.w.size - 1) check_table(&t, model);
            free(rows), free(values);
        }
        MPI_Aint *rows = random_rows(&t, count, 99 + t.w.rank);
        int *found = zeroed(count * width * sizeof(int));
        call_on_rows(&t, GET, found, count, rows, variant & 1);
        for (int i = 0; i < count; i++) CHECK_BYTES(found + i * width, model + rows[i] * width, width * sizeof(int));
        free(rows), free(found), free(model);
        close_table(&t);
    }
}

static void no_ticket_is_drawn_twice_beside_mpis_own_calls(enum flavor flavor) {
    enum { ROUNDS = 8, COUNT = 10, EACH = COUNT + 1 };
    if (flavor == DYNAMIC) return;
    struct table t = open_table(flavor, 1);
    int all = ROUNDS * EACH * t.w.size, *draws = zeroed(all * sizeof(int));
    for (int round = 0; round < ROUNDS; round++) {
        int tickets[EACH], one = 1;
        for (int i = 0; i < COUNT; i++) tickets[i] = 1;
        OK(MPI_Fetch_and_op(&one, &tickets[COUNT], MPI_INT, 0, 0, MPI_SUM, t.w.win));
        OK(call(&t, FETCH_ADD, tickets, COUNT, NULL, (MPI_Aint[COUNT]){0}));
        for (int i = 0; i < EACH; i++) CHECK(tickets[i] >= 0 && tickets[i] < all), draws[tickets[i]]++;
        for (int i = 1; i < COUNT && !stream; i++) CHECK(tickets[i] > tickets[i - 1]);
    }
    settle(&t.w);
    MPI_Allreduce(MPI_IN_PLACE, draws, all, MPI_INT, MPI_SUM, t.w.comm);
    for (int i = 0; i < all; i++) CHECK_EQUAL(draws[i], 1);
    free(draws);
    close_table(&t);
}

static void a_wrong_index_writes_nothing(void) {
    struct table t = open_table(CREATE_MALLOC, 2);
    MPI_Aint *rows = random_rows(&t, many, 1);
    int *values = new_pattern(many * 8, 1), *kept = new_pattern(many * 8, 1), *zeros = zeroed(t.rows * 8);
    for (enum kind kind = GET; kind <= FETCH_ADD; kind++) {
        rows[many - 2] = kind & 1 ? -1 : t.rows, rows[many - 1] = 1L << 61;
        CHECK_CLASS(call(&t, kind, values, many, NULL, rows), MPI_ERR_RMA_RANGE);
        CHECK_CLASS(call(&t, kind, values, 2, (int[]){0, 0}, (MPI_Aint[]){0, t.w.parts[0].bytes - 7}), MPI_ERR_RMA_RANGE);
        CHECK_CLASS(call(&t, kind, values, 2, (int[]){0, t.w.size}, (MPI_Aint[]){0, 0}), MPI_ERR_RANK);
        CHECK_BYTES(values, kept, many * 8);
    }
    check_table(&t, zeros);
    OK(call(&t, GET, values, 1, NULL, rows));
    CHECK_BYTES(values, zeros, 8);
    free(rows), free(values), free(kept), free(zeros);
    close_table(&t);
}

static void wrong_arguments_are_refused(void) {
    struct window w = open_window(ALLOCATE, 64), dynamic = open_window(DYNAMIC, 64);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN), MPI_Win_set_errhandler(dynamic.win, MPI_ERRORS_RETURN);
    MPI_Aint first = 0;
    float row = 1;
    CHECK_CLASS(RSRDMA_Put_indexed(&row, 1, NULL, &first, 1, MPI_FLOAT, w.win), MPI_ERR_RMA_SYNC);
    CHECK_CLASS(RSRDMA_Put_indexed_on_stream(&row, 1, NULL, &first, 1, MPI_FLOAT, w.win, NULL), MPI_ERR_RMA_SYNC);
    CHECK_CLASS(RSRDMA_Put_indexed(&row, 1, NULL, &first, 1, MPI_FLOAT, dynamic.win), MPI_ERR_RMA_FLAVOR);
    CHECK_EQUAL(RSRDMA_Put_indexed(&row, 1, NULL, &first, 1, MPI_FLOAT, MPI_WIN_NULL), MPI_ERR_UNSUPPORTED_OPERATION);
    MPI_Win_fence(0, w.win);
    OK(RSRDMA_Put_indexed(NULL, 0, NULL, NULL, 1, MPI_FLOAT, w.win));
    CHECK_CLASS(RSRDMA_Put_indexed(NULL, 1, NULL, &first, 1, MPI_FLOAT, w.win), MPI_ERR_BUFFER);
    CHECK_CLASS(RSRDMA_Get_indexed(&row, 1, NULL, NULL, 1, MPI_FLOAT, w.win), MPI_ERR_BUFFER);
    CHECK_CLASS(RSRDMA_Put_indexed(&row, -1, NULL, &first, 1, MPI_FLOAT, w.win), MPI_ERR_COUNT);
    CHECK_CLASS(RSRDMA_Put_indexed(&row, 1, NULL, &first, -1, MPI_FLOAT, w.win), MPI_ERR_COUNT);
    CHECK_CLASS(RSRDMA_Put_indexed(&row, 1, NULL, &first, 1, MPI_DATATYPE_NULL, w.win), MPI_ERR_TYPE);
    CHECK_CLASS(RSRDMA_Accumulate_indexed(&row, 1, NULL, &first, 1, MPI_FLOAT, MPI_BOR, w.win), MPI_ERR_OP);
    CHECK_CLASS(RSRDMA_Accumulate_indexed(&row, 1, NULL, &first, 1, MPI_FLOAT, MPI_NO_OP, w.win), MPI_ERR_OP);
    OK(RSRDMA_Accumulate_indexed(&row, 1, NULL, &first, 1, MPI_FLOAT, MPI_SUM, w.win));
    MPI_Win_fence(0, w.win);
    OK(RSRDMA_Fetch_and_op_indexed(NULL, &row, 1, NULL, &first, 1, MPI_FLOAT, MPI_NO_OP, w.win));
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    CHECK_EQUAL(row, w.size);
    close_window(&w), close_window(&dynamic);
}

/* Each run reads the indices anew, and a wrong one spoils only its own. */
static void a_graph_runs_again(void) {
    struct table t = open_table(CREATE_MALLOC, 1);
    MPI_Aint *index = lend(indices_place, &(MPI_Aint){0}, 8, 0);
    int *one = lend(rows_place, &(int){1}, 4, 0), *model = zeroed(t.rows * 4);
    void *graph, *executable;
    CU(cuStreamBeginCapture_v2, P(stream), 0 /* the strictest mode */);
    OK(RSRDMA_Accumulate_indexed_on_stream(one, 1, NULL, index, 1, MPI_INT, MPI_SUM, t.w.win, stream));
    CU(cuStreamEndCapture, P(stream), P(&graph));
    CU(cuGraphInstantiateWithFlags, P(&executable), P(graph), 0);
    for (int run = 0; run < 3; run++) {
        MPI_Aint row = (MPI_Aint[]){3, t.rows, t.rows - 1}[run];
        copy_any(index, &row, 8);
        CU(cuGraphLaunch, P(executable), P(stream));
        CU(cuStreamSynchronize, P(stream));
        CHECK_CLASS(MPI_Win_flush_all(t.w.win), run == 1 ? MPI_ERR_RMA_RANGE : MPI_SUCCESS);
    }
    model[3] = model[t.rows - 1] = t.w.size;
    check_table(&t, model);
    free(model);
    close_table(&t);
}

/* With all on one GPU, a call is three kernels, however many rows it has. */
static void the_indices_stay_on_the_gpu(void) {
    struct table t = open_table(CREATE_MALLOC, 4);
    MPI_Aint *rows = random_rows(&t, many, 1);
    int *values = zeroed(many * 16);
    long before = MOCK(launches);
    OK(call(&t, ADD, values, many, NULL, rows));
    OK(call(&t, GET, values, many, NULL, rows));
    CHECK_EQUAL(MOCK(launches) - before, 6);
    free(rows), free(values);
    close_table(&t);
}

static void run_on_the_gpu(void) {
    void *own_stream;
    open_gpu();
    CU(cuStreamCreate, P(&own_stream), 1 /* does not wait for the default stream */);
    if (is_mock()) many = 150;
    /* Its bits put the window, the rows and the indices on the GPU, and the calls on the stream. */
    for (const char *mix = "\017\016\013\015\007\001\002\004"; *mix; mix++) {
        char variant[8];
        window_place = *mix & 1 ? DEVICE : HOST, rows_place = *mix & 2 ? DEVICE : HOST, indices_place = *mix & 4 ? DEVICE : HOST;
        stream = *mix & 8 ? own_stream : NULL;
        snprintf(variant, sizeof variant, "%o", *mix);
#define RUN_MIX(test, ...) (begin_case(#test, variant) ? test(__VA_ARGS__) : (void)0)
        RUN_MIX(rows_go_where_the_model_says, CREATE_MALLOC);
        RUN_MIX(no_ticket_is_drawn_twice_beside_mpis_own_calls, CREATE_MALLOC);
        RUN_MIX(a_wrong_index_writes_nothing);
        if (stream) RUN_MIX(a_graph_runs_again);
        if (*mix == 017 && is_mock() && host_of[world_size - 1] == 0) RUN_MIX(the_indices_stay_on_the_gpu);
    }
}

int main(int argc, char **argv) {
    start();
    if (argc > 1 && strcmp(argv[1], "gpu") == 0) return run_on_the_gpu(), finish();
    RUN_ON_EVERY_FLAVOR(rows_go_where_the_model_says);
    RUN_ON_EVERY_FLAVOR(no_ticket_is_drawn_twice_beside_mpis_own_calls);
    RUN(a_wrong_index_writes_nothing);
    RUN(wrong_arguments_are_refused);
    return finish();
}
