"""Random chains of views against a plain model, which lists the stored rows under every row."""

import pickle
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pytest

import h5pack
from h5pack.reading import keys, rowmaps

ROWS, EDGES = 240, [0, 70, 73, 150, 240]
SOURCE = np.searchsorted(EDGES, np.arange(ROWS), side="right") - 1


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Every value is a function of its row's number."""
    path = tmp_path_factory.mktemp("chains") / "a.h5"
    with h5pack.Writer(path, ragged=["r"], chunk_rows=16) as writer:
        for source, (start, stop) in enumerate(pairwise(EDGES)):
            n = np.arange(start, stop)
            ragged = [[k] * (1 + k % 3) for k in n]
            writer.extend({"n": n, "m": n, "t": list(map(str, n)), "r": ragged}, source=f"s{source}")
    with h5pack.open(path) as store:
        yield store


@dataclass(frozen=True)
class Model:
    #: The stored rows behind each field, and those that a row covers whatever `take` leaves out.
    fields: dict
    covered: np.ndarray
    #: Neighbours are in one segment, in one run without gaps, or in one timeline if their numbers are equal.
    segment: np.ndarray | None
    join: np.ndarray | None
    timeline: np.ndarray | None

    def __len__(self):
        return len(self.covered)

    def take(self, rows):
        def cut(ids):
            if ids is not None:
                return np.cumsum((np.diff(rows, prepend=-9) != 1) | (np.diff(ids[rows], prepend=-9) != 0))

        in_order = self.timeline is not None and (np.diff(rows) >= 0).all()
        fields = {name: each[rows] for name, each in self.fields.items()}
        timeline = self.timeline[rows] if in_order else None
        return Model(fields, self.covered[rows], cut(self.segment), cut(self.join), timeline)


def runs(ids):
    return np.split(np.arange(len(ids)), np.flatnonzero(np.diff(ids)) + 1)


def select(view, model, random):
    size = len(model)
    index = [
        random.random(size) < 0.9,
        slice(*sorted(random.integers(size + 1, size=2)), random.choice([1, 1, 2])),
        slice(None, None, -1),
        np.sort(random.integers(size, size=size)),
        np.roll(np.arange(-size, 0), random.integers(size)),
        np.tile(np.arange(size // 2), 2),
    ][random.integers(6)]
    chosen = model.take(np.arange(size)[index])
    if isinstance(index, slice) and index.step == -1:
        chosen = replace(chosen, timeline=None)
    return view.select(index), chosen


def series(view, model, random):
    key, times = random.integers(3, size=len(model)) * 7, random.integers(40, size=len(model))
    sort = times if random.integers(2) else None
    rows = np.lexsort((key,) if sort is None else (sort, key))
    arranged = replace(model.take(rows), segment=key[rows], join=np.zeros(len(rows), int), timeline=key[rows])
    return view.series(key, sort=sort, step="any"), arranged


def windows(view, model, random):
    length, stride = random.integers(1, 5, size=2).tolist()
    across, pad_end = random.random() < 0.3, random.random() < 0.3 and "padding" not in model.fields
    step = [slice(None), slice(length // 2, None), slice(None, None, -2), -1, 0][random.integers(5)]
    before = int(random.integers(length)) if random.random() < 0.4 and "padding" not in model.fields else 0
    options = {"across_sources": across, "pad_start": before, "pad_end": pad_end, "take": {"m": step}}
    ids = model.join if across else model.segment
    found = [
        (number, start, run[0], run[-1])
        for number, run in enumerate(runs(ids) if ids is not None else ())
        for start in range(run[0] - before, run[-1] + 1 - (0 if pad_end else length - 1), stride)
    ]
    if not found:
        with pytest.raises(h5pack.UsageError, match=r"no window|not in sequence"):
            view.windows(length, stride=stride, **options)
        return view, model
    segment, starts, firsts, lasts = np.array(found).T
    wanted = starts[:, None] + np.arange(length)
    rows = wanted.clip(firsts[:, None], lasts[:, None])
    starts = rows[:, 0]
    fields = {name: each[rows[:, step] if name == "m" else rows] for name, each in model.fields.items()}
    if pad_end or before:
        fields["padding"] = wanted != rows
    timeline = None if model.timeline is None else model.timeline[starts]
    made = Model(fields, model.covered[rows], segment, model.join[starts], timeline)
    return view.windows(length, stride=stride, **options), made


def split(view, model, random):
    """The model does not know which rows are drawn, so it finds them, and checks what a split promises."""
    size = len(model)
    groups, classes = np.arange(size) // 5, np.arange(size) % 2
    options = [
        {},
        {"stratify": classes},
        {"stable": True},
        {"groups": groups},
        {"groups": groups, "stable": True},
        {"by": "source"},
        {"by": "order"},
        {"by": "time"},
    ][random.integers(8)]
    by, overlaps = options.get("by"), len(np.unique(model.covered)) < model.covered.size
    try:
        parts = view.split(0.6, 0.4, seed=int(random.integers(9)), **options)
    except h5pack.UsageError:
        assert by in ("source", "time") or overlaps or view._view.overlaps or size < 50
        return view, model
    rows = [part._view._map[np.arange(len(part))] for part in parts]
    assert not np.intersect1d(*(model.covered[each] for each in rows)).size
    assert all((np.diff(each) > 0).all() for each in rows)
    if not view._view.overlaps or by not in ("order", "time"):
        assert sorted(np.concatenate(rows)) == list(range(size))
    if by in ("order", "time"):
        lines = runs(model.timeline) if by == "time" else [np.arange(size)]
        early = np.concatenate([line[: round(0.6 * len(line))] for line in lines])
        assert np.isin(rows[0], early).all() and not np.isin(rows[1], early).any()
    elif by == "source":
        assert not np.intersect1d(*(SOURCE[model.covered[each]] for each in rows)).size
    elif "groups" in options:
        assert not np.intersect1d(*(groups[each] for each in rows)).size
    elif "stratify" in options:
        assert (abs(np.bincount(classes[rows[0]]) - 0.6 * np.bincount(classes)) <= 0.5).all()
    chosen = random.integers(2)
    part = model.take(rows[chosen])
    if by is None and "groups" not in options:
        part = replace(part, segment=None, join=None)
    return parts[chosen], part


def check(view, model, random):
    assert len(view) == len(model) and set(view.fields) == set(model.fields)
    n = model.fields["n"]
    for index in (slice(None), slice(len(n) // 3, None), random.integers(len(n), size=7) if len(n) else []):
        batch = view[index]
        for name in model.fields.keys() - {"t", "r"}:
            assert view[name].shape == model.fields[name].shape
            assert np.array_equal(batch[name], model.fields[name][index]), name
        assert np.array_equal(batch["t"], n[index].astype(str))
    assert np.array_equal(view["r"].lengths(), 1 + n % 3)
    assert np.array_equal(view["m"] > 100, model.fields["m"] > 100)
    if not len(n):
        assert view.sources == [] and list(view.batches(3, shuffle=True, epoch=0, pad=0)) == []
        return
    first = model.covered.reshape(len(n), -1)[:, 0]
    assert np.array_equal(view.stored_rows, first)
    sources, rows = pickle.loads(pickle.dumps(view)).locate(slice(None))
    assert sources.tolist() == [f"s{each}" for each in SOURCE[first]]
    assert np.array_equal(rows, first - np.take(EDGES, SOURCE[first]))
    assert view.sources == [f"s{each}" for each in np.unique(SOURCE[model.covered])]
    assert view["n"].stats().mean == pytest.approx(n.mean())
    assert np.array_equal(np.stack(view.to_pandas(slice(5))["n"]), n[:5])
    shuffle, seen = [False, True, "blocks"][random.integers(3)], []
    for batch, rows in view.batches(9, shuffle=shuffle, epoch=0, pad=-1, with_index=True):
        lengths = 1 + n[rows, ..., None] % 3
        assert np.array_equal(
            batch["r"], np.where(np.arange(lengths.max()) < lengths, n[rows, ..., None], -1)
        )
        assert np.array_equal(batch["r.length"], lengths[..., 0])
        assert np.array_equal(batch["m"], model.fields["m"][rows])
        seen += rows.tolist()
    assert sorted(seen) == list(range(len(n)))


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_views_agree_with_numpy(store, seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(rowmaps, "_STEP_ROWS", 37)
        monkeypatch.setattr(keys, "_BLOCK_BYTES", 200)
        monkeypatch.setattr("h5pack.reading.series._SORT_ROWS", 50)
    n = np.arange(ROWS)
    for chain in range(60):
        random = np.random.default_rng([seed, chain])
        view, model = store, Model(dict.fromkeys("nmtr", n), n, SOURCE, n * 0, SOURCE)
        for _ in range(random.integers(1, 6)):
            if len(model):
                view, model = random.choice([select, series, windows, split])(view, model, random)
        check(view, model, random)
