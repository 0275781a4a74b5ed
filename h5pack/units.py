"""Sizes, counts and durations as people write them."""

from __future__ import annotations

import re

from h5pack.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20


def parse_size(size: str | int, flag: str) -> int:
    """Bytes from ``512M``, ``1.5GB`` or a plain number. Suffixes are powers of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([KMGT]?)(?:I?B)?", str(size).strip().upper())
    if not match:
        raise UsageError(f"{flag} takes a size such as 512M or 2G, not {size!r}")
    return int(float(match[1]) * (1 << 10 * " KMGT".index(match[2] or " ")))


def format_size(nbytes: float) -> str:
    """Three digits and a decimal unit: ``119 MB``."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.2f} TB"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str, plural: str | None = None) -> str:
    """``1 row``, ``1,200 rows``."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
