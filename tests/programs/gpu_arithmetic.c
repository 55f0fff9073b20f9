/* Every operation on every type gives the same bits in a GPU window as in a host window. Only a NaN's bits may differ. */
#include "elements.h"
#include "gpu.h"
#include "gpu_kernels.h"

#define COUNT 300
#define MARGIN 32
#define TRIAL_BYTES (COUNT * 32 + 2 * MARGIN)
#define TRIALS (4 * (OPS + 1))
#define BYTES (TRIALS * TRIAL_BYTES)

static const struct arithmetic f16 = {2, 0, NULL, NULL}, bf16 = {2, 0, NULL, NULL}, c16 = {4, 0, NULL, NULL};

/* Not every Open MPI has half precision, and none declares it in mpi.h. */
static void add_if_present(const char *symbol, const struct arithmetic *is, unsigned ops) {
    MPI_Datatype type = dlsym(RTLD_DEFAULT, symbol);
    int size = 0;
    if (type) MPI_Type_size(type, &size);
    if (size == (int)is->extent) elements[element_count++] = (struct element){type, symbol, is, ops};
}

/* The bytes of each IEEE number in an element, or 0 if it has other parts. */
static int float_bytes(const struct arithmetic *is) {
    if (is == &f16 || is == &bf16 || is == &c16) return 2;
    return is == &f32 || is == &c32 || is == &float_float ? 4 : is == &f64 || is == &c64 ? 8 : 0;
}

static int fraction_bits(const struct arithmetic *is) { return is == &bf16 ? 7 : float_bytes(is) == 2 ? 10 : float_bytes(is) == 4 ? 23 : 52; }
static uint64_t top_exponent(const struct arithmetic *is) { return (1 << (8 * float_bytes(is) - 1 - fraction_bits(is))) - 1; }

/* Often zero, subnormal, nearly so, infinite or no number; seldom so far from the others that rounding is trivial. */
static uint64_t hard_float(const struct arithmetic *is, uint64_t *random) {
    int bytes = float_bytes(is);
    uint64_t r = next_random(random), top = top_exponent(is);
    uint64_t exponents[] = {0, 0, 1, r % 29, 24 + r % 5, top / 2 - r % 4, top / 2 + r % 9, top - r % 3};
    uint64_t fraction = (r >> 8) % 4 ? next_random(random) >> (64 - fraction_bits(is)) : (r >> 16) % 2;
    return (r >> 63) << (8 * bytes - 1) | exponents[(r >> 24) % 8] << fraction_bits(is) | fraction;
}

static void invent(const struct element *element, char *values, uint64_t *random) {
    size_t extent = element->is->extent, part = float_bytes(element->is);
    for (size_t done = 0; done < COUNT * extent; done += part ? part : extent)
        if (part) memcpy(values + done, &(uint64_t){hard_float(element->is, random)}, part);
        else element->is->invent(values + done, random);
}

static void erase_what_may_differ(const struct element *element, char *values) {
    size_t part = float_bytes(element->is);
    clear_unused_bytes(element, values, COUNT);
    for (size_t done = 0; part && done < COUNT * element->is->extent; done += part) {
        uint64_t bits = 0;
        memcpy(&bits, values + done, part);
        if ((bits & ~(1ull << (8 * part - 1))) > top_exponent(element->is) << fraction_bits(element->is)) memset(values + done, 0xff, part);
    }
}

/* A trial is an operation, or as OPS a compare-and-swap; with or without a fetch; aligned or not. */
static enum op op_of(int trial) { return trial / 4; }
static bool fetches(int trial) { return trial & 1; }
static size_t offset_of(int trial) { return trial * TRIAL_BYTES + MARGIN + (trial & 2 ? 1 + trial % 7 : 0); }

struct outcome { char target[BYTES], results[BYTES]; };

static void apply_all(const struct window *w, const struct element *element, enum place place, const char *initial,
                      const char *operands, struct outcome *outcome) {
    MPI_Datatype type = element->type;
    char *origin = lend(place, operands, BYTES, 0), *results = lend(place, initial, BYTES, 0);
    char *before = lend(place, initial, BYTES, 0);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w->next, 0, w->win);
    MPI_Put(before, BYTES, MPI_BYTE, w->next, at(w, w->next, 0), BYTES, MPI_BYTE, w->win);
    MPI_Win_flush(w->next, w->win);
    for (int trial = 0; trial < TRIALS; trial++) {
        enum op op = op_of(trial);
        size_t i = offset_of(trial);
        MPI_Aint where = at(w, w->next, i);
        if (!(element->ops & 1 << op)) continue;
        if (op == OPS) MPI_Compare_and_swap(origin + i, (fetches(trial) ? before : origin) + i, results + i, type, w->next, where, w->win);
        else if (fetches(trial))
            MPI_Get_accumulate(origin + i, COUNT, type, results + i, COUNT, type, w->next, where, COUNT, type, mpi_op(op), w->win);
        else if (op != NO_OP) MPI_Accumulate(origin + i, COUNT, type, w->next, where, COUNT, type, mpi_op(op), w->win);
    }
    MPI_Win_flush(w->next, w->win);
    MPI_Get(outcome->target, BYTES, MPI_BYTE, w->next, at(w, w->next, 0), BYTES, MPI_BYTE, w->win);
    MPI_Win_unlock(w->next, w->win);
    copy_any(outcome->results, results, BYTES);
    end_loans();
}

static void the_gpu_agrees_with_the_host(enum flavor flavor, enum place buffers) {
    static char initial[BYTES], operands[BYTES];
    static struct outcome on_host, on_gpu;
    struct window host = open_window(ALLOCATE, BYTES), gpu = open_window_in(DEVICE, MPI_COMM_WORLD, flavor, BYTES);
    uint64_t random = world_rank * FLAVORS + flavor;
    for (const struct element *element = elements; element < elements + element_count; element++) {
        fill_pattern(initial, BYTES, 1);
        for (int trial = 0; trial < TRIALS; trial++)
            invent(element, initial + offset_of(trial), &random), invent(element, operands + offset_of(trial), &random);
        apply_all(&host, element, HOST, initial, operands, &on_host);
        apply_all(&gpu, element, buffers, initial, operands, &on_gpu);
        CHECK(memcmp(on_host.target, initial, BYTES) != 0);
        for (int trial = 0; trial < TRIALS; trial++) {
            size_t start = trial * TRIAL_BYTES;
            snprintf(current_case, sizeof current_case, "%s, %s, trial %d", flavor_name(flavor), element->name, trial);
            erase_what_may_differ(element, on_host.target + offset_of(trial));
            erase_what_may_differ(element, on_gpu.target + offset_of(trial));
            CHECK_BYTES(on_gpu.target + start, on_host.target + start, TRIAL_BYTES);
            CHECK_BYTES(on_gpu.results + start, on_host.results + start, TRIAL_BYTES);
        }
    }
    close_window_in(DEVICE, &gpu);
    close_window(&host);
}

/* A long sum has a kernel of its own, and another if it is aligned for vectors. */
static void long_sums_keep_subnormals(int misalignment) {
    enum { FLOATS = 40000 };
    static float target[FLOATS], addends[FLOATS];
    uint64_t random = 1;
    for (int i = 0; i < 2 * FLOATS; i++)
        memcpy(i % 2 ? &target[i / 2] : &addends[i / 2], &(uint64_t){hard_float(&f32, &random) & ~(1u << 30)}, 4);
    struct window w = open_window_in(DEVICE, MPI_COMM_WORLD, CREATE_MALLOC, sizeof target);
    copy_any(w.base, target, sizeof target);
    MPI_Win_fence(0, w.win);
    MPI_Accumulate(lend(DEVICE, addends, sizeof addends, misalignment), FLOATS, MPI_FLOAT, w.next, 0, FLOATS, MPI_FLOAT, MPI_SUM, w.win);
    MPI_Win_fence(0, w.win);
    for (int i = 0; i < FLOATS; i++) target[i] += addends[i];
    CHECK_ANY_BYTES(w.base, target, sizeof target);
    close_window_in(DEVICE, &w);
}

static void types_derived_from_16_bit_reals_add_as_reals(enum place place, MPI_Datatype real, uint16_t *old, uint16_t *added, uint16_t *sums) {
    MPI_Datatype every_other, copy;
    MPI_Type_dup(real, &copy);
    MPI_Type_vector(2, 1, 2, copy, &every_other);
    MPI_Type_commit(&every_other);
    struct window w = open_window_in(place, MPI_COMM_WORLD, CREATE_MALLOC, 8);
    uint16_t fetched;
    copy_any(w.base, (uint16_t[]){old[0], 7, old[1], old[0]}, 8);
    MPI_Win_fence(0, w.win);
    OK(MPI_Accumulate(added, 2, real, w.next, 0, 1, every_other, MPI_SUM, w.win));
    OK(MPI_Fetch_and_op(added, &fetched, real, w.next, 6, MPI_SUM, w.win));
    MPI_Win_fence(0, w.win);
    CHECK_ANY_BYTES(w.base, ((uint16_t[]){sums[0], 7, sums[1], sums[0]}), 8);
    CHECK_EQUAL(fetched, old[0]);
    close_window_in(place, &w);
    MPI_Type_free(&every_other), MPI_Type_free(&copy);
}

int main(void) {
    start();
    open_gpu();
    list_elements();
    add_if_present("ompi_mpi_short_float", &f16, FLOATING);
    add_if_present("ompi_mpi_c_short_float_complex", &c16, COMPLEX);
    MPI_Datatype half, bfloat;
    OK(RSRDMA_Type_create_float16(&half));
    OK(RSRDMA_Type_create_bfloat16(&bfloat));
    elements[element_count++] = (struct element){half, "float16", &f16, FLOATING};
    elements[element_count++] = (struct element){bfloat, "bfloat16", &bf16, FLOATING};
    if (world_rank == 0) printf("%d types, the last of them %s\n", element_count, elements[element_count - 1].name);
    if (begin_case("the_gpu_agrees_with_the_host", "created")) the_gpu_agrees_with_the_host(CREATE_MALLOC, DEVICE);
    if (begin_case("the_gpu_agrees_with_the_host", "dynamic")) the_gpu_agrees_with_the_host(DYNAMIC, HOST);
    if (begin_case("long_sums_keep_subnormals", "vectors")) long_sums_keep_subnormals(0);
    if (begin_case("long_sums_keep_subnormals", "floats")) long_sums_keep_subnormals(4);
    /* 1.5 + 0.75 = 2.25. Then 2050 + 1 and 258 + 1, which are ties, and round up to even. */
    for (enum place place = HOST; place <= DEVICE; place += DEVICE) {
        if (begin_case("types_derived_from_16_bit_reals_add_as_reals", place_name(place))) {
            types_derived_from_16_bit_reals_add_as_reals(place, half, (uint16_t[]){0x3e00, 0x6801}, (uint16_t[]){0x3a00, HALF_ONE}, (uint16_t[]){0x4080, 0x6802});
            types_derived_from_16_bit_reals_add_as_reals(place, bfloat, (uint16_t[]){0x3fc0, 0x4381}, (uint16_t[]){0x3f40, BFLOAT_ONE}, (uint16_t[]){0x4010, 0x4382});
        }
    }
    return finish();
}
