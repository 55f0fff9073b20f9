/* The domain, its address vector and its completion queue. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "strict.h"

static atomic_size_t contexts;

bool take_context(void) {
    if (contexts++ < setting("STRICT_CONTEXTS", 128)) return true;
    contexts--;
    return false;
}

void give_context(void) { contexts--; }

static struct shared *map_shared(int descriptor) {
    struct shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return shared == MAP_FAILED ? NULL : shared;
}

/* ---- The address vector ---- */

static int open_peers(int pid, int descriptor) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, descriptor);
    return open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
}

static int insert(struct fid_av *av, const void *names, size_t count, fi_addr_t *address, uint64_t flags, void *context) {
    struct nic *nic = NIC_OF(av, av);
    const struct name *name = names;
    if (count != 1 || nic->peer_count == MAX_PEERS) return -FI_ENOSYS;
    /* A NIC would take the address, and then never connect. */
    if (name->network != nic->name.network) return refuse(FI_EHOSTUNREACH, "a peer on another network");
    int file = open_peers(name->pid, name->shared);
    struct shared *shared = map_shared(file);
    close(file);
    if (!shared) return -FI_EINVAL;
    nic->peers[*address = nic->peer_count++] = (struct peer){name->pid, open_peers(name->pid, name->bell), shared};
    return 1;
}

static int close_av(struct fid *av) {
    struct nic *nic = NIC_OF(av, av);
    if (nic->has_ep) return -FI_EBUSY;
    while (nic->peer_count) {
        struct peer *peer = &nic->peers[--nic->peer_count];
        munmap(peer->shared, sizeof *peer->shared);
        close(peer->bell);
    }
    nic->has_av = false;
    return 0;
}

static int open_av(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **av, void *context) {
    static struct fi_ops base = {.size = sizeof base, .close = close_av};
    static struct fi_ops_av operations = {.size = sizeof operations, .insert = insert};
    struct nic *nic = NIC_OF(domain, domain);
    if (nic->has_av) return -FI_ENOSYS;
    nic->has_av = true;
    *(*av = &nic->av) = (struct fid_av){.fid = {FI_CLASS_AV, context, &base}, .ops = &operations};
    return 0;
}

/* ---- The completion queue ---- */

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct nic *nic = NIC_OF(cq, cq);
    if (!nic->error.err) return -FI_EAGAIN;
    entry->op_context = nic->error.op_context;
    entry->err = nic->error.err;
    entry->prov_errno = nic->error.err = 0;
    return 1;
}

static int control_cq(struct fid *cq, int command, void *descriptor) {
    struct nic *nic = NIC_OF(cq, cq);
    if (command != FI_GETWAIT || !nic->has_descriptor) return -FI_ENODATA;
    *(int *)descriptor = nic->bell[0];
    return 0;
}

static int close_cq(struct fid *cq) {
    struct nic *nic = NIC_OF(cq, cq);
    if (nic->has_ep) return -FI_EBUSY;
    nic->has_cq = false;
    return 0;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq, void *context) {
    static struct fi_ops base = {.size = sizeof base, .close = close_cq, .control = control_cq};
    static struct fi_ops_cq operations = {.size = sizeof operations, .read = read_completions, .readerr = read_error};
    struct nic *nic = NIC_OF(domain, domain);
    bool can_wait = profile->has_wait_descriptor && !setting("STRICT_NO_WAIT", 0) && !(profile->has_own_shm && nic->caps & FI_LOCAL_COMM);
    if (nic->has_cq || attributes->format != FI_CQ_FORMAT_MSG) return -FI_ENOSYS;
    if (attributes->wait_obj != FI_WAIT_NONE && !(attributes->wait_obj == FI_WAIT_FD && can_wait))
        return refuse(FI_ENOSYS, "a wait object that it lacks");
    nic->has_cq = true;
    nic->has_descriptor = attributes->wait_obj == FI_WAIT_FD;
    nic->shared->is_armed = nic->has_descriptor && profile->arms_once;
    nic->queue_size = attributes->size ? attributes->size : profile->default_queue_size;
    *(*cq = &nic->cq) = (struct fid_cq){.fid = {FI_CLASS_CQ, context, &base}, .ops = &operations};
    return 0;
}

/* ---- The domain ---- */

static int close_domain(struct fid *domain) {
    struct nic *nic = NIC_OF(domain, domain);
    if (nic->has_av || nic->has_cq || nic->has_ep || nic->open_regions) return refuse(FI_EBUSY, "closing a domain that is in use");
    if (profile->counts_domains) give_context();
    munmap(nic->shared, sizeof *nic->shared);
    close(nic->name.shared), close(nic->bell[0]), close(nic->bell[1]);
    free(nic);
    return 0;
}

static bool allows_software(const char *match_mode) { return match_mode && (!strcmp(match_mode, "hybrid") || !strcmp(match_mode, "software")); }

static int control_domain(struct fid *domain, int command, void *argument) {
    enum { FI_OPT_CXI_SET_RX_MATCH_MODE_OVERRIDE = -(0xccc << 16) + 10 };
    struct nic *nic = NIC_OF(domain, domain);
    if (!profile->max_unexpected || command != FI_OPT_CXI_SET_RX_MATCH_MODE_OVERRIDE || nic->has_ep)
        return refuse(FI_EINVAL, "a command that it lacks, or that comes after the endpoint");
    nic->matches_in_software = allows_software(argument);
    return 0;
}

static uint32_t network_of(const char *domain) {
    struct port ports[MAX_PORTS];
    for (size_t i = list_ports(ports); i-- > 0;)
        if (strcmp(ports[i].name, domain) == 0) return ports[i].network;
    crash("a domain that it has not listed");
}

int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    static struct fi_ops base = {.size = sizeof base, .close = close_domain, .control = control_domain};
    static struct fi_ops_domain operations[2] = {
        {.size = sizeof *operations, .av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint},
        {.size = sizeof *operations, .av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint, .query_atomic = query_atomic},
    };
    if (profile->has_own_cache && !(info->domain_attr->mr_mode & FI_MR_LOCAL) && setting("STRICT_NO_MONITOR", 0)) {
        *domain = NULL;
        return -refuse(FI_ENOSYS, "a cache without a monitor"); /* efa has the sign wrong */
    }
    if (profile->counts_domains && !take_context()) return refuse(FI_ENOMEM, "more protection domains than the device has");
    struct nic *nic = calloc(1, sizeof *nic);
    int file = memfd_create("strict", MFD_CLOEXEC);
    if (!nic || ftruncate(file, sizeof *nic->shared) || !(nic->shared = map_shared(file)) || pipe2(nic->bell, O_NONBLOCK | O_CLOEXEC))
        crash("to work without memory or descriptors");
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* or Yama would keep the other ranks out */

    pthread_mutexattr_t across_processes;
    pthread_mutexattr_init(&across_processes);
    pthread_mutexattr_setpshared(&across_processes, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&nic->shared->regions_lock, &across_processes);
    pthread_mutex_init(&nic->shared->ring_lock, &across_processes);

    nic->name = (struct name){getpid(), file, nic->bell[1], network_of(info->domain_attr->name)};
    nic->matches_in_software = allows_software(getenv("FI_CXI_RX_MATCH_MODE"));
    nic->caps = info->caps;
    nic->api_version = info->fabric_attr->api_version;
    nic->mr_mode = info->domain_attr->mr_mode;
    nic->random = getpid() + file;
    *(*domain = &nic->domain) = (struct fid_domain){
        .fid = {FI_CLASS_DOMAIN, context, &base}, .ops = &operations[profile->has_atomic_query], .mr = &region_operations};
    return 0;
}
