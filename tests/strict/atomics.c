/* Which atomic operations there are, and their arithmetic. */
#include "strict.h"

int query_atomic(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op, struct fi_atomic_attr *limit, uint64_t flags) {
    bool is_float = datatype == FI_FLOAT || datatype == FI_DOUBLE;
    bool is_bitwise = op == FI_BOR || op == FI_BAND || op == FI_BXOR, is_logical = op == FI_LOR || op == FI_LAND || op == FI_LXOR;
    if (datatype > FI_DOUBLE || op > FI_CSWAP || (op == FI_CSWAP) != (flags == FI_COMPARE_ATOMIC) ||
        (op == FI_ATOMIC_READ && flags != FI_FETCH_ATOMIC) || (op == FI_PROD && !profile->has_product) ||
        (is_float && (is_bitwise || is_logical)))
        return -FI_EOPNOTSUPP;
    limit->size = is_float ? (datatype == FI_FLOAT ? 4 : 8) : 1 << datatype / 2;
    limit->count = profile->atomic_bytes ? profile->atomic_bytes / limit->size : 1;
    return 0;
}

/* `wide` is the type to compute in: unsigned for integers, so that they wrap. */
#define APPLY(type, wide)                                                                               \
    for (size_t at = 0; at < operation->bytes; at += sizeof(type)) {                                    \
        type *value = (type *)((char *)target + at), old = *value, operand;                             \
        memcpy(&operand, (char *)operation->buffer + at, sizeof operand);                               \
        switch (operation->op) {                                                                        \
        case FI_MIN: *value = operand < old ? operand : old; break;                                     \
        case FI_MAX: *value = operand > old ? operand : old; break;                                     \
        case FI_SUM: *value = (wide)old + (wide)operand; break;                                         \
        case FI_PROD: *value = (wide)old * (wide)operand; break;                                        \
        case FI_LOR: *value = old || operand; break;                                                    \
        case FI_LAND: *value = old && operand; break;                                                   \
        case FI_LXOR: *value = !old != !operand; break;                                                 \
        case FI_BOR: *value = (uint64_t)old | (uint64_t)operand; break;                                 \
        case FI_BAND: *value = (uint64_t)old & (uint64_t)operand; break;                                \
        case FI_BXOR: *value = (uint64_t)old ^ (uint64_t)operand; break;                                \
        case FI_CSWAP: *value = memcmp(value, (char *)operation->compare + at, sizeof old) ? old : operand; break; \
        default: *value = operand;                                                                      \
        }                                                                                               \
    }                                                                                                   \
    break

void apply_atomic(const struct operation *operation, void *target) {
    if (operation->op == FI_ATOMIC_READ) return;
    switch (operation->datatype) {
    case FI_INT8: APPLY(int8_t, uint64_t);
    case FI_UINT8: APPLY(uint8_t, uint64_t);
    case FI_INT16: APPLY(int16_t, uint64_t);
    case FI_UINT16: APPLY(uint16_t, uint64_t);
    case FI_INT32: APPLY(int32_t, uint64_t);
    case FI_UINT32: APPLY(uint32_t, uint64_t);
    case FI_INT64: APPLY(int64_t, uint64_t);
    case FI_UINT64: APPLY(uint64_t, uint64_t);
    case FI_FLOAT: APPLY(float, float);
    default: APPLY(double, double);
    }
}
