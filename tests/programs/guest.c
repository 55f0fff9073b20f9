/* rsrdma is a guest in the application's process: whatever that does with threads, signals, descriptors
 * and its environment goes on working. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "process.h"

/* ---- Thread-local data ---- */

/* As an OpenMP code has. glibc takes each thread's copy out of that thread's stack. */
static _Thread_local volatile char scratch[6 * MIB];

/* Rank 1 makes no MPI call, so its progress thread serves. A derived type takes that to its deepest. */
static void much_thread_local_data(void) {
    enum { COUNT = 50 * 1000 };
    scratch[sizeof scratch - 1] = 1;
    struct window w = open_window(CREATE_MALLOC, 2 * COUNT * sizeof(long));
    volatile long *done = (long *)w.base + 1;
    if (w.rank == 0) {
        long *data = new_pattern(COUNT * sizeof(long), 1), *found = zeroed(COUNT * sizeof(long));
        MPI_Datatype every_other;
        MPI_Type_vector(COUNT, 1, 2, MPI_LONG, &every_other);
        MPI_Type_commit(&every_other);
        usleep(100 * 1000); /* The target leaves MPI. */
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, w.win);
        MPI_Accumulate(data, COUNT, MPI_LONG, 1, 0, 1, every_other, MPI_SUM, w.win);
        MPI_Get_accumulate(data, COUNT, MPI_LONG, found, COUNT, MPI_LONG, 1, 0, 1, every_other, MPI_BXOR, w.win);
        MPI_Win_flush(1, w.win);
        MPI_Put(&(long){1}, 1, MPI_LONG, 1, sizeof(long), 1, MPI_LONG, w.win);
        MPI_Win_unlock(1, w.win);
        CHECK_BYTES(found, data, COUNT * sizeof(long));
        MPI_Type_free(&every_other);
        free(data);
        free(found);
    }
    while (w.rank == 1 && !*done) usleep(1000);
    close_window(&w);
}

/* ---- Faults ---- */

static volatile sig_atomic_t faults_of_other_threads;

static void *page_of(void *address) { return (void *)((uintptr_t)address & -(uintptr_t)getpagesize()); }

static void unprotect_page(int signal, siginfo_t *fault, void *context) {
    (void)signal, (void)context;
    faults_of_other_threads += gettid() != getpid();
    mprotect(page_of(fault->si_addr), 1, PROT_READ | PROT_WRITE);
}

/* As an incremental checkpointer tracks dirty pages. */
static void a_fault_handler_runs_on_the_progress_thread(void) {
    struct window w = open_window(CREATE_MALLOC, MIB);
    struct sigaction before, handler = {.sa_sigaction = unprotect_page, .sa_flags = SA_SIGINFO};
    const MPI_Aint middle = MIB - 128 * 1024;
    volatile long *cell = (long *)((char *)w.base + middle);
    sigaction(SIGSEGV, &handler, &before);
    if (w.rank == 1) CHECK(mprotect(page_of((void *)cell), 1, PROT_READ) == 0);
    MPI_Barrier(w.comm);
    if (w.rank == 0) {
        usleep(200 * 1000); /* The target leaves the barrier. */
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, w.win);
        MPI_Accumulate(&(long){7}, 1, MPI_LONG, 1, middle, 1, MPI_LONG, MPI_SUM, w.win);
        MPI_Win_unlock(1, w.win);
    }
    while (w.rank == 1 && *cell != 7) usleep(1000);
    CHECK_EQUAL(faults_of_other_threads, w.rank == 1);
    sigaction(SIGSEGV, &before, NULL);
    close_window(&w);
}

/* ---- The environment ---- */

/* While this is set, another thread might be reading the environment. */
static bool is_frozen;

/* These take the place of libc's for every library. */
#define GUARD(function, parameters, text, ...)                              \
    int function parameters {                                               \
        if (is_frozen) FAIL(#function "(%s) was called", text);             \
        return ((int(*) parameters)dlsym(RTLD_NEXT, #function))(__VA_ARGS__); \
    }
GUARD(setenv, (const char *name, const char *value, int replace), name, name, value, replace)
GUARD(unsetenv, (const char *name), name, name)
GUARD(putenv, (char *setting), setting, setting)

/* It is also when libfabric starts, which would spend most of its time on this file. */
FILE *fopen(const char *path, const char *mode) {
    if (is_frozen && strcmp(path, "/proc/kallsyms") == 0 && access("/sys/class/infiniband", F_OK) != 0) FAIL("%s was read", path);
    return ((__typeof__(fopen) *)dlsym(RTLD_NEXT, "fopen"))(path, mode);
}

static void the_environment_never_changes(void) {
    CHECK(dlsym(RTLD_DEFAULT, "setenv") == (void *)setenv && dlsym(RTLD_DEFAULT, "fopen") == (void *)fopen);
    CHECK(!getenv("UCX_MEM_EVENTS")); /* `rsrdma exec` sets it for itself. */
    is_frozen = true;
    for (enum flavor flavor = 0; flavor < FLAVORS; flavor++) exercise_new_window(flavor, MIB);
    is_frozen = false;
}

/* ---- Descriptors ---- */

static double seconds(struct timeval time) { return time.tv_sec + time.tv_usec / 1e6; }

/* On a busy machine a thread that spins gets little time too, but it still never goes to sleep. */
static void check_sleeps_for(int microseconds) {
    struct rusage start, end;
    getrusage(RUSAGE_SELF, &start);
    usleep(microseconds);
    getrusage(RUSAGE_SELF, &end);
    double used = seconds(end.ru_utime) + seconds(end.ru_stime) - seconds(start.ru_utime) - seconds(start.ru_stime);
    long sleeps = end.ru_nvcsw - start.ru_nvcsw;
    printf("the target used %.3f s of CPU, and slept %ld times\n", used, sleeps);
    CHECK(used < 0.25 * microseconds / 1e6 && used < 0.02 + sleeps * 200e-6);
}

/* The target cannot accept the origin's first connection. The operation must arrive once it can. */
static void a_target_without_descriptors_does_not_spin(void) {
    struct window w = open_window(CREATE_MALLOC, sizeof(long));
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    if (w.rank == 1) {
        int lowest_free = dup(STDERR_FILENO);
        close(lowest_free);
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){lowest_free, before.rlim_max}) == 0);
        CHECK(open("/dev/null", O_RDONLY) < 0);
    }
    MPI_Barrier(w.comm);
    if (w.rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, w.win);
        MPI_Accumulate(&(long){7}, 1, MPI_LONG, 1, 0, 1, MPI_LONG, MPI_SUM, w.win);
        MPI_Win_unlock(1, w.win);
    } else if (w.rank == 1) {
        check_sleeps_for(2000 * 1000);
        CHECK_EQUAL(*(volatile long *)w.base, on_several_hosts() ? 0 : 7);
        setrlimit(RLIMIT_NOFILE, &before);
        while (*(volatile long *)w.base != 7) usleep(1000);
    }
    close_window(&w);
}

int main(void) {
    start();
    connect_all_ranks();
    /* It needs the first connection, and the next case the first window. */
    if (getenv("ONLY")) RUN(a_target_without_descriptors_does_not_spin);
    RUN(the_environment_never_changes);
    RUN(much_thread_local_data);
    RUN(a_fault_handler_runs_on_the_progress_thread);
    return finish();
}
