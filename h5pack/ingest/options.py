"""Everything that a conversion was asked, checked before any work starts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from h5pack.errors import UsageError
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.tuning import choose_tuning
from h5pack.parallel import DEFAULT_MEMORY
from h5pack.storage.chunking import Tuning

Path: TypeAlias = "str | os.PathLike[str]"

_LAYOUTS = {"stack", "concat", "ragged"}
_CLASHES = (
    ("shuffle", "append", "a shuffled store cannot grow"),
    ("shuffle", "part", "shuffle the whole with `h5pack merge --shuffle`"),
    ("part", "append", "a part is a store of its own"),
    (
        "append",
        "scheduler",
        "convert the new sources on the cluster, then join the stores with `h5pack merge`",
    ),
    ("part", "scheduler", "the cluster makes its own parts"),
    ("overwrite", "append", "choose one"),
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
    resume: bool = False
    like: str | None = None
    on_error: str = "stop"
    shuffle: bool = False
    seed: int | None = None
    dry_run: bool = False
    part: tuple[int, int] | None = None
    scheduler: str | None = None
    trust_pickle: bool = False

    @classmethod
    def parse(cls, sources: Path | Iterable[Path], output: Path, flags: Mapping[str, Any]) -> Options:
        own = {each.name for each in fields(cls)} - {"sources", "output", "recipe", "tuning"}
        tuning = vars(Tuning()).keys()
        recipe = {each.name for each in fields(Recipe)} - {"layout"} | _LAYOUTS
        if unknown := flags.keys() - own - tuning - recipe:
            raise UsageError(f"no such option: {', '.join(sorted(unknown))}")
        given = {name: flags[name] for name in own if flags.get(name) is not None}
        if "part" in given:
            given["part"] = _parse_part(given["part"])
        if "like" in given:
            given["like"] = os.fspath(given["like"])
        paths = [sources] if isinstance(sources, str | os.PathLike) else sources
        asked = {name: flags[name] for name in tuning if flags.get(name) is not None}
        return cls(
            tuple(os.fspath(path) for path in paths), os.fspath(output), Recipe.parse(flags), asked, **given
        )

    def __post_init__(self) -> None:
        choose_tuning(None, **self.tuning)
        if not self.sources:
            raise UsageError("no sources were given")
        if self.output in ("", "-"):
            raise UsageError("an HDF5 file cannot be written to a pipe; give -o a file name")
        if self.on_error not in ("stop", "skip-row", "skip-file"):
            raise UsageError(f"--on-error takes stop, skip-row or skip-file; not {self.on_error!r}")
        for one, other, reason in _CLASHES:
            if getattr(self, one) and getattr(self, other):
                raise UsageError(f"--{one} and --{other} exclude each other: {reason}")
        if self.seed is not None and not self.shuffle:
            raise UsageError("--seed has no effect without --shuffle")
        if self.recipe.attach and self.on_error == "skip-file":
            raise UsageError("--attach pairs rows by position, which --on-error skip-file would upset")


def _parse_part(part: str | tuple[int, int]) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", part if isinstance(part, str) else "/".join(map(str, part)))
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--part takes I/N with I from 0 to N-1, such as 0/8; not {part!r}")
    return int(match[1]), int(match[2])
