"""The plain way to read a column: it settles the type, converts every cell and words each fault."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.formats.csv.cells import (
    BOOLEANS,
    EXACT_LIMIT,
    NANOSECONDS,
    Mark,
    Number,
    decimal_unsure,
    is_unsure,
    missing_values,
    order_unsure,
    read_formatted,
    read_number,
    read_time,
    suggest_format,
    time_unit,
)
from h5pack.formats.options import ReadOptions, Target
from h5pack.formats.rules import Trait
from h5pack.schema import Array, DType, Ragged
from h5pack.system import shell_word

#: With this share of its cells of one type, a column has that type, and its other cells are faults.
TYPED_SHARE = 0.99

_NUMBER = Trait.INT | Trait.FLOAT | Trait.BIG | Mark.COMMA_UNSURE
_TIME = Trait.TIME | Mark.SWAPPABLE
_EARLY_CELLS = 300
_NO_TIME = -(2**63)
_ADDRESS = re.compile(r"[12]\d\d(?:\.[012]\d\d){3}")
_ADORNED = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+ ?[$€£¥%]|-?\d[\d.,]* [a-zA-Zµ°/]{1,4}|[\d.,]+-")
_TELEPHONE = re.compile(r"\+?\d{3}( \d{3}){2,}")
_VECTOR = re.compile(r"\[((?:[-+.,\s\d]|e|nan|inf)*)\]", re.ASCII | re.IGNORECASE)
_SHORT_YEAR = re.compile(r"\d\d?/\d\d?/\d\d(?: .*)?")


@dataclass
class ColumnValues:
    """The values of a column's distinct cells, and the traits that they show."""

    #: A value for each cell, or None if the column is text.
    values: Array | Ragged | None
    traits: int
    #: What is wrong with the cells that do not fit, by position. They add no traits.
    faults: dict[int, str] = field(default_factory=dict)
    warning: str | None = None
    #: Advice that is no warning.
    hint: str | None = None


_Reader: TypeAlias = Callable[[list[str], Counter[str]], ColumnValues]


@dataclass(frozen=True)
class Column:
    """A column's name, its traits so far, and the type that the user gave it, if any."""

    name: str
    known: int
    target: Target | None
    options: ReadOptions
    delimiter: str | None = None

    @property
    def kind(self) -> str:
        """NumPy's letter for the declared type, "U" for text, or ""."""
        if isinstance(self.target, str):
            return "M" if self.target == "datetime" else "U"
        return "" if self.target is None else self.target.kind

    @property
    def is_text(self) -> bool:
        return self.kind == "U" or bool(self.known & Trait.TEXT and not self.kind)

    @property
    def is_unsure(self) -> bool:
        return not self.kind and is_unsure(self.known)

    def read(self, cells: list[str], codes: Array | None = None) -> ColumnValues:
        """Read distinct cells. ``codes`` has each row's position among them; without it, each is one row."""
        counts = [1] * len(cells) if codes is None else np.bincount(codes).tolist()
        cells = [cell.strip() for cell in cells]
        missing = missing_values(self.options.na).words
        present: Counter[str] = Counter()
        for cell, count in zip(cells, counts, strict=True):
            if cell.lower() not in missing:
                present[cell] += count

        if self.kind not in ("", "M") and (self.known & Trait.NESTED or _starts_vector(present)):
            return self._read_vectors(cells, present)
        if self.kind:
            return (self._read_times if self.kind == "M" else self._read_numbers)(cells, present)
        if self.known & _TIME and self.known & (_NUMBER | Trait.BOOL):
            return self._demote("it mixes dates and numbers")
        if not self.known & (_TIME | _NUMBER | Trait.BOOL):
            return self._choose(cells, present)
        reading = (self._read_times if self.known & _TIME else self._read_numbers)(cells, present)
        return ColumnValues(None, Trait.TEXT) if reading.faults and self.is_unsure else reading

    def _choose(self, cells: list[str], present: Counter[str]) -> ColumnValues:
        """Find the type of a column that has shown none so far."""
        total = sum(present.values())
        readers = [self._read_numbers, self._read_times]
        if (spelling := self.options.date_format) and any(read_formatted(c, spelling) for c in present):
            readers.reverse()
        early = list(islice(present, _EARLY_CELLS))
        for reader in readers:
            if len(present) > _EARLY_CELLS and self._none_fit(reader, early, present, total):
                continue
            reading = reader(cells, present)
            strays = [cells[position] for position in reading.faults]
            fitting = total - sum(present[cell] for cell in set(strays))
            if fitting >= TYPED_SHARE * total:
                return reading
            if fitting > total / 2 and reading.traits & (_NUMBER | _TIME):
                noun, flag = (
                    ("dates", "--date-format") if reading.traits & _TIME else ("numbers", "--decimal")
                )
                return self._demote(
                    f"most cells are {noun}, but not {quote(strays[0])}; see --na, {flag} and --dtype"
                )
        for fits, advice in (
            (_read_with_either_mark, "its numbers are not all spelled alike; see --decimal"),
            (read_time, "not all of its dates are spelled alike, or as --date-format says"),
            (_ADORNED.fullmatch, "its numbers carry signs or units; --transform can take them off"),
            (_SHORT_YEAR.fullmatch, "its dates have no century; --date-format can say how to read them"),
        ):
            if sum(present[cell] * (1 if fits(cell) else -1) for cell in early) > 0:
                return self._demote(advice)
        if all(map(_VECTOR.fullmatch, early)):
            flag = shell_word(f"{self.name}=float32")
            hint = f"column {quote(self.name)} holds vectors, as text; --dtype {flag} stores them as arrays"
            return ColumnValues(None, Trait.TEXT, hint=hint)
        return ColumnValues(None, Trait.TEXT)

    def _none_fit(self, reader: _Reader, cells: list[str], present: Counter[str], total: int) -> bool:
        """Whether these few cells rule a type out, which spares trying it on every cell of a text column."""
        some = Counter({cell: present[cell] for cell in cells})
        return some.total() > (1 - TYPED_SHARE) * total and len(reader(cells, some).faults) == len(cells)

    def _demote(self, reason: str) -> ColumnValues:
        """Keep the column as text, with a warning that gives the reason."""
        return ColumnValues(None, Trait.TEXT | Mark.DEMOTED, warning=self._kept_as_text(reason))

    def _kept_as_text(self, reason: str) -> str:
        return f"column {quote(self.name)} is kept as text: {reason}"

    def _unsure(self, traits: int, doubts: dict[int, str], faults: dict[int, str]) -> ColumnValues:
        """Text, but without `Trait.TEXT`: a later cell may yet settle the reading."""
        if self.kind:
            return ColumnValues(None, 0, faults | doubts)
        warning = self._kept_as_text(next(iter(doubts.values()))) if doubts else None
        return ColumnValues(None, traits, faults, warning)

    def _stray(self, cell: str, noun: str, flag: str = "") -> str:
        """The message for a cell that is not of its column's type."""
        advice = (
            f"{flag}--na {shell_word(cell) if len(cell) <= 60 else 'VALUE'} reads it as missing, "
            f"--dtype {shell_word(self.name + '=text')} keeps the column as text"
        )
        if not self.options.skip_bad_rows:
            advice += ", and --on-error skip-row leaves the row out"
        return f"{quote(cell)} is not {noun}, which this column must hold; {advice}"

    def _spell_numbers(self, present: Counter[str]) -> tuple[dict[str, Number], int]:
        """The cells that are numbers under the decimal mark that fits best, and the evidence for it."""

        def read_all(comma: bool) -> dict[str, Number]:
            return {cell: number for cell in present if (number := read_number(cell, comma=comma))}

        if self.options.decimal or self.known & (Mark.POINT | Mark.COMMA):
            settled = "." if self.known & Mark.POINT else ","
            return read_all((self.options.decimal or settled) == ","), 0
        point = read_all(False)
        unsure = decimal_unsure(self.known)
        if not unsure and not any("," in cell or cell.count(".") > 1 for cell in present):
            return point, 0
        comma = {cell: number for cell, number in read_all(True).items() if not _ADDRESS.fullmatch(cell)}
        only_point = sum(present[cell] for cell in point if cell not in comma)
        only_comma = sum(present[cell] for cell in comma if cell not in point)
        # Between commas, a rare "2,3" among integers is likelier a list than a number.
        rare = self.delimiter == "," and not unsure and 4 * only_comma < present.total()
        if only_comma > only_point and not rare:
            return comma, Mark.COMMA
        if only_point:
            return point, Mark.POINT | (Mark.POINT_SETTLES if unsure else 0)
        return point, Mark.COMMA_UNSURE if unsure or any("," in cell for cell in point) else 0

    def _read_numbers(self, cells: list[str], present: Counter[str]) -> ColumnValues:
        numbers, traits = self._spell_numbers(present)
        truths = {cell: BOOLEANS[cell.lower()] for cell in present if cell.lower() in BOOLEANS}
        if not self.kind and not (self.known & Trait.BOOL and self.known & _NUMBER):
            mostly_truths = sum(present[c] for c in truths) > sum(present[c] for c in numbers)
            if self.known & Trait.BOOL or (mostly_truths and not self.known & _NUMBER):
                numbers, traits = {}, Trait.BOOL
            else:
                truths = {}
        numbers |= {cell: Number(value, Trait.BOOL, str(value)) for cell, value in truths.items()}

        sentinels = missing_values(self.options.na).numbers
        found: list[Number | None] = []
        faults = {}
        for position, cell in enumerate(cells):
            number = numbers.get(cell)
            if number is None and cell in present:
                hint = "--decimal sets the decimal mark, " if _read_with_either_mark(cell) else ""
                faults[position] = self._stray(cell, "true or false" if truths else "a number", hint)
            elif number is None or number.value in sentinels:
                number, traits = None, traits | Trait.GAP
            else:
                traits |= number.traits
            found.append(number)

        if not self.kind and not self.known & _NUMBER and (doubt := _doubt_of_spelling(numbers)):
            return ColumnValues(None, Trait.TEXT) if faults else self._demote(doubt)
        if not self.kind and (code := next((n for n in found if n and n.leading_zero), None)):
            if not traits & Trait.FLOAT or faults:
                return ColumnValues(None, Trait.TEXT)
            return self._demote(f"{quote(code.digits)} has a leading zero; --dtype makes it a number")
        for position, number in enumerate(found):
            if number and number.overflows:
                problem = f"{quote(cells[position])} is too large for a float"
                if not self.kind:
                    return self._demote(problem)
                faults[position] = f"{problem}; --dtype {shell_word(self.name + '=text')} keeps it as text"
        if decimal_unsure(traits):
            advice = "could have a decimal comma or a thousands comma; say which with --decimal"
            doubts = {
                i: f"{quote(cell)} {advice}" for i, cell in enumerate(cells) if found[i] and "," in cell
            }
            return self._unsure(Mark.COMMA_UNSURE, doubts, faults)
        values = np.array([number.value if number else np.nan for number in found], np.float64)
        if self.kind in ("i", "u") and (np.abs(values) >= EXACT_LIMIT).any():
            return self._declared_integers(cells, found, traits & ~Trait.BIG, faults)
        if self.kind or not (self.known | traits) & Trait.BIG:
            return ColumnValues(values, traits & ~Trait.BIG, faults)
        return self._big_integers(found, traits, faults)

    def _big_integers(self, found: list[Number | None], traits: int, faults: dict[int, str]) -> ColumnValues:
        """A column with integers beyond 2**53: int64 or uint64 if that is exact, or else text."""
        advice = "--dtype with a float type would round them"
        if (self.known | traits) & (Trait.GAP | Trait.FLOAT | Trait.BOOL):
            return self._demote(f"it has integers beyond 2**53 beside gaps or fractions; {advice}")
        exact = [int(number.digits[:40]) if number else 0 for number in found]
        least, most = min(exact, default=0), max(exact, default=0)
        unsigned = Mark.UNSIGNED if self.known & Mark.UNSIGNED or most >= 2**63 else 0
        limits = np.iinfo(np.uint64) if unsigned else np.iinfo(np.int64)
        if least < limits.min or limits.max < most:
            return self._demote(f"its integers do not fit 64 bits; {advice}")
        return ColumnValues(np.array(exact, limits.dtype), traits | unsigned, faults)

    def _declared_integers(
        self, cells: list[str], found: list[Number | None], traits: int, faults: dict[int, str]
    ) -> ColumnValues:
        """Integers that would not come through float64 unchanged."""
        limits = np.iinfo(np.uint64) if self.kind == "u" else np.iinfo(np.int64)
        values = np.zeros(len(cells), limits.dtype)
        for position, number in enumerate(found):
            exact = Decimal(number.digits) if number and 1 <= abs(number.value) < 1e20 else None
            if exact is not None and exact == int(exact) and limits.min <= int(exact) <= limits.max:
                values[position] = int(exact)
            elif number is None or number.value != 0:
                shown = quote(cells[position]) if number else "a missing value"
                faults.setdefault(position, f"{shown} does not fit {self.target}; choose another --dtype")
        return ColumnValues(values, traits, faults)

    def _read_vectors(self, cells: list[str], present: Counter[str]) -> ColumnValues:
        """Cells such as ``[1, 2]`` and ``[1 2]``: a 2-D array, or ragged rows. A missing one has no items."""
        dtype = np.dtype({"i": np.int64, "u": np.uint64}.get(self.kind, np.float64))
        vectors, faults = [], {}
        for position, cell in enumerate(cells):
            vector = _read_vector(cell, dtype) if cell in present else np.empty(0, dtype)
            if vector is None:
                cause = "NumPy left items out as it printed it" if "..." in cell else "see --dtype and --na"
                faults[position] = f"{quote(cell)} is not a vector of {self.target}; {cause}"
            vectors.append(np.empty(0, dtype) if vector is None else vector)
        lengths = {len(vector) for position, vector in enumerate(vectors) if position not in faults}
        if faults or len(lengths) != 1 or 0 in lengths or self.known & Mark.UNEVEN:
            rows = Ragged.from_lengths(np.concatenate([np.empty(0, dtype), *vectors]), map(len, vectors))
            return ColumnValues(
                rows, Trait.NESTED | (Mark.UNEVEN if len(lengths) > 1 or 0 in lengths else 0), faults
            )
        return ColumnValues(np.array(vectors), Trait.NESTED)

    def _read_times(self, cells: list[str], present: Counter[str]) -> ColumnValues:
        moments = {cell: moment for cell in present if (moment := read_time(cell, self.options.date_format))}
        traits = Trait.GAP if any(cell not in present for cell in cells) else 0
        for moment in moments.values():
            traits |= moment.traits
        if self.kind and not moments and not self.known & Trait.TIME:
            traits |= Mark.MICROSECONDS  # with nothing to go by, leave room for whatever comes
        faults = {
            position: self._stray(cell, "a date", "--date-format gives its spelling, ")
            for position, cell in enumerate(cells)
            if cell in present and cell not in moments
        }

        both = self.known | traits
        mixed = both & Mark.DAY_FIRST and both & Mark.MONTH_FIRST
        if mixed or order_unsure(both):
            example = suggest_format(next(iter(moments), ""))
            advice = f"say which comes first with --date-format, such as {shell_word(example)}"
            doubts = {
                position: f"{quote(cell)} could have day and month swapped; {advice}"
                for position, cell in enumerate(cells)
                if cell in moments and moments[cell].traits & (Mark.SWAPPABLE | Mark.MONTH_FIRST)
            }
            if mixed and not self.kind:
                return self._demote(f"some dates have the day first and some the month; {advice}")
            if doubts or not self.kind:
                return self._unsure(Mark.SWAPPABLE, doubts, faults)

        unit = time_unit(both)
        values = np.full(len(cells), _NO_TIME, np.int64)
        for position, cell in enumerate(cells):
            if found := moments.get(cell):
                nanoseconds = found.month_first if both & Mark.MONTH_FIRST else found.day_first
                value = nanoseconds // NANOSECONDS[unit]
                if abs(value) < 2**63:
                    values[position] = value
                elif self.kind:
                    faults[position] = (
                        f"{quote(cell)} is outside the years that nanoseconds can hold; see --na"
                    )
                else:
                    return self._demote(f"nanoseconds cannot hold {quote(cell)}; --na reads it as missing")
        warning, zones = None, Mark.ZONED | Mark.UNZONED
        if both & zones == zones:
            if not self.kind and self.known & zones != zones:
                flag = shell_word(f"{self.name}=datetime")
                return self._demote(f"only some times have an offset; --dtype {flag} takes the rest for UTC")
            warning = f"in column {quote(self.name)}, times without an offset count as UTC"
        return ColumnValues(values.view(f"datetime64[{unit}]"), traits | Trait.TIME, faults, warning)


def _doubt_of_spelling(numbers: Collection[str]) -> str | None:
    """Why a column's first cells that read as numbers may mean something else, if they may."""
    brackets = [cell for cell in numbers if cell.startswith("(")]
    if brackets and (len(brackets) == len(numbers) or any(cell.startswith("-") for cell in numbers)):
        return f"the brackets of {quote(brackets[0])} may not mean a minus; --dtype reads them as one"
    if numbers and all(map(_TELEPHONE.fullmatch, numbers)):
        return "its groups of digits may be telephone numbers; --dtype reads them as thousands"
    return None


def _starts_vector(cells: Iterable[str]) -> bool:
    return next(iter(cells), "").startswith("[")


def _read_vector(cell: str, dtype: DType) -> Array | None:
    match = _VECTOR.fullmatch(cell)
    if match is None:
        return None
    items = match[1].split("," if "," in cell else None)
    try:
        vector = np.array(list(map(float if dtype.kind == "f" else _read_whole, items)), dtype)
    except (ValueError, ArithmeticError):
        return None
    return vector if np.isinf(vector).sum() == cell.lower().count("inf") else None


def _read_whole(item: str) -> int:
    exact = Decimal(item)
    if not abs(exact) < 2**64 or exact != int(exact):
        raise ValueError(item)
    return int(exact)


def _read_with_either_mark(cell: str) -> Number | None:
    return read_number(cell.replace(",", "."))


def find_distinct(cells: Iterable[Any]) -> tuple[list[Any], Array]:
    """The distinct cells in first-seen order, and each cell's position among them."""
    positions: dict[Any, int] = {}
    codes = np.fromiter((positions.setdefault(cell, len(positions)) for cell in cells), np.int64)
    return list(positions), codes


def parse_strings(strings: list[str], name: str, *, times: bool) -> Array | Ragged:
    """Strings from any source as datetimes, or as numbers or vectors: integers if all are, else float64."""
    cells, codes = find_distinct(strings)

    def read(target: Target) -> ColumnValues:
        return Column(name, 0, target, ReadOptions()).read(cells, codes)

    reading = read("datetime" if times else np.dtype(np.float64))
    if reading.faults or reading.values is None:
        first = min(reading.faults)
        noun = "a date" if times else "a vector" if reading.traits & Trait.NESTED else "a number"
        problem = f"{quote(cells[first])} cannot be read as {noun}"
        raise DataError(f"{problem}; choose another --dtype", row=int((codes == first).argmax()), column=name)
    values, exact = reading.values, None
    if reading.traits & Trait.NESTED:
        exact = None if any("." in cell for cell in cells) else read(np.dtype(np.int64))
    elif isinstance(values, np.ndarray) and not times and not reading.traits & (Trait.FLOAT | Trait.GAP):
        dtype = np.dtype(np.uint64 if (values > 2.0**63).any() and values.min() >= 0 else np.int64)
        exact = read(dtype)
        exact.values = exact.values.astype(dtype) if isinstance(exact.values, np.ndarray) else None
    return (values if exact is None or exact.faults or exact.values is None else exact.values)[codes]
