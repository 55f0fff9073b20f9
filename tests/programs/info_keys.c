/* Info keys are honoured and reported back. Unknown keys and values never fail a window. */
#include "support.h"

struct hint {
    const char *key, *value;
};

static const struct hint defaults[] = {
    {"no_locks", "false"},
    {"same_size", "false"},
    {"same_disp_unit", "false"},
    {"accumulate_ops", "same_op_no_op"},
    {"accumulate_ordering", "rar,raw,war,waw"},
    {"acc_single_intrinsic", "false"},
};

static const struct hint chosen[] = {
    {"no_locks", "true"},
    {"same_size", "true"},
    {"same_disp_unit", "true"},
    {"accumulate_ops", "same_op"},
    {"accumulate_ordering", "none"},
    {"acc_single_intrinsic", "true"},
    {"mpi_accumulate_granularity", "8"},
};

static const struct hint nonsense[] = {
    {"colour", "blue"},
    {"no_locks", "perhaps"},
    {"same_size", "7 or so"},
    {"accumulate_ordering", "backwards"},
    {"acc_single_intrinsic", "?"},
    {"alloc_shared_noncontig", "rather"},
    {"mpi_minimum_memory_alignment", "-3"},
    {"mpi_accumulate_granularity", "coarse"},
};

static MPI_Info info_of(const struct hint *hints, int count) {
    MPI_Info info;
    MPI_Info_create(&info);
    for (int i = 0; i < count; i++) MPI_Info_set(info, hints[i].key, hints[i].value);
    return info;
}

static struct window open_with(enum flavor flavor, const struct hint *hints, int count) {
    MPI_Info info = info_of(hints, count);
    struct window w = open_window_on(widest_comm(flavor), flavor, sizeof(int64_t), info);
    MPI_Info_free(&info);
    return w;
}

static void check_reported(MPI_Win win, const struct hint *hints, int count) {
    MPI_Info info;
    MPI_Win_get_info(win, &info);
    for (int i = 0; i < count; i++) {
        char value[100] = "absent";
        int found;
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
        MPI_Info_get_string(info, hints[i].key, &(int){sizeof value}, value, &found);
#else
        MPI_Info_get(info, hints[i].key, sizeof value - 1, value, &found);
#endif
        if (strcmp(value, hints[i].value) != 0) FAIL("%s is %s, not %s", hints[i].key, value, hints[i].value);
    }
    MPI_Info_free(&info);
}

/* This keeps every promise in `chosen`. */
static void count_ranks_and_close(struct window *w) {
    int64_t one = 1, before = -1;
    MPI_Win_fence(0, w->win);
    MPI_Fetch_and_op(&one, &before, MPI_INT64_T, 0, at(w, 0, 0), MPI_SUM, w->win);
    MPI_Win_fence(0, w->win);
    MPI_Allreduce(MPI_IN_PLACE, &before, 1, MPI_INT64_T, MPI_SUM, w->comm);
    CHECK_EQUAL(before, w->size * (w->size - 1) / 2);
    CHECK_EQUAL(*(int64_t *)w->base, w->rank == 0 ? w->size : 0);
    close_window(w);
}

static void defaults_are_reported(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int64_t));
    check_reported(w.win, defaults, LENGTH(defaults));
    count_ranks_and_close(&w);
}

static void choices_are_reported(enum flavor flavor) {
    struct window w = open_with(flavor, chosen, LENGTH(chosen));
    check_reported(w.win, chosen, LENGTH(chosen));
    count_ranks_and_close(&w);
}

static void nonsense_gives_the_defaults(enum flavor flavor) {
    struct window w = open_with(flavor, nonsense, LENGTH(nonsense));
    check_reported(w.win, defaults, LENGTH(defaults));
    MPI_Info info = info_of(nonsense, LENGTH(nonsense));
    MPI_Win_set_info(w.win, info);
    MPI_Info_free(&info);
    /* Open MPI 4.1 echoes the user's value, whatever a component makes of it. */
    if (!is_component_of(4)) check_reported(w.win, defaults, LENGTH(defaults));
    count_ranks_and_close(&w);
}

static void set_info_changes_what_it_names(enum flavor flavor) {
    const struct hint first = {"accumulate_ops", "same_op"}, second = {"accumulate_ordering", "rar,waw"};
    struct window w = open_with(flavor, &first, 1);
    MPI_Info info = info_of(&second, 1);
    MPI_Win_set_info(w.win, info);
    MPI_Info_free(&info);
    check_reported(w.win, (struct hint[]){first, second}, 2);
    count_ranks_and_close(&w);
}

static void a_later_window_starts_afresh(enum flavor flavor) {
    const struct hint changes[] = {{"accumulate_ordering", "none"}, {"colour", "blue"}, {"no_locks", "true"}};
    for (int i = 0; i < 3 * LENGTH(changes); i++) {
        struct window w = open_window(flavor, sizeof(int64_t));
        check_reported(w.win, defaults, LENGTH(defaults));
        check_reported(w.win, &(struct hint){"colour", "absent"}, 1);
        if (i % 3 == 1) {
            MPI_Info info = info_of(&changes[i / 3], 1);
            MPI_Win_set_info(w.win, info);
            MPI_Info_free(&info);
            if (i / 3 != 1) check_reported(w.win, &changes[i / 3], 1);
        }
        count_ranks_and_close(&w);
    }
}

static void no_locks_forbids_locks(enum flavor flavor) {
    struct window w = open_with(flavor, &(struct hint){"no_locks", "true"}, 1);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK_CLASS(MPI_Win_lock(MPI_LOCK_SHARED, w.next, 0, w.win), MPI_ERR_RMA_SYNC);
    CHECK_CLASS(MPI_Win_lock_all(0, w.win), MPI_ERR_RMA_SYNC);
    count_ranks_and_close(&w);
}

static void allocated_memory_is_aligned_as_asked(void) {
    const char *alignments[] = {"256", "4096", "2097152"};
    for (int i = 0; i < 2 * LENGTH(alignments); i++) {
        const struct hint hints[] = {{"mpi_minimum_memory_alignment", alignments[i / 2]}, {"alloc_shared_noncontig", "true"}};
        struct window w = open_with(i % 2 ? SHARED : ALLOCATE, hints, LENGTH(hints));
        CHECK_EQUAL((uintptr_t)w.base % atol(alignments[i / 2]), 0);
        check_reported(w.win, hints, i % 2 ? 2 : 1);
        count_ranks_and_close(&w);
    }
}

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(defaults_are_reported);
    RUN_ON_EVERY_FLAVOR(choices_are_reported);
    RUN_ON_EVERY_FLAVOR(nonsense_gives_the_defaults);
    RUN_ON_EVERY_FLAVOR(set_info_changes_what_it_names);
    RUN_ON_EVERY_FLAVOR(a_later_window_starts_afresh);
    RUN_ON_EVERY_FLAVOR(no_locks_forbids_locks);
    RUN(allocated_memory_is_aligned_as_asked);
    return finish();
}
