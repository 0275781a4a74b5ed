"""Putting the shares of a ``--part`` conversion in order, and noticing when one is amiss."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from h5pack.errors import StoreError
from h5pack.storage.format import Manifest


def order_parts(parts: Sequence[tuple[str, Manifest]]) -> list[int]:
    """Positions in ``parts``, each a name and a manifest, in the order of their rows.

    Stores that are not shares keep the order given. Shares must be all those of one conversion, once each.
    """
    shares = [(name, manifest.part) for name, manifest in parts if manifest.part is not None]
    if not shares:
        return list(range(len(parts)))
    first, model = shares[0]
    if len(shares) < len(parts):
        whole = next(name for name, manifest in parts if manifest.part is None)
        raise StoreError(
            f"{first} was made with --part and {whole} was not; merge the parts on their own first"
        )
    positions: dict[int, int] = {}
    for position, (name, part) in enumerate(shares):
        index, count = part.index, part.count
        if (count, part.plan) != (model.count, model.plan):
            raise StoreError(
                f"{name} (part {index}/{count}) and {first} (part {model.index}/{model.count}) "
                "come from different conversions; every part needs the same sources and options"
            )
        if index in positions:
            raise StoreError(
                f"{shares[positions[index]][0]} and {name} are both part {index}/{count}; give it once"
            )
        positions[index] = position
    count = model.count
    if len(positions) < count:
        absent = count - len(positions)
        shown = [f"{n}/{count}" for n in islice((n for n in range(count) if n not in positions), 8)]
        raise StoreError(
            f"{'part' if absent == 1 else 'parts'} {', '.join(shown)}{', ...' * (absent > len(shown))} "
            f"{'is' if absent == 1 else 'are'} missing; give every part, or make it with --part {shown[0]}"
        )
    return [positions[index] for index in range(count)]
