/* misuse PROVIDER CASE: breaks one rule of the strict provider, on an endpoint that talks to itself.
 *
 * It ends with status 0 only if the provider refused, or showed the disorder that the case looks for. */
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <dlfcn.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition), exit(1)))
#define OK(call) CHECK((call) == 0)

enum { MANY = 2000, DELIVERED = FI_COMPLETION | FI_DELIVERY_COMPLETE };

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_ep *ep;
static struct fid_cq *cq;
static struct fid_mr *mr;
static fi_addr_t self;

/* Operations go from `sources` to `target`. */
static struct { uint64_t target, sources[MANY]; } memory;
static struct fi_context2 contexts[MANY];
static struct iovec vectors[MANY];

static struct fid_mr *register_memory(uint64_t key) {
    struct fid_mr *region;
    uint64_t access = FI_SEND | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    OK(fi_mr_reg(domain, &memory, sizeof memory, access, 0, key, 0, &region, NULL));
    return region;
}

/* What a case asks of the endpoint. */
static struct {
    const char *provider;
    uint64_t caps, order;
    bool leaves_registering;
    size_t queue_size;
    enum fi_wait_obj wait;
} wanted = {.queue_size = 1088};

static void open_all(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup(wanted.provider);
    hints->caps = wanted.caps;
    hints->tx_attr->msg_order = wanted.order;
    hints->mode = FI_CONTEXT2 | FI_ASYNC_IOV;
    hints->domain_attr->mr_mode = (wanted.leaves_registering ? 0 : FI_MR_LOCAL) | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    CHECK(strcmp(info->domain_attr->name, "strict0") == 0);
    struct fid_av *av;
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.size = wanted.queue_size, .format = FI_CQ_FORMAT_MSG, .wait_obj = wanted.wait}, &cq, NULL));
    OK(fi_endpoint(domain, info, &ep, NULL));
    OK(fi_ep_bind(ep, &av->fid, 0) || fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) || fi_enable(ep));
    uint64_t name[8];
    OK(fi_getname(&ep->fid, name, &(size_t){sizeof name}));
    CHECK(fi_av_insert(av, name, 1, &self, 0, NULL) == 1);
    mr = register_memory(1);
    if (info->domain_attr->mr_mode & FI_MR_ENDPOINT) OK(fi_mr_bind(mr, &ep->fid, 0) || fi_mr_enable(mr));
    for (int i = 0; i < MANY; i++) memory.sources[i] = i + 1;
}

static uint64_t base(void) { return info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)&memory : 0; }

static ssize_t write_as(int index, void *descriptor, uint64_t address, uint64_t key, uint64_t flags) {
    vectors[index] = (struct iovec){&memory.sources[index], 8};
    struct fi_rma_iov remote = {address, 8, key};
    return fi_writemsg(ep, &(struct fi_msg_rma){&vectors[index], &descriptor, 1, self, &remote, 1, &contexts[index], 0}, flags);
}

static ssize_t write_well(int index) { return write_as(index, fi_mr_desc(mr), base(), fi_mr_key(mr), DELIVERED); }

static ssize_t update_as(int index, enum fi_op op, size_t count) {
    struct fi_ioc local = {memory.sources, count};
    struct fi_rma_ioc remote = {base(), count, fi_mr_key(mr)};
    void *descriptor = fi_mr_desc(mr);
    return fi_atomicmsg(ep, &(struct fi_msg_atomic){&local, &descriptor, 1, self, &remote, 1, FI_UINT64, op, &contexts[index], 0}, DELIVERED);
}

static ssize_t update(enum fi_op op, size_t count) { return update_as(0, op, count); }

/* The index of the next operation to end, or its error as a negative number. */
static int next_ended(void) {
    struct fi_cq_msg_entry entry;
    struct fi_cq_err_entry error = {0};
    ssize_t count;
    while ((count = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN) {}
    if (count == 1) return (struct fi_context2 *)entry.op_context - contexts;
    CHECK(fi_cq_readerr(cq, &error, 0) == 1);
    return -error.err;
}

static void unregistered_operand(void) {
    CHECK(write_as(0, NULL, base(), fi_mr_key(mr), DELIVERED) == -FI_EINVAL);
    struct fid_mr *closed = register_memory(2);
    OK(write_as(0, fi_mr_desc(closed), base(), fi_mr_key(mr), DELIVERED) || fi_close(&closed->fid));
    CHECK(next_ended() == -FI_EINVAL);
}

static void bad_target(void) {
    OK(write_as(0, fi_mr_desc(mr), base(), fi_mr_key(mr) ^ 1, DELIVERED));
    CHECK(next_ended() == -FI_EACCES);
    OK(write_as(0, fi_mr_desc(mr), base() + sizeof memory - 7, fi_mr_key(mr), DELIVERED));
    CHECK(next_ended() == -FI_EACCES && memory.target == 0);
    OK(write_well(0));
    CHECK(next_ended() == 0 && memory.target == 1);
}

static void unbound_region(void) {
    struct fid_mr *unbound = register_memory(2);
    CHECK(fi_mr_key(unbound) == FI_KEY_NOTAVAIL && fi_mr_enable(unbound) == -FI_EINVAL);
    OK(write_as(0, NULL, base(), fi_mr_key(unbound), DELIVERED));
    CHECK(next_ended() == -FI_EACCES && fi_close(&ep->fid) == -FI_EBUSY);
    OK(fi_close(&mr->fid) || fi_close(&ep->fid));
}

static void expecting_order(void) {
    int in_place = 0;
    for (int i = 0; i < 100; i++) OK(write_well(i));
    for (int i = 0; i < 100; i++) in_place += next_ended() == i;
    CHECK(in_place < 50);
}

static void expecting_delivery(void) {
    OK(write_as(0, fi_mr_desc(mr), base(), fi_mr_key(mr), FI_COMPLETION));
    CHECK(next_ended() == 0 && memory.target == 0);
    CHECK(fi_cq_read(cq, &(struct fi_cq_msg_entry){0}, 1) == -FI_EAGAIN && memory.target == 1);
}

static void full_queue(void) {
    for (size_t i = 0; i < info->tx_attr->size; i++) OK(write_well(i));
    CHECK(write_well(MANY - 1) == -FI_EAGAIN);
}

static void second_context(void) {
    struct fid_domain *other;
    struct fid_ep *endpoint;
    setenv("STRICT_CONTEXTS", "1", 1);
    CHECK(fi_domain(fabric, info, &other, NULL) == -FI_ENOMEM || fi_endpoint(other, info, &endpoint, NULL) == -FI_EBUSY);
}

static void waiting_beside_shm(void) {
    struct fid_domain *other;
    struct fid_cq *queue;
    OK(fi_domain(fabric, info, &other, NULL));
    CHECK(fi_cq_open(other, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD}, &queue, NULL) == -FI_ENOSYS);
}

static void missing_atomic(void) {
    CHECK(update(FI_PROD, 1) == -FI_EOPNOTSUPP && update(FI_SUM, 2) == -FI_EINVAL);
    OK(update(FI_SUM, 1));
    CHECK(next_ended() == 0 && memory.target == 1);
}

static void read_only_operand(void) {
    static const uint64_t constant = 1;
    struct fid_mr *region;
    CHECK(fi_mr_reg(domain, &constant, 8, FI_WRITE, 0, 2, 0, &region, NULL) < 0);
    wanted.leaves_registering = true;
    open_all();
    struct iovec local = {(void *)&constant, 8};
    struct fi_rma_iov remote = {base(), 8, fi_mr_key(mr)};
    CHECK(fi_writemsg(ep, &(struct fi_msg_rma){&local, NULL, 1, self, &remote, 1, contexts, 0}, DELIVERED) < 0);
    OK(write_as(0, NULL, base(), fi_mr_key(mr), DELIVERED));
}

static void no_monitor(void) {
    struct fid_domain *other;
    setenv("STRICT_NO_MONITOR", "1", 1);
    OK(fi_domain(fabric, info, &other, NULL));
    info->domain_attr->mr_mode &= ~FI_MR_LOCAL;
    CHECK(fi_domain(fabric, info, &other, NULL) == FI_ENOSYS && other == NULL);
}

static void expecting_sleep(void) {
    wanted.caps = FI_MSG | FI_REMOTE_COMM, wanted.wait = FI_WAIT_FD;
    open_all();
    struct pollfd descriptor = {.events = POLLIN};
    OK(fi_control(&cq->fid, FI_GETWAIT, &descriptor.fd) || poll(&descriptor, 1, 0) || fi_inject(ep, "", 1, self));
    OK(fi_trywait(fabric, &(struct fid *){&cq->fid}, 1));
    CHECK(poll(&descriptor, 1, 0) == 1);
}

static void believing_order(void) {
    wanted.order = FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
    open_all();
    CHECK(info->ep_attr->max_order_raw_size == SIZE_MAX);
    int in_place = 0;
    for (int i = 0; i < 100; i++) OK(update_as(i, FI_SUM, 1));
    for (int i = 0; i < 100; i++) in_place += next_ended() == i;
    CHECK(in_place < 50);
}

/* The provider must abort in these. */

static void unexpected_messages(void) {
    wanted.queue_size = 0;
    open_all();
    for (int i = 0; i < 10 * MANY; i++) OK(fi_inject(ep, "", 1, self));
    next_ended();
}

static void overflow(void) {
    for (int i = 0; i < MANY; i++) OK(fi_inject(ep, "", 1, self));
    next_ended();
}

static void reused_context(void) {
    OK(write_well(0) || write_well(0));
    next_ended(), next_ended();
}

static void reused_vector(void) {
    OK(write_well(0));
    vectors[0].iov_len = 0;
    next_ended();
}

/* ---- On a word of the mock driver's memory ---- */

static void *driver;
static uint64_t *on_gpu;
static struct fid_mr *gpu_region;

#define CU(name, ...) OK(((int (*)())dlsym(driver, #name))(__VA_ARGS__))

static void open_with_gpu(void) {
    void *context;
    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)));
    CU(cuInit, 0), CU(cuDevicePrimaryCtxRetain, &context, 0), CU(cuCtxSetCurrent, context), CU(cuMemAlloc_v2, &on_gpu, sizeof *on_gpu);
    wanted.caps = FI_RMA | FI_HMEM, wanted.leaves_registering = true;
    open_all();
    struct fi_mr_attr attributes = {.mr_iov = &(struct iovec){on_gpu, 8}, 1, FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE, .iface = FI_HMEM_CUDA};
    OK(fi_mr_regattr(domain, &attributes, 0, &gpu_region));
}

static uint64_t word_on_gpu(void) {
    uint64_t word;
    CU(cuMemcpy, &word, on_gpu, sizeof word);
    return word;
}

static void write_to_gpu(void) {
    OK(write_as(0, NULL, (uintptr_t)on_gpu, fi_mr_key(gpu_region), DELIVERED));
    next_ended();
}

static void gpu_operand(void) {
    open_with_gpu();
    struct fi_rma_iov remote = {base(), 8, fi_mr_key(mr)};
    void *descriptors[] = {NULL, fi_mr_desc(gpu_region)};
    for (int i = 0; i < 2; i++)
        CHECK(fi_writemsg(ep, &(struct fi_msg_rma){&(struct iovec){on_gpu, 8}, descriptors + i, 1, self, &remote, 1, contexts, 0}, 0) == -FI_EINVAL);
}

static void expecting_visibility(void) {
    open_with_gpu();
    write_to_gpu();
    CHECK(word_on_gpu() != memory.sources[0]);
    struct fi_rma_iov remote = {(uintptr_t)on_gpu, 1, fi_mr_key(gpu_region)};
    OK(fi_readmsg(ep, &(struct fi_msg_rma){&(struct iovec){&memory.target, 1}, NULL, 1, self, &remote, 1, contexts, 0}, 0));
    next_ended();
    CHECK(word_on_gpu() == memory.sources[0]);
}

static void stale_region(void) {
    open_with_gpu();
    CU(cuMemFree_v2, on_gpu);
    write_to_gpu();
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    wanted.provider = argv[1];
    open_all();
#define CASE(name) if (strcmp(argv[2], #name) == 0) return name(), 0
    CASE(unregistered_operand);
    CASE(bad_target);
    CASE(unbound_region);
    CASE(expecting_order);
    CASE(expecting_delivery);
    CASE(full_queue);
    CASE(second_context);
    CASE(waiting_beside_shm);
    CASE(missing_atomic);
    CASE(read_only_operand);
    CASE(no_monitor);
    CASE(expecting_sleep);
    CASE(believing_order);
    CASE(unexpected_messages);
    CASE(overflow);
    CASE(reused_context);
    CASE(reused_vector);
    CASE(gpu_operand);
    CASE(expecting_visibility);
    CASE(stale_region);
    return 2;
}
