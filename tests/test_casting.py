"""Casts change no value unless they say so. Python's exact arithmetic is the judge."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from h5pack import DataError
from h5pack.casting import CastError, cast, cast_values, conform, widen
from h5pack.schema import Coded, Field, Ragged, Text

TYPES = [np.dtype(code) for code in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]]
EDGES = [
    s * 2**n + d for n in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for s in (1, -1) for d in (-1, 0, 1)
]


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array([n for n in EDGES if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max], dtype)
    with np.errstate(over="ignore"):
        return np.array([*map(float, EDGES), 0.5, 0.1, 1e-50, 1e300, np.inf, -np.inf, np.nan]).astype(dtype)


def exactly(value):
    return Fraction(value) if math.isfinite(value) else repr(value)


@pytest.mark.parametrize("rounding", [False, True])
def test_every_pair_of_types_marks_exactly_the_changed_values(rounding):
    for source, target in product(TYPES, TYPES):
        values = edge_values(source)
        result, changed = cast(values, target, rounding=rounding)
        pairs = list(zip(values.tolist(), result.tolist(), strict=True))
        if rounding and target.kind == "f":
            expected = [math.isfinite(before) and not math.isfinite(after) for before, after in pairs]
        else:
            expected = [exactly(before) != exactly(after) for before, after in pairs]
        assert result.dtype == target
        assert ([False] * len(values) if changed is None else changed.tolist()) == expected, (source, target)


def test_complex_loses_no_imaginary_part():
    assert cast(np.array([1, 1 + 1j]), np.dtype("f8"), rounding=True)[1].tolist() == [False, True]


def test_times_neither_round_nor_overflow():
    times = np.array(["2020-01-01T00:00:00", "2020-01-01T00:00:01", "NaT", "3000-01-01"], "M8[s]")
    assert cast(times, np.dtype("M8[D]"))[1].tolist() == [False, True, False, False]
    assert cast(times, np.dtype("M8[ns]"))[1].tolist() == [False, False, False, True]


def test_a_failed_cast_names_row_and_column():
    values = np.array([[1, 2], [3, np.nan], [0.5, 4]])
    field = Field("data", "array", np.dtype("i4"), (2,), ("a", "b"))
    with pytest.raises(
        CastError, match="row 1, column 'b': a missing value does not fit int32; do"
    ) as caught:
        cast_values(values, field, rounding=True, remedy="do")
    assert caught.value.bad_rows.tolist() == [False, True, True]


def test_a_failed_cast_of_ragged_rows_names_the_row():
    values = Ragged.from_lengths(np.array([1, 2, 3, 300, 5]), [2, 0, 2, 1])
    with pytest.raises(CastError, match="row 2, column 'r': 300") as caught:
        cast_values(values, Field("r", "ragged", np.dtype("u1")), rounding=False, remedy="")
    assert caught.value.bad_rows.tolist() == [False, False, True, False]


def described(one, other):
    return widen(Field.of("f", one), Field.of("f", other)).describe()


def test_widening():
    assert described(np.zeros(1, "u1"), np.zeros(1, "i1")) == "int16"
    assert described(np.zeros((1, 2), "f4"), np.zeros((1, 2), ">i4")) == "float64 (2,)"
    assert described(np.zeros(1, "M8[D]"), np.zeros(1, "M8[ms]")) == "datetime64[ms]"
    assert described(np.zeros((1, 5, 2)), Ragged.from_lengths(np.zeros((3, 2)), [3])) == "float64 (*, 2)"
    assert described(Coded.of(["a"]), Text.of(["a"])) == "category"


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        (np.zeros((1, 2)), np.zeros((1, 3)), "--ragged"),
        (np.zeros(1), Text.of(["a"]), "text here, but float64 before"),
        (np.zeros(1, "M8[s]"), np.zeros(1, "i8"), "int64 here"),
        (np.zeros(1, "M8[s]"), np.zeros(1, "m8[s]"), "timedelta64"),
        (np.zeros(1), Ragged.from_lengths(np.zeros(3), [3]), "float64 before"),
    ],
)
def test_fields_that_cannot_be_one(one, other, words):
    with pytest.raises(DataError, match=words):
        described(one, other)


def test_conforming_changes_the_form_and_not_the_values():
    square = np.arange(4).reshape(2, 2)
    ragged = conform(square, Field("f", "ragged", np.dtype("f4")), remedy="")
    assert (ragged.values.dtype, ragged.offsets.tolist()) == ("f4", [0, 2, 4])
    assert conform(ragged, Field.of("f", square), remedy="").tolist() == square.tolist()
    assert conform(Text.of(["b", "", "b"]), Field.of("f", Coded.of([])), remedy="").codes.tolist() == [
        0,
        -1,
        0,
    ]
    with pytest.raises(CastError):
        conform(np.array([2**53 + 1]), Field.of("f", np.zeros(1)), remedy="")
