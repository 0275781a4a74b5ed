"""`h5pack convert`."""

from typing import Any

import click

from h5pack.cli.flags import (
    COMPRESSION,
    OUTPUT,
    OVERWRITE,
    PAIR,
    PLACEMENT,
    Sectioned,
    as_keywords,
    flag,
    message_flags,
    section,
    tuning_flags,
)


@click.command(cls=Sectioned, short_help="Convert CSV, pickle and NumPy shards into a store.")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(readable=False))
@section(
    "Most used",
    OUTPUT,
    flag("--field", "NAME=COLS", "A field of columns or keys: names, globs or a..b.", multiple=True),
    flag("--drop", "COLS", "Leave columns or keys out. A shard may lack them.", multiple=True),
    flag(
        "--dtype",
        "[NAMES=]TYPE",
        "A NumPy type or bfloat16, for data and other arrays. With NAMES, for just those, and also text, "
        "category, datetime, image, mask, rgb or audio.",
        multiple=True,
    ),
    COMPRESSION,
    flag("--sync", None, "Update the store: read only new and changed sources."),
    OVERWRITE,
    flag("--dry-run", None, "Show the plan and a forecast, and write nothing."),
)
@section(
    "Output",
    flag("--append", None, "Add the sources that the store lacks, all or nothing. Creates it if absent."),
    flag("--resume", None, "Go on from the checkpoint beside OUT, if there is a good one."),
    flag("--like", "STORE", "Take fields, types, rules, category codes and tuning from STORE[:GROUP]."),
    *PLACEMENT,
)
@section(
    "Fields",
    flag("--pad-columns", None, "A column that a shard lacks is missing in its rows."),
    flag("--shape", "NAME=DIMS", "Reshape each row: data=28,28 or data=-1.", multiple=True),
    flag("--categorize", None, "Make a category of every text field that has no --dtype."),
    flag(
        "--categories",
        "NAME=A,B,C",
        "A category with just these names, or those in NAME=@FILE.",
        multiple=True,
    ),
    flag("--share-codes", "A,B", "Make these fields categories with one list of names.", multiple=True),
    flag("--path-field", "NAME=REGEX", "A category captured from each source's path.", multiple=True),
    flag("--root", "FOLDER", "Another folder that may hold the files which a column of paths names."),
    flag("--transform", "MODULE_OR_FILE:FUNC", "Call FUNC(fields, path) -> fields once for each file."),
)
@section(
    "Joins",
    flag("--labels", "FILE", "Join a table that has a line for each file or sample."),
    flag("--on", "COLUMN", "Join --labels to the rows by this column, which both have."),
    flag(
        "--attach",
        "NAME=SOURCE",
        "A field from other files, paired by name or else row for row.",
        multiple=True,
    ),
    PAIR,
    flag(
        "--unmatched",
        "stop|missing|drop",
        "What to do with a row or file that has no partner. Default: stop.",
        type=click.Choice(["stop", "missing", "drop"]),
    ),
)
@section(
    "Rows",
    flag("--stack", None, "Each file or pickled object is one row."),
    flag("--concat", None, "Each is many rows; a 1-D array is then a column."),
    flag("--ragged", None, "Each is one row, of varying length."),
    flag("--keyed", None, "Each entry of a dict is one row, and its key the field `key`."),
    flag("--rows-like", "FIELD", "Each has as many rows as this array; cut or repeat the others."),
    flag("--repeat", "A,B", "With --rows-like: these go whole on every row, however long.", multiple=True),
    flag("--sample-files", "N", "Take N of the files or samples at random, in their order.", type=int),
    flag("--max-rows", "N", "Stop after N rows.", type=int),
    flag("--sample-key", "REGEX", "Stack the files whose paths give the same capture into one row."),
    flag(
        "--on-error",
        "stop|skip-row|skip-file",
        "What to do with bad data. Default: stop.",
        type=click.Choice(["stop", "skip-row", "skip-file"]),
    ),
)
@section(
    "Reading (detected unless given)",
    flag("--include", "GLOB", "In folders and archives, take only these files.", multiple=True),
    flag("--exclude", "GLOB", "Pass these files over.", multiple=True),
    flag("--format", "NAME", "Such as csv, pickle or libsvm. With bytes, each file is one row as it is."),
    flag("--sparse", "csr|csc", "The format of square sparse matrices in npz files that name none."),
    flag("--delimiter", "CHARS", "Such as ; or ::, or tab or space."),
    flag("--decimal", "CHAR", "The decimal mark: . or ,"),
    flag("--encoding", "NAME", "Such as utf-8, utf-16 or cp1252."),
    flag("--header/--no-header", None, "Whether the first row names the columns."),
    flag("--header-rows", "N", "How many rows the header has.", type=int),
    flag("--names", "A,B,C", "Column names. They replace a header if there is one."),
    flag("--quote", "CHAR|none", "The character that quotes cells."),
    flag("--skip-rows", "N", "Pass over the first N lines of each file.", type=int),
    flag("--na", "VALUE", "One more spelling of a missing value.", multiple=True),
    flag("--date-format", "FORMAT", "A strptime format, such as %d/%m/%Y."),
    flag("--pad-rows", None, "Fill short rows with missing values."),
    flag("--trust-pickle", None, "Let pickles name anything, and so run any code."),
    flag("--from-group", "GLOB", "The groups or datasets to take from HDF5, netCDF or MATLAB."),
    flag("--axis", "N|NAME", "Their axis of rows: its number, or a netCDF dimension."),
    flag("--attr", "A,B", "Store these HDF5 or netCDF attributes on every row.", multiple=True),
)
@tuning_flags
@section(
    "Many machines",
    flag("--part", "I/N", "Convert part I (from 0) of N, for `h5pack merge`."),
    flag("--scheduler", "ADDRESS", "Convert the parts on a Dask cluster, and merge them."),
)
@message_flags
def convert(sources: tuple[str, ...], output: str, as_json: bool, quiet: bool, **flags: Any) -> None:
    """Convert files into one tuned HDF5 store.

    \b
      h5pack convert shards/ -o train.h5
      h5pack convert "data/*.csv" -o train.h5 --field y=label --dtype float32
      h5pack convert X.npy --attach y=y.npy -o train.h5 --compression blosc

    A SOURCE is a file, a folder, a quoted glob, @list.txt, a URL or - (stdin).
    """
    from h5pack.cli.allocator import reuse_freed_blocks
    from h5pack.cli.progress import Progress
    from h5pack.cli.summary import print_summary
    from h5pack.ingest.convert import run_conversion
    from h5pack.ingest.options import Options

    reuse_freed_blocks()
    with Progress(quiet=quiet) as progress:
        summary = run_conversion(Options.parse(sources, output, as_keywords(flags)), progress)
    print_summary(summary, as_json=as_json, quiet=quiet)
