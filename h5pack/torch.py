"""PyTorch adapters: `loader` for training loops, and `Dataset` for a DataLoader of your own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import UsageError, quote, quote_some
from h5pack.reading.batches import Epoch, Shuffle, plan_share
from h5pack.reading.indexing import whole_number
from h5pack.reading.order import Share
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
        if not isinstance(store, Store):
            raise UsageError(f"expected a store from h5pack.open, not {type(store).__name__}")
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


class _Ticket(NamedTuple):
    """All that a worker needs to make a batch, so that persistent workers follow the epoch too."""

    epoch: int
    batch: int


class _BatchDataset(Dataset):
    """A `Dataset` that also gives whole batches for tickets."""

    share: Share
    shuffle: Shuffle
    seed: int
    with_index: bool
    _epoch: Epoch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_epoch": None}

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, _Ticket):
            return super().__getitem__(index)
        epoch = self._epoch
        if epoch is None or epoch.number != index.epoch:
            epoch = self._epoch = Epoch(self.store._view, self.share, self.shuffle, self.seed, index.epoch)
        [(fields, rows)] = epoch.read(index.batch, index.batch + 1)
        batch = self._transformed(self._tensors(fields))
        return (batch, torch.tensor(rows)) if self.with_index else batch


class _Tickets(torch.utils.data.Sampler[_Ticket]):
    """Where a loader stands: its epoch, and how many of that epoch's batches have been consumed."""

    def __init__(self, batches: int) -> None:
        self.batches = batches
        self.epoch = 0
        self.consumed = 0
        self.begun = False

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[_Ticket]:
        epoch = self.epoch
        return (_Ticket(epoch, batch) for batch in range(self.consumed, self.batches))

    def move(self, epoch: int, consumed: int = 0) -> None:
        self.epoch, self.consumed, self.begun = epoch, consumed, False

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0)
        if self.begun or epoch != self.epoch:
            self.move(epoch)


class Loader(torch.utils.data.DataLoader[Any]):
    """The DataLoader that `loader` makes. Each pass over it is the next epoch, even after a ``break``."""

    def __init__(self, dataset: _BatchDataset, options: dict[str, Any]) -> None:
        self._source = dataset
        self._tickets = _Tickets(dataset.share.batches)
        self._passes = 0
        super().__init__(dataset, batch_size=None, sampler=self._tickets, **{"collate_fn": _as_is, **options})

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next if none is."""
        return self._tickets.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position in it from `load_state_dict` is kept."""
        self._tickets.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._tickets.begun:
            self._tickets.move(self.epoch + 1)
        self._tickets.begun = True
        self._passes += 1
        return self._count(super().__iter__(), self._passes)

    def _count(self, batches: Iterator[Any], number: int) -> Iterator[Any]:
        tickets = self._tickets
        for batch in batches:
            tickets.consumed += tickets.begun and number == self._passes
            yield batch
        if tickets.begun and number == self._passes:
            tickets.move(self.epoch + 1)

    def _settings(self) -> dict[str, Any]:
        source, share = self._source, self._source.share
        sizes = {name: getattr(share, name) for name in ("rows", "batch_size", "world_size", "drop_last")}
        return {**sizes, "shuffle": source.shuffle, "seed": source.seed}

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batches consumed, not those fetched ahead. It is the same on every rank."""
        return {"epoch": self.epoch, "batches": self._tickets.consumed, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a `state_dict`, with any number of workers."""
        epoch, batches = (
            whole_number(state.get(key), f"the state's {key}", 0) for key in ("epoch", "batches")
        )
        for name, value in self._settings().items() if batches else ():
            if state.get(name) != value:
                raise UsageError(
                    f"the state was saved within an epoch with {name}={state.get(name)!r}, and this loader "
                    f"has {name}={value!r}; use the same, or start a whole epoch with set_epoch"
                )
        if batches > len(self):
            raise UsageError(f"the state has consumed {batches} batches, but an epoch has {len(self)}")
        self._tickets.move(epoch, batches)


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
    dtype: _Types = None,
    transform: _Transform = None,
    **options: Any,
) -> Loader:
    """A DataLoader of the batches that `Store.batches` gives, as dicts of tensors.

    ``rank`` and ``world_size`` come from `torch.distributed` if it has been initialised. ``dtype`` is as
    in `Dataset`; ``transform`` gets each whole batch, in the worker. ``num_workers``, ``pin_memory`` and
    other ``options`` go to DataLoader.
    """
    if taken := options.keys() & {"sampler", "batch_sampler"}:
        raise UsageError(
            f"loader orders the rows itself; for {taken.pop()}=, give h5pack.torch.Dataset to a DataLoader"
        )
    if not options.get("in_order", True):
        raise UsageError("in_order=False would make the loader's state wrong")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        world_size = torch.distributed.get_world_size() if world_size is None else world_size
        rank = torch.distributed.get_rank() if rank is None and world_size != 1 else rank
    if rank is None and world_size not in (None, 1):
        raise UsageError("world_size= needs rank=, or every process would read the same rows")
    dataset = _BatchDataset(store, dtype=dtype, transform=transform)
    ranks = 1 if world_size is None else world_size
    dataset.share = plan_share(store._view, batch_size, shuffle, rank or 0, ranks, drop_last)
    dataset.shuffle, dataset.seed, dataset.with_index = shuffle, whole_number(seed, "seed"), with_index
    return Loader(dataset, options)


def _as_is(batch: Any) -> Any:
    return batch


def _choose_types(store: Store, dtype: _Types) -> dict[str, torch.dtype]:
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


def _as_tensor(name: str, values: Any, dtype: torch.dtype | None) -> Any:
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
