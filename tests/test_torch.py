"""The PyTorch adapters, with real workers."""

import json
import multiprocessing
import subprocess
import sys
from itertools import islice

import h5py
import numpy as np
import pytest

import h5pack
from h5pack.reading import batches

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


@pytest.fixture
def store():
    n = np.arange(101)
    with h5pack.Writer("a.h5", compression="blosc", chunk_rows=4) as writer:
        writer.extend(
            {"n": n, "x": np.outer(n, np.ones(999, "u1")), "t": list(map(str, n)), "when": n.astype("M8[s]")}
        )
    with h5pack.open("a.h5") as store:
        yield store


def rows_of(loader):
    found = []
    for batch in loader:
        assert batch["x"][:, -1].tolist() == batch["when"].tolist() == list(map(int, batch["t"]))
        found.append(batch["n"].tolist())
    return found


def expected(store, epoch, shuffle=True, **options):
    return [batch["n"].tolist() for batch in store.batches(8, shuffle=shuffle, epoch=epoch, **options)]


def test_importing_h5pack_does_not_import_torch(store):
    code = "import sys, h5pack; h5pack.open('a.h5')[0]; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_moves_through_epochs_and_resumes(store, shuffle, workers):
    def make():
        return h5pack.torch.loader(
            store, 8, shuffle=shuffle, num_workers=workers, persistent_workers=workers > 0
        )

    loader = make()
    assert isinstance(loader, torch.utils.data.DataLoader) and (len(loader), len(loader.dataset)) == (13, 101)
    assert rows_of(loader) == expected(store, 0, shuffle)
    assert rows_of(islice(loader, 5)) == expected(store, 1, shuffle)[:5]
    state = json.loads(json.dumps(loader.state_dict()))
    assert (state["epoch"], state["batches"]) == (1, 5)
    assert rows_of(loader) == expected(store, 2, shuffle)
    loader.set_epoch(7)
    assert rows_of(loader) == expected(store, 7, shuffle)

    resumed = make()
    resumed.load_state_dict(state)
    resumed.set_epoch(1)
    assert rows_of(resumed) == expected(store, 1, shuffle)[5:]
    assert rows_of(resumed) == expected(store, 2, shuffle)
    with pytest.raises(h5pack.UsageError, match="seed=0"):
        h5pack.torch.loader(store, 8, shuffle=shuffle, seed=1).load_state_dict(state)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_start_any_way_after_use_in_the_parent(store, method):
    with h5py.File("b.h5", "w") as file:  # a filter that only h5py reads
        for name in ("n", "x"):
            file.create_dataset(name, data=store[name][:], compression="lzf")
    both = h5pack.open(["a.h5", "b.h5"], fields=["n", "x"])
    both[[0, -1]]
    checked = both._view.files.columns["x"]._columns[0]._chunks.index.checked
    assert not checked.all()
    loader = h5pack.torch.loader(both, 16, shuffle=True, num_workers=1, multiprocessing_context=method)
    assert sorted(row for batch in loader for row in batch["x"][:, 0].tolist()) == sorted([*range(101)] * 2)
    assert checked.all()  # the worker's checks are the parent's too


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_under_a_default_data_loader(store, workers):
    dataset = h5pack.torch.Dataset(store)
    assert dataset[3]["t"] == "3" and dataset[3]["n"] == 3
    subset, joined = (
        torch.utils.data.Subset(dataset, [9, 2, 2]),
        torch.utils.data.ConcatDataset([dataset] * 2),
    )
    assert rows_of(torch.utils.data.DataLoader(subset, 2, num_workers=workers)) == [[9, 2], [2]]
    assert rows_of(torch.utils.data.DataLoader(joined, 101, num_workers=workers)) == [list(range(101))] * 2


def test_a_subclass_of_dataset_is_asked_for_its_rows(store):
    class Shifted(h5pack.torch.Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["n"] + 100

    assert next(iter(torch.utils.data.DataLoader(Shifted(store), 2))).tolist() == [100, 101]


def test_types_and_transforms(store):
    batch = next(iter(h5pack.torch.loader(store.windows(2, stride=2), 3, dtype={"x": torch.float32})))
    assert (batch["x"].dtype, batch["x"].shape, batch["n"].dtype) == (torch.float32, (3, 2, 999), torch.int64)
    assert batch["t"] == [["0", "1"], ["2", "3"], ["4", "5"]]
    options = {"dtype": {"n": torch.float16}, "transform": lambda fields: fields["n"] / 2}
    halves, rows = next(iter(h5pack.torch.loader(store, 3, with_index=True, **options)))
    assert (halves.dtype, halves.tolist(), rows.tolist()) == (torch.float16, [0, 0.5, 1], [0, 1, 2])
    assert next(iter(torch.utils.data.DataLoader(h5pack.torch.Dataset(store, **options), 2))).tolist() == [
        0,
        0.5,
    ]
    with h5pack.Writer("r.h5", ragged=["r"]) as writer:
        writer.extend({"r": [[1], [2, 3]]})
    assert [row.tolist() for row in next(iter(h5pack.torch.loader(h5pack.open("r.h5"), 2)))["r"]] == [
        [1],
        [2, 3],
    ]
    for options in ({"dtype": "float32"}, {"dtype": {"t": torch.int8}}, {"sampler": []}, {"world_size": 2}):
        with pytest.raises(h5pack.UsageError):
            h5pack.torch.loader(store, 3, **options)


def test_a_type_for_all_fields_changes_no_integer():
    def first(dtype, **fields):
        with h5pack.Writer("t.h5", overwrite=True) as writer:
            writer.extend(fields)
        with h5pack.open("t.h5") as store:
            return next(iter(h5pack.torch.loader(store, 2, dtype=dtype)))

    ids, pixels = np.array([[20_000_001, 3], [5, 7]]), np.full((2, 2), 255, np.uint8)
    batch = first(torch.bfloat16, ids=ids, small=ids.astype(np.int16), pixels=pixels, x=ids / 3)
    assert [each.dtype for each in batch.values()] == [torch.int64, torch.int16, *[torch.bfloat16] * 2]
    table = np.array([[2.0**40, 2.0**30 + 1], [1, 0.5]])
    for data in (ids - 1, table):
        assert first(torch.float32, data=data)["data"].tolist() == data.astype(np.float32).tolist()
    for dtype, data in [
        (torch.float32, ids),
        (torch.float32, ids + np.array([0, 0.5])),
        (torch.float16, ids - 1),
        (torch.int8, pixels),
        (torch.float64, np.full((2, 1), 2**63 - 1)),
    ]:
        with pytest.raises(h5pack.UsageError, match=f"change the integer {int(data[0, 0])} in 'data'"):
            first(dtype, data=data)
        assert first({"data": dtype}, data=data)["data"].dtype == dtype


def test_damage_in_a_worker_reaches_the_loop(store):
    store.close()
    with h5py.File("a.h5") as file:
        address = file["x"].id.get_chunk_info(2).byte_offset
    with open("a.h5", "r+b") as file:
        file.seek(address + 20)
        file.write(b"harm")
    with pytest.raises(h5pack.StoreError, match="field 'x', rows 8 to 11"):
        list(h5pack.torch.loader(h5pack.open("a.h5"), 8, num_workers=1))


def consume(store, state, size, ranks, steps, **options):
    """Up to `steps` batches on each rank, after a state. Gives their rows, and the state after them."""
    rows, states = [], []
    for rank in range(ranks):
        loader = h5pack.torch.loader(store, size, rank=rank, world_size=ranks, **options)
        loader.load_state_dict(state)
        rows.append([batch["n"].tolist() for batch in islice(loader, steps)])
        states.append(json.loads(json.dumps(loader.state_dict())))
    assert len(set(map(len, rows))) == 1 and all(each == states[0] for each in states)
    return [row for own in rows for batch in own for row in batch], states[0]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "weights": "n"}], ids=str)
def test_a_state_loads_under_other_sizes(store, options):
    whole, _ = consume(store, {"epoch": 3, "batches": 0}, 8, 1, None, **options)
    seen, state = [], {"epoch": 3, "batches": 0}
    for size, ranks, steps in [(8, 2, 2), (3, 5, 1), (3, 5, 1), (7, 3, 0), (2, 1, 4), (5, 4, None)]:
        rows, state = consume(store, state, size, ranks, steps, **options)
        seen += rows
    assert sorted(seen) == sorted(whole)
    assert (state["epoch"], state["batches"], "left" in state) == (4, 0, False)


@pytest.mark.parametrize("width", [1, 50])
def test_an_epoch_of_blocks_goes_on_after_a_field_is_attached(store, width, monkeypatch):
    monkeypatch.setattr(batches, "RUN_BYTES", 8400)
    monkeypatch.setattr(batches, "BUFFER_BYTES", 50_000)
    whole, _ = consume(store, {"epoch": 1, "batches": 0}, 8, 1, None, shuffle="blocks")
    seen, state = consume(store, {"epoch": 1, "batches": 0}, 8, 1, 3, shuffle="blocks")
    store.close()
    h5pack.attach("a.h5", {"more": np.ones((101, 20 * width))})
    for steps in (2, None):
        rows, state = consume(h5pack.open("a.h5"), state, 8, 1, steps, shuffle="blocks")
        seen += rows
    assert seen == whole


def test_states_that_cannot_be_loaded(store):
    for saved, steps, loaded, message in [
        ({"shuffle": "blocks"}, 1, {"shuffle": "blocks"}, "batch_size=8 and world_size=1"),
        ({"bucket": "t"}, 1, {"bucket": "t"}, "batch_size=8 and world_size=1"),
        ({"shuffle": True, "weights": "n"}, 1, {"shuffle": True, "balance": "n"}, "other weights="),
        ({"shuffle": True, "weights": "n"}, 1, {"shuffle": True}, "other weights="),
        ({}, 12, {}, "leaves 5 rows of its epoch, too few for 6 ranks"),
    ]:
        _, state = consume(store, {"epoch": 0, "batches": 0}, 8, 1, steps, **saved)
        with pytest.raises(h5pack.UsageError, match=message):
            consume(store, state, 8, 6, None, **loaded)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_takes_the_keywords_of_batches(workers):
    random = np.random.default_rng(0)
    with h5pack.Writer("r.h5", ragged=["r"]) as writer:
        writer.extend(
            {"r": [np.arange(n) for n in random.integers(1, 30, 200)], "y": np.arange(200) % 7 == 0}
        )
    view = h5pack.open("r.h5").select(slice(5, None))
    options = {"shuffle": True, "seed": 2, "balance": "y", "bucket": "r", "pad": -1, "with_index": True}
    loader = h5pack.torch.loader(view, 4, num_workers=workers, dtype={"r": torch.int16}, **options)
    for (batch, rows), (plain, same) in zip(loader, view.batches(4, epoch=0, **options), strict=True):
        assert (batch["r"].dtype, batch["r.length"].dtype) == (torch.int16, torch.int64)
        assert rows.tolist() == same.tolist() and all(batch[n].tolist() == plain[n].tolist() for n in plain)


def test_a_loader_draws_from_torch_as_any_other_does(store):
    states = []
    for loader in (h5pack.torch.loader(store, 50), torch.utils.data.DataLoader(range(5))):
        torch.manual_seed(0)
        list(loader)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
