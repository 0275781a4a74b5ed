"""A group's datasets and sub-groups as the fields of one source, and an h5pack store as its own fields."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

from h5pack.errors import DataError, Note, quote_some
from h5pack.formats.hdf5.rows import Reading, stands_alone
from h5pack.formats.hdf5.variables import is_encoded, other_parts, read_variable, read_words
from h5pack.formats.matlab import fit_vectors
from h5pack.formats.stores import store_tables
from h5pack.formats.table import BLOCK_BYTES
from h5pack.formats.variables import (
    MAX_BAND_BYTES,
    Attributes,
    Group,
    GroupPlan,
    cut_rows,
    unreadable,
)
from h5pack.reading.blocks import scan
from h5pack.reading.files import Files
from h5pack.reading.scanning import row_bytes
from h5pack.reading.store import Store
from h5pack.reading.view import AllRows
from h5pack.schema import unique_names
from h5pack.storage.read.catalog import describe_store
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.nodes import Node
from h5pack.system import shell_word

# The parts of an AnnData object that do not have a row for each observation, whatever their length.
_ANNDATA_OTHERS = ("var.", "varm.", "varp.", "obsp.", "uns.", "raw.var.", "raw.varm.")
# The attributes that libraries write for themselves.
_OWN_ATTRIBUTES = re.compile(r"[A-Z_]{5,}(_\w+)?|_.*|encoding-.*")


def plan_groups(nodes: Iterable[Node], reading: Reading, matches: Collection[str]) -> dict[str, GroupPlan]:
    """Plans for those of the groups and datasets that hold values. ``matches`` are sources of their own."""
    groups = (_survey(node, reading, matches) for node in nodes)
    return {group.path: _plan(group, reading) for group in groups if group.kept}


def _plan(group: Group, reading: Reading) -> GroupPlan:
    try:
        return group.plan(reading.options)
    except DataError as error:
        raise error if group.path == "/" else DataError(f"in {group.path}, {error.problem}") from None


def _survey(node: Node, reading: Reading, matches: Collection[str]) -> Group:
    """A variable for everything below a node, at any depth."""
    is_anndata = node.text_attr("encoding-type") == "anndata"

    def is_other(leaf: Node) -> bool:
        below = leaf.path.removeprefix(node.path).lstrip("/").replace("/", ".")
        return is_anndata and below.startswith(_ANNDATA_OTHERS)

    def is_leaf(leaf: Node) -> bool:
        is_array = is_encoded(leaf) and not (is_other(leaf) and leaf.child("indptr"))  # it stays sparse
        return leaf.path in matches or stands_alone(leaf) or is_array

    group = Group(node.path)
    leaves = [("data", node)]
    if node.is_group and not is_encoded(node):
        leaves = [(name, leaf) for name, leaf in node.leaves(is_leaf) if leaf.path not in matches]
    if len(matches) == 1 and _holds_sources(node, [leaf for _, leaf in leaves]):
        return group
    own = {leaf.path for _, leaf in leaves if leaf is node or (leaf.parent == node.path and leaf.is_dataset)}
    leaves.sort(key=lambda each: each[1].path not in own)
    encoded = [(name, leaf) for name, leaf in leaves if leaf.is_group and is_encoded(leaf)]
    beside = {f"{name}.{part}": each for name, leaf in encoded for part, each in other_parts(leaf)}
    leaves += beside.items()
    names = unique_names(name for name, _ in leaves)
    kept = reading.options.undropped(dict(zip(names, (leaf for _, leaf in leaves), strict=True)))
    lengths = {name: leaf.shape[0] for name, leaf in leaves if leaf.path in own and leaf.has_rows}
    # A compound dataset that is the only one names its members without a prefix. Dropped datasets of other
    # lengths do not count.
    alone = len(lengths) == 1 or (len(lengths.keys() & kept) == 1 < len(set(lengths.values())))

    for name, (_, leaf) in zip(names, leaves, strict=True):
        if name not in kept:
            group.variables[name] = None
        elif leaf.is_group and stands_alone(leaf):
            raise unreadable(name, "a source of its own, which --from-group reads")
        elif variable := read_variable(leaf, name, reading, alone=alone and name in lengths):
            if is_other(leaf) or (name in beside and variable.role == "rows"):
                variable = replace(variable, role="constant" if is_other(leaf) else "optional")
            group.variables[name], group.shapes[name] = variable, leaf.shape
    if is_anndata:
        _name_anndata_columns(node, group, reading)
    if any(leaf.has_attr("MATLAB_class") for _, leaf in leaves[:1]):
        fit_vectors(group, reading.options)
    if group.kept:
        group.add_attributes(reading.options.attr, partial(_owners, node))
        left = [name for name in node.attr_names() if not _OWN_ATTRIBUTES.fullmatch(name)]
        if left and node.is_group and not reading.options.attr:
            remedy = f"--attr {shell_word(left[0])} puts one on every row"
            text = f"attributes are not stored: {quote_some(left, 12)}; {remedy}"
            group.notes.append(Note("attributes", text, warning=False))
    return group


def _owners(node: Node, name: str) -> Iterator[Attributes]:
    """The attributes of the dataset of that name or, without one, of a node and each group around it."""
    owner = node.find(name) if name else node
    while owner:
        yield owner.attr_names(), owner.attr
        owner = None if name or owner.path == "/" else owner[owner.parent]


def _holds_sources(node: Node, leaves: list[Node]) -> bool:
    """Whether all rows lie in sub-groups that are sources, such as episodes: more rows, not more fields."""
    inside: dict[str, set[str]] = {}
    for leaf in leaves:
        if leaf.has_rows or (leaf.is_group and not stands_alone(leaf)):
            inside.setdefault(leaf.parent, set()).add(leaf.name)
    if not inside:
        return any(leaf.is_group for leaf in leaves)
    return node.path not in inside and len(set(map(frozenset, inside.values()))) < len(inside)


def _name_anndata_columns(root: Node, group: Group, reading: Reading) -> None:
    table = root.child("var")
    index = table and table.text_attr("_index")
    if not table or not index:
        return
    names = tuple(read_words(table[index], reading))
    for name, variable in group.kept.items():
        if (name == "X" or name.startswith("layers.")) and variable.shape == (len(names),):
            group.labels[name] = names


def plan_store(node: Node, reading: Reading, matches: Collection[str]) -> GroupPlan:
    """A store's fields, with their column names and categories, and the datasets that were added to it."""
    fields = {each.name: each for each in node.manifest().schema}
    spelled = {name: each.original or name for name, each in fields.items()}
    for name, leaf in node.leaves(lambda leaf: leaf.name in fields or stands_alone(leaf)):
        if stands_alone(leaf):
            reading.pass_over(leaf)
        elif leaf.path not in matches:
            spelled.setdefault(name, name)
    dropped = reading.options.dropped(tuple(spelled.values()))
    wanted = [name for position, name in enumerate(spelled) if position not in dropped]
    member = describe_store(node, wanted, reading.axis)
    files = Files([member], wanted, verify=True, memory=Memory(reading.memory))
    store = Store(AllRows(files))
    size = row_bytes(store._view) if wanted else 1
    read = store_tables(store, reading.options, spelled)

    def runs() -> Iterator[slice]:
        chunk_rows = files.chunk_around(0)[1] if member.rows and wanted else 0
        if not 0 < chunk_rows * size <= MAX_BAND_BYTES:
            return cut_rows(member.rows, size, max(chunk_rows, 1))
        return scan(store, max(BLOCK_BYTES, chunk_rows * size))

    return GroupPlan(node.path, member.rows, size, lambda rows: partial(read, rows), runs)
