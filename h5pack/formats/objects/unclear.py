"""Refusing an object whose rows are unclear, with the flags that say what they are.

Nothing is refused once a flag, or the store that the rows join, has settled that.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from math import prod
from numbers import Number
from typing import Any

from h5pack.errors import DataError, quote, quote_some
from h5pack.formats.objects.records import FEW_KEYS, MANY_KEYS, is_records
from h5pack.formats.objects.values import first_length, is_scalar
from h5pack.formats.options import ReadOptions
from h5pack.system import shell_word

_MOST_LONE_FIELDS = 30
_NUMBERED_COLUMN = re.compile(r"(?i)(?:[cf]|col|column|feat|feature|field|pixel|var)[ _]?\d+")
# As in x_train, trainX, ytest and val/labels. A tuple's parts are numbered.
_PART = re.compile(
    r"(?i)(?:(?<![a-z])|(?<=\b[xy]))(train|test|(?:val|valid|validation|dev|eval)(?![a-z]{2})|part\d+(?=\.[xyf]))"
)


def _is_open(options: ReadOptions) -> bool:
    """Whether neither a flag nor a store has said what a row is."""
    return options.layout == "auto" and options.company.sources > 0


def refuse_unclear_keys(mapping: Mapping[Any, Any], options: ReadOptions) -> None:
    """Refuse a dict of many like entries, unless the next source shows that their keys name fields."""
    if not _is_open(options) or len(mapping) <= FEW_KEYS:
        return
    values = list(mapping.values())
    if all(_NUMBERED_COLUMN.fullmatch(str(key)) for key in mapping) and all(map(_is_vector, values)):
        return
    if len({(is_scalar(value), isinstance(value, Mapping)) for value in values}) > 1:
        return
    # Arrays with a scalar or two are what a sample holds.
    are_samples = is_records(values) and all(len(set(map(is_scalar, each.values()))) > 1 for each in values)
    are_shards = options.company.sources > 1 and not is_scalar(values[0])
    if (len(values) > MANY_KEYS or are_samples or are_shards) and not options.company.same_keys():
        raise _samples_or_fields(mapping)


def _samples_or_fields(keys: Collection[Any]) -> DataError:
    return DataError(
        f"its {len(keys):,} keys, such as {quote_some(keys, 3)}, may name samples or fields; "
        "--keyed gives a row for each key, --concat takes each for a column, and --stack makes one row"
    )


def parts_of(names: Collection[str]) -> dict[str, str]:
    """The part that each name belongs to, if they name a training set and some other."""
    parts = {name: found[1].lower() for name in names if (found := _PART.search(name))}
    kinds = set(parts.values())
    return parts if len(kinds) > 1 and kinds & {"train", "part0"} else {}


def refuse_unclear_rows(leaves: Mapping[str, Any], options: ReadOptions, *, one_row: bool) -> None:
    """Refuse a flat dict that holds several sets of rows, or that is likely to be read in the wrong way."""
    if not _is_open(options):
        return
    lengths = {name: length for name, value in leaves.items() if (length := first_length(value)) is not None}
    parts = parts_of(lengths)
    # Vectors such as train_loss and val_loss are columns of one table. Matrices so named are separate sets.
    are_curves = all(_is_vector(leaves[name]) for name in parts) and (
        options.company.sources > 1 or len({lengths[name] for name in parts}) == 1
    )
    if parts and not are_curves and (one_row or len(parts) == len(lengths)):
        sizes = {part: lengths[name] for name, part in parts.items()}
        listed = " and ".join(f"{quote(part)} with {rows:,} rows" for part, rows in sizes.items())
        raise DataError(
            f"it holds the parts {listed}; convert one at a time: {_advice(leaves, lengths, parts)}"
        )
    if one_row and options.company.sources == 1:
        _refuse_lone_row(leaves, lengths)
    are_vectors = 1 < len(lengths) <= FEW_KEYS and all(_is_vector(leaves[name]) for name in lengths)
    if not one_row and options.company.sources > 1 and are_vectors and len(lengths) < len(leaves):
        scalars = quote_some(name for name in leaves if name not in lengths)
        raise DataError(
            f"the vectors {quote_some(lengths)} beside {scalars} may be one sample or many; --stack makes "
            f"one row of each file, and --concat makes {max(lengths.values()):,} of this one"
        )


def _refuse_lone_row(leaves: Mapping[str, Any], lengths: dict[str, int]) -> None:
    """Refuse to make one row of the only source, unless it is as small and plain as one sample."""
    if len(leaves) > _MOST_LONE_FIELDS or len(lengths) > FEW_KEYS:
        raise _samples_or_fields(leaves)
    shared = [length for length, times in Counter(lengths.values()).items() if times > 1 and length > 1]
    are_columns = bool(shared) and len(set(lengths.values())) == 1
    has_rows = any(length > MANY_KEYS or is_records(leaves[name]) for name, length in lengths.items())
    shapes = {shape for name in lengths if len(shape := getattr(leaves[name], "shape", ())) > 1}
    are_parts = len(shared) > 1 or len({shape[1:] for shape in shapes}) < len(shapes)
    if has_rows or are_columns or are_parts:
        listed = ", ".join(f"{quote(name)} has {length:,}" for name, length in lengths.items())
        raise DataError(f"it would be a single row, though {listed} items; {_advice(leaves, lengths, {})}")


def _advice(leaves: Mapping[str, Any], lengths: dict[str, int], parts: dict[str, str]) -> str:
    """The flags that give the rows of the largest array, and of those that go with it."""
    largest = max(lengths, key=lambda name: prod(getattr(leaves[name], "shape", [lengths[name]])))
    part = parts.get(largest)
    misfits = [name for name in lengths if lengths[name] != lengths[largest] or parts.get(name, part) != part]
    for top in {name.partition(".")[0] for name in misfits if "." in name}:
        inside = [name for name in leaves if name.startswith(f"{top}.")]
        if all(name in misfits or name not in lengths for name in inside):
            misfits = [f"{top}.*" if name in inside else name for name in misfits]
    drop = f" --drop {shell_word(','.join(dict.fromkeys(misfits)))}" if misfits else ""
    return f"--concat{drop} gives {lengths[largest]:,} rows, and --stack makes one row of everything"


def _is_vector(value: Any) -> bool:
    """Whether an array or list has one axis, of numbers."""
    if isinstance(value, list | tuple | range):
        return bool(value) and isinstance(value[0], Number)
    return len(getattr(value, "shape", ())) == 1 and value.dtype.kind in "biufcMm"
