"""Stores behind a URL, from a web server on loopback: their rows, what is fetched, the cache, and faults."""

import errno
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import h5py
import numpy as np
import pytest
from servers import serve, stay_on_this_machine

import h5pack
from h5pack import system
from h5pack.errors import StoreError
from h5pack.files.remote import clients, ranges
from h5pack.reports import doctor, info
from h5pack.reports.cat import to_csv
from h5pack.reports.verify import verify

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")

# Forking while threads fetch is what a DataLoader does.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

ROWS = 4000
X = np.random.default_rng(0).integers(256, size=(ROWS, 8192), dtype=np.uint8)
FORKS = pytest.mark.posix("Windows cannot fork")
BOTH = pytest.mark.parametrize("cache", [True, False])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("remote") / "large.h5"
    with h5pack.Writer(path) as writer:
        writer.extend({"x": X, "y": np.arange(ROWS)})
    return path


@pytest.fixture
def web(monkeypatch, large):
    """``web.store`` is the URL of a store of 33 MB, whose size is ``web.size``."""
    stay_on_this_machine(monkeypatch)
    shutil.copy(large, "large.h5")
    with serve() as server:
        server.store, server.size = f"{server.url}/large.h5", large.stat().st_size
        yield server


def write_mixed(path, rows=3000, first=0, **options):
    numbers = np.arange(first, first + rows)
    words, tokens = [f"word {n}" * (n % 9) for n in numbers], [np.arange(n % 7 + 1) for n in numbers]
    with h5pack.Writer(path, ragged=["tokens"], **options) as writer:
        writer.extend({"x": np.outer(numbers, np.arange(50.0)), "word": words, "tokens": tokens})


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert len(found[name]) == len(values)
        if isinstance(values, list):
            assert all(map(np.array_equal, found[name], values))
        else:
            assert np.array_equal(found[name], values)


def run_epoch(store, **options):
    """Every batch must be right. Gives the number of rows."""
    rows = 0
    for batch in store.batches(100, **{"epoch": 0, **options}):
        assert np.array_equal(batch["x"], X[batch["y"]])
        rows += len(batch["y"])
    return rows


def entries():
    return sorted(Path("cache").glob("*/*.pages"))


def overwrite(path, address, data):
    with open(path, "r+b") as file:
        file.seek(address)
        file.write(data)


def address_of(row):
    return Path("large.h5").read_bytes().index(X[row].tobytes())


# Rows


@BOTH
def test_parts_and_their_views_give_the_rows_of_the_local_files(web, cache):
    for number, compression in enumerate(["none", "blosc", "gzip"]):
        write_mixed(f"part{number * 5}.h5", 600, 600 * number, compression=compression)
    with h5pack.open(f"{web.url}/part*.h5", cache=cache) as store, h5pack.open("part*.h5") as local:
        for index in (slice(590, 1300), [1799, 0, 601, 601], []):
            assert_same(store[index], local[index])
        assert np.array_equal(store["x"][::11], local["x"][::11])
        assert store.locate([700]).row == local.locate([700]).row
        for view in (lambda s: s, lambda s: s.split(0.7, 0.3)[0], lambda s: s.windows(4, stride=9)):
            for shuffle in (False, True, "blocks"):
                epochs = (view(each).batches(500, shuffle=shuffle, epoch=1) for each in (store, local))
                for found, expected in zip(*epochs, strict=True):
                    assert_same(*({name: each[name] for name in ("x", "word")} for each in (found, expected)))


@BOTH
@pytest.mark.parametrize("options", [{"userblock_size": 512}, {"libver": "latest"}])
def test_other_programs_files(web, cache, options):
    values = X[:600, :500]
    with h5py.File("other.h5", "w", **options) as file:
        file["plain"] = values
        file.create_dataset("lzf", data=values, chunks=(50, 500), compression="lzf")
        file.create_dataset("tiles", data=values, chunks=(64, 64), compression="gzip")
        file.create_dataset("sparse", values.shape, "u1", chunks=(10, 500), fillvalue=7)[20:30] = 1
        file["text"] = np.array([f"row {n}" for n in range(600)], object)
    with h5pack.open(f"{web.url}/other.h5", cache=cache) as store, h5pack.open("other.h5") as local:
        for index in ([599, 25, 3], slice(None)):
            assert_same(store[index], local[index])


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_values_in_other_files_are_refused(web, kind):
    with h5py.File("source.h5", "w") as file:
        file.create_group("hidden")["x"] = np.ones(5)
    with h5py.File("a.h5", "w") as file:
        file.create_group("hidden")["x"] = np.zeros(5)
        if kind == "link":
            file["x"] = h5py.ExternalLink("source.h5", "hidden/x")
        elif kind == "raw":
            file.create_dataset("x", data=np.ones(5), external=[("raw.bin", 0, 40)])
        else:
            layout = h5py.VirtualLayout((5,), "f8")
            layout[:] = h5py.VirtualSource("source.h5", "hidden/x", (5,))
            file.create_virtual_dataset("x", layout)
    with pytest.raises(StoreError, match="another file"), h5pack.open(f"{web.url}/a.h5", fields="x") as store:
        store[:]


@pytest.mark.parametrize(
    ("method", "cache"),
    [*(pytest.param("fork", each, marks=FORKS) for each in (True, False)), ("spawn", True)],
)
def test_loader_workers(web, method, cache):
    pytest.importorskip("torch")
    from h5pack.torch import loader

    with h5pack.open(web.store, cache=cache) as store:
        store[0]
        options = {"num_workers": 1 + (method == "fork"), "multiprocessing_context": method}
        batches = list(loader(store, 500, shuffle=cache or "blocks", **options))
    assert sorted(np.concatenate([batch["y"] for batch in batches])) == list(range(ROWS))
    assert all(np.array_equal(batch["x"], X[batch["y"]]) for batch in batches)
    assert not cache or web.take_bytes() < 1.05 * web.size


# What is fetched


@BOTH
def test_a_first_look_fetches_little(web, cache):
    with h5pack.open(web.store, cache=cache) as store:
        assert np.array_equal(store[:3]["x"], X[:3])
    assert web.take_bytes() < 0.015 * web.size and len(web.requests) <= 12
    assert os.path.exists("cache") == cache


def test_a_row_of_a_contiguous_dataset_is_fetched_alone(web):
    with h5py.File("other.h5", "w") as file:
        file["x"] = X
    with h5pack.open(f"{web.url}/other.h5", cache=False) as store:
        assert np.array_equal(store["x"][[7, 3000]], X[[7, 3000]])
    assert web.take_bytes() < 0.01 * X.nbytes


def test_a_rank_fetches_its_share_of_blocks(web):
    with h5pack.open(web.store, cache=False) as store:
        assert run_epoch(store, shuffle="blocks", rank=1, world_size=4) == ROWS // 4
    assert web.take_bytes() < 1.1 * web.size / 4


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_store_is_fetched_once_and_in_large_ranges(web, shuffle):
    with h5pack.open(web.store) as store:
        assert run_epoch(store, shuffle=shuffle) == ROWS
        assert web.take_bytes() < 1.05 * web.size and len(web.requests) < ROWS / 8
        run_epoch(store, shuffle=shuffle, epoch=1)
        assert web.take_bytes() == 0
    with h5pack.open(f"{web.store}?X-Amz-Signature=new") as store:
        run_epoch(store, shuffle=shuffle)
    assert web.take_bytes() == 1


def test_a_small_field_does_not_bring_the_others(web):
    with h5pack.open(web.store, fields="y") as store:
        assert sum(batch["y"].sum() for batch in store.batches(100, shuffle=True, epoch=0)) == sum(
            range(ROWS)
        )
    assert web.take_bytes() < 0.015 * web.size


RANK = """
import sys, h5pack
url, rank = sys.argv[1:]
epochs = (h5pack.open(each).batches(100, shuffle=True, epoch=0, rank=int(rank), world_size=4)
          for each in (url, "large.h5"))
assert sum((found["x"] == expected["x"]).all() for found, expected in zip(*epochs)) == 10
"""


def test_ranks_share_one_cache(web):
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, web.store, str(rank)]) for rank in range(4)]
    assert [rank.wait() for rank in ranks] == [0] * 4
    assert web.take_bytes() < 1.05 * web.size


def test_joined_ranges_cover_what_is_wanted_and_little_else():
    random = np.random.default_rng(0)
    for _ in range(200):
        starts = random.integers(5000, size=random.integers(40))
        stops = starts + random.integers(1, 300, size=len(starts))
        wanted = {place for span in map(range, starts, stops) for place in span}
        joined = [place for span in ranges.join_ranges(starts, stops) for place in span]
        assert joined == sorted(wanted.union(joined)) and len(joined) <= len(wanted) * 33 / 32


# Faults


@BOTH
@pytest.mark.parametrize("fault", [503, "cut", "cut without a length", "short", "shifted", "stall"])
def test_passing_faults_are_retried(web, cache, fault, monkeypatch):
    monkeypatch.setattr(clients, "STALL_SECONDS", 0.5 if fault == "stall" else 15)
    with h5pack.open(web.store, cache=cache) as store:
        web.faults[:] = [fault, None, fault]
        assert np.array_equal(store["x"][2000:2100], X[2000:2100])
    assert not web.faults


@BOTH
@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (403, "access is denied"),
        (503, "tried 4 times"),
        ("replace", "has been replaced"),
        ("flip", "damaged"),
    ],
)
def test_lasting_faults_name_the_url_without_its_secrets(web, cache, fault, problem):
    if fault == "flip":
        overwrite("large.h5", address_of(2000), b"damage")
    url = web.store.replace("//", "//someone:hunter2@") + "?sig=topsecret"
    with h5pack.open(url, cache=cache) as store:
        if fault == "replace":
            os.utime("large.h5", ns=(1, 1))
        elif fault != "flip":
            web.faults[:] = [fault] * 1000
        with pytest.raises(StoreError, match=f"^{re.escape(web.store)}.*{problem}") as caught:
            store[2000]
        assert not re.search(
            "hunter2|topsecret", "".join(traceback.format_exception(caught.value)) + repr(store)
        )
        web.faults.clear()
        if isinstance(fault, int):
            assert np.array_equal(store["x"][2000], X[2000])
    assert not any(b"topsecret" in path.read_bytes() for path in entries())


@BOTH
@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_faults_in_the_course_of_an_epoch(web, cache, shuffle):
    with h5pack.open(web.store, cache=cache) as store:
        rows = store if cache or shuffle is not True else store.select(slice(300))  # a request for each row
        web.faults[:] = [None] * 3 + [503, None, "cut", None, "short"]
        assert run_epoch(rows, shuffle=shuffle) == len(rows) and not web.faults
    shutil.rmtree("cache", ignore_errors=True)
    with h5pack.open(web.store, cache=cache) as store, pytest.raises(StoreError, match="has been replaced"):
        web.faults[:] = [None] * 5 + [lambda: os.utime("large.h5", ns=(1, 1))]
        run_epoch(store, shuffle=shuffle)


def test_a_failure_in_a_loader_worker_is_a_store_error(web):
    pytest.importorskip("torch")
    from h5pack.torch import loader

    with h5pack.open(f"{web.store}?sig=topsecret") as store:
        web.faults[:] = [403] * 10_000
        with pytest.raises(StoreError, match=r"large\.h5: access is denied") as caught:
            list(loader(store, 500, shuffle=True, num_workers=1))
    assert "topsecret" not in str(caught.value)


def test_a_failure_within_hdf5_is_not_taken_for_damage(web):
    with h5py.File("other.h5", "w") as file:
        for number in range(4):
            file.create_dataset(f"{number}/x", data=X[:30], chunks=(10, 8192), compression="lzf")

    def read():
        with h5pack.open(f"{web.url}/other.h5", group="*", cache=False) as store:
            return store["x"][::40]

    assert np.array_equal(read(), X[[0, 10, 20]])
    for good in range(len(web.requests) - 2):
        web.faults[:] = [None] * good + [403] * 100
        with pytest.raises(StoreError, match=r"other\.h5: access is denied"):
            read()


def test_what_cannot_be_opened_says_why(web):
    Path("a.csv").write_text("a,b\n" * 1000)
    Path("empty.h5").touch()
    Path("cut.h5").write_bytes(Path("large.h5").read_bytes()[:100_000])
    problems = {
        "a.csv": "not an HDF5",
        "empty.h5": "not an HDF5",
        "cut.h5": "cut short",
        "no.h5": "no such file",
    }
    for name, problem in problems.items():
        with pytest.raises(StoreError, match=f"{name}.*{problem}"):
            h5pack.open(f"{web.url}/{name}")
    with pytest.raises(StoreError, match=r"the cache .*a\.csv cannot be used"):
        h5pack.open(web.store, cache="a.csv")
    web.ranges = False
    with pytest.raises(StoreError, match="does not send ranges"):
        h5pack.open(web.store)


# The cache


@pytest.mark.posix("it looks at /proc and at modes")
def test_the_cache_is_private_and_is_let_go(web):
    def descriptors():
        links = map(os.path.realpath, Path("/proc/self/fd").iterdir())
        return [link for link in links if link.startswith(os.path.abspath("cache"))]

    with h5pack.open(web.store) as store:
        store[5]
        assert descriptors()
    assert not descriptors()
    assert not [path for path in [Path("cache"), *Path("cache").rglob("*")] if path.stat().st_mode & 0o077]


def test_other_versions_and_queries_have_entries_of_their_own(web):
    for value, query in enumerate(["", "", "?id=2"]):
        with h5pack.Writer("a.h5", overwrite=True) as writer:
            writer.append(np.full(4, value))
        os.utime("a.h5", ns=(1, 1 + min(value, 1)))
        with h5pack.open(f"{web.url}/a.h5{query}") as store:
            assert store["data"][0][0] == value
    web.versions = False
    h5pack.open(web.store).close()
    assert len(entries()) == 3


def test_idle_entries_are_evicted_oldest_first_and_open_ones_never(web):
    def visit(name):
        """Gives the bytes that a look at half of the store fetched."""
        web.take_bytes()
        with h5pack.open(f"{web.store}?{name}=1", cache_size=int(1.8 * web.size)) as store:
            assert np.array_equal(store["x"][:2000], X[:2000])
        return web.take_bytes()

    assert [visit(name) > 1 for name in "abacab"] == [True, True, False, True, False, True]
    with h5pack.open(f"{web.store}?a=1") as held:
        before = entries()
        assert [visit("d") > 1, visit("d") > 1] == [True, True]  # it does not fit, so it is streamed
        assert entries() == before and np.array_equal(held["x"][:2000], X[:2000])


@pytest.mark.parametrize("harm", ["zeros", "rows", "tables", "cut", "rows while open", "cut while open"])
def test_a_damaged_entry_is_fetched_again(web, harm):
    with h5pack.open(web.store) as store:
        store["x"][:1000]
    [entry] = entries()
    store = h5pack.open(web.store, verify=True) if "open" in harm else None
    if store is not None:
        store._view.files.members[0].file.read(address_of(500), 100)  # which has the page trusted
    if harm.startswith("cut"):
        os.truncate(entry, 1000)
    elif harm == "tables":
        overwrite(entry, web.size, b"\1" * (entry.stat().st_size - web.size))
    else:
        overwrite(entry, *((0, bytes(web.size)) if harm == "zeros" else (address_of(500), b"damage")))
    with store or h5pack.open(web.store, verify=False) as store:
        assert np.array_equal(store["x"][:1500], X[:1500])


def test_bytes_that_were_damaged_on_the_way_do_not_stay(web):
    with h5pack.open(web.store) as store:
        store[2000]
        web.faults[:] = ["zeros"]
        assert np.array_equal(store["x"][2008], X[2008]) and not web.faults


@pytest.mark.parametrize("part", ["signature", "header", "index"])
def test_damaged_structure_does_not_stay_in_the_cache(web, part):
    data, stamp = Path("large.h5").read_bytes(), os.stat("large.h5").st_mtime_ns
    address = {"signature": 1, "header": 100, "index": data.index(b"TREE\1\0", len(data) // 2)}[part]

    def read(byte):
        overwrite("large.h5", address, bytes([byte]))
        os.utime("large.h5", ns=(stamp, stamp))  # the same version, as when an answer is damaged on the way
        with h5pack.open(web.store) as store:
            return store["x"][::50]

    with pytest.raises(StoreError):
        read(data[address] ^ 0x5A)
    assert np.array_equal(read(data[address]), X[::50])


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_reading_goes_on_when_the_entry_is_emptied_between_epochs(web, shuffle):
    with h5pack.open(web.store) as store:
        assert run_epoch(store, shuffle=shuffle) == ROWS
        for thread in threading.enumerate():
            if thread.name == "h5pack-sweep":
                thread.join()
        os.truncate(*entries(), 0)
        assert run_epoch(store, shuffle=shuffle, epoch=1) == ROWS


def test_small_rows_are_not_fetched_one_by_one_once_the_entry_is_emptied(web):
    with h5pack.Writer("small.h5") as writer:
        writer.extend({"x": np.arange(80_000.0).reshape(-1, 16)})
    with h5pack.open(f"{web.url}/small.h5") as store:
        expected = store["x"][:]
        os.truncate(*entries(), 0)
        before, rows = len(web.requests), np.random.default_rng(0).permutation(len(store))[:500]
        np.testing.assert_array_equal(store["x"][rows], expected[rows])
    assert len(web.requests) - before < 20


DIE_WHILE_WRITING = """
import os, sys, h5pack.system
def write_at(descriptor, data, address, real=h5pack.system.write_at, calls=iter(range(1000))):
    if next(calls) == int(sys.argv[2]):
        real(descriptor, data[: len(data) // 2], address)
        os.kill(os.getpid(), 9)
    return real(descriptor, data, address)
h5pack.system.write_at = write_at
list(h5pack.open(sys.argv[1]).batches(100, shuffle=True, epoch=0))
"""


def test_a_kill_leaves_a_cache_that_can_be_used(web):
    for writes in "143":
        assert abs(subprocess.call([sys.executable, "-c", DIE_WHILE_WRITING, web.store, writes])) == 9
    with h5pack.open(web.store, verify=False) as store:
        assert run_epoch(store) == ROWS


def test_a_full_disk_gives_right_rows_now_and_later(web, monkeypatch):
    def write_at(descriptor, data, address, real=system.write_at):
        if address > web.size // 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data[: 1 << 19], address)

    with h5pack.open(web.store, verify=False) as store, monkeypatch.context() as patches:
        patches.setattr(system, "write_at", write_at)
        assert run_epoch(store) == ROWS
    with h5pack.open(web.store, verify=False) as store:
        assert run_epoch(store) == ROWS


def test_a_pickled_store_finds_its_bytes_without_the_cache_it_had(web):
    with h5pack.open(web.store) as store:
        for epoch in range(2):
            run_epoch(store, epoch=epoch)
        pickled = pickle.dumps(store)
    shutil.rmtree("cache")
    with pickle.loads(pickled) as copy:
        assert np.array_equal(copy["x"][::40], X[::40])


# Commands


@pytest.mark.parametrize("compression", ["none", "blosc"])
def test_reports_agree_with_those_of_the_local_file(web, compression):
    write_mixed("a.h5", compression=compression)
    url = f"{web.url}/a.h5?sig=topsecret"
    [found], [expected] = (info.describe(each, None, stats=True, complete=True) for each in (url, "a.h5"))
    assert "topsecret" not in json.dumps([found, doctor.examine(url, None, 0)])
    assert found | {"path": "", "h5py": ""} == expected | {"path": "", "h5py": ""}
    assert verify(url, None, 2, int).stores == verify("a.h5", None, 2, int).stores


def test_commands_fetch_only_what_they_need(web, cli):
    info.describe(web.store, None, stats=False, complete=True)
    assert doctor.examine(web.store, None, 0)["ok"]
    assert cli("cat", web.store, "--fields", "y", "--rows", "-2:").stdout == "y\n3998\n3999\n"
    assert web.take_bytes() < 0.02 * web.size and not os.path.exists("cache")
    with h5pack.open(web.store, cache=False) as store:
        assert len(list(to_csv(store, slice(2000, 2002)))) == 2
    assert web.take_bytes() < 0.01 * web.size


def test_verify_reads_the_object_and_not_the_cache(web):
    with h5pack.open(web.store) as store:
        store[2000]
    about = os.stat("large.h5")
    overwrite("large.h5", address_of(2000), b"damage")
    os.utime("large.h5", ns=(about.st_atime_ns, about.st_mtime_ns))
    web.sent.clear()
    web.requests.clear()
    [fault] = verify(web.store, None, 2, int).stores[0].faults
    assert fault.field == "x" and fault.rows[0][0] <= 2000 < fault.rows[0][1]
    assert web.take_bytes() < 1.05 * web.size and len(web.requests) < 200
    web.faults[:] = [None] * (len(web.requests) - 20) + [403] * 1000
    result = verify(web.store, None, 2, int)
    assert "access is denied" in result.error and not result.stores


def write_parts(count):
    for number in range(count):
        Path(f"{number}.csv").write_text(f"x,kind\n{number},a\n{number}.5,kind {number}\n")
    for number in range(count):
        h5pack.convert("*.csv", f"part{number}.h5", part=f"{number}/{count}", dtype={"kind": "category"})


def test_merge_takes_urls_and_keeps_neither_their_secrets_nor_a_cache(web, cli):
    write_parts(3)
    done = cli("merge", f"{web.url}/part*.h5?sig=topsecret", "-o", f"{web.url}/all.h5", "--json")
    h5pack.merge("part*.h5", "local.h5")
    with h5pack.open("all.h5") as store, h5pack.open("local.h5") as local:
        assert_same(store[:], local[:])
        assert store["kind"].categories == local["kind"].categories and store.sources == local.sources
    assert "topsecret" not in done.stdout + done.stderr + Path("all.h5").read_text("latin-1")
    assert not os.path.exists("cache")
    failed = cli("merge", f"{web.url}/part0.h5?sig=topsecret", "part2.h5", "-o", "some.h5", code=1)
    assert "part 1/3 is missing" in failed.stderr


def test_merge_fetches_a_part_once_and_in_large_ranges(web):
    h5pack.merge([web.store], "copy.h5")
    assert web.take_bytes() < 1.05 * web.size and len(web.requests) < 200
    with h5pack.open("copy.h5") as store:
        assert run_epoch(store) == ROWS


@pytest.mark.parametrize("group", ["", "train"])
@pytest.mark.parametrize("query", ["", "?sig=topsecret&se=12:00"])
def test_like_takes_a_url(web, group, query):
    Path("a.csv").write_text("x,kind\n1,p\n2,q\n")
    Path("b.csv").write_text("x,kind\n3,q\n")
    h5pack.convert("a.csv", "model.h5", dtype={"kind": "category"}, to_group=group or None)
    h5pack.convert("b.csv", "b.h5", like=f"{web.url}/model.h5{group and ':'}{group}{query}")
    with h5pack.open("b.h5") as store:
        assert store["kind"][:].tolist() == [1]
    assert all(path == f"/model.h5{query}" for _, path, _ in web.requests)
    assert b"topsecret" not in Path("b.h5").read_bytes()


def test_like_fetches_no_rows(web):
    np.savez("a.npz", x=X[:2], y=np.arange(2))
    h5pack.convert("a.npz", "a.h5", like=web.store)
    assert web.take_bytes() < 0.01 * web.size


# Parts of rows


@BOTH
@pytest.mark.parametrize("other", [(160, 160, 160), (40, 160, 160), (50, 60, 70)])
@pytest.mark.parametrize("compression", ["none", "blosc"])
def test_slices_and_patches_fetch_only_their_tiles(web, cache, other, compression):
    rng = np.random.default_rng(0)
    rows = [rng.random(shape, np.float32) for shape in ((160, 160, 160), other)]
    ragged = ["x"] * (other != rows[0].shape)
    with h5pack.Writer("v.h5", ragged=ragged, access="patches", compression=compression) as writer:
        writer.extend({"x": rows, "y": [0, 1]})
    store = h5pack.open(f"{web.url}/v.h5", cache=cache)
    assert np.array_equal(store["x"][0, 40:70, 5:20, 100:], rows[0][40:70, 5:20, 100:])
    [batch] = store.patches((32, 32, 32)).select([0, 1]).batches(2)
    assert np.array_equal(batch["x"], [rows[0][:32, :32, :32], rows[0][:32, :32, 32:64]])
    [batch] = store.select([0]).batches(1, crop={"x": (16, 16, 16)})
    assert np.array_equal(batch["x"][0], rows[0][72:88, 72:88, 72:88])
    assert web.take_bytes() < rows[0].nbytes / 3
