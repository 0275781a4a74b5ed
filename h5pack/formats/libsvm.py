"""libsvm and SVMlight files, whose lines are a label and ``index:value`` pairs, as dense rows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.files.seeking import random_access
from h5pack.files.source import Source, Stream
from h5pack.formats.decoding import UTF8, Decoder, encoding_at_start
from h5pack.formats.lines import cut_lines, read_floats, read_lines
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import BLOCK_BYTES, MAX_COLUMNS, Job, Table
from h5pack.schema import Array, Ragged, Values

# A trait of the label: some file has the index 0, so all count from there, and earlier ones are read again.
_FROM_ZERO = 1 << 20
_LINE = re.compile(r"([^\s:]+(?!\S))?(?:\s*qid:([0-9]{1,18})(?!\S))?((?:\s*[0-9]+:[^\s:]+(?!\S))*)")
_INDEX = re.compile(r"(?<!\S)([0-9]+):")


class _Row(NamedTuple):
    labels: list[float]
    query: int | None
    indices: list[int]
    values: list[float]


@dataclass(frozen=True)
class _Shape:
    """What must be known of all lines before the first can be made dense."""

    names: tuple[str, ...]
    width: int
    #: The index of the first column: 1, unless some line has 0.
    first: int
    has_queries: bool
    has_several_labels: bool
    has_comments: bool
    #: It has more columns than the files before.
    grew: bool


def read_libsvm(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    encoding = encoding_at_start(stream.peek(4096), options.encoding) or UTF8
    file: Any
    with random_access(source, stream) as file:
        shape = _survey(read_lines(Decoder(file, encoding)), rules)
        file.seek(0)
        lines = read_lines(Decoder(file, encoding))
        for run in cut_lines(lines, BLOCK_BYTES // (8 * max(shape.width, 8))):
            yield run.job(partial(_parse, shape), partial(_table, shape), options, 8 * shape.width)


def _survey(lines: Iterable[str], rules: Rules | None) -> _Shape:
    """Scan all lines, without parsing their values, for the columns that they need."""
    has_zero = has_queries = has_several_labels = has_comments = False
    largest, lines_above = -1, 0
    for run, _, _ in cut_lines(lines, 1 << 16):
        text = "\n".join(run)
        if "#" in text:
            has_comments |= bool(re.search(r"(?m)^[ \t]*[^#\s].*#[ \t]*\S", text))
            text = re.sub("#.*", "", text)
        spelled = {index.lstrip("0") or "0" for index in set(_INDEX.findall(text))}
        longest = max(spelled, key=lambda index: (len(index), index), default="-1")
        if len(longest) > 9 or int(longest) > MAX_COLUMNS:
            start = next(each.start() for each in _INDEX.finditer(text) if each[1].lstrip("0") == longest)
            raise DataError(
                f"the index {quote(longest)} is past the limit of {MAX_COLUMNS:,} columns, as rows are "
                "stored dense; renumber the features, or hash them into fewer",
                line=lines_above + text.count("\n", 0, start) + 1,
            )
        largest, lines_above = max(largest, int(longest)), lines_above + len(run)
        has_zero |= "0" in spelled
        has_queries |= "qid:" in text
        # Such a line starts with a list of labels, or with a blank for an empty list.
        has_several_labels |= bool(re.search(r"(?m)^(?:[ \t]*[^\s:,]+,|[ \t]+[0-9]+:)", text))

    leading = ("label", "qid") if has_queries else ("label",)
    known = 0
    if rules and rules.names[: len(leading) + 1] == (*leading, "c0"):
        known, traits = len(rules.names) - len(leading), int(rules.traits[0])
        if has_zero and not traits & _FROM_ZERO:
            if rules.frozen:
                raise DataError("it has the index 0, but earlier rows counted from 1; convert all in one run")
            largest = max(largest, known)
        has_zero |= bool(traits & _FROM_ZERO)
        has_several_labels |= bool(traits & Trait.NESTED)
    first = 0 if has_zero else 1
    width = max(largest + 1 - first, known)
    names = rules.names if rules and 0 < width == known else (*leading, *(f"c{n}" for n in range(width)))
    return _Shape(names, width, first, has_queries, has_several_labels, has_comments, 0 < known < width)


def omitted_columns(parts: list[Rules]) -> list[tuple[int, int]] | None:
    """For stores of libsvm files, how many columns of zeros each lacks before its own and after them."""
    if not all(each.traits[0] & Trait.SPARSE for each in parts):
        return None
    from_zero = [bool(each.traits[0] & _FROM_ZERO) for each in parts]
    before = [int(any(from_zero) and not own) for own in from_zero]
    widths = [len(each.names) + extra for each, extra in zip(parts, before, strict=True)]
    return [(extra, max(widths) - width) for extra, width in zip(before, widths, strict=True)]


def _parse(shape: _Shape, line: str) -> _Row | None:
    line = line.partition("#")[0].strip()
    if not line:
        return None
    match = _LINE.fullmatch(line)
    if match is None:
        raise DataError(
            f"expected a label and index:value pairs, not {quote(line)}; --format csv reads delimited text"
        )
    label, query, pairs = match.groups()
    if label is None and not shape.has_several_labels:
        raise DataError("it has no label")
    if query is None and shape.has_queries:
        raise DataError("it has no qid, which other lines have")
    tokens = pairs.replace(":", " ").split()
    indices = [int(index[-9:]) for index in islice(tokens, 0, None, 2)]
    if len(set(indices)) < len(indices):
        raise DataError("it gives one index twice")
    labels = read_floats(label.split(",")) if label else []
    return _Row(labels, None if query is None else int(query), indices, read_floats(tokens[1::2]))


def _table(shape: _Shape, rows: list[_Row]) -> Table:
    leading = len(shape.names) - shape.width
    grid = np.zeros((len(rows), shape.width))
    places = np.repeat(np.arange(len(rows)), np.array([len(row.indices) for row in rows], np.int64))
    indices = np.fromiter(chain.from_iterable(row.indices for row in rows), np.int64)
    grid[places, indices - shape.first] = np.fromiter(chain.from_iterable(row.values for row in rows), float)

    traits = np.full(len(shape.names), Trait.FLOAT, np.uint32)
    traits[:leading] = Trait.INT | Trait.INDEX  # which keeps them out of `data`
    labels: Array = np.fromiter(chain.from_iterable(row.labels for row in rows), float)
    if (np.abs(labels) < 2**63).all() and (labels % 1 == 0).all():
        labels = labels.astype(np.int64)
    else:
        traits[0] |= Trait.FLOAT
    others: dict[int, Values] = {0: labels}
    if shape.has_several_labels:
        others[0] = Ragged.from_lengths(labels, (len(row.labels) for row in rows))
        traits[0] = Trait.NESTED | Trait.INDEX
    traits[0] |= Trait.SPARSE | (0 if shape.first else _FROM_ZERO)
    if shape.has_queries:
        others[1] = np.array([row.query for row in rows], np.int64)
    contents = {"# comments": "they follow the values on some lines"} if shape.has_comments else {}
    columns = np.arange(leading, len(shape.names))
    return Table(
        shape.names, len(rows), others, grid, columns, traits, open_ended=shape.grew, contents=contents
    )
