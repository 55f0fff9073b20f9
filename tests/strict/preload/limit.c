/* A preload that reports the strict provider's limit on locked memory as the process's own.
 *
 * Clusters have no limit, and a test cannot raise the one that it was started with. */
#include <stdlib.h>
#include <sys/resource.h>

int getrlimit(__rlimit_resource_t resource, struct rlimit *limit) {
    int result = prlimit(0, resource, NULL, limit);
    if (result == 0 && resource == RLIMIT_MEMLOCK) {
        const char *bytes = getenv("STRICT_LOCKED");
        limit->rlim_cur = limit->rlim_max = bytes ? strtoull(bytes, NULL, 0) : RLIM_INFINITY;
    }
    return result;
}
