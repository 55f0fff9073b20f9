/* The entry point, the answer to fi_getinfo, and the fabric. */
#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>
#include <unistd.h>

#include "strict.h"

#define BOTH_COMMS (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define CAPS (FI_MSG | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | BOTH_COMMS)

static bool can_meet(const struct fi_info *hints) {
    const struct fi_domain_attr *domain = hints->domain_attr;
    const char *wanted = hints->fabric_attr ? hints->fabric_attr->prov_name : NULL;
    /* libfabric asks a layer on behalf of every provider. */
    if (profile->core && wanted && !strstr(wanted, profile->core)) return false;
    bool has_hmem = profile->hmem && !setting("STRICT_NO_HMEM", 0) && domain && domain->mr_mode & FI_MR_HMEM;
    return !(hints->caps & ~(CAPS | (has_hmem ? FI_HMEM : 0))) && !(profile->mode & ~hints->mode) &&
           (!hints->ep_attr || hints->ep_attr->type == FI_EP_UNSPEC || hints->ep_attr->type == FI_EP_RDM) &&
           (!hints->tx_attr || !(hints->tx_attr->msg_order & ~profile->order)) &&
           (!domain || (!(profile->mr_mode & ~domain->mr_mode) && domain->mr_mode != 1 /* FI_MR_BASIC */));
}

static struct fi_info *describe(const struct port *port, const struct fi_info *hints) {
    struct fi_info *info = fi_allocinfo();
    if (!info) crash("to work without memory");
    info->caps = hints && hints->caps ? hints->caps : CAPS;
    if (!(info->caps & BOTH_COMMS)) info->caps |= BOTH_COMMS;
    info->tx_attr->caps = info->rx_attr->caps = info->caps;
    info->mode = profile->mode;
    info->fabric_attr->name = strdup(profile->name);
    info->domain_attr->name = strdup(port->name);
    if (profile->core) info->fabric_attr->prov_name = strdup(profile->core);
    if (port->address.sin_family) {
        info->addr_format = FI_SOCKADDR_IN;
        info->src_addrlen = sizeof port->address;
        info->src_addr = memcpy(malloc(info->src_addrlen), &port->address, info->src_addrlen);
    }
    info->domain_attr->threading = FI_THREAD_DOMAIN;
    info->domain_attr->av_type = FI_AV_TABLE;
    info->domain_attr->mr_key_size = profile->key_size;
    info->domain_attr->mr_mode = profile->mr_mode | (info->caps & FI_HMEM ? FI_MR_HMEM : 0);
    if (profile->takes_local_mr && hints && hints->domain_attr) info->domain_attr->mr_mode |= hints->domain_attr->mr_mode & FI_MR_LOCAL;
    info->ep_attr->type = FI_EP_RDM;
    info->ep_attr->max_msg_size = profile->max_msg_size;
    info->ep_attr->max_order_raw_size = info->ep_attr->max_order_war_size = profile->max_read_write_order;
    info->ep_attr->max_order_waw_size = SIZE_MAX;
    info->tx_attr->msg_order = info->rx_attr->msg_order = hints && hints->tx_attr ? hints->tx_attr->msg_order : 0;
    if (profile->core) info->tx_attr->msg_order = info->rx_attr->msg_order = profile->order;
    if (has_parallel_connections()) {
        info->tx_attr->msg_order = info->rx_attr->msg_order = FI_ORDER_SAS;
        info->ep_attr->max_order_raw_size = info->ep_attr->max_order_war_size = info->ep_attr->max_order_waw_size = 0;
    }
    info->tx_attr->inject_size = profile->inject_size;
    info->tx_attr->size = profile->transmit_size;
    info->rx_attr->size = profile->receive_size;
    info->tx_attr->iov_limit = info->tx_attr->rma_iov_limit = info->rx_attr->iov_limit = 1;
    return info;
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **answer) {
    if (hints && !can_meet(hints)) return -FI_ENODATA;
    struct port ports[MAX_PORTS];
    for (size_t i = 0, count = list_ports(ports); i < count; i++, answer = &(*answer)->next) *answer = describe(&ports[i], hints);
    return 0;
}

static int try_wait(struct fid_fabric *fabric, struct fid **queues, int count) {
    struct nic *nic = NIC_OF(queues[0], cq);
    if (!nic->has_descriptor) return refuse(FI_EINVAL, "fi_trywait on a queue without a wait descriptor");
    if (!profile->arms_once) {
        for (char rings[64]; read(nic->bell[0], rings, sizeof rings) > 0;) {}
        nic->shared->is_armed = true;
    }
    bool has_message = nic->shared->unread && nic->receives.count;
    return has_message || nic->transmits.count || nic->error.err ? -FI_EAGAIN : 0;
}

static int close_fabric(struct fid *fabric) {
    free(fabric);
    return 0;
}

static int open_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context) {
    static struct fi_ops base = {.size = sizeof base, .close = close_fabric};
    static struct fi_ops_fabric operations = {.size = sizeof operations, .domain = open_domain, .trywait = try_wait};
    if (!(*fabric = malloc(sizeof **fabric))) return -FI_ENOMEM;
    **fabric = (struct fid_fabric){.fid = {FI_CLASS_FABRIC, context, &base}, .ops = &operations};
    return 0;
}

__attribute__((visibility("default"))) struct fi_provider *fi_prov_ini(void) {
    /* Of two providers with one name, libfabric keeps the newer. */
    static struct fi_provider provider = {
        .version = FI_VERSION(9999, 0), .fi_version = FI_VERSION(1, 20), .getinfo = get_info, .fabric = open_fabric};
    provider.name = profile->name;
    if (getenv("STRICT_GPUS")) dlopen("libcuda.so.1", RTLD_NOW);
    return &provider;
}
