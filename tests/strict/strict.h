/* A libfabric provider for tests, which takes the name of a NIC's provider and enforces its rules. Where releases
 * of libfabric differ, it has the harshest rule of any.
 *
 * It has no network. A domain publishes its registrations and a ring for messages in a memfd, and the origin
 * of a transfer copies by cross-memory attach. So it reaches the processes of one PID namespace, such as the
 * test hosts, and like a NIC it needs no CPU at the target. All that libfabric leaves open is done the awkward
 * way: operations run late and in random order, and a write completes before it lands unless told otherwise.
 *
 * A broken rule gives the error that the call can return. Where hardware would corrupt memory, it aborts.
 *
 *   STRICT_CONTEXTS=N   the contexts that the host has left for this process (128)
 *   STRICT_LOCKED=N     the bytes that a domain may register (no limit); `preload/` reports it as `ulimit -l`
 *   STRICT_NO_RDMA=1    efa's first generation, which does writes and reads in software
 *   STRICT_NO_WAIT=1    no wait descriptor, as efa has none before 2.5
 *   STRICT_NO_MONITOR=1 the memory monitor of efa's cache cannot start
 *   STRICT_NO_HMEM=1    it offers no FI_HMEM
 *   STRICT_NO_DMA_BUF=1, STRICT_NO_PEER_MEMORY=1   the kernel lacks that way to pin a GPU's memory
 *   STRICT_NO_GDRCOPY=1 cxi has no way to the GPU but CUDA's
 *   STRICT_REVERSED=1   this host's NICs are cabled to the networks in the opposite order
 *
 * With STRICT_GPUS=1, it loads the mock CUDA driver, as a libfabric for CUDA does, and knows its memory.
 *
 * It also obeys FI_OFI_RXM_NUM_MSG_EPS, FI_OFI_RXM_USE_SRX and FI_CXI_RX_MATCH_MODE. */
#ifndef STRICT_H
#define STRICT_H

#include <netinet/in.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define ATOMIC_ORDER (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)

enum { MAX_REGIONS = 4096, MAX_POSTED = 4096, MAX_PEERS = 256, RING_BYTES = 2 << 20, MAX_ATOMIC_BYTES = 8192 };

/* What a provider that works in software moves for each poll of the target. */
enum { BYTES_PER_POLL = 8 << 10 };

/* ---- profiles.c ---- */

/* What it answers when told not to call CUDA. */
enum hmem { NO_HMEM, AGREES, AGREES_WITH_GDRCOPY, REFUSES_BUT_CALLS_NONE };

struct profile {
    const char *name;
    const char *core; /* the provider below it, if it is a layer */
    uint64_t mode;
    int mr_mode;
    size_t key_size, inject_size, transmit_size, receive_size, max_msg_size;
    uint64_t order;
    size_t max_read_write_order; /* max_order_raw_size and max_order_war_size, as it states them */
    size_t atomic_bytes;         /* 0 for one element */
    size_t default_queue_size;
    size_t max_unexpected;       /* it aborts at more messages without a buffer, unless software may match them */
    int unwritable_region;       /* the error for read-only pages, which it tries to pin as writable */
    int unwritable_operand;      /* the same where it pins them by itself, for want of a descriptor */
    enum hmem hmem;
    /* With FI_HMEM among which capabilities of an endpoint it passes its message buffers to cudaHostRegister. */
    enum { NEVER_PINS, PINS_BY_RECEIVE_CAPS, PINS_BY_CAPS } pins_buffers;
    bool takes_local_mr;         /* it asks for FI_MR_LOCAL if that is offered */
    bool counts_domains;         /* a domain takes a context, and not an endpoint */
    bool has_own_shm;            /* with FI_LOCAL_COMM it has no wait descriptor */
    bool has_own_cache;          /* without FI_MR_LOCAL it needs a memory monitor */
    bool has_port_per_network;   /* a NIC on each IP subnet, all with one fabric name */
    bool arms_once;              /* fi_trywait neither clears the wait descriptor nor arms it again */
    bool reorders_atomics;       /* whatever it states */
    bool has_wait_descriptor, has_product, has_atomic_query, has_efa_options;
    bool rdma_in_software, atomics_in_software;
    bool completes_writes_early; /* even with FI_DELIVERY_COMPLETE */
    bool aborts_on_overflow;     /* of the completion queue, by messages that have come */
};

extern const struct profile *const profile;

size_t setting(const char *name, size_t otherwise);
bool rdma_is_in_software(void);
/* Whether writes and reads are spread over connections that pass each other. */
bool has_parallel_connections(void);
/* Says which rule was broken, and returns `-error`. */
int refuse(int error, const char *rule);
__attribute__((noreturn)) void crash(const char *rule);

/* ---- ports.c ---- */

enum { MAX_PORTS = 16 };

/* A domain to open. Only ports on the same network reach each other. */
struct port {
    char name[32];
    struct sockaddr_in address; /* all zeros if it has none */
    uint32_t network;
};

/* Returns how many there are. */
size_t list_ports(struct port ports[MAX_PORTS]);

/* ---- What peers map ---- */

struct region {
    uint64_t key, access;
    char *start;
    size_t bytes;
    bool is_open, is_bound, is_enabled, is_stale;
    char *on_gpu, *on_bus; /* of a GPU's memory: its bytes, and where writes wait for a read to flush them */
};

/* A write to a GPU that has not reached it. */
struct posted {
    char *from, *to;
    size_t bytes;
};

struct shared {
    pthread_mutex_t regions_lock, ring_lock;
    size_t regions_used;
    struct region regions[MAX_REGIONS];
    size_t posted_count;
    struct posted posted[MAX_POSTED];
    atomic_ulong polls, unread;
    atomic_bool is_armed, is_closed;
    size_t head, tail;
    char ring[RING_BYTES];
};

/* An endpoint's address: its process, the descriptors there of its `shared` and of the pipe that wakes it, and its network. */
struct name {
    int pid, shared, bell;
    uint32_t network;
};

struct peer {
    int pid, bell;
    struct shared *shared;
};

/* ---- A domain, with its one address vector, completion queue and endpoint ---- */

enum kind { RECEIVE, SEND, WRITE, READ, ATOMIC };

struct operation {
    enum kind kind;
    void *context, *buffer, *descriptor;
    size_t bytes;
    struct peer *peer;
    uint64_t address, key, flags;
    const struct iovec *vector; /* under FI_ASYNC_IOV, the caller's */
    unsigned long due;          /* in software, the target's poll that lets it happen */
    size_t landed;              /* the bytes of such a write that earlier polls have moved */
    unsigned long posted_at, completed_at; /* the latter is 0 unless it has completed without landing */
    enum fi_datatype datatype;
    enum fi_op op;
    void *compare, *result;
};

struct list {
    size_t count;
    struct operation items[MAX_POSTED];
};

struct nic {
    struct fid_domain domain;
    struct fid_av av;
    struct fid_cq cq;
    struct fid_ep ep;
    bool has_av, has_cq, has_ep, has_descriptor, is_enabled, matches_in_software, shuns_cuda;
    uint32_t api_version;
    uint64_t caps, order;
    int mr_mode, bound_objects, open_regions, bound_regions, bell[2];
    size_t locked, queue_size, peer_count;
    unsigned long clock;
    unsigned random;
    struct name name;
    struct shared *shared;
    struct peer peers[MAX_PEERS];
    struct list transmits, receives;
    struct fi_cq_err_entry error;
};

#define NIC_OF(pointer, field) ((struct nic *)((char *)(pointer) - offsetof(struct nic, field)))

/* ---- domain.c ---- */

int open_domain(struct fid_fabric *, struct fi_info *, struct fid_domain **, void *context);
bool take_context(void);
void give_context(void);

/* ---- regions.c ---- */

extern struct fi_ops_mr region_operations;
/* Whether all its pages could be pinned for writing. */
bool is_writable(const void *start, size_t bytes);
/* Whether a local operand is registered as the domain's mode demands. */
bool is_registered(const struct nic *, const void *descriptor, const void *start, size_t bytes, uint64_t access);
/* The peer's region and the operation's offset there, or NULL if it may not touch that. It needs the peer's lock. */
const struct region *locate(const struct operation *, uint64_t access, size_t *offset);

/* ---- gpu.c ---- */

/* As libfabric's, from 1.20 on. */
#define DMA_BUF (1ULL << 40)
struct dma_buf {
    int fd;
    uint64_t offset;
    size_t len;
    char *base_addr;
};

extern atomic_long strict_gpu_bytes;
bool is_on_gpu(const void *address);
/* Fills in a region's memory, or returns an error. */
int pin_gpu(const struct nic *, const struct fi_mr_attr *, uint64_t flags, struct region *);
/* Its bytes on the bus have to have been flushed. */
void unpin_gpu(struct region *);
/* These two need the lock of the regions of `owner`. */
void post_to_gpu(struct peer *owner, const struct region *, size_t offset, size_t bytes);
void flush_to_gpu(struct peer *owner);

/* ---- endpoint.c ---- */

int open_endpoint(struct fid_domain *, struct fi_info *, struct fid_ep **, void *context);
uint64_t local_access(enum kind);

/* ---- progress.c ---- */

ssize_t read_completions(struct fid_cq *, void *entries, size_t room);
/* Puts a message into a peer's ring, if there is room. */
bool deliver(struct peer *, const void *message, size_t bytes);

/* ---- atomics.c ---- */

int query_atomic(struct fid_domain *, enum fi_datatype, enum fi_op, struct fi_atomic_attr *, uint64_t flags);
void apply_atomic(const struct operation *, void *target);

#endif
