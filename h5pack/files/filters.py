"""``--include`` and ``--exclude``, and the warnings about other files that a search passes over."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from h5pack.errors import Note
from h5pack.files.names import format_suffix, glob_matcher, without_query
from h5pack.system import shell_word, spell
from h5pack.units import count

# Hidden names that tools leave behind, and that nobody needs to hear about.
_LITTER = re.compile(
    r"_|~?\$|System "  # Office's ~$a.csv, and Windows' $RECYCLE.BIN and System Volume Information
    r"|\.(?:_|DS_Store$|git|hg|svn|ipynb_checkpoints$|cache$|hoodie|keep$|nfs|.*\.(?:crc|swp|lock|upload)$)"
)
_CASE_COUNTS = "case counts in a glob, and [cC] matches c or C"


class PathGlobs:
    """Globs that each match the last parts of a path or, if they are absolute, the whole of it."""

    def __init__(self, patterns: Iterable[str], *, any_case: bool = False) -> None:
        # One that starts as a source does must be respelled as that source is.
        both = {each for pattern in patterns for each in (pattern.replace(os.sep, "/"), spell(pattern))}
        self._patterns = [pattern.removeprefix("./").rstrip("/") for pattern in both]
        self._tests = [glob_matcher(pattern, any_case=any_case) for pattern in self._patterns]
        self._absolute = set(filter(os.path.isabs, self._patterns))

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, path: str, start: int | None = None) -> bool:
        """Whether the path matches, or a folder on it that ends after position ``start``."""
        if not self._patterns:
            return False
        parts = without_query(path).split("/")
        first_end = len(parts) if start is None else min(path.count("/", 0, start + 1) + 1, len(parts))
        for pattern, test in zip(self._patterns, self._tests, strict=True):
            for end in range(first_end, len(parts) + 1):
                firsts = range(end) if "**" in pattern else [max(end - 1 - pattern.count("/"), 0)]
                if pattern in self._absolute and test(spell(os.path.abspath("/".join(parts[:end])))):
                    return True
                for first in firsts:
                    if test("/".join(parts[first:end])):
                        return True
        return False


class Filters:
    """The user's filters, and the files that a search has left out.

    ``start`` is always the position in a path at which the search for it began, or None for a named file.
    """

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self.include = PathGlobs(include)
        self.exclude = PathGlobs(exclude)
        self._include_in_any_case = PathGlobs(include, any_case=True)
        self._exclude_in_any_case = PathGlobs(exclude, any_case=True)
        #: How many files and folders those two have left out.
        self.filtered = 0
        self.unknown: list[str] = []
        self.hidden: list[str] = []
        #: Files that a glob or ``--include`` misses only by their case.
        self.miscased: list[str] = []
        #: The first path that ``--exclude`` misses only by its case.
        self._spared: str | None = None
        #: Pictures and sounds beside other data, by the format that would take them.
        self.media: dict[str, list[str]] = {}

    def includes(self, path: str, start: int | None) -> bool:
        return not self.include or self.include.match(path, start)

    def excludes(self, path: str, start: int | None = None) -> bool:
        """Whether ``--exclude`` matches. If so, the path is counted."""
        if not self._exclude_in_any_case.match(path, start):
            return False
        if not self.exclude.match(path, start):
            self._spared = self._spared or path
            return False
        self.filtered += 1
        return True

    def allows(self, path: str, start: int | None) -> bool:
        return not self.exclude.match(path, start) and self.includes(path, start)

    def pass_over_hidden(self, path: str, start: int) -> None:
        if not _LITTER.match(path.rpartition("/")[2]) and self.allows(path, start):
            self.hidden.append(path)

    def pass_over_miscased(self, path: str, start: int | None) -> None:
        """Note a file that was missed, unless the filters would leave it out in any case."""
        wanted = not self.include or self._include_in_any_case.match(path, start)
        if wanted and not self.exclude.match(path, start):
            self.miscased.append(path)

    def notes(self) -> list[Note]:
        commonest = Counter(filter(None, map(format_suffix, self.unknown))).most_common(1)
        by_content = (
            f"--include {shell_word('*' + commonest[0][0])} reads files by their content" if commonest else ""
        )
        reasons = [
            (self.unknown, "of no known format", by_content or "a file is read if it is named"),
            *(
                (paths, f"of the format {kind}", f"--format {kind} reads them in place of the other data")
                for kind, paths in self.media.items()
            ),
            (self.hidden, "with a hidden name", "a hidden file or folder is read if it is named"),
            (self.miscased, "spelled in another case", _CASE_COUNTS),
        ]
        notes = [
            Note(f"files {why}", f"passed over {count(len(paths), 'file')} {why}, such as {paths[0]} ({how})")
            for paths, why, how in reasons
            if paths
        ]
        if self._spared:
            notes.append(Note("spared by case", f"--exclude does not match {self._spared} ({_CASE_COUNTS})"))
        return notes

    def why_none(self) -> str:
        """What was left out, as the end of an error that no file was found."""
        reasons = [note.text for note in self.notes()]
        if self.filtered:
            reasons.append(f"--include and --exclude left out {self.filtered:,}")
        return "".join(f"; {reason}" for reason in reasons)
