/* A NIC's way to the memory of the mock driver's GPUs.
 *
 * What it writes there stays on the bus, whatever completes, until the same NIC reads some of that memory. A region whose
 * memory has been freed leads nowhere. */
#include <dlfcn.h>
#include <sys/uio.h>
#include <unistd.h>

#include "strict.h"

/* For the tests: how many regions of GPU memory are open, how many there have been of each kind, and the bytes of
 * local operands in them. */
__attribute__((visibility("default"))) atomic_long strict_gpu_regions, strict_by_dma_buf, strict_by_peer_memory, strict_gpu_bytes;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *pinned[MAX_REGIONS];

static void *of_driver(const char *name) {
    static void *_Atomic driver;
    if (!driver && getenv("STRICT_GPUS")) driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

/* The bytes of a GPU's memory, and its number or -1. */
static char *find_bytes(const void *start, size_t bytes, int *device) {
    char *(*pin)(const void *, size_t, int *) = of_driver("mock_pin");
    return *device = -1, pin ? pin(start, bytes, device) : NULL;
}

bool is_on_gpu(const void *address) {
    int device;
    return find_bytes(address, 1, &device) != NULL;
}

static void note_free(char *start, size_t bytes) {
    pthread_mutex_lock(&lock);
    for (struct region **each = pinned; each < pinned + MAX_REGIONS; each++)
        if (*each && (*each)->start < start + bytes && start < (*each)->start + (*each)->bytes) (*each)->is_stale = true;
    pthread_mutex_unlock(&lock);
}

static void replace_pinned(struct region *old, struct region *new) {
    pthread_mutex_lock(&lock);
    struct region **place = pinned;
    while (*place != old) place++;
    *place = new;
    pthread_mutex_unlock(&lock);
}

int pin_gpu(const struct nic *nic, const struct fi_mr_attr *attributes, uint64_t flags, struct region *region) {
    const struct dma_buf *file = (const void *)attributes->mr_iov;
    bool by_file = flags & DMA_BUF;
    if (!(nic->caps & FI_HMEM)) return refuse(FI_EINVAL, "GPU memory without FI_HMEM");
    if (by_file && nic->api_version < FI_VERSION(1, 20)) crash("a dma-buf, which this interface takes for an address");
    if (by_file && lseek(file->fd, 0, SEEK_CUR) != (off_t)file->base_addr) return refuse(FI_EINVAL, "a dma-buf of other memory");
    /* No rule is broken by trying. */
    if (setting(by_file ? "STRICT_NO_DMA_BUF" : "STRICT_NO_PEER_MEMORY", 0)) return by_file ? -FI_ENOSYS : -EFAULT;
    region->start = by_file ? file->base_addr + file->offset : attributes->mr_iov->iov_base;
    region->bytes = by_file ? file->len : attributes->mr_iov->iov_len;
    int device;
    if (!(region->on_gpu = find_bytes(region->start, region->bytes, &device)) || device != attributes->device.cuda)
        return refuse(FI_EFAULT, "a region that is not all memory of the GPU named");
    if (!(region->on_bus = malloc(region->bytes))) crash("to work without memory");
    *(void (**)(char *, size_t))of_driver("mock_on_free") = note_free;
    replace_pinned(NULL, region);
    strict_gpu_regions++;
    ++*(by_file ? &strict_by_dma_buf : &strict_by_peer_memory);
    return 0;
}

void unpin_gpu(struct region *region) {
    replace_pinned(region, NULL);
    free(region->on_bus);
    strict_gpu_regions--;
}

void post_to_gpu(struct peer *owner, const struct region *region, size_t offset, size_t bytes) {
    if (owner->shared->posted_count == MAX_POSTED) flush_to_gpu(owner);
    owner->shared->posted[owner->shared->posted_count++] = (struct posted){region->on_bus + offset, region->on_gpu + offset, bytes};
}

void flush_to_gpu(struct peer *owner) {
    struct shared *shared = owner->shared;
    for (struct posted *write = shared->posted; write < shared->posted + shared->posted_count; write++) {
        struct iovec copy = {malloc(write->bytes), write->bytes}, from = {write->from, write->bytes}, to = {write->to, write->bytes};
        if (process_vm_readv(owner->pid, &copy, 1, &from, 1, 0) < 0 || process_vm_writev(owner->pid, &copy, 1, &to, 1, 0) < 0)
            crash("a write that was still on the bus when its memory was freed");
        free(copy.iov_base);
    }
    shared->posted_count = 0;
}
