/* gpu-cuda/kernel/nvptx.h for mock_cuda.c, which runs a launch's threads one after the other, the first of a block last. */
#define KERNEL static

static struct position { u32 piece, block, thread; } here, grid;

INLINE u32 thread_index(void) { return here.thread; }
INLINE u32 threads(void) { return grid.thread; }
INLINE u32 block_index(void) { return here.block; }
INLINE u32 blocks(void) { return grid.block; }
INLINE u32 piece_index(void) { return here.piece; }
INLINE u32 pieces(void) { return grid.piece; }

static void *reach(u64 address);

static void *reach_aligned(u64 address, size_t size) {
    if (address % size) fprintf(stderr, "mock_cuda: %zu bytes at %#llx are misaligned\n", size, address), abort();
    return reach(address);
}
#define AT(type, address) (*(type *)reach_aligned(address, sizeof(type)))

INLINE void await_block(void) {}
INLINE void fence_gpu(void) {}
INLINE void fence_system(void) { atomic_thread_fence(memory_order_seq_cst); }
INLINE u32 count_up(u32 *counter, u32 last) { return *counter == last ? (*counter = 0, last) : (*counter)++; }

INLINE u32 add_u32(u64 address, u32 value) { return __sync_fetch_and_add(&AT(u32, address), value); }
INLINE u64 add_u64(u64 address, u64 value) { return __sync_fetch_and_add(&AT(u64, address), value); }
INLINE u32 swap_u32(u64 address, u32 old, u32 new) { return __sync_val_compare_and_swap(&AT(u32, address), old, new); }
INLINE u64 swap_u64(u64 address, u64 old, u64 new) { return __sync_val_compare_and_swap(&AT(u64, address), old, new); }

INLINE float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }

#define ATOMIC_ADD(name, type, sum)                                           \
    INLINE type name(u64 address, type value) {                               \
        type old = AT(type, address);                                         \
        while (!atomic_compare_exchange_weak(&AT(_Atomic type, address), &old, sum)); \
        return old;                                                           \
    }
ATOMIC_ADD(add_f32, float, flushed(flushed(old) + flushed(value)))
ATOMIC_ADD(add_f64, double, old + value)
