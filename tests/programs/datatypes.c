/* Every datatype constructor, in every role. Whole buffers are compared, so a write to a gap shows. */
#include <malloc.h>
#include <sys/resource.h>

#include "shapes.h"

#define WINDOW_BYTES (4 << 20)
#define MARGIN 64

enum call { PUT, GET, ACCUMULATE, GET_ACCUMULATE, CALLS };

/* One call to the next rank. Accumulates use BXOR, or REPLACE where the elements allow nothing else.
 * The types are freed as soon as the call returns. */
static void transfer(const struct window *w, enum call call, MPI_Op op, struct operand origin, struct operand target,
                     struct operand result) {
    /* A window's displacements cannot be negative, so a type that begins above zero leaves that much room. */
    size_t lead = MARGIN + (target.low > 0 ? target.low : 0), bytes = lead + span_of(&target) + MARGIN;
    CHECK(bytes <= w->bytes && origin.bytes == target.bytes && result.bytes == target.bytes);
    char *source = new_pattern(span_of(&origin), 1), *expected = new_pattern(bytes, 2);
    char *sink = new_pattern(span_of(&result), 3), *expected_sink = new_pattern(span_of(&result), 3);
    fill_pattern(w->base, bytes, 2);

    char *old = gather(&target, expected + lead), *new = gather(&origin, source);
    for (size_t i = 0; call != PUT && op == MPI_BXOR && i < target.bytes; i++) new[i] ^= old[i];
    if (call != GET) scatter(&target, expected + lead, new);
    if (call == GET || call == GET_ACCUMULATE) scatter(&result, expected_sink, old);

    MPI_Win_fence(0, w->win);
    MPI_Aint where = at(w, w->next, lead - target.low);
#define ORIGIN source - origin.low, origin.count, origin.shape.type
#define RESULT sink - result.low, result.count, result.shape.type
#define TARGET w->next, where, target.count, target.shape.type
    if (call == PUT) MPI_Put(ORIGIN, TARGET, w->win);
    if (call == GET) MPI_Get(RESULT, TARGET, w->win);
    if (call == ACCUMULATE) MPI_Accumulate(ORIGIN, TARGET, op, w->win);
    if (call == GET_ACCUMULATE) MPI_Get_accumulate(ORIGIN, RESULT, TARGET, op, w->win);
    free_shape(&origin.shape);
    free_shape(&target.shape);
    free_shape(&result.shape);
    MPI_Win_fence(0, w->win);

    CHECK_BYTES(w->base, expected, bytes);
    CHECK_BYTES(sink, expected_sink, span_of(&result));
    free(source), free(expected), free(sink), free(expected_sink), free(old), free(new);
}

enum { SPECIMENS = 19 };

/* Each has 24 ints. */
static struct shape specimen(int which) {
    enum { BLOCK = MPI_DISTRIBUTE_BLOCK, CYCLIC = MPI_DISTRIBUTE_CYCLIC, DEFAULT = MPI_DISTRIBUTE_DFLT_DARG };
    struct shape i = basic(MPI_INT);
    switch (which) {
    case 0: return contiguous(24, i);
    case 1: return vector(IN_ELEMENTS, 8, 3, 5, i);
    case 2: return vector(IN_ELEMENTS, 12, 2, -3, i);
    case 3: return vector(IN_BYTES, 24, 1, 7, i);
    case 4: return indexed(IN_ELEMENTS, 4, 0, (int[]){5, 0, 18, 1}, (MPI_Aint[]){30, -100, 2, -4}, i);
    case 5: return indexed(IN_BYTES, 3, 0, (int[]){1, 2, 21}, (MPI_Aint[]){1001, 1005, 1013}, i);
    case 6: return indexed(IN_ELEMENTS, 4, 6, NULL, (MPI_Aint[]){18, 12, 6, 0}, i);
    case 7: return indexed(IN_BYTES, 1, 24, NULL, (MPI_Aint[]){-400}, i);
    case 8:
        return structure(3, (int[]){4, 0, 2}, (MPI_Aint[]){200, 0, -8},
                         (struct shape[]){i, basic(MPI_INT), vector(IN_ELEMENTS, 5, 2, 3, basic(MPI_INT))});
    case 9: return subarray(3, (int[]){4, 5, 6}, (int[]){2, 3, 4}, (int[]){1, 2, 1}, MPI_ORDER_C, i);
    case 10: return subarray(3, (int[]){4, 5, 6}, (int[]){4, 3, 2}, (int[]){0, 1, 3}, MPI_ORDER_FORTRAN, i);
    case 11: return darray(3, 2, (int[]){9, 13}, (int[]){BLOCK, CYCLIC}, (int[]){DEFAULT, 2}, (int[]){2, 2}, MPI_ORDER_C, i);
    case 12:
        return darray(1, 2, (int[]){11, 6}, (int[]){CYCLIC, MPI_DISTRIBUTE_NONE}, (int[]){DEFAULT, DEFAULT},
                      (int[]){3, 1}, MPI_ORDER_FORTRAN, i);
    case 13: return contiguous(24, resized(-4, 12, i));
    case 14: return resized(0, -96, contiguous(24, i));
    case 15: return resized(8, 96, contiguous(4, resized(0, 4, vector(IN_ELEMENTS, 6, 1, 4, i)))); /* a transpose */
    case 16: return duplicate(duplicate(vector(IN_ELEMENTS, 1, 24, 1000, i)));
    case 17: return vector(IN_BYTES, 2, 1, 500, vector(IN_ELEMENTS, 2, 1, 2, vector(IN_ELEMENTS, 3, 2, 3, i)));
    default: return resized(0, 4, vector(IN_ELEMENTS, 24, 1, 400, i)); /* copies interleave */
    }
}

static void every_constructor_in_every_role(enum flavor flavor) {
    struct window w = open_window(flavor, WINDOW_BYTES);
    for (int which = 0; which < SPECIMENS; which++)
        for (enum call call = 0; call < CALLS; call++)
            for (int count = 1; count <= 400; count *= 20)
                transfer(&w, call, MPI_BXOR, operand(count, specimen((which + 1 + call) % SPECIMENS)),
                         operand(count, specimen(which)), operand(count, specimen((which + 7 + count) % SPECIMENS)));
    close_window(&w);
}

/* struct { char; double; short[3]; }, padded after the first and the last, or packed tight. */
static struct shape record(bool padded) {
    struct shape fields[] = {basic(MPI_CHAR), basic(MPI_DOUBLE), basic(MPI_SHORT)};
    if (padded) return structure(3, (int[]){1, 1, 3}, (MPI_Aint[]){0, 8, 16}, fields);
    return resized(0, 15, structure(3, (int[]){1, 1, 3}, (MPI_Aint[]){0, 1, 9}, fields));
}

static void padded_records(enum flavor flavor) {
    struct window w = open_window(flavor, WINDOW_BYTES);
    for (int n = 1; n < 100 * 1000; n *= 41)
        for (int choice = 0; choice < 4; choice++)
            transfer(&w, choice & 1 ? PUT : GET, MPI_REPLACE, operand(n, record(true)), operand(n, record(choice & 2)),
                     operand(1, contiguous(n, record(true))));
    close_window(&w);
}

static void padded_pairs(enum flavor flavor) {
    struct window w = open_window(flavor, WINDOW_BYTES);
    const MPI_Datatype types[] = {MPI_SHORT_INT, MPI_DOUBLE_INT, MPI_LONG_INT};
    for (int i = 0; i < LENGTH(types); i++)
        for (enum call call = 0; call < CALLS; call++) {
            int n = call == GET ? 3 : 9001, value_bytes = i ? 8 : 2;
            transfer(&w, call, MPI_REPLACE, operand(2 * n, pair(types[i], value_bytes)),
                     operand(1, vector(IN_ELEMENTS, n, 2, 3, pair(types[i], value_bytes))),
                     operand(n, contiguous(2, pair(types[i], value_bytes))));
        }
    close_window(&w);
}

static struct operand irregular(int blocks, uint64_t random) {
    int *lengths = zeroed(blocks * sizeof *lengths);
    MPI_Aint *places = zeroed(blocks * sizeof *places), next = 0;
    for (int i = 0; i < blocks; i++) {
        lengths[i] = i % 2 ? 4 - lengths[i - 1] : 1 + below(3, &random);
        places[i] = next + below(3, &random);
        next = places[i] + lengths[i];
    }
    struct operand o = operand(1, indexed(IN_ELEMENTS, blocks, 0, lengths, places, basic(MPI_INT)));
    free(lengths);
    free(places);
    return o;
}

static void a_hundred_thousand_blocks(enum flavor flavor) {
    struct window w = open_window(flavor, WINDOW_BYTES);
    for (enum call call = 0; call < CALLS; call++)
        transfer(&w, call, MPI_BXOR, irregular(100000, call), irregular(100000, 10 + call), irregular(100000, 20));
    close_window(&w);
}

static void empty_types(enum flavor flavor) {
    struct window w = open_window(flavor, WINDOW_BYTES);
    transfer(&w, PUT, MPI_REPLACE, operand(0, specimen(1)), operand(5, contiguous(0, basic(MPI_INT))), operand(0, specimen(2)));
    for (enum call call = 0; call < CALLS; call++)
        transfer(&w, call, MPI_BXOR, operand(0, specimen(1)), operand(0, specimen(4)), operand(0, basic(MPI_INT)));
    close_window(&w);
}

/* Absolute addresses: one variable on the stack, one in static memory. */
static void from_the_bottom(enum flavor flavor) {
    struct window w = open_window(flavor, 2 * sizeof(int));
    static int far;
    int near = 10 + w.rank, *mine = w.base;
    MPI_Aint places[2], where = at(&w, w.next, 0);
    MPI_Datatype both, target;
    far = 20 + w.rank;
    MPI_Get_address(&near, &places[0]);
    MPI_Get_address(&far, &places[1]);
    MPI_Type_create_hindexed_block(2, 1, places, MPI_INT, &both);
    MPI_Type_create_hindexed_block(1, 2, &where, MPI_INT, &target); /* absolute too, in a dynamic window */
    MPI_Type_commit(&both);
    MPI_Type_commit(&target);

    MPI_Win_fence(0, w.win);
    MPI_Put(MPI_BOTTOM, 1, both, w.next, 0, 1, target, w.win);
    MPI_Win_fence(0, w.win);
    MPI_Accumulate(MPI_BOTTOM, 1, both, w.next, 0, 1, target, MPI_SUM, w.win);
    MPI_Win_fence(0, w.win);
    MPI_Get(MPI_BOTTOM, 1, both, w.next, where, 2, MPI_INT, w.win);
    MPI_Win_fence(0, w.win);
    CHECK_BYTES(mine, ((int[]){2 * (10 + w.previous), 2 * (20 + w.previous)}), w.bytes);
    CHECK_EQUAL(near, 2 * (10 + w.rank));
    CHECK_EQUAL(far, 2 * (20 + w.rank));
    MPI_Type_free(&both);
    MPI_Type_free(&target);
    close_window(&w);
}

static long peak_kibibytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

/* Refusing the access takes the type's whole description, and none of its data. This runs first, at a low peak. */
static void a_billion_regular_blocks_take_constant_memory(void) {
    struct window w = open_window(CREATE_MALLOC, 64);
    MPI_Datatype row, plane;
    MPI_Type_vector(1000 * 1000, 1, 2, MPI_CHAR, &row);
    MPI_Type_create_hvector(1000, 1, 3 * 1000 * 1000, row, &plane);
    MPI_Type_commit(&plane);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    /* Some providers fill their buffer pools at the first message. */
    MPI_Win_fence(0, w.win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    long before = peak_kibibytes();
    MPI_Win_lock_all(0, w.win);
    int at_call = MPI_Get(w.base, 1, plane, w.next, 0, 1, plane, w.win);
    CHECK_CLASS(first_error(at_call, MPI_Win_unlock_all(w.win)), MPI_ERR_RMA_RANGE);
    CHECK(peak_kibibytes() - before < 4096);
    MPI_Type_free(&row);
    MPI_Type_free(&plane);
    close_window(&w);
}

int main(void) {
    start();
    RUN(a_billion_regular_blocks_take_constant_memory);
    /* The type maps are large and short-lived, and fresh pages for each would cost more than the calls under test. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    RUN_ON_EVERY_FLAVOR(every_constructor_in_every_role);
    RUN_ON_EVERY_FLAVOR(padded_records);
    RUN_ON_EVERY_FLAVOR(padded_pairs);
    RUN_ON_EVERY_FLAVOR(a_hundred_thousand_blocks);
    RUN_ON_EVERY_FLAVOR(empty_types);
    RUN_ON_EVERY_FLAVOR(from_the_bottom);
    return finish();
}
