"""``--labels``: a table joined to the rows by key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from h5pack.ingest.joins.join import for_each_row, for_each_segment, join
from h5pack.ingest.joins.paths import key_of
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Rows
from h5pack.schema import Block, take_rows


@dataclass(frozen=True, eq=False)
class Labels:
    """The fields of a table of labels, the row of each key, and the CRC of its file."""

    rows: dict[str, int]
    block: Block
    crc32: int

    def join(self, rows: Rows, files: Sequence[str], recipe: Recipe) -> Rows:
        """The rows with the labels of their files."""
        found = [self.rows[key_of(path, recipe.sample_key)] for path in for_each_segment(rows, files)]
        labels = take_rows(self.block, np.array(found, np.int64))
        return join(rows, for_each_row(rows, labels), recipe, "--labels")
