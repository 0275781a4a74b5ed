"""Laying out tables and lists as lines of text."""

from __future__ import annotations

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> list[str]:
    """Indented lines with the cells in columns. ``right`` are the columns to align on the right."""
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def pad(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])

    return ["  " + "  ".join(map(pad, range(len(row)), row)).rstrip() for row in rows]


def one_line(text: str) -> str:
    """A user's text, unable to pass for a line of the report."""
    return text.replace("\n", "\\n")


def some(items: Sequence[str], total: int) -> str:
    """``a, b and 5 more``."""
    return one_line(", ".join(items)) + (f" and {total - len(items):,} more" if total > len(items) else "")
