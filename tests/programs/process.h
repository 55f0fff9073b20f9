/* What the fault tests share: looking at this process, restricting it, and traffic that checks itself. */
#ifndef PROCESS_H
#define PROCESS_H

#include <dirent.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support.h"

#define MIB ((size_t)1 << 20)

/* Large enough for RDMA on every path. */
#define BULK (9 * MIB)

/* ---- Looking ---- */

/* A field of /proc/self/status, such as "VmRSS:", in bytes. */
static inline long long status_bytes(const char *field) {
    char line[256];
    long long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status != NULL);
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0) kib = atoll(line + strlen(field));
    fclose(status);
    CHECK(kib >= 0);
    return kib * 1024;
}

/* How many mappings have `text` in their line of /proc/self/maps. */
static inline int mappings(const char *text) {
    char line[PATH_MAX + 128];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps != NULL);
    while (fgets(line, sizeof line, maps)) count += strstr(line, text) != NULL;
    fclose(maps);
    return count;
}

/* How many addresses those mappings take. */
static inline long long mapped_bytes(const char *text) {
    char line[PATH_MAX + 128];
    unsigned long long start, end, bytes = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps != NULL);
    while (fgets(line, sizeof line, maps))
        if (strstr(line, text) && sscanf(line, "%llx-%llx", &start, &end) == 2) bytes += end - start;
    fclose(maps);
    return bytes;
}

/* How many descriptors have `text` in the name of their file. `last`, if given, gets one of them. */
static inline int descriptors(const char *text, int *last) {
    int count = 0;
    DIR *directory = opendir("/proc/self/fd");
    CHECK(directory != NULL);
    for (struct dirent *entry; (entry = readdir(directory));) {
        char name[PATH_MAX] = "";
        if (readlinkat(dirfd(directory), entry->d_name, name, sizeof name - 1) < 0 || !strstr(name, text)) continue;
        count++;
        if (last) *last = atoi(entry->d_name);
    }
    closedir(directory);
    return count;
}

static inline bool on_several_hosts(void) { return host_of[world_size - 1] != host_of[0]; }

static inline bool is_mapped(const struct window *w, int peer) {
    return strcmp(RSRDMA_Win_path(w->win, peer), "mapped") == 0;
}

static inline bool is_stopped(pid_t process) {
    char path[64], state;
    snprintf(path, sizeof path, "/proc/%d/stat", process);
    FILE *status = fopen(path, "r");
    CHECK(status && fscanf(status, "%*d %*s %c", &state) == 1);
    fclose(status);
    return state == 'T';
}

/* ---- Restricting ---- */

/* Stops another rank's process, until it gets SIGCONT. */
static inline void stop_process(pid_t process) {
    kill(process, SIGSTOP);
    while (!is_stopped(process)) usleep(100);
}

/* For good, in the calling thread and those that it starts: two system calls get one verdict, the rest another. */
static inline void filter_calls(int first, int second, uint32_t verdict, uint32_t otherwise) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, first, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, second, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, otherwise),
        BPF_STMT(BPF_RET | BPF_K, verdict),
    };
    struct sock_fprog program = {LENGTH(code), code};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

/* Collective. Open MPI connects on first use, and should not be the one to run into a limit. */
static inline void connect_all_ranks(void) {
    for (int step = 1; step < world_size; step++) {
        char out = 0, in;
        MPI_Sendrecv(&out, 1, MPI_CHAR, (world_rank + step) % world_size, 0, &in, 1, MPI_CHAR,
                     (world_rank + world_size - step) % world_size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

/* Collective. The call failed on every rank or on none; says whether it succeeded. */
static inline bool all_or_none(int error) {
    int failed = error != MPI_SUCCESS, failures;
    MPI_Allreduce(&failed, &failures, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (failures != 0 && failures != world_size) FAIL("the call failed on %d of %d ranks", failures, world_size);
    return !failed;
}

/* ---- Traffic ---- */

/* Inside a passive epoch: a put, an accumulate and a get of `bytes` at `displacement`, whose result is checked. */
static inline void write_and_read_back(MPI_Win win, int target, MPI_Aint displacement, int bytes) {
    static uint64_t seed;
    unsigned char *data = new_pattern(bytes, ++seed), *mask = new_pattern(bytes, ++seed), *found = zeroed(bytes);
    MPI_Put(data, bytes, MPI_BYTE, target, displacement, bytes, MPI_BYTE, win);
    MPI_Win_flush(target, win);
    MPI_Accumulate(mask, bytes, MPI_BYTE, target, displacement, bytes, MPI_BYTE, MPI_BXOR, win);
    MPI_Win_flush(target, win);
    MPI_Get(found, bytes, MPI_BYTE, target, displacement, bytes, MPI_BYTE, win);
    MPI_Win_flush(target, win);
    for (int i = 0; i < bytes; i++) data[i] ^= mask[i];
    CHECK_BYTES(found, data, bytes);
    free(data);
    free(mask);
    free(found);
}

/* Collective, in no epoch: each rank works on all of the next one's part. */
static inline void exercise(const struct window *w) {
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w->next, 0, w->win);
    write_and_read_back(w->win, w->next, at(w, w->next, 0), w->parts[w->next].bytes);
    MPI_Win_unlock(w->next, w->win);
    MPI_Barrier(w->comm);
}

static inline void exercise_new_window(enum flavor flavor, size_t bytes) {
    struct window w = open_window(flavor, bytes);
    exercise(&w);
    close_window(&w);
}

#endif
