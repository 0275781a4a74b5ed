"""The ``.ts`` files of the UCR and UEA archives: on each line, a time series and its label."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from h5pack.errors import DataError, quote, quote_some
from h5pack.files.source import Source, Stream
from h5pack.formats.decoding import UTF8, Decoder, encoding_at_start
from h5pack.formats.lines import cut_lines, read_floats, read_lines
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.schema import Array, Coded, Ragged, Values


@dataclass(frozen=True)
class _Header:
    #: The names of the classes, if the label is one. They are in lower case too, as the archives mix cases.
    classes: dict[str, str] | None
    has_label: bool
    is_ragged: bool
    #: The channels and the length of the first series.
    shape: tuple[int, ...] | None = None


def read_ts(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    lines = read_lines(Decoder(stream, encoding_at_start(stream.peek(4096), options.encoding) or UTF8))
    header, lines_above = _read_header(lines)
    for run in cut_lines(lines, 1 << 16, lines_above):
        if header.shape is None and (first := next(filter(_holds_series, run.lines), None)):
            channels = first.split(":")[: -1 if header.has_label else None] or [""]
            header = replace(header, shape=(len(channels), channels[0].count(",") + 1))
        yield run.job(partial(_parse, header), partial(_table, header), options)


def _holds_series(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#", "%")


def _read_header(lines: Iterator[str]) -> tuple[_Header, int]:
    """The header, and the number of lines up to and with ``@data``."""
    settings: dict[str, list[str]] = {}
    for number, line in enumerate(lines, 1):
        if not _holds_series(line):
            continue
        key, *words = line.split()
        if not key.startswith("@"):
            raise DataError(f"expected a setting of the time series or @data, not {quote(line)}", line=number)
        settings[key.lower()] = words
        if key.lower() == "@data":
            return _header_of(settings), number
    raise DataError("this file of time series ends before its @data line")


def _header_of(settings: dict[str, list[str]]) -> _Header:
    switches = {key: words[0].lower() == "true" for key, words in settings.items() if words}
    if switches.get("@timestamps"):
        raise DataError("time series with @timeStamps true are not read; save them as a table")
    is_ragged = not switches.get("@equallength", True)
    if not switches.get("@classlabel"):
        return _Header(None, switches.get("@targetlabel", False), is_ragged)
    names = settings["@classlabel"][1:]
    return _Header({name.lower(): name for name in names} | {name: name for name in names}, True, is_ragged)


def _parse(header: _Header, line: str) -> tuple[Array, str | float] | None:
    """A series as (channels, length), and its label."""
    if not _holds_series(line):
        return None
    parts = line.strip().split(":")
    label: str | float = math.nan
    if header.has_label:
        word = parts.pop().strip()
        if header.classes is None:
            (label,) = _numbers([word])
        elif not (label := header.classes.get(word) or header.classes.get(word.lower(), "")):
            raise DataError(
                f"{quote(word)} is none of the declared classes {quote_some(set(header.classes.values()))}"
            )
    channels = [part.split(",") for part in parts]
    assert header.shape is not None
    count, length = header.shape
    if len(channels) != count or len(set(map(len, channels))) != 1:
        raise DataError(f"a series must have {count} channels of one length, and then any label")
    if len(channels[0]) != length and not header.is_ragged:
        raise DataError(
            f"this series has not the length {length}; @equalLength false in the header allows that"
        )
    return np.array(_numbers(list(chain.from_iterable(channels)))).reshape(count, -1), label


def _numbers(cells: list[str]) -> list[float]:
    return read_floats(["nan" if cell.strip() == "?" else cell for cell in cells])


def _table(header: _Header, rows: list[tuple[Array, str | float]]) -> Table:
    if not rows:
        return Table((), 0)
    series = [values[0] if len(values) == 1 else values for values, _ in rows]
    labels = [label for _, label in rows]
    # Only the first axis of a row can vary, so ragged series have time first.
    steps = [values.T for values in series]
    fields: dict[str, Values] = {
        "data": Ragged.from_lengths(np.concatenate(steps), map(len, steps))
        if header.is_ragged
        else np.array(series)
    }
    if header.has_label:
        fields["label"] = np.array(labels) if header.classes is None else Coded.of(map(str, labels))
    return Table(tuple(fields), len(series), dict(enumerate(fields.values())))
