"""Comparisons, selections, keys, series and the splits that use keys. test_chains.py combines them."""

import gc
import os
import weakref
from datetime import date

import h5py
import numpy as np
import pytest

import h5pack
from h5pack.reading import named_columns, stats

ROWS = 600
N = np.arange(ROWS)
NAMES = np.array(["wren", "owl", "", "kite"])[N % 4]
DAYS = np.datetime64("2024-01-01") + np.random.default_rng(0).permutation(ROWS)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("selections") / "a.h5"
    with h5pack.Writer(path, dtype={"bird": "category", "other": "category"}, ragged=["r"]) as writer:
        fields = {"n": N, "y": N % 20 == 0, "patient": N // 6, "day": DAYS, "x": np.ones((ROWS, 2))}
        fields |= {"bird": NAMES.tolist(), "other": np.roll(NAMES, 2)[::-1].tolist(), "text": NAMES.tolist()}
        writer.extend(fields | {"gaps": np.where(N % 9 == 8, np.nan, N % 3), "r": [[1]] * ROWS})
    with h5pack.open(path) as store:
        yield store


def test_fields_compare_as_arrays(store):
    assert np.array_equal(store["n"] >= 7, N >= 7) and np.array_equal(store["n"] < N[::-1], N[::-1] > N)
    assert np.array_equal(store["n"] != store["patient"], N != 0) and (store["x"] == 1).shape == (ROWS, 2)
    for day in ("2024-06-01", date(2024, 6, 1), np.datetime64("2024-06-01")):
        assert np.array_equal(store["day"] <= day, np.datetime64("2024-06-01") >= DAYS)
    for name in ("bird", "text"):
        assert np.array_equal(store[name] == "owl", NAMES == "owl")
        assert np.array_equal(store[name] != "", NAMES != "")
        assert np.array_equal(store[name] == store["other"], np.roll(NAMES, 2)[::-1] == NAMES)
    assert np.array_equal(store["bird"] == 1, NAMES == "owl") and np.array_equal(~store["y"], N % 20 != 0)
    with pytest.warns(h5pack.H5packWarning, match="no name 'owll'"):
        assert not (store["bird"] == "owll").any()
    field = store["n"]
    assert {field: 1}[field] == 1 and field not in (None, object())


def test_isin_agrees_with_equality(store):
    wanted = (NAMES == "owl") | (NAMES == "")
    for name in ("bird", "text"):
        assert np.array_equal(store[name].isin({"owl", ""}), wanted) and not store[name].isin([]).any()
        assert np.array_equal(np.isin(store[name], ["owl", ""], invert=True), ~wanted)
        assert np.array_equal(
            store[name].isin(store.select([1, 2])["other"]), store[name].isin(store["text"][[596, 595]])
        )
    assert np.isin(["owl", "emu"], store["bird"]).tolist() == [True, False]
    assert np.array_equal(store["n"].isin(range(3)), N < 3) and store["day"].isin(["2024-01-02"]).sum() == 1
    assert (
        np.array_equal(np.concatenate([store["n"], store["n"]]), np.tile(N, 2)) and np.mean(store["x"]) == 1
    )
    with pytest.warns(h5pack.H5packWarning, match="no name 'owll'"):
        store["bird"].isin(["owl", "owll"])


def test_an_id_is_never_taken_for_a_code():
    with h5pack.Writer("a.h5", dtype={"item": "category"}) as writer:
        writer.extend({"item": ["2", "5", "7", "2"], "id": np.array([2, 5, 7, 2])})
    store = h5pack.open("a.h5")
    item = store["item"]
    assert (item == "2").tolist() == item.isin(["2"]).tolist() == [True, False, False, True]
    for call in [
        lambda: item == 2,
        lambda: item > 1,
        lambda: np.int64(2) == item,
        lambda: store["id"][:] != item,
        lambda: store["id"] == item,
        lambda: item == store["id"],
        lambda: item.isin([2]),
        lambda: np.isin(item, [2]),
        lambda: np.isin([2], item),
    ]:
        with pytest.raises(h5pack.UsageError, match="give names as text, such as '2'"):
            call()


@pytest.mark.parametrize("key", ["y", "bird", "text", "gaps", N % 5 * 10**12, NAMES, NAMES.astype(object)])
def test_stratify_gives_each_class_its_fractions(store, key):
    values = (store[key][:] if isinstance(key, str) else key).astype(str)
    parts = [part["n"][:] for part in store.split(0.7, 0.2, 0.1, stratify=key)]
    for value in set(values):
        found = [(values[rows] == value).sum() for rows in parts]
        assert found == pytest.approx(np.array([0.7, 0.2, 0.1]) * (values == value).sum(), abs=1)
    assert not np.array_equal(parts[0], store.split(0.7, 0.2, 0.1, stratify=key, seed=1)[0]["n"][:])


def test_every_part_gets_a_row_of_a_small_class(store):
    assert [(part["n"] < 3).sum() for part in store.split(0.9, 0.05, 0.05, stratify=N < 3)] == [1, 1, 1]


def test_groups_stay_whole_and_can_be_stratified(store):
    for seed in range(5):
        train, valid = store.split(0.8, 0.2, groups="patient", stratify="y", seed=seed)
        assert not set(train["patient"][:]) & set(valid["patient"][:])
        assert (len(valid), valid["y"][:].sum()) == (120, 6)
    windows = store.series("patient").windows(3, stride=1)
    one, other = windows.split(0.5, 0.5, groups="patient")
    assert len(one) == len(other) == 200 and not np.intersect1d(one["n"][:], other["n"][:]).size


def test_a_key_can_be_a_column():
    with open("a.csv", "w") as file:
        file.write("shop,day,sales\n" + "".join(f"{n % 3},{-n},{n}\n" for n in range(9)))
    h5pack.convert("a.csv", "a.h5", field={"data": "shop,day,sales"})
    series = h5pack.open("a.h5").series("shop", sort="day")
    assert series["data"][:, 2].tolist() == [6, 3, 0, 7, 4, 1, 8, 5, 2]


@pytest.mark.parametrize("block_bytes", [50, 1 << 20])
def test_a_column_serves_as_a_field(block_bytes, monkeypatch):
    monkeypatch.setattr(named_columns, "_BLOCK_BYTES", block_bytes)
    with open("a.csv", "w") as file:
        file.write("a,b,c,y\n" + "".join(f"{n},{-n},{n / 2},{n % 2}\n" for n in range(9)))
    h5pack.convert("a.csv", "a.h5", field={"y": "y"})
    store, n = h5pack.open("a.h5"), np.arange(9)
    assert store["b"].shape == (9,) and np.array_equal(store["b"], -n) and store["c"].stats().mean == 2
    assert store.select(store["b"] < -5)["a"][[2, 0]].tolist() == [8, 6] and store["a"][[]].shape == (0,)
    windows = store.windows(3, stride=2, last="c", take={"b": slice(2)})
    assert windows.fields == [*store.fields, "c", "b"] and windows["a"][1:3].tolist() == [
        [2, 3, 4],
        [4, 5, 6],
    ]
    assert (windows[1]["c"], windows[1]["b"].tolist()) == (2, [-2, -3])
    chosen = h5pack.open(["a.h5", "a.h5"], fields=["c", "y", "a"])
    batch = next(chosen.batches(4, shuffle="blocks", epoch=0))
    assert list(batch) == ["c", "y", "a"] and np.array_equal(batch["a"], 2 * batch["c"])
    h5pack.convert(chosen, "b.h5")
    assert h5pack.open("b.h5").to_pandas().equals(chosen.to_pandas())
    with pytest.raises(KeyError, match="no such column"):
        store["d"]


def test_series_are_cut_by_time_and_windowed(store):
    series = store.series("text", sort="day")
    assert np.array_equal(series["n"][:], np.lexsort((DAYS, NAMES)))
    past, future = series.select(series["n"][:] % 7 > 0).split(0.8, 0.2, by="time")
    for name in ("wren", "owl", "", "kite"):
        assert past["day"][past["text"] == name].max() < future["day"][future["text"] == name].min()
    windows = series.windows(10, stride=5, take={"n": slice(0, 8), "y": slice(8, None)}, last="day")
    assert [windows[name].shape[1:] for name in ("n", "y", "day", "x")] == [(8,), (2,), (), (10, 2)]
    assert (np.ptp(windows["bird"][:], axis=1) == 0).all()
    named = store.select(store["bird"] != "")
    for sort in ("bird", "text"):
        assert named.series(np.zeros(450), sort=sort)["text"][:].tolist() == sorted(NAMES[NAMES != ""])


@pytest.mark.parametrize("values", [3, 300, 70_000])
def test_series_keep_the_order_of_their_rows_however_many_there_are(store, values):
    rows, key = np.arange(150_000) % ROWS, np.random.default_rng(0).permutation(150_000) % values
    assert np.array_equal(store.select(rows).series(key)["n"][:], rows[key.argsort(kind="stable")])


def test_pad_end_repeats_the_last_row(store):
    batch = store.select(slice(3)).windows(4, stride=1, pad_end=True)[:]
    assert batch["n"].tolist() == [[0, 1, 2, 2], [1, 2, 2, 2], [2, 2, 2, 2]]
    assert batch["padding"].astype(int).tolist() == [[0, 0, 0, 1], [0, 0, 1, 1], [0, 1, 1, 1]]


def test_pad_start_repeats_the_first_row(store):
    batch = store.select(slice(3)).windows(3, stride=1, pad_start=True)[:]
    assert batch["n"].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2]]
    assert batch["padding"].astype(int).tolist() == [[1, 1, 0], [1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("step_values", [50, 1 << 16])
def test_stats_of_each_class_and_channel(step_values, monkeypatch):
    monkeypatch.setattr(stats, "_STEP_VALUES", step_values)
    random = np.random.default_rng(0)
    x, ragged = random.normal(5, 2, (ROWS, 3, 30)), [random.integers(9, size=n % 4) for n in N]
    x[random.random(x.shape) < 0.1] = np.nan
    with h5pack.Writer("a.h5", dtype={"bird": "category"}, ragged=["r"]) as writer:
        writer.extend({"x": x, "r": ragged, "bird": NAMES.tolist(), "odd": N % 3, "day": DAYS})
    store = h5pack.open("a.h5")
    for axis, pooled in [(None, 0), (-1, (0, 1)), (1, (0, 2)), ((), None)]:
        by_bird = store["x"].stats(by="bird", axis=axis)
        assert set(by_bird) == set(NAMES)
        for found, own in [(store["x"].stats(axis=axis), x), (by_bird["owl"], x[NAMES == "owl"])]:
            assert np.array_equal(found.missing, np.isnan(own).sum(pooled))
            for figure in ("min", "max", "mean", "std"):
                np.testing.assert_allclose(found[figure], getattr(np, f"nan{figure}")(own, pooled))
    every = store.stats(by="odd")
    assert every["r"][1].mean == pytest.approx(np.concatenate(ragged[1::3]).mean())
    assert every["day"][2].max == DAYS[2::3].max() and every["bird"][0].missing == 50
    windows = store.series("bird").windows(2, stride=2)
    np.testing.assert_allclose(windows["x"].stats(by="bird", axis=2)["owl"].mean, np.nanmean(x[1::4], (0, 2)))


def stable_parts(path, **options):
    with h5pack.open(path) as store:
        return [set(part["n"][:].tolist()) for part in store.split(0.8, 0.2, stable=True, **options)]


@pytest.mark.parametrize("options", [{}, {"groups": "patient"}, {"groups": "name"}], ids=str)
def test_a_stable_split_survives_appends_and_renaming(options):
    def write(n, patients):
        with h5pack.Writer("a.h5", append=True, dtype={"name": "category"}) as writer:
            writer.extend({"n": n, "patient": patients, "name": list(map(str, n // 2))})

    write(N, N // 2)
    before = stable_parts("a.h5", **options)
    for start in range(ROWS, ROWS + 40):  # each append counts its rows from 0 again
        write(np.array([start]), np.array([start // 2]))
    os.rename("a.h5", "b.h5")
    after = stable_parts(os.path.abspath("b.h5"), **options)
    assert all(old < new for old, new in zip(before, after, strict=True))
    assert 90 < len(before[1]) < 150 and stable_parts("b.h5", seed=1, **options) != after


@pytest.mark.parametrize("by", ["row", "source"])
def test_a_stable_split_does_not_depend_on_the_other_sources(by):
    for number in range(30):
        np.savez(f"{number}.npz", n=np.arange(10) + 10 * number)
    h5pack.convert([f"{number}.npz" for number in range(30)], "all.h5", concat=True)
    h5pack.convert([f"{number}.npz" for number in range(29, 4, -1)], "some.h5", concat=True, shuffle=True)
    assert stable_parts("some.h5", by=by) == [part - set(range(50)) for part in stable_parts("all.h5", by=by)]


def test_sources_and_attrs():
    with h5py.File("a.h5", "w") as file:
        for number in (10, 2, 1):
            file[f"ep{number}/n"] = np.arange(4)
            file[f"ep{number}"].attrs.update({"rate": 30, "limits": [0, np.nan], "number": number})
    store = h5pack.open("a.h5", group="ep*")
    assert store.sources == ["ep1", "ep2", "ep10"] and store.select([11, 0]).sources == ["ep1", "ep10"]
    assert set(store.attrs) == {"rate", "limits"} and h5pack.open("a.h5", group="ep2").attrs["number"] == 2


def test_a_dropped_store_is_freed_at_once(store):
    gc.disable()
    try:
        again = h5pack.open(store._view.files.members[0].file.path)
        view = again.series("bird").split(0.5, 0.5, by="time")[0].windows(2, stride=1, pad_end=True, last="y")
        batches = view.batches(4, shuffle=True, epoch=0, balance="y", pad=0, bucket="r")
        next(batches)
        files = weakref.ref(again._view.files)
        del again, view, batches
        assert files() is None
    finally:
        gc.enable()


def test_refusals(store):
    repeated, overlapping = store.select([5, 1, 5, 2]), store.windows(4, stride=1, last="patient")
    for call, message in [
        (lambda: store.select(N[1:] > 0), "mask has 599 values, but there are 600"),
        (lambda: store.select([0, ROWS]), "row 600 is out of range"),
        (lambda: store.select([0.5]), "not by float64"),
        (lambda: store.select(3), "select takes a slice"),
        (lambda: store.select(slice(0.5)), "slice of whole numbers"),
        (lambda: store.select([]).split(0.5, 0.5), "no rows to split"),
        (lambda: store.split(0.5, 0.5, stratify=True), "each of the 600 rows, not True"),
        (lambda: store.select(store["x"] > 0), r"shape \(600, 2\)"),
        (lambda: store["r"] == 1, "compare its lengths"),
        (lambda: store["n"] == "1", "'n' is int64, unlike '1'"),
        (lambda: store["text"] == 1, "'text' is text, unlike 1"),
        (lambda: store["day"] > "May", "not a date"),
        (lambda: store["bird"] < "owl", "have no order"),
        (lambda: store["n"].lengths(), "one length"),
        (lambda: store.series("shop"), "series 'shop' is no field or column"),
        (lambda: store.series("x"), "needs one value a row"),
        (lambda: store.series(N[1:]), "each of the 600 rows"),
        (lambda: store.series(np.array(["a", None] * 300)), "have no order"),
        (lambda: store.series("y", sort="gaps"), "sort='gaps' is missing in row 8"),
        (lambda: store.series("y", sort="bird"), "sort='bird' is missing in row 2"),
        (lambda: store.series("y").windows(2, stride=2).split(0.5, 0.5, by="source"), "span sources"),
        (lambda: store.select(N % 2 == 0).windows(2, stride=1), "series joins rows"),
        (lambda: store.split(0.5, 0.5, stratify=N == 4), "the class True has 1 row, too few"),
        (lambda: store.split(0.5, 0.5, stratify="y", stable=True), "cannot stratify"),
        (lambda: store.split(0.5, 0.5, by="time", groups="y"), "nothing at random"),
        (lambda: store.split(0.5, 0.5, by="source", groups="y"), "takes no groups="),
        (lambda: store.split(0.4, 0.3, 0.3, groups="y"), "has 2 values"),
        (lambda: repeated.split(0.5, 0.5), "would leak"),
        (lambda: repeated.split(0.5, 0.5, by="order"), "would leak"),
        (lambda: repeated.split(0.5, 0.5, groups=[0, 0, 1, 1]), "would leak"),
        (lambda: overlapping.split(0.5, 0.5, groups="patient"), "would leak"),
        (lambda: overlapping.split(0.5, 0.5, groups="bird"), "changes within a window"),
        (lambda: store.select(N[::-1]).split(0.5, 0.5, by="time"), "out of their order"),
        (lambda: store.windows(4, stride=1, take={"n": slice(4, None)}), "some of a window's 4 steps"),
        (lambda: store.windows(4, stride=1, take={"n": 4}), "some of a window's 4 steps"),
        (lambda: store.windows(4, stride=1, take={"n": 0}, last="n"), "both name 'n'"),
        (lambda: store.windows(4, stride=1, pad_start=4), "less than the length"),
        (lambda: store["x"].stats(axis=0), "among the last 1 of 'x'"),
        (lambda: store.windows(4, stride=1, take=["n"]), "takes a dict"),
        (lambda: store.windows(2, stride=1, pad_end=True).windows(2, stride=1, pad_end=True), "one already"),
    ]:
        with pytest.raises(h5pack.UsageError, match=message):
            call()
