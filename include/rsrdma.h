/* rsrdma's extensions to MPI: indexed calls, notified access, operations that a GPU starts, and which path serves a peer.
 *
 * There is nothing to link (but -ldl before glibc 2.34): the functions find the rsrdma that the
 * process has loaded. On a window that rsrdma does not serve they return MPI_ERR_UNSUPPORTED_OPERATION, without
 * calling the error handler, so that a program can fall back. Other errors go to the window's handler.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef RSRDMA_H
#define RSRDMA_H

#include <dlfcn.h>
#include <mpi.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Each rank has this many counters in a new window, and may ask for up to the second number. They start at zero. */
#define RSRDMA_NOTIFY_COUNTERS 64
#define RSRDMA_MAX_NOTIFY_COUNTERS 128

#ifndef RSRDMA_DEVICE_HANDLE_DEFINED /* rsrdma_device.cuh has it too */
#define RSRDMA_DEVICE_HANDLE_DEFINED
typedef struct {
    void *state_, *ring_;
    int rank, size, counters, spins_;
} RSRDMA_Device_handle;
#endif

/* ---- Names that end in an underscore are private to this file. The interface follows them. ---- */

/* Copies the address of rsrdma's function `name` to `function`, if the preloaded library or Open MPI's component is loaded. */
static inline int rsrdma_find_(void **cache, const char *name, void *function)
{
    void *address = __atomic_load_n(cache, __ATOMIC_ACQUIRE);
    if (address == NULL) {
        void *library = dlopen("librsrdma.so", RTLD_LAZY | RTLD_NOLOAD);
        if (library == NULL) library = dlopen("mca_osc_rsrdma.so", RTLD_LAZY | RTLD_NOLOAD);
        address = library == NULL ? NULL : dlsym(library, name);
        __atomic_store_n(cache, address, __ATOMIC_RELEASE);
    }
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

/* The body of a function that calls rsrdma's, and otherwise gives `absent`. */
#define RSRDMA_FORWARD_(type, name, parameters, absent, result) \
    static void *cache;                                         \
    type(*call) parameters;                                     \
    return rsrdma_find_(&cache, name, &call) ? result : absent

#define RSRDMA_CALL_(name, parameters, arguments) \
    RSRDMA_FORWARD_(int, name, parameters, MPI_ERR_UNSUPPORTED_OPERATION, call arguments)

enum { RSRDMA_PUT_, RSRDMA_GET_, RSRDMA_ACCUMULATE_, RSRDMA_GET_ACCUMULATE_ };

struct rsrdma_operation_ {
    int kind, rank, counter;
    struct { const void *start; MPI_Count count; MPI_Datatype type; } origin, result;
    struct { MPI_Aint displacement; MPI_Count count; MPI_Datatype type; } target;
    MPI_Op op;
};

#define RSRDMA_ORIGIN_ const void *origin, MPI_Count origin_count, MPI_Datatype origin_type
#define RSRDMA_RESULT_ void *result, MPI_Count result_count, MPI_Datatype result_type
#define RSRDMA_TARGET_ int rank, MPI_Aint displacement, MPI_Count target_count, MPI_Datatype target_type

/* Declares `operation` from the parameters above. `from` and `to` name the buffers, and are the same if there is one. */
#define RSRDMA_DESCRIBE_(kind, from, to, op)                       \
    const struct rsrdma_operation_ operation = {                   \
        kind, rank, counter, {from, from##_count, from##_type},    \
        {to, to##_count, to##_type}, {displacement, target_count, target_type}, op}

static inline int rsrdma_issue_(const struct rsrdma_operation_ *operation, MPI_Win win)
{
    RSRDMA_CALL_("rsrdma_notified", (const void *, MPI_Win), (operation, win));
}

static inline int rsrdma_start_(const struct rsrdma_operation_ *operation, MPI_Win win, MPI_Request *request)
{
    RSRDMA_CALL_("rsrdma_notified_with_request", (const void *, MPI_Win, MPI_Request *), (operation, win, request));
}

static inline int rsrdma_enqueue_(const struct rsrdma_operation_ *operation, MPI_Win win, void *stream)
{
    RSRDMA_CALL_("rsrdma_notified_on_stream", (const void *, MPI_Win, void *), (operation, win, stream));
}

struct rsrdma_indexed_ {
    int kind, flags;
    const void *origin;
    void *result;
    const int *ranks;
    const MPI_Aint *indices;
    MPI_Count count, width;
    MPI_Datatype type;
    MPI_Op op __attribute__((aligned(8))); /* Some MPIs' handles have four bytes. */
};

#define RSRDMA_ROWS_ MPI_Count count, const int *ranks, const MPI_Aint *indices, MPI_Count width, MPI_Datatype type
#define RSRDMA_DESCRIBE_ROWS_(kind, origin, result, op) \
    const struct rsrdma_indexed_ rows = {kind, 0, origin, result, ranks, indices, count, width, type, op}

static inline int rsrdma_issue_rows_(const struct rsrdma_indexed_ *rows, MPI_Win win)
{
    RSRDMA_CALL_("rsrdma_indexed", (const void *, MPI_Win), (rows, win));
}

static inline int rsrdma_enqueue_rows_(const struct rsrdma_indexed_ *rows, MPI_Win win, void *stream)
{
    RSRDMA_CALL_("rsrdma_indexed_on_stream", (const void *, MPI_Win, void *), (rows, win, stream));
}

/* The stride of a single block means nothing to MPI, so it can tell rsrdma what the bits are. */
static inline int rsrdma_tagged_type_(MPI_Aint tag, MPI_Datatype *type)
{
    int error = MPI_Type_create_hvector(1, 1, tag, MPI_UINT16_T, type);
    return error != MPI_SUCCESS ? error : MPI_Type_commit(type);
}

/* ---- Paths ---- */

/* How this rank reaches `rank`: "mapped" (loads and stores), "sm" (a ring and cross-memory attach) or
 * "ofi" (libfabric). NULL if rsrdma does not serve the window, or the window has no such rank. */
static inline const char *RSRDMA_Win_path(MPI_Win win, int rank)
{
    RSRDMA_FORWARD_(const char *, "rsrdma_win_path", (MPI_Win, int), NULL, call(win, rank));
}

/* ---- Datatypes ----
 *
 * Each makes a committed datatype of one 16-bit real, which the caller frees. On a window that rsrdma serves, it and the
 * types that are derived from it take MPI_SUM, MPI_PROD, MPI_MIN and MPI_MAX. To the rest of MPI it is an MPI_UINT16_T:
 * right for moving data, and wrong for a reduction. */

/* IEEE binary16: _Float16, or CUDA's __half. */
static inline int RSRDMA_Type_create_float16(MPI_Datatype *type) { return rsrdma_tagged_type_(0x66703136 /* "fp16" */, type); }

/* The upper half of a float: CUDA's __nv_bfloat16. */
static inline int RSRDMA_Type_create_bfloat16(MPI_Datatype *type) { return rsrdma_tagged_type_(0x62663136 /* "bf16" */, type); }

/* ---- Indexed calls ----
 *
 * Each is for `count` rows, anywhere in a window that is not dynamic. A row is `width` items of `type`, both there and in the
 * arrays `origin` and `result`. Without `ranks`, `indices` count the whole rows of all ranks' windows, in the order of the
 * ranks. With them, they are displacements at those ranks.
 *
 * A row may occur many times, and its uses then take effect in order. Rows that are written must not overlap in part. If an
 * index is wrong, the call starts nothing. Indices and ranks are free when it returns, and it completes as MPI_Put does. */

static inline int RSRDMA_Get_indexed(void *result, RSRDMA_ROWS_, MPI_Win win)
{
    RSRDMA_DESCRIBE_ROWS_(RSRDMA_GET_, NULL, result, MPI_OP_NULL);
    return rsrdma_issue_rows_(&rows, win);
}

static inline int RSRDMA_Put_indexed(const void *origin, RSRDMA_ROWS_, MPI_Win win)
{
    RSRDMA_DESCRIBE_ROWS_(RSRDMA_PUT_, origin, NULL, MPI_OP_NULL);
    return rsrdma_issue_rows_(&rows, win);
}

static inline int RSRDMA_Accumulate_indexed(const void *origin, RSRDMA_ROWS_, MPI_Op op, MPI_Win win)
{
    RSRDMA_DESCRIBE_ROWS_(RSRDMA_ACCUMULATE_, origin, NULL, op);
    return rsrdma_issue_rows_(&rows, win);
}

static inline int RSRDMA_Fetch_and_op_indexed(const void *origin, void *result, RSRDMA_ROWS_, MPI_Op op, MPI_Win win)
{
    RSRDMA_DESCRIBE_ROWS_(RSRDMA_GET_ACCUMULATE_, origin, result, op);
    return rsrdma_issue_rows_(&rows, win);
}

/* ---- Notified operations ----
 *
 * Each is the MPI call of that name, with `counter` before the window. After the access, that counter of the target is
 * one more. It never shows before the data is written or read, and it needs no flush to arrive. The origin's buffers are
 * free, and filled, as after the MPI call. */

static inline int RSRDMA_Put_notify(RSRDMA_ORIGIN_, RSRDMA_TARGET_, int counter, MPI_Win win)
{
    RSRDMA_DESCRIBE_(RSRDMA_PUT_, origin, origin, MPI_OP_NULL);
    return rsrdma_issue_(&operation, win);
}

static inline int RSRDMA_Get_notify(RSRDMA_RESULT_, RSRDMA_TARGET_, int counter, MPI_Win win)
{
    RSRDMA_DESCRIBE_(RSRDMA_GET_, result, result, MPI_OP_NULL);
    return rsrdma_issue_(&operation, win);
}

static inline int RSRDMA_Accumulate_notify(RSRDMA_ORIGIN_, RSRDMA_TARGET_, MPI_Op op, int counter, MPI_Win win)
{
    RSRDMA_DESCRIBE_(RSRDMA_ACCUMULATE_, origin, origin, op);
    return rsrdma_issue_(&operation, win);
}

static inline int RSRDMA_Get_accumulate_notify(RSRDMA_ORIGIN_, RSRDMA_RESULT_, RSRDMA_TARGET_, MPI_Op op, int counter,
                                               MPI_Win win)
{
    RSRDMA_DESCRIBE_(RSRDMA_GET_ACCUMULATE_, origin, result, op);
    return rsrdma_issue_(&operation, win);
}

static inline int RSRDMA_Rput_notify(RSRDMA_ORIGIN_, RSRDMA_TARGET_, int counter, MPI_Win win, MPI_Request *request)
{
    RSRDMA_DESCRIBE_(RSRDMA_PUT_, origin, origin, MPI_OP_NULL);
    return rsrdma_start_(&operation, win, request);
}

static inline int RSRDMA_Rget_notify(RSRDMA_RESULT_, RSRDMA_TARGET_, int counter, MPI_Win win, MPI_Request *request)
{
    RSRDMA_DESCRIBE_(RSRDMA_GET_, result, result, MPI_OP_NULL);
    return rsrdma_start_(&operation, win, request);
}

static inline int RSRDMA_Raccumulate_notify(RSRDMA_ORIGIN_, RSRDMA_TARGET_, MPI_Op op, int counter, MPI_Win win,
                                            MPI_Request *request)
{
    RSRDMA_DESCRIBE_(RSRDMA_ACCUMULATE_, origin, origin, op);
    return rsrdma_start_(&operation, win, request);
}

static inline int RSRDMA_Rget_accumulate_notify(RSRDMA_ORIGIN_, RSRDMA_RESULT_, RSRDMA_TARGET_, MPI_Op op, int counter,
                                                MPI_Win win, MPI_Request *request)
{
    RSRDMA_DESCRIBE_(RSRDMA_GET_ACCUMULATE_, origin, result, op);
    return rsrdma_start_(&operation, win, request);
}

/* ---- Counters ---- */

/* Gives this rank `number` counters, and zeroes them. It is collective, and no rank may have an access epoch open. */
static inline int RSRDMA_Win_set_num_notify(MPI_Win win, MPI_Info info, int number)
{
    (void) info;
    RSRDMA_CALL_("rsrdma_set_counters", (MPI_Win, int), (win, number));
}

/* How many counters `rank` has. */
static inline int RSRDMA_Win_get_num_notify(MPI_Win win, int rank, int *number)
{
    RSRDMA_CALL_("rsrdma_get_counters", (MPI_Win, int, int *), (win, rank, number));
}

/* Reads this rank's `counter`. The data of every operation that it counts is in the window. */
static inline int RSRDMA_Win_get_notify_value(MPI_Win win, int counter, MPI_Count *value)
{
    RSRDMA_CALL_("rsrdma_notify_read", (MPI_Win, int, MPI_Count *), (win, counter, value));
}

/* Reads it and zeroes it, in one step. */
static inline int RSRDMA_Win_reset_notify_value(MPI_Win win, int counter, MPI_Count *value)
{
    RSRDMA_CALL_("rsrdma_notify_reset", (MPI_Win, int, MPI_Count *), (win, counter, value));
}

/* Starts a request that completes when the counter has reached `at_least`. It fails if the window is freed first. */
static inline int RSRDMA_Win_notify_threshold(MPI_Win win, int counter, MPI_Count at_least, MPI_Request *request)
{
    RSRDMA_CALL_("rsrdma_notify_threshold", (MPI_Win, int, MPI_Count, MPI_Request *),
                 (win, counter, at_least < 0 ? 0 : at_least, request));
}

/* As RSRDMA_Win_get_notify_value. */
static inline int RSRDMA_Notify_read(MPI_Win win, int counter, uint64_t *value)
{
    RSRDMA_CALL_("rsrdma_notify_read", (MPI_Win, int, uint64_t *), (win, counter, value));
}

/* As RSRDMA_Notify_read, once the counter has reached `at_least`. `value` may be NULL. */
static inline int RSRDMA_Notify_wait(MPI_Win win, int counter, uint64_t at_least, uint64_t *value)
{
    RSRDMA_CALL_("rsrdma_notify_wait", (MPI_Win, int, uint64_t, uint64_t *), (win, counter, at_least, value));
}

/* ---- Started by the GPU ----
 *
 * These need a passive epoch. What goes wrong later is an error at the next flush or unlock.
 *
 * `stream` is a cudaStream_t or CUstream. The calls that take one are kernels, which a CUDA graph can capture. Such a graph
 * may run in any passive epoch that has its targets, and must be over before that ends. */

/* In the place of a counter on a stream: the operation has no notification. */
#define RSRDMA_NO_COUNTER (-1)

/* Starts when the stream gets here. The stream goes on once the origin buffer is free. */
static inline int RSRDMA_Put_notify_on_stream(RSRDMA_ORIGIN_, RSRDMA_TARGET_, int counter, MPI_Win win, void *stream)
{
    RSRDMA_DESCRIBE_(RSRDMA_PUT_, origin, origin, MPI_OP_NULL);
    return rsrdma_enqueue_(&operation, win, stream);
}

static inline int RSRDMA_Accumulate_notify_on_stream(RSRDMA_ORIGIN_, RSRDMA_TARGET_, MPI_Op op, int counter, MPI_Win win,
                                                     void *stream)
{
    RSRDMA_DESCRIBE_(RSRDMA_ACCUMULATE_, origin, origin, op);
    return rsrdma_enqueue_(&operation, win, stream);
}

/* The stream goes on once the result is there. */
static inline int RSRDMA_Get_notify_on_stream(RSRDMA_RESULT_, RSRDMA_TARGET_, int counter, MPI_Win win, void *stream)
{
    RSRDMA_DESCRIBE_(RSRDMA_GET_, result, result, MPI_OP_NULL);
    return rsrdma_enqueue_(&operation, win, stream);
}

/* Indexed calls, whose indices and ranks are read when the stream gets here. It goes on once the call is complete. The updates
 * of a row that occurs many times take effect in any order, unless they replace it. */
static inline int RSRDMA_Get_indexed_on_stream(void *result, RSRDMA_ROWS_, MPI_Win win, void *stream)
{
    RSRDMA_DESCRIBE_ROWS_(RSRDMA_GET_, NULL, result, MPI_OP_NULL);
    return rsrdma_enqueue_rows_(&rows, win, stream);
}

static inline int RSRDMA_Put_indexed_on_stream(const void *origin, RSRDMA_ROWS_, MPI_Win win, void *stream)
{
    RSRDMA_DESCRIBE_ROWS_(RSRDMA_PUT_, origin, NULL, MPI_OP_NULL);
    return rsrdma_enqueue_rows_(&rows, win, stream);
}

static inline int RSRDMA_Accumulate_indexed_on_stream(const void *origin, RSRDMA_ROWS_, MPI_Op op, MPI_Win win, void *stream)
{
    RSRDMA_DESCRIBE_ROWS_(RSRDMA_ACCUMULATE_, origin, NULL, op);
    return rsrdma_enqueue_rows_(&rows, win, stream);
}

static inline int RSRDMA_Fetch_and_op_indexed_on_stream(const void *origin, void *result, RSRDMA_ROWS_, MPI_Op op, MPI_Win win,
                                                        void *stream)
{
    RSRDMA_DESCRIBE_ROWS_(RSRDMA_GET_ACCUMULATE_, origin, result, op);
    return rsrdma_enqueue_rows_(&rows, win, stream);
}

/* The stream goes on once its earlier operations, and those of its earlier kernels, are complete at their targets. */
static inline int RSRDMA_Win_flush_all_on_stream(MPI_Win win, void *stream)
{
    RSRDMA_CALL_("rsrdma_flush_all_on_stream", (MPI_Win, void *), (win, stream));
}

/* The stream goes on once this rank's counter has reached `at_least`. */
static inline int RSRDMA_Notify_wait_on_stream(MPI_Win win, int counter, uint64_t at_least, void *stream)
{
    RSRDMA_CALL_("rsrdma_notify_wait_on_stream", (MPI_Win, int, uint64_t, void *), (win, counter, at_least, stream));
}

/* The stream goes on once the counter has had `count` notifications beyond those that earlier calls of this function have
 * waited for, since it was last zeroed. So each run of a graph waits for new ones. */
static inline int RSRDMA_Notify_wait_next_on_stream(MPI_Win win, int counter, uint64_t count, void *stream)
{
    RSRDMA_CALL_("rsrdma_notify_wait_next_on_stream", (MPI_Win, int, uint64_t, void *), (win, counter, count, stream));
}

/* A handle for the calls of rsrdma_device.cuh, to pass to kernels by value. It is collective over the window, and the
 * handle lasts until this rank's next unlock. */
static inline int RSRDMA_Win_get_device_handle(MPI_Win win, RSRDMA_Device_handle *handle)
{
    RSRDMA_CALL_("rsrdma_get_device_handle", (MPI_Win, RSRDMA_Device_handle *), (win, handle));
}

#endif
