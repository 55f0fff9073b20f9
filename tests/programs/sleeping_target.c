/* While bulk data comes, the target's helper thread polls without a pause, even if the provider gives it no event.
 * Afterwards it sleeps again.
 *
 * The checks are on how often the helper sleeps. Rank 0 also prints its times beside those for a target inside MPI. */
#include <glob.h>
#include <limits.h>
#include <unistd.h>

#include "support.h"

enum { BYTES = 4 << 20, DONE = BYTES, ROUNDS = 7 };

/* A helper that slept between polls would do so hundreds of times for this much data. */
enum { FEW_SLEEPS = 10 };

static void find_helper(char *status, size_t room) {
    glob_t names;
    CHECK(glob("/proc/self/task/*/comm", 0, NULL, &names) == 0);
    *status = 0;
    for (size_t i = 0; i < names.gl_pathc; i++) {
        char name[32] = "", *path = names.gl_pathv[i];
        FILE *file = fopen(path, "r");
        if (file && fscanf(file, "%31s", name) == 1 && strcmp(name, "rsrdma-helper") == 0)
            snprintf(status, room, "%.*sstatus", (int)(strlen(path) - strlen("comm")), path);
        if (file) fclose(file);
    }
    globfree(&names);
    CHECK(*status);
}

static long sleeps_of(const char *status) {
    char line[256];
    long sleeps = -1;
    FILE *file = fopen(status, "r");
    CHECK(file != NULL);
    while (fgets(line, sizeof line, file)) sscanf(line, "voluntary_ctxt_switches: %ld", &sleeps);
    fclose(file);
    CHECK(sleeps >= 0);
    return sleeps;
}

static int compare(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *values) {
    qsort(values, ROUNDS, sizeof *values, compare);
    return values[ROUNDS / 2];
}

static void put_and_get(const struct window *w, char value, double *put_time, double *get_time) {
    static char data[BYTES], back[BYTES];
    memset(data, value, BYTES), memset(back, 0, BYTES);
    usleep(3000); /* for the helper to fall asleep */
    double start = MPI_Wtime();
    MPI_Put(data, BYTES, MPI_BYTE, 1, 0, BYTES, MPI_BYTE, w->win);
    MPI_Win_flush(1, w->win);
    *put_time = MPI_Wtime() - start;
    usleep(3000);
    start = MPI_Wtime();
    MPI_Get(back, BYTES, MPI_BYTE, 1, 0, BYTES, MPI_BYTE, w->win);
    MPI_Win_flush(1, w->win);
    *get_time = MPI_Wtime() - start;
    CHECK_BYTES(back, data, BYTES);
    MPI_Put(&value, 1, MPI_BYTE, 1, DONE, 1, MPI_BYTE, w->win);
    MPI_Win_flush(1, w->win);
}

/* Stays out of MPI for a round. Returns the helper's sleeps while the middle of the put came. */
static long sleep_through(volatile char *memory, char value, const char *helper) {
    while (memory[BYTES / 8] != value) usleep(500);
    long before = sleeps_of(helper), during = before;
    /* A sample counts only if the put was still under way after it. */
    for (long sample = before; memory[BYTES - BYTES / 8] != value; usleep(500), sample = sleeps_of(helper)) during = sample;
    while (memory[DONE] != value) usleep(500);
    return during - before;
}

static void the_helper_stays_awake_for_bulk_data(void) {
    struct window w = open_window(CREATE_MALLOC, BYTES + 1);
    char helper[PATH_MAX];
    find_helper(helper, sizeof helper);
    double puts[2][ROUNDS], gets[2][ROUNDS], sleeps[ROUNDS];
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < ROUNDS; round++) {
        for (int is_asleep = 0; is_asleep < 2; is_asleep++) {
            char value = 1 + 2 * round + is_asleep;
            if (w.rank == 0) put_and_get(&w, value, &puts[is_asleep][round], &gets[is_asleep][round]);
            else if (is_asleep) sleeps[round] = sleep_through(w.base, value, helper);
            MPI_Barrier(w.comm);
        }
    }
    MPI_Win_unlock_all(w.win);
    if (w.rank == 0)
        printf("4 MiB, median ms to a polling and a sleeping target: put %.1f and %.1f, get %.1f and %.1f\n", median(puts[0]) * 1e3,
               median(puts[1]) * 1e3, median(gets[0]) * 1e3, median(gets[1]) * 1e3);
    else if (median(sleeps) > FEW_SLEEPS)
        FAIL("the helper slept %.0f times during a put", median(sleeps));
    close_window(&w);
}

static bool is_running(const char *status) {
    char line[256], state = 0;
    FILE *file = fopen(status, "r");
    CHECK(file != NULL);
    while (fgets(line, sizeof line, file)) sscanf(line, "State: %c", &state);
    fclose(file);
    CHECK(state != 0);
    return state == 'R';
}

/* A helper that spins is never seen asleep, however little CPU it gets. */
static void the_helper_sleeps_when_traffic_has_ended(void) {
    enum { SAMPLES = 5000, ENOUGH = 50 };
    struct window w = open_window(CREATE_MALLOC, sizeof(int));
    char helper[PATH_MAX];
    find_helper(helper, sizeof helper);
    MPI_Win_fence(0, w.win);
    MPI_Accumulate(&(int){7}, 1, MPI_INT, w.next, 0, 1, MPI_INT, MPI_SUM, w.win);
    MPI_Win_fence(0, w.win);
    CHECK_EQUAL(*(int *)w.base, 7);
    int asleep = 0;
    for (int sample = 0; sample < SAMPLES && asleep < ENOUGH; sample++) usleep(1000), asleep += !is_running(helper);
    CHECK_EQUAL(asleep, ENOUGH);
    close_window(&w);
}

int main(void) {
    start();
    CHECK(world_size == 2 && host_of[0] != host_of[1]);
    RUN(the_helper_stays_awake_for_bulk_data);
    RUN(the_helper_sleeps_when_traffic_has_ended);
    return finish();
}
