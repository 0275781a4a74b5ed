"""`h5pack doctor`."""

import click

from h5pack.cli.flags import FILE
from h5pack.cli.terminal import show


@click.command(short_help="Explain why an HDF5 file is slow to read.")
@FILE
@click.option("--group", metavar="GLOB", help="Look only at these groups or datasets.")
@click.option("--axis", type=int, default=0, metavar="N", help="The axis along which rows lie. Default: 0.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(file: str, group: str | None, axis: int, as_json: bool) -> None:
    """Explain what reading a random row of any HDF5 file costs, and print the line that mends it.

    \b
      h5pack doctor slow.h5

    It only reads, and takes seconds whatever the size of the file. The exit code is 0 whatever it finds.
    """
    import json

    from h5pack.reports.doctor import examine, lines

    report = examine(file, group, axis)
    show(json.dumps(report, indent=2) if as_json else "\n".join(lines(report)))
