"""What cells mean, and that it does not matter where in the input they come."""

import csv
import json

import numpy as np
import plain
import pytest
from texts import columns_of, convert, refusal, write

import h5pack
from h5pack.formats import table
from h5pack.formats.csv import sample
from h5pack.formats.csv.column_types import parse_strings


def column(cells):
    return "n;x\n" + "".join(f"1;{cell}\n" for cell in cells)


def values(*cells, **flags):
    return convert(column(cells), **flags)["x"]


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a value after `LATE` rows is beyond both the sample and the first blocks."""
    monkeypatch.setattr(table, "BLOCK_BYTES", 16_384)
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 500)


LATE = 30_000


def test_numbers_are_as_python_reads_them():
    cells = [
        "+1",
        ".5",
        "5.",
        "1e3",
        "-1.5E-7",
        "inf",
        "-Infinity",
        "0.1",
        "2.2250738585072011e-308",
    ]
    assert values(*cells) == list(map(float, cells))
    assert values("\u22121.5", " 2 ") == [-1.5, 2]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3,14", "2", "1,234"], [3.14, 2, 1.234]),
        (["1.234,5", "1.000", "-2,5e3"], [1234.5, 1000, -2500]),
        (["1.234.567", "12"], [1234567, 12]),
        (['"1,234.5"', "1,000", "2"], [1234.5, 1000, 2]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["1,234,567", "1,000"], [1234567, 1000]),
        (["1\u00a0234,5", "2"], [1234.5, 2]),
        (["1'234.5"], [1234.5]),
        (["1 234,5", "12 000"], [1234.5, 12000]),
        (["(2.50)", "2.50-", "(1,234.5)", "(7)", "3"], [-2.5, -2.5, -1234.5, -7, 3]),
        (["1.234,50-", "(2,5)"], [-1234.5, -2.5]),
        (["1.0D+00", "-.25d-1"], [1, -0.025]),
        (["192.168.100.200", "192.168.100.201"], ["192.168.100.200", "192.168.100.201"]),
    ],
)
def test_a_column_settles_its_decimal_mark(cells, expected):
    assert values(*cells) == expected


@pytest.mark.parametrize("cells", [["(0.05)", "(0.1)"], ["-1.5", "(0.2)"], ["601 234 567"], ["1", "3", "2-"]])
def test_what_may_be_no_number_is_kept_as_it_is_written(cells):
    assert values(*cells, warns="kept as text") == cells


def test_an_unsettled_decimal_mark():
    assert values("1,234", "12", warns="--decimal") == ["1,234", "12"]
    assert values("1,5", "2.5", "3,5", warns="--decimal") == ["1,5", "2.5", "3,5"]
    assert values("1,5", "2.5", warns="--decimal") == ["1,5", "2.5"]
    assert values("1,234", "12", decimal=",") == [1.234, 12]
    assert values("1,234", "12", decimal=".") == [1234, 12]
    assert convert('x\n2\n0\n2\n3\n"2,2"\n', warns="--decimal")["x"][-1] == "2,2"
    assert "--decimal" in refusal(column(["1,234"]), dtype={"x": "float32"})


def test_points_between_semicolons_may_mark_thousands():
    content = "n;a\n1;10.844\n2;8.127\n"
    assert "0.csv: the points in 'a' could mark decimals or thousands; --decimal" in refusal(content)
    assert convert(content, decimal=",")["a"] == [10844, 8127]
    assert convert(content, decimal=".")["a"] == [10.844, 8.127]
    assert convert(content + "3;0.5\n")["a"] == [10.844, 8.127, 0.5]


def test_columns_follow_a_file_of_decimal_commas():
    got = convert("a;b;c\n3,14;1.234;1,234\n", warns="points in 'b' mark thousands")
    assert got == {"a": [3.14], "b": [1234], "c": [1.234]}


def test_a_shard_with_another_delimiter_has_its_own_decimal_mark():
    point, comma = "a,b\n1.5,1.234\n", "a;b\n2,5;1,234\n"
    assert convert(point, comma) == {"a": [1.5, 2.5], "b": [1.234, 1.234]}
    assert convert(comma, point) == {"a": [2.5, 1.5], "b": [1.234, 1.234]}
    assert "1.csv, line 2" in refusal(point, "a;b\n2;1,234\n")


def test_missing_values():
    words = ["", "NA", "n/a", "NaN", "NULL", "none", "#N/A", "?", "<NA>", "#DIV/0!", "#¡VALOR!"]
    assert values("1", *words) == [1] + [None] * len(words)
    assert values("2024-01-31", *words) == ["2024-01-31"] + [None] * len(words)
    assert values("US", *words) == ["US", *words]
    assert values("", "NA") == [None, None]
    assert values("1", "-999", "-999.0", "gone", na=["-999", "Gone"]) == [1, None, None, None]


@pytest.mark.parametrize(
    "cells", [["007", "12"], ["0x1F", "0x20"], ["0E8", "A12", "B7X"], ["1_000"], ["12:30"]]
)
def test_codes_are_text(cells):
    assert values(*cells) == cells


@pytest.mark.parametrize("before", [1, LATE])
def test_a_finite_spelling_never_becomes_inf(small_blocks, before):
    cells = ["120400"] * before + ["12E400"]
    assert values(*cells, warns="kept as text") == cells
    assert "too large for a float" in refusal(column(cells), dtype={"x": "float64"})


def vectors(cells, dtype):
    h5pack.convert(write(column(cells)), "out.h5", dtype={"x": dtype}, overwrite=True)
    with h5pack.open("out.h5") as store:
        assert store["x"].dtype == dtype
        return store["x"].shape, [row.tolist() for row in store["x"][:]]


def test_vectors_in_cells(small_blocks, cli):
    cells = ["[0.5, -1e2]", "[ 2.5  3.  ]", '"[inf\n 4]"']
    assert vectors(cells, "float32") == ((3, 2), [[0.5, -100], [2.5, 3], [np.inf, 4]])
    assert vectors([f"[{2**60 + 1}, 2.0]"], "int64")[1] == [[2**60 + 1, 2]]
    assert vectors(["[1, 2]"] * LATE + ["[3]", "[]", ""], "int32")[1][-4:] == [[1, 2], [3], [], []]
    assert values(*cells[:2]) == cells[:2]
    assert "--dtype x=float32" in cli("convert", "0.csv", "-o", "new.h5").stderr
    for bad, dtype in [
        ("[1 2 ... 9]", "float32"),
        ("[1e999]", "float32"),
        ("[1,,2]", "int8"),
        ("[0.5]", "int8"),
    ]:
        assert "line 3, row 1, column 'x'" in refusal(column(["[1]", bad]), dtype={"x": dtype})


def test_big_integers_are_never_rounded():
    for numbers, dtype in [([2**53 + 1, -5], np.int64), ([2**64 - 1, 5], np.uint64)]:
        assert values(*numbers) == numbers
        assert plain.read("out.h5")["x"].dtype == dtype
    for cells in [[2**64, 1], [2**63, -1], [2**53 + 1, ""], [2**53 + 1, 0.5], ["9" * 5000]]:
        assert values(*cells, warns="--dtype") == list(map(str, cells))
    assert values(2**53, 0.5) == [2**53, 0.5]


def test_booleans():
    assert values("True", "false", "TRUE", field={"x": "x"}) == [True, False, True]
    assert plain.read("out.h5")["x"].dtype == bool
    assert values("true", "") == [1, None]
    assert values("true", "maybe", "perhaps") == ["true", "maybe", "perhaps"]


def test_the_spelling_of_numbers_gives_a_field_its_type():
    for cells, dtype in [(["1", "2"], np.int64), (["1.0", "2"], np.float64), (["1", ""], np.float64)]:
        values(*cells, field={"x": "x"})
        assert plain.read("out.h5")["x"].dtype == dtype


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2024-01-31", "2024/2/1"], ["2024-01-31", "2024-02-01"]),
        (["2024-01-31T10:15", "2024-01-31"], ["2024-01-31T10:15:00", "2024-01-31T00:00:00"]),
        (
            ["2024-01-31 10:15:00Z", "2024-01-31T00:15:00+05:30"],
            ["2024-01-31T10:15:00", "2024-01-30T18:45:00"],
        ),
        (["2024-01-31 10:15:00.25"], ["2024-01-31T10:15:00.250000"]),
        (["1969-12-31 23:59:59.123456789"], ["1969-12-31T23:59:59.123456789"]),
        (["31/01/2024", "01/02/2024"], ["2024-01-31", "2024-02-01"]),
        (["1/31/2024 12:05 AM", "1/2/2024 1:05 PM"], ["2024-01-31T00:05:00", "2024-01-02T13:05:00"]),
        (["31.01.2024", "1 Feb 2024", "March 3, 2024"], ["2024-01-31", "2024-02-01", "2024-03-03"]),
        (["2024-02-30"], ["2024-02-30"]),
    ],
)
def test_dates(cells, expected):
    assert values(*cells) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("01.02.2024", "2024-02-01"),
        ("1/2/2024 10:30", "2024-02-01T10:30:00"),
        ("1/2/2024 1:30:05 PM", "2024-02-01T13:30:05"),
        ("01-02-2024T10:30:05.25+01:00", "2024-02-01T09:30:05.250000"),
    ],
)
def test_the_suggested_date_format_reads_the_dates(cell, expected):
    with pytest.warns(h5pack.H5packWarning, match="such as") as caught:
        h5pack.convert(write(column([cell])), "doubt.h5")
    suggested = str(caught[0].message).partition("such as ")[2].strip("'\"")
    assert values(cell, date_format=suggested) == [expected]


def test_dates_in_doubt():
    assert values("01/02/2024", warns="--date-format") == ["01/02/2024"]
    assert values("13/01/2024", "01/13/2024", warns="--date-format") == ["13/01/2024", "01/13/2024"]
    assert values("1/2/24", warns="--date-format") == ["1/2/24"]
    assert values("01/02/2024", date_format="%m/%d/%Y") == ["2024-01-02"]
    assert values("13/02/2024", date_format="%m/%d/%Y", warns="--date-format") == ["13/02/2024"]
    assert values("20240131", date_format="%Y%m%d") == ["2024-01-31"]
    mixed = ["2024-01-31 11:00+01", "2024-01-31 10:00"]
    assert values(*mixed, warns="--dtype x=datetime") == mixed
    assert values(*mixed, dtype={"x": "datetime"}, warns="count as UTC") == ["2024-01-31T10:00:00"] * 2


@pytest.mark.parametrize(
    ("usual", "odd", "warns"),
    [
        ("1", "0.5", None),
        ("1", "", None),
        ("1", "007", None),
        ("1", "3,14", None),
        ("1", str(2**60 + 1), None),
        ("1", str(2**63), None),
        ("-1", str(2**63), "kept as text"),
        ("0.5", str(2**60 + 1), "kept as text"),
        (str(2**60 + 1), "", "kept as text"),
        ("NA", "5", None),
        ("NA", "word", None),
        ("", "2024-01-31", None),
        ("", "true", None),
        ("1,234", "1,5", None),
        ("1,234", "1.5", None),
        ("1.5", "1,234", None),
        ("1", "1,234", "--decimal"),
        ("01/02/2024", "13/02/2024", None),
        ("01/02/2024", "02/13/2024", None),
        ("2024-01-31", "2024-01-31 10:00:00.5", None),
    ],
)
def test_a_late_value_gives_the_same_store_as_an_early_one(small_blocks, usual, odd, warns):
    early = values(odd, *[usual] * LATE, field={"x": "x"}, warns=warns)
    fields = plain.manifest("out.h5")["fields"]
    assert values(*[usual] * LATE, odd, field={"x": "x"}, warns=warns) == early[1:] + early[:1]
    assert plain.manifest("out.h5")["fields"] == fields


@pytest.mark.parametrize(
    ("usual", "odd", "dtype"),
    [
        ("1", "007", "text"),
        ("1", str(2**60 + 1), "int64"),
        ("", "word", "text"),
        ("", "2024-01-31", "datetime"),
    ],
)
def test_a_late_value_in_a_pipe_names_the_flag_that_helps(cli, usual, odd, dtype):
    data = ("n;x\n" + f"{'w' * 200};{usual}\n" * 11_000 + f"w;{odd}\n").encode()
    said = cli("convert", "-", "-o", "out.h5", stdin=data, code=1).stderr
    assert "line 11002, row 11000, column 'x'" in said
    assert f"--dtype x={dtype}" in said
    cli("convert", "-", "-o", "out.h5", "--dtype", f"x={dtype}", stdin=data)
    assert str(columns_of("out.h5")["x"][-1]).startswith(odd)


def test_a_pipe_warns_of_unsettled_columns(cli):
    said = cli("convert", "-", "-o", "out.h5", stdin=b"x;on\n1,234;01/02/2024\n").stderr
    assert "--decimal" in said
    assert "--date-format" in said
    assert columns_of("out.h5") == {"x": ["1,234"], "on": ["01/02/2024"]}


@pytest.mark.parametrize("before", [0, 150, LATE])
def test_stray_text_among_numbers(small_blocks, before):
    content = column(["1.5"] * before + ["oops"] + ["2.5"] * 150)
    said = refusal(content)
    assert f"0.csv, line {before + 2}, row {before}, column 'x': 'oops' is not a number" in said
    assert all(flag in said for flag in ("--na", "--dtype", "--on-error"))
    assert convert(content, na="oops")["x"][before] is None
    assert convert(content, dtype={"x": "text"})["x"][before] == "oops"
    assert convert(content, on_error="skip-row", warns="oops")["x"] == [1.5] * before + [2.5] * 150
    assert convert(content, drop="x") == {"n": [1] * (before + 151)}


def test_with_fewer_numbers_a_column_is_text():
    assert values("1", "2", "oops", warns="most cells are numbers, but not 'oops'") == ["1", "2", "oops"]
    assert values("1", "a", "b") == ["1", "a", "b"]
    assert values("12.5 cm", warns="signs or units") == ["12.5 cm"]
    assert values("$1.50", "$2", warns="signs or units") == ["$1.50", "$2"]


def test_the_sample_spans_files():
    assert "1.csv, line 2" in refusal(column(["1"] * 200), column(["oops"]))
    assert convert(column(["1"]), column(["a", "b"]))["x"] == ["1", "a", "b"]


def test_declared_types():
    assert values("007", 2**60 + 1, dtype={"x": "float64"}) == [7, float(2**60)]
    assert values("007", f"{2**60 + 1}.0", dtype={"x": "int64"}) == [7, 2**60 + 1]
    assert values("1.0", "NA", dtype={"x": "category"}) == ["1.0", "NA"]
    assert "line 3" in refusal(column([2**60, 0.5]), dtype={"x": "int64"})
    assert "--date-format" in refusal(column(["01/02/2024"]), dtype={"x": "datetime"})


def test_parse_strings():
    assert parse_strings(["1", str(2**60 + 1)], "x", times=False).tolist() == [1, 2**60 + 1]
    assert np.array_equal(parse_strings(["1.5", ""], "x", times=False), [1.5, np.nan], equal_nan=True)
    assert str(parse_strings(["2024-01-31"], "x", times=True)[0]) == "2024-01-31"
    assert parse_strings(["[1.5, 2]", "[3, 4]"], "x", times=False).tolist() == [[1.5, 2], [3, 4]]
    assert parse_strings([f"[{2**60 + 1}]", "[]"], "x", times=False).values.tolist() == [2**60 + 1]
    with pytest.raises(h5pack.DataError, match="row 2, column 'x': 'no'"):
        parse_strings(["1", "1", "no"], "x", times=False)


@pytest.mark.filterwarnings("ignore::h5pack.H5packWarning")
def test_csv_spectrum(public):
    for path in (public / "csv-spectrum/csvs").iterdir():
        rows = json.loads((public / "csv-spectrum/json" / f"{path.stem}.json").read_bytes())
        h5pack.convert(path, "out.h5", dtype={"*": "text"}, overwrite=True)
        assert columns_of("out.h5") == {name: [row[name] for row in rows] for name in rows[0]}, path


@pytest.mark.parametrize(
    ("name", "numbers", "dates"),
    [
        ("readr/challenge.csv", 1, 1),
        ("readr/eol-cr.csv", 1, 0),
        ("palmerpenguins/penguins_raw.csv", 7, 1),
        ("country-codes/country-codes.csv", None, 0),
        ("vega-datasets/airports.csv", 2, 0),
        ("vega-datasets/seattle-weather.csv", 4, 1),
        ("vega-datasets/unemployment.tsv", 2, 0),
        ("nab/nyc_taxi.csv", 1, 1),
    ],
)
@pytest.mark.filterwarnings("ignore::h5pack.H5packWarning")
def test_public_files(public, name, numbers, dates):
    h5pack.convert(public / name, "out.h5")
    fields, got = plain.read("out.h5"), columns_of("out.h5")
    times = [key for key, values in fields.items() if getattr(values, "dtype", np.dtype(int)).kind == "M"]
    assert numbers in (None, fields["data"].shape[1])
    assert len(times) == dates
    with open(public / name, newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter="\t" if name.endswith("tsv") else ",")
    for key, cells in zip(header, zip(*rows, strict=True), strict=True):
        if key in fields and key not in times:
            assert got[key] == list(cells)
        else:
            read = (lambda cell: cell.replace(" ", "T")) if key in times else float
            assert got[key] == [None if cell.strip() in ("", "NA") else read(cell) for cell in cells]
