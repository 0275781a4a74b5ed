"""The trait bits that only text has."""

from __future__ import annotations

import numpy as np

from h5pack.formats.rules import Trait
from h5pack.schema import Array


class Mark:
    """Evidence of how a column's cells are spelled. Like `Trait`, it is stored, and must not change."""

    #: A number that cannot be read with a decimal comma: ``1.5``, but not ``1.234``.
    POINT = 1 << 9
    ZONED = 1 << 10
    UNZONED = 1 << 11
    #: The column is text although it looks like numbers or dates, which deserves a warning.
    DEMOTED = 1 << 12

    # From here on, a new bit changes how earlier rows should have been read.
    #: An integer of 2**63 or more.
    UNSIGNED = 1 << 20
    #: A number that can only be read with a decimal comma: ``3,14``.
    COMMA = 1 << 21
    #: A number that reads both ways: ``1,234``.
    COMMA_UNSURE = 1 << 22
    #: `POINT`, seen after `COMMA_UNSURE`.
    POINT_SETTLES = 1 << 23
    DAY_FIRST = 1 << 24
    MONTH_FIRST = 1 << 25
    #: A date that reads both ways: ``01/02/2024``.
    SWAPPABLE = 1 << 26
    SECONDS = 1 << 27
    MICROSECONDS = 1 << 28
    NANOSECONDS = 1 << 29

    DECIMAL_MARK = POINT | COMMA | COMMA_UNSURE | POINT_SETTLES


_RIVALS = ((Mark.COMMA, Mark.POINT), (Mark.DAY_FIRST, Mark.MONTH_FIRST), (Mark.MONTH_FIRST, Mark.DAY_FIRST))


def decimal_unsure(traits: int) -> bool:
    return traits & (Mark.COMMA_UNSURE | Mark.COMMA | Mark.POINT) == Mark.COMMA_UNSURE


def order_unsure(traits: int) -> bool:
    return traits & (Mark.SWAPPABLE | Mark.DAY_FIRST | Mark.MONTH_FIRST) == Mark.SWAPPABLE


def is_unsure(traits: int) -> bool:
    """Whether a column is held as text until some cell settles how to read it."""
    return not traits & Trait.TEXT and (decimal_unsure(traits) or order_unsure(traits))


def contradicted(traits: Array, wider: Array) -> Array:
    """Which columns were read with a decimal mark, or an order of day and month, that ``wider`` disputes."""
    disputed = np.zeros(len(traits), bool)
    for one, other in _RIVALS:
        disputed |= (traits & (one | other) == one) & (wider & (other | Trait.TEXT) == other)
    return disputed


def time_unit(traits: int) -> str:
    if traits & Mark.NANOSECONDS:
        return "ns"
    if traits & Mark.MICROSECONDS:
        return "us"
    return "s" if traits & Mark.SECONDS else "D"
