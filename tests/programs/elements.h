/* Every predefined datatype, with the operations that MPI allows on it and what each must give.
 *
 * The arithmetic is written out here because Open MPI's own reductions are no oracle:
 * MPI_MIN on MPI_UNSIGNED_LONG is wrong in 4.1.4. */
#ifndef ELEMENTS_H
#define ELEMENTS_H

#include <complex.h>
#include <float.h>
#include <wchar.h>

#include "support.h"

enum op { MAX, MIN, SUM, PROD, LAND, LOR, LXOR, BAND, BOR, BXOR, MAXLOC, MINLOC, REPLACE, NO_OP, OPS };

static inline MPI_Op mpi_op(enum op op) {
    return (MPI_Op[]){MPI_MAX,  MPI_MIN, MPI_SUM,  MPI_PROD,   MPI_LAND,   MPI_LOR,     MPI_LXOR,
                      MPI_BAND, MPI_BOR, MPI_BXOR, MPI_MAXLOC, MPI_MINLOC, MPI_REPLACE, MPI_NO_OP}[op];
}

static inline const char *op_name(enum op op) {
    return (const char *[]){"MAX",  "MIN", "SUM",  "PROD",   "LAND",   "LOR",     "LXOR",
                            "BAND", "BOR", "BXOR", "MAXLOC", "MINLOC", "REPLACE", "NO_OP"}[op];
}

/* Sets of operations, for each of the standard's groups of types. */
enum {
    ANY_TYPE = 1 << REPLACE | 1 << NO_OP,
    COMPARE_AND_SWAP = 1 << OPS,
    COMPLEX = ANY_TYPE | 1 << SUM | 1 << PROD,
    FLOATING = COMPLEX | 1 << MAX | 1 << MIN,
    LOGICAL = ANY_TYPE | COMPARE_AND_SWAP | 1 << LAND | 1 << LOR | 1 << LXOR,
    BYTE = ANY_TYPE | COMPARE_AND_SWAP | 1 << BAND | 1 << BOR | 1 << BXOR,
    INTEGER = FLOATING | BYTE,
    C_INTEGER = INTEGER | LOGICAL,
    PAIR = ANY_TYPE | 1 << MAXLOC | 1 << MINLOC,
};

/* How one C type behaves. No pointer need be aligned, and the gaps of a pair are never written. */
struct arithmetic {
    size_t extent;
    int long_doubles; /* at its start */
    void (*invent)(void *value, uint64_t *random);
    void (*apply)(enum op op, void *target, const void *origin);
};

#define ARITHMETIC(name, T, long_doubles, invention, cases)                   \
    static inline void invent_##name(void *value, uint64_t *random) {         \
        uint64_t r = next_random(random);                                     \
        T invented = invention;                                               \
        memcpy(value, &invented, sizeof invented);                            \
    }                                                                         \
    static inline void apply_##name(enum op op, void *target, const void *origin) { \
        T a, b;                                                               \
        memcpy(&a, target, sizeof a);                                         \
        memcpy(&b, origin, sizeof b);                                         \
        switch (op) {                                                         \
        cases                                                                 \
        case REPLACE: a = b; break;                                           \
        default: return;                                                      \
        }                                                                     \
        memcpy(target, &a, sizeof a);                                         \
    }                                                                         \
    static const struct arithmetic name = {sizeof(T), long_doubles, invent_##name, apply_##name};

#define ORDER_CASES case MAX: a = a > b ? a : b; break; case MIN: a = a < b ? a : b; break;
#define FIELD_CASES case SUM: a += b; break; case PROD: a *= b; break;
#define WRAPPING_CASES case SUM: a = (uint64_t)a + (uint64_t)b; break; case PROD: a = (uint64_t)a * (uint64_t)b; break;
#define BIT_CASES case BAND: a &= b; break; case BOR: a |= b; break; case BXOR: a ^= b; break;
#define LOGIC_CASES case LAND: a = a && b; break; case LOR: a = a || b; break; case LXOR: a = !a != !b; break;

/* Never zero, and so short that sums and products are exact. */
#define QUARTERS(r) (((int)((r) % 64) * 2 - 63) / 4.0)

/* All bits matter, and zero is common enough to exercise the logical operations. */
#define WHOLE(name, T) ARITHMETIC(name, T, 0, r % 5 ? (T)r : 0, ORDER_CASES WRAPPING_CASES BIT_CASES LOGIC_CASES)
#define TRUTH(name, T) ARITHMETIC(name, T, 0, r & 1, LOGIC_CASES)
#define REAL(name, T, long_doubles) ARITHMETIC(name, T, long_doubles, QUARTERS(r), ORDER_CASES FIELD_CASES)
#define PLANAR(name, T, long_doubles) ARITHMETIC(name, T, long_doubles, QUARTERS(r) + QUARTERS(r >> 8) * I, FIELD_CASES)

/* Few distinct values, so that ties are common: the lower index wins those. */
#define LOCATED(name, V, X, long_doubles)                                                              \
    struct name { V value; X index; };                                                                 \
    static inline void store_##name(void *to, V value, X index) {                                      \
        memcpy(to, &value, sizeof value);                                                              \
        memcpy((char *)to + offsetof(struct name, index), &index, sizeof index);                       \
    }                                                                                                  \
    static inline void invent_##name(void *value, uint64_t *random) {                                  \
        uint64_t r = next_random(random);                                                              \
        store_##name(value, (int)(r % 4) - 2, (int)((r >> 8) % 200) - 100);                            \
    }                                                                                                  \
    static inline void apply_##name(enum op op, void *target, const void *origin) {                    \
        struct name a, b;                                                                              \
        memcpy(&a, target, sizeof a);                                                                  \
        memcpy(&b, origin, sizeof b);                                                                  \
        bool wins = a.value == b.value ? b.index < a.index : (op == MAXLOC) == (b.value > a.value);    \
        if (op == REPLACE || (op != NO_OP && wins)) store_##name(target, b.value, b.index);            \
    }                                                                                                  \
    static const struct arithmetic name = {sizeof(struct name), long_doubles, invent_##name, apply_##name};

WHOLE(i8, int8_t) WHOLE(i16, int16_t) WHOLE(i32, int32_t) WHOLE(i64, int64_t)
WHOLE(u8, uint8_t) WHOLE(u16, uint16_t) WHOLE(u32, uint32_t) WHOLE(u64, uint64_t)
TRUTH(truth8, uint8_t) TRUTH(truth16, uint16_t) TRUTH(truth32, uint32_t) TRUTH(truth64, uint64_t)
REAL(f32, float, 0) REAL(f64, double, 0) REAL(long_double, long double, 1) REAL(f128, _Float128, 0)
PLANAR(c32, float complex, 0) PLANAR(c64, double complex, 0)
PLANAR(long_complex, long double complex, 2) PLANAR(c128, _Float128 complex, 0)
LOCATED(short_int, short, int, 0) LOCATED(int_int, int, int, 0) LOCATED(long_int, long, int, 0)
LOCATED(float_int, float, int, 0) LOCATED(double_int, double, int, 0) LOCATED(long_double_int, long double, int, 1)
LOCATED(float_float, float, float, 0) LOCATED(double_double, double, double, 0)

struct element {
    MPI_Datatype type;
    const char *name;
    const struct arithmetic *is;
    unsigned ops;
};

static struct element elements[80];
static int element_count;

/* The first so many of `elements` are C's integers. */
#define C_INTEGERS 18

static inline void list_elements(void) {
    MPI_Datatype selected_integer, selected_real, selected_complex;
    MPI_Type_create_f90_integer(15, &selected_integer);
    MPI_Type_create_f90_real(12, MPI_UNDEFINED, &selected_real);
    MPI_Type_create_f90_complex(5, MPI_UNDEFINED, &selected_complex);

#define E(type, arithmetic, ops) {type, #type, &arithmetic, ops}
    const struct element all[] = {
        E(MPI_SIGNED_CHAR, i8, C_INTEGER), E(MPI_UNSIGNED_CHAR, u8, C_INTEGER),
        E(MPI_SHORT, i16, C_INTEGER), E(MPI_UNSIGNED_SHORT, u16, C_INTEGER),
        E(MPI_INT, i32, C_INTEGER), E(MPI_UNSIGNED, u32, C_INTEGER),
        E(MPI_LONG, i64, C_INTEGER), E(MPI_UNSIGNED_LONG, u64, C_INTEGER),
        E(MPI_LONG_LONG, i64, C_INTEGER), E(MPI_UNSIGNED_LONG_LONG, u64, C_INTEGER),
        E(MPI_INT8_T, i8, C_INTEGER), E(MPI_UINT8_T, u8, C_INTEGER),
        E(MPI_INT16_T, i16, C_INTEGER), E(MPI_UINT16_T, u16, C_INTEGER),
        E(MPI_INT32_T, i32, C_INTEGER), E(MPI_UINT32_T, u32, C_INTEGER),
        E(MPI_INT64_T, i64, C_INTEGER), E(MPI_UINT64_T, u64, C_INTEGER),

        E(MPI_AINT, i64, INTEGER), E(MPI_OFFSET, i64, INTEGER), E(MPI_COUNT, i64, INTEGER),
        E(MPI_INTEGER, i32, INTEGER), E(MPI_INTEGER1, i8, INTEGER), E(MPI_INTEGER2, i16, INTEGER),
        E(MPI_INTEGER4, i32, INTEGER), E(MPI_INTEGER8, i64, INTEGER), E(selected_integer, i64, INTEGER),

        E(MPI_FLOAT, f32, FLOATING), E(MPI_DOUBLE, f64, FLOATING), E(MPI_LONG_DOUBLE, long_double, FLOATING),
        E(MPI_REAL, f32, FLOATING), E(MPI_DOUBLE_PRECISION, f64, FLOATING), E(selected_real, f64, FLOATING),
        E(MPI_REAL4, f32, FLOATING), E(MPI_REAL8, f64, FLOATING), E(MPI_REAL16, f128, FLOATING),

        E(MPI_C_FLOAT_COMPLEX, c32, COMPLEX), E(MPI_C_DOUBLE_COMPLEX, c64, COMPLEX),
        E(MPI_C_LONG_DOUBLE_COMPLEX, long_complex, COMPLEX),
        E(MPI_CXX_FLOAT_COMPLEX, c32, COMPLEX), E(MPI_CXX_DOUBLE_COMPLEX, c64, COMPLEX),
        E(MPI_CXX_LONG_DOUBLE_COMPLEX, long_complex, COMPLEX),
        E(MPI_COMPLEX, c32, COMPLEX), E(MPI_DOUBLE_COMPLEX, c64, COMPLEX), E(selected_complex, c32, COMPLEX),
        E(MPI_COMPLEX8, c32, COMPLEX), E(MPI_COMPLEX16, c64, COMPLEX), E(MPI_COMPLEX32, c128, COMPLEX),

        E(MPI_C_BOOL, truth8, LOGICAL), E(MPI_CXX_BOOL, truth8, LOGICAL), E(MPI_LOGICAL, truth32, LOGICAL),
#ifdef MPI_LOGICAL1
        E(MPI_LOGICAL1, truth8, LOGICAL), E(MPI_LOGICAL2, truth16, LOGICAL),
        E(MPI_LOGICAL4, truth32, LOGICAL), E(MPI_LOGICAL8, truth64, LOGICAL),
#endif

        E(MPI_SHORT_INT, short_int, PAIR), E(MPI_2INT, int_int, PAIR), E(MPI_LONG_INT, long_int, PAIR),
        E(MPI_FLOAT_INT, float_int, PAIR), E(MPI_DOUBLE_INT, double_int, PAIR),
        E(MPI_LONG_DOUBLE_INT, long_double_int, PAIR), E(MPI_2INTEGER, int_int, PAIR),
        E(MPI_2REAL, float_float, PAIR), E(MPI_2DOUBLE_PRECISION, double_double, PAIR),

        E(MPI_BYTE, u8, BYTE), E(MPI_CHAR, u8, ANY_TYPE), E(MPI_CHARACTER, u8, ANY_TYPE), E(MPI_WCHAR, u32, ANY_TYPE),
    };
#undef E
    _Static_assert(sizeof all <= sizeof elements, "make room");
    element_count = 0;
    for (int i = 0; i < LENGTH(all); i++) {
        /* An optional type that this build lacks is null or has no bytes, as MPI_COMPLEX32 on conda-forge. */
        int size = 0;
        if (all[i].type != MPI_DATATYPE_NULL) MPI_Type_size(all[i].type, &size);
        if (size > 0) elements[element_count++] = all[i];
    }
}

/* An x87 long double has six bytes that hold nothing. Clears those, so that values can be compared as bytes. */
static inline void clear_unused_bytes(const struct element *element, void *values, int count) {
    for (int i = 0; LDBL_MANT_DIG == 64 && i < count; i++)
        for (int k = 0; k < element->is->long_doubles; k++)
            memset((char *)values + i * element->is->extent + k * sizeof(long double) + 10, 0, 6);
}

#endif
