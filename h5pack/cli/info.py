"""`h5pack info`."""

import click

from h5pack.cli.flags import FILE
from h5pack.cli.terminal import show


@click.command(short_help="Show what a store holds.")
@FILE
@click.option("--group", metavar="GLOB", help="The store to show, in a file with several.")
@click.option("--stats", is_flag=True, help="Read all rows, and add figures and a histogram for each column.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every source, column and category.")
@click.option(
    "--html",
    metavar="PAGE.html",
    help="Write a page of charts and pictures, from a sample unless --stats is given. - is stdout.",
)
def info(file: str, group: str | None, stats: bool, as_json: bool, html: str | None) -> None:
    """Show a store's fields, chunks, sizes and sources, and how to open it in plain h5py.

    \b
      h5pack info train.h5
      h5pack info train.h5 --stats
      h5pack info train.h5 --html page.html
      h5pack info s3://bucket/train.h5

    A file with several stores gets a list of them, which in JSON is under the key "stores".
    """
    if html is not None:
        if as_json:
            raise click.UsageError("--html and --json do not go together; give one of them")
        from h5pack.reports.page import make_page, write_page

        if html == "-":
            click.echo(make_page(file, group, stats=stats).html.encode(), nl=False)
        else:
            show(write_page(file, group, html, stats=stats))
        return

    import json

    from h5pack.reports.info import describe, lines

    records = describe(file, group, stats=stats, complete=as_json)
    if as_json:
        several = {"path": records[0]["path"], "stores": records}
        show(json.dumps(records[0] if len(records) == 1 else several, indent=2))
    else:
        show("\n".join(lines(records)))
