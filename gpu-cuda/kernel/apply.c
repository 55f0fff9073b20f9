/* The kernels. Each applies independent pieces, and then tells the host.
 *
 * `make ptx` compiles them to apply.ptx, which the crate carries. The tests' mock driver runs this same source on the CPU.
 * The arithmetic must give the bits that osc-rdma/src/reduce does, so nothing may be fused or flushed to zero. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;
typedef u64 u64x2 __attribute__((vector_size(16)));

#define INLINE static inline __attribute__((always_inline))
#ifndef MACHINE
#define MACHINE "nvptx.h"
#endif
#include MACHINE

/* src/piece.rs has the same three types. */
enum op { SUM, PROD, MIN, MAX, LAND, LOR, LXOR, BAND, BOR, BXOR, MINLOC, MAXLOC, REPLACE, NO_OP, COMPARE_SWAP, COPY };
enum kind { UNSIGNED, SIGNED, REAL, COMPLEX, INT_INT, FLOAT_INT, FLOAT_FLOAT };

/* `count` blocks of `len` bytes. A thread takes `width` bytes at a time, which are whole elements of `size` bytes. It takes
 * several elements only if they are aligned, and no more than fill four bytes. */
struct __attribute__((aligned(16))) piece {
    u64 target, origin, result; /* zero if not used */
    i64 target_stride, origin_stride, result_stride; /* the value to compare with is one stride behind the origin */
    u32 len, count;
    u8 op, kind, size, width;
};

#define BITS_AS(type, from, bits) ((union { from in; type out; }){.in = (bits)}.out)

/* ---- Up to eight bytes, at any address ---- */

INLINE u64 mask(u32 size) { return ~0ull >> (64 - 8 * size); }

INLINE u64 load(u64 address, u32 size) {
    if ((address & (size - 1)) == 0)
        return size == 8 ? AT(u64, address) : size == 4 ? AT(u32, address) : size == 2 ? AT(u16, address) : AT(u8, address);
    u64 value = 0;
    for (u32 i = 0; i < size; i++) value |= (u64)AT(u8, address + i) << 8 * i;
    return value;
}

INLINE void store(u64 address, u32 size, u64 value) {
    if (address & (size - 1))
        for (u32 i = 0; i < size; i++) AT(u8, address + i) = value >> 8 * i;
    else if (size == 8) AT(u64, address) = value;
    else if (size == 4) AT(u32, address) = value;
    else if (size == 2) AT(u16, address) = value;
    else AT(u8, address) = value;
}

/* ---- One element: `a` is the target's, and `b` the origin's ---- */

/* Halves are computed as floats, which are wide enough that rounding twice does no harm. */
INLINE float to_float(u64 bits, u32 size) { return size == 2 ? BITS_AS(_Float16, u16, bits) : BITS_AS(float, u32, bits); }
INLINE u64 from_float(float x, u32 size) { return size == 2 ? BITS_AS(u16, _Float16, x) : BITS_AS(u32, float, x); }

INLINE u64 combine_integers(enum op op, u64 a, u64 b, u64 sign) {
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
INLINE u64 combine_reals(enum op op, u64 a, u64 b, u32 size) {
    if (size == 8) {
        double x = BITS_AS(double, u64, a), y = BITS_AS(double, u64, b);
        if (op == SUM || op == PROD) return BITS_AS(u64, double, op == SUM ? x + y : x * y);
        return (op == MIN ? y < x : y > x) ? b : a;
    }
    float x = to_float(a, size), y = to_float(b, size);
    if (op == SUM || op == PROD) return from_float(op == SUM ? x + y : x * y, size);
    return (op == MIN ? y < x : y > x) ? b : a;
}

INLINE u64 combine_complex(enum op op, u64 a, u64 b, u32 part) {
    float p = to_float(a, part), q = to_float(a >> 8 * part, part), r = to_float(b, part), s = to_float(b >> 8 * part, part);
    float real = op == SUM ? p + r : p * r - q * s, imaginary = op == SUM ? q + s : p * s + q * r;
    return from_float(real, part) | from_float(imaginary, part) << 8 * part;
}

/* A double holds every int and every float exactly. */
INLINE double half_of_pair(u32 bits, int is_float) { return is_float ? (double)BITS_AS(float, u32, bits) : (int)bits; }

INLINE u64 combine_pairs(enum op op, enum kind kind, u64 a, u64 b) {
    double x = half_of_pair(a, kind != INT_INT), i = half_of_pair(a >> 32, kind == FLOAT_FLOAT);
    double y = half_of_pair(b, kind != INT_INT), j = half_of_pair(b >> 32, kind == FLOAT_FLOAT);
    return (op == MINLOC ? y < x : y > x) || (y == x && j < i) ? b : a;
}

INLINE u64 combine(struct piece p, u64 a, u64 b) {
    if (p.op == REPLACE) return b;
    if (p.op == NO_OP) return a;
    if (p.op == COMPARE_SWAP) return a == load(p.origin + p.origin_stride, p.size) ? b : a;
    if (p.kind <= SIGNED) return combine_integers(p.op, a, b, (u64)(p.kind == SIGNED) << (8 * p.size - 1));
    if (p.kind == REAL) return combine_reals(p.op, a, b, p.size);
    return p.kind == COMPLEX ? combine_complex(p.op, a, b, p.size / 2) : combine_pairs(p.op, p.kind, a, b);
}

/* ---- One thread's share of a piece ---- */

/* Combines the elements of `value` into those at `target`, and gives the old ones.
 *
 * It is atomic if the address is aligned. Other addresses are touched by their owner's launches alone. */
INLINE u64 update(struct piece p, u64 target, u64 value) {
    int is_aligned = (target & (p.width - 1)) == 0;
    u64 word = p.width == 8 ? target : target & ~3ull, shift = is_aligned ? 8 * (target - word) : 0;
    u64 seen = !is_aligned ? load(target, p.width) : p.width == 8 ? AT(volatile u64, word) : AT(volatile u32, word), old;
    do {
        u64 new = old = seen, one = mask(p.size);
        for (u32 bit = 0; bit < 8u * p.width; bit += 8 * p.size) {
            u64 element = combine(p, old >> (shift + bit) & one, value >> bit & one);
            new = (new & ~(one << (shift + bit))) | (element & one) << (shift + bit);
        }
        if (new == old) break;
        if (is_aligned) seen = p.width == 8 ? swap_u64(word, old, new) : swap_u32(word, old, new);
        else store(target, p.width, new);
    } while (seen != old);
    return old >> shift;
}

/* As `update`, for one aligned integer or real number of four or eight bytes to add. */
INLINE u64 add(struct piece p, u64 target, u64 value) {
    if (p.kind != REAL) return p.size == 8 ? add_u64(target, value) : add_u32(target, value);
    if (p.size == 8) return BITS_AS(u64, double, add_f64(target, BITS_AS(double, u64, value)));
    /* From this size on, an addend hides a subnormal target and cannot give a subnormal sum. */
    float addend = to_float(value, 4);
    return __builtin_fabsf(addend) >= 0x1p-100f ? from_float(add_f32(target, addend), 4) : update(p, target, value);
}

enum method { COPY_16, COPY_ANY, ADD, UPDATE };

INLINE void run(struct piece p, enum method method) {
    u32 per_block = p.len / p.width, total = per_block * p.count;
    for (u32 i = block_index() * threads() + thread_index(); i < total; i += blocks() * threads()) {
        u32 block = p.count == 1 ? 0 : i / per_block, offset = (i - block * per_block) * p.width;
        u64 target = p.target + block * p.target_stride + offset, origin = p.origin + block * p.origin_stride + offset;
        if (method == COPY_16) {
            AT(u64x2, target) = AT(u64x2, origin);
        } else if (method == COPY_ANY) {
            store(target, p.width, load(origin, p.width));
        } else {
            u64 value = p.op == NO_OP ? 0 : load(origin, p.width);
            u64 old = method == ADD ? add(p, target, value) : update(p, target, value);
            if (p.result) store(p.result + block * p.result_stride + offset, p.width, old);
        }
    }
}

/* Has the compiler make a loop for this one sum, which waits for no old values. */
INLINE void run_real_sum(struct piece p, u8 size) {
    p.op = SUM, p.kind = REAL, p.size = p.width = size, p.result = 0;
    if (p.count == 1) {
        /* With one load at a time, the threads would not keep the memory busy. */
        enum { LOADS = 4 };
        u32 step = blocks() * threads() * size, offset = (block_index() * threads() + thread_index()) * size;
        for (; p.len >= LOADS * step; p.len -= LOADS * step, p.origin += LOADS * step, p.target += LOADS * step) {
            u64 values[LOADS];
#pragma GCC unroll 4
            for (u32 i = 0; i < LOADS; i++) values[i] = load(p.origin + offset + i * step, size);
#pragma GCC unroll 4
            for (u32 i = 0; i < LOADS; i++) add(p, p.target + offset + i * step, values[i]);
        }
    }
    run(p, ADD);
}

/* The list is in the host's memory, where each load is a trip across the bus. */
INLINE struct piece read_piece(u64 address) {
    u64x2 a = AT(u64x2, address), b = AT(u64x2, address + 16), c = AT(u64x2, address + 32), d = AT(u64x2, address + 48);
    return (struct piece){a[0], a[1], b[0], b[1], c[0], c[1], d[0], d[0] >> 32, d[1], d[1] >> 8, d[1] >> 16, d[1] >> 24};
}

/* A process launches on one stream, so one count serves all launches. */
static u32 finished_blocks;

/* Writes `number` to the host's `flag`, once all that the launch has written is visible. */
INLINE void finish(u64 flag, u64 number) {
    await_block();
    if (thread_index() != 0) return;
    u32 last = blocks() * pieces() - 1;
    if (last > 0) {
        fence_gpu();
        if (count_up(&finished_blocks, last) != last) return;
    }
    fence_system();
    AT(volatile u64, flag) = number;
}

/* Applies any pieces: those at `list`, or without a list `p`. */
KERNEL void apply(struct piece p, u64 flag, u64 number, u64 list) {
    if (list) p = read_piece(list + sizeof p * piece_index());
    int is_aligned = ((p.target | p.target_stride) & (p.size - 1)) == 0;
    if (p.op == COPY) p.width == 16 ? run(p, COPY_16) : run(p, COPY_ANY);
    else if (p.op == SUM && p.kind <= REAL && p.size >= 4 && is_aligned) run(p, ADD);
    else run(p, UPDATE);
    finish(flag, number);
}

/* These two need so few registers that enough threads run to keep the memory busy. */

/* Copies one piece, 16 bytes at a time. */
KERNEL void copy(struct piece p, u64 flag, u64 number) {
    run(p, COPY_16);
    finish(flag, number);
}

/* Adds one piece of aligned floats or doubles, and fetches nothing. */
KERNEL void sum(struct piece p, u64 flag, u64 number) {
    p.size == 4 ? run_real_sum(p, 4) : run_real_sum(p, 8);
    finish(flag, number);
}
