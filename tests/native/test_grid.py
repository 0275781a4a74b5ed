"""The C++ parser against `float`, and against any bytes. `.ci/sanitize` runs this under AddressSanitizer."""

import random
import struct
from fractions import Fraction

import numpy as np
import pytest
from texts import needs_extension

from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.parse import grid
from h5pack.formats.csv.parse.decimals import missing_values, read_number
from h5pack.formats.csv.parse.tokens import tokenizer
from h5pack.formats.rules import Trait
from h5pack.schema import Text

pytestmark = needs_extension
MISSING = missing_values()


def alone(data):
    """Bytes in an allocation of just their size, so that a sanitizer sees any read beyond them."""
    return np.frombuffer(data, np.uint8).copy()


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
def test_numbers_equal_float_bit_for_bit(delimiter, mark):
    rng = random.Random(delimiter)
    rows = [[random_number(rng) for _ in range(7)] for _ in range(6000)]
    rows.append(["-0", "-0.0", "+.5", "5.", "1e22", "9007199254740992", "0.000000000000000000000001"])
    text = "\r\n".join(delimiter.join(row) for row in rows).replace(".", mark)
    values, _ = grid.parse_grid(alone(text.encode()).data, Dialect(delimiter, 7), mark, MISSING)
    assert values.tobytes() == np.array([list(map(float, row)) for row in rows]).tobytes()


@pytest.mark.parametrize(
    "cell", ['"1"', "a", "007", "-01.5", "9007199254740993", "1e999", "1,2", "1\r2", "0x1F", "1 2"]
)
def test_what_is_not_plain_is_declined(cell):
    text = f"1.25,2.25\n3.25,4.25\n5,{cell}\n6,7".encode()
    assert grid.parse_grid(memoryview(text), Dialect(",", 2), ".", MISSING) is None


def expected_cell(cell, mark):
    text = cell.decode().strip()
    if text.lower() in MISSING.words:
        return np.nan, Trait.GAP
    number = read_number(text, comma=mark == ",")
    assert not number.leading_zero
    return number.value, number.traits


def test_fuzz():
    rng, taken = random.Random(0), 0
    noise = [
        *(bytes([byte]) for byte in b'0011259..,,;eE+- \t\n\r"\0\xff/:'),
        b"nan",
        b"inf",
        b"12345678",
        b"9" * 70,
    ]
    for _ in range(20_000):
        delimiter, mark = rng.choice([(",", "."), (";", ","), (" ", "."), ("\t", ".")])
        dialect = Dialect(delimiter, rng.randint(1, 4), trailing=rng.random() < 0.2)
        lines = [[random_number(rng) for _ in range(dialect.width)] for _ in range(rng.randint(1, 3))]
        data = bytearray("\n".join(map(delimiter.join, lines)).replace(".", mark).encode())
        for _ in range(rng.randrange(4)):
            at = rng.randint(0, len(data))
            data[at : at + rng.choice([0, 1, 1, 9])] = rng.choice(noise)
        data = bytes(data).rstrip(b"\r\n")

        cells = data.split(delimiter.encode())
        apart = Text.from_lengths(alone(b"".join(cells)), map(len, cells))
        if found := grid.parse_cells(apart, len(cells), mark, MISSING):
            values, traits = zip(*(expected_cell(cell, mark) for cell in cells), strict=True)
            assert (found[0].tobytes(), found[1].tolist()) == (np.array(values).tobytes(), list(traits)), data

        if data and (found := grid.parse_grid(alone(data).data, dialect, mark, MISSING)):
            rows = [record.cells or [b""] for record in tokenizer(delimiter, False).records(data)]
            assert not any(any(row[dialect.width :]) for row in rows), data
            read = np.array([[expected_cell(cell, mark) for cell in row[: dialect.width]] for row in rows])
            assert found[0].tobytes() == read[..., 0].tobytes(), data
            assert found[1].tolist() == np.bitwise_or.reduce(read[..., 1].astype(int)).tolist(), data
            taken += 1
    assert taken > 5000


def test_arrays_of_the_wrong_size_are_never_overrun():
    module, traits, rest = grid.extension(), np.zeros(2, np.uint32), (b".", b"", b"")
    for rows in (0, 1, 3):
        assert not module.parse_lines(b"1,2\n3,4", np.empty((rows, 2)), traits, b",", False, *rest)
    with pytest.raises(ValueError, match="float64 rows"):
        module.parse_lines(b"1,2", np.empty(3), traits, b",", False, *rest)
    assert not module.parse_cells(b"12", np.empty(2), traits, np.array([0, 1, 9]), *rest)


def test_the_version_names_the_parser(cli, monkeypatch):
    assert "C++ number parser" in cli("--version").stdout
    monkeypatch.setenv("H5PACK_PARSER", "python")
    assert "Python number parser" in cli("--version").stdout
