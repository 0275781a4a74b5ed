"""Times that users give, against stored times of another unit."""

import operator
import warnings
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import h5pack
from h5pack.errors import UsageError

COMPARISONS = operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt


def store_of(tmp_path, times):
    with h5pack.Writer(tmp_path / "times.h5") as writer:
        writer.extend({"t": times})
    return h5pack.open(tmp_path / "times.h5")


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize("day", ["9999-12-31", "2608-08-21", "1500-01-01", "2024-02-01"])
@pytest.mark.parametrize("stored_in_days", [False, True])
def test_days_beyond_the_range_of_nanoseconds_compare_rightly(tmp_path, compare, day, stored_in_days):
    near, far = np.array(["1700-01-01", "2024-02-01", "2200-01-01", "NaT"], "M8[D]"), np.datetime64(day)
    if stored_in_days:
        found = compare(store_of(tmp_path, np.full(4, far))["t"], near.astype("M8[ns]"))
        assert found.tolist() == compare(far, near).tolist()
    else:
        found = compare(store_of(tmp_path, near.astype("M8[ns]"))["t"], day)
        assert found.tolist() == compare(near, far).tolist()


def test_a_far_time_does_not_wrap_round_in_a_split_or_isin(tmp_path):
    store = store_of(tmp_path, np.array(["2024-01-01", "9999-12-31", "2024-03-01"], "M8[D]"))
    cut = np.datetime64("2024-03-01", "ns")
    assert [part.stored_rows.tolist() for part in store.split(at=cut)] == [[0], [1, 2]]
    wrapped = np.datetime64("1816-03-29T05:56:08.066277376")
    assert store["t"].isin([cut, wrapped]).tolist() == [False, False, True]


@pytest.mark.parametrize("text", ["20240201", "20240201 10:00", "02/01/2024"])
def test_text_that_is_no_iso_date_is_refused_by_name(tmp_path, text):
    store = store_of(tmp_path, np.array(["2024-01-01", "2024-03-01"], "M8[D]"))
    for use in (
        lambda: store["t"] >= text,
        lambda: store["t"].isin(["2024-01-01", text]),
        lambda: store.split(at=text),
    ):
        with pytest.raises(UsageError, match=f"^'{text}' is not a date"):
            use()
    assert (store["t"] >= "2024").all()


def test_the_nanoseconds_of_pandas_count(tmp_path):
    start, step = pd.Timestamp("2024-01-01"), pd.Timedelta(1500, "ns")
    store = store_of(tmp_path, np.datetime64("2024-01-01", "ns") + 1500 * np.arange(4))
    assert (store["t"] == start + step).tolist() == [False, True, False, False]
    assert [len(part) for part in store.split(at=start + pd.Timedelta(1, "ns"))] == [1, 3]
    assert len(store.series(None, sort="t", step=step).windows(2, stride=1)) == 3


def test_durations_compare_with_objects(tmp_path):
    store = store_of(tmp_path, np.array([0, 1, 2, 3000], "m8[ns]"))
    parts = store.split(at=[pd.Timedelta(1, "ns"), timedelta(microseconds=1)], key="t")
    assert [len(part) for part in parts] == [1, 2, 1]
    assert (store["t"] == timedelta(microseconds=3)).tolist() == [False, False, False, True]
    assert (store["t"] > pd.Timedelta(1, "ns")).tolist() == [False, False, True, True]
    assert store["t"].isin([timedelta(0), pd.Timedelta(2, "ns")]).tolist() == [True, False, True, False]


@pytest.mark.parametrize("cut", ["2024-01-01T03:00+02:00", pd.Timestamp("2024-01-01 03:00+02:00")])
def test_a_time_with_a_zone_is_taken_in_utc(tmp_path, cut):
    store = store_of(tmp_path, np.datetime64("2024-01-01T00:00:00") + 3600 * np.arange(4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [len(part) for part in store.split(at=cut)] == [1, 3]
