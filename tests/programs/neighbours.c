/* Windows among the rest of a process's life: children, other users, libraries, and MPI_Finalize. */
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "process.h"

#define BYTES 100000
#define NOBODY 65534

static void check_exits_with_zero(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    CHECK_EQUAL(status, 0);
}

/* The child reads its parent's part, and runs the exit handlers. */
static void fork_and_system(enum flavor flavor) {
    struct window w = open_window(flavor, BYTES);
    exercise(&w);
    void *expected = new_pattern(BYTES, w.rank);
    memcpy(w.base, expected, BYTES);

    fflush(NULL);
    pid_t child = fork();
    if (child == 0) exit(memcmp(w.base, expected, BYTES) != 0);
    check_exits_with_zero(child);
    CHECK_EQUAL(system("list=$(ls -l /proc/self/fd) && case $list in *memfd:rsrdma*) exit 1; esac"), 0);
    CHECK_BYTES(w.base, expected, BYTES);

    /* Peers still write to the pages that the parent reads. */
    MPI_Win_fence(0, w.win);
    MPI_Put(expected, BYTES, MPI_BYTE, w.next, at(&w, w.next, 0), BYTES, MPI_BYTE, w.win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    fill_pattern(expected, BYTES, w.previous);
    CHECK_BYTES(w.base, expected, BYTES);
    free(expected);
    close_window(&w);
}

/* By now the C library has destroyed this thread's thread-local data. */
static void fork_at_exit(void) {
    int status = -1;
    pid_t child = fork();
    if (child == 0) _exit(0);
    if (waitpid(child, &status, 0) != child || status != 0) _exit(1);
}

static void alloc_mem_is_shareable_unless_switched_off(void) {
    void *memory;
    long long before = status_bytes("RssShmem:");
    MPI_Alloc_mem(BULK, MPI_INFO_NULL, &memory);
    memset(memory, 1, BULK);
    bool is_shared = status_bytes("RssShmem:") - before > (long long)BULK / 2;
    CHECK_EQUAL(is_shared, !parameter_is("OMPI_MCA_osc_rsrdma_shareable_alloc", "0"));
    MPI_Free_mem(memory);
}

static int heap_descriptor(void) {
    int descriptor;
    CHECK_EQUAL(descriptors("memfd:rsrdma-windows", &descriptor), 1);
    return descriptor;
}

static void shared_memory_is_nameless_and_private(void) {
    struct window w = open_window(ALLOCATE, BYTES);
    struct stat file;
    CHECK(fstat(heap_descriptor(), &file) == 0);
    CHECK_EQUAL(file.st_nlink, 0);
    CHECK_EQUAL(file.st_mode & 0777, 0600);
    close_window(&w);
}

/* A child of this rank tries the two ways that its peers take: first as the job's user, then as another. */
static void another_user_is_refused(void) {
    struct window w = open_window(ALLOCATE, BYTES);
    char path[64], byte;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), heap_descriptor());
    struct iovec here = {&byte, 1}, there = {w.base, 1};
    pid_t child = fork();
    if (child == 0) {
        if (open(path, O_RDONLY) < 0 || process_vm_readv(getppid(), &here, 1, &there, 1, 0) != 1) _exit(1);
        if (setgid(NOBODY) != 0 || setuid(NOBODY) != 0) _exit(2);
        if (open(path, O_RDONLY) >= 0 || errno != EACCES) _exit(3);
        _exit(process_vm_readv(getppid(), &here, 1, &there, 1, 0) >= 0 || errno != EPERM ? 4 : 0);
    }
    check_exits_with_zero(child);
    close_window(&w);
}

/* It is the first case. Some builds of Open MPI load libfabric themselves, so sockets are counted too. */
static void libfabric_is_opened_only_across_hosts(void) {
    connect_all_ranks();
    /* In a user namespace, shared memory has a socket too. */
    struct window local = open_window(SHARED, BYTES);
    close_window(&local);
    int mapped = mappings("libfabric.so"), sockets = descriptors("socket:", NULL);
    exercise_new_window(CREATE_MALLOC, BYTES);
    CHECK_EQUAL(descriptors("socket:", NULL) > sockets, on_several_hosts());
    CHECK(on_several_hosts() || mappings("libfabric.so") == mapped);
}

/* For MPI_Finalize: windows in no epoch, and in each kind of epoch with operations under way. */
static void leave_windows_open(enum flavor flavor) {
    enum { IDLE, FENCE, LOCK, LOCK_ALL, STATES };
    for (int state = IDLE; state < STATES; state++) {
        struct window w = open_window(flavor, 2 * MIB);
        if (state == IDLE) continue;
        if (state == FENCE) MPI_Win_fence(0, w.win);
        if (state == LOCK) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w.next, 0, w.win);
        if (state == LOCK_ALL) MPI_Win_lock_all(0, w.win);
        MPI_Put(zeroed(MIB), MIB, MPI_BYTE, w.next, at(&w, w.next, 0), MIB, MPI_BYTE, w.win);
        MPI_Get(zeroed(MIB), MIB, MPI_BYTE, w.next, at(&w, w.next, MIB), MIB, MPI_BYTE, w.win);
    }
}

int main(void) {
    start();
    RUN(libfabric_is_opened_only_across_hosts);
    RUN(alloc_mem_is_shareable_unless_switched_off);
    RUN_ON_EVERY_FLAVOR(fork_and_system);
    RUN(shared_memory_is_nameless_and_private);
    /* It needs root. */
    if (getenv("ONLY")) RUN(another_user_is_refused);
    RUN_ON_EVERY_FLAVOR(leave_windows_open);
    atexit(fork_at_exit);
    return finish();
}
