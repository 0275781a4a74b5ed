"""The table of formats, how a source's format is told, and the one entry to every reader."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from h5pack.errors import DataError, H5packError
from h5pack.files.archives import archive_kind
from h5pack.formats import episodes
from h5pack.formats.accounting import account
from h5pack.formats.missing import apply_na

if TYPE_CHECKING:
    from h5pack.files.bundle import Bundle
    from h5pack.files.source import Source, Stream
    from h5pack.formats.options import ReadOptions
    from h5pack.formats.rules import Rules
    from h5pack.formats.table import Job, Table
    from h5pack.schema import Array

HEAD_BYTES = 4096


@dataclass(frozen=True)
class Format:
    """One format. Its module is imported on first use, and may have a `read_many` beside the reader."""

    #: The reader, as ``module:function`` under this package. It takes a source, stream, options and rules.
    reader: str
    #: The extensions by which its files are found in folders.
    suffixes: str = ""
    #: What its files start with.
    magic: bytes | None = None
    #: The reader holds a whole file's object in memory.
    loads_whole: bool = False
    #: Extensions that count only in a folder with nothing else to read, as such files often lie beside a
    #: CSV export of the same rows.
    spare_suffixes: str = ""
    #: `magic` is matched in any Unicode encoding, and a flag such as ``--delimiter`` makes the file CSV.
    is_text: bool = False
    #: A looser `magic`, for files that have one of its `spare_suffixes`.
    loose_magic: bytes | None = None
    #: Its files leave out columns that hold only zeros, so the reader must be told those of a store.
    omits_columns: bool = False
    #: Extensions that count only in a folder without any other data, where a plot may lie beside the shards.
    media_suffixes: str = ""


# Protocols 0 and 1 have no magic number. They are known by the memo number after their first object.
_PICKLE = rb"\x80[\x02-\x05]|\(*(?:c[\w.]+\n\w+\n(?:p[01]\n|q[\x00\x01])[(c]|\([ld]p[01]\n|[\]}]q[\x00\x01])"
_HDF5 = rb"(?s)(?:|.{512}|.{1024}|.{2048})\x89HDF\r\n\x1a\n"
_MATLAB = rb"MATLAB 5\.0|(?s:.{124}(?:\0\x01IM|\x01\0MI))"
# Version 4 has no magic number, only a small number for the type of its first matrix.
_MATLAB_4 = rb"[\0-\x34]\0\0\0|\0\0[\x03\x04]"
_ARROW = rb"(?s)ARROW1\0|\xff{4}...\0[\x04-\x20]\0\0\0"
_JSON = rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*(?:\}|"(?:[^"\\]|\\.)*"\s*:)'
_IMAGE = (
    rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|BM....\0\0\0\0|RIFF....WEBP|....ftypavif"
    rb"|P[4-6]\n(?:#|\d+ \d+\n)"
)
_AUDIO = (
    rb"(?s)fLaC[\0\x80]|OggS\0|ID3[\x02-\x04]\0|R(?:IFF|F64)....WAVE|FORM....AIF[FC]|\.snd\0"
    rb"|\xff[\xe3\xf2\xf3\xfa\xfb]"
)
_ARFF = rb"(?i)\s*(?:%[^\r\n]*[\r\n]\s*)*@(?:relation|attribute)\s"
_TS = rb"(?i)\s*(?:[#%][^\r\n]*[\r\n]\s*)*@(?:problemname|timestamps|univariate|classlabel)\s"
_NUMBER = rb"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
# A first line of labels and pairs, and somewhere a pair that is no time of day.
_LIBSVM = (
    rb"(?=[^:]*:)(?=(?s:.*?)[ \t](?!\d\d?:[0-5]\d(?!\d))\d+:)\s*(?:(?:#[^\r\n]*|%b[ \t]*)[\r\n]\s*)*"
    rb"%b(?:,%b)*(?:[ \t]+qid:\d+)?(?:[ \t]+\d+:(?:%b|nan))+(?:[ \t]*[#\r\n]|[\s\d:.eE+-]{0,40}\Z)"
) % ((_NUMBER,) * 4)

_TABLE = {
    "csv": Format("csv.reader:read_text", ".csv .tsv .tab .psv .txt .dat .data"),
    # Before pickle, as the length of its header may start like one.
    "safetensors": Format("safetensors:read_safetensors", ".safetensors", rb'(?s).{4}\0{4}\{\s*["}]'),
    "pickle": Format(
        "pickles.reader:read_pickle", ".pkl .pickle .p .pk .pck .joblib .pt .pth", _PICKLE, loads_whole=True
    ),
    "npy": Format("npy:read_npy", ".npy", rb"\x93NUMPY"),
    "npz": Format("npz:read_npz", ".npz"),
    "parquet": Format("parquet:read_parquet", ".parquet .parq .pq", rb"PAR1\x15"),
    "arrow": Format("feather:read_feather", magic=_ARROW, spare_suffixes=".arrow .feather"),
    "jsonl": Format("jsonl:read_jsonl", ".jsonl .ndjson .json", _JSON),
    "hdf5": Format("hdf5.reader:read_hdf5", ".h5 .hdf5 .hdf .he5", _HDF5, spare_suffixes=".h5ad"),
    "netcdf": Format("netcdf:read_netcdf", magic=rb"CDF[\x01\x02\x05]", spare_suffixes=".nc .nc4 .cdf"),
    "matlab": Format(
        "matlab:read_matlab",
        magic=_MATLAB,
        loads_whole=True,
        spare_suffixes=".mat",
        loose_magic=_MATLAB + b"|" + _MATLAB_4,
    ),
    "arff": Format("arff:read_arff", magic=_ARFF, spare_suffixes=".arff", is_text=True),
    "libsvm": Format(
        "libsvm:read_libsvm",
        magic=_LIBSVM,
        spare_suffixes=".libsvm .svm .svmlight",
        is_text=True,
        omits_columns=True,
        loose_magic=rb"(?s).*?\s\d+:",
    ),
    "ts": Format("ts:read_ts", magic=_TS, spare_suffixes=".ts", is_text=True),
    "image": Format(
        "media:read_image",
        magic=_IMAGE,
        media_suffixes=".jpg .jpeg .jfif .png .webp .gif .bmp .ppm .pgm .tif .tiff .avif",
    ),
    "audio": Format(
        "media:read_audio", magic=_AUDIO, media_suffixes=".wav .flac .ogg .opus .mp3 .aif .aiff .au"
    ),
    "webdataset": Format("webdataset:read_webdataset"),
    "bytes": Format("raw:read_bytes", loads_whole=True),
}
FORMATS = tuple(_TABLE)
SUFFIXES = {suffix: name for name, format in _TABLE.items() for suffix in format.suffixes.split()}
SPARE_SUFFIXES = {suffix: name for name, format in _TABLE.items() for suffix in format.spare_suffixes.split()}
MEDIA_SUFFIXES = {suffix: name for name, format in _TABLE.items() for suffix in format.media_suffixes.split()}

#: The version of each reader that has changed since h5pack 1.1, whose readers are all version 1. Raise it
#: whenever a source would give other rows than before: ``--sync`` then reads such sources again.
READER_VERSIONS = {
    "csv": 2,
    "pickle": 2,
    "npz": 2,
    "parquet": 2,
    "jsonl": 2,
    "hdf5": 2,
    "arff": 2,
    "libsvm": 2,
    "webdataset": 2,
}

#: The reading options that only some formats have, and those formats.
FORMAT_OPTIONS = {
    **dict.fromkeys(
        ("delimiter", "header", "header_rows", "names", "quote", "skip_rows", "pad_rows"), ("csv",)
    ),
    "encoding": ("csv", "jsonl", "arff", "libsvm", "ts"),
    **dict.fromkeys(("from_group", "axis"), ("hdf5", "netcdf", "matlab")),
    "attr": ("hdf5", "netcdf"),
    "rows_like": ("hdf5", "netcdf", "matlab", "pickle", "npz", "safetensors", "jsonl"),
    "sparse": ("npz",),
    "keyed": ("pickle", "npz", "safetensors", "jsonl"),
}

_ZIP = b"PK\x03\x04"
_CONTROLS = bytes([*range(9), *range(14, 26), *range(28, 32)])

_LFS = rb"version https://(?:git-lfs|hawser)\.github\.com/spec/"
_HTML = rb"(?is)(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?<(?:!doctype html|html(?:\s|>\s*<))"
_EXPORT = "save each sheet as CSV"
_PACK = "--format bytes stores each file as one row, which a --transform may decode"
# Files that are refused by name: how they start, and what to tell the user. The first match counts.
_FOREIGN = {
    _LFS: "a Git LFS pointer, not the file that it stands for; fetch that with `git lfs pull`",
    _HTML: "an HTML page, such as a server sends in place of a download; fetch the raw file again",
    rb"(?:<\?xml[^>]*>\s*)?<Error>\s*<Code>": "an object store's error message; fetch the file again",
    rb"\xd0\xcf\x11\xe0": f"an Excel or other Office file; {_EXPORT}",
    rb"(?s)PK\x03\x04.*(?:\[Content_Types\]\.xml|xl/|docProps/|_rels/|opendocument)": (
        f"an Excel (xlsx) or other office file; {_EXPORT}"
    ),
    rb"(?s)RIFF....AVI |\0\0..ftyp": f"a video, or an image or sound that h5pack cannot decode; {_PACK}",
    rb"%%MatrixMarket": "a Matrix Market file; load it with scipy.io.mmread and save it with save_npz",
    rb"%PDF-": "a PDF document, which holds no rows",
    rb"SQLite format 3\0": "an SQLite database; export its tables as CSV",
    rb"PARE\x15": "an encrypted Parquet file; save it without encryption",
    rb"\x0e\x03\x13\x01": "an HDF4 file; make it HDF5 with `h4toh5`",
    rb"\x04\x22\x4d\x18": "compressed with LZ4; decompress it first",
    rb"ZF0x": "a compressed file of joblib 0.9 or older; save it again with a newer joblib",
}


def loads_whole(format: str) -> bool:
    """Whether the reader holds a whole file's object in memory, however small its jobs are."""
    return _TABLE[format].loads_whole


def omits_columns(format: str) -> bool:
    """Whether a file may lack some of a store's columns, and still has a value for them."""
    return _TABLE[format].omits_columns


def sniff(head: bytes, suffix: str) -> str | None:
    """The format of a file that starts with ``head``, or None if it has none that h5pack reads."""
    encoding = json.detect_encoding(head)
    text = head if encoding == "utf-8" else head.decode(encoding, "replace").encode()
    for name, format in _TABLE.items():
        magic = (format.loose_magic if SPARE_SUFFIXES.get(suffix) == name else None) or format.magic
        if magic and re.match(magic, text if format.is_text else head):
            return name
    if head.startswith(_ZIP):
        return _sniff_zip(head, suffix)
    if _describe_foreign(head) or archive_kind(head):
        return None
    name = SUFFIXES.get(suffix) or MEDIA_SUFFIXES.get(suffix, "csv")
    return name if name != "csv" or _is_text(head) else None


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
    return next((what for magic, what in _FOREIGN.items() if re.match(magic, head)), None)


def detect_format(source: Source, stream: Stream, options: ReadOptions) -> str:
    """The format to read a source as. Nothing of the stream is consumed."""
    head = stream.peek(HEAD_BYTES)
    if options.format and (options.format == "bytes" or not re.match(_LFS, head)):
        return options.format
    if head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith((b"%", b"#")):  # comments may fill pages
        head = stream.peek(64 * HEAD_BYTES)
    if format := sniff(head, source.suffix):
        return "csv" if _TABLE[format].is_text and options.describes_text else format
    if what := _describe_foreign(head):
        raise DataError(f"this is {what}")
    if archive_kind(head):  # any other archive has been listed as its members
        return "webdataset"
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
) -> Generator[Job]:
    """A source's rows, cut the same way every time, as jobs that no longer need the stream.

    Closing the generator lets go of the source. Its jobs may still be run after that, or never.
    """
    if format not in ("csv", "bytes", "image", "audio") and not stream.peek(1):
        return
    module, _, function = _TABLE[format].reader.partition(":")
    read = getattr(import_module(f"h5pack.formats.{module}"), function)
    if bookmark is not None:  # only a reader that makes bookmarks is given one
        read = partial(read, bookmark=bookmark)
    with _blaming_the_file(format), closing(read(source, stream, options, rules)) as jobs:
        for job in jobs:
            yield job._replace(run=partial(_run, job.run, source.path, format, options, rules))
            del job  # it may hold a whole pickle, which must go before the next is loaded


def read_many(
    format: str, files: Bundle, options: ReadOptions, rules: Rules | None
) -> tuple[Table, Array] | None:
    """Many small files, uncompressed and of one format, as one table, with the number of rows in each.

    It is the fast path of `read_jobs`, and gives None on any doubt or fault.
    """
    module = import_module(f"h5pack.formats.{_TABLE[format].reader.partition(':')[0]}")
    found = (
        module.read_many(files, options, rules)
        if hasattr(module, "read_many") and not options.rows_like
        else None
    )
    return found and (apply_na(found[0], format, options, rules), found[1])


def _run(
    run: Callable[[], Table], path: str, format: str, options: ReadOptions, rules: Rules | None
) -> Table:
    """Run a job, and apply to its table what all formats share."""
    with _blaming_the_file(format):
        table = run()
    if options.rows_like and table.rows and format not in FORMAT_OPTIONS["axis"]:  # those check it themselves
        episodes.check_lined_up(table, options.rows_like)
    return apply_na(account(table, path), format, options, rules)


@contextmanager
def _blaming_the_file(format: str) -> Iterator[None]:
    """Report any exception of a library as a damaged file. The CSV reader words all of its own errors."""
    try:
        yield
    except Exception as error:
        if isinstance(error, H5packError) or format == "csv":
            raise
        if isinstance(error, MemoryError):
            problem = f"this {format} file is damaged, or holds an object too large for memory"
            raise DataError(problem) from None
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        reason = "".join(letter if letter.isprintable() else "?" for letter in reason)
        raise DataError(f"this is a truncated or damaged {format} file, or none at all ({reason})") from error
