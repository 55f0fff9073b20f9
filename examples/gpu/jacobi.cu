/* A Jacobi solver whose halos are exchanged in four ways: by the host between fences, on a stream, in a graph, and inside
 * one persistent kernel. It prints the time of a step in each, and fails unless all give the same bits.
 *
 *     nvcc -O2 -arch=native -ccbin mpicxx -I include examples/gpu/jacobi.cu -o jacobi
 *     mpirun -n 2 rsrdma exec ./jacobi [SIDE [STEPS]]
 *
 * The ranks form a ring, and each has SIDE rows of SIDE points. */
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <rsrdma.h>
#include <rsrdma_device.cuh>

#define CHECK(call) ((call) ? (fprintf(stderr, "%s failed\n", #call), MPI_Abort(MPI_COMM_WORLD, 1)) : 0)

enum counter { FROM_ABOVE, FROM_BELOW, COUNTERS };
constexpr int threads = 1024;

/* The window holds two grids with a halo row at each end. A step reads one grid and writes the other, so a neighbour
 * that is a step ahead never writes a halo that is still being read. */
struct domain {
    double *window;
    int side, above, below;

    __host__ __device__ long row(int step, int index) const { return (step % 2 * (side + 2L) + index) * side; }
    __host__ __device__ long points() const { return 2 * (side + 2L) * side; }
};

/* Computes the grid of `step` from the one before. The first and last columns are fixed. */
__device__ void relax(const domain &d, int step) {
    const double *from = d.window + d.row(step - 1, 1);
    double *to = d.window + d.row(step, 1);
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < d.side * d.side; i += gridDim.x * blockDim.x)
        if (i % d.side != 0 && i % d.side != d.side - 1) to[i] = (from[i - 1] + from[i + 1] + from[i - d.side] + from[i + d.side]) / 4;
}

__global__ void one_step(domain d, int step) { relax(d, step); }

/* One block, so that its barrier is the only one needed. */
__global__ void all_steps(domain d, int steps, rsrdma::handle h) {
    using rsrdma::block;
    for (int step = 1; step <= steps; step++) {
        relax(d, step);
        rsrdma::put<block>(h, d.window + d.row(step, 1), d.side, d.above, d.row(step, d.side + 1), FROM_BELOW);
        rsrdma::put<block>(h, d.window + d.row(step, d.side), d.side, d.below, d.row(step, 0), FROM_ABOVE);
        rsrdma::wait_counter<block>(h, FROM_ABOVE, step);
        rsrdma::wait_counter<block>(h, FROM_BELOW, step);
    }
}

static void launch_step(const domain &d, int step, cudaStream_t stream) {
    one_step<<<(d.side * d.side + threads - 1) / threads, threads, 0, stream>>>(d, step);
}

static double with_fences(const domain &d, int steps, MPI_Win win, cudaStream_t stream) {
    MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    double start = MPI_Wtime();
    for (int step = 1; step <= steps; step++) {
        launch_step(d, step, stream);
        CHECK(cudaStreamSynchronize(stream));
        MPI_Put(d.window + d.row(step, 1), d.side, MPI_DOUBLE, d.above, d.row(step, d.side + 1), d.side, MPI_DOUBLE, win);
        MPI_Put(d.window + d.row(step, d.side), d.side, MPI_DOUBLE, d.below, d.row(step, 0), d.side, MPI_DOUBLE, win);
        MPI_Win_fence(step == steps ? MPI_MODE_NOSUCCEED : 0, win);
    }
    return MPI_Wtime() - start;
}

/* Times what `enqueue` puts on the stream, in a passive epoch. */
template <class Enqueue> static double in_epoch(MPI_Win win, cudaStream_t stream, Enqueue enqueue) {
    rsrdma::handle h;
    MPI_Win_lock_all(0, win);
    CHECK(RSRDMA_Win_get_device_handle(win, &h));
    double start = MPI_Wtime();
    enqueue(h);
    CHECK(cudaStreamSynchronize(stream));
    double seconds = MPI_Wtime() - start;
    MPI_Win_unlock_all(win);
    return seconds;
}

static void enqueue_step(const domain &d, int step, MPI_Win win, cudaStream_t stream) {
    launch_step(d, step, stream);
    RSRDMA_Put_notify_on_stream(d.window + d.row(step, 1), d.side, MPI_DOUBLE, d.above, d.row(step, d.side + 1), d.side, MPI_DOUBLE,
                                FROM_BELOW, win, stream);
    RSRDMA_Put_notify_on_stream(d.window + d.row(step, d.side), d.side, MPI_DOUBLE, d.below, d.row(step, 0), d.side, MPI_DOUBLE,
                                FROM_ABOVE, win, stream);
    RSRDMA_Notify_wait_next_on_stream(win, FROM_ABOVE, 1, stream);
    RSRDMA_Notify_wait_next_on_stream(win, FROM_BELOW, 1, stream);
}

static double on_stream(const domain &d, int steps, MPI_Win win, cudaStream_t stream) {
    return in_epoch(win, stream, [&](rsrdma::handle) {
        for (int step = 1; step <= steps; step++) enqueue_step(d, step, win, stream);
    });
}

/* The graph has an even number of steps, since they alternate between the two grids. */
static double in_graph(const domain &d, int steps, MPI_Win win, cudaStream_t stream) {
    constexpr int steps_in_graph = 10;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    MPI_Win_lock_all(0, win);
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int step = 1; step <= steps_in_graph; step++) enqueue_step(d, step, win, stream);
    CHECK(cudaStreamEndCapture(stream, &graph));
    MPI_Win_unlock_all(win);
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    double seconds = in_epoch(win, stream, [&](rsrdma::handle) {
        int done = 0;
        for (; done + steps_in_graph <= steps; done += steps_in_graph) CHECK(cudaGraphLaunch(executable, stream));
        while (done < steps) enqueue_step(d, ++done, win, stream);
    });
    CHECK(cudaGraphExecDestroy(executable));
    CHECK(cudaGraphDestroy(graph));
    return seconds;
}

static double in_kernel(const domain &d, int steps, MPI_Win win, cudaStream_t stream) {
    return in_epoch(win, stream, [&](rsrdma::handle h) { all_steps<<<1, threads, 0, stream>>>(d, steps, h); });
}

int main(int argc, char **argv) {
    int rank, size, gpus;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    domain d = {nullptr, argc > 1 ? atoi(argv[1]) : 64, (rank + size - 1) % size, (rank + 1) % size};
    int steps = argc > 2 ? atoi(argv[2]) : 1000;
    if (d.side < 3 || d.side > 30000 || steps < 1) {
        fprintf(stderr, "usage: jacobi [SIDE [STEPS]], with a side of 3 to 30000 and at least one step\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }

    cudaStream_t stream;
    CHECK(cudaGetDeviceCount(&gpus));
    CHECK(cudaSetDevice(rank % gpus));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    /* CUDA loads a kernel at its first use, which is not to be timed. */
    cudaFuncAttributes loaded;
    CHECK(cudaFuncGetAttributes(&loaded, one_step));
    CHECK(cudaFuncGetAttributes(&loaded, all_steps));

    MPI_Win win;
    size_t bytes = d.points() * sizeof(double);
    CHECK(cudaMalloc(&d.window, bytes));
    MPI_Win_create(d.window, bytes, sizeof(double), MPI_INFO_NULL, MPI_COMM_WORLD, &win);

    /* Each rank's left edge has a temperature of its own. */
    std::vector<double> initial(d.points()), answer(d.points()), first_answer;
    for (long i = 0; i < d.points(); i += d.side) initial[i] = 100 + rank;

    const struct {
        const char *name;
        double (*solve)(const domain &, int, MPI_Win, cudaStream_t);
    } forms[] = {{"fences", with_fences}, {"stream", on_stream}, {"graph", in_graph}, {"kernel", in_kernel}};
    for (auto form : forms) {
        CHECK(cudaMemcpyAsync(d.window, initial.data(), bytes, cudaMemcpyDefault, stream));
        CHECK(cudaStreamSynchronize(stream));
        CHECK(RSRDMA_Win_set_num_notify(win, MPI_INFO_NULL, COUNTERS));
        double seconds = form.solve(d, steps, win, stream);
        CHECK(cudaMemcpy(answer.data(), d.window, bytes, cudaMemcpyDefault));
        if (first_answer.empty()) first_answer = answer;
        CHECK(answer == initial || answer != first_answer);
        if (rank == 0) printf("%s %.2f us a step\n", form.name, seconds / steps * 1e6);
    }

    MPI_Win_free(&win);
    CHECK(cudaFree(d.window));
    MPI_Finalize();
}
