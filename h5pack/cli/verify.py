"""`h5pack verify`."""

import os
import sys

import click

from h5pack.cli.flags import FILE
from h5pack.cli.terminal import show


@click.command(short_help="Check that a store is whole.")
@FILE
@click.option("--group", metavar="GLOB", help="The store to check. Default: every store in the file.")
@click.option("--sources", is_flag=True, help="Also read the sources again, and compare every value.")
@click.option(
    "--transform", metavar="MODULE_OR_FILE:FUNC", help="For --sources: the transform that was used."
)
@click.option("--trust-pickle", is_flag=True, help="For --sources: load pickles that may run code.")
@click.option("--workers", type=int, metavar="N", help="Default: the cores this process may use.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def verify(
    file: str,
    group: str | None,
    sources: bool,
    transform: str | None,
    trust_pickle: bool,
    workers: int | None,
    as_json: bool,
) -> None:
    """Check a store's structure and every chunk, and name the fields and rows that are damaged.

    \b
      h5pack verify train.h5
      h5pack verify train.h5 --sources

    The exit code is 0 if all is well, and 1 if not. A store never decides what code runs, so --sources
    needs --transform and --trust-pickle again if the conversion did.
    """
    import json

    from tqdm import tqdm

    from h5pack.errors import StoreError, UsageError
    from h5pack.reports import verify as report

    if (transform or trust_pickle) and not sources:
        raise UsageError("--transform and --trust-pickle are for reading the sources again; add --sources")
    size = os.path.getsize(file) if os.path.isfile(file) else None
    with tqdm(
        total=size, unit="B", unit_scale=True, leave=False, delay=1, disable=not sys.stderr.isatty()
    ) as bar:
        result = report.verify(file, group, workers, bar.update)
    if sources:
        report.add_comparison(result, file, transform=transform, trust_pickle=trust_pickle, workers=workers)
    for line in [json.dumps(result.to_json(), indent=2)] if as_json else result.lines():
        show(line)
    if not result.ok:
        raise StoreError(result.error or report.failure(result))
