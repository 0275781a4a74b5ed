"""Which files the arguments stand for, and in what order."""

import gzip
import io
import os
import pickle
import random
import re
import sys
import tarfile
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from shell import WINDOWS, words

from h5pack.errors import DataError, UsageError
from h5pack.files import archives
from h5pack.files.fetching import fetch_ahead
from h5pack.files.finding import Search, find_sources
from h5pack.files.listing import Home, ListingBuilder
from h5pack.files.source import ChangedError
from h5pack.formats.options import ReadOptions
from h5pack.ingest.search import find_readable


def make(*paths, data=b"1,2\n"):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def find(*arguments, ignore=(), **options):
    return find_readable(arguments, ReadOptions(**options), ignore=ignore)


def paths(*arguments, **options):
    return list(find(*arguments, **options).paths())


def contents(sources):
    found = {}
    for source in sources:
        with source.open() as stream:
            found[source.path] = stream.read()
    return found


def pack(path, files, format=tarfile.PAX_FORMAT, method=zipfile.ZIP_DEFLATED):
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(path, "w:" + path.partition(".tar")[2].lstrip("."), format=format) as archive:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return Path(path).read_bytes()


def fill(root, *names, data=b"1,2\n"):
    """A folder or, if its name has an ending, an archive."""
    if "." in root:
        pack(root, dict.fromkeys(names, data))
    else:
        make(*(f"{root}/{name}" for name in names), data=data)


def test_a_folder_is_searched_in_natural_order_and_arguments_keep_theirs():
    order = ["d/2/9.csv", "d/2/10.CSV", "d/2.csv", "d/10/1.csv.gz", "d/a.csv", "d/a1.csv", "d/B.npy"]
    make(*order, "z.csv")
    listing = find("z.csv", "d", "d/2/")
    assert list(listing.paths()) == ["z.csv", *order, *order[:2]]
    assert [source.named for source in listing][:2] == [True, False]
    assert (listing.all_local, listing.has_pipe, listing.notes) == (True, False, [])
    assert (listing.sizes[3], listing.mtimes[3]) == (4, os.stat("d/2.csv").st_mtime_ns)


@pytest.mark.parametrize("argument", ["d", "d/*1*.csv", "@list"])
def test_the_shortcut_for_plain_files_matches_the_full_check(argument):
    names = [f"d/{i}.csv" for i in range(1500)]
    for i, name in enumerate(names):
        make(name, data=b"1" * (i % 7))
    Path("list").write_text("\n".join(names))
    quick, full = find("d/7.csv", argument), find("d/7.csv", argument, exclude=("nothing",))
    assert list(quick) == list(full)
    assert list(quick.paths())[1:] == [name for name in names if "*" not in argument or "1" in name]


def test_what_a_folder_passes_over():
    make("d/1.csv", "d/part-0", "d/shard.001", "d/.2.csv", "d/.git/3.csv", "d/__MACOSX/4.csv", "d/_SUCCESS")
    make("d/out.h5", "d/labels.csv", "d/notes.md", "d/README.txt", "d/LICENSE")
    make("d/blob", "d/logo.png", data=b"\x89PNG" + bytes(99))
    make("d/notes.log") if WINDOWS else os.mkfifo("d/fifo")
    listing = find("d", ignore=[os.path.realpath(path) for path in ("d/out.h5", "d/labels.csv", "absent")])
    assert list(listing.paths()) == ["d/1.csv", "d/part-0", "d/shard.001"]
    unknown, image, hidden = (note.text for note in listing.notes)
    assert "passed over 5 files of no known format" in unknown
    assert "passed over 1 file of the format image, such as d/logo.png" in image
    assert "passed over 1 file with a hidden name, such as d/.2.csv" in hidden
    assert not find("d/*.csv").notes
    assert paths("d/.2.csv", "d/notes.md", "d/README.txt") == ["d/.2.csv", "d/notes.md", "d/README.txt"]


def test_unknown_extensions_are_read_when_asked_for():
    make("d/1.log")
    with pytest.raises(DataError, match=r"no files to read.*1 file of no known format.*--include .\*\.log."):
        find("d")
    assert paths("d", include=("*.log",)) == paths("d", format="csv") == paths("d/*") == ["d/1.log"]
    make("d/a.csv")
    assert paths("d/*") == ["d/a.csv"]
    assert paths("d/*.log") == ["d/1.log"]


@pytest.mark.parametrize("root", ["d", "d.zip"])
def test_spare_endings_are_read_only_where_there_is_nothing_else(root):
    search = Search([".csv"], lambda head, suffix: False, spare_suffixes=[".arff"])
    fill(root, "iris.arff")
    alone = find_sources([root], search)
    assert (alone.path_list(), alone.notes) == ([f"{root}/iris.arff"], [])
    fill(root, "iris.arff", "iris.csv")
    beside = find_sources([root], search)
    assert beside.path_list() == [f"{root}/iris.csv"]
    assert "iris.arff" in beside.notes[0].text


def exclude_as_advised(root, problem):
    with pytest.raises(DataError, match=problem) as caught:
        find(root)
    return paths(root, exclude=(*words(re.search(r"--exclude (.*?) or a glob", str(caught.value))[1]),))


@pytest.mark.parametrize("root", ["d", "d.zip"])
@pytest.mark.parametrize("odd", ["day3.xlsx", "day3", "more.csv.crdownload", "more.csv.lz4", "june.arff"])
def test_a_file_of_rows_is_not_passed_over(root, odd):
    fill(root, "day1.csv", "day2.csv", odd, data=bytes(range(32)) * 9)
    assert exclude_as_advised(root, f"{odd}: it may hold rows") == [f"{root}/day1.csv", f"{root}/day2.csv"]


def test_companions_of_the_sources_are_passed_over():
    fill("d", "day1.csv", "day1.csv.bak", "day1.png", "plot.png", "fig2.png", "codebook.xlsx", "README.txt")
    assert paths("d") == ["d/day1.csv"]


@pytest.mark.parametrize("root", ["d", "d.zip"])
@pytest.mark.parametrize("copy", ["a.csv.gz", "a.parquet"])
def test_a_file_beside_its_copy_is_refused(root, copy):
    fill(root, "a.csv", "a.more.csv", copy, "other/a.csv", "b.001", "b.002")
    assert len(exclude_as_advised(root, f"{copy}: it seems to hold the rows of {root}/a.csv again")) == 5
    assert len(find(f"{root}/a.csv", f"{root}/{copy}")) == 2


@pytest.mark.parametrize("archive", ["d/a.zip", "d/a.tar.gz"])
@pytest.mark.parametrize("unpacked", ["d/in/1.csv", "d/a/in/1.csv"])
def test_an_archive_beside_its_unpacked_copy_is_refused(archive, unpacked):
    make(unpacked, data=b"other rows\n")
    fill(archive, "in/1.csv")
    assert len(find("d")) == 2
    make(unpacked)
    assert exclude_as_advised("d", f"{archive}: it seems to hold the rows of {unpacked}") == [unpacked]


@pytest.mark.parametrize("root", ["d", "d.zip", "d.tar.gz"])
def test_every_ordinary_file_is_a_source_of_bytes(root):
    names = ["cat/1.jpg", "cat/2", "inner.zip", "README"]
    fill(root, *names, ".DS_Store", data=pack("inner.zip", {"a.csv": b"1\n"}))
    listing = find(root, format="bytes")
    assert (listing.path_list(), listing.notes) == ([f"{root}/{name}" for name in names], [])
    assert listing[2].read_bytes() == Path("inner.zip").read_bytes()


@pytest.mark.parametrize("root", ["d", "d.tar"])
def test_files_that_a_glob_misses_by_their_case_are_reported(root):
    fill(root, "1.csv", "2.CSV", "3.md")
    for listing in (find(f"{root}/*.csv"), find(root, include=("*.csv",))):
        assert listing.path_list() == [f"{root}/1.csv"]
        [note] = listing.notes
        assert f"1 file spelled in another case, such as {root}/2.CSV" in note.text
    for listing in (find(f"{root}/*.csv", f"{root}/*.CSV"), find(f"{root}/*.[cC][sS][vV]")):
        assert (len(listing), listing.notes) == (2, [])
    assert not find(f"{root}/*.csv", exclude=("2.*",)).notes


def test_what_exclude_misses_by_its_case_is_reported():
    make("d/1.csv", "d/Old/2.csv")
    listing = find("d", exclude=("old",))
    assert len(listing) == 2 and "--exclude does not match d/Old (" in listing.notes[0].text
    assert paths("d", exclude=("[!o]ld",)) == ["d/1.csv"]


@pytest.mark.windows("only Windows takes a path in another case")
def test_a_filter_may_spell_a_folder_as_the_source_does():
    make("Data/1.csv", "Data/Old/2.csv")
    assert paths("Data", exclude=(r"data\old",)) == ["Data/1.csv"]
    assert paths("Data", include=(r"data\old\*.csv",)) == ["Data/Old/2.csv"]


@pytest.mark.parametrize("root", ["d", "d.tar"])
def test_hidden_names_are_reported_unless_they_are_litter(root):
    fill(root, "1.csv", "._1.csv", ".1.csv.crc", ".git/config", "_tmp.-ext-1/1.csv", "a/.old/2.csv")
    assert [note.text.partition(" (")[0] for note in find(root).notes] == [
        f"passed over 1 file with a hidden name, such as {root}/a/.old"
    ]
    assert not find(root, exclude=(".*",)).notes
    assert paths(f"{root}/a/.old") == [f"{root}/a/.old/2.csv"]


@pytest.mark.parametrize("root", ["d", "d.zip"])
@pytest.mark.parametrize(
    ("kind", "log"),
    [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/0.commit")],
)
def test_a_table_with_a_log_is_refused_by_name(root, kind, log):
    fill(root, f"t/{log}", "t/data/0.parquet", "other/1.csv", "other/metadata/2.csv")
    for argument in (root, f"{root}/t", f"{root}/t/*/*.parquet"):
        with pytest.raises(DataError, match=f"^{root}/t: this is an? {kind} table") as caught:
            find(argument)
        assert f"{root}/t/data/0.parquet" in paths(argument, exclude=(str(caught.value).split()[-1],))
    assert len(find(f"{root}/**/*.csv")) == 2


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("d/*.csv", "d/2.csv d/10.csv d/[x].csv"),
        ("d/?.csv", "d/2.csv"),
        ("d/[!1[]*.csv", "d/2.csv"),
        ("d/[x].csv", "d/[x].csv"),
        ("d/*/*.csv", "d/a/1.csv"),
        ("**/1.*", "d/a/1.csv d/a/b/1.csv d/c/1.npy"),
        ("d/**/**/1.csv", "d/a/1.csv d/a/b/1.csv"),
        ("d/a/**", "d/a/1.csv d/a/b/1.csv"),
        ("d/[ac]", "d/a/1.csv d/a/b/1.csv d/c/1.npy"),
        ("d/*/", "d/a/1.csv d/a/b/1.csv d/c/1.npy"),
        ("d/.*/*.csv", "d/.h/1.csv"),
    ],
)
def test_globs(pattern, expected):
    make("d/10.csv", "d/2.csv", "d/[x].csv", "d/a/1.csv", "d/a/b/1.csv", "d/c/1.npy", "d/.h/1.csv")
    assert paths(pattern) == expected.split()


@pytest.mark.parametrize("root", ["test", "test.zip", "test.tar"])
def test_include_and_exclude(root):
    names = ["test/1.csv", "train/1.csv", "train/2.npy", "train/old/3.csv"]
    fill(root, *names)

    def kept(**options):
        return [names.index(path.partition("/")[2]) for path in paths(root, **options)]

    assert kept(include=("*.csv",)) == [0, 1, 3]
    assert kept(include=("train/*",)) == kept(exclude=("test",)) == kept(exclude=("test/1.*",)) == [1, 2, 3]
    assert kept(include=("train", "*.npy"), exclude=("old/",)) == [1, 2]
    with pytest.raises(DataError, match="--include and --exclude left out 4"):
        kept(include=("*.pkl",))


@pytest.mark.posix("symbolic links need a privilege")
def test_links_are_followed_but_not_in_a_circle():
    make("d/1.csv", "elsewhere/2.csv")
    for link, target in {
        "d/again": ".",
        "d/e": "../elsewhere",
        "d/self": "self",
        "elsewhere/up": "../d",
    }.items():
        os.symlink(target, link)
    os.symlink("gone", "d/z.csv")
    assert paths("d/**/*.csv") == ["d/1.csv", "d/e/2.csv", "d/z.csv"]
    with pytest.raises(DataError, match=r"d/z\.csv: the file has vanished"):
        find("d")[-1].open()


@pytest.mark.parametrize(
    "text",
    [b"b.csv\n\nd\na \xff.csv", b"\xef\xbb\xbfb.csv\r\nd/*\r\na \xff.csv\r\n", b"b.csv\0d\0a \xff.csv\0"],
)
def test_lists_keep_their_order(text, monkeypatch):
    odd = b"\xff" if os.name == "posix" else "é".encode()  # a name on Windows is always Unicode
    text, expected = text.replace(b"\xff", odd), ["b.csv", "d/1.csv", os.fsdecode(b"a %s.csv" % odd)]
    make(*expected)
    make("list.gz", data=gzip.compress(text))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert paths("@list.gz") == paths("@-") == expected


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("no.csv", "no.csv: no such file or folder"),
        ("a.csv/b", "a.csv/b: cannot be read" if os.name == "posix" else "a.csv/b: no such file"),
        ("*.npy", "*.npy: no file matches"),
        ("no/*.csv", "no/*.csv: no file matches"),
        ("empty", "empty: there are no files to read in it"),
        ("@no.txt", "no.txt: no such list"),
        ("@a.csv", "1,2: no such file"),
    ],
)
def test_an_argument_that_gives_nothing_is_an_error(argument, message):
    make("a.csv")
    os.mkdir("empty")
    with pytest.raises(DataError, match=re.escape(message)):
        find("a.csv", argument)


def test_stdin_cannot_be_given_twice():
    with pytest.raises(UsageError, match="only once"):
        find("-", "@-")


def test_a_listing_is_compact_and_can_be_cut_and_pickled():
    def path(i):
        return f"/a/rather/long/folder/name/that/all/paths/share/experiment{i // 48}_sensor{i % 48}.csv"

    builder, home = ListingBuilder(), Home()
    tracemalloc.start()
    for i in range(20_000):
        builder.add(home, path(i), i, -i)
    listing = builder.finish([])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 50 * len(listing)
    chosen = np.random.default_rng(0).integers(0, len(listing), 500)
    part = pickle.loads(pickle.dumps(listing.take(chosen)))
    assert [(s.path, s.size, s.mtime_ns) for s in part] == [(path(i), i, -i) for i in chosen]
    assert (part.path(7), part[-1].path) == (path(chosen[7]), path(chosen[-1]))
    assert list(listing.paths()) == list(map(path, range(20_000)))
    for cut in (slice(250, 800), slice(256, 512), slice(5, 5), slice(19_990, None), slice(None, None, -999)):
        sent = pickle.dumps(listing[cut])
        assert pickle.loads(sent).path_list() == list(map(path, range(20_000)[cut]))
        assert len(sent) < len(pickle.dumps(listing)) / 10


LONG = "deep/" * 25 + "é.csv"
FILES = {
    "./10.csv": b"10\n" * 50_000,
    LONG: b"7\n",
    "2.csv.gz": gzip.compress(b"2\n"),
    "1.csv": b"",
    "part": b"3\n",
}
UNPACKED = {"1.csv": b"", "2.csv.gz": b"2\n", "10.csv": FILES["./10.csv"], LONG: b"7\n", "part": b"3\n"}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *[("a.zip", {"method": method}) for method in (0, 8, 12, 14)],
        *[("a.tar", {"format": format}) for format in (0, 1, 2)],
        *[(f"a.tar.{codec}", {}) for codec in ("gz", "bz2", "xz")],
    ],
)
def test_members_are_sources_in_natural_order(name, how):
    pack(name, FILES | {"__MACOSX/._1.csv": b"\0", "notes.md": b"hello"}, **how)
    listing = find(name)
    expected = {f"{name}/{member}": data for member, data in UNPACKED.items()}
    assert list(contents(listing).items()) == list(expected.items())
    assert contents(reversed(pickle.loads(pickle.dumps(list(listing))))) == expected
    fetched = list(fetch_ahead(listing, budget_bytes=1000, small_bytes=1000))
    assert [source.data is not None for source in fetched] == [True, True, False, True, True]
    assert contents(fetched) == expected
    assert not listing.all_local and not listing[0].named and len(listing.notes) == 1
    assert paths(f"{name}/1*.csv", f"{name}/part") == [f"{name}/{n}" for n in ("1.csv", "10.csv", "part")]
    assert os.listdir() == [name]


def test_archives_are_known_by_content_and_may_be_nested_or_piped():
    inner = pack("in.zip", {"2.csv": b"2\n", "1.csv": b"1\n"})
    make("d/outer", data=pack("outer.tar.gz", {"b.csv": b"b\n", "a.zip": inner}))
    expected = {"/a.zip/1.csv": b"1\n", "/a.zip/2.csv": b"2\n", "/b.csv": b"b\n"}
    assert contents(find("d")) == {"d/outer" + name: data for name, data in expected.items()}
    if WINDOWS:  # it has no FIFOs
        return
    os.mkfifo("fifo")
    threading.Thread(
        target=Path("fifo").write_bytes, args=[Path("d/outer").read_bytes()], daemon=True
    ).start()
    assert contents(find("fifo")) == {"fifo" + name: data for name, data in expected.items()}


def test_zips_that_are_not_archives():
    np.savez("a.npz", x=[1])
    make("bare", "shards.zip", data=Path("a.npz").read_bytes())
    make("book.xlsx", data=pack("b.zip", {"[Content_Types].xml": b"", "xl/1.csv": b""}))
    assert paths("a.npz", "bare", "book.xlsx", "shards.zip") == [
        "a.npz",
        "bare",
        "book.xlsx",
        "shards.zip/x.npy",
    ]


@pytest.mark.posix("symbolic links need a privilege")
def test_links_in_a_tar_are_read_as_their_targets():
    make("d/1.csv", data=b"1\n")
    os.link("d/1.csv", "d/2.csv")
    os.symlink("1.csv", "d/3.csv")
    with tarfile.open("a.tar", "w") as archive:
        archive.add("d")
    assert contents(find("a.tar")) == {f"a.tar/d/{i}.csv": b"1\n" for i in (1, 2, 3)}


def test_links_in_a_tar_are_followed_to_the_end_or_refused():
    links = [
        ("b.csv", tarfile.SYMTYPE, "d/c.csv"),
        ("d/c.csv", tarfile.SYMTYPE, "../a.csv"),
        ("e.csv", tarfile.LNKTYPE, "d/c.csv"),
        ("a.csv", tarfile.LNKTYPE, "a.csv"),  # what GNU tar writes for a file that is named twice
        ("gone.csv", tarfile.SYMTYPE, "nothing.csv"),
        ("lost.csv", tarfile.LNKTYPE, "nothing.csv"),
        ("round.csv", tarfile.SYMTYPE, "round.csv"),
        ("tube.csv", tarfile.FIFOTYPE, ""),
    ]
    pack("a.tar", {"a.csv": b"1\n"})
    with tarfile.open("a.tar", "a") as archive:
        for name, kind, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            archive.addfile(entry)
    listing = find("a.tar", exclude=("gone.*", "lost.*", "round.*", "tube.*"))
    assert contents(listing) == {f"a.tar/{name}.csv": b"1\n" for name in ("a", "b", "d/c", "e")}
    with pytest.raises(DataError, match=r"a\.tar/gone\.csv: it may hold rows"):
        find("a.tar")


def test_links_in_a_zip_are_read_as_their_targets():
    link = zipfile.ZipInfo("d/b.csv")
    link.external_attr = 0o120777 << 16
    pack("a.zip", {"a.csv": b"1\n", link: b"../a.csv"})
    assert contents(find("a.zip")) == {"a.zip/a.csv": b"1\n", "a.zip/d/b.csv": b"1\n"}


def test_a_repeated_name_is_replaced_in_a_tar_and_refused_in_a_zip():
    files = {"a.csv": b"1\n", "./a.csv": b"2\n", "a~1.csv": b"3\n", "././a.csv": b"4\n"}
    pack("z.zip", files)
    pack("t.tar", files)
    assert contents(find("t.tar")) == {"t.tar/a.csv": b"4\n", "t.tar/a~1.csv": b"3\n"}
    assert ["'a.csv'" in note.text for note in find("t.tar").notes] == [True]
    with pytest.raises(DataError, match=r"a~2.csv: .*same name.*--exclude"):
        contents(find("z.zip"))
    assert contents(find("z.zip", exclude=("*~[0-9]*",))) == {"z.zip/a.csv": b"4\n"}


def test_copies_of_one_file_in_a_zip_count_once():
    pack("z.zip", {"a.csv": b"1\n", "./a.csv": b"1\n"})
    assert contents(find("z.zip")) == {"z.zip/a.csv": b"1\n"}


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
@pytest.mark.parametrize("window", [0, 32 << 20])
def test_threads_read_the_members_of_one_archive_at_once(name, window, monkeypatch):
    monkeypatch.setattr(archives, "_WINDOW_BYTES", window)
    rng = random.Random(0)
    files = {f"{i}.csv": rng.randbytes(100).hex().encode() * rng.randrange(400) for i in range(100)}
    pack(name, files)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda source: source.read_bytes(), find(name))) == list(files.values())


def test_threads_share_one_pass_over_a_compressed_tar():
    files = {f"{i}.csv": random.Random(i).randbytes(40_000) for i in range(50)}
    pack("a.tar.gz", files)
    sources = pickle.loads(pickle.dumps(list(find("a.tar.gz"))))  # as in a worker, which has read nothing
    assert sources[0].read_bytes() == files["0.csv"]
    os.remove("a.tar.gz")  # so it cannot be opened a second time
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda source: source.read_bytes(), sources)) == list(files.values())


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_an_archive_that_changed_since_it_was_listed(name):
    pack(name, {"1.csv": b"1\n"})
    os.utime(name, (1e9, 1e9))
    [source] = find(name)
    pack(name, {"1.csv": b"2\n"})
    with pytest.raises(ChangedError, match=f"^{name}: the file changed"):
        source.read_bytes()


def test_a_large_compressed_tar_is_read_in_its_own_order(monkeypatch):
    monkeypatch.setattr(archives, "HELD_BYTES", 1000)
    files = {f"{i}.csv": b"%d\n" % i * 999 for i in (3, 20, 1)}
    pack("a.tar.gz", files)
    pack("sorted.tar.gz", {"1.csv": b"1\n", "2.csv": b"2\n"})
    assert not find("sorted.tar.gz").notes
    listing = find("a.tar.gz")
    assert "in the order in which they were packed" in listing.notes[0].text
    assert [source.read_bytes() for source in listing] == list(files.values())


def test_an_archive_that_cannot_seek_is_held_only_up_to_a_limit(monkeypatch):
    make("a.zip.gz", data=gzip.compress(pack("a.zip", {"1.csv": b"1\n"})))
    assert contents(find("a.zip.gz")) == {"a.zip.gz/1.csv": b"1\n"}
    monkeypatch.setattr(archives, "HELD_BYTES", 10)
    with pytest.raises(DataError, match="save it as a plain file first"):
        find("a.zip.gz")


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_an_archive_that_is_cut_short_is_an_error(name):
    whole = pack(name, {f"{i}.csv": random.Random(i).randbytes(300).hex().encode() for i in range(3)})
    end = 3 * 1536 + 1 if name == "a.tar" else len(whole)
    for length in [*range(512, end, 128), end - 1]:
        make(name, data=whole[:length])
        with pytest.raises(DataError, match="cut short"):
            contents(find(name))


@pytest.mark.parametrize("method", [0, 8, 14])
def test_a_damaged_zip_never_gives_other_bytes(method):
    files = {f"{i}.csv": b"%d,1\n" % i * 30 for i in range(2)}
    whole, rng = pack("a.zip", files, method=method), random.Random(0)
    for _ in range(300):
        data = bytearray(whole)
        data[rng.randrange(4, len(data))] ^= 1 << rng.randrange(8)
        make("a.zip", data=data)
        try:
            assert set(contents(find("a.zip")).values()) <= set(files.values())
        except DataError as error:
            assert "a.zip" in str(error)


def test_any_tar_header_gives_members_or_a_clear_error():
    whole, rng = pack("a.tar", {"1.csv": b"1\n", LONG: b"2\n"}), random.Random(0)
    for _ in range(500):
        data, start = bytearray(whole), rng.choice([0, 1024, 2048])
        places = [start + 124, start + rng.randrange(124, 136), start + 156, 1536 + rng.randrange(12)]
        for place in rng.sample(places, 2):
            data[place] = rng.choice(b"\0\x80\xff -01257xgLKS")
        data[start + 148 : start + 156] = b" " * 8
        data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
        make("a.tar", data=data)
        try:
            contents(find("a.tar"))
        except DataError as error:
            assert "a.tar" in str(error)


def test_converting_archives_and_compressed_files(cli):
    pack("a.tar.gz", {"10.csv": b"a,b\n5,6\n", "9.csv.gz": gzip.compress(b"a,b\n3,4\n")})
    cli("convert", "-", "a.tar.gz", "-o", "out.h5", stdin=gzip.compress(b"a,b\n1,2\n"))
    with h5py.File("out.h5") as file:
        assert file["data"][:].tolist() == [[1, 2], [3, 4], [5, 6]]
