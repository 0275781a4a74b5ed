"""Which format a source has, and the one entry to the reader of each."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from h5pack.errors import DataError, H5packError

if TYPE_CHECKING:
    from h5pack.files.bundle import Bundle
    from h5pack.files.source import Source, Stream
    from h5pack.formats.options import ReadOptions
    from h5pack.formats.rules import Rules
    from h5pack.formats.table import Job, Table
    from h5pack.schema import Array

_EXTENSIONS = {
    "csv": ".csv .tsv .tab .psv .txt .dat .data",
    "pickle": ".pkl .pickle .p .pk .pck .joblib .pt .pth",
    "npy": ".npy",
    "npz": ".npz",
    "parquet": ".parquet .parq .pq",
    "jsonl": ".jsonl .ndjson .json",
    "hdf5": ".h5 .hdf5 .hdf .he5",
}
FORMATS = tuple(_EXTENSIONS)
SUFFIXES = {suffix: format for format, suffixes in _EXTENSIONS.items() for suffix in suffixes.split()}
HEAD_BYTES = 4096

# The module and function that read each format, imported on first use.
_READERS = {
    "pickle": ("pickles.reader", "read_pickle"),
    "npy": ("npy", "read_npy"),
    "npz": ("npy", "read_npz"),
    "parquet": ("parquet", "read_parquet"),
    "jsonl": ("jsonl", "read_jsonl"),
    "hdf5": ("hdf5", "read_hdf5"),
}

_ZIP = b"PK\x03\x04"
_HDF5 = b"\x89HDF\r\n\x1a\n"
# Protocols 0 and 1 have no magic number, only their habit of numbering the first object.
_PICKLE = re.compile(
    rb"\x80[\x02-\x05]|\(*(?:c[\w.]+\n\w+\n(?:p[01]\n|q[\x00\x01])[(c]|\([ld]p[01]\n|[\]}]q[\x00\x01])"
)
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*(?:\}|"(?:[^"\\]|\\.)*"\s*:)')
_CONTROLS = bytes([*range(9), *range(14, 26), *range(28, 32)])

_EXPORT = "save each sheet as CSV"
_DECODE = "decode such files in Python and store the arrays with h5pack.Writer"
_FOREIGN = {
    (b"\xd0\xcf\x11\xe0",): f"an Excel or other Office file; {_EXPORT}",
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\x00", b"MM\x00*"): f"an image; {_DECODE}",
    (b"fLaC\x00", b"OggS\x00", b"ID3\x03", b"ID3\x04"): f"a sound file; {_DECODE}",
    (b"%PDF-",): "a PDF document, which holds no rows",
    (b"SQLite format 3\x00",): "an SQLite database; export its tables as CSV",
    (b"ARROW1\x00",): "an Arrow or Feather file; save it as Parquet",
    (b"MATLAB 5.0",): "a MATLAB file older than version 7.3; save it with -v7.3",
    (b"\x04\x22\x4d\x18",): "compressed with LZ4; decompress it first",
    (b"ZF0x",): "a compressed file of joblib 0.9 or older; save it again with a newer joblib",
}


def sniff(head: bytes, suffix: str) -> str | None:
    """The format of a file that starts with ``head``, or None if it has none that h5pack reads."""
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if _PICKLE.match(head):
        return "pickle"
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if any(head.startswith(_HDF5, userblock) for userblock in (0, 512, 1024, 2048)):
        return "hdf5"
    if head.startswith(_ZIP):
        return _sniff_zip(head, suffix)
    if _JSON.match(head):
        return "jsonl"
    if _describe_foreign(head):
        return None
    format = SUFFIXES.get(suffix, "csv")
    return format if format != "csv" or _is_text(head) else None


def _sniff_zip(head: bytes, suffix: str) -> str | None:
    first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    if first_member.endswith(b"/data.pkl") and suffix != ".zip":
        return "pickle"
    # A file that calls itself .zip is a folder of shards, not one dict of arrays.
    if suffix == ".npz" or (first_member.endswith(b".npy") and suffix != ".zip"):
        return "npz"
    return "pickle" if suffix in (".pt", ".pth") else None


def _is_text(head: bytes) -> bool:
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\x00\x00\xfe\xff")):
        return True
    if len(head) - len(head.translate(None, _CONTROLS)) <= max(1, len(head) // 50):
        return True
    # UTF-16 without a byte order mark: every other byte is zero, and the rest is text.
    for zeros, rest in ((head[1::2], head[::2]), (head[::2], head[1::2])):
        if zeros.count(0) > 0.8 * len(zeros) and len(rest.translate(None, _CONTROLS)) > 0.95 * len(rest):
            return True
    return False


def _describe_foreign(head: bytes) -> str | None:
    if head.startswith(_ZIP):
        office = (b"[Content_Types].xml", b"xl/", b"docProps/", b"_rels/", b"opendocument")
        if any(mark in head for mark in office):
            return f"an Excel (xlsx) or other office file; {_EXPORT}"
        return "a zip archive that cannot be opened here; unpack it first"
    if head.startswith(b"ustar", 257):
        return "a tar archive that cannot be opened here; unpack it first"
    if head.startswith(b"RIFF") and head[8:12] in (b"WAVE", b"WEBP", b"AVI "):
        return f"a sound, image or video file; {_DECODE}"
    return next((what for magics, what in _FOREIGN.items() if head.startswith(magics)), None)


def detect_format(source: Source, stream: Stream, options: ReadOptions) -> str:
    """The format to read a source as. Nothing of the stream is consumed."""
    if options.format:
        return options.format
    head = stream.peek(HEAD_BYTES)
    if format := sniff(head, source.suffix):
        return format
    if what := _describe_foreign(head):
        raise DataError(f"this is {what}")
    if options.encoding:
        return "csv"
    raise DataError(f"this is a binary file of no known format; --format names one of {', '.join(FORMATS)}")


def read_jobs(
    source: Source,
    stream: Stream,
    format: str,
    options: ReadOptions,
    rules: Rules | None,
    bookmark: dict[str, Any] | None = None,
) -> Iterator[Job]:
    """A source's rows, cut the same way every time, as jobs that no longer need the stream."""
    if format == "csv":
        from h5pack.formats.csv.reader import read_text

        yield from read_text(source, stream, options, rules, bookmark)
        return
    if not stream.peek(1):
        return
    module, function = _READERS[format]
    read = getattr(import_module(f"h5pack.formats.{module}"), function)
    with _blaming_the_file(format):
        for job in read(source, stream, options, rules):
            yield job._replace(run=partial(_run, job.run, format))
            del job  # it may hold a whole pickle, which must go before the next is loaded


def read_many(
    format: str, files: Bundle, options: ReadOptions, rules: Rules | None
) -> tuple[Table, Array] | None:
    """Many small files, uncompressed and of one format, as one table, with the number of rows in each.

    It is the fast path of `read_jobs`, and gives None on any doubt or fault.
    """
    module = "csv.reader" if format == "csv" else _READERS[format][0]
    read = getattr(import_module(f"h5pack.formats.{module}"), "read_many", None)
    return read(files, options, rules) if read else None


def _run(run: Callable[[], Table], format: str) -> Table:
    with _blaming_the_file(format):
        return run()


@contextmanager
def _blaming_the_file(format: str) -> Iterator[None]:
    """Libraries answer a damaged file with exceptions of every kind."""
    try:
        yield
    except H5packError:
        raise
    except MemoryError:
        raise DataError(f"this {format} file is damaged, or holds an object too large for memory") from None
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        reason = "".join(letter if letter.isprintable() else "?" for letter in reason)
        raise DataError(f"this is a truncated or damaged {format} file, or none at all ({reason})") from error
