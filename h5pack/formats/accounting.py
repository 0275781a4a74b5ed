"""The rule for every reader: whatever a source holds is either stored or named in a warning."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from h5pack.errors import Note, quote_some
from h5pack.formats.table import Table

_MOST_NAMED = 20


def account(table: Table, path: str) -> Table:
    """The table, with a warning for the parts of its `Table.contents` that none of its columns holds."""
    if not table.contents:
        return table
    stored = {*table.names, *table.originals.values()}
    # The members of a record or struct ``a`` are the columns ``a.b`` and ``a.c``.
    for name in table.names:
        while name := name.rpartition(".")[0]:
            stored.add(name)
    left: dict[str, list[str]] = defaultdict(list)
    for part, why in table.contents.items():
        if part not in stored:
            left[why].append(part)
    place = f"{path}:{table.member}" if table.member else path
    notes = []
    for why, parts in left.items():
        text = f"{quote_some(parts, _MOST_NAMED)} {'is' if len(parts) == 1 else 'are'} not stored"
        # Shards that leave out the same parts share one warning.
        notes.append(Note(text, f"{place}: {text}: {why}" if why else f"{place}: {text}"))
    return replace(table, notes=[*table.notes, *notes], contents={})
