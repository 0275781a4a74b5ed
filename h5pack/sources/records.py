"""Records, which are dicts with a row's cells, and other columns of Python objects."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.schema import Text, Values
from h5pack.sources.columns import Columns, check_width, name_of
from h5pack.sources.lazy import as_lazy
from h5pack.sources.options import ReadOptions
from h5pack.sources.rules import Rules, Trait
from h5pack.sources.table import Table
from h5pack.sources.values import MAX_NESTING, as_array, as_values, check_nesting, is_missing

#: More keys than this that are not text mean a look-up table, and not named fields.
MAX_UNNAMED_KEYS = 100

_MISSING = frozenset(["", "na", "n/a", "nan", "null", "none", "#n/a", "?"])
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:|$)")
_PLAIN = frozenset([int, float, str, bool, list, type(None)])


def named_items(mapping: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A dict's leaves, with nested keys joined by dots."""
    if depth > MAX_NESTING:
        raise DataError(f"dicts are nested more than {MAX_NESTING} deep")
    if len(mapping) > MAX_UNNAMED_KEYS:
        unnamed = [key for key in mapping if not isinstance(key, str | bytes)]
        if len(unnamed) > MAX_UNNAMED_KEYS:
            raise DataError(
                f"a dict with {len(unnamed):,} keys such as {quote(unnamed[0])} is a look-up table, not rows "
                "of named fields; save its values as a list",
                column=prefix[:-1] or None,
            )
    for key, value in mapping.items():
        name = prefix + (key if type(key) is str else name_of(key))
        if type(value) not in _PLAIN and isinstance(value, Mapping) and as_lazy(value) is None:
            yield from named_items(value, name + ".", depth + 1)
        else:
            yield name, value


def flatten(record: Mapping[Any, Any]) -> Mapping[str, Any]:
    if _PLAIN.issuperset(map(type, record.values())) and {str}.issuperset(map(type, record)):
        return record
    flat: dict[str, Any] = {}
    for name, value in named_items(record):
        if name in flat:
            raise DataError("two keys of one record get this name", column=name)
        flat[name] = value
        check_width(len(flat))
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


def records_table(
    records: Sequence[Mapping[str, Any]], options: ReadOptions, rules: Rules | None, *, dates: bool = False
) -> Table:
    """Flat records under the names of ``rules``, then any new keys. ``dates`` reads ISO strings as such."""
    cells = transpose(records)
    names = list(rules.names) if rules else []
    parents = {name[:dot] for name in (*names, *cells) for dot in _dots(name)}
    found: dict[int, list[Any]] = {}
    for key, column in cells.items():
        position = rules.find(key) if rules else None
        if (
            position is not None
            and position not in found
            and (names[position] == key or names[position] not in cells)
        ):
            found[position] = column
        elif key not in parents or any(cell is not None for cell in column):  # else a null in place of a dict
            found[len(names)] = column
            names.append(key)

    columns = Columns(names, len(records), options, rules)
    for position in range(len(names)):
        if position not in found:
            columns.add(position, np.full(len(records), np.nan))
        elif position not in columns.dropped:
            add_cells(columns, position, found[position], options, dates=dates)
    table = columns.table()
    table.open_ended = rules is not None and len(names) > len(rules.names)
    table.holds_gil = True
    return table


def _dots(name: str) -> list[int]:
    return [match.start() for match in re.finditer(r"\.", name)] if "." in name else []


def add_cells(
    columns: Columns, position: int, cells: list[Any], options: ReadOptions, *, dates: bool = False
) -> None:
    """Add a column of Python objects. What makes no field of its own kind is kept as JSON text."""
    name, known = columns.names[position], columns.known_traits(position)
    types = set(map(type, cells))
    as_text = known & Trait.TEXT or columns.must_be_text(position)
    as_text = as_text or str(columns.declared.get(position)) in ("text", "category")
    if str in types and not as_text:
        cells = _without_missing_words(cells, types, known, options)
        types = set(map(type, cells))
        if dates and (times := _as_dates(cells, name)) is not None:
            columns.add(position, times)
            return
    if list in types or tuple in types:
        for cell in cells:
            check_nesting(cell, name)

    values: Values | None = None
    refusal = None
    if not (as_text and types & {int, float, bool, list}):
        try:
            values = as_values(cells, name)
        except DataError as error:
            refusal = error
    if values is None:
        try:
            values = Text.of(map(_spell, cells))
        except (TypeError, ValueError):
            values = as_values(cells, name)  # bytes beside gaps, or else the refusal
        if refusal or (known & ~(Trait.TEXT | Trait.GAP) and position not in columns.declared):
            nested = types - {str, int, float, bool, type(None)}
            columns.warn_as_text(
                position, "lists that make no array" if nested else "values of several kinds"
            )
    columns.add(position, values)


def _without_missing_words(cells: list[Any], types: set[type], known: int, options: ReadOptions) -> list[Any]:
    """Among numbers and dates, words such as ``NA`` are missing values. Among other words they are words."""
    words = {cell for cell in cells if type(cell) is str}
    gaps = {word for word in words if word in options.na or word.strip().lower() in _MISSING}
    typed = known & ~Trait.GAP or types - {str, type(None), float} or _has_float(cells, types)
    if not gaps or not (typed if gaps == words else all(map(_ISO_DATE.match, words - gaps))):
        return cells
    return [None if type(cell) is str and cell in gaps else cell for cell in cells]


def _has_float(cells: list[Any], types: set[type]) -> bool:
    return float in types and any(type(cell) is float and cell == cell for cell in cells)


def _as_dates(cells: list[Any], name: str) -> Values | None:
    present = [cell for cell in cells if cell is not None]
    if not present or not all(type(cell) is str and _ISO_DATE.match(cell) for cell in present):
        return None
    from h5pack.sources.text.cells import parse_strings

    try:
        return parse_strings([cell or "" for cell in cells], name, times=True)
    except DataError:
        return None


def _spell(cell: Any) -> str:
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
    raise TypeError
