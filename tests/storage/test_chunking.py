"""The chunk planner and the cache planner."""

from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from h5pack import UsageError
from h5pack.storage.chunking import Tuning, chunks_per_row, plan_cache, plan_chunks, plan_tile

sides = st.integers(1, 40) | st.integers(1, 3000) | st.integers(1, 3_000_000)
shapes = st.lists(sides, max_size=4).map(tuple)
itemsizes = st.sampled_from([1, 2, 4, 8, 16])
tunings = st.builds(
    Tuning,
    compression=st.sampled_from(["none", "gzip", "blosc"]),
    access=st.sampled_from(["random", "sequential"]),
    chunk_rows=st.none() | st.integers(1, 10**7),
)


@settings(max_examples=500)
@given(shapes, itemsizes, tunings)
def test_chunks_are_in_range_and_follow_rows(shape, itemsize, tuning):
    chunk = plan_chunks(shape, itemsize, tuning)
    assert 10_240 <= prod(chunk) * itemsize <= 1_048_576
    if prod(shape) * itemsize <= 1_048_576:
        assert chunk[1:] == shape
        return
    # A contiguous piece of one row: ones, then one cut axis, then whole axes.
    cut = max(axis for axis, side in enumerate(shape) if chunk[axis + 1] != side)
    assert set(chunk[: cut + 1]) == {1}
    assert chunks_per_row(shape, chunk) * prod(chunk) <= 1.01 * prod(shape)


@pytest.mark.parametrize(
    ("shape", "itemsize", "tuning", "chunk"),
    [
        ((251_328,), 8, Tuning("gzip"), (1, 125_664)),
        ((60, 44, 257), 4, Tuning(), (1, 20, 44, 257)),
        ((32,), 4, Tuning(), (512, 32)),
        ((32,), 4, Tuning("blosc"), (128, 32)),
        ((32,), 4, Tuning(access="sequential"), (8192, 32)),
        ((32,), 4, Tuning(chunk_rows=100), (100, 32)),
        ((32,), 4, Tuning(chunk_rows=1), (80, 32)),
        ((), 8, Tuning(), (8192,)),
    ],
)
def test_known_plans(shape, itemsize, tuning, chunk):
    assert plan_chunks(shape, itemsize, tuning) == chunk


@given(st.integers(0, 10**9), st.integers(10_240, 1_048_576))
def test_cache_holds_two_rows_in_a_prime_number_of_slots(span, chunk_bytes):
    cache = plan_cache(span, chunk_bytes)
    assert cache.nbytes >= 2 * span
    assert cache.slots >= min(10 * (cache.nbytes // chunk_bytes), 10**6)
    assert all(cache.slots % divisor for divisor in range(2, min(cache.slots, 2000)))


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"compression": "zip"}, "--compression"),
        ({"compression": "gzip:0"}, "--compression"),
        ({"compression": "none:1"}, "--compression"),
        ({"compression": "blosc:snappy"}, "--compression"),
        ({"compression": "blosc:lz4:5:1"}, "--compression"),
        ({"access": "fast"}, "--access"),
        ({"chunk_rows": 0}, "--chunk-rows"),
        ({"chunk_cache": "lots"}, "--chunk-cache"),
    ],
)
def test_wrong_tuning_names_its_flag(options, flag):
    with pytest.raises(UsageError, match=flag):
        Tuning(**options)


@pytest.mark.parametrize(
    ("shape", "itemsize", "compression", "tile"),
    [
        ((256, 256, 256), 4, "blosc", (16, 16, 16)),
        ((None, None, None), 2, "none", (32, 32, 32)),
        ((4, 240, 240, 155), 4, "gzip", (4, 8, 8, 16)),
        ((None, None, 3), 1, "none", (128, 128, 3)),
        ((None, 80), 4, "none", None),
        ((3, 32, 32), 1, "none", None),
        ((10, 10, 10), 4, "none", None),
        ((100_000,), 4, "none", None),
    ],
)
def test_tiles(shape, itemsize, compression, tile):
    assert plan_tile(shape, itemsize, Tuning(compression, "patches")) == tile
    assert plan_tile(shape, itemsize, Tuning(compression)) is None
