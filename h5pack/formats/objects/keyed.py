"""``--keyed``: dicts whose entries are samples, which give a row for each key instead of a field."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from h5pack.errors import DataError, quote_some
from h5pack.formats.objects.records import MANY_KEYS, flatten, is_records, spell
from h5pack.formats.objects.values import as_values
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.schema import unique_names

KEY_NAME = "key"


def is_keyed(mapping: Mapping[Any, Any], options: ReadOptions, rules: Rules | None) -> bool:
    """Whether to give a row for each key. After shards that gave a record for each, a few keys are enough."""
    if options.keyed:
        return bool(mapping)
    if rules and rules.names[:1] == (KEY_NAME,) and rules.traits[0] & Trait.INDEX:
        return is_records(list(mapping.values()))
    if len(mapping) <= MANY_KEYS:
        return False
    if sum(not isinstance(key, str | bytes) for key in mapping) > MANY_KEYS:
        return True
    return _holds_like_records(mapping)


def refuse_if_unclear(mapping: Mapping[Any, Any], options: ReadOptions) -> None:
    """Refuse a dict of many like entries, which may be samples or fields, unless a flag says which."""
    if len(mapping) > MANY_KEYS and options.layout == "auto" and len(set(map(type, mapping.values()))) == 1:
        raise DataError(
            f"its {len(mapping):,} keys, such as {quote_some(mapping, 3)}, may name samples or fields; "
            "--keyed gives a row for each key, --concat takes each for a column, and --stack makes one row"
        )


def _holds_like_records(mapping: Mapping[Any, Any]) -> bool:
    """Whether all values are dicts, and have on average at least half of the keys that any has."""
    values = list(mapping.values())
    return is_records(values) and 0 < len(values) * len(set().union(*values)) <= 2 * sum(map(len, values))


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


def keyed_records(mapping: Mapping[Any, Any]) -> tuple[str, list[Mapping[str, Any]]]:
    """A name for the keys that no record uses, and a flat record for each entry, with its key first."""
    records = [
        flatten(value) if isinstance(value, Mapping) else {"data": value} for value in mapping.values()
    ]
    (label,) = unique_names([KEY_NAME], taken=set().union(*records))
    return label, [
        {label: key, **record} for key, record in zip(storable_keys(mapping), records, strict=True)
    ]
