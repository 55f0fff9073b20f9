/* Single calls that move more than 4 GiB, or 10^9 blocks, from rank 0 to the last rank. Needs 9 GiB of memory. */
#include "support.h"

#define WORDS ((1 << 29) + 1001)
#define BYTES (WORDS * sizeof(uint64_t))

static uint64_t word(int index) { return (index + 1) * 0x9e3779b97f4a7c15u; }

static void check_multiples(const uint64_t *words, uint64_t factor) {
    for (int i = 0; i < WORDS; i++)
        if (words[i] != factor * word(i)) FAIL("word %d is wrong", i);
}

static void over_four_gibibytes(enum flavor flavor) {
    int last = world_size - 1;
    struct window w = open_window(flavor, world_rank == last ? BYTES : 0);
    uint64_t *words = zeroed(w.rank == 0 ? BYTES : 0);
    MPI_Aint where = at(&w, last, 0);
    for (int i = 0; w.rank == 0 && i < WORDS; i++) words[i] = word(i);

    MPI_Win_fence(0, w.win);
    if (w.rank == 0) MPI_Put(words, WORDS, MPI_UINT64_T, last, where, WORDS, MPI_UINT64_T, w.win);
    MPI_Win_fence(0, w.win);
    if (w.rank == 0) MPI_Accumulate(words, WORDS, MPI_UINT64_T, last, where, WORDS, MPI_UINT64_T, MPI_SUM, w.win);
    MPI_Win_fence(0, w.win);
    if (w.rank == 0) MPI_Get(words, WORDS, MPI_UINT64_T, last, where, WORDS, MPI_UINT64_T, w.win);
    MPI_Win_fence(0, w.win);
    if (w.rank == 0) check_multiples(words, 2);
    if (w.rank == last) check_multiples(w.base, 2);
    free(words);
    close_window(&w);
}

static void a_billion_blocks(enum flavor flavor) {
    const size_t blocks = 1000 * 1000 * 1000;
    int last = world_size - 1;
    struct window w = open_window(flavor, world_rank == last ? 2 * blocks : 0);
    unsigned char *bytes = zeroed(w.rank == 0 ? blocks : 0), *mine = w.base;
    MPI_Datatype evens;
    MPI_Type_vector(blocks, 1, 2, MPI_BYTE, &evens);
    MPI_Type_commit(&evens);
    for (size_t i = 0; w.rank == 0 && i < blocks; i++) bytes[i] = 1 + i % 251;
    MPI_Win_fence(0, w.win);
    if (w.rank == 0) MPI_Put(bytes, blocks, MPI_BYTE, last, at(&w, last, 0), 1, evens, w.win);
    MPI_Win_fence(0, w.win);
    for (size_t i = 0; w.rank == last && i < blocks; i++)
        if (mine[2 * i] != 1 + i % 251 || mine[2 * i + 1] != 0) FAIL("block %zu is wrong", i);
    MPI_Type_free(&evens);
    free(bytes);
    close_window(&w);
}

int main(void) {
    start();
    const enum flavor flavors[] = {CREATE_MALLOC, ALLOCATE};
    for (int i = 0; i < LENGTH(flavors); i++) {
        if (begin_case("over_four_gibibytes", flavor_name(flavors[i]))) over_four_gibibytes(flavors[i]);
        if (begin_case("a_billion_blocks", flavor_name(flavors[i]))) a_billion_blocks(flavors[i]);
    }
    return finish();
}
