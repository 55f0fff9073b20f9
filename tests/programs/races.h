/* What the programs for the checker share. Each has its races, or with the argument `cured` none.
 *
 * A comment `race: NAME` marks both lines of a race, which the checker must find, and no other. */
#include <unistd.h>

#include "support.h"

static bool cured __attribute__((unused));
static const int one = 1;
static volatile int sink;

#define CURE(statement) (cured ? (void)(statement) : (void)0)
#define INTS(window) ((volatile int *)(window).base)
#define PUT(w, origin, rank, index) MPI_Put(origin, 1, MPI_INT, rank, at(&(w), rank, 4 * (index)), 1, MPI_INT, (w).win)
#define GET(w, result, rank, index) MPI_Get(result, 1, MPI_INT, rank, at(&(w), rank, 4 * (index)), 1, MPI_INT, (w).win)

/* A window that every rank has zeroed and locked. */
static inline struct window open_locked(enum flavor flavor) {
    struct window w = open_window(flavor, 256);
    MPI_Win_lock_all(0, w.win);
    MPI_Barrier(w.comm);
    return w;
}

static inline void close_locked(struct window *w) {
    MPI_Win_unlock_all(w->win);
    close_window(w);
}
