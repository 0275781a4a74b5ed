"""Putting the page together. Jinja escapes all text, and is imported only with this module."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from h5pack.errors import H5packError, StoreError
from h5pack.reading.blocks import schema_of
from h5pack.reading.display import describe_fields
from h5pack.reading.named_columns import NamedColumns
from h5pack.reading.page.findings import MIN_ROWS, Finding, find_faults
from h5pack.reading.page.profile import Profile
from h5pack.reading.page.sampling import Budget
from h5pack.reading.page.sections import Section, field_sections, sheets, source_cards
from h5pack.reading.scanning import row_bytes
from h5pack.reading.store import Store
from h5pack.reading.view import View
from h5pack.schema import LABEL_NAME
from h5pack.units import MIB, count, format_size


class Limits(NamedTuple):
    """What sampling may spend, and how many fields, and columns of each, get a chart."""

    nbytes: int
    seconds: float
    fields: int
    columns: int


FILE, NOTEBOOK = Limits(64 * MIB, 4, 200, 500), Limits(16 * MIB, 1.5, 30, 24)


class Page(NamedTuple):
    html: str
    #: What was read, in a sentence.
    basis: str
    findings: list[Finding]


def _spell_out(value: Any) -> Any:
    """Control characters could hide or reorder text, and lone surrogates are not UTF-8."""
    if type(value) is not str or value.isprintable():
        return value
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in value)


_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("h5pack.reading", "page"), autoescape=True, finalize=_spell_out
)
_PAGES.trim_blocks = _PAGES.lstrip_blocks = True
_PAGES.filters.update(size=format_size, counted=count, commas="{:,}".format)


def notebook_html(view: View, names: Sequence[str]) -> str | None:
    """None for a store that is closed or damaged, so that the notebook shows its text."""
    try:
        return render(view, names, NOTEBOOK).html
    except H5packError:
        return None


def render(view: View, names: Sequence[str], limits: Limits, everything: bool = False, **extra: Any) -> Page:
    """A part of a page or, with a ``title``, a whole one. ``extra`` is what only `info` knows."""
    profiles, notes = _measure(view, names, limits, everything)
    findings = find_faults([each for each in profiles if len(each.rows)])
    sections = list(field_sections(profiles, findings, limits.columns))
    # Sources and pictures have time of their own, so that slow fields do not crowd them out.
    budget = Budget(limits.nbytes, time.monotonic() + limits.seconds / 2)
    sections.append(Section("Rows by source", "large", source_cards(view, budget.share(3), everything)))
    bases = [each.basis if len(each.rows) else each.lengths_basis for each in profiles]
    sampled = any("sampled" in each for each in [*bases, *(card.note for card in sections[-1].cards)])
    basis = f"Figures are from {'a seeded sample, spread over ' * sampled}all {count(view.rows, 'row')}."
    basis = basis if view.rows else "There are no rows."
    sizes = {name: row_bytes(view, [name]) * view.rows for name in names}
    shown = names[: limits.fields]
    html = _PAGES.get_template("page.html").render(
        view=view,
        basis=basis,
        labelled=any(LABEL_NAME.fullmatch(each.field.name) and not each.field.row_shape for each in profiles),
        sampled=sampled,
        notes=notes,
        findings=findings,
        min_rows=MIN_ROWS,
        sizes=sizes,
        fields=list(zip(shown, describe_fields(view, shown, len(shown)), strict=True)),
        sheets=list(sheets(profiles, budget)),
        sections=[each for each in sections if each.cards],
        manifests=[member.manifest for member in view.files.members if member.manifest],
        **extra,
    )
    return Page(html, basis, findings)


def _measure(
    view: View, names: Sequence[str], limits: Limits, everything: bool
) -> tuple[list[Profile], list[str]]:
    """The fields that could be measured, and notes on any others."""
    profiles, notes = [], []
    for name in names[: limits.fields] if view.rows else ():
        store = Store(NamedColumns(view, [name]))
        try:
            profiles += [Profile(view, name, store, part, everything) for part in schema_of(store)]
        except StoreError as error:
            notes.append(f"{error}.")
    budget, done = Budget(limits.nbytes, time.monotonic() + limits.seconds), set[Profile]()
    # The small fields go first, and leave what they do not need to the large ones.
    for each in sorted(profiles[: limits.fields], key=lambda each: row_bytes(view, [each.name])):
        if not everything and budget.seconds < -limits.seconds:
            break
        try:
            budget.nbytes -= each.measure(budget.share(len(profiles) - len(done)))
        except H5packError as error:
            if not isinstance(error.__cause__, ImportError):
                raise
            notes.append(f"The values of “{each.name}” are not measured: {error}")
        done.add(each)
    if left_out := len(names[limits.fields :]) + len(profiles) - len(done):
        advice = "a notebook shows any with h5pack.open(path, fields=[...])"
        notes.append(f"The charts and findings leave out {count(left_out, 'field')}; {advice}.")
    return [each for each in profiles if each in done], notes
