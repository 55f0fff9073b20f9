/* habits NAME [cured]: a program with one costly habit, or the same work without it. */
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "gpu.h"

enum { TIMES = 3000 };
static bool is_cured;
static long one = 1;

static void work_for(long microseconds) { nanosleep(&(struct timespec){0, 1000 * microseconds}, NULL); }

static void round_trip(struct window *w) {
    MPI_Win_lock_all(0, w->win);
    for (int i = 0; i < TIMES; i++) {
        MPI_Accumulate(&one, 1, MPI_LONG, w->next, 0, 1, MPI_LONG, MPI_SUM, w->win);
        if (!is_cured) MPI_Win_flush(w->next, w->win);
    }
    MPI_Win_unlock_all(w->win);
}

static void rebuilt_datatype(struct window *w) {
    MPI_Datatype column = MPI_DATATYPE_NULL;
    MPI_Win_lock_all(0, w->win);
    for (int i = 0; i < 20 * TIMES; i++) {
        if (column == MPI_DATATYPE_NULL) MPI_Type_vector(8, 1, 2, MPI_CHAR, &column), MPI_Type_commit(&column);
        MPI_Put(&one, 8, MPI_CHAR, w->next, 0, 1, column, w->win);
        if (!is_cured) MPI_Type_free(&column);
    }
    MPI_Win_unlock_all(w->win);
}

static void one_by_one(struct window *w) {
    static MPI_Aint indices[TIMES];
    static long ones[TIMES];
    for (int i = 0; i < TIMES; i++) indices[i] = i % (8 * w->size), ones[i] = 1;
    MPI_Win_lock_all(0, w->win);
    for (int round = 0; round < 20; round++) {
        if (is_cured) OK(RSRDMA_Accumulate_indexed(ones, TIMES, NULL, indices, 1, MPI_LONG, MPI_SUM, w->win));
        for (int i = 0; i < TIMES && !is_cured; i++) MPI_Accumulate(&one, 1, MPI_LONG, indices[i] / 8, indices[i] % 8 * 8, 1, MPI_LONG, MPI_SUM, w->win);
        MPI_Win_flush_all(w->win);
    }
    MPI_Win_unlock_all(w->win);
}

static void private_memory(struct window *w) {
    MPI_Win_lock_all(0, w->win);
    for (int i = 0; i < 50 * TIMES; i++) MPI_Accumulate(&one, 1, MPI_LONG, w->next, 0, 1, MPI_LONG, MPI_SUM, w->win);
    MPI_Win_unlock_all(w->win);
}

static void hot_lock(struct window *w) {
    for (int i = 0; i < 100; i++) {
        MPI_Win_lock(is_cured ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, 0, 0, w->win);
        MPI_Accumulate(&one, 1, MPI_LONG, 0, 0, 1, MPI_LONG, MPI_SUM, w->win);
        MPI_Win_flush(0, w->win);
        work_for(1000);
        MPI_Win_unlock(0, w->win);
    }
}

static void overloaded_target(struct window *w) {
    MPI_Win_lock_all(0, w->win);
    for (int i = 0; i < 50 * TIMES; i++) MPI_Accumulate(&one, 1, MPI_LONG, is_cured ? i % w->size : 0, 0, 1, MPI_LONG, MPI_SUM, w->win);
    MPI_Win_unlock_all(w->win);
}

static void late_rank(struct window *w) {
    for (int i = 0; i < 10; i++) {
        work_for(is_cured || w->rank == 1 ? 60000 : 0);
        MPI_Win_fence(0, w->win);
    }
}

static void remade_window(struct window *w) {
    for (int i = 0; i < 50; i++) {
        struct window step = is_cured ? *w : open_window(ALLOCATE, 64);
        MPI_Win_fence(0, step.win);
        MPI_Put(&one, 1, MPI_LONG, step.next, 0, 1, MPI_LONG, step.win);
        MPI_Win_fence(0, step.win);
        if (!is_cured) close_window(&step);
    }
}

/* These reach a neighbour by more than loads and stores, and would on any memory. */
static void add_from(const long *operand, struct window *w) {
    MPI_Win_lock_all(0, w->win);
    for (int i = 0; i < TIMES; i++) MPI_Accumulate(operand, 1, MPI_LONG, w->next, at(w, w->next, 0), 1, MPI_LONG, MPI_SUM, w->win);
    MPI_Win_unlock_all(w->win);
}

static void device_buffer(void) {
    open_gpu();
    struct window w = open_window(ALLOCATE, 64);
    add_from(lend(DEVICE, &one, sizeof one, 0), &w);
    close_window(&w);
}

static void device_window(void) {
    open_gpu();
    struct window w = open_window_in(DEVICE, MPI_COMM_WORLD, ALLOCATE, 64);
    add_from(&one, &w);
    close_window_in(DEVICE, &w);
}

static void nic_atomics(void) {
    MPI_Info info = info_with("acc_single_intrinsic", "true");
    struct window w = open_window_on(MPI_COMM_WORLD, CREATE_MALLOC, 64, info);
    MPI_Info_free(&info);
    add_from(&one, &w);
    close_window(&w);
}

/* Rank 1 takes the lock of rank 0, and keeps it until rank 2 has waited for long. Then the job is killed. */
static void stuck(struct window *w) {
    if (w->rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w->win), MPI_Put(&one, 1, MPI_LONG, 0, 0, 1, MPI_LONG, w->win), MPI_Win_flush(0, w->win);
    MPI_Barrier(MPI_COMM_WORLD);
    if (w->rank == 2) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w->win), MPI_Win_unlock(0, w->win);
    sleep(5);
    raise(SIGKILL);
}

int main(int argc, char **argv) {
#define HABIT(name) {#name, name}
    const struct { const char *name; void (*run)(struct window *); } habits[] = {
        HABIT(round_trip), HABIT(rebuilt_datatype), HABIT(private_memory), HABIT(hot_lock), HABIT(overloaded_target), HABIT(late_rank), HABIT(stuck),
        HABIT(one_by_one), HABIT(remade_window)};
    start();
    if (strcmp(argv[1], "device_buffer") == 0) return device_buffer(), finish();
    if (strcmp(argv[1], "device_window") == 0) return device_window(), finish();
    if (strcmp(argv[1], "nic_atomics") == 0) return nic_atomics(), finish();
    is_cured = argc > 2;
    int i = 0;
    while (strcmp(habits[i].name, argv[1]) != 0) CHECK(++i < LENGTH(habits));
    struct window w = open_window(habits[i].run == private_memory && !is_cured ? CREATE_MALLOC : ALLOCATE, 64);
    MPI_Win_set_name(w.win, "the <table>");
    habits[i].run(&w);
    close_window(&w);
    return finish();
}
