"""Telling a file's encoding, and turning its bytes into UTF-8."""

from __future__ import annotations

import codecs
import io

import numpy as np

from h5pack.errors import DataError, UsageError
from h5pack.formats.csv.parse.tokens import BOM, Bytes, count_line_ends
from h5pack.units import MIB

UTF8 = "utf-8"
#: What text that is not UTF-8 is taken for.
GUESS = "cp1252"

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (BOM, UTF8),
)

# Undecodable input becomes a byte that is never UTF-8, and is reported when its line number is known.
codecs.register_error("h5pack-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def encoding_at_start(head: bytes, given: str | None) -> str | None:
    """The encoding, if a byte-order mark, the user or the zero bytes of UTF-16 tell it."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    wide = "utf-16-le" if odd >= even else "utf-16-be"
    if given is None:
        return wide if abs(odd - even) > len(head) / 4 else None
    try:
        "".encode(given)
    except LookupError:
        raise UsageError(f"--encoding {given!r} is not a known encoding; try utf-8 or cp1252") from None
    name = codecs.lookup(given).name
    return {"utf-8-sig": UTF8, "utf-16": wide, "utf-32": "utf-32-le"}.get(name, name)


def guess_encoding(block: Bytes) -> str | None:
    """UTF-8 if any line shows it, so that one bad byte cannot garble all the rest. None for ASCII."""
    if _is_ascii(block):
        return None
    return UTF8 if _is_utf8(block) or _first_utf8_line(block) else GUESS


def _is_ascii(block: Bytes) -> bool:
    """NumPy looks through a large block without the GIL."""
    return block.isascii() if len(block) < MIB else bool(np.frombuffer(block, np.uint8).max() < 128)


def _is_utf8(data: Bytes) -> bool:
    if len(data) >= MIB:
        from h5pack.formats.csv.parse import columnar

        return columnar.is_utf8(data)
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _first_utf8_line(block: Bytes) -> int | None:
    lines = enumerate(bytes(block).splitlines(), 1)
    return next((number for number, line in lines if not line.isascii() and _is_utf8(line)), None)


def to_utf8(block: Bytes, guessed: bool, encoding: str | None) -> Bytes:
    """Whole lines as valid UTF-8. Unless Windows-1252 was ``guessed``, they should be so already."""
    if _is_ascii(block) or (not guessed and _is_utf8(block)):
        return block
    advice = "mend the file, or name its encoding with --encoding"
    try:
        text = block.decode(GUESS if guessed else UTF8)
    except UnicodeDecodeError as error:
        expected = "UTF-8 or Windows-1252" if guessed else (encoding or UTF8).upper()
        line = count_line_ends(block[: error.start]) + 1
        raise DataError(f"this is not valid {expected} text; {advice}", line=line) from None
    if mixed := _first_utf8_line(block):
        raise DataError(f"this is UTF-8, but earlier lines are in another encoding; {advice}", line=mixed)
    return text.encode()


class Recoder:
    """Reads a stream of any encoding as UTF-8."""

    def __init__(self, stream: io.BufferedIOBase, encoding: str) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(encoding)("h5pack-mark")
        self._ready = bytearray()

    def readinto(self, buffer: memoryview, /) -> int:
        while len(self._ready) < len(buffer):
            raw = self._stream.read(len(buffer))
            self._ready += self._decoder.decode(raw, final=not raw).encode(UTF8, "surrogatepass")
            if not raw:
                break
        size = min(len(buffer), len(self._ready))
        buffer[:size] = self._ready[:size]
        del self._ready[:size]
        return size
