"""Windows, splits, locate, statistics and batches."""

import threading
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import h5pack
from h5pack.reading import batches, stats
from h5pack.reading.order import BatchEdges, Permutation, RunOrder

SIZES = {"a": 300, "b": 7, "c": 150, "d": 243, "e": 300}
EDGES = np.cumsum([0, *SIZES.values()])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("views") / "a.h5"
    with h5pack.Writer(path, compression="blosc", ragged=["r"]) as writer:
        for source, (start, stop) in zip(SIZES, pairwise(EDGES), strict=True):
            n = np.arange(start, stop)
            fields = {
                "n": n,
                "x": np.outer(n, np.ones(16)),
                "t": list(map(str, n)),
                "r": [[k] * (1 + k % 2) for k in n],
            }
            writer.extend(fields, source=source)
    with h5pack.open(path) as store:
        yield store


def slide(segments, length, stride):
    fitting = [each for each in segments if len(each) >= length]
    return [np.moveaxis(sliding_window_view(each, length, axis=0)[::stride], -1, 1) for each in fitting]


@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 6), st.integers(1, 9), st.booleans())
def test_windows_compose(store, length, stride, outer_length, outer_stride, across):
    segments = [np.arange(1000)] if across else np.split(np.arange(1000), EDGES[1:-1])
    inner = store.windows(length, stride=stride, across_sources=across)
    assert np.array_equal(inner["n"][:], np.concatenate(slide(segments, length, stride)))
    outer = inner.windows(outer_length, stride=outer_stride, last=["x"])
    expected = np.concatenate(slide(slide(segments, length, stride), outer_length, outer_stride))
    assert outer["n"].shape == expected.shape
    batch, expected = outer[[-1, 0, 1]], expected[[-1, 0, 1]]
    assert np.array_equal(batch["n"], expected)
    assert np.array_equal(batch["x"][..., 0], expected[:, -1])
    assert np.array_equal(batch["t"], expected.astype(str))
    assert batch["r"][0][-1][-1][0] == expected[0, -1, -1]
    sources, rows = outer.locate([-1, 0, 1])
    assert np.array_equal(EDGES[[list(SIZES).index(each) for each in sources]] + rows, expected[:, 0, 0])


def test_locate(store):
    assert store.locate(306) == ("b", 6)
    assert [each.tolist() for each in store.locate([-1, 307])] == [["e", "c"], [299, 0]]
    assert store.locate([]).source.shape == (0,)


def test_refusals(store):
    overlapping, spanning = store.windows(5, stride=4), store.windows(5, stride=5, across_sources=True)
    for call, message in [
        (lambda: store.windows(0, stride=1), "length must be at least 1"),
        (lambda: store.windows(2, stride=1.5), "whole number"),
        (lambda: store.windows(301, stride=1), "longest unbroken run has 300; across_sources"),
        (lambda: store.windows(2, stride=1, last="w"), "last= names 'w'"),
        (lambda: store.split(0.5, 0.5)[0].windows(2, stride=2), "split at random"),
        (lambda: overlapping.split(0.5, 0.5), "would leak"),
        (lambda: overlapping.windows(2, stride=2).split(0.5, 0.5), "would leak"),
        (lambda: spanning.split(0.5, 0.5, by="source"), "span sources"),
        (lambda: store.split(0.5, 0.4), "add up to 1"),
        (lambda: store.split(0.9999, 0.0001), "leave none"),
        (lambda: store.split(*[0.1] * 10, by="source"), "5 sources cannot"),
        (lambda: store.split(0.5, 0.5, by="rows"), "by= takes"),
        (lambda: store.batches(4, shuffle=True), "needs epoch="),
        (lambda: store.batches(4, shuffle="yes", epoch=0), "shuffle= takes"),
        (lambda: store.batches(0), "at least 1"),
        (lambda: store.batches(4, rank=2, world_size=2), "rank must be"),
        (lambda: store.batches(4, world_size=1001), "cannot give each"),
        (lambda: store.batches(500, start_batch=3), "has 2 batches"),
    ]:
        with pytest.raises(h5pack.UsageError, match=message):
            call()


@pytest.mark.parametrize("by", ["row", "source", "order"])
def test_splits_partition_the_rows(store, by):
    parts = store.split(0.6, 0.25, 0.15, by=by, seed=1)
    rows = [part["n"][:] for part in parts]
    assert sorted(np.concatenate(rows)) == list(range(1000))
    for part, own in zip(parts, rows, strict=True):
        assert np.array_equal(part["t"][::-1], np.sort(own)[::-1].astype(str))
        assert np.array_equal(part.locate(slice(None)).source, store.locate(own).source)
        assert part["n"].stats().mean == pytest.approx(own.mean())
    if by == "source":
        assert sum(len(set(part.locate(slice(None)).source)) for part in parts) == 5
    else:
        assert list(map(len, parts)) == [600, 250, 150]
    again, other = (store.split(0.6, 0.25, 0.15, by=by, seed=seed)[0]["n"][:] for seed in (1, 2))
    assert np.array_equal(again, rows[0])
    assert np.array_equal(other, rows[0]) == (by == "order")


@pytest.mark.parametrize("by", ["source", "order"])
def test_splits_of_windows_share_no_value(store, by):
    after = store.windows(10, stride=3).split(0.5, 0.5, by=by)
    before = [part.windows(10, stride=3, across_sources=True) for part in store.split(0.5, 0.5, by=by)]
    for one, other in (after, before):
        assert not np.intersect1d(one["n"][:], other["n"][:]).size
        assert (np.diff(one["n"][:]) == 1).all() and (np.diff(other["n"][:]) == 1).all()
        assert len(one) + len(other) >= len(store.windows(10, stride=3)) - 3


def test_a_source_written_in_pieces_goes_to_one_part():
    with h5pack.Writer("a.h5") as writer:
        for number in range(12):
            writer.append({"n": number % 4}, source=f"patient{number % 4}")
    one, other = h5pack.open("a.h5").split(0.5, 0.5, by="source")
    assert len(one) == 6 and not set(one["n"][:]) & set(other["n"][:])


def test_a_store_shuffled_on_disk():
    for number in range(3):
        np.save(f"{number}.npy", np.arange(50) + 100 * number)
    h5pack.convert(["0.npy", "1.npy", "2.npy"], "a.h5", shuffle=True, concat=True)
    store = h5pack.open("a.h5")
    sources, rows = store.locate(slice(None))
    assert store["data"][:].tolist() == [
        100 * int(name[0]) + row for name, row in zip(sources, rows, strict=True)
    ]
    assert len(set(store.split(0.7, 0.3, by="source")[1]["data"][:] // 100)) == 1
    with pytest.raises(h5pack.UsageError, match="--shuffle"):
        store.windows(2, stride=1)


@pytest.mark.parametrize("width", [4, 70])
def test_stats_agree_with_numpy(width, monkeypatch):
    monkeypatch.setattr(stats, "_STEP_VALUES", 500)
    random = np.random.default_rng(0)
    x = 1e9 + random.standard_normal((3000, width))
    x[random.random(x.shape) < 0.2] = x[:1500, 1] = x[:, 0] = np.nan
    x[7, -1] = np.inf
    with h5pack.Writer("a.h5") as writer:
        writer.extend({"x": x})
    found, usual = h5pack.open("a.h5")["x"].stats(), x[:, 1:-1]
    assert np.array_equal(found.missing, np.isnan(x).sum(0)) and np.array_equal(
        found.count, 3000 - found.missing
    )
    assert np.array_equal(found.min[1:-1], np.nanmin(usual, 0)) and np.array_equal(
        found.max[1:-1], np.nanmax(usual, 0)
    )
    np.testing.assert_allclose(found.mean[1:-1], np.nanmean(usual, 0), rtol=1e-14)
    np.testing.assert_allclose(found["std"][1:-1], np.nanstd(usual, 0), rtol=1e-6)
    assert np.isnan([found.min[0], found.mean[0], found.std[0]]).all()
    assert found.mean[-1] == found.max[-1] == np.inf


def test_stats_of_other_kinds():
    with h5pack.Writer("a.h5", ragged=["r"], dtype={"c": "category"}) as writer:
        when = np.array(["2020-01-01", "NaT", "2020-01-05"], "M8[s]")
        fields = {"big": [2**62 + 1, 0, -1], "b": [True, False, True], "when": when, "z": [1j, -1j, 3]}
        writer.extend({**fields, "t": ["ab", "", "abcd"], "c": ["u", "", ""], "r": [[1, 2], [3], [6]]})
    store = h5pack.open("a.h5")
    found = store.stats()
    assert (found["big"].max, found["b"].mean, found["z"].mean) == (2**62 + 1, pytest.approx(2 / 3), 1)
    assert (found["when"].missing, found["when"].max, found["when"].mean) == (
        1,
        when[2],
        np.datetime64("2020-01-03"),
    )
    assert (found["t"].missing, found["t"].mean, found["c"].missing) == (1, 3, 2)
    assert dict(found["r"]) == {
        "count": 4,
        "missing": 0,
        "min": 1,
        "max": 6,
        "mean": 3,
        "std": pytest.approx(3.5**0.5),
    }
    assert store.windows(2, stride=1)["b"].stats().mean == 0.5


@pytest.mark.parametrize("size", [0, 1, 65_536, 65_537, 200_003])
def test_a_permutation_has_every_row_once(size):
    assert np.array_equal(np.sort(Permutation(size, 3, 4)[np.arange(size)]), np.arange(size))


def test_orders_never_change():
    assert Permutation(10, 0, 0)[np.arange(10)].tolist() == [1, 8, 9, 3, 6, 5, 0, 7, 4, 2]
    assert Permutation(10**10, 1, 2)[np.arange(3)].tolist() == [610052586, 6888547966, 6478685357]


def test_a_large_permutation_looks_random():
    size = 300_000
    first, second = (Permutation(size, 0, epoch)[np.arange(size)] for epoch in (0, 1))
    for one, other in [
        (np.arange(size), first),
        (first[1:], first[:-1]),
        (first, second),
        (first[548:], first[:-548]),
    ]:
        for cell in (lambda rows: rows * 30 // size, lambda rows: rows % 30):
            counts = np.bincount(cell(one) * 30 + cell(other))
            assert 0.8 < counts.var() / counts.mean() < 1.2


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 7), st.booleans())
def test_ranks_share_the_rows_in_equally_many_batches(rows, size, ranks, drop_last):
    rows = max(rows, ranks)
    shares = [BatchEdges(rows, size, rank, ranks, drop_last, size > 1) for rank in range(ranks)]
    assert len({share.batches for share in shares}) == 1
    cuts = [range(share[n], share[n + 1]) for share in shares for n in range(share.batches)]
    assert all(len(cut) == size if drop_last else (size > 1) <= len(cut) <= size for cut in cuts)
    seen = [position for cut in cuts for position in cut]
    assert len(seen) == len(set(seen)) == rows - (rows % (size * ranks) if drop_last else 0)


@given(st.integers(1, 99), st.integers(1, 20), st.integers(1, 30), st.integers(0, 9))
def test_runs_cover_every_row_once(rows, run_rows, step, seed):
    order = RunOrder(rows, run_rows, seed)
    runs = (zip(*order.runs(start, min(start + step, rows)), strict=True) for start in range(0, rows, step))
    assert sorted(row for each in runs for start, n in each for row in range(start, start + n)) == list(
        range(rows)
    )


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("windowed", [False, True])
def test_batches(store, shuffle, windowed, monkeypatch):
    monkeypatch.setattr(batches, "RUN_BYTES", 2000)
    monkeypatch.setattr(batches, "BUFFER_BYTES", 30_000)
    store = store.windows(2, stride=1, last="n") if windowed else store

    def order(**options):
        return [rows.tolist() for _, rows in store.batches(32, shuffle=shuffle, with_index=True, **options)]

    for batch, rows in store.batches(32, shuffle=shuffle, epoch=0, with_index=True):
        expected = store[rows]
        assert all(np.array_equal(batch[name], expected[name]) for name in "nxt")
        assert repr(batch["r"]) == repr(expected["r"])
    ranks = [order(epoch=1, rank=rank, world_size=3) for rank in range(3)]
    assert [len(each) for each in ranks] == [len(store.batches(32, world_size=3))] * 3 == [11] * 3
    assert sorted(row for each in ranks for rows in each for row in rows) == list(range(len(store)))
    assert order(epoch=1, rank=2, world_size=3, start_batch=6) == ranks[2][6:]
    assert order(epoch=1, start_batch=32) == []
    assert (order(epoch=1) != order(epoch=2)) == (order(epoch=1) != order(epoch=1, seed=1)) == bool(shuffle)
    assert (np.ptp(order(epoch=1)[0]) > 300) == bool(shuffle)
    assert {len(rows) for rows in order(epoch=0, drop_last=True)} == {32}


def test_leaving_an_epoch_early_stops_its_thread(store):
    for _ in store.batches(1):
        assert any("prefetch" in thread.name for thread in threading.enumerate())
        break
    assert not any("prefetch" in thread.name for thread in threading.enumerate())
