"""Dicts whose entries are samples, which give a row for each key instead of a field."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from h5pack.errors import DataError
from h5pack.formats.objects.layouts import are_row_labels
from h5pack.formats.objects.records import (
    FEW_KEYS,
    MANY_KEYS,
    Records,
    flatten,
    is_records,
    named_items,
    spell,
)
from h5pack.formats.objects.values import as_values, is_array, is_scalar
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.schema import unique_names

KEY_NAME = "key"


def is_keyed(mapping: Mapping[Any, Any], options: ReadOptions, rules: Rules | None) -> bool:
    """Whether to give a row for each key."""
    values = list(mapping.values())
    if options.keyed or not values:
        return bool(values)
    if rules and rules.names[:1] == (KEY_NAME,) and rules.traits[0] & Trait.INDEX:
        return is_records(values) or rules.names == (KEY_NAME, "data")
    unnamed = sum(not isinstance(key, str | bytes) for key in mapping)
    if unnamed > MANY_KEYS or (len(values) > MANY_KEYS and _are_like_records(values)):
        return True
    if len(values) == 1 or options.stacks:
        return False
    if _are_like_records(values):
        of_scalars = all(is_scalar(cell) for record in values for _, cell in named_items(record))
        return of_scalars and (are_row_labels(mapping) or not options.company.same_keys())
    is_series = options.company.sources > 0 and all(map(is_scalar, values)) and are_row_labels(mapping)
    return is_series and not options.company.same_keys()


def _are_like_records(values: list[Any]) -> bool:
    """Whether all values are dicts, and have on average at least half of the keys that any has."""
    if not is_records(values):
        return False
    keys, entries = len(set().union(*values)), sum(map(len, values))
    return keys < entries and len(values) * keys <= 2 * entries


def with_entries_listed(mapping: Mapping[Any, Any], options: ReadOptions) -> Mapping[Any, Any]:
    """The dict with a list of keyed records in place of each value that holds many samples by name."""

    def holds_samples(value: Any) -> bool:
        if not isinstance(value, dict) or len(value) <= FEW_KEYS or options.stacks:
            return False
        records = list(value.values())
        if not _are_like_records(records) or any(
            is_array(cell) for each in records for cell in each.values()
        ):
            return False
        return any(map(is_scalar, records[0].values())) and not options.company.same_keys()

    listed = {key: keyed_records(value).flat for key, value in mapping.items() if holds_samples(value)}
    return {**mapping, **listed} if listed else mapping


def storable_keys(mapping: Mapping[Any, Any]) -> list[Any]:
    """The keys as they are if they make a field, else as text: ``["owl", 7]`` for a mixed tuple."""
    keys = list(mapping)
    with suppress(DataError):
        as_values(keys, KEY_NAME)
        return keys
    try:
        return list(map(spell, keys))
    except (TypeError, ValueError):
        return list(map(repr, keys))


def keyed_records(mapping: Mapping[Any, Any]) -> Records:
    """A record for each entry, with its key first, under a name that no record uses."""
    records = [
        flatten(value) if isinstance(value, Mapping) else {"data": value} for value in mapping.values()
    ]
    (label,) = unique_names([KEY_NAME], taken=set().union(*records))
    keys = storable_keys(mapping)
    return Records([{label: key, **record} for key, record in zip(keys, records, strict=True)], [label])
