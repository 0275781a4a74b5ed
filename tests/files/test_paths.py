"""Paths mean the same and are recorded alike on every system, however they were spelled."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from shell import H5PACK, values, words, write

import h5pack
from h5pack.errors import DataError, UsageError
from h5pack.ingest.compare import compare_sources
from h5pack.system import shell_word, spell

KEPT = Path(__file__).parent.parent / "data/systems"
NAMES = ["cat/2", "cat/10", "Zoo/1", "猫 é/1"]
windows = pytest.mark.windows("only Windows spells a path in this way")


def shards():
    for number, name in enumerate(NAMES):
        write(f"shards/{name}.csv", f"x,z\n{number},0\n")


def sources(path="out.h5"):
    with h5pack.open(path) as store:
        return list(store.locate(slice(None))[0])


def convert_with_side_inputs(root, output, **flags):
    """The stores in `KEPT` were made by this on their systems, from ``shards`` or its absolute path."""
    side = {"labels": Path("side", "labels.csv"), "attach": {"e": Path("side", "e", "**", "*.csv")}}
    return h5pack.convert(root, output, path_field={"y": "shards/([^/]+)/"}, **side, **flags)


def with_side_inputs(names):
    for number, name in enumerate(names):
        write(f"shards/{name}.csv", f"x,z\n{number},0\n")
        write(f"side/e/{name}.csv", f"e\n{-number}\n")
    write("side/labels.csv", "file,n\n" + "".join(f"{name},7\n" for name in [*NAMES, "猫 é/2"]))


@pytest.mark.parametrize("flag", ["append", "sync"])
@pytest.mark.parametrize("made", ["linux", "linux-absolute", "windows", "windows-absolute"])
def test_a_store_of_either_system_verifies_and_grows(made, flag):
    with_side_inputs(NAMES)
    Path("out.h5").write_bytes(gzip.decompress((KEPT / f"{made}.h5.gz").read_bytes()))
    if "absolute" not in made:
        assert compare_sources("out.h5", None) == []
        convert_with_side_inputs("shards", "here.h5")
        assert sources() == sources("here.h5") == [f"shards/{name}.csv" for name in NAMES]
    with_side_inputs([*NAMES, "猫 é/2"])
    summary = convert_with_side_inputs("shards", "out.h5", **{flag: True})
    if "absolute" not in made:  # else the paths, which give a field, have changed
        assert summary["rows_added"] == 1
    with h5pack.open("out.h5") as store:
        assert store["data"][:, 0].tolist() == (-store["e"][:].ravel()).tolist() == [0, 1, 2, 3, 4]
        assert store["y"].categories == ["cat", "Zoo", "猫 é"]
        assert store["y"][:].tolist() == [0, 0, 1, 2, 2]


def test_a_time_without_its_last_digits_is_the_same_time():
    with h5py.File("in.h5", "w") as file:  # no CRC is recorded of such a file
        file["x"] = [1, 2]
    os.utime("in.h5", ns=(0, 1_700_000_000_123_456_789))
    h5pack.convert("in.h5", "out.h5")
    os.utime("in.h5", ns=(0, 1_700_000_000_123_456_700))
    assert h5pack.convert("in.h5", "out.h5", append=True)["rows_added"] == 0
    os.utime("in.h5", ns=(0, 1_700_000_000_123_456_800))
    with pytest.raises(h5pack.DataError, match="it has changed"):
        h5pack.convert("in.h5", "out.h5", append=True)


@pytest.mark.parametrize("folder", ["données 数据 😀", "/".join(["long" * 20] * 4)], ids=["unicode", "long"])
def test_every_library_gets_any_path(folder):
    netcdf = pytest.importorskip("netCDF4")
    os.makedirs(folder)
    with h5py.File("a.h5", "w") as file:
        file["x"] = [1, 2]
    for name, format in {"a.nc": "NETCDF4", "b.nc": "NETCDF3_CLASSIC"}.items():
        with netcdf.Dataset(name, "w", format=format) as file:
            file.createDimension("row", 2)
            file.createVariable("x", "i4", ["row"])[:] = [1, 2]
    pd.DataFrame({"x": [1, 2]}).to_parquet("a.parquet")
    write("a.csv", "x\n1\n2\n")
    Path("a.h5.gz").write_bytes(gzip.compress(Path("a.h5").read_bytes()))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("b.nc", "ü/b.nc")
    out = Path(folder, "out.h5")
    for name in ("a.h5", "a.nc", "b.nc", "a.parquet", "a.csv", "a.h5.gz", "a.zip"):
        h5pack.convert(shutil.move(name, folder), out, overwrite=True)
        assert compare_sources(str(out), None) == []
        with h5pack.open(Path(folder, "o*.h5")) as store:
            assert np.ravel(store[next(iter(store.fields))][:]).tolist() == [1, 2]
            h5pack.export(store, Path(folder, "out.parquet"), overwrite=True)
    assert len(pd.read_parquet(Path(folder, "out.parquet"))) == 2


def test_a_list_from_powershell():
    shards()
    Path("list.txt").write_text(f"{Path('shards/猫 é/1.csv')}\nshards/Zoo\n", "utf-16", newline="\r\n")
    h5pack.convert("@list.txt", "out.h5")
    assert sources() == ["shards/猫 é/1.csv", "shards/Zoo/1.csv"]


def test_a_drives_own_folders_are_passed_over():
    for name in ("$RECYCLE.BIN/S-1-5/$R1.csv", "System Volume Information/1.csv", "Sales/1.csv", "~$1.csv"):
        write(f"drive/{name}", "x\n1\n")
    h5pack.convert("drive", "out.h5")
    assert sources() == ["drive/Sales/1.csv"]


@pytest.mark.parametrize("pattern", ["shards/cat", "shards/c*/*.csv"])
def test_an_absolute_filter_applies_to_a_relative_source(pattern):
    shards()
    h5pack.convert("shards", "out.h5", exclude=os.path.abspath(pattern))
    assert sources() == ["shards/Zoo/1.csv", "shards/猫 é/1.csv"]


@pytest.mark.parametrize("text", ["a=b", "a b", "*.csv", "a,b", "", '"', "it's", "a\\", 'a\\"b', "é&|<>^(x)"])
def test_advice_reaches_the_program_as_it_is(text):
    assert words(shell_word(text)) == [text]


def test_advice_passes_through_the_shell():
    texts = ["a=b", "a b", "*", "a,b", "", "it's", "a\\", "é&|<>^(x)"]
    write("echo.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
    line = " ".join(map(shell_word, [sys.executable, "echo.py", *texts]))
    assert json.loads(subprocess.check_output(line, shell=True)) == texts


def test_pipes_carry_bytes_and_utf8():
    text = 'é,猫\n"a\r\nb\x1a",😀\n'.encode()
    command = [*H5PACK, "convert", "-", "--header", "-o", "猫.h5"]
    done = subprocess.run(command, input=text, capture_output=True)
    assert done.returncode == 0 and "猫.h5".encode() in done.stderr and b"\r" not in done.stderr
    assert subprocess.check_output([*H5PACK, "cat", "猫.h5"]) == text
    shown = subprocess.check_output([*H5PACK, "info", "猫.h5"])
    assert "猫.h5".encode() in shown and b"\r" not in shown


def test_only_paths_are_expanded(cli):
    write("a.csv", "a.csv,b,c\n1,2,3\n")
    write("b.csv", "a.csv,b,c\n4,5,6\n")
    write("code/prep.py", "def keep(fields, path): return fields")
    cli(
        "convert",
        "*.csv",
        "-o",
        "out.h5",
        "--drop",
        "*.csv",
        "--transform",
        f"{Path('code/prep.py').absolute()}:keep",
    )
    assert values("out.h5").tolist() == [[2, 3], [5, 6]]


@windows
def test_spellings(monkeypatch):
    shards()
    here = spell(os.getcwd())
    drive = here[:2]
    monkeypatch.setenv("USERPROFILE", os.getcwd())
    monkeypatch.setenv("DATA", r"shards\cat")
    write("%DATA%.csv", "")
    for given, spelled in {
        r"SHARDS\zoo\1.CSV": "shards/Zoo/1.csv",
        r".\Shards\*\*.CSV": "./shards/*/*.CSV",
        "shards\\": "shards/",
        rf"{drive.lower()}shards\New": f"{here}/shards/New",
        rf"\\?\{os.getcwd()}\shards": f"{here}/shards",
        r"\\?\Volume{1}\x": "//./Volume{1}/x",
        r"~\shards": f"{here}/shards",
        "~shards": "~shards",
        r"%DATA%\2.csv": "shards/cat/2.csv",
        "%DATA%.csv": "%DATA%.csv",
        r"k=a%2Fb%2Fc\x": "k=a%2Fb%2Fc/x",
        "s3://bucket/%DATA%\\": "s3://bucket/%DATA%\\",
    }.items():
        assert (spell(given), spell(spelled)) == (spelled, spelled)


@windows
def test_shares_are_spelled_without_asking_them(monkeypatch):
    monkeypatch.setattr("h5pack.system.windows._name_on_disk", lambda _, name: name)
    assert spell(r"\\server\share\a.csv") == spell(r"\\?\UNC\server\share\a.csv") == "//server/share/a.csv"


@windows
def test_a_file_is_known_in_any_spelling():
    shards()
    h5pack.convert(r"SHARDS\**\*.csv", "out.h5", exclude=r"cat\10.csv")
    assert sources() == ["shards/cat/2.csv", "shards/Zoo/1.csv", "shards/猫 é/1.csv"]
    os.rename("shards/cat/2.csv", "shards/cat/2.CSV")
    whole = os.path.abspath("shards")
    summaries = [
        h5pack.convert(source, "OUT.H5", append=True, like=os.path.abspath("out.h5") + ":/")
        for source in (whole.upper(), rf"\\?\{whole}", rf"\\.\{whole}", whole[:2] + "shards", whole[2:])
    ]
    assert [summary["rows_added"] for summary in summaries] == [1, 0, 0, 0, 0]


@windows
def test_sources_on_another_drive(monkeypatch, tmp_path):
    if KEPT.drive.lower() == tmp_path.drive.lower():
        pytest.skip("the checkout and the temporary folder are on one drive")
    shards()
    monkeypatch.chdir(KEPT)
    out = str(tmp_path / "out.h5")
    h5pack.convert([tmp_path / "shards"], out)
    assert compare_sources(out, None) == []
    monkeypatch.chdir(tmp_path)
    assert h5pack.convert("shards", out, sync=True)["rows_added"] == 0
    h5pack.convert(KEPT / "linux.h5.gz", "copy.h5")
    assert compare_sources("copy.h5", None) == []


@windows
def test_a_colon_starts_no_group_and_no_stream():
    shards()
    with pytest.raises(h5pack.StoreError, match="cannot hold : here; --to-group"):
        h5pack.convert("shards", "out.h5:train")
    with pytest.raises(h5pack.StoreError, match=r"/absent\.h5"):
        h5pack.convert("shards", "out.h5", like=os.path.abspath("absent.h5"))
    with pytest.raises(h5pack.UsageError, match="takes MODULE_OR_FILE:FUNC"):
        h5pack.convert("shards", "out.h5", transform=os.path.abspath("prep.py"))
    assert os.listdir() == ["shards"]


@windows
def test_sources_on_a_drive_that_is_gone(monkeypatch):
    gone = next(f"{letter}:" for letter in "QRSTUVW" if not os.path.exists(f"{letter}:/"))
    write("a.csv", "x\n1\n")
    monkeypatch.setattr("h5pack.storage.ledger.layout.read_text", lambda *_: np.array([f"{gone}/a.csv"]))
    h5pack.convert("a.csv", "out.h5")
    assert compare_sources("out.h5", None) == [f"{gone}/a.csv: no such file or folder"]


@pytest.mark.parametrize("pattern", [r"shards\\(\w+)", r"(\w+)\Img"])
def test_a_pattern_with_backslashes_between_folders_is_shown_as_typed_with_the_remedy(pattern):
    shards()
    with pytest.raises((DataError, UsageError), match="write / between folders") as caught:
        h5pack.convert("shards", "out.h5", path_field={"y": pattern})
    assert pattern in str(caught.value)


@windows
def test_a_backslash_that_cancels_a_closing_quote_is_explained():
    line = subprocess.list2cmdline(H5PACK) + r' convert "my data\" -o out.h5'
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 2 and "cancels its closing quote" in done.stderr
