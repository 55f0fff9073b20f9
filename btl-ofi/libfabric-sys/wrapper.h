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

/* Version 2 moved this field into an unnamed union. */
static inline void fi_set_manual_progress(struct fi_domain_attr *attr)
{
    attr->data_progress = FI_PROGRESS_MANUAL;
}
