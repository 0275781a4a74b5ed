"""Changes after which kept rows could differ from a fresh conversion's. --sync must notice each."""

import argparse
import functools
import itertools
import os
import re
import sqlite3
import sys
import threading
from contextlib import closing, nullcontext
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from shell import run

import h5pack
from h5pack.ingest.fields.transform import Transform

pytestmark = pytest.mark.filterwarnings("ignore::h5pack.H5packWarning")
_times = itertools.count(1_600_000_000, 10)


def put(files):
    """Write each file with a new time, or remove it for None."""
    for name, content in files.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
            continue
        path.write_text(content) if isinstance(content, str) else np.save(path, content)
        os.utime(path, (next(_times),) * 2)


def values(path="o.h5"):
    with h5pack.open(path) as store:
        return {name: np.asarray(store[name][:]).tolist() for name in store.fields}


def sync(**flags):
    h5pack.convert("s", "o.h5", sync=True, **flags)


def assert_sync_is_fresh(**flags):
    sync(**flags)
    h5pack.convert("s", "fresh.h5", overwrite=True, **flags)
    assert values() == values("fresh.h5")


SCALES = {
    "decorated": "import numpy\n@numpy.errstate()\ndef f(d, p): return {'x': d['data'] * %d}\n",
    "partial": "import functools\nf = functools.partial(lambda d, p, k: {'x': d['data'] * k}, k=%d)\n",
    "instance": "class C:\n def __call__(self, d, p): return {'x': d['data'] * %d}\nf = C()\n",
}


@pytest.mark.parametrize("kind", SCALES)
def test_sync_sees_an_edit_of_the_transforms_file(kind):
    put({"s/a.csv": "a\n1\n", "p.py": SCALES[kind] % 2})
    sync(transform="p.py:f")
    put({"p.py": SCALES[kind] % 3})
    assert_sync_is_fresh(transform="p.py:f")


def test_sync_sees_another_closure():
    def scale(k):
        return lambda d, p: {"x": d["data"] * k}

    put({"s/a.csv": "a\n1\n"})
    sync(transform=scale(2))
    assert_sync_is_fresh(transform=scale(3))


IMPORTS = {
    "module": "import knobs\ndef f(d, p): return {'x': d['data'] * knobs.K}",
    "value": "from knobs import K\ndef f(d, p): return {'x': d['data'] * K}",
    "late": "def f(d, p):\n from lib import inner\n return {'x': d['data'] * inner.k()}",
    "call": "import importlib\ndef f(d, p): return {'x': d['data'] * importlib.import_module('knobs').K}",
}


@pytest.mark.parametrize("kind", IMPORTS)
def test_sync_sees_an_edit_of_a_module_that_the_transform_imports(cli, kind):
    put({"s/a.csv": "a\n1\n", "p.py": IMPORTS[kind], "lib/inner.py": "import knobs\ndef k(): return knobs.K"})
    for factor in (2, 3):
        Path("knobs.py").write_text(f"K = {factor}")
        os.utime("knobs.py", (1e9, 1e9))  # cached bytecode would pass for this version
        cli("convert", "s", "-o", "o.h5", "--sync", "--transform", "p.py:f", "--workers", 1)
    assert values()["x"] == [[3]]


AT_A_PROMPT = """
import collections, dataclasses, enum, logging, random, sys
from numpy.random import normal
from h5pack.ingest.fields.transform import Transform
Mode, Pair = enum.Enum("Mode", "a b"), collections.namedtuple("Pair", "x y")
log, words = logging.getLogger("prep"), {"one", "two", "three", "four"}
@dataclasses.dataclass
class Scale:
    mode: Mode
    @property
    def k(self): return %d
    def __call__(self, d, p): return log, words, Pair, normal, random.random, p in {"a", "b", "c"}, self.k
print(Transform(Scale(Mode.a)).settings_crc32)
"""


def test_a_transform_without_a_file_is_known_by_its_code_in_any_process():
    first, again, edited = (run(sys.executable, "-c", AT_A_PROMPT % factor) for factor in (2, 2, 3))
    assert first == again != edited and first[0] == edited[0] == 0


SETTINGS = {
    "namespace": lambda k: argparse.Namespace(k=k, lock=threading.Lock()),
    "set": lambda k: {"a", k},
    "slots": lambda k: make_dataclass("Settings", ["k"], slots=True)(k),
    "class": lambda k: type("Settings", (), {"k": k}),
    "pattern": lambda k: re.compile(str(k)),
    "frame": lambda k: pd.DataFrame({"k": [k], "text": ["a"]}),
    "strided": lambda k: np.full(9, k)[::2],
    "objects": lambda k: np.array([k, None]),
    "generator": np.random.default_rng,
    "cached": lambda k: functools.cache(lambda: k),
    "method": lambda k: {"k": k}.get,
    "keyword": lambda k: lambda *, factor=k: factor,
    "tensor": lambda k: pytest.importorskip("torch").full((2,), k / 2).bfloat16(),
}


def settings_of(held):
    return Transform(lambda d, p: held).settings_crc32


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_transform_is_known_by_what_it_holds(kind):
    first, again, other = (settings_of(SETTINGS[kind](k)) for k in (2, 2, 3))
    assert first == again != other


def test_a_transform_that_cannot_be_examined_counts_as_changed():
    with closing(sqlite3.connect(":memory:")) as database:
        assert settings_of(database) != settings_of(database)


def test_sync_sees_a_variable_of_the_environment(monkeypatch):
    put({"s/a.csv": "a\n1\n"})
    for factor in "23":
        monkeypatch.setenv("FACTOR", factor)
        sync(transform=lambda d, p: {"x": d["data"] * int(os.environ["FACTOR"])})
    assert values()["x"] == [[3]]


def test_resume_does_not_mix_two_versions_of_a_transform():
    code = "import numpy\n@numpy.errstate()\ndef f(d, p):\n assert %s\n return {'x': d['data'] * %d}\n"
    put({"p.py": code % ("'2' not in p", 1), **{f"s/{n}.csv": "a\n1\n" for n in range(4)}})
    with pytest.raises(h5pack.DataError):
        h5pack.convert("s", "o.h5", resume=True, transform="p.py:f", workers=1)
    put({"p.py": code % (True, 10)})
    h5pack.convert("s", "o.h5", resume=True, transform="p.py:f", workers=1)
    assert values()["x"] == [[10]] * 4


@pytest.mark.parametrize(
    ("first", "witness", "later"),
    [
        ("1,234", "1,5", "1,234.5"),
        ("1.234", "1.234,5", "1.5"),
        ("01/02/2020", "13/02/2020", None),
    ],
)
def test_sync_reads_kept_files_again_when_the_evidence_for_a_spelling_changes(first, witness, later):
    put({"s/a.csv": f"d;x\n{first};1\n", "s/b.csv": f"d;x\n{witness};1\n"})
    sync()
    put({"s/b.csv": later and f"d;x\n{later};1\n"})
    assert_sync_is_fresh()


def test_sync_refuses_a_spelling_that_has_lost_its_evidence():
    put({"s/a.csv": "d;x\n1.234;1\n", "s/b.csv": "d;x\n1.234,5;1\n"})
    sync()
    put({"s/b.csv": None})
    with pytest.raises(h5pack.DataError, match="--decimal"):
        sync()


def test_a_sync_that_converts_afresh_keeps_an_attached_field():
    put({"s/a.csv": "a,b\n1,2\n", "s/b.csv": "b,a\n3,4\n"})
    sync()
    h5pack.attach("o.h5", {"e": np.arange(2)})
    put({"s/a.csv": None})
    assert h5pack.convert("s", "o.h5", sync=True)["sync"]["afresh"]
    with pytest.raises(h5pack.UsageError, match=r"b\.csv now gives other rows; give --attach e=SOURCE"):
        sync(header=False, names="a,b")
    assert h5pack.open("o.h5")["e"][:].tolist() == [1]


def test_sync_keeps_values_that_attach_put_over_labels():
    put({"s/a.npy": np.arange(2), "s/b.npy": np.arange(2), "l.csv": "k,y\na,1\nb,2\n"})
    sync(stack=True, labels="l.csv")
    h5pack.attach("o.h5", {"y": [7, 8]}, overwrite=True)
    put({"s/a.npy": None})
    sync(stack=True, labels="l.csv")
    assert values()["y"][-1] == 8


def test_sync_keeps_values_that_attach_put_over_an_attached_file():
    put({"s/a.csv": "a\n1\n", "y.npy": np.arange(1)})
    sync(attach={"y": "y.npy"})
    h5pack.attach("o.h5", {"y": [7]}, overwrite=True)
    sync()
    assert values().get("y") == [7]


def test_sync_sees_that_attached_files_changed_places():
    put({"s/a.csv": "a\n1\n", "x.npy": np.arange(1), "y.npy": np.arange(1) + 5})
    sync(attach={"p": "x.npy", "q": "y.npy"})
    assert_sync_is_fresh(attach={"p": "y.npy", "q": "x.npy"})


def test_sync_goes_back_to_a_file_that_was_attached_earlier():
    put({"s/a.csv": "a\n1\n", "y.npy": np.arange(1), "z.npy": np.arange(1) + 5})
    sync()
    h5pack.attach("o.h5", {"y": "y.npy"})
    h5pack.attach("o.h5", {"y": "z.npy"}, overwrite=True)
    assert_sync_is_fresh(attach={"y": "y.npy"})


@pytest.mark.parametrize("text", ["a\n2\n", "a\n2\n3\n"])
def test_append_doubles_no_rows_of_a_renamed_folder(text):
    put({"s/a.csv": "a\n1\n", "s/b.csv": "a\n2\n"})
    h5pack.convert("s", "o.h5")
    os.rename("s", "t")
    put({"t/b.csv": text})
    with pytest.raises(h5pack.DataError, match="has changed") if "3" in text else nullcontext():
        h5pack.convert("t", "o.h5", append=True)
    assert values()["data"] == [[1], [2]]


def test_sync_tries_a_skipped_file_again_under_another_on_error():
    put({"s/a.csv": "a,b\n1,2\n3\n4,5\n", "s/b.csv": "a,b\n7,8\n"})
    sync(on_error="skip-file")
    assert_sync_is_fresh(on_error="skip-row")


def test_sync_restores_rows_that_only_an_append_had_to_skip():
    put({"s/a.npy": np.arange(2).reshape(2, 1)})
    sync(on_error="skip-row")
    put({"s/b.npy": np.array([[0.5], [3]])})
    h5pack.convert("s", "o.h5", append=True, on_error="skip-row")
    assert_sync_is_fresh(on_error="skip-row")


@pytest.mark.parametrize("transform", [None, lambda d, p: {"x": d["data"][:, 0]}])
def test_sync_takes_the_order_of_columns_from_the_first_json_file(transform):
    put({"s/b.jsonl": '{"a":1,"b":2}\n'})
    sync(transform=transform)
    put({"s/a.jsonl": '{"b":3,"a":4}\n'})
    assert_sync_is_fresh(transform=transform)


def test_sync_drops_a_key_that_no_source_has_any_more():
    put({"s/a.jsonl": '{"a":1}\n', "s/b.jsonl": '{"a":2,"b":3}\n'})
    sync()
    put({"s/b.jsonl": None})
    assert_sync_is_fresh()


def test_sync_takes_a_second_stacked_file_with_its_attached_file():
    put({"s/a.npy": np.arange(3), "x/a.npy": np.arange(1)})
    sync(stack=True, attach={"p": "x"})
    put({"s/b.npy": np.arange(3), "x/b.npy": np.arange(1) + 4})
    sync(stack=True, attach={"p": "x"})
    assert np.ravel(values()["p"]).tolist() == [0, 4]


def test_sync_takes_large_integers_in_place_of_floats():
    put({"s/a.npy": np.ones((1, 2))})
    sync()
    put({"s/a.npy": np.full((1, 2), 2**60 + 1)})
    assert_sync_is_fresh()
