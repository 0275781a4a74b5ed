"""What counts as a row in an array, list, tuple, dict or table, and the cutting of large ones."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.formats import episodes
from h5pack.formats.objects.frames import frame_table, named_parts, pandas_values, structured_table
from h5pack.formats.objects.inner import column_names, index_levels, is_plain_range, left_out, pandas_objects
from h5pack.formats.objects.keyed import KEY_NAME, is_keyed, keyed_records, storable_keys, with_entries_listed
from h5pack.formats.objects.layouts import frame_records, listed_records
from h5pack.formats.objects.lazy import Lazy, Stacked, as_lazy
from h5pack.formats.objects.records import (
    FEW_KEYS,
    MANY_KEYS,
    Records,
    flatten,
    is_records,
    named_items,
    records_table,
    transpose,
)
from h5pack.formats.objects.unclear import parts_of, refuse_unclear_keys, refuse_unclear_rows
from h5pack.formats.objects.values import (
    are_alike_arrays,
    as_array,
    as_grid,
    as_values,
    first_length,
    in_c_order,
    is_array,
    is_pandas,
    is_reordering,
    is_scalar,
)
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, MAX_COLUMNS, Job, Table
from h5pack.formats.table_builder import check_width, name_of
from h5pack.schema import Array, Coded, Ragged, Text, Values, unique_names

# A list this long takes more time in Python than its file takes to read.
_MANY_OBJECTS = 256
# A lone vector of more values than this is more likely to be a column than a sample.
_LONG_ROW = 10_000
#: An object that is larger than this is cut into blocks.
LARGE_BYTES = 2 * BLOCK_BYTES


@dataclass(frozen=True)
class _Repeated:
    """A scalar that goes with every row."""

    row: Values
    nbytes: int
    held_bytes: int = 0


def object_table(obj: Any, options: ReadOptions, rules: Rules | None = None) -> Table:
    """One object as one table. Real tables are left for the pipeline to stack."""
    plan = plan_table(obj, options, rules)
    return _job(plan, 0, plan.rows, 0).run()


def object_jobs(obj: Any, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    """One object as jobs, of about `BLOCK_BYTES` each if it is large."""
    if isinstance(obj, Lazy) and obj.dtype.names:
        return _structured_jobs(obj, options, rules)
    return cut_table(plan_table(obj, options, rules), options)


def cut_table(plan: Table, options: ReadOptions) -> Iterator[Job]:
    """Cut the result of `plan_table` into jobs of about a block each.

    The object stays in memory until the last job has run, so that job's size includes all of it.
    """
    parts = [values for values in (*plan.others.values(), plan.grid) if values is not None]
    nbytes = sum(values.nbytes for values in parts)
    if options.stacks or nbytes <= LARGE_BYTES:  # what will be one row must come whole
        yield _job(plan, 0, plan.rows, nbytes)
        return
    held_bytes = sum(getattr(values, "held_bytes", values.nbytes) for values in parts)
    for start, stop in _runs(plan.rows, nbytes):
        own_bytes = nbytes * (stop - start) // plan.rows
        is_last_of_many = start > 0 and stop == plan.rows
        yield _job(plan, start, stop, own_bytes + held_bytes if is_last_of_many else own_bytes)


def _structured_jobs(array: Lazy, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    def run(rows: Array, is_last: bool) -> Table:
        return replace(structured_table(rows, options, rules), ends_object=is_last)

    for start, stop in _runs(len(array), array.nbytes):
        rows = array.take(start, stop)
        yield Job(partial(run, rows, stop == len(array)), 2 * rows.nbytes)


def _runs(rows: int, nbytes: int) -> Iterator[tuple[int, int]]:
    step = max(1, rows if nbytes <= LARGE_BYTES else rows * BLOCK_BYTES // nbytes)
    return ((start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def _job(plan: Table, start: int, stop: int, nbytes: int) -> Job:
    """A job for a run of rows. Those that lie in a file are read now, since a file is read in order."""
    fetched = {
        position: values.take(start, stop)
        for position, values in plan.others.items()
        if isinstance(values, Lazy) and values.in_order
    }
    return Job(partial(_take_rows, plan, start, stop, fetched), nbytes)


def _take_rows(plan: Table, start: int, stop: int, fetched: dict[int, Array]) -> Table:
    """A run of the plan's rows as a table of real values. ``fetched`` holds those read from a file."""

    def take(position: int, values: Any) -> Values:
        if isinstance(values, _Repeated):
            return values.row[np.zeros(stop - start, np.intp)]
        if isinstance(values, Lazy):
            rows = fetched[position] if values.in_order else values.take(start, stop)
            return as_values(rows, plan.names[position])
        return cast("Values", values[start:stop])

    return replace(
        plan,
        rows=stop - start,
        others={position: _tidy(take(position, values)) for position, values in plan.others.items()},
        grid=None if plan.grid is None else in_c_order(plan.grid[start:stop]),
        traits=None if plan.traits is None else plan.traits.copy(),
        originals=dict(plan.originals),
        labels=dict(plan.labels),
        ends_object=stop == plan.rows,
        skipped=[],
        notes=[] if start else list(plan.notes),
        contents={} if start else plan.contents,
    )


def _tidy(values: Values) -> Values:
    """`in_c_order` for values of any kind."""
    if isinstance(values, Ragged):
        return replace(values, values=in_c_order(values.values))
    return values if isinstance(values, Coded) else in_c_order(values)


def plan_table(obj: Any, options: ReadOptions, rules: Rules | None) -> Table:
    """Decide an object's fields and rows. A `Lazy` or `_Repeated` may stand for values until `cut_table`."""
    if is_pandas(obj, "DataFrame", "Series"):
        return frame_table(obj, options, rules)
    obj = _unwrap(obj)
    if isinstance(obj, np.ndarray) and obj.dtype.names:
        return structured_table(obj, options, rules)
    if isinstance(obj, Mapping):
        return _mapping_table(obj, options, rules)
    if is_records(obj):
        return records_table(Records([flatten(record) for record in obj]), options, rules)
    if _is_tuple_of_arrays(obj) and not _is_tuples(obj):
        obj = tuple(obj)
    if isinstance(obj, list) and (listed := listed_records(obj, rules)):
        return records_table(listed, options, rules)
    if isinstance(obj, tuple) and obj and all(map(_is_part, obj)):
        return _dict_table(((f"part{number}", part) for number, part in enumerate(obj)), options)
    if _is_tuples(obj):
        return _dict_table(_tuple_columns(obj), options)
    if isinstance(obj, tuple) and 1 < len(obj) <= MANY_KEYS:
        return _dict_table(named_values(obj), options)
    if _is_part(obj) and not options.stacks and not pandas_objects(obj):
        raise DataError(
            f"this list has {len(obj)} arrays of one length but of different shapes, which could be "
            "fields or rows; save a tuple or dict of fields, or a list with a dict for each row"
        )
    if pandas_objects(obj):
        return _dict_table([("data", obj)], options)
    try:
        return _bare_table(obj, options)
    except DataError as error:
        reason = error.problem.removesuffix("; --drop leaves them out")
        if error.column is None:
            raise
        raise DataError(f"this {type(obj).__name__} holds no rows of data: {reason}") from None


def named_values(obj: Any) -> Iterable[tuple[str, Any]]:
    """The leaves of a dict or tuple under the names of their fields. Anything else is ``data``."""
    if isinstance(obj, tuple):
        obj = dict(zip(_keys(obj), obj, strict=True))
    return named_items(obj) if isinstance(obj, Mapping) else [("data", obj)]


def _mapping_table(mapping: Mapping[Any, Any], options: ReadOptions, rules: Rules | None) -> Table:
    """A field for each key or, if the entries are samples, a row for each, with its key as a field."""
    if frame := frame_records(mapping, options, rules):
        return records_table(frame, options, rules)
    if not is_keyed(mapping, options, rules):
        refuse_unclear_keys(mapping, options)
        items = list(islice(named_items(with_entries_listed(mapping, options)), MAX_COLUMNS + 1))
        lists = [value for _, value in items if not is_scalar(value)]
        is_table = options.layout == "auto" and len(lists) == 1 and is_records(lists[0])
        return _dict_table(items, replace(options, layout="concat") if is_table else options)
    values = list(mapping.values())
    if is_records(values):
        return records_table(keyed_records(mapping), options, rules)
    columns = _tuple_columns(values) if _is_tuples(values) else [("data", values)]
    return _dict_table([(KEY_NAME, storable_keys(mapping)), *columns], replace(options, layout="concat"))


def _is_part(item: Any) -> bool:
    """Whether a value is a set of rows by itself, as ``(x_train, y_train)`` is."""
    if not isinstance(item, tuple | list) or not 1 < len(item) <= FEW_KEYS or not is_array(item[0]):
        return False
    arrays = list(map(_unwrap, item))
    row_shapes = {getattr(array, "shape", ())[1:] for array in arrays}
    return len(row_shapes) > 1 and len(set(map(first_length, arrays))) == 1


def _is_tuple_of_arrays(obj: Any) -> bool:
    """Whether a list such as ``[x, y]`` can only be meant as a tuple, since its items make no rows."""
    if not isinstance(obj, list) or not 1 < len(obj) <= FEW_KEYS:
        return False
    return all(map(_is_part, obj)) or (all(map(is_array, obj)) and len(set(map(np.ndim, obj))) > 1)


def _tuple_columns(rows: list[tuple[Any, ...]]) -> Iterable[tuple[str, list[Any]]]:
    return zip(_keys(rows[0]), map(list, zip(*rows, strict=True)), strict=True)


def _unwrap(value: Any) -> Any:
    """Arrays of Python objects as lists, and every other kind of array as an `Array` or `Lazy`."""
    if isinstance(value, np.void) and value.dtype.names:
        return np.asarray(value)
    if (lazy := as_lazy(value)) is not None:
        return lazy
    array = None if is_pandas(value, "DataFrame", "Series", "Index") else as_array(value)
    if array is None:
        return value
    if array.dtype.kind != "O":
        return array
    return array.tolist() if array.ndim else _unwrap(array.item())


def _is_tuples(obj: Any) -> bool:
    if not isinstance(obj, list) or not obj or not isinstance(obj[0], tuple):
        return False
    width = len(obj[0])
    return 1 < width <= MANY_KEYS and all(isinstance(row, tuple) and len(row) == width for row in obj)


def _keys(row: tuple[Any, ...]) -> list[str]:
    """The field names for a tuple's items."""
    return list(getattr(row, "_fields", ("x", "y") if len(row) == 2 else (f"f{n}" for n in range(len(row)))))


def _rows(value: Any, name: str) -> Any:
    """An array or list as the rows of a field, along its first axis."""
    if isinstance(value, Lazy):
        return value
    alike = isinstance(value, list) and are_alike_arrays(value, set(map(type, value)))
    if alike and len(set(map(len, value))) == 1 and len(value[0]):
        return Stacked(value)
    if is_pandas(value, "Series", "Index"):
        typed = pandas_values(value, name)
        return as_values(value.tolist(), name) if typed is None else typed
    return as_values(value, name)


def _one_row(value: Any, name: str) -> Values:
    """A scalar, array or list as the only row of a field."""
    if first_length(value) is None:
        return as_values(value.reshape(1) if isinstance(value, np.ndarray) else [value], name)
    values = _rows(value, name)
    if isinstance(values, Lazy):
        values = as_values(values.whole(), name)
    if isinstance(values, np.ndarray):
        return values[None]
    what = "a list of text" if isinstance(values, Text | Coded) else "a list of unequal arrays"
    raise DataError(f"{what} cannot be stored as one row; --drop leaves them out", column=name)


def _is_many(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) >= _MANY_OBJECTS


def _bare_table(obj: Any, options: ReadOptions) -> Table:
    """An array, list or scalar that has no name, as the field ``data``."""
    table = partial(Table, ("data",), holds_gil=_is_many(obj))
    if first_length(obj) is None or options.stacks:
        if obj is None:
            raise DataError("it is only None", column="data")
        return table(1, {0: _one_row(obj, "data")}, one_row=True)
    values = _rows(obj, "data")
    flat = isinstance(values, np.ndarray | Lazy) and len(values.shape) == 1 and values.dtype.kind in "biufcMm"
    if flat and options.layout == "auto" and len(values):
        text = f"the only source is one row of {len(values):,} values; --concat makes a row of each"
        notes = [Note("long row", text)] if options.company.sources == 1 and len(values) > _LONG_ROW else []
        return table(1, {0: _one_row(values, "data")}, one_row=True, notes=notes)
    return table(len(values), {0: values})


def _leaves(items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Open up the tables inside a dict. A DataFrame of numbers stays whole, to be one array."""
    for name, value in items:
        value = _unwrap(value)
        if isinstance(value, Lazy) and value.dtype.names:
            value = value.whole()
        if isinstance(value, Mapping):
            yield from _leaves(named_items(value, f"{name}."))
        elif isinstance(value, np.ndarray) and value.dtype.names:
            yield from named_parts(value, f"{name}.")
        elif _is_part(value):
            yield from _leaves((f"{name}.{key}", array) for key, array in named_values(tuple(value)))
        elif is_records(value):
            columns = transpose([flatten(record) for record in value])
            yield from ((f"{name}.{key}", cells) for key, cells in columns.items())
        elif is_pandas(value, "DataFrame") and as_grid(value) is None:
            yield from ((f"{name}.{name_of(key)}", series) for key, series in value.items())
        else:
            yield name, value


def _line_up(entries: dict[int, Any]) -> None:
    """Give pandas objects that label the same rows in different orders the order of the first."""
    first = None
    for position, value in entries.items():
        if is_pandas(value, "DataFrame", "Series") and not is_plain_range(value.index):
            first = value.index if first is None else first
            if not value.index.equals(first) and is_reordering(value.index, first):
                entries[position] = value.loc[first]


def _indexes(entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The indexes that hold data, as more entries. One that several entries share comes once."""
    seen: list[Any] = []
    for name, rows in entries.items():
        for level, labels in index_levels(rows):
            if isinstance(labels, list):
                yield f"{name}.{level}", labels
            elif not any(map(labels.equals, seen)):
                seen.append(labels)
                yield f"{name}.{level}", labels


def _dict_table(items: Iterable[tuple[str, Any]], options: ReadOptions) -> Table:
    """Named values as a field each: rows if their first lengths agree, and else one row."""
    leaves = list(islice(_leaves(items), MAX_COLUMNS + 1))
    check_width(len(leaves))
    names = tuple(unique_names(name for name, _ in leaves))
    dropped = options.dropped(names)
    kept = {position: value for position, (_, value) in enumerate(leaves) if position not in dropped}
    lengths, notes = [first_length(value) for _, value in leaves], list[Note]()
    rows: int | None
    if options.rows_like and leaves:
        rows, _, notes = episodes.line_up({names[n]: lengths[n] for n in kept}, options)
    else:
        rows = _count_rows(names, lengths, dropped, options) if leaves else 0
    refuse_unclear_rows({names[n]: value for n, value in kept.items()}, options, one_row=rows is None)

    _line_up(kept)
    labelled = {
        names[n]: [value] if rows is None else value for n, value in kept.items() if pandas_objects(value)
    }
    if indexes := dict(_indexes(labelled)):
        kept |= {
            n: labels[0] if rows is None else labels for n, labels in enumerate(indexes.values(), len(names))
        }
        names = tuple(unique_names((*names, *indexes)))
        dropped = options.dropped(names)
        kept = {position: value for position, value in kept.items() if position not in dropped}

    others: dict[int, Any] = {}
    for position, value in kept.items():
        if rows is None:
            others[position] = _one_row(value, names[position])
        elif names[position] in options.repeat or first_length(value) not in (rows, rows + 1):
            row = _one_row(value, names[position])
            others[position] = _Repeated(row, rows * row.nbytes)
        else:  # a last step that is left over is never read
            others[position] = _rows(value, names[position])
    return Table(
        names,
        1 if rows is None else rows,
        others,
        labels={name: labels for name, value in labelled.items() if (labels := column_names(value))},
        one_row=rows is None,
        notes=notes,
        holds_gil=len(kept) >= _MANY_OBJECTS or any(map(_is_many, kept.values())),
        contents=dict(ChainMap(*map(left_out, labelled, labelled.values()))),
    )


def _count_rows(
    names: tuple[str, ...], lengths: list[int | None], dropped: set[int], options: ReadOptions
) -> int | None:
    """The rows of a dict whose values have these first lengths, or None if it is one row."""
    arrays = {position: length for position, length in enumerate(lengths) if length is not None}
    kept = {position: length for position, length in arrays.items() if position not in dropped}
    if options.layout in ("stack", "ragged") or not arrays:
        return None
    if options.layout == "concat":
        if len(set(kept.values())) > 1:
            if options.evened_later:
                return None
            by_length = {length: names[position] for position, length in kept.items()}
            listed = ", ".join(f"{quote(name)} has {length}" for length, name in list(by_length.items())[:6])
            remedy = episodes.advise(
                {name: length for length, name in by_length.items()}, by_length[max(by_length)]
            )
            raise DataError(
                f"rows need arrays of one length, but {listed}; --drop leaves some out, and {remedy}"
            )
        return next(iter(kept.values()), None)
    # The dict has rows if the lengths agree either before --drop or after it.
    for group in (arrays, kept):
        if len(set(group.values())) == 1 and (len(group) > 1 or len(lengths) == 1 or parts_of(names)):
            return next(iter(group.values()))
    return None
