"""Defaults that the user may want otherwise, noticed as the rows go by."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from h5pack.casting import cast
from h5pack.errors import Note
from h5pack.ingest.pieces import Piece
from h5pack.ingest.recipe import Recipe
from h5pack.schema import Field

_LABEL = re.compile(r"labels?|target|class|y|outcome", re.IGNORECASE)
_SAMPLE_VALUES = 100_000
_MAX_NAMES_SEARCHED = 10_000
# Beyond this a file is a shard of many samples, not one sample.
_MAX_ROWS_OF_A_SAMPLE = 10_000


class Hints:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._data: Field | None = None
        self._narrower: str | None = None
        self._files = 0
        self._open_rows = 0
        self._rows_of_files: set[int] = set()

    def see(self, piece: Piece) -> None:
        if self._data is None and isinstance(values := piece.block.get("data"), np.ndarray):
            self._data = piece.describe("data")
            if values.dtype.kind in "iuf" and not self._recipe.dtype:
                sample = values.flat[:_SAMPLE_VALUES]
                narrower = (np.dtype(name) for name in ("uint8", "int8", "int16", "float32"))
                fits = (
                    str(t) for t in narrower if t.itemsize < values.itemsize and cast(sample, t)[1] is None
                )
                self._narrower = next(fits, None)
        self._files += piece.files
        self._open_rows += piece.rows
        if piece.files and len(self._rows_of_files) < 2:
            starts = piece.segments.table[:, 0].tolist() if piece.files > 1 else [0]
            self._rows_of_files.update(stop - start for start, stop in pairwise([*starts, self._open_rows]))
            self._open_rows = 0

    def notes(self) -> Iterator[Note]:
        if self._data is None:
            return
        rows = max(self._rows_of_files, default=0)
        alike = self._files > 1 and len(self._rows_of_files) == 1 and 1 < rows <= _MAX_ROWS_OF_A_SAMPLE
        if alike and self._recipe.layout == "auto" and not self._recipe.sample_key:
            yield Note(
                "stack",
                f"each file gave {rows:,} rows of {self._data.shape}; --stack makes each one row",
                False,
            )
        columns = self._data.columns or ()
        searched = columns if 1 < len(columns) <= _MAX_NAMES_SEARCHED else ()
        label = next(filter(_LABEL.fullmatch, searched), None)
        if label and not (label == "y" and "x" in columns):  # beside x, y is a coordinate
            yield Note("label", f"`{label}` is inside `data`; --field y={label} takes it out", False)
        if self._narrower:
            yield Note(
                "dtype",
                f"the first values of `data` fit {self._narrower}; --dtype {self._narrower} saves space",
                False,
            )
