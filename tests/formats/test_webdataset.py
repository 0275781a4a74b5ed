"""Archives whose members are the parts of samples."""

import gzip
import io
import json
import pickle
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import plain
import pytest
from objects import pack, refusal, same

import h5pack
from h5pack.files.samples import find_samples
from h5pack.formats import webdataset

GRID = np.arange(12, dtype=np.float32).reshape(4, 3)
KEYS = [f"s{n}" for n in range(4)]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def archive(path, members):
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as file:
            for name, data in members.items():
                file.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as file:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            file.addfile(member, io.BytesIO(data))
    return path


def pairs(numbers=range(4)):
    return {f"s{n}.{part}.npy": npy(GRID[n] * sign) for n in numbers for part, sign in (("x", 1), ("y", -1))}


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "zip"])
def test_each_sample_is_a_row_with_a_field_for_each_ending(suffix, block_bytes, monkeypatch):
    monkeypatch.setattr(webdataset, "BLOCK_BYTES", block_bytes)
    Path("in").mkdir()
    for name, numbers in (("a", [1, 0]), ("b", [2, 3])):
        archive(f"in/{name}.{suffix}", pairs(numbers))
    same(pack("in"), key=KEYS, x=GRID, y=-GRID)


def test_members_are_decoded_by_their_extension():
    members = {}
    for n, key in enumerate(KEYS):
        members |= {
            f"{key}.mp4": b"\xff\xd8" * (n + 1),
            f"{key}.cls": b"%d\n" % n,
            f"{key}.txt": f"é{n}".encode(),
            f"{key}.json": json.dumps({"size": n / 2, "by": "me"}).encode(),
            f"{key}.steps.npy.gz": gzip.compress(npy(GRID[: n + 1])),
            f"{key}.pyd": pickle.dumps({"v": GRID[n]}),
        }
    same(
        pack(archive("a.tar", members)),
        key=KEYS,
        mp4=[np.array([255, 216] * n, np.uint8) for n in range(1, 5)],
        cls=np.arange(4),
        txt=[f"é{n}" for n in range(4)],
        steps=[GRID[:n] for n in range(1, 5)],
        **{"json.size": np.arange(4) / 2, "json.by": ["me"] * 4, "pyd.v": GRID},
    )


@pytest.mark.parametrize(("name", "data"), [("s2.y.npy", None), ("s2.y.npy", b"\x93NUMPY")])
def test_a_bad_sample_is_named_or_skipped(name, data):
    path = archive("a.tar", {key: value for key, value in (pairs() | {name: data}).items() if value})
    assert all(part in refusal(path) for part in ("row 2", "s2", "y.npy", "--on-error skip-row"))
    with pytest.warns(h5pack.H5packWarning):
        assert pack(path, on_error="skip-row")["key"] == ["s0", "s1", "s3"]


def test_other_members_are_named_and_hidden_ones_are_not():
    with pytest.warns(h5pack.H5packWarning, match="a.tar: 'README.md' is not stored"):
        same(
            pack(archive("a.tar", pairs() | {"README.md": b"x", "._s0.x.npy": b"x"})),
            key=KEYS,
            x=GRID,
            y=-GRID,
        )


def test_flags_choose_among_the_members():
    path = archive("a.tar", pairs() | {f"{key}.cls": b"no number" for key in KEYS})
    for flags in ({"drop": "cls"}, {"exclude": "*.cls"}, {"include": "*.npy"}):
        same(pack(path, **flags), key=KEYS, x=GRID, y=-GRID)
    same(pack(path, include="*.x.npy"), data=GRID)
    stacked = pack(path, include="*.npy", sample_key=r"(s\d)\.")
    assert np.array_equal(stacked["data"], np.stack([GRID, -GRID], axis=1))
    assert "leave --ragged out" in refusal(path, ragged=True)


@pytest.mark.parametrize("flags", [[], ["--exclude", "*.y.npy"]])
def test_the_store_is_verified_against_the_archive(flags):
    command = [sys.executable, "-m", "h5pack"]
    subprocess.run([*command, "convert", archive("a.tar", pairs()), "-o", "a.h5", *flags], check=True)
    subprocess.run([*command, "verify", "a.h5", "--sources"], check=True)


def test_samples_come_through_a_pipe():
    data = Path(archive("a.tar", pairs())).read_bytes()
    subprocess.run([sys.executable, "-m", "h5pack", "convert", "-", "-o", "a.h5"], input=data, check=True)
    same(plain.read("a.h5"), key=KEYS, x=GRID, y=-GRID)


@pytest.mark.parametrize(
    "endings",
    [
        ["npy"],
        ["0.npy", "1.npy"],
        ["train.csv", "test.csv"],
        ["a.txt", "b.txt"],
        ["npy", "npy.md5"],
        ["tar", "json"],
    ],
)
def test_shards_are_no_samples(endings):
    assert find_samples(f"{key}.{ending}" for key in KEYS for ending in endings) is None


def test_it_takes_two_samples_and_most_of_the_members():
    assert find_samples(pairs([0])) is None
    assert find_samples([*pairs([0, 1]), *(f"t{n}.x.npy" for n in range(5))]) is None
    assert list(find_samples(f"d/v1.{n}.{end}" for n in (0, 1) for end in ("npy", "cls")).members) == [
        "d/v1.0",
        "d/v1.1",
    ]
