"""Which charts and pictures the page shows, under which headings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from h5pack.reading.page import charts
from h5pack.reading.page.charts import BARS, Card, bar
from h5pack.reading.page.findings import Finding
from h5pack.reading.page.pictures import contact_sheet, mask_of
from h5pack.reading.page.profile import Profile
from h5pack.reading.page.sampling import Budget, draw, in_words
from h5pack.reading.sources import find_sources
from h5pack.reading.view import AllRows, View
from h5pack.schema import LABEL_NAME
from h5pack.units import count

_WIDE = 48
_FINE_BINS = 96
_SHEETS = 4


class Section(NamedTuple):
    """``size`` is how wide its cards are: small, large or full. ``lead`` goes above them."""

    title: str
    size: str
    cards: list[Card]
    note: str = ""
    lead: Card | None = None


def field_sections(profiles: list[Profile], findings: list[Finding], max_columns: int) -> Iterator[Section]:
    others, classes, times, lengths = (list[Card]() for _ in range(4))
    for each in profiles:
        field, summary, counts = each.field, each.summary, each.counts or {}
        faults = [found for found in findings if found.profile is each]
        few = field.kind == "text" or len(counts) <= BARS or LABEL_NAME.fullmatch(field.name)
        if counts and (field.has_categories or (few and 2 * len(counts) <= sum(counts.values()))):
            note = f"{count(sum(map(bool, counts.values())), 'value')} in {each.basis}"
            classes.append(Card(field.name, note, bars=charts.class_bars(counts), flagged=bool(faults)))
            if field.kind == "text":
                continue
        elif summary and summary.width:
            flagged = [column for found in faults for column in found.columns[:BARS]]
            columns = [*flagged * (summary.width > _WIDE), *range(min(summary.width, max_columns))]
            titles = {n: each.column_name(n) for n in list(dict.fromkeys(columns))[:max_columns]}
            is_time = field.dtype.kind == "M" and not field.row_shape
            alone = summary.width <= 4 and not field.columns
            # A sample is runs of rows, between which fine bins of time would show gaps.
            bins = _FINE_BINS if is_time and each.exact else 32
            cards = charts.histogram_cards(summary, titles, each.basis * alone, bins)
            for column, card in zip(titles, cards, strict=True):
                card.flagged = column in flagged
            if alone:
                (times if is_time else others).extend(cards)
            else:
                note = f"{len(cards):,} of " * (len(cards) < summary.width) + count(summary.width, "column")
                wide = summary.width > _WIDE and field.dtype.kind in "biuf"
                lead = charts.overview_card(summary) if wide else None
                yield Section(f"Columns of {field.name}", "small", cards, f"{note}, in {each.basis}", lead)
        if each.lengths:
            units = [f"axis {n}" for n in range(each.lengths.width)]
            if len(units) == 1:
                units = ["bytes" if field.kind == "text" else "frames" if field.encoding else "length"]
            elif field.encoding:
                units = ["height", "width"]
            titles = {n: f"{field.name}: {unit}" for n, unit in enumerate(units)}
            lengths += charts.histogram_cards(each.lengths, titles, each.lengths_basis)
    yield Section("Values", "small", others)
    yield Section("Lengths", "small", lengths)
    yield Section("Classes", "large", classes)
    yield Section("Missing values", "large", _missing(profiles))
    yield Section("Rows over time", "full", times)


def _missing(profiles: list[Profile]) -> list[Card]:
    """The columns that lack the greatest share of their values."""
    bars, columns, bases = [], 0, set()
    for each in profiles:
        missing, total, basis = each.gaps()
        columns += (found := int(np.count_nonzero(missing)))
        for n in np.argsort(-missing, kind="stable")[: min(found, BARS)]:
            bars.append(bar(each.column_name(n), missing[n], total[n], total[n]))
            bases.add(basis)
    bars = sorted(bars, key=lambda bar: -bar[2])[:BARS]
    foot = f"These {len(bars)} lack the most." * (columns > len(bars))
    note = bases.pop() if len(bases) == 1 else "sampled rows"
    return [Card(count(columns, "column"), note, bars=bars, foot=foot)] if bars else []


def source_cards(view: View, budget: Budget, everything: bool) -> list[Card]:
    if view.parts or not view.rows:
        return []
    origins, counts = view.files.origins, np.zeros(0, int)
    if isinstance(view, AllRows) and not origins.shuffled:
        firsts = view.segments()
        counts = np.bincount(origins.find(firsts)[0], np.diff(firsts, append=view.rows)).astype(int)
    else:
        sample = draw(view, "", 16, budget, lambda rows: next(find_sources(view, rows))[1])
        pieces: Any = find_sources(view, None) if everything else sample
        for _, sources in pieces:
            more = np.bincount(sources, minlength=len(counts))
            counts = more + np.pad(counts, (0, len(more) - len(counts)))
    used, total = np.flatnonzero(counts), int(counts.sum())
    counts, card = counts[used], Card(count(len(used), "source"), in_words(view, total))
    first, last, least, most = origins.names(used[np.r_[0, -1, counts.argmin(), counts.argmax()]])
    if len(used) <= BARS:
        card.bars = [
            bar(*each, total, counts.max()) for each in zip(origins.names(used), counts, strict=True)
        ]
    elif counts.min() == counts.max():
        card.foot = f"Each has {count(int(counts[0]), 'row')} among these, from {first} to {last}."
    else:
        firsts = np.unique(np.arange(_FINE_BINS) * len(used) // _FINE_BINS)
        card.path = charts.columns_path(np.add.reduceat(counts, firsts) / np.diff(firsts, append=len(used)))
        card.ends = first, last
        card.foot = f"From {count(int(counts.min()), 'row')} in {least} to {counts.max():,} in {most}."
    return [card]


def sheets(profiles: list[Profile], budget: Budget) -> Iterator[tuple[Profile, Profile | None, Any]]:
    """Each field of images or volumes, its mask, and its pictures."""
    pictured = [each for each in profiles if each.picture_axes]
    masks = {each: mask_of(each, pictured) for each in pictured}
    pictured = [each for each in pictured if each not in masks.values()][:_SHEETS]
    labels = [each for each in profiles if not each.field.row_shape and each.counts]
    label = min(labels, key=lambda each: not LABEL_NAME.fullmatch(each.field.name), default=None)
    for number, each in enumerate(pictured):
        if pictures := contact_sheet(each, masks[each], label, budget.share(len(pictured) - number)):
            yield each, masks[each], pictures
