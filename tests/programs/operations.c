/* Every operation on every type that allows it, through every call, at aligned and unaligned addresses.
 * Whole buffers are compared, so a write to a neighbour or to a pair's gap shows too. */
#include "elements.h"

enum call { ACCUMULATE, GET_ACCUMULATE, FETCH_AND_OP, CALLS };

#define SHORT_COUNT 67        /* some whole vectors and a tail, at any width */
#define LONG_BYTES (150 * 1000) /* several fragments on any path */
#define MARGIN 32
#define LANE_BYTES (1 << 19)  /* each origin has its own lane in each window */

/* One call, and the bytes that it reads and writes: the same range in each of a lane's buffers. */
struct trial {
    enum call call;
    enum op op;
    size_t offset;
    int count;
};

static struct trial trials[2 * CALLS * OPS + 2];
static int trial_count;
static size_t lane_used;
static char initial[LANE_BYTES], operands[LANE_BYTES], results[LANE_BYTES], final[LANE_BYTES];
static char expected_results[LANE_BYTES], expected_final[LANE_BYTES];

static void add_trial(const struct element *element, enum call call, enum op op, int count, int misalignment) {
    if (call == ACCUMULATE && op == NO_OP) return;
    size_t offset = lane_used + MARGIN + misalignment;
    trials[trial_count++] = (struct trial){call, op, offset, count};
    lane_used = (offset + count * element->is->extent + 2 * MARGIN) / MARGIN * MARGIN;
    CHECK(lane_used <= LANE_BYTES);
}

static enum op any_op(const struct element *element, uint64_t *random) {
    for (;;) {
        enum op op = next_random(random) % NO_OP;
        if (element->ops & 1 << op) return op;
    }
}

static void plan(const struct element *element, uint64_t random) {
    trial_count = lane_used = 0;
    for (enum op op = 0; op < OPS; op++)
        for (enum call call = 0; call < CALLS && element->ops & 1 << op; call++) {
            int count = call == FETCH_AND_OP ? 1 : SHORT_COUNT;
            add_trial(element, call, op, count, 0);
            add_trial(element, call, op, count, 1 + next_random(&random) % 7);
        }
    enum call call = next_random(&random) % 2 ? ACCUMULATE : GET_ACCUMULATE;
    add_trial(element, call, any_op(element, &random), LONG_BYTES / element->is->extent, next_random(&random) % 2);

    fill_pattern(initial, lane_used, 1);
    fill_pattern(operands, lane_used, 2);
    fill_pattern(expected_results, lane_used, 3);
    memcpy(expected_final, initial, lane_used);
    for (const struct trial *trial = trials; trial < trials + trial_count; trial++)
        for (int i = 0; i < trial->count; i++) {
            size_t offset = trial->offset + i * element->is->extent;
            element->is->invent(initial + offset, &random);
            element->is->invent(operands + offset, &random);
            element->is->apply(REPLACE, expected_final + offset, initial + offset);
            element->is->apply(trial->op, expected_final + offset, operands + offset);
            if (trial->call != ACCUMULATE) element->is->apply(REPLACE, expected_results + offset, initial + offset);
        }
}

static void issue(const struct window *w, int target, MPI_Aint lane, MPI_Datatype type, const struct trial *trial) {
    void *operand = operands + trial->offset, *result = results + trial->offset;
    MPI_Aint where = lane + trial->offset;
    MPI_Op op = mpi_op(trial->op);
    int n = trial->count;
    if (trial->call == ACCUMULATE) MPI_Accumulate(operand, n, type, target, where, n, type, op, w->win);
    if (trial->call == FETCH_AND_OP) MPI_Fetch_and_op(operand, result, type, target, where, op, w->win);
    if (trial->call == GET_ACCUMULATE)
        MPI_Get_accumulate(operand, n, type, result, n, type, target, where, n, type, op, w->win);
}

static void compare(const struct element *element, const struct trial *trial, int target, const char *what,
                    char *actual, char *expected) {
    clear_unused_bytes(element, actual + trial->offset, trial->count);
    clear_unused_bytes(element, expected + trial->offset, trial->count);
    size_t from = trial->offset - MARGIN, bytes = trial->count * element->is->extent + 2 * MARGIN;
    if (memcmp(actual + from, expected + from, bytes) != 0)
        FAIL("wrong %s: call %d, %s on %d %s at offset %zu of rank %d", what, trial->call, op_name(trial->op),
             trial->count, element->name, trial->offset, target);
}

static void every_operation_on_every_type(enum flavor flavor) {
    struct window w = open_window(flavor, (size_t)world_size * LANE_BYTES);
    MPI_Win_lock_all(0, w.win);
    for (const struct element *element = elements; element < elements + element_count; element++) {
        plan(element, (element - elements) * 1000 + flavor * 100 + w.rank);
        for (int target = 0; target < w.size; target++) {
            MPI_Aint lane = at(&w, target, w.rank * LANE_BYTES);
            MPI_Put(initial, lane_used, MPI_BYTE, target, lane, lane_used, MPI_BYTE, w.win);
            MPI_Win_flush(target, w.win);
            fill_pattern(results, lane_used, 3);
            for (int i = 0; i < trial_count; i++) issue(&w, target, lane, element->type, &trials[i]);
            MPI_Win_flush(target, w.win);
            MPI_Get(final, lane_used, MPI_BYTE, target, lane, lane_used, MPI_BYTE, w.win);
            MPI_Win_flush(target, w.win);
            for (int i = 0; i < trial_count; i++) {
                compare(element, &trials[i], target, "target", final, expected_final);
                compare(element, &trials[i], target, "result", results, expected_results);
            }
        }
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void swap_and_miss(const struct window *w, int target, const struct element *element, int misalignment) {
    size_t size = element->is->extent;
    unsigned char memory[24] = {0}, near_miss[8] = {0}, zero[8] = {0}, one[8] = {1}, fetched[3][8];
    MPI_Aint lane = at(w, target, w->rank * sizeof memory), where = lane + 8 + misalignment;
    near_miss[size - 1] = 1;
    memset(memory, 0xa5, sizeof memory);
    memset(memory + 8 + misalignment, 0, size);
    MPI_Put(memory, sizeof memory, MPI_BYTE, target, lane, sizeof memory, MPI_BYTE, w->win);
    MPI_Win_flush(target, w->win);

    MPI_Compare_and_swap(one, near_miss, fetched[0], element->type, target, where, w->win);
    MPI_Compare_and_swap(one, zero, fetched[1], element->type, target, where, w->win);
    MPI_Compare_and_swap(zero, zero, fetched[2], element->type, target, where, w->win);
    MPI_Win_flush(target, w->win);
    MPI_Get(final, sizeof memory, MPI_BYTE, target, lane, sizeof memory, MPI_BYTE, w->win);
    MPI_Win_flush(target, w->win);

    memory[8 + misalignment] = 1;
    if (memcmp(fetched[0], zero, size) || memcmp(fetched[1], zero, size) || memcmp(fetched[2], one, size) ||
        memcmp(final, memory, sizeof memory))
        FAIL("wrong compare-and-swap on %s at rank %d, misaligned by %d", element->name, target, misalignment);
}

static void compare_and_swap_on_every_type(enum flavor flavor) {
    struct window w = open_window(flavor, world_size * 24);
    MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < element_count; i++)
        for (int target = 0; target < w.size && elements[i].ops & COMPARE_AND_SWAP; target++) {
            swap_and_miss(&w, target, &elements[i], 0);
            swap_and_miss(&w, target, &elements[i], 1 + i % 7);
        }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

/* With MPI_NO_OP the origin's arguments are ignored, whatever they are. */
static void no_op_needs_no_origin(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    int fetched[2] = {0};
    *(int *)w.base = 100 + w.rank;
    MPI_Win_fence(0, w.win);
    MPI_Fetch_and_op(NULL, &fetched[0], MPI_INT, w.next, at(&w, w.next, 0), MPI_NO_OP, w.win);
    MPI_Get_accumulate(NULL, 0, MPI_DATATYPE_NULL, &fetched[1], 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT,
                       MPI_NO_OP, w.win);
    MPI_Win_fence(0, w.win);
    CHECK_EQUAL(fetched[0], 100 + w.next);
    CHECK_EQUAL(fetched[1], 100 + w.next);
    close_window(&w);
}

int main(void) {
    start();
    list_elements();
    RUN_ON_EVERY_FLAVOR(every_operation_on_every_type);
    RUN_ON_EVERY_FLAVOR(compare_and_swap_on_every_type);
    RUN_ON_EVERY_FLAVOR(no_op_needs_no_origin);
    return finish();
}
