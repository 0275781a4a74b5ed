"""``--labels``: a table joined to files by their names, or to rows by a column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from h5pack.casting import cast
from h5pack.errors import DataError, UsageError, quote
from h5pack.ingest.fields.cast import retype
from h5pack.ingest.fields.selector import is_declared_text
from h5pack.ingest.joins.join import for_each_row, for_each_segment, join
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import UNSTORED, Rows
from h5pack.native.keys import NO_KEY, KeyIndex, Keys
from h5pack.schema import Array, Block, Coded, Field, Text, Values, count_rows, first_difference, take_rows
from h5pack.storage.ledger import file_among


@dataclass(frozen=True, eq=False)
class Labels:
    """The fields of a table of labels, and the CRC of its file.

    Under ``--unmatched missing`` the fields end with a missing row.
    """

    block: Block
    crc32: int

    def join(self, rows: Rows, recipe: Recipe) -> Rows:
        """The rows with their labels."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class FileLabels(Labels):
    #: The table's row for each file, or first file of a sample. -1 if it has none.
    rows: dict[str, int]

    def join(self, rows: Rows, recipe: Recipe) -> Rows:
        found = [self.rows[str(file_among(self.rows, path))] for path in for_each_segment(rows, rows.paths)]
        labels = take_labels(self.block, np.array(found, np.int64))
        return join(rows, for_each_row(rows, labels), recipe, "--labels")


@dataclass(frozen=True, eq=False)
class RowLabels(Labels):
    #: The table's key column, and the row of each key.
    key: Field
    index: KeyIndex

    def join(self, rows: Rows, recipe: Recipe) -> Rows:
        keys = rows.block[UNSTORED] if UNSTORED in rows.block else rows.column(str(recipe.on))
        assert keys is not None
        rows = rows.without_field(UNSTORED)
        try:
            found = self._find(keys, recipe)
        except DataError as error:
            raise rows.locate(error) from None
        for name in self.block:
            if name not in rows.block and rows.column(name) is not None:
                raise UsageError(
                    f"--labels and the sources both have {quote(name)}; --drop leaves the sources' out"
                )
        rows = join(rows, Rows(take_labels(self.block, found)), recipe, "--labels")
        return rows.with_fields({UNSTORED: found >= 0}) if recipe.unmatched == "drop" else rows

    def _find(self, keys: Values, recipe: Recipe) -> Array:
        name = str(recipe.on)
        if is_declared_text(recipe, name):
            keys = retype(keys, Field.of(name, keys), "text")
        ours, theirs = _kind_of(Field.of(name, keys)), _kind_of(self.key)
        if ours == theirs:
            found = self.index.find(as_keys(keys, self.key))
        elif isinstance(keys, np.ndarray) and (keys != keys).all():
            found = np.full(len(keys), -1)
        else:
            raise DataError(
                f"the keys are {ours} here, but {theirs} in {recipe.to_json()['labels']}; "
                f"--dtype {name}=text compares them as they are written",
                column=name,
            )
        if recipe.needs_partners and found.min() < 0:
            row = int((found < 0).argmax())
            key = retype(keys[row : row + 1], Field.of(name, keys), "text").tolist()[0]
            raise DataError(
                f"no label for {f'the key {quote(key)}' if key else 'a missing key'}; add it, or say what "
                "to do with such rows by --unmatched missing or --unmatched drop",
                row=row,
                column=name,
            )
        return found


def take_labels(block: Block, rows: Array) -> Block:
    """Those rows of a table. -1 is its last."""
    return take_rows(block, rows if rows.min() >= 0 else rows % max(count_rows(block), 1))


def _kind_of(key: Field) -> str:
    if key.shape or key.kind == "ragged":
        return "arrays"
    return {"array": "numbers", "datetime": "times"}.get(key.kind, "text")


def as_keys(values: Values, like: Field) -> Keys:
    """A column as keys that can be compared with those of the column ``like``."""
    if isinstance(values, Coded):
        values = Text.of([*values.names, ""])[values.codes]
    if isinstance(values, Text):
        return Keys(np.ascontiguousarray(values.values), np.ascontiguousarray(values.offsets, np.int64))
    if not isinstance(values, np.ndarray) or values.ndim > 1 or values.dtype.kind == "c":
        raise DataError("keys must be whole numbers, text or times", column=like.name)
    if values.dtype.kind in "Mm":
        times, changed = cast(values, like.dtype)
        return Keys(np.where(False if changed is None else changed, NO_KEY, times.view(np.int64)))
    whole = (
        _exact_integers(values, like) if values.dtype.kind == "f" else np.ascontiguousarray(values, np.int64)
    )
    if (values.dtype.kind == "u") != (like.dtype.kind == "u"):  # as int64, 2**64 - 1 would equal -1
        whole = np.where(whole < 0, NO_KEY, whole)
    return Keys(whole)


def _exact_integers(values: Array, like: Field) -> Array:
    """Float keys as int64, with `NO_KEY` for NaN. Refuses fractions, and numbers that may be rounded."""
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    exact = (whole == values) & (np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1))
    if not exact.all():
        if (bad := ~exact & (values == values)).any():
            problem = f"the key {values[bad.argmax()]} is no exact whole number"
            remedy = f"--dtype {like.name}=text compares keys as they are written"
            raise DataError(f"{problem}; {remedy}", row=int(bad.argmax()), column=like.name)
        whole[~exact] = NO_KEY
    return whole


def keys_after_transform(before: Values, rows: Rows, name: str) -> Values:
    """The keys of the rows that a transform made of rows with the keys ``before``.

    Those that it returns count if they are among the old ones, as after sorting or filtering.
    """
    after = rows.column(name)
    if after is not None and _kind_of(Field.of(name, after)) == _kind_of(Field.of(name, before)):
        same = len(after) == len(before) and first_difference(after, before) is None
        if same or {key for key in after.tolist() if key == key} <= set(before.tolist()):
            return after
    if len(rows) != len(before):
        raise DataError(
            f"the transform changes the number of rows, so it must return {quote(name)} as it is, for --on; "
            "do not --drop it"
        )
    return before
