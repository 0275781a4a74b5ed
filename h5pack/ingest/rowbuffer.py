"""Collecting the rows of `Writer.append` into blocks, as a block costs about as much to write as a row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from h5pack.bfloat16 import concatenate
from h5pack.casting import cast
from h5pack.formats.options import Target
from h5pack.schema import Array, Block, Coded, Field, Ragged, Text
from h5pack.units import KIB

_BLOCK_BYTES = 256 * KIB
_BLOCK_ROWS = 1024


class RowBuffer:
    """Takes rows whose values plainly fit their fields. Any other row is left to the general path.

    ``fields`` and ``targets`` (the types asked for, which allow rounding) are by the keys of a row.
    """

    def __init__(self, fields: Mapping[str, Field], targets: Mapping[str, Target]) -> None:
        self._fields = fields
        self._rounded = targets.keys()
        # A target other than the field's type would need two casts, which only the general path makes.
        self._usable = bool(fields) and not any(field.coded or field.encoding for field in fields.values())
        self._usable &= all(
            key in fields and to == (fields[key].kind if isinstance(to, str) else fields[key].dtype)
            for key, to in targets.items()
        )
        self._rows: list[list[Any]] = []
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def full(self) -> bool:
        return self._nbytes >= _BLOCK_BYTES or len(self._rows) >= _BLOCK_ROWS

    def add(self, row: Mapping[str, Any]) -> bool:
        """Keep a copy of the row. If that is refused, nothing has changed."""
        if not self._usable or row.keys() != self._fields.keys():
            return False
        cells, nbytes = [], 0
        for key, field in self._fields.items():
            cell: Any
            if field.kind in ("text", "category"):
                cell = _plain_string(row[key])
            else:
                cell = _plain_array(row[key], field, rounding=key in self._rounded)
            if cell is None:
                return False
            cells.append(cell)
            nbytes += len(cell) if isinstance(cell, str) else cell.nbytes
        self._rows.append(cells)
        self._nbytes += nbytes
        return True

    def take(self) -> Block:
        """The rows so far, which leaves the buffer empty. There must be some."""
        rows, self._rows, self._nbytes = self._rows, [], 0
        block: Block = {}
        for field, cells in zip(self._fields.values(), zip(*rows, strict=True), strict=True):
            if field.kind in ("text", "category"):
                block[field.name] = Text.of(cells) if field.kind == "text" else Coded.of(cells)
            elif field.kind == "ragged":
                block[field.name] = _as_ragged(cells, field)
            else:
                block[field.name] = np.array(cells) if len(cells) > 1 else cells[0][np.newaxis]
        return block


def _as_ragged(cells: tuple[Array, ...], field: Field) -> Ragged:
    if field.varying == 1:
        return Ragged.from_lengths(concatenate(cells), map(len, cells))
    shapes = np.array([cell.shape[: field.varying] for cell in cells], np.int64)
    values = concatenate([cell.reshape(-1, *field.shape) for cell in cells])
    return Ragged.from_lengths(values, shapes.prod(axis=1), shapes)


def _plain_string(value: Any) -> str | None:
    if type(value) is not str:
        return None
    try:
        value.encode()
    except UnicodeEncodeError:
        return None
    return value


def _plain_array(value: Any, field: Field, *, rounding: bool) -> Array | None:
    """A copy in the field's type."""
    if type(value) not in (np.ndarray, int, float, bool) and not isinstance(value, np.generic):
        return None
    array = np.array(value, order="C")
    leading = field.varying if field.kind == "ragged" else 0
    if array.ndim != leading + len(field.shape) or array.shape[leading:] != field.shape:
        return None
    if array.dtype == field.dtype and not field.bfloat16:
        return array
    if array.dtype.kind not in "biufc" or field.dtype.kind not in "biufc":
        return None
    result, changed = cast(array.reshape(-1), field.dtype, rounding=rounding)
    return result.reshape(array.shape) if changed is None else None
