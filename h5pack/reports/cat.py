"""A store's rows as CSV."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from itertools import product
from math import prod

from h5pack.reading.blocks import read_block, scan, schema_of
from h5pack.reading.store import Store
from h5pack.reports.cells import to_line, to_lines
from h5pack.scheduler import Scheduler
from h5pack.schema import Field, unique_names
from h5pack.units import MIB


def to_csv(
    store: Store, rows: slice = slice(None), *, spreadsheet: bool = False
) -> Generator[bytes, None, None]:
    """The header and then the rows, in UTF-8 and in pieces of whole lines."""
    if rows != slice(None):
        store = store.select(rows)
    schema = [field for field in schema_of(store) if prod(field.shape)]
    names = unique_names(name for field in schema for name in names_of(field))
    if not names:
        return
    yield to_line(names, spreadsheet=spreadsheet)

    def lines(part: slice) -> bytes:
        block = read_block(store, part, [field.name for field in schema])
        return to_lines(list(block.values()), len(names), spreadsheet=spreadsheet)

    with Scheduler() as scheduler:
        yield from scheduler.in_order((partial(lines, part), 8 * MIB) for part in scan(store, MIB))


def names_of(field: Field) -> list[str]:
    name = field.name if field.original is None else field.original
    if field.varies or not field.shape:
        return [name]
    if field.columns and len(field.columns) == prod(field.shape):
        return list(field.columns)
    if name == "data" and len(field.shape) == 1:
        return [f"c{n}" for n in range(field.shape[0])]
    axes = [list(map(str, range(side))) for side in field.shape]
    if field.columns and len(field.columns) == field.shape[-1]:
        axes[-1] = list(field.columns)
    return ["_".join(parts) for parts in product([name], *axes)]
