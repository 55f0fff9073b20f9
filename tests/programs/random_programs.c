/* random_programs FIRST_SEED COUNT [gpu|gpu-direct]: seeded random programs against a sequential model. With `gpu`, each rank's window
 * and each buffer may be in GPU memory. `gpu-direct` also keeps to what a NIC can do alone, and on the mock driver no kernel may run.
 *
 * MUTATE=1 in the environment leaves out flushes that each make one race, and every rank prints how many.
 *
 * Every rank draws the same program and plays all of it on a model of everybody's memory, but issues only its
 * own calls. A window is cut into slots, and in each epoch a slot is used in one way that has a defined outcome. */
#include "elements.h"
#include "gpu.h"
#include "shapes.h"

#define SLOTS 3
#define MAX_RANKS 16
#define EPOCHS 6

enum epoch { FENCE, POST_START, LOCK, LOCK_ALL, EPOCH_KINDS };
enum call { PUT, GET, ACCUMULATE, GET_ACCUMULATE, FETCH_AND_OP, COMPARE_AND_SWAP_CALL, CALLS };
enum use {
    READERS,  /* any origins get */
    REDUCERS, /* any origins accumulate with one operation, so order does not matter */
    CHAIN,    /* one origin makes any accumulate calls, which are ordered */
    OWNER,    /* one origin makes any calls, with flushes between them; just one call where there are no flushes */
    USES
};

struct step {
    enum call call;
    enum op op;
    int origin, target;
    bool with_request, then_flush;
    MPI_Aint offset; /* of the lowest byte touched at the target */
    struct operand from, to, into;
    char *source, *sink, *expected_sink, compare[8];
    char *lent_source, *lent_sink; /* what MPI is given */
    MPI_Request request;
};

static uint64_t random_state;
static struct window w;
static size_t slot_bytes[MAX_RANKS];
static char *model[MAX_RANKS];
static struct step steps[MAX_RANKS * SLOTS * 8];
static int step_count;

/* Each rank places its memory by its own dice. */
static bool uses_gpu, is_direct;
static uint64_t placing;

static char *place_anywhere(char *bytes, size_t length) {
    if (!uses_gpu || below(3, &placing) == 0) return bytes;
    return lend(below(8, &placing) ? DEVICE : PINNED, bytes, length, below(4, &placing) ? 0 : below(16, &placing));
}

static int draw(int limit) { return below(limit, &random_state); }

/* As likely to be small as large. */
static int draw_size(int largest) {
    int limit = 1 + (largest >> draw(32 - __builtin_clz(largest)));
    return 1 + draw(limit < largest ? limit : largest);
}

static enum op draw_op(bool commutative) {
    return commutative || draw(3) ? (enum op)draw(BXOR + 1) : draw(2) ? REPLACE : NO_OP;
}

static void play(struct step *s, const struct element *element) {
    char *memory = model[s->target] + s->offset, *values = gather(&s->to, memory), *operands = gather(&s->from, s->source);
    size_t size = element->is->extent;
    if (s->call != PUT && s->call != ACCUMULATE) scatter(&s->into, s->expected_sink, values);
    if (s->call == COMPARE_AND_SWAP_CALL) {
        memcpy(s->compare, values, size);
        s->op = draw(2) ? REPLACE : NO_OP;
        if (s->op == NO_OP) s->compare[draw(size)] ^= 1;
    }
    for (size_t i = 0; i < s->to.bytes; i += size) element->is->apply(s->op, values + i, operands + i);
    scatter(&s->to, memory, values);
    free(values);
    free(operands);
}

static void discard(struct step *s) {
    free_shape(&s->from.shape), free_shape(&s->to.shape), free_shape(&s->into.shape);
    free(s->source), free(s->sink), free(s->expected_sink);
}

static struct operand draw_operand(const struct element *element, int n, bool single) {
    return single || is_direct ? operand(n, basic(element->type)) : random_operand(element->type, n, &random_state);
}

/* Completes `s` with operands that fit in `room` bytes from `s.offset`, and plays it. */
static void add_step(struct step s, const struct element *element, size_t room) {
    size_t size = element->is->extent;
    bool single = s.call >= FETCH_AND_OP;
    int n = single ? 1 : draw_size(room / size);
    for (;; n = (n + 1) / 2) {
        s.to = draw_operand(element, n, single);
        if (span_of(&s.to) <= room && s.to.low <= s.offset) break;
        free_shape(&s.to.shape);
    }
    s.from = draw_operand(element, n, single);
    s.into = draw_operand(element, n, single);
    s.offset += (draw_size((room - span_of(&s.to)) / size + 1) - 1) * size;
    s.source = new_pattern(span_of(&s.from), next_random(&random_state));
    s.sink = new_pattern(span_of(&s.into), 0);
    s.expected_sink = new_pattern(span_of(&s.into), 0);
    s.request = MPI_REQUEST_NULL;
    play(&s, element);
    if (s.origin == w.rank) steps[step_count++] = s;
    else discard(&s);
}

static int mutations;

/* Drops the flush between this rank's last two steps, if they conflict and the one before has kept its own. */
static void mutate(size_t bytes) {
    struct step *second = &steps[step_count - 1], *first = second - 1;
    bool are_atomic = first->call >= ACCUMULATE && second->call >= ACCUMULATE;
    bool only_read = first->op == NO_OP && second->op == NO_OP && first->call != COMPARE_AND_SWAP_CALL && second->call != COMPARE_AND_SWAP_CALL;
    if (are_atomic || only_read || (step_count > 2 && !first[-1].then_flush)) return;
    char *marks = zeroed(bytes), *ones = memset(zeroed(first->to.bytes), 1, first->to.bytes);
    scatter(&first->to, marks + first->offset, ones);
    char *met = gather(&second->to, marks + second->offset);
    if (memchr(met, 1, second->to.bytes)) first->then_flush = false, mutations++;
    free(marks), free(ones), free(met);
}

/* Returns the origins that it chose. */
static uint64_t plan_slot(enum epoch epoch, int target, int slot) {
    const struct element *element = &elements[draw(C_INTEGERS)];
    enum use use = is_direct ? (draw(3) ? OWNER : READERS) : draw(USES);
    enum op common_op = draw_op(true);
    int owner = draw(w.size), misalignment = draw(4) ? 0 : draw(8);
    bool passive = epoch == LOCK || epoch == LOCK_ALL;
    uint64_t origins = 0;
    for (int left = draw(use == OWNER && !passive ? 2 : 8); left > 0; left--) {
        struct step s = {.origin = use <= REDUCERS ? draw(w.size) : owner, .target = target};
        s.call = use == READERS ? GET : use == REDUCERS ? ACCUMULATE : use == CHAIN ? ACCUMULATE + draw(4) : draw(CALLS);
        if (is_direct && s.call != GET) s.call = draw(3) ? PUT : GET;
        s.op = s.call == PUT ? REPLACE : s.call == GET ? NO_OP : use == REDUCERS ? common_op : draw_op(false);
        if (s.call == ACCUMULATE && s.op == NO_OP) s.op = SUM;
        s.with_request = passive && draw(3) == 0;
        s.then_flush = passive && (use == OWNER || draw(8) == 0);
        s.offset = slot * slot_bytes[target] + misalignment;
        add_step(s, element, slot_bytes[target] - misalignment);
        if (getenv("MUTATE") && use == OWNER && origins && owner == w.rank) mutate(SLOTS * slot_bytes[target]);
        origins |= only(s.origin);
    }
    return origins;
}

static void issue(struct step *s) {
    MPI_Aint where = at(&w, s->target, s->offset - s->to.low);
    MPI_Op op = mpi_op(s->op);
    char *source = s->lent_source = place_anywhere(s->source, span_of(&s->from));
    char *sink = s->lent_sink = place_anywhere(s->sink, span_of(&s->into));
#define ORIGIN source - s->from.low, s->from.count, s->from.shape.type
#define RESULT sink - s->into.low, s->into.count, s->into.shape.type
#define TARGET s->target, where, s->to.count, s->to.shape.type
#define EITHER(plain, requesting, ...) (s->with_request ? requesting(__VA_ARGS__, &s->request) : plain(__VA_ARGS__))
    switch (s->call) {
    case PUT: EITHER(MPI_Put, MPI_Rput, ORIGIN, TARGET, w.win); break;
    case GET: EITHER(MPI_Get, MPI_Rget, RESULT, TARGET, w.win); break;
    case ACCUMULATE: EITHER(MPI_Accumulate, MPI_Raccumulate, ORIGIN, TARGET, op, w.win); break;
    case GET_ACCUMULATE: EITHER(MPI_Get_accumulate, MPI_Rget_accumulate, ORIGIN, RESULT, TARGET, op, w.win); break;
    case FETCH_AND_OP: MPI_Fetch_and_op(source, sink, s->to.shape.type, s->target, where, op, w.win); break;
    default: MPI_Compare_and_swap(source, place_anywhere(s->compare, 8), sink, s->to.shape.type, s->target, where, w.win);
    }
    if (s->then_flush) MPI_Win_flush(s->target, w.win);
}

/* A buffer that MPI has handed back holds its result, and is ours to spoil. */
static void reclaim(struct step *s) {
    CHECK_ANY_BYTES(s->lent_sink, s->expected_sink, span_of(&s->into));
    memset(s->source, 0xee, span_of(&s->from));
    if (s->lent_source != s->source) copy_any(s->lent_source, s->source, span_of(&s->from));
}

static void issue_to(int target) {
    for (struct step *s = steps; s < steps + step_count; s++)
        if (s->target == target) issue(s);
    for (struct step *s = steps; s < steps + step_count; s++)
        if (s->request != MPI_REQUEST_NULL) MPI_Wait(&s->request, MPI_STATUS_IGNORE), reclaim(s);
}

static void run_epoch(void) {
    enum epoch epoch = draw(EPOCH_KINDS);
    uint64_t my_origins = 0, my_targets = 0, choices = next_random(&random_state) >> w.rank;
    step_count = 0;
    for (int target = 0; target < w.size; target++) {
        uint64_t origins = next_random(&random_state) & everyone(&w); /* a group may have idle members */
        for (int slot = 0; slot < SLOTS && slot_bytes[target]; slot++) origins |= plan_slot(epoch, target, slot);
        if (target == w.rank) my_origins = origins;
        if (origins & only(w.rank)) my_targets |= only(target);
    }

    if (epoch == FENCE) MPI_Win_fence(0, w.win);
    if (epoch == POST_START) open_epoch(MPI_Win_post, &w, my_origins, 0), open_epoch(MPI_Win_start, &w, my_targets, 0);
    if (epoch == LOCK_ALL) MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < w.size; i++) {
        int target = (w.rank + i) % w.size;
        if (epoch == LOCK) MPI_Win_lock(choices >> i & 1 ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, target, 0, w.win);
        issue_to(target);
        if (epoch == LOCK) MPI_Win_unlock(target, w.win);
    }
    if (epoch == LOCK_ALL && choices & 1) {
        MPI_Win_flush_local_all(w.win);
        for (int i = 0; i < step_count; i++) reclaim(&steps[i]);
    }
    if (epoch == FENCE) MPI_Win_fence(choices >> (MAX_RANKS - w.rank) & 1 ? MPI_MODE_NOSUCCEED : 0, w.win);
    if (epoch == POST_START) MPI_Win_complete(w.win), MPI_Win_wait(w.win);
    if (epoch == LOCK_ALL) MPI_Win_unlock_all(w.win);
    for (int i = 0; i < step_count; i++) reclaim(&steps[i]), discard(&steps[i]);

    if (epoch == LOCK || epoch == LOCK_ALL) MPI_Barrier(w.comm);
    CHECK_ANY_BYTES(w.base, model[w.rank], w.bytes);
    end_loans();
    MPI_Barrier(w.comm);
}

static void run_on(MPI_Comm comm, enum flavor flavor) {
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    for (int peer = 0; peer < size; peer++) {
        slot_bytes[peer] = draw(8) ? 16 + 8 * draw_size(1 << 15) : 0;
        model[peer] = new_pattern(SLOTS * slot_bytes[peer], peer);
    }
    enum place place = (enum place[]){HOST, is_direct ? DEVICE : POOL, DEVICE, DEVICE, DEVICE}[below(5, &placing)];
    bool is_placed = uses_gpu && flavor != SHARED;
    w = is_placed ? open_window_in(place, comm, flavor, SLOTS * slot_bytes[rank])
                  : open_window_on(comm, flavor, SLOTS * slot_bytes[rank], MPI_INFO_NULL);
    copy_any(w.base, model[rank], w.bytes);
    bool is_counted = is_direct && is_mock();
    long launches = is_counted ? MOCK(launches) : 0;
    MPI_Barrier(comm);
    for (int epoch = 0; epoch < EPOCHS; epoch++) run_epoch();
    if (is_counted) CHECK_EQUAL(MOCK(launches), launches);
    is_placed ? close_window_in(place, &w) : close_window(&w);
    for (int peer = 0; peer < size; peer++) free(model[peer]);
}

static void run_program(uint64_t seed) {
    random_state = seed;
    placing = seed * MAX_RANKS + world_rank;
    enum flavor flavor = draw(is_direct ? SHARED : FLAVORS);
    snprintf(current_case, sizeof current_case, "seed %llu (%s)", (unsigned long long)seed, flavor_name(flavor));

    /* The ranks are shuffled, and sometimes form two communicators. */
    uint64_t shuffle = next_random(&random_state) + world_rank, sides = draw(3) ? 0 : next_random(&random_state);
    MPI_Comm comm;
    MPI_Comm_split(widest_comm(flavor), sides >> world_rank & 1, below(1000, &shuffle), &comm);
    run_on(comm, flavor);
    MPI_Comm_free(&comm);
}

int main(int argc, char **argv) {
    start();
    is_direct = argc == 4 && strcmp(argv[3], "gpu-direct") == 0;
    uses_gpu = is_direct || (argc == 4 && strcmp(argv[3], "gpu") == 0);
    CHECK(argc == 3 + uses_gpu && world_size <= MAX_RANKS);
    if (uses_gpu) open_gpu();
    if (is_direct) {
        /* A process's first use of its GPU takes a launch. */
        w = open_window_in(DEVICE, MPI_COMM_WORLD, ALLOCATE, 8);
        close_window_in(DEVICE, &w);
    }
    list_elements();
    uint64_t first = strtoull(argv[1], NULL, 10), count = strtoull(argv[2], NULL, 10);
    for (uint64_t seed = first; seed < first + count; seed++) {
        if (world_rank == 0) printf("%llu ", (unsigned long long)seed), fflush(stdout);
        run_program(seed);
    }
    if (getenv("MUTATE")) printf("\nmutations: %d\n", mutations);
    return finish();
}
