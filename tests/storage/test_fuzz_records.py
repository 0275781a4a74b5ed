"""The journal and manifest parsers on damaged input, in a process with caps on memory and time."""

import json
import random
import struct
import subprocess
import sys
import warnings
import zlib
from contextlib import suppress

import numpy as np
import pytest

from h5pack.schema import Field
from h5pack.storage.format import Manifest
from h5pack.storage.history import Run
from h5pack.storage.journal import PAGE_BYTES, Journal

JOURNAL = Journal(100, 9000, bytes(range(128)), {0: b"a" * PAGE_BYTES, 2: b"b" * PAGE_BYTES})
MANIFEST = Manifest(rows=5, runs=[Run()]).with_schema(
    (
        Field("x", "array", np.dtype("f4"), (2,), ("a", "b")),
        Field("when", "datetime", np.dtype("M8[s]")),
        Field("a_b", "text", np.dtype("u1"), original="a/b"),
    )
)
ODD = [
    None,
    True,
    -1,
    0,
    2**70,
    1e999,
    "",
    "O",
    "a5",
    "<f3",
    "M8",
    "9" * 400,
    "(9999999,)f8",
    [],
    [[]],
    [0],
    {},
]


def mutate(data, choose):
    data = bytearray(data)
    for _ in range(choose.randint(1, 4)):
        at = choose.randrange(min(len(data), choose.choice([200, len(data)])) + 1)
        data[at : at + choose.choice([0, 1, 1, 8, 5000])] = choose.randbytes(choose.choice([0, 1, 1, 8]))
    return bytes(data)


def fuzz_journal():
    choose = random.Random(0)
    whole = JOURNAL.to_bytes()
    for _ in range(5000):
        damaged = mutate(whole, choose)
        assert damaged == whole or Journal.from_bytes(damaged) is None
        body = mutate(whole[:-4], choose)
        if parsed := Journal.from_bytes(body + struct.pack("<I", zlib.crc32(body))):
            assert parsed.floor <= parsed.end
            assert {len(page) for page in parsed.pages.values()} <= {PAGE_BYTES}


def variants(node):
    """The JSON value with any one part replaced or missing."""
    yield from ODD
    if isinstance(node, dict):
        for key, value in node.items():
            yield {name: other for name, other in node.items() if name != key}
            yield from ({**node, key: variant} for variant in variants(value))
    elif isinstance(node, list):
        for at, value in enumerate(node):
            yield from ([*node[:at], variant, *node[at + 1 :]] for variant in variants(value))


def fuzz_manifest():
    choose = random.Random(0)
    whole = MANIFEST.to_json()
    cases = [json.dumps(variant).encode() for variant in variants(json.loads(whole))]
    for case in [*cases, *(mutate(whole, choose) for _ in range(5000)), b"[" * 100_000, b"1" * 100_000]:
        parsed = None
        with suppress(ValueError):
            parsed = Manifest.from_json(case)
        if parsed:
            assert Manifest.from_json(parsed.to_json()).schema == parsed.schema
            assert all(field.describe() for field in parsed.schema)


def test_records_round_trip():
    assert Journal.from_bytes(JOURNAL.to_bytes()) == JOURNAL
    assert Manifest.from_json(MANIFEST.to_json()) == MANIFEST


@pytest.mark.parametrize("fuzzer", ["fuzz_journal", "fuzz_manifest"])
def test_damage_is_refused_within_the_caps(fuzzer):
    subprocess.run([sys.executable, __file__, fuzzer], check=True, timeout=120)


if __name__ == "__main__":
    warnings.simplefilter("error")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    globals()[sys.argv[1]]()
