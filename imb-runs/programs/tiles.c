/* Global Arrays as a Fock build uses them: ranks draw tasks from a counter, get a tile, and add it to another array's
 * transposed tile. Its argument is the number of sweeps. It prints the sum of that array. */
#include <ga.h>
#include <macdecls.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 960, TILE = 12, TILES = SIDE / TILE };

int main(int argc, char **argv) {
    long sweeps = argc > 1 ? atol(argv[1]) : 4;
    MPI_Init(&argc, &argv);
    GA_Initialize();
    MA_init(C_DBL, 1 << 20, 1 << 20);
    int sides[] = {SIDE, SIDE}, first = 0, length = 1, stride = TILE;
    int density = NGA_Create(C_DBL, 2, sides, "density", NULL), fock = GA_Duplicate(density, "fock");
    int counter = NGA_Create(C_LONG, 1, &length, "counter", NULL);
    double one = 1, tile[TILE * TILE];
    GA_Fill(density, &one), GA_Zero(fock), GA_Zero(counter);

    double start = MPI_Wtime();
    for (long task; (task = NGA_Read_inc(counter, &first, 1)) < sweeps * TILES * TILES;) {
        int row = task % TILES * TILE, column = task / TILES % TILES * TILE;
        NGA_Get(density, (int[]){row, column}, (int[]){row + TILE - 1, column + TILE - 1}, tile, &stride);
        NGA_Acc(fock, (int[]){column, row}, (int[]){column + TILE - 1, row + TILE - 1}, tile, &stride, &one);
    }
    GA_Sync();
    double seconds = MPI_Wtime() - start, sum = GA_Ddot(fock, density);
    if (GA_Nodeid() == 0) printf("answer %.1f\nseconds %f\n", sum, seconds);
    GA_Terminate();
    return MPI_Finalize();
}
