"""What would spoil training, each with its remedy. A finding names the rows in which it was seen."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from math import log2
from typing import Any, NamedTuple

import numpy as np

from h5pack.reading.page.profile import Profile
from h5pack.reading.stats import in_steps
from h5pack.schema import LABEL_NAME, Array, Coded, Text, differs, label_among
from h5pack.text_tables import some
from h5pack.units import count

_ID_NAME = re.compile(r"(?i:(.*[_ .-])?id|id[_ .-].*|idx|index|row_?(num|id)?|unnamed: 0)|.*[a-z]I[dD]")
_TIME_NAME = re.compile(r"t|ts|.*(time|date|year|month|week|day|hour|step|epoch).*", re.IGNORECASE)
#: In fewer rows, a pattern says little.
MIN_ROWS = 20
#: A pattern counts if chance would give it in fewer than one of 2 ** this many stores.
_SURPRISE_BITS = 20
_MAX_CLASSES = 1000
_NAMED = 6
_AGAIN = "Convert the sources again, and add"


class Finding(NamedTuple):
    """``remedy`` is a sentence that leads to ``code``. ``columns`` are those at fault in ``profile``."""

    title: str
    text: str
    remedy: str
    code: str
    profile: Profile
    columns: Sequence[int] = ()


def find_faults(profiles: list[Profile]) -> list[Finding]:
    named = [each for each in profiles if LABEL_NAME.fullmatch(each.field.name)]
    tables = [each for each in profiles if each.is_table and each not in named]
    scalars = [each for each in profiles if not each.field.row_shape and each.values is not None]
    labels = [each for each in named if each in scalars]
    timed = any(each.field.dtype.kind == "M" for each in profiles)
    findings = [found for table in tables for label in labels for found in _copies(table, label)]
    classes: list[tuple[Profile, int | None]] = [(each, None) for each in labels]
    if not named:
        inside = [found for table in tables for found in _label_inside(table, alone=not scalars)]
        findings += inside
        classes = [(found.profile, found.columns[0]) for found in inside]
        if not inside and not timed and len(others := [each for each in scalars if each.counts]) == 1:
            classes = [(others[0], None)]
    findings += [found for table in tables for found in _ids(table)]
    findings += [found for each in classes for found in _class_order(*each, timed=timed)]
    return findings + [found for each in profiles for found in _useless(each)]


def _names(profile: Profile, columns: Sequence[int]) -> str:
    return some([f"“{profile.column_name(column)}”" for column in columns[:_NAMED]], len(columns))


def _leave_out(profile: Profile, columns: Sequence[int], *, by_name: bool = True) -> tuple[str, str]:
    field = profile.field
    if field.columns and by_name:
        return _AGAIN, shlex.join(part for column in columns for part in ("--drop", field.columns[column]))
    return "Give the model the other columns:", f"np.delete(batch[{field.name!r}], {list(columns)}, axis=1)"


def _keys(values: Any) -> tuple[Array, Array]:
    """For each row: a value that is equal where the class is, and whether it has a class."""
    if isinstance(values, Text):
        return np.array(values.tolist(), object), values.lengths > 0
    return (values.codes, values.codes >= 0) if isinstance(values, Coded) else (values, values == values)


def _bits(sizes: Array, given: int = 1) -> float:
    """How much it takes to say which group each row is in, but for the ``given`` first rows of each."""
    return float((sizes - given) @ np.log2(sizes.sum() / sizes))


def _copies(table: Profile, label: Profile) -> Iterator[Finding]:
    """Columns that equal the label, or that have one value for each of its classes."""
    width, lines, sizes = table.field.shape[0], dict[Any, Array](), Counter[Any]()
    equal, follows = np.full(width, label.summary is not None), np.full(width, label.counts is not None)
    for rows, block in table.scan():
        keys, known = _keys(label.read(rows))
        keys, block = keys[known], block[known]
        for step in in_steps(block):
            if equal.any():
                equal &= (block[step] == keys[step, None]).all(axis=0)
            if follows.any():
                classes, firsts, inverse = np.unique(keys[step], return_index=True, return_inverse=True)
                sizes.update(dict(zip(classes, np.bincount(inverse), strict=True)))
                expected = [lines.setdefault(keys[step][n], block[step][n].copy()) for n in firsts]
                follows &= ~differs(block[step], np.array(expected)[inverse]).any(axis=0)
                follows &= len(lines) <= _MAX_CLASSES
            if not (equal.any() or follows.any()):
                return
    assert table.summary
    columns = []
    for column in np.flatnonzero((equal | follows) & (table.summary.low < table.summary.high))[:_MAX_CLASSES]:
        values = [line[column] for line in lines.values()] if follows[column] else table.values[:, column]
        weights = [*sizes.values()] if follows[column] else None
        groups = np.bincount(np.unique(values, return_inverse=True)[1], weights)
        if _bits(groups, given=not equal[column]) > _SURPRISE_BITS + log2(width):
            columns.append(int(column))
    if columns:
        sign = "The same value as" if equal[columns].all() else "One value for each class of"
        text = f"{sign} “{label.field.name}” in {table.basis}: {_names(table, columns)}. "
        text += "A model can read off the answer."
        # --drop would take a label that comes from the same column with it.
        remedy = _leave_out(table, columns, by_name=not equal[columns].any())
        yield Finding(f"The label leaks into “{table.field.name}”", text, *remedy, table, columns)


def _label_inside(table: Profile, *, alone: bool) -> Iterator[Finding]:
    """A column that is named like a label or, without names, the only whole numbers at one end of a row."""
    names, summary, title = table.field.columns, table.summary, f"A label may be inside “{table.field.name}”"
    assert summary
    if names and (name := label_among(names)):
        text = f"“{name}” is named like a label, and a model would get it among its inputs."
        yield Finding(title, text, _AGAIN, shlex.join(["--field", f"y={name}"]), table, [names.index(name)])
    elif not names and alone and summary.width > 2 and summary.whole.sum() == 1:
        column, rows = int(summary.whole.argmax()), f"batch[{table.field.name!r}]"
        few = 0 < summary.high[column] - summary.low[column] < MIN_ROWS <= len(table.rows)
        if few and column in (0, summary.width - 1):
            text = f"In {table.basis}, only {_names(table, [column])} holds whole numbers, and few of them."
            code = f"x, y = {rows}[:, {':-1' if column else '1:'}], {rows}[:, {-1 if column else 0}]"
            yield Finding(title, text, "If it is the label, take it apart:", code, table, [column])


def _ids(table: Profile) -> Iterator[Finding]:
    """Whole numbers that are named like an id, or that number the rows."""
    summary, names, rows = table.summary, table.field.columns, len(table.rows)
    assert summary
    with np.errstate(all="ignore"):
        span = summary.high.astype(float) - summary.low.astype(float)
    named, counting = [], []
    for column in np.flatnonzero(summary.whole & (summary.low < summary.high)).tolist():
        name, values = names[column] if names else "", table.values[:, column]
        if _ID_NAME.fullmatch(name):
            named.append(column)
        elif MIN_ROWS <= rows <= span[column] + 1 < 1.1 * table.view.rows and not _TIME_NAME.fullmatch(name):
            # Numbers that were drawn at random would repeat, and would not ascend.
            unlikely = rows * rows / span[column] > 2 * _SURPRISE_BITS or (values[1:] > values[:-1]).all()
            counting += [column] * bool(unlikely and len(np.unique(values)) == rows)
    distinct = f"Another whole number in each of {table.sample_basis}"
    for columns, sign in ((named, "Named like an id"), (counting, distinct)):
        if columns and summary.width > 1:
            text = f"{sign}: {_names(table, columns)}. With an id, a model can learn rows by heart."
            title = f"An id may be inside “{table.field.name}”"
            yield Finding(title, text, *_leave_out(table, columns[:100]), table, columns)


def _class_order(profile: Profile, column: int | None, *, timed: bool) -> Iterator[Finding]:
    """There is one class, or it changes hardly more often than it must and far less than by chance."""
    sizes, changes, last = Counter[Any](), 0, None
    for _, block in profile.scan():
        keys, known = _keys(block if column is None else block[:, column])
        if len(keys := keys[known]):
            changes += int((keys[1:] != keys[:-1]).sum()) + bool(last is not None and last != keys[0])
            last = keys[-1]
            if changes >= 2 * _MAX_CLASSES:
                return
            sizes.update(dict(zip(*np.unique(keys, return_counts=True), strict=True)))
    name = profile.column_name(column or 0)
    if len(sizes) == 1 and sizes.total() >= MIN_ROWS and column is None and LABEL_NAME.fullmatch(name):
        text = f"In {profile.basis}, “{name}” has one value, so a model has nothing to tell apart."
        yield Finding(
            "The label has one class", text, "Check the sources, and", f"--field {name}=COLUMN", profile
        )
    # Twice through the classes is still sorted, as in train/ and test/. In a series it is two events.
    elif changes < (1 if timed else 2) * len(sizes) <= sizes.total() / 3:
        text = f"In {profile.basis}, the {len(sizes):,} classes come in only {changes + 1:,} runs. "
        text += "Batches and splits that are taken in order would miss classes."
        remedy = (
            "Convert with --shuffle, or shuffle as you read:",
            "store.batches(256, shuffle=True, epoch=epoch)",
        )
        if _bits(np.array([*sizes.values()])) > _SURPRISE_BITS:
            yield Finding(f"Rows are sorted by “{name}”", text, *remedy, profile)


def _useless(profile: Profile) -> Iterator[Finding]:
    """Columns that are infinite, constant or empty."""
    name = profile.field.name
    if profile.summary is None or profile.summary.field.dtype.kind not in "biuf":
        return
    stats = profile.summary.stats
    if columns := np.flatnonzero(np.isinf(stats.min) | np.isinf(stats.max)).tolist():
        text = (
            f"In {profile.basis}, there are infinities in {_names(profile, columns)}. They make a loss NaN."
        )
        remedy = "Replace them in each array x that you read:", "np.nan_to_num(x, posinf=0, neginf=0)"
        yield Finding(f"Infinite values in “{name}”", text, *remedy, profile, columns)
    if not profile.is_table or (stats.count + stats.missing).max(initial=0) < MIN_ROWS:
        return
    constant, exact = (stats.min == stats.max) & (stats.missing == 0), profile.exact
    if not exact and 2 * np.count_nonzero(profile.values) < profile.values.size:
        constant &= stats.min != 0  # a sample of sparse rows misses most of the rare columns
    for kind, sign, found in (("constant", "One value", constant), ("empty", "No value", stats.count == 0)):
        if columns := np.flatnonzero(found).tolist():
            title = f"“{name}” {'has' if exact else 'may have'} {count(len(columns), f'{kind} column')}"
            text = f"{sign} in {profile.basis}: {_names(profile, columns)}. Scaling such a column gives NaN."
            remedy = _leave_out(profile, columns[:_NAMED])
            if len(columns) > _NAMED or not exact:
                code = f"s = store[{name!r}].stats()\nx = batch[{name!r}][:, s.min < s.max]"
                remedy = "Keep the columns that vary in the whole store:", code
            yield Finding(title, text, *remedy, profile, columns)
