"""Chunk shapes and chunk cache settings, as pure functions."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count, cycle
from math import isqrt, prod

from h5pack.errors import UsageError
from h5pack.storage.codecs import Codec
from h5pack.units import KIB, MIB, parse_size

MIN_CHUNK_BYTES = 10 * KIB
MAX_CHUNK_BYTES = MIB

# A random read decodes a whole compressed chunk for one row, so those stay as small as the cost of
# writing each chunk allows. An uncompressed row is read in place, and checked with its page or chunk.
_RANDOM_CHUNK_BYTES = {True: 16 * KIB, False: 64 * KIB}
_MAX_PADDING = 0.01
# The size of a page is part of the format. Reading less than this from a disk saves no time.
_PAGE_BYTES = 4 * KIB
_MIN_CACHE_BYTES = 16 * MIB
# Tiles do not cut an axis of a few channels, nor rows with just two axes unless both are long.
_MAX_CHANNELS = 8
_MIN_TILED_PLANE = 256


@dataclass(frozen=True)
class Tuning:
    """How a store is laid out. None of it changes a value."""

    compression: str = "none"
    access: str = "random"
    chunk_rows: int | None = None
    chunk_cache: str | int | None = None
    checksum: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "compression", str(Codec.parse(self.compression)))
        if self.chunk_cache is not None:
            object.__setattr__(self, "chunk_cache", parse_size(self.chunk_cache, "--chunk-cache"))
        if self.access not in ("random", "sequential", "patches"):
            raise UsageError(f"--access takes random, sequential or patches, not {self.access!r}")
        if self.chunk_rows is not None and self.chunk_rows < 1:
            raise UsageError(f"--chunk-rows must be at least 1, not {self.chunk_rows}")

    @property
    def codec(self) -> Codec:
        return Codec.parse(self.compression)


def plan_chunks(row_shape: tuple[int, ...], itemsize: int, tuning: Tuning) -> tuple[int, ...]:
    """A chunk of 10 KiB to 1 MiB that follows rows: whole rows, or a contiguous piece of one.

    The number of rows plays no part, since pipes and appends do not know it.
    """
    row_bytes = itemsize * prod(row_shape)
    if row_bytes > MAX_CHUNK_BYTES:
        return (1, *_split_row(row_shape, itemsize))
    target = (
        MAX_CHUNK_BYTES if tuning.access == "sequential" else _RANDOM_CHUNK_BYTES[tuning.codec.compresses]
    )
    rows = tuning.chunk_rows or target // row_bytes
    fewest, most = -(-MIN_CHUNK_BYTES // row_bytes), MAX_CHUNK_BYTES // row_bytes
    return (min(max(rows, fewest), most), *row_shape)


def plan_tile(shape: tuple[int | None, ...], itemsize: int, tuning: Tuning) -> tuple[int, ...] | None:
    """The tile for reading patches of such rows, if they gain from one. None is an axis that varies.

    It is as near a cube as can be, and about as large as a chunk for random reads.
    """
    long = [axis for axis, length in enumerate(shape) if length is None or length > _MAX_CHANNELS]
    shortest = min((shape[axis] or _MIN_TILED_PLANE for axis in long), default=0)
    if tuning.access != "patches" or len(long) < 2 or (len(long) == 2 and shortest < _MIN_TILED_PLANE):
        return None
    sides = dict.fromkeys(long, 1)
    for axis in cycle(long[::-1]):
        # Tiles of equal size leave the least padding.
        tile = tuple(
            sides[a] if n is None else -(-n // -(-n // sides.get(a, n))) for a, n in enumerate(shape)
        )
        if tile == shape or itemsize * prod(tile) > _RANDOM_CHUNK_BYTES[tuning.codec.compresses] * 2 // 3:
            break
        sides[axis] *= 2
    return tile if tile != shape and itemsize * prod(tile) <= MAX_CHUNK_BYTES else None


def _split_row(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Cut the outermost axis that needs it into the fewest pieces that leave little padding."""
    length, inner = shape[0], shape[1:]
    step_bytes = itemsize * prod(inner)
    if step_bytes > MAX_CHUNK_BYTES:
        return (1, *_split_row(inner, itemsize))
    # The search ends at one step a piece, or long before that once steps are tiny.
    sides = (-(-length // pieces) for pieces in count(-(-length // (MAX_CHUNK_BYTES // step_bytes))))
    return (next(side for side in sides if -length % side <= _MAX_PADDING * length), *inner)


def page_bytes(chunk_shape: tuple[int, ...], itemsize: int) -> int:
    """The size of a chunk's pages: as many whole rows as fit 4 KiB, or one. The last page may be short."""
    row_bytes = itemsize * prod(chunk_shape[1:])
    return row_bytes * max(_PAGE_BYTES // row_bytes, 1)


def chunks_per_row(row_shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> int:
    """How many chunks one row touches."""
    return prod(-(-length // side) for length, side in zip(row_shape, chunk_shape[1:], strict=True))


@dataclass(frozen=True)
class Cache:
    """``rdcc_nbytes`` and ``rdcc_nslots`` for `h5py.File`. HDF5 keeps one such cache for each dataset."""

    nbytes: int
    slots: int


def plan_cache(row_span_bytes: int, chunk_bytes: int, nbytes: int | None = None) -> Cache:
    """A cache with room for the chunks that two rows touch. Its slots are a prime number, 10 a chunk.

    ``row_span_bytes`` is the size of all chunks under the widest row, ``chunk_bytes`` the smallest chunk.
    """
    if nbytes is None:
        nbytes = max(_MIN_CACHE_BYTES, -(-2 * row_span_bytes // MIB) * MIB)
    least = min(max(521, 10 * (nbytes // chunk_bytes)), 1_000_000)
    return Cache(nbytes, next(n for n in count(least) if all(n % d for d in range(2, isqrt(n) + 1))))
