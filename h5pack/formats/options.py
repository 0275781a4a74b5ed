"""How sources are to be read, where the user has said so."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias, TypeVar

from h5pack.errors import DataError
from h5pack.schema import DType

T = TypeVar("T")
Layout: TypeAlias = Literal["auto", "stack", "concat", "ragged"]
Target: TypeAlias = "DType | Literal['text', 'category', 'datetime', 'image', 'mask', 'rgb', 'audio']"
#: The types that make images or sound of a column of bytes or paths.
MEDIA_TARGETS = ("image", "mask", "rgb", "audio")


def _nothing_declared(names: tuple[str, ...]) -> dict[int, Target | None]:
    return {}


@dataclass(frozen=True)
class Company:
    """What is known of the other sources. It helps to tell whether a file is one sample or holds many."""

    #: How many sources there are. 0 means that an unclear file is not refused, as when the rows join a store.
    sources: int = 0
    #: Whether the sources have the same keys, which then name fields and not samples.
    same_keys: Callable[[], bool] = bool


#: The company of a file among others like it, such as an object in a pickle that holds several.
AMONG_LIKE = Company(2, partial(bool, True))


@dataclass(frozen=True)
class ReadOptions:
    """The reading flags. None means "detect"."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    header_rows: int | None = None
    names: tuple[str, ...] = ()
    #: One character, or the empty string for no quoting.
    quote: str | None = None
    skip_rows: int = 0
    na: tuple[str, ...] = ()
    date_format: str | None = None
    pad_rows: bool = False
    pad_columns: bool = False
    trust_pickle: bool = False
    from_group: str | None = None
    #: The axis of the rows: its number, or the name of a netCDF dimension.
    axis: int | str | None = None
    #: The array whose length is the number of a source's rows.
    rows_like: str | None = None
    #: Under `rows_like`, the arrays that go whole on every row, even if they are as long.
    repeat: tuple[str, ...] = ()
    #: Under ``--concat``, arrays of unequal lengths come as one row, which a transform makes rows of.
    evened_later: bool = False
    #: The attributes to store on every row.
    attr: tuple[str, ...] = ()
    keyed: bool = False
    #: "csr" or "csc", for square sparse matrices in npz files that do not say which they are.
    sparse: str | None = None
    #: The source is JSON that is spaced as pandas spaces it. Its reader sets this.
    like_pandas: bool = False
    sample_key: str | None = None
    #: Text columns will become categories.
    categorize: bool = False
    layout: Layout = "auto"
    company: Company = Company()
    #: The files give an attached field.
    attached: bool = False
    #: Put bad rows in `Table.skipped` in place of raising.
    skip_bad_rows: bool = False
    #: For a table's columns, by position: the type given with ``--dtype``, or None for one that is dropped.
    declared: Callable[[tuple[str, ...]], dict[int, Target | None]] = _nothing_declared

    def dropped(self, names: tuple[str, ...]) -> set[int]:
        """The positions of the columns that ``--drop`` leaves out."""
        return {position for position, target in self.declared(names).items() if target is None}

    def undropped(self, named: Mapping[str, T]) -> dict[str, T]:
        """The entries that ``--drop`` does not name."""
        dropped = self.dropped(tuple(named))
        return dict(entry for position, entry in enumerate(named.items()) if position not in dropped)

    def skip_row(self, error: DataError, noun: str) -> DataError:
        """A bad row's error for `Table.skipped`. Without `skip_bad_rows`, it is raised with that remedy."""
        if self.skip_bad_rows:
            return error.with_traceback(None)
        error.problem += f"; --on-error skip-row leaves such {noun} out"
        raise error

    @property
    def stacks(self) -> bool:
        """Whether each object becomes one row."""
        return self.layout in ("stack", "ragged")

    @property
    def describes_text(self) -> bool:
        """Whether a flag says how delimited text is laid out."""
        chosen = (self.delimiter, self.header, self.header_rows, self.quote)
        return any(each is not None for each in chosen) or bool(self.skip_rows or self.names or self.pad_rows)
