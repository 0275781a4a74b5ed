"""The hash table of keys agrees with a dict."""

import numpy as np
import pytest

from h5pack.native.keys import NO_KEY, KeyIndex, Keys
from h5pack.schema import Text


def as_text(numbers):
    text = Text.of(
        "" if number == NO_KEY else f"{number:x}" * (number % 4 + 1) + "." * (number % 4)
        for number in numbers.tolist()
    )
    return Keys(text.values, text.offsets)


@pytest.mark.parametrize("parser", ["native", "python"])
@pytest.mark.parametrize("kind", [Keys, as_text])
@pytest.mark.parametrize("count", [0, 1, 2, 33, 5000])
def test_rows_are_found_by_their_keys(monkeypatch, parser, kind, count):
    monkeypatch.setenv("H5PACK_PARSER", "python") if parser == "python" else None
    random = np.random.default_rng(count)
    keys = random.permutation(3 * count)[:count] * 1_000_003
    keys[5::7] = NO_KEY
    wanted = np.append(random.integers(3 * count + 1, size=100) * 1_000_003, NO_KEY)
    rows = {key: row for row, key in enumerate(keys.tolist()) if key != NO_KEY}
    index = KeyIndex(kind(keys))
    assert index.repeated == -1
    assert index.find(kind(wanted)).tolist() == [rows.get(key, -1) for key in wanted.tolist()]
    assert KeyIndex(kind(np.concatenate([keys, keys]))).repeated == (count or -1)
