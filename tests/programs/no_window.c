/* Starts MPI and ends it. */
#include <mpi.h>
#include <stddef.h>

int main(void) { return MPI_Init(NULL, NULL) || MPI_Finalize(); }
