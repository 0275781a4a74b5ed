"""No lock or descriptor outlives its owner."""

import gc
import os
import shutil
import warnings
from contextlib import suppress

import h5py
import numpy as np
import pytest
from shell import (
    make_store,
    open_descriptors,
    run_script,
    values,
)

import h5pack


@pytest.fixture
def no_garbage_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.posix("a fork inherits locks")
def test_a_closed_writer_holds_no_lock_through_a_pool_started_meanwhile():
    make_store("out.h5")
    run_script(
        """
        import multiprocessing
        import numpy as np
        import h5pack

        if __name__ == "__main__":
            writer = h5pack.Writer("out.h5", append=True)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                writer.extend(pool.apply(np.ones, [(2, 4)]))
                writer.close()
                with h5pack.open("out.h5") as store:
                    assert len(store) == 5
        """
    )


def test_a_store_that_nothing_refers_to_holds_no_lock(no_garbage_collection):
    make_store("out.h5")
    assert len(h5pack.open("out.h5")) == 3
    with h5pack.Writer("out.h5", append=True) as writer:
        writer.append(np.ones(4))


@pytest.mark.parametrize("on_error", ["stop", "skip-file"])
def test_an_hdf5_source_is_unlocked_when_convert_returns(no_garbage_collection, on_error):
    for name, value in {"a.h5": 1.0, "b.h5": 0.5}.items():
        with h5py.File(name, "w") as file:
            file["data"] = np.full((3000, 400), value)
    with suppress(h5pack.DataError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        h5pack.convert(["a.h5", "b.h5"], "out.h5", dtype="uint8", on_error=on_error)
    h5py.File("b.h5", "r+").close()


def test_a_closed_store_holds_no_descriptors(no_garbage_collection):
    make_store("out.h5")
    values("out.h5")
    before = open_descriptors()
    stores = []
    for _ in range(10):
        with h5pack.open("out.h5") as store:
            store[0]
        stores.append(store)
    assert open_descriptors() == before


@pytest.mark.posix("Windows refuses to cut a mapped file short")
def test_a_store_that_is_copied_over_while_open_gives_its_old_rows_or_an_error():
    make_store("out.h5", 1.0, rows=10_000)
    make_store("new.h5", 2.0, rows=10_000)
    assert os.path.getsize("out.h5") == os.path.getsize("new.h5")
    os.utime("out.h5", (1e9, 1e9))
    with h5pack.open("out.h5") as store:
        assert store["data"][0][0] == 1
        shutil.copyfile("new.h5", "out.h5")
        with suppress(h5pack.H5packError):
            assert np.unique(store["data"][:]).tolist() == [1]
