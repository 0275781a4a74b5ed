"""`h5pack cat`: exact values, in CSV that other programs and h5pack itself read back."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import plain
import pytest
from hypothesis import given
from hypothesis import strategies as st

import h5pack
from h5pack.cli.cat import parse_rows
from h5pack.reports.cat import to_csv

CAT = [sys.executable, "-m", "h5pack", "cat", "s.h5"]


def write(rows, **options):
    with h5pack.Writer("s.h5", overwrite=True, **options) as writer:
        writer.extend(rows)


def printed(rows=":", **options):
    with h5pack.open("s.h5") as store:
        return b"".join(to_csv(store, parse_rows(rows), **options)).decode()


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_every_kind(cli):
    done = cli("cat", Path(__file__).parent.parent / "data/format1.h5", "--group", "blosc")
    assert done.stdout.splitlines() == [
        "x_0_0,x_0_1,x_0_2,x_1_0,x_1_1,x_1_2,when,label,note,path,zero",
        '0,1,2,3,4,5,2020-02-29 12:00:00,owl,plain,"[[0,1],[2,3]]",false',
        '6,7,8,9,10,11,,,,"[]",false',
        '12,13,14,15,16,17,1969-12-31 23:59:59,cat,größer 😀,"[[0,1],[2,3],[4,5]]",false',
        '18,19,20,21,22,23,2100-01-01 00:00:00,owl,a\0b,"[[0,1]]",false',
    ]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8", "u8"])
def test_any_bits_come_back(dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(48_000), dtype).copy()
    if values.dtype.kind == "f":
        values[np.isnan(values)] = np.nan
        values[:6] = [-0.0, 0, 1, -2048, np.inf, 7.038531e-26]
    if dtype == "f4":
        values[6:7] = np.array([0x15AE43FD], "u4").view("f4")
    write(values.reshape(-1, 3))
    parse = float if values.dtype.kind == "f" else int
    back = np.array([parse(cell or "nan") for row in cells(printed())[1:] for cell in row], dtype)
    assert back.tobytes() == values.tobytes()


def test_numbers_are_spelled_plainly():
    write({"data": [[1.0, 0.1, 1700000000123.0, np.nan]], "y": [2.0], "f": np.float32([0.1]), "z": [1j]})
    assert printed() == "c0,c1,c2,c3,y,f,z\n1,0.1,1700000000123,,2.0,0.1,1j\n"


def test_missing_values_are_empty_cells_and_keep_their_row():
    times = np.array(["NaT", "NaT", "2025-03-01"], "M8[D]")
    write({"qty": [3, np.nan, np.nan], "when": times, "note": ["a", "", ""]})
    assert printed() == 'qty,when,note\n3.0,,a\n"",,\n,2025-03-01,\n'
    Path("t.csv").write_text(printed())
    assert h5pack.convert("t.csv", "t.h5")["rows"] == 3


def test_a_missing_time_in_a_ragged_row_is_not_lost():
    write({"t": [np.array(["NaT"], "M8[D]"), np.array([0, "NaT"], "M8[D]")]})
    assert printed() == 't\n"[nan]"\n"[1970-01-01,nan]"\n'


def test_a_dataset_without_columns_gives_no_cell():
    with h5py.File("s.h5", "w") as file:
        file["a"], file["b"] = np.zeros((2, 0)), [1, 2]
    assert printed() == "b\n1\n2\n"


@given(st.lists(st.text(st.sampled_from('ab ,;"\r\n\t#é')), min_size=1, max_size=5))
def test_any_text_comes_back(strings):
    write({'a,"b': strings})
    assert cells(printed()) == [['a,"b'], *([string] for string in strings)]


def test_the_output_converts_to_the_same_store(cli):
    Path("a.csv").write_text(
        "x,y,big,when,note,flag\n"
        '0.1,NA,9007199254740993,2020-01-01 10:00:00.250," a, ""b""\nc",1.0\n'
        "1e-320,-0.0,1,,,2\n"
        "1e300,123456789012345,2,1999-12-31 00:00:00,é,3\n",
        "utf-8",
    )
    h5pack.convert("a.csv", "s.h5", field={"flag": "flag"})
    cli("convert", "-", "-o", "t.h5", "--field", "flag=flag", stdin=cli("cat", "s.h5").stdout.encode())
    assert dict(plain.exact(plain.read("t.h5"))) == dict(plain.exact(plain.read("s.h5")))


@pytest.mark.parametrize("spec", ["3:5", ":2", "-2:", "5:3", "99999:200001", "300000:", "131070:131074"])
def test_row_ranges_follow_python(spec):
    write({"n": np.arange(200_000)})
    assert printed(spec).split() == ["n", *map(str, range(200_000)[parse_rows(spec)])]


def test_wrong_usage(cli):
    write({"n": [4, 5, 6]})
    assert (printed("1"), printed("-1")) == ("n\n5\n", "n\n6\n")
    assert "--rows takes a range" in cli("cat", "s.h5", "--rows", "1-2", code=2).stderr


def test_spreadsheet_disarms_text_and_leaves_numbers():
    text = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "a=b"]
    write({"=name": text, "kind": text, "n": [-1] * 7}, dtype={"kind": "category"})
    safe = ["'" + cell for cell in text[:-1]] + ["a=b"]
    assert cells(printed(spreadsheet=True)) == [["'=name", "kind", "n"], *([c, c, "-1"] for c in safe)]


@pytest.mark.posix("it needs a pseudo-terminal")
def test_control_characters_are_spelled_out_only_on_a_terminal(cli):
    write({"t": ["\x1b[2J"]})
    assert cli("cat", "s.h5").stdout == "t\n\x1b[2J\n"
    ours, theirs = os.openpty()
    subprocess.run(CAT, stdout=theirs, check=True)
    assert os.read(ours, 100).split() == [b"t", b"\\x1b[2J"]
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("lines_read", [0, 1])
def test_a_closed_pipe_ends_it_quietly(lines_read):
    write(np.arange(600_000).reshape(-1, 3))
    with subprocess.Popen(CAT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        for _ in range(lines_read):
            process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_another_programs_groups_without_pandas():
    with h5py.File("s.h5", "w") as file:
        file["g1/v"], file["g2/v"] = np.array([1.5], ">f4"), np.array([2.5], ">f4")
    command = [sys.executable, "-X", "importtime", *CAT[1:], "--group", "g*"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "v\n1.5\n2.5\n"
    assert "pandas" not in done.stderr


def test_half_a_complex_number_is_not_missing(cli):
    with h5pack.Writer("z.h5") as writer:
        writer.extend({"z": np.array([complex(1, np.nan), complex(np.nan, np.nan), np.nan, 2j])})
    assert cli("cat", "z.h5").stdout.split() == ["z", "(1+nanj)", '""', '""', "2j"]
