/* With STRICT_GPUS=1, the preload has an older libfabric pass for 1.20, the first with dma-buf. All else that this takes
 * goes straight to the provider. STRICT_OWN_INTERFACE=1 leaves it as it is. */
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <stdlib.h>
#include <string.h>

static uint32_t (*real_version)(void);
static __typeof__(fi_getinfo) *real_getinfo;

static uint32_t version(void) { return real_version() < FI_VERSION(1, 20) ? FI_VERSION(1, 20) : real_version(); }

static int getinfo(uint32_t wanted, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **list) {
    int result = real_getinfo(wanted < real_version() ? wanted : real_version(), node, service, flags, hints, list);
    for (struct fi_info *info = result ? NULL : *list; info; info = info->next) info->fabric_attr->api_version = wanted;
    return result;
}

void *dlvsym(void *library, const char *name, const char *symbol_version) {
    void *found = ((__typeof__(dlvsym) *)dlsym(RTLD_NEXT, "dlvsym"))(library, name, symbol_version);
    if (!found || !getenv("STRICT_GPUS") || getenv("STRICT_OWN_INTERFACE")) return found;
    if (strcmp(name, "fi_version") == 0) return real_version = found, version;
    return strcmp(name, "fi_getinfo") == 0 ? (real_getinfo = found, getinfo) : found;
}
