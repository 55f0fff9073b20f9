/* The rules of each provider, as libfabric has them under prov/. The build chooses one by -DPROFILE=name. */
#include <stdio.h>

#include "strict.h"

/* efa_prov_info.c, efa_user_info.c, efa_domain.c, efa_fabric.c and rdm/efa_rdm_{cq,mr,ope}.c; efa_mr.c of 1.22.
 * The sizes depend on the device. */
__attribute__((unused)) static const struct profile efa = {
    .name = "efa",
    .mr_mode = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED,
    .hmem = AGREES,
    .takes_local_mr = true,
    .key_size = 4,
    .inject_size = 4096,
    .transmit_size = 512,
    .receive_size = 512,
    .max_msg_size = SIZE_MAX,
    .order = FI_ORDER_SAS | ATOMIC_ORDER,
    .max_read_write_order = MAX_ATOMIC_BYTES,
    .atomic_bytes = MAX_ATOMIC_BYTES,
    .default_queue_size = 1024,
    .unwritable_region = EFAULT,
    .unwritable_operand = FI_EAGAIN,
    .counts_domains = true,
    .has_own_shm = true,
    .has_own_cache = true,
    .arms_once = true,
    .has_wait_descriptor = true,
    .has_product = true,
    .has_atomic_query = true,
    .has_efa_options = true,
    .atomics_in_software = true,
};

/* cxip_info.c, cxip.h, cxip_atomic.c, cxip_mr.c, cxip_ep.c, cxip_evtq.c and cxip_msg_hpc.c. The
 * order that it states and its refusal of read-only pages are those of 1.22. */
__attribute__((unused)) static const struct profile cxi = {
    .name = "cxi",
    .mr_mode = FI_MR_ENDPOINT | FI_MR_PROV_KEY | FI_MR_ALLOCATED,
    .key_size = 8,
    .inject_size = 192,
    .transmit_size = 1024,
    .receive_size = 1024,
    .max_msg_size = UINT32_MAX,
    .order = FI_ORDER_SAS | ATOMIC_ORDER,
    .max_read_write_order = SIZE_MAX,
    .hmem = AGREES_WITH_GDRCOPY,
    .pins_buffers = PINS_BY_RECEIVE_CAPS,
    .reorders_atomics = true,
    .default_queue_size = 131072,
    .max_unexpected = 16384,
    .unwritable_region = FI_EINVAL,
    .unwritable_operand = FI_EINVAL,
    .has_wait_descriptor = true,
    .has_atomic_query = true,
    .aborts_on_overflow = true,
};

/* fi_opx.h, fi_opx_info.c, fi_opx_ep.c and fi_opx_domain.c, whose domain has no query for atomics. That its
 * writes complete early is only what rsrdma allows for. */
__attribute__((unused)) static const struct profile opx = {
    .name = "opx",
    .mode = FI_CONTEXT2 | FI_ASYNC_IOV,
    .key_size = 8,
    .inject_size = 16,
    .transmit_size = SIZE_MAX,
    .receive_size = SIZE_MAX,
    .max_msg_size = SIZE_MAX,
    .order = ATOMIC_ORDER,
    .max_read_write_order = SIZE_MAX,
    .default_queue_size = 1024,
    .has_product = true,
    .rdma_in_software = true,
    .atomics_in_software = true,
    .completes_writes_early = true,
};

/* verbs_info.c, verbs_mr.c, and rxm_init.c after 2.6. */
__attribute__((unused)) static const struct profile verbs = {
    .name = "ofi_rxm",
    .core = "verbs",
    .mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED,
    .key_size = 4,
    .inject_size = 16384,
    .transmit_size = 2048,
    .receive_size = 2048,
    .max_msg_size = 1 << 30,
    .order = FI_ORDER_SAS | FI_ORDER_RAW | FI_ORDER_RMA_RAW,
    .max_read_write_order = 1 << 30,
    .default_queue_size = 1024,
    .unwritable_region = EFAULT,
    .hmem = REFUSES_BUT_CALLS_NONE,
    .pins_buffers = PINS_BY_CAPS,
    .has_port_per_network = true,
    .has_wait_descriptor = true,
    .completes_writes_early = true,
};

/* A provider of which rsrdma knows nothing, and which has to be polled. */
__attribute__((unused)) static const struct profile unlisted = {
    .name = "unlisted",
    .key_size = 8,
    .transmit_size = 256,
    .receive_size = 256,
    .max_msg_size = SIZE_MAX,
    .default_queue_size = 1024,
    .rdma_in_software = true,
};

const struct profile *const profile = &PROFILE;

size_t setting(const char *name, size_t otherwise) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 0) : otherwise;
}

bool rdma_is_in_software(void) {
    return profile->rdma_in_software || (profile->has_efa_options && setting("STRICT_NO_RDMA", 0));
}

bool has_parallel_connections(void) { return profile->core && setting("FI_OFI_RXM_NUM_MSG_EPS", 1) > 1; }

int refuse(int error, const char *rule) {
    fprintf(stderr, "strict %s refuses: %s\n", profile->name, rule);
    return -error;
}

void crash(const char *rule) {
    refuse(0, rule);
    abort();
}
