"""Globs, and which files a search passes over by name."""

from __future__ import annotations

import re
from collections.abc import Sequence

_WILDCARD = re.compile(r"[*?\[]")
_TOKEN = re.compile(r"(?:^|(?<=/))\*\*(?:/|$)|\*+|\[[!^]?\]?[^\]/]*\]|.", re.DOTALL)
# What macOS, Python, Hadoop and Spark leave beside the data.
_HIDDEN = re.compile(
    r"\.|(?:__MACOSX|__pycache__|_SUCCESS|_temporary|_delta_log|_(?:common_)?metadata|_(?:started|committed)_\d+)$"
)
_PAPERWORK = re.compile(
    r"(?:readme|licen[cs]e|copying|notice|changelog|authors|makefile|(?:md5|sha\d+)sums?)(?:\.txt)?$",
    re.IGNORECASE,
)


def is_glob(text: str) -> bool:
    return bool(_WILDCARD.search(text))


def is_hidden(name: str) -> bool:
    return name[:1] in "._" and bool(_HIDDEN.match(name))


def is_paperwork(name: str) -> bool:
    """A README or the like, which is text and so would pass for a table."""
    return bool(_PAPERWORK.match(name))


def split_glob(pattern: str) -> tuple[str, str]:
    """The plain folders that a glob starts with, ending in a slash if there are any, and the rest."""
    wildcard = _WILDCARD.search(pattern)
    cut = pattern.rfind("/", 0, wildcard.start() if wildcard else None) + 1
    return pattern[:cut], pattern[cut:]


def translate(pattern: str) -> str:
    """A glob as a regular expression. Only ``**`` crosses a slash."""
    return "(?s:" + "".join(map(_translate_token, _TOKEN.findall(pattern))) + ")"


def _translate_token(token: str) -> str:
    if token == "**/":
        return "(?:[^/]*/)*"
    if token[0] == "*":
        return ".*" if token == "**" else "[^/]*"
    if token == "?":
        return "[^/]"
    if len(token) > 2:
        negated = token[1] in "!^"
        members = re.sub(r"[\\\[\]^&~|]", r"\\\g<0>", token[1 + negated : -1])
        expression = f"[^/{members}]" if negated else f"[{members}]"
        try:
            return re.compile(expression).pattern
        except re.error:  # such as [z-a], which a shell also takes as it stands
            pass
    return re.escape(token)


def spells_extension(pattern: str) -> bool:
    """Whether a glob asks for files by their ending, as ``*.dat`` does and ``train*`` does not."""
    return "." in pattern.rpartition("/")[2] and not pattern.endswith("*")


class Patterns:
    """The globs of ``--include`` or ``--exclude``. Each matches the last parts of a path."""

    def __init__(self, patterns: Sequence[str]) -> None:
        choices = "|".join(translate(pattern.removeprefix("./").rstrip("/")) for pattern in patterns)
        self._search = re.compile(rf"(?:^|/)(?:{choices})\Z").search
        self._empty = not patterns

    def __bool__(self) -> bool:
        return not self._empty

    def match(self, path: str, start: int | None = None) -> bool:
        """Whether the path matches, or a folder on it that ends after position ``start``."""
        end = len(path)
        while not self._empty and end > 0:
            if self._search(path, 0, end):
                return True
            end = -1 if start is None else path.rfind("/", start + 1, end)
        return False
