"""`h5pack export`."""

import click

from h5pack.cli.cat import chosen_rows
from h5pack.cli.terminal import say


@click.command(short_help="Write rows as a Parquet or Arrow file.")
@chosen_rows
@click.option("-o", "--output", metavar="OUT", required=True, help="A .parquet or .arrow file, or its URL.")
@click.option("--overwrite", is_flag=True, help="Replace an existing file.")
@click.option("--quiet", is_flag=True, help="Print nothing but warnings and errors.")
def export(
    files: tuple[str, ...],
    group: str | None,
    fields: list[str] | None,
    rows: slice,
    output: str,
    overwrite: bool,
    quiet: bool,
) -> None:
    """Write rows as a Parquet or Arrow file, with their types, category names and missing values.

    \b
      h5pack export train.h5 -o train.parquet
      h5pack export train.h5 -o recent.arrow --fields y,when --rows -1000:

    A field with named columns gives those columns, and any other array gives a column of lists.
    `h5pack convert` makes the same fields of the file again.
    """
    from h5pack.cli.allocator import reuse_freed_blocks
    from h5pack.cli.progress import Progress
    from h5pack.errors import quote_some
    from h5pack.files.urls import redact
    from h5pack.reading.opening import open as open_store
    from h5pack.reading.scanning import row_bytes
    from h5pack.reports.export import export as write
    from h5pack.units import count

    reuse_freed_blocks()
    with (
        open_store(list(files), group=group, fields=fields, cache=False) as whole,
        Progress(quiet=quiet) as bar,
    ):
        store = whole if rows == slice(None) else whole.select(rows)
        size = row_bytes(store._view)

        def progress(done: int) -> None:
            bar.progress("exporting", done * size, len(store) * size)

        write(store, output, overwrite=overwrite, progress=progress)
        if store.constants:
            say(f"h5pack: warning: constants are no rows, and were left out: {quote_some(store.constants)}")
    if not quiet:
        say(f"{redact(output)}: {count(len(store), 'row')} of {count(len(store.fields), 'field')}")
