"""Mixes hold their shares, go through each store's rows before any repeats, and read what their stores do."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from servers import serve, stay_on_this_machine

import h5pack
from h5pack import UsageError
from h5pack.reading import named_columns
from h5pack.reading.shares import MixedOrder
from h5pack.storage.read.direct import DirectReader


def make(name, first, rows, kinds="ab", ids=np.int64):
    numbers = np.arange(first, first + rows)
    with h5pack.Writer(name, ragged=["tokens"], dtype={"kind": "category"}) as writer:
        writer.extend(
            {
                "id": numbers.astype(ids),
                "x": np.outer(numbers, np.arange(3.0)),
                "kind": [kinds[n % 2] for n in numbers],
                "word": [f"w{n}" for n in numbers],
                "tokens": [np.full(n % 5, n, ids) for n in numbers],
            }
        )
    return h5pack.open(name)


@pytest.fixture
def stores():
    return [make("a.h5", 0, 100, ids=np.uint8), make("b.h5", 1000, 31, "cb"), make("c.h5", 2000, 7, "ca")]


def ids(batches):
    return np.concatenate([np.asarray(batch["id"]) for batch in batches])


def check(batch, mixed):
    """Every field of a row is that of its id."""
    numbers = batch["id"]
    assert np.array_equal(batch["x"], np.outer(numbers, np.arange(3.0)))
    assert list(batch["word"]) == [f"w{n}" for n in numbers]
    assert [row.tolist() for row in batch["tokens"]] == [[n] * (n % 5) for n in numbers]
    kinds = [mixed["kind"].categories[code] for code in batch["kind"]]
    assert kinds == [("ab", "cb", "ca")[n // 1000][n % 2] for n in numbers]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("shares", [[0.7, 0.3], [1, 1, 1], [0.05, 0.15, 0.8], [np.pi, 1e-3, 1]])
def test_every_stretch_holds_the_shares_and_no_row_repeats_early(stores, shares, shuffle):
    stores = stores[: len(shares)]
    mixed = h5pack.mix(stores, shares)
    assert len(mixed) == sum(map(len, stores))
    drawn = np.concatenate([ids(mixed.batches(16, shuffle=shuffle, epoch=epoch)) for epoch in range(6)])
    assert len(drawn) == 6 * len(mixed)
    for number, store in enumerate(stores):
        own = drawn // 1000 == number
        lead = np.append(0, np.cumsum(own - shares[number] / sum(shares)))
        assert np.ptp(lead) < len(shares) - 1
        rounds = np.split(drawn[own], range(len(store), own.sum(), len(store)))
        assert all(len(set(each)) == len(each) for each in rounds)
        if len(rounds) > 2:
            assert np.array_equal(rounds[0], rounds[1]) != shuffle


def test_without_shares_an_epoch_has_each_row_once(stores):
    mixed = h5pack.mix(stores)
    for epoch in (0, 1, 10**12):
        assert sorted(ids(mixed.batches(9, shuffle=True, epoch=epoch))) == sorted(mixed["id"][:])


def test_a_seed_gives_a_fixed_order(stores):
    batch = next(h5pack.mix(stores, [2, 1, 1]).batches(8, shuffle=True, epoch=3, seed=5))
    assert batch["id"].tolist() == [33, 2005, 37, 1003, 18, 2004, 78, 1020]


def test_rows_are_those_of_the_stores_with_categories_by_name(stores):
    mixed = pickle.loads(pickle.dumps(h5pack.mix([stores[0].select(slice(None, None, -2)), *stores[1:]])))
    assert mixed["kind"].categories == ["a", "b", "c"] and mixed["id"].dtype == np.int64
    assert mixed["id"][[0, 50, -1]].tolist() == [99, 1000, 2006]
    assert mixed[:0]["x"].shape == (0, 3)
    assert mixed.locate([0, 51]).row.tolist() == [99, 1]
    assert np.array_equal(mixed["tokens"].lengths(), mixed["id"][:] % 5)
    check(mixed[:], mixed)
    for batch, rows in mixed.batches(7, shuffle=True, epoch=1, with_index=True, bucket="tokens"):
        check(batch, mixed)
        assert np.array_equal(batch["id"], mixed["id"][rows])
    h5pack.convert(mixed, "copy.h5")
    check((copy := h5pack.open("copy.h5"))[:], copy)


def test_rows_that_are_copied_straight_to_their_places(monkeypatch):
    x, placed, read_into = np.arange(60_000.0).reshape(-1, 20), [], DirectReader.read_into
    monkeypatch.setattr(
        DirectReader, "read_into", lambda *given: placed.append(read_into(*given)) or placed[-1]
    )
    for name, part in zip("ab", np.split(x, 2), strict=True):
        with h5pack.Writer(f"{name}.h5", compression="none") as writer:
            writer.extend({"x": part})
    mixed = h5pack.mix([h5pack.open("a.h5").select(slice(None, None, -1)), h5pack.open("b.h5")], [1, 2])
    for store, expected in ((mixed, np.concatenate([x[1499::-1], x[1500:]])), (h5pack.open("?.h5"), x)):
        placed.clear()
        for rows in np.random.default_rng(0).integers(len(x), size=(60, 50)):
            assert np.array_equal(store["x"][rows], expected[rows])
        assert set(placed) == {False, True}


def test_packed_rows_and_windows_that_are_copied_straight_to_their_places(monkeypatch):
    placed, read_into = [], DirectReader.read_into
    monkeypatch.setattr(
        DirectReader, "read_into", lambda *given: placed.append(read_into(*given)) or placed[-1]
    )
    stores = [make("a.h5", 0, 3000), make("b.h5", 5000, 2000)]
    for views, names in (
        ([each.pack("tokens", 7, pad=0) for each in stores], ["tokens", "tokens.position"]),
        ([each.windows(3, stride=2) for each in stores], ["x"]),
        ([each.windows(5, stride=2, take={"id": slice(0, 5, 2)}) for each in stores], ["id"]),
    ):
        mixed = h5pack.mix(views)
        placed.clear()
        for name in names:
            expected = np.concatenate([each[name][:] for each in views])
            for rows in np.random.default_rng(0).integers(len(mixed), size=(40, 50)):
                assert np.array_equal(mixed[name][rows], expected[rows])
            assert np.array_equal(mixed[name][[-1, 0]], expected[[-1, 0]])
        assert True in placed


@pytest.mark.parametrize("shares", [[0.7, 0.3], [1, 1], [np.pi, 1e-3, 1], [1e-12, 1, 2, 3, 4]])
def test_a_run_of_positions_gives_what_scattered_ones_do(shares):
    for epoch, seed in ((0, None), (1, 0), (10**12, 3)):
        order = MixedOrder([90, 31, 7, 500, 2][: len(shares)], shares, epoch, seed)
        positions, mixing = np.arange(13, 120), np.random.default_rng(0).permutation(107)
        assert np.array_equal(order[positions][mixing], order[positions[mixing]])


@pytest.mark.parametrize("kind", ["array", "ragged", "image"])
def test_rows_are_resized_cropped_and_augmented_as_in_one_store(kind):
    random, stores = np.random.default_rng(0), []
    for number, dtype in enumerate([np.uint8, np.uint8 if kind == "image" else np.uint16]):
        sides = [(12, 16) if kind == "array" else (12 + n, 16 + number) for n in range(5)]
        rows = [random.integers(255, size=(*each, 3)).astype(dtype) for each in sides]
        if kind == "image":
            os.mkdir(folder := f"pictures{number}")
            for n, row in enumerate(rows):
                pytest.importorskip("PIL.Image").fromarray(row).save(f"{folder}/{n}.png")
            h5pack.convert(folder, f"{number}.h5")
        else:
            with h5pack.Writer(f"{number}.h5", ragged=["image"] * (kind == "ragged")) as writer:
                writer.extend({"image": rows})
        stores.append(h5pack.open(f"{number}.h5", fields="image"))
    mixed = h5pack.mix(stores, [1, 3])

    def flip(row, rng):
        return {"image": row["image"][::-1], "draw": rng.random()}

    work = {"resize": {"image": (10, 10)}, "crop": {"image": (6, 8)}, "augment": flip}
    alone = next(h5pack.open("?.h5", fields="image").batches(10, **work))["image"]
    batch, rows = next(mixed.batches(10, epoch=0, with_index=True, **work))
    assert batch["image"].shape == (10, 6, 8, 3) and np.array_equal(batch["image"], alone[rows])
    whole, rows = next(mixed.batches(10, shuffle=True, epoch=1, with_index=True, crop={"image": (6, 8)}))
    for crop, row in zip(whole["image"], mixed["image"][rows], strict=True):
        assert (sliding_window_view(row, crop.shape) == crop).all(axis=(3, 4, 5)).any()
    whole = next(mixed.batches(10, shuffle=True, epoch=1, **work))
    ranks = [next(mixed.batches(5, shuffle=True, epoch=1, rank=n, world_size=2, **work)) for n in (0, 1)]
    np.testing.assert_equal({name: np.concatenate([each[name] for each in ranks]) for name in whole}, whole)


def test_windows_parts_of_one_store_and_mixes_are_mixed(stores):
    windows = [store.windows(3, stride=2, last="kind") for store in stores]
    mixed = h5pack.mix(windows, [1, 2, 3])
    batch, rows = next(mixed.batches(20, shuffle=True, epoch=0, with_index=True))
    for name in ("x", "word"):
        assert np.array_equal(batch[name], np.concatenate([each[name][:] for each in windows])[rows])
    halves = h5pack.mix(stores[0].split(0.5, 0.5, by="order"), [3, 1])
    drawn = ids(h5pack.mix([halves, stores[1]], [4, 1]).batches(10, epoch=0))[:100]
    assert np.histogram(drawn, [0, 50, 100, 2000])[0].tolist() == [60, 20, 20]


def test_named_columns_of_mixed_windows_and_of_patches(monkeypatch):
    monkeypatch.setattr(named_columns, "_BLOCK_BYTES", 128)
    Path("a.csv").write_text("a,b\n" + "".join(f"{n}.5,{-n}.5\n" for n in range(20)))
    h5pack.convert("a.csv", "rows.h5")
    h5pack.convert("a.csv", "whole.h5", ragged=True)
    windows, patches = h5pack.open("rows.h5").windows(3, stride=1), h5pack.open("whole.h5").patches((4,))
    for view in (h5pack.mix([windows, windows]), patches, h5pack.mix([patches, patches])):
        for rows in (slice(None), slice(0), [4, 0, 3, 3]):
            assert np.array_equal(view["b"][rows], view["data"][rows][..., 1])


def test_patches_and_packed_rows_of_stores_whose_own_rows_differ_in_shape():
    for side in (8, 12):
        with h5pack.Writer(f"{side}.h5") as writer:
            writer.extend({"x": np.arange(3 * side).reshape(3, side) * side, "y": np.full(3, side)})
    stores = h5pack.open("8.h5"), h5pack.open("12.h5")
    for views in ([each.patches((4,)) for each in stores], [each.pack("x", 4) for each in stores]):
        mixed, expected = h5pack.mix(views), np.concatenate([each["x"][:] for each in views])
        batch, rows = next(mixed.batches(15, shuffle=True, epoch=0, with_index=True))
        assert np.array_equal(batch["x"], expected[rows])
        assert list(mixed.locate([0, 14]).source) == ["8.h5", "12.h5"]


def test_ranks_workers_and_resuming_change_nothing(stores):
    pytest.importorskip("torch")
    mixed = h5pack.mix(stores, [1, 2, 1])
    whole = ids(mixed.batches(8, shuffle=True, epoch=1))
    ranks = [ids(mixed.batches(8, shuffle=True, epoch=1, rank=rank, world_size=3)) for rank in range(3)]
    assert np.array_equal(np.concatenate(ranks), whole)
    loader = h5pack.torch.loader(mixed, 8, shuffle=True, num_workers=2)
    loader.set_epoch(1)
    seen = ids(batch for _, batch in zip(range(5), loader, strict=False))
    resumed = h5pack.torch.loader(mixed, 5, shuffle=True)
    resumed.load_state_dict(state := loader.state_dict())
    assert np.array_equal(np.append(seen, ids(resumed)), whole)
    with pytest.raises(UsageError, match="shares="):
        h5pack.torch.loader(h5pack.mix(stores), 8, shuffle=True).load_state_dict(state)
    with pytest.raises(UsageError, match="would lose the shares"):
        h5pack.torch.Dataset(mixed)


@pytest.mark.parametrize("where", ["server", "disk"])
def test_stores_that_are_not_in_memory(stores, monkeypatch, where):
    pytest.importorskip("aiohttp")
    stay_on_this_machine(monkeypatch)
    monkeypatch.setenv("H5PACK_PAGE_CACHE", "0")
    with serve() as server:
        folder = server.url if where == "server" else "."
        far = h5pack.mix([h5pack.open(f"{folder}/{name}.h5", cache=False) for name in "ab"], [1, 1])
        for batch in far.batches(16, shuffle=True, epoch=0):
            check(batch, far)
        near = h5pack.mix(stores[:2], [1, 1])
        packed = (each.pack("tokens", 8, pad=0).batches(4, shuffle=True, epoch=0) for each in (far, near))
        for one, other in zip(*packed, strict=True):
            np.testing.assert_equal(one, other)


def test_refusals(stores):
    a, b, _ = stores
    mixed = h5pack.mix([a, b], [1, 1])
    with h5pack.Writer("text.h5") as writer:
        writer.append({"kind": "a", "x": np.zeros(4)})

    def unlike(name):
        return h5pack.mix([h5pack.open(path, fields=name) for path in ("a.h5", "text.h5")])

    for message, call in {
        "list of stores": lambda: h5pack.mix(a),
        "one number for each store": lambda: h5pack.mix([a, b], [1]),
        "above 0": lambda: h5pack.mix([a, b], [1, float("nan")]),
        "no rows": lambda: h5pack.mix([a, b.select([])]),
        "store 2 .* lacks 'x'": lambda: h5pack.mix([a, h5pack.open("b.h5", fields="id")]),
        "category in only one": lambda: unlike("kind"),
        r"rows of float64 \(4,\)": lambda: unlike("x"),
        "windows of another length": lambda: h5pack.mix([a.windows(2, stride=1), b]),
        "would lose its shares": lambda: mixed.split(0.5, 0.5),
        "make that view of each store": lambda: mixed.windows(2, stride=1),
        "needs epoch=": lambda: mixed.batches(4),
        "draws by its shares": lambda: mixed.batches(4, shuffle=True, epoch=0, balance="kind"),
    }.items():
        with pytest.raises(UsageError, match=message):
            call()
