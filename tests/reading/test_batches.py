"""Weights, buckets and padding."""

import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest

import h5pack
from h5pack.reading import batches

ROWS = 20_000
N = np.arange(ROWS)
LENGTHS = np.ceil(np.random.default_rng(0).lognormal(2.5, 1, ROWS)).astype(int)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("batches") / "a.h5"
    with h5pack.Writer(path, ragged=["tokens"]) as writer:
        tokens = [np.full(length, n, np.uint16) for n, length in enumerate(LENGTHS)]
        writer.extend({"y": (N % 100 == 0) + (N % 10 == 0) * 1, "w": N % 4, "tokens": tokens})
    with h5pack.open(path) as store:
        yield store


def order(store, size=64, **options):
    epoch = store.batches(size, with_index=True, **{"shuffle": True, "epoch": 0, **options})
    return [rows.tolist() for _, rows in epoch]


def fractions(store, name, **options):
    values = store[name][np.concatenate(order(store, **options))]
    assert len(values) == len(store)
    return (np.bincount(values) / len(values)).tolist()


def test_rows_are_drawn_by_their_weights(store):
    assert fractions(store, "w", weights="w") == pytest.approx([0, 1 / 6, 2 / 6, 3 / 6], rel=0.05)
    assert (
        order(store, weights="w")
        == order(store, weights=N % 4 * 2.0**1020)
        == order(store, weights=store["w"])
    )
    assert fractions(store, "y", balance="y") == pytest.approx([1 / 3] * 3, rel=0.05)
    assert fractions(store, "y", balance="y", weights=N + 1) == pytest.approx([1 / 3] * 3, rel=0.05)
    assert fractions(store, "y", balance="y", weights="w") == pytest.approx([0.5, 0.5], rel=0.05)
    assert set(np.concatenate(order(store, weights=N == 7))) == {7}


def test_weights_that_are_changed_in_place_hold_from_the_next_epoch(store):
    weights = np.zeros(ROWS)
    for row in (7, 7, 12_345):
        weights[:] = row == N
        assert set(np.concatenate(order(store, weights=weights))) == {row}


def test_new_orders_never_change(store):
    assert order(store, weights="w", seed=1, epoch=2)[0][:4] == [13974, 18013, 5603, 151]
    assert order(store, bucket="tokens", seed=1, epoch=2)[0][:4] == [10673, 17282, 17044, 19818]
    splits = [{"stable": True}, {"stratify": "y"}, {"groups": N // 2}, {"groups": N // 2, "stable": True}]
    assert [store.split(0.9, 0.1, **options)[1].locate(100).row for options in splits] == [
        846,
        809,
        876,
        1100,
    ]


@pytest.mark.parametrize(
    "options", [{"weights": "w"}, {"bucket": "tokens"}, {"bucket": "tokens", "balance": "y"}]
)
def test_orders_are_shared_out_and_resumed(store, options, monkeypatch):
    monkeypatch.setattr(batches, "BUCKET_BATCHES", 40)
    whole, ranks = order(store, **options), [order(store, rank=n, world_size=3, **options) for n in range(3)]
    assert [len(own) for own in ranks] == [105] * 3
    assert sorted(row for own in ranks for rows in own for row in rows) == sorted(np.concatenate(whole))
    assert order(store, rank=1, world_size=3, start_batch=50, **options) == ranks[1][50:]
    assert whole != order(store, epoch=1, **options) and whole != order(store, seed=1, **options)


@pytest.mark.parametrize("shuffle", [True, False])
def test_buckets_leave_little_padding(store, shuffle):
    epoch = list(store.batches(16, shuffle=shuffle, epoch=0, bucket="tokens", pad=0, with_index=True))
    assert sorted(row for _, rows in epoch for row in rows) == list(N)
    assert sum(batch["tokens"].size for batch, _ in epoch) < 1.05 * LENGTHS.sum()
    widths = [batch["tokens"].shape[1] for batch, _ in epoch]
    assert (widths == sorted(widths)) != shuffle


def test_padding_of_other_kinds():
    rows = {"points": [np.ones((n, 3), "f4") for n in (2, 0, 1, 0)], "tags": [[1], [2, 3], [4], [5]]}
    with h5pack.Writer("a.h5", ragged=["points", "tags"]) as writer:
        writer.extend(rows | {"text": ["é", "", "abc", ""]})
    store = h5pack.open("a.h5")
    first, last = store.batches(3, pad={"points": np.nan})
    assert list(first) == ["points", "points.length", "tags", "text"] and isinstance(first["tags"], list)
    assert np.array_equal(first["points"][..., 2], [[1, 1], [np.nan] * 2, [1, np.nan]], equal_nan=True)
    assert (first["points"].dtype, last["points"].shape) == (np.float32, (1, 0, 3))
    assert first["points"].flags.writeable and store["text"].lengths().tolist() == [2, 0, 3, 0]
    with h5py.File("b.h5", "w") as file:
        file.create_dataset("tags", (2,), h5py.vlen_dtype("i8"))[:] = [np.arange(3), np.arange(1)]
    both = h5pack.open(["b.h5", "a.h5"], fields="tags")
    assert both["tags"].lengths().tolist() == [3, 1, 1, 2, 1, 1]
    assert next(both.batches(3, pad=-1))["tags"].tolist() == [[0, 1, 2], [0, -1, -1], [1, -1, -1]]


def test_lengths_read_no_values():
    with h5pack.Writer("a.h5", ragged=["r"]) as writer:
        writer.extend({"r": [[1], [2, 3]]})
    with h5py.File("a.h5") as file:
        address = file["r/values"].id.get_chunk_info(0).byte_offset
    with open("a.h5", "r+b") as file:
        file.seek(address)
        file.write(b"harm")
    store = h5pack.open(["a.h5", "a.h5"])
    assert store["r"].lengths().tolist() == [1, 2, 1, 2]
    with pytest.raises(h5pack.StoreError):
        store["r"][:]


def test_a_second_pass_is_refused(store):
    epoch = store.batches(5000)
    assert len(list(epoch)) == 4
    with pytest.raises(h5pack.UsageError, match="used up"):
        list(epoch)


def test_batches_of_one_give_every_row_or_are_refused(store):
    six = store.select(slice(6))
    assert sorted(row for rank in range(3) for [row] in order(six, 1, rank=rank, world_size=3)) == list(
        range(6)
    )
    for rank in range(4):
        with pytest.raises(h5pack.UsageError, match="drop_last=True"):
            six.batches(1, rank=rank, world_size=4)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize(
    ("rows", "size", "ranks"), [(43, 8, 2), (33, 8, 4), (17, 1, 7), (47, 4, 5), (7, 9, 6)]
)
def test_even_batches_keep_each_ranks_rows_and_repeat_only_at_the_end(store, shuffle, rows, size, ranks):
    view = store.select(slice(rows))
    batching = batches.BatchOptions(
        view._view, size, shuffle, 0, False, None, None, None, None, batches.Augmentation(view._view)
    )
    epochs = [batches.Epoch(batching, batches.Bookmark(0, size, ranks), n, even=True) for n in range(ranks)]
    even = [[own for _, own in epoch.batches(0, with_index=True)] for epoch in epochs]
    gathered = np.concatenate([np.stack(step).ravel() for step in zip(*even, strict=True)])
    assert sorted(gathered[:rows]) == list(range(rows)) and len(gathered) < rows + ranks
    for rank, own in enumerate(even):
        plain = np.concatenate(
            order(view, size, shuffle=shuffle, rank=rank, world_size=ranks, drop_last=size == 1)
        )
        if size > 1 or shuffle is True:  # drop_last changes the order of blocks
            assert np.concatenate(own)[: len(plain)].tolist() == plain.tolist()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.posix("Windows cannot fork")
def test_an_epoch_goes_on_after_a_fork(store):
    epoch = store.batches(64, shuffle=True, epoch=0, with_index=True)
    begun = [next(epoch)[1].tolist() for _ in range(3)]
    if not (child := os.fork()):
        try:
            with open("rest", "wb") as file:
                pickle.dump([rows.tolist() for _, rows in epoch], file)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    with open("rest", "rb") as file:
        assert begun + pickle.load(file) == order(store)


@pytest.mark.parametrize("options", ["", "augment=lambda row, rng: row"])
def test_an_unfinished_epoch_is_silent_as_python_exits(store, options):
    """What `os` holds is freed after the names of h5pack's modules have been cleared."""
    script = (
        f"import h5pack, os; batches = h5pack.open({store._view.describe()!r}).batches(2, {options});"
        "next(batches); os.kept = batches, h5pack.reading.batches, h5pack.reading.ahead"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


def test_refusals(store):
    for options, message in [
        ({"weights": N - 1}, "row 0 has -1"),
        ({"weights": np.where(N == 5, np.nan, 1)}, "row 5 has nan"),
        ({"weights": np.where(N == 5, np.inf, 1)}, "row 5 has inf"),
        ({"weights": N * 0}, "0 in every row"),
        ({"weights": N[1:]}, "each of the 20,000 rows"),
        ({"weights": N.astype(str)}, "must be numbers"),
        ({"balance": "tokens"}, "one value a row"),
        ({"balance": "y", "shuffle": False}, "need shuffle=True"),
        ({"weights": "w", "shuffle": "blocks"}, "need shuffle=True"),
        ({"bucket": "y"}, "ragged or text field"),
        ({"bucket": "tokens", "shuffle": "blocks"}, "does not go with"),
        ({"pad": -1}, "no value of 'tokens', which holds uint16"),
        ({"pad": 0.5}, "no value of 'tokens'"),
        ({"pad": True}, "such as 0"),
        ({"pad": {"y": 0}}, "the ragged fields are 'tokens'"),
    ]:
        with pytest.raises(h5pack.UsageError, match=message):
            order(store, **options)
