"""The `h5pack convert` and `h5pack.open` lines that `doctor` suggests."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count, filterfalse, islice

from h5pack.files.urls import is_url
from h5pack.reports.diagnosis import pattern_of
from h5pack.storage.read.geometry import without_axis
from h5pack.storage.read.survey import Dataset, within
from h5pack.system import shell_word


class Remedies:
    """Lines for one file, whose ``datasets`` and ``stores`` have been listed.

    If the list is not ``complete``, globs are widened to take in the groups that were not seen.
    """

    def __init__(
        self, path: str, axis: int, datasets: Sequence[Dataset], stores: Collection[str], *, complete: bool
    ) -> None:
        self._path = path
        self._axis = axis
        self._datasets = datasets = [dataset for dataset in datasets if dataset.shape]
        self._stores = stores
        self._complete = complete
        self._outputs: dict[str, str] = {}
        self._children: dict[str, list[Dataset]] = defaultdict(list)
        for dataset in datasets:
            self._children[_parent(dataset.path)].append(dataset)

    def store_of(self, dataset: Dataset) -> str | None:
        parent = _parent(dataset.path)
        above = (
            [parent, _parent(parent)]
            if dataset.path.endswith(("/values", "/offsets", "/shapes"))
            else [parent]
        )
        return next((group for group in above if group in self._stores), None)

    def select(self, family: Sequence[Dataset]) -> str | None:
        """A glob that reads the family as one store: by its groups if their datasets line up, else alone."""
        if store := self.store_of(family[0]):
            return pattern_of([store])
        if not all(self._is_readable(dataset) for dataset in family):
            return None
        parents = {_parent(dataset.path) for dataset in family}
        if len(parents) == len(family) and self._line_up(parents):
            pattern = self._pattern(parents)
            if self._matches(pattern) == {d.path for parent in parents for d in self._children[parent]}:
                return pattern
        pattern = self._pattern({dataset.path for dataset in family})
        alike = len({without_axis(dataset.shape, self._axis) for dataset in family}) == 1
        if alike and self._matches(pattern) == {dataset.path for dataset in family}:
            return pattern
        return pattern_of([max(family, key=lambda dataset: dataset.nbytes).path])

    def _pattern(self, paths: set[str]) -> str:
        pattern = pattern_of(paths)
        if self._complete or len(paths) == 1:
            return pattern
        *groups, last = pattern.split("/")
        return "/".join(["*"] * len(groups) + ["*" if "*" in last else last])

    def _matches(self, pattern: str) -> set[str]:
        """The datasets that reading the glob would take in."""
        depth = pattern.count("/") + bool(pattern)
        near = (d.path for d in self._datasets if d.path.count("/") in (depth, depth + 1))
        return {path for path in near if within(path, pattern)}

    def _is_readable(self, dataset: Dataset) -> bool:
        return len(dataset.shape) > self._row_axis(dataset) and all(f.available for f in dataset.filters)

    def _row_axis(self, dataset: Dataset) -> int:
        """As `h5pack.open` has it: a dataset with one axis has its rows there."""
        return self._axis if len(dataset.shape) > 1 else 0

    def _line_up(self, groups: set[str]) -> bool:
        """Whether the groups have the same datasets, each with as many rows as its neighbours."""
        schemas = set()
        for datasets in (self._children[group] for group in groups):
            if not all(map(self._is_readable, datasets)):
                return False
            if len({dataset.shape[self._row_axis(dataset)] for dataset in datasets}) > 1:
                return False
            rows = (
                (d.path.rpartition("/")[2], d.dtype, without_axis(d.shape, self._row_axis(d)))
                for d in datasets
            )
            schemas.add(frozenset(rows))
        return len(schemas) == 1

    def open_line(self, pattern: str) -> str:
        options = {"group": pattern, "axis": self._axis}
        arguments = [repr(self._path), *(f"{name}={value!r}" for name, value in options.items() if value)]
        return f"h5pack.open({', '.join(arguments)})"

    def convert_line(self, pattern: str, dataset: Dataset) -> str:
        """The same line for every dataset that the glob takes in."""
        if pattern not in self._outputs:
            # A name that starts with one of these would be taken for a flag or a list of files.
            path = f"./{self._path}" if self._path.startswith(("-", "@")) else self._path
            words = ["h5pack", "convert", path]
            if pattern:
                words += ["--from-group", pattern]
            if self._axis:
                words += ["--axis", str(self._axis)]
            if names := {each.name for each in dataset.filters} - {"shuffle", "fletcher32"}:
                words += ["--compression", "gzip" if "gzip" in names else "blosc"]
            stem = os.path.splitext(os.path.basename(path) if is_url(path) else path)[0]
            self._outputs[pattern] = " ".join(map(shell_word, [*words, "-o", self._free_name(stem)]))
        return self._outputs[pattern]

    def _free_name(self, stem: str) -> str:
        names = (f"{stem}-packed{n if n > 1 else ''}.h5" for n in count(1))
        return next(islice(filterfalse(os.path.lexists, names), len(self._outputs), None))


def _parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"
