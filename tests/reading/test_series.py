"""Series with steps and several keys, and splits in time."""

from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import h5pack

START = np.datetime64("2025-03-01T00", "s")
HOUR = np.timedelta64(1, "h")


@pytest.fixture(scope="module")
def frame():
    """Three days of two items in three shops, in no order. A tenth of the hours is absent."""
    index = pd.MultiIndex.from_product([["a", "b", "c"], [7, 9], range(72)], names=["shop", "item", "hour"])
    rows = index.to_frame(index=False).sample(frac=0.9, random_state=0, ignore_index=True)
    return rows.assign(ts=START + rows["hour"].to_numpy() * HOUR, tenths=rows["hour"] / 10, n=rows.index)


@pytest.fixture(scope="module")
def store(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("series") / "a.h5"
    with h5pack.Writer(path) as writer:
        writer.extend({name: frame[name].to_numpy() for name in frame} | {"shop": frame["shop"].tolist()})
    with h5pack.open(path) as store:
        yield store


def write(**sources):
    with h5pack.Writer("a.h5", overwrite=True) as writer:
        for name, rows in sources.items():
            writer.extend(rows, source=name)
    return h5pack.open("a.h5")


def whole_windows(frame, length):
    """The rows of every run of so many hours of one item in one shop."""
    found = []
    for _, rows in frame.sort_values("hour").groupby(["shop", "item"]):
        hours, n = rows["hour"].tolist(), rows["n"].tolist()
        starts = range(len(n) - length + 1)
        found += [n[k : k + length] for k in starts if hours[k + length - 1] - hours[k] == length - 1]
    return found


@pytest.mark.parametrize(
    ("sort", "step"),
    [
        ("ts", step)
        for step in ("1h", "h", "60min", "90 minutes", HOUR, timedelta(hours=1), pd.Timedelta("1h"))
    ]
    + [("hour", 1), ("tenths", 0.1)],
)
def test_no_window_spans_a_gap_longer_than_the_step(store, frame, sort, step):
    for view, rows in [(store, frame), (store.select(store["hour"] != 30), frame[frame["hour"] != 30])]:
        windows = view.series(["shop", "item"], sort=sort, step=step).windows(4, stride=1)
        assert windows["n"][:].tolist() == whole_windows(rows, 4)


def test_a_series_of_all_rows_and_steps_of_months():
    months = np.array(["2024-03-31", "2024-01-31", "2024-02-29", "2024-05-31", "2024-06-30"], "M8[D]")
    series = write(a={"ts": months, "n": np.arange(5)}).series(None, sort="ts", step="1M")
    for across in (False, True):
        assert series.windows(2, stride=1, across_sources=across)["n"][:].tolist() == [[1, 2], [2, 0], [3, 4]]
    assert [part["n"][:].tolist() for part in series.split(0.6, 0.4, by="time")] == [[1, 2, 0], [3, 4]]


def test_windows_refuse_a_series_that_lost_rows_in_its_middle(store):
    keys, hour = ["shop", "item"], store["hour"][:]
    for view in (store.select(hour != 30), store.split(0.9, 0.1)[0]):
        for key, sort in [(keys, "ts"), ("shop", None), (view["item"][:], "ts"), (keys, view["hour"][:])]:
            with pytest.raises(h5pack.UsageError, match='step="any"'):
                view.series(key, sort=sort).windows(2, stride=1)
        assert len(view.series(keys, sort="ts", step="any").windows(2, stride=1)) == len(view) - 6
    for view in (
        store.select((hour > 9) & (hour < 50)),
        store.split(0.6, 0.4, groups="shop")[0],
        store.split(at="2025-03-02")[1],
        store.select(slice(None, None, -1)),
    ):
        assert len(view.series(keys, sort="ts").windows(2, stride=1)) > len(view) - 7
    later = store.select(hour > 9)
    assert len(later.series(later["item"][:], sort="ts").windows(2, stride=1)) == len(later) - 2


@pytest.mark.parametrize(
    ("key", "at"),
    [
        ("ts", ["2025-03-02", "2025-03-02 12:00"]),
        (None, [date(2025, 3, 2), datetime(2025, 3, 2, 12)]),
        ("ts", pd.to_datetime(["2025-03-02 00:00", "2025-03-02 12:00"])),
        ("hour", (24, 35.5)),
    ],
)
def test_a_split_at_times_leaves_out_the_windows_that_span_them(store, frame, key, at):
    periods = [frame[frame["hour"].between(*hours)] for hours in [(0, 23), (24, 35), (36, 71)]]
    series = store.series(["shop", "item"], sort="ts", step="1h")
    windows = series.windows(4, stride=1, last="ts", take={"hour": 0})
    for rows, plain, before, after in zip(
        periods, *(view.split(at=at, key=key) for view in (store, series, windows)), strict=True
    ):
        assert plain["n"][:].tolist() == rows["n"].tolist()
        assert (
            before.windows(4, stride=1)["n"][:].tolist() == after["n"][:].tolist() == whole_windows(rows, 4)
        )


def test_a_split_at_a_date_that_is_kept_as_text():
    store = write(a={"day": ["2025-03-10", "2025-03-09"], "code": ["20250310", "20250309"]})
    assert [part.stored_rows.tolist() for part in store.split(at="2025-03-10", key="day")] == [[1], [0]]
    with pytest.raises(h5pack.UsageError, match="not dates"):
        store.split(at="2025-03-10", key="code")


def test_a_split_by_time_never_trains_on_the_future():
    day = START + np.arange(20) * HOUR
    for sources in (
        {"monday": {"ts": day}, "tuesday": {"ts": day + 24 * HOUR}},
        {"newest_first": {"ts": day[::-1]}},
    ):
        with write(**sources) as store:
            with pytest.raises(h5pack.UsageError, match=r'split\(at=..., key="ts"\)'):
                store.split(0.8, 0.2, by="time")
            past, future = store.series(None, sort="ts").split(0.8, 0.2, by="time")
            assert past["ts"][:].max() < future["ts"][:].min()
    born = START - np.arange(20) * HOUR
    sensors = write(north={"born": born, "ts": day}, south={"born": born[2:], "ts": day[2:]})
    assert list(map(len, sensors.split(0.5, 0.5, by="time"))) == [19, 19]


def test_a_skipped_row_does_not_divide_a_split_by_time():
    with open("a.csv", "w") as file:
        file.write("n,v\n" + "".join(f"{n},0{',0' * (n == 10)}\n" for n in range(21)))
    with pytest.warns(h5pack.H5packWarning, match="skipped"):
        h5pack.convert("a.csv", "a.h5", on_error="skip-row")
    assert h5pack.open("a.h5").split(0.8, 0.2, by="time")[1]["n"][:].tolist() == [17, 18, 19, 20]


def test_refusals(store):
    windows = store.series("shop", sort="ts").windows(3, stride=1)
    for call, message in [
        (lambda: store.series("shop", step=1), "name that key in sort="),
        (lambda: store.series("shop", sort="ts", step=1), 'such as step="1h"'),
        (lambda: store.series("shop", sort="hour", step="1h"), "such as step=1"),
        (lambda: store.series("item", sort="shop", step=1), "holds names"),
        (lambda: store.series("shop", sort="ts", step="soon"), "step= takes"),
        (lambda: store.series("shop", sort="hour", step=0), "step= takes"),
        (lambda: store.series(["shop", "itme"]), "'itme' is no field"),
        (lambda: store.split(0.5, 0.5, at=3), "no fractions"),
        (lambda: store.split(0.5, 0.5, key="ts"), "goes with at="),
        (lambda: store.split(at=3), "not a date"),
        (lambda: store.split(at="2025-03-02", key="hour"), "unlike at="),
        (lambda: store.split(at=[5, 3], key="hour"), "must ascend"),
        (lambda: store.split(at="2030-01-01"), "from 2030-01-01 on"),
        (lambda: store.split(at=1, key=np.full(len(store), np.nan)), "missing in row 0"),
        (lambda: windows.split(at=30, key=windows["hour"][:, 0]), "would leak"),
        (lambda: write(a={"n": np.arange(3)}).split(at=1), "needs key="),
    ]:
        with pytest.raises(h5pack.UsageError, match=message):
            call()
