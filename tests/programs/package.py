"""package.py DEVICE: the Python package, with NumPy as the model. Every rank computes all that any rank does."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import rsrdma

# isort: split
from mpi4py import MPI

COMM, DEVICE = MPI.COMM_WORLD, sys.argv[1]
RANK, SIZE = COMM.rank, COMM.size
NEXT = (RANK + 1) % SIZE

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64", "longdouble", "complex64", "complex128"]


class Foreign:
    """Another library's array, which speaks only DLPack."""

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def table_of(shape: Any, dtype: Any) -> rsrdma.Array:
    return rsrdma.Array(shape, dtype, comm=COMM, device=DEVICE)


def on_device(array: Any) -> Foreign:
    with rsrdma.Array(array.shape, array.dtype, comm=MPI.COMM_SELF, device=DEVICE) as copy:
        copy[...] = array
    return Foreign(copy.local)


def assert_same(found: Any, expected: Any, what: object = "") -> None:
    found = np.asarray(found)
    assert found.shape == np.shape(expected) and (found == expected).all(), f"{what}: {found}, not {expected}"


@contextmanager
def raises(kind: type[Exception], words: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def every_type_is_put_got_and_added_to() -> None:
    for name in DTYPES:
        dtype = ml_dtypes.bfloat16 if name == "bfloat16" else np.dtype(name)
        model = np.zeros((11, 3), dtype)
        with table_of(model.shape, name) as table:
            assert_same(table[:], model, name)
            table.barrier()
            for rank in range(SIZE):
                rows = np.array([rank, rank + SIZE, rank])
                values = np.random.default_rng(rank).integers(9, size=(3, 3)).astype(dtype)
                model[rows] = values
                if rank == RANK:
                    table[rows] = values
            table.barrier()
            for rank in range(SIZE):
                random = np.random.default_rng(100 + rank)
                rows, values = random.integers(-11, 11, 20), random.integers(3, size=(20, 3)).astype(dtype)
                np.add.at(model, rows, values)
                if rank == RANK:
                    table.add_at(on_device(rows), values)
            table.barrier()
            assert_same(table[:], model, name)
            assert_same(table.local, model[table.local_rows.start : table.local_rows.stop], name)
            assert np.asarray(table[0]).dtype == (np.float32 if name == "bfloat16" and DEVICE == "cuda" else dtype)


def keys() -> list[Any]:
    rows, mask, s = np.array([[6, -7], [2, 2]]), np.arange(7) % 3 == 0, np.s_
    plain = [3, -1, np.uint8(2), s[:], s[5:1:-2], s[9:], ..., (), None, True, [], [1, 5, 1], range(2), mask, list(mask)]
    arrays = [rows, rows.T, rows[::-1, 0], rows.astype("int32"), rows.astype("int8"), abs(rows[1]).astype("uint64"), np.array(4)]
    tuples = [s[2, 1], s[2, 1, 0], s[rows, :], s[rows, ...], s[rows, 1:], s[:, 1], s[..., -1], s[rows, :, [0, 1]], s[1:3, None]]
    more = [s[mask, 2], s[mask, :, :], s[None, 2], s[[1, 2], [0, 2], 1], s[4, :, [1, 0]], ((1, 2),), np.arange(21).reshape(7, 3) % 4 == 0]
    return [*plain, *arrays, *tuples, *more]


def keys_select_what_they_do_in_numpy() -> None:
    model = np.arange(42.0).reshape(7, 3, 2)
    with table_of(model.shape, model.dtype) as table:
        for number, key in enumerate(keys()):
            values = 100 * number + np.arange(model[key].size).reshape(model[key].shape)
            if RANK == number % SIZE:
                table[...] = model
                assert_same(table[key], model[key], key)
                table[key] = values
                table.add_at(key, 0.5)
            model[key] = values
            np.add.at(model, key, 0.5)
            table.barrier()
            assert_same(table[:], model, key)
            table.barrier()
    with table_of(5, "int16") as table:
        assert DEVICE == "cuda" or type(table[-1]) is np.int16
        assert len(table) == 5 and [int(np.asarray(row)) for row in table] == [0] * 5


def errors_are_numpys_and_nothing_is_written() -> None:
    wrong_keys = [7, -8, [0, 7], 1.5, "a", np.array([0.0]), np.zeros(6, bool), (0, 3), (7, 0), (0, 0, 0), (..., ...), 2**70]
    with table_of((7, 3), "int32") as table:
        for key in wrong_keys:
            with raises(IndexError):
                np.zeros((7, 3))[key]
            for call in (table.__getitem__, lambda key: table.__setitem__(key, 1), lambda key: table.add_at(key, 1)):
                with raises(IndexError):
                    call(key)
        with raises(IndexError, "index 9 is out of bounds for axis 0 with size 7"):
            table[np.array([1, 9, 10])] = 1
        with raises(IndexError, "index -8 is out of bounds for axis 0 with size 7"):
            table.add_at(np.array([1, -8], "int32"), np.ones((2, 3), "int32"))
        with raises(ValueError, "broadcast"):
            table[np.array([1, 2])] = np.ones((3, 2), "int32")
        with raises(IndexError, "out of bounds for axis 0 with size 7"):
            table.add_at(on_device(np.array([1, 7])), 1)
            table.barrier()
        with raises(ValueError, "broadcast"):
            table[[1, 2]] = on_device(np.ones((3, 3), "int32"))
        with raises(TypeError, "cast"):
            table.add_at(0, on_device(np.ones(3)))
        table.barrier()
        assert_same(table, np.zeros((7, 3)))
    with raises(ValueError, "freed"):
        table[0]


def all_ranks_fail_if_one_cannot_make_its_part() -> None:
    with raises(ValueError, "different arrays"):
        table_of(4 + RANK, "int8")
    with raises(TypeError if RANK == 0 else RuntimeError, "not a numeric type"):
        table_of(4, object if RANK == 0 else "int8")
    with raises(ValueError, "negative"):
        table_of((3, -1), "int8")
    with raises(ValueError, '"cpu"'):
        rsrdma.Array(1, device="tpu")


def values_come_in_any_strides_from_any_library() -> None:
    wide = np.arange(48, dtype="float32").reshape(4, 12)
    with table_of((4 * SIZE, 3), "float32") as table:
        own = np.arange(4) + 4 * NEXT
        for values in (wide[:, :3], wide[::-1, ::4], wide.T[:4, :3], wide[0, :3], wide[:, :3].astype("int8"), 2.5, [1, 2, 3]):
            foreign = [Foreign(values), on_device(values)] if isinstance(values, np.ndarray) else []
            for given in (values, *foreign):
                table[own] = 0
                table[on_device(own.astype("int32"))] = given
                assert_same(table[Foreign(own[::-1])], np.broadcast_to(values, (4, 3))[::-1])
        assert DEVICE == "cuda" or np.from_dlpack(table[own]).shape == (4, 3)
        assert DEVICE == "cpu" or table[own].__cuda_array_interface__["shape"] == (4, 3)


def bfloat16_rounds_as_ml_dtypes_does() -> None:
    bits = np.random.default_rng(1).integers(2**32, size=2000, dtype="uint32")
    bits[:4] = [0x3F808000, 0x3F818000, 0x7F7FFFFF, 0xFFFFFFFF]
    values = bits.view("float32")
    with rsrdma.Array(2000, ml_dtypes.bfloat16, comm=MPI.COMM_SELF, device=DEVICE) as table, np.errstate(all="ignore"):
        table[:] = values
        table[:] = Foreign(table[:])
        assert np.array_equal(np.asarray(table, "float32"), values.astype(ml_dtypes.bfloat16).astype("float32"), equal_nan=True)


def rows_of_floats_keep_subnormals() -> None:
    tiny = np.finfo("float32").smallest_subnormal
    old, added = np.random.default_rng(1).choice(np.array([0, 3 * tiny, -1e-38, 1, 2.5, -7], "float32"), (2, 40 * SIZE, 8))
    with table_of(old.shape, "float32") as table:
        rows = np.arange(40) + 40 * NEXT
        table[rows] = old[rows]
        table.add_at(rows, added[rows])
        table.barrier()
        assert_same(table[:], old + added)


def fetch_add_gives_each_ticket_once() -> None:
    with table_of(SIZE, "int64") as table:
        tickets = np.asarray(table.fetch_add(np.arange(50 * SIZE) % SIZE, 1)).reshape(50, SIZE)
        assert_same(np.sort(np.concatenate(COMM.allgather(tickets)), axis=0), np.arange(50 * SIZE)[:, None].repeat(SIZE, 1))


def threads_add_at_once() -> None:
    with table_of((100, 8), "int32") as table:
        threads = [threading.Thread(target=lambda: [table.add_at(np.arange(100), 1) for _ in range(5)]) for _ in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        table.barrier()
        assert_same(table, np.full((100, 8), 15 * SIZE))


def a_view_outlives_its_array_and_a_rank_may_have_no_rows() -> None:
    with table_of((1, 1 << 16), "uint8") as table:
        table.add_at(0, 1)
        view = table.local
    del table
    gc.collect()
    assert_same(view, np.full((RANK == 0 and 1 or 0, 1 << 16), SIZE))
    with table_of((3, 0), "int8") as table, raises(IndexError):
        assert_same(table[[1, 2]], np.zeros((2, 0)))
        table[3]


def a_wait_for_a_notification_lets_other_threads_run() -> None:
    with table_of((SIZE, 2), "float64") as table:
        window, sent = table.window, np.array([RANK, 0.5])
        waiter = threading.Thread(target=window.wait_notifications, args=(3, 2))
        waiter.start()
        waiter.join(0.05)
        table.barrier()
        window.put_notify(sent, NEXT, 0, 3)
        window.win.Flush_all()
        window.accumulate_notify(sent, NEXT, 0, 3)
        window.win.Flush_all()
        waiter.join()
        assert_same(table.local, [[2 * ((RANK - 1) % SIZE), 1]])
        assert (window.notifications(3, reset=True), window.notifications(3)) == (2, 0)
        fetched = np.empty(2)
        window.get_notify(fetched, NEXT, 0, 0)
        table.barrier()
        assert_same(fetched, 2 * sent)
        assert DEVICE == "cpu" or window.device_handle()[["rank", "size"]].tolist() == [(RANK, SIZE)]


def a_window_of_mpi4pys_takes_indexed_calls() -> None:
    part = np.zeros((4, 2), "float32")
    win = MPI.Win.Create(part, 4, comm=COMM)
    window, ones, found = rsrdma.Window(win), np.ones((3, 2), "float32"), np.empty((3, 2), "float32")
    ranks, displacements = np.full(3, NEXT, "int32"), np.array([0, 6, 0])
    win.Fence()
    window.accumulate_indexed(ones, displacements, ranks)
    window.put_indexed(ones[:1], np.array([4 * NEXT + 1]))
    win.Fence()
    window.get_indexed(found, 4 * NEXT + np.array([0, 1, 2]))
    win.Fence()
    assert_same(found[:, 0], [2, 1, 0])
    window.fetch_and_op_indexed(ones, found, displacements, ranks, op=MPI.REPLACE)
    with raises(MPI.Exception):
        window.get_indexed(found, np.array([0, 1, -1]))
    with raises(ValueError, "one row for each index"):
        window.put_indexed(ones, displacements[:2])
    win.Fence()
    assert_same(found[:, 0], [2, 1, 1])
    win.Free()


CASES: list[Callable[[], None]] = [
    every_type_is_put_got_and_added_to,
    keys_select_what_they_do_in_numpy,
    errors_are_numpys_and_nothing_is_written,
    all_ranks_fail_if_one_cannot_make_its_part,
    values_come_in_any_strides_from_any_library,
    bfloat16_rounds_as_ml_dtypes_does,
    rows_of_floats_keep_subnormals,
    fetch_add_gives_each_ticket_once,
    threads_add_at_once,
    a_view_outlives_its_array_and_a_rank_may_have_no_rows,
    a_wait_for_a_notification_lets_other_threads_run,
    a_window_of_mpi4pys_takes_indexed_calls,
]

try:
    for case in CASES:
        if RANK == 0:
            print(case.__name__, flush=True)
        case()
except BaseException:  # noqa: BLE001 (the other ranks would wait)
    sys.excepthook(*sys.exc_info())
    COMM.Abort(1)
# An array that is left open must not keep the job from ending.
table_of(SIZE, "int8").add_at(NEXT, 1)
print(f"{len(CASES)} cases passed")
