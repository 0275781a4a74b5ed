"""Quotes guard cells or are plain text, as the program that wrote the file meant, and never hide a row."""

import csv
import io
import random
import tracemalloc

import pytest
from texts import OPTIONS, convert, jobs_of, joined, needs_extension, refusal, write

import h5pack
from h5pack.files.source import Source
from h5pack.formats import table
from h5pack.formats.csv import detection
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.reader import read_text

LATE = "".join(f"{n}\tplain\n" for n in range(20_000))


@pytest.mark.parametrize("before", ["", LATE], ids=["early", "late"])
@pytest.mark.parametrize(
    "cells",
    [
        ['"Hello', "there", 'world"', "again"],
        ['"Hello', 'world"'],
        ["first", '"Hello', "last"],
        ['5" disk', '"Big" one', '"Whole"'],
    ],
    ids=["closes later", "closes at once", "never closes", "inside cells"],
)
def test_tab_separated_lines_are_rows_whatever_their_quotes(before, cells, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 1 << 17)
    got = convert("n\ttext\n" + before + "".join(f"7\t{cell}\n" for cell in cells))
    assert got["text"] == ["plain"] * before.count("\n") + cells


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("s,n\n'a,b',1\nc,2\nd,3\n", ["a,b", "c", "d"]),
        ("s,n\n'40-49',1\n'it''s',2\n", ["40-49", "it's"]),
        ("s,n\n'tis,1\nO'Brien,2\n'so',3\nboys',4\n", ["'tis", "O'Brien", "'so'", "boys'"]),
        ("s,n\n\"'a'\",1\n\"'b'\",2\n", ["'a'", "'b'"]),
        ('s,n\n"a \\"b\\", c",1\n"d\\\\",2\n', ['a "b", c', "d\\"]),
        ('s,n\n"C:\\dir\\",1\n"D:\\\\",2\n', ["C:\\dir\\", "D:\\\\"]),
        ('s,n\n"{""a"": ""\\""""}",1\n', ['{"a": "\\""}']),
        ('s,n\n5" disk,1\n"a,b",2\n', ['5" disk', "a,b"]),
        ('s\tn\n"a\tb"\t1\n"two\nlines"\t2\n', ["a\tb", "two\nlines"]),
        ('n s\n1 "a,b"\n2 "c,d"\n', ["a,b", "c,d"]),
    ],
)
def test_the_way_of_quoting_is_detected(content, expected):
    assert convert(content)["s"] == expected


def test_backslashes_that_first_come_late(monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 1 << 17)
    got = convert("n,s\n" + '1,"plain"\n' * 20_000 + '2,"say \\"hi\\", twice"\n3,"end"\n')
    assert got["s"][-3:] == ["plain", 'say "hi", twice', "end"]


@pytest.mark.parametrize("mark", ";|\t")
def test_a_mark_inside_quotes_is_no_delimiter(mark):
    cells = [mark.join(parts) for parts in ("a12b", "c56d")]
    assert convert("".join(f'5,"{cell}"\n' for cell in cells)) == {"c0": [5, 5], "c1": cells}
    assert convert("".join(f'"{cell}"\n' for cell in cells), header=False) == {"c0": cells}


STRAY = '2,"screw\n3,hook\n4,a nail of 5"\n'


def test_a_stray_quote_among_regular_lines_is_plain_text():
    got = convert("n,s\n1,nut\n" + STRAY, warns="does not close in its row")
    assert got == {"n": [1, 2, 3, 4], "s": ["nut", '"screw', "hook", 'a nail of 5"']}


@pytest.mark.parametrize("before", [200, 30_000])
@pytest.mark.parametrize("choice", ["python", ""])
def test_a_stray_quote_among_good_ones_is_an_error(before, choice, monkeypatch):
    monkeypatch.setenv("H5PACK_PARSER", choice)
    content = "n,s\n" + '1,"nut"\n' * before + STRAY
    assert f"line {before + 2}, row {before}: a quote opens here and takes in 3 lines" in refusal(content)
    assert convert(content, quote="none")["s"][-2:] == ["hook", 'a nail of 5"']
    assert convert(content, quote='"')["s"][-1] == "screw\n3,hook\n4,a nail of 5"


def test_two_quoted_lines_that_look_like_rows_need_the_flag():
    content = 'n,s\n1,"about\n5,000 people"\n'
    assert "line 2, row 0: a quote opens here and takes in 2 lines" in refusal(content)
    assert convert(content, quote='"')["s"] == ["about\n5,000 people"]
    assert convert(content, quote="none")["n"] == [1, 5]


@pytest.mark.parametrize("rest", ["", "3,c\n", '3,"c"\n', "3,c\n" * 600_000], ids=len)
def test_a_quote_that_never_closes(rest):
    said = refusal('n,s\n1,"a,b"\n2,"b\n' + rest)
    assert "0.csv, line 3: a quote opens here and never closes" in said


def test_a_file_of_quoted_cells_that_is_cut_short():
    assert "line 4: a quote opens here" in refusal('n,s\n1,"a"\n2,"b"\n3,"c')


def test_the_flag_overrides_detection():
    assert convert('n,s\n1,"a"\n', quote="none")["s"] == ['"a"']
    assert convert("n,s\n1,~a,b~\n", quote="~")["s"] == ["a,b"]
    for flags in ({"quote": "ab"}, {"quote": "x"}, {"quote": "'", "delimiter": "'"}):
        with pytest.raises(h5pack.UsageError, match="--quote"):
            convert("n\n1\n", **flags)


def test_shards_are_quoted_each_in_its_own_way():
    shards = 'n\ts\n1\t"a\n2\tb\n', 'n\ts\n3\t"c\td"\n', "n\ts\n4\t'e'\n5\t'f'\n"
    assert convert(*shards)["s"] == ['"a', "b", "c\td", "e", "f"]
    assert convert(*shards[::-1])["s"] == ["e", "f", "c\td", '"a', "b"]


@needs_extension
@pytest.mark.parametrize("cell", ['"a,\nb, ""c"""', '"a, \\"b\\""', "'a,b'", '5" disk'])
def test_memory_does_not_grow_with_the_file(cell, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 1 << 17)

    def peak(rows):
        source = Source.local(*write("n,s\n" + f"1234567.25,{cell}\n" * rows))
        tracemalloc.start()
        with source.open() as stream:
            assert sum(job.run().rows for job in read_text(source, stream, OPTIONS, None)) == rows
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(120_000) + (1 << 20) > peak(300_000)


def random_text(rng, pieces):
    return "".join(rng.choices(pieces, k=rng.randint(1, 5)))


def test_what_any_csv_writer_wrote_comes_back(monkeypatch):
    rng = random.Random(0)
    for _ in range(400):
        monkeypatch.setattr(table, "BLOCK_BYTES", rng.choice([200, 1 << 20]))
        delimiter, mark, backslash = rng.choice(",;\t|"), rng.choice('""\''), rng.random() < 0.3
        pieces = ["word"] * 5 + [*",;|\t\n\"' \\"]
        texts = ["x" + random_text(rng, pieces) + "y" for _ in range(rng.choice([3, 30]))] + [f"a{mark}b"]
        quoting = csv.QUOTE_NONNUMERIC if backslash else rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        if mark == "'" and quoting == csv.QUOTE_MINIMAL:
            texts = [text.replace('"', "") for text in texts]
        file = io.StringIO()
        style = {"doublequote": not backslash, "escapechar": "\\" if backslash else None, "quoting": quoting}
        csv.writer(file, delimiter=delimiter, quotechar=mark, **style).writerows(
            [("n", "s"), *enumerate(texts)]
        )
        (path,) = write(file.getvalue())
        got = joined([job.run() for job in jobs_of(path, None)])
        assert got == {"n": list(range(len(texts))), "s": texts}, file.getvalue()


def test_the_quick_test_of_quotes_passes_nothing_that_the_full_one_doubts():
    rng, passed = random.Random(0), 0
    for _ in range(3000):
        dialect = Dialect(rng.choice(",\t"), width=2)
        cells = ["1", "a", '"a"', '"a"', '"', '""', '"a,b"', '"a\tb"', '"a\n', 'b"', '\\"', " "]
        rows = [dialect.delimiter.join(rng.choices(cells, k=2)) + "\n" for _ in range(rng.randint(0, 3))]
        text = "".join([f"1{dialect.delimiter}a\n", *rows]).encode()
        if detection._has_tidy_quotes(text, dialect):
            passed += 1
            assert detection.Reading(text, dialect, OPTIONS).is_flawless, text
    assert passed > 1000


def test_unquoted_tabs_keep_one_row_a_line():
    rng = random.Random(0)
    for _ in range(400):
        rows = [
            [random_text(rng, ["word", " so", '"', '"', ",", "'"]) + "." for _ in range(2)] for _ in range(9)
        ]
        (path,) = write("n\ta\tb\n" + "".join(f"{n}\t{a}\t{b}\n" for n, (a, b) in enumerate(rows)))
        got = joined([job.run() for job in jobs_of(path, None)])
        assert list(zip(got["a"], got["b"], strict=True)) == list(map(tuple, rows))
