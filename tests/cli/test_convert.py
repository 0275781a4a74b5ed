"""`h5pack convert` as shells, logs and terminals see it."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import pytest
from numpy.testing import assert_array_equal

import h5pack
from h5pack import system
from h5pack.cli.progress import Progress


def test_data_goes_to_stdout_and_all_else_to_stderr(cli):
    done = cli("convert", "-", "-o", "a.h5", stdin=b"x;y\n1;2\n")
    assert done.stdout == ""
    assert "a.h5: 1 row from 1 file" in done.stderr
    assert "detected: " in done.stderr
    done = cli(
        "convert", "-", "-o", "b.h5", "--json", "--quiet", "--no-checksum", "--no-header", stdin=b"0,1\n1,2\n"
    )
    summary = json.loads(done.stdout)
    assert (done.stderr, summary["rows"], summary["checksum"]) == ("", 2, False)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["nothing*.csv"], 1, ["nothing*.csv"]),
        (["good.pkl", "short.pkl"], 1, ["short.pkl"]),
        (["good.pkl", "odd.pkl"], 1, ["odd.pkl", "(4,)", "(3,)", "--ragged"]),
        (["t.csv", "--dtype", "int8"], 1, ["t.csv", "line 3", "'b'", "--dtype"]),
        (["t.csv", "--compression", "rar"], 2, ["--compression"]),
        (["t.csv", "--frobnicate"], 2, ["--frobnicate"]),
        (["out.h5"], 1, ["both a source and the output"]),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, arguments, code, words):
    Path("good.pkl").write_bytes(pickle.dumps(np.arange(3)))
    Path("short.pkl").write_bytes(pickle.dumps(np.arange(3))[:-9])
    Path("odd.pkl").write_bytes(pickle.dumps(np.arange(4)))
    Path("t.csv").write_text("a,b\n1,2\n3,400\n")
    Path("out.h5").write_text("precious")
    message = cli("convert", *arguments, "-o", "out.h5", "--overwrite", code=code).stderr
    assert all(word in message for word in words), message
    assert "Traceback" not in message
    assert Path("out.h5").read_text() == "precious"


def test_an_existing_output_is_refused(cli):
    Path("out.h5").write_text("precious")
    assert "--overwrite" in cli("convert", "-", "-o", "out.h5", stdin=b"1\n", code=1).stderr


def test_a_pipe_cannot_widen(cli):
    text = b"x,label\n" + b"0.25,1\n" * 700_000 + b"0.25,1.5\n"
    message = cli("convert", "-", "-o", "out.h5", "--field", "y=label", stdin=text, code=1).stderr
    assert "line 700002" in message
    assert "--dtype" in message
    assert not list(Path().glob("out.h5*"))
    Path("t.csv").write_bytes(text)
    h5pack.convert("t.csv", "out.h5", field="y=label")
    assert plain.read("out.h5")["y"][-2:].tolist() == [1, 1.5]


@pytest.mark.posix("it needs a pseudo-terminal")
def test_a_terminal_gets_a_bar():
    for number in range(3):
        Path(f"{number}.csv").write_text("x\n1\n")
    Path("slow.py").write_text("import time\ndef f(fields, path):\n    time.sleep(0.4)\n    return fields\n")
    ours, theirs = os.openpty()
    termios_size = getattr(pytest.importorskip("termios"), "tcsetwinsize", None)
    if termios_size:
        termios_size(theirs, (24, 100))
    command = "-m h5pack convert *.csv -o out.h5 --workers 1 --transform slow.py:f"
    subprocess.run([sys.executable, *command.split()], stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "converting: " in shown
    assert "B/s" in shown


def test_a_log_gets_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr("h5pack.cli.progress._LOG_EVERY_SECONDS", 0)
    with Progress(quiet=False) as progress:
        for done in (0, 250):
            progress.progress("converting", done, 1000)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("converting: 250 B")
    assert "25%" in line


def test_help_imports_nothing_heavy():
    code = "import sys, h5pack.cli; print(*{'numpy', 'h5py', 'pandas', 'pyarrow', 'tqdm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_a_dry_run_forecasts_and_writes_nothing(cli):
    for number in range(30):
        np.save(f"{number}.npy", np.random.default_rng(number).integers(0, 1000, (4000, 16)))
    flags = {"compression": "gzip", "memory": "8M"}
    forecast = h5pack.convert("*.npy", "out.h5", dry_run=True, **flags)["forecast"]
    shown = cli("convert", "*.npy", "-o", "out.h5", "--dry-run").stdout
    assert all(
        word in shown for word in ("chunks (512, 16)", "chunk cache", "120,000 rows", "blosc", "rows/s")
    )
    assert not list(Path().glob("out.h5*"))
    assert (forecast["exact"], forecast["rows"]) == (False, 120_000)
    assert forecast["bytes"] == pytest.approx(h5pack.convert("*.npy", "out.h5", **flags)["bytes"], rel=0.15)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_store_that_will_not_fit_is_announced_early(shuffle):
    np.save("1.npy", np.zeros((100, 100)))
    np.save("2.npy", np.zeros((100, 100)))
    with open("2.npy", "r+b") as file:
        system.allow_holes(file.fileno())
        system.resize(file.fileno(), 1 << 43)  # larger than any disk that the tests run on
    with (
        pytest.raises(h5pack.StoreError, match="--shuffle")
        if shuffle
        else pytest.raises(h5pack.H5packWarning, match="may not fit")
    ):
        h5pack.convert("*.npy", "out.h5", shuffle=shuffle, workers=1)


def test_public_files(public, cli):
    shards = sorted(public.glob("readr/mini-gapminder-*.csv"))
    h5pack.convert(public / "readr/mini-gapminder-*.csv", "gap.h5")
    frame, rows = pd.concat(map(pd.read_csv, shards)), plain.read("gap.h5")
    assert_array_equal(rows["data"], frame.drop(columns="country"))
    assert rows["country"] == frame["country"].tolist()

    taxi = public / "nab/nyc_taxi.csv"
    cli("convert", "-", "-o", "taxi.h5", stdin=taxi.read_bytes())
    frame, rows = pd.read_csv(taxi, parse_dates=["timestamp"]), plain.read("taxi.h5")
    assert_array_equal(rows["data"][:, 0], frame["value"])
    assert_array_equal(rows["timestamp"], frame["timestamp"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"workers": "2"}, "workers= takes a whole number"),
        ({"header": "no"}, "header= takes True or False"),
        ({"trust_pickle": "no"}, "trust_pickle= takes True or False"),
        ({"to_group": 1}, "to_group= takes a string"),
        ({"part": 0}, "--part takes I/N"),
        ({"labels": {"a": 1}}, "labels= must be a path"),
        ({"attach": {"y": np.arange(2)}}, "h5pack.attach takes arrays"),
        ({"group": "g"}, "did you mean to_group"),
    ],
)
def test_a_keyword_of_the_wrong_type_or_name_is_explained(flags, words):
    with pytest.raises(h5pack.UsageError, match=words):
        h5pack.convert("a.csv", "out.h5", **flags)


def test_numpy_integers_are_numbers():
    np.save("rows.npy", np.ones((5, 2)))
    assert (
        h5pack.convert("rows.npy", "new.h5", max_rows=np.int64(3), shuffle=True, seed=np.uint8(1))["rows"]
        == 3
    )


def test_a_glob_that_the_shell_expanded_after_a_flag_is_refused(cli):
    os.mkdir("logs")
    for name in "ab":
        Path(f"logs/{name}.csv").write_text("x,y\n1,2\n")
    said = cli("convert", "logs", "-o", "new.h5", "--exclude", "logs/a.csv", "logs/b.csv", code=2).stderr
    assert "logs/b.csv 2 times" in said


def test_a_nightly_line_says_little(cli):
    Path("log.csv").write_text("x,label\n1,2\n")
    line = "convert", "log.csv", "-o", "new.h5", "--sync", "--resume"
    assert "afresh" not in cli(*line).stderr
    assert cli(*line).stderr == "new.h5: 1 row, in step with its sources\n"
