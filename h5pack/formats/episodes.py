"""``--rows-like``: lining up the arrays of an episode, whose lengths differ, with one of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from h5pack.errors import DataError, Note, quote, quote_some
from h5pack.formats.options import ReadOptions
from h5pack.formats.table import Table
from h5pack.system import shell_word


class Steps(NamedTuple):
    """The rows of a source, the arrays that give one value to each, and notes on the others."""

    rows: int
    #: The first ``rows`` values of these are read. Everything else repeats on every row.
    by_row: set[str]
    notes: list[Note]


def line_up(lengths: Mapping[str, int | None], options: ReadOptions) -> Steps:
    """The steps of an episode whose arrays have these first lengths, where None stands for a scalar."""
    if unknown := [name for name in options.repeat if name not in lengths]:
        raise DataError(f"it has no array {quote(unknown[0])} to repeat, only {quote_some(lengths, 20)}")
    lengths = {name: length for name, length in lengths.items() if name not in options.repeat}
    rows = lengths.get(like := options.rows_like or "")
    if rows is None:
        arrays = quote_some((name for name, length in lengths.items() if length is not None), 20)
        raise DataError(f"it has no array {quote(like)} to take its rows from, only {arrays or 'scalars'}")
    longer = [name for name, length in lengths.items() if length == rows + 1]
    others = [name for name, length in lengths.items() if length not in (None, rows, rows + 1)]
    notes = [
        Note(text, text, warning=False)
        for names, fate in ((longer, "without the last step"), (others, "whole on every row"))
        if names and (text := f"stored {fate}: {quote_some(names, 20)}")
    ]
    by_row = {name for name, length in lengths.items() if length in (rows, rows + 1)}
    return Steps(rows, by_row, notes)


def check_lined_up(table: Table, like: str) -> None:
    """Refuse a source that had no named arrays to line up."""
    if table.traits is not None or like not in table.names:
        raise DataError(
            "--rows-like lines up the named arrays of one episode, but this holds a table, records or "
            "a single array; convert it without that flag, or save each episode as a file"
        )


def advise(lengths: Mapping[str, int], largest: str) -> str:
    """The flag that lines up arrays of these lengths. Actions are one fewer than the ``largest``, if any."""
    like = next((name for name, length in lengths.items() if length == lengths[largest] - 1), largest)
    return (
        f"--rows-like {shell_word(like)} gives {lengths[like]:,} rows, cuts the last step off what is one "
        "longer and repeats the rest"
    )
