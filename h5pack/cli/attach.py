"""`h5pack attach`."""

from typing import Any

import click

from h5pack.cli.flags import PAIR, WORKERS, Sectioned, as_keywords, flag, message_flags, section


@click.command(cls=Sectioned, short_help="Add a field to a store.")
@click.argument("store", type=click.Path(readable=False))
@click.argument("fields", metavar="NAME=SOURCE...", nargs=-1, required=True)
@section(
    "Options",
    flag("--group to_group", "PATH", "The group that holds the store."),
    flag("--overwrite", None, "Replace a field of that name."),
    flag("--dtype", "[NAME=]TYPE", "A type, as `convert` takes it.", multiple=True),
    flag(
        "--order",
        "stored|sources",
        "Whose order the new rows are in: the store's, or its sources'. A shuffled store needs it.",
        type=click.Choice(["stored", "sources"]),
    ),
    PAIR,
    *WORKERS,
)
@message_flags
def attach(
    store: str, fields: tuple[str, ...], overwrite: bool, as_json: bool, quiet: bool, **flags: Any
) -> None:
    """Add fields to a store, in place, all or nothing.

    \b
      h5pack attach train.h5 emb=emb.npy

    Each SOURCE is what `convert` takes, with one row for each of the store's. Files that are named like
    the store's sources are paired with them.
    """
    from h5pack.cli.progress import Progress
    from h5pack.cli.summary import print_summary
    from h5pack.ingest.attach import run_attach

    sources = {name: source for name, _, source in (each.partition("=") for each in fields) if source}
    if len(sources) < len(fields):
        raise click.UsageError(
            "after the store, give each new field once, as NAME=SOURCE, such as emb=emb.npy; "
            'quote a glob, as in "emb=emb/*.npy"'
        )
    with Progress(quiet=quiet) as progress:
        summary = run_attach(store, sources, as_keywords(flags), progress, overwrite=bool(overwrite))
    print_summary(summary, as_json=as_json, quiet=quiet)
