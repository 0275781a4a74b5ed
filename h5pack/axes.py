"""Named axes, units and constants: what a source says of its arrays, and how shards agree on it.

A field's `Field.attrs` may name the last axes of a row under ``dimensions``, and give its ``units``.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import DataError, quote, quote_some
from h5pack.schema import Array, Attrs, Field, Ragged, Text, differs
from h5pack.system import shell_word
from h5pack.times import TimeScale

#: The attributes that only describe a field. Shards must agree on all others.
DESCRIPTIONS = ("long_name", "standard_name")


@dataclass(frozen=True, eq=False)
class Constant:
    """An array that holds for all rows, such as a coordinate or a land mask. Text is an array of str."""

    values: Array
    attrs: Attrs = field(default_factory=dict)
    #: The flags that would store it for each source, to offer if sources differ in it.
    remedy: str = ""

    def describe(self, name: str) -> Field:
        """Its entry in a manifest."""
        own = Field.of(name, Text.of(()) if self.values.dtype.hasobject else self.values)
        return replace(own, shape=self.values.shape, attrs=self.attrs)


def of_source(attrs: Attrs) -> Attrs:
    """The attributes under names such as ``source_units``, for a field whose values have been changed."""
    return {key if key.startswith("source_") else f"source_{key}": value for key, value in attrs.items()}


def join_attrs(name: str, before: Attrs, here: Attrs) -> Attrs:
    """The attributes of a field in two shards. One that a shard lacks is taken to be the other's."""
    for key, value in here.items():
        own = key.removeprefix("source_")
        if before.get(key, value) != value and own not in DESCRIPTIONS:
            other = "--axis names the dimension of the rows, and " if own == "dimensions" else ""
            raise DataError(
                f"{quote(name)} has the {own} {quote(value)} here, but {quote(before[key])} before; "
                f"{other}if they mean the same, --drop {shell_word(f'{name}@{own}')} joins them"
            )
    return {**here, **before}


def align(values: Any, attrs: Attrs, wanted: Attrs) -> tuple[Any, Attrs]:
    """Values with their axes in the ``wanted`` order, and times from the wanted origin, where they can be."""
    if isinstance(values, Ragged):
        inner, attrs = align(values.values, attrs, wanted)
        return replace(values, values=inner), attrs
    if not isinstance(values, np.ndarray):
        return values, attrs
    own, order = attrs.get("dimensions", []), wanted.get("dimensions", [])
    if own != order and sorted(own) == sorted(order) and len(set(own)) == len(own) <= values.ndim:
        sources = [own.index(name) - len(own) for name in order]
        values = np.ascontiguousarray(np.moveaxis(values, sources, range(-len(own), 0)))
        attrs = {**attrs, "dimensions": order}
    if attrs.get("units") != wanted.get("units") and attrs.get("calendar") == wanted.get("calendar"):
        scale, other = TimeScale.of(attrs), TimeScale.of(wanted)
        if scale and other:
            values, attrs = scale.recount(values, other), {**attrs, "units": wanted["units"]}
    return values, attrs


def new_constants(before: Mapping[str, Constant], here: Mapping[str, Constant]) -> dict[str, Constant]:
    """A shard's constants that earlier shards lack. One that differs from an earlier one is an error."""
    for name, constant in here.items():
        known = before.get(name, constant)
        if known is constant:
            continue
        values, attrs = align(constant.values, constant.attrs, known.attrs)
        join_attrs(name, known.attrs, attrs)
        if difference := _difference(known.values, values):
            raise DataError(
                f"{quote(name)} is stored once for all rows, but it {difference} before; convert this source "
                f"apart, {constant.remedy}or join them all the same with --drop {shell_word(name)}"
            )
    return {name: constant for name, constant in here.items() if name not in before}


def _difference(before: Array, here: Array) -> str | None:
    """How two constants differ, as part of a message, or None if they do not."""
    if before.shape != here.shape:
        return f"has the shape {here.shape} here, and {before.shape}"
    kinds = {before.dtype.kind, here.dtype.kind}
    if len(kinds) > 1 and not kinds <= set("biufc"):
        return f"holds {here.dtype} here, and {before.dtype}"
    if kinds == {"f"}:  # one grid, saved in single precision and in double
        narrow = min(before.dtype, here.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            before, here = before.astype(narrow, copy=False), here.astype(narrow, copy=False)
    if not (changed := differs(before, here)).any():
        return None
    place = np.unravel_index(changed.argmax(), changed.shape)
    where = f" at {list(map(int, place))}" if place else ""
    return f"is {here[place]}{where} here, and {before[place]}"


class Axes(NamedTuple):
    """What `row_dimension` needs to know of a variable."""

    dimensions: Sequence[str]
    size: int
    is_coordinate: bool


def is_time(dimension: str, attrs: Attrs) -> bool:
    """Whether a dimension is one of time, by its name or by the attributes of its coordinate."""
    return dimension.lower() == "time" or " since " in str(attrs.get("units")).lower()


def row_dimension(
    variables: Collection[Axes], axis: int | str | None, times: Collection[str], unlimited: Collection[str]
) -> str | None:
    """The dimension along which the rows lie, or None if no variable has one.

    It is the one that ``axis`` names, or counts in the largest variable. Without it, it is a dimension of
    time or an unlimited one, if a variable uses it, and else the first of the largest variable.
    """
    ranked = sorted((each for each in variables if each.dimensions), key=_largest_first)
    ranked = [each for each in ranked if not each.is_coordinate] or ranked
    if isinstance(axis, str):
        names = list(dict.fromkeys(name for each in variables for name in each.dimensions))
        if axis not in names:
            raise DataError(f"it has no dimension {quote(axis)}, only {quote_some(names, 12)}")
        return axis
    if not ranked:
        return None
    largest = ranked[0].dimensions
    if axis is not None:
        if len(largest) > 1 and not -len(largest) <= axis < len(largest):
            raise DataError(f"its largest variable has no axis {axis}, only {quote_some(largest, 12)}")
        return largest[axis % len(largest)]
    for each in ranked:
        timed = [name for name in each.dimensions if name in times]
        growing = [
            name for name in each.dimensions if name in unlimited and (each.size or not ranked[0].size)
        ]
        if found := [name for name in timed if name in growing] or timed or growing:
            return found[0]
    return largest[0]


def _largest_first(variable: Axes) -> Any:
    return -variable.size, -len(variable.dimensions)
