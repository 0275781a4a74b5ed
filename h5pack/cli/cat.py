"""`h5pack cat`."""

import sys

import click

from h5pack.cli.terminal import printable


@click.command(short_help="Print rows as CSV.")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", type=click.Path(readable=False))
@click.option("--group", metavar="GLOB", help="The group or groups to read, in a file with several.")
@click.option(
    "--fields", metavar="A,B", help="These fields, in this order. Each may be a glob. Default: all."
)
@click.option("--rows", metavar="A:B", default=":", help="Rows from A up to B, as in Python: 10:20, :5, -5:.")
@click.option("--spreadsheet", is_flag=True, help="Put ' before text that a spreadsheet would run.")
def cat(files: tuple[str, ...], group: str | None, fields: str | None, rows: str, spreadsheet: bool) -> None:
    """Print rows as CSV, with every digit that it takes to get the same values back.

    \b
      h5pack cat train.h5 --rows :5
      h5pack cat train.h5 --fields y,when

    A field of arrays gives a column for each value, and a ragged row is one cell. Categories are
    printed by name. Control characters are spelled out on a terminal, and nowhere else.
    """
    from h5pack.reading.opening import open as open_store
    from h5pack.reports.cat import parse_rows, to_csv

    wanted = parse_rows(rows)
    output, on_terminal = sys.stdout.buffer, sys.stdout.isatty()
    names = None if fields is None else fields.split(",")
    with open_store(list(files), group=group, fields=names, cache=False) as store:
        pieces = to_csv(store, wanted, spreadsheet=spreadsheet)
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
