/* What g++ lacks to compile a CUDA source for the mock driver. mock_threads.h runs the threads. */
#ifndef MOCK_DEVICE_H
#define MOCK_DEVICE_H

#include <chrono>
#include <cmath>
#include <cstring>

struct position { unsigned x, y, z; };
struct coordinates { position thread, block, threads, blocks; };

extern "C" {
extern coordinates mock_here;
/* Where the bytes at a kernel's address are. It aborts if a GPU could not reach them. */
void *mock_reach(unsigned long long address);
/* Aborts if the running kernel's atomics do not reach these bytes. */
void mock_check_atomic(const void *cell);
/* Lets the other threads run. */
void mock_yield();
/* Waits for the block's threads that have not exited, and counts those that say true. */
unsigned mock_meet_block(bool is_true);
/* The same for some lanes of a warp. It gives the value of `lane`, or without one the lanes whose value is not zero. */
unsigned long long mock_meet_lanes(unsigned mask, unsigned long long value, int lane);
}

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

#define threadIdx mock_here.thread
#define blockIdx mock_here.block
#define blockDim mock_here.threads
#define gridDim mock_here.blocks

inline void __syncthreads() { mock_meet_block(false); }
inline int __syncthreads_count(bool is_true) { return mock_meet_block(is_true); }
inline void __syncwarp(unsigned mask) { mock_meet_lanes(mask, 0, -1); }
inline unsigned __ballot_sync(unsigned mask, bool is_true) { return mock_meet_lanes(mask, is_true, -1); }
inline unsigned long long __shfl_sync(unsigned mask, unsigned long long value, int lane) { return mock_meet_lanes(mask, value, lane); }
inline void __threadfence() { __sync_synchronize(); }
inline void __threadfence_system() { __sync_synchronize(); }
inline void __nanosleep(unsigned) { mock_yield(); }
inline bool __isGlobal(const void *) { return true; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}

template <class T, class Next> inline T update_cell(T *cell, Next next) {
    T old{}, value;
    mock_check_atomic(cell);
    do value = next(old);
    while (!__atomic_compare_exchange(cell, &old, &value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}
template <class T, class U> inline T atomicAdd(T *cell, U value) { return update_cell(cell, [&](T old) { return T(old + value); }); }
template <class T> inline T atomicMax(T *cell, T value) { return update_cell(cell, [&](T old) { return old > value ? old : value; }); }
template <class T> inline T atomicInc(T *cell, T last) { return update_cell(cell, [&](T old) { return old == last ? 0 : old + 1; }); }
template <class T> inline T atomicCAS_system(T *cell, T old, T value) { return mock_check_atomic(cell), __sync_val_compare_and_swap(cell, old, value); }
#define atomicAdd_system atomicAdd

/* As on a card, it takes subnormal operands and sums for zero. */
inline float atomicAdd(float *cell, float value) {
    auto flushed = [](float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; };
    return update_cell(cell, [&](float old) { return flushed(flushed(old) + flushed(value)); });
}

/* The instructions of rsrdma_device.cuh. */
namespace rsrdma::detail {

inline void *pointer_to(unsigned long long address) { return mock_reach(address); }

/* Whoever acquires may be polling. */
inline unsigned long long acquire(const unsigned long long *word) { return mock_yield(), __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline void release(unsigned long long *word, unsigned long long value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline void count(unsigned long long *word) { mock_check_atomic(word), __atomic_fetch_add(word, 1, __ATOMIC_RELEASE); }
inline void add_four(float *cells, float a, float b, float c, float d) {
    if (reinterpret_cast<unsigned long long>(cells) % 16) __builtin_trap();
    atomicAdd(cells, a), atomicAdd(cells + 1, b), atomicAdd(cells + 2, c), atomicAdd(cells + 3, d);
}
inline unsigned long long now() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

template <class T> inline T plus(T x, T y) { return x + y; }
template <class T> inline T minus(T x, T y) { return x - y; }
template <class T> inline T times(T x, T y) { return x * y; }
inline double widen(float x) { return x; }

#ifdef __aarch64__
using binary16 = __fp16;
#else
using binary16 = _Float16;
#endif
inline float from_half(unsigned short bits) { return __builtin_bit_cast(binary16, bits); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, binary16(x)); }

} // namespace rsrdma::detail

#endif
