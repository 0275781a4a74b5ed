"""Finding the encoding of text, and turning it into UTF-8, which is all that the parsers read."""

from __future__ import annotations

import codecs
import re
from typing import TYPE_CHECKING

import numpy as np

from h5pack.errors import DataError
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.grammar import Bytes, count_line_ends
from h5pack.native import extension

if TYPE_CHECKING:
    from h5pack.files.source import Stream

UTF8, WESTERN = "utf-8", "cp1252"
#: What may be detected. With more code pages, chardet takes short Western files for Cyrillic or Chinese.
_ENCODINGS = (
    UTF8,
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    WESTERN,
)
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UTF8_PAIR = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")
ENCODING_ADVICE = "mend the file, or name its encoding with --encoding"


def detect_encoding(sample: Bytes) -> str:
    """The encoding of these bytes, according to chardet."""
    import chardet

    found = chardet.detect(bytes(sample), include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if found is None:
        raise DataError(f"this is not text in any usual encoding; {ENCODING_ADVICE}")
    return found.removesuffix("-sig")


def encoding_at_start(head: bytes, flag: str | None) -> str | None:
    """The encoding, if ``--encoding`` or the first bytes give it. A byte-order mark wins over the flag."""
    given = codecs.lookup(flag).name.removesuffix("-sig") if flag else None
    if head.startswith(codecs.BOM_UTF8):
        return UTF8
    if head.startswith(_WIDE_BOMS):
        return detect_encoding(head[:4])
    if b"\0" in head[:256] and given in (None, "utf-16", "utf-32"):
        return detect_encoding(head)
    return f"{given}-le" if given in ("utf-16", "utf-32") else given


def count_ascii(data: Bytes) -> int:
    """The number of bytes before the first that is not ASCII."""
    if kernels := extension():
        return int(kernels.count_ascii(data))
    return len(data) if data.isascii() else int(np.argmax(np.frombuffer(data, np.uint8) > 127))


def is_utf8(data: Bytes | memoryview) -> bool:
    if kernels := extension():
        return bool(kernels.is_utf8(data))
    return str(data, UTF8, "replace").encode() == data


def first_utf8_line(data: Bytes) -> int | None:
    """The number of the first line that is UTF-8 and more than ASCII. Other encodings hardly have one."""
    lines = enumerate(bytes(data).splitlines() if _UTF8_PAIR.search(data) else (), 1)
    return next((number for number, line in lines if not line.isascii() and is_utf8(line)), None)


def to_utf8(data: Bytes, encoding: str | None, shown: str | None) -> Bytes:
    """Whole lines as valid UTF-8. An error names the encoding ``shown``."""
    if encoding is None or (encoding == UTF8 and is_utf8(data)):
        return data
    try:
        return data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        name = Dialect(encoding=shown).encoding_name
        line = count_line_ends(data[: error.start]) + 1
        raise DataError(f"this is not valid {name} text; {ENCODING_ADVICE}", line=line) from None


class Recoder:
    """Reads a stream of any encoding as UTF-8.

    It ends at bytes that it cannot decode, with one that is never UTF-8, so that the error gets its line.
    """

    def __init__(self, stream: Stream, encoding: str) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._ready = bytearray()
        self._ended = False

    def readinto(self, buffer: memoryview, /) -> int:
        while len(self._ready) < len(buffer) and not self._ended:
            raw, state = self._stream.read(len(buffer)), self._decoder.getstate()
            self._ended = not raw
            try:
                self._ready += self._decoder.decode(raw, self._ended).encode(UTF8, "surrogatepass")
            except UnicodeDecodeError:
                self._decoder.setstate(state)
                self._decoder.errors, self._ended = "replace", True
                self._ready += self._decoder.decode(raw, True).partition("\ufffd")[0].encode() + b"\xff"
        size = min(len(buffer), len(self._ready))
        buffer[:size] = self._ready[:size]
        del self._ready[:size]
        return size
