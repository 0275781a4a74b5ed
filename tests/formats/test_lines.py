"""ARFF, libsvm and .ts: their grammars, their faults, and memory that stays flat."""

import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from objects import columns, pack, refusal, same, tables

import h5pack
from h5pack.formats import lines

ARFF = r"""% Birds, by Müller
@RELATION 'some birds'

@attribute span numeric
@attribute 'body mass' REAL % grams
@attribute eggs integer
@attribute kind{owl, 'wren, small', "?"}
@attribute note string
@attribute seen date "dd/MM/yyyy'T'HH:mm"
@data
90.5,400,3,owl,'it\'s\n50% é',"02/01/2020T03:04"
% between
15.5, ?, 5, 'wren, small', ?, ?
-1e3	2	0	'?'	plain	31/12/1999T23:59 % after
{1 7, 4 "a b"}
"""
LIBSVM = "# made by a tool\n+1 1:0.5 3:-1.5e2\n-1\n2 4:1 2:7 \n"


def write(text, path="in.txt", encoding="utf-8"):
    Path(path).write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\r\n", "utf-16")]
)
def test_both_formats_as_people_save_them(ending, encoding):
    same(
        pack(write(("%" * 99 + "\n") * 60 + ARFF.replace("\n", ending), encoding=encoding)),
        data=np.array([[90.5, 400, 3], [15.5, np.nan, 5], [-1000, 2, 0], [0, 7, 0]]),
        kind=["owl", "wren, small", "?", "owl"],
        note=["it's\n50% é", "", "plain", "a b"],
        seen=np.array(["2020-01-02T03:04", "NaT", "1999-12-31T23:59", "1970-01-01"], "M8[s]"),
    )
    assert columns() == ["span", "body mass", "eggs"]
    rows = pack(write(LIBSVM.replace("\n", ending).rstrip(), encoding=encoding))
    same(rows, label=np.array([1, -1, 2]), data=np.array([[0.5, 0, -150, 0], [0, 0, 0, 0], [0, 7, 0, 1]]))


def test_arff_agrees_with_scipy():
    arff = pytest.importorskip("scipy.io.arff")
    values = np.random.default_rng(0).normal(size=(50, 2)) * [1e-9, 1e19]
    rows = "".join(f"{u!r},{v!r},{'ab'[n % 2]}\n" for n, (u, v) in enumerate(values.tolist()))
    write(f"@relation r\n@attribute u real\n@attribute v real\n@attribute c {{a,b}}\n@data\n{rows}")
    expected, _ = arff.loadarff("in.txt")
    same(
        pack("in.txt"),
        data=np.column_stack([expected["u"], expected["v"]]),
        c=expected["c"].astype(str).tolist(),
    )


def test_arff_that_other_programs_wrote_more_loosely():
    text = "\n" * 9 + "% c\n" * 2000 + "@attribute u real% mm\n@attribute s string\n@data\n1,a%20b %c\n"
    same(pack(write(text)), data=np.array([[1.0]]), s=["a%20b"])


def test_arff_values_are_parted_only_by_ascii_blanks():
    text = "@relation r\n@attribute s string\n@attribute u real\n@data\nLa\u00a0Paz,1\n"
    same(pack(write(text)), data=np.array([[1.0]]), s=["La\u00a0Paz"])


def test_pairs_that_look_like_times_of_day_are_libsvm_under_its_extension():
    text = "1 1:10 2:20\n0 1:11 2:30\n"
    same(pack(write(text, "a.svm")), label=np.array([1, 0]), data=np.array([[10.0, 20], [11, 30]]))
    assert pack(write(text))["c1"] == ["1:10", "1:11"]
    same(pack(write("1,2\n3,4\n", "a.svm")), data=np.array([[1.0, 2], [3, 4]]))


def test_large_integers_are_never_rounded():
    write(f"@relation r\n@attribute id numeric\n@data\n{2**53 + 1}\n2\n")
    same(pack("in.txt"), data=np.array([[2**53 + 1], [2]]))
    assert "would round" in refusal(write(f"1 1:{2**53 + 1}\n"))


def test_a_code_page_is_detected_or_named():
    with pytest.warns(h5pack.H5packWarning, match="Windows-1252"):
        assert pack(write(ARFF, encoding="cp1252"))["note"][0].endswith("é")
    assert pack("in.txt", encoding="cp1252")["note"][0].endswith("é")


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (ARFF, "1,2,3,owl,x", "5 values, but the header declares 6"),
        (ARFF, "1,2,3,tit,x,?", "column 'kind': 'tit' is none of the declared"),
        (ARFF, "1_0,2,3,owl,x,?", "column 'span': '1_0' is not a number"),
        (ARFF, "1e999,2,3,owl,x,?", "too large"),
        (ARFF, "1,2,3,owl,'x,?", "never closes"),
        (ARFF, "1,2,3,owl,x,2020", "not a date"),
        (ARFF, "{1000000000000 1}", "from 0 to 5"),
        (ARFF, "{1 1, 1 2}", "new position"),
        (LIBSVM, "1 2:3 2:4", "twice"),
        (LIBSVM, "1 2:x", "not a number"),
        (LIBSVM, "1 2 3", "index:value"),
        (LIBSVM, "1" + " " * 200_000 + "x", "index:value"),
        (LIBSVM, "2:3", "no label"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_line_is_named_or_skipped(text, line, message):
    good = pack(write(text))
    problem = refusal(write(f"{text}{line}\n"))
    assert f"line {len(text.splitlines()) + 1}," in problem and message in problem
    assert "--on-error skip-row" in problem
    with pytest.warns(h5pack.H5packWarning):
        same(pack("in.txt", on_error="skip-row"), **good)


@pytest.mark.parametrize(("before", "after"), [(1, 0), (300, 0), (0, 300)])
def test_the_weights_of_arff_rows_are_a_field(before, after, monkeypatch):
    monkeypatch.setattr(lines, "_RUN_CHARACTERS", 200)
    header = "@relation r\n@attribute u real\n@attribute v real\n@data\n"
    rows = pack(write(header + "1,2\n" * before + "3,4,{0.5}\n{0 5},{2}\n" + "1,2\n" * after))
    assert rows["weight"].tolist() == [1] * before + [0.5, 2] + [1] * after
    assert rows["data"][before : before + 2].tolist() == [[3, 4], [5, 0]]


def test_time_series_of_the_ucr_and_uea_archives():
    top = "# About\n" * 600 + "@problemName Toy\n@timeStamps false\n"
    rows = pack(write(top + "@classLabel true Up 2\n@data\n1,2.5,?:up\n\n4,5,6:2\n", "a.ts"))
    same(rows, data=np.array([[1, 2.5, np.nan], [4, 5, 6]]), label=["Up", "2"])
    rows = pack(write(top + "@targetLabel true\n@data\n1,2,3:4,5,6:0.5\n"))
    same(rows, data=np.array([[[1.0, 2, 3], [4, 5, 6]]]), label=np.array([0.5]))
    uneven = "@classLabel false\n@data\n1,2:3,4\n5:6\n"
    rows = pack(write(top + "@equalLength false\n" + uneven))
    assert [row.tolist() for row in rows["data"]] == [[[1, 3], [2, 4]], [[5, 6]]]
    assert "line 606" in refusal(write(top + uneven)) and "@equalLength false" in refusal("in.txt")
    assert "declared classes" in refusal(write(top + "@classLabel true a\n@data\n1,2:b\n"))
    assert "time series" in refusal(write("@problemName Toy\n@timeStamps true\n@data\n(0,1),(1,2)\n"))


def test_what_is_left_out_is_named():
    with pytest.warns(h5pack.H5packWarning, match="comments"):
        rows = pack(write("0.5 qid:7 1:2 # doc 9:9\n1 qid:8 2:3\n"))
    same(rows, label=np.array([0.5, 1]), qid=np.array([7, 8]), data=np.array([[2.0, 0], [0, 3]]))


def test_libsvm_shards_agree_on_their_width_and_first_index():
    shards = [write("1 1:5\n", "a.svm"), write("2 3:6\n", "b.svm"), write("3 0:7\n", "c.svm")]
    same(pack(shards[:2]), label=np.array([1, 2]), data=np.array([[5.0, 0, 0], [0, 0, 6]]))
    h5pack.convert(write("4 2:8\n", "d.svm"), "out.h5", append=True)
    with pytest.raises(h5pack.DataError, match=r"counted from 1|adds .c3"):
        h5pack.convert("c.svm", "out.h5", append=True)
    with h5pack.open("out.h5") as store:
        assert store["data"][2].tolist() == [0, 8, 0]
    same(pack(shards), label=np.array([1, 2, 3]), data=np.array([[0.0, 5, 0, 0], [0, 0, 0, 6], [7, 0, 0, 0]]))
    several = pack(["a.svm", write("0,2 1:1\n 1:2\n")])
    assert [row.tolist() for row in several["label"]] == [[1], [0, 2], []]


@pytest.mark.parametrize("last", ["3 2:7\n", "3 0:7\n", "3 0:7 2:1\n"])
def test_libsvm_parts_merge_into_the_whole(last):
    shards = [write("1 1:5\n", "a.svm"), write("2 3:6\n", "b.svm"), write(last, "c.svm")]
    whole = pack(shards)
    for part in range(3):
        h5pack.convert(shards, f"part{part}.h5", part=f"{part}/3", compression="gzip")
    h5pack.merge("part*.h5", "out.h5", overwrite=True)
    h5pack.convert(write("4 1:8\n", "d.svm"), "out.h5", append=True)
    with h5pack.open("out.h5") as store:
        assert store["data"][:3].tolist() == whole["data"].tolist()
        assert (store["data"][3] / 8).tolist() == (whole["data"][0] / 5).tolist()


def test_sizes_past_the_limits_are_refused(monkeypatch):
    problem = refusal(write("1 1:1 # 5:1\n" * 70_000 + f"1 1:1 0{10**12}:1\n"))
    assert "line 70001" in problem and "limit of 2,000,000" in problem
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 1000)
    assert "limit" in refusal(write(ARFF + "1" * 2000))


def test_a_flag_for_delimited_text_has_the_file_read_as_that():
    write("@relation r\n@attribute u real\n@attribute v real\n@data\n1,2\n3,4\n")
    assert pack("in.txt", skip_rows=4)["data"].tolist() == [[1, 2], [3, 4]] and columns() == ["c0", "c1"]


@pytest.mark.parametrize("format", ["arff", "libsvm"])
def test_sparse_rows_become_dense_a_block_at_a_time(format):
    header = "@relation r\n" + "".join(f"@attribute a{n} real\n" for n in range(100)) + "@data\n"
    text = header + "{99 1}\n" * 16_000 if format == "arff" else "1 50000:1\n" * 400
    Path("in.gz").write_bytes(gzip.compress(text.encode()))
    if format == "libsvm":  # tracing would slow the Python objects of ARFF tenfold
        tracemalloc.start()
    try:
        sizes = [(table.grid.nbytes, table.grid[:, -1].sum()) for table in tables("in.gz")]
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()
    assert max(sizes)[0] <= 4 << 20 and sum(ones for _, ones in sizes) == text.count("1\n") + text.count("}")


@settings(max_examples=150)
@given(st.sampled_from(["arff", "libsvm"]), st.data())
def test_any_edit_gives_rows_or_a_fault_of_the_file(format, data):
    text = ARFF if format == "arff" else LIBSVM
    pieces = st.sampled_from(
        [*"{}'\"%,:#?\\\n\r 09.-eé\0", "", "nan", "inf", "qid:", "9" * 30, "@data\n", "\\u"]
    )
    for _ in range(data.draw(st.integers(1, 4))):
        place = data.draw(st.integers(0, len(text)))
        text = text[:place] + data.draw(pieces) + text[place + data.draw(st.integers(0, 2)) :]
    try:
        for table in tables(write(text), format=format, skip_bad_rows=data.draw(st.booleans())):
            assert all(len(table.column(n)) == table.rows for n in table.others)
    except h5pack.DataError as error:
        assert error.__cause__ is None, text  # a cause would be a fault of the reader
