/* Carries out the queued operations, in any order that the endpoint has not promised away. */
#include <sys/uio.h>
#include <unistd.h>

#include "strict.h"

/* How many operations one poll tries. */
enum { TRIES = 16 };

static void wake(struct peer *peer) {
    if (atomic_exchange(&peer->shared->is_armed, false)) (void)!write(peer->bell, "", 1);
}

/* ---- The ring: each message follows its length ---- */

static void copy_ring(struct shared *shared, size_t position, void *outside, size_t bytes, bool is_inward) {
    for (size_t done = 0, step; done < bytes; done += step) {
        size_t at = (position + done) % RING_BYTES;
        char *in = shared->ring + at, *out = (char *)outside + done;
        step = bytes - done < RING_BYTES - at ? bytes - done : RING_BYTES - at;
        memcpy(is_inward ? in : out, is_inward ? out : in, step);
    }
}

bool deliver(struct peer *peer, const void *message, size_t bytes) {
    struct shared *shared = peer->shared;
    pthread_mutex_lock(&shared->ring_lock);
    bool has_room = shared->tail - shared->head + sizeof bytes + bytes <= RING_BYTES && shared->unread < 1 << 16;
    if (has_room) {
        copy_ring(shared, shared->tail, &bytes, sizeof bytes, true);
        copy_ring(shared, shared->tail + sizeof bytes, (void *)message, bytes, true);
        shared->tail += sizeof bytes + bytes;
        shared->unread++;
    }
    pthread_mutex_unlock(&shared->ring_lock);
    wake(peer);
    return has_room;
}

/* Returns 0 or an error, and leaves the message's length in the operation. */
static int receive(struct shared *shared, struct operation *operation) {
    size_t bytes;
    pthread_mutex_lock(&shared->ring_lock);
    copy_ring(shared, shared->head, &bytes, sizeof bytes, false);
    int error = bytes > operation->bytes ? FI_ETRUNC : 0;
    if (!error) copy_ring(shared, shared->head + sizeof bytes, operation->buffer, operation->bytes = bytes, false);
    shared->head += sizeof bytes + bytes;
    shared->unread--;
    pthread_mutex_unlock(&shared->ring_lock);
    return error;
}

/* ---- Transfers ---- */

static bool copy_across(const struct operation *operation, void *local, void *remote, bool is_write) {
    for (size_t done = 0; done < operation->bytes;) {
        struct iovec here = {(char *)local + done, operation->bytes - done}, there = {(char *)remote + done, here.iov_len};
        ssize_t step = (is_write ? process_vm_writev : process_vm_readv)(operation->peer->pid, &here, 1, &there, 1, 0);
        if (step <= 0) return false;
        done += step;
    }
    return true;
}

/* The region of the operation's local operand, if that is a GPU's memory and has not been copied to the wire. */
static const struct region *local_gpu(const struct operation *operation) {
    const struct region *region = operation->descriptor;
    return region && !operation->completed_at && region->on_gpu ? region : NULL;
}

/* Where the NIC reads or writes the local operand. */
static char *local_bytes(const struct operation *operation) {
    const struct region *gpu = local_gpu(operation);
    return !gpu ? operation->buffer : (operation->kind == READ ? gpu->on_bus : gpu->on_gpu) + ((char *)operation->buffer - gpu->start);
}

/* The peer's lock makes atomics atomic against each other, and as on a NIC, not against its CPU. */
static int transfer(struct nic *nic, const struct operation *operation) {
    bool reads = operation->kind == READ || operation->result;
    bool writes = operation->kind == WRITE || (operation->kind == ATOMIC && operation->op != FI_ATOMIC_READ);
    size_t offset;
    pthread_mutex_lock(&operation->peer->shared->regions_lock);
    const struct region *region = locate(operation, (reads ? FI_REMOTE_READ : 0) | (writes ? FI_REMOTE_WRITE : 0), &offset);
    char *remote = region ? (!region->on_gpu ? region->start : reads ? region->on_gpu : region->on_bus) + offset : NULL;
    if (region && region->on_gpu) reads ? flush_to_gpu(operation->peer) : post_to_gpu(operation->peer, region, offset, operation->bytes);
    bool is_done = remote && operation->kind != ATOMIC && copy_across(operation, local_bytes(operation), remote, writes);
    _Alignas(8) char values[MAX_ATOMIC_BYTES];
    if (remote && operation->kind == ATOMIC && copy_across(operation, values, remote, false)) {
        if (operation->result) memcpy(operation->result, values, operation->bytes);
        apply_atomic(operation, values);
        is_done = !writes || copy_across(operation, values, remote, true);
    }
    pthread_mutex_unlock(&operation->peer->shared->regions_lock);
    const struct region *gpu = local_gpu(operation);
    if (is_done && gpu && operation->kind == READ) {
        pthread_mutex_lock(&nic->shared->regions_lock);
        post_to_gpu(&(struct peer){getpid(), -1, nic->shared}, gpu, (char *)operation->buffer - gpu->start, operation->bytes);
        pthread_mutex_unlock(&nic->shared->regions_lock);
    }
    if (!remote) return -refuse(FI_EACCES, "a key, range or access that the target has not enabled");
    return is_done ? 0 : FI_EFAULT;
}

/* Moves as much of a write in software as the target's polls allow so far. */
static void land_part(struct nic *nic, struct operation *operation, unsigned long polls_left) {
    if (polls_left * BYTES_PER_POLL + operation->landed >= operation->bytes) return;
    struct operation part = *operation;
    part.buffer = (char *)operation->buffer + operation->landed;
    part.address += operation->landed;
    part.bytes -= polls_left * BYTES_PER_POLL + operation->landed;
    if (transfer(nic, &part) == 0) operation->landed += part.bytes;
}

static bool must_precede(const struct nic *nic, const struct operation *earlier, const struct operation *later) {
    if (earlier->peer != later->peer) return false;
    if (earlier->kind == WRITE && later->kind == READ && nic->order & FI_ORDER_RMA_RAW) return true;
    if (earlier->completed_at) return later->kind != SEND && later->posted_at > earlier->completed_at;
    if (earlier->kind != later->kind) return false;
    if (earlier->kind == SEND) return nic->order & FI_ORDER_SAS;
    return earlier->kind == ATOMIC && (nic->order & ATOMIC_ORDER) == ATOMIC_ORDER && !profile->reorders_atomics;
}

/* A random operation, or the first that it has to wait for. */
static size_t choose(struct nic *nic) {
    const struct operation *items = nic->transmits.items;
    size_t chosen = rand_r(&nic->random) % nic->transmits.count;
    for (size_t i = chosen; i-- > 0;)
        if (must_precede(nic, &items[i], &items[chosen])) chosen = i;
    return chosen;
}

/* ---- Completions ---- */

static void check_unchanged(const struct operation *operation) {
    const struct iovec *vector = operation->vector;
    if (vector && (vector->iov_base != operation->buffer || vector->iov_len != operation->bytes))
        crash("a vector that changed under FI_ASYNC_IOV");
    for (int i = 0; i < 8 && profile->mode & FI_CONTEXT2; i++)
        if (((struct fi_context2 *)operation->context)->internal[i] != (void *)operation->posted_at)
            crash("a context that changed while it was posted");
}

static int check_operand(const struct nic *nic, const struct operation *operation) {
    check_unchanged(operation);
    bool is_good = is_registered(nic, operation->descriptor, operation->buffer, operation->bytes, local_access(operation->kind));
    return is_good ? 0 : -refuse(FI_EINVAL, "a local operand whose region was closed");
}

static void take_out(struct list *list, size_t index) {
    memmove(&list->items[index], &list->items[index + 1], (--list->count - index) * sizeof *list->items);
}

/* Returns how many entries it has filled. */
static int complete(struct nic *nic, const struct operation *operation, int error, struct fi_cq_msg_entry *entry) {
    if (error) nic->error = (struct fi_cq_err_entry){.op_context = operation->context, .err = error};
    else *entry = (struct fi_cq_msg_entry){.op_context = operation->context, .len = operation->kind == RECEIVE ? operation->bytes : 0};
    return !error;
}

/* As `complete`. */
static int advance(struct nic *nic, size_t index, struct fi_cq_msg_entry *entry) {
    struct operation *operation = &nic->transmits.items[index];
    bool has_completed = operation->completed_at, is_gone = operation->peer->shared->is_closed;
    int error = is_gone ? FI_EHOSTUNREACH : has_completed ? 0 : check_operand(nic, operation);
    if (!error && operation->kind == WRITE && !has_completed &&
        (profile->completes_writes_early || !(operation->flags & FI_DELIVERY_COMPLETE))) {
        void *on_the_wire = malloc(operation->bytes);
        if (!on_the_wire) crash("to work without memory");
        operation->buffer = memcpy(on_the_wire, local_bytes(operation), operation->bytes);
        operation->completed_at = ++nic->clock;
        return complete(nic, operation, 0, entry);
    }
    unsigned long polls = operation->peer->shared->polls;
    if (!error && polls < operation->due) {
        if (operation->kind == WRITE) land_part(nic, operation, operation->due - polls);
        return wake(operation->peer), 0;
    }
    if (!error && operation->kind == SEND && !deliver(operation->peer, operation->buffer, operation->bytes)) return 0;
    if (!error && operation->kind != SEND) error = transfer(nic, operation);
    int filled = has_completed ? (free(operation->buffer), 0) : complete(nic, operation, error, entry);
    take_out(&nic->transmits, index);
    return filled;
}

ssize_t read_completions(struct fid_cq *cq, void *buffer, size_t room) {
    struct nic *nic = NIC_OF(cq, cq);
    struct fi_cq_msg_entry *entries = buffer;
    size_t count = 0;
    nic->shared->polls++;
    if (profile->aborts_on_overflow && nic->shared->unread > nic->queue_size) crash("more events than the completion queue holds");
    if (profile->max_unexpected && !nic->matches_in_software && nic->shared->unread > nic->receives.count + profile->max_unexpected)
        crash("more unexpected messages than the NIC can match");
    for (; count < room && !nic->error.err && nic->shared->unread && nic->receives.count; take_out(&nic->receives, 0)) {
        struct operation *operation = nic->receives.items;
        int error = check_operand(nic, operation);
        count += complete(nic, operation, error ? error : receive(nic->shared, operation), &entries[count]);
    }
    for (int try = 0; try < TRIES && count < room && !nic->error.err && nic->transmits.count; try++) {
        size_t index = choose(nic);
        bool had_completed = nic->transmits.items[index].completed_at;
        count += advance(nic, index, &entries[count]);
        /* A write that has only just completed lands in a later poll. */
        if (!had_completed && index < nic->transmits.count && nic->transmits.items[index].completed_at == nic->clock) break;
    }
    return count ? (ssize_t)count : nic->error.err ? -FI_EAVAIL : -FI_EAGAIN;
}
