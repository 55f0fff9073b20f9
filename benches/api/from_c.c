/* The loops of overhead.rs, as a C programmer writes them. */
#include <mpi.h>
#include <stdint.h>

#define U64 MPI_UINT64_T

enum { LEN = 512, BURST = 256 };

static MPI_Win win;
static uint64_t *part;
static const uint64_t one = 1;

void open_window(void)
{
    MPI_Win_allocate(LEN * sizeof *part, sizeof *part, MPI_INFO_NULL, MPI_COMM_WORLD, &part, &win);
    for (int i = 0; i < LEN; i++)
        part[i] = 0;
    MPI_Barrier(MPI_COMM_WORLD);
}

/* Returns the sum of this rank's part. */
uint64_t close_window(int rank)
{
    uint64_t sum = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win);
    MPI_Win_sync(win);
    for (int i = 0; i < LEN; i++)
        sum += part[i];
    MPI_Win_unlock(rank, win);
    MPI_Win_free(&win);
    return sum;
}

#define CASE(name) void name(uint64_t repeats, int rank, MPI_Aint index, uint64_t *buffer)

/* A case that repeats its statements in one lock_all epoch. */
#define PASSIVE(name, ...)                         \
    CASE(name)                                     \
    {                                              \
        (void)buffer;                              \
        MPI_Win_lock_all(0, win);                  \
        for (uint64_t i = 0; i < repeats; i++) {   \
            __VA_ARGS__;                           \
        }                                          \
        MPI_Win_unlock_all(win);                   \
    }

PASSIVE(put, MPI_Put(&i, 1, U64, rank, index, 1, U64, win); MPI_Win_flush(rank, win))

PASSIVE(put_slice, MPI_Put(buffer, 1 + index, U64, rank, index, 1 + index, U64, win);
        MPI_Win_flush(rank, win))

PASSIVE(get, MPI_Get(buffer, 1, U64, rank, index, 1, U64, win); MPI_Win_flush(rank, win))

PASSIVE(accumulate, MPI_Accumulate(&one, 1, U64, rank, index, 1, U64, MPI_SUM, win);
        MPI_Win_flush(rank, win))

PASSIVE(accumulate_4_kib, MPI_Accumulate(buffer, LEN, U64, rank, index, LEN, U64, MPI_SUM, win);
        MPI_Win_flush(rank, win))

PASSIVE(fetch_and_op, MPI_Fetch_and_op(&one, buffer, U64, rank, index, MPI_SUM, win);
        MPI_Win_flush(rank, win))

PASSIVE(compare_and_swap, uint64_t next = i + 1;
        MPI_Compare_and_swap(&next, &i, buffer, U64, rank, index, win); MPI_Win_flush(rank, win))

PASSIVE(rput_and_wait, MPI_Request request;
        MPI_Rput(&one, 1, U64, rank, index, 1, U64, win, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE))

PASSIVE(accumulate_in_bursts,
        MPI_Accumulate(&one, 1, U64, rank, index + i % BURST, 1, U64, MPI_SUM, win);
        if (i % BURST == BURST - 1) MPI_Win_flush(rank, win))

CASE(lock_accumulate_unlock)
{
    for (uint64_t i = 0; i < repeats; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, win);
        MPI_Accumulate(buffer, 1, U64, rank, index, 1, U64, MPI_SUM, win);
        MPI_Win_unlock(rank, win);
    }
}

CASE(fence_put_fence)
{
    for (uint64_t i = 0; i < repeats; i++) {
        MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
        MPI_Put(buffer, 1, U64, rank, index, 1, U64, win);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    }
}
