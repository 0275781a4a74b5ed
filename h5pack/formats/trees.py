"""``--from-group`` in a file whose groups are held as nested dicts, as netCDF's and MATLAB's are."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

from h5pack.errors import DataError, quote, quote_some
from h5pack.files.names import glob_matcher, natural_key
from h5pack.schema import unique_names


def match_groups(root: dict[str, Any], pattern: str | None) -> dict[str, dict[str, Any]]:
    """For the path of each match that has variables, those variables under names such as ``obs.state``.

    A match that is itself a variable gives ``data``. One match never takes the variables of another.
    """
    parts, pattern = dict(_walk(root, "/")), (pattern or "").strip("/")
    is_match = glob_matcher(pattern)
    paths = [f"/{pattern}"] if f"/{pattern}" in parts else [path for path in parts if is_match(path[1:])]
    matches, found = set(paths), {}
    for path in paths:
        leaves = [each for each in _walk(parts[path], path, matches) if not isinstance(each[1], dict)]
        names = unique_names(own[len(path) :].lstrip("/").replace("/", ".") or "data" for own, _ in leaves)
        if leaves:
            found[path] = dict(zip(names, (leaf for _, leaf in leaves), strict=True))
    if not found:
        held = quote_some((path[1:] for path in parts if path != "/"), 12)
        raise DataError(f"it has no variables in {quote(pattern or '/')}" + (held and f", only {held}"))
    return found


def _walk(part: Any, path: str, apart: Container[str] = ()) -> Iterator[tuple[str, Any]]:
    """A part and all that it holds, but for the paths ``apart``: variables first, and in natural order."""
    yield path, part
    if isinstance(part, dict):
        order = {name: (isinstance(part[name], dict), natural_key(name, fold_case=False)) for name in part}
        for name in sorted(part, key=order.__getitem__):
            if (inner := f"{path.rstrip('/')}/{name}") not in apart:
                yield from _walk(part[name], inner, apart)
