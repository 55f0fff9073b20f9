/* What bindgen reads: libfabric's headers, and a few names that are spelt alike in all versions. */
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>

/* Version 2 still honours FI_MR_BASIC and FI_LOCAL_MR, but hides them behind pragmas. */
#define FI_MR_LEGACY_BASIC 1
#define FI_LEGACY_LOCAL_MR (1ULL << 55)

/* These follow FI_OPT_EFA_RNR_RETRY from 1.18 on. */
#define FI_EFA_OPTION_EMULATED_READ (-FI_PROV_SPECIFIC_EFA + 1)
#define FI_EFA_OPTION_EMULATED_WRITE (-FI_PROV_SPECIFIC_EFA + 2)

/* FI_OPT_CXI_SET_RX_MATCH_MODE_OVERRIDE, from 2.4 on. Its header comes only with the provider. */
#define FI_CXI_SET_RX_MATCH_MODE (-(0xccc << 16) + 10)

/* FI_OPT_CUDA_API_PERMITTED, from 1.18 on. */
#define FI_OPTION_CUDA_API_PERMITTED 10

/* FI_MR_DMABUF and struct fi_mr_dmabuf, from 1.20 on. */
#define FI_REGISTER_DMABUF (1ULL << 40)
struct fi_dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    void *base_addr;
};

/* With room for what 1.20 has added to the structure. */
struct fi_cq_err_entry_1_20 {
    struct fi_cq_err_entry entry;
    uint64_t added;
};

/* Registers CUDA memory. `memory` is an iovec, or with FI_REGISTER_DMABUF an fi_dmabuf. Providers read fields that
 * older headers lack. */
static inline int fi_mr_reg_cuda(struct fid_domain *domain, const void *memory, int device, uint64_t access, uint64_t key,
                                 uint64_t flags, struct fid_mr **mr)
{
    struct { struct fi_mr_attr attr; uint64_t added[4]; } all = {0};
    all.attr.mr_iov = memory;
    all.attr.iov_count = 1;
    all.attr.access = access;
    all.attr.requested_key = key;
    all.attr.iface = FI_HMEM_CUDA;
    all.attr.device.cuda = device;
    return fi_mr_regattr(domain, &all.attr, flags, mr);
}

/* Version 2 moved this field into an unnamed union. */
static inline void fi_set_manual_progress(struct fi_domain_attr *attr)
{
    attr->data_progress = FI_PROGRESS_MANUAL;
}
