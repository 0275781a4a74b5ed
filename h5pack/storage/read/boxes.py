"""Reading parts of rows."""

from __future__ import annotations

from typing import NamedTuple

from h5pack.schema import Array


class Box(NamedTuple):
    """One box of each of some rows. It lies within its row, and takes the whole of any further axes."""

    #: int64 ``(boxes,)``.
    rows: Array
    #: int64 ``(boxes, axes)``: where each box begins on the leading axes of its row.
    starts: Array
    #: The size of every box on those axes.
    sizes: tuple[int, ...]
