"""``--include`` and ``--exclude``, and the warnings about other files that a search passes over."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from h5pack.errors import Note, quote
from h5pack.files.names import glob_matcher
from h5pack.units import count

# Hidden names that tools leave behind, and that nobody needs to hear about.
_LITTER = re.compile(
    r"_|\.(?:_|DS_Store$|git|hg|svn|ipynb_checkpoints$|cache$|hoodie|keep$|nfs|.*\.(?:crc|swp|lock|upload)$)"
)


class PathGlobs:
    """Globs that each match the last parts of a path."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = [pattern.removeprefix("./").rstrip("/") for pattern in patterns]
        self._tests = list(map(glob_matcher, self._patterns))

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, path: str, start: int | None = None) -> bool:
        """Whether the path matches, or a folder on it that ends after position ``start``."""
        if not self._patterns:
            return False
        parts = path.split("/")
        first_end = len(parts) if start is None else min(path.count("/", 0, start + 1) + 1, len(parts))
        for pattern, test in zip(self._patterns, self._tests, strict=True):
            for end in range(first_end, len(parts) + 1):
                firsts = range(end) if "**" in pattern else [max(end - 1 - pattern.count("/"), 0)]
                for first in firsts:
                    if test("/".join(parts[first:end])):
                        return True
        return False


@dataclass
class PassedOver:
    """The files that are left out for one reason: how many, the first of them, and their endings."""

    what: str
    advice: str = ""
    total: int = 0
    first: str = ""
    suffixes: Counter[str] = field(default_factory=Counter)

    def add(self, path: str, suffix: str = "") -> None:
        self.total += 1
        self.first = self.first or path
        if suffix:
            self.suffixes[suffix] += 1

    def note(self) -> Note:
        text = f"passed over {count(self.total, 'file')} {self.what}, such as {self.first}"
        advice = self.advice
        for suffix, _ in self.suffixes.most_common(1):
            advice = f"--include {quote('*' + suffix)} reads files by their content"
        return Note(f"files {self.what}", f"{text} ({advice})" if advice else text)


class Filters:
    """The user's filters, and a count of the files that a search has left out, by reason.

    ``start`` is always the position in a path at which the search for it began, or None for a named file.
    """

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self.include = PathGlobs(include)
        self.exclude = PathGlobs(exclude)
        #: How many files and folders those two have left out.
        self.filtered = 0
        self.unknown = PassedOver("of no known format")
        self.hidden = PassedOver("with a hidden name", "a hidden file or folder is read if it is named")
        self.no_content = PassedOver("with no content (pipes, devices or links to no file)")

    def includes(self, path: str, start: int | None) -> bool:
        return not self.include or self.include.match(path, start)

    def excludes(self, path: str, start: int | None = None) -> bool:
        """Whether ``--exclude`` matches. If so, the path is counted."""
        if not self.exclude.match(path, start):
            return False
        self.filtered += 1
        return True

    def pass_over(self, reason: PassedOver, path: str, start: int | None) -> None:
        """Count a file, unless the filters leave it out anyway."""
        if not self.exclude.match(path, start) and self.includes(path, start):
            reason.add(path)

    def pass_over_hidden(self, path: str, start: int) -> None:
        if not _LITTER.match(path.rpartition("/")[2]):
            self.pass_over(self.hidden, path, start)

    def notes(self) -> list[Note]:
        return [each.note() for each in (self.unknown, self.hidden, self.no_content) if each.total]

    def why_none(self) -> str:
        """What was left out, as the end of an error that no file was found."""
        reasons = [note.text for note in self.notes()]
        if self.filtered:
            reasons.append(f"--include and --exclude left out {self.filtered:,}")
        return "".join(f"; {reason}" for reason in reasons)
