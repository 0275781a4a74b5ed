"""Remote sources and outputs, against an HTTP server and an S3 server on loopback."""

import gc
import gzip
import http.client
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import zipfile
from contextlib import closing
from email.utils import formatdate
from pathlib import Path

import h5py
import numpy as np
import pytest
from servers import Handler, free_ports, run_server, serve, stay_on_this_machine
from shell import H5PACK

import h5pack
from h5pack.errors import DataError, StoreError, UsageError
from h5pack.files import remote
from h5pack.files.fetching import fetch_ahead
from h5pack.files.remote import clients, download
from h5pack.files.urls import redact, split_url, url_name
from h5pack.ingest.search import find_readable

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")

BIG = np.random.default_rng(0).bytes(300_000).hex().encode()


@pytest.fixture(autouse=True)
def _stay_on_this_machine(monkeypatch):
    stay_on_this_machine(monkeypatch)


@pytest.fixture
def web():
    with serve() as server:
        yield server


@pytest.fixture(scope="module")
def s3_server():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    [port] = free_ports(1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with run_server(command, port, MOTO_S3_DEFAULT_MAX_KEYS="7") as url:
        yield url


@pytest.fixture
def s3(s3_server, _stay_on_this_machine, monkeypatch):
    """The bucket ``bucket``, whose listings come in pages of seven."""
    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    system = s3fs.S3FileSystem(endpoint_url=s3_server, use_listings_cache=False)
    system.makedirs("bucket", exist_ok=True)
    return system


def find(*arguments):
    return find_readable(arguments)


def read(source):
    with source.open() as stream:
        return stream.read()


def data_of(path):
    with h5py.File(path) as file:
        return file["data"][:].tolist()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p%40ss@host:8080/a.csv?X-Amz-Signature=abc#top", "https://host:8080/a.csv"),
        ("https://token@host/a@b.csv?abc", "https://host/a@b.csv"),
        ("http://host:80/a@b.csv", "http://host:80/a@b.csv"),
        ("s3://KEY:se/cr+et@bucket/a.csv", "s3://bucket/a.csv"),
        ("s3://bucket/day=1/part-?.csv", "s3://bucket/day=1/part-?.csv"),
        ("gs://bucket/a.csv?sig=abc", "gs://bucket/a.csv"),
        ("me@work/a?.csv", "me@work/a?.csv"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize(
    ("query", "choice"),
    [
        ("?id=1&dl=true", r"\?id=1&dl=true"),
        ("?st=CA", r"\?st=CA"),
        ("?id=1&sp=r&st=2030&skt=2029&sig=topsecret", r"\?id=1"),
        (
            "?X-Amz-Date=1&X-Amz-Signature=topsecret&versionId=0123456789abcdef",
            r"\?versionId=0123456789abcdef",
        ),
        ("?access_token=topsecret&password=topsecret", ""),
        (
            "?api_key=topsecret&x=topsecret12345&topsecret&pageToken=2",
            r"\?api_key=~\w+&x=~\w+&~\w+&pageToken=~\w+",
        ),
    ],
)
def test_a_url_is_known_by_the_part_of_its_query_that_chooses_the_file(query, choice):
    name = url_name(f"https://host/a.csv{query}")
    assert re.fullmatch(rf"https://host/a\.csv{choice}", name) and "topsecret" not in name
    assert url_name(name) == name


def test_append_tells_urls_apart_by_their_query_but_not_by_their_signature():
    class ById(Handler):
        def do_GET(self):
            self.reply(200, {"ETag": '"1"'}, b"a,b\n%b,0\n" % self.path[-1:].encode())

    with serve(ById) as server:
        for query in ("sig=one&id=1", "sig=two&id=2", "sig=three&id=1"):
            h5pack.convert(f"{server.url}/get.csv?{query}", "out.h5", append=True, include="*.csv")
    assert data_of("out.h5") == [[1, 0], [2, 0]]


def test_append_knows_a_file_that_has_gained_a_query(web):
    Path("a.csv").write_bytes(b"a,b\n1,2\n")
    for query in ("", "?download=1"):
        h5pack.convert(f"{web.url}/a.csv{query}", "out.h5", append=True)
    assert data_of("out.h5") == [[1, 2]]


def test_names_on_a_web_server_are_those_on_its_disk(web):
    mark = "?" * (os.name == "posix")  # which no name on Windows can hold
    names = [f"d/3d=a%3Ab/50% of #1{mark}.csv", "d/3d=c/o'hare+é.csv", "d/3d=c/old copy.csv"]
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_bytes(b"a,b\n1,2\n")
    assert find(f"{web.url}/d").path_list() == [f"{web.url}/{name}" for name in names]
    h5pack.convert(f"{web.url}/d/", "out.h5", exclude="old copy*")
    with h5pack.open("out.h5") as store:
        assert [store["3d"].categories[code] for code in store["3d"][:]] == ["a:b", "c"]
    [source] = find(f"{web.url}/d/3d%3dc/o%27hare+%C3%A9.csv")
    assert (source.path, read(source)) == (f"{web.url}/{names[1]}", b"a,b\n1,2\n")
    assert web.requests[-1][1] == "/d/3d%3dc/o%27hare+%C3%A9.csv"


@pytest.mark.parametrize("argument", ["d/", "d/**/*.csv"])
def test_every_kind_of_link_is_followed_once(web, argument):
    os.makedirs("d/more")
    names = ["a.csv", "b.csv", "more/c.csv", "o'hare.csv"]
    for name in names:
        Path("d", name).write_bytes(b"1\n")
    links = [
        "a.csv",
        "'./a.csv'",
        '"b.csv?raw=1&amp;x"',
        '"o\'hare.csv"',
        "/d/more",
        "..",
        "?C=N",
        "mailto:a",
        "//[",
    ]
    Path("d/index.html").write_text("".join(f"<A class=x HREF={link}>x</A>" for link in links))
    assert find(f"{web.url}/{argument}").path_list() == [f"{web.url}/d/{name}" for name in names]


@pytest.mark.parametrize(("kind", "query"), [("text/csv", ""), ("application/json", "?format=json")])
def test_a_file_may_end_in_a_slash(kind, query):
    class Export(Handler):
        def do_GET(self):
            self.reply(200, {"Content-Type": kind}, b"rows")

    with serve(Export) as server:
        assert [read(source) for source in find(f"{server.url}/export/{query}")] == [b"rows"]


def test_a_glob_is_no_file_on_a_server_that_answers_for_any_path():
    class Anything(Handler):
        def do_GET(self):
            self.reply(200, {}, b"<a href=1.csv> <a href=2.csv>")

    with serve(Anything) as server:
        assert len(find(f"{server.url}/*.csv")) == 2


def test_a_redirect_keeps_its_spelling(web):
    Path("a.csv").write_bytes(b"1\n")
    signed = "/a.csv?name=UTF-8%27%27a.csv&type=text%2Fcsv&Signature=abcd"
    web.faults[:] = [(302, {"Location": signed})]
    find(f"{web.url}/a.csv")
    assert web.requests[-1][1] == signed


def test_http_files_folders_and_globs(web):
    os.makedirs("d/sub dir")
    for name in ("10.csv", "2.csv", "sub dir/1.csv", ".hidden.csv", "notes.md"):
        Path("d", name).write_bytes(name.encode())
    expected = [f"{web.url}/d/{name}" for name in ("2.csv", "10.csv", "sub dir/1.csv")]
    for argument in ("d", "d/", "d/**/*.csv"):
        listing = find(f"{web.url}/{argument}")
        assert list(listing.paths()) == expected
        assert [read(source) for source in listing] == [b"2.csv", b"10.csv", b"sub dir/1.csv"]
    assert list(find(f"{web.url}/d/1*", *expected[::-1]).paths()) == [expected[1], *expected[::-1]]
    assert list(find_readable([f"{web.url}/d"], ignore=expected[:2]).paths()) == expected[2:]
    assert (listing.all_local, listing.sizes.tolist()) == (False, [5, 6, 13])
    assert pickle.loads(pickle.dumps(listing))[0].read_bytes() == b"2.csv"
    for argument, message in {"no.csv": "no such file", "d/*.npy": "no file matches"}.items():
        with pytest.raises(DataError, match=message):
            find(f"{web.url}/{argument}")


@pytest.mark.parametrize("ranges", [True, False])
def test_large_files_and_archives_with_and_without_ranges(web, ranges, monkeypatch):
    monkeypatch.setattr(download, "_LARGEST_BLOCK_BYTES", 50_000)
    web.ranges = ranges
    Path("a.csv.gz").write_bytes(gzip.compress(BIG, 1))
    Path("a.csv").write_bytes(BIG)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("2.csv", BIG)
        archive.writestr("1.csv", b"1\n")
    listing = find(*(f"{web.url}/{name}" for name in ("a.csv", "a.csv.gz", "a.zip")))
    assert [read(source) for source in listing] == [BIG, BIG, b"1\n", BIG]
    with listing[0].open() as stream:
        assert stream.seekable() == ranges
        if ranges:
            assert stream.read(200_000) == BIG[:200_000]
            stream.seek(500_001)
            assert stream.read() == BIG[500_001:]


@pytest.mark.parametrize(("size", "ranges"), [(1000, True), (len(BIG), True), (len(BIG), False)])
@pytest.mark.parametrize("fault", [503, "cut", "cut without a length"])
def test_faults_are_retried_but_not_for_ever(web, size, ranges, fault):
    web.ranges = ranges
    Path("a.csv").write_bytes(BIG[:size])
    source = find(f"{web.url}/a.csv")[0]
    first = [None] * (size > 1000)  # the request that asks whether the server has ranges
    web.faults[:] = first + [fault] * 3
    assert read(source) == BIG[:size]
    web.faults[:] = first + [fault] * 100
    with pytest.raises(DataError, match=r"a\.csv: .*tried 4 times"):
        read(source)
    assert web.faults


def test_a_file_that_changes_is_an_error(web):
    for size in (1000, len(BIG)):
        Path("a.csv").write_bytes(BIG[:size])
        source = find(f"{web.url}/a.csv")[0]
        Path("a.csv").write_bytes(BIG[:size] + b"more")
        with pytest.raises(DataError, match="changed"):
            read(source)


def replace(path, data):
    Path("new").write_bytes(data)
    os.utime("new", ns=(1, 1))
    os.replace("new", path)


@pytest.mark.parametrize(("ranges", "versions"), [(True, True), (False, True), (False, False)])
def test_two_versions_are_never_joined(web, ranges, versions):
    web.ranges, web.versions = ranges, versions
    Path("a.csv").write_bytes(BIG)
    source = find(f"{web.url}/a.csv")[0]
    web.faults[:] = [None, None if ranges else "cut without a length", lambda: replace("a.csv", BIG[::-1])]
    with pytest.raises(DataError, match="changed while it was being read"):
        read(source)


@pytest.mark.parametrize("status", [204, 300, 301, 304])
def test_only_the_file_itself_passes_for_data(web, status):
    Path("a.csv").write_bytes(b"Ask again\nlater\n")
    source = find(f"{web.url}/a.csv")[0]
    for step in (lambda: find(source.path), source.read_bytes):
        web.faults[:] = [status] * 9
        with pytest.raises(DataError, match=f"HTTP {status}|transfer failed"):
            step()


def test_an_empty_file_is_empty(web):
    Path("a.csv").touch()
    assert [(source.size, read(source)) for source in find(f"{web.url}/a.csv")] == [(0, b"")]


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(web, as_date, monkeypatch):
    Path("a.csv").write_bytes(b"1\n")
    source, waits = find(f"{web.url}/a.csv")[0], []
    web.faults[:] = [(429, {"Retry-After": formatdate(time.time() + 50, usegmt=True) if as_date else 50})]
    monkeypatch.setattr(time, "sleep", waits.append)
    assert read(source) == b"1\n"
    assert waits == [pytest.approx(45, abs=5)]


def test_a_retry_leaves_no_hold_on_the_callers_buffer(web):
    Path("a.csv").write_bytes(BIG)
    buffer = bytearray(len(BIG))
    gc.disable()
    try:
        with find(f"{web.url}/a.csv")[0].open() as stream:
            web.faults[:] = [503, "cut"]
            stream.readinto(buffer)
        buffer += b"!"
    finally:
        gc.enable()
    assert (buffer, web.faults) == (BIG + b"!", [])


@pytest.mark.parametrize("place", ["headers", "client_kwargs"])
def test_the_settings_of_fsspec_are_kept(web, place, monkeypatch):
    headers = {"headers": {"Authorization": "Bearer dummy"}}
    monkeypatch.setattr("fsspec.config.conf", {"http": headers if place == "headers" else {place: headers}})
    monkeypatch.setattr(clients, "_SYSTEMS", {})
    Path("a.csv").write_bytes(BIG)
    assert read(find(f"{web.url}/a.csv")[0]) == BIG
    sent = {(headers["Authorization"], headers["Accept-Encoding"]) for _, _, headers in web.requests}
    assert sent == {("Bearer dummy", "identity")}


def test_a_proxy_is_used_when_the_settings_of_fsspec_ask_for_it(web, monkeypatch):
    class Proxy(Handler):
        def do_GET(self):
            self.reply(200, {}, b"by proxy")

    Path("a.csv").write_bytes(b"directly")
    monkeypatch.setattr("fsspec.config.conf", {"http": {"client_kwargs": {"trust_env": True}}})
    monkeypatch.setattr(clients, "_SYSTEMS", {})
    with serve(Proxy) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert [read(source) for source in find(f"{web.url}/a.csv")] == [b"by proxy"]


def test_a_false_length_in_a_head_answer_drops_no_rows():
    class Careless(Handler):
        def do_HEAD(self):
            self.reply(200, {}, b"")

    Path("a.csv").write_bytes(b"1,2\n")
    with serve(Careless) as server:
        assert [read(source) for source in find(f"{server.url}/a.csv")] == [b"1,2\n"]


def test_files_are_fetched_at_once_in_order_and_within_the_budget(web):
    for i in range(16):
        Path(f"{i}.csv").write_bytes(b"%3d\n" % i)
    listing = find(f"{web.url}/")
    barrier = threading.Barrier(8)  # answers only when eight requests are waiting
    web.faults[:] = [lambda: [barrier.wait(20)]] * 16
    fetched = fetch_ahead(listing, budget_bytes=1000, small_bytes=1000)
    assert [int(source.data) for source in fetched] == list(range(16))

    started = []
    os.remove("3.csv")
    sources = (started.append(source) or source for source in listing)
    for i, source in enumerate(fetch_ahead(sources, budget_bytes=8, small_bytes=4)):
        assert len(started) <= i + 3
        assert (source.data is None) == (i == 3)
    with pytest.raises(DataError, match=r"3\.csv: no such file"):
        listing[3].open()


@pytest.mark.parametrize("fault", [403, 404, 500, "cut"])
def test_secrets_reach_the_server_and_no_error(web, fault):
    Path("a.csv").write_bytes(b"1,2\n")
    url = web.url.replace("//", "//someone:hunter2@") + "/a.csv?sig=a%2Fb%3Dtopsecret"
    source = find(url)[0]
    assert source.path == f"{web.url}/a.csv"
    assert read(source) == b"1,2\n"
    _, path, headers = web.requests[-1]
    assert (path, headers["Authorization"]) == ("/a.csv?sig=a%2Fb%3Dtopsecret", "Basic c29tZW9uZTpodW50ZXIy")
    web.faults[:] = [fault] * 9
    with pytest.raises(DataError) as caught:
        read(source)
    shown = "".join(traceback.format_exception(caught.value)) + repr(source) + repr(source.origin)
    assert not re.search("hunter2|topsecret|someone", shown)
    assert caught.value.__context__ is None
    assert len(web.faults) == (8 if fault in (403, 404) else 5)


def test_a_server_that_is_down_is_not_a_missing_file():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a.csv"
        with pytest.raises(DataError, match=r"a\.csv: the transfer failed.*tried 4 times"):
            find(url + "?sig=topsecret")
        with pytest.raises(StoreError, match="the transfer failed"):
            remote.exists(url)


def test_a_missing_back_end_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(DataError, match="pip install gcsfs"):
        find("gs://bucket/a.csv")
    with pytest.raises(UsageError, match="no such kind of URL"):
        find("nonsense://bucket/a.csv")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(DataError, match=r"pip install 'fsspec\[http\]'"):
        find("http://127.0.0.1:0/a.csv")


def test_s3_listings_go_through_every_page(s3):
    names = [f"part-{i}.csv" for i in range(17)] + ["sub/1.csv"]
    s3.pipe({f"bucket/d/{name}": name.encode() for name in [*names, "_SUCCESS", ".tmp/1.csv", "notes.md"]})
    s3.pipe({"bucket/d2/other.csv": b"1\n", "bucket/d2/empty.csv": b""})
    for argument in ("d", "d/", "d/**/*.csv"):
        listing = find(f"s3://bucket/{argument}")
        assert list(listing.paths()) == [f"s3://bucket/d/{name}" for name in names]
    assert [s.data.decode() for s in fetch_ahead(listing, budget_bytes=999, small_bytes=99)] == names
    assert list(find("s3://bucket/d/part-1?.csv").paths()) == list(listing.paths())[10:17]
    assert [read(source) for source in find("s3://bucket/d2*/*.csv")] == [b"", b"1\n"]
    for argument in ("bucket/no.csv", "bucket/no/", "bucket/d/*.npy", "no-bucket/d/"):
        with pytest.raises(DataError, match=f"^s3://{re.escape(argument)}: .*no (such )?file"):
            find(f"s3://{argument}")


def test_other_back_ends_are_listed_and_read_alike():
    os.makedirs("d/sub")
    for name, data in {"10.csv": BIG, "9.csv": b"9\n", "sub/1.csv": b"1\n"}.items():
        Path("d", name).write_bytes(data)
    root = Path("d").resolve().as_uri()
    assert [read(source) for source in find(root)] == [b"9\n", BIG, b"1\n"]
    assert list(find(f"{root}/*.csv").paths()) == [f"{root}/9.csv", f"{root}/10.csv"]


def test_s3_versions_follow_the_content(s3):
    s3.pipe("bucket/big/a.csv", BIG)
    source = find("s3://dummy-key:dummy/secret@bucket/big/")[0]
    assert (source.path, read(source)) == ("s3://bucket/big/a.csv", BIG)
    assert find(source.path)[0].mtime_ns == source.mtime_ns
    s3.pipe("bucket/big/a.csv", BIG[::-1])
    assert find(source.path)[0].mtime_ns != source.mtime_ns
    with pytest.raises(DataError, match="changed while it was being read"):
        read(source)


def test_an_s3_version_id_gives_that_version(s3, cli):
    s3.mkdir("versioned")
    s3.make_bucket_versioned("versioned")
    s3.pipe("versioned/a.csv", BIG)
    version = s3.call_s3("head_object", Bucket="versioned", Key="a.csv")["VersionId"]
    s3.pipe("versioned/a.csv", b"2\n")
    listing = find("s3://versioned/a.csv", f"s3://versioned/a.csv?versionId={version}")
    assert [read(source) for source in listing] == [b"2\n", BIG]
    version = s3.call_s3("put_object", Bucket="versioned", Key="a.csv", Body=b"a\n1\n")["VersionId"]
    s3.pipe("versioned/a.csv", b"a\n2\n")
    h5pack.convert(f"s3://versioned/a.csv?versionId={version}", "out.h5")
    cli("verify", "out.h5", "--sources")


@pytest.mark.parametrize("key", ["ETag", "etag"])
def test_an_etag_is_the_same_without_its_quotes(key):
    assert clients.File.of("", 1, {key: "abc"}) == clients.File.of("", 1, {key: '"abc"'})


def test_a_back_end_may_be_registered_as_a_class():
    import fsspec

    class Own(fsspec.AbstractFileSystem):
        def info(self, path):
            return {"type": "file", "size": 2}

        def cat_file(self, path):
            return b"1\n"

    fsspec.register_implementation("own", Own, clobber=True)
    assert [read(source) for source in find("own://box/a.csv")] == [b"1\n"]


def test_a_folder_marker_hides_no_files(s3):
    s3.pipe({"bucket/marked": b"", "bucket/marked/1.csv": b"1\n"})
    assert list(find("s3://bucket/marked").paths()) == ["s3://bucket/marked/1.csv"]


def test_stores_on_s3(s3):
    for number in (2, 10):
        with h5pack.Writer(f"{number}.h5") as writer:
            writer.extend(np.arange(40_000.0).reshape(-1, 4) * number)
        s3.put_file(f"{number}.h5", f"bucket/parts/{number}.h5")
    with h5pack.open("s3://dummy-key:dummy/secret@bucket/parts/*.h5") as store, h5pack.open("*.h5") as local:
        assert np.array_equal(store["data"][::7], local["data"][::7])
        assert "dummy" not in repr(store)
    for replacement in (Path("10.h5").read_bytes(), b"short"):
        s3.put_file("2.h5", "bucket/parts/2.h5")
        with h5pack.open("s3://bucket/parts/2.h5", cache=False) as store:
            s3.pipe("bucket/parts/2.h5", replacement)
            with pytest.raises(StoreError, match=r"^s3://bucket/parts/2\.h5 has been replaced"):
                store[5000]
    for name, problem in {
        "no.h5": "no such file",
        "parts": "is a folder",
        "no*.h5": "no file matches",
    }.items():
        with pytest.raises(StoreError, match=problem):
            h5pack.open(f"s3://bucket/{name}")


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.posix("Windows cannot fork")
def test_forked_loader_workers_make_their_own_way_to_s3(s3):
    pytest.importorskip("torch")
    from h5pack.torch import loader

    values = np.arange(200_000.0).reshape(-1, 100)
    with h5pack.Writer("a.h5") as writer:
        writer.extend(values)
    s3.put_file("a.h5", "bucket/forked.h5")
    with h5pack.open("s3://bucket/forked.h5", cache=False) as store:
        batches = loader(store, 500, shuffle=False, num_workers=2, multiprocessing_context="fork")
        assert np.array_equal(np.concatenate([batch["data"] for batch in batches]), values)


def test_a_store_on_another_back_end():
    import fsspec

    values = np.arange(200_000.0).reshape(-1, 100)
    with h5pack.Writer("a.h5") as writer:
        writer.extend(values)
    remote.upload("a.h5", "memory://stores/a.h5")
    with h5pack.open("memory://stores/*.h5") as store:
        assert np.array_equal(store["data"][:900:7], values[:900:7])
        fsspec.filesystem("memory").pipe("stores/a.h5", b"short")
        with pytest.raises(StoreError, match="has been replaced"):
            store[1500]


def test_one_signature_serves_many_ranges_until_it_is_refused(monkeypatch, web):
    os.mkdir("bucket")
    Path("bucket/a").write_bytes(BIG)
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    client = clients.connect(*split_url("s3://bucket/a"))
    file = client.describe("s3://bucket/a")

    def signs_anew(start, *faults):
        web.faults[:] = faults
        before = web.requests[-1][2]["amz-sdk-invocation-id"]
        assert client.read_range(file, range(start, start + 99)) == BIG[start : start + 99] and not web.faults
        return web.requests[-1][2]["amz-sdk-invocation-id"] != before

    assert signs_anew(0) and "range" not in web.requests[-1][2]["Authorization"]
    assert not any([signs_anew(1), signs_anew(2, 503), signs_anew(3, "cut"), signs_anew(4, "shifted")])
    assert signs_anew(5, 403) and not signs_anew(6)
    monkeypatch.setattr(clients, "_SIGNATURE_SECONDS", 0)
    assert signs_anew(7)


def test_a_failed_part_of_an_upload_is_sent_again_alone(s3, s3_server, monkeypatch):
    class Relay(Handler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            parts.extend(re.findall(r"partNumber=(\d+)", self.path))
            if "partNumber=2" in self.path and parts.count("2") == 1:
                return self.reply(500, {}, b"<Error><Code>InternalError</Code></Error>")
            with closing(http.client.HTTPConnection(s3_server.removeprefix("http://"))) as connection:
                connection.request(self.command, self.path, body, self.headers)
                answer = connection.getresponse()
                self.reply(
                    answer.status, {"ETag": answer.headers["ETag"], "Connection": "close"}, answer.read()
                )

        do_POST = do_PUT

    parts = []
    Path("local").write_bytes(BIG * 20)
    monkeypatch.setattr(clients, "_PART_BYTES", 5 << 20)
    with serve(Relay) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        remote.upload("local", "s3://bucket/parted")
    assert sorted(parts) == ["1", "2", "2", "3"]
    assert s3.cat("bucket/parted") == BIG * 20


def test_a_redirected_upload_is_a_failure_that_keeps_the_store(web):
    Path("a.csv").write_bytes(b"a,b\n1,2\n")
    web.faults[:] = [(303, {"Location": "/a.csv"})]
    with pytest.raises(StoreError, match=r"upload failed: the server answered HTTP 303.*\.out\.h5\.upload"):
        h5pack.convert("a.csv", f"{web.url}/out.h5")
    assert data_of(".out.h5.upload") == [[1, 2]]


def test_upload(s3, web):
    Path("local").write_bytes(BIG)
    for url in ("s3://bucket/up/out.h5", f"{web.url}/out.h5?sig=1"):
        assert not remote.exists(url)
        remote.upload("local", url)
        assert remote.exists(url)
    assert s3.cat("bucket/up/out.h5") == Path("out.h5").read_bytes() == BIG
    with pytest.raises(StoreError, match=r"s3://no-bucket/out\.h5: the upload failed"):
        remote.upload("local", "s3://no-bucket/out.h5")


def test_converting_from_s3_to_s3(s3, cli):
    s3.pipe({f"bucket/in/{i}.csv": b"a,b\n%d,1\n" % i for i in range(12)})
    h5pack.convert(["s3://bucket/in/"], "s3://bucket/out/train.h5")
    assert os.listdir() == []
    s3.get("bucket/out/train.h5", "copy.h5")
    assert data_of("copy.h5") == [[i, 1] for i in range(12)]
    assert (
        "--overwrite"
        in cli("convert", "s3://bucket/in/1.csv", "-o", "s3://bucket/out/train.h5", code=1).stderr
    )
    assert s3.cat("bucket/out/train.h5") == Path("copy.h5").read_bytes()


def test_secrets_reach_neither_the_store_nor_the_output(web, cli):
    Path("a.csv").write_bytes(b"a,b\n1,2\n")
    url = web.url.replace("//", "//someone:hunter2@") + "/a.csv?sig=topsecret"
    done = cli("convert", url, "-o", url.replace("a.csv", "out.h5"), "--json")
    failed = cli("convert", url, url.replace("a.csv", "b.csv"), "-o", "other.h5", code=1)
    assert data_of("out.h5") == [[1, 2]]
    assert f"{web.url}/b.csv: no such file" in failed.stderr
    with h5pack.open("out.h5") as store:
        assert f"{web.url}/a.csv" in str(store.locate([0]))
    shown = done.stdout + done.stderr + failed.stderr + Path("out.h5").read_text("latin-1")
    assert not re.search("hunter2|topsecret|someone", shown)


@pytest.mark.parametrize(
    "arguments", ["info a.h5 {}", "convert simplecache::{} -o o.h5", "cat a.h5 --rows {}"]
)
def test_a_mistaken_command_shows_no_secret(cli, web, arguments):
    url = web.url.replace("//", "//someone:hunter2@") + "/b.h5?sig=topsecret"
    done = cli(*arguments.format(url).split(), code=None)
    assert done.returncode and not re.search("hunter2|topsecret", done.stdout + done.stderr)


@pytest.mark.parametrize(
    "source", ["s3://bucket/own/{}", "s3a://bucket/own/{}", "s3://bucket/own", "s3://bucket/own/a*"]
)
@pytest.mark.parametrize("name", ["a.csv", "a.h5"])
def test_overwrite_does_not_replace_a_remote_source(s3, source, name):
    Path("a.csv").write_bytes(b"a,b\n1,2\n")
    with h5py.File("a.h5", "w") as file:
        file["x"] = [1, 2]
    s3.put_file(name, f"bucket/own/{name}")
    with pytest.raises(h5pack.H5packError, match="write to another file"):
        h5pack.convert(source.format(name), f"s3://bucket/own/{name}", overwrite=True)
    assert s3.cat(f"bucket/own/{name}") == Path(name).read_bytes()


def test_overwrite_replaces_a_remote_store_among_its_sources(s3):
    for number in (1, 2):
        s3.pipe("bucket/among/a.csv", b"a,b\n%d,0\n" % number)
        h5pack.convert("s3://bucket/among", "s3://bucket/among/out.h5", overwrite=True)
    s3.get("bucket/among/out.h5", "out.h5")
    assert data_of("out.h5") == [[2, 0]]


def test_overwrite_does_not_replace_a_source_under_another_name():
    with h5py.File("a.h5", "w") as file:
        file["x"] = [1, 2]
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("1.csv", b"1\n")
    url = Path("a.h5").resolve().as_uri()
    for source, output in [("a.h5", url), (url, "a.h5"), ("a.zip", "a.zip")]:
        with pytest.raises(h5pack.H5packError, match=r"both a source and the output|a data file"):
            h5pack.convert(source, output, overwrite=True)


def test_a_remote_output_is_no_folder(web):
    with pytest.raises(StoreError, match="names a folder"):
        h5pack.convert("a.csv", f"{web.url}/out/")


def test_an_upload_to_a_web_server_claims_no_content_type():
    class Signed(Handler):
        def do_PUT(self):
            self.reply(403, {}, b"") if "Content-Type" in self.headers else super().do_PUT()

    Path("local").write_bytes(b"store")
    with serve(Signed) as server:
        remote.upload("local", f"{server.url}/out.h5?Signature=s")
    assert Path("out.h5").read_bytes() == b"store"


class Parts(Handler):
    """An S3 server that keeps nothing, and notes each method and how many parts were on their way."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.server.sent.append(self.command)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(0.1)
        self.server.requests.append((self.command, len(self.server.sent)))
        self.server.sent.pop()
        self.reply(200, {"ETag": '"e"'}, b"<R><UploadId>u</UploadId></R>" * (self.command == "POST"))

    do_POST = do_DELETE = do_PUT


@pytest.fixture
def parts(monkeypatch):
    pytest.importorskip("s3fs")
    np.lib.format.open_memmap("a.npy", "w+", "u1", (40, 1 << 20))
    with serve(Parts) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server.requests


def test_an_upload_holds_no_more_parts_than_fit_in_memory(parts):
    h5pack.convert("a.npy", "s3://box/out.h5", overwrite=True, memory="48M")
    assert [method for method, _ in parts] == ["POST", *["PUT"] * 6, "POST"]
    assert max(at_once for _, at_once in parts) <= 2


@pytest.mark.posix("it sends SIGINT to another process")
def test_an_interrupted_upload_is_aborted(parts):
    flags = ["-o", "s3://box/out.h5", "--overwrite", "--memory", "16M"]
    with subprocess.Popen([*H5PACK, "convert", "a.npy", *flags]) as process:
        while len(parts) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
    assert parts[-1][0] == "DELETE" and os.path.exists(".out.h5.upload")


COLLECTED = """
import gc, sys, threading
import fsspec.asyn, h5py, h5pack
from h5pack.storage.read.handle import open_file

class Garbage:
    def __init__(self):
        self.cycle, self.file = self, h5py.File("a.h5")

    def __del__(self):
        collecting.set()
        self.file.close()  # which needs h5py's lock

def visit(name):
    Garbage()
    loop = fsspec.asyn.get_loop()
    if sys.argv[2] == "before":
        loop.call_soon_threadsafe(gc.collect)
        collecting.wait()
    else:
        loop.call_soon_threadsafe(loop.call_later, 0.1, lambda: [[] for _ in range(100_000)])
    return file["x"][200_000]

gc.set_threshold(50_000)
collecting = threading.Event()
opened = open_file(sys.argv[1], cache=False)
with opened.open_h5py() as file:
    gc.collect()
    assert file.visit(visit) == 1  # h5py holds its lock all the while
"""


@pytest.mark.parametrize("begun", ["before", "during"])
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_collection_in_a_fetching_thread_does_not_hang_h5py(web, monkeypatch, begun, scheme):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    os.mkdir("box")
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=np.ones(400_000), chunks=(20_000,))
    os.link("a.h5", "box/a.h5")
    web.faults[:] = [lambda: time.sleep(0.3)] * 9
    url = "s3://box/a.h5" if scheme == "s3" else f"{web.url}/a.h5"
    done = subprocess.run([sys.executable, "-c", COLLECTED, url, begun], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
