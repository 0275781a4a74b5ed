"""Random shards under random flags, against a model in plain NumPy, at the default block and chunk sizes.

H5PACK_MODEL_SEEDS sets how many cases are tried.
"""

import gzip
import io
import os
import pickle
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import plain
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import h5pack
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.compare import compare_sources
from h5pack.ingest.shuffle import shuffled_positions

pytestmark = pytest.mark.filterwarnings("ignore::h5pack.H5packWarning")

SEEDS = int(os.environ.get("H5PACK_MODEL_SEEDS", "18"))
FORMATS = ["csv", "npy", "pkl", "parquet", "npz", "h5"]
WIDTH = 64
# Over two blocks, as numbers and as text.
LARGE_ROWS = 5 * BLOCK_BYTES // (2 * 8 * WIDTH)

# A conversion that checkpoints after every step, and kills itself after the nth.
KILLED = """
import os, pickle, signal, sys, warnings, h5pack
from h5pack.ingest import commit
warnings.simplefilter("ignore")
left, flags = pickle.loads(sys.stdin.buffer.read())
def checkpoint(self, real=commit.Commit.checkpoint_if_due):
    global left
    real(self)
    if not (left := left - 1):
        os.kill(os.getpid(), 9)
commit.CHECKPOINT_SECONDS, commit.Commit.checkpoint_if_due = 0, checkpoint
h5pack.convert("in", "out.h5", **flags)
"""


@dataclass
class Shard:
    """Whole numbers, but for a half in each of the ``bad`` rows, which no integer type holds."""

    path: str
    values: np.ndarray
    bad: list


def make_shard(chance, number, format, *, bad):
    rows = chance.choices([1, chance.randrange(2, 20), chance.randrange(200, 900), LARGE_ROWS], [2, 5, 3, 2])[
        0
    ]
    values = np.random.default_rng(chance.getrandbits(32)).integers(10**6, 10**7, (rows, WIDTH)).astype(float)
    faults = sorted({chance.choice([0, rows - 1, chance.randrange(rows)]) for _ in range(3)}) if bad else []
    values[faults, chance.randrange(WIDTH)] = 0.5
    packed = format in ("csv", "npy", "pkl") and chance.random() < 0.3
    shard = Shard(f"in/{number}.{format}" + (".gz" if packed else ""), values, faults)
    data = encode(values, format)
    Path(shard.path).write_bytes(gzip.compress(data, 1) if packed else data)
    os.utime(shard.path, (0, chance.randrange(10**9)))
    return shard


def encode(values, format):
    file = io.BytesIO()
    if format in ("csv", "parquet"):
        table = pa.table({f"x{n}": column for n, column in enumerate(values.T)})
        (pa.csv.write_csv if format == "csv" else pa.parquet.write_table)(table, file)
    elif format == "h5":
        with h5py.File(file, "w") as store:
            store["data"] = values
    elif format == "npz":
        np.savez(file, data=values)
    elif format == "npy":
        np.save(file, values)
    else:
        pickle.dump(values, file)
    return file.getvalue()


def choose_flags(chance):
    on_error = chance.choice(["stop", "skip-row", "skip-file"])
    return {
        "on_error": on_error,
        "dtype": chance.choice(["int32", "int64", "uint32"] + (["float32"] if on_error == "stop" else [])),
        "compression": chance.choice(["none", "none", "blosc", "gzip:1"]),
        "access": chance.choice(["random", "sequential"]),
        "workers": chance.choice([1, 2, 5]),
        "memory": chance.choice(["512M", "512M", "8M"]),
    }


def make_shards(chance, format, flags):
    os.mkdir("in")
    faulty = flags["on_error"] != "stop"
    shards = [make_shard(chance, 10 * n, format, bad=faulty and chance.random() < 0.4) for n in range(1, 7)]
    return sorted([*shards, make_shard(chance, 15, format, bad=False)], key=number_of)


def number_of(shard):
    return int(re.search(r"\d+", shard.path)[0])


def check(shards, flags):
    """The store has the model's rows, each one's place in the sources, and a record of every skip."""
    whole_files = flags["on_error"] == "skip-file"
    kept = [shard for shard in shards if not (shard.bad and whole_files)]
    numbers = [np.delete(np.arange(len(shard.values)), shard.bad) for shard in kept]
    values = np.concatenate([shard.values[own] for shard, own in zip(kept, numbers, strict=True)])
    paths = np.repeat([shard.path for shard in kept], list(map(len, numbers)))
    order = slice(None)
    if flags.get("shuffle"):
        order = np.argsort(shuffled_positions(len(values), flags["seed"]))
    assert plain.exact(plain.read("out.h5")) == plain.exact({"data": values[order].astype(flags["dtype"])})
    with h5pack.open("out.h5") as store:
        places = store.locate(slice(None))
        assert list(places.source) == paths[order].tolist()
        assert np.array_equal(places.row, np.concatenate(numbers)[order])
    with h5py.File("out.h5") as file:
        records = plain.strings(file["_h5pack/skipped"])
    faults = [(shard.path, row) for shard in shards for row in shard.bad[: 1 if whole_files else None]]
    assert [
        (re.match(r"[^,:]+", text)[0], int(re.search(r"row (\d+)", text)[1])) for text in records
    ] == faults
    counts = [plain.manifest("out.h5")[key] for key in ("skipped_files", "skipped_rows")]
    assert counts == ([len(faults), 0] if whole_files else [0, len(faults)])
    assert os.listdir() in (["in", "out.h5"], ["out.h5", "in"])


def convert(chance, flags, *, kill):
    if kill:
        job = pickle.dumps((chance.randrange(1, 7), flags))
        done = subprocess.run([sys.executable, "-c", KILLED], input=job, capture_output=True, timeout=120)
        if done.returncode == 0:
            return
        assert abs(done.returncode) == 9, done.stderr.decode()
    h5pack.convert("in", "out.h5", **flags, resume=kill)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_conversion_has_the_rows_of_the_model(seed):
    chance = random.Random(seed)
    flags = choose_flags(chance)
    shards = make_shards(chance, FORMATS[seed % len(FORMATS)], flags)
    way = chance.choice(["plain", "shuffle", "append"])
    if way == "shuffle":
        flags |= {"shuffle": True, "seed": seed}
    elif way == "append":
        h5pack.convert([shard.path for shard in shards[: chance.randrange(2, 6)]], "out.h5", **flags)
        flags["append"] = True
    convert(chance, flags, kill=chance.random() < 0.4)
    check(shards, flags)
    assert compare_sources("out.h5", None) == []


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_the_bytes_do_not_depend_on_the_workers(seed):
    chance = random.Random(f"bytes {seed}")
    flags = choose_flags(chance) | {"shuffle": seed % 4 == 3}
    make_shards(chance, FORMATS[seed % len(FORMATS)], flags)
    for workers in (1, 2, 6):
        h5pack.convert("in", f"{workers}.h5", **{**flags, "workers": workers})
    assert len({Path(f"{workers}.h5").read_bytes() for workers in (1, 2, 6)}) == 1


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_a_synced_store_follows_any_changes_to_its_shards(seed):
    chance, format = random.Random(f"sync {seed}"), FORMATS[seed % len(FORMATS)]
    flags = choose_flags(chance) | {"sync": True}
    shards = {number_of(shard): shard for shard in make_shards(chance, format, flags)}
    for _ in range(5):
        convert(chance, flags, kill=chance.random() < 0.2)
        check([shards[number] for number in sorted(shards)], flags)
        for _ in range(chance.randrange(3)):
            others = [number for number in shards if number != 15]
            number = chance.choice([*others, *[max(shards) + 10] * 3, 10 * chance.randrange(9) + 1])
            if old := shards.pop(number, None):
                os.unlink(old.path)
            if not old or chance.random() < 0.5:
                bad = flags["on_error"] != "stop" and chance.random() < 0.3
                shards[number] = make_shard(chance, number, format, bad=bad)
        os.utime(shards[15].path)
