"""`h5pack.Store`, and one field of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import DTypeLike

from h5pack.errors import UsageError, quote, quote_some
from h5pack.reading import display
from h5pack.reading.batches import Batches, Epoch, Shuffle, plan_share
from h5pack.reading.frames import to_frame
from h5pack.reading.indexing import as_names, choose, fetch, fetch_all, whole_number
from h5pack.reading.scanning import scan_view
from h5pack.reading.splits import split_view
from h5pack.reading.stats import Stats, compute_stats
from h5pack.reading.view import View
from h5pack.reading.windows import Windows
from h5pack.schema import Array, DType
from h5pack.units import MIB


class Location(NamedTuple):
    """Each row's source, as str, and its row there. Both have the shape of the index."""

    source: Any
    row: Any


class Store:
    """Rows by named fields, from `h5pack.open`.

    ``store[rows]`` takes any index that NumPy takes for one axis, and gives a dict of new arrays.
    ``store[name]`` gives one field. Threads may share a store, and it can be forked or pickled into other
    processes. Windows and splits are stores too: they share their parent's files, and copy nothing.
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def __len__(self) -> int:
        return self._view.rows

    @property
    def fields(self) -> list[str]:
        """The names of the fields, in order."""
        return list(self._view.fields)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._view.fields

    @overload
    def __getitem__(self, index: str) -> FieldView: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, index: object) -> dict[str, Any]: ...

    def __getitem__(self, index: object) -> FieldView | dict[str, Any]:
        if not isinstance(index, str):
            return fetch_all(self._view, choose(index, self._view.rows))
        if index not in self._view.fields:
            owner = next(
                (each.name for each in self._view.fields.values() if index in (each.columns or ())), None
            )
            hint = f"; it is a column of {quote(owner)}" if owner else ""
            raise KeyError(f"no field {quote(index)} among {quote_some(self._view.fields, 20)}{hint}")
        return FieldView(self._view, index)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for rows in scan_view(self._view, MIB):
            block = self[rows]
            for values in zip(*block.values(), strict=True):
                yield dict(zip(block, values, strict=True))

    def locate(self, rows: Any) -> Location:
        """Each row's source, and its row there. A window is where its first row is.

        In an h5pack store the source is the file that was converted. Otherwise it is the group or dataset,
        as ``file:/path`` if several files are open, or the file itself.
        """
        choice, origins = choose(rows, self._view.rows), self._view.files.origins
        sources, positions = origins.find(self._view.extent(choice.rows)[0])
        return Location(origins.names(sources).reshape(choice.shape)[()], positions.reshape(choice.shape)[()])

    def windows(
        self, length: int, *, stride: int, across_sources: bool = False, last: str | Iterable[str] = ()
    ) -> Store:
        """A store whose rows are ``length`` consecutive rows of this one, starting every ``stride``.

        Windows stay within one segment of one source, unless ``across_sources``. The fields in ``last``
        give only a window's last value.
        """
        length, stride = whole_number(length, "length", 1), whole_number(stride, "stride", 1)
        return Store(Windows(self._view, length, stride, across_sources, as_names(last)))

    def split(
        self, *fractions: float, by: Literal["row", "source", "order"] = "row", seed: int = 0
    ) -> tuple[Store, ...]:
        """Stores that share no value, with these fractions of the rows, each in its original order.

        ``by="row"`` deals out rows at random and ``"source"`` whole sources; ``"order"`` cuts the sequence,
        leaving out any windows that overlap the part before.
        """
        return tuple(map(Store, split_view(self._view, fractions, by, whole_number(seed, "seed"))))

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: Shuffle = False,
        epoch: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        start_batch: int = 0,
        drop_last: bool = False,
        with_index: bool = False,
    ) -> Batches:
        """One epoch of batches, read ahead by a thread. ``with_index`` gives ``(batch, row numbers)``.

        ``shuffle=True`` is a permutation of all rows, fixed by ``seed`` and ``epoch``. ``"blocks"`` mixes
        random runs of chunks in a bounded buffer, which is faster for small compressed rows and slow disks.

        Over all ranks each row comes once, and every rank gets the same number of batches, so the last
        one or two may be short. ``drop_last`` leaves out the rows that do not fill a batch on every rank,
        as a ``batch_size`` of 1 always does. ``start_batch`` passes over batches without reading them.
        """
        share = plan_share(self._view, batch_size, shuffle, rank, world_size, drop_last)
        if shuffle and epoch is None:
            raise UsageError("shuffling needs epoch=, or every epoch would have the same order")
        number = whole_number(epoch or 0, "epoch", 0)
        batches = Epoch(self._view, share, shuffle, whole_number(seed, "seed"), number)
        return Batches(batches, whole_number(start_batch, "start_batch", 0), with_index)

    def stats(self) -> dict[str, Stats]:
        """`FieldView.stats` of every field."""
        return {name: compute_stats(self._view, name) for name in self._view.fields}

    def to_pandas(self, rows: Any = slice(None)) -> Any:
        """Rows as a DataFrame. A 2-D field gives its columns, and a larger one an array in each cell."""
        return to_frame(self._view, choose(rows, self._view.rows))

    def close(self) -> None:
        """Release the files, for every store that shares them. Until then they cannot be appended to."""
        self._view.files.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return display.store_text(self._view)

    def _repr_html_(self) -> str:
        return display.as_html(self._view, self.fields)


class FieldView:
    """One field of a store, indexed like an array: ``field[rows]`` or ``field[rows, columns]``."""

    def __init__(self, view: View, name: str) -> None:
        self.name = name
        self._view = view
        self._field = view.fields[name]

    def __len__(self) -> int:
        return self._view.rows

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None stands for the length of ragged rows."""
        field = self._field
        own = () if field.kind == "text" else (None, *field.shape) if field.varies else field.shape
        return (self._view.rows, *self._view.frame(self.name), *own)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """``object`` for text."""
        return np.dtype(object) if self._field.kind == "text" else self._field.dtype

    @property
    def columns(self) -> list[str] | None:
        """The names along the last axis, if it has any."""
        return None if self._field.columns is None else list(self._field.columns)

    @property
    def categories(self) -> list[str] | None:
        """The name of each code, for a category."""
        names = self._view.files.categories.get(self.name)
        return None if names is None else list(names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._get_part(index)
        return fetch(self._view, self.name, choose(index, self._view.rows))

    def _get_part(self, index: tuple[Any, ...]) -> Any:
        """Read whole rows, and leave the other axes to NumPy."""
        if len(index) <= 1:
            return self[index[0] if index else ...]
        if self._field.kind == "ragged":
            raise IndexError("ragged rows are chosen by one index; index each of them afterwards")
        first = index[0]
        if first is Ellipsis or first is None:
            return self[:][index]
        if isinstance(first, slice):
            return self[first][(slice(None), *index[1:])]
        choice = choose(first, self._view.rows)
        rows = self[choice.starts]
        return rows[(np.arange(len(rows)).reshape(choice.shape)[()], *index[1:])]

    def __iter__(self) -> Iterator[Any]:
        for rows in scan_view(self._view, MIB, [self.name]):
            yield from self[rows]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a field is on disk, so it cannot become an array without a copy")
        return np.asarray(self[:], dtype)

    def stats(self) -> Stats:
        """The count, missing, min, max, mean and std of each column, streamed over the rows of this view."""
        return compute_stats(self._view, self.name)

    def __repr__(self) -> str:
        return display.field_text(self._view, self.name)

    def _repr_html_(self) -> str:
        return display.as_html(self._view, [self.name])
