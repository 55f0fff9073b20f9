/* The system withholds something. A window then takes another path, or its constructor fails on every rank.
 *
 * Each case needs a process of its own, and so ONLY. With FATAL set, the first failure ends the job. */
#include <dlfcn.h>
#include <errno.h>
#include <rdma/fi_domain.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#include "process.h"

#define VICTIM 1

static void exercise_every_flavor(size_t bytes) {
    for (enum flavor flavor = 0; flavor < FLAVORS; flavor++) exercise_new_window(flavor, bytes);
}

/* Collective. If there is a window, all of it can be touched, and peers reach its end. */
static bool try_to_allocate(MPI_Aint bytes_of_first, MPI_Aint bytes_of_others) {
    MPI_Win win;
    char *base;
    MPI_Aint bytes = world_rank == 0 ? bytes_of_first : bytes_of_others;
    if (!all_or_none(MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win))) return false;
    int next = (world_rank + 1) % world_size;
    CHECK(RSRDMA_Win_path(win, next) != NULL);
    memset(base, 1, bytes);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win);
    write_and_read_back(win, next, (next == 0 ? bytes_of_first : bytes_of_others) - 1000, 1000);
    MPI_Win_unlock(next, win);
    MPI_Win_free(&win);
    return true;
}

/* ---- Cross-memory attach ---- */

static void forbid_cma(void) {
    filter_calls(SYS_process_vm_readv, SYS_process_vm_writev, SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW);
    CHECK(syscall(SYS_process_vm_readv, getpid(), NULL, 0, NULL, 0, 0) == -1 && errno == EPERM);
}

/* One rank never has it, and the others lose it while the window is open. */
static void cma_forbidden(void) {
    if (world_rank == VICTIM) forbid_cma();
    struct window w = open_window(CREATE_MALLOC, BULK);
    exercise(&w);
    forbid_cma();
    exercise(&w);
    close_window(&w);
    exercise_new_window(DYNAMIC, BULK);
}

/* ---- A small /dev/shm ---- */

static size_t more_than_dev_shm(void) {
    struct statvfs shm;
    CHECK(statvfs("/dev/shm", &shm) == 0);
    CHECK_EQUAL(shm.f_blocks * shm.f_frsize, 64 * MIB);
    return 72 * MIB;
}

static void small_dev_shm(void) {
    CHECK(try_to_allocate(more_than_dev_shm(), more_than_dev_shm()));
    struct window w = open_window(SHARED, more_than_dev_shm());
    close_window(&w);
}

static void full_backing_directory(void) {
    size_t bytes = more_than_dev_shm();
    MPI_Win win;
    void *base;
    CHECK_CLASS(MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win), MPI_ERR_NO_MEM);
    CHECK(try_to_allocate(bytes, 1000));
    CHECK_CLASS(MPI_Alloc_mem(bytes, MPI_INFO_NULL, &base), MPI_SUCCESS);
    memset(base, 1, bytes);
    MPI_Free_mem(base);
    exercise_every_flavor(MIB);
}

/* ---- Resource limits ---- */

/* Sets the victim's limit, and returns the one before. */
static rlim_t limit(int resource, rlim_t value) {
    struct rlimit before;
    CHECK(getrlimit(resource, &before) == 0);
    if (world_rank == VICTIM) CHECK(setrlimit(resource, &(struct rlimit){value, before.rlim_max}) == 0);
    return before.rlim_cur;
}

/* Each step lets the constructor get one descriptor further. */
static void few_descriptors(void) {
    int lowest_free = dup(STDERR_FILENO), spare = 0;
    close(lowest_free);
    for (bool created = false; !created; spare++) {
        CHECK(spare < 200);
        MPI_Win win;
        void *base;
        rlim_t before = limit(RLIMIT_NOFILE, lowest_free + spare);
        created = all_or_none(MPI_Win_allocate(1000, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win));
        limit(RLIMIT_NOFILE, before);
        if (created) MPI_Win_free(&win);
    }
    CHECK(spare > 1);
    exercise_every_flavor(1000);
}

static void little_address_space(void) {
    exercise_new_window(ALLOCATE, 1000);
    rlim_t before = limit(RLIMIT_AS, status_bytes("VmSize:") + 24 * MIB);
    CHECK(!try_to_allocate(1000, 100 * MIB));
    /* The victim cannot map its peer's part. */
    CHECK(try_to_allocate(100 * MIB, 1000));
    CHECK(try_to_allocate(MIB, MIB));
    limit(RLIMIT_AS, before);
}

static void small_files(void) {
    rlim_t before = limit(RLIMIT_FSIZE, 0);
    /* Shared memory cannot start at all: the outcome only has to be the same on every rank. */
    try_to_allocate(1000, 1000);
    limit(RLIMIT_FSIZE, 4 * MIB);
    CHECK(try_to_allocate(1000, 8 * MIB));
    CHECK(try_to_allocate(1000, 1000));
    limit(RLIMIT_FSIZE, before);
}

/* ---- Registration ---- */

static int refusals;

static int refuse_buffer(struct fid *domain, const void *buffer, size_t bytes, uint64_t access, uint64_t offset,
                         uint64_t key, uint64_t flags, struct fid_mr **region, void *context) {
    (void)domain, (void)buffer, (void)bytes, (void)access, (void)offset, (void)key, (void)flags, (void)region, (void)context;
    return refusals++, -FI_ENOMEM;
}

static int refuse_attributes(struct fid *domain, const struct fi_mr_attr *attributes, uint64_t flags, struct fid_mr **region) {
    (void)domain, (void)attributes, (void)flags, (void)region;
    return refusals++, -FI_ENOMEM;
}

static struct fid_fabric *open_fabric_of(const char *provider, struct fi_info **found) {
    void *library = dlopen("libfabric.so.1", RTLD_NOW);
    CHECK(library != NULL && provider != NULL);
    __typeof__(fi_getinfo) *get_info = dlsym(library, "fi_getinfo");
    __typeof__(fi_fabric) *open_fabric = dlsym(library, "fi_fabric");
    struct fi_info *info;
    struct fid_fabric *fabric;
    CHECK_EQUAL(get_info(FI_VERSION(1, 17), NULL, NULL, 0, NULL, &info), 0);
    while (info && strcmp(info->fabric_attr->prov_name, provider) != 0) info = info->next;
    CHECK(info != NULL);
    CHECK_EQUAL(open_fabric(info->fabric_attr, &fabric, NULL), 0);
    *found = info;
    return fabric;
}

/* All domains of a provider share one table of registration calls, so a domain of our own leads to it. */
static struct fi_ops_mr *registration_calls(const char *provider) {
    struct fi_info *info;
    struct fid_fabric *fabric = open_fabric_of(provider, &info);
    struct fid_domain *domain;
    CHECK_EQUAL(fi_domain(fabric, info, &domain, NULL), 0);
    struct fi_ops_mr *calls = domain->mr;
    fi_close(&domain->fid);
    fi_close(&fabric->fid);
    return calls;
}

/* The open windows have carried no data yet, so whatever they would register on first use is refused too. */
static void registration_fails(void) {
    struct window earlier[] = {open_window(CREATE_MALLOC, BULK), open_window(DYNAMIC, BULK)};
    struct fi_ops_mr *calls = registration_calls(getenv("OMPI_MCA_osc_rsrdma_ofi_provider_include")), working = *calls;
    /* The provider itself registers buffers when it connects. */
    MPI_Win_fence(0, earlier[0].win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, earlier[0].win);
    if (world_rank == VICTIM) calls->reg = refuse_buffer, calls->regattr = refuse_attributes;
    exercise_new_window(ALLOCATE, BULK);
    CHECK(world_rank != VICTIM || refusals > 0);
    for (int i = 0; i < LENGTH(earlier); i++) {
        exercise(&earlier[i]);
        close_window(&earlier[i]);
    }
    *calls = working;
    exercise_new_window(ALLOCATE, BULK);
}

/* ---- Providers ---- */

static int refuse_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    (void)fabric, (void)info, (void)domain, (void)context;
    return refusals++, -FI_ENOMEM;
}

/* The victim's libfabric lists the provider "sockets" but cannot open it, as when a NIC is out of contexts. */
static void provider_fails_to_open(void) {
    if (world_rank == VICTIM) {
        struct fi_info *info;
        struct fid_fabric *fabric = open_fabric_of("sockets", &info);
        fabric->ops->domain = refuse_domain;
        fi_close(&fabric->fid);
    }
    exercise_every_flavor(MIB);
    CHECK(world_rank != VICTIM || refusals > 0);
}

/* ---- Descriptions ---- */

/* Narrower levels would be folded into each other. */
#define WIDTH 1100

/* Each level has WIDTH scattered ints, and then the level below. */
static int put_nested(const struct window *w, int levels) {
    int places[WIDTH], count = levels * WIDTH;
    for (int i = 0; i < WIDTH; i++) places[i] = 3 * i + i % 2;
    MPI_Datatype scattered, type;
    MPI_Type_create_indexed_block(WIDTH, 1, places, MPI_INT, &scattered);
    MPI_Type_dup(scattered, &type);
    for (int level = 1; level < levels; level++) {
        MPI_Datatype below = type;
        MPI_Aint offsets[] = {0, 3 * WIDTH * sizeof(int)};
        MPI_Type_create_struct(2, (int[]){1, 1}, offsets, (MPI_Datatype[]){scattered, below}, &type);
        MPI_Type_free(&below);
    }
    MPI_Type_free(&scattered);
    MPI_Type_commit(&type);
    int *values = zeroed(count * sizeof(int));
    for (int i = 0; i < count; i++) values[i] = 1;
    int error = MPI_Put(values, count, MPI_INT, w->next, 0, 1, type, w->win);
    settle(w);
    MPI_Type_free(&type);
    free(values);
    return error;
}

static int take_sum(const struct window *w) {
    int sum = 0;
    for (size_t i = 0; i < w->bytes / sizeof(int); i++) sum += ((int *)w->base)[i];
    memset(w->base, 0, w->bytes);
    settle(w);
    return sum;
}

static void deep_datatypes(void) {
    struct window w = open_window(CREATE_MALLOC, MIB);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, w.win);
    CHECK_CLASS(put_nested(&w, 70), MPI_ERR_TYPE);
    CHECK_EQUAL(take_sum(&w), 0);
    CHECK_CLASS(put_nested(&w, 60), MPI_SUCCESS);
    CHECK_EQUAL(take_sum(&w), 60 * WIDTH);

    MPI_Datatype chain[258] = {MPI_INT};
    for (int level = 1; level <= 257; level++) MPI_Type_contiguous(1, chain[level - 1], &chain[level]), MPI_Type_commit(&chain[level]);
    /* The deeper goes first, since a member that is remembered adds no depth. */
    for (int level = 257; level >= 256; level--) {
        CHECK_CLASS(MPI_Put(&level, 1, chain[level], w.next, 0, 1, chain[level], w.win), level > 256 ? MPI_ERR_TYPE : MPI_SUCCESS);
        settle(&w);
    }
    CHECK_EQUAL(take_sum(&w), 256);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

int main(void) {
    start();
    CHECK(getenv("ONLY") != NULL);
    if (!getenv("FATAL")) MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    connect_all_ranks();
    RUN(cma_forbidden);
    RUN(small_dev_shm);
    RUN(full_backing_directory);
    RUN(few_descriptors);
    RUN(little_address_space);
    RUN(small_files);
    RUN(registration_fails);
    RUN(provider_fails_to_open);
    RUN(deep_datatypes);
    return finish();
}
