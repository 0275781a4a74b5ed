"""The options that decide what is stored. A store records them, for ``--like`` and ``--append``."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np

from h5pack.bfloat16 import BFLOAT16, type_name
from h5pack.errors import UsageError, quote
from h5pack.files.urls import redact
from h5pack.formats.options import MEDIA_TARGETS, Layout, Target
from h5pack.formats.registry import FORMATS
from h5pack.schema import DType, Field, field_names
from h5pack.storage.existing import Existing
from h5pack.storage.format import TIME_UNITS
from h5pack.system import shell_word, spell

Pairs: TypeAlias = tuple[tuple[str, str], ...]
Function: TypeAlias = Callable[[dict[str, Any], str], Mapping[str, Any]]

_PAIRS = {
    "field": "NAME=COLS",
    "shape": "NAME=DIMS",
    "dtype": "[NAMES=]TYPE",
    "attach": "NAME=SOURCE",
    "path_field": "NAME=REGEX",
    "categories": "NAME=A,B,C or NAME=@FILE",
}
LAYOUTS = ("stack", "concat", "ragged")
_DELIMITER_NAMES = {"\\t": "\t", "tab": "\t", "space": " "}

# These name or choose files, or code, so --append and --like do not take them from the store.
_NOT_INHERITED = {"attach", "labels", "transform", "root", "include", "exclude", "sample_files", "max_rows"}


@dataclass(frozen=True)
class Recipe:
    """Each attribute is the flag of its name. ``layout`` is --stack, --concat or --ragged."""

    field: Pairs = ()
    drop: tuple[str, ...] = ()
    shape: Pairs = ()
    dtype: Pairs = ()
    layout: Layout = "auto"
    attach: Pairs = ()
    sample_key: str | None = None
    labels: str | None = None
    on: str | None = None
    pair: str | None = None
    unmatched: str | None = None
    path_field: Pairs = ()
    transform: str | Function | None = None
    root: str | None = None

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    na: tuple[str, ...] = ()
    date_format: str | None = None
    pad_rows: bool = False
    from_group: str | None = None
    axis: int | str | None = None
    rows_like: str | None = None
    repeat: tuple[str, ...] = ()
    attr: tuple[str, ...] = ()
    header_rows: int | None = None
    names: tuple[str, ...] = ()
    quote: str | None = None
    keyed: bool = False
    sparse: str | None = None
    categorize: bool = False
    categories: tuple[tuple[str, tuple[str, ...]], ...] = ()
    share_codes: tuple[tuple[str, ...], ...] = ()
    pad_columns: bool = False
    sample_files: int | None = None
    max_rows: int | None = None

    @classmethod
    def parse(cls, flags: Mapping[str, Any]) -> Recipe:
        """From keywords, or from what `to_json` gave. Keywords that are not a recipe's are passed over."""
        given = {}
        for name in (each.name for each in fields(cls) if flags.get(each.name) is not None):
            try:
                given[name] = _parsed(name, flags[name])
            except UsageError:
                raise
            except (TypeError, ValueError):
                raise UsageError(
                    f"{name}= takes what {flag_of(name)} does, not {quote(flags[name])}"
                ) from None
        layouts = [name for name in LAYOUTS if flags.get(name)]
        if len(layouts) > 1:
            raise UsageError(f"--{layouts[0]} and --{layouts[1]} exclude each other")
        return cls(**{**given, **({"layout": layouts[0]} if layouts else {})})

    @classmethod
    def of_store(cls, store: Existing) -> Recipe:
        """The recipe of a store's last run. It is blank if the rows came from Python."""
        return cls.parse(store.manifest.runs[-1].recipe if store.manifest and store.manifest.runs else {})

    def __post_init__(self) -> None:
        made = [name for name, _ in (*self.field, *self.attach, *self.path_field)]
        for name, safe in zip(made, field_names(made), strict=True):
            if name != safe:
                raise UsageError(f"{name!r} cannot name a field: it is given twice, or HDF5 cannot hold it")
        if self.sample_key is not None:
            _check_capture(self.sample_key, "--sample-key")
            if self.layout == "concat":
                raise UsageError("--sample-key stacks files into one row, so it excludes --concat")
        if self.pair not in (None, "position"):
            _check_capture(str(self.pair), "--pair")
        if self.unmatched not in (None, "stop", "missing", "drop"):
            raise UsageError(f"--unmatched takes stop, missing or drop; not {self.unmatched!r}")
        if self.on is not None and self.stacks:
            raise UsageError("--on joins labels to the rows of tables, which are lost when files are stacked")
        for _, pattern in self.path_field:
            _check_capture(pattern, "--path-field")
        for flag, number in (("--sample-files", self.sample_files), ("--max-rows", self.max_rows)):
            if number is not None and number < 1:
                raise UsageError(f"{flag} must be at least 1, not {number}")
        self._check_reading()
        _ = self.targets, self.shapes  # parsing them checks --dtype and --shape

    def _check_reading(self) -> None:
        if self.format not in (None, *FORMATS):
            raise UsageError(f"--format takes one of {', '.join(FORMATS)}; not {self.format!r}")
        if self.delimiter is not None and (not self.delimiter or set(self.delimiter) & set('"\r\n')):
            raise UsageError(
                f"--delimiter takes characters such as ; or ::, or tab or space; not {self.delimiter!r}"
            )
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"--decimal takes . or , and not {self.decimal!r}")
        if self.sparse not in (None, "csr", "csc"):
            raise UsageError(f"--sparse takes csr or csc; not {self.sparse!r}")
        if (self.skip_rows or 0) < 0:
            raise UsageError(f"--skip-rows cannot be negative, as {self.skip_rows} is")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f"--encoding {self.encoding!r} is not known; try utf-8, utf-16 or cp1252"
            ) from None

    @cached_property
    def targets(self) -> list[tuple[str, Target]]:
        """Each ``--dtype``: its NAMES (empty if there were none) and its type."""
        targets = [(names, parse_target(target)) for names, target in self.dtype]
        for names, target in targets:
            if not names and (isinstance(target, str) or target.kind in "Mm"):
                raise UsageError(f"--dtype {target} needs a field or column: write --dtype NAME={target}")
        coded = [*dict(self.categories), *(name for group in self.share_codes for name in group)]
        return [*targets, *((name, "category") for name in coded)]

    @cached_property
    def media_types(self) -> Pairs:
        """Each ``--dtype`` that makes images or sound."""
        return tuple((names, target) for names, target in self.dtype if target in MEDIA_TARGETS)

    @cached_property
    def default_target(self) -> Target | None:
        return dict(self.targets).get("")

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for name, text in self.shape:
            sides = [
                side.strip() for side in re.split("[,x]", text.strip("()").rstrip(",")) if text.strip("()")
            ]
            if not all(re.fullmatch(r"-1|[1-9][0-9]*", side) for side in sides) or sides.count("-1") > 1:
                raise UsageError(f"--shape takes sides such as {name}=28,28 or {name}=-1; not {text!r}")
            shapes[name] = tuple(map(int, sides))
        return shapes

    @property
    def stacks(self) -> bool:
        return self.layout in ("stack", "ragged") or self.sample_key is not None

    @property
    def needs_partners(self) -> bool:
        """Whether a row or file without a label or an attached file stops the job."""
        return self.unmatched in (None, "stop")

    @property
    def key_column(self) -> str | None:
        """The column by which labels are joined to rows."""
        return self.on if self.labels else None

    def column_of(self, field: Field) -> str:
        """The source's name for a field that was made of one column."""
        return dict(self.field).get(field.name, field.original or field.name)

    def inheriting(self, older: Recipe) -> Recipe:
        """This recipe, with an older one's choice wherever it makes none."""
        unset = {
            each.name for each in fields(self) if getattr(self, each.name) == each.default
        } - _NOT_INHERITED
        if older.format != "bytes":  # only this format decides what a row is, so only it is inherited
            unset.discard("format")
        return replace(self, **{name: getattr(older, name) for name in unset})

    def to_json(self) -> dict[str, Any]:
        """Only what was set. A transform is recorded by name, and a recorded one is never run."""
        record = {each.name: getattr(self, each.name) for each in fields(self)}
        if callable(self.transform):
            record["transform"] = getattr(self.transform, "__qualname__", type(self.transform).__name__)
        record["labels"] = self.labels and redact(self.labels)
        record["attach"] = tuple((name, redact(source)) for name, source in self.attach)
        return {each.name: record[each.name] for each in fields(self) if record[each.name] != each.default}


def _parsed(name: str, value: Any) -> Any:
    """An option in the one form that a recipe keeps, from any that a caller may give."""
    match name:
        case "categories":
            return _categories(value)
        case "share_codes":
            return _groups(value)
        case "drop" | "na" | "include" | "exclude":
            return tuple(map(str, _several(value)))
        case "transform" if isinstance(value, str):
            where, colon, function = value.rpartition(":")
            return spell(where) + colon + function if "/" in spell(where) else value
        case "names":
            return tuple(
                str(each).strip() for each in (value.split(",") if isinstance(value, str) else value)
            )
        case "attr" | "repeat":
            return tuple(part.strip() for each in _several(value) for part in str(each).split(","))
        case "axis" if isinstance(value, str) and value.removeprefix("-").isdecimal():
            return int(value)
        case "delimiter":
            return _DELIMITER_NAMES.get(value, value)
    return parse_pairs(value, name) if name in _PAIRS else value


def flag_of(name: str) -> str:
    """How the command line spells an option."""
    return "--stack, --concat or --ragged" if name == "layout" else f"--{name.replace('_', '-')}"


def as_path(value: Any, what: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{what} must be a path, not {type(value).__name__}")
    return spell(str(os.fspath(value)))


def parse_target(name: Any) -> Target:
    if isinstance(name, str) and name in ("text", "category", "datetime", *MEDIA_TARGETS):
        return cast(Target, name)
    if type_name(name) in ("bfloat16", "torch.bfloat16"):
        return BFLOAT16
    try:
        dtype: DType = np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind in "biufc" or (
        dtype.kind in "Mm" and np.datetime_data(dtype) in [(u, 1) for u in TIME_UNITS]
    ):
        return dtype.newbyteorder("=")
    raise UsageError(
        "--dtype takes a NumPy type such as float32, or bfloat16, text, category, datetime, "
        f"{', '.join(MEDIA_TARGETS)}; not {name!r}"
    )


def _categories(value: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """From ``"kind=a,b"``, ``"kind=@FILE"``, ``{"kind": ["a", "b"]}`` or a list of these, or of pairs."""
    found = []
    for item in value.items() if isinstance(value, Mapping) else _several(value):
        field, given = item if isinstance(item, list | tuple) else parse_pairs(item, "categories")[0]
        if isinstance(given, str) and given.startswith("@"):
            try:
                with open(spell(given[1:]), encoding="utf-8-sig") as file:
                    given = [line for line in file.read().splitlines() if line]
            except (OSError, UnicodeError) as error:
                reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                raise UsageError(f"--categories {field}: {given[1:]} cannot be read: {reason}") from None
        names = tuple(given.split(",") if isinstance(given, str) else map(str, given))
        if not names or "" in names or len(set(names)) < len(names):
            raise UsageError(f"--categories {field} needs names that differ and are not empty")
        found.append((str(field), names))
    return tuple(found)


def _groups(value: Any) -> tuple[tuple[str, ...], ...]:
    """From ``"a,b"`` or ``["a", "b"]``, or a list of these."""
    items = _several(value)
    if all(isinstance(item, str) and "," not in item for item in items):
        items = [items] if items else []
    groups = tuple(tuple(map(str, item.split(",") if isinstance(item, str) else item)) for item in items)
    names = [name for group in groups for name in group]
    if any(len(group) < 2 for group in groups) or len(set(names)) < len(names):
        raise UsageError("--share-codes takes two or more fields, such as hist,item, and each only once")
    return groups


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def parse_pairs(value: Any, name: str) -> Pairs:
    """From ``"a=b"``, ``{"a": "b"}`` or a list of either, or of pairs."""
    pairs = []
    for item in value.items() if isinstance(value, Mapping) else _several(value):
        if isinstance(item, list | tuple):
            key, text = item
        elif name == "dtype":
            key, _, text = item.rpartition("=") if isinstance(item, str) else ("", "", item)
        else:
            key, _, text = str(item).partition("=")
            if not key or not text:
                raise UsageError(f"{flag_of(name)} takes {_PAIRS[name]}, not {item!r}")
        if name == "attach":
            text = as_path(text, "a source of attach= (h5pack.attach takes arrays)")
        text = type_name(parse_target(text)) if name == "dtype" else text
        pairs.append((str(key), ",".join(map(str, _several(text)))))
    return tuple(pairs)


def _check_capture(pattern: str, flag: str) -> None:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        remedy = "; write / between folders" if "bad escape" in error.msg else ""
        raise UsageError(
            f"{flag} {shell_word(pattern)} is not a regular expression: {error}{remedy}"
        ) from None
    if not groups:
        raise UsageError(
            f"{flag} {shell_word(pattern)} captures nothing; put the part to keep in parentheses"
        )
