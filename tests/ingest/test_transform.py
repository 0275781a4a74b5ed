"""Transforms in worker processes, and what a conversion leaves in the program that called it."""

import decimal
import importlib
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from shell import H5PACK, make_shards, run, run_script, values, write

import h5pack


def test_forked_transforms_do_not_repeat_random_numbers(cli):
    make_shards()
    write(
        "noise.py",
        """
        import time
        from numpy import random

        def add(fields, path):
            time.sleep(0.05)
            return {"data": random.normal(size=fields["data"].shape)}
        """,
    )
    cli("convert", "shards", "-o", "out.h5", "--transform", "noise.py:add", "--workers", 2)
    assert len(np.unique(values("out.h5"), axis=0)) == 16


WORK = {
    "torch": "import torch\ntorch.set_num_threads(2)\n"
    "def work():\n    return float(torch.ones(1_000_000).exp().sum())\n",
    "polars": "import polars as pl\n"
    "def work():\n    return pl.DataFrame({'k': [1, 2] * 500}).lazy().group_by('k').len().collect().height\n",
}


USE_WORK = "def transform(fields, path):\n    work()\n    return fields\n"


@pytest.mark.parametrize("library", WORK)
def test_a_transform_may_use_a_threaded_library_at_import(library):
    pytest.importorskip(library)
    make_shards()
    write("prep.py", WORK[library] + USE_WORK + "work()\n")
    flags = ["--transform", "prep.py:transform", "--workers", "2"]
    code, log = run(*H5PACK, "convert", "shards", "-o", "out.h5", *flags, timeout=120)
    assert code == 0, log
    assert len(values("out.h5")) == 16


@pytest.mark.parametrize("library", WORK)
def test_a_transform_may_use_a_threaded_library_that_the_caller_has_used(library):
    pytest.importorskip(library)
    make_shards()
    call = "h5pack.convert('shards', 'out.h5', transform=transform, workers=2)"
    main = f"if __name__ == '__main__':\n    work()\n    {call}\n"
    run_script("import h5pack\n" + WORK[library] + USE_WORK + main, timeout=120)
    assert len(values("out.h5")) == 16


def test_convert_with_a_transform_works_in_a_daemonic_process():
    make_shards()
    run_script(
        """
        import multiprocessing
        import h5pack

        def double(fields, path):
            return {"data": fields["data"] * 2}

        def job():
            h5pack.convert("shards", "out.h5", transform=double, workers=2)

        if __name__ == "__main__":
            with multiprocessing.Pool(1) as pool:
                pool.apply(job)
        """
    )
    assert values("out.h5")[:, 0].tolist() == list(range(0, 32, 2))


def test_convert_leaves_the_warning_filters_alone():
    np.save("a.npy", np.ones((8000, 1000)))
    run_script(
        """
        import warnings
        import h5pack

        for attempt in range(20):
            h5pack.convert("a.npy", "out.h5", dtype="float32", workers=2, overwrite=True)
            with warnings.catch_warnings(record=True) as seen:
                warnings.warn(f"the caller's own warning {attempt}")
            assert seen, f"silenced by {warnings.filters[0]}"
        """
    )


def test_convert_leaves_the_import_path_alone(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    make_shards(2)
    write("code/same.py", "def same(fields, path):\n    return fields\n")
    before = list(sys.path)
    h5pack.convert("shards", "out.h5", transform="code/same.py:same", workers=1)
    assert sys.path == before


def test_a_transform_file_is_run_once(cli):
    make_shards(2)
    write(
        "prep.py",
        """
        with open("runs.txt", "a") as file:
            print("run", file=file)

        def same(fields, path):
            return fields
        """,
    )
    cli("convert", "shards", "-o", "out.h5", "--transform", "prep.py:same", "--workers", 1)
    assert Path("runs.txt").read_text().split() == ["run"]


PREP = """
import functools, user_settings
K = 1
def own(fields, path): return {"data": fields["data"] * K}
def other(fields, path): return {"data": fields["data"] * user_settings.K}
def by_name(fields, path): return {"data": fields["data"] * globals()["K"]}
def lazy(fields, path):
    import user_settings as settings
    return {"data": fields["data"] * settings.K}
@functools.cache
def k(): return K
def cached(fields, path): return {"data": fields["data"] * k()}
"""


@pytest.mark.parametrize("kind", ["spec", "lambda", "own", "other", "lazy", "cached", "by_name"])
def test_a_transform_sees_the_globals_that_the_caller_set(tmp_path, monkeypatch, request, kind):
    make_shards(4)
    write("user_settings.py", "K = 1")
    write("user_prep.py", PREP)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("user_settings", "user_prep")])
    prep = importlib.import_module("user_prep")
    prep.K = prep.user_settings.K = 10
    given = {"spec": "user_prep:own", "lambda": lambda *both: prep.own(*both)}.get(kind) or getattr(
        prep, kind
    )
    h5pack.convert("shards", "out.h5", transform=given, workers=2)
    assert values("out.h5")[:, 0].tolist() == [0, 10, 20, 30]


def test_a_transform_keeps_the_callers_numpy_error_state():
    make_shards(4)
    with np.errstate(all="raise"), pytest.raises(h5pack.DataError, match="divide"):
        h5pack.convert("shards", "out.h5", transform=lambda row, _: {"x": 1 / (row["data"] - 3)}, workers=2)


UNDER_SETTINGS = {
    "decimal": (lambda: decimal.localcontext(decimal.Context(2)), lambda: decimal.Decimal(1) / 3),
    "pandas": (lambda: pd.option_context("display.precision", 2), lambda: pd.Series([1 / 3])),
    "numpy": (lambda: np.printoptions(precision=2), lambda: np.array([1 / 3])),
}


@pytest.mark.parametrize("library", UNDER_SETTINGS)
def test_a_transform_keeps_the_callers_settings_in_a_library(library):
    make_shards()
    settings, third = UNDER_SETTINGS[library]
    with settings():
        h5pack.convert("shards", "out.h5", transform=lambda *_: {"n": len(str(third()))}, workers=2)
        assert set(values("out.h5", "n")) == {len(str(third()))}


def test_a_seeded_transform_draws_the_same_numbers_with_any_workers():
    make_shards()
    rng = np.random.default_rng(0)
    h5pack.convert("shards", "out.h5", transform=lambda *_: {"x": rng.random()}, workers=2)
    assert values("out.h5", "x").tolist() == np.random.default_rng(0).random(16).tolist()


def test_a_library_that_only_the_transform_imports_does_not_keep_it_in_the_caller(cli):
    make_shards()
    write("prep.py", "import os, pandas\ndef f(*_): return {'pid': pandas.Series(os.getpid()).item()}")
    cli("convert", "shards", "-o", "out.h5", "--transform", "prep.py:f", "--workers", 2)
    assert len(set(values("out.h5", "pid"))) > 1


@pytest.mark.parametrize("sendable", [True, False])
def test_a_closure_runs_in_other_processes_if_it_can_be_sent(sendable):
    make_shards()
    held = 1 if sendable else threading.Lock()
    h5pack.convert("shards", "out.h5", transform=lambda *_: {"pid": held and os.getpid()}, workers=2)
    assert (values("out.h5", "pid")[-1] != os.getpid()) == sendable
