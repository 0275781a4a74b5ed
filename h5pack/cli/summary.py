"""The summary of a conversion, or of a dry run, as text."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import click

from h5pack.cli.terminal import say, show
from h5pack.units import count, format_duration, format_size

_SHOWN_FIELDS = 30
_SHOWN_COLUMNS = 5


def print_summary(summary: dict[str, Any], *, as_json: bool, quiet: bool) -> None:
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    elif summary.get("dry_run"):
        show("\n".join(_sync_plan(summary) if "sync" in summary else _plan(summary)))
    elif "attached" in summary and not quiet:
        names, rows = ", ".join(summary["attached"]), count(summary["rows"], "row")
        head = f"{summary['output']}: attached {names} to {rows}"
        say("\n".join([f"{head} in {format_duration(summary['seconds'])}", *_fields(summary, explain=False)]))
    elif "sync" in summary and not (quiet or any(summary["sync"].values()) or summary["rows_added"]):
        say(f"{summary['output']}: {count(summary['rows'], 'row')}, in step with its sources")
    elif not quiet:
        say("\n".join(_outcome(summary)))


def _outcome(summary: dict[str, Any]) -> Iterator[str]:
    rows = count(summary["rows"], "row")
    if summary["rows_added"] != summary["rows"]:
        rows += f", {summary['rows_added']:,} of them new,"
    yield (
        f"{summary['output']}: {rows} from {count(summary['files'], 'file')} in "
        f"{format_duration(summary['seconds'])}; "
        f"{format_size(summary['bytes'])}, compression {summary['compression']}"
    )
    yield from _fields(summary, explain=False)
    if summary["skipped_rows"] or summary["skipped_files"]:
        yield f"skipped: {count(summary['skipped_rows'], 'row')}, {count(summary['skipped_files'], 'file')}"
    yield from _decisions(summary)


def _sync_plan(summary: dict[str, Any]) -> Iterator[str]:
    yield f"{summary['output']}: {_changes(summary)}. Nothing was written."
    for verb, key in (("add", "added"), ("replace", "replaced"), ("drop", "dropped")):
        yield from (f"  {verb:<8}{path}" for path in summary["sync"][key])
    if reason := summary["sync"]["afresh"]:
        yield f"all sources would be read again: {reason}"


def _changes(summary: dict[str, Any]) -> str:
    added, replaced, dropped = (len(summary["sync"][key]) for key in ("added", "replaced", "dropped"))
    return f"{count(added, 'file')} new, {replaced:,} changed, {dropped:,} gone"


def _plan(summary: dict[str, Any]) -> Iterator[str]:
    size = f", {format_size(summary['source_bytes'])}" if summary["source_bytes"] else ""
    files = count(summary["files"], "file")
    yield f"{summary['output']} would be made from {files}{size}. Nothing was written."
    yield from _fields(summary, explain=True)
    yield from _decisions(summary)
    forecast = summary["forecast"]
    if forecast is None:
        return
    cache = summary["chunk_cache"]
    reason = "by default, room for the chunks of two rows or more"
    yield f"chunk cache: {format_size(cache['bytes'])}, {cache['slots']:,} slots: {reason}"
    memory = f"about {format_size(forecast['memory_bytes'])} of memory"
    if forecast["rows"] is None:
        yield f"forecast: {memory}; the length of a pipe is unknown"
    else:
        rows = ("" if forecast["exact"] else "about ") + count(forecast["rows"], "row")
        size, duration = format_size(forecast["bytes"]), format_duration(forecast["seconds"])
        yield f"forecast: {rows}, {size}, {duration}, {memory}"
    yield f"measured on the first {format_size(forecast['sample_bytes'])} of rows:"
    yield f"  {'--compression':<14}{'size':>10}{'ratio':>7}{'write':>13}{'random reads':>20}"
    for codec in forecast["codecs"]:
        size = "?" if codec["bytes"] is None else format_size(codec["bytes"])
        yield (
            f"  {codec['compression']:<14}{size:>10}"
            f"{codec['ratio']:>7.2f}{format_size(codec['write_bytes_per_second']):>11}/s"
            f"{codec['random_rows_per_second']:>13,.0f} rows/s"
        )


def _fields(summary: dict[str, Any], *, explain: bool) -> Iterator[str]:
    fields = summary["fields"][:_SHOWN_FIELDS]
    widths = [max((len(field[key]) for field in fields), default=0) for key in ("name", "description")]
    for field in fields:
        columns = field["columns"] or []
        names = (", ".join(columns[:_SHOWN_COLUMNS]) or str(field["attrs"].get("units", ""))).replace(
            "\n", " "
        )
        if len(columns) > _SHOWN_COLUMNS:
            names += ", ..."
        yield f"  {field['name']:<{widths[0]}}  {field['description']:<{widths[1]}}  {names}".rstrip()
        if explain:
            chunks = f"chunks {tuple(field['chunks'])}, {format_size(field['chunk_bytes'])}"
            yield f"  {'':<{widths[0]}}  {chunks}: {_why_chunks(field, summary)}"
    if len(summary["fields"]) > len(fields):
        yield f"  and {count(len(summary['fields']) - len(fields), 'more field')}"
    if constants := [f"{each['name']} {each['description']}" for each in summary["constants"]]:
        shown = ", ".join(constants[:_SHOWN_FIELDS] + ["..."] * (len(constants) > _SHOWN_FIELDS))
        yield f"constants, stored once: {shown}"


def _why_chunks(field: dict[str, Any], summary: dict[str, Any]) -> str:
    if field["tile"]:
        return f"rows lie in tiles of {tuple(field['tile'])}, for reading patches"
    if field["chunks"][1:] != field["row_shape"]:
        if summary["access"] == "patches":
            return "rows are cut into tiles, for reading patches"
        return "a row is over 1 MiB, so it is cut into equal contiguous pieces"
    if summary["access"] == "sequential":
        return "whole rows, as many as fit, for reading in order"
    if summary["compression"] == "none":
        return "few rows, as a first read checks a whole chunk"
    return "few rows, as each read decodes a whole chunk"


def _decisions(summary: dict[str, Any]) -> Iterator[str]:
    if summary["detected"]:
        yield f"detected: {summary['detected']}"
    if "sync" in summary:
        yield f"synced: {_changes(summary)}"
    elif summary["files_passed_over"]:
        yield f"passed over {count(summary['files_passed_over'], 'file')} that the store has already"
    yield from (
        f"note: {note}" for note in summary["notes"] if not note.startswith(("resuming", "starting afresh"))
    )
