/* Times the operations that kernels and streams start, between two ranks. docs/gpu.md has the results.
 *
 * With -DNVSHMEM it times NVSHMEM's calls in the same kernels. */
#include <algorithm>
#include <cstdio>
#include <vector>

#include <rsrdma.h>

#define CHECK(call) ((call) ? (fprintf(stderr, "%s failed\n", #call), MPI_Abort(MPI_COMM_WORLD, 1)) : 0)

using u64 = unsigned long long;
constexpr int threads = 1024, words = 64 * 1024 / sizeof(u64), rounds = 1000, samples = 7;

#ifdef NVSHMEM
#include <nvshmem.h>
#include <nvshmemx.h>

struct channel {
    u64 *window, *buffer;
    uint64_t *signal;
    int rank;

    __device__ void notify_word() const { nvshmem_putmem_signal(window, buffer, 8, signal, 1, NVSHMEM_SIGNAL_ADD, 1 - rank); }
    __device__ void notify_all() const { nvshmemx_putmem_signal_block(window, buffer, 8 * words, signal, 1, NVSHMEM_SIGNAL_ADD, 1 - rank); }
    __device__ void put_word(int index, u64 value) const { nvshmem_ulonglong_p(window + index, value, 1 - rank); }
    __device__ void wait(u64 count) const { nvshmem_signal_wait_until(signal, NVSHMEM_CMP_GE, count); }
    __device__ void flush() const { nvshmem_quiet(); }

    void open() {
        nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
        nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
        if (rank == 0) nvshmemx_get_uniqueid(&id);
        MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
        nvshmemx_set_attr_uniqueid_args(rank, 2, &id, &attributes);
        CHECK(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes));
        window = static_cast<u64 *>(nvshmem_calloc(2 * words + 1, sizeof(u64)));
        buffer = window + words;
        signal = reinterpret_cast<uint64_t *>(buffer + words);
    }
    void close() { nvshmem_finalize(); }
};
#else
#include <rsrdma_device.cuh>

struct channel {
    u64 *window, *buffer;
    rsrdma::handle h;
    MPI_Win win;
    int rank;

    __device__ void notify_word() const { rsrdma::put_value(h, 1ull, 1 - rank, 0, 0); }
    __device__ void notify_all() const { rsrdma::put<rsrdma::block>(h, buffer, words, 1 - rank, 0, 0); }
    __device__ void put_word(int index, u64 value) const { rsrdma::put_value(h, value, 1 - rank, index); }
    __device__ void wait(u64 count) const { rsrdma::wait_counter(h, 0, count); }
    __device__ void flush() const { rsrdma::flush(h); }

    void open() {
        CHECK(cudaMalloc(&window, 2 * words * sizeof(u64)));
        buffer = window + words;
        MPI_Win_create(window, words * sizeof(u64), sizeof(u64), MPI_INFO_NULL, MPI_COMM_WORLD, &win);
        MPI_Win_lock_all(0, win);
        CHECK(RSRDMA_Win_get_device_handle(win, &h));
    }
    void close() {
        MPI_Win_unlock_all(win);
        MPI_Win_free(&win);
    }
};
#endif

/* `before` is how many notifications each rank has had. */
__global__ void ping_pong(channel c, u64 before) {
    for (int round = 1; round <= rounds; round++) {
        if (c.rank == 0) c.notify_word();
        c.wait(before + round);
        if (c.rank == 1) c.notify_word();
    }
}

__global__ void put_by_block(channel c) {
    for (int round = 0; round < rounds; round++) c.notify_all();
    if (threadIdx.x == 0) c.flush();
}

__global__ void put_by_threads(channel c) {
    for (int round = 0; round < rounds / 10; round++) c.put_word(threadIdx.x, round);
    __syncthreads();
    if (threadIdx.x == 0) c.flush();
}

#ifndef NVSHMEM
/* A halo exchange: 8 KiB to each of one or two neighbours, who are both the other rank. A kernel that stands for the
 * computation precedes it. */
constexpr int halo = 1024, first_halo_counter = 2;

__global__ void compute(channel c) { c.buffer[threadIdx.x] += c.window[threadIdx.x]; }

__global__ void exchange_halos(channel c, int sides, u64 *exchanges) {
    u64 count = *exchanges + 1;
    for (int side = 0; side < sides; side++)
        rsrdma::put<rsrdma::block>(c.h, c.buffer + side * halo, halo, 1 - c.rank, side * halo, first_halo_counter + side);
    for (int side = 0; side < sides; side++) rsrdma::wait_counter<rsrdma::block>(c.h, first_halo_counter + side, count);
    rsrdma::flush_local<rsrdma::block>(c.h);
    if (threadIdx.x == 0) *exchanges = count;
}

static void exchange_halos_on_stream(const channel &c, int sides, cudaStream_t stream) {
    for (int side = 0; side < sides; side++)
        RSRDMA_Put_notify_on_stream(c.buffer + side * halo, halo, MPI_UINT64_T, 1 - c.rank, side * halo, halo, MPI_UINT64_T,
                                    first_halo_counter + side, c.win, stream);
    for (int side = 0; side < sides; side++) RSRDMA_Notify_wait_next_on_stream(c.win, first_halo_counter + side, 1, stream);
}
#endif

/* Prints the median time of one of the `count` operations that `run` starts. */
template <class Run> static void report(const channel &c, const char *name, int count, Run run) {
    std::vector<double> times;
    for (int sample = 0; sample < samples; sample++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        run(u64(sample) * rounds);
        CHECK(cudaDeviceSynchronize());
        times.push_back(MPI_Wtime() - start);
    }
    std::sort(times.begin(), times.end());
    if (c.rank == 0) printf("%-40s %10.4f us\n", name, times[samples / 2] / count * 1e6);
}

#ifndef NVSHMEM
static void report_halos(const channel &c, int sides, bool is_by_hand, bool is_in_graph) {
    constexpr int steps_in_graph = 10;
    cudaStream_t stream;
    u64 *exchanges;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&exchanges, sizeof *exchanges));
    CHECK(cudaMemset(exchanges, 0, sizeof *exchanges));
    MPI_Barrier(MPI_COMM_WORLD);
    for (int side = 0; side < sides; side++) {
        MPI_Count before;
        CHECK(RSRDMA_Win_reset_notify_value(c.win, first_halo_counter + side, &before));
    }
    auto enqueue = [&](int steps) {
        for (int step = 0; step < steps; step++) {
            compute<<<1, halo, 0, stream>>>(c);
            if (is_by_hand) exchange_halos<<<1, 512, 0, stream>>>(c, sides, exchanges);
            else exchange_halos_on_stream(c, sides, stream);
        }
    };
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue(steps_in_graph);
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));

    char name[64];
    snprintf(name, sizeof name, "%d halo, by %s%s", sides, is_by_hand ? "a kernel" : "stream calls", is_in_graph ? " in a graph" : "");
    report(c, name, rounds, [&](u64) {
        if (!is_in_graph) return enqueue(rounds);
        for (int run = 0; run < rounds / steps_in_graph; run++) CHECK(cudaGraphLaunch(executable, stream));
    });
    CHECK(cudaGraphExecDestroy(executable) || cudaGraphDestroy(graph) || cudaFree(exchanges) || cudaStreamDestroy(stream));
}
#endif

int main(int argc, char **argv) {
    channel c;
    int size, gpus;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &c.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    CHECK(size != 2);
    CHECK(cudaGetDeviceCount(&gpus));
    CHECK(cudaSetDevice(c.rank % gpus));
    c.open();

    report(c, "ping-pong, by kernels", rounds, [&](u64 before) { ping_pong<<<1, 1>>>(c, before); });
#ifndef NVSHMEM
    report(c, "ping-pong, by hosts", rounds, [&](u64 before) {
        for (int round = 1; round <= rounds; round++) {
            if (c.rank == 1) RSRDMA_Notify_wait(c.win, 1, before + round, NULL);
            RSRDMA_Put_notify(&before, 8, MPI_BYTE, 1 - c.rank, 0, 8, MPI_BYTE, 1, c.win);
            if (c.rank == 0) RSRDMA_Notify_wait(c.win, 1, before + round, NULL);
        }
        MPI_Win_flush_all(c.win);
    });
#endif
    report(c, "64 KiB, by a block", rounds, [&](u64) {
        if (c.rank == 0) put_by_block<<<1, threads>>>(c);
    });
    report(c, "8 B, by each of 1024 threads", rounds / 10 * threads, [&](u64) {
        if (c.rank == 0) put_by_threads<<<1, threads>>>(c);
    });
#ifndef NVSHMEM
    for (int form = 0; form < 8; form++) report_halos(c, 1 + form / 4, form % 2 == 0, form / 2 % 2 == 1);
#endif

    MPI_Barrier(MPI_COMM_WORLD);
    c.close();
    MPI_Finalize();
}
