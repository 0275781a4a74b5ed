"""An open store, or a view of one, as a source."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial

from h5pack.formats.options import ReadOptions
from h5pack.formats.table import Table
from h5pack.formats.variables import keep_undropped
from h5pack.reading.blocks import find_breaks, read_block, schema_of
from h5pack.reading.store import Store


def store_tables(
    store: Store, options: ReadOptions, spelled: Mapping[str, str] | None = None
) -> Callable[[slice], Table]:
    """A function that reads a run of rows as a table, with the sources' names, attributes and constants.

    If the store was opened without its dropped fields, ``spelled`` has the source's name for every field.
    """
    fields = {field.name: field for field in schema_of(store)}
    every = {name: own for name, own in (spelled or {}).items() if name in fields or name not in store}
    every |= {name: field.original or name for name, field in fields.items()}
    names = tuple(every.values())
    dropped = options.dropped(names)
    wanted = {n: fields[name] for n, name in enumerate(every) if n not in dropped and name in fields}
    labels = {names[position]: field.columns for position, field in wanted.items() if field.columns}
    attrs = {names[position]: field.attrs for position, field in wanted.items() if field.attrs}
    constants, breaks = store._view.files.constants, cache(partial(find_breaks, store))

    def read(rows: slice) -> Table:
        block = read_block(store, rows, (field.name for field in wanted.values())) if rows.stop else {}
        others = dict(zip(wanted, block.values(), strict=False))
        table = Table(
            names, rows.stop - rows.start, others, labels=labels, attrs=attrs, breaks=breaks()(rows)
        )
        table.constants, table.ends_object = {} if rows.start else constants, rows.stop == len(store)
        return keep_undropped(table, options)

    return read
