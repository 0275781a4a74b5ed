"""``info --html``: the page of a store or of any HDF5 file, and the file that it is written to."""

from __future__ import annotations

import os

from h5pack.errors import StoreError, UsageError
from h5pack.files.urls import is_url, redact
from h5pack.reading.opening import expand
from h5pack.reading.opening import open as open_store
from h5pack.reading.page.render import FILE, Page, render
from h5pack.reports.export import whole_file
from h5pack.reports.info import describe, storage_facts
from h5pack.text_tables import one_line
from h5pack.units import count

_MARK = b'<meta name="generator" content="h5pack">'
_SKIPPED = 20


def make_page(path: str, group: str | None, *, stats: bool) -> Page:
    """From a sample or, with ``stats``, from all rows. Stores that ``group`` matches are joined."""
    with open_store(path, group=group, cache=stats) as store:
        view, members = store._view, store._view.files.members
        extra = {
            "title": view.describe(),
            "file_bytes": sum(file.size for file in {each.file for each in members}),
        }
        if len(members) == 1 and members[0].manifest:
            [record] = describe(
                expand(path)[0], members[0].path, stats=False, complete=False, listed=_SKIPPED
            )
            stored = {field["name"]: field["stored_bytes"] for field in record["fields"]}
            extra |= {"stored": stored, "skipped": record["skipped"], "facts": storage_facts(record)}
        return render(view, store.fields, FILE, stats, **extra)


def write_page(path: str, group: str | None, output: str, *, stats: bool) -> str:
    """Write the page whole or not at all, over no file but an earlier page. Gives a report of it."""
    if is_url(output) or not output.lower().endswith((".html", ".htm")):
        raise UsageError(
            f"--html takes a local name that ends in .html, or - for stdout, not {redact(output)}"
        )
    with whole_file(output, [path], overwrite=True) as file:
        if os.path.exists(output):
            with open(output, "rb") as old:
                if (start := old.read(256)) and _MARK not in start:
                    raise StoreError(
                        f"{output} is no page that h5pack wrote; delete it, or give another name"
                    )
        page = make_page(path, group, stats=stats)
        file.write(page.html.encode())
    lines = [f"{output}: {count(len(page.findings), 'finding')}. {page.basis}"]
    return "\n".join(lines + [f"  {one_line(found.title)}" for found in page.findings])
