"""The bytes of chunks: checksums, byte shuffle, gathering and writing. Each kernel has its twin here."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from h5pack import system
from h5pack.native import Array, extension

# The most buffers that one system call takes (IOV_MAX on Linux and macOS).
_MAX_BUFFERS = 1024


def fletcher32(data: bytes | memoryview) -> int:
    """HDF5's checksum. It is 0 for data that is all zeros, and for nothing else."""
    return int(fletcher32_rows(np.frombuffer(data, np.uint8)[None])[0]) if len(data) else 0


def fletcher32_rows(chunks: Array) -> Array:
    """The checksum of each row of a contiguous 2-D array of bytes, as little-endian uint32."""
    if (kernels := extension()) and len(chunks):
        checksums = np.empty(len(chunks), "<u4")
        kernels.fletcher32_rows(chunks, checksums)
        return checksums
    import imagecodecs

    return np.array([imagecodecs.h5checksum_fletcher32(chunk.data) for chunk in chunks], "<u4")


def fletcher32_pages(chunks: Array, page_bytes: int) -> tuple[Array, Array]:
    """`fletcher32_rows`, and for each row the checksums of its pages, of which the last may be short."""
    starts = range(0, chunks.shape[1], page_bytes)
    if (kernels := extension()) and chunks.size:
        checksums, pages = np.empty(len(chunks), "<u4"), np.empty((len(chunks), len(starts)), "<u4")
        kernels.fletcher32_pages(chunks, page_bytes, checksums, pages)
        return checksums, pages
    columns = [fletcher32_rows(np.ascontiguousarray(chunks[:, at : at + page_bytes])) for at in starts]
    return fletcher32_rows(chunks), np.stack(columns, axis=1)


def shuffle(items: memoryview, itemsize: int, out: memoryview) -> None:
    """HDF5's byte shuffle: fill ``out`` with byte 0 of every item, then byte 1 of every item, and so on."""
    if kernels := extension():
        kernels.shuffle(items, itemsize, out)
    else:
        np.asarray(out).reshape(itemsize, -1)[:] = np.asarray(items).reshape(-1, itemsize).T


def unshuffle(planes: memoryview, itemsize: int, out: memoryview) -> None:
    """Undo `shuffle`. Where speed matters, `copy_fragments` does that as it decodes."""
    items = np.asarray(out).reshape(-1, itemsize)
    for position, plane in enumerate(np.asarray(planes).reshape(itemsize, -1)):
        items[:, position] = plane  # several times faster than one transposed copy


def take_rows(array: Array, indices: Array) -> Array:
    """``array[indices]``, for a 1-D array of indices."""
    is_plain = array.size and array.flags.c_contiguous and not array.dtype.hasobject
    if not (is_plain and extension() and len(indices) and 0 <= indices.min() <= indices.max() < len(array)):
        return array.take(indices, axis=0)  # which also counts from the end, and reports what is out of range
    size = array.nbytes // len(array)
    rows = gather(array.reshape(-1).view(np.uint8).data, indices.astype(np.int64) * size, size)
    return rows.view(array.dtype).reshape(len(indices), *array.shape[1:])


class PlainChunks(NamedTuple):
    """Uncompressed chunks of whole rows in ``source``.

    ``places`` has where each chunk is that is ready to use, and 0 for the others. ``unchecked`` is empty, or
    has the addresses, as far as known, of chunks that are ready once they have passed their checksum.
    """

    source: memoryview
    places: Array
    unchecked: Array


def take_chunk_rows(
    chunks: PlainChunks, chunk_rows: int, rows: Array, out: Array, threads: int, targets: Array | None = None
) -> bool:
    """Fill ``out``, or those ``targets`` in it, with rows. False if a chunk is not ready.

    The kernel checks chunks; the twin does not.
    """
    if kernels := extension():
        rows = np.ascontiguousarray(rows, np.int64)
        placing = () if targets is None else (np.ascontiguousarray(targets, np.int64), len(out))
        return bool(kernels.take_chunk_rows(*chunks, chunk_rows, rows, out, threads, *placing))
    numbers, within = np.divmod(rows, chunk_rows)
    places, size = chunks.places[numbers], out.nbytes // len(out)
    if not places.all():
        return False
    taken = gather(chunks.source, places + within * size, size).reshape(-1, size)
    out.reshape(len(out), -1).view(np.uint8)[slice(None) if targets is None else targets] = taken
    return True


def gather(source: memoryview, starts: Array, sizes: Array | int, threads: int = 1) -> Array:
    """Runs of bytes, end to end. ``sizes`` is one number if all are the same. None may be empty."""
    kernels = extension()
    if not kernels:
        if isinstance(sizes, int):  # the bytes from each position make one item, so that indexing gathers
            items: Array = np.ndarray(len(source) - sizes + 1, f"V{sizes}", source, 0, (1,))
            return items[starts].view(np.uint8)
        runs = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        return np.frombuffer(bytearray().join(source[start:stop] for start, stop in runs), np.uint8)
    if isinstance(sizes, int):
        out = np.empty(len(starts) * sizes, np.uint8)
        inside = kernels.gather_equal(source, starts, out, threads)
    else:
        out = np.empty(sizes.sum(), np.uint8)
        inside = kernels.gather_unequal(source, starts, sizes, out)
    if not inside:
        raise IndexError("a run of bytes lies outside its source")
    return out


def copy_boxes(source: Array, table: Array, out: Array, out_strides: Array) -> None:
    """Copy boxes from one run of bytes to another. The last axis of a box is bytes, with a stride of 1.

    ``table`` has a row of int64 for each: its start in ``source`` and in ``out``, its strides in ``source``,
    and its shape.
    """
    if kernels := extension():
        if not kernels.copy_boxes(source, table, out, out_strides):
            raise IndexError("a box lies outside its bytes")
        return
    for start, target, *numbers in table.tolist():
        strides, shape = numbers[: len(out_strides)], numbers[len(out_strides) :]
        box: Array = np.ndarray(shape, np.uint8, source, start, strides)
        np.ndarray(shape, np.uint8, out, target, out_strides.tolist())[...] = box


def gather_into(source: memoryview, starts: Array, sizes: Array, out: Array, targets: Array) -> None:
    """`gather`, whose bytes fill these rows of a contiguous array one after another."""
    rows = out.reshape(len(out), -1).view(np.uint8)
    if not (kernels := extension()):
        rows[targets] = gather(source, starts, sizes).reshape(len(targets), -1)
    elif not kernels.gather_unequal(source, starts, sizes, rows, targets, rows.shape[1]):
        raise IndexError("a run of bytes lies outside its source")


def write_chunks(descriptor: int, address: int, chunks: Array, checksums: Array | None) -> None:
    """Write the rows of a contiguous 2-D array of bytes at ``address``, each followed by its checksum.

    Failure raises `OSError`.
    """
    buffers = [chunks.reshape(-1).data]
    if checksums is not None:
        tails = np.ascontiguousarray(checksums, "<u4").view(np.uint8).reshape(len(chunks), 4)
        buffers = [part.data for pair in zip(chunks, tails, strict=True) for part in pair]
    first = 0
    while first < len(buffers):
        written = system.write_pieces(descriptor, buffers[first : first + _MAX_BUFFERS], address)
        address += written
        while first < len(buffers) and written >= len(buffers[first]):
            written -= len(buffers[first])
            first += 1
        if written:
            buffers[first] = buffers[first][written:]
