/* The helper thread serves peers while the application stays out of MPI, and is otherwise not noticed. */
#include <glob.h>
#include <signal.h>
#include <sys/uio.h>

#include "process.h"

static bool has_helper(void) { return !parameter_is("OMPI_MCA_osc_rsrdma_helper_thread", "0"); }

/* How many helpers there are, and for how many nanoseconds they have run. */
static int helpers(long long *run_time) {
    glob_t threads;
    int count = 0;
    CHECK(glob("/proc/self/task/*", 0, NULL, &threads) == 0);
    *run_time = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char words[2][64] = {"", ""};
        for (int file = 0; file < 2; file++) {
            char path[PATH_MAX];
            snprintf(path, sizeof path, "%s/%s", threads.gl_pathv[i], file ? "schedstat" : "comm");
            FILE *stream = fopen(path, "r");
            CHECK(stream != NULL && fscanf(stream, "%63s", words[file]) == 1);
            fclose(stream);
        }
        if (strcmp(words[0], "rsrdma-helper") == 0) count++, *run_time += atoll(words[1]);
    }
    globfree(&threads);
    return count;
}

/* ---- Serving ---- */

enum { DONE = 0, COUNTER = 8, DATA = 64 };

static void use_every_operation(const struct window *w, int target, int lock_kind, int bytes) {
    int64_t one = 1, before, swapped, after;
    MPI_Win_lock(lock_kind, target, 0, w->win);
    write_and_read_back(w->win, target, at(w, target, DATA), bytes);
    MPI_Fetch_and_op(&one, &before, MPI_INT64_T, target, at(w, target, COUNTER), MPI_SUM, w->win);
    MPI_Win_flush(target, w->win);
    int64_t expected = before + 1, replacement = before + 10;
    MPI_Compare_and_swap(&replacement, &expected, &swapped, MPI_INT64_T, target, at(w, target, COUNTER), w->win);
    MPI_Request request;
    MPI_Rget_accumulate(NULL, 0, MPI_INT64_T, &after, 1, MPI_INT64_T, target, at(w, target, COUNTER), 1, MPI_INT64_T,
                        MPI_NO_OP, w->win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_unlock(target, w->win);
    CHECK_EQUAL(swapped, expected);
    CHECK_EQUAL(after, replacement);
}

/* Rank 0 works on each other rank, and sets a flag there last. Until it sees the flag, a target makes no MPI
 * call at all, unless it has no helper and its memory is not mapped. */
static void a_target_outside_mpi_is_served(enum flavor flavor) {
    struct window w = open_window(flavor, DATA + BULK);
    if (w.rank == 0) {
        for (int target = 1; target < w.size; target++) {
            use_every_operation(&w, target, MPI_LOCK_EXCLUSIVE, 8);
            /* Time for the helper to fall asleep again. */
            usleep(2000);
            use_every_operation(&w, target, MPI_LOCK_SHARED, flavor == CREATE_MALLOC ? BULK : 100000);
            MPI_Win_lock(MPI_LOCK_SHARED, target, 0, w.win);
            MPI_Put(&(char){1}, 1, MPI_CHAR, target, at(&w, target, DONE), 1, MPI_CHAR, w.win);
            MPI_Win_unlock(target, w.win);
        }
    } else {
        bool must_poll = !has_helper() && !is_mapped(&w, 0);
        for (int found; !((volatile char *)w.base)[DONE];)
            must_poll ? MPI_Iprobe(0, 0, w.comm, &found, MPI_STATUS_IGNORE) : usleep(1000);
    }
    close_window(&w);
}

/* Only cross-memory attach can complete this put. */
static void bulk_data_needs_no_helper_on_one_host(void) {
    struct window w = open_window_on(host_comm, CREATE_MALLOC, BULK, MPI_INFO_NULL);
    char *data = zeroed(BULK);
    data[BULK - 1] = 1;
    struct { pid_t pid; struct iovec data; } theirs = {getpid(), {w.base, 1}};
    MPI_Bcast(&theirs, sizeof theirs, MPI_BYTE, 1, w.comm);
    if (w.rank == 0) {
        if (syscall(SYS_process_vm_readv, theirs.pid, &(struct iovec){data, 1}, 1, &theirs.data, 1, 0) != 1)
            FAIL("this case needs cross-memory attach");
        MPI_Win_lock(MPI_LOCK_SHARED, 1, MPI_MODE_NOCHECK, w.win);
        MPI_Put(data, BULK, MPI_CHAR, 1, 0, BULK, MPI_CHAR, w.win);
        MPI_Win_unlock(1, w.win);
    }
    while (w.rank == 1 && !((volatile char *)w.base)[BULK - 1]) usleep(1000);
    free(data);
    close_window(&w);
}

/* ---- Keeping out of the way ---- */

static volatile sig_atomic_t deliveries;
static void count_delivery(int signal) { deliveries += signal == SIGUSR1; }

static void mask_signal(int how) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    pthread_sigmask(how, &set, NULL);
}

/* The kernel hands a signal to any thread that does not block it, so it must stay pending. */
static void no_thread_takes_a_signal(void) {
    signal(SIGUSR1, count_delivery);
    exercise_new_window(CREATE_MALLOC, 1000);
    mask_signal(SIG_BLOCK);
    kill(getpid(), SIGUSR1);
    usleep(50 * 1000);
    CHECK_EQUAL(deliveries, 0);
    mask_signal(SIG_UNBLOCK);
    CHECK_EQUAL(deliveries, 1);
}

/* It counts time on a core, which a busy machine does not lengthen. */
static void an_idle_helper_sleeps(void) {
    const int idle_microseconds = 400 * 1000;
    struct window w = open_window(CREATE_MALLOC, 1000);
    exercise(&w);
    usleep(50 * 1000);
    long long before, after;
    CHECK_EQUAL(helpers(&before) > 0, has_helper());
    usleep(idle_microseconds);
    helpers(&after);
    if ((after - before) / 1000 > idle_microseconds / 100) FAIL("the helpers ran for %lld ns", after - before);
    close_window(&w);
}

int main(void) {
    /* Open MPI's own threads inherit this mask. Ours start later. */
    mask_signal(SIG_BLOCK);
    start_with(getenv("THREAD_MULTIPLE") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    mask_signal(SIG_UNBLOCK);

    RUN(no_thread_takes_a_signal);
    RUN_ON_EVERY_FLAVOR(a_target_outside_mpi_is_served);
    if (!has_helper()) RUN(bulk_data_needs_no_helper_on_one_host);
    RUN(an_idle_helper_sleeps);
    return finish();
}
