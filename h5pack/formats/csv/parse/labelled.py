"""Wide grids of numbers with a few other columns at either side, such as a name or a label."""

from __future__ import annotations

from h5pack.formats.csv.detect.header import Row
from h5pack.formats.csv.dialect import BLANKS, Dialect
from h5pack.formats.csv.parse.tokens import BOM


def peel(body: bytes, dialect: Dialect, middle: range) -> tuple[list[Row], bytes] | None:
    """Each line's cells outside ``middle``, if they are simple, and the lines without them."""
    if dialect.padded or dialect.trailing or (BOM[:1] in body and BOM in body):
        return None
    mark = None if dialect.delimiter == BLANKS else dialect.delimiter.encode()
    left, right = middle.start, dialect.width - middle.stop
    sides, insides = [], []
    for line in body.splitlines():
        *cells, rest = line.split(mark, left) or [b""]
        inside, *last = rest.rsplit(mark, right) or [b""]
        cells += last
        for position, cell in enumerate(cells):
            if cell.startswith(b'"'):
                if cell.count(b'"') != 2 or not cell.endswith(b'"'):
                    return None
                cells[position] = cell[1:-1]
        if len(cells) != left + right:
            return None
        sides.append(cells)
        insides.append(inside)
    return sides, b"\n".join(insides)
