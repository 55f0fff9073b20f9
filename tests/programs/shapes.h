/* Datatypes together with their type maps, worked out here from the standard's definitions.
 *
 * Each function wraps the MPI constructor of the same name, and consumes the shapes that it is given.
 * Only a type's extent is taken from MPI. */
#ifndef SHAPES_H
#define SHAPES_H

#include "support.h"

struct shape {
    MPI_Datatype type;
    bool predefined;
    struct entry { MPI_Aint offset, bytes; } *entries; /* in type-map order */
    int length, capacity;
};

static inline MPI_Aint extent_of(const struct shape *s) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(s->type, &lower, &extent);
    return extent;
}

static inline void add_entry(struct shape *s, MPI_Aint offset, MPI_Aint bytes) {
    if (s->length == s->capacity) s->entries = realloc(s->entries, (s->capacity = 2 * s->length + 4) * sizeof *s->entries);
    s->entries[s->length++] = (struct entry){offset, bytes};
}

/* Adds `count` consecutive copies of `inner`, the first at `offset`. */
static inline void add_copies(struct shape *s, const struct shape *inner, MPI_Aint offset, int count) {
    MPI_Aint extent = extent_of(inner);
    for (int copy = 0; copy < count; copy++)
        for (int i = 0; i < inner->length; i++)
            add_entry(s, offset + copy * extent + inner->entries[i].offset, inner->entries[i].bytes);
}

static inline void free_shape(struct shape *s) {
    if (!s->predefined && s->type != MPI_DATATYPE_NULL) MPI_Type_free(&s->type);
    free(s->entries);
}

static inline struct shape made_of(struct shape *inner, struct shape s) {
    MPI_Type_commit(&s.type);
    free_shape(inner);
    return s;
}

/* ---- Constructors ---- */

static inline struct shape basic(MPI_Datatype type) {
    struct shape s = {.type = type, .predefined = true};
    add_entry(&s, 0, extent_of(&s));
    return s;
}

/* MPI_DOUBLE_INT and its kin. */
static inline struct shape pair(MPI_Datatype type, int value_bytes) {
    struct shape s = {.type = type, .predefined = true};
    add_entry(&s, 0, value_bytes);
    add_entry(&s, value_bytes < 4 ? 4 : value_bytes, sizeof(int));
    return s;
}

static inline struct shape contiguous(int count, struct shape inner) {
    struct shape s = {0};
    MPI_Type_contiguous(count, inner.type, &s.type);
    add_copies(&s, &inner, 0, count);
    return made_of(&inner, s);
}

static inline struct shape duplicate(struct shape inner) {
    struct shape s = {0};
    MPI_Type_dup(inner.type, &s.type);
    add_copies(&s, &inner, 0, 1);
    return made_of(&inner, s);
}

static inline struct shape resized(MPI_Aint lower, MPI_Aint extent, struct shape inner) {
    struct shape s = {0};
    MPI_Type_create_resized(inner.type, lower, extent, &s.type);
    add_copies(&s, &inner, 0, 1);
    return made_of(&inner, s);
}

/* Whether strides and displacements count elements, or bytes as in the constructors with an "h". */
enum unit { IN_ELEMENTS, IN_BYTES };

static inline struct shape vector(enum unit unit, int blocks, int length, MPI_Aint stride, struct shape inner) {
    struct shape s = {0};
    if (unit == IN_BYTES) MPI_Type_create_hvector(blocks, length, stride, inner.type, &s.type);
    else MPI_Type_vector(blocks, length, stride, inner.type, &s.type);
    for (int i = 0; i < blocks; i++) add_copies(&s, &inner, i * stride * (unit == IN_BYTES ? 1 : extent_of(&inner)), length);
    return made_of(&inner, s);
}

/* With `lengths` null, this is the "block" form, and every block has `length` elements. */
static inline struct shape indexed(enum unit unit, int blocks, int length, const int *lengths, const MPI_Aint *places,
                                   struct shape inner) {
    struct shape s = {0};
    int *indices = zeroed(blocks * sizeof *indices);
    for (int i = 0; i < blocks; i++) {
        indices[i] = places[i];
        add_copies(&s, &inner, places[i] * (unit == IN_BYTES ? 1 : extent_of(&inner)), lengths ? lengths[i] : length);
    }
    if (unit == IN_BYTES && lengths) MPI_Type_create_hindexed(blocks, lengths, places, inner.type, &s.type);
    else if (unit == IN_BYTES) MPI_Type_create_hindexed_block(blocks, length, places, inner.type, &s.type);
    else if (lengths) MPI_Type_indexed(blocks, lengths, indices, inner.type, &s.type);
    else MPI_Type_create_indexed_block(blocks, length, indices, inner.type, &s.type);
    free(indices);
    return made_of(&inner, s);
}

static inline struct shape structure(int fields, const int *lengths, const MPI_Aint *places, struct shape *inners) {
    struct shape s = {0};
    MPI_Datatype types[fields];
    for (int i = 0; i < fields; i++) {
        types[i] = inners[i].type;
        add_copies(&s, &inners[i], places[i], lengths[i]);
    }
    MPI_Type_create_struct(fields, lengths, places, types, &s.type);
    for (int i = 1; i < fields; i++) free_shape(&inners[i]);
    return made_of(&inners[0], s);
}

/* The coordinate along `axis` of an array's element number `index`. */
static inline int coordinate(int index, int axis, int axes, const int *sizes, int order) {
    for (int other = 0; other < axes; other++)
        if (order == MPI_ORDER_C ? other > axis : other < axis) index /= sizes[other];
    return index % sizes[axis];
}

static inline int product(int axes, const int *sizes) { return axes ? sizes[0] * product(axes - 1, sizes + 1) : 1; }

static inline struct shape subarray(int axes, const int *sizes, const int *parts, const int *starts, int order,
                                    struct shape inner) {
    struct shape s = {0};
    MPI_Type_create_subarray(axes, sizes, parts, starts, order, inner.type, &s.type);
    for (int index = 0; index < product(axes, sizes); index++) {
        bool inside = true;
        for (int axis = 0; axis < axes; axis++) {
            int x = coordinate(index, axis, axes, sizes, order);
            inside &= x >= starts[axis] && x < starts[axis] + parts[axis];
        }
        if (inside) add_copies(&s, &inner, index * extent_of(&inner), 1);
    }
    return made_of(&inner, s);
}

static inline struct shape darray(int rank, int axes, const int *sizes, const int *distributions, const int *arguments,
                                  const int *grid, int order, struct shape inner) {
    struct shape s = {0};
    MPI_Type_create_darray(product(axes, grid), rank, axes, sizes, distributions, arguments, grid, order, inner.type,
                           &s.type);
    for (int index = 0; index < product(axes, sizes); index++) {
        bool owned = true;
        for (int axis = 0; axis < axes; axis++) {
            int block = arguments[axis];
            if (block == MPI_DISTRIBUTE_DFLT_DARG)
                block = distributions[axis] == MPI_DISTRIBUTE_CYCLIC ? 1 : (sizes[axis] + grid[axis] - 1) / grid[axis];
            owned &= coordinate(index, axis, axes, sizes, order) / block % grid[axis] ==
                     coordinate(rank, axis, axes, grid, MPI_ORDER_C);
        }
        if (owned) add_copies(&s, &inner, index * extent_of(&inner), 1);
    }
    return made_of(&inner, s);
}

/* ---- Using a shape ---- */

/* So many of a shape, as the arguments of a call. */
struct operand {
    struct shape shape; /* its entries are those of all `count` */
    int count;
    MPI_Aint low, high; /* the offsets that it touches */
    size_t bytes;
};

static inline struct operand operand(int count, struct shape one) {
    struct operand o = {.shape = {.type = one.type, .predefined = one.predefined}, .count = count};
    add_copies(&o.shape, &one, 0, count);
    free(one.entries);
    for (int i = 0; i < o.shape.length; i++) {
        struct entry e = o.shape.entries[i];
        if (i == 0 || e.offset < o.low) o.low = e.offset;
        if (i == 0 || e.offset + e.bytes > o.high) o.high = e.offset + e.bytes;
        o.bytes += e.bytes;
    }
    return o;
}

static inline size_t span_of(const struct operand *o) { return o->high - o->low; }

/* `first` is the lowest byte that the operand touches. The caller frees the result. */
static inline char *gather(const struct operand *o, const char *first) {
    char *packed = zeroed(o->bytes), *next = packed;
    for (const struct entry *e = o->shape.entries; e < o->shape.entries + o->shape.length; next += e++->bytes)
        memcpy(next, first + (e->offset - o->low), e->bytes);
    return packed;
}

static inline void scatter(const struct operand *o, char *first, const char *packed) {
    for (const struct entry *e = o->shape.entries; e < o->shape.entries + o->shape.length; packed += e++->bytes)
        memcpy(first + (e->offset - o->low), packed, e->bytes);
}

/* ---- Random shapes ---- */

static inline int below(int limit, uint64_t *random) { return next_random(random) % limit; }

static inline int random_divisor(int n, uint64_t *random) {
    int divisor = 1 + below(n < 40 ? n : 40, random);
    while (n % divisor) divisor--;
    return below(2, random) ? divisor : n / divisor;
}

/* Exactly `n` elements that do not overlap. They lie inside the type's bounds, so copies do not overlap either. */
static inline struct shape random_shape(MPI_Datatype element, int n, int depth, uint64_t *random) {
    if (depth == 0) return n == 1 ? basic(element) : contiguous(n, basic(element));
    int blocks = random_divisor(n, random), length = random_divisor(n / blocks, random), gap = below(3, random);
    struct shape inner = random_shape(element, n / blocks / length, below(depth, random), random);
    MPI_Aint lower, extent, word = inner.entries[0].bytes;
    MPI_Type_get_extent(inner.type, &lower, &extent);
    enum unit unit = below(2, random);
    MPI_Aint pitch = unit == IN_BYTES ? length * extent + gap * word : length + gap % 2;
    int order = below(2, random) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, kind = below(8, random);

    /* The array constructors put their lower bound at 0, wherever the element's data is. */
    if (kind == 0 && lower == 0)
        return subarray(2, (int[]){blocks + gap, length + 1}, (int[]){blocks, length}, (int[]){gap, gap % 2}, order, inner);
    if (kind == 1 && lower == 0)
        return darray(gap % 2, 2, (int[]){blocks, 2 * length}, (int[]){MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC},
                      (int[]){MPI_DISTRIBUTE_DFLT_DARG, random_divisor(length, random)}, (int[]){1, 2}, order, inner);
    if (kind == 2) return contiguous(blocks * length, duplicate(resized(lower - gap * word, extent + gap * word, inner)));
    if (kind <= 4) return vector(unit, blocks, length, kind == 4 && pitch != 1 ? -pitch : pitch, inner);

    MPI_Aint *places = zeroed(blocks * sizeof *places);
    int *lengths = zeroed(blocks * sizeof *lengths);
    for (int i = 0; i < blocks; i++) {
        int other = below(i + 1, random);
        places[i] = places[other];
        places[other] = (i - gap) * pitch;
        lengths[i] = length;
    }
    struct shape s = indexed(unit, blocks, length, kind == 5 ? NULL : lengths, places, inner);
    free(places);
    free(lengths);
    return kind == 7 ? structure(1, (int[]){1}, (MPI_Aint[]){-word * gap}, &s) : s;
}

static inline struct operand random_operand(MPI_Datatype element, int n, uint64_t *random) {
    if (below(3, random) == 0) return operand(n, basic(element));
    int count = random_divisor(n, random);
    return operand(count, random_shape(element, n / count, below(4, random), random));
}

#endif
