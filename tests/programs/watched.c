/* A program must not notice that the checker has closed its pages, or taken its signals. */
#include "races.h"

#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>

#define BYTES (128 << 10)

static struct window w;

/* Each barrier has all pages closed anew. */
static char *closed(size_t offset) {
    MPI_Barrier(w.comm);
    return (char *)w.base + offset;
}

static void system_calls(void) {
    char *pattern = new_pattern(20000, 1);
    int *ends = (int *)closed(0);
    CHECK_EQUAL(pipe(ends), 0);
    memcpy(closed(100), pattern, 20000);
    CHECK_EQUAL(write(ends[1], closed(100), 20000), 20000);
    struct pollfd *ready = (struct pollfd *)closed(32);
    *ready = (struct pollfd){ends[0], POLLIN, 0};
    CHECK_EQUAL(poll(ready, 1, -1), 1);
    struct iovec halves[] = {{closed(40000), 10000}, {closed(50000), 10000}};
    CHECK_EQUAL(readv(ends[0], halves, 2), 20000);
    CHECK_BYTES(closed(40000), pattern, 20000);
    CHECK_EQUAL(write(ends[1], (void *)8, 1 + sink), -1);
    close(ends[0]), close(ends[1]);
    free(pattern);
}

static void children(void) {
    char *command = strcpy(closed(0), "exit 7");
    CHECK_EQUAL(WEXITSTATUS(system(command)), 7);
    pid_t child = fork();
    if (child == 0) _exit(command[5] - '0');
    int *status = (int *)closed(64);
    CHECK_EQUAL(waitpid(child, status, 0), child);
    CHECK_EQUAL(WEXITSTATUS(*status), 7);
}

static sigjmp_buf escape;
static void on_fault(int signal) { siglongjmp(escape, signal); }
static void on_alarm(int signal) { INTS(w)[0] = signal; }

static void signals(void) {
    struct sigaction before, found, action = {.sa_handler = on_fault};
    sigset_t all, usual;
    sigfillset(&all), sigfillset(&action.sa_mask);
    sigaction(SIGSEGV, &action, &before);
    sigaction(SIGSEGV, NULL, &found);
    CHECK(found.sa_handler == on_fault);
    volatile char *forbidden = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *closed(0) = 0;
    if (sigsetjmp(escape, 1) == 0) *forbidden = 1, FAIL("the fault is lost");
    sigaction(SIGSEGV, &before, NULL);

    /* The handler interrupts a wait while this frame's page is closed. */
    int got;
    action.sa_handler = on_alarm;
    sigaction(SIGALRM, &action, NULL);
    pthread_sigmask(SIG_BLOCK, &all, &usual);
    pthread_kill(pthread_self(), SIGALRM);
    CHECK_EQUAL(*closed(0), 0);
    GET(w, &got, w.rank, 1);
    sigdelset(&all, SIGALRM);
    sigsuspend(&all);
    CHECK_EQUAL(INTS(w)[0], SIGALRM);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    MPI_Win_flush_all(w.win);
}

static void *count(void *unused) {
    for (int i = 0; i < 200; i++) __atomic_fetch_add((int *)w.base + 1024, 1, __ATOMIC_RELAXED);
    return unused;
}

static void *sleep_for_ever(void *unused) {
    CHECK_EQUAL(sleep(1000), 0);
    return unused;
}

static void threads(void) {
    pthread_t sleeper, counters[3];
    void *result;
    *(int *)closed(4096) = 0;
    pthread_create(&sleeper, NULL, sleep_for_ever, NULL);
    for (int i = 0; i < LENGTH(counters); i++) pthread_create(&counters[i], NULL, count, NULL);
    for (int i = 0; i < LENGTH(counters); i++) pthread_join(counters[i], NULL);
    CHECK_EQUAL(INTS(w)[1024], 600);
    pthread_cancel(sleeper);
    pthread_join(sleeper, &result);
    CHECK(result == PTHREAD_CANCELED);
}

static void *spin(void *stop) {
    while (!__atomic_load_n((int *)stop, __ATOMIC_RELAXED)) continue;
    return stop;
}

/* Each access pauses the other threads, which are still in their last pause. */
static void threads_that_are_paused_without_end(void) {
    static int stop;
    pthread_t spinners[3];
    volatile int *word = (int *)closed(4096);
    *word = 0;
    for (int i = 0; i < LENGTH(spinners); i++) pthread_create(&spinners[i], NULL, spin, &stop);
    for (int i = 0; i < 2000; i++) ++*word;
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < LENGTH(spinners); i++) pthread_join(spinners[i], NULL);
    CHECK_EQUAL(*word, 2000);
}

/* MPI copies these by cross-memory attach, or hands them to a socket. */
static void long_messages(void) {
    MPI_Request requests[2];
    fill_pattern(closed(0), BYTES / 2, w.rank);
    MPI_Isend(closed(0), BYTES / 2, MPI_BYTE, w.next, 0, w.comm, &requests[0]);
    MPI_Irecv(closed(BYTES / 2), BYTES / 2, MPI_BYTE, w.previous, 0, w.comm, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    char *expected = new_pattern(BYTES / 2, w.previous);
    CHECK_BYTES(closed(BYTES / 2), expected, BYTES / 2);
    free(expected);
}

int main(void) {
    start_with(MPI_THREAD_FUNNELED);
    w = open_window(CREATE_MALLOC, BYTES);
    MPI_Win_lock_all(0, w.win);
    RUN(system_calls);
    RUN(children);
    RUN(signals);
    RUN(threads);
    RUN(threads_that_are_paused_without_end);
    RUN(long_messages);
    close_locked(&w);
    return finish();
}
