"""Tables that are spelled with plain dicts and lists, as pandas' ``to_json`` and ``to_dict`` spell them."""

from __future__ import annotations

import datetime
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from h5pack.errors import DataError, quote_some
from h5pack.formats.missing import means_missing
from h5pack.formats.objects.records import FEW_KEYS, MANY_KEYS, Records, flatten, is_records
from h5pack.formats.objects.values import is_missing, is_scalar
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table_builder import INDEX_NAME, label_names, level_names, name_of, wants_index
from h5pack.schema import unique_names

_SPLIT_KEYS = {"columns", "index", "data", "name", "index_names", "column_names"}
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_LABEL = re.compile(r"-?\d+(\.\d+)?|\d{4}-\d\d-\d\d.*")


def are_row_labels(keys: Iterable[Any]) -> bool:
    """Whether all keys are numbers or times, which label rows far more often than they name columns."""
    return all(isinstance(key, datetime.date) or _LABEL.fullmatch(name_of(key)) for key in keys)


def frame_records(mapping: Mapping[Any, Any], options: ReadOptions, rules: Rules | None) -> Records | None:
    """The rows of a frame in the layout ``table``, ``split``, ``tight`` or ``columns``, if this is one."""
    data = mapping.get("data")
    if options.keyed:
        return None
    if mapping.keys() == {"schema", "data"} and isinstance(data, list) and _is_schema(mapping["schema"]):
        keys = mapping["schema"].get("primaryKey", [])
        rest = [flatten({name: cell for name, cell in row.items() if name not in keys}) for row in data]
        return _with_index(rest, {key: [row[key] for row in data] for key in keys}, rules)
    if mapping.keys() <= _SPLIT_KEYS and isinstance(data, list):
        return _split_records(mapping, rules)
    if not _holds_columns(mapping, options, rules):
        return None
    labels = list(next(iter(mapping.values())))
    records = [flatten({name: column[label] for name, column in mapping.items()}) for label in labels]
    if all(isinstance(label, str) and _INTEGER.fullmatch(label) for label in labels):
        labels = list(map(int, labels))
    return _with_index(records, {INDEX_NAME: labels}, rules)


def _is_schema(schema: Any) -> bool:
    return isinstance(schema, dict) and "pandas_version" in schema


def _split_records(frame: Mapping[str, Any], rules: Rules | None) -> Records | None:
    data, columns, index = frame["data"], frame.get("columns"), frame.get("index", range(len(frame["data"])))
    if frame.keys() == {"name", "index", "data"}:  # a Series
        data, columns = [[cell] for cell in data], ["data" if frame["name"] is None else frame["name"]]
    if not isinstance(columns, list) or not isinstance(index, list | range) or len(index) != len(data):
        return None
    if not all(isinstance(row, list) and len(row) == len(columns) for row in data):
        return None
    names = unique_names(name_of(tuple(name) if isinstance(name, list) else name) for name in columns)
    levels = list(zip(*index, strict=True)) if index and isinstance(index[0], list | tuple) else [index]
    indexes = dict(zip(level_names(frame.get("index_names") or [None] * len(levels)), levels, strict=True))
    return _with_index([flatten(dict(zip(names, row, strict=True))) for row in data], indexes, rules)


def _with_index(records: Sequence[Mapping[str, Any]], levels: dict[str, Any], rules: Rules | None) -> Records:
    """The records with their row labels as first keys. Labels that only count from 0 are left out."""
    counts = len(levels) == 1 and list(levels.get(INDEX_NAME, ())) == list(range(len(records)))
    if not levels or (counts and not wants_index(rules)):
        return Records(records)
    names = label_names(levels, records[0] if records else ())
    labels = (dict(zip(names, row, strict=True)) for row in zip(*levels.values(), strict=True))
    return Records([{**label, **record} for label, record in zip(labels, records, strict=True)], names)


def _holds_columns(mapping: Mapping[Any, Any], options: ReadOptions, rules: Rules | None) -> bool:
    """Whether a dict of dicts has a column under each key, and not a record."""
    dicts = list(mapping.values())
    if not is_records(dicts) or not dicts[0] or any(each.keys() != dicts[0].keys() for each in dicts):
        return False
    inner = list(dicts[0])
    labelled = are_row_labels(inner)
    holds_lists = labelled and isinstance(inner[0], str)  # as JSON has them
    cells = (cell for each in dicts for cell in each.values())
    if not all(is_scalar(cell) or (holds_lists and type(cell) in (list, dict)) for cell in cells):
        return False
    if not labelled and (len(dicts) == 1 or options.stacks or options.company.same_keys()):
        return False

    # The values of a column have one type.
    as_columns = all(_have_one_type(each.values()) for each in dicts)
    if as_columns != all(_have_one_type([each[key] for each in dicts]) for key in inner):
        return as_columns
    if rules:
        return rules.find(name_of(next(iter(mapping)))) is not None
    if options.layout == "concat" and options.company.sources:
        return True
    is_tall, keys_are_labels = len(dicts) > max(len(inner), MANY_KEYS), are_row_labels(mapping)
    if labelled and not is_tall and not keys_are_labels:
        return True
    if labelled:
        is_unclear = options.like_pandas or not is_tall or (name_of(inner[0]) == "0" and not keys_are_labels)
    else:
        is_long = len(dicts) <= MANY_KEYS and len(inner) > max(len(dicts), FEW_KEYS)
        is_unclear = (options.like_pandas or is_long) and not (is_tall or keys_are_labels)
    if is_unclear and options.company.sources:
        raise DataError(
            f"its keys {quote_some(mapping, 3)} may name columns or rows; --concat takes them for columns "
            f"of {len(inner):,} rows, and --keyed for {len(dicts):,} rows"
        )
    return False


def _have_one_type(cells: Collection[Any]) -> bool:
    return len({type(cell) for cell in cells if not is_missing(cell)}) <= 1


def listed_records(rows: Sequence[Any], rules: Rules | None) -> Records | None:
    """Equally long lists that make no array, under their header or ``c0``, ``c1``, ..."""
    if not rows or not all(isinstance(row, list) for row in rows) or len(set(map(len, rows))) > 1:
        return None
    is_mixed = list in (first_types := set(map(type, rows[0]))) and first_types & {int, float, bool}
    if not rules and not is_mixed and str not in set(map(type, chain.from_iterable(rows))):
        return None
    first, names = rows[0], [f"c{n}" for n in range(len(rows[0]))]
    if rules:
        if len(rules.names) != len(first) or rules.names == ("data",):
            return None
        is_header = all(isinstance(cell, str) and rules.find(cell) is not None for cell in first)
        names = list(rules.names)
    else:
        kinds = [set(map(type, column[1:])) for column in zip(*rows, strict=True)]
        words = {cell for cell in first if isinstance(cell, str) and not means_missing(cell)}
        is_header = len(words) == len(first) and any(
            str not in each and each & {int, float} for each in kinds
        )
        texts = sum(str in each or isinstance(cell, str) for each, cell in zip(kinds, first, strict=True))
        if not is_header and (texts > MANY_KEYS or (len(rows) == 1 and texts == len(first))):
            return None
    names = first if is_header else names
    return Records([flatten(dict(zip(names, row, strict=True))) for row in rows[is_header:]])


def wrapped_records(leaves: Mapping[str, Any], options: ReadOptions, rules: Rules | None) -> Records | None:
    """The one list of records among a flat dict's values. The others go with every row, as its labels."""
    kept = options.undropped(leaves)
    lists = {name: value for name, value in kept.items() if type(value) is list}
    tables = [name for name, value in lists.items() if is_records(value)]
    if rules and not tables:  # this file may have no rows, where the others had some
        has_other_columns = not leaves.keys() >= set(rules.names)
        tables = [name for name, value in lists.items() if has_other_columns and not value]
    if rules:
        tables = [name for name in tables if rules.find(name) is None]
    if len(tables) != 1 or any(len(value) > FEW_KEYS for name, value in lists.items() if name != tables[0]):
        return None
    records = [flatten(record) for record in lists[tables[0]]]
    others = [name for name in leaves if name != tables[0]]
    labels = unique_names(others, taken=set().union(*records))
    shared = dict(zip(labels, map(kept.get, others), strict=True))
    return Records([{**record, **shared} for record in records], labels)
