/* On a NIC with a low `ulimit -l`, windows that cannot be registered still work, after one warning. */
#include <linux/capability.h>
#include <sys/resource.h>

#include "process.h"

/* It leaves the transport room for its own buffers. */
#define LIMIT (48 * MIB)

static void limit_locked_memory(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    CHECK(syscall(SYS_capget, &header, sets) == 0);
    sets[0].effective &= ~(1u << CAP_IPC_LOCK);
    CHECK(syscall(SYS_capset, &header, sets) == 0);
    CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){LIMIT, LIMIT}) == 0);
}

static void beyond_the_limit(enum flavor flavor) {
    if (flavor == SHARED) return;
    struct window w = open_window(flavor, LIMIT + MIB);
    MPI_Win_lock_all(0, w.win);
    for (int bytes = 8; bytes <= (int)MIB; bytes *= 32) write_and_read_back(w.win, w.next, at(&w, w.next, 0), bytes);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

int main(void) {
    limit_locked_memory();
    start();
    FILE *said = tmpfile();
    int terminal = dup(STDERR_FILENO), warnings = 0;
    CHECK(said && dup2(fileno(said), STDERR_FILENO) >= 0);
    RUN_ON_EVERY_FLAVOR(beyond_the_limit);
    dup2(terminal, STDERR_FILENO);
    rewind(said);
    for (char line[1024]; fgets(line, sizeof line, said); fputs(line, stderr)) warnings += strstr(line, "ulimit -l") != NULL;
    CHECK_EQUAL(warnings, 1);
    return finish();
}
