"""Seeded random tables come back exactly, and all ways of parsing agree."""

import csv
import io
import random
import subprocess
import sys

import numpy as np
import pytest
from texts import OPTIONS, jobs_of, joined, write

from h5pack.errors import DataError
from h5pack.files.bundle import Bundle
from h5pack.files.source import Source
from h5pack.formats import table
from h5pack.formats.csv import kernels, textfile
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.parser import Parser
from h5pack.formats.csv.plan import ColumnPlan
from h5pack.formats.csv.reader import learn_rules, read_many
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.native import extension


def random_column(rng, rows, comma):
    """Cells, and the values that they stand for."""
    kind = rng.choice(["float", "int", "big", "bool", "date", "time", "text", "text"])
    if kind == "text":
        pieces = ["é", "word", ",", ";", "\t", "|", '"', "\n", "\r\n", "\r", "a b", "#", "NA"]
        cells = ["t" + "".join(rng.choices(pieces, k=rng.randrange(4))) + "t" for _ in range(rows)]
        return cells, cells
    if kind == "big":
        values = [rng.randrange(2**54, 2**63) for _ in range(rows)]
        return list(map(str, values)), values
    make = {
        "float": lambda: rng.gauss(0, 1) * 10 ** rng.randint(-9, 9),
        "int": lambda: rng.randint(-999, 999),
        "bool": lambda: rng.random() < 0.5,
        "date": lambda: str(np.datetime64(rng.randrange(20_000), "D")),
        "time": lambda: str(np.datetime64(rng.randrange(10**9), "s")),
    }[kind]
    values = [make() if not row or rng.random() < 0.9 else None for row in range(rows)]
    cells = [rng.choice(["", "NA"]) if value is None else str(value) for value in values]
    return [cell.replace(".", ",") for cell in cells] if comma else cells, values


@pytest.mark.parametrize("seed", range(100))
def test_random_tables_in_random_dialects_and_blocks(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(table, "BLOCK_BYTES", rng.choice([7, 64, 1000, 1 << 20]))
    monkeypatch.setattr(textfile, "_HEAD_BYTES", rng.choice([2000, 1 << 16]))
    monkeypatch.setattr(kernels, "ARROW_CELLS", rng.choice([0, 20_000]))
    monkeypatch.setenv("H5PACK_PARSER", rng.choice(["python", ""]))
    delimiter, rows = rng.choice(",;\t|"), rng.choice([1, 3, 40, 150])
    comma = delimiter == ";" and rng.random() < 0.5
    made = {"id": (list(map(str, range(rows))), list(range(rows)))}
    made |= {f"col{n}": random_column(rng, rows, comma) for n in range(rng.randint(1, 5))}

    quoting, end = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n", "\r"])
    text, trailing = rng.choice(["", "# a note" + end, "A title" + end * 2]), delimiter * (rng.random() < 0.2)
    for row in [list(made), *zip(*(cells for cells, _ in made.values()), strict=True)]:
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(row)
        text += line.getvalue()[:-2] + trailing + end * rng.choices([1, 2], [50, 1])[0]
    (path,) = write(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))

    rules = learn_rules([Source.local(path)], OPTIONS)[0] if seed % 3 else None
    jobs = jobs_of(path, rules)
    tables = [job.run() for job in jobs]
    assert joined(tables) == {name: values for name, (_, values) in made.items()}
    assert sum(each.lines for each in tables) == len(text.splitlines())
    stop = rng.randrange(len(jobs))
    if rules and jobs[stop].bookmark:
        rest = [job.run() for job in jobs_of(path, rules, jobs[stop].bookmark)]
        assert joined(tables[: stop + 1] + rest) == joined(tables)
        assert sum(each.lines for each in rest) == sum(each.lines for each in tables[stop + 1 :])


USUAL = [
    ["1", "-20", "300"],
    ["1.5", "1.250", "-2e3"],
    ["1,5", "2"],
    [str(2**60), "5"],
    ["true", "False"],
    ["2024-01-31", "1999-12-01"],
    ["2024-01-31 10:00:00", "2024-01-31T23:59:59"],
    ["2024-01-31T10:00:00.123456789Z"],
    ["word", '"a;b"', '"two\nlines"', '"cr\ralone"'],
    [""],
]
ODD = [
    *[
        "",
        " ",
        "NA",
        " nan ",
        "-999",
        "+1",
        "007",
        "-0",
        "0x1F",
        "1e",
        "-",
        ".",
        "1.",
        "inf",
        "1e999",
        "1,234",
    ],
    *[
        "12.345",
        "0.123",
        str(2**53 + 1),
        str(2**63),
        '"1"',
        "1;2",
        "\n",
        "c0",
        '5"',
        "é",
        "1-2",
        "--1",
        "+-1",
    ],
    *["0000-01-01", "2024-02-30", "2024-1-1", "2024-01-31 10", "2024-01-31 24:00:00", "2024-01-31 23:59:60"],
    *["9999-01-31T10:00:00.1Z", "2024-01-31T10:00+01", "2024-01-31T10:00:00+24:00", "2024-01-31 10:00:00."],
    *["2024-01-31Z", "20240131", "2024-01-31T1000", "2024-01-31T10:00:00-0130"],
]


def outcome(parse, block):
    try:
        found = parse(block)
    except DataError as error:
        return str(error)
    if found is None:
        return None
    lines = range(1, found.rows + 1) if found.line_numbers is None else found.line_numbers
    values = [found.column(position) for position in range(len(found.names))]
    spelled = [(v.dtype.str, v.tobytes()) if isinstance(v, np.ndarray) else v.tolist() for v in values]
    return spelled, found.traits.tolist(), found.grid_columns.tolist(), found.lines, list(lines)


def test_every_path_that_takes_a_block_agrees_with_the_plain_one(monkeypatch):
    rng, taken = random.Random(0), 0
    options = ReadOptions(na=("-999",))
    for _ in range(900):
        pools = rng.choices(USUAL[: rng.choice([2, None])], k=rng.randint(1, 3))
        pools[1:1] = USUAL[:2] * rng.randrange(2)
        names, end = tuple(f"c{n}" for n in range(len(pools))), rng.choice(["\n", "\r\n"])
        rows = [[rng.choice(pool) for pool in pools] for _ in range(12)]
        dialect = Dialect(";", len(pools), header=True, header_repeats=True)
        usual = "".join(";".join(row) + end for row in rows).encode()
        rng.choice(rows)[rng.randrange(len(pools))] = rng.choice(ODD)
        block = "".join(";".join(row) + end for row in rows).encode()
        chosen = rng.choice([options, OPTIONS])

        monkeypatch.setenv("H5PACK_PARSER", "python")
        monkeypatch.setattr(kernels, "ARROW_CELLS", 10**9)
        rules = Rules(names, np.zeros(len(names), np.uint32))
        if rng.random() < 0.8:
            rules = rules.with_traits(
                Parser(dialect, ColumnPlan.of(rules, chosen)).parse_plainly(usual).traits
            )
        parser = Parser(dialect, ColumnPlan.of(rules, chosen), ";".join(names).encode())
        expected = outcome(parser.parse_plainly, block)
        monkeypatch.setattr(kernels, "ARROW_CELLS", 0)
        for choice in ("python", ""):
            monkeypatch.setenv("H5PACK_PARSER", choice)
            for parse in (parser.parse_quickly, parser.parse_plainly):
                found = outcome(parse, block)
                assert found in (None, expected), (parse.__name__, choice, block)
                taken += found is not None and parse != parser.parse_plainly
    assert taken > 600


def records_of(blocks, dialect):
    rows = []
    try:
        for block in blocks:
            rows += [r.cells for r in dialect.grammar.records(bytes(block))]
    except DataError:
        return "a quote never closes"
    return rows


def random_dialect(rng, width):
    quote = rng.choice(['"', '"', '"', "'", ""])
    return Dialect(
        rng.choice([",", ",", " ", "\t", "::"]),
        width,
        quote,
        backslash=bool(quote) and rng.random() < 0.3,
        padded=rng.random() < 0.3,
        trailing=int(rng.random() < 0.1),
    )


@pytest.mark.parametrize("choice", ["python", ""])
def test_the_splitter_cuts_only_between_rows(choice, monkeypatch):
    monkeypatch.setenv("H5PACK_PARSER", choice)
    rng = random.Random(0)
    pieces = [*"\"',,\n\ra \t\\\ufeff", '""', "\r\n", '"b\n,"', "::"]
    for _ in range(3000):
        data = "".join(rng.choices(pieces, k=rng.randrange(30))).encode()
        dialect, size = random_dialect(rng, rng.choice([1, 2])), rng.randint(1, 20)
        monkeypatch.setattr(table, "BLOCK_BYTES", size)
        splitter, blocks = textfile.Splitter(io.BytesIO(data), size=rng.choice([-1, 3, len(data)])), []
        while not blocks or blocks[-1]:
            splitter.top_up()
            blocks.append(splitter.take_rows(dialect))
        assert b"".join(blocks) == data
        assert records_of(blocks, dialect) == records_of([data], dialect), (data, dialect)


def test_any_bytes_give_tables_or_a_data_error():
    rng = random.Random(0)
    pieces = [
        *'",,;\t| #\n\n\r\0',
        "1",
        "2.5",
        "a",
        "2024",
        "2024-01-31",
        "sep=",
        "\ufeff",
        "é",
        "\udcff",
        "0",
        "NA",
    ]
    for _ in range(1500):
        (path,) = write("".join(rng.choices(pieces, k=rng.randrange(25))).encode(errors="surrogateescape"))
        options = ReadOptions(
            header=rng.choice([None, None, True, False]),
            skip_rows=rng.choice([0, 0, 1]),
            pad_rows=rng.random() < 0.2,
            skip_bad_rows=rng.random() < 0.5,
        )
        try:
            for job in jobs_of(path, None, options=options):
                found = job.run()
                assert all(len(found.column(position)) == found.rows for position in range(len(found.names)))
        except DataError:
            pass


@pytest.mark.parametrize("header", ["", "a,b\n", "# a,b\r\n"])
@pytest.mark.parametrize("last", ["7", '"x,y"'])
@pytest.mark.parametrize("choice", ["python", ""])
def test_small_files_are_parsed_together(header, last, choice, monkeypatch):
    monkeypatch.setenv("H5PACK_PARSER", choice)
    monkeypatch.setattr(kernels, "ARROW_CELLS", -1)
    files = [f"{header}1.5,{last}\n2,{last}\n".encode(), f"{header}3,{last}".encode()]
    paths = write(*files)
    rules, _ = learn_rules(map(Source.local, paths), OPTIONS)
    together, counts = read_many(Bundle.of(files), OPTIONS, rules)
    assert counts.tolist() == [2, 1]
    assert joined([together]) == joined([job.run() for path in paths for job in jobs_of(path, rules)])
    for doubtful in ["", "3,7\n\n4,7\n", "3\n", "oops,7\n", '3,"open\n', "3;7\n"]:
        assert (
            read_many(Bundle.of([files[0], (header + doubtful).encode(), files[1]]), OPTIONS, rules) is None
        )


def test_converting_text_imports_no_slow_library():
    write("n,at,word,flag\n" + '1.5,2024-01-31 10:00:00,"a,b",true\n' * 30_000)
    script = "import h5pack, sys; h5pack.convert('0.csv', 'out.h5'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert not {"pandas", "chardet", *["pyarrow"] * bool(extension())} & set(imported.stdout.split())
