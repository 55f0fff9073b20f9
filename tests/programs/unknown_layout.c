/* Stands in for a build of Open MPI whose windows have more fields at their end. */
#include "support.h"

int main(void) {
    size_t *window_class = dlsym(RTLD_DEFAULT, "ompi_win_t_class");
    CHECK(window_class != NULL);
    window_class[7] += 128; /* cls_sizeof */

    MPI_Win win;
    start();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    CHECK_CLASS(MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win), MPI_ERR_WIN);
    return finish();
}
