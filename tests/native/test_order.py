"""The kernels behind orders and row maps agree with their plain twins."""

import numpy as np
import pytest

from h5pack.native import BUILT
from h5pack.native.order import ROUNDS, Pieces, hash_words, permute

pytestmark = pytest.mark.skipif(BUILT is None, reason="the kernels are not built")


@pytest.fixture
def agree(monkeypatch):
    def check(compute):
        monkeypatch.delenv("H5PACK_PARSER", raising=False)
        native = compute()
        monkeypatch.setenv("H5PACK_PARSER", "python")
        assert np.array_equal(native, compute())
        return native

    return check


def test_hashes_are_splitmix64(agree):
    assert agree(lambda: hash_words(np.arange(1, 3), 0)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    words = np.random.default_rng(0).integers(1 << 64, size=70_000, dtype=np.uint64)
    for part in (*(words[length : 2 * length] for length in range(70)), words[::3], words):
        agree(lambda part=part: hash_words(part, (1 << 64) - 5))


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 4097, 70_001, 10**11])
def test_permutations(agree, size):
    random, side = np.random.default_rng(size), int((size - 1) ** 0.5) + 1
    tables = random.integers(side, size=(ROUNDS, side), dtype=np.uint32)
    last = np.arange(max(size - 70_001, 0), size)
    assert len(np.unique(agree(lambda: permute(last, tables, size)))) == len(last)
    for count in range(130):
        cells = random.integers(size, size=count)
        agree(lambda cells=cells: permute(cells, tables, size))


@pytest.mark.parametrize("count", [1, 2, 50, 70_000])
@pytest.mark.parametrize("largest", [2, 1000, 1 << 45])
def test_pieces(agree, count, largest):
    random = np.random.default_rng(count)
    sizes = (random.random(count) ** 8 * largest).astype(np.int64)  # many are empty, and a few are large
    sizes[count // 2] += 1
    ends = np.cumsum(sizes)
    values = np.concatenate([random.integers(ends[-1], size=20_000), ends, ends - 1, [0]]).clip(
        0, ends[-1] - 1
    )
    for threads in (1, 3):
        agree(lambda threads=threads: Pieces(ends).find(values, threads))
    for length in range(100 if count == 50 else 0):
        agree(lambda length=length: Pieces(ends).find(values[length : 2 * length]))


def test_values_out_of_range_are_refused(monkeypatch):
    monkeypatch.delenv("H5PACK_PARSER", raising=False)
    for value in (-1, 9):
        with pytest.raises(ValueError, match="out of range"):
            Pieces(np.array([3, 9])).find(np.array([value]))
        with pytest.raises(ValueError, match="out of range"):
            permute(np.array([value]), np.zeros((ROUNDS, 3), np.uint32), 9)
