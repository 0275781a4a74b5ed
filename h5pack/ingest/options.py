"""All the options of a conversion, checked before any work starts."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from h5pack.errors import UsageError, quote
from h5pack.files.names import ARROW_SUFFIXES, PARQUET_SUFFIXES
from h5pack.files.urls import redact
from h5pack.ingest.recipe import LAYOUTS, Recipe, as_path, flag_of
from h5pack.scheduler import DEFAULT_MEMORY
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import is_hdf5

if TYPE_CHECKING:
    from h5pack.reading.store import Store

Path: TypeAlias = "str | os.PathLike[str]"
Sources: TypeAlias = "Path | Store | Iterable[Path] | Iterable[Store]"

_PATHS = ("like", "labels", "root")
_CLASHES = (
    ("shuffle", "append", "a shuffled store cannot grow"),
    ("shuffle", "part", "shuffle the whole with `h5pack merge --shuffle`"),
    ("part", "append", "a part is a store of its own"),
    ("append", "scheduler", "convert the new sources on the cluster, then join them with `h5pack merge`"),
    ("part", "scheduler", "the cluster makes its own parts"),
    ("overwrite", "append", "choose one"),
    ("overwrite", "sync", "--sync replaces what has changed"),
    ("append", "sync", "--sync appends what is new"),
    ("part", "sync", "a changed file moves the edges between parts; sync the merged store"),
    ("scheduler", "sync", "convert on the cluster once, and sync on one machine"),
    ("sample_files", "sync", "a new file would change which others are chosen"),
    ("max_rows", "sync", "a store that is cut short cannot match its sources"),
    ("max_rows", "append", "the file that is cut would count as stored"),
    ("max_rows", "part", "no part knows how many rows come before it; try --sample-files"),
    ("max_rows", "scheduler", "no part knows how many rows come before it; try --sample-files"),
)


@dataclass(frozen=True)
class Options:
    """Each attribute is the flag of its name. ``tuning`` holds only the tuning flags that were given."""

    sources: tuple[str, ...]
    output: str
    recipe: Recipe = field(default_factory=Recipe)
    tuning: dict[str, Any] = field(default_factory=dict)
    workers: int | None = None
    memory: str | int = DEFAULT_MEMORY
    to_group: str | None = None
    overwrite: bool = False
    append: bool = False
    sync: bool = False
    resume: bool = False
    like: str | None = None
    on_error: str = "stop"
    shuffle: bool = False
    seed: int | None = None
    dry_run: bool = False
    part: tuple[int, int] | None = None
    scheduler: str | None = None
    trust_pickle: bool = False
    #: Open stores that are the sources, in place of files.
    views: tuple[Store, ...] = ()

    @classmethod
    def parse(cls, sources: Sources, output: Path, flags: Mapping[str, Any]) -> Options:
        if unknown := flags.keys() - _KEYWORDS:
            raise UsageError(_no_such_option(min(unknown)))
        flags = {name: _checked(name, value) for name, value in flags.items() if value is not None}
        given = {each.name: flags[each.name] for each in fields(cls) if each.name in flags}
        if "part" in given:
            given["part"] = _parse_part(given["part"])
        alone = isinstance(sources, str) or not isinstance(sources, Iterable) or _is_store(sources)
        items: list[Any] = [sources] if alone else list(cast(Iterable[Any], sources))
        if views := tuple(filter(_is_store, items)):
            if len(views) < len(items):
                raise UsageError("the sources must be all paths or all open stores; open the files too")
            given["views"], items = views, []
        asked = {name: flags[name] for name in vars(Tuning()) if name in flags}
        paths = tuple(as_path(item, "a source (h5pack.Writer takes arrays)") for item in items)
        return cls(paths, as_path(output, "the output"), Recipe.parse(flags), asked, **given)

    def __post_init__(self) -> None:
        choose_tuning(None, **self.tuning)
        if not (self.sources or self.views):
            raise UsageError("no sources were given")
        if self.output in ("", "-"):
            raise UsageError("an HDF5 file cannot be written to a pipe; give -o a file name")
        suffix = os.path.splitext(redact(self.output))[1].lower()
        if suffix in PARQUET_SUFFIXES + ARROW_SUFFIXES and not (
            os.path.isfile(self.output) and is_hdf5(self.output)
        ):
            raise UsageError(
                f"{redact(self.output)} would be an HDF5 file, whatever its name; give -o a name such as "
                f"train.h5, from which `h5pack export train.h5 -o train{suffix}` makes that"
            )
        if self.on_error not in ("stop", "skip-row", "skip-file"):
            raise UsageError(f"--on-error takes stop, skip-row or skip-file; not {self.on_error!r}")
        given = {**vars(self), **vars(self.recipe)}
        for one, other, reason in _CLASHES:
            if given[one] and given[other]:
                raise UsageError(f"{flag_of(one)} and {flag_of(other)} exclude each other: {reason}")
        if self.views and (self.sync or self.part or self.scheduler):
            raise UsageError("sync, part and scheduler need sources that are files, and not open stores")
        if self.seed is not None and not (self.shuffle or self.recipe.sample_files):
            raise UsageError("--seed has no effect without --shuffle (or convert's --sample-files)")
        if self.recipe.attach and self.on_error == "skip-file":
            raise UsageError(
                "--attach needs the rows of every file, so it excludes --on-error skip-file; "
                "leave a bad pair out with --exclude"
            )
        for flag, needs in {"on": ["labels"], "pair": ["attach"], "unmatched": ["labels", "attach"]}.items():
            if given[flag] is not None and not any(map(given.get, needs)):
                raise UsageError(f"--{flag} has no effect without --{' or --'.join(needs)}")

    @property
    def shuffle_seed(self) -> int | None:
        """The seed by which rows are shuffled, if they are."""
        return (self.seed or 0) if self.shuffle else None


#: Each keyword of `convert`, with the annotation of the attribute that it sets.
_KEYWORDS = dict.fromkeys(LAYOUTS, "bool") | {
    each.name: str(each.type).removesuffix(" | None")
    for each in (*fields(Options), *fields(Recipe), *fields(Tuning))
    if each.name not in ("sources", "output", "recipe", "tuning", "views", "layout")
}


def choose_tuning(model: Tuning | None, *, fixed: bool = False, **asked: Any) -> Tuning:
    """The ``model`` store's tuning, or the default, changed by the flags. ``fixed`` refuses a change."""
    tuning = replace(model or Tuning(), **{name: value for name, value in asked.items() if value is not None})
    if fixed and model is not None:
        for name, value in vars(model).items():
            if getattr(tuning, name) != value:
                flag = "--no-checksum" if name == "checksum" else flag_of(name)
                raise UsageError(
                    f"the store has {name}={value}, which an append cannot change; leave {flag} out"
                )
    return tuning


def _no_such_option(name: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, list(_KEYWORDS), 1)
    return f"no such option: {name}" + (f"; did you mean {close[0]}?" if close else "")


def _checked(name: str, value: Any) -> Any:
    """A keyword's value, if it has a type that its flag could have."""
    if name in _PATHS:
        return as_path(value, f"{name}=")
    kind = _KEYWORDS[name]
    if kind == "int" or (kind == "int | str" and not isinstance(value, str)):
        if not isinstance(value, Real) or value % 1:
            raise UsageError(f"{name}= takes a whole number, not {quote(value)}")
        return math.floor(value)
    if kind == "bool" and isinstance(value, str | bytes | list | tuple | dict):
        raise UsageError(f"{name}= takes True or False, not {quote(value)}")
    if name == "transform" and not (isinstance(value, str) or callable(value)):
        raise UsageError(f"transform= takes a function, or MODULE_OR_FILE:FUNC; not {quote(value)}")
    if kind == "str" and not isinstance(value, str):
        raise UsageError(f"{name}= takes a string, not {quote(value)}")
    return value


def _is_store(source: object) -> bool:
    module = sys.modules.get("h5pack.reading.store")
    return module is not None and isinstance(source, module.Store)


def _parse_part(part: str | tuple[int, int]) -> tuple[int, int]:
    match = re.fullmatch(
        r"(\d+)/(\d+)", "/".join(map(str, part)) if isinstance(part, tuple | list) else str(part)
    )
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--part takes I/N with I from 0 to N-1, such as 0/8; not {part!r}")
    return int(match[1]), int(match[2])
