/* One-sided operations inside CUDA kernels, on an MPI window that rsrdma serves. It needs compute capability 7.0, includes
 * nothing, and compiles with nvcc and NVRTC.
 *
 * The host gets the handle from RSRDMA_Win_get_device_handle. Each call is made by one `thread`, or with the same arguments
 * by all threads of a `warp` or `block` that have not exited. Buffers are global memory, but an origin of up to 16 bytes may
 * be anywhere. A bad call writes nothing, and is an error at the host's next flush or unlock.
 *
 * The calls are at the end, under "Operations" and "Completion". rsrdma's own kernels are built on the rest.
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

struct __half;
struct __nv_bfloat16;

#define RSRDMA_INLINE_ __device__ __forceinline__

namespace rsrdma {

using handle = RSRDMA_Device_handle;
using u64 = unsigned long long;

enum op { sum, prod, min, max, bit_and, bit_or, bit_xor, replace };

/* In the place of a counter: the operation has no notification. */
constexpr int no_counter = -1;

namespace detail {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

constexpr u32 warp_size = 32, all_lanes = ~0u;

/* A thread's place among those that share some work. */
struct team { u32 index, size; };

/* The same within a warp, with the lanes of all of them. */
struct lanes { u32 index, size, mask; };

} // namespace detail

/* ---- Who calls ----
 *
 * `callers` and `any` are barriers. A warp may be the short last one of its block, and any group may have lost threads
 * that have returned, so the callers are counted. */

struct thread {
    static RSRDMA_INLINE_ unsigned index() { return 0; }
    static RSRDMA_INLINE_ unsigned size() { return 1; }
    static RSRDMA_INLINE_ void sync() {}

    using within_warp = thread;
    static RSRDMA_INLINE_ unsigned in_block() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
    static RSRDMA_INLINE_ detail::team callers() { return {0, 1}; }
    static RSRDMA_INLINE_ detail::lanes lanes() { return {0, 1, 1u << in_block() % detail::warp_size}; }
    static RSRDMA_INLINE_ bool any(bool is_true) { return is_true; }
};

struct warp {
    static RSRDMA_INLINE_ unsigned index() { return thread::in_block() % detail::warp_size; }
    static RSRDMA_INLINE_ unsigned size() {
        unsigned rest = blockDim.x * blockDim.y * blockDim.z - (thread::in_block() - index());
        return rest < detail::warp_size ? rest : detail::warp_size;
    }
    static RSRDMA_INLINE_ void sync() { __syncwarp(detail::all_lanes); }

    using within_warp = warp;
    static RSRDMA_INLINE_ detail::lanes lanes() {
        unsigned mask = __ballot_sync(detail::all_lanes, true);
        return {unsigned(__popc(mask & ((1u << index()) - 1))), unsigned(__popc(mask)), mask};
    }
    static RSRDMA_INLINE_ detail::team callers() {
        sync();
        detail::lanes own = lanes();
        return {own.index, own.size};
    }
    static RSRDMA_INLINE_ bool any(bool is_true) { return sync(), __ballot_sync(detail::all_lanes, is_true) != 0; }
};

struct block {
    static RSRDMA_INLINE_ unsigned index() { return thread::in_block(); }
    static RSRDMA_INLINE_ unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
    static RSRDMA_INLINE_ void sync() { __syncthreads(); }

    using within_warp = warp;
    static RSRDMA_INLINE_ detail::lanes lanes() { return warp::lanes(); }
    static RSRDMA_INLINE_ detail::team callers() {
        unsigned count = __syncthreads_count(true), own_warp = index() - warp::index(), before = 0;
        if (count == size()) return {index(), count};
        for (unsigned start = detail::warp_size; start < size(); start += detail::warp_size) {
            unsigned below = __syncthreads_count(index() < start);
            if (start == own_warp) before = below;
        }
        return {before + lanes().index, count};
    }
    static RSRDMA_INLINE_ bool any(bool is_true) { return __syncthreads_count(is_true) != 0; }
};

namespace detail {

/* ---- Instructions ---- */

#ifdef __CUDACC__ /* The tests' mock of a GPU has its own. */
RSRDMA_INLINE_ void *pointer_to(u64 address) { return reinterpret_cast<void *>(address); }

RSRDMA_INLINE_ u64 acquire(const u64 *word) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}
RSRDMA_INLINE_ void release(u64 *word, u64 value) { asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory"); }
RSRDMA_INLINE_ void count(u64 *word) { asm volatile("red.release.sys.global.add.u64 [%0], 1;" ::"l"(word) : "memory"); }
/* An atomic add to each of four aligned floats. In its own kernels, rsrdma takes the second line where the GPU has that. */
RSRDMA_INLINE_ void add_four(float *cells, float a, float b, float c, float d) {
    asm volatile("/* older */ red.sys.global.add.f32 [%0], %1; red.sys.global.add.f32 [%0+4], %2; "
                 "red.sys.global.add.f32 [%0+8], %3; red.sys.global.add.f32 [%0+12], %4;\n"
                 "\t// sm_90: red.sys.global.add.v4.f32 [%0], {%1, %2, %3, %4};\n" ::"l"(cells), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}
RSRDMA_INLINE_ u64 now() { u64 nanoseconds; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds)); return nanoseconds; }

/* Results must have the host's bits, whatever options the caller's kernel is compiled with. These are neither fused nor
 * flushed to zero. */
RSRDMA_INLINE_ float plus(float x, float y) { asm("add.rn.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
RSRDMA_INLINE_ float minus(float x, float y) { asm("sub.rn.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
RSRDMA_INLINE_ float times(float x, float y) { asm("mul.rn.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
RSRDMA_INLINE_ double plus(double x, double y) { asm("add.rn.f64 %0, %0, %1;" : "+d"(x) : "d"(y)); return x; }
RSRDMA_INLINE_ double times(double x, double y) { asm("mul.rn.f64 %0, %0, %1;" : "+d"(x) : "d"(y)); return x; }
RSRDMA_INLINE_ double widen(float x) { double wide; asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x)); return wide; }
RSRDMA_INLINE_ float from_half(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
RSRDMA_INLINE_ u16 to_half(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#endif

template <class T> RSRDMA_INLINE_ T &at(u64 address) { return *static_cast<T *>(pointer_to(address)); }

template <class To, class From> RSRDMA_INLINE_ To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/* Hides which function is called. The compiler then fits that into few registers, and shares them with the caller. Any other
 * call would add its registers to those of the kernel, which with more than 64 cannot have blocks of 1,024 threads. */
template <class Function> RSRDMA_INLINE_ Function *apart(Function *function) {
    Function *volatile hidden = function;
    return hidden;
}

/* The value that the first of some lanes has. */
RSRDMA_INLINE_ u64 broadcast(u32 mask, u64 value) {
    __syncwarp(mask);
    return __shfl_sync(mask, value, __popc((mask & -mask) - 1));
}

/* Sixteen bytes that move in one instruction. clang would copy a struct in halves. */
#ifdef __clang__
using pair = u64 __attribute__((ext_vector_type(2)));
#else
struct alignas(16) pair { u64 x, y; };
#endif

template <unsigned N> struct alignas(N) word { u8 bytes[N]; };

/* Up to eight bytes, at any address. */
RSRDMA_INLINE_ u64 load(u64 address, u32 size) {
    if ((address & (size - 1)) == 0)
        return size == 8 ? at<u64>(address) : size == 4 ? at<u32>(address) : size == 2 ? at<u16>(address) : at<u8>(address);
    u64 value = 0;
#pragma unroll 1
    for (u32 i = 0; i < size; i++) value |= u64(at<u8>(address + i)) << 8 * i;
    return value;
}

RSRDMA_INLINE_ void store(u64 address, u32 size, u64 value) {
    if (address & (size - 1)) {
#pragma unroll 1
        for (u32 i = 0; i < size; i++) at<u8>(address + i) = u8(value >> 8 * i);
    } else if (size == 8) at<u64>(address) = value;
    else if (size == 4) at<u32>(address) = u32(value);
    else if (size == 2) at<u16>(address) = u16(value);
    else at<u8>(address) = u8(value);
}

/* ---- Arithmetic: `a` is the target's element, and `b` the origin's. gpu-cuda/src/piece.rs has the same codes. ---- */

enum operation : u8 { SUM, PROD, MIN, MAX, LAND, LOR, LXOR, BAND, BOR, BXOR, MINLOC, MAXLOC, REPLACE, NO_OP, COMPARE_SWAP, COPY };
enum family : u8 { UNSIGNED, SIGNED, REAL, BFLOAT, COMPLEX, INT_INT, FLOAT_INT, FLOAT_FLOAT };

/* A thread takes `width` bytes at a time, which are whole elements of `size` bytes. It takes several elements only if they
 * are aligned, and no more than fill four bytes, or sixteen in a copy and in a sum of floats that fetches nothing. */
struct arithmetic { u8 op, family, size, width; };

/* 16-bit reals are computed as floats, which are wide enough that rounding twice does no harm. */
RSRDMA_INLINE_ float to_float(u64 bits, u32 size, bool is_bfloat = false) {
    return size == 2 && !is_bfloat ? from_half(u16(bits)) : bits_as<float>(u32(is_bfloat ? bits << 16 : bits));
}

RSRDMA_INLINE_ u64 from_float(float x, u32 size, bool is_bfloat = false) {
    u32 bits = bits_as<u32>(x);
    if (!is_bfloat) return size == 2 ? to_half(x) : bits;
    bool is_nan = bits << 1 > 0xff000000;
    return is_nan ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

RSRDMA_INLINE_ u64 combine_integers(u8 op, u64 a, u64 b, u64 sign) {
    switch (op) {
    case SUM: return a + b;
    case PROD: return a * b;
    case MIN: return (b ^ sign) < (a ^ sign) ? b : a;
    case MAX: return (b ^ sign) > (a ^ sign) ? b : a;
    case LAND: return a && b;
    case LOR: return a || b;
    case LXOR: return !a != !b;
    case BAND: return a & b;
    case BOR: return a | b;
    default: return a ^ b;
    }
}

/* Where a NaN leaves two values unordered, the target's stays. */
RSRDMA_INLINE_ u64 combine_reals(u8 op, u64 a, u64 b, u32 size, bool is_bfloat) {
    double x = bits_as<double>(a), y = bits_as<double>(b);
    if (size < 8) {
        float p = to_float(a, size, is_bfloat), q = to_float(b, size, is_bfloat);
        if (op <= PROD) return from_float(op == SUM ? plus(p, q) : times(p, q), size, is_bfloat);
        x = widen(p), y = widen(q);
    }
    if (op <= PROD) return bits_as<u64>(op == SUM ? plus(x, y) : times(x, y));
    return (op == MIN ? y < x : y > x) ? b : a;
}

RSRDMA_INLINE_ u64 combine_complex(u8 op, u64 a, u64 b, u32 part) {
    float p = to_float(a, part), q = to_float(a >> 8 * part, part), r = to_float(b, part), s = to_float(b >> 8 * part, part);
    float real = op == SUM ? plus(p, r) : minus(times(p, r), times(q, s));
    float imaginary = op == SUM ? plus(q, s) : plus(times(p, s), times(q, r));
    return from_float(real, part) | from_float(imaginary, part) << 8 * part;
}

/* A double holds every int and every float exactly. */
RSRDMA_INLINE_ double half_of_pair(u64 bits, bool is_float) { return is_float ? widen(to_float(bits, 4)) : int(bits); }

RSRDMA_INLINE_ u64 combine_pairs(u8 op, u8 family, u64 a, u64 b) {
    double x = half_of_pair(a, family != INT_INT), y = half_of_pair(b, family != INT_INT);
    if (x != y) return (op == MINLOC ? y < x : y > x) ? b : a;
    return half_of_pair(b >> 32, family == FLOAT_FLOAT) < half_of_pair(a >> 32, family == FLOAT_FLOAT) ? b : a;
}

RSRDMA_INLINE_ u64 combine(arithmetic how, u64 a, u64 b) {
    if (how.op >= REPLACE) return how.op == NO_OP ? a : b;
    if (how.family <= SIGNED) return combine_integers(how.op, a, b, u64(how.family == SIGNED) << (8 * how.size - 1));
    if (how.family <= BFLOAT) return combine_reals(how.op, a, b, how.size, how.family == BFLOAT);
    return how.family == COMPLEX ? combine_complex(how.op, a, b, how.size / 2) : combine_pairs(how.op, how.family, a, b);
}

RSRDMA_INLINE_ u64 mask_of(u32 size) { return ~0ull >> (64 - 8 * size); }

/* The atomic add of floats takes subnormals for zero. From 2^-100 on, an addend hides them and cannot give one. */
RSRDMA_INLINE_ bool hides_subnormals(u32 addend) { return (addend & 0x7fffffff) >= (127 - 100) << 23; }

/* Combines the elements of `value` into those at `target`, and gives the old ones. `expected` is for a compare-and-swap.
 *
 * It is atomic if the address is aligned. Other addresses are updated by their owner alone, one batch after the other.
 * The atomics have the system's scope, since the memory may be another GPU's. */
RSRDMA_INLINE_ u64 update(arithmetic how, u64 target, u64 value, u64 expected = 0) {
    bool is_aligned = (target & (how.width - 1)) == 0, is_wide = how.width == 8;
    if (is_aligned && how.op == SUM && how.size >= 4 && how.family <= REAL) {
        if (how.family != REAL) return is_wide ? atomicAdd_system(&at<u64>(target), value) : atomicAdd_system(&at<u32>(target), u32(value));
        if (is_wide) return bits_as<u64>(atomicAdd_system(&at<double>(target), bits_as<double>(value)));
        if (hides_subnormals(u32(value))) return bits_as<u32>(atomicAdd_system(&at<float>(target), to_float(value, 4)));
    }
    u32 shift = is_aligned ? 8 * (target & 3) : 0;
    if (is_aligned) target &= ~3ull;
    u64 seen = !is_aligned ? load(target, how.width) : is_wide ? at<volatile u64>(target) : at<volatile u32>(target), old;
    do {
        u64 next = old = seen;
        if (how.op == COMPARE_SWAP && (old >> shift & mask_of(how.size)) != expected) break;
#pragma unroll 1
        for (u32 bit = shift; bit < shift + 8 * how.width; bit += 8 * how.size) {
            u64 element = combine(how, old >> bit & mask_of(how.size), value >> (bit - shift) & mask_of(how.size));
            next ^= ((element ^ old >> bit) & mask_of(how.size)) << bit;
        }
        if (next == old) break;
        if (!is_aligned) store(target, how.width, next);
        else seen = is_wide ? atomicCAS_system(&at<u64>(target), old, next) : atomicCAS_system(&at<u32>(target), u32(old), u32(next));
    } while (seen != old);
    return old >> shift;
}

/* Adds four floats, at once unless an addend is tiny. */
RSRDMA_INLINE_ void add_vector(u64 target, pair values) {
    u32 a = u32(values.x), b = u32(values.x >> 32), c = u32(values.y), d = u32(values.y >> 32);
    if (hides_subnormals(a) && hides_subnormals(b) && hides_subnormals(c) && hides_subnormals(d))
        return add_four(&at<float>(target), to_float(a, 4), to_float(b, 4), to_float(c, 4), to_float(d, 4));
#pragma unroll 1
    for (u32 i = 0; i < 4; i++) update({SUM, REAL, 4, 4}, (target + 4 * i) & ~3ull, u32((i < 2 ? values.x : values.y) >> i % 2 * 32));
}

/* ---- Pieces: what the host cuts an operation into ---- */

/* `count` blocks of `len` bytes. Its units are the `how.width` bytes that a thread takes at a time. */
struct alignas(16) piece {
    u64 target, origin, result;                       /* zero if not used */
    i64 target_stride, origin_stride, result_stride; /* the value to compare with is one stride behind the origin */
    u32 len, count;
    arithmetic how;
    u32 listed; /* its lowest three bits: the operands whose stride is the address of a list of offsets */
};

/* The host's memory is across the bus, so it is read in as few loads as can be. */
RSRDMA_INLINE_ piece read_piece(u64 address) {
    pair a = at<pair>(address), b = at<pair>(address + 16), c = at<pair>(address + 32), d = at<pair>(address + 48);
    return {a.x, a.y, b.x, i64(b.y), i64(c.x), i64(c.y), u32(d.x), u32(d.x >> 32), bits_as<arithmetic>(u32(d.y)), u32(d.y >> 32)};
}

RSRDMA_INLINE_ u32 units_of(const piece &p) { return p.len / p.how.width * p.count; }

enum operand { TARGET, ORIGIN, RESULT };

/* The address of a unit in one of the operands. */
RSRDMA_INLINE_ u64 locate(const piece &p, u32 unit, operand which) {
    u64 start = which == TARGET ? p.target : which == ORIGIN ? p.origin : p.result;
    i64 stride = which == TARGET ? p.target_stride : which == ORIGIN ? p.origin_stride : p.result_stride;
    u32 offset = unit * p.how.width, block = p.count == 1 ? 0 : offset / p.len;
    return start + (p.listed >> which & 1 ? at<i64>(stride + sizeof(i64) * block) : block * stride) + (offset - block * p.len);
}

RSRDMA_INLINE_ void apply_unit(const piece &p, u32 unit) {
    u64 target = locate(p, unit, TARGET), origin = locate(p, unit, ORIGIN);
    if (p.how.width == 16) {
        if (p.how.op == COPY) at<pair>(target) = at<pair>(origin);
        else add_vector(target, at<pair>(origin));
        return;
    }
    u64 value = p.how.op == NO_OP ? 0 : load(origin, p.how.width);
    if (p.how.op != COPY) {
        value = update(p.how, target, value, p.how.op == COMPARE_SWAP ? load(origin + p.origin_stride, p.how.size) : 0);
        if (!p.result) return;
        target = locate(p, unit, RESULT);
    }
    store(target, p.how.width, value);
}

/* ---- The mailbox: work of the host's for whichever threads can run ----
 *
 * What a thread waits for may need the GPU to move data: its own buffers, or what has arrived for its window. The host
 * cannot count on a launch for that, since the waiting kernel may hold the multiprocessors, the hardware queue or the
 * driver. So the host posts one batch of pieces at a time, and both its own kernel and every waiting thread serve it.
 *
 * One thread locks the board, reads the post and opens the batch. Warps then claim its shares. Whoever ends the last one
 * tells the host, and unlocks the board. A thread that opens a batch stays until every share is claimed, so an open batch
 * always ends. gpu-cuda/src/mailbox.rs has the host's side. */

/* What the host has posted: each of `pieces` is cut into `shares`. It is light if one thread gets through a share quickly. */
struct post { u32 number; u16 pieces, shares : 15, is_light : 1; };

/* In the host's memory, where the pieces follow it. */
struct mailbox {
    alignas(128) u64 posted;
    alignas(128) u64 finished;
};

/* In the GPU's memory. */
struct alignas(16) board { u64 unfinished, opened, is_locked, unclaimed, declined_at, mailbox; };

/* Which batches some threads take: the light ones, those that one block gets through quickly, or all. */
enum appetite { LIGHT, SMALL, ALL };

RSRDMA_INLINE_ bool takes(appetite threads, post batch) {
    return threads == ALL || (threads == LIGHT ? batch.is_light : u32(batch.pieces) * batch.shares <= warp_size);
}

enum outlook { NO_WORK, TOO_MUCH, UNKNOWN, WORK };

/* Looks for work, and opens a batch if one is posted. After WORK, the thread has to serve. */
RSRDMA_INLINE_ outlook look(u64 address, appetite threads) {
    /* Lone threads would only hold a heavy batch up. So they leave the board to others for some nanoseconds, and take the
     * batch for a light one only if none has come for it by then. */
    constexpr u64 patience = 200 * 1000;
    board &b = at<board>(address);
    if (i64(acquire(&b.unclaimed)) > 0) return takes(threads, bits_as<post>(acquire(&b.opened))) ? WORK : TOO_MUCH;
    u64 declined_at = threads == LIGHT ? acquire(&b.declined_at) : 0;
    if (declined_at && now() - declined_at < patience) return TOO_MUCH;
    if (acquire(&b.is_locked) || atomicCAS_system(&b.is_locked, 0ull, 1ull)) return UNKNOWN;
    __threadfence();
    post batch = bits_as<post>(acquire(&at<mailbox>(b.mailbox).posted));
    if (batch.pieces == 0 || batch.number == bits_as<post>(b.opened).number) return release(&b.is_locked, 0), NO_WORK;
    if (declined_at && declined_at == b.declined_at) batch.is_light = true;
    if (!takes(threads, batch)) {
        if (threads == LIGHT && !b.declined_at) b.declined_at = now();
        return release(&b.is_locked, 0), TOO_MUCH;
    }
    b.unfinished = u32(batch.pieces) * batch.shares, b.opened = bits_as<u64>(batch), b.declined_at = 0;
    release(&b.unclaimed, u32(batch.pieces) * batch.shares);
    return WORK;
}

__device__ __noinline__ inline void serve_unit(const piece &p, u32 unit) { apply_unit(p, unit); }

/* Applies shares until none is left to claim. */
__device__ __noinline__ inline void serve(u64 address, lanes own) {
    board &b = at<board>(address);
    for (;;) {
        u64 claimed = 0;
        if (own.index == 0 && i64(acquire(&b.unclaimed)) > 0) claimed = atomicAdd(&b.unclaimed, ~0ull), __threadfence();
        if (i64(claimed = broadcast(own.mask, claimed)) <= 0) return;

        /* A share is every so-manyth run of 32 units, however many lanes there are to apply it. */
        u32 shares = bits_as<post>(acquire(&b.opened)).shares, share = u32(claimed - 1);
        piece p = read_piece(b.mailbox + sizeof(mailbox) + share / shares * sizeof(piece));
#pragma unroll 1
        for (u32 run = share % shares * warp_size, units = units_of(p); run < units; run += shares * warp_size)
#pragma unroll 1
            for (u32 unit = run + own.index; unit < run + warp_size && unit < units; unit += own.size) serve_unit(p, unit);

        __syncwarp(own.mask);
        if (own.index != 0) continue;
        __threadfence();
        if (atomicAdd(&b.unfinished, ~0ull) != 1) continue;
        __threadfence();
        release(&at<mailbox>(b.mailbox).finished, bits_as<post>(b.opened).number);
        release(&b.is_locked, 0);
    }
}

/* ---- What the host has set up for a window. gpu-cuda/src/proxy has the same types. ---- */

constexpr u32 max_counters = 128, slots = 4096, max_inline = 16, slot_payload = 256, max_payload = 64 * 1024;

enum kind : u8 { PUT, GET, ACCUMULATE, FETCH, SWAP, STREAM_CALL, FLUSH_LOCAL, FLUSH, BAD_BUFFER, BAD_INDEX };

/* Where the data of the origin is. */
enum source : u8 { IN_BUFFER, IN_DESCRIPTOR, IN_PAYLOAD };

struct alignas(16) descriptor {
    u64 sequence; /* its ticket plus one, written last */
    u8 kind, op, element, source;
    int rank;
    i64 displacement;
    u64 bytes, buffer;
    i64 counter;
    u64 value[2];
};

/* In the host's memory. Kernels write only the slots and their payloads. */
struct ring {
    alignas(128) u64 consumed;
    alignas(128) u64 locally_complete;
    alignas(128) u64 complete;
    alignas(128) u64 counters[max_counters]; /* the notifications that hosts have raised */
    descriptor slot[slots];
    u8 payload[slots * slot_payload + max_payload]; /* a long one takes the tickets of further slots, and never wraps */
};

/* A rank, as kernels reach it. `base` is null unless that is by loads and stores. */
struct alignas(16) target {
    u64 base, counters, bytes;
    u32 unit;
    u16 counter_count;
    bool takes_atomics, is_mapped;
};

/* A count of the ring's, as last seen. */
struct watched { u64 seen, is_being_read; };

/* In the GPU's memory, where a `target` for each rank follows it. */
struct state {
    alignas(128) u64 counters[max_counters]; /* the notifications that kernels have raised */
    u64 awaited[max_counters];               /* how many of them streams have waited for */
    alignas(128) u64 tickets;
    watched consumed, locally_complete, complete;
    u64 stream_calls; /* how many are over */
    u64 board;
};

RSRDMA_INLINE_ state &state_of(const handle &h) { return at<state>(u64(h.state_)); }
RSRDMA_INLINE_ ring &ring_of(const handle &h) { return at<ring>(u64(h.ring_)); }

/* ---- Waiting ---- */

/* Serves the mailbox until `is_over`, which only the first caller asks. Every wait of a kernel is this one. */
template <class Group, class IsOver> RSRDMA_INLINE_ void wait(const handle &h, team callers, IsOver is_over) {
    for (;;) {
        bool has_ended = false;
        if (callers.index == 0)
            while (!(has_ended = is_over()) && look(state_of(h).board, callers.size < warp_size ? LIGHT : ALL) != WORK) {}
        if (Group::any(has_ended)) return;
        apart(serve)(state_of(h).board, Group::lanes());
    }
}

/* Whether a count in the ring has reached `least`. A look at it crosses the bus, which thousands of waiting threads would
 * keep from the data that they wait for. So one looks at a time, and shares what it saw. */
RSRDMA_INLINE_ bool has_reached(const u64 *in_ring, watched &count, u64 least) {
    if (acquire(&count.seen) >= least) return true;
    if (acquire(&count.is_being_read) || atomicCAS_system(&count.is_being_read, 0ull, 1ull)) return __nanosleep(500), false;
    u64 latest = acquire(in_ring);
    __threadfence();
    atomicMax(&count.seen, latest);
    *static_cast<volatile u64 *>(&count.is_being_read) = 0;
    return latest >= least;
}

/* ---- Copies ---- */

template <class Word> RSRDMA_INLINE_ void copy_as(team threads, void *destination, const void *source, u64 bytes) {
    constexpr u32 batch = 4; /* loads in flight */
    Word *to = static_cast<Word *>(destination) + threads.index;
    const Word *from = static_cast<const Word *>(source) + threads.index;
    i64 left = bytes / sizeof(Word) - threads.index;
    u32 step = threads.size;
#pragma unroll 1
    for (; left > (batch - 1) * step; left -= batch * step, to += batch * step, from += batch * step) {
        Word loaded[batch];
        for (u32 j = 0; j < batch; j++) loaded[j] = from[j * step];
        for (u32 j = 0; j < batch; j++) to[j * step] = loaded[j];
    }
#pragma unroll 1
    for (; left > 0; left -= step, to += step, from += step) *to = *from;
}

RSRDMA_INLINE_ void copy(team threads, void *to, const void *from, u64 bytes) {
    u64 all = u64(to) | u64(from) | bytes;
    if (all % 16 == 0) copy_as<pair>(threads, to, from, bytes);
    else if (all % 8 == 0) copy_as<word<8>>(threads, to, from, bytes);
    else if (all % 4 == 0) copy_as<word<4>>(threads, to, from, bytes);
    else copy_as<word<1>>(threads, to, from, bytes);
}

/* ---- The proxy back end ---- */

/* Hands a descriptor to the host, with a copy of its buffer if it has a payload. The callers are a thread or a warp. It
 * returns the number of tickets up to its own. */
template <class Group> __device__ __noinline__ u64 enqueue(handle h, const descriptor &d) {
    state &s = state_of(h);
    ring &r = ring_of(h);
    lanes own = Group::lanes();
    u64 tickets = d.source == IN_PAYLOAD ? (d.bytes + slot_payload - 1) / slot_payload : 1;
    u64 first = broadcast(own.mask, own.index == 0 ? atomicAdd(&s.tickets, tickets) : 0), end = first + tickets;
    if (end > slots) wait<Group>(h, {own.index, own.size}, [&] { return has_reached(&r.consumed, s.consumed, end - slots); });
    if (d.source == IN_PAYLOAD) copy({own.index, own.size}, r.payload + first % slots * slot_payload, &at<u8>(d.buffer), d.bytes);
    Group::sync();
    if (own.index == 0) {
        r.slot[first % slots] = d;
        release(&r.slot[first % slots].sequence, first + 1);
    }
    return end;
}

/* As `enqueue`, for any group. Its first warp does the work. */
template <class Group> RSRDMA_INLINE_ void hand_to_proxy(const handle &h, team callers, descriptor d) {
    if (callers.index == Group::lanes().index) apart(enqueue<typename Group::within_warp>)(h, d);
    Group::sync();
}

RSRDMA_INLINE_ descriptor describe(kind what, u64 count, u32 size, int rank, i64 displacement, int counter, op how = sum, u8 element = 0) {
    u64 bytes = __umul64hi(count, size) ? ~u64(0) / 2 / size * size : count * size; /* too many stay too many */
    return descriptor{0, what, u8(how), element, IN_BUFFER, rank, displacement, bytes, 0, counter, {0, 0}};
}

template <class Group> RSRDMA_INLINE_ void flush_to(const handle &h, kind level) {
    state &s = state_of(h);
    team callers = Group::callers();
    u64 end = 0;
    if (callers.index == 0) {
        __threadfence_system();
        if (acquire(&s.tickets) > acquire(&s.complete.seen)) end = apart(enqueue<thread>)(h, describe(level, 0, 1, 0, 0, no_counter));
    }
    wait<Group>(h, callers, [&] {
        if (end == 0) return true;
        return level == FLUSH ? has_reached(&ring_of(h).complete, s.complete, end)
                              : has_reached(&ring_of(h).locally_complete, s.locally_complete, end);
    });
}

/* ---- Either back end ---- */

/* The types that can be accumulated, with their codes in a descriptor. */
template <class T> struct number;
template <u8 Code, family Family, class Bits> struct number_as {
    static constexpr u8 code = Code, family = Family;
    using bits = Bits;
};
template <> struct number<int> : number_as<0, SIGNED, u32> {};
template <> struct number<unsigned> : number_as<1, UNSIGNED, u32> {};
template <> struct number<long> : number_as<2, SIGNED, u64> {};
template <> struct number<long long> : number_as<2, SIGNED, u64> {};
template <> struct number<unsigned long> : number_as<3, UNSIGNED, u64> {};
template <> struct number<u64> : number_as<3, UNSIGNED, u64> {};
template <> struct number<float> : number_as<4, REAL, u32> {};
template <> struct number<double> : number_as<5, REAL, u64> {};
template <> struct number<__half> : number_as<6, REAL, u16> {};
template <> struct number<__nv_bfloat16> : number_as<7, BFLOAT, u16> {};

template <class T> RSRDMA_INLINE_ u64 bits_of(const T &value) { return bits_as<typename number<T>::bits>(value); }

/* As `update`, for one element of a kernel's own operation. */
template <class T> RSRDMA_INLINE_ void update_as(u8 how, u64 target, const T &value, T *result = nullptr, u64 expected = 0) {
    using bits = typename number<T>::bits;
    u64 old = update(arithmetic{how, number<T>::family, sizeof(T), sizeof(T)}, target, bits_of(value), expected);
    if (result) *reinterpret_cast<bits *>(result) = bits(old);
}

/* Carries out any operation. `origin` is null for a get, and `result` for what fetches nothing.
 *
 * `apply` gets the callers and the target's address if that is mapped and the call is right. All else goes to the proxy,
 * whose check names what is wrong. An `alignment` of zero says that something is. */
template <class Group, class Apply>
RSRDMA_INLINE_ void operate(const handle &h, descriptor d, const void *origin, void *result, u32 alignment, Apply apply) {
    target t = u32(d.rank) < u32(h.size) ? at<target>(u64(h.state_) + sizeof(state) + d.rank * sizeof(target)) : target{};
    u64 offset = u64(d.displacement) * t.unit;
    bool is_inline = origin && d.bytes <= max_inline;
    const void *buffer = result ? result : is_inline ? nullptr : origin;
    bool is_reachable = buffer ? __isGlobal(buffer) : d.bytes == 0 || (is_inline && d.kind != FETCH && d.kind != SWAP);
    bool is_direct = t.base && is_reachable && (d.kind < ACCUMULATE || t.takes_atomics) && __umul64hi(d.displacement, t.unit) == 0 &&
                     offset <= t.bytes && d.bytes <= t.bytes - offset && alignment && (t.base + offset) % alignment == 0 &&
                     u64(d.counter + 1) <= t.counter_count;
    team callers = Group::callers();
    if (is_direct) {
        apply(callers, t.base + offset);
        Group::sync();
        if (d.counter != no_counter && callers.index == 0) count(&at<u64>(t.counters) + d.counter);
        return;
    }
    for (u32 i = 0; i < max_inline; i++)
        if (is_inline && i < d.bytes) d.value[i / 8] |= u64(static_cast<const u8 *>(origin)[i]) << i % 8 * 8;
    d.buffer = u64(buffer);
    if (!is_reachable) d.kind = BAD_BUFFER;
    else if (is_inline) d.source = IN_DESCRIPTOR;
    /* What has to pass through the host's memory anyway is sent soonest if the callers put it there. */
    else if (origin && !t.is_mapped && d.bytes <= max_payload && d.bytes <= callers.size * slot_payload) d.source = IN_PAYLOAD;
    hand_to_proxy<Group>(h, callers, d);
}

template <class T> struct exactly { using type = T; };

} // namespace detail

/* ---- Operations ----
 *
 * Each reaches `count` elements from `displacement`, in the units of `rank`'s window. With a `counter`, it then adds one
 * to that counter of the target, which never shows before the data. Buffers belong to the operation until a flush. */

template <class Group = thread, class T>
RSRDMA_INLINE_ void put(const handle &h, const T *origin, u64 count, int rank, long long displacement, int counter = no_counter) {
    auto d = detail::describe(detail::PUT, count, sizeof(T), rank, displacement, counter);
    detail::operate<Group>(h, d, origin, nullptr, 1, [&](detail::team callers, u64 target) {
        detail::copy(callers, &detail::at<char>(target), origin, d.bytes);
    });
}

template <class Group = thread, class T>
RSRDMA_INLINE_ void put_value(const handle &h, T value, int rank, long long displacement, int counter = no_counter) {
    static_assert(sizeof(T) <= detail::max_inline, "a value has at most 16 bytes");
    auto d = detail::describe(detail::PUT, 1, sizeof(T), rank, displacement, counter);
    detail::operate<Group>(h, d, &value, nullptr, alignof(T), [&](detail::team callers, u64 target) {
        if (callers.index == 0) detail::at<T>(target) = value;
    });
}

template <class Group = thread, class T>
RSRDMA_INLINE_ void get(const handle &h, T *result, u64 count, int rank, long long displacement, int counter = no_counter) {
    auto d = detail::describe(detail::GET, count, sizeof(T), rank, displacement, counter);
    detail::operate<Group>(h, d, nullptr, result, 1, [&](detail::team callers, u64 target) {
        detail::copy(callers, result, &detail::at<char>(target), d.bytes);
    });
}

/* Atomic for each element, also against the accumulates that hosts start. Here and below, T is an integer of 32 or 64
 * bits, float, double, __half or __nv_bfloat16. */
template <class Group = thread, class T>
RSRDMA_INLINE_ void accumulate(const handle &h, const T *origin, u64 count, int rank, long long displacement, op how,
                               int counter = no_counter) {
    using namespace detail;
    auto d = describe(ACCUMULATE, count, sizeof(T), rank, displacement, counter, how, number<T>::code);
    bool is_defined = how <= max || how == replace || (how < replace && number<T>::family <= SIGNED);
    u8 code = how <= max ? u8(how) : how == replace ? u8(REPLACE) : u8(how - bit_and + BAND);
    operate<Group>(h, d, origin, nullptr, is_defined ? sizeof(T) : 0, [&](team callers, u64 target) {
        for (u64 i = callers.index; i < count; i += callers.size) update_as(code, target + i * sizeof(T), origin[i]);
    });
}

/* Adds `value` once, whoever calls. The old value is in `*result` after a flush. */
template <class Group = thread, class T>
RSRDMA_INLINE_ void fetch_add(const handle &h, typename detail::exactly<T>::type value, T *result, int rank, long long displacement,
                              int counter = no_counter) {
    using namespace detail;
    auto d = describe(FETCH, 1, sizeof(T), rank, displacement, counter, sum, number<T>::code);
    operate<Group>(h, d, &value, result, sizeof(T), [&](team callers, u64 target) {
        if (callers.index == 0) update_as(SUM, target, value, result);
    });
}

/* Stores `value` if the target has the bits of `expected`, once, whoever calls. The old value is in `*result` after a flush. */
template <class Group = thread, class T>
RSRDMA_INLINE_ void compare_and_swap(const handle &h, typename detail::exactly<T>::type value, typename detail::exactly<T>::type expected,
                                     T *result, int rank, long long displacement, int counter = no_counter) {
    using namespace detail;
    auto d = describe(SWAP, 1, sizeof(T), rank, displacement, counter, sum, number<T>::code);
    d.value[1] = bits_of(expected);
    operate<Group>(h, d, &value, result, sizeof(T), [&](team callers, u64 target) {
        if (callers.index == 0) update_as(COMPARE_SWAP, target, value, result, bits_of(expected));
    });
}

/* ---- Completion ---- */

/* Returns when the caller's earlier operations have done with their buffers, and what they fetched is there. */
template <class Group = thread> RSRDMA_INLINE_ void flush_local(const handle &h) { detail::flush_to<Group>(h, detail::FLUSH_LOCAL); }

/* Returns when they are complete at their targets too. */
template <class Group = thread> RSRDMA_INLINE_ void flush(const handle &h) { detail::flush_to<Group>(h, detail::FLUSH); }

/* The value of one of this rank's counters. The calling thread can read the data of all that it counts. */
RSRDMA_INLINE_ u64 read_counter(const handle &h, int counter) {
    using namespace detail;
    if (u32(counter) >= u32(h.counters)) {
        /* The proxy finds the same fault in an empty put to this rank. No wait for such a counter lasts. */
        apart(enqueue<thread>)(h, describe(PUT, 0, 1, h.rank, 0, counter == no_counter ? -2 : counter));
        return ~u64(0);
    }
    /* The caller may be waiting in a loop of its own. */
    if (look(state_of(h).board, LIGHT) == WORK) apart(serve)(state_of(h).board, thread::lanes());
    return acquire(&ring_of(h).counters[counter]) + acquire(&state_of(h).counters[counter]);
}

/* Returns when a counter has reached `at_least`, and all callers can read the data. */
template <class Group = thread> RSRDMA_INLINE_ void wait_counter(const handle &h, int counter, u64 at_least) {
    using namespace detail;
    wait<Group>(h, Group::callers(), [&] {
        if (u32(counter) >= u32(h.counters)) return read_counter(h, counter) != 0;
        /* The hosts' share is across the bus, so it is looked at less often where kernels are likely to notify. */
        u64 by_hosts = acquire(&ring_of(h).counters[counter]);
        for (int spin = 0; spin <= h.spins_; spin++)
            if (by_hosts + acquire(&state_of(h).counters[counter]) >= at_least) return true;
        return false;
    });
}

} // namespace rsrdma

#undef RSRDMA_INLINE_

#endif
