/* Preloaded into programs that others wrote. Ends the job if rsrdma does not serve one of its windows,
 * and otherwise says once that it did, so that a program which never got a window does not pass. */
#include <rsrdma.h>
#include <stdatomic.h>
#include <stdio.h>

static int checked(int error, const MPI_Win *win) {
    static atomic_flag said;
    if (error != MPI_SUCCESS) return error;
    if (!RSRDMA_Win_path(*win, 0)) {
        fputs("another component has a window\n", stderr);
        PMPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (!atomic_flag_test_and_set(&said)) fputs("served by rsrdma\n", stderr);
    return error;
}

int MPI_Win_create(void *base, MPI_Aint size, int unit, MPI_Info info, MPI_Comm comm, MPI_Win *win) {
    return checked(PMPI_Win_create(base, size, unit, info, comm, win), win);
}

int MPI_Win_allocate(MPI_Aint size, int unit, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *win) {
    return checked(PMPI_Win_allocate(size, unit, info, comm, base, win), win);
}

int MPI_Win_allocate_shared(MPI_Aint size, int unit, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *win) {
    return checked(PMPI_Win_allocate_shared(size, unit, info, comm, base, win), win);
}

int MPI_Win_create_dynamic(MPI_Info info, MPI_Comm comm, MPI_Win *win) {
    return checked(PMPI_Win_create_dynamic(info, comm, win), win);
}

#if MPI_VERSION >= 4
int MPI_Win_create_c(void *base, MPI_Aint size, MPI_Aint unit, MPI_Info info, MPI_Comm comm, MPI_Win *win) {
    return checked(PMPI_Win_create_c(base, size, unit, info, comm, win), win);
}

int MPI_Win_allocate_c(MPI_Aint size, MPI_Aint unit, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *win) {
    return checked(PMPI_Win_allocate_c(size, unit, info, comm, base, win), win);
}

int MPI_Win_allocate_shared_c(MPI_Aint size, MPI_Aint unit, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *win) {
    return checked(PMPI_Win_allocate_shared_c(size, unit, info, comm, base, win), win);
}
#endif
