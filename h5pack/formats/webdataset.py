"""WebDataset's archives of samples, in which ``s0.input.npy`` and ``s0.cls`` are two fields of one row."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from h5pack.casting import with_gaps
from h5pack.errors import DataError, quote
from h5pack.files.archives import archive_kind, list_archive
from h5pack.files.filters import Filters
from h5pack.files.names import stem
from h5pack.files.samples import find_samples
from h5pack.files.source import Source, Stream
from h5pack.formats.media import check_file
from h5pack.formats.objects.keyed import KEY_NAME
from h5pack.formats.objects.records import Records, flatten, records_table
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import HEAD_BYTES, MEDIA_SUFFIXES, SUFFIXES, read_jobs
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.schema import Field, Media, join_values, unique_names

_INTEGERS = (".cls", ".cls2", ".class", ".count", ".id", ".index", ".inx")
_TEXTS = (".txt", ".text", ".transcript")
_OBJECTS = {suffix: name for suffix, name in SUFFIXES.items() if name in ("npy", "npz", "pickle")} | {
    ".pyd": "pickle"
}
# What a member takes as Python objects, however few its bytes.
_MEMBER_BYTES = 1024

# A sample's key, and its members by their endings, with their bytes in memory.
_Sample = tuple[str, dict[str, Source]]


def read_webdataset(
    source: Source, stream: Stream, options: ReadOptions, rules: Rules | None
) -> Iterator[Job]:
    kind = archive_kind(stream.peek(HEAD_BYTES))
    contents = list_archive(source, kind) if kind else None
    members = {name: member for name, member in contents.members.items() if member} if contents else {}
    root, start = source.path + "/", len(source.path) - 1
    chosen = Filters(options.include, options.exclude), Filters((), options.exclude)
    # --include may have chosen the archive by a folder above it, and then says nothing of its members.
    names = next(filter(None, ([n for n in members if each.allows(root + n, start)] for each in chosen)), [])
    if contents is None or (samples := find_samples(names)) is None:
        raise DataError("this archive holds no samples, and cannot be opened here; unpack it first")
    if options.stacks:
        raise DataError(f"its samples are rows already, of any lengths; leave --{options.layout} out")

    # A field is named for the commonest ending in the first archive, which need not be the commonest here.
    endings = tuple(_renamed(samples.endings, rules.names if rules else ()))
    table = partial(_table, endings, options, rules)
    left_out = dict.fromkeys(samples.others, "they are part of no sample")
    block: list[_Sample] = []
    nbytes = 0
    for number, (key, parts) in enumerate(samples.members.items(), 1):
        held = {
            ending: _held(contents.home.source(root + name, *members[name]))
            for ending, name in zip(_renamed(parts, endings), parts.values(), strict=True)
        }
        block.append((key, held))
        nbytes += sum(part.size + _MEMBER_BYTES for part in held.values())
        if (is_last := number == len(samples.members)) or nbytes >= BLOCK_BYTES:
            yield Job(partial(table, block, left_out, is_last), 3 * nbytes)
            block, nbytes, left_out = [], 0, {}


def _renamed(endings: Collection[str], usual: Collection[str]) -> list[str]:
    """The endings, with a ``png`` standing in for a usual ``jpg`` that is absent, and likewise for sound."""
    absent = {_role(ending): ending for ending in usual if ending not in endings}
    return [ending if ending in usual else absent.pop(_role(ending), ending) for ending in endings]


def _role(ending: str) -> tuple[str, str]:
    """``("left", "image")`` for ``left.png`` and ``left.JPG`` alike."""
    name, _, last = ending.rpartition(".")
    return name, MEDIA_SUFFIXES.get(f".{last.lower()}", f".{last}")


def _held(member: Source) -> Source:
    return Source(member.path, member.size, member.mtime_ns, member.read_bytes())


def _table(
    endings: tuple[str, ...],
    options: ReadOptions,
    rules: Rules | None,
    block: list[_Sample],
    left_out: dict[str, str],
    is_last: bool,
) -> Table:
    """A row for each sample. Every column is a field of its own."""
    records, skipped, media = [], [], dict[str, dict[int, Media]]()
    for row, (key, members) in enumerate(block):
        try:
            record = _record(key, members, endings, options)
            own = {name: value for name, value in record.items() if isinstance(value, Media)}
            records.append(flatten(record | {name: value.values for name, value in own.items()}))
            for name, value in own.items():
                media.setdefault(name, {})[len(records) - 1] = value
        except DataError as error:
            error.row = row
            skipped.append(options.skip_row(error, "samples"))
    names = set(rules.names if rules else ()).union(*records)
    table = records_table(Records(records, names), options, rules)
    for name, files in media.items():
        found, present = join_values([*files.values()]), np.isin(np.arange(len(records)), [*files])
        table.others[table.names.index(name)] = with_gaps(Field.of(name, found), found, present)
    return replace(table, skipped=skipped, contents={**table.contents, **left_out}, ends_object=is_last)


def _record(
    key: str, members: dict[str, Source], endings: tuple[str, ...], options: ReadOptions
) -> dict[str, Any]:
    """A sample's values by name: ``input`` for the ending ``input.npy``, and ``cls`` for ``cls``."""
    if missing := [ending for ending in endings if ending not in members]:
        raise DataError(f"the sample {quote(key)} lacks its {quote(missing[0])}, which the others have")
    ordered = [*endings, *sorted(members.keys() - endings)]
    names = unique_names((stem(ending) for ending in ordered), taken=[KEY_NAME])
    declared = options.declared(tuple(names))
    record: dict[str, Any] = {KEY_NAME: key}
    for position, (name, ending) in enumerate(zip(names, ordered, strict=True)):
        try:
            member = members[ending]
            if position not in declared and (kind := MEDIA_SUFFIXES.get(member.suffix)):
                record[name] = check_file(member.read_bytes(), kind)
            else:
                record[name] = None if declared.get(position, "") is None else _decode(member, options)
        except (ValueError, RecursionError) as error:
            reason = error.problem if isinstance(error, DataError) else error
            raise DataError(f"{quote(f'{key}.{ending}')} cannot be read ({reason})") from None
    return record


def _decode(member: Source, options: ReadOptions) -> Any:
    """A member's value, by its extension. One of no known kind, such as a video, stays as its bytes."""
    suffix = member.suffix
    with member.open(decompress=not member.path.lower().endswith(suffix)) as stream:
        if suffix in _OBJECTS:
            whole = ReadOptions(layout="stack", trust_pickle=options.trust_pickle)
            return _only_row([job.run() for job in read_jobs(member, stream, _OBJECTS[suffix], whole, None)])
        data = stream.read()
    if suffix == ".json":
        return json.loads(data)
    if suffix in _INTEGERS:
        return int(data)
    return data.decode("utf-8-sig") if suffix in _TEXTS else np.frombuffer(data, np.uint8)


def _only_row(tables: list[Table]) -> Any:
    """The array or dict that a member holds. A table gives a list for each column."""
    if len(tables) != 1:
        raise DataError(f"it holds {len(tables)} objects, and not one")
    [table] = tables
    values = {}
    for position, name in enumerate(table.names):
        column = table.column(position)
        rows = column if isinstance(column, np.ndarray) else column.tolist()
        values[name] = rows[0] if table.one_row else rows
    return values["data"] if table.names == ("data",) else values
