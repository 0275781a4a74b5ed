"""The chart in the README, drawn from the saved results."""

from __future__ import annotations

import json
from collections.abc import Iterable
from html import escape
from pathlib import Path

_WIDTH, _LEFT, _RIGHT, _TOP, _PITCH, _BAR = 860, 290, 190, 64, 42, 14
_OURS, _PEER, _INK, _FAINT = "#1769aa", "#b4bcc4", "#1f2328", "#59636e"


def draw(results: Iterable[Path], target: Path) -> None:
    """A pair of bars for each work. Each pair has its own scale, as the times differ tenfold."""
    records = [json.loads(path.read_text()) for path in results if path.exists()]
    rows = [row for record in records for row in record["rows"] if row["chart"]]
    if not rows:
        raise SystemExit("there are no results to draw; run the benchmarks first")
    height = _TOP + _PITCH * len(rows) + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" font-size="13">',
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="white"/>',
        _text(
            16,
            26,
            "Time to convert to HDF5, against a tuned script",
            _INK,
            'font-size="16" font-weight="bold"',
        ),
        _text(16, 45, "Shorter is better. Each pair of bars has its own scale.", _FAINT),
    ]
    for number, row in enumerate(rows):
        top, scale = _TOP + number * _PITCH, (_WIDTH - _LEFT - _RIGHT) / max(row["ours"], row["other"])
        parts.append(_text(_LEFT - 10, top + _BAR + 5, row["chart"], _INK, 'text-anchor="end"'))
        peer = row["against"].partition(" (")[0] + " (scaled up)" * ("scaled" in row["against"])
        for y, seconds, label, colour, ink in (
            (top, row["ours"], f"h5pack, {row['ratio']:.1f}× the speed", _OURS, _OURS),
            (top + _BAR + 2, row["other"], peer, _PEER, _FAINT),
        ):
            width = seconds * scale
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="{_BAR}" fill="{colour}"/>')
            parts.append(_text(_LEFT + width + 6, y + 11, f"{seconds:.1f} s {label}", ink, 'font-size="12"'))
    method = f"Whole processes, median of {records[0]['rounds']}, files in RAM. {records[0]['machine']}."
    parts += [_text(16, height - 12, method, _FAINT, 'font-size="11"'), "</svg>\n"]
    target.write_text("\n".join(parts), encoding="utf-8")


def _text(x: float, y: float, words: str, colour: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" {attributes}>{escape(words)}</text>'
