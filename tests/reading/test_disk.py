"""Reading what cannot stay in memory. Each way of doing so gives the batches that the page cache gives."""

import errno
import multiprocessing
import os
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from shell import QUICKEST_START

import h5pack
from h5pack import native, system
from h5pack.files import disks, pagecache
from h5pack.native.disk import Disk
from h5pack.reading import ahead, batches
from h5pack.reports.verify import verify
from h5pack.storage.read import btree, chunks, handle, headers
from h5pack.storage.write import pages

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
needs_kernels = pytest.mark.skipif(
    not hasattr(native.extension(), "read_fragments"), reason="the kernel that reads files is not in use"
)

ROWS = 3000
RNG = np.random.default_rng(0)
X = RNG.integers(1, 99, (ROWS, 750)).astype("f4")  # 21 rows in a chunk, and one in a page
FIELDS = {
    "x": X,
    "odd": RNG.integers(0, 256, (ROWS, 131), np.uint8),
    "sparse": np.where(np.arange(ROWS)[:, None] % 700 < 9, X[:, :100], 0),
    "id": np.arange(ROWS),
    "word": [f"word {n}" * (n % 30) for n in range(ROWS)],
    "tokens": [np.arange(n % 300) + n for n in range(ROWS)],
}
ORDERS = [{}, {"shuffle": True}, {"shuffle": "blocks"}, {"shuffle": True, "rank": 1, "world_size": 3}]


@pytest.fixture(autouse=True)
def _no_room(monkeypatch):
    """Nothing fits in memory, small stores have page sums too, and an epoch has many reads."""
    monkeypatch.setenv("H5PACK_PAGE_CACHE", "0")
    monkeypatch.setattr(disks, "is_in_memory", lambda descriptor: False)
    monkeypatch.setattr(pages, "_CHUNK_SUMS", 32)
    monkeypatch.setattr(pages, "_LEAST_SUMS", 32)
    monkeypatch.setattr(batches, "BUFFER_BYTES", 3 << 20)


KERNEL_WAYS = [
    pytest.param(each, marks=needs_kernels)
    for each in ("queue", "large sectors", "direct threads", "cached threads")
]


@pytest.fixture(params=[*KERNEL_WAYS, "python"])
def way(request, monkeypatch):
    def read_fragments(disk, *arguments, real=chunks.read_fragments, **options):
        return real(disk._replace(**changes[request.param]), *arguments, **options)

    changes = {"direct threads": {"queued": False}, "large sectors": {"alignment": 4096}}
    if request.param in changes:
        monkeypatch.setattr(chunks, "read_fragments", read_fragments)
    elif request.param == "cached threads":
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    elif request.param == "python":
        monkeypatch.setenv("H5PACK_PARSER", "python")


@pytest.fixture
def left_to_python(monkeypatch):
    """The chunks that the kernel has not taken."""
    left = set()

    def read_file(self, copies, out, real=chunks.Chunks._read_file):
        if threading.current_thread().name.startswith("h5pack-ahead"):
            left.update(copies["chunk"].tolist())
        real(self, copies, out)

    monkeypatch.setattr(chunks.Chunks, "_read_file", read_file)
    return left


def write(path="a.h5", fields=None, **options):
    with h5pack.Writer(path, ragged=["tokens"] if fields is FIELDS else [], **options) as writer:
        writer.extend(fields or {"x": X})


def uncached(view):
    return {info.path for info in ahead.Plan(view._view, scattered=True, every_row=True).uncached}


def as_lists(ragged):
    return [as_lists(each) for each in ragged] if isinstance(ragged, list) else ragged.tolist()


def check_epochs(view, orders=ORDERS):
    """Indexing goes through the page cache, so it is the plain way."""
    assert uncached(view)
    for options in orders:
        count = 0
        for batch, rows in view.batches(97, epoch=0, with_index=True, **options):
            count += len(rows)
            for name, expected in view[rows].items():
                if isinstance(expected, list):
                    assert as_lists(batch[name]) == as_lists(expected)
                else:
                    assert np.array_equal(batch[name], expected)
        assert count >= len(view) // options.get("world_size", 1)


def check_x(store, expected=X, **options):
    for batch, rows in store.batches(97, **{"shuffle": True, "epoch": 0, **options}, with_index=True):
        assert np.array_equal(batch["x"], expected[rows])


def address_of(row, dataset="x", rows_in_chunk=21):
    with h5py.File("a.h5") as file:
        corner = (row - row % rows_in_chunk, 0)[: file[dataset].ndim]
        return file[dataset].id.get_chunk_info_by_coord(corner).byte_offset


def flip(address):
    """As a disk would, without a change of the file's time."""
    before = os.stat("a.h5")
    with open("a.h5", "r+b") as file:
        system.write_at(file.fileno(), bytes([system.read_at(file.fileno(), 1, address)[0] ^ 16]), address)
    os.utime("a.h5", ns=(before.st_atime_ns, before.st_mtime_ns))


def drop_sums():
    """Make the store one of a release before 2.0."""
    with h5py.File("a.h5", "r+") as file:
        del file["_h5pack/pages"]


# The ways agree


@pytest.mark.parametrize(
    "tuning", [{}, {"checksum": False}, {"compression": "gzip"}, {"compression": "blosc"}]
)
def test_every_kind_of_field_in_every_order(way, tuning):
    write(fields=FIELDS, **tuning)
    check_epochs(h5pack.open("a.h5"), ORDERS[:3])


@pytest.mark.parametrize("tuning", [{}, {"checksum": False}, {"compression": "gzip"}])
@pytest.mark.parametrize("way", KERNEL_WAYS, indirect=True)
def test_the_kernel_leaves_nothing_of_a_sound_store_to_python(way, tuning, left_to_python):
    write(**tuning)
    for options in ORDERS[:2]:
        check_x(h5pack.open("a.h5"), **{"shuffle": False} | options)
    assert not left_to_python


def test_views_and_several_stores(monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_FRAGMENTS", 100)
    for path in "a.h5", "b.h5":
        write(path, FIELDS)
    drop_sums()
    store = h5pack.open(["a.h5", "b.h5"], fields=["x", "odd", "tokens"])
    for view in store.select(RNG.integers(2 * ROWS, size=500)), store.windows(4, stride=30), store:
        check_epochs(view)
    check_epochs(
        store, [{"shuffle": True, "bucket": "tokens"}, {"shuffle": True, "weights": X[:2000, :3].ravel()}]
    )


def test_many_small_parts():
    for number, part in enumerate(np.array_split(X, 12)):
        write(f"{number}.h5", {"x": part})
    for shuffle in False, True, "blocks":
        check_x(h5pack.open("*.h5"), shuffle=shuffle)


def test_windows_of_one_column():
    np.savetxt("a.csv", X[:, :3], "%d", ",", header="a,b,c", comments="")
    h5pack.convert("a.csv", "a.h5")
    check_epochs(h5pack.open("a.h5", fields=["b"]).windows(5, stride=2, pad_end=True))


@pytest.mark.parametrize("compression", ["none", "blosc"])
def test_blocks_of_large_rows_keep_their_order(monkeypatch, compression):
    write(fields=FIELDS, compression=compression)
    view = h5pack.open("a.h5", fields=["x", "tokens"]).windows(3, stride=2)
    assert ahead.Plan(view._view, scattered=False, every_row=True).places_rows
    options = {"shuffle": "blocks", "rank": 1, "world_size": 2}
    check_epochs(view, [options])
    orders = []
    for room in "0", "1G":
        monkeypatch.setenv("H5PACK_PAGE_CACHE", room)
        orders.append([rows.tolist() for _, rows in view.batches(9, epoch=0, with_index=True, **options)])
    assert orders[0] == orders[1]


def test_rows_of_several_chunks_and_runs_longer_than_the_queue(way):
    rows = RNG.integers(0, 256, (7, 2_500_001), np.uint8)
    for checksum in True, False:
        write(f"{checksum}.h5", {"x": rows}, checksum=checksum)
        check_x(h5pack.open(f"{checksum}.h5"), rows)
    with h5py.File("contiguous.h5", "w") as file:
        file["x"] = rows
    check_x(h5pack.open("contiguous.h5"), rows, shuffle=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (7, 100)},
        {"chunks": (9, 750), "fletcher32": True},
        {"compression": "gzip", "shuffle": True},
    ],
)
def test_other_programs_files(options):
    with h5py.File("a.h5", "w", userblock_size=512) as file:
        for number, part in enumerate(np.split(X[:900], [1, 40, 41, 500])):
            sides = (
                {"chunks": (min(len(part), options["chunks"][0]), options["chunks"][1])}
                if "chunks" in options
                else {}
            )
            file.create_dataset(f"{number}/x", data=part.astype(">f4"), **options | sides)
        file.create_dataset("5/x", (50, 750), "f4", chunks=(9, 750), fillvalue=3)[20] = 1
    check_epochs(h5pack.open("a.h5", group="*"))
    check_epochs(h5pack.open("a.h5", group="4", axis=1), ORDERS[:2])


@pytest.mark.parametrize(("shuffle", "width"), [(True, 750), ("blocks", 750), ("blocks", 3000)])
def test_loader_workers(shuffle, width):
    loader = pytest.importorskip("h5pack.torch").loader
    rows = X.reshape(-1, width)
    write(fields={"x": rows})
    store = h5pack.open("a.h5")
    check_x(store, rows)  # which leaves queues behind that a child cannot use
    options = {"shuffle": shuffle, "with_index": True}
    found = loader(store, 50, num_workers=2, multiprocessing_context=QUICKEST_START, **options)
    for (batch, _), (_, numbers) in zip(found, store.batches(50, epoch=0, **options), strict=True):
        assert np.array_equal(batch["x"], rows[numbers])


@pytest.mark.posix("Windows cannot fork")
def test_a_forked_child_goes_on_with_the_epoch():
    write()
    epoch = h5pack.open("a.h5").batches(10, shuffle=True, epoch=0, with_index=True)
    next(epoch)

    def finish():
        assert sum(np.array_equal(batch["x"], X[rows]) for batch, rows in epoch) == ROWS // 10 - 1

    child = multiprocessing.get_context("fork").Process(target=finish)
    child.start()
    finish()
    child.join()
    assert child.exitcode == 0


def test_batches_that_are_kept_are_not_overwritten(monkeypatch):
    monkeypatch.setattr(batches, "_TASK_BYTES", 1 << 20)
    rows = np.tile(X, (3, 1))
    write(fields={"x": rows})
    epoch = h5pack.open("a.h5").batches(350, with_index=True)
    kept = [(batch["x"][5:7], numbers[5:7]) for batch, numbers in epoch if numbers[0] % 1050 == 0]
    assert all(np.array_equal(values, rows[numbers]) for values, numbers in kept)


# Page sums


def read_bytes():
    return int(Path("/proc/self/io").read_text().split("read_bytes: ")[1].split()[0])


@needs_kernels
@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the system does not count reads")
def test_a_row_costs_its_own_pages_at_the_default_size(monkeypatch):
    monkeypatch.setattr(pages, "_CHUNK_SUMS", 4096)
    monkeypatch.setattr(pages, "_LEAST_SUMS", 1024)
    rows = np.tile(X, (2, 1))
    write(fields={"x": rows})
    with h5pack.open("a.h5") as store:
        if not store._view.files.members[0].file.direct().disk.queued:
            pytest.skip("this file system has no direct reads")
        before = read_bytes()
        check_x(store, rows, rank=0, world_size=30)
        assert read_bytes() - before <= 200 * 3 * 4096  # their chunks are five times that


def check_sums(path="a.h5", *, unknown=0):
    """The record against the format's rule, for all full chunks but the first few."""
    import imagecodecs

    with h5py.File(path) as file:
        rows, sums = file["x"][:], file["_h5pack/pages/x"][:].tolist()
    expected = [max(imagecodecs.h5checksum_fletcher32(row), 1) for row in rows[: len(rows) // 21 * 21]]
    assert sums == [0] * unknown + expected[unknown:]
    assert verify(path, None, 1, int).ok


def test_sums_follow_appends_syncs_merges_and_attached_fields():
    os.mkdir("in")
    for number in range(3):
        np.savez(f"in/{number}.npz", x=X[number * 500 : number * 500 + 500])
    h5pack.convert("in/0.npz", "a.h5")
    h5pack.convert("in/1.npz", "a.h5", append=True)
    check_sums()
    h5pack.convert("in", "b.h5", sync=True)
    np.savez("in/1.npz", x=X[-333:])
    h5pack.convert("in", "b.h5", sync=True)
    check_sums("b.h5")
    h5pack.merge(["a.h5", "b.h5"], "c.h5")
    check_sums("c.h5")
    h5pack.attach("a.h5", {"x": X[-1000:]}, overwrite=True)
    check_sums()


def test_a_store_without_sums_gets_them_for_appended_rows():
    write(fields={"x": X[:1000]})
    drop_sums()
    write(fields={"x": X[1000:]}, append=True)
    check_sums(unknown=1000 // 21 * 21)
    check_x(h5pack.open("a.h5"))


@needs_kernels
def test_only_pages_that_were_edited_or_lost_their_sums_cost_more(left_to_python):
    write()
    check_x(h5pack.open("a.h5"))
    assert not left_to_python
    edited = X.copy()
    with h5py.File("a.h5", "r+") as file:
        file["x"][100, 3] = edited[100, 3] = -1
        file["_h5pack/pages/x"][500] += 1
        file["_h5pack/pages/x"].resize((2000,))
    check_x(h5pack.open("a.h5"), edited)
    assert left_to_python == {100 // 21, 500 // 21}


def test_rows_do_not_depend_on_the_record_of_sums():
    write()
    with h5py.File("a.h5") as file:
        header = h5py.h5o.get_info(file["_h5pack/pages/x"].id).addr
    index = headers.find_placement(handle.OpenFile("a.h5"), 0, header).address
    for address in (
        header + 9,
        index,
        address_of(0, "_h5pack/pages/x"),
    ):
        flip(address)
        check_x(h5pack.open("a.h5", fields="x"))
        flip(address)


# Damage and errors


@pytest.mark.parametrize("kind", ["sums", "no sums", "gzip"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_flipped_bit_never_reaches_a_batch(way, kind, shuffle):
    write(compression="gzip" if kind == "gzip" else "none", chunk_rows=21)
    if kind == "no sums":
        drop_sums()
    flip(address_of(2100) + 3001)
    with pytest.raises(h5pack.StoreError, match=r"'x', rows 2100 to 2120: a chunk fails its checksum"):
        check_x(h5pack.open("a.h5"), shuffle=shuffle)


@needs_kernels
@pytest.mark.parametrize("compression", ["none", "blosc"])
def test_a_bit_that_flips_between_epochs_is_found(compression):
    write(compression=compression, chunk_rows=21)
    store = h5pack.open("a.h5")
    check_x(store, shuffle=False)
    flip(address_of(2100) + 3001)
    with pytest.raises(h5pack.StoreError, match="fails its checksum"):
        check_x(store)


def test_a_zeroed_chunk_is_found_even_if_its_sums_are_zeroed_too(way):
    write()
    with h5py.File("a.h5", "r+") as file:
        file["x"][21:42] = file["_h5pack/pages/x"][21:42] = 0
    with pytest.raises(h5pack.StoreError, match="has been zeroed"):
        check_x(h5pack.open("a.h5"))


@pytest.mark.parametrize("queued", [True, False])
def test_a_read_that_fails_is_tried_plainly_and_is_then_a_store_error(monkeypatch, queued):
    def fail(descriptor, buffer, address, real=system.read_into):
        if address == broken:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(descriptor, buffer, address)

    write(chunk_rows=21, compression="gzip")
    with open("a.h5", "ab") as unreadable:
        store, broken = h5pack.open("a.h5"), address_of(0)
        store._view.files.members[0].file.direct().disk = Disk(unreadable.fileno(), 512, queued)
        check_x(store)
        monkeypatch.setattr(system, "read_into", fail)
        with pytest.raises(h5pack.StoreError, match=r"a\.h5: Input/output error"):
            check_x(store)


def test_a_file_that_is_cut_short_during_a_read(way, monkeypatch):
    write()
    store = h5pack.open("a.h5")
    store[:]
    monkeypatch.setattr(handle.OpenFile, "check", lambda file: None)  # as if that had just passed
    monkeypatch.setattr(handle.OpenFile, "mapped", lambda file: pytest.fail("the file was mapped"))
    os.truncate("a.h5", address_of(2100) + 5000)
    with pytest.raises(h5pack.StoreError, match="cut short"):
        check_x(store)


# Memory


def test_reading_ahead_is_bounded_and_ends_with_the_iterator(monkeypatch):
    monkeypatch.setattr(batches, "BUFFER_BYTES", 64 << 20)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (1 << 17, 3000), "f4")[-1] = 1  # 1.5 GB of holes
    store = h5pack.open("a.h5")
    for shuffle in False, True, "blocks":
        tracemalloc.start()
        epoch = store.batches(64, shuffle=shuffle, epoch=0)
        for _ in range(200):
            next(epoch)
        time.sleep(0.2)  # so that it gets as far ahead as it will
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        epoch.close()
        assert peak_bytes < 220e6  # the kernel's queues take up to 34 MB more
        assert not [each for each in threading.enumerate() if each.name.startswith("h5pack-ahead")]


def test_the_first_batch_reads_little_of_a_deep_index(monkeypatch):
    def read(self, level, height, real=btree.BTree._read):
        nodes.append(len(level.addresses))
        return real(self, level, height)

    nodes, values = [], np.arange(40_000)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1,))
    monkeypatch.setattr(btree, "_MAX_TOP_NODES", 1)
    monkeypatch.setattr(btree.BTree, "_read", read)
    store = h5pack.open("a.h5")
    assert not nodes
    assert store["x"][[5, 39_999]].tolist() == [5, 39_999]
    assert nodes == [1, 2, 2]
    check_x(store, values)


def test_what_goes_round_the_cache_follows_from_the_view_and_the_room(monkeypatch):
    write(fields=FIELDS)
    write("packed.h5", {"x": np.zeros_like(X)}, compression="gzip")
    store = h5pack.open("a.h5")
    monkeypatch.setenv("H5PACK_PAGE_CACHE", "20M")
    assert not uncached(store)
    monkeypatch.setenv("H5PACK_PAGE_CACHE", "6M")
    assert uncached(store) == uncached(store.select(slice(None, None, 10))) == {"/x", "/tokens/values"}
    assert not uncached(store.select(slice(500)))
    assert not uncached(h5pack.open("a.h5", fields=["id", "tokens"]))
    assert not uncached(h5pack.open("packed.h5"))
    monkeypatch.setenv("H5PACK_PAGE_CACHE", "much")
    with pytest.raises(h5pack.UsageError, match="H5PACK_PAGE_CACHE takes a size"):
        next(store.batches(10))


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {}, 8_192_000),
        (
            "0::/job/step",
            {"job/memory.max": 5000, "job/memory.current": 4000, "job/step/memory.max": "max"},
            1000,
        ),
        (
            "0::/job",
            {
                "job/memory.high": 5000,
                "job/memory.current": 4000,
                "job/memory.stat": "file 7\nactive_file 20\ninactive_file 300",
            },
            1320,
        ),
        ("0::/other", {"job/memory.max": 5000}, 8_192_000),
        (
            "4:memory:/docker/abc\n0::/",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.stat": "total_inactive_file 5"},
            905,
        ),
        ("4:cpu,memory:/job", {"memory/job/memory.limit_in_bytes": 9223372036854771712}, 8_192_000),
    ],
)
def test_the_room_is_the_least_that_the_machine_and_the_own_cgroups_leave(monkeypatch, own, files, expected):
    monkeypatch.delenv("H5PACK_PAGE_CACHE")
    monkeypatch.setattr(pagecache, "_ROOT", Path.cwd())
    texts = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8000 kB", "proc/self/cgroup": own}
    for name, text in (texts | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    assert pagecache.room_bytes() == expected


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="there is no folder in memory")
@pytest.mark.posix("Windows has no folder in memory")
def test_a_file_in_memory_keeps_its_map(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("H5PACK_PAGE_CACHE", "0")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write(f"{folder}/a.h5", {"x": X[:50]})
        assert not uncached(h5pack.open(f"{folder}/a.h5"))
