/* Stands in for libcuda.so.1. As on a real machine, the CPU cannot touch its device memory. */
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3 };
enum { MEMORY_TYPE = 2, IS_MANAGED = 8 };
enum { HOST = 1, DEVICE = 2 };

static int is_initialized, allocations;
static struct { uint64_t start, bytes; unsigned type, is_managed; } table[16];

static int allocate(uint64_t *start, size_t bytes, unsigned type, unsigned is_managed) {
    if (!is_initialized) return NOT_INITIALIZED;
    int access = type == DEVICE && !is_managed ? PROT_NONE : PROT_READ | PROT_WRITE;
    *start = (uintptr_t)mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    table[allocations++] = (__typeof__(table[0])){*start, bytes, type, is_managed};
    return SUCCESS;
}

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : (is_initialized = 1, SUCCESS); }
int cuMemAlloc_v2(uint64_t *start, size_t bytes) { return allocate(start, bytes, DEVICE, 0); }
int cuMemAllocHost_v2(uint64_t *start, size_t bytes) { return allocate(start, bytes, HOST, 0); }
int cuMemAllocManaged(uint64_t *start, size_t bytes, unsigned flags) { return allocate(start, bytes, DEVICE, flags != 0); }

int cuPointerGetAttributes(unsigned count, const int *attributes, unsigned **values, uint64_t address) {
    if (!is_initialized) return NOT_INITIALIZED;
    /* Unknown memory gets the first unused entry, which is all zeros. */
    int found = 0;
    while (found < allocations && address - table[found].start >= table[found].bytes) found++;
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] != MEMORY_TYPE && attributes[i] != IS_MANAGED) return INVALID_VALUE;
        *values[i] = attributes[i] == MEMORY_TYPE ? table[found].type : table[found].is_managed;
    }
    return SUCCESS;
}
