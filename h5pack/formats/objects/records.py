"""Lists of dicts as tables, and columns of Python objects."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.formats.missing import means_missing
from h5pack.formats.objects.inner import column_names, index_levels, left_out
from h5pack.formats.objects.lazy import as_lazy
from h5pack.formats.objects.values import MAX_NESTING, as_array, as_values, check_nesting, is_missing
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import MAX_COLUMNS, Table
from h5pack.formats.table_builder import TableBuilder, check_width, name_of
from h5pack.schema import Text, Values

#: A dict or tuple with more entries than this may hold samples, and not the fields of one.
MANY_KEYS = 100
#: One sample seldom has more arrays, or more like parts, than this.
FEW_KEYS = 10

_PLAIN = frozenset([int, float, str, bool, list, type(None)])
_TEXT = frozenset([str])
_WORDS = frozenset([str, bytes])  # Python 2 wrote text as bytes
_NOT_TEXT = Trait.BOOL | Trait.INT | Trait.FLOAT | Trait.TIME | Trait.NESTED


class Records(NamedTuple):
    """Flat records. The keys in ``labels`` hold row labels, which stay out of ``data``."""

    flat: Sequence[Mapping[str, Any]]
    labels: Collection[str] = ()


def named_items(mapping: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A dict's leaves, with nested keys joined by dots."""
    if depth > MAX_NESTING:
        raise DataError(f"dicts are nested more than {MAX_NESTING} deep")
    if len(mapping) > MANY_KEYS:
        unnamed = [key for key in mapping if not isinstance(key, str | bytes)]
        if len(unnamed) > MANY_KEYS:
            raise DataError(
                f"a dict with {len(unnamed):,} keys such as {quote(unnamed[0])} is a look-up table, not rows "
                "of named fields; saved by itself, it gives a row for each key",
                column=prefix[:-1] or None,
            )
    for key, value in mapping.items():
        name = prefix + (key if type(key) is str else name_of(key))
        if type(value) not in _PLAIN and (type(value) is dict or _is_other_mapping(value)):
            yield from named_items(value, name + ".", depth + 1)
        else:
            yield name, value


def _is_other_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and as_lazy(value) is None  # SciPy's dok matrices are dicts


def flatten(record: Mapping[Any, Any]) -> Mapping[str, Any]:
    """A record without nested dicts, whose keys are all text."""
    if _PLAIN.issuperset(map(type, record.values())) and _TEXT.issuperset(map(type, record)):
        return record
    items = list(islice(named_items(record), MAX_COLUMNS + 1))
    check_width(len(items))
    flat = dict(items)
    if len(flat) < len(items):
        [(name, _)] = Counter(name for name, _ in items).most_common(1)
        raise DataError("two keys of one record get this name", column=name)
    return flat


def is_records(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(v, Mapping) for v in value)


def transpose(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Flat records as columns, with None where a record lacks the key."""
    keys = dict.fromkeys(key for layout in dict.fromkeys(map(tuple, records)) for key in layout)
    check_width(len(keys))
    if len(keys) * len(records) > max(1 << 24, 100 * sum(map(len, records))):
        raise DataError(
            f"these {len(records):,} records have {len(keys):,} keys and share almost none, so they make "
            "no table; keys must name columns, and not hold data"
        )
    return {key: [record.get(key) for record in records] for key in keys}


def inner_indexes(columns: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """More columns, such as ``x.index``, for the indexes of the pandas objects that these hold."""
    return {f"{name}.{level}": labels for name, rows in columns for level, labels in index_levels(rows)}


def records_table(found: Records, options: ReadOptions, rules: Rules | None, *, dates: bool = False) -> Table:
    """The records under the names of ``rules``, then any new keys. With ``dates``, strings may be dates."""
    records, labels = found
    cells = transpose(records)
    cells |= inner_indexes(cells.items())
    names = list(rules.names) if rules else []
    parents = {name[:dot] for name in (*names, *cells) for dot in _dots(name)}
    placed: dict[int, list[Any]] = {}
    for key, column in cells.items():
        position = rules.find(key) if rules else None
        if (
            position is not None
            and position not in placed
            and (names[position] == key or names[position] not in cells)
        ):
            placed[position] = column
        elif key not in parents or any(cell is not None for cell in column):  # else a null in place of a dict
            placed[len(names)] = column
            names.append(key)

    columns = TableBuilder(names, len(records), options, rules)
    for position in range(len(names)):
        if position not in placed:
            columns.add(position, np.full(len(records), np.nan))
        elif position not in columns.dropped:
            add_cells(columns, position, placed[position], dates=dates)
    open_ended = rules is not None and len(names) > len(rules.names)
    table = columns.table(index=[position for position, name in enumerate(names) if name in labels])
    return replace(table, open_ended=open_ended, holds_gil=True)


def _dots(name: str) -> list[int]:
    return [match.start() for match in re.finditer(r"\.", name)] if "." in name else []


def add_cells(columns: TableBuilder, position: int, cells: list[Any], *, dates: bool = False) -> None:
    """Add a column of Python objects. What makes no field of its own kind is kept as JSON text."""
    name, known = columns.names[position], columns.known_traits(position)
    types, columns.holds_gil = set(map(type, cells)), True
    as_text = known & Trait.TEXT or columns.must_be_text(position)
    as_text = as_text or str(columns.declared.get(position)) in ("text", "category")
    if types & _WORDS and not as_text:
        cells = _without_missing_words(cells, types, known, columns.options)
        types = set(map(type, cells))
        if dates and types - {type(None)} == {str} and _add_dates(columns, position, cells):
            return
    if list in types or tuple in types:
        check_nesting(cells, name)
    if not types <= _PLAIN:
        columns.contents |= left_out(name, cells)
        if labels := column_names(cells):
            columns.labels[name] = labels

    values: Values | None = None
    refused = False
    if not (as_text and types & {int, float, bool, list}):
        try:
            values = as_values(cells, name)
        except DataError:
            refused = True
    if values is None:
        try:
            values = Text.of(map(spell, cells))
        except (TypeError, ValueError) as error:
            if refused and error.args == (bytes,) and not types & {bytes}:
                problem = "lists of byte strings, or of records that hold them, cannot be stored"
                raise DataError(f"{problem}; --drop leaves them out", column=name) from None
            values = as_values(cells, name)  # bytes beside gaps, or else the refusal
    mixed = known & Trait.TEXT and known & _NOT_TEXT and position not in columns.declared
    if refused or mixed:
        nested = types - {str, int, float, bool, type(None)} or known & Trait.NESTED
        what = "lists that make no array" if nested else "values of several kinds"
        if type(values) is Text:
            columns.warn_as_text(position, what)
    columns.add(position, values, integers=types == {int, type(None)})


def _without_missing_words(cells: list[Any], types: set[type], known: int, options: ReadOptions) -> list[Any]:
    """The cells with None for words such as ``NA``, unless the column holds other words too."""
    has_float = float in types and any(type(cell) is float and cell == cell for cell in cells)
    is_binary = bytes in types and known & Trait.NESTED
    if is_binary or not (known & ~Trait.GAP or types - _WORDS - {type(None), float} or has_float):
        return cells
    if all(means_missing(name_of(cell), options.na) for cell in cells if type(cell) in _WORDS):
        return [None if type(cell) in _WORDS else cell for cell in cells]
    return cells


def _add_dates(columns: TableBuilder, position: int, cells: list[Any]) -> bool:
    """Add strings as datetimes, if a CSV column of them would be such."""
    from h5pack.formats.csv.cells import read_time
    from h5pack.formats.csv.column_types import Column, find_distinct

    options = columns.options
    words = (cell.strip() for cell in cells if cell and not means_missing(cell, options.na))
    if not read_time(next(words, ""), options.date_format):
        return False
    distinct, codes = find_distinct(cell or "" for cell in cells)
    column = Column(columns.names[position], columns.known_traits(position), None, options)
    reading = column.read(distinct, codes)
    if reading.warning:
        columns.notes.append(Note(f"dates:{column.name}", reading.warning))
    if reading.faults:
        columns.warn_as_text(position, f"{quote(distinct[min(reading.faults)])} among dates (see --na)")
    if reading.faults or not isinstance(reading.values, np.ndarray) or reading.values.dtype.kind != "M":
        return False
    columns.add(position, reading.values[codes], reading.traits & ~Trait.GAP)
    return True


def spell(cell: Any) -> str:
    """A value as text: a string as it is, and anything else as JSON."""
    if is_missing(cell):
        return ""
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=_plain)
    text.encode()  # a lone surrogate is refused, and not stored as a stray byte
    return text


def _plain(value: Any) -> Any:
    array = value if isinstance(value, np.generic) else as_array(value)
    if array is not None and array.dtype.kind in "biufUO":
        return array.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(type(value))
