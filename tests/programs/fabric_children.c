/* A child gets none of the descriptors that libfabric opened for a window, and all that the program means it to have.
 *
 * Run with the argument "report", it is such a child, and ends with the number of its descriptors as its status. */
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "process.h"

static char program[PATH_MAX], command[PATH_MAX + 32];

static int status_of(int status) {
    CHECK(WIFEXITED(status));
    return WEXITSTATUS(status);
}

static int await(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return status_of(status);
}

static int by_system(void) { return status_of(system(command)); }
static int by_popen(void) { return status_of(pclose(popen(command, "r"))); }

static int by_spawn(void) {
    pid_t child;
    CHECK(posix_spawn(&child, program, NULL, NULL, (char *[]){program, "report", NULL}, environ) == 0);
    return await(child);
}

/* Without an exec, a child also keeps what is only marked close-on-exec. Of those, just the sockets count. */
static int by_fork(void) {
    pid_t child = fork();
    if (child == 0) _exit(descriptors("socket:", NULL));
    return await(child);
}

static const struct { const char *name; int (*count)(void); } ways[] = {
    {"system", by_system}, {"popen", by_popen}, {"posix_spawn", by_spawn}, {"fork", by_fork}};
static int at_start[LENGTH(ways)];

static void check_children_get(int more) {
    for (int way = 0; way < LENGTH(ways); way++) {
        int found = ways[way].count() - at_start[way];
        if (found != more) FAIL("a child of %s has %d more descriptors than at the start, not %d", ways[way].name, found, more);
    }
}

/* Rank 0 connects to each rank in turn, which accepts while it is outside MPI. */
static void connections_stay_with_the_parent(void) {
    int sockets = descriptors("socket:", NULL);
    struct window w = open_window(CREATE_MALLOC, sizeof(long));
    check_children_get(0);
    /* It is opened between libfabric's, and must be left alone. */
    int own = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(own >= 0);
    for (int target = 1; target < w.size; target++) {
        MPI_Barrier(w.comm);
        if (w.rank == 0) {
            MPI_Win_lock(MPI_LOCK_SHARED, target, 0, w.win);
            MPI_Put(&(long){7}, 1, MPI_LONG, target, 0, 1, MPI_LONG, w.win);
            MPI_Win_unlock(target, w.win);
        }
        while (w.rank == target && *(volatile long *)w.base != 7) usleep(1000);
        check_children_get(1);
    }
    CHECK(descriptors("socket:", NULL) > sockets + 1);
    MPI_Barrier(w.comm);
    exercise(&w);
    close(own);
    close_window(&w);
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "report") == 0) return descriptors("", NULL);
    CHECK(realpath(argv[0], program) != NULL);
    snprintf(command, sizeof command, "exec '%s' report", program);
    start();
    connect_all_ranks();
    for (int way = 0; way < LENGTH(ways); way++) at_start[way] = ways[way].count();
    RUN(connections_stay_with_the_parent);
    return finish();
}
