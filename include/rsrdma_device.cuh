/* One-sided operations inside CUDA kernels, on an MPI window that rsrdma serves. It needs compute capability 7.0, includes
 * nothing, and compiles with nvcc and NVRTC.
 *
 * The host gets the handle from RSRDMA_Win_get_device_handle. Each call is made by one `thread`, or by all threads of a
 * `warp` or `block` with the same arguments. Buffers are global memory, but an origin of up to 16 bytes may be anywhere.
 * A bad call writes nothing, and is an error at the host's next flush or unlock.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef RSRDMA_DEVICE_CUH
#define RSRDMA_DEVICE_CUH

#ifndef RSRDMA_DEVICE_HANDLE_DEFINED /* rsrdma.h has it too */
#define RSRDMA_DEVICE_HANDLE_DEFINED
typedef struct {
    void *state_, *ring_;
    int rank, size, counters, spins_;
} RSRDMA_Device_handle;
#endif

namespace rsrdma {

using handle = RSRDMA_Device_handle;
using u64 = unsigned long long;

enum op { sum, prod, min, max, bit_and, bit_or, bit_xor, replace };

/* In the place of a counter: the operation has no notification. */
constexpr int no_counter = -1;

/* ---- Who calls ---- */

struct block {
    static __device__ unsigned index() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
    static __device__ unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
    static __device__ void sync() { __syncthreads(); }
};

struct warp {
    static __device__ unsigned index() { return block::index() % 32; }
    static __device__ unsigned size() { return 32; }
    static __device__ void sync() { __syncwarp(); }
};

struct thread {
    static __device__ unsigned index() { return 0; }
    static __device__ unsigned size() { return 1; }
    static __device__ void sync() {}
};

namespace detail {

/* ---- What the host has set up. gpu-cuda/src/proxy has the same types. ---- */

constexpr unsigned max_counters = 128, slots = 4096, max_inline = 16;

enum kind : unsigned char { PUT, GET, ACCUMULATE, FETCH, FLUSH_LOCAL, FLUSH, BAD_BUFFER };

struct alignas(16) descriptor {
    u64 sequence; /* its ticket plus one, written last */
    unsigned char kind, op, element, is_inline;
    int rank;
    long long displacement;
    u64 bytes;
    const void *buffer;
    long long counter;
    u64 value[2];
};

/* In the host's memory. Kernels write only the slots. */
struct ring {
    alignas(128) u64 consumed;
    alignas(128) u64 locally_complete;
    alignas(128) u64 complete;
    alignas(128) u64 counters[max_counters]; /* the notifications that hosts have raised */
    descriptor slot[slots];
};

/* A rank that is reached by loads and stores. For any other, `base` is null. */
struct alignas(16) target {
    char *base;
    u64 *counters;
    u64 bytes;
    unsigned unit, counter_count;
};

/* In the GPU's memory, where a `target` for each rank follows it. */
struct state {
    alignas(128) u64 counters[max_counters]; /* the notifications that kernels have raised */
    alignas(128) u64 tickets;
    u64 consumed, complete; /* as last seen in the ring */
};

__device__ inline state *state_of(const handle &h) { return static_cast<state *>(h.state_); }
__device__ inline ring *ring_of(const handle &h) { return static_cast<ring *>(h.ring_); }

/* ---- Order ---- */

#ifdef __CUDA_ARCH__
__device__ inline u64 acquire(const u64 *word) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}
__device__ inline void release(u64 *word, u64 value) { asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory"); }
__device__ inline void count(u64 *word) { asm volatile("red.release.sys.global.add.u64 [%0], 1;" ::"l"(word) : "memory"); }
#else
__device__ inline u64 acquire(const u64 *word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
__device__ inline void release(u64 *word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
__device__ inline void count(u64 *word) { __atomic_fetch_add(word, 1, __ATOMIC_RELEASE); }
#endif

/* Waits until a count in the ring has reached `least`. Each look at it crosses the bus, so threads share what they saw. */
__device__ inline void await(const u64 *in_ring, u64 *seen, u64 least) {
    while (acquire(seen) < least) {
        u64 now = acquire(in_ring);
        __threadfence();
        atomicMax(seen, now);
        if (now < least) __nanosleep(200);
    }
}

/* ---- The proxy back end ---- */

/* Returns the descriptor's ticket. */
__device__ inline u64 enqueue(const handle &h, const descriptor &d) {
    u64 ticket = atomicAdd(&state_of(h)->tickets, 1);
    if (ticket >= slots) await(&ring_of(h)->consumed, &state_of(h)->consumed, ticket - slots + 1);
    descriptor &slot = ring_of(h)->slot[ticket % slots];
    slot = d;
    release(&slot.sequence, ticket + 1);
    return ticket;
}

/* `origin` is null for a get, and `result` for what fetches nothing. */
__device__ inline void hand_to_proxy(const handle &h, descriptor d, const void *origin, void *result) {
    d.is_inline = origin && d.bytes <= max_inline;
    for (unsigned i = 0; i < max_inline; i++)
        if (d.is_inline && i < d.bytes) d.value[i / 8] |= u64(static_cast<const unsigned char *>(origin)[i]) << i % 8 * 8;
    d.buffer = result ? result : d.is_inline ? nullptr : origin;
    if (d.buffer && !__isGlobal(d.buffer)) d.kind = BAD_BUFFER;
    enqueue(h, d);
}

/* ---- The direct back end ---- */

template <class Group, class Word> __device__ inline void copy_as(void *to, const void *from, u64 bytes) {
    constexpr unsigned batch = 4; /* loads in flight */
    u64 words = bytes / sizeof(Word), step = Group::size(), i = Group::index();
    for (; i + (batch - 1) * step < words; i += batch * step) {
        Word loaded[batch];
        for (unsigned j = 0; j < batch; j++) loaded[j] = static_cast<const Word *>(from)[i + j * step];
        for (unsigned j = 0; j < batch; j++) static_cast<Word *>(to)[i + j * step] = loaded[j];
    }
    for (; i < words; i += step) static_cast<Word *>(to)[i] = static_cast<const Word *>(from)[i];
}

template <unsigned N> struct alignas(N) word { unsigned char bytes[N]; };

template <class Group> __device__ inline void copy(void *to, const void *from, u64 bytes) {
    u64 all = u64(to) | u64(from) | bytes;
    if (all % 16 == 0) copy_as<Group, word<16>>(to, from, bytes);
    else if (all % 8 == 0) copy_as<Group, word<8>>(to, from, bytes);
    else if (all % 4 == 0) copy_as<Group, word<4>>(to, from, bytes);
    else copy_as<Group, word<1>>(to, from, bytes);
}

/* The types that can be accumulated. */
template <class T> struct number;
template <unsigned char Code, class Bits> struct number_as {
    static constexpr unsigned char code = Code;
    static constexpr bool is_real = Code >= 4;
    using bits = Bits;
};
template <> struct number<int> : number_as<0, unsigned> {};
template <> struct number<unsigned> : number_as<1, unsigned> {};
template <> struct number<long> : number_as<2, u64> {};
template <> struct number<long long> : number_as<2, u64> {};
template <> struct number<unsigned long> : number_as<3, u64> {};
template <> struct number<u64> : number_as<3, u64> {};
template <> struct number<float> : number_as<4, unsigned> {};
template <> struct number<double> : number_as<5, u64> {};

template <class To, class From> __device__ inline To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/* The same atomics as those of the operations that hosts start, with the same results. Returns the old value. */
template <class T> __device__ inline T update(T *cell, T operand, op how) {
    using bits = typename number<T>::bits;
    constexpr bool is_real = number<T>::is_real;
    bits *word = reinterpret_cast<bits *>(cell), b = bits_as<bits>(operand);
    if (how == sum && !is_real) return bits_as<T>(atomicAdd_system(word, b));
    if (how == sum && sizeof(T) == 8) return T(atomicAdd_system(reinterpret_cast<double *>(cell), double(operand)));
    /* The atomic add of floats takes subnormals for zero. From this size on, an addend hides them. */
    if (how == sum && (float(operand) >= 1e-30f || float(operand) <= -1e-30f))
        return T(atomicAdd_system(reinterpret_cast<float *>(cell), float(operand)));
    for (bits a = *static_cast<volatile bits *>(word), seen;; a = seen) {
        T old = bits_as<T>(a);
        bits next = b;
        switch (how) {
        case sum: next = bits_as<bits>(T(old + operand)); break;
        case prod: next = is_real ? bits_as<bits>(T(old * operand)) : a * b; break;
        case min: next = operand < old ? b : a; break;
        case max: next = operand > old ? b : a; break;
        case bit_and: next = a & b; break;
        case bit_or: next = a | b; break;
        case bit_xor: next = a ^ b; break;
        case replace: break;
        }
        if ((seen = atomicCAS_system(word, a, next)) == a) return old;
    }
}

/* Carries out any operation. `apply` gets the target's address if that is mapped and the call is right. All else goes to
 * the proxy, whose check names what is wrong. */
template <class Group, class Apply>
__device__ inline void operate(const handle &h, const descriptor &d, const void *origin, void *result, unsigned alignment,
                               Apply apply) {
    target t = unsigned(d.rank) < unsigned(h.size) ? reinterpret_cast<const target *>(state_of(h) + 1)[d.rank] : target{};
    u64 offset = u64(d.displacement) * t.unit;
    bool is_direct = t.base && __umul64hi(d.displacement, t.unit) == 0 && offset <= t.bytes && d.bytes <= t.bytes - offset &&
                     alignment && (u64(t.base) + offset) % alignment == 0 && u64(d.counter + 1) <= t.counter_count &&
                     (result ? __isGlobal(result) : d.bytes <= max_inline || __isGlobal(origin));
    Group::sync();
    if (!is_direct) {
        if (Group::index() == 0) hand_to_proxy(h, d, origin, result);
        return Group::sync();
    }
    apply(t.base + offset);
    Group::sync();
    if (d.counter != no_counter && Group::index() == 0) count(t.counters + d.counter);
}

__device__ inline descriptor describe(kind what, u64 count, unsigned size, int rank, long long displacement, int counter,
                                      op how = sum, unsigned char element = 0) {
    u64 bytes = __umul64hi(count, size) ? ~u64(0) / 2 / size * size : count * size; /* too many stay too many */
    return descriptor{0, what, static_cast<unsigned char>(how), element, 0, rank, displacement, bytes, nullptr, counter, {0, 0}};
}

template <class Group> __device__ inline void flush_to(const handle &h, kind level) {
    Group::sync();
    if (Group::index() == 0) {
        state *s = state_of(h);
        __threadfence_system();
        if (*static_cast<volatile u64 *>(&s->tickets) > acquire(&s->complete)) {
            u64 ticket = enqueue(h, describe(level, 0, 1, 0, 0, no_counter)), seen = 0;
            if (level == FLUSH) await(&ring_of(h)->complete, &s->complete, ticket + 1);
            while (level == FLUSH_LOCAL && seen <= ticket) seen = acquire(&ring_of(h)->locally_complete);
        }
    }
    Group::sync();
}

template <class T> struct exactly { using type = T; };

} // namespace detail

/* ---- Operations ----
 *
 * Each reaches `count` elements from `displacement`, in the units of `rank`'s window. With a `counter`, it then adds one
 * to that counter of the target, which never shows before the data. Buffers belong to the operation until a flush. */

template <class Group = thread, class T>
__device__ inline void put(const handle &h, const T *origin, u64 count, int rank, long long displacement, int counter = no_counter) {
    auto d = detail::describe(detail::PUT, count, sizeof(T), rank, displacement, counter);
    detail::operate<Group>(h, d, origin, nullptr, 1, [&](char *target) { detail::copy<Group>(target, origin, d.bytes); });
}

template <class Group = thread, class T>
__device__ inline void put_value(const handle &h, T value, int rank, long long displacement, int counter = no_counter) {
    static_assert(sizeof(T) <= detail::max_inline, "a value has at most 16 bytes");
    auto d = detail::describe(detail::PUT, 1, sizeof(T), rank, displacement, counter);
    detail::operate<Group>(h, d, &value, nullptr, alignof(T), [&](char *target) {
        if (Group::index() == 0) *reinterpret_cast<T *>(target) = value;
    });
}

template <class Group = thread, class T>
__device__ inline void get(const handle &h, T *result, u64 count, int rank, long long displacement, int counter = no_counter) {
    auto d = detail::describe(detail::GET, count, sizeof(T), rank, displacement, counter);
    detail::operate<Group>(h, d, nullptr, result, 1, [&](char *target) { detail::copy<Group>(result, target, d.bytes); });
}

/* Atomic for each element, also against the accumulates that hosts start. T is an integer of 32 or 64 bits, float or double. */
template <class Group = thread, class T>
__device__ inline void accumulate(const handle &h, const T *origin, u64 count, int rank, long long displacement, op how,
                                  int counter = no_counter) {
    auto d = detail::describe(detail::ACCUMULATE, count, sizeof(T), rank, displacement, counter, how, detail::number<T>::code);
    bool is_defined = how <= max || how == replace || (how < replace && !detail::number<T>::is_real);
    detail::operate<Group>(h, d, origin, nullptr, is_defined ? sizeof(T) : 0, [&](char *target) {
        for (u64 i = Group::index(); i < count; i += Group::size()) detail::update(reinterpret_cast<T *>(target) + i, origin[i], how);
    });
}

/* Adds `value` once, whoever calls. The old value is in `*result` after a flush. */
template <class Group = thread, class T>
__device__ inline void fetch_add(const handle &h, typename detail::exactly<T>::type value, T *result, int rank,
                                 long long displacement, int counter = no_counter) {
    auto d = detail::describe(detail::FETCH, 1, sizeof(T), rank, displacement, counter, sum, detail::number<T>::code);
    detail::operate<Group>(h, d, &value, result, sizeof(T), [&](char *target) {
        if (Group::index() == 0) *result = detail::update(reinterpret_cast<T *>(target), value, sum);
    });
}

/* ---- Completion ---- */

/* Returns when the caller's earlier operations have done with their buffers, and what they fetched is there. */
template <class Group = thread> __device__ inline void flush_local(const handle &h) { detail::flush_to<Group>(h, detail::FLUSH_LOCAL); }

/* Returns when they are complete at their targets too. */
template <class Group = thread> __device__ inline void flush(const handle &h) { detail::flush_to<Group>(h, detail::FLUSH); }

/* The value of one of this rank's counters. The calling thread can read the data of all that it counts. */
__device__ inline u64 read_counter(const handle &h, int counter) {
    if (unsigned(counter) < unsigned(h.counters))
        return detail::acquire(&detail::ring_of(h)->counters[counter]) + detail::acquire(&detail::state_of(h)->counters[counter]);
    /* The proxy finds the same fault in an empty put to this rank. No wait for such a counter lasts. */
    detail::enqueue(h, detail::describe(detail::PUT, 0, 1, h.rank, 0, counter == no_counter ? -2 : counter));
    return ~u64(0);
}

/* Returns when a counter has reached `at_least`, and all callers can read the data. */
template <class Group = thread> __device__ inline void wait_counter(const handle &h, int counter, u64 at_least) {
    if (Group::index() == 0 && unsigned(counter) >= unsigned(h.counters)) {
        read_counter(h, counter);
    } else if (Group::index() == 0) {
        /* The hosts' share is across the bus, so it is looked at less often where kernels are likely to notify. */
        for (bool is_reached = false; !is_reached;) {
            u64 by_hosts = detail::acquire(&detail::ring_of(h)->counters[counter]);
            for (int spin = 0; spin <= h.spins_ && !is_reached; spin++)
                is_reached = by_hosts + detail::acquire(&detail::state_of(h)->counters[counter]) >= at_least;
        }
    }
    Group::sync();
}

} // namespace rsrdma

#endif
