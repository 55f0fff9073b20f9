/* A rank dies or is stopped, a link goes down, or a lock is held for too long. Each case needs ONLY. */
#include <signal.h>
#include <sys/mman.h>

#include "process.h"

#define CUT_SECONDS 2

/* The last rank dies holding locks on rank 0, with operations under way, while the others wait for those locks. */
static void killed(void) {
    struct window windows[] = {open_window(ALLOCATE, MIB), open_window(CREATE_MALLOC, MIB)};
    bool dies = world_rank == world_size - 1;
    for (int i = 0; dies && i < LENGTH(windows); i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, windows[i].win);
        write_and_read_back(windows[i].win, 0, 0, MIB);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (dies) {
        MPI_Put(zeroed(MIB), MIB, MPI_BYTE, 0, 0, MIB, MPI_BYTE, windows[1].win);
        puts("dying"), fflush(stdout);
        raise(SIGKILL);
    }
    MPI_Win win = windows[world_rank % LENGTH(windows)].win;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
    write_and_read_back(win, 0, 0, 8);
    FAIL("got the lock of a dead rank");
}

enum { MESSAGE = 8192 };
static void *unreadable;

static void stop_then_let_the_read_go_on(int signal) {
    (void)signal;
    raise(SIGSTOP);
    mprotect(unreadable, MESSAGE, PROT_READ);
}

/* Rank 2 stops while it copies an operand into rank 0's ring. Rank 1 goes round that ring many times, and only then
 * lets it continue. */
static void stopped_in_mid_message(void) {
    struct window w = open_window(CREATE_MALLOC, MESSAGE + MIB);
    pid_t sender = getpid();
    MPI_Bcast(&sender, 1, MPI_INT, 2, w.comm);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, w.win);
    if (w.rank == 2) {
        unreadable = mmap(NULL, MESSAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        fill_pattern(unreadable, MESSAGE, 2);
        CHECK(mprotect(unreadable, MESSAGE, PROT_NONE) == 0);
        signal(SIGSEGV, stop_then_let_the_read_go_on);
        MPI_Accumulate(unreadable, MESSAGE, MPI_BYTE, 0, 0, MESSAGE, MPI_BYTE, MPI_BXOR, w.win);
    } else if (w.rank == 1) {
        while (!is_stopped(sender)) usleep(1000);
        write_and_read_back(w.win, 0, MESSAGE, 8);
        write_and_read_back(w.win, 0, MESSAGE, MIB);
        CHECK(is_stopped(sender) && kill(sender, SIGCONT) == 0);
    }
    settle(&w);
    if (w.rank == 0) CHECK_BYTES(w.base, new_pattern(MESSAGE, 2), MESSAGE);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

/* Counts show a loss or a repeat, and tickets a reordering. */
static void count_across_a_cut(bool connected_before) {
    enum { ROUNDS = 300, COUNTS = 2000 };
    const MPI_Aint ticket = 0, counts = sizeof(int), bulk = counts + COUNTS * sizeof(int);
    struct window w = open_window(CREATE_MALLOC, bulk + MIB);
    int ones[COUNTS], tickets[ROUNDS];
    for (int i = 0; i < COUNTS; i++) ones[i] = 1;
    void *sent = new_pattern(MIB, w.rank), *expected = new_pattern(MIB, w.previous);

    double cut_at = 0;
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < ROUNDS; round++) {
        if (w.rank == 0 && round == (connected_before ? ROUNDS / 2 : 0)) {
            char command[128];
            snprintf(command, sizeof command, "test-hosts-link h1 0 down && { (sleep %d; test-hosts-link h1 0 up) & }", CUT_SECONDS);
            cut_at = MPI_Wtime();
            CHECK_EQUAL(system(command), 0);
        }
        /* Rank 1 must not be the one to connect. */
        if (w.rank == 1 && round == 0 && !connected_before) sleep(1);
        MPI_Fetch_and_op(ones, &tickets[round], MPI_INT, w.next, ticket, MPI_SUM, w.win);
        MPI_Accumulate(ones, COUNTS, MPI_INT, w.next, counts, COUNTS, MPI_INT, MPI_SUM, w.win);
        if (round == ROUNDS / 2) MPI_Put(sent, MIB, MPI_BYTE, w.next, bulk, MIB, MPI_BYTE, w.win);
        if (round == 0 && connected_before) MPI_Win_flush(w.next, w.win);
    }
    MPI_Win_flush(w.next, w.win);
    CHECK(w.rank != 0 || MPI_Wtime() - cut_at >= CUT_SECONDS);
    settle(&w);

    for (int round = 0; round < ROUNDS; round++) CHECK_EQUAL(tickets[round], round);
    for (int i = 0; i < 1 + COUNTS; i++) CHECK_EQUAL(((int *)w.base)[i], ROUNDS);
    CHECK_BYTES((char *)w.base + bulk, expected, MIB);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void link_cut(void) { count_across_a_cut(true); }
static void link_cut_before_first_use(void) { count_across_a_cut(false); }

/* The warnings in the file LOG, which is the stderr of all ranks. */
static int logged_warnings(void) {
    FILE *log = fopen(getenv("LOG"), "r");
    CHECK(log != NULL);
    int lines = 0;
    for (char line[512]; fgets(line, sizeof line, log);) lines += strstr(line, "still waiting") != NULL;
    fclose(log);
    return lines;
}

/* Rank 0 keeps its own lock, which all others want: until they have given up, or have said so and could again. */
static void stall(void) {
    bool is_error = parameter_is("OMPI_MCA_osc_rsrdma_stall_is_error", "1");
    struct window w = open_window(ALLOCATE, sizeof(int));
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    if (w.rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
    MPI_Barrier(w.comm);

    if (w.rank != 0) {
        int one = 1, error = MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        if (!error) error = MPI_Accumulate(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, w.win);
        if (!error) error = MPI_Win_unlock(0, w.win);
        CHECK_CLASS(error, is_error ? MPI_ERR_OTHER : MPI_SUCCESS);
    } else if (!is_error) {
        while (logged_warnings() < w.size - 1) usleep(10 * 1000);
        usleep(1500 * 1000);
        MPI_Win_unlock(0, w.win);
    }
    MPI_Barrier(w.comm);
    if (w.rank == 0) CHECK_EQUAL(*(volatile int *)w.base, is_error ? 0 : w.size - 1);
    if (!is_error) close_window(&w);
}

int main(void) {
    start();
    CHECK(getenv("ONLY") != NULL);
    connect_all_ranks();
    RUN(killed);
    RUN(stopped_in_mid_message);
    RUN(link_cut);
    RUN(link_cut_before_first_use);
    RUN(stall);
    return finish();
}
