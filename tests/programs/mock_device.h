/* What g++ lacks to compile a CUDA source for mock_cuda.c. Each thread of a kernel is one of the CPU, and all run at once. */
#include <pthread.h>
#include <sched.h>
#include <string.h>

#include <deque>
#include <thread>
#include <vector>

#define __device__
#define __global__

struct position { unsigned x, y, z; };
static thread_local position threadIdx, blockIdx, blockDim, gridDim;
static thread_local pthread_barrier_t *own_block, *own_warp;

inline void __syncthreads() { pthread_barrier_wait(own_block); }
inline void __syncwarp() { pthread_barrier_wait(own_warp); }
inline void __threadfence() { __sync_synchronize(); }
inline void __threadfence_system() { __sync_synchronize(); }
inline void __nanosleep(unsigned) { sched_yield(); }
inline bool __isGlobal(const void *) { return true; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }

template <class T, class Next> inline T update_cell(T *cell, Next next) {
    T old{}, value;
    do value = next(old);
    while (!__atomic_compare_exchange(cell, &old, &value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}
template <class T, class U> inline T atomicAdd(T *cell, U value) { return update_cell(cell, [&](T old) { return T(old + value); }); }
template <class T> inline T atomicMax(T *cell, T value) { return update_cell(cell, [&](T old) { return old > value ? old : value; }); }
template <class T> inline T atomicCAS_system(T *cell, T old, T value) { return __sync_val_compare_and_swap(cell, old, value); }
#define atomicAdd_system atomicAdd

/* There are more threads than cores, so one that polls must give way. */
#define __atomic_load_n(word, order) (sched_yield(), __atomic_load_n(word, order))

extern "C" void run_grid(void (*kernel)(void *), unsigned blocks, unsigned threads, void *argument) {
    std::deque<pthread_barrier_t> barriers;
    auto new_barrier = [&](unsigned count) { return pthread_barrier_init(&barriers.emplace_back(), nullptr, count), &barriers.back(); };
    std::vector<std::thread> running;
    pthread_barrier_t *block = nullptr, *warp = nullptr;
    for (unsigned i = 0; i < blocks * threads; i++) {
        if (i % threads == 0) block = new_barrier(threads);
        if (i % threads % 32 == 0) warp = new_barrier(32);
        running.emplace_back([=] {
            threadIdx = {i % threads, 0, 0}, blockIdx = {i / threads, 0, 0}, blockDim = {threads, 1, 1}, gridDim = {blocks, 1, 1};
            own_block = block, own_warp = warp;
            kernel(argument);
        });
    }
    for (std::thread &thread : running) thread.join();
}
