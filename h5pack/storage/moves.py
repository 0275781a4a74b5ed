"""The paths that sources had before they moved. A stable split hashes those, so a move changes no part.

A store keeps its moves as a dict from how a path starts now to how it started at first. A folder that has
moved takes one item, however many files it has.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

# A path can be cut at its start, after a folder, before a group or member, and at its end.
_CUTS = re.compile(r"^|(?<=/)|(?=:)|$")


def first_path(path: str, moves: Mapping[str, str]) -> str:
    """The path by which a source came into its store. The longest start that has moved counts."""
    for cut in reversed([found.start() for found in _CUTS.finditer(path)] if moves else []):
        if path[:cut] in moves:
            return moves[path[:cut]] + path[cut:]
    return path


def follow_moves(
    moves: Mapping[str, str], old_paths: Mapping[str, str], added: Iterable[str], dropped: Iterable[str]
) -> dict[str, str]:
    """A store's moves after a sync. ``old_paths`` gives the recorded path of each file that was recognised.

    A file that has both moved and changed is not recognised, so it is found among ``dropped`` by its name.
    """
    pairs = {**old_paths, **_pair_by_name(added, dropped)}
    return as_moves({path: first_path(old, moves) for path, old in pairs.items()})


def as_moves(firsts: Mapping[str, str]) -> dict[str, str]:
    """The moves that give each of these paths its first path: by folder, and by file for the exceptions."""
    folders = dict(_differing_starts(path, first) for path, first in firsts.items() if path != first)
    return folders | {path: first for path, first in firsts.items() if first_path(path, folders) != first}


def _pair_by_name(added: Iterable[str], dropped: Iterable[str]) -> dict[str, str]:
    """Pair paths that end in the same name, starting with those that also share the most folders."""
    new, old = ({path: tuple(path.split("/")) for path in paths} for paths in (added, dropped))
    pairs = {}
    for depth in range(max(map(len, old.values()), default=0), 0, -1):
        by_ending = {parts[-depth:]: path for path, parts in old.items()}
        for path, parts in list(new.items()):
            if parts[-depth:] in by_ending:
                pairs[path] = by_ending.pop(parts[-depth:])
                del new[path], old[pairs[path]]
    return pairs


def _differing_starts(one: str, other: str) -> tuple[str, str]:
    """Two paths without the whole names that they both end in."""
    ones, others = one.split("/"), other.split("/")
    while ones and others and ones[-1] == others[-1]:
        del ones[-1], others[-1]
    if len(ones) > one.count("/"):  # even the last names differ
        return one, other
    return "/".join([*ones, ""]), "/".join([*others, ""])
