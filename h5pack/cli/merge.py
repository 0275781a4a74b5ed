"""`h5pack merge`."""

from typing import Any

import click

from h5pack.cli.flags import (
    COMPRESSION,
    OUTPUT,
    OVERWRITE,
    PLACEMENT,
    Sectioned,
    as_keywords,
    flag,
    message_flags,
    section,
    tuning_flags,
)


@click.command(cls=Sectioned, short_help="Join the parts of a job array into one store.")
@click.argument("parts", metavar="PART...", nargs=-1, required=True, type=click.Path(readable=False))
@section("Parts", flag("--group", "PATH", "The group that holds the store in each part."))
@section("Output", OUTPUT, OVERWRITE, COMPRESSION, *PLACEMENT)
@tuning_flags
@message_flags
def merge(
    parts: tuple[str, ...], output: str, group: str | None, as_json: bool, quiet: bool, **flags: Any
) -> None:
    """Join parts, or any stores with the same fields, into one store.

    \b
      h5pack merge parts/*.h5 -o train.h5

    Parts made with --part are put in order, and a missing, doubled or foreign one is refused.
    The tuning is that of the first part, unless flags say otherwise.
    """
    from h5pack.cli.allocator import reuse_freed_blocks
    from h5pack.cli.progress import Progress
    from h5pack.cli.summary import print_summary
    from h5pack.ingest.merge import run_merge
    from h5pack.ingest.options import Options

    reuse_freed_blocks()
    with Progress(quiet=quiet) as progress:
        summary = run_merge(Options.parse(parts, output, as_keywords(flags)), group, progress)
    print_summary(summary, as_json=as_json, quiet=quiet)
