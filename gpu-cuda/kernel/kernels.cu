/* rsrdma's own kernels. src/kernels.rs launches them.
 *
 * `make ptx` compiles them to kernels.ptx, which the crate carries. The tests' mock driver runs this same source on the CPU. */
#include <rsrdma_device.cuh>

using namespace rsrdma;
using namespace rsrdma::detail;

#define KERNEL extern "C" __global__ void

static __device__ __forceinline__ team whole_grid() { return {blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x}; }

static __device__ __forceinline__ void apply(const piece &p) {
#pragma unroll 1
    for (u32 unit = whole_grid().index, units = units_of(p); unit < units; unit += whole_grid().size) apply_unit(p, unit);
}

/* ---- On our stream: each applies independent pieces, and then tells the host ---- */

/* A process launches these on one stream, so one count serves all launches. */
static __device__ u32 finished_blocks;

/* Writes `number` to the host's `flag`, once all that the launch has written is visible. */
static __device__ __forceinline__ void finish(u64 flag, u64 number) {
    __syncthreads();
    if (threadIdx.x != 0) return;
    u32 last = gridDim.x * gridDim.y - 1;
    if (last > 0) {
        __threadfence();
        if (atomicInc(&finished_blocks, last) != last) return;
    }
    __threadfence_system();
    at<volatile u64>(flag) = number;
}

/* Applies any pieces: those at `list`, or without a list `p`. */
KERNEL __launch_bounds__(256, 4) apply_pieces(piece p, u64 flag, u64 number, u64 list) {
    apply(list ? read_piece(list + sizeof p * blockIdx.y) : p);
    finish(flag, number);
}

/* The next three need so few registers that enough threads run to keep the memory busy. */

/* Copies one piece, 16 bytes at a time. */
KERNEL copy_vectors(piece p, u64 flag, u64 number) {
    p.how = {COPY, UNSIGNED, 1, 16};
    apply(p);
    finish(flag, number);
}

template <u8 Size> static __device__ __forceinline__ void add_reals_of(piece p) {
    p.how = {SUM, REAL, Size, Size}, p.result = 0;
    if (p.count == 1) {
        /* With one load at a time, the threads would not keep the memory busy. */
        constexpr u32 loads = 4;
        u32 step = whole_grid().size * Size, offset = whole_grid().index * Size;
        for (; p.len >= loads * step; p.len -= loads * step, p.origin += loads * step, p.target += loads * step) {
            u64 values[loads];
#pragma unroll
            for (u32 i = 0; i < loads; i++) values[i] = load(p.origin + offset + i * step, Size);
#pragma unroll
            for (u32 i = 0; i < loads; i++) update(p.how, (p.target + offset + i * step) & -u64(Size), values[i]);
        }
    }
    apply(p);
}

/* Adds one piece of aligned floats or doubles, and fetches nothing. */
KERNEL add_reals(piece p, u64 flag, u64 number) {
    p.how.size == 4 ? add_reals_of<4>(p) : add_reals_of<8>(p);
    finish(flag, number);
}

/* The same for floats, 16 bytes at a time. */
KERNEL add_vectors(piece p, u64 flag, u64 number) {
    p.how = {SUM, REAL, 4, 16};
    apply(p);
    finish(flag, number);
}

/* Sees to it that the batch with this number is served, unless the host has taken it back.
 *
 * The first block then stays a little for further ones. Where processes take turns on the GPU, each would else cost a turn. */
KERNEL __launch_bounds__(256, 4) serve_mailbox(u64 address, u64 number) {
    board &b = at<board>(address);
    lanes own = warp::lanes();
    for (;;) {
        outlook seen = UNKNOWN;
        while (own.index == 0 && seen == UNKNOWN) {
            int later = int(bits_as<post>(acquire(&b.opened)).number - u32(number));
            seen = later > 0 || (later == 0 && acquire(&b.unfinished) == 0) ? NO_WORK : look(address, ALL);
        }
        if (!warp::any(seen == WORK)) break;
        serve(address, own);
    }
    if (blockIdx.x != 0) return;

    /* It has to end even under a steady flow, since the application may be waiting for all kernels. */
    constexpr u32 most_batches = 256, most_looks = 16;
    for (u32 batch = 0; batch < most_batches; batch++) {
        outlook seen = NO_WORK;
        __syncthreads();
        for (u32 i = 0; threadIdx.x == 0 && i < most_looks && seen != WORK && seen != TOO_MUCH; i++) seen = look(address, SMALL);
        if (!block::any(seen == WORK)) return;
        serve(address, own);
    }
}

/* ---- On the application's streams ----
 *
 * Each may start before the kernel ahead of it has ended, and so waits for that first. `tally` is the address of the
 * window's count of calls that are over, or zero if this launch is not counted. */

static __device__ __forceinline__ void end_call(u64 tally) {
    if (tally && threadIdx.x == 0) atomicAdd(&at<u64>(tally), 1ull);
}

/* Applies a piece to a mapped rank. With a `counter` to raise or a `tally`, it has one block. */
KERNEL __launch_bounds__(1024) stream_apply(piece p, u64 counter, u64 tally) {
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    apply(p);
    __syncthreads();
    if (threadIdx.x == 0 && counter) count(&at<u64>(counter));
    else if (threadIdx.x == 0 && tally) __threadfence_system();
    end_call(tally);
}

/* Has the proxy make the call that it keeps under `key`. With `bytes`, the origin's data goes along. */
KERNEL __launch_bounds__(32) stream_hand_over(handle h, u64 key, u64 origin, u64 bytes, u64 tally) {
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    enqueue<warp>(h, {0, STREAM_CALL, 0, 0, bytes ? IN_PAYLOAD : IN_BUFFER, 0, 0, bytes, origin, no_counter, {key, 0}});
    end_call(tally);
}

KERNEL __launch_bounds__(512) stream_flush(handle h, u64 is_local, u64 tally) {
    cudaGridDependencySynchronize();
    flush_to<block>(h, is_local ? FLUSH_LOCAL : FLUSH);
    end_call(tally);
}

/* Waits for a counter to reach `value`, or if it `is_further` for so many beyond what such waits have had. */
KERNEL __launch_bounds__(512) stream_wait(handle h, u64 counter, u64 value, u64 is_further, u64 tally) {
    cudaGridDependencySynchronize();
    if (is_further && threadIdx.x == 0) value += atomicAdd(&state_of(h).awaited[counter], value);
    wait_counter<block>(h, int(counter), value);
    end_call(tally);
}

/* ---- An indexed call on a stream: the three kernels in this order ---- */

constexpr u32 max_ranks = 32;

struct rows {
    piece first; /* the operation on the first row, but for its address in the window */
    handle h;
    u64 indices;
    u32 count, number, are_narrow, may_count_back;
    u64 bases[max_ranks], firsts[max_ranks + 1]; /* each rank's memory and first row, and then the number of all rows */
};

/* Each is zero, or has a running call's number and the complement of the position of its first wrong index. */
static __device__ u64 refusals[64];

static __device__ __forceinline__ u64 &refusal_of(const rows &r) { return refusals[r.number % 64]; }
static __device__ __forceinline__ bool is_refused(const rows &r) { return refusal_of(r) && refusal_of(r) >> 32 == r.number; }

static __device__ __forceinline__ i64 index_at(const rows &r, u32 position) {
    return r.are_narrow ? int(load(r.indices + u64(4) * position, 4)) : i64(load(r.indices + u64(8) * position, 8));
}

static __device__ __forceinline__ u64 row_at(const rows &r, u32 position) {
    i64 index = index_at(r, position);
    return u64(index) + (index < 0 && r.may_count_back ? r.firsts[r.h.size] : 0);
}

KERNEL __launch_bounds__(256) stream_check_rows(rows r) {
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    for (u32 position = whole_grid().index; position < r.count; position += whole_grid().size)
        if (row_at(r, position) >= r.firsts[r.h.size]) atomicMax(&refusal_of(r), u64(r.number) << 32 | ~position);
}

KERNEL __launch_bounds__(256) stream_apply_rows(rows r) {
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    if (is_refused(r)) return;
    u32 per_row = units_of(r.first);
#pragma unroll 1
    for (u32 unit = whole_grid().index; unit < r.count * per_row; unit += whole_grid().size) {
        u32 position = unit / per_row, rank = 0;
        u64 row = row_at(r, position), in_array = u64(position) * r.first.len;
        /* Another stream's wrong call may have taken the place of this one's refusal. */
        if (row >= r.firsts[r.h.size]) continue;
        while (row >= r.firsts[rank + 1]) rank++;
        u64 in_window = r.bases[rank] + (row - r.firsts[rank]) * r.first.len;
        piece p = r.first;
        p.count = 1, p.listed = 0;
        if (p.how.op == COPY) p.target += in_array, p.origin = in_window;
        else p.target = in_window, p.origin += in_array, p.result += p.result ? in_array : 0;
        apply_unit(p, unit - position * per_row);
    }
}

KERNEL __launch_bounds__(32) stream_end_rows(rows r, u64 tally) {
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    if (threadIdx.x != 0) return;
    if (is_refused(r)) {
        u32 position = ~u32(refusal_of(r));
        refusal_of(r) = 0;
        /* Passing the field itself would have every launch copy all of `r` to the stack. */
        handle h = {r.h.state_, r.h.ring_, r.h.rank, r.h.size, r.h.counters, r.h.spins_};
        enqueue<thread>(h, {0, BAD_INDEX, 0, 0, IN_DESCRIPTOR, 0, index_at(r, position), position, 0, no_counter, {r.firsts[r.h.size], 0}});
    }
    __threadfence_system();
    end_call(tally);
}
