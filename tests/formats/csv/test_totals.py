"""A last row is passed over if it is labelled as a total and holds the sums, and only then."""

import pytest
from texts import columns_of, convert

from h5pack.formats import table

DAYS = "day,a,b\n2024-01-01,1,10\n2024-01-02,2,20\n2024-01-03,4,40\n"
FIRMS = "firm,a,b\nEni,1,10\nShell,2,20\n"


@pytest.mark.parametrize("label", ["Total", '"Grand total:"', "Gesamtergebnis", "Итого", "合计", "Iomlán"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n,,\r\n\r\n"])
def test_totals_leave_no_trace(label, end):
    assert convert(f"{DAYS}{label},7,70{end}", warns="row of totals") == convert(DAYS)


@pytest.mark.parametrize(
    ("rows", "totals"),
    [
        (FIRMS, "\nYhteensä,3,\n"),
        (FIRMS, "All,3,15\n"),
        ("id,s,n\n1,x,2\n2,y,5\n", ",Sum,7\n"),
        ("s;n\nx;1.000,25\ny;2,5\n", "Summe;1.002,8\n"),
        ('s,n\nx,"1,000.5"\ny,(2.5)\n', "Total,998\n"),
    ],
)
def test_totals_as_spreadsheets_write_them(rows, totals):
    assert convert(rows + totals, warns="row of totals") == convert(rows)


@pytest.mark.parametrize("row", ["Total,5,90", "Total,3,90", "Total,0,0", "Total,,", "BP,3,30"])
def test_other_last_rows_are_samples(row):
    assert len(convert(FIRMS + row)["firm"]) == 3


def test_each_of_many_small_files_has_its_own_totals():
    assert convert(*[FIRMS, FIRMS + "Total,3,30\n"] * 20, warns="totals")["a"] == [1, 2] * 40


@pytest.mark.parametrize("block", [4096, 65_544, 1 << 22])
def test_the_sums_are_those_of_the_whole_file(block, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", block)
    rows = "s,n\n" + "firm,2\n" * 30_000
    assert len(convert(rows + "Total,60000\n", warns="totals")["n"]) == 30_000
    assert len(convert(rows + "Total,50000\n")["n"]) == 30_001


def test_a_long_pipe_cannot_be_added_up_again(cli):
    data = b"s,n\n" + (b"w" * 100 + b",2\n") * 50_000 + b"Total,100000\n"
    said = cli("convert", "-", "-o", "out.h5", stdin=data, code=1).stderr
    assert "line 50002" in said and "--on-error skip-row" in said
    cli("convert", "-", "-o", "out.h5", "--on-error", "skip-row", stdin=data)
    assert columns_of("out.h5")["n"] == [2] * 50_000
