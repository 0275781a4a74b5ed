"""PyTorch adapters: `loader` for training loops, and `Dataset` for a DataLoader of your own."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import H5packWarning, UsageError, quote, quote_some
from h5pack.reading.batches import BatchOptions, Epoch, Shuffle
from h5pack.reading.indexing import whole_number
from h5pack.reading.progress import Position, Progress
from h5pack.reading.store import Store

try:
    import torch
    import torch.distributed
    import torch.utils.data
except ImportError as error:
    raise ImportError("h5pack.torch needs PyTorch: pip install torch") from error

__all__ = ["Dataset", "Loader", "loader"]

_Types = torch.dtype | Mapping[str, torch.dtype] | None
_Transform = Callable[[dict[str, Any]], Any] | None


class Dataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset of dicts, one for each row. A DataLoader's batch is fetched in one read.

    Numbers become tensors, datetimes int64 tensors, and text stays str. One ``dtype`` applies to ``data``,
    to number fields with several values a row and, if it is a float type, to all float fields; so integer
    labels keep their type. A dict gives a type for each field named. ``transform`` gets each row's dict.
    """

    def __init__(self, store: Store, *, dtype: _Types = None, transform: _Transform = None) -> None:
        _check_store(store)
        self.store = store
        self.transform = transform
        self._types = _choose_types(store, dtype)

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: Any) -> Any:
        """One row or, for a list of rows, a whole batch."""
        return self._transformed(self._tensors(self.store[index]))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        batch = self._tensors(self.store[list(indices)])
        rows = zip(*batch.values(), strict=True)
        return [self._transformed(dict(zip(batch, row, strict=True))) for row in rows]

    def _tensors(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: _as_tensor(name, values, self._types.get(name)) for name, values in fields.items()}

    def _transformed(self, fields: dict[str, Any]) -> Any:
        return fields if self.transform is None else self.transform(fields)


class _BatchKey(NamedTuple):
    """What a worker is sent for each batch: the epoch and batch number, and the rank that it is for."""

    position: Position
    rank: int


class _Sampler(Progress, torch.utils.data.Sampler[_BatchKey]):
    """A loader's ``sampler``: the keys of this rank's batches, from where the loader stands."""

    def __init__(self, batching: BatchOptions, rank: int, world_size: int, *, follows_group: bool) -> None:
        super().__init__(batching, rank, world_size)
        #: Whether the rank and world size were left to `torch.distributed`.
        self.follows_group = follows_group

    def __len__(self) -> int:
        return self.edges.batches

    def __iter__(self) -> Iterator[_BatchKey]:
        return (_BatchKey(position, self.rank) for position in self.position.onwards(self.batching))


class _AllRanksSampler:
    """A loader's ``batch_sampler``: the keys of all ranks' batches, step by step.

    The loader does not use it. accelerate builds a DataLoader of its own on it, and deals its batches out
    in turn, which gives each process its own. Lightning makes a new one to hand over its ``sampler``.
    """

    def __init__(self, sampler: Any, batch_size: None = None, drop_last: bool = False) -> None:
        self.sampler = sampler
        # A size would tell accelerate that keys are lists of rows, which it may cut and pad.
        self.batch_size = batch_size
        self.drop_last = drop_last

    def _world_size(self) -> int:
        return int(_find_ranks()[1] if self.sampler.follows_group else self.sampler.world_size)

    def __len__(self) -> int:
        batching, ranks = self.sampler.batching, self._world_size()
        return ranks * Position(0, batching.batch_size, ranks).edges(batching, 0).batches

    def __iter__(self) -> Iterator[_BatchKey]:
        batching, ranks = self.sampler.batching, self._world_size()
        positions = self.sampler.position.resized(batching, ranks).onwards(batching)
        return (_BatchKey(position, rank) for position in positions for rank in range(ranks))


class _BatchDataset(Dataset):
    """A loader's ``dataset``, which also gives a whole batch for a key."""

    def __init__(self, store: Store, progress: _Sampler, with_index: bool, **options: Any) -> None:
        super().__init__(store, **options)
        self.progress = progress
        self.with_index = with_index
        #: For each process and rank, the position that should be asked for next, and its batches.
        self._reading: dict[tuple[int, int], tuple[Position, Generator[Any, None, None]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reading": {}}

    def set_epoch(self, epoch: int) -> None:
        """accelerate calls this when it cannot reach the sampler."""
        self.progress.set_epoch(epoch)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, _BatchKey):
            return super().__getitem__(index)
        position, reader = index.position, (os.getpid(), index.rank)
        worker = torch.utils.data.get_worker_info()
        step = 1 if worker is None else worker.num_workers  # a DataLoader sends keys to its workers in turn
        expected, batches = self._reading.pop(reader, (None, None))
        if batches is None or expected != position:
            batches = self.read(position, index.rank, step)
        batch = next(batches)
        if position.batches + step < position.edges(self.progress.batching, 0).batches:
            self._reading[reader] = position._replace(batches=position.batches + step), batches
        return self.finish(batch)

    def __getitems__(self, indices: Any) -> Any:
        return self[indices] if isinstance(indices, _BatchKey) else super().__getitems__(indices)

    def read(self, position: Position, rank: int, step: int = 1) -> Generator[Any, None, None]:
        """Batches of tensors from a position on, read ahead. Each still needs `finish`."""
        epoch = Epoch(self.progress.batching, position.epoch, rank, position.world_size, position.runs_left())
        convert = partial(_as_tensors, self._types)
        return epoch.batches(position.batches, step, with_index=self.with_index, convert=convert)

    def finish(self, batch: Any) -> Any:
        """Apply the user's transform to a batch from `read`."""
        if self.with_index:
            return self._transformed(batch[0]), torch.tensor(batch[1])
        return self._transformed(batch)


class Loader(torch.utils.data.DataLoader[Any]):
    """The DataLoader that `loader` makes. Each pass over it is the next epoch, even after a ``break``."""

    def __init__(self, dataset: _BatchDataset, **options: Any) -> None:
        if (rebuilt := options.get("batch_sampler")) is not None:
            dataset = _for_lightning(dataset, rebuilt.sampler, rebuilt.drop_last)
        self._source = dataset
        self._progress = dataset.progress
        ours = {"batch_size": None, "shuffle": None, "sampler": self._progress, "batch_sampler": None}
        super().__init__(dataset, **{"collate_fn": _as_is, **options, **ours})
        # DataLoader takes a sampler or a batch sampler, and other libraries look for both.
        vars(self)["batch_sampler"] = _AllRanksSampler(
            self._progress, drop_last=self._progress.batching.drop_last
        )

    @property
    def _index_sampler(self) -> _Sampler:
        """Where DataLoader takes its keys from. It would otherwise prefer the ``batch_sampler``."""
        return self._progress

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next if none is."""
        return self._progress.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position in it from `load_state_dict` is kept."""
        self._progress.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # This is a generator, so nothing happens before the first batch is asked for. Lightning calls
        # `set_epoch` only after `iter`.
        progress = self._progress
        if progress.follows_group and progress.world_size == 1 and _find_ranks()[1] > 1:
            warnings.warn(
                "this loader was made before torch.distributed was initialised, so every rank gets every "
                "row; make it afterwards, or pass world_size=1 if that is meant",
                H5packWarning,
                stacklevel=2,
            )
        this_pass = progress.begin()
        # This also draws from torch's generator, as any DataLoader does.
        batches: Iterator[Any] = super().__iter__()
        if not self.num_workers and not self.pin_memory:  # its own steps cost more than a small batch
            batches = self._source.read(progress.position, progress.rank)
            if self._source.with_index or self._source.transform is not None:
                batches = map(self._source.finish, batches)
            if self.collate_fn is not _as_is:
                batches = map(self.collate_fn, batches)
        for batch in batches:
            this_pass.consumed += 1
            yield batch
        progress.end(this_pass)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batches consumed, not those fetched ahead. It is the same on every rank."""
        return self._progress.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a `state_dict`, with any number of workers.

        Under another world size or batch size, the rest of that epoch holds every unseen row once.
        """
        self._progress.load(state)


def loader(
    store: Store,
    batch_size: int,
    *,
    shuffle: Shuffle = False,
    seed: int = 0,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    with_index: bool = False,
    weights: Any = None,
    balance: Any = None,
    bucket: str | None = None,
    pad: Any = None,
    dtype: _Types = None,
    transform: _Transform = None,
    **options: Any,
) -> Loader:
    """A DataLoader of the batches that `Store.batches` gives, as dicts of tensors.

    ``rank`` and ``world_size`` come from `torch.distributed` if it has been initialised, or later from
    Lightning or accelerate. ``dtype`` is as in `Dataset`; ``transform`` gets each whole batch, in the worker.
    ``num_workers``, ``pin_memory`` and other ``options`` go to DataLoader.
    """
    if taken := options.keys() & {"sampler", "batch_sampler"}:
        raise UsageError(
            f"loader orders the rows itself; for {taken.pop()}=, give h5pack.torch.Dataset to a DataLoader"
        )
    if not options.get("in_order", True):
        raise UsageError("in_order=False would make the loader's state wrong")
    _check_store(store)
    follows_group = rank is None and world_size is None
    group_rank, group_size = _find_ranks()
    world_size = whole_number(group_size if world_size is None else world_size, "world_size", 1)
    if rank is None and world_size != 1 and group_rank is None:
        raise UsageError("world_size= needs rank=, or every process would read the same rows")
    if rank is None:
        rank = 0 if world_size == 1 else group_rank
    batching = BatchOptions(
        store._view,
        batch_size,
        shuffle=shuffle,
        seed=seed,
        drop_last=drop_last,
        weights=weights,
        balance=balance,
        bucket=bucket,
        pad=pad,
    )
    sampler = _Sampler(batching, whole_number(rank, "rank"), world_size, follows_group=follows_group)
    return Loader(_BatchDataset(store, sampler, with_index, dtype=dtype, transform=transform), **options)


def _check_store(store: object) -> None:
    if not isinstance(store, Store):
        raise UsageError(f"expected a store from h5pack.open, not {type(store).__name__}")


def _find_ranks() -> tuple[int | None, int]:
    """The rank and world size in `torch.distributed`, or None and 1 if it has not been initialised."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None, 1


def _for_lightning(dataset: _BatchDataset, sampler: Any, drop_last: bool) -> _BatchDataset:
    """The dataset of the loader that Lightning makes from ours, with its own sampler and ``drop_last``."""
    old, batching = dataset.progress, copy(dataset.progress.batching)
    batching.drop_last = drop_last
    ranks, follows_group = (old.rank, old.world_size), old.follows_group
    if follows_group and isinstance(sampler, torch.utils.data.DistributedSampler):
        ranks, follows_group = (sampler.rank, sampler.num_replicas), False
    elif isinstance(sampler, torch.utils.data.SequentialSampler):  # overfit_batches= turns shuffling off
        batching.shuffle, batching.weights = False, None
    dataset = copy(dataset)
    dataset.progress = _Sampler(batching, *ranks, follows_group=follows_group)
    dataset.progress.move(old.position.resized(batching, ranks[1]))
    return dataset


def _as_is(batch: Any) -> Any:
    return batch


def _choose_types(store: Store, dtype: _Types) -> dict[str, torch.dtype]:
    """The torch type of each field that ``dtype=`` converts."""
    fields = store._view.fields
    if isinstance(dtype, torch.dtype):
        return {
            name: dtype
            for name, field in fields.items()
            if field.kind in ("array", "ragged")
            and field.dtype.kind in ("biufc" if dtype.is_complex else "biuf")
            and (
                name == "data"
                or field.shape
                or field.varies
                or (field.dtype.kind == "f" and dtype.is_floating_point)
            )
        }
    types = {} if dtype is None else dtype
    if not isinstance(types, Mapping) or not all(isinstance(each, torch.dtype) for each in types.values()):
        raise UsageError(f"dtype= takes a torch type such as torch.float32, or a dict of them, not {dtype!r}")
    numbers = [name for name, field in fields.items() if field.kind != "text"]
    if unknown := [name for name in types if name not in numbers]:
        raise UsageError(
            f"dtype= names {quote_some(unknown)}; the number fields are {quote_some(numbers, 20)}"
        )
    return dict(types)


def _as_tensors(types: dict[str, torch.dtype], name: str, batches: Iterable[Any]) -> Iterable[Any]:
    """Convert one field of several batches to tensors, at less cost than `_as_tensor` on each."""
    dtype = types.get(name)
    if not isinstance(batches, np.ndarray) or batches.dtype.kind == "O":
        return (_as_tensor(name, values, dtype) for values in batches)
    if _as_tensor(name, batches[:0], None).dtype == dtype:
        dtype = None
    tensors = map(torch.from_numpy, batches.view(np.int64) if batches.dtype.kind in "Mm" else batches)
    return tensors if dtype is None else (tensor.to(dtype) for tensor in tensors)


def _as_tensor(name: str, values: Any, dtype: torch.dtype | None) -> Any:
    """One field's values as a tensor, or a list of them if ragged. Text stays str."""
    if isinstance(values, str):
        return values
    if isinstance(values, list):
        return [_as_tensor(name, each, dtype) for each in values]
    array = np.asarray(values)
    if array.dtype.kind == "O":
        return array.tolist()
    try:
        tensor = torch.from_numpy(array.view(np.int64) if array.dtype.kind in "Mm" else array)
    except TypeError as error:
        raise UsageError(
            f"torch has no type for {quote(name)}, {array.dtype}; leave it out with fields="
        ) from error
    return tensor if dtype is None else tensor.to(dtype)
