"""However a table is saved, it gives the same store."""

import csv
import gzip
import json

import numpy as np
import pandas as pd
import plain
import pytest
from texts import columns_of, convert, refusal, write

import h5pack
from h5pack.formats import table
from h5pack.formats.csv import parser, textfile

CLEAN = "x,y,city\n1.5,2,Zürich\n-3,4.25,Oslo\n"
COLUMNS = {"x": [1.5, -3], "y": [2, 4.25], "city": ["Zürich", "Oslo"]}
NUMBERS = {"a": [1.5, 3], "b": [2, 4.5]}
UNNAMED = {"c0": [1.5, 3], "c1": [2, 4.5]}

SPELLINGS = {
    "comma": CLEAN,
    "semicolon": CLEAN.replace(",", ";"),
    "tab": CLEAN.replace(",", "\t"),
    "pipe": CLEAN.replace(",", "|"),
    "space": CLEAN.replace(",", " "),
    "lined up": "   x     y  city\n 1.5     2  Zürich \n  -3  4.25  Oslo\n",
    "two colons": CLEAN.replace(",", "::"),
    "two pipes": CLEAN.replace(",", "||"),
    "single quotes": "'x','y','city'\n1.5,2,'Zürich'\n-3,4.25,'Oslo'\n",
    "wide title": "Scan,Sample 3, Monday, 2 May\n" + CLEAN,
    "utf-32": CLEAN.encode("utf-32"),
    "padded": CLEAN.replace(",", " , "),
    "padded quotes": 'x, y, "city"\n1.5, 2, "Zürich"\n-3, 4.25, "Oslo" \n',
    "all quoted": '"x","y","city"\n"1.5","2","Zürich"\n"-3","4.25","Oslo"\n',
    "excel hint": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "no final newline": CLEAN.rstrip(),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Survey of 2024\n\n" + CLEAN,
    "title with commas": "Survey of 2024,,\n,,\n" + CLEAN,
    "title with another delimiter": "Oslo; and more; of it\n" + CLEAN,
    "keys and values": "Author,Kim\nYear,2024\n\n" + CLEAN,
    "group names": "Place,,Name\n" + CLEAN,
    "comments": '# made by "hand, 5" wide\n#\n# Source: a, b, c\n' + CLEAN,
    "percent comments": "% made by hand\n%\n% a, b, c\n%\n" + CLEAN,
    "rule": CLEAN.replace("city\n", "city\n----------\n"),
    "ruled": "=====\n" + CLEAN.replace("city\n", "city\n-----\n").replace(",", "  ") + "=====\n",
    "footer": CLEAN + "# the end\n",
    "commented header": "# " + CLEAN,
    "header with a hash": "#" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "header again": CLEAN.replace("\n-3", "\nx,y,city\n-3"),
    "header again with a bom": "\ufeff" + CLEAN.replace("\n-3", "\n\ufeffx,y,city\n-3"),
    "trailing": CLEAN.replace("\n", ",\n"),
    "trailing twice": CLEAN.replace("\n", ",,\n"),
    "trailing on data": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "trailing on the header": CLEAN.replace("\n", ",\n", 1),
    "blanks in names": CLEAN.replace("x,y,city", "x ,y ,city "),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_give_the_same_store(content):
    assert convert(content) == COLUMNS


def test_every_shard_has_its_own_dialect():
    twice = {name: values * len(SPELLINGS) for name, values in COLUMNS.items()}
    assert convert(*SPELLINGS.values()) == twice
    assert convert(*reversed(SPELLINGS.values())) == twice


def test_the_summary_says_what_was_detected(cli):
    write("Survey\na;b\n1,5;2\n".encode("utf-16"))
    said = cli("convert", "0.csv", "-o", "out.h5").stderr
    assert "semicolon-separated, UTF-16, with a header, 1 line passed over at the top, decimal comma" in said


def test_quoted_text_is_exact_at_any_size():
    texts = ["a,b", 'say "hi"', "two\r\nlines", "\n", " padded ", "NA", "#hash"] * 30_000
    with open("big.csv", "w", newline="") as file:
        csv.writer(file).writerows([("n", "text"), *enumerate(texts)])
    h5pack.convert("big.csv", "out.h5")
    assert columns_of("out.h5") == {"n": list(range(len(texts))), "text": texts}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5,2\n3,4.5\n", UNNAMED),
        ("1.5 2\n3 4.5\n", UNNAMED),
        ("# made today, by me, at home\n1.5,2\n3,4.5\n", UNNAMED),
        ("# a,b\n1.5,2\n3,4.5\n", NUMBERS),
        ("# a b\n1.5 2\n3 4.5\n", NUMBERS),
        ("# a,b\n1.5 2\n3 4.5\n", NUMBERS),
        ("1.5,2\n", {"c0": [1.5], "c1": [2]}),
        (",2\n3,4.5\n", {"c0": [None, 3], "c1": [2, 4.5]}),
        ("0,1,2\n0.5,1.0,2.5\n", {"0": [0.5], "1": [1], "2": [2.5]}),
        ("0,1,2\n3,4,5\n", {"c0": [0, 3], "c1": [1, 4], "c2": [2, 5]}),
        ("0\n1\n2\n", {"c0": [0, 1, 2]}),
        ("land,2019,2020\nPeru,5,6.5\n", {"land": ["Peru"], "2019": [5], "2020": [6.5]}),
        ("2019,2020\n5,6\n", {"2019": [5], "2020": [6]}),
        ("id,2024-01-01\n5,6\n", {"id": [5], "2024-01-01": [6]}),
        ("Peru,1952\nChad,1957\n", {"c0": ["Peru", "Chad"], "c1": [1952, 1957]}),
        ("5.1,setosa\n4.9,virginica\n", {"c0": [5.1, 4.9], "c1": ["setosa", "virginica"]}),
        ("#ff0000,1\n#00ff00,2\n", {"c0": ["#ff0000", "#00ff00"], "c1": [1, 2]}),
        ("at\n2024-01-31 10:00\n2024-02-01 11:00\n", {"at": ["2024-01-31T10:00:00", "2024-02-01T11:00:00"]}),
        ("x\n1\n\n3\n\n\n", {"x": [1, None, 3, None, None]}),
        ("x\r\n1\r\n\r\n3\r\n\r\n", {"x": [1, None, 3, None]}),
        ("x\n1\n3\n\n\n", {"x": [1, 3]}),
        ("% a b\n1.5 2\n3 4.5\n", NUMBERS),
        ("% used,n\n1.5,2\n", {"% used": [1.5], "n": [2]}),
        ('a,b\n1,2\n"",\n,\n"",""\n', {"a": [1, None], "b": [2, None]}),
        ("x\n\n2\n", {"x": [None, 2]}),
        ('x\n1\n""\n', {"x": [1, None]}),
        ("Survey\n\nx\n1\n2\n", {"x": [1, 2]}),
    ],
)
def test_headers(content, expected):
    assert convert(content) == expected


@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("units", ["s,mV", "m,m", ",mV", "-,[V]", ",-"])
def test_a_row_of_units_is_passed_over(units, rows):
    content, expected = f"t,v\n{units}\n" + "1.5,2\n" * rows, {"t": [1.5] * rows, "v": [2] * rows}
    assert convert(content, warns=f"line 2, '{units}'") == expected
    assert convert(content, header_rows=2) == expected


def test_a_shard_with_other_units_is_refused():
    first, second = "t,v\ns,mV\n1,2\n3,4\n", "t,v\ns,V\n5,6\n7,8\n"
    assert "2.csv, line 2: its units, 's,V', are not" in refusal(first, first, second)
    assert convert(first, second, header_rows=2)["v"] == [2, 4, 6, 8]
    assert convert(first, "v,t\nmV,s\n6,5\n8,7\n", warns="units")["v"] == [2, 4, 6, 8]


def test_a_sure_title_in_one_shard_hides_no_doubt_in_the_next():
    got = convert("Survey\n\na,b\n1.5,2\n", "lost\n3,4.5\n", warns="1.csv: line 1, 'lost'")
    assert got == NUMBERS


def test_the_advice_on_a_doubtful_title_works():
    content = "# note\nlost\n1.5,2\n3,4.5\n"
    assert convert(content, warns="--skip-rows 2 confirms") == convert(content, skip_rows=2)
    assert convert(content, header=False, pad_rows=True, warns="as text")["c0"] == ["lost", "1.5", "3"]


def test_bad_values_in_the_first_row_are_not_units():
    assert convert("a,b\n-,-\n1,2\n3,4\n", na="-")["a"] == [None, 1, 3]
    assert convert("s,a,b\nAda,ill,ill\nBo,1,2\nCy,3,4\n", warns="kept as text")["a"] == ["ill", "1", "3"]
    assert convert("t,v\ns,mV\n1,2\n3,4\n", header_rows=1, warns="kept as text")["v"] == ["mV", "2", "4"]


@pytest.mark.parametrize("index", [False, True, "named"])
def test_the_header_rows_of_pandas_are_joined(index):
    names = pd.MultiIndex.from_product([["left", "right"], ["low", "high"]])
    frame = pd.DataFrame(np.arange(12).reshape(3, 4) + 0.5, columns=names)
    got = convert(
        frame.rename_axis("id" if index == "named" else None).to_csv(index=bool(index)), warns="low"
    )
    assert list(got.pop("id" if index == "named" else "index", range(3))) == [0, 1, 2]
    assert got == {"_".join(name): frame[name].tolist() for name in names}


def test_header_rows_by_flag():
    assert convert("a,a\n0,1\n5,6\n", header_rows=2) == {"a_0": [5], "a_1": [6]}
    assert list(convert("Place,,Name\n" + CLEAN, header_rows=2)) == ["Place_x", "y", "Name_city"]
    assert convert("Survey\n\nt,v\ns,mV\n5,6\n", header_rows=2) == {"t": [5], "v": [6]}
    assert convert("a,b\nc,d\n", header_rows=0) == {"c0": ["a", "c"], "c1": ["b", "d"]}
    for flags in ({"header_rows": -1}, {"header_rows": 2, "header": False}):
        with pytest.raises(h5pack.UsageError, match="--header-rows"):
            convert(CLEAN, **flags)


def test_names_replace_the_header_for_every_reader():
    convert("x,y\n1.5,word\n", names="a,b")
    with h5pack.open("out.h5") as store:
        assert list(store.to_pandas().columns) == ["a", "b"]


def test_names_by_flag():
    assert convert("1.5,2\n3,4.5\n", names="a, b") == NUMBERS
    assert convert("ham,hi\nspam,buy\n", names="a,b", warns="use --header")["a"] == ["ham", "spam"]
    assert convert("x,y\nspam,buy\n", names="a,b", header=True) == {"a": ["spam"], "b": ["buy"]}
    assert convert("x,y\n1.5,2\n", "y,x\n4.5,3\n", names="a,b") == NUMBERS
    assert convert("x,y\n1.5,2\n", "u,v\n3,4.5\n", names="a,b") == NUMBERS
    assert convert("1.5\n3\n", names="a,b", pad_rows=True) == {"a": [1.5, 3], "b": [None, None]}
    assert "it has 3 columns, but --names gives 2" in refusal(CLEAN, names="a,b")
    for names in ("a,a", "a,"):
        with pytest.raises(h5pack.UsageError, match="--names"):
            convert("1,2\n", names=names)


def test_a_table_below_the_table_is_named():
    content = "t,u,v\n" + "0.5,1.5,2.5\n" * 200 + "\nsite,m\nnorth,4\n"
    assert "line 203, row 200: expected 3 cells, found 2; if another table starts here" in refusal(content)
    assert len(convert(content, on_error="skip-row", warns="line 203")["t"]) == 200


def test_doubled_marks_that_are_no_delimiter():
    assert convert("a|b|c\n1||3\n")["b"] == [None]
    assert convert("x|1||3\ny|2||4\n")["c2"] == [None, None]
    assert convert("name\nstd::map\nstd::set\n", header=True) == {"name": ["std::map", "std::set"]}
    assert convert("a<>b\n1.5<>2\n3<>4.5\n", delimiter="<>") == NUMBERS


def test_an_unsure_header_is_reported_and_flags_settle_it():
    words = "first,last\nAda,Lovelace\n"
    assert convert(words, warns="--no-header") == {"first": ["Ada"], "last": ["Lovelace"]}
    assert convert(words, header=True) == {"first": ["Ada"], "last": ["Lovelace"]}
    assert convert(words, header=False) == {"c0": ["first", "Ada"], "c1": ["last", "Lovelace"]}
    assert convert("a,yes\nb,no\nc,yes\n", warns="--header")["c0"] == ["a", "b", "c"]
    assert convert("0,1,2\n17,4,90\n", warns="--no-header") == {"0": [17], "1": [4], "2": [90]}
    assert convert("id,400,410,420\ns1,0.5,0.6,0.7\n", warns="--no-header")["410"] == [0.6]
    assert len(convert("img_01.jpg,owl\nimg_02.jpg,cat\nimg_03.jpg,dog\n", warns="--header")["c0"]) == 3
    assert convert(",400.5,401.7,402.8\n0,9,7,8\n1.5,5,6,4\n", warns="--no-header")["401.7"] == [7, 6]
    assert convert("7,8\n1,2\n", header=True) == {"7": [1], "8": [2]}


@pytest.mark.parametrize(
    "cells", [["Ada Lovelace", "Alan Turing"], ["12 Main St", "3 Oak Ave"], ["a;b", "name", "c"]]
)
def test_one_column_of_text_stays_whole(cells):
    assert convert("\n".join(["name", *cells]), header=True) == {"name": cells}


def test_flags_override_detection():
    assert convert("9,9\n8,8\na,b\n1.5,2\n3,4.5\n", skip_rows=2) == NUMBERS
    assert convert("a§b\n1.5§2\n3§4.5\n", delimiter="§") == NUMBERS
    assert convert("x\n1,5\n2,25\n", warns="--delimiter") == {"x": [1.5, 2.25]}
    assert convert("1,5\n2,25\n", decimal=",") == {"c0": [1.5, 2.25]}


@pytest.mark.parametrize("header", ["a,b", "# a,b", "# note\n# a,b", "2019,2020"])
def test_files_joined_by_cat(cli, header):
    cli("convert", "-", "-o", "out.h5", stdin=f"{header}\n1.5,2.5\n3.5,4.5\n".encode() * 3)
    assert list(columns_of("out.h5").values()) == [[1.5, 3.5] * 3, [2.5, 4.5] * 3]


@pytest.mark.parametrize(
    "content",
    [",a,b\n1,1.5,2\n2,3,4.5\n", '"a","b"\n"1",1.5,2\n"2",3,4.5\n', '"a" "b"\n"1" 1.5 2\n"2" 3 4.5\n'],
)
def test_row_labels_are_a_field_of_their_own(content):
    assert convert(content) == {**NUMBERS, "index": [1, 2]}
    assert plain.read("out.h5")["data"].shape == (2, 2)


def test_awkward_names_are_all_kept():
    got = convert("a/b,x,x,,data,m/s\n1,2,3,4,word,fast\n")
    assert list(got.items())[:4] == [("a/b", [1]), ("x", [2]), ("x_2", [3]), ("c3", [4])]
    assert list(got.values())[4:] == [["word"], ["fast"]]
    assert '"x_2": "x"' in json.dumps(plain.manifest("out.h5"))


@pytest.mark.parametrize("label", ["", "name,"])
def test_a_quarter_of_a_million_columns(label):
    values = np.random.default_rng(0).integers(0, 10**8, (3, 250_000)) / 8
    lines = [",".join(f"f{n}" for n in range(250_000)), *(",".join(map(str, row)) for row in values.tolist())]
    h5pack.convert(write("".join(f"{label}{line}\n" for line in lines)), "out.h5")
    assert np.array_equal(plain.read("out.h5")["data"], values)


def test_rows_of_the_wrong_width():
    assert "0.csv, line 4, row 1: expected 2 cells, found 3" in refusal("a,b\n1,2\n\n3,4,5\n6,7\n")
    assert "line 3, row 1: expected 2 cells, found 3" in refusal("a,b\n1,2\n3,4,\n6,7\n")
    assert "line 3, row 1: expected 2 cells, found 1; --pad-rows" in refusal("a,b\n1,2\n3\n6,7\n")
    assert "line 2, row 0: expected 3 cells, found 2" in refusal("a,b,c\n1,2\n3,4\n")
    assert "line 2, row 0: expected 2 cells, found 3" in refusal("a,b\n1,2,3\n")
    assert "line 2, row 0: expected 2 cells, found 3" in refusal("a,b\n1,2,3\n4,5,6\n")
    assert "line 1, row 0: expected 3 cells, found 2" in refusal("1,2\n3,4,5\n6,7,8\n")
    assert convert("a,b,s\n1,2,x\n3\n", pad_rows=True) == {"a": [1, 3], "b": [2, None], "s": ["x", ""]}
    assert convert("1\n2,3\n4,5,6\n", pad_rows=True)["c2"] == [None, None, 6]


@pytest.mark.parametrize("bad", ["3", "3,x"])
def test_a_skipped_row_gets_no_advice_to_skip_it(bad):
    content = "a,b\n" + "1,2\n" * 200 + bad
    assert "--on-error skip-row" in refusal(content)
    with pytest.warns(h5pack.H5packWarning, match="line 202") as caught:
        h5pack.convert(write(content), "out.h5", on_error="skip-row")
    assert "--on-error" not in str(caught[0].message)


def test_skipped_rows_end_segments():
    assert convert("a,b\n1,2\n3\n4\n5,6\n", on_error="skip-row", warns="line 3") == {"a": [1, 5], "b": [2, 6]}
    with h5pack.open("out.h5") as store:
        assert list(store.locate([0, 1])[1]) == [0, 3]


@pytest.mark.parametrize(
    "flags", [{}, {"transform": lambda fields, path: fields}], ids=["plain", "transform"]
)
@pytest.mark.parametrize("block", [50, 1 << 22])
def test_no_window_spans_a_row_of_empty_cells(flags, block, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", block)
    monkeypatch.setattr(textfile, "_HEAD_BYTES", 50)
    runs = ["".join(f"{run},{n}\n" for n in range(3)) for run in range(40)]
    assert len(convert("run,n\n" + ",\n".join(runs) + ",\n", **flags)["n"]) == 120
    with h5pack.open("out.h5") as store:
        assert store.windows(3, stride=1)["data"][:].tolist() == [
            [[run, n] for n in range(3)] for run in range(40)
        ]


def test_shards_are_matched_by_name():
    got = convert("a,b,s\n1.5,2,x\n", " S;B ;A\ny;4,5;3\n")
    assert got == {**NUMBERS, "s": ["x", "y"]}
    assert "1.csv: its columns differ from those before: it lacks 'b'" in refusal("a,b\n1,2\n", "a\n1\n")
    assert "adds 'c'" in refusal("a,b\n1,2\n", "a,b,c\n1,2,3\n")


def test_later_shards_follow_the_first():
    assert convert("1.5,2\n", "0,1\n0.5,0.25\n")["c0"] == [1.5, 0, 0.5]
    assert convert("a,b\n1.5,2\n", "3,4.5\n", warns="--header") == NUMBERS
    assert convert("a,b\n", "a,b\n1.5,2\n3,4.5\n", "", warns="no rows") == NUMBERS


def test_limits(monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(textfile, "MAX_ROW_BYTES", 1 << 20)
    monkeypatch.setattr(parser, "MAX_PADDED_CELLS", 10_000)
    assert "line 1: this row is longer than the limit of 1 MiB" in refusal("7" * (2 << 20))
    assert "line 5: this row is longer" in refusal("a,b\n1,2\n3,4\n5,6\n" + "7" * (2 << 20))
    assert "line 5: a quote opens here" in refusal('a,b\n1,2\n3,4\n5,6\n7,"' + "8\n" * (1 << 20))
    assert "too short for --pad-rows" in refusal("a," * 500 + "z\n" + "1,2\n" * 900, pad_rows=True)


def test_too_many_columns():
    assert "limit of 2,000,000 columns" in refusal("1," * 2_000_000 + "1\n")


@pytest.mark.parametrize("top", ["v\n", ""])
@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize("body", ["1.5\n2\n3\n", "1.5\n\n2\n3\n\n"])
def test_one_column_whose_lines_end_with_two_carriage_returns(top, body, copies, monkeypatch):
    clean = convert(*[top + body * 50] * copies)
    doubled = [(top + body * 50).replace("\n", "\r\r\n")] * copies
    assert convert(*doubled) == clean
    monkeypatch.setattr("h5pack.formats.table.BLOCK_BYTES", 64)
    monkeypatch.setattr("h5pack.formats.csv.textfile._HEAD_BYTES", 64)
    assert convert(*doubled) == clean
