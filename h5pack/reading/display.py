"""How stores and fields show themselves, in a terminal and in a notebook. Nothing is read from the file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from html import escape

from h5pack.errors import quote_some
from h5pack.reading.view import View
from h5pack.text_tables import table
from h5pack.units import count

_MAX_FIELDS = 30


def _heading(view: View) -> str:
    return f"{count(view.rows, 'row')}, {view.describe()}"


def _lines(view: View, names: Sequence[str]) -> list[tuple[str, str, str]]:
    """The name, the type, and the columns or categories of each field."""
    lines = []
    for name in names[:_MAX_FIELDS]:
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
    if len(names) > _MAX_FIELDS:
        lines.append(("...", f"{len(names) - _MAX_FIELDS:,} more", ""))
    return lines


def store_text(view: View) -> str:
    return "\n".join([f"<h5pack.Store: {_heading(view)}", *table(_lines(view, list(view.fields)))]) + ">"


def field_text(view: View, name: str) -> str:
    [(shown, kind, detail)] = _lines(view, [name])
    return f"<h5pack field {shown}: {kind}, {_heading(view)}{f'; {detail}' if detail else ''}>"


def as_html(view: View, names: Sequence[str]) -> str:
    cell = '<td style="text-align:left">{}</td>'
    rows = (f"<tr>{''.join(cell.format(escape(text)) for text in line)}</tr>" for line in _lines(view, names))
    return (
        f'<table><caption style="text-align:left">{escape(_heading(view))}</caption>'
        "<thead><tr><th>field</th><th>each row</th><th></th></tr></thead>"
        f"<tbody>{''.join(rows)}</tbody></table>"
    )
