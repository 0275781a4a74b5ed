"""The cards of the page: figures in words, and the outlines of charts as SVG paths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5pack.reading.summaries import Summary
from h5pack.schema import Array

BARS = 12
_POINTS = 240


@dataclass
class Card:
    """A chart with a title. Paths lie in a square of 100, and ``ends`` are the labels of its two ends."""

    title: str
    note: str = ""
    path: str = ""
    line: str = ""
    ends: tuple[str, str] | None = None
    #: A name, a figure, and a length out of 100.
    bars: Sequence[tuple[str, str, float]] = ()
    foot: str = ""
    missing: str = ""
    flagged: bool = False


def number(value: Any, digits: int = 4) -> str:
    """Integers and times in full, and other numbers to some digits."""
    value = np.asarray(value)[()]
    if value.dtype.kind == "M":
        return str(np.datetime_as_string(value, "auto")).replace("T", " ")
    if value.dtype.kind == "m":
        return str(value)
    if value.dtype.kind in "biu" or (
        value.dtype.kind == "f" and 10 ** (digits - 1) <= abs(float(value)) < 1e15
    ):
        return format(round(value.item()), "d" if 1700 < value.item() < 2200 else ",")  # years have no comma
    return f"{value.item():.{digits}g}"


def percent(part: float, total: float) -> str:
    """Never 0% or 100% for nearly none or nearly all."""
    share = 100 * part / max(total, 1)
    return (
        "<0.1%" if 0 < share < 0.1 else ">99.9%" if 99.9 < share < 100 else f"{share:.1f}%".replace(".0", "")
    )


def columns_path(counts: Array) -> str:
    """Columns side by side. The least count above 0 can still be seen."""
    step, heights = 100 / len(counts), np.maximum(100 * counts / max(counts.max(), 1), 2.5)
    width = min(0.88 * step, 20)
    return "".join(
        f"M{(n + 0.5) * step - width / 2:.1f} 100v-{heights[n]:.1f}h{width:.2f}V100"
        for n in np.flatnonzero(counts)
    )


def histogram_cards(summary: Summary, titles: Mapping[int, str], note: str, bins: int = 32) -> list[Card]:
    """A card for each of these columns."""
    cards, stats = [], summary.stats
    histograms = summary.histograms(np.array(list(titles), int), bins, snap=True)
    for (n, title), counts in zip(titles.items(), histograms, strict=True):
        card = Card(title, note, path=columns_path(counts))
        low, high = summary.low[n], summary.high[n]
        if counts.any() and stats.min[n] != stats.max[n]:
            digits = next((each for each in (4, 7) if number(low, each) != number(high, each)), 16)
            card.ends = number(low, digits), number(high, digits)
        if not stats.count[n]:
            card.foot = "no values"
        elif stats.min[n] == stats.max[n]:
            card.foot = f"only {number(stats.min[n], 7)}"
        elif np.isinf([stats.min[n], stats.max[n]]).any():
            card.foot = "and infinities"
        elif summary.field.dtype.kind not in "Mm":
            card.foot = f"mean {number(stats.mean[n])} · std {number(stats.std[n], 3)}"
        if stats.missing[n]:
            card.missing = f"{percent(stats.missing[n], stats.missing[n] + stats.count[n])} missing"
        cards.append(card)
    return cards


def bar(name: Any, part: int, total: int, longest: float) -> tuple[str, str, float]:
    name = f"{name:.0f}" if isinstance(name, float) else str(name)
    return name[:200], f"{part:,} · {percent(part, total)}", 100 * part / max(longest, 1)


def class_bars(counts: Mapping[Any, int]) -> list[tuple[str, str, float]]:
    """The first of some counts, which descend, and the last."""
    items, total = list(counts.items()), sum(counts.values())
    shown = items if len(items) <= BARS else [*items[: BARS - 2], items[-1]]
    bars = [bar(name, n, total, items[0][1]) for name, n in shown]
    if others := len(items) - len(shown):
        bars.insert(-1, bar(f"… {others:,} more", total - sum(n for _, n in shown), total, np.inf))
    return bars


def overview_card(summary: Summary) -> Card:
    """The range and the mean along all columns of a wide field, with neighbours joined."""
    firsts = np.unique(np.arange(_POINTS) * summary.width // _POINTS)
    card = Card(f"All {summary.width:,} columns", ends=("column 0", f"{summary.width - 1:,}"))
    with np.errstate(all="ignore"):
        low, high = np.minimum.reduceat(summary.low, firsts), np.maximum.reduceat(summary.high, firsts)
        known = np.isfinite(summary.stats.mean)
        mean = np.add.reduceat(np.where(known, summary.stats.mean, 0), firsts) / np.add.reduceat(
            known, firsts, dtype=int
        )
        there, least, most = np.isfinite(mean), low.min(), high.max()
        places = np.linspace(0, 100, len(firsts))[there]

        def points(values: Array) -> list[str]:
            heights = np.nan_to_num((values[there] / 2 - least / 2) / (most / 2 - least / 2), nan=0.5)
            return [f"{x:.1f} {99 - 98 * y:.1f}" for x, y in zip(places, heights, strict=True)]

        if there.any():
            card.path, card.line = (
                "M" + " ".join(points(high) + points(low)[::-1]),
                "M" + " ".join(points(mean)),
            )
            card.foot = (
                f"The line is the mean, and the band the range, from {number(least)} to {number(most)}."
            )
    return card
