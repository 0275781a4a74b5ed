"""`h5pack.convert` writes any view as a store of its own."""

import numpy as np
import pytest

import h5pack

N = np.arange(120)
VIEWS = {
    "store": lambda store: store,
    "mask": lambda store: store.select(store["bird"] == "owl"),
    "repeats": lambda store: store.select([7, 3, 7, -1]),
    "reversed": lambda store: store.select(slice(None, None, -3)),
    "stratified": lambda store: store.split(0.7, 0.3, stratify="bird")[1],
    "series": lambda store: store.series("bird", sort="day"),
    "future": lambda store: store.series("bird", sort="day").split(0.7, 0.3, by="time")[1],
}
WINDOWS = {
    "plain": {},
    "take": {"take": {"x": slice(2), "n": slice(2, None), "day": 0}},
    "padded": {"pad_end": True},
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("sources") / "a.h5"
    with h5pack.Writer(path, dtype={"bird": "category"}, ragged=["r"]) as writer:
        rows = {"n": N, "x": np.outer(N, [1, 2]).astype(np.float32), "day": (-N).astype("M8[D]")}
        rows |= {"bird": [["wren", "owl", "kite", ""][n % 4] for n in N], "text": [f"t{n}" for n in N]}
        writer.extend(rows | {"r": [np.arange(n % 4) for n in N]})
    with h5pack.open(path) as store:
        yield store


def values(field):
    return [np.asarray(row).tolist() for row in field[:]]


def assert_converts(view):
    h5pack.convert(view, "b.h5")
    with h5pack.open("b.h5") as made:
        assert made.fields == view.fields
        for name in view.fields:
            assert (made[name].shape, made[name].dtype) == (view[name].shape, view[name].dtype), name
            assert values(made[name]) == values(view[name]), name
            assert made[name].categories == view[name].categories


@pytest.mark.parametrize("kind", VIEWS)
def test_rows(store, kind):
    assert_converts(VIEWS[kind](store))


@pytest.mark.parametrize("kind", WINDOWS)
def test_windows(store, kind):
    assert_converts(store.series("bird").windows(4, stride=3, last=["text", "r", "bird"], **WINDOWS[kind]))


def test_windows_of_what_a_row_holds_once_give_a_field_for_each_step(store):
    h5pack.convert(store.windows(2, stride=3), "b.h5")
    with h5pack.open("b.h5") as made:
        for name in ("bird", "text", "r"):
            for step in range(2):
                own, every_third = made[f"{name}_{step}"], store.select(slice(step, None, 3))[name]
                assert (values(own), own.categories) == (values(every_third), every_third.categories)


def windows_of(store):
    return store.windows(3, stride=1)["n"][:].tolist()


@pytest.mark.parametrize("block_bytes", [1, 700, 1 << 20])
@pytest.mark.parametrize(
    "options", [{}, {"transform": lambda fields, path: fields}], ids=["plain", "transform"]
)
def test_segments_survive_saving_converting_and_merging(store, block_bytes, options, monkeypatch):
    monkeypatch.setattr("h5pack.ingest.stores.BLOCK_BYTES", block_bytes)
    monkeypatch.setattr("h5pack.ingest.stores._COPY_BYTES", block_bytes)
    view = store.select(N != 50).series("bird", sort="n", step=4)
    h5pack.convert(view, "b.h5", **options)
    h5pack.convert("b.h5", "c.h5", compression="gzip", **options)
    h5pack.merge(["c.h5"], "d.h5")
    for path in ("b.h5", "c.h5", "d.h5"):
        with h5pack.open(path) as made:
            assert windows_of(made) == windows_of(view) and len(windows_of(view)) == 119 - 5 * 2
            assert made.locate(slice(None)).row.tolist() == list(range(119))


def test_a_copy_of_rows_in_no_sequence_gives_no_windows(store):
    h5pack.convert(store, "shuffled.h5", shuffle=True)
    for source in ("shuffled.h5", store.split(0.9, 0.1)[0], store.select(N != 50).series("bird", sort="n")):
        h5pack.convert(source, "b.h5", overwrite=True)
        with h5pack.open("b.h5") as made, pytest.raises(h5pack.UsageError, match="no window"):
            windows_of(made)
