"""``--unmatched drop``: leaving out the rows that ``--on`` found no label for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from h5pack.errors import Note
from h5pack.ingest.rows import UNSTORED, Result
from h5pack.units import count


class Unmatched:
    """Drops and counts those rows. It comes after the attached rows, which go with dropped ones too."""

    def __init__(self) -> None:
        self._dropped = 0

    def drop(self, result: Result) -> Result:
        if UNSTORED not in result.rows.block:
            return result
        kept, rows = (
            np.flatnonzero(np.asarray(result.rows.block[UNSTORED])),
            result.rows.without_field(UNSTORED),
        )
        self._dropped += len(rows) - len(kept)
        return replace(result, rows=rows if len(kept) == len(rows) else rows.only(kept))

    @property
    def notes(self) -> list[Note]:
        text = f"left out {count(self._dropped, 'row')} without a label"
        return [Note("unmatched rows", text, warning=False)] if self._dropped else []
