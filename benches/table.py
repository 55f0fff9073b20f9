"""Times the Python package's gather and add beside a local table and `Alltoallv`, in microseconds a step.

    mpirun -n 2 python3 table.py [--device cuda]

A step of each rank reads some random rows, or adds to them. On a GPU it needs CuPy.
"""

import argparse
import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import rsrdma

# isort: split
from mpi4py import MPI

COMM = MPI.COMM_WORLD
ROUNDS, STEPS = 7, 20


class Exchange:
    """The table without one-sided calls: all ranks send their indices, and then their rows, in step."""

    def __init__(self, xp: Any, part: Any, batch: int) -> None:
        self.xp, self.part = xp, part
        # A GPU's data passes through pinned memory. No rank gets more than all ranks' rows.
        empty = np.empty if xp is np else importlib.import_module("cupyx").empty_pinned
        self.buffers = {
            dtype: [empty((COMM.size * batch, *rest), dtype) for _ in range(2)]
            for dtype, rest in (("int64", ()), ("float32", part.shape[1:]))
        }

    def _send(self, data: Any, counts: Any, expected: Any) -> Any:
        sent, received = self.buffers[data.dtype.name]
        sent, received = data if self.xp is np else data.get(out=sent[: len(data)]), received[: expected.sum()]
        width = int(np.prod(data.shape[1:]))
        COMM.Alltoallv([sent, counts * width], [received, expected * width])
        return self.xp.asarray(received)

    def _ask(self, indices: Any) -> tuple[Any, Any, Any, Any]:
        owners = (indices // len(self.part)).astype("int16")
        order, counts = self.xp.argsort(owners, kind="stable"), self.xp.bincount(owners, minlength=COMM.size)
        counts = counts if self.xp is np else counts.get()
        expected = np.empty_like(counts)
        COMM.Alltoall(counts, expected)
        return order, counts, expected, self._send(indices[order] % len(self.part), counts, expected)

    def gather(self, indices: Any) -> Any:
        order, counts, expected, wanted = self._ask(indices)
        rows = self._send(self.part[wanted], expected, counts)
        result = self.xp.empty_like(rows)
        result[order] = rows
        return result

    def add(self, indices: Any, values: Any) -> None:
        order, counts, expected, wanted = self._ask(indices)
        self.xp.add.at(self.part, wanted, self._send(values[order], counts, expected))


def median_time(step: Callable[[Any], object], batches: Any, finish: Callable[[], object]) -> float:
    times = []
    for steps in batches:
        COMM.Barrier()
        start = time.perf_counter()
        for indices in steps:
            step(indices)
        finish()
        times.append(COMM.allreduce(time.perf_counter() - start, MPI.MAX))
    return 1e6 * float(np.median(times)) / STEPS


def compare(xp: Any, device: str, width: int, batch: int, mebibytes: int) -> list[float]:
    row = () if width == 1 else (width,)
    each = (mebibytes << 20) // (4 * width)
    batches = xp.asarray(np.random.default_rng(COMM.rank).integers(each * COMM.size, size=(ROUNDS, STEPS, batch)))
    ones, local = xp.ones((batch, *row), "float32"), xp.full((each * COMM.size, *row), 0, "float32")
    exchange = Exchange(xp, xp.full((each, *row), 0, "float32"), batch)
    finish = (lambda: None) if xp is np else xp.cuda.Device().synchronize
    with rsrdma.Array(local.shape, "float32", device=device) as table:
        if xp is np:
            # Shared memory gets its huge pages once it has lasted a while. NumPy's has them from the start.
            time.sleep(2)
        times = [
            median_time(lambda indices: xp.add.at(local, indices, ones), batches, finish),
            median_time(lambda indices: exchange.add(indices, ones), batches, finish),
            median_time(lambda indices: table.add_at(indices, ones), batches, table.barrier),
            median_time(local.__getitem__, batches, finish),
            median_time(exchange.gather, batches, finish),
            median_time(table.__getitem__, batches, finish),
        ]
        sums = table[batches[0, 0]]
        if not ((sums == exchange.gather(batches[0, 0])).all() and sums.all()):
            raise SystemExit("the two tables differ")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=4096, help="rows in a step")
    parser.add_argument("--mebibytes", type=int, default=64, help="of the table at each rank")
    options = parser.parse_args()
    xp = importlib.import_module("numpy" if options.device == "cpu" else "cupy")
    if COMM.rank == 0:
        print(f"{'':9}{'add':^33}{'gather':^33}\n{'row':>9}" + 2 * f"{'local':>11}{'Alltoallv':>11}{'rsrdma':>11}")
    for width in (1, 16, 128, 512):
        times = compare(xp, options.device, width, options.batch, options.mebibytes)
        if COMM.rank == 0:
            print(f"{4 * width:7} B" + "".join(f"{time:11.1f}" for time in times), flush=True)


if __name__ == "__main__":
    main()
