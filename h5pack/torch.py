"""PyTorch adapters: `loader` for training loops, and `Dataset` for a DataLoader of your own."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import UsageError, quote
from h5pack.reading.augment import Augment, Augmentation, Sizes
from h5pack.reading.batches import BatchOptions, Bookmark, Epoch, Shuffle
from h5pack.reading.indexing import check_names, whole_number
from h5pack.reading.progress import Progress
from h5pack.reading.scanning import scan_view
from h5pack.reading.store import Store
from h5pack.schema import Field
from h5pack.units import MIB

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
    to number fields with several values a row and, if it is a float type, to all float fields. It never
    changes an integer: a field whose type has integers that it cannot hold is left alone, and in ``data``
    such a value is an error. A dict gives a type for each field named. ``transform`` gets each row's dict.
    """

    def __init__(self, store: Store, *, dtype: _Types = None, transform: _Transform = None) -> None:
        _check_store(store)
        if store._view.parts and not isinstance(self, _BatchDataset):
            raise UsageError(
                "a DataLoader's own order would lose the shares of a mix; use h5pack.torch.loader"
            )
        self.store = store
        self.transform = transform
        self._casts = _choose_casts(store, dtype)

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: Any) -> Any:
        """One row or, for a list of rows, a whole batch."""
        return self._transformed(self._tensors(self.store[index]))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not Dataset.__getitem__:  # a DataLoader would pass over a subclass's
            return [self[index] for index in indices]
        batch = self._tensors(self.store[list(indices)])
        rows = zip(*batch.values(), strict=True)
        return [self._transformed(dict(zip(batch, row, strict=True))) for row in rows]

    def _tensors(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: _as_tensor(name, values, self._casts.get(name)) for name, values in fields.items()}

    def _transformed(self, fields: dict[str, Any]) -> Any:
        return fields if self.transform is None else self.transform(fields)


class _BatchKey(NamedTuple):
    """What a worker is sent for each batch: its place, its rank, and ``even`` as in `Epoch`."""

    mark: Bookmark
    rank: int
    even: bool = False


class _Sampler(Progress, torch.utils.data.Sampler[_BatchKey]):
    """A loader's ``sampler``: the keys of this rank's batches, from where the loader stands."""

    #: Whether the rank and world size were left to `torch.distributed`.
    follows_group = False
    #: Whether a pass has been asked for and not begun. Only Lightning sets the epoch then.
    is_waiting = False

    def set_epoch(self, number: int) -> None:
        super().set_epoch(number)
        if self.is_waiting and self.overruns:
            raise UsageError(
                "Lightning would end the resumed epoch early, as it counts the batches of the old size; "
                "resume with the same batch_size= and devices, or from a checkpoint at the end of an epoch"
            )

    def join_group(self) -> None:
        """Take the ranks of a process group, which may be younger than the loader."""
        if self.follows_group and (ranks := _find_ranks()):
            self.share(*ranks)

    def __len__(self) -> int:
        self.join_group()
        return super().__len__()

    def __iter__(self) -> Iterator[_BatchKey]:
        return (_BatchKey(mark, self.rank) for mark in self.onwards())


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

    def __len__(self) -> int:
        return len(self.sampler) * int(self.sampler.mark.world_size)

    def __iter__(self) -> Iterator[_BatchKey]:
        self.sampler.join_group()
        marks, even = self.sampler.onwards(), _follow_accelerate(self.sampler)
        yield from (_BatchKey(mark, rank, even) for mark in marks for rank in range(mark.world_size))


def _follow_accelerate(progress: _Sampler) -> bool:
    """Count the pass that accelerate's loader is starting. Gives whether it wants batches of equal size."""
    accelerate = sys.modules.get("accelerate")
    prepared: Any = accelerate and accelerate.state.GradientState().active_dataloader
    if prepared is None or getattr(prepared.dataset, "progress", None) is not progress:
        return False
    dealer, mark = prepared.batch_sampler, progress.mark
    while hasattr(dealer, "skip_batches"):
        dealer = dealer.batch_sampler
    if getattr(dealer, "num_processes", 1) != mark.world_size:
        raise UsageError(
            f"accelerate does not deal the batches to this loader's {mark.world_size} ranks; leave "
            "dispatch_batches off, and give rank= and world_size= only as its data-parallel ones"
        )
    edges, this_pass = mark.edges(progress.batching), progress.begin()
    this_pass.consumed = len(progress) - len(prepared)  # by skip_first_batches
    if progress.mark.batches >= edges.batches:  # accelerate does not count an empty pass
        progress.choose_epoch(mark.epoch + 1)
    inner = prepared.base_dataloader

    def count() -> Any:
        this_pass.consumed += 1
        if prepared.end_of_dataloader:
            progress.end(this_pass)
        return type(inner).state_dict(inner) if prepared.use_stateful_dataloader else progress.state()

    # Workers fetch ahead, but accelerate asks its DataLoader for a state just before it gives each batch.
    inner.state_dict = count
    is_odd = edges.rows % edges.world_size > 0 and not edges.drop_last
    even = is_odd and getattr(dealer, "even_batches", False)
    if even:  # gather_for_metrics keeps this many rows of the last step
        prepared.remainder = edges.rows % (edges.batch_size * edges.world_size)
    return even


class _BatchDataset(Dataset):
    """A loader's ``dataset``, which also gives a whole batch for a key."""

    def __init__(self, store: Store, progress: _Sampler, with_index: bool, **options: Any) -> None:
        super().__init__(store, **options)
        self.progress = progress
        self.with_index = with_index
        #: For each process, the key that should be asked for next, and the batches from there on.
        self._reading: dict[int, tuple[_BatchKey, Generator[Any, None, None]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reading": {}}

    def set_epoch(self, epoch: int) -> None:
        """accelerate calls this when it cannot reach the sampler."""
        self.progress.set_epoch(epoch)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, _BatchKey):
            return super().__getitem__(key)
        worker = torch.utils.data.get_worker_info()
        step = 1 if worker is None else worker.num_workers  # a DataLoader sends keys to its workers in turn
        expected, batches = self._reading.pop(os.getpid(), (None, None))
        if batches is None or expected != key:
            batches = self.read(key, step)
        batch, following = next(batches), key.mark._replace(batches=key.mark.batches + step)
        if following.batches < following.edges(self.progress.batching).batches:
            self._reading[os.getpid()] = key._replace(mark=following), batches
        return self.finish(batch)

    def __getitems__(self, indices: Any) -> Any:
        return self[indices] if isinstance(indices, _BatchKey) else super().__getitems__(indices)

    def read(self, key: _BatchKey, step: int = 1) -> Generator[Any, None, None]:
        """Batches of tensors from a key on, read ahead. Each still needs `finish`."""
        epoch, convert = Epoch(self.progress.batching, *key), partial(_as_tensors, self._casts)
        return epoch.batches(key.mark.batches, step, with_index=self.with_index, convert=convert)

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
        drop_last = self._progress.batching.drop_last
        vars(self)["batch_sampler"] = _AllRanksSampler(self._progress, drop_last=drop_last)

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next if none is."""
        return self._progress.mark.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position in it from `load_state_dict` is kept."""
        self._progress.choose_epoch(epoch)

    def __len__(self) -> int:
        return len(self._progress)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._progress.is_waiting = True
        return self._pass()

    def _pass(self) -> Iterator[Any]:
        # Nothing happens before the first batch is asked for, as Lightning calls `set_epoch` after `iter`.
        progress = self._progress
        progress.is_waiting = False
        progress.join_group()
        this_pass = progress.begin()
        # DataLoader would prefer the batch sampler. It also draws from torch's generator here, as any does.
        for_others, vars(self)["batch_sampler"] = self.batch_sampler, None
        try:
            batches: Iterator[Any] = super().__iter__()
        finally:
            vars(self)["batch_sampler"] = for_others
        if not self.num_workers and not self.pin_memory:  # DataLoader's iterator costs more than a batch
            batches = self._source.read(_BatchKey(progress.mark, progress.rank))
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
        self._progress.join_group()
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
    resize: Sizes = None,
    nearest: Iterable[str] | None = None,
    crop: Sizes = None,
    augment: Augment | None = None,
    dtype: _Types = None,
    transform: _Transform = None,
    **options: Any,
) -> Loader:
    """A DataLoader of the batches that `Store.batches` gives, as dicts of tensors.

    ``rank`` and ``world_size`` come from `torch.distributed`, even if that is initialised later.
    ``dtype`` is as in `Dataset`; ``transform`` gets each whole batch, in the worker.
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
    group_rank, group_size = _find_ranks() or (None, 1)
    world_size = whole_number(group_size if world_size is None else world_size, "world_size", 1)
    if rank is None and world_size != 1 and group_rank is None:
        raise UsageError("world_size= needs rank=, or every process would read the same rows")
    if rank is None:
        rank = 0 if world_size == 1 else group_rank
    augmentation = Augmentation(store._view, resize, nearest, crop, augment)
    batching = BatchOptions(
        store._view, batch_size, shuffle, seed, drop_last, weights, balance, bucket, pad, augmentation
    )
    sampler = _Sampler(batching, whole_number(rank, "rank"), world_size)
    sampler.follows_group = follows_group
    return Loader(_BatchDataset(store, sampler, with_index, dtype=dtype, transform=transform), **options)


def _check_store(store: object) -> None:
    if not isinstance(store, Store):
        raise UsageError(f"expected a store from h5pack.open, not {type(store).__name__}")


def _find_ranks() -> tuple[int, int] | None:
    """The rank and world size in `torch.distributed`, if it has been initialised."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _for_lightning(dataset: _BatchDataset, sampler: Any, drop_last: bool) -> _BatchDataset:
    """The dataset of the loader that Lightning makes from ours, with its own sampler and ``drop_last``."""
    in_order = isinstance(sampler, torch.utils.data.SequentialSampler)  # as overfit_batches= asks
    if in_order or drop_last != dataset.progress.batching.drop_last:  # otherwise both loaders have one state
        dataset = copy(dataset)
        dataset.progress = copy(dataset.progress)
        batching = dataset.progress.batching = copy(dataset.progress.batching)
        batching.drop_last = drop_last
        if in_order:
            batching.shuffle, batching.draws, batching.blocks = False, None, None
    if dataset.progress.follows_group and isinstance(sampler, torch.utils.data.DistributedSampler):
        dataset.progress.follows_group = False
        dataset.progress.share(sampler.rank, sampler.num_replicas)
    return dataset


def _as_is(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class _Cast:
    """Converts a field's tensors. ``integers`` chooses the columns whose whole numbers must not change."""

    dtype: torch.dtype
    integers: Any = None

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        converted = tensor.to(self.dtype)
        if self.integers is None:
            return converted
        given, (low, high) = tensor.numpy()[self.integers], _exact_range(self.dtype)
        if given.size and not (low <= given.min().item() and given.max().item() <= high):
            is_changed = (given < low) | (given > high)
            if self.dtype.is_floating_point or self.dtype.is_complex:  # it holds some larger ones too
                back = converted.real.double().numpy()[self.integers]
                with np.errstate(invalid="ignore"):
                    is_changed = (back.astype(given.dtype) != given) | (abs(back) >= 2.0**63)
                    is_changed &= given % 1 == 0
            if is_changed.any():
                raise UsageError(
                    f"dtype={self.dtype} would change the integer {int(given[is_changed][0])} in 'data'; "
                    f"choose a wider type, or allow it with dtype={{'data': {self.dtype}}}"
                )
        return converted


def _exact_range(dtype: torch.dtype) -> tuple[int, int]:
    """The bounds within which a type holds every integer."""
    if dtype.is_floating_point or dtype.is_complex:
        most = int(2 / torch.finfo(dtype).eps)
        return -most, most
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _cast_unnamed(store: Store, field: Field, dtype: torch.dtype) -> _Cast | None:
    """What a ``dtype=`` that names no field does to this one."""
    kind, is_data = field.dtype.kind, field.name == "data"
    if field.kind not in ("array", "ragged") or kind not in ("biufc" if dtype.is_complex else "biuf"):
        return None
    if not (is_data or field.shape or field.varies or (kind == "f" and dtype.is_floating_point)):
        return None
    if kind in "iu":
        (low, high), held = _exact_range(dtype), np.iinfo(field.dtype)
        if low <= held.min and held.max <= high:
            return _Cast(dtype)
        return _Cast(dtype, ...) if is_data else None
    is_table = is_data and kind == "f" and len(field.shape) == 1 and not field.varies and len(store) > 0
    if is_table and dtype.is_floating_point and torch.finfo(dtype).eps > np.finfo(field.dtype).eps:
        # A table's integer columns are floats beside its others. The first rows tell which they are.
        first = store["data"][next(scan_view(store._view, MIB, ["data"]))].reshape(-1, *field.shape)
        is_whole = ((first == first.round()) & (abs(first) < 2.0**53) | np.isnan(first)).all(axis=0)
        if is_whole.any():
            return _Cast(dtype, (..., np.flatnonzero(is_whole)))
    return _Cast(dtype)


def _choose_casts(store: Store, dtype: _Types) -> dict[str, _Cast]:
    """How each field that ``dtype=`` converts is converted."""
    fields = {name: field.decoded for name, field in store._view.fields.items()}
    own = {name: _Cast(torch.bfloat16) for name, field in fields.items() if field.bfloat16}
    if isinstance(dtype, torch.dtype):
        casts = {name: _cast_unnamed(store, field, dtype) for name, field in fields.items()}
        return own | {name: cast for name, cast in casts.items() if cast}
    types = {} if dtype is None else dtype
    if not isinstance(types, Mapping) or not all(isinstance(each, torch.dtype) for each in types.values()):
        raise UsageError(f"dtype= takes a torch type such as torch.float32, or a dict of them, not {dtype!r}")
    numbers = [name for name, field in fields.items() if field.kind != "text"]
    check_names("dtype", types, numbers, "number fields")
    return own | {name: _Cast(each) for name, each in types.items()}


def _as_tensors(casts: dict[str, _Cast], name: str, batches: Iterable[Any]) -> Iterable[Any]:
    """Convert one field of several batches to tensors, at less cost than `_as_tensor` on each."""
    cast = casts.get(name)
    if not isinstance(batches, np.ndarray) or batches.dtype.kind == "O":
        return (_as_tensor(name, values, cast) for values in batches)
    stored = _as_tensor(name, batches[:0], None).dtype
    tensors = map(torch.from_numpy, batches.view(np.int64) if batches.dtype.kind in "Mm" else batches)
    return tensors if cast is None or cast.dtype == stored else map(cast, tensors)


def _as_tensor(name: str, values: Any, cast: _Cast | None) -> Any:
    """One field's values as a tensor, or a list of them if ragged. Text stays str."""
    if isinstance(values, str):
        return values
    if isinstance(values, list):
        return [_as_tensor(name, each, cast) for each in values]
    array = np.asarray(values)
    if array.dtype.kind == "O":
        return array.tolist()
    try:
        tensor = torch.from_numpy(array.view(np.int64) if array.dtype.kind in "Mm" else array)
    except TypeError as error:
        raise UsageError(
            f"torch has no type for {quote(name)}, {array.dtype}; leave it out with fields="
        ) from error
    return tensor if cast is None else cast(tensor)
