"""The named arrays of an HDF5 group, a netCDF file or a MATLAB file, lined up as the tables of one source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from h5pack.axes import Constant
from h5pack.errors import DataError, Note, quote, quote_some
from h5pack.formats import episodes
from h5pack.formats.objects.values import as_values
from h5pack.formats.options import ReadOptions
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.reading.readers import plain_parts
from h5pack.schema import Array, Attrs, Coded, DType, Ragged, Text, Values, field_names, unique_names
from h5pack.system import shell_word
from h5pack.units import MIB, format_size

#: The most that is read at once so as to decode tall chunks only once. Taller ones are decoded again.
MAX_BAND_BYTES = 128 * MIB
#: Constants are held in memory, and compared with those of each source.
MAX_CONSTANT_BYTES = 256 * MIB
#: The size to expect of a string or a sequence, whose length a file does not tell.
GUESSED_VALUE_BYTES = 256

#: The names of some attributes, and the function that reads one.
Attributes = tuple[Sequence[str], Callable[[str], Any]]
#: For each column of a variable, the function that takes it from stored rows.
Columns = dict[str, Callable[[Any], Values]]
#: What becomes of a variable:
#: - ``rows``: it has a value for each row.
#: - ``repeated``: all of it goes on every row.
#: - ``constant``: it is stored once.
#: - ``static``: a constant, but repeated under ``--rows-like`` or ``--stack``.
#: - ``optional``: it has rows if it has as many as the others, and else is a constant.
Role = Literal["rows", "repeated", "constant", "static", "optional"]


@dataclass(frozen=True)
class Variable:
    """One array: how to read runs of it along its axis of rows, and to take columns from them."""

    rows: int
    #: The shape of a row.
    shape: tuple[int, ...]
    read: Callable[[slice], Any]
    columns: Columns
    row_bytes: Callable[[], int]
    chunk_rows: int = 1
    role: Role = "rows"
    #: It is a single value, which is read as one row.
    is_scalar: bool = False
    #: Where the axis of rows lies in the source.
    axis: int = 0
    attrs: Attrs = field(default_factory=dict)
    notes: Sequence[Note] = ()

    @classmethod
    def of(cls, name: str, values: Values) -> Variable:
        """Rows that are in memory."""
        shape = values.shape[1:] if isinstance(values, np.ndarray) else ()
        size = values.nbytes // max(len(values), 1)
        return cls(len(values), shape, values.__getitem__, {name: lambda rows: rows}, lambda: size)

    def read_for(self, run: slice) -> Any:
        """What a run of the source's rows needs: as many of its own, or all of it."""
        return self.read(run if self.role == "rows" else slice(0, self.rows))

    def as_scalar(self) -> Variable:
        return replace(self, role="repeated", is_scalar=True)


@dataclass(frozen=True)
class GroupPlan:
    """How one group becomes tables."""

    path: str
    rows: int
    row_bytes: int
    #: Reads a run of rows from the file, and gives the function that makes their table without it.
    fetch: Callable[[slice], Callable[[], Table]]
    #: The runs of rows to read. A group without rows has one, which is empty.
    runs: Callable[[], Iterator[slice]]

    def job(self, rows: slice) -> Job:
        """Read a run of rows now, and leave the rest of the work to a job."""
        make, member = self.fetch(rows), None if self.path == "/" else self.path
        nbytes = (rows.stop - rows.start) * self.row_bytes
        return Job(lambda: replace(make(), member=member, ends_object=rows.stop == self.rows), nbytes)


def cut_rows(rows: int, row_bytes: int, chunk_rows: int, block_bytes: int = BLOCK_BYTES) -> Iterator[slice]:
    """Runs of whole chunks that are as small as a block, or else as tall as one chunk."""
    step = max(1, block_bytes // (row_bytes * chunk_rows)) * chunk_rows
    step = min(step, max(1, MAX_BAND_BYTES // row_bytes))
    return (slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def unreadable(name: str, what: object) -> DataError:
    return DataError(f"{quote(name)} holds {what}; leave it out with --drop {shell_word(name)}")


def plain_columns(
    name: str, dtype: DType, shape: tuple[int, ...], prefix: str, options: ReadOptions
) -> Columns:
    """The columns of rows of this type: one for each string, and for each member of a record."""
    parts = list(plain_parts(name, dtype, shape, prefix))
    for part in parts:
        if not part.is_storable and not options.dropped((part.field.name,)):
            raise unreadable(
                part.field.name, "references" if part.stored.hasobject else f"the type {part.stored}"
            )
    return {part.field.name: part.take for part in parts}


def with_enum(variable: Variable, column: str, names: Mapping[int, str], options: ReadOptions) -> Variable:
    """A variable with a column of an enum: as its names if ``--dtype`` asks for them, or as its numbers."""
    declared = options.declared((column,))
    if str(declared.get(0)) in ("category", "text") and not variable.shape:
        named = partial(_name_numbers, names, variable.columns[column])
        return replace(variable, columns={**variable.columns, column: named})
    if declared.get(0, True) is None:
        return variable
    advice = "" if variable.shape else f"; --dtype {column}=category stores the names"
    note = Note(f"enum:{column}", f"{quote(column)} is an enum, and is stored as its numbers{advice}")
    numbers = sorted(names)
    flags = {"flag_values": numbers, "flag_meanings": " ".join(names[number] for number in numbers)}
    attrs = {**variable.attrs, **flags} if len(variable.columns) == 1 else variable.attrs
    return replace(variable, attrs=attrs, notes=[*variable.notes, note])


def _name_numbers(names: Mapping[int, str], take: Callable[[Array], Any], stored: Array) -> Coded:
    numbers, codes = np.unique(take(stored), return_inverse=True)
    return Coded.of(names.get(n, str(int(n))) if n == n else "" for n in numbers.tolist())[codes]


def keep_undropped(table: Table, options: ReadOptions) -> Table:
    """The table without the constants and the attributes (``NAME@units``) that ``--drop`` names."""
    owners = {**table.attrs, **{name: each.attrs for name, each in table.constants.items()}}
    parts = (*table.constants, *(f"{name}@{key}" for name, attrs in owners.items() for key in attrs))
    gone = [parts[position] for position in sorted(options.dropped(parts))] if parts else []
    if not gone:
        return table

    def kept(name: str) -> Attrs:
        return {key: value for key, value in owners[name].items() if f"{name}@{key}" not in gone}

    constants = {
        name: replace(each, attrs=kept(name)) for name, each in table.constants.items() if name not in gone
    }
    attrs = {name: kept(name) for name in table.attrs}
    return replace(table, names=(*table.names, *gone), attrs=attrs, constants=constants)


@dataclass
class Group:
    """The variables of one source, in order. Those that ``--drop`` names are None."""

    path: str
    variables: dict[str, Variable | None] = field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    #: The shape of each array as ``--axis`` counts its axes, where that could line them up.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def kept(self) -> dict[str, Variable]:
        return {name: each for name, each in self.variables.items() if each is not None}

    def add_attributes(self, wanted: Sequence[str], owners: Callable[[str], Iterable[Attributes]]) -> None:
        """Put on every row the attributes that ``--attr`` names.

        ``owners`` gives those of an array by its name, and for "" those of the group and each one around it.
        """
        for name, own in zip(wanted, unique_names(wanted, self.variables), strict=True):
            array, _, key = name.rpartition("@")
            if not (array and (places := list(owners(array)))):
                places, key = list(owners("")), name
            value = next((read(key) for keys, read in places if key in keys), None)
            if value is None:
                others = quote_some((each for keys, _ in places for each in keys), 20)
                raise DataError(f"it has no attribute {quote(name)}" + (others and f", only {others}"))
            value = np.asarray(value)
            row = [value.item()] if value.dtype.kind in "OSU" and value.size == 1 else value[None]
            self.variables[own] = Variable.of(name, as_values(row, name)).as_scalar()

    def plan(self, options: ReadOptions) -> GroupPlan:
        """Decide what becomes of each variable, and how many rows to read at a time."""
        rows, variables, notes = self._line_up(options)
        constants = {name: each for name, each in variables.items() if each.role == "constant"}
        _check_size(constants)
        fields = {name: each for name, each in variables.items() if name not in constants}
        one_row = rows is None
        sizes = [each.row_bytes() * (1 if each.role == "rows" else each.rows) for each in fields.values()]
        size = max(sum(sizes), 1)
        large = [each for each, own in zip(fields.values(), sizes, strict=True) if 4 * own >= max(sizes)]
        chunk_rows = max((each.chunk_rows for each in large), default=1)

        spelled = [
            (name, column)
            for name in self.variables
            if name not in constants
            for column in (fields[name].columns if name in fields else [name])
        ]
        names = tuple(unique_names(column for _, column in spelled))
        dropped = options.dropped(names)
        wanted = {n: own for n, own in enumerate(spelled) if own[0] in fields and n not in dropped}
        attrs = {names[n]: fields[name].attrs for n, (name, _) in wanted.items() if fields[name].attrs}
        remedy = "" if options.stacks or options.rows_like else _advise_repeating(fields)
        notes = [*self.notes, *notes, *(note for each in variables.values() for note in each.notes)]

        def fetch(run: slice) -> Callable[[], Table]:
            needed = [name for name, _ in wanted.values()] if run.stop else []
            needed += [] if run.start else list(constants)
            stored = {name: variables[name].read_for(run) for name in dict.fromkeys(needed)}
            return partial(make_table, run, stored)

        def make_table(run: slice, stored: dict[str, Any]) -> Table:
            count, columns = run.stop - run.start, {}
            for position, (name, column) in wanted.items() if count else ():
                values = fields[name].columns[column](stored[name])
                columns[position] = _as_rows(name, fields[name], values, count)
            table = Table(names, count, columns, labels=self.labels, one_row=one_row, attrs=attrs)
            if not run.start:
                offers = {name: remedy if self.kept[name].role == "static" else "" for name in constants}
                table.constants, table.notes = _make_constants(constants, stored, offers), list(notes)
            return keep_undropped(table, options)

        rows = 1 if rows is None else rows
        return GroupPlan(self.path, rows, size, fetch, partial(cut_rows, rows, size, chunk_rows))

    def _line_up(self, options: ReadOptions) -> tuple[int | None, dict[str, Variable], list[Note]]:
        """The number of rows, or None if the source is one; each variable in its final role; and notes."""
        variables, stacks = self.kept, options.stacks
        leading = {name: each.rows for name, each in variables.items() if each.role == "rows"}
        leading = leading or {name: each.rows for name, each in variables.items() if each.role == "optional"}
        lengths = set(leading.values())
        rows, by_row, notes = max(lengths, default=None), set(leading), list[Note]()
        if options.rows_like:
            rows, by_row, notes = episodes.line_up(dict.fromkeys(variables) | leading, options)
            lengths = {rows}
        elif len(lengths) > 1 and not stacks:
            raise self._unequal(leading)

        roles: dict[str, Role] = {}
        for name, each in variables.items():
            if name in by_row or (each.role == "optional" and each.rows in lengths):
                roles[name] = "rows"
            elif each.role == "static":
                roles[name] = "repeated" if stacks or options.rows_like or not leading else "constant"
            else:
                roles[name] = "constant" if each.role in ("constant", "optional") else "repeated"
        repeats = "repeated" in roles.values()
        if stacks and (len(lengths) > 1 or (repeats and rows)):
            rows = None
        settled = {name: replace(each, role=roles[name]) for name, each in variables.items()}
        for name, role in roles.items():
            if rows is None and role == "rows":  # it is one value now, with its rows as the first axis
                settled[name] = replace(settled[name], role="repeated", axis=0)
        return rows if rows is not None or repeats or leading else 0, settled, notes

    def _unequal(self, lengths: dict[str, int]) -> DataError:
        """The error for arrays of different lengths, with the flags that get past it."""
        sizes = {name: rows * self.kept[name].row_bytes() for name, rows in lengths.items()}
        weights = Counter[int]()
        for name, rows in lengths.items():
            weights[rows] += sizes[name]
        [(kept, _)] = weights.most_common(1)
        others = [name for name, rows in lengths.items() if rows != kept]
        listed = [f"{quote(name)} has {rows:,}" for name, rows in list(lengths.items())[:20]]
        if len(lengths) > len(listed):
            listed.append("...")
        largest = max((name for name in lengths if name not in others), key=sizes.__getitem__)
        problem = (
            f"the datasets differ in their number of rows: {', '.join(listed)}; "
            f"{episodes.advise(lengths, largest)}; --drop {shell_word(','.join(others))} keeps those with "
            f"{kept:,}; --ragged keeps all as one row"
        )
        shapes = [self.shapes.get(name, ()) for name in lengths]
        for axis in range(min((len(shape) for shape in shapes if len(shape) != 1), default=0)):
            if len({shape[axis if len(shape) > 1 else 0] for shape in shapes}) == 1:
                return DataError(f"{problem}; they line up with --axis {axis}")
        return DataError(problem)


def _advise_repeating(fields: Mapping[str, Variable]) -> str:
    largest = max(
        fields, key=lambda name: (fields[name].role == "rows", fields[name].row_bytes()), default=""
    )
    like = shell_word(largest)
    return f"repeat it on each row with --rows-like {like}, make each source one row with --stack, "


def _check_size(constants: Mapping[str, Variable]) -> None:
    sizes = {name: each.rows * each.row_bytes() for name, each in constants.items()}
    if (total := sum(sizes.values())) > MAX_CONSTANT_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise DataError(
            f"what does not lie along its rows is stored once, and takes {format_size(total)}, where the "
            f"limit is {format_size(MAX_CONSTANT_BYTES)}; leave out the largest with "
            f"--drop {shell_word(largest)}, or convert it by itself with --from-group"
        )


def _as_rows(name: str, variable: Variable, values: Values, count: int) -> Values:
    """A variable's values as that many rows. If it has no rows of its own, all of it goes on each."""
    if variable.role == "rows":
        return values
    if not variable.is_scalar:
        if not isinstance(values, np.ndarray):
            raise unreadable(name, "many strings or sequences, which make no single row")
        values = np.moveaxis(values, 0, variable.axis)[None]
    return values.repeat(count, 0) if isinstance(values, np.ndarray) else values[np.zeros(count, np.intp)]


def _make_constants(
    variables: Mapping[str, Variable], stored: Mapping[str, Any], remedies: Mapping[str, str]
) -> dict[str, Constant]:
    """A constant for each column of the variables. One that holds no values gives none."""
    constants = {}
    for name, variable in variables.items():
        for column, take in variable.columns.items():
            values = take(stored[name])
            if isinstance(values, Text | Coded):
                values = np.array(values.tolist(), object)
            elif isinstance(values, Ragged):
                raise unreadable(name, "sequences of varying length, which do not lie along the rows")
            if values.size:
                whole = values[0, ...] if variable.is_scalar else np.moveaxis(values, 0, variable.axis)
                constants[column] = Constant(whole, variable.attrs, remedies[name])
    return dict(zip(field_names(constants), constants.values(), strict=True))
