/* CP2K turns its one-sided multiplication off under a library that calls itself Open MPI. Preloaded, this gives it no name. */
#include <stddef.h>
#include <string.h>

void mpi_get_library_version_(char *version, int *length, int *error, size_t room) {
    memset(version, ' ', room);
    *length = *error = 0;
}
