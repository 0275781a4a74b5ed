"""Dividing a view into parts that share no stored value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from h5pack.errors import UsageError, quote
from h5pack.hashing import hash_rows, hash_texts
from h5pack.reading.keys import Classes, Key
from h5pack.reading.order import Permutation
from h5pack.reading.periods import check_not_future, label_periods
from h5pack.reading.rowmaps import Runs, row_numbers, row_slices, row_type, rows_where
from h5pack.reading.selections import RandomPart, Selection
from h5pack.reading.sources import find_sources, list_sources, single_source_runs
from h5pack.reading.view import View
from h5pack.schema import Array
from h5pack.units import count

# Keeps a split apart from the batch order with the same seed. No epoch has this number.
_SALT = -1


def split_view(
    view: View, fractions: Sequence[float], by: str, seed: int, stratify: Any, groups: Any, stable: bool
) -> Sequence[View]:
    """Check the arguments of `Store.split`, and make its parts."""
    positive = all(isinstance(each, Real) and each > 0 for each in fractions)
    if len(fractions) < 2 or not positive or abs(sum(fractions) - 1) > 1e-6:
        raise UsageError(
            f"split takes two or more positive fractions that add up to 1, not {tuple(fractions)}"
        )
    if by not in ("row", "source", "order", "time"):
        raise UsageError(f'by= takes "row", "source", "order" or "time", not {by!r}')
    if by in ("order", "time") and (stratify is not None or groups is not None or stable):
        raise UsageError(f'by="{by}" draws nothing at random, so it takes no stratify=, groups= or stable=')
    if by == "source" and groups is not None:
        raise UsageError('by="source" makes each source a group, so it takes no groups=')
    if stable and stratify is not None:
        raise UsageError("stable=True cannot stratify: new rows of a class would move old ones between parts")
    cuts = np.cumsum(fractions[:-1]).astype(float)
    if not view.rows:
        raise UsageError(f"there are no rows to split in {view.describe()}")
    parts: Sequence[View]
    if by == "order":
        parts = _cut_each(view, np.zeros(1, np.int64), cuts)
    elif by == "time":
        firsts = view.segments(at_gaps=False)
        check_not_future(view, firsts, parts := _cut_each(view, firsts, cuts))
    else:
        strata = None if stratify is None else Key(view, stratify, "stratify=")
        split = _RandomSplit(view, cuts, seed, strata, stable)
        if groups is not None:
            parts = split.by_group(Key(view, groups, "groups="))
        else:
            parts = split.by_source() if by == "source" else split.by_row()
    for part, fraction in zip(parts, fractions, strict=True):
        if not part.rows:
            remedy = "make it larger, or try another seed" if stable else "make it larger"
            raise UsageError(f"{count(view.rows, 'row')} leave none for the part of {fraction}; {remedy}")
    return parts


def split_at(view: View, at: Any, key: Any) -> Sequence[View]:
    """The parts of ``Store.split(at=, key=)``."""
    cuts = np.asarray(at).reshape(-1)
    if not len(cuts):
        raise UsageError("at= needs at least one cut")
    labels = label_periods(view, key, cuts)
    if not isinstance(key, str | None) and view.overlaps and _leaks(view, labels):
        raise UsageError(
            "rows that overlap or repeat differ in key=, so values would leak from one part into another; "
            "name a field or column in key=, or split first"
        )
    parts = [Selection(view, rows_where(labels == part)) for part in range(len(cuts) + 1)]
    for number, part in enumerate(parts):
        if not part.rows:
            where = f"before {cuts[0]}" if not number else f"from {cuts[number - 1]} on"
            where += f" and before {cuts[number]}" if 0 < number < len(cuts) else ""
            raise UsageError(f"no row lies wholly {where}, so that part would be empty; choose another at=")
    return parts


def _cut_each(view: View, firsts: Array, cuts: Array) -> list[Selection]:
    """Cut the runs that start at ``firsts``. Rows that share values with an earlier part are left out."""
    if not view.ascending:
        raise UsageError(
            "these rows overlap or repeat, and are out of order, so a cut would leak values from one part "
            "into another; split first, and then select rows or make windows"
        )
    sizes = np.diff(firsts, append=view.rows)
    starts = (firsts[:, None] + np.rint(np.outer(sizes, [0, *cuts])).astype(np.int64)).reshape(-1)
    stops = np.append(starts[1:], view.rows)
    if view.overlaps:
        used = np.where(starts > 0, view.span(np.maximum(starts - 1, 0))[1], -1)
        ends = stops.copy()
        while len(open_ := np.flatnonzero(starts < ends)):  # a binary search in all runs at once
            middles = (starts[open_] + ends[open_]) // 2
            clear = view.span(middles)[0] > used[open_]
            ends[open_[clear]], starts[open_[~clear]] = middles[clear], middles[~clear] + 1
    parts = len(cuts) + 1
    return [
        Selection(view, Runs(starts[part::parts], (stops - starts)[part::parts])) for part in range(parts)
    ]


class _RandomSplit:
    """Assigns rows, groups or sources to parts at random. A label is the number of a part."""

    def __init__(self, view: View, cuts: Array, seed: int, strata: Key | None, stable: bool) -> None:
        self._view = view
        self._cuts = cuts
        self._parts = len(cuts) + 1
        self._seeds = seed, _SALT
        self._strata = strata
        self._stable = stable

    def by_row(self) -> list[View]:
        """Split single rows: within each class, by a hash of their origin, or by their place in a shuffle."""
        view = self._view
        if view.overlaps:
            raise UsageError(
                "these rows overlap or repeat, so a split by row would leak values from one part into "
                'another; use groups=, by="source", by="time" or by="order", or split first'
            )
        labels, order = np.empty(view.rows, row_type(self._parts)), Permutation(view.rows, *self._seeds)
        if self._strata is not None:
            classes = Classes.of(self._strata)
            sizes = self._sizes_in_each(classes, self._strata.label)
            dealt = np.repeat(np.tile(np.arange(self._parts, dtype=labels.dtype), len(sizes)), sizes.ravel())
            grouped = classes.group(order.__getitem__)
            for step in row_slices(view.rows):
                labels[grouped[step]] = dealt[step]
        elif self._stable:
            if source := view.files.origins.moved_in:
                raise UsageError(
                    f"a sync has moved rows within {source}, so stable=True would give them other parts than "
                    'before; add groups= with a field or column that identifies a row, or by="source"'
                )
            identities = hash_texts(view.files.origins.identities())
            for step in row_slices(view.rows):
                sources, rows = view.files.origins.find(view.stored_rows(row_numbers(step)))
                labels[step] = self._by_hash(identities[sources] + rows.astype(np.uint64))
        else:
            edges = np.rint(view.rows * self._cuts)
            for step in row_slices(view.rows):
                labels[step] = edges.searchsorted(order[row_numbers(step)], side="right")
        return [RandomPart(view, rows_where(labels == part)) for part in range(self._parts)]

    def _sizes_in_each(self, classes: Classes, label: str) -> Array:
        """How many rows of each class go to each part: as near its fraction as leaves every part one."""
        counts = classes.counts
        if counts.min() < self._parts:
            name, rows = quote(classes.values()[counts.argmin()]), count(counts.min(), "row")
            raise UsageError(
                f"{label}: the class {name} has {rows}, too few for {self._parts} parts; "
                "leave it out with select, or give an array of wider classes"
            )
        edges = [np.zeros_like(counts)]
        for part, cut in enumerate(self._cuts, 1):
            edges.append(
                np.rint(counts * cut).astype(np.int64).clip(edges[-1] + 1, counts - self._parts + part)
            )
        return np.diff([*edges, counts], axis=0).T

    def by_group(self, key: Key) -> list[View]:
        """Keep the rows of each value of ``key`` in one part."""
        groups = Classes.of(key)
        if len(groups.counts) < self._parts:
            raise UsageError(f"{key.label} has {count(len(groups.counts), 'value')}, too few for the parts")
        labels = self._label_groups(groups.codes, groups.counts, _group_names(groups))[groups.codes]
        if self._view.overlaps and _leaks(self._view, labels):
            raise UsageError(
                f"rows that overlap or repeat differ in {key.label}, so values would leak from one part into "
                "another; split first, and then select rows or make windows"
            )
        return [Selection(self._view, rows_where(labels == part)) for part in range(self._parts)]

    def by_source(self) -> list[View]:
        """Keep the rows of each source in one part. It works on runs of rows where the view has them."""
        view = self._view
        if view.row_mixes_sources:
            raise UsageError(
                'these windows span sources; split with by="source" first, and then make windows'
            )
        firsts = single_source_runs(view)
        lengths = None if firsts is None else np.diff(firsts, append=view.rows)
        # A source is known by its name: one that was written in several pieces still goes to one part.
        origins, names = view.files.origins, {name: code for code, name in enumerate(list_sources(view))}
        if len(names) < self._parts:
            raise UsageError(
                f'{count(len(names), "source")} cannot be split into {self._parts} parts; use by="order"'
            )
        lasting = origins.lasting_names()
        every = origins.names(np.arange(len(lasting)))
        table = np.array([names.get(name, 0) for name in every], row_type(len(names)))
        codes = np.empty(view.rows if firsts is None else len(firsts), table.dtype)
        sizes = np.zeros(len(names), np.int64)
        for step, sources in find_sources(view, firsts):
            codes[step] = table[sources]
            np.add.at(sizes, codes[step], 1 if lengths is None else lengths[step])
        spelled = dict(zip(every, lasting, strict=True))
        each_row = codes if lengths is None or self._strata is None else np.repeat(codes, lengths)
        labels = self._label_groups(each_row, sizes, (spelled[name] for name in names))[codes]
        if firsts is None:
            return [Selection(view, rows_where(labels == part)) for part in range(self._parts)]
        begins = np.flatnonzero(np.diff(labels.astype(np.int64), prepend=-1))
        firsts, labels = firsts[begins], labels[begins]
        lengths = np.diff(firsts, append=view.rows)
        return [
            Selection(view, Runs(firsts[labels == part], lengths[labels == part]))
            for part in range(self._parts)
        ]

    def _label_groups(self, codes: Array, sizes: Array, names: Iterator[str]) -> Array:
        """A label for each group, given each row's group and each group's size and name."""
        labels = np.empty(len(sizes), row_type(self._parts))
        if self._stable:
            labels[:] = self._by_hash(hash_texts(names))
            return labels
        order = Permutation(len(sizes), *self._seeds)[np.arange(len(sizes))]
        strata = [order]
        if self._strata is not None:
            rarest = _rarest_class(codes, len(sizes), Classes.of(self._strata))[order]
            grouped = rarest.argsort(kind="stable")
            strata = np.split(order[grouped], np.flatnonzero(np.diff(rarest[grouped])) + 1)
        for members in strata:
            for part, (first, last) in enumerate(pairwise(self._nearest_cuts(sizes[members]))):
                labels[members[first:last]] = part
        return labels

    def _nearest_cuts(self, sizes: Array) -> list[int]:
        """The cuts between groups that are nearest the fractions, and leave every part one if they can."""
        totals, cuts = np.concatenate([[0], np.cumsum(sizes)]), [0]
        for part, edge in enumerate(np.rint(totals[-1] * self._cuts), 1):
            cut = int(np.abs(totals - edge).argmin())
            if len(sizes) >= self._parts:
                cut = min(max(cut, cuts[-1] + 1), len(sizes) - self._parts + part)
            cuts.append(cut)
        return [*cuts, len(sizes)]

    def _by_hash(self, words: Array) -> Array:
        """A label for each 64-bit word, which depends on nothing but that word and the seed."""
        fractions = (hash_rows(words, *self._seeds) >> np.uint64(11)).view(np.int64) * 2.0**-53
        return self._cuts.searchsorted(fractions, side="right")


def _group_names(groups: Classes) -> Iterator[str]:
    """Each value as text, which stays the same when an append widens its type or renumbers categories."""
    if groups.distinct.dtype.kind in "Mm":
        values = groups.distinct.astype(f"{groups.distinct.dtype.kind}8[us]").astype(np.int64).tolist()
    else:
        values = groups.values()
    for value in values:
        whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
        yield str(int(value) if whole else value)


def _rarest_class(groups: Array, number: int, classes: Classes) -> Array:
    """For each of a ``number`` of groups, the rank by size of the rarest class among its rows."""
    ranks = classes.counts.argsort(kind="stable").argsort()
    rarest = np.full(number, len(ranks))
    for step in row_slices(len(groups)):
        np.minimum.at(rarest, groups[step], ranks[classes.codes[step]])
    return rarest


def _leaks(view: View, labels: Array) -> bool:
    """Whether two rows with different labels can share a stored value."""
    if view.ascending:  # if any two do, then so do two neighbours
        rows = np.flatnonzero(labels[1:] != labels[:-1])
        return bool((view.span(rows + 1)[0] <= view.span(rows)[1]).any())
    low, high = view.span(np.arange(view.rows))
    order = low.argsort()
    low, reach, labels = low[order], np.maximum.accumulate(high[order]), labels[order]
    return bool(((low[1:] <= reach[:-1]) & (labels[1:] != labels[:-1])).any())
