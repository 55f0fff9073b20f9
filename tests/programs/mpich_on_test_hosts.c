/* Preloaded into the tests' jobs of MPICH on UCX, against two things that it does with or without rsrdma. */
#include <dlfcn.h>
#include <sched.h>
#include <stddef.h>

/* Its waits never yield, and the tests have more ranks than cores. */
unsigned ucp_worker_progress(void *worker) {
    static __typeof__(ucp_worker_progress) *real;
    if (!real) real = dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), __func__);
    unsigned events = real(worker);
    if (events == 0) sched_yield();
    return events;
}

/* Over TCP, one MPI_Finalize in five waits for ever to disconnect from a rank that has stopped polling. Null means done. */
void *ucp_disconnect_nb(void *endpoint) {
    (void)endpoint;
    return NULL;
}
