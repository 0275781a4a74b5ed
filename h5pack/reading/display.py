"""How stores and fields show themselves, as text. Nothing is read from the file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from h5pack.errors import quote_some
from h5pack.reading.view import View
from h5pack.text_tables import table
from h5pack.units import count


def _heading(view: View) -> str:
    return f"{count(view.rows, 'row')}, {view.describe()}"


def describe_fields(view: View, names: Sequence[str], limit: int = 30) -> list[tuple[str, str, str]]:
    """The name, the type, and the columns or categories of each field."""
    lines = []
    for name in names[:limit]:
        field, frame = view.fields[name], view.frame(name)
        if field.kind in ("array", "datetime"):
            kind = replace(field, shape=frame + field.shape).describe()
        else:
            kind = f"{frame} of {field.describe()}" if frame else field.describe()
        labels, noun = (
            (view.files.categories[name], "name") if field.has_categories else (field.columns, "column")
        )
        detail = f"{count(len(labels), noun)}: {quote_some(labels, 4)}" if labels else ""
        lines.append((name if name.isprintable() else repr(name), kind, detail))
    if len(names) > limit:
        lines.append(("...", f"{len(names) - limit:,} more", ""))
    return lines


def store_text(view: View) -> str:
    lines = table(describe_fields(view, list(view.fields)))
    return "\n".join([f"<h5pack.Store: {_heading(view)}", *lines]) + ">"


def field_text(view: View, name: str) -> str:
    [(shown, kind, detail)] = describe_fields(view, [name])
    return f"<h5pack field {shown}: {kind}, {_heading(view)}{f'; {detail}' if detail else ''}>"
