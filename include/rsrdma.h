/* rsrdma's extensions to MPI: notified access, and which path serves a peer.
 *
 * There is nothing to link (but -ldl before glibc 2.34): the functions find the component that Open MPI
 * has loaded. On a window that rsrdma does not serve they return MPI_ERR_UNSUPPORTED_OPERATION, without
 * calling the error handler, so that a program can fall back. Other errors go to the window's handler.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef RSRDMA_H
#define RSRDMA_H

#include <dlfcn.h>
#include <mpi.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Each rank has this many counters in each window. They start at zero and only grow. */
#define RSRDMA_NOTIFY_COUNTERS 64

/* Copies the address of the component's function `name` to `function`, if the component is loaded. */
static inline int rsrdma_find_(void **cache, const char *name, void *function)
{
    void *address = __atomic_load_n(cache, __ATOMIC_ACQUIRE);
#if defined(OPEN_MPI) /* The component takes Open MPI's own handles, not those of the standard ABI. */
    if (address == NULL) {
        void *component = dlopen("mca_osc_rsrdma.so", RTLD_LAZY | RTLD_NOLOAD);
        address = component == NULL ? NULL : dlsym(component, name);
        __atomic_store_n(cache, address, __ATOMIC_RELEASE);
    }
#else
    (void) name;
#endif
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

/* How this rank reaches `rank`: "mapped" (loads and stores), "sm" (a ring and cross-memory attach) or
 * "ofi" (libfabric). NULL if rsrdma does not serve the window, or the window has no such rank. */
static inline const char *RSRDMA_Win_path(MPI_Win win, int rank)
{
    static void *cache;
    const char *(*call)(MPI_Win, int);
    return rsrdma_find_(&cache, "rsrdma_win_path", &call) ? call(win, rank) : NULL;
}

/* MPI_Put, and then one more on the target's `counter`, which never shows before the data. The origin
 * buffer is free again as after MPI_Put. */
static inline int RSRDMA_Put_notify(const void *origin, MPI_Count origin_count,
                                    MPI_Datatype origin_type, int rank, MPI_Aint displacement,
                                    MPI_Count target_count, MPI_Datatype target_type, int counter,
                                    MPI_Win win)
{
    static void *cache;
    int (*call)(const void *, MPI_Count, MPI_Datatype, int, MPI_Aint, MPI_Count, MPI_Datatype, int,
                MPI_Win);
    if (!rsrdma_find_(&cache, "rsrdma_put_notify", &call))
        return MPI_ERR_UNSUPPORTED_OPERATION;
    return call(origin, origin_count, origin_type, rank, displacement, target_count, target_type,
                counter, win);
}

/* As RSRDMA_Put_notify, for MPI_Accumulate. */
static inline int RSRDMA_Accumulate_notify(const void *origin, MPI_Count origin_count,
                                           MPI_Datatype origin_type, int rank, MPI_Aint displacement,
                                           MPI_Count target_count, MPI_Datatype target_type,
                                           MPI_Op op, int counter, MPI_Win win)
{
    static void *cache;
    int (*call)(const void *, MPI_Count, MPI_Datatype, int, MPI_Aint, MPI_Count, MPI_Datatype, MPI_Op,
                int, MPI_Win);
    if (!rsrdma_find_(&cache, "rsrdma_accumulate_notify", &call))
        return MPI_ERR_UNSUPPORTED_OPERATION;
    return call(origin, origin_count, origin_type, rank, displacement, target_count, target_type, op,
                counter, win);
}

/* Reads this rank's `counter`. The data of every operation that it counts is in the window. */
static inline int RSRDMA_Notify_read(MPI_Win win, int counter, uint64_t *value)
{
    static void *cache;
    int (*call)(MPI_Win, int, uint64_t *);
    if (!rsrdma_find_(&cache, "rsrdma_notify_read", &call))
        return MPI_ERR_UNSUPPORTED_OPERATION;
    return call(win, counter, value);
}

/* As RSRDMA_Notify_read, once the counter has reached `at_least`. `value` may be NULL. */
static inline int RSRDMA_Notify_wait(MPI_Win win, int counter, uint64_t at_least, uint64_t *value)
{
    static void *cache;
    int (*call)(MPI_Win, int, uint64_t, uint64_t *);
    if (!rsrdma_find_(&cache, "rsrdma_notify_wait", &call))
        return MPI_ERR_UNSUPPORTED_OPERATION;
    return call(win, counter, at_least, value);
}

#endif
