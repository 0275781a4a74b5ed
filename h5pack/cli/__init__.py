"""The command line: options in, text out. A command imports the library only when it runs."""

import gc
import os
import sys

import click

from h5pack.cli.attach import attach
from h5pack.cli.cat import cat
from h5pack.cli.convert import convert
from h5pack.cli.doctor import doctor
from h5pack.cli.export import export
from h5pack.cli.info import info
from h5pack.cli.merge import merge
from h5pack.cli.verify import verify


def _show_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from h5pack import __version__
        from h5pack.formats.csv.kernels import describe_parser

        click.echo(f"h5pack {__version__}, {describe_parser()}")
        context.exit()


@click.group(
    commands=[convert, info, cat, export, verify, merge, attach, doctor],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and which CSV parser is in use.",
)
def h5pack() -> None:
    """Convert CSV, pickle and NumPy shards into a tuned HDF5 store.

    \b
      h5pack convert shards/ -o train.h5
      h5pack info train.h5
    """


def main() -> None:
    # h5pack does no linear algebra, and starting a BLAS thread for each core slows NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Start-up makes many objects and no garbage, and the process ends without a last collection.
    gc.set_threshold(100_000)
    from h5pack.cli.process import run

    code = run(h5pack)
    gc.freeze()
    sys.exit(code)
