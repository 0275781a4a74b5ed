"""What paths say of rows: ``--sample-key`` and ``--path-field``."""

from __future__ import annotations

import os
import re
from array import array

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.files.finding import Listing
from h5pack.schema import Array
from h5pack.units import count

_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def capture(pattern: str, path: str, flag: str) -> str:
    match = re.search(pattern, path)
    if not match or not match[1]:
        raise DataError(
            f"{flag} {pattern!r} captures nothing in this path; mend it, or --exclude the file", path=path
        )
    return match[1]


def key_of(path: str, sample_key: str | None) -> str:
    """What a file's label is found by: its sample's key, or else its name without the extension."""
    if sample_key is not None:
        return capture(sample_key, path, "--sample-key")
    stem, suffix = os.path.splitext(os.path.basename(path))
    return os.path.splitext(stem)[0] if suffix.lower() in _PACKED else stem


def group_samples(listing: Listing, pattern: str, *, equal: bool) -> tuple[Listing, Array]:
    """The listing with each sample's files together, and where each sample starts (and the last ends).

    Samples come in the order of their first files. With ``equal``, all must have as many files.
    """
    search = re.compile(pattern).search
    numbers: dict[str, int] = {}
    samples = array("q")
    for path in listing.paths():
        match = search(path)
        samples.append(numbers.setdefault((match and match[1]) or key_of(path, pattern), len(numbers)))
    sample_of = np.frombuffer(samples, np.int64)
    sizes = np.bincount(sample_of)
    if equal and len(sizes) and (sizes != sizes[0]).any():
        tally = np.bincount(sizes)
        usual = int(sizes[tally[sizes].argmax()])
        odd = np.flatnonzero(sizes != usual)
        raise DataError(
            f"sample {quote(list(numbers)[odd[0]])} has {count(int(sizes[odd[0]]), 'file')}, "
            f"but most have {usual} (odd samples: {len(odd):,}); "
            "add or --exclude files, or let the number vary with --ragged",
            path=listing.path(int((sample_of == odd[0]).argmax())),
        )
    if (np.diff(sample_of) < 0).any():
        listing = listing.take(np.argsort(sample_of, kind="stable"))
    return listing, np.concatenate([[0], np.cumsum(sizes)])
