/* Registered memory, and the checks of local and remote operands against it. */
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "strict.h"

struct handle {
    struct fid_mr mr;
    struct nic *nic;
    struct region *region;
};

/* A test program may set this, to hear of each registration. */
__attribute__((visibility("default"))) void (*strict_on_registration)(const void *start, size_t bytes);

static bool holds(const struct region *region, uint64_t offset, size_t bytes, uint64_t access) {
    if (region->is_open && region->is_stale) crash("a registration that has outlived its memory");
    return region->is_open && region->is_enabled && !(access & ~region->access) && offset <= region->bytes &&
           bytes <= region->bytes - offset;
}

static struct region *find(struct shared *shared, uint64_t key) {
    for (size_t i = 0; i < shared->regions_used; i++)
        if (shared->regions[i].is_open && shared->regions[i].key == key) return &shared->regions[i];
    return NULL;
}

bool is_registered(const struct nic *nic, const void *descriptor, const void *start, size_t bytes, uint64_t access) {
    const struct region *region = descriptor, *own = nic->shared->regions;
    if (!region) return bytes == 0 || !(nic->mr_mode & FI_MR_LOCAL || is_on_gpu(start));
    return region >= own && region < own + MAX_REGIONS && holds(region, (const char *)start - region->start, bytes, access);
}

const struct region *locate(const struct operation *operation, uint64_t access, size_t *offset) {
    const struct region *region = find(operation->peer->shared, operation->key);
    if (!region) return NULL;
    *offset = operation->address - (profile->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)region->start : 0);
    return holds(region, *offset, operation->bytes, access) ? region : NULL;
}

static int bind_region(struct fid *mr, struct fid *endpoint, uint64_t flags) {
    struct handle *handle = (struct handle *)mr;
    if (endpoint != &handle->nic->ep.fid || !handle->nic->is_enabled || handle->region->is_bound || handle->region->is_enabled)
        return refuse(FI_EINVAL, "binding a region twice, or to no enabled endpoint of its domain");
    handle->region->is_bound = true;
    handle->nic->bound_regions++;
    return 0;
}

static int enable_region(struct fid *mr, int command, void *argument) {
    struct handle *handle = (struct handle *)mr;
    if (command != FI_ENABLE || !handle->region->is_bound) return refuse(FI_EINVAL, "enabling a region that is not bound");
    handle->region->is_enabled = true;
    handle->mr.key = handle->region->key;
    return 0;
}

static int close_region(struct fid *mr) {
    struct handle *handle = (struct handle *)mr;
    struct nic *nic = handle->nic;
    nic->open_regions--;
    nic->bound_regions -= handle->region->is_bound;
    nic->locked -= handle->region->on_gpu ? 0 : handle->region->bytes;
    pthread_mutex_lock(&nic->shared->regions_lock);
    handle->region->is_open = false;
    if (handle->region->on_gpu) flush_to_gpu(&(struct peer){getpid(), -1, nic->shared}), unpin_gpu(handle->region);
    pthread_mutex_unlock(&nic->shared->regions_lock);
    free(handle);
    return 0;
}

static bool is_mapped(const char *start, size_t bytes) {
    size_t into_page = (uintptr_t)start % getpagesize();
    return msync((char *)start - into_page, bytes + into_page, MS_ASYNC) == 0;
}

bool is_writable(const void *start, size_t bytes) {
    size_t into_page = (uintptr_t)start % getpagesize();
    return madvise((char *)start - into_page, bytes + into_page, MADV_POPULATE_WRITE) == 0;
}

static int pin_host(struct nic *nic, char *start, size_t bytes, struct region *region) {
    if (is_on_gpu(start)) return refuse(FI_EFAULT, "a GPU's memory as the host's");
    if (bytes == 0) return refuse(FI_EINVAL, "an empty region");
    if (nic->mr_mode & FI_MR_ALLOCATED && !is_mapped(start, bytes)) return refuse(FI_EFAULT, "a region that is not mapped");
    /* No rule is broken by trying. */
    if (profile->unwritable_region && !is_writable(start, bytes)) return -profile->unwritable_region;
    if (nic->locked + bytes > setting("STRICT_LOCKED", SIZE_MAX)) return refuse(FI_ENOMEM, "locking more memory than is allowed");
    if (strict_on_registration) strict_on_registration(start, bytes);
    region->start = start, nic->locked += region->bytes = bytes;
    return 0;
}

static int open_region(struct fid *domain, const struct fi_mr_attr *attributes, uint64_t flags, struct fid_mr **mr) {
    static struct fi_ops base = {.size = sizeof base, .close = close_region, .bind = bind_region, .control = enable_region};
    struct nic *nic = NIC_OF(domain, domain);
    struct shared *shared = nic->shared;
    uint64_t key = attributes->requested_key;
    if (nic->mr_mode & FI_MR_PROV_KEY) {
        do key = 0;
        while (getrandom(&key, profile->key_size, 0) < 0 || find(shared, key));
    } else if (find(shared, key)) {
        return refuse(FI_ENOKEY, "a key that is taken");
    }
    size_t slot = 0;
    while (slot < shared->regions_used && shared->regions[slot].is_open) slot++;
    if (slot == MAX_REGIONS) return refuse(FI_ENOMEM, "more regions than the device has");

    bool is_ready = !(nic->mr_mode & FI_MR_ENDPOINT);
    struct region *region = &shared->regions[slot];
    *region = (struct region){key, attributes->access, .is_enabled = is_ready};
    int error = attributes->iface == FI_HMEM_CUDA ? pin_gpu(nic, attributes, flags, region)
                                                  : pin_host(nic, attributes->mr_iov->iov_base, attributes->mr_iov->iov_len, region);
    if (error) return error;
    pthread_mutex_lock(&shared->regions_lock);
    region->is_open = true;
    if (slot == shared->regions_used) shared->regions_used++;
    pthread_mutex_unlock(&shared->regions_lock);
    nic->open_regions++;
    struct handle *handle = malloc(sizeof *handle);
    if (!handle) crash("to work without memory");
    *handle = (struct handle){{{FI_CLASS_MR, attributes->context, &base}, region, is_ready ? key : FI_KEY_NOTAVAIL}, nic, region};
    *mr = &handle->mr;
    return 0;
}

static int open_host_region(struct fid *domain, const void *start, size_t bytes, uint64_t access, uint64_t offset, uint64_t key,
                            uint64_t flags, struct fid_mr **mr, void *context) {
    return open_region(domain, &(struct fi_mr_attr){.mr_iov = &(struct iovec){(void *)start, bytes}, 1, access, offset, key, context}, flags, mr);
}

struct fi_ops_mr region_operations = {.size = sizeof region_operations, .reg = open_host_region, .regattr = open_region};
