"""`h5pack.Store`: the public face of a view, for reading rows, making further views and batching."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from h5pack.errors import H5packWarning, UsageError, quote, quote_some
from h5pack.reading import display
from h5pack.reading.augment import Augment, Augmentation, Sizes
from h5pack.reading.batches import Batches, BatchOptions, Bookmark, Epoch, Shuffle
from h5pack.reading.dataframes import to_dataframe
from h5pack.reading.field import FieldView
from h5pack.reading.indexing import as_names, choose, fetch_all, whole_number
from h5pack.reading.mixing import Mix
from h5pack.reading.named_columns import with_columns
from h5pack.reading.packing import Packed
from h5pack.reading.patches import Patches, Size
from h5pack.reading.scanning import scan_decoded
from h5pack.reading.selections import select_rows
from h5pack.reading.series import Series
from h5pack.reading.sources import list_sources
from h5pack.reading.splits import split_at, split_view
from h5pack.reading.view import View
from h5pack.reading.windows import Windows
from h5pack.schema import Array
from h5pack.units import MIB


class Location(NamedTuple):
    """Each row's source, as str, and its row there. Both have the shape of the index."""

    source: Any
    row: Any


class Store:
    """Rows by named fields, from `h5pack.open`.

    ``store[rows]`` takes any index that NumPy takes for one axis, and gives a dict of new arrays.
    ``store[name]`` gives one field or column. Threads may share a store, and it can be forked or pickled into
    other processes. `select`, `split`, `series` and `windows` give views: stores that share their
    parent's files, and copy no rows.

    A key, such as ``groups`` or ``weights``, is a field's name, a column's name, or a value for each row.
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def __len__(self) -> int:
        return self._view.rows

    @property
    def fields(self) -> list[str]:
        """The names of the fields, in order."""
        return list(self._view.fields)

    @property
    def sources(self) -> list[str]:
        """The sources that these rows come from, each once and in stored order, as `locate` names them."""
        return list_sources(self._view)

    @property
    def stored_rows(self) -> Array:
        """Each row's number in the store as it was opened. A window has that of its first row.

        ``h5pack.attach(path, fields, rows=view.stored_rows)`` writes values back to those rows.
        """
        return self._view.stored_rows(np.arange(len(self)))

    @property
    def attrs(self) -> dict[str, Any]:
        """The HDF5 attributes of the group. Of several groups, those on which all agree."""
        first, *others = (member.attrs for member in self._view.files.members)
        return {
            name: value
            for name, value in first.items()
            if all(name in other and _same_attribute(value, other[name]) for other in others)
        }

    @property
    def constants(self) -> dict[str, Any]:
        """The arrays that hold for all rows, such as coordinates or a land mask. Text is an array of str."""
        return {name: each.values.copy()[()] for name, each in self._view.files.constants.items()}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._view.fields

    @overload
    def __getitem__(self, index: str) -> FieldView: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, index: object) -> dict[str, Any]: ...

    def __getitem__(self, index: object) -> FieldView | dict[str, Any]:
        if not isinstance(index, str):
            return fetch_all(self._view, choose(index, self._view.rows))
        view = with_columns(self._view, [index])
        if index not in view.fields:
            raise KeyError(f"no field {quote(index)} among {quote_some(view.fields, 20)}, and no such column")
        return FieldView(view, index)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for rows in scan_decoded(self._view, MIB):
            block = self[rows]
            for values in zip(*block.values(), strict=True):
                yield dict(zip(block, values, strict=True))

    def locate(self, rows: Any) -> Location:
        """Each row's source, and its row there. A window is where its first row is.

        In an h5pack store the source is the file that was converted. Otherwise it is the group or dataset,
        as ``file:/path`` if several files are open, or the file itself.
        """
        choice, origins = choose(rows, self._view.rows), self._view.files.origins
        sources, positions = origins.find(self._view.stored_rows(choice.rows))
        return Location(origins.names(sources).reshape(choice.shape)[()], positions.reshape(choice.shape)[()])

    def select(self, rows: Any) -> Store:
        """A view of some rows: a mask, a slice, or row numbers in any order, which may repeat."""
        return Store(select_rows(self._view, rows))

    def series(self, key: Any = None, *, sort: Any = None, step: Any = None) -> Store:
        """A view with one series for each value of ``key``, ascending, from rows in any order.

        A list of keys gives one for each combination, and None one of all rows. Within a series, rows ascend
        by the key ``sort``. Without it, and in a tie, they keep their order.

        A gap in ``sort`` that is longer than ``step``, a number or a time such as ``"1h"``, ends a segment.
        Without ``step``, `windows` refuses a series that has lost rows in its middle to an earlier `select`
        or `split`. ``step="any"`` says that gaps do not matter.
        """
        return Store(Series(self._view, key, sort, step))

    def windows(
        self,
        length: int,
        *,
        stride: int,
        across_sources: bool = False,
        last: str | Iterable[str] = (),
        take: Mapping[str, slice | int] | None = None,
        pad_start: int = 0,
        pad_end: bool = False,
    ) -> Store:
        """A view whose rows are ``length`` consecutive rows of this one, starting every ``stride``.

        Windows stay within one segment, unless ``across_sources``. The fields or columns in ``last`` give
        only a window's last value, and those in ``take`` the steps chosen there.

        With ``pad_end`` windows start up to a segment's end, and its last row repeats. ``pad_start`` starts
        them that many steps before it, and its first row repeats; True is ``length - 1`` steps. The added
        field ``padding`` is True at the repeats.
        """
        length = whole_number(length, "length", 1)
        windows = Windows(
            self._view,
            length,
            whole_number(stride, "stride", 1),
            across_sources=across_sources,
            last=as_names(last, "last="),
            take={} if take is None else take,
            pad_start=length - 1 if pad_start is True else whole_number(pad_start, "pad_start", 0),
            pad_end=pad_end,
        )
        return Store(windows)

    def pack(
        self, field: str | Iterable[str], length: int, *, pad: Any = None, drop_last: bool = False
    ) -> Store:
        """A view in which the rows of a ragged field lie end to end, cut into rows of ``length`` tokens.

        It has that field, or several of the same lengths, and ``"NAME.position"``: each token's place in its
        document. ``pad`` is the value, or a dict of them, that fills the last row; its position is -1.
        Without it the tokens that fill no row are left out, with a warning unless ``drop_last``.

        A mix gives the mix of its packed stores, so that the shares are those of tokens.
        """
        names, view = as_names(field, "pack"), self._view
        if not names or (drop_last and pad is not None):
            raise UsageError("pack takes at least one field, and either pad= or drop_last=")
        parts = [Packed(each, names, whole_number(length, "length", 1), pad) for each in view.parts or [view]]
        if (left_out := sum(part.left_out for part in parts)) and not drop_last:
            warnings.warn(
                f"the last {left_out:,} tokens fill no row of {length:,} and are left out; "
                "pad=0 keeps them in a padded row, and drop_last=True says that they may go",
                H5packWarning,
                stacklevel=2,
            )
        return Store(Mix(parts, view.shares) if view.parts else parts[0])

    def patches(
        self,
        size: Size | Mapping[str, Size],
        *,
        stride: Any = None,
        fields: str | Iterable[str] | None = None,
    ) -> Store:
        """A view whose rows are boxes of ``size`` on the leading axes of these rows, one every ``stride``.

        The stride is one number or one for each side, and by default the size. The last patch on each axis
        ends where its row does. The added field ``corner`` says where each patch begins.

        ``fields`` names those to cut, by default all with enough axes; any other comes whole with each patch.
        A side of None takes the whole of an axis, and a dict gives each field its own size, as in
        ``{"volume": (None, 64, 64, 64), "mask": (64, 64, 64)}`` for channels that come first.
        """
        names = None if fields is None else as_names(fields, "fields=")
        return Store(Patches(self._view, size, stride, names))

    def split(
        self,
        *fractions: float,
        by: Literal["row", "source", "order", "time"] = "row",
        seed: int = 0,
        stratify: Any = None,
        groups: Any = None,
        stable: bool = False,
        at: Any = None,
        key: Any = None,
    ) -> tuple[Store, ...]:
        """Views that share no value, with these fractions of the rows, each in its original order.

        ``by="row"`` deals out rows at random and ``"source"`` whole sources. ``"order"`` cuts the sequence
        and ``"time"`` each segment, leaving out any windows that overlap the part before.

        ``stratify`` gives each class of a key these fractions, and ``groups`` keeps each value of a key in
        one part. With ``stable``, a row keeps its part when the store grows or is synced.

        ``at``, in place of fractions, is one or more values of ``key`` at which the next part begins. Windows
        that span one are left out. The default key is that of a series, or else the only field of datetimes.
        """
        if at is not None:
            if fractions or by not in ("row", "time") or stable or not (stratify is None and groups is None):
                raise UsageError("at= says where to cut, so it takes key= and no fractions or other keywords")
            return tuple(map(Store, split_at(self._view, at, key)))
        if key is not None:
            raise UsageError("key= goes with at=; for fractions in time, use series(sort=...) first")
        parts = split_view(self._view, fractions, by, whole_number(seed, "seed"), stratify, groups, stable)
        return tuple(map(Store, parts))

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
        weights: Any = None,
        balance: Any = None,
        bucket: str | None = None,
        pad: Any = None,
        resize: Sizes = None,
        nearest: Iterable[str] | None = None,
        crop: Sizes = None,
        augment: Augment | None = None,
    ) -> Batches:
        """One epoch of batches, read ahead by a thread. ``with_index`` gives ``(batch, row numbers)``.

        ``shuffle=True`` is a permutation of all rows, fixed by ``seed`` and ``epoch``. ``"blocks"`` mixes
        random runs of chunks in a bounded buffer, which is faster for small compressed rows and slow disks.

        ``weights`` makes the epoch ``len(store)`` draws with replacement, and ``balance`` draws each class
        of a key equally often. ``pad`` is the value, or a dict of them, that fills ragged fields to
        ``(batch, longest, ...)``; ``"NAME.length"`` then has their lengths, with a column for each axis if
        several vary. ``bucket`` names a field, and gives each batch rows of similar length in it.

        Images and sound are decoded on all cores, and come as one array if their shapes agree. ``resize``
        gives a field's shorter side, or its height and width; the fields in ``nearest`` gain no new values.
        ``crop`` gives the sizes of a row's first axes, taken at one place for all fields: a random one if
        shuffled, and else the centre. Then ``augment(row, rng)`` may change each row's dict. Crops and
        ``rng`` follow from the seed, the epoch and the row's place in it.

        Over all ranks each row comes once, and every rank gets the same number of batches, so the last
        one or two may be short. ``drop_last`` leaves out the rows that do not fill a batch on every rank.
        ``start_batch`` passes over batches without reading them.
        """
        if self._view.parts and epoch is None:
            raise UsageError("a mix needs epoch=, as each epoch goes on where the one before has stopped")
        if shuffle in (True, "blocks") and epoch is None:
            raise UsageError("shuffling needs epoch=, or every epoch would have the same order")
        view, world_size = self._view, whole_number(world_size, "world_size", 1)
        augmentation = Augmentation(view, resize, nearest, crop, augment)
        batching = BatchOptions(
            view, batch_size, shuffle, seed, drop_last, weights, balance, bucket, pad, augmentation
        )
        start = Bookmark(whole_number(epoch or 0, "epoch", 0), batching.batch_size, world_size)
        batches = Epoch(batching, start, whole_number(rank, "rank"))
        return Batches(batches, whole_number(start_batch, "start_batch", 0), with_index)

    def stats(self, *, by: Any = None) -> dict[str, Any]:
        """`FieldView.stats` of every field."""
        return {name: self[name].stats(by=by) for name in self._view.fields}

    def to_pandas(self, rows: Any = slice(None)) -> Any:
        """Rows as a DataFrame. A 2-D field gives its columns, and a larger one an array in each cell."""
        return to_dataframe(self._view, choose(rows, self._view.rows))

    def to_arrow(self, rows: Any = None) -> Any:
        """All rows, or those that `select` would choose, as a ``pyarrow.Table``. Missing values are null.

        A field with named columns gives those columns, any other array a list in each cell, and a category
        a dictionary of its names.
        """
        from h5pack.reading.arrow import ArrowRows

        return ArrowRows(self if rows is None else self.select(rows)).table()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The rows of `to_arrow`, read as polars, pandas or DuckDB asks for them."""
        from h5pack.reading.arrow import ArrowRows

        return ArrowRows(self).reader().__arrow_c_stream__(requested_schema)

    def close(self) -> None:
        """Release the files, for every store that shares them. Until then they cannot be appended to."""
        for view in (self._view, *self._view.parts):
            view.files.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return display.store_text(self._view)

    def _repr_html_(self) -> str | None:
        from h5pack.reading.page.render import notebook_html

        return notebook_html(self._view, self.fields)


def mix(stores: Iterable[Store], shares: Sequence[float] | None = None) -> Store:
    """Stores or views with the same fields as one `Store`, whose epochs draw from them in these shares.

    Its rows are theirs, end to end, and an epoch has as many. Every stretch of an epoch holds the shares,
    which are in proportion to the numbers given, or else to the stores' rows. No row of a store comes again
    before all of its rows have come, across epochs too. Categories are matched by name.
    """
    parts = list(stores) if isinstance(stores, Iterable) and not isinstance(stores, Store) else []
    if not parts or not all(isinstance(part, Store) for part in parts):
        raise UsageError("mix takes a list of stores from h5pack.open, or of views of them")
    return Store(Mix([part._view for part in parts], shares))


def _same_attribute(one: Any, other: Any) -> bool:
    floats = all(np.asarray(value).dtype.kind == "f" for value in (one, other))
    return np.array_equal(one, other, equal_nan=floats)
