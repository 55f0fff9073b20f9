/* Passes for an MPI library that rsrdma does not know. */
#include <string.h>

int PMPI_Get_library_version(char *text, int *length) {
    *length = strlen(strcpy(text, "Strange MPI 1.0"));
    return 0;
}
