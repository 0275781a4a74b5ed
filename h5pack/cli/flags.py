"""Flags that commands share, and help that is grouped by purpose."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from h5pack.system import spell

Command = TypeVar("Command", bound=Callable[..., Any])


class Flag(click.Option):
    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


class Sectioned(click.Command):
    """A command whose help lists its flags under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Messages"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def flag(name: str, metavar: str | None, help: str, **settings: Any) -> tuple[list[str], dict[str, Any]]:
    """An option with a value or, without ``metavar``, a switch. One that is not given is None or empty."""
    kind = {"metavar": metavar} if metavar else {"is_flag": True, "default": None}
    return name.split(), {"help": help, **kind, **settings}


def section(title: str, *flags: tuple[list[str], dict[str, Any]]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for names, settings in reversed(flags):
            command = click.option(*names, cls=Flag, section=title, **settings)(command)
        return command

    return decorate


FILE = click.argument("file", type=click.Path(readable=False), callback=lambda _, __, path: spell(path))
OUTPUT = flag(
    "-o --output", "OUT.h5", "The store to write: a file or a URL.", required=True, type=click.Path()
)
OVERWRITE = flag("--overwrite", None, "Replace the store (with --to-group, only that group).")
COMPRESSION = flag("--compression", "SPEC", "none (the default), blosc[:CODEC[:LEVEL]] or gzip[:LEVEL].")
PAIR = flag("--pair", "REGEX|position", "Pair attached files with sources by this capture, or row for row.")
PLACEMENT = (
    flag("--to-group", "PATH", "Write to this group, and keep all else in the file."),
    flag("--shuffle", None, "Shuffle the rows on disk."),
    flag("--seed", "N", "The seed for random choices. Default: 0.", type=int),
)

WORKERS = (
    flag("--workers", "N", "Default: the cores that this process may use.", type=int),
    flag("--memory", "SIZE", "For the data of all workers together. Default: 512M."),
)
tuning_flags = section(
    "Tuning",
    flag(
        "--access",
        "random|sequential|patches",
        "How rows will be read, which sets the chunks. Default: random.",
        type=click.Choice(["random", "sequential", "patches"]),
    ),
    flag("--chunk-rows", "N", "Rows in a chunk, as far as 10 KiB to 1 MiB allows.", type=int),
    flag("--chunk-cache", "SIZE", "The HDF5 chunk cache to use and to recommend."),
    flag("--no-checksum", None, "Leave out the checksum of each chunk."),
    *WORKERS,
)

message_flags = section(
    "Messages",
    flag("--json as_json", None, "Print the summary as JSON on stdout."),
    flag("--quiet", None, "Print nothing but warnings and errors."),
)


def as_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the Python functions take them."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    if given.pop("no_checksum", None):
        given["checksum"] = False
    return given
