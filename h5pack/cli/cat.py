"""`h5pack cat`."""

import re
import sys

import click

from h5pack.cli.flags import Command
from h5pack.cli.terminal import printable
from h5pack.errors import UsageError


def parse_rows(spec: str) -> slice:
    """``A:B`` as Python reads it, or one row."""
    if match := re.fullmatch(r"(-?\d+)?:(-?\d+)?", spec):
        return slice(*(None if number is None else int(number) for number in match.groups()))
    if re.fullmatch(r"-?\d+", spec):
        return slice(int(spec), int(spec) + 1 or None)
    raise UsageError(f"--rows takes a range such as 10:20, :5 or -5:, not {spec!r}")


def chosen_rows(command: Command) -> Command:
    """The arguments by which `cat` and `export` choose files, fields and rows."""
    for add in (
        click.option(
            "--rows",
            metavar="A:B",
            default=":",
            callback=lambda _, __, spec: parse_rows(spec),
            help="Rows from A up to B, as in Python: 10:20, :5, -5:.",
        ),
        click.option(
            "--fields",
            metavar="A,B",
            callback=lambda _, __, names: None if names is None else names.split(","),
            help="These fields, in this order. Each may be a glob. Default: all.",
        ),
        click.option("--group", metavar="GLOB", help="The group or groups to read, in a file with several."),
        click.argument("files", nargs=-1, required=True, metavar="FILE...", type=click.Path(readable=False)),
    ):
        command = add(command)
    return command


@click.command(short_help="Print rows as CSV.")
@chosen_rows
@click.option("--spreadsheet", is_flag=True, help="Put ' before text that a spreadsheet would run.")
def cat(
    files: tuple[str, ...], group: str | None, fields: list[str] | None, rows: slice, spreadsheet: bool
) -> None:
    """Print rows as CSV, with every digit that it takes to get the same values back.

    \b
      h5pack cat train.h5 --rows :5
      h5pack cat train.h5 --fields y,when

    A field of arrays gives a column for each value, and a ragged row is one cell. Categories are
    printed by name. Control characters are spelled out on a terminal, and nowhere else.
    """
    from h5pack.reading.opening import open as open_store
    from h5pack.reports.cat import to_csv

    output, on_terminal = sys.stdout.buffer, sys.stdout.isatty()
    with open_store(list(files), group=group, fields=fields, cache=False) as store:
        pieces = to_csv(store, rows, spreadsheet=spreadsheet)
        try:
            for piece in pieces:
                output.write(
                    printable(piece.decode(errors="surrogateescape")).encode() if on_terminal else piece
                )
            output.flush()
        except BrokenPipeError as error:
            # click exits with 1 on errno EPIPE. An error without one reaches `process.run`, which gives 0.
            raise BrokenPipeError from error
        finally:
            pieces.close()
