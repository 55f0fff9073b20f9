/* The kernels of the programs that include gpu_epoch.h. */
#include <rsrdma_device.cuh>

#include "gpu_kernels.h"

#if defined(__NVCC__) && !defined(__CUDACC_RTC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
struct __half { unsigned short bits; };
struct __nv_bfloat16 { unsigned short bits; };
#endif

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
    case NULL_RESULT: return get<block>(a.handle, (char *)nullptr, 8, a.next, 0, DATA);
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

template <class Group> static __device__ void send_and_fetch(const arguments &a) {
    put<Group>(a.handle, a.buffer, SEGMENT, a.next, 0, DATA);
    accumulate<Group>(a.handle, (const unsigned *)a.buffer, SEGMENT / 4, a.next, SEGMENT, sum, DATA);
    flush<Group>(a.handle);
    get<Group>(a.handle, a.buffer + SEGMENT, SEGMENT, a.next, 0);
    flush_local<Group>(a.handle);
    wait_counter<Group>(a.handle, DATA, 2);
}

KERNEL(send_by_some) {
    const arguments a = *given;
    bool has_gaps = a.round == WARP_WITH_GAPS || a.round == BLOCK_WITH_GAPS;
    if (has_gaps && (threadIdx.x < 33 || threadIdx.x % 3 == 0)) return;
    if (a.round == BLOCK_WITH_GAPS) send_and_fetch<block>(a);
    else if (threadIdx.x / 32 == (a.round == SHORT_BLOCK ? 0 : a.round == SHORT_WARP ? 2 : 1)) send_and_fetch<warp>(a);
}

template <class T> static __device__ T with_bits(unsigned short bits) {
    T value;
    memcpy((void *)&value, &bits, sizeof bits);
    return value;
}

KERNEL(add_halves_at_rank_0) {
    const arguments a = *given;
    const __half half = with_bits<__half>(HALF_ONE), larger_half = with_bits<__half>(threadIdx.x == 7 ? 0x4200 : 0xc400);
    const __nv_bfloat16 bfloat = with_bits<__nv_bfloat16>(BFLOAT_ONE), larger_bfloat = with_bits<__nv_bfloat16>(threadIdx.x == 7 ? 0x4040 : 0xc080);
    accumulate(a.handle, &half, 1, 0, 0, sum);
    fetch_add(a.handle, bfloat, (__nv_bfloat16 *)a.buffer + threadIdx.x, 0, 2);
    accumulate(a.handle, &larger_half, 1, 0, 4, op::max);
    accumulate(a.handle, &larger_bfloat, 1, 0, 6, op::max);
    flush(a.handle);
}

/* Each thread raises the count by one, and tries to be the first to set the real. */
KERNEL(swap_at_rank_0) {
    const arguments a = *given;
    swaps *own = (swaps *)a.buffer + threadIdx.x;
    for (long long expected = 0;; expected = own->count) {
        compare_and_swap(a.handle, expected + 1, expected, &own->count, 0, 0);
        flush_local(a.handle);
        if (own->count == expected) break;
    }
    compare_and_swap(a.handle, with_bits<__nv_bfloat16>(BFLOAT_ONE), with_bits<__nv_bfloat16>(0), (__nv_bfloat16 *)&own->real, 0, 10);
    flush(a.handle);
}

/* ---- For gpu_streams.c, gpu_waits.c and gpu_held.c ---- */

/* For one block. It counts its runs behind the buffer's segment, and checks that the window has been added to as often. */
KERNEL(check_sums) {
    const arguments a = *given;
    int *runs = (int *)(a.buffer + SEGMENT);
    for (unsigned i = threadIdx.x; i < SEGMENT / 4; i += blockDim.x)
        if (((int *)a.window)[i] != (*runs + 1) * ((int *)a.buffer)[i]) atomicAdd(a.wrong, 1);
    __syncthreads();
    if (threadIdx.x == 0) ++*runs;
}

/* Lasts long enough for the host to get ahead, and then writes one word of the buffer. */
KERNEL(compute) {
    for (int i = 0; i < 1000; i++) __nanosleep(1000);
    ((int *)given->buffer)[given->round] = int(given->round) + 1;
}

/* It takes both directions of the GPU's help: to read a long origin, and to write what arrives. */
KERNEL(exchange_and_wait) {
    const arguments a = *given;
    if (blockIdx.x == 0 && threadIdx.x == 0) put(a.handle, a.buffer, SEGMENT, a.next, 0, DATA), flush(a.handle);
    if (a.round == 0) wait_counter<block>(a.handle, DATA, 1);
    else if (threadIdx.x == 0) while (read_counter(a.handle, DATA) == 0) {}
}

/* Waits for a flag in the host's memory, as NCCL's kernels do. It has so few registers that it can take every thread's place. */
KERNEL(wait_outside) {
    while (threadIdx.x == 0 && !*(volatile int *)given->buffer) __nanosleep(1000);
    __syncthreads();
}

KERNEL(wait_inside) {
    const arguments a = *given;
    while (threadIdx.x == 0 && !*(volatile int *)a.buffer) read_counter(a.handle, DATA), __nanosleep(1000);
    __syncthreads();
}

KERNEL(rows) {
    const arguments a = *given;
    u64 start = own_thread() / 32 * u64(ROW);
    unsigned *row = (unsigned *)(a.buffer + start);
    switch (a.round % AND_FLUSH) {
    case GET_ROW: get<warp>(a.handle, row, ROW / 4, a.next, start); break;
    case PUT_ROW: put<warp>(a.handle, row, ROW / 4, a.next, start); break;
    case ADD_ROW: accumulate<warp>(a.handle, row, ROW / 4, a.next, start, sum); break;
    }
    if (a.round >= AND_FLUSH) flush<warp>(a.handle);
}
