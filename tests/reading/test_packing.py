"""Packed rows are the documents end to end, however they are stored."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pytest

import h5pack
from h5pack import H5packWarning, StoreError, UsageError
from h5pack.reading import packing

LENGTHS = [0, 5, 1, 0, 0, 40, 7, 8, 3, 0, 13, 0]
DOCUMENTS = [np.arange(length, dtype=np.uint16) + 100 * n for n, length in enumerate(LENGTHS)]


def write(path, documents=DOCUMENTS, **options):
    with h5pack.Writer(path, ragged=["tokens", "labels"], **options) as writer:
        writer.extend({"tokens": documents, "labels": [each % 2 == 0 for each in documents]})
    return h5pack.open(path)


def check(store, documents, length):
    packed = pickle.loads(pickle.dumps(store.pack("tokens", length, pad=9)))
    tokens, places = np.concatenate(documents), np.concatenate([np.arange(len(d)) for d in documents])
    expected = {
        name: np.append(values, [fill] * (-len(values) % length)).reshape(-1, length)
        for name, values, fill in [("tokens", tokens, 9), ("tokens.position", places, -1)]
    }
    assert packed["tokens"][:].dtype == packed["tokens"].dtype == store["tokens"].dtype
    for index in (slice(None), slice(0, 0), -1, [-1, 0, -1, 0]):
        np.testing.assert_equal(packed[index], {name: values[index] for name, values in expected.items()})
    for shuffle in (False, True, "blocks"):
        for batch, rows in packed.batches(3, shuffle=shuffle, epoch=0, with_index=True):
            np.testing.assert_equal(batch, {name: values[rows] for name, values in expected.items()})


@pytest.mark.parametrize("length", [1, 7, 8, 1000])
def test_rows_are_the_documents_end_to_end(length):
    store, order = write("a.h5"), [10, 5, 5, 0, 1, 2]
    check(store, DOCUMENTS, length)
    check(store.select(order), [DOCUMENTS[n] for n in order], length)
    check(store.windows(2, stride=2, last=["tokens", "labels"]), DOCUMENTS[1::2], length)
    write("b.h5", DOCUMENTS[::-1], compression="blosc")
    check(h5pack.open(["a.h5", "b.h5"]), DOCUMENTS + DOCUMENTS[::-1], length)


def test_patches_and_packed_rows_are_documents_too():
    store = write("a.h5").select([5, 6, 10])
    for view in (store.patches((4,), fields="tokens"), store.pack("tokens", 6, drop_last=True)):
        check(view, list(view["tokens"][:]), 7)


def test_documents_that_are_read_whole(monkeypatch):
    """Those of another program, those of one length, and those whose type must be widened."""
    monkeypatch.setattr(packing, "_TABLE_POSITIONS", 6)
    with h5py.File("other.h5", "w") as file:
        file.create_dataset("tokens", data=np.array(DOCUMENTS, object), dtype=h5py.vlen_dtype(np.uint16))
        file["square/tokens"] = square = np.arange(30).reshape(6, 5)
    check(h5pack.open("other.h5", fields="tokens"), DOCUMENTS, 8)
    check(h5pack.open("other.h5", group="square"), list(square), 8)
    write("a.h5"), write("b.h5", wide := [np.arange(9) + 70_000])
    check(h5pack.open(["a.h5", "b.h5"]), DOCUMENTS + wide, 8)


def test_no_token_is_left_out_in_silence():
    store = write("a.h5")
    with pytest.warns(H5packWarning, match="last 5 tokens fill no row of 8 .* pad=0"):
        assert len(store.pack("tokens", 8)) == 9
    assert "less the last 5 tokens" in repr(store.pack("tokens", 8, drop_last=True))
    assert len(store.pack("tokens", 7)) == 11
    assert len(store.select([]).pack("tokens", 7)) == 0


def test_several_fields_and_views_of_packed_rows():
    packed = write("a.h5").pack(["tokens", "labels"], 8, pad={"tokens": 1, "labels": False})
    assert packed.fields == ["tokens", "labels", "tokens.position"]
    assert np.array_equal(packed["labels"][:], packed["tokens"][:] % 2 == 0)
    assert packed.stored_rows[:3].tolist() == [1, 5, 5] and len(packed.sources) == 1
    first, second = packed.split(0.5, 0.5, by="order")
    assert np.array_equal(second["tokens"][:], packed["tokens"][len(first) :])
    assert np.array_equal(packed.windows(2, stride=2)["tokens"][1], packed["tokens"][2:4])
    h5pack.convert(packed, "packed.h5")
    np.testing.assert_equal(h5pack.open("packed.h5")[:], packed[:])


def test_a_row_does_not_cost_its_whole_document():
    packed = write("a.h5", [np.arange(1 << 21, dtype=np.int32)]).pack("tokens", 128)
    tracemalloc.start()
    row = packed[10_000]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row["tokens"][0] == row["tokens.position"][0] == 1_280_000 and peak < 1 << 20


def test_damage_names_the_documents():
    write("a.h5", compression="none").close()
    with h5py.File("a.h5") as file:
        address = file["tokens/values"].id.get_chunk_info(0).byte_offset
    with open("a.h5", "r+b") as file:
        file.seek(address)
        file.write(b"\xff")
    with pytest.raises(StoreError, match=r"rows? 5 "):
        h5pack.open("a.h5").pack("tokens", 7)[2]


def test_refusals():
    with h5pack.Writer("a.h5", ragged=["a", "b"]) as writer:
        writer.append({"a": np.arange(3, dtype=np.uint8), "b": np.arange(4), "n": 1, "word": "text"})
    store = h5pack.open("a.h5")
    for message, call in {
        r"sequences \('a', 'b'\), not 'n'": lambda: store.pack("n", 2),
        "not 'word'": lambda: store.pack("word", 2),
        "other lengths": lambda: store.pack(["a", "b"], 2),
        "at least 1": lambda: store.pack("a", 0),
        "pad=-1 is no value": lambda: store.pack("a", 2, pad=-1),
        "either pad= or drop_last=": lambda: store.pack("a", 2, pad=0, drop_last=True),
        "split them before": lambda: store.select([0, 0]).pack("a", 1).split(0.5, 0.5, by="order"),
    }.items():
        with pytest.raises(UsageError, match=message):
            call()
