"""The C++ text kernels against plain Python. `.ci/sanitize` runs this under AddressSanitizer."""

import itertools
import random
import struct
from fractions import Fraction

import numpy as np
import pytest
from texts import needs_extension

from h5pack import native
from h5pack.formats.csv import kernels
from h5pack.formats.csv.cells import NANOSECONDS, Mark, missing_values, read_number, read_time, time_unit
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.grammar import count_line_ends
from h5pack.formats.csv.split import Way
from h5pack.formats.rules import Trait
from h5pack.schema import Text

pytestmark = needs_extension
MISSING = missing_values()


def alone(data):
    """Bytes in an allocation of just their size, so that a sanitizer sees any read beyond them."""
    return np.frombuffer(data, np.uint8).copy()


def cells_of(cells):
    return Text.from_lengths(alone(b"".join(cells)), map(len, cells))


def split(data, dialect, ways):
    ways = np.resize(np.uint8(ways), dialect.width)
    return kernels.split_rows(alone(data).data, np.array([[0, len(data)]]), dialect, ways, MISSING)


def way_of(mark):
    return Way.COMMA_NUMBER if mark == "," else Way.POINT_NUMBER


def damaged(rng, data, noise):
    data = bytearray(data)
    for _ in range(rng.randrange(3)):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 1, 1, 9])] = rng.choice(noise)
    return bytes(data)


def random_number(rng):
    style = rng.randrange(8)
    if style == 0:
        return str(rng.randint(-(10 ** rng.randrange(16)), 2**53) >> rng.randrange(54))
    if style == 1:
        return f"{rng.gauss(0, 10 ** rng.randrange(9)):.{rng.randrange(1, 12)}f}"
    if style == 2:
        return f"{rng.gauss(0, 1) * 10.0 ** rng.randint(-30, 30):.{rng.randrange(22)}e}"
    if style == 3:
        return repr(rng.random() * 10.0 ** rng.randint(-5, 5))
    if style == 4:
        return repr(struct.unpack("d", struct.pack("Q", rng.randrange(1 << 52, 2047 << 52)))[0])
    if style == 5:
        return f"{rng.random() * 10.0 ** -rng.randrange(20):.{rng.randrange(14, 36)}f}"
    if style == 6:  # exactly between two doubles
        return f"{rng.randrange(2**52, 2**53)}.5"
    # As near to the midpoint of two doubles as 19 digits come, where a short product would round wrongly.
    exponent = rng.choice([0, rng.randint(-99, 99), rng.randint(-300, 300)])
    low = rng.choice([rng.uniform(1.1, 9.9), np.nextafter(2, 0)]) * 10.0**exponent
    middle = (Fraction(low) + Fraction(np.nextafter(low, np.inf))) / 2
    digits = str(int(middle * Fraction(10) ** (18 - exponent)) + rng.randint(-2, 3))
    return f"{digits[0]}.{digits[1:]}e{exponent:+03}".removesuffix("e+00")


@pytest.mark.parametrize(("delimiter", "mark"), [(",", "."), (";", ","), (" ", ".")])
def test_numbers_equal_float_bit_for_bit(delimiter, mark, instruction_set):
    rng = random.Random(delimiter)
    rows = [[random_number(rng) for _ in range(7)] for _ in range(2000)]
    rows.append(["-0", "-0.0", "+.5", "5.", "1e22", "9007199254740992", "0.000000000000000000000001"])
    rows.append(
        [f"{value:.1074f}" for value in (5e-324, 1e-310, 0.1)] + ["5e-324", "1e-320", "1e308", "0e999"]
    )
    text = "\r\n".join(delimiter.join(row) for row in rows).replace(".", mark)
    values = split(text.encode(), Dialect(delimiter, 7), way_of(mark)).grid
    assert values.tobytes() == np.array([list(map(float, row)) for row in rows]).tobytes()


@pytest.mark.parametrize(
    "cell", ["a", "007", "-01.5", "9007199254740993", "1e999", "1e-999", "1,2", "1\r2", "0x1F", "1 2"]
)
def test_what_is_not_plain_is_declined(cell, instruction_set):
    text = f"1.25,2.25\n3.25,4.25\n5,{cell}\n6,7".encode()
    assert split(text, Dialect(",", 2), Way.POINT_NUMBER) is None


def expected_cell(cell, comma):
    text = cell.decode().strip()
    if text.lower() in MISSING.words:
        return np.nan, Trait.GAP
    number = read_number(text, comma=comma)
    assert not number.leading_zero
    assert not number.overflows
    return number.value, number.traits


def test_a_short_cell_is_read_the_same_in_every_lane_of_a_vector(instruction_set):
    rng = random.Random(0)
    cells = ["".join(cell) for length in range(1, 6) for cell in itertools.product("07.-/", repeat=length)]
    for sign, whole, places in itertools.product(["", "-"], range(18), range(-1, 18)):
        for first in "09":
            digits = "".join(rng.choices("0123456789", k=40))
            cells.append(sign + (first + digits)[:whole] + ("." + digits[20:])[: places + 1])
    taken = 0
    for number, cell in enumerate(cells):
        row = ["-12.625000", "81"] * 9
        row[place := 8 + number % 9] = cell
        found = split(",".join(row).encode(), Dialect(",", len(row)), Way.POINT_NUMBER)
        expected = kernels.read_numbers(cells_of([cell.encode()]), 1, ".", MISSING)
        assert (found is None) == (expected is None), cell
        if found and cell:
            assert found.grid.tobytes() == np.array(list(map(float, row))).tobytes(), cell
            assert found.traits[place] == expected_cell(cell.encode(), False)[1], cell
            taken += 1
    assert taken > 500


NOISE = [
    *(bytes([byte]) for byte in b"0011259..,,;eE+- \t\n\r\"'\\\0\xff/:"),
    b"nan",
    b"inf",
    b"12345678",
    b"9" * 70,
]


def random_cell(rng, way, dialect):
    if way in (Way.CUT, Way.DROP):
        pieces = ["word", "é", " ", dialect.delimiter, "\n", "\r\n", "\r", dialect.quote, "\\"]
        cell = "".join(rng.choices(pieces, [20, *[1] * 8], k=rng.randrange(4)))
    else:
        short = f"{rng.gauss(0, 10 ** rng.randrange(5)):.{rng.randrange(5)}f}"
        cell = rng.choice([short, short, random_number(rng)]).replace(
            ".", "," if way == Way.COMMA_NUMBER else "."
        )
    if dialect.quote and rng.random() < (0.5 if way == Way.CUT else 0.02):
        escape = dialect.grammar.escape.decode()
        cell = cell.replace("\\", "\\\\") if dialect.backslash else cell
        cell = dialect.quote + cell.replace(dialect.quote, escape + dialect.quote) + dialect.quote
    return f" {cell} " if dialect.padded and rng.random() < 0.5 else cell


def test_rows_that_are_taken_are_as_the_grammar_reads_them(instruction_set):
    rng, taken = random.Random(0), 0
    for _ in range(6000):
        delimiter, quote = rng.choice([",", ";", ";", " ", "\t", "::"]), rng.choice(['"', '"', "'", ""])
        number = way_of("," if delimiter == ";" and rng.random() < 0.5 else ".")
        ways = rng.choices(rng.choice([[number], [number, Way.CUT, Way.CUT, Way.DROP]]), k=rng.randint(1, 6))
        backslash, padded, trailing = (rng.random() < 0.2 for _ in range(3))
        dialect = Dialect(
            delimiter, len(ways), quote, backslash and bool(quote), padded=padded, trailing=trailing
        )
        rows = [
            [random_cell(rng, way, dialect) for way in ways] + [""] * trailing
            for _ in range(rng.randint(1, 4))
        ]
        text = rng.choice(["\n", "\n", "\r\n", "\r"]).join(map(delimiter.join, rows))
        data = damaged(rng, text.encode(), NOISE).rstrip(b"\r\n")
        if not data or not (found := split(data, dialect, ways)):
            continue

        records = list(dialect.grammar.records(data))
        rows = [record.cells or [b""] for record in records]
        assert found.lines.tolist() == [record.line for record in records], data
        assert all(len(row) >= len(ways) and not any(row[len(ways) :]) for row in rows), data
        assert len(ways) == 1 or all(map(any, rows)), data
        grid = iter(found.grid.T)
        for position, way in enumerate(ways):
            cells = [row[position] for row in rows]
            if way == Way.CUT:
                assert found.cells.take(position, position + 1).tolist() == cells_of(cells).tolist(), data
            elif way == number:
                values, traits = zip(
                    *(expected_cell(cell, way == Way.COMMA_NUMBER) for cell in cells), strict=True
                )
                assert next(grid).tobytes() == np.array(values).tobytes(), data
                assert found.traits[position] == np.bitwise_or.reduce(traits), data
        taken += 1
    assert taken > 1500


def test_numbers_in_cells():
    rng, taken = random.Random(0), 0
    for _ in range(4000):
        mark = rng.choice(".,")
        cells = [damaged(rng, random_number(rng).replace(".", mark).encode(), NOISE) for _ in range(3)]
        if found := kernels.read_numbers(cells_of(cells), len(cells), mark, MISSING):
            values, traits = zip(*(expected_cell(cell, mark == ",") for cell in cells), strict=True)
            assert (found[0].tobytes(), found[1].tolist()) == (np.array(values).tobytes(), list(traits)), (
                cells
            )
            taken += 1
    assert taken > 400


def test_times():
    rng, taken = random.Random(0), 0
    for _ in range(6000):
        moment = str(np.datetime64(rng.randrange(-(10**11), 10**11) >> rng.randrange(8), "s")) + ".123456789"
        cell = moment[: rng.choice([10, 16, 19, 21, 26, 29])] + rng.choice(
            ["", "", "Z", "+01:30", "-0800", "+02"]
        )
        cell = damaged(rng, cell.encode(), NOISE[:8]) if rng.random() < 0.5 else cell.encode()
        known = Mark.ZONED | Mark.UNZONED | Mark.SECONDS * rng.choice([0, 1, 3, 7])
        if found := kernels.read_times(cells_of([cell, b"NA"]), known, MISSING):
            expected = read_time(cell.decode())
            assert expected.traits & ~known == 0
            assert found[1] == expected.traits | Trait.GAP
            assert found[0].view(np.int64).tolist() == [
                expected.day_first // NANOSECONDS[time_unit(known)],
                -(2**63),
            ]
            taken += 1
    assert taken > 1000


@pytest.mark.parametrize("dtype", [np.dtype(np.int64), np.dtype(np.uint64)])
def test_integers(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert kernels.read_integers(cells_of([b"%d" % least, b"0", b"%d" % most]), dtype).tolist() == [
        least,
        0,
        most,
    ]
    for cell in (b"%d" % (least - 1), b"%d" % (most + 1), b"", b"-", b"007", b"-01", b"1.0", b"1 "):
        assert kernels.read_integers(cells_of([b"1", cell]), dtype) is None


def test_distinct_cells():
    distinct, codes = kernels.find_distinct(cells_of([b"b", b"", b"a", b"b", b""]))
    assert (distinct, codes.tolist()) == (["b", "", "a"], [0, 1, 2, 0, 1])
    rng = random.Random(0)
    cells = ["a" * rng.randrange(70) + rng.choice(["", "b", "\0"]) for _ in range(2000)]
    distinct, codes = kernels.find_distinct(cells_of([cell.encode() for cell in cells]))
    assert (distinct, [distinct[code] for code in codes]) == (list(dict.fromkeys(cells)), cells)


def test_scans(instruction_set):
    rng = random.Random(0)
    pieces = [b"plain" * 20, b"\n", b"\r", *(letter.encode() for letter in "é€\ud7ff\U0010ffff")]
    noise = [bytes([byte]) for byte in b"\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xe0\xed\xf0\xf4\xf5"]
    for _ in range(3000):
        data = damaged(
            rng, b"".join(rng.choices(pieces, [rng.randrange(40), *[1] * 6], k=rng.randrange(12))), noise
        )
        assert count_line_ends(alone(data)) == len((data + b"x").splitlines()) - 1
        assert native.BUILT.is_utf8(alone(data)) == (data.decode(errors="replace").encode() == data)
        assert native.BUILT.count_ascii(alone(data)) == len(data) - len(data.lstrip(bytes(range(128))))


def test_scans_find_a_byte_at_every_place_length_and_alignment(instruction_set):
    for length in range(1, 200):
        for place in range(length):
            data = alone(b"x" * (length + place % 64))[place % 64 :]
            data[place] = ord("\r")
            assert (count_line_ends(data), native.BUILT.count_ascii(data)) == (1, length)
            assert native.BUILT.is_utf8(data)
            data[place] = 0xC3
            assert (count_line_ends(data), native.BUILT.count_ascii(data)) == (0, place)
            assert not native.BUILT.is_utf8(data)


def test_quotes_are_found_as_the_grammar_finds_them(instruction_set, monkeypatch):
    rng = random.Random(0)
    for length in list(range(300)) * 5:
        delimiter, quote = rng.choice([",", " ", "\t", "::"]), rng.choice("\"'")
        grammar = Dialect(delimiter, 1, quote, rng.random() < 0.3, padded=rng.random() < 0.3).grammar
        pieces = ["x", quote, delimiter, " ", "\t", "\n", "\r", "\\", "\ufeff"]
        data = "".join(rng.choices(pieces, [rng.randrange(60), 4, 4, *[1] * 6], k=length)).encode()[:length]
        found = grammar.find_quoted(alone(data))
        with monkeypatch.context() as patch:
            patch.setenv("H5PACK_PARSER", "python")
            patch.setattr(type(grammar), "find_regular_quotes", lambda *_: None)
            assert found.tolist() == grammar.find_quoted(data).tolist(), data


def test_arrays_that_do_not_fit_are_refused():
    ways = np.uint8([Way.CUT, Way.POINT_NUMBER])
    for parts in ([[0, 9]], [[-1, 3]], [[2, 1]], [[0, 3], [2, 3]]):
        with pytest.raises(ValueError, match="do not fit"):
            kernels.split_rows(memoryview(b"1,2"), np.array(parts), Dialect(",", 2), ways, MISSING)
    with pytest.raises(ValueError, match="offsets must rise"):
        kernels.read_numbers(Text(alone(b"12"), np.array([0, 1, 9])), 1, ".", MISSING)


def test_the_version_names_the_parser(cli, monkeypatch):
    assert "C++ number parser" in cli("--version").stdout
    monkeypatch.setenv("H5PACK_PARSER", "python")
    assert "Python number parser" in cli("--version").stdout
