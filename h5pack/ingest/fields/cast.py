"""``--dtype``: giving a field the type that was asked for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import numpy as np

from h5pack.casting import cast_values
from h5pack.errors import DataError, UsageError, quote
from h5pack.formats.options import Target
from h5pack.schema import Coded, DType, Field, Ragged, Text, Values

_TIME_UNITS = ("D", "h", "m", "s", "ms", "us", "ns")


def parse_target(name: Any) -> Target:
    if isinstance(name, str) and name in ("text", "category", "datetime"):
        return cast(Target, name)
    try:
        dtype: DType = np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind in "biufc" or (
        dtype.kind in "Mm" and np.datetime_data(dtype) in [(u, 1) for u in _TIME_UNITS]
    ):
        return dtype.newbyteorder("=")
    raise UsageError(
        f"--dtype takes a NumPy type such as float32, or text, category or datetime; not {name!r}"
    )


def retype(values: Values, field: Field, target: Target) -> Values:
    """Floats may round. Any other change of a value is a `CastError`."""
    if isinstance(target, str) and target != "datetime":
        if isinstance(values, Text):
            return values if target == "text" else _code(values)
        if isinstance(values, Coded):
            return values if target == "category" else Text.of(values.tolist())
        strings = _spell(values, field, target)
        return Text.of(strings) if target == "text" else Coded.of(strings)
    if isinstance(values, Text | Coded):
        from h5pack.formats.csv.parse.cells import parse_strings

        times = isinstance(target, str) or target.kind == "M"
        values = parse_strings(values.tolist(), field.name, times=times)
    if isinstance(target, str):
        if Field.of(field.name, values).dtype.kind != "M":
            raise DataError(f"field {quote(field.name)} holds {field.describe()}, which is no datetime")
        return values
    assert not isinstance(values, Coded)
    return cast_values(values, replace(field, dtype=target), rounding=True, remedy="choose a wider --dtype")


def _code(text: Text) -> Coded:
    if len(text) < 1000:
        return Coded.of(text.tolist())
    from h5pack.formats.arrow import code_text

    return code_text(text)


def _spell(values: Any, field: Field, target: str) -> list[str]:
    """Each value as text. 3 and 3.0 are spelled alike, since a gap in a shard turns one into the other."""
    if isinstance(values, Ragged) or values.ndim != 1:
        raise DataError(
            f"field {quote(field.name)} has rows of {field.describe()}, but {target} is one column"
        )
    return ["" if value != value else str(value).removesuffix(".0") for value in values]
