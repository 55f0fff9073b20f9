/* A rank lets other processes trace it only once a neighbour needs cross-memory attach. Open MPI's own must be off. */
#include "blocks.h"

static int admissions;

/* It takes the place of libc's for every library. */
int prctl(int option, ...) {
    va_list list;
    unsigned long words[4];
    va_start(list, option);
    for (int i = 0; i < LENGTH(words); i++) words[i] = va_arg(list, unsigned long);
    va_end(list);
    admissions += option == PR_SET_PTRACER;
    return syscall(SYS_prctl, option, words[0], words[1], words[2], words[3]);
}

static void only_private_memory_with_a_neighbour_needs_them(void) {
    const enum flavor mapped[] = {ALLOCATE, SHARED, CREATE_ALLOC_MEM};
    for (int i = 0; i < LENGTH(mapped); i++) exercise_new_window(mapped[i], MIB);
    CHECK_EQUAL(admissions, 0);
    for (int round = 0; round < 2; round++) exercise_new_window(CREATE_MALLOC, MIB);
    CHECK_EQUAL(admissions, ranks_on_this_host() > 1);
}

int main(void) {
    start();
    RUN(only_private_memory_with_a_neighbour_needs_them);
    return finish();
}
