/* Stands in for libcuda.so.1 and libnvidia-ml.so.1, with four GPUs, and runs the source of our kernels on the CPU.
 *
 * It keeps the rules that a card has been seen to, each at its strictest:
 *
 * - The CPU cannot touch device memory, and kernels cannot touch pageable memory.
 * - A blocking copy to the GPU, or a memset, returns long before it writes, unless SYNC_MEMOPS is set.
 * - A context's streams share one hardware queue for kernels and one for copies. Work that cannot start holds up all behind it.
 * - The GPU has room for four blocks of each context, or under MPS of all. While it is full, no context can be made.
 * - A blocking copy waits for the default stream. Freeing memory, loading a module, adding a stream and setting a context's
 *   flags wait for all streams. Meanwhile the other threads' calls on that context wait too, and all look-ups.
 * - A reset ends a context's memory, registrations, streams and kernels, and its addresses are given out again.
 *
 * Its rules for several GPUs are only from NVIDIA's manuals: a kernel reaches another GPU's memory only through a mapping,
 * which takes a link, and only NVLink carries atomics.
 *
 *   CUDA_VISIBLE_DEVICES=0,1     the GPUs that this process sees
 *   MOCK_CUDA_LINK=pcie|nvlink   what joins the GPUs (nothing)
 *   MOCK_CUDA_MPS=1              they are shared by MPS
 *   MOCK_CUDA_NO_DMA_BUF=1       they export no dma-buf
 *   MOCK_CUDA_VERSION=13000      the driver's
 *   MOCK_CUDA_VISIBLE=1          the CPU can touch device memory, as the tests' own kernels need */
#undef _FORTIFY_SOURCE /* It would forbid the threads' jumps between stacks. */
#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "mock_threads.h"

#include "../../gpu-cuda/kernel/kernels.cu"

#define API extern "C" int

/* For the tests: counts of our launches and of look-ups, whether another process fills the GPU, and where cuMemAlloc's next
 * allocation goes. */
std::atomic_long mock_launches, mock_lookups, mock_is_full, mock_next_address;

/* For the strict provider, which hears of all device memory that goes. */
void (*mock_on_free)(unsigned long long start, unsigned long long len);

namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

enum {
    SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 201, NO_PEER_ACCESS = 217, INVALID_HANDLE = 400, NOT_READY = 600,
    ILLEGAL_ADDRESS = 700, CONTEXT_IS_DESTROYED = 709, NOT_SUPPORTED = 801
};
enum { GPUS = 4, HOST = 1, DEVICE = 2, MEMORY_BYTES = 1 << 30, ROOM = 4, SYNC_MEMOPS = 0x80 };

[[noreturn]] void fail(const char *what, u64 value) { fprintf(stderr, "mock_cuda: %s %#llx\n", what, value), abort(); }

int version() { return getenv("MOCK_CUDA_VERSION") ? atoi(getenv("MOCK_CUDA_VERSION")) : 13000; }

/* The number on the host of the GPU with this number in the process, or -1. */
int physical(int device) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : "0,1";
    return size_t(2 * device) < strlen(visible) ? visible[2 * device] - '0' : -1;
}

bool is_linked(int a, int b) { return a == b || getenv("MOCK_CUDA_LINK"); }
bool has_atomics(int a, int b) { return a == b || (is_linked(a, b) && strcmp(getenv("MOCK_CUDA_LINK"), "nvlink") == 0); }

/* ---- State. None of it is destroyed, since the GPU's thread runs until the process ends. ---- */

/* A context's id is zero while it is not active, and never comes back. */
struct Context {
    int gpu;
    u64 id = 0;
    unsigned flags = 0;
    struct Stream *default_stream = nullptr;
    std::atomic_int blocks{0};   /* that are running */
    std::recursive_mutex lock{}; /* held by a call that waits for the GPU */
} primaries[GPUS] = {{0}, {1}, {2}, {3}};
Context *running_context; /* of the block that has its turn */
thread_local Context *contexts[8];
thread_local int depth;

std::atomic_int is_initialized, fault, captures;
std::atomic<u64> last_id;
std::mutex &state = *new std::mutex;

#define PASS_DRIVER() std::lock_guard hold_context((contexts[depth] ? contexts[depth] : primaries)->lock)
#define CHECK_CONTEXT() \
    if (!contexts[depth] || !contexts[depth]->id || fault) return fault ? int(fault) : contexts[depth] ? int(CONTEXT_IS_DESTROYED) : int(INVALID_CONTEXT)
#define ENTER() PASS_DRIVER(); CHECK_CONTEXT()

/* ---- Memory ---- */

enum Origin { ALLOCATED, MANAGED, POOL, VIRTUAL, IMPORTED, PINNED, REGISTERED };

/* Device memory is at `start` for the application, and at `bytes` for kernels and copies. */
struct Allocation {
    u64 start, len;
    char *bytes;
    Origin origin;
    Context *context;
    int file;
    u64 offset, id;
    bool syncs;
    int owner; /* the physical GPU */

    bool is_host() const { return origin >= PINNED; }
    bool has_context() const { return origin != POOL && origin != VIRTUAL; }
};

std::map<u64, Allocation> &allocations = *new std::map<u64, Allocation>;
std::map<u64, u64> &reservations = *new std::map<u64, u64>;
std::atomic<u64> frees;

/* Addresses come from a range of their own, whose second half holds the bytes. */
constexpr u64 ARENA = 1ull << 37, FRAME = 2 << 20;
u64 arena, arena_used;

u64 reserve(u64 len) {
    if (!arena) arena = (u64(mmap(nullptr, 2 * ARENA + FRAME, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) + FRAME) / FRAME * FRAME;
    return arena_used += (len / FRAME + 1) * FRAME, arena + arena_used - (len / FRAME + 1) * FRAME;
}

Allocation *find(u64 address) {
    Lock lock(state);
    auto next = allocations.upper_bound(address);
    return next != allocations.begin() && address - (--next)->first < next->second.len ? &next->second : nullptr;
}

void add(Allocation allocation) {
    Lock lock(state);
    allocation.context = contexts[depth], allocation.id = ++last_id;
    allocations[allocation.start] = allocation;
}

void map(u64 start, u64 len, Origin origin, int file, u64 offset = 0, int owner = physical(contexts[depth]->gpu)) {
    bool is_visible = origin == MANAGED || origin == PINNED || getenv("MOCK_CUDA_VISIBLE"), is_in_arena = start - arena < ARENA;
    void *wanted = (void *)(is_visible ? start : is_in_arena ? start + ARENA : 0);
    char *bytes = (char *)mmap(wanted, len, PROT_READ | PROT_WRITE, MAP_SHARED | (wanted ? MAP_FIXED : 0), file, offset);
    add({start, (len + 255) / 256 * 256, bytes, origin, nullptr, file, offset, 0, origin == MANAGED, owner});
}

int allocate(u64 *start, u64 len, Origin origin) {
    ENTER();
    int file;
    if (len > MEMORY_BYTES || ftruncate(file = memfd_create("mock", 0), len) != 0) return OUT_OF_MEMORY;
    if (origin != ALLOCATED || !(*start = mock_next_address.exchange(0))) *start = reserve(len);
    map(*start, len, origin, file);
    return memset(find(*start)->bytes, 0xcd, len), SUCCESS;
}

void remove(Allocation a) {
    if (mock_on_free && !a.is_host()) mock_on_free(a.start, a.len);
    if (a.origin != REGISTERED) mmap(a.bytes, a.len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    if (a.origin != REGISTERED && a.origin != VIRTUAL) close(a.file);
    Lock lock(state);
    allocations.erase(a.start), frees++;
}

/* A copy may cross the pieces of a reserved range, whose bytes are adjacent too. */
char *bytes_at(u64 address) {
    Allocation *a = find(address);
    return a ? a->bytes + (address - a->start) : (char *)address;
}

/* ---- Streams, and the thread that is the GPU ---- */

struct Work {
    Context *context;
    struct Stream *stream;
    std::function<void()> run;
    coordinates grid; /* no threads for a copy */
    Clock::time_point due;
    unsigned started, running;

    bool is_copy() const { return grid.threads.x == 0; }
    unsigned blocks() const { return is_copy() ? 1 : grid.blocks.x * grid.blocks.y; }
};

struct Stream {
    u64 context_id;
    std::atomic_long queued{0}, finished{0};
    std::vector<Work> *capture = nullptr;
};

std::list<Work> &queue = *new std::list<Work>;
std::condition_variable &has_work = *new std::condition_variable;
std::atomic_int hurries;

bool is_full(int gpu, Context *context) {
    return mock_is_full || context->blocks == ROOM || (getenv("MOCK_CUDA_MPS") && primaries[gpu].blocks == ROOM);
}

/* The next work of some context's hardware queue, if it can start. */
Work *next_work(bool is_copy) {
    Lock lock(state);
    std::set<Context *> held_up;
    for (auto work = queue.begin(); work != queue.end(); work++) {
        if (work->is_copy() != is_copy || work->started == work->blocks() || !held_up.insert(work->context).second) continue;
        bool is_first = std::none_of(queue.begin(), work, [&](Work &earlier) { return earlier.stream == work->stream; });
        if (is_first && (hurries || work->due <= Clock::now()) && (is_copy || !is_full(work->context->gpu, work->context))) return &*work;
    }
    return nullptr;
}

void end_block(Work *work) {
    if (--work->running > 0 || work->started < work->blocks()) return;
    Lock lock(state);
    work->stream->finished++;
    for (auto other = queue.begin();; other++)
        if (&*other == work) return (void)queue.erase(other);
}

void run_gpu() {
    for (std::list<std::pair<Work *, mock::Block>> resident;;) {
        bool has_moved = false;
        {
            Lock lock(state);
            has_work.wait(lock, [] { return !queue.empty(); });
        }
        for (Work *copy; (copy = next_work(true)); has_moved = true)
            running_context = copy->context, copy->started = copy->running = 1, copy->run(), end_block(copy);
        for (Work *kernel; (kernel = next_work(false)); kernel->running++, kernel->context->blocks++) {
            coordinates where = kernel->grid;
            unsigned index = kernel->blocks() - ++kernel->started;
            where.block = {index % where.blocks.x, index / where.blocks.x, 0};
            resident.emplace_back(kernel, mock::Block(&kernel->run, where));
        }
        for (auto block = resident.begin(); block != resident.end();)
            if (running_context = block->first->context; fault || block->second.run())
                running_context->blocks--, end_block(block->first), block = resident.erase(block), has_moved = true;
            else block++;
        if (!has_moved) sched_yield();
    }
}

/* The first three handles name the default streams, which are one here. */
Stream *resolve(Stream *stream) {
    if (u64(stream) <= 2) return contexts[depth]->default_stream;
    if (stream->context_id != contexts[depth]->id) fail("this stream is of a context that is gone or not current:", u64(stream));
    return stream;
}

int enqueue(Stream *stream, std::function<void()> run, coordinates grid = {}, Clock::duration delay = {}) {
    static std::once_flag once;
    std::call_once(once, [] { std::thread(run_gpu).detach(); });
    Work work = {contexts[depth], resolve(stream), run, grid, Clock::now() + delay, 0, 0};
    if (work.stream->capture) return work.stream->capture->push_back(work), SUCCESS;
    Lock lock(state);
    work.stream->queued++, queue.push_back(work), has_work.notify_one();
    return SUCCESS;
}

template <class IsOver> int await(IsOver is_over) {
    for (; !is_over(); usleep(10)) {}
    return fault;
}

int await_stream(Stream *stream) {
    long end = stream->queued;
    bool is_default = stream == resolve(nullptr);
    hurries += is_default;
    await([&] { return stream->finished >= end; });
    return hurries -= is_default, fault;
}

int await_all_streams(Context *context = contexts[depth]) {
    hurries++;
    await([&] { return Lock(state), std::none_of(queue.begin(), queue.end(), [&](Work &work) { return work.context == context; }); });
    return hurries--, fault;
}

/* What cuMemcpy and cuMemset have in common. */
int write_blocking(u64 to, std::function<void()> write) {
    Allocation *a = find(to);
    bool syncs = !a || a->is_host() || (a->syncs && a->has_context()) || contexts[depth]->flags & SYNC_MEMOPS;
    if (!syncs) return enqueue(nullptr, write, {}, std::chrono::milliseconds(100));
    return await_stream(resolve(nullptr)), write(), fault;
}

/* ---- Kernels ---- */

struct Function {
    u64 context_id;
    bool is_ours;
    /* Copies the arguments, and gives what each thread runs. */
    std::function<std::function<void()>(void **)> bind;
};

template <class... Arguments, size_t... Index> std::function<void()> with_arguments(void (*kernel)(Arguments...), void **given, std::index_sequence<Index...>) {
    return [kernel, copies = std::tuple(*static_cast<Arguments *>(given[Index])...)] { std::apply(kernel, copies); };
}

template <class... Arguments> Function *new_function(void (*kernel)(Arguments...), bool is_ours) {
    return new Function{contexts[depth]->id, is_ours, [=](void **given) { return with_arguments(kernel, given, std::index_sequence_for<Arguments...>()); }};
}

/* The kernels that the tests have as PTX. */
void wait_for_flag(u64 flag) { while (!at<volatile int>(flag)) mock_yield(); }
void cause_fault(u64) { fault = ILLEGAL_ADDRESS; }

Context *activate(Context *context) {
    if (!context->id) context->default_stream = new Stream{context->id = ++last_id};
    return context;
}

int destroy(Context *context) {
    std::lock_guard hold_context(context->lock);
    await_all_streams(context);
    for (auto [start, allocation] : (Lock(state), std::map(allocations)))
        if (allocation.context == context && allocation.origin != VIRTUAL) remove(allocation);
    if (allocations.empty()) arena_used = 0;
    return context->id = context->flags = fault = 0;
}

} // namespace

void *mock_reach(u64 address) {
    static struct { u64 start, len, frees; char *bytes; Context *context; } recent[8];
    static unsigned next;
    for (auto &a : recent)
        if (address - a.start < a.len && a.frees == frees && a.context == running_context) return a.bytes + (address - a.start);
    Allocation *a = find(address);
    if (!a) fail("a kernel touched", address);
    if (!a->is_host() && a->context->gpu != running_context->gpu) fail("a kernel touched another GPU's memory at", address);
    recent[next++ % 8] = {a->start, a->len, frees, a->bytes, running_context};
    return a->bytes + (address - a->start);
}

void mock_check_atomic(const void *cell) {
    static const bool may_lack = !has_atomics(0, 1) && is_linked(0, 1);
    Allocation *a = may_lack ? find(getenv("MOCK_CUDA_VISIBLE") ? u64(cell) : u64(cell) - ARENA) : nullptr;
    if (a && !a->is_host() && !has_atomics(a->owner, physical(running_context->gpu))) fail("an atomic crossed PCIe, to", u64(cell));
}

/* For the strict provider: where a NIC finds the bytes of device memory, or null. It also gives the memory's GPU, or -1. */
extern "C" char *mock_pin(u64 start, u64 len, int *device) {
    Allocation *first = find(start), *a = first;
    *device = first && !first->is_host() ? first->context->gpu : -1;
    for (u64 end; *device >= 0 && a && a->origin != MANAGED; a = find(end))
        if ((end = (a->start + a->len + 4095) / 4096 * 4096) >= start + len) return first->bytes + (start - first->start);
    return nullptr;
}

/* ---- Devices and contexts ---- */

API cuInit(unsigned) { return is_initialized = 1, SUCCESS; }
API cuDriverGetVersion(int *found) { return *found = version(), SUCCESS; }
API cuDeviceGetCount(int *count) {
    for (*count = 0; is_initialized && physical(*count) >= 0;) ++*count;
    return is_initialized ? SUCCESS : NOT_INITIALIZED;
}
API cuDeviceGet(int *device, int ordinal) { return *device = ordinal, SUCCESS; }
API cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "Mock %d", physical(device)), SUCCESS; }
API cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, physical(device), 16), SUCCESS; }
API cuDeviceGetPCIBusId(char *id, int room, int device) { return snprintf(id, room, "0000:%02X:00.0", 0xa0 + physical(device)), SUCCESS; }
API cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = MEMORY_BYTES, SUCCESS; }
API cuDeviceGetP2PAttribute(int *value, int, int from, int to) { return *value = has_atomics(physical(from), physical(to)), SUCCESS; }

API nvmlInit_v2() { return SUCCESS; }
API nvmlDeviceGetHandleByUUID(const char *uuid, u64 *gpu) { return strlen(uuid) == 40 && sscanf(uuid, "GPU-%2llx", gpu) == 1 ? SUCCESS : INVALID_VALUE; }
API nvmlDeviceGetP2PStatus(u64 from, u64 to, int, int *status) { return *status = !has_atomics(from, to), SUCCESS; }

API cuDeviceGetAttribute(int *value, int name) {
    enum { MULTIPROCESSORS = 16, COMPUTE_CAPABILITY_MAJOR = 75, DMA_BUF = 124, MPS_ENABLED = 133 };
    if (name == DMA_BUF) return *value = !getenv("MOCK_CUDA_NO_DMA_BUF"), SUCCESS;
    if (name == MULTIPROCESSORS) return *value = ROOM, SUCCESS;
    if (name == COMPUTE_CAPABILITY_MAJOR) return *value = 9, SUCCESS;
    return name == MPS_ENABLED ? (*value = getenv("MOCK_CUDA_MPS") != nullptr, SUCCESS) : INVALID_VALUE;
}

API cuGetErrorString(int status, const char **text) {
    *text = status == OUT_OF_MEMORY ? "out of memory" : status == ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : nullptr;
    return *text ? SUCCESS : INVALID_VALUE;
}

API cuDevicePrimaryCtxRetain(Context **context, int device) {
    if (!is_initialized) return NOT_INITIALIZED;
    return *context = activate(&primaries[device]), SUCCESS;
}
API cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { return *flags = primaries[device].flags, *is_active = primaries[device].id != 0, SUCCESS; }
API cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags) { return primaries[device].flags = flags, SUCCESS; }
API cuDevicePrimaryCtxReset_v2(int device) { return destroy(&primaries[device]); }
API cuCtxCreate_v2(Context **context, unsigned flags, int device) {
    await([&] { return !is_full(device, &primaries[device]); });
    return contexts[++depth] = *context = activate(new Context{device, 0, flags}), SUCCESS;
}
API cuCtxDestroy_v2(Context *context) { return depth -= contexts[depth] == context, destroy(context); }

API cuCtxSetCurrent(Context *context) { return contexts[depth] = context, SUCCESS; }
API cuCtxGetCurrent(Context **context) { return *context = contexts[depth], SUCCESS; }
API cuCtxPushCurrent_v2(Context *context) {
    if (!context->id) fail("this context is gone:", u64(context));
    return contexts[++depth] = context, SUCCESS;
}
API cuCtxPopCurrent_v2(Context **context) { return *context = contexts[depth--], SUCCESS; }
API cuCtxGetDevice(int *device) { return contexts[depth] && contexts[depth]->id ? (*device = contexts[depth]->gpu, SUCCESS) : INVALID_CONTEXT; }
API cuCtxGetId(Context *context, u64 *id) { PASS_DRIVER(); return *id = context->id, SUCCESS; }
API cuCtxGetFlags(unsigned *flags) { ENTER(); return *flags = contexts[depth]->flags, SUCCESS; }
API cuCtxSetFlags(unsigned flags) {
    ENTER();
    if (captures) fail("a capture was spoilt by setting the flags", flags);
    return version() < 12010 ? NOT_SUPPORTED : (contexts[depth]->flags = flags, await_all_streams());
}
API cuCtxGetStreamPriorityRange(int *lowest, int *highest) { return *lowest = *highest = 0; }
API cuCtxSynchronize() { CHECK_CONTEXT(); return await_all_streams(); }
API cuThreadExchangeStreamCaptureMode() { return SUCCESS; }

/* ---- Memory ---- */

API cuMemAlloc_v2(u64 *start, size_t len) { return allocate(start, len, ALLOCATED); }
API cuMemAllocAsync(u64 *start, size_t len) { return allocate(start, len, POOL); }
API cuMemAllocManaged(u64 *start, size_t len) { return allocate(start, len, MANAGED); }
API cuMemHostAlloc(u64 *start, size_t len) { return allocate(start, len, PINNED); }
API cuMemHostRegister_v2(char *start, size_t len) { ENTER(); return add({u64(start), len, start, REGISTERED, nullptr, -1, 0, 0, false, -1}), SUCCESS; }
API cuMemHostGetDevicePointer_v2(void **on_device, void *start) { return *on_device = start, SUCCESS; }

API cuMemFree_v2(u64 start) {
    PASS_DRIVER();
    await_all_streams();
    Allocation *a = find(start);
    if (!a || a->start != start) fail("nothing was allocated at", start);
    return remove(*a), SUCCESS;
}
API cuMemFreeHost(u64 start) { return cuMemFree_v2(start); }
API cuIpcCloseMemHandle(u64 start) { return cuMemFree_v2(start); }

API cuMemGetAddressRange_v2(u64 *start, size_t *len, u64 address) {
    ENTER();
    Allocation *a = find(address);
    return a ? (*start = a->start, *len = a->len, SUCCESS) : INVALID_VALUE;
}

struct IpcHandle { int process, file; size_t len; int owner; char unused[44]; };

static int reopen(int process, int file) { return open(("/proc/" + std::to_string(process) + "/fd/" + std::to_string(file)).c_str(), O_RDWR); }

API cuIpcGetMemHandle(IpcHandle *handle, u64 address) {
    ENTER();
    Allocation *a = find(address);
    return a && a->origin == ALLOCATED ? (*handle = {getpid(), a->file, a->len, a->owner, {}}, SUCCESS) : INVALID_VALUE;
}

API cuIpcOpenMemHandle_v2(u64 *start, IpcHandle handle) {
    ENTER();
    if (!is_linked(handle.owner, physical(contexts[depth]->gpu))) return NO_PEER_ACCESS;
    int file = handle.process == getpid() ? -1 : reopen(handle.process, handle.file);
    return file < 0 ? INVALID_CONTEXT : (map(*start = reserve(handle.len), handle.len, IMPORTED, file, 0, handle.owner), SUCCESS);
}

/* All of cuMemCreate's memory is in one file, so that only an export takes a descriptor. Its position names the piece,
 * and in its lowest bits the GPU. */
struct Physical { int file; u64 offset; int owner; bool owns_file; };

API cuMemCreate(Physical **handle, size_t len) {
    static int file = memfd_create("mock", 0);
    static u64 used;
    return *handle = new Physical{file, used, physical(contexts[depth]->gpu), false}, ftruncate(file, used += len) == 0 ? SUCCESS : OUT_OF_MEMORY;
}
API cuMemRetainAllocationHandle(Physical **handle, u64 address) {
    Allocation *a = find(address);
    return a && a->origin == VIRTUAL ? (*handle = new Physical{a->file, a->offset, a->owner, false}, SUCCESS) : INVALID_VALUE;
}
API cuMemExportToShareableHandle(int *file, Physical *handle) {
    return (*file = reopen(getpid(), handle->file)) < 0 ? OUT_OF_MEMORY : (lseek(*file, handle->offset + handle->owner, SEEK_SET), SUCCESS);
}
API cuMemImportFromShareableHandle(Physical **handle, long file) {
    u64 position = lseek(file, 0, SEEK_CUR);
    return *handle = new Physical{dup(file), position - position % GPUS, int(position % GPUS), true}, SUCCESS;
}
API cuMemRelease(Physical *handle) { return handle->owns_file && close(handle->file), delete handle, SUCCESS; }
API cuMemAddressReserve(u64 *start, size_t len) { ENTER(); return reservations[*start = reserve(len)] = len, SUCCESS; }
API cuMemAddressFree() { return SUCCESS; }
API cuMemMap(u64 start, size_t len, size_t, Physical *handle) { return map(start, len, VIRTUAL, handle->file, handle->offset, handle->owner), SUCCESS; }
API cuMemSetAccess(u64 start) { return is_linked(find(start)->owner, physical(contexts[depth]->gpu)) ? SUCCESS : NO_PEER_ACCESS; }
API cuMemUnmap(u64 start, size_t len) {
    for (Allocation *a; len > 0 && (a = find(start));) start += a->len, len -= a->len, remove(*a);
    return SUCCESS;
}

/* Its position is the range's address, by which the strict provider knows it. */
API cuMemGetHandleForAddressRange(int *file, u64 start, size_t len) {
    ENTER();
    int device;
    if (getenv("MOCK_CUDA_NO_DMA_BUF")) return NOT_SUPPORTED;
    if ((start | len) % 4096 || !mock_pin(start, len, &device) || device != contexts[depth]->gpu) return INVALID_VALUE;
    return lseek(*file = memfd_create("dma-buf", MFD_CLOEXEC), start, SEEK_SET) < 0 ? OUT_OF_MEMORY : SUCCESS;
}

enum { CONTEXT = 1, MEMORY_TYPE, HAS_SYNC_MEMOPS = 6, BUFFER_ID, IS_MANAGED, DEVICE_ORDINAL, RANGE_START = 11, RANGE_LEN };

API cuPointerGetAttributes(unsigned count, const int *names, void **values, u64 address) {
    for (Context &primary : primaries) primary.lock.lock(), primary.lock.unlock();
    mock_lookups++;
    if (!is_initialized) return NOT_INITIALIZED;
    Allocation *a = find(address);
    std::pair<u64, u64> range;
    if (a) range = a->origin == VIRTUAL ? std::pair<u64, u64>(*--reservations.upper_bound(address)) : std::pair(a->start, a->len);
    for (unsigned i = 0; i < count; i++) {
        if (names[i] == CONTEXT) *(Context **)values[i] = a && a->has_context() ? a->context : nullptr;
        else if (names[i] == BUFFER_ID) *(u64 *)values[i] = a ? a->id : 0;
        else if (names[i] == MEMORY_TYPE) *(int *)values[i] = !a ? 0 : a->is_host() ? HOST : DEVICE;
        else if (names[i] == HAS_SYNC_MEMOPS) *(bool *)values[i] = a && a->syncs;
        else if (names[i] == IS_MANAGED) *(bool *)values[i] = a && a->origin == MANAGED;
        else if (names[i] == DEVICE_ORDINAL) *(int *)values[i] = a ? a->context->gpu : -2;
        else if (names[i] == RANGE_START || names[i] == RANGE_LEN) *(u64 *)values[i] = names[i] == RANGE_LEN ? range.second : range.first;
        else return INVALID_VALUE;
    }
    return SUCCESS;
}

/* As on a card, a pool's memory takes the setting and ignores it. */
API cuPointerSetAttribute(const int *value, int name, u64 address) {
    ENTER();
    Allocation *a = find(address);
    if (!a || name != HAS_SYNC_MEMOPS) return INVALID_VALUE;
    return a->origin == VIRTUAL ? NOT_SUPPORTED : (a->syncs = *value, SUCCESS);
}

API cuMemcpy(u64 to, u64 from, size_t len) {
    ENTER();
    await_stream(resolve(nullptr));
    return write_blocking(to, [to, data = std::string(bytes_at(from), len)] { data.copy(bytes_at(to), data.size()); });
}

API cuMemsetD8_v2(u64 to, unsigned char value, size_t len) { ENTER(); return write_blocking(to, [=] { memset(bytes_at(to), value, len); }); }

/* ---- Streams ---- */

API cuStreamCreate(Stream **stream) { ENTER(); return *stream = new Stream{contexts[depth]->id}, await_all_streams(); }
API cuStreamCreateWithPriority(Stream **stream) { return cuStreamCreate(stream); }
API cuStreamQuery(Stream *stream) { CHECK_CONTEXT(); return resolve(stream)->finished == resolve(stream)->queued ? SUCCESS : NOT_READY; }
API cuStreamSynchronize(Stream *stream) { CHECK_CONTEXT(); return await_stream(resolve(stream)); }
API cuMemcpyAsync(u64 to, u64 from, size_t len, Stream *stream) { ENTER(); return enqueue(stream, [=] { memcpy(bytes_at(to), bytes_at(from), len); }); }
API cuStreamWriteValue64_v2(Stream *stream, u64 word, u64 value) { ENTER(); return enqueue(stream, [=] { release(&at<u64>(word), value); }); }

API cuStreamIsCapturing(Stream *stream, int *status) { CHECK_CONTEXT(); return *status = resolve(stream)->capture != nullptr, SUCCESS; }
API cuStreamBeginCapture_v2(Stream *stream) { return captures++, stream->capture = new std::vector<Work>, SUCCESS; }
API cuStreamEndCapture(Stream *stream, std::vector<Work> **graph) { return captures--, *graph = std::exchange(stream->capture, nullptr), SUCCESS; }
API cuGraphInstantiateWithFlags(void **executable, void *graph) { return *executable = graph, SUCCESS; }
API cuGraphLaunch(std::vector<Work> *graph, Stream *stream) {
    ENTER();
    for (Work &work : *graph) enqueue(stream, work.run, work.grid);
    return SUCCESS;
}

/* ---- Kernels ---- */

API cuModuleLoadData(void **module) { ENTER(); return *module = nullptr, await_all_streams(); }

/* The module is a library that was built with mock_device.h, and so needs this one's symbols. */
API cuModuleLoad(void **module, const char *path) {
    ENTER();
    dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    return (*module = dlopen(path, RTLD_NOW)) ? await_all_streams() : INVALID_VALUE;
}

API cuModuleGetFunction(Function **function, void *module, const char *name) {
    ENTER();
    if (module) return dlsym(module, name) ? (*function = new_function((void (*)(void *))dlsym(module, name), false), SUCCESS) : INVALID_VALUE;
#define OFFER(text, kernel, is_ours) if (strcmp(name, text) == 0) return *function = new_function(kernel, is_ours), SUCCESS
#define OURS(kernel) OFFER(#kernel, kernel, true)
    OURS(apply_pieces); OURS(copy_vectors); OURS(add_reals); OURS(add_vectors); OURS(serve_mailbox);
    OURS(stream_apply); OURS(stream_hand_over); OURS(stream_flush); OURS(stream_wait);
    OURS(stream_check_rows); OURS(stream_apply_rows); OURS(stream_end_rows);
    OFFER("wait", wait_for_flag, false); OFFER("fault", cause_fault, false);
    return INVALID_VALUE;
}

API cuFuncSetAttribute() { return SUCCESS; }

API cuLaunchKernel(Function *function, u32 blocks, u32 rows, u32 layers, u32 threads, u32 height, u32 planes, u32 shared, Stream *stream,
                   void **arguments) {
    ENTER();
    if (function->context_id != contexts[depth]->id) return INVALID_HANDLE;
    if (!blocks || !rows || rows > 65535 || !threads || threads > 1024 || layers * height * planes != 1 || shared) return INVALID_VALUE;
    mock_launches += function->is_ours;
    return enqueue(stream, function->bind(arguments), {{}, {}, {threads, 1, 1}, {blocks, rows, 1}});
}

struct LaunchConfig { u32 blocks[3], threads[3], shared; Stream *stream; };

API cuLaunchKernelEx(const LaunchConfig *c, Function *function, void **arguments) {
    return cuLaunchKernel(function, c->blocks[0], c->blocks[1], c->blocks[2], c->threads[0], c->threads[1], c->threads[2], c->shared, c->stream, arguments);
}
