"""A group's datasets and sub-groups as the fields of one source, and an h5pack store as its own fields."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.formats.hdf5.rows import MAX_BAND_BYTES, Plan, Reading, cut_rows
from h5pack.formats.hdf5.variables import (
    NotRows,
    Variable,
    is_encoded,
    read_variable,
    read_words,
    unreadable,
)
from h5pack.formats.table import BLOCK_BYTES, Table
from h5pack.reading.blocks import find_breaks, read_block, scan
from h5pack.reading.files import Files
from h5pack.reading.scanning import row_bytes
from h5pack.reading.store import Store
from h5pack.reading.view import AllRows
from h5pack.schema import Values, unique_names
from h5pack.storage.read.catalog import describe_store
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.nodes import Node

_APART = "--from-group reads such a part by itself, given its path with slashes"
# The parts of an AnnData object that do not have a row for each observation, whatever their length.
_ANNDATA_OTHERS = ("var", "varm", "varp", "obsp", "uns", "raw.var", "raw.varm")

# Each variable, with the names of its columns that are not dropped, by their position in the table.
_Wanted = list[tuple[Variable, dict[int, str]]]


@dataclass
class _Group:
    """The parts of one group, sorted into those that will be stored and those that will not."""

    path: str
    variables: dict[str, Variable] = field(default_factory=dict)
    #: Each part, with the reason to give if it is not stored.
    contents: dict[str, str] = field(default_factory=dict)
    #: The name of every part in order, also of those that are dropped.
    order: list[str] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The shape of each dataset, as HDF5 has it.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def plan_groups(nodes: Iterable[Node], reading: Reading, matches: Collection[str]) -> dict[str, Plan]:
    """Plans for those of the groups and datasets that hold rows. ``matches`` are sources of their own."""
    groups = [_line_up(_survey(node, reading, matches), reading) for node in nodes]
    if not any(group.variables for group in groups):
        return {}
    return {group.path: _plan(group, reading) for group in groups if group.variables or group.contents}


def _survey(node: Node, reading: Reading, matches: Collection[str]) -> _Group:
    """Sort everything below a node into variables, and parts without rows."""

    def is_leaf(leaf: Node) -> bool:
        return leaf.path in matches or reading.stands_alone(leaf) or is_encoded(leaf)

    group = _Group(node.path)
    leaves = [("data", node)]
    if node.is_group and not is_encoded(node):
        leaves = [(name, leaf) for name, leaf in node.leaves(is_leaf) if leaf.path not in matches]
    own = {leaf.path for _, leaf in leaves if leaf is node or (leaf.parent == node.path and leaf.is_dataset)}
    if len(matches) == 1 and _holds_sources(node, [leaf for _, leaf in leaves], reading):
        return group
    leaves.sort(key=lambda each: each[1].path not in own)
    group.order = unique_names(name for name, _ in leaves)
    group.dropped = {group.order[position] for position in reading.dropped(group.order)}
    group.shapes = {name: leaf.shape for name, (_, leaf) in zip(group.order, leaves, strict=True)}
    lengths = {name: leaf.shape[0] for name, leaf in leaves if leaf.path in own and leaf.has_rows}
    # A dataset that had to be dropped for its length is no neighbour of a compound one.
    alone = len(lengths) == 1 or (len(lengths.keys() - group.dropped) == 1 < len(set(lengths.values())))
    is_anndata = node.text_attr("encoding-type") == "anndata"
    bounds = {leaf.text_attr("bounds") for _, leaf in leaves if leaf.is_dataset}

    for name, (_, leaf) in zip(group.order, leaves, strict=True):
        if name in group.dropped:
            continue
        if leaf.is_group and reading.stands_alone(leaf):
            raise unreadable(name, "a source of its own, which --from-group reads")
        try:
            if is_anndata and f"{name}.".startswith(tuple(f"{part}." for part in _ANNDATA_OTHERS)):
                raise NotRows(f"they do not describe single observations; {_APART}")
            variable = read_variable(leaf, name, reading, alone=alone and leaf.path in own)
        except NotRows as error:
            group.contents |= {name: str(error)} if str(error) else {}
            continue
        group.variables[name] = replace(variable, optional=True) if name in bounds else variable
        group.contents |= variable.attributes | {f"{name}.{part}": _APART for part, _ in leaf.children()}
    if is_anndata:
        _name_anndata_columns(node, group, reading)
    return group


def _holds_sources(node: Node, leaves: list[Node], reading: Reading) -> bool:
    """Whether all rows lie in sub-groups that are sources, such as episodes: more rows, not more fields."""
    inside: dict[str, set[str]] = {}
    for leaf in leaves:
        if leaf.has_rows or (leaf.is_group and not reading.stands_alone(leaf)):
            inside.setdefault(leaf.parent, set()).add(leaf.name)
    if not inside:
        return any(leaf.is_group for leaf in leaves)
    return node.path not in inside and len(set(map(frozenset, inside.values()))) < len(inside)


def _name_anndata_columns(root: Node, group: _Group, reading: Reading) -> None:
    table = root.child("var")
    index = table and table.text_attr("_index")
    if not table or not index:
        return
    names = tuple(read_words(table[index], reading))
    for name, variable in group.variables.items():
        if (name == "X" or name.startswith("layers.")) and variable.shape == (len(names),):
            group.labels[name] = names
            group.contents.pop(f"var.{index}", None)


def _line_up(group: _Group, reading: Reading) -> _Group:
    """Check that the variables have one number of rows. Optional ones that have another are left out."""
    variables = group.variables
    leading = [name for name in variables if not variables[name].optional] or list(variables)
    lengths = {variables[name].rows for name in leading}
    if len(lengths) > 1 and reading.options.layout not in ("stack", "ragged"):
        raise _unequal(group, leading)
    for name in [name for name in variables if variables[name].rows not in lengths]:
        group.contents[name] = "it describes the file, and not its rows"
        del variables[name]
    return group


def _unequal(group: _Group, names: list[str]) -> DataError:
    """The error for datasets of different lengths, with the flags that get past it."""
    variables, weights = group.variables, Counter[int]()
    for name in names:
        weights[variables[name].rows] += variables[name].rows * variables[name].row_bytes()
    [(kept, _)] = weights.most_common(1)
    others = [name for name in names if variables[name].rows != kept]
    listed = [f"{quote(name)} has {variables[name].rows:,}" for name in names[:20]]
    if len(names) > len(listed):
        listed.append("...")
    where = "" if group.path == "/" else f" of {group.path}"
    problem = (
        f"the datasets{where} differ in their number of rows: {', '.join(listed)}; "
        f"--drop {shlex.quote(','.join(others))} keeps those with {kept:,}, "
        "--ragged keeps all as one row for each group, and --from-group reads one part"
    )
    shapes = [group.shapes[name] for name in names]
    for axis in range(min((len(shape) for shape in shapes if len(shape) != 1), default=0)):
        if len({shape[axis if len(shape) > 1 else 0] for shape in shapes}) == 1:
            return DataError(f"{problem}; they line up with --axis {axis}")
    return DataError(problem)


def _plan(group: _Group, reading: Reading) -> Plan:
    """Name the columns of a group's variables, and choose how many rows to read at a time."""
    spelled: list[str] = []
    for name in group.order:
        if name in group.variables or name in group.dropped:
            spelled += group.variables[name].columns if name in group.variables else [name]
    names = tuple(unique_names(spelled))
    dropped = reading.dropped(names)
    wanted: _Wanted = []
    position = 0
    for name in group.order:
        if name in group.variables:
            own = dict(enumerate(group.variables[name].columns, position))
            wanted.append((group.variables[name], {n: own[n] for n in own if n not in dropped}))
            position += len(own)
        elif name in group.dropped:
            position += 1

    variables = list(group.variables.values())
    sizes = [variable.row_bytes() for variable in variables]
    rows, size = max((variable.rows for variable in variables), default=0), max(sum(sizes), 1)
    chunk_rows = variables[sizes.index(max(sizes))].chunk_rows if variables else 1
    labels, one_row = group.labels, len({variable.rows for variable in variables}) > 1
    if one_row:
        rows, size, chunk_rows = 1, rows * size, 1

    def read(run: slice) -> Table:
        columns = _read_as_one_row(wanted) if one_row else _read(wanted, run)
        return Table(names, run.stop - run.start, columns, labels=labels, one_row=one_row)

    used = [part for variable in variables for part in variable.used]
    notes = [note for variable in variables for note in variable.notes]
    runs = partial(cut_rows, rows, size, chunk_rows)
    return Plan(group.path, rows, size, read, runs, group.contents, used, notes)


def _read(wanted: _Wanted, rows: slice) -> dict[int, Values]:
    columns: dict[int, Values] = {}
    for variable, names in wanted:
        if names and rows.stop:
            stored = variable.read(rows)
            columns |= {position: variable.columns[name](stored) for position, name in names.items()}
    return columns


def _read_as_one_row(wanted: _Wanted) -> dict[int, Values]:
    columns: dict[int, Values] = {}
    for variable, names in wanted:
        stored = variable.read(slice(0, variable.rows))
        for position, name in names.items():
            values = variable.columns[name](stored)
            if not isinstance(values, np.ndarray):
                raise unreadable(name, "strings or sequences of many rows, which make no single row")
            columns[position] = values[None]
    return columns


def plan_store(node: Node, reading: Reading, matches: Collection[str]) -> Plan:
    """A store's fields, with their column names and categories, and the datasets that were added to it."""
    fields = {each.name: each for each in node.manifest().schema}
    spelled = {name: each.original or name for name, each in fields.items()}
    for name, leaf in node.leaves(lambda leaf: leaf.name in fields or reading.stands_alone(leaf)):
        if reading.stands_alone(leaf):
            reading.pass_over(leaf)
        elif leaf.path not in matches:
            spelled.setdefault(name, name)
    names = tuple(spelled.values())
    dropped = reading.dropped(names)
    wanted = {position: name for position, name in enumerate(spelled) if position not in dropped}
    labels = {spelled[name]: each.columns for name, each in fields.items() if each.columns}
    member = describe_store(node, list(wanted.values()), reading.options.axis)
    files = Files([member], list(wanted.values()), verify=True, memory=Memory(reading.memory))
    store = Store(AllRows(files))
    size, breaks = row_bytes(store._view) if wanted else 1, cache(partial(find_breaks, store))

    def read(rows: slice) -> Table:
        block = read_block(store, rows, wanted.values()) if rows.stop else {}
        others = dict(zip(wanted, block.values(), strict=False))
        return Table(names, rows.stop - rows.start, others, labels=labels, breaks=breaks()(rows))

    def runs() -> Iterator[slice]:
        chunk_rows = files.chunk_around(0)[1] if member.rows and wanted else 0
        if not 0 < chunk_rows * size <= MAX_BAND_BYTES:
            return cut_rows(member.rows, size, max(chunk_rows, 1))
        return scan(store, max(BLOCK_BYTES, chunk_rows * size))

    return Plan(node.path, member.rows, size, read, runs)
