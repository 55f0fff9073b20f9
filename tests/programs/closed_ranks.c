/* Ranks share memory although the kernel keeps them out of each other's /proc/PID/fd.
 *
 * With NOT_DUMPABLE set they see to that themselves. Otherwise each must be in a user namespace of its own. */
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "blocks.h"

static void stop_being_dumpable(void) {
    /* Root could open any process. */
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    CHECK(syscall(SYS_capset, &header, none) == 0);
    CHECK(prctl(PR_SET_DUMPABLE, 0) == 0);
}

static void the_first_rank_of_the_host_is_closed(void) {
    int first = getpid();
    char path[64];
    MPI_Bcast(&first, 1, MPI_INT, 0, host_comm);
    snprintf(path, sizeof path, "/proc/%d/fd/0", first);
    CHECK(world_rank == host_of[world_rank] || (open(path, O_PATH) < 0 && errno == EACCES));
}

static void windows_take_their_usual_paths(enum flavor flavor) { exercise_new_window(flavor, BULK); }

static void a_shared_window_is_loaded_from(void) {
    struct window w = open_window(SHARED, sizeof(int));
    MPI_Aint bytes;
    int unit, *theirs;
    MPI_Win_shared_query(w.win, w.next, &bytes, &unit, &theirs);
    *(int *)w.base = 42 + w.rank;
    MPI_Win_fence(0, w.win);
    CHECK_EQUAL(*theirs, 42 + w.next);
    close_window(&w);
}

static int sockets_of_ours(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++) {
        struct sockaddr_un name = {0};
        getsockname(descriptor, (struct sockaddr *)&name, &(socklen_t){sizeof name});
        count += name.sun_family == AF_UNIX && strncmp(name.sun_path + 1, "rsrdma-", 7) == 0;
    }
    return count;
}

static void a_child_has_none_of_our_sockets(void) {
    CHECK(sockets_of_ours() > 0);
    pid_t child = fork();
    if (child == 0) _exit(sockets_of_ours());
    CHECK_EQUAL(status_of(child), 0);
    exercise_new_window(ALLOCATE, 40 * MIB);
}

int main(void) {
    if (getenv("NOT_DUMPABLE")) stop_being_dumpable();
    start();
    RUN(the_first_rank_of_the_host_is_closed);
    RUN(a_shared_window_is_loaded_from);
    RUN_ON_EVERY_FLAVOR(windows_take_their_usual_paths);
    RUN(a_child_has_none_of_our_sockets);
    return finish();
}
