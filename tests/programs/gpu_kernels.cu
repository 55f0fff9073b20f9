/* The kernels of gpu_kernels.c. */
#include <rsrdma_device.cuh>

#include "gpu_kernels.h"

using namespace rsrdma;

#define KERNEL(name) extern "C" __global__ void name(const arguments *given)

static __device__ unsigned own_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
static __device__ unsigned all_threads() { return gridDim.x * blockDim.x; }
static __device__ unsigned char pattern(long long round, u64 offset) { return (offset * 2654435761u >> 9) + round; }

template <class Group> static __device__ void fill_bytes(const arguments &a, long long round, u64 start, u64 bytes) {
    for (u64 i = start + Group::index(); i < start + bytes; i += Group::size()) a.buffer[i] = pattern(round, i);
}

template <class Group> static __device__ void check_bytes(const arguments &a, const unsigned char *memory, long long round, u64 start, u64 bytes) {
    for (u64 i = start + Group::index(); i < start + bytes; i += Group::size())
        if (memory[i] != pattern(round, i)) atomicAdd(a.wrong, 1);
}

/* Each group sends its segment, and reads it back. Only counters say when the data has come and when its place is free. */
template <class Group> static __device__ void exchange(const arguments a) {
    const handle h = a.handle;
    u64 groups = all_threads() / Group::size(), start = own_thread() / Group::size() * SEGMENT;
    for (long long round = 1; round <= a.round; round++) {
        u64 bytes = round % 4 == 0 ? SEGMENT : round % 4 == 1 ? 8 : round % 4 == 2 ? 999 : 1004;
        fill_bytes<Group>(a, round, start, bytes);
        put<Group>(h, a.buffer + start, bytes, a.next, start, DATA);
        wait_counter<Group>(h, DATA, round * groups);
        check_bytes<Group>(a, a.window, round, start, bytes);

        flush<Group>(h);
        fill_bytes<Group>(a, -round, start, bytes);
        get<Group>(h, a.buffer + start, bytes, a.next, start, READ);
        flush_local<Group>(h);
        check_bytes<Group>(a, a.buffer, round, start, bytes);
        wait_counter<Group>(h, READ, round * groups);

        put<Group>(h, a.buffer, 0, a.previous, 0, CREDIT);
        wait_counter<Group>(h, CREDIT, round * groups);
    }
}

KERNEL(exchange_by_threads) { exchange<thread>(*given); }
KERNEL(exchange_by_warps) { exchange<warp>(*given); }
KERNEL(exchange_by_blocks) { exchange<block>(*given); }

/* Many times what the ring holds, and no flush. */
KERNEL(flood) {
    const arguments a = *given;
    for (long long i = own_thread(); i < FLOOD; i += all_threads()) put_value(a.handle, i + 1, a.next, i * sizeof i, DATA);
}

#define FIELD(name) 0, (char *)&((sums *)a.window)->name - (char *)a.window

KERNEL(add_at_rank_0) {
    const arguments a = *given;
    const long long one = 1, own = own_thread();
    const double wide = 0.5;
    const float narrow = 1, tiny = 1.4e-45f;
    const unsigned bit = 1u << own % 32;
    accumulate(a.handle, &one, 1, FIELD(count), sum);
    accumulate(a.handle, &own, 1, FIELD(most), op::max);
    accumulate(a.handle, &wide, 1, FIELD(wide), sum);
    accumulate(a.handle, &narrow, 1, FIELD(narrow), sum);
    accumulate(a.handle, &tiny, 1, FIELD(tiny), sum);
    accumulate(a.handle, &bit, 1, FIELD(bits), bit_or);
    fetch_add(a.handle, 1, (long long *)a.buffer + own, FIELD(tickets), DATA);
    flush(a.handle);
}

KERNEL(make_mistake) {
    const arguments a = *given;
    const float value = 1;
    switch (a.round) {
    case BAD_RANK: return put_value<block>(a.handle, value, a.handle.size, 0, DATA);
    case PAST_THE_END: return put_value<block>(a.handle, value, a.next, SEGMENT - 3, DATA);
    case BEFORE_THE_START: return put_value<block>(a.handle, value, a.next, -4, DATA);
    case TOO_MANY: return put<block>(a.handle, (const int *)a.buffer, (1ull << 62) + 1, a.next, 0, DATA);
    case BAD_COUNTER: return put_value<block>(a.handle, value, a.next, 0, a.handle.counters);
    case BAD_WAIT: return wait_counter<block>(a.handle, a.handle.counters, 1);
    case BAD_OP: return accumulate<block>(a.handle, &value, 1, a.next, 0, bit_xor, DATA);
    }
}

/* For one block. */
KERNEL(fill_buffer) { fill_bytes<block>(*given, given->round, 0, SEGMENT); }
KERNEL(check_window) { check_bytes<block>(*given, given->window, given->round, 0, SEGMENT); }

KERNEL(answer) {
    const arguments a = *given;
    wait_counter<block>(a.handle, DATA, 1);
    put<block>(a.handle, a.window, SEGMENT, a.previous, SEGMENT, CREDIT);
}
