/* The allocator that `rsrdma exec --share-heap` preloads, after the component. Large blocks come from the heap in
 * shim/src/program_heap.rs, which the host's ranks can map. All others, and any that the heap refuses, are the C library's. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <gnu/libc-version.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void rsrdma_heap_start(void);
void *rsrdma_heap_allocate(size_t len, size_t align, bool is_zeroed);
void rsrdma_heap_free(void *start);
void rsrdma_heap_drop_pages(void *start, size_t len);
void rsrdma_heap_move_pages(void *start, size_t len);
void rsrdma_heap_copy(void *to, const void *from, size_t len);

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), *__libc_memalign(size_t, size_t);
void __libc_free(void *);

enum { SMALLEST = 64 << 10, CACHE_LINE = 64 };

/* It lies just before a block of ours. glibc has a block's size and flags where this has `tag`, and never sets the flags
 * for "mapped" and "in a further arena" together. So telling the two apart needs no lock. */
struct header {
    void *start;
    size_t capacity, tag;
};
static const size_t TAG = 2 | 4;

static bool is_ready, was_called;
static size_t (*usable_size_in_libc)(void *);
static int (*advise_in_libc)(void *, size_t, int);
static void *(*remap_in_libc)(void *, size_t, size_t, int, ...);

/* The heap, and the memory hooks that it sets off, allocate too. */
static __thread bool is_in_heap __attribute__((tls_model("initial-exec")));

static struct header *header_of(void *block) {
    struct header *header = (struct header *)((uintptr_t)block - sizeof *header);
    return block && header->tag == TAG ? header : NULL;
}

static void *allocate_shared(size_t len, size_t align, bool is_zeroed) {
    if (len < SMALLEST || len > PTRDIFF_MAX / 2 || align > PTRDIFF_MAX / 2 || !is_ready || is_in_heap) return NULL;
    int saved = errno;
    align = align < CACHE_LINE ? CACHE_LINE : align;
    is_in_heap = true;
    char *start = rsrdma_heap_allocate(len + align, align, is_zeroed);
    is_in_heap = false;
    errno = saved;
    if (!start) return NULL;
    ((struct header *)(start + align))[-1] = (struct header){start, len, TAG};
    return start + align;
}

void *malloc(size_t len) {
    if (!is_ready) was_called = true;
    return allocate_shared(len, 1, false) ?: __libc_malloc(len);
}

void *calloc(size_t count, size_t size) {
    size_t len;
    return (__builtin_mul_overflow(count, size, &len) ? NULL : allocate_shared(len, 1, true)) ?: __libc_calloc(count, size);
}

void *memalign(size_t align, size_t len) { return allocate_shared(len, align & (align - 1) ? SIZE_MAX : align, false) ?: __libc_memalign(align, len); }
void *aligned_alloc(size_t align, size_t len) { return memalign(align, len); }
void *valloc(size_t len) { return memalign(getpagesize(), len); }

int posix_memalign(void **block, size_t align, size_t len) {
    if (align < sizeof(void *) || align & (align - 1)) return EINVAL;
    void *found = memalign(align, len);
    if (found) *block = found;
    return found ? 0 : ENOMEM;
}

void free(void *block) {
    struct header *header = header_of(block);
    if (!header) return __libc_free(block);
    /* The heap's lock may be held, so the block is lost. */
    if (is_in_heap) return;
    int saved = errno;
    is_in_heap = true;
    rsrdma_heap_free(header->start);
    is_in_heap = false;
    errno = saved;
}

size_t malloc_usable_size(void *block) {
    struct header *header = header_of(block);
    if (header) return header->capacity;
    if (!usable_size_in_libc) usable_size_in_libc = dlsym(RTLD_NEXT, "malloc_usable_size");
    return usable_size_in_libc(block);
}

void *realloc(void *old, size_t len) {
    if (!old) return malloc(len);
    struct header *header = header_of(old);
    if (!header && (len < SMALLEST || malloc_usable_size(old) > 2 * SMALLEST)) return __libc_realloc(old, len);
    if (len == 0) return free(old), NULL;
    size_t capacity = malloc_usable_size(old), kept = len < capacity ? len : capacity;
    if (header && len <= capacity && len >= capacity / 2) return old;

    /* Untouched pages cost nothing, and room to spare keeps a growing array from being copied each time. */
    size_t ample = capacity + capacity / 2;
    void *block = allocate_shared(len > capacity && len < ample ? ample : len, 1, header);
    if (block && header) {
        is_in_heap = true;
        rsrdma_heap_copy(block, old, kept);
        is_in_heap = false;
    } else {
        if (!block && !(block = __libc_malloc(len))) return NULL;
        memcpy(block, old, kept);
    }
    free(old);
    return block;
}

/* These two act otherwise on shared memory, also before there are memory hooks. They end in the C library, where the hooks are.
 * Each has the version that programs ask for, but not as its default. So dlsym passes over it, and UCX and others, which find the
 * functions to patch that way, still patch the C library's. */
#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif
__asm__(".symver rsrdma_madvise, madvise@" FIRST_VERSION "\n.symver rsrdma_mremap, mremap@" FIRST_VERSION);

int rsrdma_madvise(void *start, size_t len, int advice) {
    if (!advise_in_libc) advise_in_libc = dlsym(RTLD_NEXT, "madvise");
    if (advice == MADV_DONTNEED) rsrdma_heap_drop_pages(start, len);
    return advise_in_libc(start, len, advice);
}

void *rsrdma_mremap(void *start, size_t old_len, size_t len, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *place = flags & ~MREMAP_MAYMOVE ? va_arg(rest, void *) : NULL;
    va_end(rest);
    if (!remap_in_libc) remap_in_libc = dlsym(RTLD_NEXT, "mremap");
    rsrdma_heap_move_pages(start, old_len);
    return remap_in_libc(start, old_len, len, flags, place);
}

static const char *file_with(void *function) {
    Dl_info found;
    return dladdr(function, &found) ? found.dli_fname : "";
}

/* A second allocator would be given our blocks, or we its. */
__attribute__((constructor)) static void refuse_other_allocators(void) {
    void *(*first)(size_t) = dlsym(RTLD_DEFAULT, "malloc"), *next = dlsym(RTLD_NEXT, "malloc");
    was_called = false;
    void *probe = first(1);
    const char *other = !was_called ? file_with(first) : strcmp(file_with(next), file_with(gnu_get_libc_version)) ? file_with(next) : NULL;
    if (other) {
        dprintf(STDERR_FILENO, "rsrdma: --share-heap replaces malloc, and so does %s; run without one of the two\n", other);
        _exit(1);
    }
    free(probe);
    rsrdma_heap_start();
    is_ready = true;
}
