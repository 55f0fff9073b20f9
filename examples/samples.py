"""A training set that no rank holds whole. In each epoch every rank reads its batches at random from all ranks.

    mpirun -n 4 python3 samples.py
"""

import numpy as np
import rsrdma
from numpy.typing import NDArray

# isort: split
from mpi4py import MPI

SAMPLES, FEATURES, BATCH, EPOCHS = 20_000, 16, 250, 3
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES)


def load(numbers: range) -> NDArray[np.float64]:
    """Stands for reading a part of a file. Each row has a sample's features, and then its label."""
    features = np.random.default_rng(numbers.start).normal(size=(len(numbers), FEATURES))
    return np.column_stack([features, features @ TRUE_WEIGHTS])


def main() -> None:
    comm = MPI.COMM_WORLD
    with rsrdma.Array((SAMPLES, FEATURES + 1), "float32", comm=comm) as samples:
        samples.local[...] = load(samples.local_rows)
        samples.barrier()

        weights, per_step = np.zeros(FEATURES), BATCH * comm.size
        for epoch in range(EPOCHS):
            # All ranks draw the same order, and each takes its own share of every step.
            order = np.random.default_rng(epoch).permutation(SAMPLES)
            for start in range(0, SAMPLES - per_step + 1, per_step):
                batch = samples[order[start + comm.rank : start + per_step : comm.size]]
                features, labels = batch[:, :-1], batch[:, -1]
                gradient = features.T @ (features @ weights - labels)
                weights -= 0.5 * comm.allreduce(gradient) / per_step

        if not np.allclose(weights, TRUE_WEIGHTS, atol=1e-3):
            raise SystemExit(f"the weights are wrong: {weights}")
        if comm.rank == 0:
            print(f"learnt {FEATURES} weights from {SAMPLES} samples (via {samples.window.path(comm.size - 1)})")


if __name__ == "__main__":
    main()
