"""Text in any encoding as UTF-8, which is all that the readers of text formats see."""

from __future__ import annotations

import codecs
import io
import json
import re
from typing import TYPE_CHECKING, Any

from h5pack.errors import DataError, Note
from h5pack.native import extension

if TYPE_CHECKING:
    from h5pack.files.source import Stream

UTF8, WESTERN = "utf-8", "cp1252"
_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_LATIN = (WESTERN, "cp1250", "cp1254")
_MULTIBYTE = ("gb18030", "big5hkscs", "cp932", "cp949")
_CODE_PAGES = (*_LATIN, "cp1251", "cp1253", "koi8-r", *_MULTIBYTE)
#: Below this confidence, chardet takes some Western tables for others.
_CONFIDENT = 0.04
_SAMPLE_BYTES = 1 << 20
_ASCII = bytes(range(128))
_BETWEEN_WORDS = re.compile(rb"(?:[\0-/;]|(?<![\x80-\xff])[|\d])+")
_NOT_LATIN = re.compile(rb"([\x80-\xff])(?!\1)[\x80-\xff]{3}")
_UTF8_LETTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")
_UTF8_IDEOGRAPHS = re.compile(rb"(?:[\xe3-\xed][\x80-\xbf]{2}){3}")
_ADVICE = "mend the file, or name its encoding with --encoding"


def encoding_name(encoding: str | None) -> str:
    return (encoding or UTF8).upper().replace("CP125", "Windows-125")


def is_utf8(data: bytes | bytearray | memoryview) -> bool:
    if kernels := extension():
        return bool(kernels.is_utf8(data))
    return str(data, UTF8, "replace").encode() == data


def _is_ascii(data: memoryview) -> bool:
    kernels = extension()
    return bool(kernels.count_ascii(data) == len(data)) if kernels else bytes(data).isascii()


def encoding_at_start(head: bytes, flag: str | None) -> str | None:
    """The encoding, if ``--encoding`` or the first bytes give it. A byte-order mark wins over the flag."""
    given = codecs.lookup(flag).name.removesuffix("-sig") if flag else None
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return json.detect_encoding(head).removesuffix("-sig")
    if b"\0" in head[:256] and given in (None, "utf-16", "utf-32"):
        import chardet

        found = chardet.detect(head, include_encodings=(UTF8, WESTERN, *_WIDE), compat_names=False)
        if found["encoding"] is None:
            raise DataError(f"this is not text in any usual encoding; {_ADVICE}")
        return found["encoding"] if found["encoding"] in _WIDE else None
    return f"{given}-le" if given in ("utf-16", "utf-32") else given


def _guess_code_page(sample: bytes, usual: str) -> str:
    """The code page that chardet finds in the words that are not ASCII, or ``usual`` if they cannot tell."""
    import chardet

    words = [word for word in dict.fromkeys(_BETWEEN_WORDS.split(sample)) if not word.isascii()][:2000]
    foreign = [word for word in words if _NOT_LATIN.search(word)]
    if not foreign:
        # Words that read the same in all Latin pages are left out, or Spanish would pass for Slovak.
        words = [word for word in words if len({word.decode(page, "replace") for page in _LATIN}) > 1]
    if len(words) < (1 if usual == WESTERN else 5):
        return usual
    pages = _CODE_PAGES if foreign else (*_LATIN, *_MULTIBYTE)
    found = chardet.detect(b" ".join(words), include_encodings=pages, compat_names=False)
    if found["encoding"] and found["confidence"] > _CONFIDENT:
        return found["encoding"]
    if len(foreign) > 2 and usual == WESTERN:
        raise DataError(f"this is not UTF-8, and its few words do not tell which code page it is; {_ADVICE}")
    return usual


def _first_utf8_line(data: bytes, code_page: str) -> int | None:
    """Where the first line starts that is UTF-8, and could hardly be so by chance in that code page."""
    sign, start = _UTF8_IDEOGRAPHS if code_page in _MULTIBYTE else _UTF8_LETTER, 0
    for line in data.splitlines(keepends=True) if sign.search(data) else ():
        if sign.search(line) and is_utf8(line):
            return start
        start += len(line)
    return None


class Decoder(io.RawIOBase):
    """Reads a stream as UTF-8. Without an ``encoding``, the first bytes past ASCII tell which it has.

    UTF-8 itself passes unchecked, so that workers can check it side by side. Any other text ends where it
    cannot be decoded, with a byte that is never UTF-8, so that its reader can give the line of the `fault`.
    """

    def __init__(self, stream: Stream, encoding: str | None, usual: str | None = None) -> None:
        """``usual`` is the encoding of files like this one, which counts where the bytes cannot tell."""
        self._stream, self._guesses = stream, encoding is None
        self._usual = usual if usual and usual in _CODE_PAGES else WESTERN
        #: None while all that has been read is ASCII.
        self.encoding = encoding
        self._letters: codecs.IncrementalDecoder | None = None
        self._ready = bytearray()
        self._problem: str | None = None

    @property
    def recodes(self) -> bool:
        return self.encoding not in (None, UTF8)

    @property
    def fault(self) -> str:
        """What is wrong where the result is not UTF-8."""
        return f"this is {self._problem or 'not valid UTF-8 text'}; {_ADVICE}"

    @property
    def notes(self) -> list[Note]:
        """A warning if the code page is a guess."""
        name = encoding_name(self.encoding)
        text = f"the text is not UTF-8, and was read as {name}; --encoding names another encoding"
        return [Note(f"encoding {name}", text)] if self._guesses and self.recodes else []

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        return self._stream.read(size) if self.encoding == UTF8 and not self._ready else super().read(size)

    def readinto(self, buffer: Any, /) -> int:
        """Fill the buffer, unless the text ends first."""
        if self._problem and not self._ready:
            raise DataError(self.fault)
        if not self.recodes and not self._ready:
            count = self._stream.readinto(buffer)
            if self.encoding or _is_ascii(memoryview(buffer)[:count]):
                return count
            raw = bytes(buffer[:count]) + self._stream.read(_SAMPLE_BYTES)
            self.encoding = self._settle(raw)
            self._add(raw)
        while len(self._ready) < len(buffer) and not self._problem:
            self._add(raw := self._stream.read(len(buffer) - len(self._ready)))
            if not raw:
                break
        size = min(len(buffer), len(self._ready))
        buffer[:size] = memoryview(self._ready)[:size]
        del self._ready[:size]
        return size

    def _settle(self, raw: bytes) -> str:
        """The encoding of text that has these first bytes past ASCII."""
        if self._stream.peek(1):
            raw = raw[: max(raw.rfind(b"\n"), raw.rfind(b"\r"), raw.rfind(b" "), raw.rfind(b","), 0)]
        if is_utf8(raw):
            return UTF8
        start = raw.find(raw.translate(None, _ASCII)[:1])
        page = _guess_code_page(raw[max(start - 100, 0) : start + _SAMPLE_BYTES // 8], self._usual)
        # One line of UTF-8 settles it, or one bad byte would garble all the others.
        return page if _first_utf8_line(raw, page) is None else UTF8

    def _add(self, raw: bytes) -> None:
        """Decode the next bytes. There are none at the end."""
        if self.encoding in (None, UTF8):
            self._ready += raw
            return
        letters = self._letters = self._letters or codecs.getincrementaldecoder(self.encoding)()
        if self._guesses and (start := _first_utf8_line(raw, self.encoding)) is not None:
            raw, self._problem = raw[:start], "UTF-8, but earlier lines are in another encoding"
        state = letters.getstate()
        try:
            text = letters.decode(raw, not raw)
        except UnicodeDecodeError:
            letters.setstate(state)
            letters.errors, self._problem = "replace", f"not valid {encoding_name(self.encoding)} text"
            text = letters.decode(raw, True).partition("\ufffd")[0]
        self._ready += text.encode(UTF8, "surrogatepass")
        if self._problem:
            self._ready += b"\xff"

    def go_to(self, offset: int, encoding: str | None) -> None:
        """Go to an offset in the UTF-8, at which an earlier reading had found ``encoding``."""
        self.encoding, self._letters, self._ready, self._problem = encoding, None, bytearray(), None
        self._stream.seek(0 if self.recodes else offset)
        while self.recodes and offset and (passed := self.read(min(offset, _SAMPLE_BYTES))):
            offset -= len(passed)
