/* The endpoint, which checks operations and queues them. */
#include <rdma/fi_ext.h>

#include "strict.h"

uint64_t local_access(enum kind kind) {
    return (uint64_t[]){[RECEIVE] = FI_RECV, [SEND] = FI_SEND, [WRITE] = FI_WRITE, [READ] = FI_READ, [ATOMIC] = FI_WRITE}[kind];
}

static ssize_t post(struct fid_ep *ep, fi_addr_t address, struct operation operation) {
    struct nic *nic = NIC_OF(ep, ep);
    bool is_receive = operation.kind == RECEIVE;
    struct list *list = is_receive ? &nic->receives : &nic->transmits;
    if (!nic->is_enabled) return refuse(FI_EOPBADSTATE, "an operation on an endpoint that is not enabled");
    if (!is_receive && address >= nic->peer_count) return refuse(FI_EINVAL, "an address that was never inserted");
    if (operation.bytes > (operation.kind == SEND ? RING_BYTES / 2 : profile->max_msg_size)) return refuse(FI_EMSGSIZE, "a long operation");
    if (!is_registered(nic, operation.descriptor, operation.buffer, operation.bytes, local_access(operation.kind)))
        return refuse(FI_EINVAL, "a local operand that is not registered for this");
    const struct region *region = operation.descriptor;
    if (region && region->on_gpu && (operation.kind <= SEND || (!nic->shuns_cuda && profile->hmem != REFUSES_BUT_CALLS_NONE)))
        return refuse(FI_EINVAL, "an operand on the GPU that it may copy by CUDA, behind a running kernel");
    if (profile->unwritable_operand && operation.kind == WRITE && !operation.descriptor && !is_writable(operation.buffer, operation.bytes))
        return profile->unwritable_operand == FI_EAGAIN ? -FI_EAGAIN : refuse(profile->unwritable_operand, "a read-only operand");
    if (profile->mode & FI_CONTEXT2 && !operation.context) return refuse(FI_EINVAL, "an operation without a context");
    if (list->count == MAX_POSTED || list->count == (is_receive ? profile->receive_size : profile->transmit_size)) return -FI_EAGAIN;

    if (region && region->on_gpu) strict_gpu_bytes += operation.bytes;
    operation.posted_at = ++nic->clock;
    if (profile->mode & FI_CONTEXT2)
        for (int i = 0; i < 8; i++) ((struct fi_context2 *)operation.context)->internal[i] = (void *)operation.posted_at;
    if (!(profile->mode & FI_ASYNC_IOV)) operation.vector = NULL;
    if (!is_receive) operation.peer = &nic->peers[address];
    if (operation.kind == ATOMIC ? profile->atomics_in_software : operation.kind > SEND && rdma_is_in_software())
        operation.due = operation.peer->shared->polls + 1 + operation.bytes / BYTES_PER_POLL;
    list->items[list->count++] = operation;
    return 0;
}

/* ---- Messages ---- */

static ssize_t post_receive(struct fid_ep *ep, void *buffer, size_t bytes, void *descriptor, fi_addr_t from, void *context) {
    return post(ep, from, (struct operation){RECEIVE, context, buffer, descriptor, .bytes = bytes});
}

static ssize_t post_send(struct fid_ep *ep, const void *buffer, size_t bytes, void *descriptor, fi_addr_t to, void *context) {
    return post(ep, to, (struct operation){SEND, context, (void *)buffer, descriptor, .bytes = bytes});
}

static ssize_t inject(struct fid_ep *ep, const void *buffer, size_t bytes, fi_addr_t to) {
    struct nic *nic = NIC_OF(ep, ep);
    if (bytes > profile->inject_size || to >= nic->peer_count) return refuse(FI_EINVAL, "injecting too much, or to nobody");
    return deliver(&nic->peers[to], buffer, bytes) ? 0 : -FI_EAGAIN;
}

/* ---- Writes and reads ---- */

static ssize_t post_copy(struct fid_ep *ep, enum kind kind, const struct fi_msg_rma *message, uint64_t flags) {
    const struct iovec *local = message->msg_iov;
    if (message->iov_count != 1 || message->rma_iov_count != 1 || local->iov_len != message->rma_iov->len)
        return refuse(FI_EINVAL, "more than one range, or ranges of different lengths");
    return post(ep, message->addr,
                (struct operation){kind, message->context, local->iov_base, message->desc ? *message->desc : NULL, local->iov_len,
                                   .address = message->rma_iov->addr, .key = message->rma_iov->key, .flags = flags, .vector = local});
}

static ssize_t post_write(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) { return post_copy(ep, WRITE, message, flags); }
static ssize_t post_read(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) { return post_copy(ep, READ, message, flags); }

/* ---- Atomics ---- */

static ssize_t post_compare(struct fid_ep *ep, const struct fi_msg_atomic *message, const struct fi_ioc *compare, void **compare_descriptor,
                            size_t compare_count, struct fi_ioc *result, void **result_descriptor, size_t result_count, uint64_t flags) {
    struct nic *nic = NIC_OF(ep, ep);
    struct fi_atomic_attr limit;
    if (!(nic->caps & FI_ATOMIC) ||
        query_atomic(&nic->domain, message->datatype, message->op, &limit, compare ? FI_COMPARE_ATOMIC : result ? FI_FETCH_ATOMIC : 0))
        return refuse(FI_EOPNOTSUPP, "an atomic operation that it lacks");
    if (message->iov_count != 1 || message->rma_iov_count != 1 || message->rma_iov->count > limit.count)
        return refuse(FI_EINVAL, "an atomic on too many elements");
    size_t bytes = message->rma_iov->count * limit.size;
    if ((compare && !is_registered(nic, compare_descriptor ? *compare_descriptor : NULL, compare->addr, bytes, FI_WRITE)) ||
        (result && !is_registered(nic, result_descriptor ? *result_descriptor : NULL, result->addr, bytes, FI_READ)))
        return refuse(FI_EINVAL, "a local operand that is not registered for this");
    return post(ep, message->addr,
                (struct operation){ATOMIC, message->context, message->msg_iov->addr, message->desc ? *message->desc : NULL, bytes,
                                   .address = message->rma_iov->addr, .key = message->rma_iov->key, .datatype = message->datatype,
                                   .op = message->op, .compare = compare ? compare->addr : NULL, .result = result ? result->addr : NULL});
}

static ssize_t post_fetch(struct fid_ep *ep, const struct fi_msg_atomic *message, struct fi_ioc *result, void **descriptor, size_t count,
                          uint64_t flags) {
    return post_compare(ep, message, NULL, NULL, 0, result, descriptor, count, flags);
}

static ssize_t post_update(struct fid_ep *ep, const struct fi_msg_atomic *message, uint64_t flags) {
    return post_fetch(ep, message, NULL, NULL, 0, flags);
}

/* ---- The object ---- */

static int get_name(fid_t ep, void *name, size_t *bytes) {
    if (*bytes < sizeof(struct name)) return -FI_ETOOSMALL;
    memcpy(name, &NIC_OF(ep, ep)->name, *bytes = sizeof(struct name));
    return 0;
}

static int get_option(fid_t ep, int level, int name, void *value, size_t *bytes) {
    /* FI_OPT_EFA_EMULATED_READ and _WRITE, which the headers of 1.17 lack. */
    if (!profile->has_efa_options || (name != FI_OPT_EFA_RNR_RETRY + 1 && name != FI_OPT_EFA_RNR_RETRY + 2)) return -FI_ENOPROTOOPT;
    *(bool *)value = rdma_is_in_software();
    return 0;
}

static int set_option(fid_t ep, int level, int name, const void *value, size_t bytes) {
    enum { CUDA_API_PERMITTED = 10 }; /* from 1.18 on */
    struct nic *nic = NIC_OF(ep, ep);
    if (level != FI_OPT_ENDPOINT || name != CUDA_API_PERMITTED || bytes != sizeof(bool)) return -FI_ENOPROTOOPT;
    if (nic->is_enabled) return refuse(FI_EOPBADSTATE, "an option after the endpoint is enabled");
    if (profile->hmem == REFUSES_BUT_CALLS_NONE || (profile->hmem == AGREES_WITH_GDRCOPY && setting("STRICT_NO_GDRCOPY", 0))) return -FI_EOPNOTSUPP;
    return nic->shuns_cuda = !*(const bool *)value, 0;
}

static int bind_endpoint(struct fid *ep, struct fid *object, uint64_t flags) {
    NIC_OF(ep, ep)->bound_objects++;
    return 0;
}

static int enable_endpoint(struct fid *ep, int command, void *argument) {
    struct nic *nic = NIC_OF(ep, ep);
    if (command != FI_ENABLE || nic->bound_objects < 2) return refuse(FI_ENOCQ, "enabling an endpoint without addresses and a queue");
    nic->is_enabled = true;
    return 0;
}

static int close_endpoint(struct fid *ep) {
    struct nic *nic = NIC_OF(ep, ep);
    if (nic->bound_regions) return -FI_EBUSY;
    if (!profile->counts_domains) give_context();
    for (size_t i = 0; i < nic->transmits.count; i++)
        if (nic->transmits.items[i].completed_at) free(nic->transmits.items[i].buffer);
    nic->transmits.count = nic->receives.count = 0;
    nic->has_ep = nic->is_enabled = false;
    nic->shared->is_closed = true;
    return 0;
}

int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    static struct fi_ops base = {.size = sizeof base, .close = close_endpoint, .bind = bind_endpoint, .control = enable_endpoint};
    static struct fi_ops_ep options = {.size = sizeof options, .getopt = get_option, .setopt = set_option};
    static struct fi_ops_cm names = {.size = sizeof names, .getname = get_name};
    static struct fi_ops_msg messages = {.size = sizeof messages, .recv = post_receive, .send = post_send, .inject = inject};
    static struct fi_ops_rma copies = {.size = sizeof copies, .writemsg = post_write, .readmsg = post_read};
    static struct fi_ops_atomic atomics = {
        .size = sizeof atomics, .writemsg = post_update, .readwritemsg = post_fetch, .compwritemsg = post_compare};
    struct nic *nic = NIC_OF(domain, domain);
    if (nic->has_ep || nic->shared->is_closed) return -FI_ENOSYS;
    if (profile->pins_buffers && (profile->pins_buffers == PINS_BY_CAPS ? info->caps : info->rx_attr->caps) & FI_HMEM)
        return refuse(FI_EINVAL, "an endpoint whose buffers it would give to CUDA as they grow, behind a running kernel");
    if (profile->pins_buffers != PINS_BY_CAPS && nic->caps & ~info->tx_attr->caps & FI_HMEM)
        return refuse(FI_EINVAL, "an endpoint that would copy short operands on the GPU by the CPU");
    if (!profile->counts_domains && !take_context()) return refuse(FI_EBUSY, "more contexts than the device has");
    nic->has_ep = true;
    nic->order = info->tx_attr->msg_order;
    *(*ep = &nic->ep) = (struct fid_ep){
        .fid = {FI_CLASS_EP, context, &base}, .ops = &options, .cm = &names, .msg = &messages, .rma = &copies, .atomic = &atomics};
    return 0;
}
