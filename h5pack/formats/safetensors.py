"""safetensors files: a dict of tensors after a JSON header, read a run of rows at a time."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from h5pack.bfloat16 import BFLOAT16, from_bits
from h5pack.errors import DataError
from h5pack.files.seeking import random_access, read_array
from h5pack.files.source import Source, Stream
from h5pack.formats.objects.lazy import Lazy
from h5pack.formats.objects.rows import object_jobs
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job
from h5pack.schema import Array

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
_EAGER_BYTES = 1 << 16

_STORED = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "BOOL": "?",
    "BF16": "<u2",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
}


class _Tensor(Lazy):
    def __init__(self, file: Any, origin: int, shape: tuple[int, ...], name: str) -> None:
        self._file, self._origin, self.shape = file, origin, shape
        self._stored, self._is_bfloat16 = np.dtype(_STORED[name]), name == "BF16"
        self.dtype = BFLOAT16 if self._is_bfloat16 else self._stored

    def take(self, start: int, stop: int) -> Array:
        self._file.seek(self._origin + start * prod(self.shape[1:]) * self._stored.itemsize)
        rows = read_array(self._file, (stop - start, *self.shape[1:]), self._stored)
        return from_bits(rows).view(BFLOAT16) if self._is_bfloat16 else rows


def read_safetensors(
    source: Source, stream: Stream, options: ReadOptions, rules: Rules | None
) -> Iterator[Job]:
    """The jobs of the dict of tensors, in the order of their names."""
    with random_access(source, stream) as file:
        header, origin = _read_header(file)
        dropped = options.dropped(tuple(header))
        tensors = {
            name: None if position in dropped else _open(file, origin, name, entry)
            for position, (name, entry) in enumerate(header.items())
        }
        yield from object_jobs(tensors, options, rules)


def _read_header(file: Any) -> tuple[dict[str, Any], int]:
    """What is said of each tensor, and where their bytes start. They must fill the rest of the file."""
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header is longer than {MAX_HEADER_BYTES:,} bytes")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    end = 0
    for start, stop in sorted(entry["data_offsets"] for entry in header.values()):
        if start != end or stop < start:
            raise ValueError("its tensors do not lie end to end")
        end = stop
    if (size := file.seek(0, io.SEEK_END)) != 8 + length + end:
        raise ValueError(f"it has {size:,} bytes, and its header says {8 + length + end:,}")
    return dict(sorted(header.items())), 8 + length


def _open(file: Any, origin: int, name: str, entry: dict[str, Any]) -> Array | Lazy:
    kind, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if kind not in _STORED:
        problem = (
            f"tensors of type {kind} cannot be read; save them as bfloat16, or leave them out with --drop"
        )
        raise DataError(problem, column=name)
    if min(shape, default=0) < 0 or prod(shape) * np.dtype(_STORED[kind]).itemsize != stop - start:
        raise ValueError(f"the shape of {name} does not fit its bytes")
    tensor = _Tensor(file, origin + start, shape or (1,), kind)
    return tensor.whole().reshape(shape) if stop - start <= _EAGER_BYTES else tensor
